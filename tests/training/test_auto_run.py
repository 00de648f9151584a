"""A run of --preset=auto, from its plan to its last words."""

import re
import shlex
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from miniatures import sentences
from support import (
    copy_folder,
    delete_checkpoint,
    editing_description,
    info_json,
    read_checkpoint,
    read_description,
    report_rows,
    reported,
    run_here,
)

from transformer_xl.training import pacing
from transformer_xl.training.run import Run
from transformer_xl.training.step import Trainer

START_SECONDS = 10
STEP_SECONDS = 0.5


def train_on_a_mock_clock(*flags, status=0):
    """Trains while the start and each step take fixed times. Returns the log."""
    clock = SimpleNamespace(now=time.time() + START_SECONDS)
    clock.time = lambda: clock.now
    train_step = Trainer.train_step

    def timed_step(*arguments):
        clock.now += STEP_SECONDS
        train_step(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pacing, "time", clock)
        patch.setattr(Trainer, "train_step", timed_step)
        return run_here("train", *flags, status=status).stderr


def steps_in(minutes):
    return (60 * minutes - START_SECONDS - pacing.CLOSING_SECONDS) / STEP_SECONDS


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = tmp_path_factory.mktemp("auto")
    (project / "my book.txt").write_text("\n".join(sentences(3000)), encoding="utf-8")
    flags = [f"--data_dir={project}/my book.txt", "--minutes=1", "--n_layer=1", "--d_model=32"]
    # Without these, the run would depend on this machine's speed.
    flags += ["--eval_interval=10", "--warmup_steps=20", "--log_interval=5", "--noamp"]
    flags += ["--save_steps=10", "--keep_checkpoints=99"]
    folder = project / "my model"
    log = train_on_a_mock_clock(*flags, f"--model_dir={folder}", f"--raport_file={project}/r.json")
    steps = int(read_checkpoint(folder)["global_step"])
    return SimpleNamespace(folder=folder, flags=flags, log=log, steps=steps)


@pytest.fixture
def copy(run, tmp_path, monkeypatch):
    """A copy of the run's folder, in the working folder."""
    monkeypatch.chdir(tmp_path)
    return copy_folder(run.folder, tmp_path / "copy")


def as_if_killed_after(folder, step):
    for index in list(folder.glob("model.ckpt-*.index")):
        saved_step = int(index.stem.removeprefix("model.ckpt-"))
        if saved_step > step:
            delete_checkpoint(folder, saved_step)
    with editing_description(folder) as description:
        description.update(score=None, awaits_score=True)


# The plan and the length.


def test_the_run_is_as_long_as_the_clock_allows(run):
    assert run.steps == pytest.approx(steps_in(minutes=1), abs=2)


def test_the_length_is_announced_and_recorded(run):
    assert f"The length is settled: {run.steps} updates" in run.log
    assert read_description(run.folder)["training"]["train_steps"] == run.steps


def test_the_plan_is_announced(run):
    assert re.search("Plan for 1 minute: 1 layers? of width 32, .* subwords", run.log)


def test_info_lists_the_planned_flags(run):
    recorded = read_description(run.folder)["training"]
    info = run_here("info", f"--model_dir={run.folder}").stdout
    for name in ("tokenizer", "max_vocab", "learning_rate", "train_batch_size", "train_steps"):
        assert f"--{name}={recorded[name]}" in info


@pytest.mark.slow
def test_a_fine_tuning_keeps_the_model_and_takes_smaller_steps(run, tmp_path):
    (tmp_path / "new.txt").write_text("\n".join(sentences(300, seed=1)), encoding="utf-8")
    flags = [f"--data_dir={tmp_path}/new.txt", f"--warm_start_path={run.folder}"]
    flags += [f"--model_dir={tmp_path}/m", f"--raport_file={tmp_path}/r.json", "--noamp"]
    run_here("train", *flags, "--max_passes=1")
    before = read_description(run.folder)
    after = read_description(tmp_path / "m")
    assert all(after[part] == before[part] for part in ("model", "vocabulary", "context"))
    assert after["training"]["learning_rate"] < before["training"]["learning_rate"] / 2
    assert after["training"]["train_steps"] < 30


# After a crash.


@pytest.mark.slow
def test_a_resume_from_before_the_length_was_fixed_is_exact(run, copy):
    as_if_killed_after(copy, 10)
    assert "at step 10" in run_here("train", f"--model_dir={copy}").stderr
    np.testing.assert_equal(read_checkpoint(copy), read_checkpoint(run.folder))


@pytest.mark.slow
def test_the_same_command_finishes_the_planned_run(run, copy):
    as_if_killed_after(copy, 70)
    train_on_a_mock_clock(*run.flags, f"--model_dir={copy}")
    np.testing.assert_equal(read_checkpoint(copy), read_checkpoint(run.folder))


@pytest.mark.slow
def test_the_same_command_only_scores_a_run_that_crashed_after_its_last_step(run, copy):
    as_if_killed_after(copy, run.steps)
    train_on_a_mock_clock(*run.flags, f"--model_dir={copy}")
    assert read_checkpoint(copy)["global_step"] == run.steps
    assert read_description(copy)["score"] == pytest.approx(read_description(run.folder)["score"])


