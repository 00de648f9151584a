"""CSV, JSON and Parquet, as the documents of a corpus and as records to score."""

import contextlib
import json
import os
import sys

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_files import (
    SAME_TEXT,
    TEXTS,
    as_csv,
    as_json_lines,
    json_lines,
    parquet,
    scored_texts,
    table,
    table_documents,
)

from transformer_xl.config.corpus_options import CorpusConfig
from transformer_xl.data.scored_input import InputOptions, open_scored_input
from transformer_xl.system import text_files
from transformer_xl.system.errors import UserError


@pytest.mark.parametrize("name", SAME_TEXT)
def test_an_ordinary_table_needs_no_flag(save, name):
    path = save(name, SAME_TEXT[name])
    assert scored_texts(path) == table_documents(path) == TEXTS


@pytest.mark.parametrize(
    "name", ["posts.csv", "tabs.tsv", "a.jsonl.zst", "array.json", "a.parquet", "a.zip"]
)
def test_standard_input_is_read_as_a_file_is(save, name, monkeypatch):
    with save(name, SAME_TEXT[name]).open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert scored_texts("-") == TEXTS


@pytest.mark.parametrize("line", ["a dog\n", '{"text": "a dog"}\n'])
def test_a_record_on_a_pipe_is_read_before_the_next_is_sent(line):
    source, sink = os.pipe()
    os.write(sink, line.encode())
    with open_scored_input(f"/dev/fd/{source}", CorpusConfig(), InputOptions()) as scored_input:
        for _ in range(3):
            assert [row.text for row in next(scored_input.batches)] == ["a dog"]
            os.write(sink, line.encode())
    os.close(source)
    os.close(sink)


def written(form, header, rows):
    """Returns a file's name, and a table as a program writes it."""
    objects = [dict(zip(header, row, strict=True)) for row in rows]
    if form == "parquet":
        return "any.parquet", parquet(**{name: [o[name] for o in objects] for name in header})
    if form == "array":
        return "any.json", json.dumps(objects, indent=1, ensure_ascii=False)
    if form == "lines":
        return "any.jsonl", as_json_lines(objects)
    return "any.csv", as_csv([header, *rows], delimiter=form)


