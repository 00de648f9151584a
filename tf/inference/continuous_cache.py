"""The continuous cache (Grave et al. 2016, arXiv 1612.04426): predict from the text just read.

The cache remembers the latest hidden states, each with the token that followed it. To predict the
next token, it gives each remembered state a weight, and each token the weights of its states:

    weight_i   = exp(theta · (cosine(h, h_i) - 1)) · (1 + match_i)²
    P_cache(w) = Σ weight_i over the states that w followed / Σ weight_i
    P(w)       = (P_model(w) + odds · P_cache(w)) / (1 + odds)
    odds       = lambda / (1 - lambda) · (Σ weight_i)^(1/3)

The paper has neither of the last factors of the first and the last line. `match_i` is how many of
the tokens that led up to state i also lead up to this one, at most 8. The cube root makes the cache
count for more when it holds similar states. fitting.py chooses theta and lambda.

This is unrelated to the KV cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..config.inference_options import CacheConfig
from ..nn.padding import PADDING
from .runner import ReadResult, Scorer

_LONGEST_MATCH = 8
_QUERIES_AT_ONCE = 128  # Bounds the arrays of [queries, remembered states].


class CachePrediction(NamedTuple):
    """What the cache predicts for each token. It is NaN while the cache is empty."""

    label_prob: np.ndarray  # P_cache of the token that does come next.
    word_end_prob: np.ndarray  # P_cache of all the tokens that would end a word.
    log_total_weight: np.ndarray


class ContinuousCache:
    """A `Scorer` that mixes another one's predictions with those of a cache for each sequence.

    `ends_a_word` [V] marks the tokens that end a word. Only `mix_word_end_losses` needs it.
    """

    def __init__(
        self, scorer: Scorer, config: CacheConfig, ends_a_word: np.ndarray | None = None
    ) -> None:
        assert config.cache_theta is not None and config.cache_lambda is not None
        self.segments_at_once = scorer.segments_at_once
        self._scorer = scorer
        self._size = config.cache_size
        self._theta = config.cache_theta
        self._lambda = config.cache_lambda
        self._ends_a_word = ends_a_word
        self._caches: list[RecentStates] = []
        self._last_prediction: CachePrediction | None = None

    def restore(self) -> None:
        """Goes back to the start of a text."""
        self._scorer.restore()
        self._caches = []

    def read(
        self,
        ids: np.ndarray,
        labels: np.ndarray | None = None,
        *,
        hidden: bool = False,
        outputs: bool = False,
    ) -> ReadResult:
        """Does what `Runner.read` does, but the losses are those of the mixture."""
        assert labels is not None
        result = self._scorer.read(ids, labels, hidden=True, outputs=outputs)
        if not self._caches:
            d_model = result.hidden.shape[-1]
            self._caches = [RecentStates(self._size, d_model, self._ends_a_word) for _ in labels]

        by_sequence = [
            cache.predict(states, sequence_labels, [self._theta])[0]
            for cache, states, sequence_labels in zip(
                self._caches, result.hidden, labels, strict=True
            )
        ]
        prediction = CachePrediction(*np.stack(by_sequence, axis=1))  # Each part is [B, T].
        self._last_prediction = prediction
        losses = mix_losses(
            result.losses, prediction.label_prob, prediction.log_total_weight, self._lambda
        )
        return result._replace(losses=np.where(labels == PADDING, 0, losses))

    def mix_word_end_losses(self, model_losses: np.ndarray) -> np.ndarray:
        """Mixes the cache into the model's -log P(a word ends), for the tokens of the last read."""
        prediction = self._last_prediction
        assert prediction is not None
        return mix_losses(
            model_losses, prediction.word_end_prob, prediction.log_total_weight, self._lambda
        )


def mix_losses(
    model_losses: np.ndarray, cache_prob: np.ndarray, log_total_weight: np.ndarray, lambda_: float
) -> np.ndarray:
    """Returns -log P of the mixture. Where the cache is empty, that is the model's loss."""
    with np.errstate(divide="ignore", invalid="ignore"):
        log_odds = np.log(np.divide(lambda_, 1 - lambda_)) + log_total_weight / 3
        log_numerator = np.logaddexp(-model_losses, log_odds + np.log(cache_prob))
        losses = np.logaddexp(0, log_odds) - log_numerator
    return np.where(np.isnan(cache_prob), model_losses, losses).astype(np.float32)


