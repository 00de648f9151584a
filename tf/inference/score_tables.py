"""Where the scores go: to standard output as JSON, or into a copy of the input's table."""

import contextlib
import csv
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ..config.inference import ScoreConfig
from ..errors import UserError
from ..files import atomic_file
from ..text.records import Record, RecordSource
from ..text.old_tables import pyarrow_modules

Rows = Sequence[tuple[Record, list[Any]]]  # Each record, with a cell for each new column.
Write = Callable[[Rows], None]

_SUFFIXES = {"csv": (".csv", ".tsv"), "jsonl": (".jsonl", ".ndjson"), "parquet": (".parquet",)}
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")  # How a cell starts that a spreadsheet would compute.
_NUMBER = re.compile(r"\s*[-+][.,]?\d[\d.,]*([eE][-+]?\d+)?%?\s*")
_as_json = json.JSONEncoder(ensure_ascii=False).encode


@contextlib.contextmanager
def open_output(config: ScoreConfig, source: RecordSource, names: list[str]) -> Iterator[Write]:
    """`names` are those of the new columns. A file appears whole or not at all."""
    if not config.output:
        yield lambda rows: _print(rows, ["text", *names])
        return
    path = Path(config.output)
    allowed = _SUFFIXES.get(source.format) or [*itertools.chain(*_SUFFIXES.values())]
    if (suffix := path.suffix.lower()) not in allowed:
        raise UserError(f"For this input, --output must end in {' or '.join(allowed)}.")
    if path.exists() or path.is_symlink():
        raise UserError(f"{path} already exists. Name a new file with --output.")
    with atomic_file(path) as file:
        if suffix in _SUFFIXES["jsonl"]:
            yield lambda rows: _write_json_lines(file, rows, source, names)
        elif suffix in _SUFFIXES["csv"]:
            yield _csv_writer(file, source, names, suffix, _has_mark(config.input))
        else:
            with _parquet_writer(file, source, names) as write:
                yield write


def _print(rows: Rows, names: list[str]) -> None:
    objects = (dict(zip(names, (record.text, *cells), strict=True)) for record, cells in rows)
    sys.stdout.write("".join(f"{_as_json(fields)}\n" for fields in objects))
    sys.stdout.flush()


def _unused(names: Sequence[str], taken: Collection[str]) -> list[str]:
    """The input keeps its columns. If it has any of these, all become `name_2`, or `name_3`."""
    numbered = ([f"{name}_{number}" for name in names] for number in itertools.count(2))
    return next(n for n in itertools.chain([[*names]], numbered) if not any(x in taken for x in n))


def _own_cells(record: Record) -> list[Any]:
    return [record.text] if record.cells is None else list(record.cells)


def _write_json_lines(file: BinaryIO, rows: Rows, source: RecordSource, names: list[str]) -> None:
    for record, cells in rows:
        own = (
            record.cells
            if isinstance(record.cells, dict)
            else {source.field or "text": record.text}
        )
        added = dict(zip(_unused(names, {*own, *source.columns}), cells, strict=True))
        file.write(f"{_as_json(own | added)}\n".encode(errors="backslashreplace"))


def _has_mark(name: str) -> bool:
    """Excel takes a CSV file for UTF-8 only after a byte-order mark, and so writes one itself."""
    if name == "-" or not (path := Path(name).expanduser()).is_file():
        return False
    with path.open("rb") as file:
        return file.read(2) in (b"\xef\xbb", b"\xff\xfe", b"\xfe\xff")


def _csv_writer(
    file: BinaryIO, source: RecordSource, names: list[str], suffix: str, mark: bool
) -> Write:
    table = source.format == "csv"
    columns, own = (source.columns, source.delimiter) if table else (["text"], ",")
    delimiter = "\t" if suffix == ".tsv" else own

    def write_cells(rows: Sequence[Sequence[Any]]) -> None:
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows(map(_as_cell, row) for row in rows)
        file.write(text.getvalue().encode(errors="replace"))

    def write(rows: Rows) -> None:
        write_cells([_own_cells(record) + cells for record, cells in rows])

    file.write("\ufeff".encode() * mark)
    write_cells([[*columns, *_unused(names, columns)]])
    return write


def _as_cell(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return _as_json(value)
    formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if formula else value


@contextlib.contextmanager
def _parquet_writer(file: BinaryIO, source: RecordSource, names: list[str]) -> Iterator[Write]:
    arrow, parquet = pyarrow_modules()
    text, real, whole = arrow.string(), arrow.float64(), arrow.int64()
    word = {"word": text, "start": whole, "end": whole, "surprisal": real}
    types = {"log_prob": real, "perplexity": real, "tokens": whole, "unknown": whole}
    types["per_token"] = arrow.list_(arrow.struct({"token": text, "log_prob": real}))
    types |= {"pieces": arrow.list_(text), "per_word": arrow.list_(arrow.struct(word))}
    schema = source.schema if source.format == "parquet" else arrow.schema({"text": text})
    for name, unused in zip(names, _unused(names, schema.names), strict=True):
        schema = schema.append(arrow.field(unused, types[name]))

    def write(rows: Rows) -> None:
        if rows:
            columns = zip(*(_own_cells(record) + cells for record, cells in rows), strict=True)
            arrays = list(map(arrow.array, columns, schema.types))
            writer.write_table(arrow.Table.from_arrays(arrays, schema=schema))

    with parquet.ParquetWriter(file, schema) as writer:
        yield write
