"""A user's files as documents, and long documents as blocks.

The files are decoded once, into a scratch file, so only a few numbers for each block are in memory.
Lengths and hashes pass over blanks, so that they do not depend on line ends and spacing.
"""

import array
import codecs
import collections
import dataclasses
import itertools
import os
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from zlib import crc32

import numpy as np

from ..config.data import CorpusConfig
from ..console import progress_bar
from ..text.files import TextFile
from ..text.pieces import MARK
from ..text.tables import TABLE_SUFFIXES, Reading

BLANKS = b" \t\r\n"
BLOCK = np.dtype([("start", "i8"), ("size", "i8"), ("hash", "u4"), ("is_last", "?")])

_CHUNK = 2**18
_SHORTEST_BLOCK, _LONGEST_SHORTEST = 512, 4096  # A block is about twice its shortest length.
_WORD = re.compile(rb"(?!\Z)[^ \r\n]{0,64}[\x80-\xbf]* {0,64}(?:\r\n?|\n)?")
_FEWEST_IN_A_LIST = 20
_STAMP = re.compile(
    rb"\A\W*\d[\dTZ:.,/ \t)\]-]*"
)  # Lines that are numbered or dated are running text.


@dataclasses.dataclass
class Ledger:
    """Bytes of UTF-8 in the files that were opened."""

    read: int = 0
    left_out: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


