"""A run that overfits keeps its best checkpoint, and other commands use that."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from support import copy_folder, info_json, read_checkpoint, report_rows, reported, run_here

import transformer_xl


def eval_loss(*flags):
    run_here("eval", "--model_dir=m", *flags)
    return report_rows(Path("summary.json"))[-1]["data"]["eval_loss"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A project with 120 random words in each split, and a run `m` of 600 steps on them."""
    project = tmp_path_factory.mktemp("overfit")
    (project / "text").mkdir()
    for seed, split in enumerate(("train", "valid", "test")):
        words = np.random.default_rng(seed).integers(20, size=120)
        (project / "text" / f"{split}.txt").write_text(" ".join(map(str, words)) + "\n")
    options = {"optimizer": "adam", "dropout": 0, "train_steps": 600, "eval_interval": 50}
    options |= {"eval_batch_size": 4, "keep_checkpoints": 1, "use_best": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        run_here(*tiny.train_flags("text", "m", **options))
    return project


@pytest.fixture
def best(trained, tmp_path, monkeypatch):
    """Enters a copy of the project, and returns the step and the loss of the best validation."""
    monkeypatch.chdir(copy_folder(trained, tmp_path / "project"))
    losses = reported("m.json", "valid_loss")
    step = min(losses, key=losses.get)
    assert step < 600
    return SimpleNamespace(step=step, loss=losses[step])


def test_a_tiny_corpus_is_learnt_by_heart(trained):
    assert reported(trained / "m.json", "train_loss")[600] < 0.6


def test_the_best_checkpoint_is_kept_beside_the_newest(best):
    kept = {file.stem for file in Path("m").glob("*-*.index")}
    assert kept == {f"model.ckpt-{best.step}", "model.ckpt-600"}


def test_eval_uses_the_best_checkpoint(best):
    assert eval_loss() == pytest.approx(best.loss, abs=1e-6)


def test_the_newest_checkpoint_can_be_chosen(best):
    [facts] = info_json("--model_dir=m", "--eval_ckpt_path=newest")
    assert facts["checkpoint"] == "m/model.ckpt-600"


def test_a_shared_model_has_the_best_weights_and_their_score(best):
    run_here("share", "--model_dir=m", "--output=shared")
    assert f"loss {best.loss:.4f}" in run_here("info", "--model_dir=shared").stdout
    own, shared = (transformer_xl.load(path).score("1 2 3") for path in ("m", "shared"))
    assert own.log_prob == pytest.approx(shared.log_prob)


def test_the_final_validation_scores_the_best_checkpoint(best):
    # The periodic validations now read too little for the final one to reuse their result.
    run_here("train", "--model_dir=m", "--train_steps=601", "--max_eval_batch=3")
    [facts] = info_json("m")
    assert facts["best_step"] == best.step
    assert facts["valid_loss"] == pytest.approx(best.loss, abs=1e-6)


def test_on_an_edited_text_the_best_checkpoint_keeps_its_valid_split_and_its_loss(best):
    Path("text/valid.txt").write_text("3 3 " + Path("text/valid.txt").read_text())
    run_here("train", "--model_dir=m", "--train_steps=5000", "--patience=13")
    newest = read_checkpoint("m")
    assert newest["run/best_step"] == best.step
    assert newest["global_step"] == 600 + 13 * 50  # Patience has counted from 0.
    assert eval_loss() == pytest.approx(newest["run/best_loss"], abs=1e-6) == best.loss


def test_when_validation_changes_the_best_checkpoint_is_validated_again(best):
    run_here("train", "--model_dir=m", "--train_steps=601", "--max_eval_batch=3")
    best_loss = read_checkpoint("m")["run/best_loss"]
    assert eval_loss("--max_eval_batch=3") == pytest.approx(best_loss, abs=1e-6) != best.loss


def test_a_run_that_is_out_of_patience_is_finished(best):
    flags = ["--model_dir=m", "--train_steps=5000", "--patience=1", "--eval_split=test"]
    assert "is finished, at step 600. Raise --patience" in run_here("train", *flags).stderr


def test_patience_counts_from_0_when_validation_changes(best):
    run_here("train", "--model_dir=m", "--train_steps=5000", "--patience=1", "--max_eval_batch=3")
    assert read_checkpoint("m")["global_step"] == 650
