"""A sweep: `train --like`, then `info` as a table, as JSON and as a picture."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
from miniatures import sentences
from support import read_weights, report_rows, run_here

from transformer_xl.cli.flags import parse
from transformer_xl.config.command_settings import RunSettings
from transformer_xl.config.resolve import resolve


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on characters, and one like it on bytes."""
    project = tmp_path_factory.mktemp("sweep")
    (project / "book.txt").write_text("\n".join(sentences(600)).replace("e", "é"), "utf-8")
    flags = {"tokenizer": "char", "eval_interval": 4, "eval_batch_size": 2, "log_interval": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        run_here(*tiny.train_flags("book.txt", "a", **flags, max_eval_batch=9, seed=5, shares=0))
        run_here("train", "--like=a", "--model_dir=_b$1$", "--tokenizer=byte", "--dropout=0.2")
    return project


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "project", symlinks=True))


def info(*arguments):
    return list(map(json.loads, run_here("info", "--json", *arguments).stdout.splitlines()))


def test_the_table_has_the_scores_and_only_the_settings_that_differ(project):
    header, *lines = run_here("info", "a", "_b$1$").stdout.splitlines()
    rows = {name: values for name, *values in map(str.split, lines)}
    assert header.split() == ["a", "_b$1$"] and rows["updates"] == ["12", "12"]
    differing = {name: values for name, values in rows.items() if name.startswith("--")}
    assert differing == {"--dropout": ["0.1", "0.2"], "--tokenizer": ["char", "byte"]}
    runs = info("a", "_b$1$")
    assert rows["valid_bits_per_byte"] == [f"{run['valid_bits_per_byte']:.4f}" for run in runs]
    assert [run["settings"]["seed"] for run in runs] == [5, 5] and info("--model_dir=a") == runs[:1]
    assert len(run_here("info", *["a"] * 40).stdout.splitlines()) == 41  # A row for each.


def test_the_flags_that_info_prints_give_the_same_run_and_no_new_plan(project):
    fields = json.loads(Path("a/model.json").read_text())
    fields["training"] |= {"preset": "auto", "minutes": 3.0, "max_passes": 40.0}
    Path("a/model.json").write_text(json.dumps(fields))
    said = run_here("info", "a").stdout
    flags = " ".join(re.findall(r"(?s)(?:Architecture|Recipe):(.*?)(?:\n(?=\S)|,\s+and\s)", said))
    given, _ = parse(RunSettings, [*flags.split(), "--data_dir=book.txt"])
    again = resolve(RunSettings, given).recipe()
    differing = {
        name
        for name, value in again.items()
        if json.dumps(value) != json.dumps(fields["training"][name])
    }
    assert differing <= {"preset", "minutes", "max_passes", "cutoffs", "raport_file"}
    assert again["preset"] is None and "auto, for 3 minutes" in said


def test_the_score_is_the_one_that_eval_gives(project):
    [run] = info("a")
    run_here("eval", "--model_dir=a", "--eval_ckpt_path=best", "--max_eval_batch=9")
    measured = report_rows(Path("summary.json"))[-1]["data"]
    assert run["valid_loss"] == pytest.approx(measured["eval_loss"], abs=1e-5)
    assert run["valid_bits_per_byte"] == pytest.approx(measured["eval_bits_per_byte"], abs=1e-5)
    assert run["valid_bits_per_byte"] < 0.99 * run["valid_loss"] / np.log(2)


def test_the_time_adds_up_over_resumes_without_the_pauses(project):
    history = json.loads(Path("a/history.json").read_text())
    for row in history["rows"]:  # An update takes a minute, and a night passes after the 8th.
        began, first = (1e9, 0) if row["step"] <= 8 else (1e9 + 40_000, 8)
        elapsed = 60.0 * (row["step"] - first)
        row |= {"timestamp": str(began + elapsed), "elapsedtime": str(elapsed)}
    Path("a/history.json").write_text(json.dumps(history))
    assert info("a")[0]["minutes_trained"] == 12


@pytest.mark.slow
def test_the_plot_is_in_bits_per_byte_where_all_runs_have_them(project, tiny_run, monkeypatch):
    figure, drawn = pytest.importorskip("matplotlib.figure").Figure, []
    save = figure.savefig
    monkeypatch.setattr(figure, "savefig", lambda *a, **k: drawn.append(a[0]) or save(*a, **k))
    runs = info("a", "_b$1$", "--plot=loss.png")
    run_here("info", "a", tiny_run.folder, "--plot=loss.png")  # It replaces its own.
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")
    bits, nats = (each.axes[0] for each in drawn)
    assert (bits.get_title("left"), nats.get_title("left")[:4]) == ("Bits per byte", "Nats")
    assert len(bits.get_legend().texts) == 2
    best = [min(line.get_ydata()) for line in bits.lines[1::2]]
    assert best == pytest.approx([run["valid_bits_per_byte"] for run in runs])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("info a missing", "no checkpoint at missing"),
        ("info a --model_dir=a", "not in both ways"),
        ("info a --plot=book.txt", "must name a PNG file"),
        ("info a --plot=photo.png", "no earlier plot"),
        ("info a --plot=new.png", 'pip install "transformer-xl[plot]"'),
        ("info a _b$1$ --plot=new.png", "_b$1$ has no history"),
        ("train --model_dir=c --like=book.txt", "holds no run's settings"),
        ("train --model_dir=c --like=a --preset=auto", "both give a recipe"),
        ("train --model_dir=c --like=a --minutes=1", "for runs of auto"),
        ("train --model_dir=_b$1$ --like=c", "began with --like=a"),
    ],
)
def test_refusals(command, message, project, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    Path("photo.png").write_bytes(b"\x89PNG\r\n\x1a\n of the user's")
    Path("_b$1$/history.json").unlink()
    assert message in run_here(*command.split(), status=1).stderr
    assert not Path("c").exists() and not Path("new.png").exists()


@pytest.mark.slow
def test_like_alone_repeats_a_run_to_the_bit(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fields = json.loads((tiny_run.folder / "model.json").read_text())
    # As if auto had planned it, with a budget that would now give another length.
    fields["training"] |= {"preset": "auto", "minutes": 3.0, "max_passes": 40.0}
    Path("planned").mkdir()
    Path("planned/model.json").write_text(json.dumps(fields))
    command = ["train", "--like=planned", "--model_dir=again"]
    run_here(*command)
    np.testing.assert_equal(read_weights("again"), read_weights(tiny_run.folder))
    assert json.loads(Path("again/model.json").read_text())["training"] == fields["training"] | {
        "like": "planned",
        "raport_file": "summary.json",  # The other run's report is left alone.
    }
    assert "is finished" in run_here(*command).stderr
