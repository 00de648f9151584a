"""The continuous cache (Grave et al. 2016, arXiv 1612.04426): predict from the text just read.

It remembers the last hidden states, each with the token that followed it. The more one of them is
like the present state, the likelier its token is to follow again. That guess is mixed with the
model's: theta says how much likeness counts, and lambda is the guess's share.

Two things are not in the paper. A state counts more if the same tokens led up to it, and the share
grows with the total weight of the states.
"""

from collections.abc import Sequence

import numpy as np

from ..config.inference_options import CacheConfig
from ..data_utils import Batch
from ..nn.padding import PADDING
from .batch_scoring import score_batches
from .runner import ReadResult, Scorer

_THETAS, _LAMBDAS = (2, 4, 6, 8, 11, 15, 20, 27), np.arange(0, 0.61, 0.01)
_LONGEST_MATCH = 8
_QUERIES_AT_ONCE = 128


class ContinuousCache:
    """`runner` with a cache for each stream. `endings` [V] marks the tokens that end a word."""

    def __init__(
        self,
        runner: Scorer,
        config: CacheConfig,
        endings: np.ndarray,
        thetas: Sequence[float] = (),
    ) -> None:
        self._runner, self._config, self._endings = runner, config, endings
        self._thetas = thetas or [config.cache_theta or 0.0]
        self.segments_at_once = runner.segments_at_once
        self._recent: list[_Recent] = []
        self.guesses = np.zeros(0)  # Of the last reading: [thetas, 3, streams, tokens].

    def restore(self) -> None:
        self._runner.restore()
        self._recent = []

    def read(
        self, ids: np.ndarray, labels: np.ndarray | None = None, *, hidden: bool = False
    ) -> ReadResult:
        assert labels is not None
        losses, states, _ = self._runner.read(ids, labels, hidden=True)
        size = self._config.cache_size
        self._recent = self._recent or [_Recent(size, own.shape[1]) for own in states]
        streams = zip(self._recent, states, labels, strict=True)
        guesses = [recent.guess(h, y, self._thetas, self._endings) for recent, h, y in streams]
        self.guesses = np.stack(guesses, axis=2)
        return ReadResult(np.where(labels == PADDING, 0, self.mixed(losses)), states)

    def mixed(self, losses: np.ndarray, *, of_endings: bool = False) -> np.ndarray:
        """The model's `losses` in the last reading, for its labels or for a word's ending."""
        label, ending, log_weight = self.guesses[0]
        share = self._config.cache_lambda or 0.0
        return _mixed(losses, ending if of_endings else label, log_weight, share)


class _Recent:
    """One stream's last `size` states, at length 1, and the tokens before and after them."""

    def __init__(self, size: int, width: int) -> None:
        self._size = size
        self._states = np.zeros((0, width), np.float32)
        self._tokens = np.full(_LONGEST_MATCH, PADDING)

    def guess(
        self, hidden: np.ndarray, labels: np.ndarray, thetas: Sequence[float], endings: np.ndarray
    ) -> np.ndarray:
        """[thetas, 3, tokens]: the probability of each label and of all `endings`, and the log of
        the states' total weight. A text's first label has NaN for them."""
        found = []
        for start in range(0, len(labels), _QUERIES_AT_ONCE):
            new, wanted = (array[start : start + _QUERIES_AT_ONCE] for array in (hidden, labels))
            new = new / np.maximum(np.linalg.norm(new, axis=1, keepdims=True), 1e-12)
            states, tokens = np.vstack([self._states, new]), np.hstack([self._tokens, wanted])
            age = len(self._states) + np.arange(len(new))[:, None] - np.arange(len(states))
            visible, likeness = (age > 0) & (age <= self._size), new @ states.T
            best = likeness.max(axis=1, where=visible, initial=-1)
            likeness = np.minimum(likeness - best[:, None], 0)
            equal = tokens[len(self._states) :, None] == tokens
            same = equal[_LONGEST_MATCH:, _LONGEST_MATCH:].astype(np.float32)
            boost = visible * np.square(1 + _matched(equal), dtype=np.float32)
            guesses, ends = [], endings[tokens[_LONGEST_MATCH:]].astype(np.float32)
            for theta in thetas:
                weights = np.exp(np.float32(theta) * likeness) * boost
                total, right = weights.sum(axis=1), np.einsum("qk,qk->q", weights, same)
                with np.errstate(divide="ignore", invalid="ignore"):
                    log_weight = np.log(total) + theta * (best - 1)
                    guesses.append([right / total, weights @ ends / total, log_weight])
            found.append(guesses)
            self._states = states[-self._size :]
            self._tokens = tokens[-self._size - _LONGEST_MATCH :]
        return np.concatenate(found, axis=-1)


def _matched(equal: np.ndarray) -> np.ndarray:
    """For each query and state, how many of the tokens just before them are the same."""
    shape = tuple(length - _LONGEST_MATCH for length in equal.shape)
    unbroken, count = np.ones(shape, bool), np.zeros(shape, np.uint8)
    for back in range(1, _LONGEST_MATCH + 1):
        unbroken &= equal[_LONGEST_MATCH - back : -back, _LONGEST_MATCH - back : -back]
        count += unbroken
    return count


def _mixed(
    losses: np.ndarray, guess: np.ndarray, log_weight: np.ndarray, share: float
) -> np.ndarray:
    """`share` holds at a total weight of 1. Its odds grow with the weight's cube root."""
    with np.errstate(divide="ignore", invalid="ignore"):
        log_odds = np.log(np.divide(share, 1 - share)) + log_weight / 3
        mixed = np.logaddexp(0, log_odds) - np.logaddexp(-losses, log_odds + np.log(guess))
    return np.where(np.isnan(guess), losses, mixed).astype(np.float32)


def fit(runner: Scorer, batches: Sequence[Batch], config: CacheConfig) -> dict[str, float]:
    """The best theta and lambda for one stream, of those that `config` leaves open."""
    thetas = _THETAS if config.cache_theta is None else [config.cache_theta]
    shares = _LAMBDAS if config.cache_lambda is None else [config.cache_lambda]
    endings = np.zeros(max(batch.labels.max() for batch in batches) + 1, bool)
    cache = ContinuousCache(runner, CacheConfig(cache_size=config.cache_size), endings, thetas)
    read = [(found.losses, cache.guesses) for found in score_batches(cache, batches)]
    runner.restore()  # Dynamic evaluation has learnt from that text.
    losses, guesses = (np.concatenate(parts, axis=-1) for parts in zip(*read, strict=True))
    _, share, theta = min(
        (_mixed(losses, guess, log_weight, share).mean(), round(float(share), 6), float(theta))
        for theta, (guess, _, log_weight) in zip(thetas, guesses, strict=True)
        for share in shares
    )
    return {"cache_theta": theta, "cache_lambda": share}
