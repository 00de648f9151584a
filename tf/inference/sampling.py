"""Exact sampling from an adaptive softmax, without sorting and with few tail clusters computed.

A word's weight is its probability to the power 1/temperature. The head gives the probability P of
each tail of n words, and that bounds what a tail can hold while it is still closed:

- no word above P, and at most P/p words above p;
- a total weight between P^(1/t) (one word has it all) and n·(P/n)^(1/t) (all are equal).

So this is rejection sampling. A closed tail is drawn as if it had its greatest weight, and opened
if it wins. A drawn word is kept if it survives top-k and top-p, which the bounds usually settle.
If it does not survive, no word as unlikely can, and the next draw leaves them all out.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..config.inference import SamplingConfig


def choose(
    cluster: Callable[[int], np.ndarray],
    edges: Sequence[int],
    config: SamplingConfig,
    banned: np.ndarray,
    random: np.random.Generator,
) -> int:
    """The next token, which is none of `banned`. The other arguments are those of `NextToken`."""
    if len(edges) > 2:
        return NextToken(cluster, edges, config, banned).choose(random)
    # Without tails the whole distribution is at hand, and needs no bounds.
    log_probs = cluster(0).astype(np.float64)
    log_probs[banned] = -np.inf
    if not config.temperature:
        return int(log_probs.argmax())
    weights = log_probs - log_probs.max()
    if config.temperature != 1:
        with np.errstate(over="ignore"):
            weights /= config.temperature
    np.exp(weights, out=weights)
    if 0 < config.top_k < len(weights):
        weights *= log_probs >= np.partition(log_probs, -config.top_k)[-config.top_k]
    if config.top_p == 1:
        return _draw(weights, random)
    enough = config.top_p * weights.sum()
    while True:
        token = _draw(weights, random)
        weights *= log_probs > log_probs[token]
        if weights.sum() < enough:
            return token


class NextToken:
    """One distribution over the next token, of which only the head is known at first.

    `cluster(i)` computes the log-probabilities within the words from `edges[i]` to `edges[i + 1]`.
    Those of the head, cluster 0, end with one for each tail. `banned` ids rise, and leave some.
    """

    def __init__(
        self,
        cluster: Callable[[int], np.ndarray],
        edges: Sequence[int],
        config: SamplingConfig,
        banned: np.ndarray,
    ) -> None:
        self._cluster, self._edges, self._config = cluster, edges, config
        # By cluster, counted from its first word.
        self._banned = list(
            map(np.subtract, np.split(banned, banned.searchsorted(edges[1:-1])), edges)
        )
        self._known = np.zeros(0)  # Log-probabilities of the words in `_opened`, end to end.
        self._opened: list[range] = []
        head = cluster(0).astype(np.float64)
        self._tails = head[edges[1] :]  # -inf once it is open.
        self._add(0, head[: edges[1]])

    def choose(self, random: np.random.Generator) -> int:
        with np.errstate(over="ignore"):  # Near temperature 0, weights rightly fall to 0.
            place = self._sample(random) if self._config.temperature else self._likeliest()
        for words in self._opened:
            if place < len(words):
                break
            place -= len(words)
        return words[place]

    def _likeliest(self) -> int:
        while self._tails.max(initial=-np.inf) > self._known.max():
            self._open(int(self._tails.argmax()))
        return int(self._known.argmax())

    def _sample(self, random: np.random.Generator) -> int:
        self._weigh()
        rejected = -np.inf
        while True:
            floor = max(rejected, np.nextafter(self._kth, -np.inf))
            weights = np.append(
                self._weights * (self._known > floor), self._most * (self._tails > floor)
            )
            place, count = _draw(weights, random), len(self._known)
            if place >= count:
                tail = place - count
                within = np.exp(self._open(tail) / self._config.temperature)
                within *= self._known[count:] > floor
                overstated = max(self._spread(tail), 1) - within.sum()
                place = count + _draw(np.append(within, max(overstated, 0)), random)
                self._weigh()
                if place == len(self._known):
                    continue
            if self._survives(self._known[place]):
                return place
            rejected = self._known[place]

    def _survives(self, log_prob: float) -> bool:
        """Whether fewer than top_k words are likelier, and they hold less than top_p."""
        top_k, top_p = self._config.top_k or math.inf, self._config.top_p
        while top_k < math.inf or top_p < 1:
            likelier, rivals = self._known > log_prob, self._tails > log_prob
            count, weight = np.count_nonzero(likelier), (self._weights * likelier).sum()
            if count >= top_k or (top_p < 1 and weight >= top_p * self._total_at_most):
                return False
            count += np.floor(np.exp(np.minimum(self._tails[rivals] - log_prob, 50))).sum()
            weight += self._most[rivals].sum()
            if count < top_k and (top_p == 1 or weight < top_p * self._total_at_least):
                break
            self._open(int(self._tails.argmax()))
            self._weigh()
        return True

    def _weigh(self) -> None:
        """The known words' weights, each closed tail's greatest, and what top-k leaves of all."""
        temperature, top_k = self._config.temperature, self._config.top_k
        peak = max(self._known.max(), self._tails.max(initial=-np.inf))
        self._weights = np.exp((self._known - peak) / temperature)
        lumped = np.exp((self._tails - peak) / temperature)
        spread = np.array([self._spread(tail) for tail in range(len(lumped))])
        self._most = lumped * np.maximum(spread, 1)
        self._kth, kept = -np.inf, self._weights
        if 0 < top_k < len(self._known):
            places = np.argpartition(self._known, -top_k)[-top_k:]
            self._kth, kept = self._known[places[0]], self._weights[places]
        # Top-k may keep nothing of a tail, and banned words may be all of one.
        sure = [not top_k and not len(banned) for banned in self._banned[1:]]
        self._total_at_least = kept.sum() + (lumped * np.minimum(spread, 1) * sure).sum()
        self._total_at_most = kept.sum() + self._most[self._tails > self._kth].sum()

    def _spread(self, tail: int) -> float:
        """A tail's weight if its words are all equal, over its weight if one has it all."""
        return float(len(self._words(tail + 1)) ** (1 - 1 / self._config.temperature))

    def _open(self, tail: int) -> np.ndarray:
        within = self._cluster(tail + 1).astype(np.float64)
        self._add(tail + 1, within + self._tails[tail])
        self._tails[tail] = -np.inf
        return within

    def _add(self, cluster: int, log_probs: np.ndarray) -> None:
        log_probs[self._banned[cluster]] = -np.inf
        self._known = np.append(self._known, log_probs)
        self._opened.append(self._words(cluster))

    def _words(self, cluster: int) -> range:
        return range(*self._edges[cluster : cluster + 2])


def _draw(weights: np.ndarray, random: np.random.Generator) -> int:
    sums = weights.cumsum()
    return int(sums.searchsorted(random.random() * sums[-1], side="right"))
