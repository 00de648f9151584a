"""Encodes and decodes tfrecords files of `inputs` and `labels`, in NumPy and without TensorFlow.

A record is its length, the checksum of that length, a tf.train.Example, and the Example's checksum.
Protocol buffers write tags, lengths and ids as varints, and an ASCII letter is a varint too. So an
Example of ours is just a row of varints, and many of them decode at once into a matrix. In
hexadecimal, with N for a length:

    0a N | 0a N 0a 06 "inputs" 12 N 1a N 0a N ids... | 0a N 0a 06 "labels" 12 N 1a N 0a N ids...
"""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from ..system.errors import UserError
from .batches import Batch, BatchShape
from .id_files import OpenFile

HOW_TO_REBUILD = "Delete it, and it is made again from the text."

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_VARINTS_BEFORE_FEATURES = 2
_VARINTS_BEFORE_IDS = 16  # Within a feature.
_FEATURE_NAME = slice(4, 10)  # Among those sixteen.
_MAX_VARINT_BYTES = 4  # Of an id.


class DamagedRecords(Exception):
    """The bytes are not such records. The message completes "The file ..."."""


def _masked_checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


# Writing.


def _field_prefix(tag: int, size: int) -> bytes:
    """Returns the tag and the length that precede a field of `size` bytes."""
    prefix = [tag]
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*prefix, size])


def _feature_prefix(name: bytes, ids_size: int) -> bytes:
    prefix = b""
    for tag in (0x0A, 0x1A, 0x12):  # The packed values are in an Int64List, which is in a Feature.
        prefix = _field_prefix(tag, len(prefix) + ids_size) + prefix
    prefix = _field_prefix(0x0A, len(name)) + name + prefix
    return _field_prefix(0x0A, len(prefix) + ids_size) + prefix


@functools.lru_cache(maxsize=16384)
def _framing(inputs_size: int, labels_size: int) -> tuple[bytes, bytes, bytes]:
    """Returns a record's header, the bytes before its inputs, and the bytes before its labels."""
    before_inputs = _feature_prefix(b"inputs", inputs_size)
    before_labels = _feature_prefix(b"labels", labels_size)
    features_size = len(before_inputs) + inputs_size + len(before_labels) + labels_size
    before_features = _field_prefix(0x0A, features_size)
    size = len(before_features) + features_size
    header = _HEADER.pack(size, _masked_checksum(struct.pack("<Q", size)))
    return header, before_features + before_inputs, before_labels


class RecordEncoder:
    """Turns rows of ids into records. It looks each id's varint up in a table."""

    def __init__(self, vocab_size: int) -> None:
        # A varint has seven bits in each byte, lowest first. The top bit says that more follow.
        remaining = np.arange(vocab_size)[:, None] >> 7 * np.arange(_MAX_VARINT_BYTES)
        is_used = (remaining > 0) | (np.arange(_MAX_VARINT_BYTES) == 0)
        varint_bytes = (remaining & 0x7F | (remaining > 0x7F) << 7).astype(np.uint8)
        # Four bytes as one number are looked up much faster than a row of four.
        self._varints = varint_bytes.view(np.uint32).ravel()
        self._is_used = is_used.view(np.uint32).ravel()
        self._sizes = is_used.sum(axis=1, dtype=np.uint8)

    def encode(self, rows: np.ndarray, tgt_len: int) -> bytes:
        """Returns a record for each row and each step of `tgt_len`. The last column is a label."""
        ids = rows.ravel().astype(np.intp)
        padded = self._varints.take(ids).view(np.uint8)
        varints = padded.compress(self._is_used.take(ids).view(bool)).tobytes()
        offsets = np.zeros(len(ids) + 1, np.int32)  # Of each id in `varints`.
        np.cumsum(self._sizes.take(ids), dtype=np.int32, out=offsets[1:])

        height, width = rows.shape
        columns = np.arange(0, width - 1, tgt_len)[:, None]
        row_starts = width * np.arange(height)
        starts = (row_starts + columns).ravel()
        stops = (row_starts + np.minimum(columns + tgt_len, width - 1)).ravel()
        edges = (offsets[indices].tolist() for indices in (starts, stops, starts + 1, stops + 1))

        parts: list[bytes] = []
        for inputs_start, inputs_stop, labels_start, labels_stop in zip(*edges, strict=True):
            inputs = varints[inputs_start:inputs_stop]
            labels = varints[labels_start:labels_stop]
            header, before_inputs, before_labels = _framing(len(inputs), len(labels))
            example = b"".join((before_inputs, inputs, before_labels, labels))
            parts += (header, example, _CHECKSUM.pack(_masked_checksum(example)))
        return b"".join(parts)


# Reading.


class FileIndex(NamedTuple):
    """Where the blocks of batches start in a record file, so that reading can start anywhere."""

    batch_count: int
    batches_in_a_block: int
    offsets: list[int]  # The last one is the size of the file.

    @classmethod
    def if_plausible(cls, stored: Any, file_size: int) -> "FileIndex | None":
        """Returns an index that was stored as JSON, unless it cannot be that of the file."""
        try:
            batch_count, batches_in_a_block, offsets = stored
            block_count = len(range(0, batch_count, batches_in_a_block))
            has_each_block = batches_in_a_block > 0 and len(offsets) - 1 == block_count > 0
            if has_each_block and offsets == sorted({0, *map(int, offsets[:-1]), file_size}):
                return cls(batch_count, batches_in_a_block, offsets)
        except (TypeError, ValueError, ArithmeticError):
            pass
        return None