class Documents:
    """The text of some files. `spans` has the start and the end of each document in turn."""

    def __init__(
        self,
        files: Sequence[TextFile],
        flags: CorpusConfig,
        ledger: Ledger,
        scratch: Path | None = None,
    ) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.spans, self.size, self.lists = array.array("q"), 0, 0
        reading = Reading(flags.encoding, flags.text_field or (), flags.plain_text)
        has_tables = not flags.plain_text and any(f.suffix in TABLE_SUFFIXES for f in files)
        for file in progress_bar("Reading", len(files), iterable=files, unit=" files", delay=1):
            is_plain = has_tables and file.suffix not in TABLE_SUFFIXES
            own = Reading(flags.encoding, plain_text=True) if is_plain else reading
            is_table, unit = own.is_table(file), flags.documents
            for pieces in own.documents(file, ledger.left_out):
                start, size = self.size, self._write(pieces, close=is_table or file != files[-1])
                if not flags.documents and not is_table:
                    unit = "lines" if self._is_sorted(start) else None
                    self.lists += bool(unit)
                kept = self._add(start, start + size, unit)
                ledger.read += kept
                if kept < size:
                    ledger.left_out["blank lines between documents"] += size - kept

    def __len__(self) -> int:
        return len(self.spans) // 2

    def _write(self, pieces: Iterable[str], *, close: bool) -> int:
        """Returns their size, without the line end that closes them."""
        start, data = self.size, b"\n"
        for piece in pieces:
            self.size += self._file.write(data := piece.replace(MARK, "\ufffd").encode())
        size = self.size - start
        self.size += self._file.write(b"\n" * (close and not data.endswith(b"\n")))
        self._file.flush()
        return size

    def _is_sorted(self, start: int) -> bool:
        """Nearly, as each program sorts accents and letter case in its own way."""
        lines = filter(None, map(bytes.strip, self._lines(start, self.size, _CHUNK)))
        rising = falling = 0
        for before, line in itertools.pairwise(_STAMP.sub(b"", x).lower() or x for x in lines):
            rising, falling = rising + (before < line), falling + (before > line)
            if min(rising, falling) > 3 + max(rising, falling) // 10:
                return False
        return max(rising, falling) >= _FEWEST_IN_A_LIST + 20 * min(rising, falling)

    def _add(self, start: int, stop: int, unit: str | None) -> int:
        """Adds the documents in this stretch, and returns their size."""
        if unit not in ("lines", "paragraphs"):
            has_text = any(map(bytes.strip, self.read(start, stop)))
            self.spans.extend((start, stop) * has_text)
            return (stop - start) * has_text
        kept, opened, line_start, has_text = 0, False, start, False
        for piece in self._lines(start, stop, _CHUNK):
            start, has_text = start + len(piece), has_text or not piece.isspace()
            if start == stop or piece.endswith((b"\n", b"\r")):
                if has_text and opened:
                    self.spans[-1] = start
                elif has_text:
                    self.spans.extend((line_start, start))
                kept += (start - line_start) * has_text
                opened, line_start, has_text = has_text and unit == "paragraphs", start, False
        return kept

    def read(self, start: int, stop: int) -> Iterator[bytes]:
        for at in range(start, stop, _CHUNK):
            yield os.pread(self._file.fileno(), min(_CHUNK, stop - at), at)

    def _lines(self, start: int, stop: int, longest: int) -> Iterator[bytes]:
        """The lines with their ends. One that is longer than `longest` comes word by word."""
        while start < stop:
            data = next(self.read(start, stop))
            lines = data.splitlines(keepends=True)
            if start + len(data) < stop:  # The last one may go on.
                lines = lines[:-1] or _WORD.findall(data)[:-1]
            for line in lines:
                start += len(line)
                yield from _WORD.findall(line) if len(line) > longest else (line,)

    def blocks(self, shortest: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each document as one BLOCK or several, and how many bytes of each are not blank."""
        ends, shown, hashes = array.array("q"), array.array("q"), array.array("I")
        firsts = array.array("q")
        for start, stop in zip(self.spans[::2], self.spans[1::2], strict=True):
            firsts.append(len(ends))
            size = hash = 0
            for data in self.read(start, stop):
                data = data.translate(None, BLANKS)
                size, hash = size + len(data), crc32(data, hash)
            # By the document's own length, so that another file changes nothing.
            fitting = min(max(power_of_two(size // 1024), _SHORTEST_BLOCK), _LONGEST_SHORTEST)
            least = shortest or fitting
            cuts = [(stop, size, hash)] if size <= 8 * least else self._cut(start, stop, least)
            for end, size, hash in cuts:
                ends.append(end)
                shown.append(size)
                hashes.append(hash)
        blocks = np.zeros(len(ends), BLOCK)
        blocks["start"] = np.roll(ends, 1)
        blocks["start"][firsts] = self.spans[::2]
        blocks["size"], blocks["hash"] = np.asarray(ends) - blocks["start"], hashes
        blocks["is_last"][np.asarray(firsts) - 1] = True
        return blocks, np.asarray(shown)

    def _cut(self, start: int, stop: int, least: int) -> list[tuple[int, int, int]]:
        """Once a block is long enough, each line's own hash decides whether it ends there."""
        cuts, size, hash = [], 0, 0
        for line in self._lines(start, stop, 16 * least):
            shown = line.translate(None, BLANKS)
            start, size, hash = start + len(line), size + len(shown), crc32(shown, hash)
            if size >= least and (crc32(shown) * least < len(shown) << 32 or size >= 4 * least):
                cuts.append((start, size, hash))
                size = hash = 0
        return [*cuts, (stop, size, hash)] if size else [*cuts[:-1], (stop, *cuts[-1][1:])]

    def whole(self) -> np.ndarray:
        """Each document as one BLOCK."""
        blocks = np.zeros(len(self), BLOCK)
        blocks["start"], blocks["is_last"] = self.spans[::2], True
        blocks["size"] = np.diff(self.spans)[::2]
        return blocks

    def text(self, blocks: np.ndarray, ending: str | None) -> Iterator[str]:
        """With an `ending`, each document is closed by a line end and then by that."""
        return codecs.iterdecode(self.data(blocks, ending), "utf-8")

    def data(self, blocks: np.ndarray, ending: str | None = None) -> Iterator[bytes]:
        joined = bytearray()
        for at in range(0, len(blocks), 4096):
            for start, size, _, is_last in blocks[at : at + 4096].tolist():
                for data in self.read(start, start + size):
                    if len(joined) >= _CHUNK:
                        yield bytes(joined)
                        joined.clear()
                    joined += data
                if is_last and ending is not None:
                    joined += b"\n" * (not joined.endswith(b"\n")) + ending.encode()
        yield bytes(joined)


def power_of_two(number: int) -> int:
    """The largest that is at most `number`, or 1."""
    return 1 << max(0, number.bit_length() - 1)
