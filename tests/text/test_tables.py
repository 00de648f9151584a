"""CSV, JSON and Parquet, as the documents of a corpus and as records to score."""

import collections
import contextlib
import csv
import io
import json
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_files import (
    SAME_TEXT,
    TEXTS,
    documents,
    json_lines,
    parquet,
    read,
    table,
)

from transformer_xl.data.readers.tables import Reading
from transformer_xl.system import text_files
from transformer_xl.system.errors import UserError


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
        patch.setattr(text_files, "_BLOCK_BYTES", 7)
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
