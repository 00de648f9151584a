"""The documents of a corpus, decoded once into a scratch file so that they can be read again.

Memory holds only a few numbers for each stretch of that file.
"""

import array
import bisect
import codecs
import itertools
import struct
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..system.text_files import TextFile
from ..tokenization.special_tokens import DOCUMENT_END_CHAR
from .documents import Piece
from .readers.record import Record

# A block is a stretch of the scratch file: a whole document, or a part of one.
BLOCK = np.dtype(
    [
        ("start", "i8"),
        ("stop", "i8"),
        ("ends_document", "i8"),
        ("size", "i8"),  # The length of its `canonical` form, which leaves out white space.
        ("hash", "i8"),  # The CRC-32 of that form.
    ]
)
CHUNK_BYTES = 2**18

_BLOCK_AS_TUPLE = struct.Struct("5q")
# In UTF-8 a curly quote is the bytes E2 80, which are dropped, and then one of these four.
_LOWER_CASE_AND_STRAIGHT_QUOTES = bytes.maketrans(b"\x98\x99\x9c\x9d", b"''\"\"").lower()


def canonical(data: bytes) -> bytes:
    """Returns UTF-8 without white space, ASCII capitals or curly quotes, to measure and hash."""
    return data.translate(_LOWER_CASE_AND_STRAIGHT_QUOTES, b" \t\r\n\xe2\x80")


def as_tuples(blocks: np.ndarray) -> Iterator[tuple[int, int, int, int, int]]:
    """Iterates over an array of BLOCK many times faster than NumPy does."""
    return _BLOCK_AS_TUPLE.iter_unpack(np.ascontiguousarray(blocks).data)


def byte_count(blocks: np.ndarray) -> int:
    return int((blocks["stop"] - blocks["start"]).sum())


class Origin(NamedTuple):
    file: TextFile
    line: int


class DecodedText:
    """A scratch file of UTF-8 in `folder`. With `keeps_origins`, `origin_of` works."""

    def __init__(self, folder: Path | None = None, *, keeps_origins: bool = False) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self.size = 0
        self._origins = _Origins() if keeps_origins else None

    def add(self, pieces: Iterable[Piece], file: TextFile) -> "array.array[int]":
        """Appends a file's documents, and returns the BLOCK of each one that is not blank.

        If `pieces` raises an error, nothing has been added.
        """
        documents = array.array("q")
        self._file.seek(self.size)
        position = start = self.size
        size = checksum = 0
        origins = []
        for piece in pieces:
            if self._origins and piece.text:
                origins.append((position, piece.line, piece.record.is_verbatim))
            data = piece.text.replace(DOCUMENT_END_CHAR, "\ufffd").encode()
            position += self._file.write(data)
            canonical_data = canonical(data)
            size += len(canonical_data)
            checksum = zlib.crc32(canonical_data, checksum)
            if piece.ends_document:
                if size:
                    documents.extend((start, position, True, size, checksum))
                start = position
                size = checksum = 0
        self.size = position
        if self._origins:
            self._origins.add(file, origins)
        return documents

    def add_text(self, text: Iterable[str]) -> np.ndarray:
        """Appends one document that comes from no file, and returns it as an array of BLOCK."""
        record = Record(line=1)
        pieces = (Piece(piece, False, 1, record) for piece in text)
        closed = itertools.chain(pieces, [Piece("", True, 1, record)])
        return np.frombuffer(self.add(closed, TextFile(Path())), BLOCK)

    def read(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        for chunk_start in range(start, stop, CHUNK_BYTES):
            yield self.read(chunk_start, min(chunk_start + CHUNK_BYTES, stop))

    def text(self, blocks: np.ndarray, document_end: str | None = None) -> Iterator[str]:
        """Yields the text of `blocks` in large pieces.

        With a `document_end`, each document is closed by a line end and then by that string.
        """
        return codecs.iterdecode(self._data(blocks, document_end), "utf-8")

    def _data(self, blocks: np.ndarray, document_end: str | None) -> Iterator[bytes]:
        ending = (document_end or "").encode()
        joined = bytearray()
        for start, stop, ends_document, _, _ in as_tuples(blocks):
            is_long = stop - start > CHUNK_BYTES
            for data in self.chunks(start, stop) if is_long else (self.read(start, stop),):
                if len(joined) >= CHUNK_BYTES:
                    yield bytes(joined)
                    joined.clear()
                joined += data
            if ends_document and document_end is not None:
                joined += ending if joined.endswith(b"\n") else b"\n" + ending
        yield bytes(joined)

    def origin_of(self, offset: int) -> Origin:
        """Returns the file and the line that the byte at `offset` came from."""
        assert self._origins
        index = bisect.bisect_right(self._origins.offsets, offset) - 1
        line = self._origins.lines[index]
        if self._origins.is_verbatim[index]:
            up_to_here = self.read(self._origins.offsets[index], offset + 1)
            line += up_to_here[:-1].count(b"\n" if b"\n" in up_to_here else b"\r")
        return Origin(self._origins.files[index], line)


class _Origins:
    """For each piece in the scratch file, where it lies there and where it came from."""

    def __init__(self) -> None:
        self.offsets = array.array("q")
        self.lines = array.array("q")
        self.is_verbatim = bytearray()
        self.files: list[TextFile] = []

    def add(self, file: TextFile, origins: Iterable[tuple[int, int, bool]]) -> None:
        for offset, line, is_verbatim in origins:
            self.offsets.append(offset)
            self.lines.append(line)
            self.is_verbatim.append(is_verbatim)
            self.files.append(file)
