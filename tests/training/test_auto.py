"""--preset=auto: its rules, and a run from its plan to its last words."""

import json
import re
import shlex
import shutil
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from miniatures import sentences
from support import read_checkpoint, run_here

from transformer_xl.cli import train
from transformer_xl.cli.options import Options
from transformer_xl.training import pacing
from transformer_xl.training.plan import Machine, Tokens, plan, subword_count

LAPTOP, A100 = Machine(3e11, amp=False, gpu=False), Machine(2.5e14, amp=True, gpu=True)


def planned(count, machine=LAPTOP, minutes=10, **chosen):
    return plan(Tokens(count, 2000), machine, minutes, chosen, fine_tuning=False).flags


@given(
    st.integers(30, 10**10),
    st.sampled_from([LAPTOP, A100, Machine(1e15, True, True, ranks=6)]),
    st.floats(0.05, 1e4),
    st.fixed_dictionaries(
        {},
        optional={
            "d_model": st.sampled_from([6, 410]),
            "n_head": st.integers(1, 9),
            "batch_chunk": st.integers(1, 5),
            "train_steps": st.integers(1, 10**5),
            "optimizer": st.just("lamb"),
            "dropout": st.sampled_from([0.0, 0.6]),
            "eval_interval": st.just(0),
        },
    ),
)
def test_every_plan_is_a_valid_run_that_keeps_the_given_flags(count, machine, minutes, chosen):
    flags = planned(count, machine, minutes, **chosen)
    assert all(flags.get(name, value) == value for name, value in chosen.items())
    settings = train.run_settings(Options(chosen, preset=flags))
    assert settings.train.streams % machine.ranks == 0
    assert settings.optimizer.warmup_steps <= settings.train.train_steps // 4


def test_more_speed_buys_a_larger_model_only_where_the_text_can_carry_it():
    def size(*arguments):
        flags = planned(*arguments)
        return flags["n_layer"] * flags["d_model"] ** 2

    assert size(10**8, LAPTOP, 1) < size(10**8, LAPTOP, 60) < size(10**8, A100, 60)
    assert size(20_000, A100, 60) == size(20_000, LAPTOP, 60) < size(10**8, LAPTOP, 60)
    assert planned(10**8)["dropout"] == 0 < planned(300_000)["dropout"]
    counts = [subword_count(size, 0, A100, 10) for size in (5e4, 1e6, 5e8)]
    assert 512 == counts[0] < counts[1] < counts[2] <= 32_768
    assert subword_count(45_000, 1100, LAPTOP, 5) == 1024  # A short text in Chinese.


def test_a_budget_needs_the_preset(tiny_corpus, tmp_path):
    flags = [f"--data_dir={tiny_corpus}", f"--model_dir={tmp_path}/m", "--minutes=1"]
    assert "--preset=auto" in run_here("train", *flags, status=1).stderr
    assert not (tmp_path / "m").exists()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run of one minute, on a clock by which each update takes half a second."""
    folder = tmp_path_factory.mktemp("auto")
    (folder / "my book.txt").write_text("\n".join(sentences(3000)), encoding="utf-8")
    flags = [f"--data_dir={folder}/my book.txt", f"--model_dir={folder}/my model", "--n_layer=1"]
    flags += ["--d_model=32", "--keep_checkpoints=99", "--eval_interval=10", "--noamp"]
    after_update = pacing.PacingHook.after_update

    def on_the_clock(hook, update):
        now = hook._trainer.settings.started + 10 + update.step / 2
        patch.setattr(pacing, "time", types.SimpleNamespace(time=lambda: now))
        after_update(hook, update)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pacing.PacingHook, "after_update", on_the_clock)
        flags += [f"--raport_file={folder}/report.json"]
        log = run_here("train", *flags, "--preset=auto", "--minutes=1").stderr
    return types.SimpleNamespace(model=folder / "my model", log=log)


def test_the_run_is_as_long_as_the_clock_allows_and_records_its_plan(run):
    recipe = json.loads((run.model / "model.json").read_text())["training"]
    steps = read_checkpoint(run.model)["global_step"]
    assert recipe["train_steps"] == steps == pytest.approx(90, abs=2)  # 45 seconds.
    assert f"The length is settled: --train_steps={steps}" in run.log
    for name in ("tokenizer", "max_vocab", "learning_rate", "train_batch_size", "use_best"):
        assert f"--{name}={recipe[name]}" in run.log
    assert "--n_layer=1 " in run.log.replace("\n", " ") and recipe["use_best"]


def test_a_resume_from_before_the_length_was_settled_is_exact(run, tmp_path):
    copy = shutil.copytree(run.model, tmp_path / "copy", symlinks=True)
    for file in copy.glob("model.ckpt-[2-9]?.*"):
        file.unlink()
    assert "at step 10" in run_here("train", f"--model_dir={copy}").stderr
    np.testing.assert_equal(read_checkpoint(copy), read_checkpoint(run.model))


def test_it_ends_with_its_quality_a_sample_and_commands_that_work(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = float(re.search(r"needs about (\S+) bits per byte of the valid split", run.log)[1])
    log = run_here("eval", f"--model_dir={run.model}").stderr
    assert float(re.search(r"Bits per byte: ([\d.]+)", log)[1]) == pytest.approx(said, abs=0.01)
    assert re.search(r"A sample:\n.*\| \S", run.log)
    commands = re.findall(r"tensorflow:  transformer-xl (.*)", run.log)
    assert [run_here(*shlex.split(command)).args[0] for command in commands] == ["generate", "eval"]


def test_a_fine_tuning_keeps_the_model_and_takes_smaller_steps(run, tmp_path):
    (tmp_path / "new.txt").write_text("\n".join(sentences(300, seed=1)), encoding="utf-8")
    flags = [f"--data_dir={tmp_path}/new.txt", f"--warm_start_path={run.model}", "--preset=auto"]
    flags += [f"--model_dir={tmp_path}/m", f"--raport_file={tmp_path}/r.json", "--noamp"]
    run_here("train", *flags, "--max_passes=1")
    before, after = (
        json.loads((m / "model.json").read_text()) for m in (run.model, tmp_path / "m")
    )
    assert all(after[part] == before[part] for part in ("model", "vocabulary", "context"))
    assert after["training"]["learning_rate"] < before["training"]["learning_rate"] / 2
    assert after["training"]["train_steps"] < 30
