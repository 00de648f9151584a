"""Overlap: the fraction of held-out text that also occurs in the training text.

A byte of the held-out text counts if it lies in a shingle (shingles.py) that the training text has.
All of the training text is searched. Up to 256 KB of held-out text are measured exactly. Of more,
about 2,400 evenly spaced stretches are measured, and their mean has no bias.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from .shingles import (
    SHINGLE_BYTES,
    WORD_BYTES,
    HashSet,
    TextChunk,
    chunks_of,
    covered_lengths,
)

MAX_OVERLAP = 0.1  # What a held-out split should stay under.

_MAX_SHINGLES = 2**18  # Of held-out text, in memory. Each takes about 80 bytes.
# A prime, so that the stretches fall on all parts of records of a fixed length.
_STRETCH_BYTES = 61
# Every shingle contains a *probe*: so many bytes that start at a multiple of WORD_BYTES.
_PROBE_BYTES = SHINGLE_BYTES - WORD_BYTES


def measure_overlap(
    held_out: Mapping[str, Iterable[str]], held_out_bytes: int, train: Iterable[str]
) -> dict[str, float]:
    """Returns the overlap of each `held_out` text. `held_out_bytes` is roughly their total size."""
    samples = _searched_samples(held_out, held_out_bytes, train)
    return {split: round(sample.overlap(), 4) for split, sample in samples.items()}


def measure_overlap_of_units(
    held_out: Iterable[str], unit_count: int, held_out_bytes: int, train: Iterable[str]
) -> np.ndarray:
    """Returns the overlap of each unit of one held-out text."""
    [sample] = _searched_samples({"units": held_out}, held_out_bytes, train).values()
    return sample.overlap_of_units(unit_count)


def _searched_samples(
    held_out: Mapping[str, Iterable[str]], held_out_bytes: int, train: Iterable[str]
) -> dict[str, "_Stretches"]:
    """Returns a sample of each held-out text, which knows what the training text has of it."""
    period = _STRETCH_BYTES
    if held_out_bytes > _MAX_SHINGLES:
        shingles_of_a_stretch = _STRETCH_BYTES + SHINGLE_BYTES - 1
        period = math.ceil(shingles_of_a_stretch * held_out_bytes / _MAX_SHINGLES)
    samples = {split: _Stretches(text, period) for split, text in held_out.items()}
    probes = HashSet(np.concatenate([sample.probes for sample in samples.values()]))

    for chunk in chunks_of(train):
        hashes = _shingles_with_a_probe(chunk, probes)["hash"]
        for sample in samples.values():
            sample.note_in_train(hashes)
    return samples


def _shingles_with_a_probe(chunk: TextChunk, probes: HashSet) -> np.ndarray:
    """Returns the shingles of training text that may be held-out ones, and no unit is left out.

    Looking up a probe at every eighth byte takes a tenth of the time of looking up every shingle.
    """
    last_shift = WORD_BYTES - 1
    hashes = chunk.hashes(slice(0, chunk.size + last_shift, WORD_BYTES), _PROBE_BYTES)
    is_found = np.zeros(len(hashes), bool)
    is_found[probes.find(hashes)[0]] = True
    # The probe at an offset lies in the shingles that start there or up to seven bytes earlier.
    is_chosen = np.repeat(is_found, WORD_BYTES)[last_shift:][: chunk.size]
    return chunk.shingles(chunk.with_unit_starts(is_chosen))  # A short unit has no probe.


class _Stretches:
    """The first _STRETCH_BYTES of every `period` of a held-out text, and the shingles they lie in.

    `probes` has the hash of every probe that those shingles may contain in another text.
    """

    def __init__(self, text: Iterable[str], period: int) -> None:
        self._period = period
        reach = SHINGLE_BYTES - 1  # A shingle that starts so far before a stretch reaches into it.
        shingles = []
        probes = []
        for chunk in chunks_of(text):
            phases = (np.arange(chunk.size) + chunk.bytes_before + reach) % period
            shingles.append(chunk.shingles(phases < reach + _STRETCH_BYTES))
            probe_starts = np.flatnonzero(phases < reach + _STRETCH_BYTES + WORD_BYTES)
            probes.append(chunk.hashes(probe_starts, _PROBE_BYTES))
        self.probes = np.concatenate(probes)
        self._shingles = np.concatenate(shingles)
        self._hashes = HashSet(self._shingles["hash"])
        self._is_in_train = np.zeros(self._hashes.key_count, bool)

    def note_in_train(self, hashes: np.ndarray) -> None:
        _, keys = self._hashes.find(hashes)
        self._is_in_train[keys] = True

    def overlap(self) -> float:
        covered = self._bytes_covered_by(self._shingles_in_train()).sum()
        return float(covered / max(1, self._bytes_covered_by(self._shingles).sum()))

    def overlap_of_units(self, unit_count: int) -> np.ndarray:
        """Returns the overlap of each unit. It is 0 for a unit that no stretch falls on."""
        covered, total = (
            np.bincount(shingles["unit"], self._bytes_covered_by(shingles), unit_count)
            for shingles in (self._shingles_in_train(), self._shingles)
        )
        return np.asarray(covered / np.maximum(total, 1))

    def _shingles_in_train(self) -> np.ndarray:
        keys = self._hashes.keys_of(self._shingles["hash"])
        return np.asarray(self._shingles[self._is_in_train[keys]])

    def _bytes_covered_by(self, shingles: np.ndarray) -> np.ndarray:
        """Counts for each shingle the bytes of the stretches that it covers before the next one."""
        starts = shingles["start"]
        stops = starts + covered_lengths(shingles)
        return np.asarray(self._bytes_before(stops) - self._bytes_before(starts))

    def _bytes_before(self, offsets: np.ndarray) -> np.ndarray:
        """Counts the bytes of the stretches that come before each offset."""
        periods, rest = np.divmod(offsets, self._period)
        return np.asarray(periods * _STRETCH_BYTES + np.minimum(rest, _STRETCH_BYTES))
