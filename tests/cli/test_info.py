"""`info`, on one run and on a sweep made with `train --like`: as text, as JSON and as a picture."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
from miniatures import long_prose, sentences
from support import (
    copy_folder,
    editing_description,
    error_of,
    info_json,
    read_description,
    read_weights,
    report_rows,
    reported,
    run_here,
)

from transformer_xl.config.command_settings import RunSettings
from transformer_xl.config.resolve import resolve
from transformer_xl.main import parse_flags

B = "_b$1$"  # matplotlib would hide this name in a legend, or read it as a formula.
AS_IF_PLANNED_BY_AUTO = {"preset": "auto", "minutes": 3.0, "max_passes": 40.0}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The run `a` on characters, and the run `B` like it on bytes. Each validates on 9 batches."""
    project = tmp_path_factory.mktemp("sweep")
    (project / "book.txt").write_text("\n".join(sentences(600)).replace("e", "é"), "utf-8")
    flags = {"tokenizer": "char", "log_interval": 2, "seed": 5, "shares": 0}
    flags |= {"eval_interval": 4, "eval_batch_size": 2, "max_eval_batch": 9}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        run_here(*tiny.train_flags("book.txt", "a", **flags, final_validation=True))
        run_here("train", "--like=a", f"--model_dir={B}", "--tokenizer=byte", "--dropout=0.2")
    return project


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_folder(trained, tmp_path / "project"))


def table_and_caveats(*names):
    """Returns the table's cells by their row's label, and the text below the table."""
    table, _, caveats = run_here("info", *names).stdout.partition("\n\n")
    header, *lines = table.splitlines()
    assert header.split() == list(map(str, names))
    return {label: cells for label, *cells in map(str.split, lines)}, " ".join(caveats.split())


# One run.


def test_it_describes_the_model_and_its_run(tiny_run, tiny_corpus):
    parameters = sum(value.size for value in read_weights(tiny_run.folder).values())
    info = run_here("info", f"--model_dir={tiny_run.folder}").stdout
    facts = [f"{parameters:,}", "--n_layer=1", str(tiny_corpus), "12 of 12, 2.40 epochs"]
    for fact in [*facts, "--dropatt=0.1"]:
        assert fact in info


def test_the_printed_flags_give_the_same_run_and_no_new_plan(project):
    with editing_description("a") as description:
        description["training"] |= AS_IF_PLANNED_BY_AUTO
    info = run_here("info", "a").stdout
    assert "auto, for 3 minutes" in info
    paragraphs = re.findall(
        r"(?s)(?:Architecture|Training flags):(.*?)(?:\n(?=\S)|,\s+and\s)", info
    )
    given, _ = parse_flags(RunSettings, [*" ".join(paragraphs).split(), "--data_dir=book.txt"])
    again = json.loads(json.dumps(resolve(RunSettings, given).flags_to_record()))
    differing = {name for name, value in again.items() if value != description["training"][name]}
    assert differing <= {*AS_IF_PLANNED_BY_AUTO, "cutoffs", "raport_file"}
    assert again["preset"] is None


def assert_is_score_of_eval(facts, *flags):
    run_here("eval", f"--model_dir={facts['name']}", "--eval_ckpt_path=best", *flags)
    measured = report_rows(Path("summary.json"))[-1]["data"]
    assert facts["valid_loss"] == pytest.approx(measured["eval_loss"], abs=1e-5)
    assert facts["valid_bits_per_byte"] == pytest.approx(measured["eval_bits_per_byte"], abs=1e-5)


@pytest.mark.parametrize("name", ["a", B])
def test_the_score_is_that_of_the_whole_valid_split(name, project):
    [facts] = info_json(name)
    assert_is_score_of_eval(facts)
    assert "on the whole valid split" in " ".join(run_here("info", name).stdout.split())


def test_without_a_final_validation_the_score_is_the_best_periodic_one(project):
    with editing_description("a") as description:
        description["score"] = None
    assert_is_score_of_eval(info_json("a")[0], "--max_eval_batch=9")


def test_bits_per_byte_count_the_bytes_of_a_character(project):
    [facts] = info_json("a")
    assert facts["valid_bits_per_byte"] < 0.99 * facts["valid_loss"] / np.log(2)


def test_the_overlap_is_shown_beside_the_score(project):
    overlap = read_description("a")["corpus"]["settings"]["overlap"]["valid"]
    assert info_json("a")[0]["valid_overlap"] == overlap
    assert table_and_caveats("a", B)[0]["valid_overlap"] == [f"{overlap:.1%}"] * 2
    info = " ".join(run_here("info", "a").stdout.split())
    assert re.search(
        r"valid split Overlap: Of the valid split, \S+% also occurs in the train", info
    )


@pytest.mark.slow
def test_a_fine_tuning_on_the_parents_own_text_shows_that_with_its_score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = long_prose(1500)
    Path("works.txt").write_text("\n".join(lines), "utf-8")
    Path("play.txt").write_text("\n".join(lines[:300]), "utf-8")
    run_here(*tiny.train_flags("works.txt", "parent", tokenizer="byte", train_steps=1))
    options = {"warm_start_path": "parent", "train_steps": 1, "final_validation": True}
    log = run_here(*tiny.train_flags("play.txt", "tuned", **options)).stderr
    sentence = "also occurs in the parent model's training text. So its score is better"
    assert sentence in log.partition("Score at step")[2]
    assert sentence in " ".join(run_here("info", "tuned").stdout.split())
    assert info_json("tuned")[0]["valid_parent_overlap"] > 0.5


