"""A user's files as documents, and long documents as blocks.

The files are decoded once, into a scratch file, so only a few numbers for each block are in memory.
"""

import array
import codecs
import collections
import itertools
import os
import re
import struct
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from zlib import crc32

import numpy as np

from ..config.corpus_options import CorpusConfig
from ..system.console import progress_bar
from ..system.text_files import TextFile
from ..tokenization.pieces import MARK
from .readers.tables import TABLE_SUFFIXES, Reading
from .sources import READ, Sources

# `shown` counts the bytes that are not blank, and `is_last` is for the end of a document.
BLOCK = np.dtype([(name, "i8") for name in ("start", "stop", "is_last", "shown", "hash")])

_ROW = struct.Struct("5q")  # A BLOCK as a tuple.
# In UTF-8 a curly quote is E2 80, and then one of these bytes.
_PLAIN = bytes.maketrans(b"\x98\x99\x9c\x9d", b"''\"\"").lower()
_CHUNK = 2**18
_SHORTEST_BLOCK, _LONGEST_SHORTEST = 512, 4096  # A block is about twice its shortest length.
_FEWEST_IN_A_LIST = 20
_WORD = re.compile(rb"(?!\Z)[^ \r\n]{0,64}[\x80-\xbf]* {0,64}(?:\r\n?|\n)?")


class Documents:
    """The text of some files. `whole` has a BLOCK for each document, and `lists` counts lists."""

    def __init__(
        self,
        sources: Sources,
        files: Sequence[TextFile],
        flags: CorpusConfig,
        ledger: collections.Counter[str],
        scratch: Path | None = None,
    ) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size, self.lists, found = 0, 0, array.array("q")
        reading = Reading(flags.encoding, flags.text_field or (), flags.plain_text)
        has_tables = any(file.suffix in TABLE_SUFFIXES for file in files)
        for file in progress_bar("Reading", len(files), iterable=files, unit=" files", delay=1):
            is_plain = has_tables and file.suffix not in TABLE_SUFFIXES
            own = Reading(flags.encoding, plain_text=True) if is_plain else reading
            is_table = own.is_table(file)
            for pieces in own.documents(file, ledger, sources.columns):
                start, stop = self._write(pieces, close=is_table or file is not files[-1])
                is_list = not (flags.documents or is_table) and self._is_sorted(start, stop)
                self.lists += is_list
                edges = self._edges(start, stop, "lines" if is_list else flags.documents)
                for a, b in itertools.pairwise(edges):
                    shown = hash = 0
                    for data in map(_evened, self.read(a, b)):
                        shown, hash = shown + len(data), crc32(data, hash)
                    found.extend((a, b, True, shown, hash) if shown else ())
                    ledger[READ if shown else "blank lines between documents"] += b - a
        self.whole = np.frombuffer(found, BLOCK)

    def _write(self, pieces: Iterable[str], *, close: bool) -> tuple[int, int]:
        """Returns where they start and stop, without the line end that closes them."""
        start, data = self.size, b"\n"
        for piece in pieces:
            self._file.write(data := piece.replace(MARK, "\ufffd").encode())
        stop = self._file.tell()
        self.size = stop + self._file.write(b"\n" * (close and not data.endswith(b"\n")))
        self._file.flush()
        return start, stop

    def read(self, start: int, stop: int) -> Iterator[bytes]:
        for at in range(start, stop, _CHUNK):
            yield os.pread(self._file.fileno(), min(_CHUNK, stop - at), at)

    def _lines(self, start: int, stop: int, longest: int = _CHUNK) -> Iterator[bytes]:
        """The lines with their ends. One that is longer than `longest` comes word by word."""
        while start < stop:
            data = next(self.read(start, stop))
            lines = data.splitlines(keepends=True)
            if start + len(data) < stop:  # The last one may go on.
                lines = lines[:-1] or _WORD.findall(data)[:-1]
            for line in lines:
                start += len(line)
                yield from _WORD.findall(line) if len(line) > longest else (line,)

    def _is_sorted(self, start: int, stop: int) -> bool:
        """Nearly, as programs sort in their own ways. Running text may have numbers in order."""
        lines = filter(None, map(bytes.strip, self._lines(start, stop)))
        rising = falling = 0
        for a, b in itertools.pairwise(
            x.translate(None, b"0123456789").lower() or x for x in lines
        ):
            rising, falling = rising + (a < b), falling + (a > b)
            if min(rising, falling) > 3 + max(rising, falling) // 10:
                return False
        return max(rising, falling) >= _FEWEST_IN_A_LIST + 20 * min(rising, falling)

    def _edges(self, start: int, stop: int, unit: str | None) -> Iterator[int]:
        """Where the documents of this stretch, and the blank lines between them, part."""
        yield (line_start := start)
        for piece in self._lines(start, stop) if unit in ("lines", "paragraphs") else ():
            is_blank_line, start = start == line_start and piece.isspace(), start + len(piece)
            if piece.endswith((b"\n", b"\r")):
                yield from (line_start, start) if is_blank_line else [start] * (unit == "lines")
                line_start = start
        yield stop

    def blocks(self, shortest: int | None = None, *, by_line: bool = False) -> np.ndarray:
        """Once a block is long enough, each line's own hash decides whether it ends there.

        A short document stays whole, even `by_line`.
        """
        found = array.array("q")
        for document in _ROW.iter_unpack(self.whole.data):
            start, stop, _, length, _ = document
            # By the document's own length, so that another file changes nothing.
            fitting = min(max(power_of_two(length // 1024), _SHORTEST_BLOCK), _LONGEST_SHORTEST)
            if length <= 8 * (least := shortest or fitting):
                found.extend(document)
                continue
            at, size, hash, least = start, 0, 0, 0 if by_line else least
            for line in self._lines(start, stop, 16 * least or _CHUNK):
                shown = _evened(line)
                at, size, hash = at + len(line), size + len(shown), crc32(shown, hash)
                is_picked = size >= least and crc32(shown) * least < len(shown) << 32
                if (is_picked or size >= 4 * least) and 0 < size < length:
                    found.extend((start, at, False, size, hash))
                    start, length, size, hash = at, length - size, 0, 0
            found.extend((start, stop, True, size, hash))
        return np.frombuffer(found, BLOCK)

    def text(self, blocks: np.ndarray, ending: str | None) -> Iterator[str]:
        """With an `ending`, each document is closed by a line end and then by that."""
        return codecs.iterdecode(self.data(blocks, ending), "utf-8")

    def data(self, blocks: np.ndarray, ending: str | None = None) -> Iterator[bytes]:
        joined = bytearray()
        for start, stop, is_last, _, _ in _ROW.iter_unpack(blocks.data):
            for data in self.read(start, stop):
                if len(joined) >= _CHUNK:
                    yield bytes(joined)
                    joined.clear()
                joined += data
            if is_last and ending is not None:
                joined += b"\n" * (not joined.endswith(b"\n")) + ending.encode()
        yield bytes(joined)


def _evened(data: bytes) -> bytes:
    """What is measured and hashed, so that spacing, letter case and curly quotes change nothing."""
    return data.translate(_PLAIN, b" \t\r\n\xe2\x80")


def power_of_two(number: int) -> int:
    """The largest that is at most `number`, or 1."""
    return 1 << max(0, number.bit_length() - 1)
