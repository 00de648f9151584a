"""A file or a pipe as records: lines of plain text, or rows of CSV, JSON or Parquet."""

import codecs
import collections
import contextlib
import csv
import dataclasses
import functools
import itertools
import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..console import log
from ..errors import UserError
from . import csv_rows, files
from .fields import choose_fields, find_name, require_fields, text_of
from .files import MAX_RECORD_LENGTH, MAX_SCORED_LENGTH, PARQUET_START, TextFile

TABLE_SUFFIXES = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
# A spreadsheet would compute such a cell, so `score` writes an apostrophe before it.
FORMULA = re.compile(r"'*(?![-+][.,]?\d[\d.,]*([eE][-+]?\d+)?%?\s*\Z)([\t\r]|\s*[-+=@])")

_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 1024, 2**22
_JSON_START = re.compile(r'(\s*null\s*\n)*\s*(\[\s*)?\{\s*"')
_NAMES_TEXT = re.compile(
    r'(\s*null\s*\n)*\s*(\[\s*)?\{(.*,|[^}]*,)?\s*"(text|messages)"\s*:'
    r'|(?=[^\r\n]*[,;\t])([^\s,;]*( [^\s,;]+)*[,;\t])*(?<! )"?text"?([,;\t](?! )|\r|\n)',
    re.IGNORECASE,
)
_BETWEEN_VALUES = re.compile(r"[\s,]*")


