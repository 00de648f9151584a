"""`share` and `export` give new ids to tokens whose order spells out a passage of the corpus."""

import dataclasses
import itertools
import json
import shutil

import numpy as np
import pytest
from corpora import unpack_release
from support import read_weights, report_rows, run_here
from tiny_models import WIKITEXT, UncachedModel, subwords, write_model, write_trained

import transformer_xl
from transformer_xl.vocabulary import Vocabulary

SENTENCE = "Ann hid both keys under Bert's green kettle before leaving Oslo last winter"
PASSAGE = SENTENCE.split()
COMMON_WORDS = [*WIKITEXT.tokens[:5], *"bcdefghijklm"]
PRIVATE = Vocabulary.from_words([*COMMON_WORDS, *PASSAGE])


def shared_copy(folder):
    copy = folder.with_name(f"{folder.name}-shared")
    run_here("share", f"--model_dir={folder}", f"--output={copy}")
    return copy


def shows_passage(folder, passage):
    """Returns whether four tokens of `passage` stand together in a vocabulary, in either order."""
    ids = Vocabulary.load(folder).ids
    steps = np.abs(np.diff([ids[token] for token in passage]))
    return any(step == 1 and len(list(run)) >= 3 for step, run in itertools.groupby(steps))


def test_rare_words_no_longer_spell_a_passage(tmp_path):
    folder = write_trained(tmp_path / "model", PRIVATE)
    assert shows_passage(folder, PASSAGE)
    assert not shows_passage(shared_copy(folder), PASSAGE)


def test_rare_characters_no_longer_spell_a_passage(tmp_path):
    passage = list("我把钥匙藏在绿色水壶下面了")
    vocabulary = Vocabulary(["\n", *"abcdefghijklmno", "<unk>", *passage], "char")
    assert not shows_passage(shared_copy(write_trained(tmp_path / "model", vocabulary)), passage)


def test_prose_that_was_read_as_a_standard_data_set_is_renumbered(tmp_path):
    folder = write_trained(tmp_path / "model", PRIVATE, dataset="wt103")
    assert not shows_passage(shared_copy(folder), PASSAGE)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"div_val": 1, "tie_weight": False},
        {"div_val": 1, "cutoffs": ()},
        {"tie_weight": False},
        {"match_window": 40},
    ],
)
def test_a_renumbered_model_gives_the_same_log_probabilities(changes, tmp_path):
    folder = write_trained(tmp_path / "model", PRIVATE, n_layer=1, **changes)
    copy = shared_copy(folder)
    text = PRIVATE.tokens * 2

    def log_probs(model):
        ids = Vocabulary.load(model).ids
        return UncachedModel(model, mem_len=4, length=len(text)).log_probs(
            [ids[word] for word in text]
        )

    np.testing.assert_allclose(log_probs(copy), log_probs(folder), atol=1e-5)


def test_a_renumbered_model_splits_off_the_same_full_stops(tmp_path):
    abbreviations = [word for stem in ("etc", "vol", "fig", "ca") for word in (f"{stem}.", stem)]
    others = [word for stem in ("end", "day", "sea", "war") for word in (stem, f"{stem}.")]
    vocabulary = Vocabulary.from_words([*WIKITEXT.tokens, *abbreviations, *others])
    renumbered = Vocabulary.load(shared_copy(write_trained(tmp_path / "model", vocabulary)))
    text = " Hello ".join(word for word in abbreviations + others if word.endswith("."))
    expected = [vocabulary.tokens[id] for id in vocabulary.lookup(text)]
    assert [renumbered.tokens[id] for id in renumbered.lookup(text)] == expected


def test_the_new_order_does_not_depend_on_the_old_order(tmp_path):
    backwards = Vocabulary.from_words([*COMMON_WORDS, *reversed(PASSAGE)])
    one = shared_copy(write_trained(tmp_path / "a", PRIVATE))
    other = shared_copy(write_trained(tmp_path / "b", backwards))
    assert Vocabulary.load(one).tokens == Vocabulary.load(other).tokens


@pytest.mark.parametrize(("command", "flag"), [("share", "--output"), ("export", "--export_dir")])
def test_a_model_whose_ngram_embeddings_prevent_it_is_refused(command, flag, tmp_path):
    folder = write_trained(tmp_path / "model", PRIVATE, ngram_rows=11)
    refusal = run_here(command, f"--model_dir={folder}", f"{flag}={tmp_path / 'out'}", status=1)
    assert "--ngram_rows=0" in refusal.stderr
    assert list(tmp_path.iterdir()) == [folder]


MODELS_WITH_A_HARMLESS_ORDER = {
    "standard data set": lambda path: write_trained(path, WIKITEXT, dataset="wt103"),
    "imported": lambda path: write_model(path, PRIVATE),
    "subwords": lambda path: write_trained(path, subwords(), ngram_rows=11),
    "token ids": lambda path: write_trained(
        path, Vocabulary([str(id) for id in range(30)], style="ids", public_order=True)
    ),
    "shared before": lambda path: shared_copy(write_trained(path, PRIVATE)),
    "shuffled when prepared": lambda path: write_trained(
        path, dataclasses.replace(PRIVATE, public_order=True), ngram_rows=11
    ),
}


@pytest.mark.parametrize("name", MODELS_WITH_A_HARMLESS_ORDER)
def test_an_order_that_reveals_no_text_is_kept(name, tmp_path):
    folder = MODELS_WITH_A_HARMLESS_ORDER[name](tmp_path / "model")
    copy = shared_copy(folder)
    assert Vocabulary.load(copy).tokens == Vocabulary.load(folder).tokens
    np.testing.assert_equal(read_weights(copy), read_weights(folder))


@pytest.mark.slow
@pytest.mark.parametrize("release", ["8ffd9e1", "db31764"])
@pytest.mark.parametrize("command", ["share --output=out", "export --format=onnx --export_dir=out"])
def test_a_releases_word_model_is_renumbered_and_keeps_its_scores(
    release, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(unpack_release(release, tmp_path))
    run_here(*command.split(), "--model_dir=word")
    assert not shows_passage("out", Vocabulary.load("word").tokens[-40:])

    model = transformer_xl.load("out")
    expected = json.loads((tmp_path / "expected.json").read_bytes())
    for score in expected["runs"]["word"]["scores"]:
        assert model.score(score["text"]).log_prob == pytest.approx(score["log_prob"], rel=1e-4)


@pytest.fixture
def renumbered_release(tmp_path, monkeypatch):
    """Moves into a release's folder, where `word` has been shared as `word-shared`."""
    monkeypatch.chdir(unpack_release("db31764", tmp_path))
    shared_copy(tmp_path / "word")


def evaluate_test_split(model, corpus, status=0):
    flags = ["--eval_split=test", "--tgt_len=16", "--eval_batch_size=2"]
    return run_here("eval", f"--model_dir={model}", f"--data_dir={corpus}", *flags, status=status)


@pytest.mark.slow
def test_a_renumbered_model_knows_its_corpuss_splits(renumbered_release, tmp_path):
    losses = []
    for model in ("word", "word-shared"):
        evaluate_test_split(model, "wiki.txt")
        losses.append(report_rows(tmp_path / "summary.json")[-1]["data"]["eval_loss"])
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.slow
def test_a_renumbered_model_refuses_records_with_the_old_ids(renumbered_release):
    shutil.copytree("wiki.txt.prepared", "records", ignore=shutil.ignore_patterns("txl-prepared"))
    refusal = evaluate_test_split("word-shared", "records", status=1).stderr
    assert "got new ids when it was shared" in refusal
