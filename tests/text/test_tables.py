"""CSV, JSON and Parquet, as the documents of a corpus and as records to score."""

import collections
import contextlib
import csv
import gzip
import io
import json
import os
import sys
import tarfile
import zipfile

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from miniatures import sentences
from xopen import xopen

from transformer_xl.errors import UserError
from transformer_xl.text import files
from transformer_xl.text.folders import members
from transformer_xl.text.tables import Reading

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


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def save(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return save


def read(path, *fields, limit=files.MAX_SCORED_LENGTH, **flags):
    with Reading(text_field=fields, **flags).records(str(path), limit) as table:
        return [record.text for record in table]


def documents(path, *fields, left_out=None, **flags):
    reading, found = Reading(text_field=fields, **flags), members(files.TextFile(path))
    left_out = collections.Counter() if left_out is None else left_out
    return ["".join(pieces) for file in found for pieces in reading.documents(file, left_out)]


@pytest.mark.parametrize("name", SAME_TEXT)
def test_an_ordinary_table_needs_no_flag(save, name):
    path = save(name, SAME_TEXT[name])
    assert read(path) == documents(path) == TEXTS


@pytest.mark.parametrize(
    "name", ["posts.csv", "tabs.tsv", "a.jsonl.zst", "array.json", "a.parquet", "a.zip"]
)
def test_standard_input_is_read_as_a_file_is(save, name, monkeypatch):
    with save(name, SAME_TEXT[name]).open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert read("-") == TEXTS


@pytest.mark.parametrize("line", ["a dog\n", '{"text": "a dog"}\n'])
def test_a_record_on_a_pipe_is_read_before_the_next_is_sent(line):
    source, sink = os.pipe()
    os.write(sink, line.encode())
    with Reading().records(f"/dev/fd/{source}") as table:
        for _ in range(3):
            assert [record.text for record in next(table.arrivals)] == ["a dog"]
            os.write(sink, line.encode())
    os.close(source)
    os.close(sink)


def written(form, header, rows):
    """A table as a program writes it, and its file's name."""
    objects = [dict(zip(header, row, strict=True)) for row in rows]
    if form == "parquet":
        return "any.parquet", parquet(**{name: [o[name] for o in objects] for name in header})
    if form == "array":
        return "any.json", json.dumps(objects, indent=1, ensure_ascii=False)
    if form == "lines":
        return "any.jsonl", "".join(json.dumps(value) + "\n" for value in objects)
    csv.writer(buffer := io.StringIO(), delimiter=form).writerows([header, *rows])
    return "any.csv", buffer.getvalue()


CELLS = st.lists(st.sampled_from(["a", "text", "1", "é語", *' ,;|\t"\n']), max_size=6).map("".join)
FORMS = st.sampled_from([*",;\t|", "parquet", "array", "lines"])


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8), FORMS, st.permutations(range(3)))
def test_every_text_comes_out_once_and_every_byte_is_counted(save, cells, form, order):
    rows = [("id", "note", "text"), *((str(n), *pair) for n, pair in enumerate(cells))]
    header, *rows = ([row[n] for n in order] for row in rows)
    path, texts = save(*written(form, header, rows)), [text for _, text in cells]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_BLOCK_BYTES", 7)
        assert [text or "" for text in read(path)] == texts
        found = documents(path, left_out=(left_out := collections.Counter()))
    assert found == list(filter(None, texts))
    assert list(left_out) == ["what tables hold besides 'text'"]
    if form != "parquet":
        assert len("".join(found).encode()) + left_out.total() == path.stat().st_size


PHRASES = st.lists(st.sampled_from(["hello", "so,", "Good", "day.", "3"]), min_size=1, max_size=7)


@given(
    st.lists(
        st.tuples(st.sampled_from(["1", "2024-01-05", "pos", "neg", "Ann"]), PHRASES), min_size=1
    ),
    st.sampled_from(",;\t|"),
    st.booleans(),
)
def test_a_table_without_a_header_loses_no_row(save, cells, separator, labelled):
    texts = [" ".join(words) for _, words in cells]
    labels = [
        label if cells[0][0][0].isdigit() == label[0].isdigit() else cells[0][0]
        for label, _ in cells
    ]
    rows = [[label] * labelled + [text] for label, text in zip(labels, texts, strict=True)]
    path = save(*written(separator if labelled else ",", rows[0], rows[1:]))
    assert read(path, str(1 + labelled)) == texts
    with contextlib.suppress(UserError):
        assert len(read(path)) == len(texts)


