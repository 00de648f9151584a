"""A sequence of token ids on disk: little-endian int32, read in pieces."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

ID_TYPE = np.dtype("<i4")
_BLOCK = 2**20


@dataclasses.dataclass(frozen=True)
class IdFile:
    path: Path

    def __len__(self) -> int:
        return self.path.stat().st_size // ID_TYPE.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        # Not a memory map, whose pages would count as ours and grow with the corpus.
        with self.path.open("rb") as file:
            file.seek(start * ID_TYPE.itemsize)
            return np.frombuffer(file.read((stop - start) * ID_TYPE.itemsize), ID_TYPE)

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        stop = len(self) if stop is None else stop
        for position in range(start, stop, _BLOCK):
            yield self.read(position, min(position + _BLOCK, stop))
