"""The two promises, against what each release stored: its flags work, and its files open."""

import json
import re
import tarfile
from pathlib import Path

import pytest
from support import report_rows, run_here, shared

import transformer_xl

MODELS = {
    "8ffd9e1": ["word", "bpe", "char"],
    "db31764": ["auto", "word", "table", "char", "shared"],
    "cf7ba3f": ["auto", "word", "table", "char", "shared", "onnx", "onnx-int8"],
}
WITHOUT_A_RUN = {"shared", "onnx", "onnx-int8"}
ALL = [(release, model) for release, models in MODELS.items() for model in models]
FIRST_OF_EACH = [(release, models[0]) for release, models in MODELS.items()]


def mostly_slow(cases):
    """Marks all cases as slow but the first model of each release."""
    return [
        case if case in FIRST_OF_EACH else pytest.param(*case, marks=pytest.mark.slow)
        for case in cases
    ]


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    """Unpacks a release's files into the working folder, and returns its numbers."""
    with tarfile.open(shared(f"releases/{release}.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    numbers = json.loads(Path("expected.json").read_text(encoding="utf-8"))
    assert set(numbers["runs"]) == set(MODELS[release])
    return numbers


@pytest.mark.parametrize("release", MODELS)
def test_every_released_flag_is_listed_and_parses(expected):
    for command, names in expected["flags"].items():
        listed = run_here(*command.split(), "--helpfull").stdout
        assert set(names) <= set(re.findall(r"^  --(?:\[no\])?(\w+)", listed, re.M)), command
        # Flags are read in order, so the last is reached only if all the others parse.
        flags = [f"--{name}=1" for name in names]
        refusal = run_here(*command.split(), *flags, "--never_a_flag", status=1).stderr
        assert "Unknown flag --never_a_flag" in refusal, command


@pytest.mark.parametrize(("release", "model"), mostly_slow(ALL))
def test_a_stored_model_scores_generates_and_evaluates_as_it_did(expected, model):
    run = expected["runs"][model]
    loaded = transformer_xl.load(model)
    Path("lines.txt").write_text("".join(f"{row['text']}\n" for row in run["scores"]), "utf-8")
    printed = run_here("score", f"--model_dir={model}", "--input=lines.txt").stdout
    for row, score in zip(map(json.loads, printed.splitlines()), run["scores"], strict=True):
        text = score.pop("text")
        assert row["text"] == text
        assert {name: row[name] for name in score} == pytest.approx(score, rel=1e-5)
        assert loaded.score(text).log_prob == pytest.approx(score["log_prob"], rel=1e-5)
    assert run_here(*run["generate"]).stdout == run["generated"]
    assert "Parameters" in run_here("info", f"--model_dir={model}").stdout
    if "evaluate" in run:
        run_here(*run["evaluate"])
        loss = report_rows(Path("report"))[-1]["data"]["eval_loss"]
        assert loss == pytest.approx(run["test_loss"], abs=2e-5)


@pytest.mark.parametrize(
    ("release", "model"), mostly_slow(c for c in ALL if c[1] not in WITHOUT_A_RUN)
)
def test_a_stopped_run_resumes_on_its_prepared_corpus(expected, model):
    def stored():
        made = [file for file in Path().rglob("*") if file.suffix in (".ids", ".tfrecords")]
        return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in made}

    run = expected["runs"][model]
    before = stored()
    assert "Resuming from" in run_here(*run["resume"], f"--model_dir={model}").stderr
    rows = [row for row in report_rows(Path("report")) if "train_loss" in row["data"]]
    assert rows[0]["step"] <= 60 and rows[-1]["step"] == 70  # With the history that it had.
    # Under --amp the release computed in bfloat16, and this processor may choose float32.
    uses_amp = json.loads(Path(model, "model.json").read_bytes())["training"]["amp"]
    loss = pytest.approx(run["loss_after_resume"], abs=1e-3 if uses_amp else 2e-5)
    assert rows[-1]["data"]["train_loss"] == loss
    assert before and stored() == before


@pytest.mark.parametrize("release", ["8ffd9e1"])
def test_a_run_that_did_not_record_how_many_checkpoints_it_keeps_loses_none(expected):
    for step in range(1, 5):
        Path(f"word/model.ckpt-{step}.index").write_text(str(step))
    assert "--keep_checkpoints=5" in run_here("info", "--model_dir=word").stdout
    assert "--data_dir is needed" in run_here("train", "--model_dir=word", status=1).stderr
