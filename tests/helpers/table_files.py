"""Tables in many forms, and reading one as `score` does and as `train` does."""

import csv
import gzip
import io
import json
import tarfile
import zipfile

import pyarrow.parquet
from corpora import documents
from miniatures import sentences
from xopen import xopen

from transformer_xl.config.corpus_options import CorpusConfig
from transformer_xl.data.scored_input import InputOptions, open_scored_input
from transformer_xl.system.text_files import MAX_SCORED_LENGTH

TEXTS = ['"Stop," she said; "now"', "two\n\nlines | here", *sentences(30)]
QUOTED = ['"{}"'.format(text.replace('"', '""')) for text in TEXTS]
PROSE = "".join(f"{text}\n" for text in TEXTS)


def table(header=("id", "date", "text"), texts=TEXTS, **dialect):
    rows = [(number, "2024-01-05", text) for number, text in enumerate(texts)]
    return as_csv([header, *rows] if header else rows, **dialect)


def as_csv(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue()


def as_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def json_lines(field="text"):
    return as_json_lines({"id": number, field: text} for number, text in enumerate(TEXTS))


def parquet(**columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer, row_group_size=7)
    return buffer.getvalue()


def zstd(text):
    buffer = KeptOpen()
    with xopen(buffer, "wb", format="zst", threads=0) as file:
        file.write(text.encode())
    return buffer.getvalue()


class KeptOpen(io.BytesIO):
    def close(self):
        pass


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


SAME_TEXT = {
    "posts.csv": table(),
    "semicolons.CSV": table(("ID", "Date", " Text "), delimiter=";").encode("utf-8-sig"),
    "bars.csv": table(delimiter="|", quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(delimiter="\t"),
    "excel-unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "titled.tsv": "Posts\n" + table(("id", "date", "body"), delimiter="\t"),
    "stated.csv": "sep=;\r\n" + table(delimiter=";"),
    "titled.csv": "Text,,\nExported:,2024-03-01,\n,,\n\n" + table() + ",,\n\n",
    "joined.csv": table(texts=TEXTS[:9]) + table(texts=TEXTS[9:]),
    "joined-marks.csv": b"".join(
        table(texts=t).encode("utf-8-sig") for t in (TEXTS[:9], TEXTS[9:])
    ),
    "joined-cases.csv": table(texts=TEXTS[:9]) + table(("ID", "Date", "Text"), TEXTS[9:]),
    "joined-marks.jsonl": json_lines().replace('{"id"', '\ufeff{"id"'),
    "other-name.csv": table(("id", "date", "body")),
    "german.csv": "Autor;Gedicht\n" + "".join(f"A{'b' * n};{t}\n" for n, t in enumerate(QUOTED)),
    "title-as-wide.csv": "Exported:,today,noon\n\n" + table(),
    "pandas.csv": table(("", "date", "body")),
    "pandas-unnamed.csv": table(("", "0", "1")),
    "no-header.csv": table(None),
    "crlf-within.csv": table(lineterminator="\n").replace("\n", "\r\n"),
    "a.jsonl": json_lines("Text"),
    "other-name.jsonl": json_lines("body"),
    "array.json": json.dumps([{"id": 1, "text": text} for text in TEXTS]),
    "indented.json": json.dumps([{"a": {"b": text}} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "objects.jsonl": "".join(json.dumps({"text": text}, indent=1) for text in TEXTS),
    "nested.parquet": parquet(post=[{"n": 1, "body": text} for text in TEXTS]),
    "a.jsonl.zst": zstd(json_lines()),
    "a.parquet": parquet(id=range(len(TEXTS)), text=TEXTS),
    "other-name.parquet.gz": gzip.compress(parquet(label=["good"] * len(TEXTS), body=TEXTS)),
    "a.zip": zipped({"export/posts.csv": table(), "__MACOSX/._posts.csv": "x"}),
    "parquet.zip": zipped({"a.parquet": parquet(text=TEXTS)}),
}


def scored_texts(path, *fields, limit=MAX_SCORED_LENGTH, **flags):
    """Returns the text of each row that `score` would give."""
    config = CorpusConfig(text_field=fields or None, **flags)
    with open_scored_input(str(path), config, InputOptions(limit=limit)) as scored_input:
        return [row.text for row in scored_input.rows()]


def table_documents(path, *fields, **flags):
    """Returns the documents that `train` would read."""
    return documents(path, text_field=fields or None, **flags)