LATE = "user,message,\n" + "".join(
    f"u{n % 7},says {n} things,{'late' * (n >= 50)}\n" for n in range(61)
)
PROMPTED = "".join(
    json.dumps(
        {"system": "Be kind. " * 30, "q": f"What is {n}, please?", "a": f"It is {n}, of course."}
    )
    for n in range(30)
)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello\nthere"}]
PARTS = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
RESULT = [{"role": "user", "content": [{"type": "tool_result", "content": "Rain"}]}]
THINKING = [
    {"role": "bot", "reasoning_content": "Hm", "content": "Yes", "text": "Yes"},
    {"role": "bot", "content": [{"type": "thinking", "thinking": "So"}, {"type": "x", "input": 1}]},
    {"role": "bot", "thinking": True, "content": None, "tool_calls": [{"name": "é"}]},
]
THOUGHT = 'bot: Hm\nYes\nbot: So\n{"type": "x", "input": 1}\nbot: [{"name": "é"}]'
POEMS = ["床前明月光疑是地上霜举头" + "望" * n for n in range(20)]


@pytest.mark.parametrize(
    ("name", "content", "fields", "texts"),
    [
        (
            "a.jsonl",
            '{"text": "a\\n\\nb"}\n{"text": null}\nnull\n\n{"text": "c"}',
            "",
            ["a\n\nb", None, None, "c"],
        ),
        ("a.csv", "id,text\n1,a\n2,\n4,b\n", "", ["a", None, "b"]),
        ("a.csv", "id,text,note\n1,a\n2,b\n3,c,x\n4,d\n", "", ["a", "b", "c", "d"]),
        ("a.csv", "", "", []),
        ("a.csv", "id,body\n", "", []),
        ("a.csv", "unknown,hello\n3,good day\n4,so long\n", "", ["hello", "good day", "so long"]),
        ("a.csv", "0,1\npos,A fine day\n", "1", ["A fine day"]),
        ("a.csv", 'a|"Hi," I said\nb|Bye\n', "2", ['"Hi," I said', "Bye"]),
        ("a.jsonl", '{"text": NaN}\n{"text": "a"}', "", [None, "a"]),
        ("a.csv", "word,RT\nThe,312\nword,300\nis,290\n", "", ["The", "word", "is"]),
        (
            "a.csv",
            "ham,Go on\nspam,Free entry\nham,So early\n",
            "",
            ["Go on", "Free entry", "So early"],
        ),
        ("a.csv", "name\nAnn\nBob\n", "", ["Ann", "Bob"]),
        ("a.csv", "sentiment,tweet\ngood,What a day it is\n", "", ["What a day it is"]),
        ("a.json", " [ ]\n", "", []),
        ("a.parquet", parquet(text=["a", None, ""]), "", ["a", None, ""]),
        ("one.csv", 'text\nWell, yes\n""\n"No, never"\n', "", ["Well, yes", None, "No, never"]),
        ("one.csv", "review\nWell, yes\nNo, never\n", "", ["Well, yes", "No, never"]),
        ("one.csv", "Well, yes\nNo, never\n", "1", ["Well, yes", "No, never"]),
        ("bare.tsv", 'id\ttext\n1\t"Hi," I said\n2\t"Bye\n', "", ['"Hi," I said', '"Bye']),
        ("bare.tsv", 'id\ttext\n1\t"Hi\n2\tthere"\n', "", ['"Hi', 'there"']),
        (
            "a.csv",
            "type,body\ntext,Hello there\nimage,A red cat\n",
            "",
            ["Hello there", "A red cat"],
        ),
        ("spaced.csv", 'id, text\n1, "a, b"\n', "", ["a, b"]),
        ("a.csv", '"3","A title","A long text"\n"1","Next","More"\n', "3", ["A long text", "More"]),
        ("late.csv", LATE, "", [f"says {n} things" for n in range(61)]),
        (
            "form.csv",
            "Time,What did you think of it?\n9:01,Fine\n9:05,Too long\n",
            "",
            ["Fine", "Too long"],
        ),
        ("a.csv", "q,a\nWhy?,So.\nHow?,\n", "a q", ["So.\nWhy?", "How?"]),
        ("a.jsonl", '{"completion": "b", "prompt": "a"}', "prompt completion", ["a\nb"]),
        ("a.parquet", parquet(a=["x"], b=[{"c": ["y", "z"]}]), "b.c.1 A", ["z\nx"]),
        (
            "a.jsonl",
            '{"a.b": "x", "a": {"b": "y"}}\n{"a": {"B": "z"}}\n{"a": null}',
            "a.b",
            ["x", "z", None],
        ),
        ("a.jsonl", '{"a": [{"b": "x"}, {}, {"b": "y"}]}\n{"a": []}', "a.b", ["x\ny", None]),
        ("a.jsonl", '{"messages": [{"role": "bot", "text": "Hi"}]}', "", ["bot: Hi"]),
        ("a.jsonl", json.dumps({"messages": THINKING}), "", [THOUGHT]),
        ("a.jsonl", '{"q": "a", "n": 42}\n{"file": "b"}', "q n", ["a\n42", None]),
        ("a.json", '{"id": {"0": 7, "1": 8}, "text": {"1": null, "0": "a"}}', "", ["a", None]),
        ("a.json", '{"id": [7, 8], "text": ["a", "b"]}', "", ["a", "b"]),
        ("a.json", '{"tags": ["x"], "text": ["a", "b"]}', "", ["a\nb"]),
        ("a.json", '{"all": [{"text": "a"}, {}, {"text": "b"}]}', "all.text", ["a", None, "b"]),
        ("a.json", '{"all": [{"text": [{"type": "bold", "text": "a"}]}]}', "all.text", ["a"]),
        ("a.json", '[{"all": [{"text": "a"}, {"text": "b"}]}]', "all.text", ["a\nb"]),
        ("a.jsonl", '{"all": [{"text": "a"}, {"text": "b"}]}', "all.text", ["a\nb"]),
        ("a.csv", "标题,内容\n" + "".join(f"{x[-2:]},{x}\n" for x in POEMS), "", POEMS),
        ("a.jsonl", json.dumps({"messages": RESULT}), "", ["user: Rain"]),
        ("a.jsonl", json.dumps({"messages": CHAT}), "", ["user: Hi\nassistant: Hello\nthere"]),
        ("a.parquet", parquet(messages=[CHAT]), "", ["user: Hi\nassistant: Hello\nthere"]),
        ("a.jsonl", json.dumps({"messages": PARTS}), "", ["user: What?"]),
        (
            "a.json",
            '[{"id": "a", "conversations": [{"from": "gpt", "value": "Hi"}]}]',
            "",
            ["gpt: Hi"],
        ),
        ("a.txt", table(("id", "date", "body"), delimiter="\t"), "body", TEXTS),
        ("a.txt", json_lines("body"), "body", TEXTS),
    ],
    ids=lambda value: "",
)
def test_there_is_one_record_for_each_row(save, name, content, fields, texts):
    assert read(save(name, content), *fields.split()) == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("prose.txt", "Well, text, he said\nNo, not, he\n"),
        ("page.md", "| body | text |\n|---|---|\n| a | b |\n\nAnd prose.\n"),
        ("page.md", "# Title\nbody|text\n---|---\n"),
        ("word.txt", "text\nand more\n"),
        ("numbers.dat", "a,b\n1,2\n3,4\n"),
    ],
)
def test_no_prose_becomes_a_table(save, name, content):
    path = save(name, content)
    assert documents(path) == [content] and read(path) == content.splitlines()


