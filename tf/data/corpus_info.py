"""NVIDIA's corpus-info.json, and the cutoffs of the adaptive softmax that it holds.

Cutoffs are empty for a plain softmax. Otherwise they run from 0 to the size of the vocabulary.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..config.corpus_options import MAX_VOCABULARY
from ..system.errors import UserError
from ..system.files import read_json

CORPUS_INFO = "corpus-info.json"

_FRACTIONS_BELOW_CUTOFFS = (0.85, 0.95, 0.99)  # Of the training tokens.
_SMALLEST_HEAD = 1000
_SMALLEST_VOCABULARY_WITH_CLUSTERS = 5000
_LARGEST_CUTOFF = 0.7  # Of the vocabulary. A smaller last cluster would save nothing.


class CorpusInfo(NamedTuple):
    """The content of corpus-info.json."""

    vocab_size: int
    cutoffs: tuple[int, ...]
    dataset: str

    @classmethod
    def read(cls, path: Path) -> "CorpusInfo":
        fix = "Fix it, or delete it and run `prepare` to make it again."
        fields = read_json(path, {"vocab_size": int, "cutoffs": list, "dataset": str}, fix=fix)
        size = fields["vocab_size"]
        if not 0 < size <= MAX_VOCABULARY:
            raise UserError(f'{path} needs a "vocab_size" from 1 to {MAX_VOCABULARY:,}. {fix}')
        cutoffs = _checked_cutoffs(fields["cutoffs"], size, f"The cutoffs in {path}")
        return cls(size, cutoffs, fields["dataset"])

    def with_cutoffs(self, flag: tuple[int, ...] | None) -> "CorpusInfo":
        """Applies --cutoffs, if it was given."""
        if flag is None:
            return self
        return self._replace(cutoffs=_checked_cutoffs(flag, self.vocab_size, "--cutoffs"))


def choose_cutoffs(counts: np.ndarray) -> tuple[int, ...]:
    """Returns cutoffs for ids that occur so often, such that most tokens need a small softmax."""
    size = len(counts)
    if size < _SMALLEST_VOCABULARY_WITH_CLUSTERS:
        return ()
    cutoffs = [0]
    cumulative = np.cumsum(counts) / counts.sum()
    for rank in cumulative.searchsorted(_FRACTIONS_BELOW_CUTOFFS).tolist():
        cutoff = max(rank, _SMALLEST_HEAD) // 8 * 8  # Tensor cores like multiples of 8.
        if 2 * cutoffs[-1] <= cutoff <= _LARGEST_CUTOFF * size:
            cutoffs.append(cutoff)
    return fit_cutoffs(cutoffs, size)


def fit_cutoffs(cutoffs: Sequence[int], size: int) -> tuple[int, ...]:
    """Returns those of `cutoffs` that lie inside a vocabulary of `size`, between its two ends."""
    inner = [cutoff for cutoff in cutoffs if 0 < cutoff < size]
    return (0, *inner, size) if inner else ()


def _checked_cutoffs(cutoffs: Sequence[int], size: int, source: str) -> tuple[int, ...]:
    """Accepts cutoffs that a user wrote, with or without the 0 and the size at their ends."""
    are_inside = all(isinstance(cutoff, int) and 0 <= cutoff <= size for cutoff in cutoffs)
    if not are_inside or any(first >= second for first, second in itertools.pairwise(cutoffs)):
        raise UserError(
            f"{source} must be whole numbers that rise and stay within the vocabulary of {size},"
            f" not {list(cutoffs)}. Correct them, or give --cutoffs=0 for a plain softmax."
        )
    if tuple(cutoffs) == (0, size):  # One cluster has other names in a checkpoint than none has.
        return (0, size)
    return fit_cutoffs(cutoffs, size)
