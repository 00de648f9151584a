"""Where the continuous cache gets its theta and lambda."""

import re
import shutil
from typing import NamedTuple

import pytest
from corpora import snapshot
from support import run_here
from tiny_models import json_lines

TEXT_TOKENS = 84


class Evaluated(NamedTuple):
    loss: float
    source: str  # Where the log says that theta and lambda came from.
    flags: list[str]  # Their values, as the log gives them.


def evaluate(model, *flags):
    usual = ["--execution=graph", "--eval_batch_size=1", f"--raport_file={model}-report", "--json"]
    result = run_here("eval", f"--model_dir={model}", *usual, *flags)
    [printed] = json_lines(result.stdout)
    line = re.search("^(.*): (--cache_theta.*)", result.stderr, re.M)
    if line is None:
        return Evaluated(printed["loss"], "", [])
    return Evaluated(printed["loss"], line[1], line[2].split())


@pytest.fixture(scope="module")
def model(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitting") / "model"
    return shutil.copytree(tiny_run.folder, folder, symlinks=True)


@pytest.fixture(scope="module")
def shared_model(model):
    run_here("share", f"--model_dir={model}", f"--output={model}-shared")
    return f"{model}-shared"


@pytest.fixture(scope="module")
def new_text(model):
    """The flag for a repetitive text that is in no split."""
    path = model.parent / "text.txt"
    path.write_text("w3 w9 w1 w20 w5 w31\n" * 12)
    return f"--input={path}"


@pytest.fixture(scope="module")
def fitted(model, new_text):
    return evaluate(model, new_text, "--cache")


def test_the_cache_is_fitted_on_the_valid_split(fitted):
    assert fitted.source.endswith("of the valid split")


def test_the_cache_helps_on_a_repetitive_text(model, new_text, fitted):
    assert fitted.loss < evaluate(model, new_text).loss - 0.1


def test_score_fits_the_same_values_as_eval_and_gives_the_same_loss(model, new_text, fitted):
    flags = [new_text, "--document", "--cache", "--execution=graph"]
    result = run_here("score", f"--model_dir={model}", *flags)
    assert f"{fitted.source}: {' '.join(fitted.flags)}" in result.stderr
    log_prob = sum(row["log_prob"] for row in json_lines(result.stdout))
    assert -log_prob / TEXT_TOKENS == pytest.approx(fitted.loss, abs=1e-4)


def test_fitting_writes_nothing_into_the_model_folder(model, new_text):
    before = snapshot(model)
    evaluate(model, new_text, "--cache")
    assert snapshot(model) == before


def test_for_the_valid_split_the_cache_is_fitted_on_test(model):
    assert evaluate(model, "--cache").source.endswith("of the test split")


@pytest.mark.slow
def test_for_a_file_with_part_of_valid_the_cache_is_fitted_on_test(model, tiny_corpus, tmp_path):
    valid_lines = (tiny_corpus / "valid.txt").read_text().splitlines(keepends=True)
    (tmp_path / "text.txt").write_text("".join(valid_lines[5:15]))
    flags = [f"--input={tmp_path}/text.txt", "--document", "--cache"]
    assert "of the test split" in run_here("score", f"--model_dir={model}", *flags).stderr


@pytest.mark.slow
def test_a_file_with_both_held_out_splits_gets_the_defaults(model, tiny_corpus, tmp_path):
    text = (tiny_corpus / "test.txt").read_text() + (tiny_corpus / "valid.txt").read_text()
    (tmp_path / "text.txt").write_text(text)
    result = evaluate(model, f"--input={tmp_path}/text.txt", "--cache")
    assert result.source.startswith("Default values")


@pytest.mark.slow
def test_a_shared_model_keeps_the_fitted_values(shared_model, new_text, fitted):
    result = evaluate(shared_model, new_text, "--cache")
    assert result == (pytest.approx(fitted.loss, abs=1e-4), "From the model folder", fitted.flags)


@pytest.mark.slow
def test_a_shared_models_values_never_score_the_text_that_gave_them(shared_model, tiny_corpus):
    result = evaluate(shared_model, f"--input={tiny_corpus}/valid.txt", "--cache")
    assert result.source.startswith("Default values")


@pytest.mark.slow
def test_given_values_are_not_fitted_and_work_under_dynamic_evaluation(model, new_text, fitted):
    without_learning = ["--dynamic_eval", "--dynamic_lr=0", "--dynamic_batches=1"]
    result = evaluate(model, new_text, "--cache", *fitted.flags, *without_learning)
    assert result == (pytest.approx(fitted.loss, abs=1e-4), "", [])


@pytest.mark.slow
def test_dynamic_evaluation_forgets_the_text_that_the_cache_was_fitted_on(model):
    flags = ["--eval_split=test", "--dynamic_eval", "--dynamic_batches=1", "--dynamic_lr=1e-3"]
    flags += ["--eval_batch_size=2", "--cache", "--cache_lambda=0"]
    after_fitting = evaluate(model, *flags)
    assert "valid" in after_fitting.source
    assert after_fitting.loss == pytest.approx(evaluate(model, *flags, "--cache_theta=1").loss)


def test_a_model_whose_corpus_is_gone_is_shared_without_values(model, new_text, tmp_path):
    orphan = shutil.copytree(model, tmp_path / "orphan", symlinks=True)
    description = orphan / "model.json"
    description.write_text(description.read_text().replace("tiny_corpus", "gone"))
    run_here("share", f"--model_dir={orphan}", f"--output={tmp_path}/shared")
    assert evaluate(tmp_path / "shared", new_text, "--cache").source.startswith("Default values")


def test_sharing_refuses_a_named_corpus_that_does_not_exist(model, tmp_path):
    flags = [
        f"--model_dir={model}",
        f"--output={tmp_path}/shared",
        f"--data_dir={tmp_path}/nowhere",
    ]
    assert "nowhere" in run_here("share", *flags, status=1).stderr
