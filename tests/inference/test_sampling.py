"""Sampling agrees with the usual way: compute the whole distribution, sort it and truncate it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_xl.config.inference_options import GenerateConfig
from transformer_xl.inference.sampling import choose_token


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


class Distribution:
    """An adaptive softmax's output. The head's logits end with one for each tail."""

    def __init__(self, head, *tails):
        self.clusters = [log_softmax(np.float64(logits)) for logits in (head, *tails)]
        sizes = [len(head) - len(tails), *map(len, tails)]
        self.cluster_edges = np.cumsum([0, *sizes]).tolist()
        self.tails_computed = 0

    @classmethod
    def random(cls, seed):
        """Has 5 tokens in the head, and tails of 4 and 11."""
        random = np.random.default_rng(seed)
        head, *tails = (random.normal(0, 1.5, size) for size in (7, 4, 11))
        head[5:] += 1.5  # So that some tokens of the tails are among the likeliest.
        return cls(head, *tails)

    def without_tails(self):
        return Distribution(self.whole_log_probs())

    def cluster_log_probs(self, cluster):
        if cluster > 0:
            self.tails_computed += 1
        return self.clusters[cluster]

    def draw(self, count, config, banned=()):
        random = np.random.default_rng(0)
        banned = np.array(sorted(banned), int)
        arguments = (self.cluster_log_probs, self.cluster_edges, banned, config, random)
        return [choose_token(*arguments) for _ in range(count)]

    def whole_log_probs(self):
        head, *tails = self.clusters
        head_tokens, tail_totals = np.split(head, [self.cluster_edges[1]])
        tail_tokens = [total + tail for total, tail in zip(tail_totals, tails, strict=True)]
        return np.concatenate([head_tokens, *tail_tokens])

    def expected_probs(self, config, banned=()):
        log_probs = self.whole_log_probs()
        log_probs[list(banned)] = -np.inf
        kept = np.argsort(-log_probs)
        if config.temperature == 0:
            return np.eye(len(log_probs))[kept[0]]
        if config.top_k:
            kept = kept[: config.top_k]
        probs = np.exp(log_softmax(log_probs[kept] / config.temperature))
        if config.top_p < 1:
            probs[np.cumsum(probs) - probs >= config.top_p] = 0
        return np.bincount(kept, probs / probs.sum(), len(log_probs))


@pytest.mark.parametrize(
    ("config", "banned"),
    [
        (GenerateConfig(), ()),
        (GenerateConfig(), {2}),
        (GenerateConfig(temperature=0.6), ()),
        (GenerateConfig(temperature=2.5), {6}),
        (GenerateConfig(top_k=4), ()),
        (GenerateConfig(top_k=12), {1}),
        (GenerateConfig(top_p=0.8), ()),
        (GenerateConfig(temperature=0.7, top_p=0.9), {7}),
        (GenerateConfig(temperature=1.8, top_p=0.6), ()),
        (GenerateConfig(temperature=1.3, top_k=8, top_p=0.8), {0}),
        (GenerateConfig(temperature=1.5, top_p=0.85), {1, 3, 5, 6, 7, 8, 12}),  # A whole tail.
    ],
)
@pytest.mark.parametrize("has_tails", [True, False])
def test_frequencies_match_the_whole_distribution(config, banned, has_tails):
    distribution = Distribution.random(1)
    if not has_tails:
        distribution = distribution.without_tails()
    count = 3000
    expected = count * distribution.expected_probs(config, banned)
    assert min(expected[:5].sum(), expected[5:].sum()) > 100  # The head and the tails both matter.

    seen = np.bincount(distribution.draw(count, config, banned), minlength=len(expected))
    assert not seen[expected == 0].any()
    np.testing.assert_array_less(abs(seen - expected), 4 * np.sqrt(expected) + 1)


@settings(max_examples=80)
@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0, 1e-9, 0.01, 0.5, 1, 3, 1e9]),
    top_k=st.sampled_from([0, 1, 2, 5, 6, 19, 100]),
    top_p=st.sampled_from([1e-9, 0.33, 0.71, 0.99, 1]),
    banned=st.sets(st.integers(0, 19), max_size=19),
)
def test_only_the_tokens_that_truncation_keeps_are_drawn(seed, temperature, top_k, top_p, banned):
    distribution = Distribution.random(seed)
    config = GenerateConfig(temperature, top_k, top_p)
    expected = distribution.expected_probs(config, banned)
    likely = set(np.flatnonzero(expected > 0.15))
    possible = set(np.flatnonzero(expected))
    assert likely <= set(distribution.draw(80, config, banned)) <= possible
    assert likely <= set(distribution.without_tails().draw(80, config, banned)) <= possible


@pytest.mark.parametrize(
    ("config", "most_tails"),
    [
        (GenerateConfig(temperature=0), 0),
        (GenerateConfig(), 60),
        (GenerateConfig(temperature=0.7), 30),
        (GenerateConfig(top_k=3), 0),
        (GenerateConfig(top_k=10), 120),
        (GenerateConfig(top_p=0.85), 60),
    ],
)
def test_a_tail_is_computed_only_when_it_can_matter(config, most_tails):
    head = np.log([0.5, 0.25, 0.15, 0.04, 0.02, 0.03, 0.01])
    distribution = Distribution(head, np.linspace(0, 1, 100), np.linspace(0, 1, 1000))
    distribution.draw(1000, config)
    assert distribution.tails_computed <= most_tails


def test_top_p_keeps_the_token_that_crosses_it():
    distribution = Distribution(np.log([0.1, 0.6, 0.3]))
    assert set(distribution.draw(50, GenerateConfig(top_p=0.7))) == {1, 2}


def test_greedy_decoding_takes_the_likeliest_token_that_is_not_banned():
    distribution = Distribution(np.log([0.1, 0.6, 0.3]))
    assert distribution.draw(1, GenerateConfig(temperature=0), banned={1}) == [2]


def test_top_k_keeps_all_tokens_that_tie_for_its_last_place():
    distribution = Distribution(np.log([0.4, 0.2, 0.2, 0.2]), np.zeros(2))
    assert set(distribution.draw(100, GenerateConfig(top_k=2))) == {0, 1, 2}