@pytest.mark.parametrize(
    ("name", "content", "question", "answer", "count"),
    [
        (
            "a.csv",
            "good morning\nsee you later\nthank you so much\nbye now\n",
            "header or a record",
            "1",
            4,
        ),
        (
            "a.csv",
            "hello\nsee you later\nthank you so much\nhow are you\n",
            "header or a record",
            "1",
            4,
        ),
        (
            "a.csv",
            "Why did you come?\nFor the food.\nNo idea.\n",
            "header or a record",
            "Why did you come?",
            2,
        ),
        ("a.csv", "ann,pending,hi there\nbob,3,good day\n", "header or a record", "3", 2),
        ("a.csv", "Land,Notes,2019\n" + "UK,a wet year,7\n" * 20, "or a record", "Notes", 20),
        ("a.csv", "Question,Hello\n" + "Question,Why so?\n" * 20, "or a record", "2", 21),
        ("a.jsonl", PROMPTED, "'system', 'q', 'a'", "a", 30),
        ("a.csv", "time\nyear\npeople\n", "header or a record", "1", 3),
        ("a.csv", "ann,thanks\n" + "bob,a good day to you\n" * 3, "header or a record", "2", 4),
        ("a.json", '{"a": {"b": "a long text"}, "c": {"b": "no"}}', "'a.b', 'c.b'", "c.b", 1),
        ("a.json", '{"data": [{"text": "a"}]}', "--text_field='data.text'", "data.text", 1),
        (
            "a.json",
            '{"name": "Us", "messages": [{"from": "A", "text": "Good day"}]}',
            "--text_field='messages.text'",
            "messages.text",
            1,
        ),
        ("a.jsonl", '{"pair": {"en": "a b", "de": "c d"}}', "'pair.en', 'pair.de'", "pair.de", 1),
        ("a.csv", "user_id,x,label\nu1,3,positive\nu2,4,negative\n", "no column", "label", 2),
        ("a.csv", "Words\nare\nwind\n", "header or a record", "1", 3),
        ("a.csv", "ann,hi\nbob,hello there\n", "header or a record", "2", 2),
        ("a.csv", "title,body\nA title,A longer one\n", "'title', 'body'.*field='body'", "BODY", 1),
        ("a.jsonl", '{"prompt": "a b", "completion": "c d"}', "repeat the flag", "prompt", 1),
        ("a.txt", table(delimiter="\t").encode("utf-16"), "--text_field=text", "text", len(TEXTS)),
        ("a.txt", json_lines(), "--text_field=text", "text", len(TEXTS)),
    ],
    ids=lambda value: "",
)
def test_two_readings_get_a_question_that_can_be_answered(
    save, name, content, question, answer, count
):
    path = save(name, content)
    for reader in (read, documents):
        with pytest.raises(UserError, match=question):
            reader(path)
        assert len(reader(path, answer)) == count
    assert documents(path, plain_text=True) == ["".join(files.pieces(files.TextFile(path)))]


