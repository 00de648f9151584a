"""A table that is in doubt, damaged or too large gets a message that can be acted on."""

import contextlib
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_files import (
    PROSE,
    SAME_TEXT,
    TEXTS,
    json_lines,
    parquet,
    scored_texts,
    table,
    table_documents,
    tarred,
    zipped,
    zstd,
)

from transformer_xl.system.errors import UserError

PROMPTED = "".join(
    json.dumps(
        {"system": "Be kind. " * 30, "q": f"What is {n}, please?", "a": f"It is {n}, of course."}
    )
    for n in range(30)
)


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
        (
            "a.csv",
            "user_id,x,label\nuser1,3,positive\nuser2,4,negative\n",
            "not clear which column",
            "label",
            2,
        ),
        ("a.csv", "Words\nare\nwind\n", "header or a record", "1", 3),
        ("a.csv", "ann,hi\nbob,hello there\n", "header or a record", "2", 2),
        ("a.csv", "title,body\nA title,A longer one\n", "'title', 'body'.*field='body'", "BODY", 1),
        ("a.jsonl", '{"prompt": "a b", "completion": "c d"}', "repeat the flag", "prompt", 1),
        ("a.txt", table(delimiter="\t").encode("utf-16"), "--text_field=text", "text", len(TEXTS)),
        ("a.txt", json_lines(), "--text_field=text", "text", len(TEXTS)),
    ],
    ids=lambda value: "",
)
def test_a_table_in_doubt_gets_a_question_that_can_be_answered(
    save, name, content, question, answer, count
):
    path = save(name, content)
    for reader in (scored_texts, table_documents):
        with pytest.raises(UserError, match=question):
            reader(path)
        assert len(reader(path, answer)) == count


@pytest.mark.parametrize("name", ["posts.csv", "a.jsonl"])
def test_plain_text_reads_a_table_as_it_stands(save, name):
    path = save(name, SAME_TEXT[name])
    assert table_documents(path, plain_text=True) == [SAME_TEXT[name]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", parquet(text=TEXTS)[:-30], "as Parquet"),
        ("a.parquet", b"\xff\xfe\x80 not at all", "as Parquet"),
        ("a.jsonl.zst", zstd(json_lines())[:-9], "as zstd"),
        ("a.jsonl.zst", b"\x80\x81\0\x05", "zstd"),
        ("a.zip", zipped({"a.txt": PROSE})[:-30], "as a zip archive"),
        ("a.xlsx", zipped({"[Content_Types].xml": "<a/>"}), "Excel"),
        ("a.tar.gz", tarred(), "tar archive"),
        ("a.pdf", b"%PDF-1.7\n\xe2\xe3", "PDF"),
        ("a.dat", bytes(range(200, 0, -1)), "binary file"),
        ("a.csv", 'id,text\n1,fine\n2,"open\n3,more\n', "line 3 .* not valid CSV"),
        ("a.csv", "id,text\n1,fine\n2,one, two\n", "line 3 .* has 3 cells"),
        ("a.csv", 'id,text\n1,a\n2,two\nlines"\n', "Line 4 .* only 1 of 2"),
        ("a.csv", 'id,text,label\n1,a,pos\n2,two\nlines",neg\n', "line 3 .* only 2 of 3"),
        ("a.csv", 'text,label\na,pos\ntwo\nlines",neg\n', "line 3 .* only 1 of 2"),
        ("a.csv", "text,Text,text\na,b,c\n", "2 columns named"),
        ("a.parquet", parquet(text=[True, False]), "type bool"),
        ("a.jsonl", '{"text": "a"}\n{"\\u001b[2J": "b"}', r"no field 'text'; it has '\\x1b"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "Line 2 .* not a JSON object"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "Line 2 .* not a JSON object"),
        ("a.jsonl", '{"text": "a"}\n7\n', "Line 2 .* not a JSON object"),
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
        table_documents(save(name, content), encoding=encoding)
    assert name in str(error.value) and "--encoding" not in str(error.value)


@pytest.mark.parametrize("name", ["posts.csv", "a.jsonl", "a.parquet"])
def test_each_named_field_must_exist(save, name):
    with pytest.raises(UserError, match="no column 'txet'; it has 'id'"):
        scored_texts(save(name, SAME_TEXT[name]), "text", "txet")


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.parquet"])
def test_a_record_has_a_limit(save, name):
    long = "a b " * 50_000
    contents = {"a.txt": long, "a.csv": f"text\n{long}", "a.jsonl": json.dumps({"text": long})}
    path = save(name, contents.get(name) or parquet(text=[long]))
    assert scored_texts(path) == [long]
    with pytest.raises(UserError, match="more than 100,000 characters"):
        scored_texts(path, limit=100_000)


def test_a_json_array_on_one_line_has_no_limit(save):
    assert (
        scored_texts(save("a.json", json.dumps([{"text": "a b"}] * 20_000)), limit=100)
        == ["a b"] * 20_000
    )


def test_the_missing_extra_is_named(save, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="pip install"):
        scored_texts(save("a.parquet", SAME_TEXT["a.parquet"]))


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
        assert sum(len(text or "") for text in scored_texts(path, *fields)) <= path.stat().st_size
