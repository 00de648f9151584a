"""A model gains tokens when it is fine-tuned on new text, or when its own corpus grows."""

import math

import numpy as np
import pytest
import tiny
from support import error_of, read_weights, run_here

import transformer_xl
from transformer_xl.checkpoints.model_folder import ModelFolder


@pytest.fixture(scope="module")
def fine_tuned(tiny_run, tmp_path_factory):
    """The tiny run after one step on a text with ten more words. That step's learning rate is 0."""
    project = tmp_path_factory.mktemp("fine_tuned")
    text = tiny.write_corpus(project / "text", words=50, lines=100, seed=1)
    options = {"warm_start_path": tiny_run.folder, "train_steps": 1, "add_words": True}
    run_here(*tiny.train_flags(text, project / "m", **options))
    return project / "m"


@pytest.fixture(scope="module")
def models(tiny_run, fine_tuned):
    return transformer_xl.load(tiny_run.folder), transformer_xl.load(fine_tuned)


@pytest.mark.slow
def test_old_words_keep_their_ids_and_weights(tiny_run, fine_tuned):
    new = read_weights(fine_tuned)
    for name, old in read_weights(tiny_run.folder).items():
        np.testing.assert_equal(new[name][: len(old)], old)


@pytest.mark.slow
def test_new_words_become_known(models):
    assert [model.score("w41 w42 w43").unknown for model in models] == [3, 0]


@pytest.mark.slow
def test_old_words_keep_at_least_half_of_their_probability(models):
    before, after = (model.score("w1 w2 w3") for model in models)
    assert after.log_prob == pytest.approx(before.log_prob, abs=before.tokens * math.log(2))


@pytest.mark.slow
def test_a_new_word_starts_as_likely_as_the_rarest(models, tiny_run):
    _, model = models
    rarest = ModelFolder(tiny_run.folder).vocabulary().tokens[-2:]  # A tenth of the last cluster.
    log_probs = [score.per_token[0][1] for score in model.score([*rarest, "w41"])]
    assert log_probs[-1] == pytest.approx(np.mean(log_probs[:-1]), abs=1e-5)


@pytest.mark.slow
def test_a_fine_tuned_run_resumes_from_its_own_folder(fine_tuned):
    assert "is finished" in run_here("train", f"--model_dir={fine_tuned}").stderr


def test_add_words_needs_a_model_to_add_them_to(tmp_path):
    flags = tiny.train_flags(tiny.write_corpus(tmp_path / "text"), tmp_path / "m", add_words=True)
    assert "named by --warm_start_path" in error_of(*flags)
