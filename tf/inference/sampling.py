"""Draws the next token from an adaptive softmax, with temperature, top-k and top-p.

The result is exactly that of the usual way, which computes the whole distribution, sorts it and
truncates it. But the tail clusters hold most of the vocabulary and little of the probability, so
this computes a tail only when it can matter, and sorts nothing.

At the temperature t, a token is drawn in proportion to its *weight*, p^(1/t). The head of the
softmax gives the total probability P of each tail of n tokens. That bounds a tail that has not been
computed:

- None of its tokens is likelier than P, and at most P/p of them are likelier than p.
- Its weight lies between P^(1/t), if one token has it all, and n·(P/n)^(1/t), if all are equal.

The rest is rejection sampling:

1. Draw among the known tokens and the uncomputed tails, each tail with its greatest weight.
2. If a tail wins, compute it and draw within it. If the draw falls in the amount by which its
   weight was overstated, start again.
3. Accept the token if top-k and top-p keep it, which the bounds can usually tell. If they do not,
   they keep no token that is as unlikely either. So start again without all of those.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..config.inference_options import GenerateConfig
from ..system.errors import UserError

ClusterLogProbs = Callable[[int], np.ndarray]  # Computes the distribution within one cluster.
_LARGEST_EXPONENT = 30  # exp of this exceeds any vocabulary's size.


def choose_token(
    cluster_log_probs: ClusterLogProbs,
    cluster_edges: Sequence[int],
    banned: np.ndarray,
    config: GenerateConfig,
    random: np.random.Generator,
) -> int | None:
    """Returns the id of the next token, or None if all are `banned`."""
    distribution = _PartialDistribution(cluster_log_probs, cluster_edges, banned, config)
    if config.temperature == 0:
        return distribution.likeliest_token()
    return distribution.draw_token(random)


def require_number(log_prob: float) -> None:
    """Refuses the NaN that a diverged or overflowing model gives."""
    if math.isnan(log_prob):
        raise UserError(
            "The model's probabilities are NaN. Use an earlier checkpoint if training diverged,"
            " or leave --amp out."
        )


class _PartialDistribution:
    """The next token's distribution, of which the head is known, and the tails computed so far."""

    def __init__(
        self,
        cluster_log_probs: ClusterLogProbs,
        cluster_edges: Sequence[int],
        banned: np.ndarray,
        config: GenerateConfig,
    ) -> None:
        self._cluster_log_probs = cluster_log_probs
        self._edges = cluster_edges
        self._banned = banned
        self._config = config

        head = cluster_log_probs(0).astype(np.float64)
        head_tokens = cluster_edges[1]
        # By id. A token that is banned or in an uncomputed tail has -inf, or lies beyond the end.
        self._log_probs = head[:head_tokens]
        # The total log-probability of each uncomputed tail, by the number of its cluster.
        self._tails = dict(enumerate(head[head_tokens:].tolist(), start=1))

        # `_update` derives these from the two above.
        self._top_k_floor = -math.inf  # Top-k keeps no token at or below this log-probability.
        self._likeliest_known = 0
        self._peak = -math.inf  # No token, known or not, has a greater log-probability.
        self._weights = np.zeros(0)  # Of the known tokens. The peak's weight would be 1.
        self._max_tail_weights: dict[int, float] = {}
        self._min_tail_weights: dict[int, float] = {}
        self._update()

    def likeliest_token(self) -> int | None:
        """Computes tails until none of the others can hold a likelier token than the best known."""
        while self._peak > -math.inf:
            if self._log_probs[self._likeliest_known] == self._peak:
                return self._likeliest_known
            self._compute_likeliest_tail()
        return None

    def draw_token(self, random: np.random.Generator) -> int | None:
        """Runs the three steps that this module's docstring describes."""
        floor = -math.inf  # Tokens at or below this log-probability have been ruled out.
        while self._peak > -math.inf:
            tails = [tail for tail, log_prob in self._tails.items() if log_prob > floor]
            tail_weights = [self._max_tail_weights[tail] for tail in tails]
            weights = _zero_up_to(floor, self._log_probs, self._weights)
            drawn = _draw_index(weights, tail_weights, random)

            token: int | None = drawn
            if drawn >= len(weights):
                token = self._draw_within_tail(tails[drawn - len(weights)], floor, random)
            if token is None:
                continue

            if self._is_kept(self._log_probs[token]):
                return token
            floor = self._log_probs[token]
        return None

    def _draw_within_tail(self, tail: int, floor: float, random: np.random.Generator) -> int | None:
        """Computes a tail that has won a draw. Returns one of its tokens, or None to draw anew."""
        tail_log_prob = self._tails[tail]
        self._compute_tail(tail)
        start, end = self._edges[tail : tail + 2]
        log_probs = self._log_probs[start:end]

        # On this scale, a token that had all of the tail's probability would weigh 1.
        weights = self._tempered(log_probs - tail_log_prob)
        weights = _zero_up_to(max(floor, self._top_k_floor), log_probs, weights)
        overstated = max(self._weight_if_uniform(tail), 1) - weights.sum()
        drawn = _draw_index(weights, [max(overstated, 0)], random)
        return start + drawn if drawn < len(weights) else None

    # Top-k and top-p.

    def _is_kept(self, log_prob: float) -> bool:
        """Returns whether fewer than top_k tokens are likelier, and they hold less than top_p."""
        if not self._config.top_k and self._config.top_p == 1:
            return True
        while True:
            is_kept = self._is_kept_by_the_bounds(log_prob)
            if is_kept is not None:
                return is_kept
            self._compute_likeliest_tail()

    def _is_kept_by_the_bounds(self, log_prob: float) -> bool | None:
        """Returns None if the answer depends on what the uncomputed tails hold."""
        is_likelier = self._log_probs > log_prob
        count = int(np.count_nonzero(is_likelier))
        weight = (self._weights * is_likelier).sum()
        known_total = self._weights.sum()

        # At best, the tails add nothing likelier, and as much as they can to the total.
        greatest_total = sum(self._max_tail_weights.values(), known_total)
        if not self._passes_truncation(count, weight, greatest_total):
            return False

        # At worst, they add as much that is likelier as they can, and the least to the total.
        for tail, tail_log_prob in self._tails.items():
            if tail_log_prob > log_prob:
                count += int(math.exp(min(tail_log_prob - log_prob, _LARGEST_EXPONENT)))
                weight += self._max_tail_weights[tail]
        least_total = sum(self._min_tail_weights.values(), known_total)
        return True if self._passes_truncation(count, weight, least_total) else None

    def _passes_truncation(self, likelier: int, likelier_weight: float, total: float) -> bool:
        top_k = self._config.top_k
        top_p = self._config.top_p
        passes_top_k = top_k == 0 or likelier < top_k
        return passes_top_k and (top_p == 1 or likelier_weight < top_p * total)

    # Computing tails, and bounding the others.

    def _compute_likeliest_tail(self) -> None:
        self._compute_tail(max(self._tails, key=self._tails.__getitem__))

    def _compute_tail(self, tail: int) -> None:
        start, end = self._edges[tail : tail + 2]
        missing = max(0, end - len(self._log_probs))
        self._log_probs = np.append(self._log_probs, np.full(missing, -np.inf))
        within_tail = self._cluster_log_probs(tail).astype(np.float64)
        self._log_probs[start:end] = within_tail + self._tails.pop(tail)
        self._update()

    def _update(self) -> None:
        """Drops what is banned or outside the top k, and weighs the rest."""
        log_probs = self._log_probs
        log_probs[self._banned[self._banned < len(log_probs)]] = -np.inf

        top_k = self._config.top_k
        if 0 < top_k < len(log_probs):
            kth_log_prob = np.partition(log_probs, -top_k)[-top_k]
            floor = math.nextafter(kth_log_prob, -math.inf)
            self._top_k_floor = floor
            self._tails = {tail: total for tail, total in self._tails.items() if total > floor}

        self._likeliest_known = int(log_probs.argmax())
        require_number(log_probs[self._likeliest_known])
        self._peak = max([log_probs[self._likeliest_known], *self._tails.values()])
        if self._config.temperature and self._peak > -math.inf:
            weights = self._tempered(log_probs - self._peak)
            self._weights = _zero_up_to(self._top_k_floor, log_probs, weights)
            self._bound_tails()

    def _bound_tails(self) -> None:
        self._max_tail_weights = {}
        self._min_tail_weights = {}
        for tail, log_prob in self._tails.items():
            as_one_token = self._tempered(log_prob - self._peak)
            if_uniform = as_one_token * self._weight_if_uniform(tail)
            self._max_tail_weights[tail] = max(as_one_token, if_uniform)
            # Top-k may keep nothing of a tail, and banned tokens may have all of its weight.
            may_be_empty = self._config.top_k or (self._banned >= self._edges[tail]).any()
            self._min_tail_weights[tail] = 0.0 if may_be_empty else min(as_one_token, if_uniform)

    def _weight_if_uniform(self, tail: int) -> float:
        """Returns a tail's weight if its tokens are all equal, over its weight as one token."""
        size = self._edges[tail + 1] - self._edges[tail]
        return float(size ** (1 - 1 / self._config.temperature))

    def _tempered(self, log_probs: Any) -> Any:
        """Returns p^(1/t), for an array or for one number."""
        if self._config.temperature == 1:
            return np.exp(log_probs)
        with np.errstate(over="ignore"):  # Near the temperature 0, weights rightly fall to 0.
            return np.exp(np.divide(log_probs, self._config.temperature))


def _zero_up_to(floor: float, log_probs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns `weights`, with 0 for each token whose log-probability is not above `floor`."""
    return weights * (log_probs > floor) if floor > -math.inf else weights


def _draw_index(weights: np.ndarray, more_weights: list[float], random: np.random.Generator) -> int:
    """Draws an index into the two sets of weights joined, in proportion to its weight."""
    if more_weights:
        weights = np.append(weights, more_weights)
    cumulative = weights.cumsum()
    return int(cumulative.searchsorted(random.random() * cumulative[-1], side="right"))
