"""The entropy at each token, on a bigram model whose right answers are in a table."""

import numpy as np
import pytest
from toy_backend import toy
from toy_models import LETTERS, MODELS


def test_each_token_gets_the_entropy_of_the_distribution_that_predicted_it():
    model, backend = toy(LETTERS)
    entropy_after = -(np.exp(backend.table) * backend.table).sum(axis=1)
    texts = ["the cat", "", "a"]
    for text, score in zip(texts, model.score(texts, context="on ", entropy=True), strict=True):
        assert score.entropy == pytest.approx(entropy_after[LETTERS.lookup(f" {text}")], abs=1e-5)


def test_impossible_tokens_add_no_entropy():
    logits = np.full((len(LETTERS), len(LETTERS)), -np.inf)
    logits[:, :4] = 0
    model, _ = toy(LETTERS, logits)
    assert model.score("a b", entropy=True).entropy == pytest.approx([np.log(4)] * 4)


def test_entropy_is_none_unless_it_is_asked_for():
    assert MODELS["bpe"].score("the cat").entropy is None


def test_asking_for_entropy_changes_no_other_result():
    options = {"per_word": True, "end_of_line": False}
    plain = MODELS["bpe"].score("the cat sat", **options)
    with_entropy = MODELS["bpe"].score("the cat sat", entropy=True, **options)
    assert len(with_entropy.entropy) == plain.tokens
    assert (with_entropy.per_token, with_entropy.per_word) == (plain.per_token, plain.per_word)


def test_entropy_is_refused_under_the_cache(command):
    flags = ["--entropy", "--document", "--cache"]
    result = command(MODELS["bpe"], "score", *flags, text="a\n", status=1)
    assert "--entropy does not go with --cache" in result.stderr
