"""--preset=auto: its rules, and a run from its plan to its last words."""

import json
import re
import shlex
import shutil
import time
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from miniatures import sentences
from support import read_checkpoint, report_rows, run_here

from transformer_xl.config.auto_rules import Machine, Tokens, plan, subword_count
from transformer_xl.config.command_settings import RunSettings
from transformer_xl.training import pacing
from transformer_xl.training.step import Trainer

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
    settings = RunSettings.build(flags | chosen, given=chosen)
    assert settings.train.micro_batch_size % machine.ranks == 0
    assert settings.optimizer.warmup_steps <= settings.train.train_steps // 4


def test_more_speed_buys_a_larger_model_only_where_the_text_can_carry_it():
    def size(*arguments):
        flags = planned(*arguments)
        return flags["n_layer"] * flags["d_model"] ** 2

    assert size(10**8, LAPTOP, 1) < size(10**8, LAPTOP, 60) < size(10**8, A100, 60)
    assert size(20_000, A100, 60) == size(20_000, LAPTOP, 60) < size(10**8, LAPTOP, 60)
    assert planned(10**8)["dropout"] == 0 < planned(300_000)["dropout"]
    counts = [subword_count(size, 0, A100.flops, 10) for size in (5e4, 1e6, 5e8)]
    assert 512 == counts[0] < counts[1] < counts[2] <= 32_768
    assert subword_count(45_000, 1100, LAPTOP.flops, 5) == 1024  # A short text in Chinese.


def test_a_scarce_text_is_guarded_against_learning_by_heart():
    scarce, ample = planned(30_000), planned(80_000)
    assert scarce["tie_weight"] and not ample["tie_weight"]
    assert scarce["weight_decay"] > 2 * ample["weight_decay"]


def test_a_narrow_model_reads_many_short_streams():
    narrow, wide = planned(3 * 10**6, LAPTOP, 2), planned(10**8, LAPTOP, 60)
    assert (narrow["tgt_len"], narrow["train_batch_size"]) == (32, 64)
    assert wide["tgt_len"] > 32


def on_the_clock(*flags):
    """Trains on a clock by which the start takes ten seconds, and each update half of one."""
    clock, update = types.SimpleNamespace(now=time.time() + 10), Trainer.train_step
    clock.time = lambda: clock.now

    def taking_its_time(*arguments):
        clock.now += 0.5
        update(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pacing, "time", clock)
        patch.setattr(Trainer, "train_step", taking_its_time)
        return run_here("train", *flags).stderr


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto")
    (folder / "my book.txt").write_text("\n".join(sentences(3000)), encoding="utf-8")
    flags = [f"--data_dir={folder}/my book.txt", f"--model_dir={folder}/my model", "--n_layer=1"]
    flags += ["--d_model=32", "--keep_checkpoints=99", "--eval_interval=10", "--noamp"]
    flags += [
        "--warmup_steps=20",
        "--log_interval=5",
    ]  # These would depend on this machine's speed.
    log = on_the_clock(*flags, f"--raport_file={folder}/report.json", "--minutes=1")
    return types.SimpleNamespace(model=folder / "my model", log=log)


def test_the_run_is_as_long_as_the_clock_allows_and_records_its_plan(run):
    recipe = json.loads((run.model / "model.json").read_text())["training"]
    steps = read_checkpoint(run.model)["global_step"]
    assert recipe["train_steps"] == steps == pytest.approx(90, abs=2)  # 45 seconds.
    assert f"The length is settled: {steps} updates" in run.log
    assert re.search("The plan for 1 minute: 1 layers? of width 32, .* subwords", run.log)
    info = run_here("info", f"--model_dir={run.model}").stdout
    for name in ("tokenizer", "max_vocab", "learning_rate", "train_batch_size", "train_steps"):
        assert f"--{name}={recipe[name]}" in info


@pytest.mark.slow
def test_more_minutes_go_on_gently_and_never_make_the_folder_worse(run, tmp_path):
    copy = shutil.copytree(run.model, tmp_path / "copy", symlinks=True)
    before = read_checkpoint(copy)
    flags = [f"--model_dir={copy}", f"--raport_file={tmp_path}/r.json", "--log_interval=1"]
    assert "--minutes=N" in run_here("train", *flags).stderr  # It is finished.
    on_the_clock(*flags, "--minutes=0.5")
    after, start = read_checkpoint(copy), before["global_step"]
    assert after["global_step"] - start == pytest.approx(30, abs=3)  # 15 seconds.
    assert after["run/best_loss"] <= before["run/best_loss"]
    rows = [row for row in report_rows(tmp_path / "r.json") if row["step"] and "lr" in row["data"]]
    peak = max(row["data"]["lr"] for row in rows if row["step"] < start)
    rates = [row["data"]["lr"] for row in rows if row["step"] >= start]
    assert rates[0] == rates[-1] == 0 and 0.3 * peak < max(rates) < 0.7 * peak
    assert np.diff(rates).max() < peak / 10

    for file in copy.glob(f"model.ckpt-{after['global_step']}.*"):
        file.unlink()
    run_here("train", *flags)  # A stretch resumes as exactly as the rest.
    np.testing.assert_equal(read_checkpoint(copy), after)


@pytest.mark.slow
def test_a_resume_from_before_the_length_was_settled_is_exact(run, tmp_path):
    copy = shutil.copytree(run.model, tmp_path / "copy", symlinks=True)
    for file in copy.glob("model.ckpt-[2-9]?.*"):
        file.unlink()
    assert "at step 10" in run_here("train", f"--model_dir={copy}").stderr
    np.testing.assert_equal(read_checkpoint(copy), read_checkpoint(run.model))


def test_it_ends_with_its_quality_a_sample_and_commands_that_work(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = float(re.search(r"about (\S+) bits per byte", run.log)[1])
    log = run_here("eval", f"--model_dir={run.model}").stderr
    assert float(re.search(r"Bits per byte: ([\d.]+)", log)[1]) == pytest.approx(said, abs=0.01)
    assert re.search(r"A sample:\n.*\| \S", run.log)
    commands = re.findall(r"^  transformer-xl (.*)", run.log, re.M)
    *others, train_on = map(shlex.split, commands)
    assert [run_here(*command).args[0] for command in others] == ["generate", "eval"]
    assert train_on == ["train", f"--model_dir={run.model}", "--minutes=1"]


@pytest.mark.slow
def test_a_fine_tuning_keeps_the_model_and_takes_smaller_steps(run, tmp_path):
    (tmp_path / "new.txt").write_text("\n".join(sentences(300, seed=1)), encoding="utf-8")
    flags = [f"--data_dir={tmp_path}/new.txt", f"--warm_start_path={run.model}"]
    flags += [f"--model_dir={tmp_path}/m", f"--raport_file={tmp_path}/r.json", "--noamp"]
    run_here("train", *flags, "--max_passes=1")
    before, after = (
        json.loads((m / "model.json").read_text()) for m in (run.model, tmp_path / "m")
    )
    assert all(after[part] == before[part] for part in ("model", "vocabulary", "context"))
    assert after["training"]["learning_rate"] < before["training"]["learning_rate"] / 2
    assert after["training"]["train_steps"] < 30
