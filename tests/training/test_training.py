"""What a run does and says, through the command line."""

import json
import math
import os
import re
from pathlib import Path

import numpy as np
import pytest
import tiny
from support import error_of, read_weights, report_rows, reported, run_here
from terminal import Terminal

STEP_LINE = (
    r"INFO:tensorflow:step \d+ \| lr \d\.\d{9} \| loss \d+\.\d\d \| pplx [ \d]{4,}\.\d\d,"
    r" bpc [ \d]{2,}\.\d{4}, tok/s [ \d]{6,}"
)


def test_the_log_has_nvidias_lines(tiny_run):
    log = tiny_run.log
    parameters = sum(value.size for value in read_weights(tiny_run.folder).values())
    assert len(re.findall(f"^{STEP_LINE}$", log, re.M)) == 6
    assert f"INFO:tensorflow:#params: {parameters}\n" in log
    assert "INFO:tensorflow:n_token 42\nINFO:tensorflow:num of batches " in log
    assert f"INFO:tensorflow:Model saved in path: {tiny_run.folder}/model.ckpt" in log
    assert re.search(r"^INFO:tensorflow:Training throughput: [ \d]{6,} tok/s$", log, re.M)


def test_only_nvidias_lines_have_nvidias_prefix(tiny_run):
    nvidias = r"step |#params|n_token|num of batches|Model saved|Training throughput"
    assert not re.search(f"^INFO:tensorflow:(?!{nvidias})", tiny_run.log, re.M)


def test_the_report_has_dlloggers_format(tiny_run):
    lines = Path(f"{tiny_run.folder}.json").read_text().splitlines()
    assert all(line.startswith("DLLL {") for line in lines)
    rows = [json.loads(line.removeprefix("DLLL ")) for line in lines]
    for key in ("timestamp", "datetime", "elapsedtime"):
        assert all(isinstance(row[key], str) for row in rows)
    assert {row["metric"]: row["metadata"]["unit"] for row in rows[:4]} == {
        "eval_avg_latency": "ms",
        "eval_ppl": None,
        "eval_avg_throughput": "tokens/s",
        "train_throughput": "tokens/s",
    }


def test_the_report_has_nvidias_figures_and_ends_with_a_summary(tiny_run):
    first, *_, summary = report_rows(Path(f"{tiny_run.folder}.json"))
    assert {"lr", "train_loss", "train_perplexity", "train_throughput"} <= set(first["data"])
    assert summary["step"] == []
    assert list(summary["data"]) == ["train_throughput"]


@pytest.fixture(scope="module")
def on_a_terminal(tiny_corpus, tmp_path_factory):
    """Trains with --profile on a terminal. Returns the folder and the terminal."""
    folder = tmp_path_factory.mktemp("terminal") / "m"
    flags = tiny.train_flags(tiny_corpus, folder, log_interval=4, profile=True)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    with Terminal(columns=120) as terminal:
        assert terminal.start(*flags, env=environment).wait() == 0
    return folder, terminal


@pytest.mark.slow
def test_a_run_without_auto_keeps_nvidias_lines_on_a_terminal(on_a_terminal):
    _, terminal = on_a_terminal
    assert sum(bool(re.fullmatch(STEP_LINE, line)) for line in terminal.lines) == 3
    assert any(re.match(r"\S+ of \S+ passes", line) for line in terminal.lines)


@pytest.mark.slow
def test_a_run_without_auto_has_a_progress_bar_too(on_a_terminal):
    _, terminal = on_a_terminal
    assert re.search(r"Training.*\d+/12 \[.*<\d\d:\d\d", terminal.output)


@pytest.mark.slow
def test_tensorflows_own_messages_are_hidden(on_a_terminal):
    _, terminal = on_a_terminal
    assert not re.search(r"^[EWIF]\d{4} |^WARNING|\.cc:", "\n".join(terminal.lines), re.M)


@pytest.mark.slow
def test_profile_writes_a_trace(on_a_terminal):
    folder, _ = on_a_terminal
    assert list(folder.glob("plugins/profile/*/*.xplane.pb"))


@pytest.fixture(scope="module")
def validated(tiny_corpus, tmp_path_factory):
    """The tiny run with validations, and with a target that it misses. Returns folder and log."""
    folder = tmp_path_factory.mktemp("validated") / "m"
    options = tiny.BUSY | {"eval_interval": 3, "eval_batch_size": 4, "target_perplexity": 1.5}
    return folder, run_here(*tiny.train_flags(tiny_corpus, folder, **options), status=3).stderr


@pytest.mark.slow
def test_validation_does_not_change_the_weights(validated, tiny_run):
    folder, _ = validated
    assert list(reported(f"{folder}.json", "valid_loss")) == [3, 6, 9, 12]
    np.testing.assert_equal(read_weights(folder), read_weights(tiny_run.folder))


@pytest.mark.slow
def test_the_target_perplexity_is_compared_with_the_last_validation(validated):
    folder, log = validated
    perplexity = reported(f"{folder}.json", "valid_perplexity")[12]
    assert f"Target missed: perplexity {perplexity:.2f} is above 1.5" in log


@pytest.mark.slow
def test_random_tokens_cannot_be_learnt(tmp_path):
    for seed, split in enumerate(("train", "valid", "test")):
        words = np.random.default_rng(seed).integers(32, size=30_000 if split == "train" else 2000)
        (tmp_path / f"{split}.txt").write_text(" ".join(map(str, words)) + "\n")
    options = {"optimizer": "adam", "train_steps": 300, "eval_interval": 300}
    run_here(*tiny.train_flags(tmp_path, tmp_path / "m", **options))
    loss = reported(tmp_path / "m.json", "valid_loss")[300]
    assert loss == pytest.approx(math.log(32), abs=0.05)


@pytest.mark.slow
def test_a_huge_learning_rate_stops_the_run_before_any_save(tiny_corpus, tmp_path):
    options = {"optimizer": "adam", "learning_rate": 1e30, "train_steps": 500, "log_interval": 10}
    message = error_of(*tiny.train_flags(tiny_corpus, tmp_path / "m", **options, save_steps=5))
    assert "diverged" in message and "--learning_rate" in message
    assert not list(tmp_path.glob("m/model.ckpt*"))
