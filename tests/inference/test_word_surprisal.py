"""The surprisal of words, on a bigram model whose right answers are in a table."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import json_lines
from toy_backend import bigram_logits, toy
from toy_models import LETTERS, MODELS, log_probs_of

from transformer_xl.vocabulary import Vocabulary

AWKWARD_TEXTS = st.text("ac té東🙂\u0301İ1,.-\t\n", max_size=12)
CONTEXTS = st.sampled_from(["", "a", "a ", "a\n"])
KINDS = ["bpe", "byte", "text8", "wikitext", "poems", "names"]


def surprisals(model, text, **options):
    score = model.score(text, per_word=True, **options)
    return {word.word: word.surprisal for word in score.per_word}


@pytest.mark.parametrize("kind", MODELS)
@settings(max_examples=40)
@given(AWKWARD_TEXTS, CONTEXTS)
def test_the_surprisals_are_positive_and_add_up_to_the_text(kind, text, context):
    score = MODELS[kind].score(text, context=context, per_word=True)
    found = [entry.surprisal for entry in score.per_word]
    assert sum(found) == pytest.approx(-score.log_prob / np.log(2), abs=1e-4)
    assert min(found) > -1e-4


@pytest.mark.parametrize("kind", MODELS)
@settings(max_examples=20)
@given(AWKWARD_TEXTS, CONTEXTS)
def test_the_entries_are_the_words_at_their_offsets_and_then_the_end(kind, text, context):
    entries = MODELS[kind].score(text, context=context, per_word=True).per_word
    assert all(text[entry.start : entry.end] == entry.word for entry in entries)
    assert [entry.word for entry in entries if entry.word.strip()] == text.split()
    assert entries[-1][:3] == ("", len(text), len(text))


def test_without_end_of_line_the_end_has_no_entry():
    assert list(surprisals(MODELS["bpe"], "a cat", end_of_line=False)) == ["a", "cat"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", ["a cat sat", "a cat sat "])
@pytest.mark.parametrize("end_of_line", [True, False])
def test_a_words_surprisal_does_not_depend_on_what_follows_it(kind, text, end_of_line):
    as_last_word = surprisals(MODELS[kind], text, end_of_line=end_of_line)["sat"]
    assert as_last_word == pytest.approx(surprisals(MODELS[kind], "a cat sat on")["sat"], abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "context", "text"),
    [*((kind, "a cat", " sat") for kind in KINDS), ("bpe", "a cat ", "sat")],
)
def test_a_word_after_a_context_has_its_surprisal_in_the_whole_text(kind, context, text):
    after_context = surprisals(MODELS[kind], text, context=context)["sat"]
    assert after_context == pytest.approx(surprisals(MODELS[kind], "a cat sat on")["sat"], abs=1e-4)


def test_a_word_includes_the_probability_that_it_ends_there():
    """After "o", the corpus has "in" once and "real" three times. "re" is no word."""
    corpus = LETTERS.lookup("\no in\n" + "o real\n" * 3)
    model, _ = toy(LETTERS, bigram_logits(LETTERS, corpus, smoothing=1e-4))
    assert surprisals(model, "o in")["in"] == pytest.approx(-np.log2(1 / 4), abs=0.02)
    assert surprisals(model, "o real")["real"] == pytest.approx(-np.log2(3 / 4), abs=0.02)
    assert surprisals(model, "o re")["re"] > 10


def test_in_a_word_model_an_entry_is_the_sum_of_its_tokens():
    score = MODELS["wikitext"].score("the  well-known,\ncafé.", per_word=True)
    assert [entry[:3] for entry in score.per_word] == [
        ("the", 0, 3),
        ("well-known,", 5, 16),
        ("\n", 16, 17),
        ("café.", 17, 22),
        ("", 22, 22),
    ]
    first_tokens = [0, 1, 5, 6, 8]
    expected = -np.add.reduceat(log_probs_of(score), first_tokens) / np.log(2)
    assert [entry.surprisal for entry in score.per_word] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "text", "unknown"),
    [
        ("wikitext", "the zorblax the", ["zorblax"]),
        ("wikitext", "a well-zorblax shop", ["well-zorblax"]),
        ("enwik8", "a café é shop", ["café", "é"]),  # It has no <unk>, so these lose tokens.
        ("bpe", "the zorblax 東京", []),
    ],
)
def test_each_word_says_whether_it_is_unknown(kind, text, unknown):
    entries = MODELS[kind].score(text, context="zebra ", per_word=True).per_word
    assert [entry.word for entry in entries if entry.unknown] == unknown


def test_the_command_says_for_each_word_whether_it_is_unknown(command):
    result = command(MODELS["wikitext"], "score", "--per_word", text="the zorblax the\n")
    [row] = json_lines(result.stdout)
    assert [entry["unknown"] for entry in row["per_word"]] == [False, True, False, False]


@pytest.mark.parametrize("end", ["--end_of_line", "--noend_of_line"])
def test_the_words_of_a_document_are_those_of_one_text(command, end):
    text = "the cat\n\nsat on a mat"
    rows = json_lines(
        command(MODELS["bpe"], "score", "--document", "--per_word", end, text=text).stdout
    )
    found = [entry["surprisal"] for row in rows for entry in row["per_word"] if entry["word"]]
    whole = MODELS["bpe"].score(text, per_word=True).per_word
    expected = [entry.surprisal for entry in whole if entry.word.strip()]
    assert found == pytest.approx(expected, abs=1e-4)


def test_under_the_cache_the_probabilities_of_possible_words_add_up_to_at_most_one(command):
    model, _ = toy(Vocabulary([*"\n ab"], "char"))
    flags = ["--document", "--per_word", "--cache", "--cache_theta=3", "--cache_lambda=0.9"]
    probabilities = {}
    for word in ("a", "b", "aa", "ab", "ba", "bb"):
        [row] = json_lines(command(model, "score", *flags, text="ab " * 20 + word).stdout)
        probabilities[word] = 2 ** -row["per_word"][-2]["surprisal"]
    assert 0.9 < probabilities["ab"] < sum(probabilities.values()) <= 1
