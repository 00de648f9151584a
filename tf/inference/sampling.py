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
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..config.inference_options import GenerateConfig
from ..system.errors import UserError
from .runner import LazyClusters


class NextToken:
    """One `row` of `clusters`, whose first words are at `edges`, without the `banned` ids."""

    def __init__(self, clusters: LazyClusters, row: int, edges: Sequence[int], banned: np.ndarray):
        self._cluster = lambda number: clusters(number)[row].astype(np.float64)
        self._edges, self._banned, head = edges, banned, self._cluster(0)
        self._known = head[: edges[1]]  # By id, and -inf if banned or in a closed tail.
        self._closed = dict(enumerate(head[edges[1] :].tolist(), 1))

    def choose(self, config: GenerateConfig, random: np.random.Generator) -> int | None:
        """None if every token is banned."""
        self._config = config
        self._weigh()
        while self._peak > -math.inf and not config.temperature:
            if self._known[self._best] == self._peak:
                return self._best
            self._open(max(self._closed, key=self._closed.__getitem__))
        rejected = -math.inf
        while self._peak > -math.inf:
            tails = [tail for tail, log_prob in self._closed.items() if log_prob > rejected]
            weights = _above(rejected, self._known, self._weights)
            word = _draw(weights, [self._most[tail] for tail in tails], random)
            if word >= len(weights):
                tail = tails[word - len(weights)]
                (first, end), log_prob = self._edges[tail : tail + 2], self._closed[tail]
                self._open(tail)
                words = self._known[first:end]
                weights = _above(max(rejected, self._cut), words, self._tempered(words - log_prob))
                overstated = max(self._spread(tail), 1) - weights.sum()
                if (word := first + _draw(weights, [max(overstated, 0)], random)) == end:
                    continue
            if self._survives(rejected := self._known[word]):
                return word
        return None

    def _survives(self, log_prob: float) -> bool:
        """Whether fewer than top_k words are likelier, and they hold less than top_p."""
        top_k, top_p = self._config.top_k or math.inf, self._config.top_p
        while top_k < math.inf or top_p < 1:
            likelier, total = self._known > log_prob, self._weights.sum()
            count, weight = np.count_nonzero(likelier), (self._weights * likelier).sum()
            if count >= top_k or (top_p < 1 and weight >= top_p * sum(self._most.values(), total)):
                return False
            for tail, own in self._closed.items():
                total += self._least[tail]
                if own > log_prob:
                    count += int(math.exp(min(own - log_prob, 30)))
                    weight += self._most[tail]
            if count < top_k and (top_p == 1 or weight < top_p * total):
                break
            self._open(max(self._closed, key=self._closed.__getitem__))
        return True

    def _open(self, tail: int) -> None:
        first, end = self._edges[tail : tail + 2]
        self._known = np.append(self._known, np.full(max(0, end - len(self._known)), -np.inf))
        self._known[first:end] = self._cluster(tail) + self._closed.pop(tail)
        self._weigh()

    def _weigh(self) -> None:
        """Drops what is banned or below top-k. Weighs the known words, and bounds the tails."""
        known, banned, top_k, self._cut = self._known, self._banned, self._config.top_k, -math.inf
        known[banned[banned < len(known)]] = -np.inf
        if 0 < top_k < len(known):
            self._cut = math.nextafter(np.partition(known, -top_k)[-top_k], -math.inf)
            self._closed = {tail: own for tail, own in self._closed.items() if own > self._cut}
        self._best = int(known.argmax())
        self._peak = max([require_number(known[self._best]), *self._closed.values()])
        if self._config.temperature and self._peak > -math.inf:
            self._weights = _above(self._cut, known, self._tempered(known - self._peak))
            self._most, self._least = {}, {}
            for tail, own in self._closed.items():
                lumped, spread = self._tempered(own - self._peak), self._spread(tail)
                # Top-k may keep nothing of a tail, and banned words may be all of one.
                sure = not top_k and not (banned >= self._edges[tail]).any()
                self._most[tail] = lumped * max(spread, 1)
                self._least[tail] = lumped * min(spread, 1) * sure

    def _tempered(self, log_probs: Any) -> Any:
        if self._config.temperature == 1:
            return np.exp(log_probs)
        with np.errstate(over="ignore"):  # Near temperature 0, weights rightly fall to 0.
            return np.exp(np.divide(log_probs, self._config.temperature))

    def _spread(self, tail: int) -> float:
        """A tail's weight if its words are all equal, over its weight if one has it all."""
        words = self._edges[tail + 1] - self._edges[tail]
        return float(words ** (1 - 1 / self._config.temperature))


def require_number(log_prob: float) -> float:
    if math.isnan(log_prob):
        raise UserError(
            "The model's probabilities are not numbers. Use an earlier checkpoint if training"
            " diverged, or leave --amp out."
        )
    return log_prob


def _above(floor: float, log_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return weights * (log_probs > floor) if floor > -math.inf else weights


def _draw(weights: np.ndarray, more: list[float], random: np.random.Generator) -> int:
    sums = (np.append(weights, more) if more else weights).cumsum()
    return int(sums.searchsorted(random.random() * sums[-1], side="right"))
