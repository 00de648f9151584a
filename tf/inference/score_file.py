"""The work of `score`: one row of results for each record of the input, in order."""

import bisect
import codecs
import collections
import csv
import dataclasses
import functools
import io
import itertools
import json
import math
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ..config.inference_options import ScoreConfig
from ..config.score_file_options import InputConfig, ScoreFileConfig
from ..data.readers.tables import FORMULA, Reading, Record, Table, pyarrow
from ..exp_utils import perplexity
from ..system.console import counted, log
from ..system.errors import UserError
from ..system.files import atomic_file
from ..system.text_files import MAX_SCORED_LENGTH, naming_damage, too_long
from ..vocabulary import UNKNOWN
from .runner import Scorer
from .scoring import Score, Text, score_groups
from .text_model import TextModel

Row = tuple[Record, dict[str, Any]]  # A record, with its new cells.
Scoring = Callable[[Iterable[Sequence[Text]]], Iterator[Score]]

_SUFFIXES = {"csv": (".csv", ".tsv"), "json": (".jsonl", ".ndjson"), "parquet": (".parquet",)}
_NO_SCORE = Score("", math.nan, 0, 0, ())
_as_json = json.JSONEncoder(ensure_ascii=False).encode


def score_file(
    load: Callable[[], TextModel],
    where: ScoreFileConfig,
    how: InputConfig,
    config: ScoreConfig,
    make_scorer: Callable[[TextModel], Scorer] | None = None,
) -> None:
    """`make_scorer` gives what reads a document in place of the plain model."""
    names = ["log_prob", "perplexity", "tokens", "unknown", "bits_per_byte"]
    names += ["per_token", "pieces"] * config.per_token + ["per_word"] * config.per_word
    if where.word_rows:
        names = ["log_prob", "surprisal", "unknown"]
        config = dataclasses.replace(config, per_word=True, end_of_line=False)
    usual = ["word", "text"] if where.word_rows else ["text"]
    reading = Reading(how.encoding, how.text_field, how.plain_text, where.context_field, usual)

    def scored(table: Table) -> Iterator[Row]:
        model = load()  # Only once the input and the output have turned out to be usable.
        scorer = make_scorer(model) if make_scorer else None
        totals: Any = collections.Counter()

        def scoring(groups: Iterable[Sequence[Text]]) -> Iterator[Score]:
            for s in itertools.chain.from_iterable(score_groups(model, groups, config, scorer)):
                # The last row also pays for its word's ending, which is no token's.
                bits = sum(word.surprisal for word in s.per_word or ())
                log_prob = -bits * math.log(2) if where.word_rows else s.log_prob
                totals.update(log_prob=log_prob, tokens=s.tokens, unknown=s.unknown, size=s.bytes)
                yield s

        by_word = where.word_rows and _words(table, scoring, model, config.context)
        for record, cells in by_word or _records(table, scoring):
            totals["missing" if cells["log_prob"] is None else "texts"] += 1
            yield record, {name: cells[name] for name in names}
        _log_totals(totals, table, left_out=model.vocabulary.unk_id is None)

    with reading.records(where.input, folders=True) as table:
        if table.format in _SUFFIXES:
            log.info(f"Scoring the column {' and '.join(map(repr, table.fields))}")
        if where.output:
            return _write(Path(where.output), table, scored(table), names)
        for record, cells in scored(table):
            own = {"file": record.cells[0]} if table.format == "files" else {"text": record.text}
            print(_as_json(own | cells), flush=True)


