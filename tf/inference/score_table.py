"""Writes `score --output`: a copy of the input's table, with the scores as further columns."""

import codecs
import contextlib
import csv
import itertools
import json
import math
import re
import tempfile
import typing
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ..data.readers import registry
from ..data.readers.parquet_table import import_pyarrow, open_parquet
from ..data.readers.score_columns import guard_formula
from ..data.scored_input import InputRow, ScoredInput
from ..system.console import counted, log
from ..system.errors import UserError
from ..system.files import atomic_file
from ..system.text_files import reporting_damage
from .scoring import Word

Cells = dict[str, Any]
# A row of the input, and the new cells of each row that it becomes: one, or one for each word.
ScoredRow = tuple[InputRow, list[Cells]]

as_json = json.JSONEncoder(ensure_ascii=False).encode

_CSV_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".jsonl", ".ndjson")
_SUFFIXES_OF = {
    registry.CSV: _CSV_SUFFIXES,
    registry.JSON: _JSON_SUFFIXES,
    registry.PARQUET: (".parquet",),
}
_PARQUET_ROWS_AT_ONCE = 1024
_CHARACTER_OR_END = re.compile(r"\r\n|.|\Z", re.DOTALL)
_LAYOUT_OF_JSON = re.compile(r"[\r\n\t]\s*")  # In JSON these stand only between values.


def rounded(value: float) -> float | None:
    """JSON has no NaN or infinity, and digits beyond float32's would be noise."""
    return float(f"{value:.7g}") if math.isfinite(value) else None


def write_table(
    path: Path, scored_input: ScoredInput, rows: Iterator[ScoredRow], names: Sequence[str]
) -> None:
    """Writes `rows` to a new file, completely or not at all. `names` are the new columns."""
    allowed = tuple(itertools.chain(*_SUFFIXES_OF.values()))
    if scored_input.table_format:  # Only its own format can hold all of a table's values.
        allowed = _SUFFIXES_OF[scored_input.table_format]
    suffix = path.suffix.lower()
    if suffix not in allowed:
        raise UserError(f"For this input, --output must end in {' or '.join(allowed)}.")
    if path.exists() or path.is_symlink():
        raise UserError(f"{path} already exists. Name a new file with --output.")
    with atomic_file(path) as file:
        if suffix in _CSV_SUFFIXES:
            separator = "\t" if suffix == ".tsv" else scored_input.separator
            _write_csv(file, scored_input, rows, names, separator)
        elif suffix in _JSON_SUFFIXES:
            _write_json_lines(file, scored_input, rows, names, path.parent)
        else:
            _write_parquet(file, scored_input, rows, names)


def _unused_names(names: Sequence[str], taken: Collection[str]) -> Sequence[str]:
    """The input keeps its columns. If it has any of `names`, all become `name_2`, or `name_3`."""
    numbered = ([f"{name}_{number}" for name in names] for number in itertools.count(2))
    candidates = itertools.chain([list(names)], numbered)
    return next(new for new in candidates if set(new).isdisjoint(taken))


# CSV.


def _write_csv(
    file: BinaryIO,
    scored_input: ScoredInput,
    rows: Iterator[ScoredRow],
    names: Sequence[str],
    separator: str,
) -> None:
    # Excel takes CSV for UTF-8 only after a byte-order mark.
    encoding = "utf-8" if scored_input.is_plain_utf8 else "utf-8-sig"
    writer = csv.writer(codecs.getwriter(encoding)(file, "replace"), delimiter=separator)
    columns = list(scored_input.columns)
    text_columns = [name for name in scored_input.text_columns if name in columns]
    cells = _CsvCells()
    writer.writerow(map(cells.format, [*columns, *_unused_names(names, columns)]))
    for row, results in rows:
        own = [*map(cells.format, row.cells), *[""] * (len(columns) - len(row.cells))]
        for new in results:
            if new.get("per_word") and len(text_columns) == 1:
                _count_offsets_in_cell(
                    new["per_word"], row.text or "", own[columns.index(text_columns[0])]
                )
            writer.writerow([*own, *map(cells.format, new.values())])
    if cells.guarded:
        log.info(
            f"A spreadsheet would take {counted(cells.guarded, 'cell')} for a formula, so an"
            " apostrophe was put in front. It is removed when this file is read again."
        )


