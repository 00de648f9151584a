"""The continuous cache (Grave et al. 2016, arXiv 1612.04426): predict from the text just read.

It remembers the last hidden states, each with the token that followed it. The more one of them is
like the present state, the likelier its token is to follow again. That guess is mixed with the
model's: theta says how much likeness counts, and lambda is the guess's share.

Two things are not in the paper. A state counts more if the same tokens led up to it, and the share
grows with the total weight of the states. docs/recipes.md gives what they are worth.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from ..config.evaluation import CacheConfig
from ..console import log
from ..data_utils import Batch, Corpus
from ..nn.adaptive import PADDING

_THETAS, _LAMBDAS = (2, 4, 6, 8, 11, 15, 20, 27), np.arange(0, 0.61, 0.01)
_UNFITTED = {"cache_theta": 11.0, "cache_lambda": 0.1}
_LONGEST_MATCH = 8
_FITTING_TOKENS = 16_384
_QUERIES_AT_ONCE = 128


class StateScorer(Protocol):
    segments_at_once: int

    def __call__(self, batch: Batch) -> np.ndarray: ...

    def losses_and_hidden(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]: ...

    def reset(self) -> None: ...


class _Recent:
    """One stream's last `size` states, at length 1, and the tokens before and after them."""

    def __init__(self, size: int, width: int) -> None:
        self._size = size
        self._states = np.zeros((0, width), np.float32)
        self._tokens = np.full(_LONGEST_MATCH, PADDING)

    def guess(self, hidden: np.ndarray, labels: np.ndarray, thetas: Sequence[float]) -> np.ndarray:
        """[thetas, 2, tokens]: each label's probability, and the log of the states' total weight.

        A text's first label has NaN for a probability.
        """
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
            guesses = []
            for theta in thetas:
                weights = np.exp(np.float32(theta) * likeness) * boost
                total, right = weights.sum(axis=1), np.einsum("qk,qk->q", weights, same)
                with np.errstate(divide="ignore", invalid="ignore"):
                    guesses.append([right / total, np.log(total) + theta * (best - 1)])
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


class CachingScorer:
    """`scorer` with a cache for each stream. `config` must have a theta and a lambda."""

    def __init__(self, scorer: StateScorer, config: CacheConfig) -> None:
        self._scorer, self._config = scorer, config
        self.segments_at_once = scorer.segments_at_once
        self._recent: list[_Recent] = []

    def __call__(self, batch: Batch) -> np.ndarray:
        theta, share = self._config.cache_theta, self._config.cache_lambda
        assert theta is not None and share is not None
        losses, [guessed] = self.losses_and_guesses(batch, [theta])
        return np.where(batch.labels == PADDING, 0, _mixed(losses, guessed, share))

    def losses_and_guesses(
        self, batch: Batch, thetas: Sequence[float]
    ) -> tuple[np.ndarray, np.ndarray]:
        losses, hidden = self._scorer.losses_and_hidden(batch)
        self._recent = self._recent or [
            _Recent(self._config.cache_size, h.shape[1]) for h in hidden
        ]
        streams = zip(self._recent, hidden, batch.labels, strict=True)
        return losses, np.stack([recent.guess(h, y, thetas) for recent, h, y in streams], axis=2)


def _mixed(losses: np.ndarray, guessed: np.ndarray, share: float) -> np.ndarray:
    """`share` holds at a total weight of 1. Its odds grow with the weight's cube root."""
    probability, log_weight = guessed
    with np.errstate(divide="ignore", invalid="ignore"):
        log_odds = np.log(share / (1 - share)) + log_weight / 3
        mixed = np.logaddexp(0, log_odds) - np.logaddexp(-losses, log_odds + np.log(probability))
    return np.where(np.isnan(probability), losses, mixed).astype(np.float32)


def with_cache(
    make: Callable[[int], StateScorer],
    streams: int,
    config: CacheConfig,
    corpus: Corpus | None,
    tgt_len: int,
) -> CachingScorer:
    """`make(streams)` with a cache. What `config` leaves unset is fitted on the valid split."""
    scorer = make(1 if config.needs_fitting else streams)
    if config.needs_fitting:  # On one stream, which is long enough to fill its cache.
        config = _fitted(config, scorer, corpus, tgt_len)
        scorer = scorer if streams == 1 else make(streams)
    return CachingScorer(scorer, config)


def _fitted(
    config: CacheConfig, scorer: StateScorer, corpus: Corpus | None, tgt_len: int
) -> CacheConfig:
    if corpus is None:
        unset = {name: value for name, value in _UNFITTED.items() if getattr(config, name) is None}
        log.warning(
            "The model's corpus is not at hand, so the cache is not fitted. Name it with"
            " --data_dir, or set --cache_theta and --cache_lambda"
        )
        return dataclasses.replace(config, **unset)  # type: ignore[arg-type]
    thetas = _THETAS if config.cache_theta is None else [config.cache_theta]
    shares = _LAMBDAS if config.cache_lambda is None else [config.cache_lambda]
    caching = CachingScorer(scorer, config)
    batches = _first_tokens(corpus.records("valid", 1, tgt_len).batches())
    read = [caching.losses_and_guesses(batch, thetas) for batch in batches]
    losses, guesses = (np.concatenate(parts, axis=-1) for parts in zip(*read, strict=True))
    scorer.reset()
    _, share, theta = min(
        (_mixed(losses, guessed, share).mean(), round(float(share), 6), float(theta))
        for theta, guessed in zip(thetas, guesses, strict=True)
        for share in shares
    )
    log.info(
        "Fitted on %d tokens of the valid split: --cache_theta=%g --cache_lambda=%g",
        *(losses.size, theta, share),
    )
    return dataclasses.replace(config, cache_theta=theta, cache_lambda=share)


def _first_tokens(batches: Iterable[Batch]) -> Iterable[Batch]:
    tokens = 0
    for batch in batches:
        yield batch
        if (tokens := tokens + batch.labels.size) >= _FITTING_TOKENS:
            return
