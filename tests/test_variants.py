"""Each variant of the layer, through every way of running it, against the NumPy model."""

import copy
import dataclasses
import itertools

import numpy as np
import pytest
import tensorflow as tf
from numpy_model import VARIANTS, NumpyModel
from support import as_flags, read_checkpoint, read_weights, report_rows, run_here
from tiny_models import CONTEXT, WIKITEXT, json_lines, write_model

import transformer_xl
from transformer_xl.checkpoints.model_folder import ModelFolder

WORDS = np.random.default_rng(0).choice(WIKITEXT.tokens[16:], 40).tolist()
IDS, LENGTH = [WIKITEXT.ids[word] for word in WORDS], CONTEXT.tgt_len
ALL_AT_ONCE = dict(itertools.chain.from_iterable(changes.items() for changes in VARIANTS.values()))
CASES = [pytest.param(own, id=name, marks=pytest.mark.slow) for name, own in VARIANTS.items()]


def weights_of(path):
    return {key.removeprefix("transformer/"): value for key, value in read_weights(path).items()}


def numpy_losses(model, ids):
    starts = range(0, len(ids) - 1, LENGTH)
    return np.concatenate(
        [model.losses(ids[:-1][i:][:LENGTH], ids[i + 1 :][:LENGTH]) for i in starts]
    )


@pytest.mark.parametrize("changes", [pytest.param(ALL_AT_ONCE, id="all at once"), *CASES])
def test_training_a_resume_the_cache_and_the_export_match_numpy(changes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = write_model(
        tmp_path / "start", dataclasses.replace(WIKITEXT, public_order=True), **changes
    )
    config = dataclasses.replace(ModelFolder(start).description().model, **changes)
    (tmp_path / "text").mkdir()
    for split in ("train", "valid", "test"):
        (tmp_path / f"text/{split}.txt").write_text(" ".join(WORDS) + "\n", encoding="utf-8")

    layout = as_flags(train_batch_size=1, valid_batch_size=1, eval_batch_size=0, tgt_len=LENGTH)
    layout += ["--num_passes=1"]  # Several would each be rotated.
    run_here("prepare", "--data_dir=text", f"--vocabulary={start}", *layout)

    # Only the first command names the variant.
    recipe = {"train_batch_size": 1, "dropout": 0, "clip": 1e6, "warmup_steps": 0, "save_steps": 1}
    recipe |= {
        "log_interval": 1,
        "jit_optimizer": False,
        "n_layer": 2,
        "raport_file": "report.json",
    }
    flags = as_flags(**changes, **recipe, **vars(CONTEXT), data_dir="text", warm_start_path=start)
    run_here("train", "--model_dir=m", "--train_steps=2", "--keep_checkpoints=4", *flags)
    run_here("train", "--model_dir=m", "--train_steps=4")
    rows = [row["data"] for row in report_rows(tmp_path / "report.json") if row["step"]]
    numpy = NumpyModel(config, CONTEXT, weights_of(start))
    untrained = copy.deepcopy(numpy)
    assert len(rows) == 4
    for step, row in enumerate(rows):
        wanted = numpy_losses(numpy, IDS[step * LENGTH :][: LENGTH + 1]).mean()
        assert row["train_loss"] == pytest.approx(wanted, abs=1e-4), step
        numpy.w = weights_of(f"m/model.ckpt-{step + 1}")

    def first_loss(name, change):
        moved = copy.deepcopy(untrained)
        moved.w[name] += change
        return numpy_losses(moved, IDS[: LENGTH + 1]).mean()

    first = read_checkpoint("m/model.ckpt-1")
    for name, weight in untrained.w.items():
        if name == "ngram_embed/lookup_table":  # A row moves along its gradient.
            moved = weight - first[f"transformer/{name}"]
            size = np.square(moved).mean(1, keepdims=True) + 1e-20
            gradient = moved * np.sqrt(first["run/ngram_squares"][:, None] / size)
        else:
            gradient = 10 * first[f"transformer/{name}/LAMB"]  # The mean has taken a tenth of it.
        direction = np.random.default_rng(1).normal(size=weight.shape)
        slope = (first_loss(name, 1e-6 * direction) - first_loss(name, -1e-6 * direction)) / 2e-6
        assert (gradient * direction).sum() == pytest.approx(slope, rel=2e-3, abs=2e-4), name

    def log_probs(count):
        ids = [WIKITEXT.eos_id, *IDS[:count], WIKITEXT.eos_id]
        return -numpy_losses(NumpyModel(config, CONTEXT, weights_of("m")), ids)

    for count in (2, 30):  # A short line gets a short ring, and a long one goes round its ring.
        (tmp_path / "line.txt").write_text(" ".join(WORDS[:count]), encoding="utf-8")
        [row] = json_lines(
            run_here("score", "--model_dir=m", "--input=line.txt", "--per_token").stdout
        )
        np.testing.assert_allclose([p for _, p in row["per_token"]], log_probs(count), atol=1e-4)
    following = dict(transformer_xl.load("m").next_tokens(" ".join(WORDS[:2]) + " ", len(WIKITEXT)))
    assert following[WORDS[2]] == pytest.approx(log_probs(3)[2], abs=1e-4)

    run_here("export", "--model_dir=m", "--export_dir=served")
    tokens = (tmp_path / "served/assets/vocabulary.txt").read_text(encoding="utf-8").split("\n")
    ids = np.int32([[tokens.index(word) for word in ["<eos>", *WORDS[:30], "<eos>"]]])
    slots = CONTEXT.mem_len + config.ids_before
    memory = tf.zeros([1, config.n_layer, 2, config.n_head, slots, config.d_head])
    served = tf.saved_model.load("served")
    found = served.signatures["score"](
        ids=ids[:, :-1], labels=ids[:, 1:], memory=memory, seen=np.int32([0])
    )
    np.testing.assert_allclose(found["log_probs"][0], log_probs(30), atol=1e-4)
