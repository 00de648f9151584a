"""Cuts long documents into blocks, which are the units that are held out.

A block ends at a line whose own hash says so. The cuts therefore depend on the content alone: an
edit moves only the cuts near it, and a copy of a passage is cut as the passage is.
"""

import array
import re
import zlib
from collections.abc import Iterator

import numpy as np

from .decoded_text import BLOCK, CHUNK_BYTES, DecodedText, as_tuples, canonical

# A block is on average twice its minimum size, which grows with its document within these bounds.
_SMALLEST_MINIMUM = 512
_LARGEST_MINIMUM = 4096
_WHOLE_UP_TO = 8  # A document of up to so many minimum sizes is not cut.
_LONG_LINE = 16  # A line of over so many minimum sizes may be cut between words.
_FEWEST_BLOCKS = 64  # A short text gets smaller blocks, so that a few percent can be held out.

# A word with the spaces after it, or 64 bytes and the rest of the character that they end in.
_WORD = re.compile(rb"(?!\Z)[^ \r\n]{0,64}[\x80-\xbf]* {0,64}(?:\r\n?|\n)?")


def cut_into_blocks(decoded: DecodedText, documents: np.ndarray) -> np.ndarray:
    """Returns the BLOCK of each block of `documents`, in order."""
    blocks = _blocks(decoded, documents, None)
    if len(blocks) >= _FEWEST_BLOCKS:
        return blocks
    total = int(documents["size"].sum())
    return _blocks(decoded, documents, _power_of_two_up_to(total // (2 * _FEWEST_BLOCKS)))


def _blocks(decoded: DecodedText, documents: np.ndarray, minimum: int | None) -> np.ndarray:
    if documents["size"].max() <= _WHOLE_UP_TO * (minimum or _SMALLEST_MINIMUM):
        return documents
    blocks = array.array("q")
    for document in as_tuples(documents):
        start, stop, _, size, _ = document
        # By the document's own size, so that adding another file changes nothing here.
        fitting = min(max(_power_of_two_up_to(size // 1024), _SMALLEST_MINIMUM), _LARGEST_MINIMUM)
        if size <= _WHOLE_UP_TO * (minimum or fitting):
            blocks.extend(document)
        else:
            blocks.extend(_cut_document(decoded, start, stop, size, minimum or fitting))
    return np.frombuffer(blocks, BLOCK)


def _cut_document(
    decoded: DecodedText, start: int, stop: int, remaining: int, minimum: int
) -> Iterator[int]:
    """Yields the fields of one block after another. `remaining` is the document's size."""
    position = start
    size = checksum = 0
    for line in lines_of(decoded, start, stop, _LONG_LINE * minimum):
        position += len(line)
        content = canonical(line)
        size += len(content)
        checksum = zlib.crc32(content, checksum)
        if minimum <= size < remaining:
            # The chance that a line ends the block is its length over `minimum`.
            is_picked = zlib.crc32(content) * minimum < len(content) * 2**32
            if is_picked or size >= 4 * minimum:
                yield from (start, position, False, size, checksum)
                start = position
                remaining -= size
                size = checksum = 0
    yield from (start, stop, True, size, checksum)


def lines_of(decoded: DecodedText, start: int, stop: int, longest: int) -> Iterator[bytes]:
    """Yields the lines between two offsets. One of over `longest` bytes comes word by word."""
    while start < stop:
        data = decoded.read(start, min(start + CHUNK_BYTES, stop))
        lines = data.splitlines(keepends=True)
        if start + len(data) < stop:  # The last line, or the last word, may go on.
            lines = lines[:-1] or _WORD.findall(data)[:-1]
        for line in lines:
            start += len(line)
            if len(line) > longest:
                yield from _WORD.findall(line)
            else:
                yield line


def _power_of_two_up_to(number: int) -> int:
    return 1 << max(0, number.bit_length() - 1)