class RecordFile:
    """One file of records. Without a `stored_index`, the file is scanned for one.

    It stays open if `keep_open`. lm1b has more files than a process may have open.
    """

    def __init__(
        self, path: Path, shape: BatchShape, stored_index: Any = None, *, keep_open: bool = True
    ) -> None:
        self.path = path
        self._shape = shape
        file = OpenFile(path)
        self.index = FileIndex.if_plausible(stored_index, file.size) or self._scan(file)
        self._file = file if keep_open else None

    def _scan(self, file: OpenFile) -> FileIndex:
        batch_size = self._shape.batch_size
        batches_in_a_block = self._shape.batches_in_a_block
        offsets = []
        offset = 0
        record_count = 0
        while offset < file.size:
            if record_count % (batches_in_a_block * batch_size) == 0:
                offsets.append(offset)
            example_size = int.from_bytes(file.read(offset, offset + 8), "little")
            offset += _HEADER.size + example_size + _CHECKSUM.size
            record_count += 1
        if offset > file.size or not record_count or record_count % batch_size:
            raise UserError(f"{self.path} is cut short or damaged. {HOW_TO_REBUILD}")
        return FileIndex(record_count // batch_size, batches_in_a_block, [*offsets, offset])

    def batches(self, start: int, rows: slice, vocab_size: int) -> Iterator[Batch]:
        """Yields the `rows` of each batch from number `start` on."""
        file = self._file or OpenFile(self.path)
        _, batches_in_a_block, offsets = self.index
        if file.size != offsets[-1]:
            raise UserError(f"{self.path} was replaced while in use. Run the command again.")
        batch_size = self._shape.batch_size
        first_block, skipped = divmod(start, batches_in_a_block)
        try:
            for block in range(first_block, len(offsets) - 1):
                examples = split_records(file.read(offsets[block], offsets[block + 1]))
                examples = examples[skipped * batch_size :]
                skipped = 0
                # The last batch is decoded alone, because it may be shorter.
                yield from self._decode(examples[:-batch_size], rows, vocab_size)
                yield from self._decode(examples[-batch_size:], rows, vocab_size)
        except DamagedRecords as error:
            raise UserError(f"{self.path} {error}. {HOW_TO_REBUILD}") from None

    def _decode(self, examples: list[bytes], rows: slice, vocab_size: int) -> Iterator[Batch]:
        if not examples:
            return
        ids = decode_examples(examples[rows])
        length = ids.shape[-1]
        if length > self._shape.tgt_len:
            raise DamagedRecords(f"holds segments of {length} tokens, not {self._shape.tgt_len}")
        if ids.max() >= vocab_size:
            raise DamagedRecords(f"holds the id {ids.max()}, in a vocabulary of {vocab_size}")
        inputs, labels = ids.reshape(2, len(examples) // self._shape.batch_size, -1, length)
        yield from map(Batch, inputs, labels)


def split_records(data: bytes) -> list[bytes]:
    """Returns the Examples in a run of whole records, each checked against its checksum."""
    examples = []
    offset = 0
    try:
        while offset < len(data):
            start = offset + _HEADER.size
            stop = start + _HEADER.unpack_from(data, offset)[0]
            example = data[start:stop]
            if _CHECKSUM.unpack_from(data, stop)[0] != _masked_checksum(example):
                raise DamagedRecords("is damaged: a record fails its checksum")
            examples.append(example)
            offset = stop + _CHECKSUM.size
    except (struct.error, OverflowError):
        raise DamagedRecords("is cut short or damaged") from None
    return examples


def decode_examples(examples: list[bytes]) -> np.ndarray:
    """Returns the inputs and the labels of Examples of one length, as [2, examples, length]."""
    malformed = DamagedRecords(
        "does not hold batches of `inputs` and `labels` of the size that its name says"
    )
    values = _decode_varints(b"".join(examples))
    count = len(examples)
    width, uneven = divmod(len(values), count)
    length, odd = divmod(width - _VARINTS_BEFORE_FEATURES - 2 * _VARINTS_BEFORE_IDS, 2)
    if uneven or odd or length <= 0:
        raise malformed
    features = values.reshape(count, width)[:, _VARINTS_BEFORE_FEATURES:].reshape(count, 2, -1)
    # Features form a map, so each record may have the two in either order.
    labels_first = (features[:, 0, _FEATURE_NAME.start] == ord("l")).astype(np.intp)
    features = features[np.arange(count), [labels_first, 1 - labels_first]]
    if (features[..., _FEATURE_NAME] != [[list(b"inputs")], [list(b"labels")]]).any():
        raise malformed
    return np.array(features[..., _VARINTS_BEFORE_IDS:])


def _decode_varints(data: bytes) -> np.ndarray:
    """Starts from each varint's last byte, which has its highest bits, and works backwards."""
    all_bytes = np.frombuffer(data, np.uint8)
    last_bytes = np.flatnonzero(all_bytes < 0x80)
    values = all_bytes[last_bytes].astype(np.int32)
    unfinished = np.flatnonzero(all_bytes[last_bytes - 1] >= 0x80)
    positions = last_bytes[unfinished] - 1
    for _ in range(_MAX_VARINT_BYTES - 1):
        values[unfinished] = values[unfinished] << 7 | all_bytes[positions] & 0x7F
        has_more = np.flatnonzero(all_bytes[positions - 1] >= 0x80)
        unfinished = unfinished[has_more]
        positions = positions[has_more] - 1
    if len(unfinished):
        raise DamagedRecords("holds an id that is negative or beyond any vocabulary")
    return values