def test_the_time_adds_up_over_resumes_without_the_pauses(project):
    history = json.loads(Path("a/history.json").read_text())
    for row in history["rows"]:  # A step takes a minute, and a night passes after the 8th.
        began, first_step = (1e9, 0) if row["step"] <= 8 else (1e9 + 40_000, 8)
        elapsed = 60.0 * (row["step"] - first_step)
        row |= {"timestamp": str(began + elapsed), "elapsedtime": str(elapsed)}
    Path("a/history.json").write_text(json.dumps(history))
    assert info_json("a")[0]["minutes_trained"] == 12


# Several runs.


def test_the_table_has_the_scores(project):
    rows, _ = table_and_caveats("a", B)
    scores = [f"{facts['valid_bits_per_byte']:.4f}" for facts in info_json("a", B)]
    assert rows["valid_bits_per_byte"] == scores
    assert rows["steps"] == ["12", "12"]


def test_the_table_has_only_the_flags_that_differ(project):
    rows, _ = table_and_caveats("a", B)
    flags = {label: cells for label, cells in rows.items() if label.startswith("--")}
    assert flags == {"--dropout": ["0.1", "0.2"], "--tokenizer": ["char", "byte"]}


def test_many_runs_get_a_row_each(project):
    assert len(run_here("info", *["a"] * 40).stdout.splitlines()) == 41


def test_json_has_every_setting_and_the_released_keys(project):
    runs = info_json("a", B)
    assert [facts["settings"]["seed"] for facts in runs] == [5, 5]
    assert {"name", "parameters", "updates", "passes", "minutes_trained"} <= runs[0].keys()
    assert info_json("--model_dir=a") == runs[:1]


def test_two_tokenizers_are_scored_on_the_same_text(project):
    first, second = info_json("a", B)
    assert first["valid_text_digest"] == second["valid_text_digest"]
    assert table_and_caveats("a", B)[1] == ""


def test_it_says_when_runs_were_scored_on_different_text(project):
    with editing_description(B) as description:
        description["score"]["text_digest"] = "another"
    _, caveats = table_and_caveats("a", B)
    assert caveats == f"These were scored on different text, and cannot be compared: a against {B}."


def test_it_says_when_a_score_is_only_that_of_a_periodic_validation(project):
    with editing_description(B) as description:
        description["score"] = None
    assert table_and_caveats("a", B)[1].startswith(f"{B} has had no final validation")


def test_it_says_when_runs_were_trained_on_different_text(project, tiny_run):
    _, caveats = table_and_caveats("a", B, tiny_run.folder)
    assert caveats == f"These were trained on different text: a and {B} against {tiny_run.folder}."


def test_with_json_the_caveats_go_to_the_log(project, tiny_run):
    log = run_here("info", "--json", "a", tiny_run.folder).stderr
    assert "Warning: These were trained on different text" in log


@pytest.mark.slow
def test_like_alone_repeats_a_run_to_the_bit(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    description = read_description(tiny_run.folder)
    description["training"] |= AS_IF_PLANNED_BY_AUTO  # That budget would now give another length.
    Path("planned").mkdir()
    Path("planned/model.json").write_text(json.dumps(description))
    command = ["train", "--like=planned", "--model_dir=again"]
    run_here(*command)
    np.testing.assert_equal(read_weights("again"), read_weights(tiny_run.folder))
    own = {"like": "planned", "raport_file": "summary.json"}  # The other's report is left alone.
    assert read_description("again")["training"] == description["training"] | own
    assert "is finished" in run_here(*command).stderr


# The plot.


@pytest.fixture
def plot(project, monkeypatch):
    """Runs `info --plot=loss.png` on some runs, and returns the axes that it drew."""
    figure_class = pytest.importorskip("matplotlib.figure").Figure
    save = figure_class.savefig
    figures = []

    def note_and_save(figure, *arguments, **options):
        figures.append(figure)
        save(figure, *arguments, **options)

    def run(*names):
        run_here("info", *names, "--plot=loss.png")
        assert Path("loss.png").read_bytes().startswith(b"\x89PNG")
        return figures[-1].axes[0]

    monkeypatch.setattr(figure_class, "savefig", note_and_save)
    return run


@pytest.mark.slow
def test_the_plot_is_in_bits_per_byte_if_all_runs_have_them(plot):
    axes = plot("a", B)
    assert axes.get_title("left") == "Bits per byte"
    assert len(axes.get_legend().texts) == 2
    _training_line, validation_line, *_ = axes.lines
    validations = reported("a.json", "valid_bits_per_byte")
    assert list(validation_line.get_ydata()) == list(validations.values())


@pytest.mark.slow
def test_a_plot_in_nats_replaces_an_earlier_plot(plot, tiny_run):
    plot("a")
    assert plot("a", tiny_run.folder).get_title("left") == "Nats per token"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("info a missing", "no checkpoint at missing"),
        ("info a --model_dir=a", "both as arguments and by a flag"),
        ("info a --plot=book.txt", "must name a PNG file"),
        ("info a --plot=photo.png", "no earlier plot"),
        ("info a --plot=new.png", "Run: pip install matplotlib"),
        (f"info a {B} --plot=new.png", f"{B} has no history"),
        ("train --model_dir=c --like=book.txt", "holds no run's settings"),
        ("train --model_dir=c --like=a --preset=auto", "both supply hyperparameters"),
        ("train --model_dir=c --like=a --minutes=1", "for runs of auto"),
        (f"train --model_dir={B} --like=c", "began with --like=a"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(command, message, project, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    Path("photo.png").write_bytes(b"\x89PNG\r\n\x1a\n of the user's")
    Path(B, "history.json").unlink()
    assert message in error_of(*command.split())
    assert not Path("c").exists() and not Path("new.png").exists()
