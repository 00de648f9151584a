"""Reads the files of token ids, which are little-endian int32, from any position."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..system.errors import UserError

ID_TYPE = np.dtype("<i4")

ReadIds = Callable[[int, int], np.ndarray]  # Returns the ids from a start to a stop.

_IDS_AT_ONCE = 2**18
_MAX_SHUFFLED = 2**16  # More documents than this move in groups. Preparing has mixed those already.


class OpenFile:
    """A file that keeps its content when another command moves, replaces or deletes it.

    It is not a memory map, whose pages would count as this process's and grow with the corpus.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        self._lock = threading.Lock()
        self.close = weakref.finalize(self, self._file.close)
        self.size = os.fstat(self._file.fileno()).st_size

    def read(self, start: int, stop: int) -> bytes:
        """Returns the bytes from `start` to `stop`, or to the end of the file."""
        wanted = min(stop, self.size) - start
        with self._lock:
            self._file.seek(start)
            data = self._file.read(max(0, wanted))
        if len(data) < wanted:
            raise UserError(f"{self.path} was cut short while in use. Run the command again.")
        return data


class Ids:
    """The ids in some files, as one sequence.

    With a `document_end_id`, each epoch has the documents in an order of its own.
    """

    def __init__(self, files: Sequence[OpenFile], document_end_id: int | None = None) -> None:
        self.files = files
        self._document_end_id = document_end_id
        self._file_starts = np.cumsum([0, *(file.size // ID_TYPE.itemsize for file in files)])

    def __len__(self) -> int:
        return int(self._file_starts[-1])

    def blocks(self) -> Iterator[np.ndarray]:
        """Yields all ids in order, many at a time."""
        block_bytes = ID_TYPE.itemsize * _IDS_AT_ONCE
        for file in self.files:
            for start in range(0, file.size, block_bytes):
                yield np.frombuffer(file.read(start, start + block_bytes), ID_TYPE)

    def draw_shifts(self, epochs: int, seed: int) -> list[int]:
        """Returns how far each epoch is rotated. A single epoch is not."""
        if epochs == 1:
            return [0]
        return list(np.random.default_rng(seed).integers(len(self), size=epochs).tolist())

    def epochs(self, shifts: Sequence[int]) -> ReadIds:
        """Returns a function that reads from one epoch after another, each rotated by its shift."""
        size = len(self)
        arrange = functools.lru_cache(256)(self._arrange)

        def read(start: int, stop: int) -> np.ndarray:
            """Returns the ids between two positions, which count on from epoch to epoch."""
            pieces = []
            while start < stop:
                epoch, position = divmod(start, size)
                shift = shifts[epoch % len(shifts)]
                ends_in_epoch, ends_in_files = arrange(shift)
                rotated = (position + shift) % size
                stretch = ends_in_epoch.searchsorted(rotated, "right")
                left_in_stretch = int(ends_in_epoch[stretch]) - rotated
                count = min(stop - start, size - position, left_in_stretch)
                pieces.append(self._read(int(ends_in_files[stretch]) - left_in_stretch, count))
                start += count
            return np.frombuffer(b"".join(pieces), ID_TYPE)

        return read

    def _read(self, start: int, count: int) -> bytes:
        """Returns `count` ids that lie in one file."""
        file_number = int(self._file_starts.searchsorted(start, "right")) - 1
        offset = ID_TYPE.itemsize * (start - int(self._file_starts[file_number]))
        return self.files[file_number].read(offset, offset + ID_TYPE.itemsize * count)

    def _arrange(self, shift: int) -> tuple[np.ndarray, np.ndarray]:
        """Orders the stretches for an epoch. Returns where each ends in it, and in the files."""
        edges = self._stretch_edges
        order = np.arange(len(edges) - 1)
        if shift and self._document_end_id is not None:
            # The first and the last stay in place, since they may be parts of documents.
            np.random.default_rng(shift).shuffle(order[1:-1])
        return np.cumsum(np.diff(edges)[order]), edges[1:][order]

    @functools.cached_property
    def _stretch_edges(self) -> np.ndarray:
        """The edges of the stretches that are never torn apart: files, or documents."""
        if self._document_end_id is None:
            return np.unique(self._file_starts)
        document_ends = []
        position = 0
        for block in self.blocks():
            document_ends.append(position + 1 + np.flatnonzero(block == self._document_end_id))
            position += len(block)
        ends = np.concatenate(document_ends)
        return np.union1d(self._file_starts, ends[:: 1 + len(ends) // _MAX_SHUFFLED])