@pytest.mark.parametrize(("killed_after", "minutes"), [(70, 0.5), (None, 1)])
def test_minutes_extend_a_finished_run_or_one_that_had_another_budget(
    killed_after, minutes, run, copy, monkeypatch
):
    def stop_with_the_plan(training_run, batch_count):
        extensions.append(training_run.description.schedule_extension)
        raise KeyboardInterrupt

    extensions = []
    monkeypatch.setattr(Run, "announce", stop_with_the_plan)
    if killed_after:
        as_if_killed_after(copy, killed_after)
    run_here("train", f"--model_dir={copy}", f"--minutes={minutes}", status=128 + signal.SIGINT)
    assert extensions[0].start == (killed_after or run.steps)


# More minutes.


def test_a_finished_run_says_how_to_extend_it(copy):
    assert "Give --minutes=N to extend it" in run_here("train", f"--model_dir={copy}").stderr


@pytest.fixture(scope="module")
def extended(run, tmp_path_factory):
    """A copy of the run, after another half of a minute."""
    folder = copy_folder(run.folder, tmp_path_factory.mktemp("extended") / "m")
    flags = [f"--model_dir={folder}", f"--raport_file={folder}.json", "--log_interval=1"]
    train_on_a_mock_clock(*flags, "--minutes=0.5")
    return folder


@pytest.mark.slow
def test_an_extension_is_as_long_as_the_clock_allows(run, extended):
    added = read_checkpoint(extended)["global_step"] - run.steps
    assert added == pytest.approx(steps_in(minutes=0.5), abs=3)


@pytest.mark.slow
def test_an_extension_never_makes_the_best_checkpoint_worse(run, extended):
    assert (
        read_checkpoint(extended)["run/best_loss"] <= read_checkpoint(run.folder)["run/best_loss"]
    )


@pytest.mark.slow
def test_an_extension_warms_up_gradually_to_a_lower_peak(run, extended):
    by_step = reported(f"{extended}.json", "lr")
    first_peak = max(value for step, value in by_step.items() if step < run.steps)
    learning_rates = [value for step, value in by_step.items() if step >= run.steps]
    assert learning_rates[0] == learning_rates[-1] == 0
    assert 0.3 * first_peak < max(learning_rates) < 0.7 * first_peak
    assert np.diff(learning_rates).max() < first_peak / 10


@pytest.mark.slow
def test_the_same_command_finishes_a_crashed_extension_exactly(run, extended, tmp_path):
    copy = copy_folder(extended, tmp_path / "copy")
    as_if_killed_after(copy, read_checkpoint(extended)["global_step"] - 1)
    assert read_checkpoint(copy / "model.ckpt-100")["global_step"] > run.steps
    flags = [f"--model_dir={copy}", f"--raport_file={copy}.json", "--log_interval=1"]
    train_on_a_mock_clock(*flags, "--minutes=0.5")
    np.testing.assert_equal(read_checkpoint(copy), read_checkpoint(extended))


@pytest.mark.slow
def test_info_shows_that_like_does_not_repeat_an_extension(run, extended, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = run_here("train", f"--like={extended}", "--model_dir=like").stderr
    assert "will not repeat it exactly" in log
    table = " ".join(run_here("info", extended, "like").stdout.split())
    assert f"{extended} did not train with the same settings from start to end" in table
    assert f"schedule (extended by --minutes) at step {run.steps}." in table
    assert "like did not" not in table


# The last words.


def test_the_score_is_the_one_that_eval_gives(run, copy):
    run_here("eval", f"--model_dir={copy}")
    measured = report_rows(Path("summary.json"))[-1]["data"]["eval_bits_per_byte"]
    assert info_json(copy)[0]["valid_bits_per_byte"] == pytest.approx(measured, abs=1e-5)
    assert f"on the whole valid split: {measured:.3f} bits per byte" in run.log


def test_the_documented_line_on_the_score_stays_in_a_redirected_log(run):
    line = r"The best model, after \d+ updates, needs \S+ bits a token \(`bpc` above\) on held-out"
    assert re.search(rf"^{line} text: about \d\.\d{{3}} bits per byte\.$", run.log, re.M)


def test_the_verdict_compares_the_model_with_xz(run):
    pattern = r"After reading the training text, the file compressor xz needs (\S+) bits per byte"
    # The model has learnt the small grammar of the sentences, which xz can only approach.
    model = read_description(run.folder)["score"]["bits_per_byte"]
    assert model < float(re.search(pattern, run.log)[1]) < 3 * model


def test_the_run_ends_with_a_sample(run):
    assert re.search(r"A sample of the model's text:\n.*\| \S", run.log)


def suggested_commands(log):
    return [shlex.split(command) for command in re.findall(r"^  transformer-xl (.*)", log, re.M)]


def test_the_suggested_commands_work(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generate, evaluate, *_ = suggested_commands(run.log)
    assert run_here(*generate).stdout.strip()
    assert "of the test split" in run_here(*evaluate).stderr


@pytest.mark.slow
def test_more_time_is_suggested_after_a_short_run(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = run_here("train", f"--like={run.folder}", "--model_dir=m", "--train_steps=10").stderr
    assert "more time would help" in log
    assert suggested_commands(log)[-1] == ["train", "--model_dir=m", "--minutes=1"]


@pytest.mark.slow
def test_more_time_is_not_suggested_after_it_has_not_helped(copy):
    log = train_on_a_mock_clock(f"--model_dir={copy}", "--minutes=0.5", "--learning_rate=0")
    assert "More time did not help" in log and "More text would help" in log
    assert [command[0] for command in suggested_commands(log)] == ["generate", "eval"]
