"""The work of `score`: one row of results for each record of the input, in order."""

import bisect
import collections
import contextlib
import csv
import dataclasses
import io
import itertools
import json
import math
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ..config.inference import ScoreConfig
from ..config.score_files import InputConfig, ScoreFileConfig
from ..console import log
from ..errors import UserError
from ..exp_utils import perplexity
from ..files import atomic_file
from ..text import files
from ..text.files import MAX_SCORED_LENGTH, TextFile, too_long
from ..text.tables import FORMULA, Reading, Record, Table, in_groups, pyarrow
from .runner import Scorer
from .scoring import Score, Text, score_groups, tokenize
from .text_model import TextModel

Rows = list[tuple[Record, dict[str, Any]]]  # Records, each with its new cells.

_SUFFIXES = {"csv": (".csv", ".tsv"), "json": (".jsonl", ".ndjson"), "parquet": (".parquet",)}
_NO_SCORE: dict[str, Any] = {
    "tokens": 0,
    "unknown": 0,
    "per_token": [],
    "pieces": [],
    "per_word": [],
}
_ROWS_WRITTEN = 1024
_as_json = json.JSONEncoder(ensure_ascii=False).encode


def score_file(
    load: Callable[[], TextModel],
    where: ScoreFileConfig,
    how: InputConfig,
    config: ScoreConfig,
    make_scorer: Callable[[TextModel], Scorer] | None = None,
) -> None:
    """`make_scorer` gives what reads a document in place of the plain model."""
    if where.context_field and (config.context or config.document or where.word_rows):
        raise UserError("--context_field goes with none of --context, --document and --word_rows.")
    if where.word_rows and (config.per_word or config.per_token):
        raise UserError(
            "--word_rows gives a row for each word. Leave out --per_word and --per_token."
        )
    names = ["log_prob", "perplexity", "tokens", "unknown", "bits_per_byte"]
    names += ["per_token", "pieces"] * config.per_token + ["per_word"] * config.per_word
    names = ["log_prob", "surprisal", "unknown"] if where.word_rows else names
    reading = Reading(how.encoding, how.text_field, how.plain_text, where.context_field)

    def scored(table: Table) -> Iterator[Rows]:
        model = load()  # Only once the input and the output have turned out to be usable.
        scorer, totals = make_scorer(model) if make_scorer else None, collections.Counter[str]()
        if where.word_rows:
            yield _score_words(model, table, config, scorer, totals)
        else:
            yield from _score_records(model, table, config, scorer, totals, names)
        _log_totals(totals, table, left_out=model.vocabulary.unk_id is None)

    folder = _folder(where.input, reading)
    with contextlib.nullcontext(folder) if folder else reading.records(where.input) as table:
        if table.format in _SUFFIXES:
            log.info(f"Scoring the column {' and '.join(map(repr, table.fields))}")
        if where.output:
            _write(Path(where.output), table, scored(table), names)
            return
        for rows in scored(table):
            objects = ({_key(table): _label(table, record)} | cells for record, cells in rows)
            sys.stdout.write("".join(f"{_as_json(fields)}\n" for fields in objects))
            sys.stdout.flush()


def _folder(name: str, reading: Reading) -> Table | None:
    """A record for each text file of a folder, or of an archive that holds several."""
    path, is_folder = Path(name), name != "-" and Path(name).is_dir()
    found = files.members(TextFile(path)) if name != "-" and path.is_file() else []
    if not is_folder and len(found) < 2:
        return None
    if reading.text_field or reading.context_field:
        raise UserError(f"The files of {path} are read whole. For a column, name one table.")
    texts = []
    for file in found or map(TextFile, sorted(_files_in(path, {*path.resolve().parents}))):
        form = "a Parquet file" if file.suffix == ".parquet" else None
        if form := form or files.why_not_text(file, reading.encoding):
            log.info(f"Left out {file}, which is {form}")
        else:
            texts.append(file)
    if not texts:
        raise UserError(f"{path} has no text files.")

    def record(file: TextFile) -> Record:
        text = ""
        for piece in files.pieces(file, reading.encoding):
            if len(text := text + piece) > MAX_SCORED_LENGTH:
                raise too_long(str(file), MAX_SCORED_LENGTH)
        name = file.member or str(file.path.relative_to(path))
        return Record(text.removesuffix("\n").removesuffix("\r") if text else None, "", name)

    return Table(in_groups(map(record, texts)), "files", columns=["file"])


