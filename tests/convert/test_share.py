"""The folder that `share` writes, and its README."""

import json
import re
import shlex
import shutil

import pytest
import tiny
from corpora import unpack_release
from support import read_checkpoint, read_weights, report_rows, run_here
from tiny_models import write_model


def share(folder, copy, *flags):
    run_here("share", f"--model_dir={folder}", f"--output={copy}", *flags)
    return copy


def readme_of(folder):
    """Returns the README without its line breaks."""
    return " ".join((folder / "README.md").read_text("utf-8").split())


@pytest.fixture(scope="module")
def shared_run(tiny_run, tmp_path_factory):
    return share(tiny_run.folder, tmp_path_factory.mktemp("share") / "shared")


def test_a_shared_folder_has_only_these_plain_files(shared_run):
    assert sorted(file.name for file in shared_run.iterdir() if not file.is_symlink()) == [
        "README.md",
        "checkpoint",
        "model.ckpt.data-00000-of-00001",
        "model.ckpt.index",
        "model.json",
        "vocabulary.json",
        "vocabulary.txt",
    ]


def test_its_checkpoint_has_no_state_of_training(shared_run, tiny_run):
    other_keys = set(read_checkpoint(shared_run)) - set(read_weights(tiny_run.folder))
    assert other_keys == {"global_step", "run/format_version", "run/model"}


def test_it_has_the_loss_of_the_original(shared_run, tiny_run, tiny_corpus, tmp_path):
    def loss(folder):
        run_here(*tiny.eval_flags(tiny_corpus, folder, raport_file=tmp_path / "report"))
        return report_rows(tmp_path / "report")[-1]["data"]["eval_loss"]

    assert loss(shared_run) == pytest.approx(loss(tiny_run.folder), abs=1e-6)


def test_the_readmes_commands_run(shared_run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(shared_run, tmp_path / "copy"))
    readme = (shared_run / "README.md").read_text("utf-8").replace("FILE", "vocabulary.txt")
    generate, score, evaluate, _ = re.findall(r"(?m)^    transformer-xl (.*)", readme)
    assert run_here(*shlex.split(generate)).stdout.startswith("Once")
    assert "log_prob" in run_here(*shlex.split(score)).stdout
    assert "pplx" in run_here(*shlex.split(evaluate)).stderr


def test_the_readme_says_when_no_score_is_recorded(tmp_path):
    copy = share(write_model(tmp_path / "model"), tmp_path / "shared")
    assert "No score is recorded" in readme_of(copy)


def test_the_readme_has_the_score_of_the_shared_step(tmp_path):
    folder = write_model(tmp_path / "model")  # Its checkpoint is of step 1.
    times = {"timestamp": "1", "elapsedtime": "1"}
    losses = {0: 1.25, 1: 2.5, 2: 1.5}
    rows = [{**times, "step": step, "data": {"valid_loss": loss}} for step, loss in losses.items()]
    (folder / "history.json").write_text(json.dumps({"format_version": 2, "rows": rows}))
    assert "2.5000 nats" in readme_of(share(folder, tmp_path / "shared"))


@pytest.mark.slow
def test_the_score_of_a_releases_best_checkpoint_survives_being_shared_twice(tmp_path):
    run = unpack_release("db31764", tmp_path) / "auto"
    copy = share(run, tmp_path / "once", "--eval_ckpt_path=best")
    step = read_checkpoint(copy)["global_step"]
    rows = json.loads((run / "history.json").read_bytes())["rows"]
    [loss] = {row["data"].get("valid_loss") for row in rows if row["step"] == step} - {None}
    assert f"{loss:.4f} nats" in readme_of(copy) and "512 subwords" in readme_of(copy)
    assert f"{loss:.4f} nats" in readme_of(share(copy, tmp_path / "twice"))