def test_a_column_that_is_filled_late_is_not_lost(save):
    rows = "".join(
        f"{n},A title,{f'A much longer post {n} ' * 9 * (n > 1100)}\n" for n in range(1500)
    )
    path = save("a.csv", "id,title,body\n" + rows)
    with pytest.raises(UserError, match="'title', 'body' with --text_field"):
        documents(path)
    assert len(documents(path, "title")) == 1500


@pytest.mark.parametrize(("every", "count"), [(9, 11), (1, 99)])
def test_a_column_named_text_that_holds_little_gets_a_question(save, every, count):
    rows = "".join(f"{n},{'ok' * (n % every == 0)},A post with number {n}\n" for n in range(99))
    with pytest.raises(UserError, match="among 'text', 'body' with --text_field"):
        documents(path := save("a.csv", "id,text,body\n" + rows))
    assert len(documents(path, "text")) == count


def test_a_column_named_text_may_hold_less_than_all_the_others(save):
    row = "A post of {0},About user {0},From the town of {0},<p class=a-post>A post of {0}</p>\n"
    rows = "".join(map(row.format, range(999)))
    assert len(documents(save("a.csv", "text,bio,place,html\n" + rows))) == 999


def test_the_ledger_has_a_parquet_files_other_columns(save):
    path = save(
        "a.parquet", parquet(text=["A long text. " * 99] * 7, q=[c * 99 for c in "abcdefg"])
    )
    documents(path, "text", left_out=(left_out := collections.Counter()))
    assert 7 * 99 < left_out.total() < 2000


