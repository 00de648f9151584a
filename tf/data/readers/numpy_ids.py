"""Token ids in a .npy file: a vector is one record, and each row of a matrix is one."""

import io
import itertools
from collections.abc import Iterator

import numpy as np

from ...system.errors import UserError
from ...system.text_files import TextFile, reporting_damage
from ...tokenization.token_ids import ids_as_text
from .record import ReadOptions, Record

_IDS_IN_A_PIECE = 2**14


def read(file: TextFile, options: ReadOptions) -> Iterator[Record]:
    """Reads the header and then the numbers themselves, so nothing is ever unpickled."""
    blocks = file.blocks()
    head = io.BytesIO(next(blocks, b""))
    with reporting_damage(file, "a NumPy array"):
        if np.lib.format.read_magic(head) == (1, 0):
            shape, is_by_column, dtype = np.lib.format.read_array_header_1_0(head)
        else:
            shape, is_by_column, dtype = np.lib.format.read_array_header_2_0(head)
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or 0 in shape:
        raise UserError(
            f"{file} holds an array of type {dtype} and shape {shape}, not token ids. Save a vector"
            " or a matrix of integers, or sequences of different lengths as JSON Lines."
        )
    if is_by_column and len(shape) == 2 and min(shape) > 1:
        raise UserError(f"{file} is stored by columns. Save `np.ascontiguousarray(ids)` instead.")

    numbers = _Numbers(itertools.chain([head.read()], blocks), dtype, str(file))
    for row in range(1, (shape[0] if len(shape) == 2 else 1) + 1):
        text = _row_as_text(numbers, shape[-1], f"Row {row} of {file}")
        yield Record(row, text, holds_ids=True)


class _Numbers:
    """Takes numbers from a stream of bytes, which may come from a compressed file."""

    def __init__(self, blocks: Iterator[bytes], dtype: np.dtype, source: str) -> None:
        self._blocks = blocks
        self._dtype = dtype
        self._source = source
        self._unused = bytearray()

    def take(self, count: int) -> np.ndarray:
        """Returns the next `count` numbers."""
        size = count * self._dtype.itemsize
        while len(self._unused) < size:
            block = next(self._blocks, None)
            if block is None:
                raise UserError(f"{self._source} is cut short. Copy or download it again.")
            self._unused += block
        numbers = np.frombuffer(self._unused[:size], self._dtype)
        del self._unused[:size]
        return numbers


def _row_as_text(numbers: _Numbers, length: int, place: str) -> Iterator[str]:
    for start in range(0, length, _IDS_IN_A_PIECE):
        yield ids_as_text(numbers.take(min(_IDS_IN_A_PIECE, length - start)), place) + "\n"
