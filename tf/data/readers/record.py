"""What a reader gets and what it yields.

A reader is a function `read(file: TextFile, options: ReadOptions) -> Iterator[Record]`. It raises
`UserError` for a file that it cannot read, and names the file and the line.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...system.text_files import MAX_RECORD_LENGTH


class ReadOptions(NamedTuple):
    encoding: str | None = None  # From --encoding.
    text_fields: Sequence[str] = ()  # From --text_field.
    other_fields: Sequence[str] = ()  # Further columns that the command uses.
    limit: int = MAX_RECORD_LENGTH  # The most characters that a reader may hold in memory.


class Record(NamedTuple):
    """One unit of a file, which is one document unless a flag cuts or joins the records.

    Training shuffles documents, and ends each with the end-of-document token. So a record should be
    a text that stands alone: all the subtitles of a film, and not each subtitle.

    Most readers give `line` and `text`. A table's reader gives `fields` in place of `text`, and
    text_column.py then finds the text among them.

    splits.tsv says which lines of a file are held out. If a reader keeps every line end, it sets
    `is_verbatim`, and those lines are exact. Otherwise all passages of a record get its `line`.
    """

    line: int  # Where it starts in the file, from 1. In a binary format, the number of the row.
    text: str | Iterator[str] | None = None  # A text that may be very long comes in pieces.
    fields: Mapping[str, Any] | None = None  # Values by the name of their column.
    source: Any = None  # The row as it stands in the file, which `score --output` copies.
    holds_ids: bool = False  # The text is token ids, as `ids_as_text` writes them.
    is_verbatim: bool = False  # Each line of the text is the next line of the file.


class BadCell(NamedTuple):
    """A value among a record's `fields` that is an error only if it is used."""

    problem: str  # Completes "Line 3 of posts.csv ...".
