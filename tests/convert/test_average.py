"""The `average` command."""

import dataclasses

import numpy as np
import pytest
from support import read_weights, run_here
from tiny_models import WIKITEXT, write_model

from transformer_xl.checkpoints import bundle
from transformer_xl.checkpoints.description import ValidationScore
from transformer_xl.checkpoints.model_folder import ModelFolder
from transformer_xl.nn.initialization import zeros
from transformer_xl.nn.weights import Weights
from transformer_xl.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def mean_of_last_two(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("average") / "mean"
    run_here("average", f"--model_dir={tiny_run.folder}", f"--output={folder}", "--last=2")
    return folder


def test_each_weight_is_the_mean_of_the_newest_checkpoints(mean_of_last_two, tiny_run):
    earlier = read_weights(tiny_run.folder / "model.ckpt-8")
    newest = read_weights(tiny_run.folder / "model.ckpt-12")
    mean = read_weights(mean_of_last_two)
    for name in newest:
        np.testing.assert_allclose(mean[name], (earlier[name] + newest[name]) / 2, atol=1e-7)


def test_the_average_still_finds_its_corpus(mean_of_last_two, tmp_path):
    flags = [f"--model_dir={mean_of_last_two}", f"--raport_file={tmp_path / 'report'}"]
    assert "pplx" in run_here("eval", *flags, "--eval_batch_size=4").stderr


def test_the_average_does_not_claim_the_score_of_one_checkpoint(tmp_path):
    folder = ModelFolder(write_model(tmp_path / "model"))
    folder.describe(dataclasses.replace(folder.description(), score=ValidationScore(1, 2.5)))
    run_here("average", folder.path, folder.path, f"--output={tmp_path / 'mean'}")
    assert ModelFolder(tmp_path / "mean").description().score is None


def test_an_earlier_average_is_not_overwritten(mean_of_last_two, tiny_run):
    flags = [f"--model_dir={tiny_run.folder}", f"--output={mean_of_last_two}"]
    assert "already exists" in run_here("average", *flags, status=1).stderr


def test_one_checkpoint_is_too_few(tiny_run):
    refusal = run_here("average", f"--model_dir={tiny_run.folder}", "--last=1", status=1).stderr
    assert "two or more" in refusal


def test_last_does_not_go_with_named_checkpoints(tiny_run):
    refusal = run_here("average", tiny_run.folder, tiny_run.folder, "--last=2", status=1).stderr
    assert "Leave it out" in refusal


def test_a_named_folder_means_the_checkpoint_that_it_loads_by_default(tmp_path):
    folder = ModelFolder(write_model(tmp_path / "model"))
    folder.describe(dataclasses.replace(folder.description(), training={"use_best": True}))
    weights = {"": Weights(folder.description().model, zeros)}
    run_state = {"global_step": 2, "run/best_step": 1}
    folder.add(2, lambda prefix: bundle.write(prefix, weights, run_state))
    best = folder.checkpoint(1)
    log = run_here("average", folder.path, best, f"--output={tmp_path / 'mean'}").stderr
    assert f"Averaged {best}, {best}" in log


def test_the_ngram_embeddings_are_averaged_too(tmp_path):
    twins = [write_model(tmp_path / name, ngram_rows=11) for name in "ab"]
    run_here("average", *twins, f"--output={tmp_path / 'mean'}")
    mean = read_weights(tmp_path / "mean")
    assert mean["transformer/ngram_embed/lookup_table"].any()
    np.testing.assert_equal(mean, read_weights(twins[0]))


@pytest.mark.parametrize(
    "change",
    [
        {"pre_lnorm": True},
        {"activation": "gelu"},
        {"layer_norm_epsilon": 1e-5},
        {"d_inner": 8},
        {"vocabulary": Vocabulary.from_words(reversed(WIKITEXT.tokens))},
    ],
)
def test_models_that_differ_in_any_way_are_refused(change, tmp_path):
    models = [write_model(tmp_path / "a"), write_model(tmp_path / "b", **change)]
    refusal = run_here("average", *models, f"--output={tmp_path / 'mean'}", status=1).stderr
    [name] = change
    assert f"differ in {name}." in refusal
    assert not (tmp_path / "mean").exists()