class RecentStates:
    """The cache of one sequence: its last `size` hidden states, and the tokens around them."""

    def __init__(self, size: int, d_model: int, ends_a_word: np.ndarray | None = None) -> None:
        self._size = size
        self._ends_a_word = ends_a_word
        self._states = np.zeros((0, d_model), np.float32)  # Each has the length 1.
        # The token after each state, behind the `_LONGEST_MATCH` tokens before the oldest state.
        self._tokens = np.full(_LONGEST_MATCH, PADDING)

    def predict(
        self, hidden: np.ndarray, labels: np.ndarray, thetas: Sequence[float]
    ) -> np.ndarray:
        """Predicts each label from the states before it, and remembers `hidden` [T, D].

        Returns [thetas, 3, T]: the parts of a `CachePrediction`, for each theta.
        """
        blocks = []
        for start in range(0, len(labels), _QUERIES_AT_ONCE):
            block = slice(start, start + _QUERIES_AT_ONCE)
            blocks.append(self._predict_block(hidden[block], labels[block], thetas))
        return np.concatenate(blocks, axis=-1)

    def _predict_block(
        self, hidden: np.ndarray, labels: np.ndarray, thetas: Sequence[float]
    ) -> list[CachePrediction]:
        # The new states are the queries. They are also keys, for the queries after them.
        queries = hidden / np.maximum(np.linalg.norm(hidden, axis=1, keepdims=True), 1e-12)
        keys = np.vstack([self._states, queries])
        tokens = np.hstack([self._tokens, labels])
        query_positions = len(self._states) + np.arange(len(queries))
        ages = query_positions[:, None] - np.arange(len(keys))
        visible = (ages > 0) & (ages <= self._size)  # [queries, keys]

        # As in a softmax, each query's greatest cosine is taken out, so that exp stays in range.
        cosines = queries @ keys.T
        best_cosine = cosines.max(axis=1, where=visible, initial=-1)
        relative_cosines = np.minimum(cosines - best_cosine[:, None], 0)

        same_token = tokens[len(self._states) :, None] == tokens
        match_factor = visible * np.square(1 + _match_lengths(same_token), dtype=np.float32)
        key_has_label = same_token[_LONGEST_MATCH:, _LONGEST_MATCH:].astype(np.float32)
        key_ends_word = np.zeros(len(keys), np.float32)
        if self._ends_a_word is not None:
            key_ends_word[:] = self._ends_a_word[tokens[_LONGEST_MATCH:]]

        predictions = []
        for theta in thetas:
            weights = np.exp(np.float32(theta) * relative_cosines) * match_factor
            total = weights.sum(axis=1)
            with np.errstate(divide="ignore", invalid="ignore"):  # An empty cache gives NaN.
                label_prob = np.einsum("qk,qk->q", weights, key_has_label) / total
                word_end_prob = weights @ key_ends_word / total
                log_total_weight = np.log(total) + theta * (best_cosine - 1)
            predictions.append(CachePrediction(label_prob, word_end_prob, log_total_weight))

        self._states = keys[-self._size :]
        self._tokens = tokens[-self._size - _LONGEST_MATCH :]
        return predictions


def _match_lengths(same_token: np.ndarray) -> np.ndarray:
    """Returns [queries, keys]: how many tokens just before a query and a key are the same.

    `same_token` compares their tokens. Each of its axes starts `_LONGEST_MATCH` tokens early.
    """
    shape = tuple(length - _LONGEST_MATCH for length in same_token.shape)
    still_matching = np.ones(shape, bool)
    lengths = np.zeros(shape, np.uint8)
    for steps_back in range(1, _LONGEST_MATCH + 1):
        shifted = slice(_LONGEST_MATCH - steps_back, -steps_back)
        still_matching &= same_token[shifted, shifted]
        lengths += still_matching
    return lengths
