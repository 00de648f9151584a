"""The formats that can be read. A file's suffix picks one, and any other file is plain text.

To add a format:

1. Write a module with a function `read`. record.py says what it yields, and notebook.py is a short
   example.
2. Add a line to `FORMATS` below, and a row to the table of formats in
   docs/reference/input-formats.md.

Every command then reads the format. A corpus whose files were read as plain text before is prepared
again, though a model keeps the ids that it was trained on. Editing a reader does not prepare a
corpus again. So check your reader with `preview`, or delete the prepared ids after each change.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...system import text_files
from ...system.errors import UserError
from ...system.text_files import TextFile
from . import csv_table, fasta, json_table, notebook, numpy_ids, parquet_table, plain_text
from .record import ReadOptions, Record


class FileFormat(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    read: Callable[[TextFile, ReadOptions], Iterator[Record]]
    is_table: bool = False  # Its records have columns, one of which holds the text.
    is_binary: bool = False  # --plain_text cannot read it as it stands.


PLAIN_TEXT = FileFormat("plain text", (), plain_text.read)
CSV = FileFormat("CSV", (".csv", ".tsv", ".tab", ".psv"), csv_table.read, is_table=True)
JSON = FileFormat("JSON", (".jsonl", ".ndjson", ".json"), json_table.read, is_table=True)
PARQUET = FileFormat(
    "Parquet", (".parquet", ".pq"), parquet_table.read, is_table=True, is_binary=True
)

FORMATS = [
    CSV,
    JSON,
    PARQUET,
    FileFormat("FASTA", (".fasta", ".fa", ".fna", ".faa", ".ffn", ".frn", ".fas"), fasta.read),
    FileFormat("a Jupyter notebook", (".ipynb",), notebook.read),
    FileFormat("a NumPy array", (".npy",), numpy_ids.read, is_binary=True),
]

_JSON_OBJECTS = r'(\s|null\b)*(\[\s*)?\{(?=\s*")'
_STARTS_LIKE_JSON = re.compile(_JSON_OBJECTS)
_JSON_WITH_TEXT = re.compile(
    _JSON_OBJECTS + r'(.*,|[^}]*,)?\s*"(text|messages|input_ids)"\s*:', re.IGNORECASE
)
_HEADER_WITH_TEXT = re.compile(
    r"""
    (?=[^\r\n]*[,;\t])                      # The first line has a separator,
    (?![^\r\n]*[{}=])                       # and is no minified code.
    ([^\s,;]*([ ][^\s,;]+)*[,;\t])*         # Other names, with no space after a comma as in prose.
    (?<![ ])"?text"?([,;\t](?![ ])|\r|\n)
    """,
    re.IGNORECASE | re.VERBOSE,
)


def format_by_suffix(file: TextFile, *, plain_text: bool = False) -> FileFormat:
    """Returns the format that a file's name says. `plain_text` is the flag --plain_text."""
    suffix = file.suffix
    for file_format in FORMATS:
        if suffix in file_format.suffixes and (file_format.is_binary or not plain_text):
            return file_format
    return PLAIN_TEXT


def format_of(
    file: TextFile, encoding: str | None, *, plain_text: bool, must_be_table: bool
) -> FileFormat:
    """Returns a file's format. One without a known suffix is a table only if it `must_be_table`.

    A pipe has no suffix, so it is also a table if it starts by naming a column `text`.
    """
    file_format = format_by_suffix(file, plain_text=plain_text)
    if file_format is not PLAIN_TEXT:
        return file_format
    head = file.head()
    if text_files.binary_format(head) == text_files.PARQUET:
        return PARQUET
    if plain_text:
        return PLAIN_TEXT

    start = text_files.decode_head(head, encoding)
    names_text = bool(_JSON_WITH_TEXT.match(start) or _HEADER_WITH_TEXT.match(start))
    if must_be_table or (names_text and file.pipe):
        return JSON if _STARTS_LIKE_JSON.match(start) else CSV
    if names_text:
        raise UserError(
            f"{file} starts like a CSV or JSON file, but has another suffix. Give --text_field=text"
            " to read its column of text, or --plain_text to read all of it."
        )
    return PLAIN_TEXT