def _records(table: Table, scoring: Scoring) -> Iterator[Row]:
    end = "\n" * (table.format == "text")  # A last line without one takes the one before.
    ahead, behind = itertools.tee(table.arrivals)
    scores = scoring(
        [Text(r.text, r.context, end := r.line_end or end) for r in records if r.text is not None]
        for records in ahead
    )
    for record in itertools.chain.from_iterable(behind):
        score = _NO_SCORE if record.text is None else next(scores)
        cells = {n: _number(getattr(score, n)) for n in ("log_prob", "perplexity", "bits_per_byte")}
        cells |= {"tokens": score.tokens, "unknown": score.unknown, "pieces": score.pieces}
        cells["per_token"] = [(token, _number(value)) for token, value in score.per_token]
        words = score.per_word or ()
        cells["per_word"] = [w._asdict() | {"surprisal": _number(w.surprisal)} for w in words]
        yield record, cells


def _words(table: Table, scoring: Scoring, model: TextModel, context: str) -> Iterator[Row]:
    """The rows as one running text, with a space between them."""
    records, ends, text = [], [], io.StringIO()
    for record in table:
        if words := " ".join((record.text or "").split()):
            text.write(" " * bool(text.tell() or context[-1:].strip()) + words)
        if text.tell() > MAX_SCORED_LENGTH:
            raise too_long("The text of all the rows", MAX_SCORED_LENGTH)
        records.append(record)
        ends.append(text.tell())
    [score] = scoring([[Text(text.getvalue())]])
    bits: dict[int, float] = collections.defaultdict(float)
    for word in score.per_word or ():
        bits[bisect.bisect_left(ends, word.end)] += word.surprisal
    unknown = functools.cache(lambda words: int(sum(model.vocabulary.lookup(words) == UNKNOWN)))
    for row, record in enumerate(records):
        surprisal = bits.get(row, math.nan)
        cells = {"log_prob": _number(-surprisal * math.log(2)), "surprisal": _number(surprisal)}
        yield record, cells | {"unknown": unknown(record.text or "")}


def _number(value: float) -> Any:
    """JSON has no NaN or infinity, and digits beyond float32's would be noise."""
    return float(f"{value:.7g}") if math.isfinite(value) else None


def _log_totals(totals: Any, table: Table, *, left_out: bool) -> None:
    tokens, unknown, log_prob = totals["tokens"], totals["unknown"], totals["log_prob"]
    left_out = left_out and unknown > 0
    unit = {"text": "line", "files": "file"}.get(table.format, "record")
    if totals["missing"]:
        log.info(f"No text, and so no score: {counted(totals['missing'], unit)}")
    if not tokens:
        return log.info("The input has no token to score")
    log.info(
        f"Scored {counted(totals['texts'], unit)}, {counted(tokens, 'token')}:"
        f" log_prob {log_prob:.2f}, perplexity {perplexity(-log_prob / tokens):.2f},"
        f" {-log_prob / math.log(2) / totals['size']:.4f} bits per byte, {unknown} unknown"
        f" ({unknown / (tokens + unknown * left_out):.2%}){', left out' * left_out}"
    )


def _write(path: Path, table: Table, rows: Iterator[Row], names: list[str]) -> None:
    """A copy of the input's table, with the new columns."""
    allowed = _SUFFIXES.get(table.format) or sum(_SUFFIXES.values(), ())
    if (suffix := path.suffix.lower()) not in allowed:
        raise UserError(f"For this input, --output must end in {' or '.join(allowed)}.")
    if path.exists() or path.is_symlink():
        raise UserError(f"{path} already exists. Name a new file with --output.")
    with atomic_file(path) as file:
        if suffix in _SUFFIXES["csv"]:
            _write_csv(file, table, rows, names, "\t" if suffix == ".tsv" else table.separator)
        elif suffix in _SUFFIXES["json"]:
            _write_json(file, table, rows, names, path.parent)
        else:
            _write_parquet(file, table, rows, names)


def _unused(names: list[str], taken: Collection[str]) -> list[str]:
    """The input keeps its columns. If it has any of these, all become `name_2`, or `name_3`."""
    numbered = ([f"{name}_{number}" for name in names] for number in itertools.count(2))
    return next(new for new in itertools.chain([names], numbered) if not {*new} & {*taken})


