"""How earlier releases chose the files and the held-out text of a user's corpus.

1.0 and 1.1 held out the end of the text, and 1.2 held out blocks by slightly different rules from
today's. A run of theirs goes on with the ids that it has. The `held_out` among the settings of
those ids is one of the values below.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

END_OF_TEXT = "end"
BLOCKS_OF_1_2 = "1.2"
RELEASED_RULES = (BLOCKS_OF_1_2, END_OF_TEXT)

_BLANKS = " \t\r\n\xa0\u3000"
_MAX_HELD_OUT = 5_000_000


def has_files_as_released(
    manifest_path: Path,
    manifest: Mapping[str, Any],
    text_path: Path,
    corpus_paths: Callable[[], Iterable[Path]],
    file_digest: Callable[[Path], str],
) -> bool:
    """Returns whether the files that an earlier release made these ids from are unchanged.

    Today's rules may choose other files from the same folder, so the digests that they give cannot
    show this. `corpus_paths` gives every file in the corpus.
    """
    rule = manifest["recipe"].get("held_out")
    if rule == END_OF_TEXT:
        listed = manifest["listed"]
        paths = (text_path / name if text_path.is_dir() else text_path for name in listed)
        return [path.is_file() and file_digest(path) for path in paths] == list(listed.values())
    if rule == BLOCKS_OF_1_2 and text_path.is_dir():  # It kept no list, so the times must do.
        written = manifest_path.stat()
        states = [path.stat() for path in corpus_paths()]
        return bool(states) and all(
            state.st_mtime_ns <= written.st_mtime_ns and state.st_ctime_ns <= written.st_ctime_ns
            for state in states
        )
    return False


def rule_for_remaking(record: Mapping[str, Any]) -> str | None:
    """Returns the `held_out` with which a model's deleted ids may be made again.

    Today's rules often give the ids of 1.2. The caller checks the result against the record.
    """
    return END_OF_TEXT if record.get("held_out") == END_OF_TEXT else None


def cannot_identify_its_text(record: Mapping[str, Any]) -> bool:
    """Returns whether a model may have held out a part of any text: 1.0 recorded nothing of it."""
    return record.get("held_out") == END_OF_TEXT and "text" not in record


def is_remade_here(held_out: str | None) -> bool:
    return held_out == END_OF_TEXT


def remake_splits(
    joined_text: Callable[[str], Iterator[str]], named: Sequence[str], drawn: Sequence[str]
) -> dict[str, Iterator[str]]:
    """Returns the text of each split exactly as 1.1 made it. That release knew no documents.

    `joined_text` yields all the text of the files of a split, train included.
    """
    texts = {split: joined_text(split) for split in named}
    edges = _edges_at_the_end(joined_text, len(drawn))
    for split, (start, stop) in zip(("train", *drawn), itertools.pairwise(edges), strict=True):
        texts[split] = _slice(joined_text("train"), start, stop)
    return texts


def _edges_at_the_end(joined_text: Callable[[str], Iterator[str]], count: int) -> list[int]:
    """Returns the offsets, in characters, between train and its last `count` twentieths."""
    length = 0
    visible = 0
    for piece in joined_text("train"):
        length += len(piece)
        visible += len(piece) - sum(map(piece.count, _BLANKS))
    wanted = min(max(2, visible // 20), _MAX_HELD_OUT)
    tail = "".join(_slice(joined_text("train"), max(0, length - 16 * wanted), length))
    codes = np.frombuffer(tail.encode("utf-32-le"), "<u4")
    visible_offsets = np.flatnonzero(~np.isin(codes, list(map(ord, _BLANKS))))

    edges = [0]
    for from_the_end in range(count, 0, -1):
        first = -from_the_end * wanted
        start, stop = visible_offsets.take([first, first + wanted // 2], mode="wrap")
        # A split starts with a line if it can, and otherwise with a word.
        line_end = re.compile(r"\r\n?|\n").search(tail, start, stop + 1)
        boundary = line_end or re.compile(r"(?<=\S)(?=\s)").search(tail, start, stop + 1)
        edges.append(length - len(tail) + (boundary.end() if boundary else int(start)))
    return [*edges, length]


def _slice(pieces: Iterable[str], start: int, stop: int) -> Iterator[str]:
    position = 0
    for piece in pieces:
        if position < stop and position + len(piece) > start:
            yield piece[max(0, start - position) : stop - position]
        position += len(piece)