def test_lines_keep_their_ends(save):
    with Reading().records(str(save("a.txt", "a\r\n\rb\nc"))) as lines:
        assert [line[:2] for line in lines] == [("a", "\r\n"), ("", "\r"), ("b", "\n"), ("c", "")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", parquet(text=TEXTS)[:-30], "as Parquet"),
        ("a.parquet", b"\xff\xfe\x80 not at all", "as Parquet"),
        ("a.jsonl.zst", zstd(json_lines())[:-9], "as zstd"),
        ("a.jsonl.zst", b"\x80\x81\x01\x02", "zstd"),
        ("a.zip", zipped({"a.txt": PROSE})[:-30], "as a zip archive"),
        ("a.xlsx", zipped({"[Content_Types].xml": "<a/>"}), "Excel"),
        ("a.tar.gz", tarred(), "tar archive"),
        ("a.pdf", b"%PDF-1.7\n\xe2\xe3", "PDF"),
        ("a.dat", bytes(range(200, 0, -1)), "binary file"),
        ("a.csv", 'id,text\n1,fine\n2,"open\n3,more\n', "line 3 .* not valid CSV"),
        ("a.csv", "id,text\n1,fine\n2,one, two\n", "line 3 .* has 3 cells"),
        ("a.csv", 'id,text\n1,a\n2,two\nlines"\n', "line 4 .* has 1 cells"),
        ("a.csv", 'id,text,label\n1,a,pos\n2,two\nlines",neg\n', "line 3 .* only 2 of 3"),
        ("a.csv", 'text,label\na,pos\ntwo\nlines",neg\n', "line 3 .* only 1 of 2"),
        ("a.csv", "text,Text,text\na,b,c\n", "2 columns named"),
        ("a.parquet", parquet(text=[1, 2]), "type int"),
        ("a.jsonl", '{"text": "a"}\n{"\\u001b[2J": "b"}', r"no field 'text'; it has '\\x1b"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "Line 2 .* not a JSON object"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "Line 2 .* not a JSON object"),
        ("a.jsonl", '[{"text": "a"}]\n[{"text": "b"}]\n', "Line 2 .* not a JSON object"),
        ("a.json", '[\n{"text": "a"},\n', "ends inside its JSON array"),
        ("a.json", '{"text": {"0": "a"}}', "type dict.* has 'text.0'"),
        ("a.json", "[" * 100_000, "not a JSON object"),
        ("a.jsonl", '{"text": "\\ud83d"}', "half a character"),
    ],
    ids=lambda value: "",
)
@pytest.mark.parametrize("encoding", [None, "latin-1"])
def test_a_damaged_or_unknown_format_is_named(save, name, content, message, encoding):
    with pytest.raises(UserError, match=message) as error:
        documents(save(name, content), encoding=encoding)
    assert name in str(error.value) and "--encoding" not in str(error.value)


@pytest.mark.parametrize("name", ["posts.csv", "a.jsonl", "a.parquet"])
def test_each_named_field_must_exist(save, name):
    with pytest.raises(UserError, match="no column 'txet'; it has 'id'"):
        read(save(name, SAME_TEXT[name]), "text", "txet")


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.parquet"])
def test_a_record_has_a_limit(save, name):
    long = "a b " * 50_000
    contents = {"a.txt": long, "a.csv": f"text\n{long}", "a.jsonl": json.dumps({"text": long})}
    path = save(name, contents.get(name) or parquet(text=[long]))
    assert read(path) == [long]
    with pytest.raises(UserError, match="more than 100,000 characters"):
        read(path, limit=100_000)


def test_a_json_array_on_one_line_has_no_limit(save):
    assert (
        read(save("a.json", json.dumps([{"text": "a b"}] * 20_000)), limit=100) == ["a b"] * 20_000
    )


def test_the_missing_extra_is_named(save, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="pip install"):
        read(save("a.parquet", SAME_TEXT["a.parquet"]))


FRAGMENTS = [
    "text",
    "a b",
    "1",
    "sep=",
    "null",
    '{"text": ',
    *'",;\t|\r\n\0\x0b\x1f {}[]',
    "\ufeff",
]


@given(
    st.lists(st.sampled_from(FRAGMENTS)),
    st.sampled_from(["csv", "jsonl", "txt"]),
    st.sampled_from([(), ("text",), ("2",)]),
)
def test_any_file_is_read_or_gets_a_message(save, fragments, suffix, fields):
    path = save(f"fuzzed.{suffix}", "".join(fragments))
    with contextlib.suppress(UserError):
        assert sum(len(text or "") for text in read(path, *fields)) <= path.stat().st_size