class _CsvCells:
    def __init__(self) -> None:
        self.guarded = 0

    def format(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return as_json(value)
        if not isinstance(value, str):
            return value
        cell = guard_formula(value)
        self.guarded += cell != value
        return cell


def _count_offsets_in_cell(words: list[Cells], text: str, cell: str) -> None:
    """Moves the words' offsets from `text` to its cell, which may have an apostrophe and CRLFs."""
    if cell.endswith(text):
        offsets: Sequence[int] = range(len(cell) - len(text), len(cell) + 1)
    else:
        offsets = [match.start() for match in _CHARACTER_OR_END.finditer(cell)][-len(text) - 1 :]
    for word in words:
        start = offsets[word["start"]]
        end = offsets[word["end"]]
        word.update(word=cell[start:end], start=start, end=end)


# JSON Lines.


def _write_json_lines(
    file: BinaryIO,
    scored_input: ScoredInput,
    rows: Iterator[ScoredRow],
    names: Sequence[str],
    scratch_folder: Path,
) -> None:
    """Records pass as they were typed. The new keys are named once all of the user's are known."""
    taken = set(scored_input.columns)
    with tempfile.TemporaryFile(dir=scratch_folder) as draft:
        for row, results in rows:
            if scored_input.table:
                source = row.cells
                keys = row.record.fields if row.record and row.record.fields else ()
                taken.update(key for key in keys if key.startswith(tuple(names)))
            else:
                source = as_json(dict(zip(scored_input.columns, row.cells, strict=True)))
            # Each line of the draft has an object without its closing brace, and the new values.
            opening = _LAYOUT_OF_JSON.sub(" ", source[:-1].rstrip())
            opening += "" if opening == "{" else ", "
            for new in results:
                line = "\t".join([opening, *map(as_json, new.values())])
                draft.write(f"{line}\n".encode(errors="backslashreplace"))

        draft.seek(0)
        new_keys = ", ".join(f'"{name}": %s' for name in _unused_names(names, taken))
        template = f"%s{new_keys}}}\n".encode()
        file.writelines(template % tuple(line[:-1].split(b"\t")) for line in draft)


# Parquet.


def _write_parquet(
    file: BinaryIO, scored_input: ScoredInput, rows: Iterator[ScoredRow], names: Sequence[str]
) -> None:
    arrow = import_pyarrow()
    with contextlib.ExitStack() as stack:
        if scored_input.table:
            source = stack.enter_context(open_parquet(scored_input.table))
            schema = source.schema_arrow
            batches = _with_parquet_batches(source, rows, str(scored_input.table))
        else:
            schema = arrow.schema((name, _arrow_type(name, str)) for name in scored_input.columns)
            batches = _with_new_batches(schema, rows)
        for name, unused in zip(names, _unused_names(names, schema.names), strict=True):
            schema = schema.append(arrow.field(unused, _arrow_type(name, float)))

        writer = stack.enter_context(arrow.parquet.ParquetWriter(file, schema))
        for batch, scored in batches:
            repeated = [index for index, (_, results) in enumerate(scored) for _ in results]
            own = batch if len(repeated) == len(scored) else batch.take(repeated)
            new = [[cells[name] for _, results in scored for cells in results] for name in names]
            writer.write_table(arrow.Table.from_arrays([*own.columns, *new], schema=schema))


def _with_parquet_batches(
    source: Any, rows: Iterator[ScoredRow], name: str
) -> Iterator[tuple[Any, list[ScoredRow]]]:
    """Reads the input again. The user's cells never leave Arrow, so every type stays as it is."""
    batches = source.iter_batches(_PARQUET_ROWS_AT_ONCE)
    while True:
        with reporting_damage(name, "Parquet"):
            batch = next(batches, None)
        if batch is None:
            next(rows, None)  # Lets the scoring finish.
            return
        yield batch, list(itertools.islice(rows, len(batch)))


def _with_new_batches(
    schema: Any, rows: Iterator[ScoredRow]
) -> Iterator[tuple[Any, list[ScoredRow]]]:
    arrow = import_pyarrow()
    for scored in iter(lambda: list(itertools.islice(rows, _PARQUET_ROWS_AT_ONCE)), []):
        columns = zip(*(row.cells for row, _ in scored), strict=True)
        yield arrow.Table.from_arrays(list(map(list, columns)), schema=schema), scored


def _arrow_type(column: str, default: type) -> Any:
    """Returns the type of one of our columns. Any that is not listed here has the `default`."""
    arrow = import_pyarrow()
    simple = {str: arrow.string(), int: arrow.int64(), float: arrow.float64(), bool: arrow.bool_()}
    word = {name: simple[kind] for name, kind in typing.get_type_hints(Word).items()}
    types = {
        **dict.fromkeys(["line", "word_number", "tokens", "unknown"], simple[int]),
        "word": simple[str],
        "entropy": arrow.list_(simple[float]),
        "pieces": arrow.list_(simple[str]),
        "per_token": arrow.list_(arrow.struct({"token": simple[str], "log_prob": simple[float]})),
        "per_word": arrow.list_(arrow.struct(word)),
    }
    return types.get(column, simple[default])