PARTS_OF_CELLS = st.sampled_from(["a", "text", "1", "é語", *' ,;|\t"\n'])
# Between tabs or bars, a quoted cell that looks like two whole rows is read as those rows.
CELLS = (
    st.lists(PARTS_OF_CELLS, max_size=6)
    .map("".join)
    .filter(lambda cell: "\n" not in cell or max(map(cell.count, "\t|")) < 2)
)
FORMS = st.sampled_from([*",;\t|", "parquet", "array", "lines"])


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8), FORMS, st.permutations(range(3)))
def test_every_text_comes_out_once_wherever_the_blocks_end(save, cells, form, order):
    rows = [("id", "note", "text"), *((str(n), *pair) for n, pair in enumerate(cells))]
    header, *rows = ([row[n] for n in order] for row in rows)
    path = save(*written(form, header, rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_BLOCK_BYTES", 17)
        found = scored_texts(path)
    assert [text or "" for text in found] == [text for _, text in cells]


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
    assert scored_texts(path, str(1 + labelled)) == texts
    with contextlib.suppress(UserError):
        assert len(scored_texts(path)) == len(texts)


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
        ("a.csv", "word,RT\nThe,312\nword,300\nis,290\n", "word", ["The", "word", "is"]),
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
            "Time,What did you think of it?\n9:01,Fine\n9:05,Much too long for me\n",
            "",
            ["Fine", "Much too long for me"],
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
    assert scored_texts(save(name, content), *fields.split()) == texts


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
    assert table_documents(path) == [content] and scored_texts(path) == content.splitlines()


def test_a_column_named_text_wins_although_others_hold_more(save):
    rows = [(f"Post {n}", f"All about user {n}, who lives in town {n}") for n in range(99)]
    path = save("a.csv", as_csv([("text", "bio"), *rows]))
    assert table_documents(path) == [text for text, _ in rows]


def test_articles_that_start_with_a_date_are_the_text_and_their_titles_are_not(save):
    articles = [f"2024年3月{n}日，" + "本市召开会议研究部署有关工作。" * 20 for n in range(1, 31)]
    rows = [(f"会议召开之{'一二三'[n % 3]}", article) for n, article in enumerate(articles)]
    assert table_documents(save("news.csv", as_csv([("title", "content"), *rows]))) == articles


def test_a_column_that_is_filled_only_late_is_counted_in_full(save):
    posts = [f"A much longer post {n} " * 9 for n in range(400)]
    rows = [(n, f"Title {n}", post) for n, post in enumerate([""] * 1100 + posts)]
    assert table_documents(save("a.csv", as_csv([("id", "title", "body"), *rows]))) == posts


@pytest.mark.parametrize("between_sentences", [" ", "\n"])
@pytest.mark.parametrize("column", [1, 2])
def test_very_long_rows_without_a_header_keep_their_columns(save, column, between_sentences):
    sentence = f'He said "yes", and left.{between_sentences}'
    rows = [(f"Story {n}. {sentence * 2800}", "pos" if n % 2 else "neg") for n in range(6)]
    path = save("a.csv", as_csv(rows))
    assert table_documents(path, str(column)) == [row[column - 1] for row in rows]


def test_a_table_may_have_12001_columns(save):
    rows = [[f"the text of row {n}", *(f"{n + k}.125" for k in range(12_000))] for n in range(4)]
    assert table_documents(save("a.csv", as_csv(rows)), "1") == [row[0] for row in rows]


@pytest.mark.parametrize(
    "parts",
    [
        ["Let ", {"type": "bold", "text": "us"}, " go"],
        [{"type": "plain", "text": "Let us "}, {"type": "link", "text": "go", "href": "a"}],
    ],
)
def test_the_parts_of_a_formatted_message_are_one_line(save, parts):
    assert table_documents(save("a.jsonl", json.dumps({"text": parts}))) == ["Let us go"]


@pytest.mark.parametrize("fields", [(), ("text",)])
def test_each_line_that_is_a_list_of_turns_is_one_document(save, fields):
    dialogues = [[{"text": "Hi"}, {"text": "Hello"}], [{"text": "Bye"}]]
    path = save("a.jsonl", as_json_lines(dialogues))
    assert table_documents(path, *fields) == ["Hi\nHello", "Bye"]


def test_each_line_that_is_a_chat_is_one_document(save):
    path = save("a.jsonl", as_json_lines([CHAT, CHAT[:1]]))
    assert table_documents(path) == ["user: Hi\nassistant: Hello\nthere", "user: Hi"]


def test_parquet_with_times_and_pictures_gives_its_text(save):
    times = pyarrow.array([1, 10**18 + 1], pyarrow.timestamp("ns"))
    texts = ["A first post of some length. " * 4, "And then another. " * 5]
    path = save("a.parquet", parquet(time=times, picture=[b"x" * 999] * 2, body=texts))
    assert table_documents(path) == texts


def lines_and_ends(path):
    with open_scored_input(str(path), CorpusConfig(), InputOptions()) as scored_input:
        return [(row.text, row.line_end) for row in scored_input.rows()]


def test_lines_keep_their_ends(save):
    assert lines_and_ends(save("a.txt", "a\r\n\nb")) == [("a", "\r\n"), ("", "\n"), ("b", "")]


def test_a_stray_carriage_return_ends_no_line(save):
    assert scored_texts(save("a.txt", "one\ntwo\rand a half\nthree\n")) == [
        "one",
        "two\rand a half",
        "three",
    ]


def test_carriage_returns_end_the_lines_of_a_file_without_line_feeds(save):
    assert lines_and_ends(save("a.txt", "a\rb\r")) == [("a", "\r"), ("b", "\r")]
