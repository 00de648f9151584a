"""The sampler against the whole distribution, sorted, tempered and cut in the obvious way."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transformer_xl.config.inference_options import GenerateConfig
from transformer_xl.inference.sampling import NextToken

EDGES = (0, 5, 9, 20)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


class Distribution:
    def __init__(self, *logits):
        self.clusters = [log_softmax(np.float64(part)) for part in logits]
        self.cluster_edges = np.cumsum(
            [0, len(logits[0]) - len(logits[1:]), *map(len, logits[1:])]
        ).tolist()
        self.opened = 0

    @classmethod
    def random(cls, seed, scale=1.5):
        random = np.random.default_rng(seed)
        head, *tails = (random.normal(0, scale, size) for size in (7, 4, 11))
        head[5:] += 1.5  # So that some tail words are among the likeliest.
        return cls(head, *tails)

    def cluster(self, number):
        self.opened += number > 0
        return self.clusters[number][None]

    def draw(self, count, config, banned=()):
        random, banned = np.random.default_rng(0), np.array(sorted(banned), int)
        return [
            NextToken(self.cluster, 0, self.cluster_edges, banned).choose(config, random)
            for _ in range(count)
        ]

    def without_tails(self):
        return Distribution(np.log(self.expected(GenerateConfig())))

    def expected(self, config, banned=()):
        head, *tails = self.clusters
        words, ways = np.split(head, [self.cluster_edges[1]])
        log_probs = np.concatenate([words, *(w + t for w, t in zip(ways, tails, strict=True))])
        log_probs[list(banned)] = -np.inf
        order = np.argsort(-log_probs)[: (config.top_k or None) if config.temperature else 1]
        probs = np.exp(log_softmax(log_probs[order] / (config.temperature or 1)))
        probs *= (np.cumsum(probs) - probs < config.top_p) | (config.top_p == 1)
        return np.bincount(order, probs / probs.sum(), len(log_probs))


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
@pytest.mark.parametrize("tails", [True, False])
def test_frequencies_match_the_full_distribution(config, banned, tails):
    distribution, count = Distribution.random(1), 3000
    distribution = distribution if tails else distribution.without_tails()
    expected = count * distribution.expected(config, banned)
    assert expected[: EDGES[1]].sum() > 100 < expected[EDGES[1] :].sum()
    seen = np.bincount(distribution.draw(count, config, banned), minlength=EDGES[-1])
    assert not seen[expected == 0].any()
    np.testing.assert_array_less(abs(seen - expected), 4 * np.sqrt(expected) + 1)


@settings(max_examples=80)
@given(
    st.integers(0, 1000),
    st.sampled_from([0, 1e-9, 0.01, 0.5, 1, 3, 1e9]),
    st.sampled_from([0, 1, 2, 5, 6, 19, 100]),
    st.sampled_from([1e-9, 0.33, 0.71, 0.99, 1]),
    st.sets(st.integers(0, 19), max_size=19),
)
def test_exactly_the_words_that_survive_the_cut_are_drawn(seed, temperature, top_k, top_p, banned):
    distribution, config = Distribution.random(seed), GenerateConfig(temperature, top_k, top_p)
    expected = distribution.expected(config, banned)
    for form in (distribution, distribution.without_tails()):
        drawn = set(form.draw(80, config, banned))
        assert set(np.flatnonzero(expected > 0.15)) <= drawn <= set(np.flatnonzero(expected))


@pytest.mark.parametrize(
    ("config", "most"),
    [
        (GenerateConfig(temperature=0), 0),
        (GenerateConfig(), 0.06),
        (GenerateConfig(temperature=0.7), 0.03),
        (GenerateConfig(top_k=3), 0),
        (GenerateConfig(top_k=10), 0.12),
        (GenerateConfig(top_p=0.85), 0.06),
    ],
)
def test_tails_stay_closed_unless_they_can_matter(config, most):
    head = np.log([0.5, 0.25, 0.15, 0.04, 0.02, 0.03, 0.01])
    distribution = Distribution(head, np.linspace(0, 1, 100), np.linspace(0, 1, 1000))
    distribution.draw(1000, config)
    assert distribution.opened <= 1000 * most


def test_a_softmax_without_tails():
    distribution = Distribution(np.log([0.1, 0.6, 0.3]))
    assert set(distribution.draw(50, GenerateConfig(top_p=0.7))) == {1, 2}
    assert set(distribution.draw(5, GenerateConfig(temperature=0), banned={1})) == {2}


def test_words_that_tie_for_the_last_place_are_all_kept():
    distribution = Distribution(np.log([0.4, 0.2, 0.2, 0.2]), np.zeros(2))
    assert set(distribution.draw(100, GenerateConfig(top_k=2))) == {0, 1, 2}
