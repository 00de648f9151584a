"""The bytes of a tfrecords file of `inputs` and `labels`, in NumPy.

A record is its length, that length's checksum, a tf.train.Example, and the Example's checksum.
Protocol buffers write tags, lengths and ids as varints, and an ASCII letter is a varint too.
So one of our Examples is nothing but a row of varints, and many decode at once into a matrix:

    0a N | 0a N 0a 06 "inputs" 12 N 1a N 0a N ids... | 0a N 0a 06 "labels" 12 N 1a N 0a N ids...
"""

import contextlib
import functools
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from ..system.errors import UserError
from .batches import Batch, Layout, OpenFile

REBUILD = "Delete it, and it is made again from the text."
_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_EXAMPLE_VARINTS = 2  # Before the first feature.
_FEATURE_VARINTS = 16  # Before a feature's ids.
_NAME = slice(4, 10)  # Among those sixteen.


class Damaged(Exception):
    """The bytes are not such records. The message completes "The file ..."."""


def _checksum(data: bytes) -> int:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _opening(tag: int, size: int) -> bytes:
    """What precedes a field of `size` bytes."""
    opening = [tag]
    while size > 0x7F:
        opening.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*opening, size])


def _feature_opening(name: bytes, size: int) -> bytes:
    opening = b""
    for tag in (0x0A, 0x1A, 0x12):  # Packed values, in an Int64List, in a Feature.
        opening = _opening(tag, len(opening) + size) + opening
    opening = _opening(0x0A, len(name)) + name + opening
    return _opening(0x0A, len(opening) + size) + opening


@functools.lru_cache(maxsize=16384)
def _framing(inputs_size: int, labels_size: int) -> tuple[bytes, bytes, bytes]:
    """A record's header, and the bytes that precede its inputs and its labels."""
    first = _feature_opening(b"inputs", inputs_size)
    second = _feature_opening(b"labels", labels_size)
    size = len(first) + inputs_size + len(second) + labels_size
    example = _opening(0x0A, size)
    size += len(example)
    return _HEADER.pack(size, _checksum(struct.pack("<Q", size))), example + first, second


class Encoder:
    """Turns rows of ids into records, by looking each id's varint up in a table."""

    def __init__(self, vocab_size: int) -> None:
        rest = np.arange(vocab_size)[:, None] >> np.array([0, 7, 14, 21])
        used = (rest > 0) | (np.arange(4) == 0)
        digits = (rest & 0x7F | (rest > 0x7F) << 7).astype(np.uint8)
        self._digits, self._used = digits.view(np.uint32).ravel(), used.view(np.uint32).ravel()
        self._sizes = used.sum(axis=1, dtype=np.uint8)

    def encode(self, rows: np.ndarray, tgt_len: int) -> bytes:
        """One record per row for each step of `tgt_len`. The last column is only a label."""
        ids = rows.ravel().astype(np.intp)
        data = self._digits.take(ids).view(np.uint8).compress(self._used.take(ids).view(bool))
        offsets = np.zeros(len(ids) + 1, np.int32)
        np.cumsum(self._sizes.take(ids), dtype=np.int32, out=offsets[1:])

        height, width = rows.shape
        steps = np.arange(0, width - 1, tgt_len)[:, None]
        starts = (steps + width * np.arange(height)).ravel()
        stops = (np.minimum(steps + tgt_len, width - 1) + width * np.arange(height)).ravel()
        spans = (offsets[at].tolist() for at in (starts, stops, starts + 1, stops + 1))

        varints = data.tobytes()
        parts: list[bytes] = []
        for a, b, c, d in zip(*spans, strict=True):
            header, first, second = _framing(b - a, d - c)
            example = b"".join((first, varints[a:b], second, varints[c:d]))
            parts += (header, example, _CHECKSUM.pack(_checksum(example)))
        return b"".join(parts)


