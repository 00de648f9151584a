"""A model gains tokens when it is fine-tuned on new text, or when its own corpus grows."""

import math

import numpy as np
import pytest
import tiny
from miniatures import prose
from support import (
    copy_folder,
    delete_checkpoint,
    error_of,
    read_checkpoint,
    read_description,
    read_weights,
    run_here,
)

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


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """A model of characters, resumed for two steps after a Spanish file has joined its corpus.

    The resume's learning rate is 0, so the best checkpoint stays one from before.
    """
    project = tmp_path_factory.mktemp("grown")
    text = project / "text"
    text.mkdir()
    (text / "first.txt").write_text("\n".join(prose(300)), encoding="utf-8")
    options = {"tokenizer": "char", "eval_interval": 12, "max_eval_batch": 5, "use_best": True}
    run_here(*tiny.train_flags(text, project / "m", **options, eval_batch_size=2))
    (text / "spanish.txt").write_text("mañana será otro día\n" * 3, encoding="utf-8")
    flags = ["--train_steps=14", "--learning_rate=0", "--nofinal_validation"]
    log = run_here("train", f"--model_dir={project}/m", *flags).stderr
    assert read_checkpoint(project / "m")["run/best_step"] == 12
    return project / "m", log


def test_a_resume_adds_the_new_characters_of_its_corpus(grown):
    folder, log = grown
    assert "ñ" in ModelFolder(folder).vocabulary().tokens
    assert "the training text, the vocabulary from" in log
    assert {"train_text", "vocab_size"} <= read_description(folder)["changed_at"].keys()


def test_a_best_checkpoint_from_before_the_new_characters_still_loads(grown):
    folder, _ = grown
    assert transformer_xl.load(folder).score("mañana").unknown == 0


@pytest.mark.slow
def test_a_kill_before_the_first_save_with_new_characters_changes_nothing(grown, tmp_path):
    folder, _ = grown
    copy = copy_folder(folder, tmp_path / "m")
    delete_checkpoint(copy, 14)
    run_here("train", f"--model_dir={copy}", "--nofinal_validation")
    np.testing.assert_equal(read_checkpoint(copy), read_checkpoint(folder))
