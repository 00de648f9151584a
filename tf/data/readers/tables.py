"""A file or a pipe as records: lines of plain text, or rows of CSV, JSON or Parquet."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...system import text_files
from ...system.console import log
from ...system.errors import UserError
from ...system.text_files import MAX_RECORD_LENGTH, MAX_SCORED_LENGTH, TextFile
from ..find_files import members, walk
from . import csv_rows, json_rows, text_field
from .text_field import Row

TABLE_SUFFIXES = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
# A spreadsheet would compute such a cell, so `score` writes an apostrophe before it.
FORMULA = re.compile(r"'*(?![-+][.,]?\d[\d.,]*([eE][-+]?\d+)?%?\s*\Z)([\t\r]|\s*[-+=@])")

_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE, _PARQUET_ROWS = 1024, 2**21, 256
_LITTLE_TEXT = 1000  # Characters, of which any share may be chance.
_JSON_START = r'(\s|null\b)*(\[\s*)?\{(?=\s*")'
_NAMES_TEXT = re.compile(
    _JSON_START + r'(.*,|[^}]*,)?\s*"(text|messages)"\s*:'
    r'|(?=[^\r\n]*[,;\t])([^\s,;]*( [^\s,;]+)*[,;\t])*(?<! )"?text"?([,;\t](?! )|\r|\n)',
    re.IGNORECASE,
)

Item = TypeVar("Item")


class Record(NamedTuple):
    """`text` is None for a null or an empty cell. Only a line of plain text has a `line_end`.

    `cells` are the user's own: a list, or of JSON the source and the keys. Parquet has none.
    """

    text: str | None
    line_end: str = ""
    cells: Any = None
    context: str = ""


@dataclasses.dataclass
class Table:
    """`arrivals` are the records in order, as many at a time as can be had without waiting.

    `format` is text, csv, json, parquet or files. The text is that of `fields`.
    """

    arrivals: Iterator[list[Record]]
    format: str = "text"
    fields: Sequence[str] = ("text",)
    columns: Sequence[str] = ("text",)
    separator: str = ","
    parquet: Any = None
    has_mark: bool = False  # Excel takes CSV for UTF-8 only after a byte-order mark.
    sizes: collections.Counter[str] | None = None  # Of the fields so far, unless one was named.

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(self.arrivals)


@dataclasses.dataclass(frozen=True)
class Reading:
    """How the user wants files read. `usual` names the column of text if `text_field` does not."""

    encoding: str | None = None
    text_field: Sequence[str] = ()
    plain_text: bool | None = False
    context_field: str | None = None
    usual: Sequence[str] = ("text",)

    def __post_init__(self) -> None:
        if self.plain_text and self.text_field:
            raise UserError("Give only one of --text_field and --plain_text.")

    def is_table(self, file: TextFile) -> bool:
        format = TABLE_SUFFIXES.get(file.suffix)
        return format == "parquet" or (not self.plain_text and bool(format or self.text_field))

    def documents(
        self,
        file: TextFile,
        left_out: collections.Counter[str],
        columns: dict[str, TextFile] | None = None,
    ) -> Iterator[Iterable[str]]:
        """A plain file, or each row that has text, in pieces. Counts the rest in `left_out`.

        `columns` gathers those that were found to hold a corpus's text, which must be one.
        """
        alike = dataclasses.replace(self, usual=[*self.usual, *(columns or ())])
        try:
            if table := alike._table(file, MAX_RECORD_LENGTH):
                yield from _documents(table, file, left_out, {} if columns is None else columns)
        except UserError as error:
            if not (file.inside or file.member):
                raise
            raise UserError(f"{error} To leave a file out, name the rest with --files.") from None
        if not table:
            yield text_files.pieces(file, self.encoding)

    @contextlib.contextmanager
    def records(
        self, name: str, limit: int = MAX_SCORED_LENGTH, *, folders: bool = False
    ) -> Iterator[Table]:
        """Of a file, a pipe or `-`, or with `folders` of a folder. `limit` is in characters."""

        def record(line: str) -> Record:
            return Record(text := line.rstrip("\r\n"), line[len(text) :], [text])

        if folders and name != "-" and (path := Path(name)).is_dir():
            yield self._files(sorted(walk(path), key=lambda pair: pair[0].name), name, limit)
            return
        with text_files.opened(name) as given:
            if len(inside := members(given)) != 1:
                if not folders:
                    raise UserError(f"{given} holds {len(inside)} files. Unpack it, and name one.")
                yield self._files(((file, "") for file in inside), name, limit)
                return
            table = self._table(file := inside[0], limit)
            if self.context_field and not table:
                raise UserError(f"--context_field names no column of {file}, which is plain text.")
            lines = text_files.line_groups(file, self.encoding, limit)
            table = table or Table(list(map(record, group)) for group in lines)
            table.has_mark = text_files.encoding_of(file.head(), self.encoding) != "utf-8"
            yield table

    def _files(self, found: Iterable[tuple[TextFile, str]], folder: str, limit: int) -> Table:
        def records() -> Iterator[Record]:
            for file in texts:
                text = ""
                for piece in text_files.pieces(file, self.encoding):
                    if len(text := text + piece) > limit:
                        raise text_files.too_long(str(file), limit)
                cells = [os.fsencode(file.name).decode(errors="backslashreplace")]
                yield Record(re.sub(r"\r?\n\Z", "", text) if text else None, "", cells)

        if self.text_field or self.context_field:
            raise UserError(f"The files of {folder} are read whole. For a column, name one table.")
        texts, tables = list[TextFile](), list[TextFile]()
        for file, why in found:
            if form := why or text_files.binary_format(file.head(), self.encoding):
                log.info(f"Left out {file}, which is {form}")
            else:
                (tables if self.is_table(file) else texts).append(file)
        if sum(file.size for file in tables) > sum(file.size for file in texts):
            raise UserError(
                f"{folder} is mostly tables, such as {tables[0].name}. Name one, outside any"
                " archive, or give --plain_text to score each file as it stands."
            )
        for file in tables:
            log.info(f"Left out {file}, which is a table")
        if not texts:
            raise UserError(f"{folder} has no text files.")
        return Table(_in_groups(records(), lambda r: len(r.text or "")), "files", columns=["file"])

    def _table(self, file: TextFile, limit: int) -> Table | None:
        head, format = file.head(), TABLE_SUFFIXES.get(file.suffix)
        if (
            format == "parquet"
            or text_files.binary_format(head, self.encoding) == text_files.PARQUET
        ):
            return self._parquet(file, limit)
        start = head.decode(text_files.encoding_of(head, self.encoding), "replace")
        if not self.is_table(file):
            if self.plain_text or not _NAMES_TEXT.match(start):
                return None
            if not file.label:  # A pipe can have no suffix.
                raise UserError(
                    f"{file} starts like a table, but has no table's suffix. Read its column of"
                    " text, as with --text_field=text, or all of it with --plain_text."
                )
        if format == "csv" or not (format or re.match(_JSON_START, start)):
            return self._csv(file.stored(), limit)
        groups = json_rows.groups(text_files.pieces(file, self.encoding), str(file), limit)
        if not file.pipe:  # Larger groups fill the batches, and are a better sample.
            rows: Iterator[Row] = itertools.chain.from_iterable(groups)
            if file.suffix == ".json" and start.lstrip().startswith("{"):
                rows = json_rows.unwrapped(rows, self.text_field)
            groups = _in_groups(rows, lambda row: len(row[2][0]))
        return self._of_rows(groups, "json", (), str(file), limit)

    def _csv(self, file: TextFile, limit: int) -> Table:
        name, lines = (
            str(file),
            functools.partial(text_files.lines, file, self.encoding, limit=limit),
        )
        layout = csv_rows.find_layout(lines, self.text_field, name)
        columns = layout.header or [str(n + 1) for n in range(layout.width) if layout.sample]
        rows = csv_rows.rows(lines(), layout, name)
        if csv_rows.has_scores(columns):
            columns, rows = _unguarded(columns), ((n, _unguarded(cells)) for n, cells in rows)
        named = ((n, dict(zip(columns, cells, strict=False)), cells) for n, cells in rows)
        groups = _in_groups(named, lambda row: sum(map(len, row[2])))
        table = self._of_rows(groups, "csv", columns, name, limit)
        table.separator = layout.separator.replace(csv_rows.NO_SEPARATOR, ",")
        return table

    def _parquet(self, file: TextFile, limit: int) -> Table:
        def groups() -> Iterator[list[Row]]:
            numbers = itertools.count(1)
            with text_files.naming_damage(file, "Parquet"):
                for batch in source.iter_batches(_PARQUET_ROWS, columns=wanted):
                    yield [(next(numbers), values, None) for values in batch.to_pylist()]

        arrow = pyarrow()
        whole: Any = file.path
        if file.member or file.label or file.suffix != file.path.suffix.lower():
            whole = tempfile.TemporaryFile()  # noqa: SIM115 (Parquet is read from its end.)
            whole.writelines(file.blocks())
        with text_files.naming_damage(file, "Parquet"):
            source = arrow.parquet.ParquetFile(whole, buffer_size=2**20)
        # Other columns may be large, as pictures and vectors are.
        named = {*map(str.casefold, [*self.usual, *self.text_field, self.context_field or ""])}
        types = {column.name: str(column.type) for column in source.schema_arrow}
        texts = {name for name, type in types.items() if "string" in type and "binary" not in type}
        wanted = [name for name in types if name in texts or name.strip().casefold() in named]
        table = self._of_rows(groups(), "parquet", list(types), str(file), limit)
        return dataclasses.replace(table, parquet=source)

    def _of_rows(
        self,
        groups: Iterator[list[Row]],
        format: str,
        columns: Sequence[str],
        name: str,
        limit: int,
    ) -> Table:
        """The first rows show which fields there are, and which hold the text."""
        first = next(groups, [])
        sample = [values for _, values, _ in first if values]
        columns = columns or list(dict.fromkeys(key for values in sample for key in values))
        chosen = self.text_field or [text_field.choose(self.usual, columns, sample, name)]
        context = [self.context_field] if self.context_field else []
        if columns and (sample or self.text_field):
            chosen = [text_field.require(f, "--text_field", columns, sample, name) for f in chosen]
            context = [
                text_field.require(f, "--context_field", columns, sample, name) for f in context
            ]

        def record(number: int, values: Any, cells: Any) -> Record:
            place = f"{'Row' if format == 'parquet' else 'Line'} {number} of {name}"
            if format == "csv" and not all(map(values.__contains__, chosen)):
                raise csv_rows.fault(number, name, f"has {len(cells)} cells, and lacks its text")
            text = text_field.text_of(values, chosen, place, named=bool(self.text_field))
            before = (context and text_field.text_of(values, context, place, named=True)) or ""
            if format == "csv":  # The line ends in its cells are those of the system that saved it.
                text, before = _with_lf(text or "") or None, _with_lf(before)
            if max(len(text or ""), len(before)) > limit:
                raise text_files.too_long(place, limit)
            return Record(text, "", cells, before)

        def arrivals() -> Iterator[list[Record]]:
            for rows in itertools.chain([first], groups):
                if sizes and rows is not first:
                    sizes.update(text_field.text_sizes([values for _, values, _ in rows], 32))
                yield [record(*row) for row in rows]

        sizes = None if self.text_field else text_field.text_sizes(sample)
        return Table(arrivals(), format, chosen, columns or ["text"], sizes=sizes)


def _documents(
    table: Table, file: TextFile, left_out: collections.Counter[str], columns: dict[str, TextFile]
) -> Iterator[Iterable[str]]:
    """A column that the user did not name must be the corpus's only one, and hold its share."""
    read, field = 0, table.fields[0]
    if table.sizes and columns.setdefault(field.casefold(), file) and len(columns) > 1:
        other, its_file = next(iter(columns.items()))
        raise UserError(
            f"{its_file} has its text in {other!r}, and {file} in {field!r}. Name one column with"
            " --text_field, or read each table's own with --files='*'."
        )
    for text, *_ in table:
        if text:
            read += len(text.encode())
            yield (text,)
    sizes = table.sizes or collections.Counter()
    others = {name: size for name, size in sizes.items() if name != field}
    rival: float = sum(others.values())
    if field.casefold() in ("text", "messages"):  # Its name is enough, unless another has far more.
        rival = max([0, *(others[name] for name in others if "html" not in name.lower())]) / 2
    if sizes[field] + _LITTLE_TEXT < rival:
        raise UserError(
            f"Most of the text of {file} lies elsewhere than in {field!r}. Choose among"
            f" {text_field.listed([field, *sizes])} with --text_field, or repeat the flag to"
            " join several."
        )
    rest = _other_columns(table) if table.parquet else sum(map(len, file.blocks())) - read
    left_out[f"what tables hold besides {text_field.listed(table.fields)}"] += max(0, rest)


def _other_columns(table: Table) -> int:
    """Their bytes in a Parquet file, which stores a repeated value once."""

    def plain(path: str) -> str:
        return re.sub(r"\.(list\.(element|item)|\d+)\b", "", path.strip().casefold()) + "."

    about, read = table.parquet.metadata, tuple(map(plain, table.fields))
    others = [n for n, own in enumerate(about.schema) if not plain(own.path).startswith(read)]
    groups = map(about.row_group, range(about.num_row_groups))
    return sum(group.column(n).total_uncompressed_size for group in groups for n in others)


def _with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _unguarded(cells: Sequence[str]) -> list[str]:
    return [cell.removeprefix("'") if FORMULA.match(cell) else cell for cell in cells]


def _in_groups(items: Iterable[Item], length_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    group, length = [], 0
    for item in items:
        group.append(item)
        length += length_of(item)
        if length > _CHARACTERS_AT_ONCE or len(group) == _ROWS_AT_ONCE:
            yield group
            group, length = [], 0
    if group:
        yield group


def pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError("Parquet needs the pyarrow package: pip install pyarrow") from None
    return pyarrow