class RecordFile:
    """`blocks` has the number of batches, the batches in a block, and where the blocks part.

    They are read off the records' headers, unless they were `noted` before.
    """

    def __init__(self, path: Path, layout: Layout, noted: Sequence[Any] = ()) -> None:
        self.path, self._file, self._layout = path, OpenFile(path), layout
        self.blocks = next(filter(self._is_plausible, noted), None) or self._scan()
        self.num_batch: int = self.blocks[0]

    def _is_plausible(self, blocks: Any) -> bool:
        with contextlib.suppress(TypeError, ValueError, ArithmeticError):
            count, each, offsets = blocks
            fits = len(offsets) - 1 == len(range(0, count, each)) > 0 < each
            return fits and offsets == sorted({0, *map(int, offsets[:-1]), self._file.size})
        return False

    def _scan(self) -> tuple[int, int, list[int]]:
        rows, each = self._layout.batch_size, self._layout.block_batches
        offsets, offset, count = [], 0, 0
        while offset < self._file.size:
            offsets += [offset] * (count % (each * rows) == 0)
            length = int.from_bytes(self._file.read(offset, offset + 8), "little")
            offset, count = offset + _HEADER.size + length + _CHECKSUM.size, count + 1
        if offset > self._file.size or not count or count % rows:
            raise UserError(f"{self.path} is cut short or damaged. {REBUILD}")
        return count // rows, each, [*offsets, offset]

    def batches(self, start: int, rows: slice, vocab_size: int) -> Iterator[Batch]:
        (_, each, offsets), (_, height, length) = self.blocks, self._layout
        try:
            for block in range(start // each, len(offsets) - 1):
                examples = split_records(self._file.read(*offsets[block : block + 2]))
                examples = examples[max(0, start - block * each) * height :]
                # The last batch goes alone, as it may be the short one.
                for part in filter(None, (examples[:-height], examples[-height:])):
                    ids = decode(part[rows])
                    if ids.shape[-1] > length:
                        raise Damaged(f"holds segments of {ids.shape[-1]} tokens, not {length}")
                    if ids.max() >= vocab_size:
                        raise Damaged(f"holds the id {ids.max()}, in a vocabulary of {vocab_size}")
                    yield from map(Batch, *ids.reshape(2, len(part) // height, -1, ids.shape[-1]))
        except Damaged as error:
            raise UserError(f"{self.path} {error}. {REBUILD}") from None


def split_records(data: bytes) -> list[bytes]:
    """The Examples in a run of whole records, each checked against its checksum."""
    examples, offset = [], 0
    try:
        while offset < len(data):
            start = offset + _HEADER.size
            stop = start + _HEADER.unpack_from(data, offset)[0]
            examples.append(example := data[start:stop])
            if _CHECKSUM.unpack_from(data, stop)[0] != _checksum(example):
                raise Damaged("is damaged: a record fails its checksum")
            offset = stop + _CHECKSUM.size
    except (struct.error, OverflowError):
        raise Damaged("is cut short or damaged") from None
    return examples


def _decode_varints(data: bytes) -> np.ndarray:
    digits = np.frombuffer(data, np.uint8)
    at = np.flatnonzero(digits < 0x80)  # A varint ends with its most significant digit.
    values = digits[at].astype(np.int32)
    longer = np.flatnonzero(digits[at - 1] >= 0x80)
    at = at[longer] - 1
    for _ in range(3):
        values[longer] = values[longer] << 7 | digits[at] & 0x7F
        more = np.flatnonzero(digits[at - 1] >= 0x80)
        longer, at = longer[more], at[more] - 1
    if len(longer):
        raise Damaged("holds an id that is negative or beyond any vocabulary")
    return values


def decode(examples: list[bytes]) -> np.ndarray:
    """The inputs and the labels, as [2, examples, length], of Examples of one length."""
    values, count = _decode_varints(b"".join(examples)), len(examples)
    width, uneven = divmod(len(values), count)
    length, odd = divmod(width - _EXAMPLE_VARINTS - 2 * _FEATURE_VARINTS, 2)
    if not uneven and not odd and length > 0:
        features = values.reshape(-1, width)[:, _EXAMPLE_VARINTS:].reshape(count, 2, -1)
        # Features form a map, so each record has them in an order of its own.
        swapped = (features[:, 0, _NAME.start] == ord("l")).astype(np.intp)
        features = features[np.arange(count), [swapped, 1 - swapped]]
        if (features[..., _NAME] == [[list(b"inputs")], [list(b"labels")]]).all():
            return np.array(features[..., _FEATURE_VARINTS:])
    raise Damaged("does not hold batches of `inputs` and `labels` of the size that its name says")
