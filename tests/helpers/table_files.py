"""Tables in many forms, and the two ways to read one."""

import collections
import csv
import gzip
import io
import json
import tarfile
import zipfile

import pyarrow.parquet
from miniatures import sentences
from xopen import xopen

from transformer_xl.data.find_files import members
from transformer_xl.data.readers.tables import Reading
from transformer_xl.system import text_files

TEXTS = ['"Stop," she said; "now"', "two\n\nlines | here", *sentences(30)]
QUOTED = ['"{}"'.format(text.replace('"', '""')) for text in TEXTS]
PROSE = "".join(f"{text}\n" for text in TEXTS)


def table(header=("id", "date", "text"), texts=TEXTS, **dialect):
    writer = csv.writer(buffer := io.StringIO(), **dialect)
    writer.writerows([header] if header else [])
    writer.writerows((n, "2024-01-05", text) for n, text in enumerate(texts))
    return buffer.getvalue()


def json_lines(field="text"):
    return "".join(json.dumps({"id": n, field: text}) + "\n" for n, text in enumerate(TEXTS))


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO(), row_group_size=7)
    return buffer.getvalue()


def zstd(text):
    with xopen(buffer := KeptOpen(), "wb", format="zst", threads=0) as file:
        file.write(text.encode())
    return buffer.getvalue()


class KeptOpen(io.BytesIO):
    def close(self):
        pass


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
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


def read(path, *fields, limit=text_files.MAX_SCORED_LENGTH, **flags):
    with Reading(text_field=fields, **flags).records(str(path), limit) as table:
        return [record.text for record in table]


def documents(path, *fields, left_out=None, **flags):
    reading, found = Reading(text_field=fields, **flags), members(text_files.TextFile(path))
    left_out = collections.Counter() if left_out is None else left_out
    return ["".join(pieces) for file in found for pieces in reading.documents(file, left_out)]