def _files_in(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Those that are not hidden. Follows links, but to no folder twice."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.name.startswith(".") and path.resolve() not in seen:
            yield from _files_in(path, seen)
        elif not path.name.startswith(".") and (path.is_file() or not path.exists()):
            yield path


def _score_records(
    model: TextModel,
    table: Table,
    config: ScoreConfig,
    scorer: Scorer | None,
    totals: collections.Counter[str],
    names: Sequence[str],
) -> Iterator[Rows]:
    waiting: collections.deque[Record] = collections.deque()

    def groups() -> Iterator[list[Text]]:
        end = "\n" * (table.format == "text")  # A last line without one takes the one before.
        for records in table.arrivals:
            waiting.extend(records)
            with_text = (record for record in records if record.text is not None)
            yield [Text(r.text or "", r.context, end := r.line_end or end) for r in with_text]

    for scores in map(collections.deque, score_groups(model, groups(), config, scorer)):
        rows = []
        while waiting and (scores or waiting[0].text is None):
            record = waiting.popleft()
            totals["missing" if record.text is None else "texts"] += 1
            cells = _NO_SCORE if record.text is None else _cells(scores.popleft(), totals)
            rows.append((record, {name: cells.get(name) for name in names}))
        yield rows


def _score_words(
    model: TextModel,
    table: Table,
    config: ScoreConfig,
    scorer: Scorer | None,
    totals: collections.Counter[str],
) -> Rows:
    """The rows as one running text, with a space between them."""
    records, ends, text = [], [], io.StringIO()
    for record in table:
        if words := " ".join((record.text or "").split()):
            text.write(" " * bool(text.tell() or config.context[-1:].strip()) + words)
        if text.tell() > MAX_SCORED_LENGTH:
            raise too_long("The text of all the rows", MAX_SCORED_LENGTH)
        records.append(record)
        ends.append(text.tell())
    config = dataclasses.replace(config, per_word=True, end_of_line=False)
    [score] = itertools.chain(*score_groups(model, [[Text(text.getvalue())]], config, scorer))
    _cells(score, totals)
    bits: dict[int, float] = collections.defaultdict(float)
    for word in score.per_word or ():
        bits[bisect.bisect_left(ends, word.end)] += word.surprisal
    totals.update(texts=len(bits), missing=len(records) - len(bits))
    apart = tokenize(model, [Text(t) for t in {r.text or "" for r in records}], config)
    unknown = {tokens.text: tokens.unknown for tokens in apart}

    def cells(row: int, record: Record) -> dict[str, Any]:
        surprisal = bits.get(row, math.nan)
        found = {"log_prob": _number(-surprisal * math.log(2)), "surprisal": _number(surprisal)}
        return found | {"unknown": unknown[record.text or ""]}

    return [(record, cells(row, record)) for row, record in enumerate(records)]


def _cells(score: Score, totals: Any) -> dict[str, Any]:
    """Also adds the score to `totals`."""
    for name in ("log_prob", "tokens", "unknown", "bytes"):
        totals[name] += getattr(score, name)
    cells = {n: _number(getattr(score, n)) for n in ("log_prob", "perplexity", "bits_per_byte")}
    return cells | {
        "tokens": score.tokens,
        "unknown": score.unknown,
        "per_token": [(token, _number(log_prob)) for token, log_prob in score.per_token],
        "pieces": score.pieces,
        "per_word": [
            w._asdict() | {"surprisal": _number(w.surprisal)} for w in score.per_word or ()
        ],
    }


def _number(value: float) -> float | None:
    """JSON has no NaN or infinity, and digits beyond float32's would be noise."""
    return float(f"{value:.7g}") if math.isfinite(value) else None


def _log_totals(totals: collections.Counter[str], table: Table, *, left_out: bool) -> None:
    tokens, unknown, log_prob = totals["tokens"], totals["unknown"], totals["log_prob"]
    left_out = left_out and unknown > 0
    unit = {"text": "lines", "files": "files"}.get(table.format, "records")
    if totals["missing"]:
        log.info(f"{totals['missing']} {unit} have no text, and so no score")
    if not tokens:
        log.info("The input has no token to score")
        return
    log.info(
        f"Scored {totals['texts']} {unit}, {tokens} tokens: log_prob {log_prob:.2f},"
        f" perplexity {perplexity(-log_prob / tokens):.2f},"
        f" {-log_prob / math.log(2) / totals['bytes']:.4f} bits per byte, {unknown} unknown"
        f" ({unknown / (tokens + unknown * left_out):.2%}){', left out' * left_out}"
    )


# A copy of the input's table, with the new columns.


def _write(path: Path, table: Table, groups: Iterator[Rows], names: Sequence[str]) -> None:
    allowed = _SUFFIXES.get(table.format) or [*itertools.chain(*_SUFFIXES.values())]
    if (suffix := path.suffix.lower()) not in allowed:
        raise UserError(f"For this input, --output must end in {' or '.join(allowed)}.")
    if path.exists() or path.is_symlink():
        raise UserError(f"{path} already exists. Name a new file with --output.")
    with atomic_file(path) as file:
        if suffix in _SUFFIXES["csv"]:
            _write_csv(file, table, groups, names, "\t" if suffix == ".tsv" else table.separator)
        elif suffix in _SUFFIXES["json"]:
            with tempfile.TemporaryFile(dir=path.parent) as draft:
                _write_json(file, table, groups, names, draft)
        else:
            _write_parquet(file, table, groups, names)


def _key(table: Table) -> str:
    return "file" if table.format == "files" else "text"


def _label(table: Table, record: Record) -> Any:
    return record.cells if table.format == "files" else record.text


def _unused(names: Sequence[str], taken: Collection[str]) -> list[str]:
    """The input keeps its columns. If it has any of these, all become `name_2`, or `name_3`."""
    numbered = ([f"{name}_{number}" for name in names] for number in itertools.count(2))
    return next(n for n in itertools.chain([[*names]], numbered) if not any(x in taken for x in n))


def _write_json(
    file: BinaryIO, table: Table, groups: Iterator[Rows], names: Sequence[str], draft: Any
) -> None:
    """Records pass as they were typed. The new keys are named once all the user's are known."""
    taken: set[str] = set()
    for record, cells in itertools.chain.from_iterable(groups):
        if table.format == "json" and record.cells:
            source, keys = record.cells
            taken.update(key for key in keys if key.startswith(tuple(names)))
        else:
            source = _as_json({_key(table): _label(table, record)})
        # JSON has line ends and tabs only between its values.
        own = re.sub(r"[\r\n\t]\s*", " ", source[:-1].rstrip())
        line = "\t".join([own, *map(_as_json, cells.values())])
        draft.write(f"{line}\n".encode(errors="backslashreplace"))
    draft.seek(0)
    keys = [f', "{name}": '.encode() for name in _unused(names, taken)]
    for line in draft:
        own, *values = line.rstrip(b"\n").split(b"\t")
        file.write(b"".join([own, *itertools.chain(*zip(keys, values, strict=True)), b"}\n"]))


def _write_csv(
    file: BinaryIO, table: Table, groups: Iterator[Rows], names: Sequence[str], separator: str
) -> None:
    guarded = 0

    def cell(value: Any) -> Any:
        nonlocal guarded
        if isinstance(value, str) and FORMULA.match(value):
            guarded += 1
            return f"'{value}"
        return _as_json(value) if isinstance(value, list | tuple) else value

    def row(record: Record, cells: dict[str, Any]) -> list[Any]:
        own = list(map(cell, record.cells if table.format == "csv" else [_label(table, record)]))
        if cells.get("per_word") and len(table.fields) == 1 and table.format != "files":
            written = own[table.columns.index(table.fields[0])]
            cells["per_word"] = _placed(cells["per_word"], record.text or "", written)
        return [*own, *map(cell, cells.values())]

    def write(rows: list[list[Any]]) -> None:
        csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
        file.write(text.getvalue().encode(errors="replace"))

    file.write("\ufeff".encode() * table.has_mark)
    write([list(map(cell, [*table.columns, *_unused(names, table.columns)]))])
    for rows in groups:
        write(list(itertools.starmap(row, rows)))
    if guarded:
        log.info(
            f"Put an apostrophe before {guarded} cells that a spreadsheet would take for formulas."
            " It is taken off when this file is read again"
        )


def _placed(words: list[dict[str, Any]], text: str, cell: str) -> list[dict[str, Any]]:
    """Offsets into the cell as it is written: after any apostrophe, and with its own line ends."""
    pairs = [found.start() for found in re.finditer("\r\n", cell)]
    guard = len(cell) - len(pairs) - len(text)
    places = [start - guard - number for number, start in enumerate(pairs)]  # Of those, in `text`.
    spans = (
        [word[n] + guard + bisect.bisect_left(places, word[n]) for n in ("start", "end")]
        for word in words
    )
    return [
        word | {"word": cell[start:end], "start": start, "end": end}
        for word, (start, end) in zip(words, spans, strict=True)
    ]


def _write_parquet(
    file: BinaryIO, table: Table, groups: Iterator[Rows], names: Sequence[str]
) -> None:
    arrow = pyarrow()
    text, real, whole = arrow.string(), arrow.float64(), arrow.int64()
    word = {"word": text, "start": whole, "end": whole, "surprisal": real}
    types = {"tokens": whole, "unknown": whole, "per_word": arrow.list_(arrow.struct(word))}
    types["per_token"] = arrow.list_(arrow.struct({"token": text, "log_prob": real}))
    types["pieces"] = arrow.list_(text)
    schema = table.parquet.schema_arrow if table.parquet else arrow.schema({_key(table): text})
    for name, unused in zip(names, _unused(names, schema.names), strict=True):
        schema = schema.append(arrow.field(unused, types.get(name, real)))
    rows = itertools.chain.from_iterable(groups)
    with arrow.parquet.ParquetWriter(file, schema) as writer:
        # The user's cells never leave Arrow, so every type stays as it is.
        batches = table.parquet.iter_batches(_ROWS_WRITTEN) if table.parquet else None
        while True:
            with files.naming_damage("the input", "Parquet"):
                batch = next(batches, None) if batches else None
            if not (part := list(itertools.islice(rows, len(batch) if batch else _ROWS_WRITTEN))):
                return
            own = batch.columns if batch else [[_label(table, record) for record, _ in part]]
            new = [[cells[name] for _, cells in part] for name in names]
            writer.write_table(arrow.Table.from_arrays([*own, *new], schema=schema))
