"""A run that does not fit into memory is told what to change."""

import re
import sys

import pytest
import tensorflow as tf
import tiny
from support import error_of, run_here

from transformer_xl.config.command_settings import RunSettings
from transformer_xl.training import resource_check
from transformer_xl.training.resource_check import MemoryNeed
from transformer_xl.training.step import Trainer


@pytest.fixture
def large_run(tiny_corpus, tmp_path):
    """The command of a run whose memory is mostly activations, which --batch_chunk divides."""
    options = {"train_batch_size": 16, "mem_len": 30_000, "train_steps": 1}
    return tiny.train_flags(tiny_corpus, tmp_path / "m", **options)


def advised_flags(message):
    [flags] = re.findall(r"Use (--batch_chunk=\d+(?: --recompute)?)\.", message)
    return flags.split()


def set_free_memory(monkeypatch, gigabytes):
    monkeypatch.setattr(resource_check, "available_host_memory", lambda: gigabytes * 1e9)


def test_a_run_that_can_never_fit_is_refused_and_leaves_nothing(large_run, tmp_path, monkeypatch):
    set_free_memory(monkeypatch, 0)
    assert "No --batch_chunk makes it fit" in error_of(*large_run)
    assert not (tmp_path / "m").exists()


def test_the_advised_batch_chunk_passes_the_check(large_run, monkeypatch):
    set_free_memory(monkeypatch, 0)
    needed = float(re.search(r"needs about (\d+\.\d) GB", error_of(*large_run))[1])
    set_free_memory(monkeypatch, needed - 0.06)
    advice = advised_flags(error_of(*large_run))
    monkeypatch.setattr(Trainer, "__init__", lambda *_, **__: sys.exit("It fits"))
    with pytest.raises(SystemExit, match="It fits"):
        run_here(*large_run, *advice)


@pytest.mark.slow
def test_a_device_that_runs_out_of_memory_gets_the_same_advice(large_run, monkeypatch):
    train_step = Trainer.train_step

    def on_a_small_device(trainer, micro_batches, upcoming):
        if len(micro_batches[0].inputs) > 8:
            tf.fill([2**45], 1.0)
        train_step(trainer, micro_batches, upcoming)

    monkeypatch.setattr(Trainer, "train_step", on_a_small_device)
    message = error_of(*large_run)
    assert "out of memory" in message
    assert "Model saved" in run_here(*large_run, *advised_flags(message)).stderr


def test_the_estimate_grows_with_the_ngram_gradients_of_other_ranks():
    def need(ranks):
        flags = {"train_batch_size": 32 * ranks, "tgt_len": 128, "d_model": 768, "ngram_rows": 1024}
        settings = RunSettings.build(flags, given={})
        return MemoryNeed.of(settings.new_model(1000, ()), settings, ranks=ranks).tensor_bytes()

    from_one_rank = 32 * 128 * 2 * 768 * 4  # A pair's and a triple's row for each token.
    assert need(64) - need(8) == pytest.approx((64 - 8) * from_one_rank)