class Record(NamedTuple):
    """`text` is None for a null or an empty cell. Only a line of plain text has a `line_end`.

    `cells` are the user's own: CSV's list, JSON's source and keys, Parquet's batch and row, or
    a file's name.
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
    schema: Any = None
    other_bytes: int = 0  # Of a Parquet file's other columns.
    has_mark: bool = False  # Excel takes CSV for UTF-8 only after a byte-order mark.

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(self.arrivals)


@dataclasses.dataclass(frozen=True)
class Reading:
    """How the user wants files read."""

    encoding: str | None = None
    text_field: Sequence[str] = ()
    plain_text: bool | None = False
    context_field: str | None = None

    def __post_init__(self) -> None:
        if self.plain_text and self.text_field:
            raise UserError("Give only one of --text_field and --plain_text.")

    def is_table(self, file: TextFile) -> bool:
        return not self.plain_text and (file.suffix in TABLE_SUFFIXES or bool(self.text_field))

    def documents(
        self, file: TextFile, left_out: collections.Counter[str] | None = None
    ) -> Iterator[Iterable[str]]:
        """A plain file, or each row that has text, in pieces. Counts the rest in `left_out`."""
        if not self.is_table(file) and TABLE_SUFFIXES.get(file.suffix) != "parquet":
            yield self._plain(file)
            return
        found = read = 0

        def counted() -> Iterator[str]:
            nonlocal found
            found = 0  # The last reading is the whole one.
            for piece in files.pieces(file, self.encoding):
                found += len(piece.encode())
                yield piece

        table = self._table(file, counted, MAX_RECORD_LENGTH, all_columns=False)
        for record in table:
            if record.text:
                read += len(record.text.encode())
                yield (record.text,)
        if left_out is not None:
            reason = f"what tables hold besides {', '.join(map(repr, table.fields))}"
            left_out[reason] += max(0, found - read) + table.other_bytes

    @contextlib.contextmanager
    def records(
        self, name: str, limit: int = MAX_SCORED_LENGTH, *, folders: bool = False
    ) -> Iterator[Table]:
        """Of a file, a pipe, or `-` for standard input. `limit` is in characters.

        With `folders`, each file of a folder, or of an archive that holds several, is a record.
        """
        path = Path(name).expanduser()
        if name != "-" and (path.is_file() or (folders and path.is_dir())):
            inside = files.members(TextFile(path)) if path.is_file() else files.in_folder(path)
            if folders and (path.is_dir() or len(inside) > 1):
                yield self._files(inside, path, limit)
            else:
                yield self._only_file(TextFile(path), limit)
            return
        with contextlib.ExitStack() as stack:
            pipe = sys.stdin.buffer if name == "-" else stack.enter_context(path.open("rb"))
            name = "Standard input" if name == "-" else name
            # Only the bytes that came first decide, as their sender may be waiting for an answer.
            blocks = files.unpack(pipe, name, wait=False)
            head = next(blocks, b"")
            blocks, start = itertools.chain([head], blocks), self._start(head)
            is_table = not self.plain_text and bool(self.text_field or _NAMES_TEXT.match(start))
            is_packed = head.startswith((PARQUET_START, files.ZIP_START))
            pieces = files.decode(blocks, name, self.encoding)
            if not is_table and not is_packed:
                yield self._lines(pieces, name, limit)
            elif _JSON_START.match(start):
                yield self._json(pieces, name, limit, sample_size=1)
            else:  # The other formats are read more than once.
                copy = stack.enter_context(tempfile.NamedTemporaryFile())
                copy.writelines(blocks)
                copy.flush()
                yield self._only_file(TextFile(Path(copy.name), label=name), limit)

    def _start(self, head: bytes) -> str:
        with contextlib.suppress(UnicodeError):  # Decoding the whole will say what is wrong.
            return head.decode(files.encoding_of(head, self.encoding), "replace")
        return ""

    def _plain(self, file: TextFile) -> Iterator[str]:
        pieces = files.pieces(file, self.encoding)
        first = next(pieces, "")
        if not self.plain_text and _NAMES_TEXT.match(first):
            raise UserError(
                f"{file} starts like a table, but has no table's suffix. Read its column of text"
                " with --text_field, as in --text_field=text, or all of it with --plain_text."
            )
        return itertools.chain([first] * bool(first), pieces)

    def _files(self, found: Sequence[TextFile], folder: Path, limit: int) -> Table:
        if self.text_field or self.context_field:
            raise UserError(f"The files of {folder} are read whole. For a column, name one table.")
        texts = []
        for file in found:
            form = "a Parquet file" if file.suffix == ".parquet" else None
            if form := form or files.why_not_text(file, self.encoding):
                log.info(f"Left out {file}, which is {form}")
            else:
                texts.append(file)
        if not texts:
            raise UserError(f"{folder} has no text files.")

        def record(file: TextFile) -> Record:
            text = ""
            for piece in files.pieces(file, self.encoding):
                if len(text := text + piece) > limit:
                    raise files.too_long(str(file), limit)
            name = file.member or str(file.path.relative_to(folder))
            return Record(text.removesuffix("\n").removesuffix("\r") if text else None, "", name)

        return Table(_groups(map(record, texts)), "files", columns=["file"])

    def _only_file(self, file: TextFile, limit: int) -> Table:
        inside = files.members(file)
        if len(inside) != 1:
            raise UserError(f"{file} holds {len(inside)} files. Unpack it, and name one of them.")
        [file] = inside
        head = next(file.blocks(), b"")
        is_piped_table = bool(file.label) and not file.member
        if self.is_table(file) or is_piped_table or head.startswith(PARQUET_START):
            pieces = functools.partial(files.pieces, file, self.encoding)
            table = self._table(file, pieces, limit, all_columns=True)
        else:
            table = self._lines(self._plain(file), str(file), limit)
        table.has_mark = head.startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE))
        return table

    def _table(
        self, file: TextFile, pieces: Callable[[], Iterator[str]], limit: int, *, all_columns: bool
    ) -> Table:
        head, format = next(file.blocks(), b""), TABLE_SUFFIXES.get(file.suffix)
        if format == "parquet" or head.startswith(PARQUET_START):
            return self._parquet(file, limit, all_columns=all_columns)
        if format == "json" or (not format and _JSON_START.match(self._start(head))):
            return self._json(pieces(), str(file), limit, sample_size=_ROWS_AT_ONCE)
        return self._csv(pieces, str(file), limit)

    def _lines(self, pieces: Iterator[str], name: str, limit: int) -> Table:
        if self.context_field:
            raise UserError(f"--context_field names no column of {name}, which is plain text.")

        def record(line: str) -> Record:
            text = line.rstrip("\r\n")
            return Record(text, line[len(text) :])

        return Table(list(map(record, lines)) for lines in files.split_lines(pieces, name, limit))

    def _fields(self, columns: Sequence[str], sample: Sequence[Any], name: str) -> Sequence[str]:
        fields = self.text_field or choose_fields(columns, sample, name)
        require_fields(fields, "--text_field", columns, sample, name)
        if self.context_field:
            require_fields([self.context_field], "--context_field", columns, sample, name)
        return fields

    def _record(
        self, values: Any, fields: Sequence[str], cells: Any, place: str, limit: int
    ) -> Record:
        text = text_of(values, fields, place)
        context = self.context_field and text_of(values, [self.context_field], place, needed=False)
        if max(len(text or ""), len(context or "")) > limit:
            raise files.too_long(place, limit)
        return Record(text, "", cells, context or "")

    def _csv(self, pieces: Callable[[], Iterator[str]], name: str, limit: int) -> Table:
        def lines() -> Iterator[str]:
            return itertools.chain.from_iterable(files.split_lines(pieces(), name, limit))

        csv.field_size_limit(MAX_RECORD_LENGTH)
        layout = csv_rows.find_layout(lines, self.text_field, name)
        columns = layout.header or [str(number + 1) for number in range(layout.width)]
        if is_scored := csv_rows.has_scores(columns):
            columns = list(map(_unguarded, columns))
        if not layout.header and not layout.sample:
            return Table(iter([]), "csv")
        sample = [dict(zip(columns, row, strict=False)) for row in layout.sample]
        fields = [find_name(columns, f, name) or f for f in self._fields(columns, sample, name)]
        context = [find_name(columns, self.context_field, name)] if self.context_field else []
        places = {column: columns.index(column) for column in [*fields, *context]}

        def record(line: int, cells: list[str]) -> Record:
            cells = list(map(_unguarded, cells)) if is_scored else cells
            values = {
                column: cells[n].replace("\r\n", "\n").replace("\r", "\n") or None
                for column, n in places.items()
            }
            return self._record(values, fields, cells, f"Line {line} of {name}", limit)

        rows = csv_rows.rows(lines(), layout, max(places[field] for field in fields) + 1, name)
        separator = layout.separator.replace(csv_rows.NO_SEPARATOR, ",")
        return Table(_groups(itertools.starmap(record, rows)), "csv", fields, columns, separator)

    def _json(self, pieces: Iterator[str], name: str, limit: int, *, sample_size: int) -> Table:
        arrivals, first, length = _json_values(pieces, name, limit), [], 0
        sample: list[dict[str, Any]] = []
        for values in arrivals:
            first += values
            sample += [value for _, value, _ in values if value]
            length += sum(len(source) for _, _, source in values)
            if len(sample) >= sample_size or length > _CHARACTERS_AT_ONCE:
                break
        columns = list(dict.fromkeys(key for value in sample for key in value))
        fields = self._fields(columns, sample, name) if sample else self.text_field or ["text"]

        def record(line: int, value: dict[str, Any] | None, source: str) -> Record:
            cells = (source, value.keys()) if value is not None else None
            return self._record(value, fields, cells, f"Line {line} of {name}", limit)

        groups = filter(None, itertools.chain([first], arrivals))
        return Table((list(itertools.starmap(record, g)) for g in groups), "json", fields, columns)

    def _parquet(self, file: TextFile, limit: int, *, all_columns: bool) -> Table:
        name, arrow = str(file), pyarrow()

        def batches(columns: list[str] | None) -> Iterator[Any]:
            with files.naming_damage(name, "Parquet"):
                yield from table.iter_batches(_ROWS_AT_ONCE // 4, columns=columns)

        def values(batch: Any, columns: list[str]) -> list[dict[str, Any]]:
            with files.naming_damage(name, "Parquet"):
                return list(batch.select(columns).to_pylist())

        def holding(paths: Sequence[str | None]) -> list[str]:
            starts = [start for path in paths if path for start in (path, path.partition(".")[0])]
            return list(dict.fromkeys(filter(None, (find_name(names, s, name) for s in starts))))

        with files.naming_damage(name, "Parquet"):
            table = arrow.parquet.ParquetFile(_seekable(file), buffer_size=2**20)
            schema, names = table.schema_arrow, table.schema_arrow.names
        sampled = holding([*(self.text_field or ["text"])])
        sampled = sampled or [field.name for field in schema if "string" in str(field.type)]
        sampled = list(dict.fromkeys([*sampled, *holding([self.context_field])]))
        sample = [row for b in itertools.islice(batches(sampled), 1) for row in values(b, sampled)]
        fields = self._fields(names, sample, name)
        needed = holding([*fields, self.context_field])

        def records() -> Iterator[Record]:
            numbers = itertools.count(1)
            for batch in batches(None if all_columns else needed):
                for n, row in enumerate(values(batch, needed)):
                    place = f"Row {next(numbers)} of {name}"
                    yield self._record(row, fields, (batch, n), place, limit)

        groups = map(table.metadata.row_group, range(table.num_row_groups))
        chunks = (group.column(n) for group in groups for n in range(group.num_columns))
        read = tuple(f"{field}.".casefold() for field in fields)
        others = (c for c in chunks if not f"{c.path_in_schema}.".casefold().startswith(read))
        other_bytes = sum(chunk.total_uncompressed_size for chunk in others)
        return Table(_groups(records()), "parquet", fields, names, ",", schema, other_bytes)


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def _groups(records: Iterator[Record]) -> Iterator[list[Record]]:
    group, length = [], 0
    for record in records:
        group.append(record)
        length += len(record.text or "") + len(record.context)
        if len(group) == _ROWS_AT_ONCE or length > _CHARACTERS_AT_ONCE:
            yield group
            group, length = [], 0
    if group:
        yield group


def _json_values(
    pieces: Iterator[str], name: str, limit: int
) -> Iterator[list[tuple[int, dict[str, Any] | None, str]]]:
    """The line, the object and the source of each record, of JSON Lines or of one array."""
    parse = json.JSONDecoder().raw_decode
    text, line, tried, brackets, count = "", 1, 0, "", 0
    for piece in itertools.chain(pieces, [""]):
        text += piece
        if piece and MAX_SCORED_LENGTH < len(text) < min(2 * tried, limit):
            continue  # Parsing a long record anew after each piece would take quadratic time.
        found, end = [], 0
        while (start := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            line, end = line + text.count("\n", end, start), start
            if brackets + text[start] in (("[]",) if count or brackets else ("[",)):
                brackets, end = brackets + text[start], start + 1
                continue
            try:
                value, end = parse(text, start)
            except json.JSONDecodeError as error:
                if piece and (error.msg.startswith("Unterm") or len(text) - error.pos < 10):
                    break  # The rest is yet to come.
                raise _not_a_record(line, name, f" ({error.msg.removesuffix(' at')})") from None
            except (ValueError, RecursionError):
                raise _not_a_record(line, name) from None
            source = text[start:end]
            if isinstance(value, str):
                value, source = {"text": value}, f'{{"text": {source}}}'
            if not isinstance(value, dict | None) or brackets == "[]":
                raise _not_a_record(line, name)
            found.append((line, value, source))
            line, count = line + source.count("\n"), count + 1
        text = text[end:]
        if (tried := len(text)) > limit:
            raise files.too_long(f"The record on line {line} of {name}", limit)
        yield found
    if brackets == "[":
        raise UserError(f"{name} ends inside its JSON array. Copy or download it again.")


def _not_a_record(line: int, name: str, reason: str = "") -> UserError:
    return UserError(
        f"Line {line} of {name} is not a JSON object{reason}. Give one object a line, or one array"
        " of objects. Or read the file as it stands, with --plain_text."
    )


def pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError("Parquet needs the pyarrow package: pip install pyarrow") from None
    return pyarrow


def _seekable(file: TextFile) -> Any:
    """Parquet is read from its end, so a packed one is unpacked into a temporary file."""
    with file.path.open("rb") as opened:
        if opened.read(len(PARQUET_START)) == PARQUET_START:
            return str(file.path)
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    copy.writelines(file.blocks())
    return copy
