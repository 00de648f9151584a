"""The continuous cache gives the mixture of its formulas."""

import numpy as np
import pytest

from transformer_xl.config.inference_options import CacheConfig
from transformer_xl.inference.continuous_cache import ContinuousCache
from transformer_xl.inference.runner import ReadResult

LENGTH = 300
VOCAB_SIZE = 7
STATES = np.random.default_rng(0).normal(size=(LENGTH, 5)).astype(np.float32)
CONFIG = CacheConfig(cache=True, cache_size=40, cache_theta=3.0, cache_lambda=0.3)


class UniformModel:
    """Finds all tokens equally likely. Each input is the index of its hidden state in `STATES`."""

    segments_at_once = 1

    def read(self, ids, labels, hidden, outputs):
        return ReadResult(np.full(labels.shape, np.log(VOCAB_SIZE), np.float32), STATES[ids])


def cached_losses(labels, borders=()):
    """Reads the text in parts that end at `borders`."""
    cache = ContinuousCache(UniformModel(), CONFIG)
    parts = np.split(np.arange(LENGTH), borders)
    return np.hstack([cache.read(part[None], labels[None, part]).losses[0] for part in parts])


def match_length(labels, first, second):
    length = 0
    while length < min(first, 8) and labels[first - length - 1] == labels[second - length - 1]:
        length += 1
    return length


def loss_by_the_formulas(labels, now):
    earlier = np.arange(max(0, now - CONFIG.cache_size), now)
    unit_states = STATES / np.linalg.norm(STATES, axis=1, keepdims=True)
    cosines = unit_states[earlier] @ unit_states[now]
    matches = np.array([match_length(labels, then, now) for then in earlier])
    weights = np.exp(CONFIG.cache_theta * (cosines - 1)) * (1 + matches) ** 2
    cache_prob = weights[labels[earlier] == labels[now]].sum() / weights.sum()
    odds = CONFIG.cache_lambda / (1 - CONFIG.cache_lambda) * weights.sum() ** (1 / 3)
    return -np.log((1 / VOCAB_SIZE + odds * cache_prob) / (1 + odds))


@pytest.mark.parametrize("borders", [[], [1, 2, 50, 299]])
def test_the_losses_follow_the_formulas_however_the_text_is_split(borders):
    labels = np.random.default_rng(1).integers(VOCAB_SIZE, size=LENGTH)
    labels[120:135] = labels[80:95]  # A long match with the oldest states in the cache.
    labels[10:14] = labels[:4]  # A match with the start of the text.
    expected = [loss_by_the_formulas(labels, now) for now in range(1, LENGTH)]
    losses = cached_losses(labels, borders)
    np.testing.assert_allclose(losses, [np.log(VOCAB_SIZE), *expected], atol=1e-5)


def test_the_probabilities_add_up_to_one():
    before = np.random.default_rng(1).integers(VOCAB_SIZE, size=LENGTH - 1)
    losses = np.array([cached_losses(np.append(before, last))[-1] for last in range(VOCAB_SIZE)])
    assert np.exp(-losses).sum() == pytest.approx(1, abs=1e-5)