def _write_json(
    file: BinaryIO, table: Table, rows: Iterator[Row], names: list[str], folder: Path
) -> None:
    """Records pass as they were typed. The new keys are named once all the user's are known."""
    taken: set[str] = set()
    with tempfile.TemporaryFile(dir=folder) as draft:
        for record, cells in rows:
            if table.format == "json":
                own, keys = record.cells
                taken.update(key for key in keys if key.startswith(tuple(names)))
            else:
                own = _as_json({table.columns[0]: record.cells[0]})
            own = re.sub(r"[\r\n\t]\s*", " ", own[:-1].rstrip())  # They stand only between values.
            line = "\t".join([own, *map(_as_json, cells.values())])
            draft.write(f"{line}\n".encode(errors="backslashreplace"))
        draft.seek(0)
        form = "%s" + "".join(f', "{name}": %s' for name in _unused(names, taken)) + "}\n"
        file.writelines(form.encode() % tuple(line[:-1].split(b"\t")) for line in draft)


def _write_csv(
    file: BinaryIO, table: Table, rows: Iterator[Row], names: list[str], separator: str
) -> None:
    guarded = 0

    def cell(value: Any) -> Any:
        nonlocal guarded
        if isinstance(value, str) and FORMULA.match(value):
            guarded += 1
            return f"'{value}"
        return _as_json(value) if isinstance(value, list | tuple) else value

    text = codecs.getwriter("utf-8-sig" if table.has_mark else "utf-8")(file, "replace")
    write = csv.writer(text, delimiter=separator).writerow
    write(map(cell, [*table.columns, *_unused(names, table.columns)]))
    for record, cells in rows:
        own = [*map(cell, record.cells), *[""] * (len(table.columns) - len(record.cells))]
        if cells.get("per_word") and len(table.fields) == 1 and table.format != "files":
            # Offsets count in the cell as it is written: after any apostrophe, and with its CRLFs.
            written = own[table.columns.index(table.fields[0])]
            places = [at.start() for at in re.finditer(r"(?s)\r\n|.|\Z", written)]
            places = places[-len(record.text or "") - 1 :]
            for word in cells["per_word"]:
                start, end = places[word["start"]], places[word["end"]]
                word.update(word=written[start:end], start=start, end=end)
        write([*own, *map(cell, cells.values())])
    if guarded:
        log.info(
            f"Put an apostrophe before {counted(guarded, 'cell')} that a spreadsheet would"
            " calculate. It is taken off when this file is read again"
        )


def _write_parquet(file: BinaryIO, table: Table, rows: Iterator[Row], names: list[str]) -> None:
    arrow, source = pyarrow(), table.parquet
    text, real, whole = arrow.string(), arrow.float64(), arrow.int64()
    word = {"word": text, "start": whole, "end": whole, "surprisal": real}
    types = {"tokens": whole, "unknown": whole, "per_word": arrow.list_(arrow.struct(word))}
    types["per_token"] = arrow.list_(arrow.struct({"token": text, "log_prob": real}))
    types["pieces"] = arrow.list_(text)
    schema = source.schema_arrow if source else arrow.schema({table.columns[0]: text})
    for name, unused in zip(names, _unused(names, schema.names), strict=True):
        schema = schema.append(arrow.field(unused, types.get(name, real)))
    # The user's cells never leave Arrow, so every type stays as it is.
    batches = source.iter_batches(1024) if source else iter(())
    with arrow.parquet.ParquetWriter(file, schema) as writer:
        while True:
            with naming_damage("the input", "Parquet"):
                batch = next(batches, None)
            if not (part := list(itertools.islice(rows, len(batch) if batch else 1024))):
                return
            own = batch.columns if batch else [[record.cells[0] for record, _ in part]]
            new = [[cells[name] for _, cells in part] for name in names]
            writer.write_table(arrow.Table.from_arrays([*own, *new], schema=schema))
