"""What is computed for each token while texts are read: its log-probability, and more on request.

text_batches.py lays the texts out in batches, and calls a `Measure` on them.
"""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from ..nn.padding import PADDING
from .continuous_cache import ContinuousCache
from .runner import Scorer
from .text_model import TextModel


class Measure(Protocol):
    """Reads ids [B, T], and returns a value [B, T] of the type `dtype` for each label.

    A label is the token after its id, or PADDING where nothing is to be measured.
    """

    dtype: np.dtype
    needs_outputs: bool  # Whether it asks the scorer for outputs, which can be large.

    def __call__(self, scorer: Scorer, ids: np.ndarray, labels: np.ndarray) -> np.ndarray: ...


class TokenScores:
    """The `Measure` of `score`. Each label gets three numbers, in nats:

    - `log_prob`, its own.
    - `word_end_log_prob`: if the label ends a word, the log-probability of all tokens that would.
    - `entropy`, of the distribution that the label was predicted with.

    The last two need the whole distribution, so they are 0 unless they are asked for.
    """

    dtype = np.dtype([("log_prob", "f4"), ("word_end_log_prob", "f4"), ("entropy", "f4")])

    def __init__(self, model: TextModel, *, word_ends: bool, entropy: bool) -> None:
        self._model = model
        self._has_word_ends = word_ends and bool(model.ends_a_word.any())
        self._has_entropy = entropy
        self.needs_outputs = self._has_word_ends or entropy

    def __call__(self, scorer: Scorer, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        result = scorer.read(ids, labels, outputs=self.needs_outputs)
        scores = np.zeros(labels.shape, self.dtype)
        scores["log_prob"] -= result.losses
        if self._has_word_ends:
            scores["word_end_log_prob"] = self._word_end_log_probs(scorer, result.outputs, labels)
        if self._has_entropy:
            is_label = labels != PADDING
            distributions = self._model.backend.distributions(result.outputs[is_label])
            scores["entropy"][is_label] = _joined(map(_entropies, distributions))
        return scores

    def _word_end_log_probs(
        self, scorer: Scorer, outputs: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        ends_a_word = self._model.ends_a_word
        is_word_end = ends_a_word[labels] & (labels != PADDING)
        probs = _joined(
            np.exp(block[:, ends_a_word], dtype=np.float64).sum(axis=1)
            for block in self._model.backend.distributions(outputs[is_word_end])
        )
        log_probs = np.zeros(labels.shape, np.float32)
        log_probs[is_word_end] = np.log(probs)
        if isinstance(scorer, ContinuousCache):
            return np.where(is_word_end, -scorer.mix_word_end_losses(-log_probs), 0)
        return log_probs


def _entropies(log_probs: np.ndarray) -> np.ndarray:
    """Returns -Σ p log p for each row. An impossible token adds nothing."""
    terms = np.exp(log_probs)
    np.multiply(terms, log_probs, out=terms, where=terms > 0)
    return -terms.sum(axis=1)


def _joined(blocks: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *blocks])  # There may be no blocks.
