"""`score` on records and tables."""

import csv
import datetime
import io
import json
import math
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from corpora import write_files
from hypothesis import given, settings
from hypothesis import strategies as st
from support import run_here
from table_files import as_csv, as_json_lines, zipped
from tiny_models import json_lines, write_model

import transformer_xl
from transformer_xl.system.text_files import MAX_SCORED_LENGTH
from transformer_xl.vocabulary import Vocabulary

NEW = ["log_prob", "perplexity", "tokens", "unknown", "bits_per_byte"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), n_layer=1)


@pytest.fixture(scope="module")
def model(folder):
    return transformer_xl.load(folder)


@pytest.fixture
def score(folder, model, tmp_path, monkeypatch):
    """Runs the command on a new file, with a model that has been compiled before."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformer_xl.cli.model_flags.load_text_model", lambda *_: model._model)

    def score(name, content, *flags, status=0):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode())
        return run_here("score", f"--model_dir={folder}", f"--input={name}", *flags, status=status)

    return score


def read_csv(name, separator=","):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=separator))


def near(value):
    return pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize("mode", ["--document", "--nodocument"])
def test_each_record_gives_one_row_in_order(score, mode):
    texts = [None, "a dog\n\n\nran", None, "the cat", "", None]
    content = as_json_lines({"text": text} for text in texts)
    rows = json_lines(score("texts.jsonl", content, mode).stdout)
    assert [row["text"] for row in rows] == texts
    assert [row["tokens"] for row in rows] == [0, 7, 0, 3, 1, 0]


def test_a_record_without_text_gets_empty_scores_and_is_counted(score):
    result = score("texts.jsonl", '{"text": null}\n{"text": "a"}\n', "--per_word")
    empty, _ = json_lines(result.stdout)
    assert (empty["log_prob"], empty["per_word"]) == (None, [])
    assert "1 record had no text, and so got no score" in result.stderr


def test_a_stray_carriage_return_adds_no_row(score):
    rows = json_lines(score("lines.txt", "a dog\nthe cat\rsat\nran\n").stdout)
    assert [row["text"] for row in rows] == ["a dog", "the cat\rsat", "ran"]


def test_context_comes_before_each_line(score, model):
    result = score("lines.txt", "sat\n\nran on\n", "--context=the cat", "--noend_of_line")
    rows = json_lines(result.stdout)
    expected = model.score(["sat", "", "ran on"], context="the cat", end_of_line=False)
    assert [row["tokens"] for row in rows] == [1, 0, 2]
    assert [row["log_prob"] for row in rows] == near([score.log_prob for score in expected])


def test_with_document_the_context_comes_before_the_first_line_only(score, model):
    flags = ["--context=the cat", "--noend_of_line", "--document"]
    rows = json_lines(score("lines.txt", "sat\n\nran on\n", *flags).stdout)
    first = model.score("sat", context="the cat", end_of_line=False)
    last = model.score("ran on", context="the cat sat\n\n", end_of_line=False)
    assert [row["log_prob"] for row in rows] == near([first.log_prob, 0, last.log_prob])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Before,text\na dog,ran\n,ran\n"),
        ("a.jsonl", '{"before": "a dog", "text": "ran"}\n{"text": "ran"}\n'),
    ],
)
def test_a_context_from_another_column(score, model, name, content):
    rows = json_lines(score(name, content, "--context_field=before").stdout)
    expected = model.score(["ran", "ran"], context=["a dog", ""])
    assert [row["log_prob"] for row in rows] == near([score.log_prob for score in expected])


@pytest.mark.parametrize(
    ("name", "flag", "message"),
    [
        ("a.csv", "--context_field=x", "has no column 'x'"),
        ("a.txt", "--context_field=id", "--context_field names no column"),
        ("a.txt", "--group_by=id", "--group_by names no column"),
    ],
)
def test_a_column_that_the_input_lacks_is_refused(score, name, flag, message):
    assert (
        message
        in score(
            name, "id;a\n1;b\n" if name == "a.txt" else "id,text\n1,a\n", flag, status=1
        ).stderr
    )


def test_group_by_gives_a_row_for_each_group_with_its_value(score, model, tmp_path):
    table = as_csv([("chat", "text"), ("x", "a dog"), ("y", "the cat"), ("x", "ran")])
    score("a.csv", table, "--group_by=chat", "--output=new.csv")
    rows = read_csv("new.csv")
    assert [(row["line"], row["chat"], row["text"]) for row in rows] == [
        ("2", "x", "a dog\nran"),
        ("3", "y", "the cat"),
    ]
    assert float(rows[0]["log_prob"]) == near(model.score("a dog\nran").log_prob)


def test_paragraphs_get_a_row_each_with_their_line(score):
    rows = json_lines(score("a.txt", "a dog\nran\n\n\nthe cat\n", "--documents=paragraphs").stdout)
    assert [(row["line"], row["text"]) for row in rows] == [(1, "a dog\nran"), (5, "the cat")]


def test_a_fasta_file_gives_the_same_named_rows_however_it_is_wrapped(score):
    def rows(name, content):
        printed = json_lines(score(name, content).stdout)
        return [(row["name"], row["text"], row["log_prob"]) for row in printed]

    narrow = rows("a.fa", ">one\nca\nt\n>two\ndo\ng\n>three\na\n")
    assert narrow == rows("b.fa", ">one\ncat\n>two\ndog\n>three\na\n")
    assert [row[:2] for row in narrow] == [("one", "cat"), ("two", "dog"), ("three", "a")]


def test_token_ids_are_refused_by_a_model_of_text(score):
    assert "the model reads text" in score("a.jsonl", '{"input_ids": [1, 2]}', status=1).stderr


@pytest.mark.parametrize(
    ("name", "delimiter", "mark"),
    [("a.csv", ",", ""), ("a.csv", ";", "\ufeff"), ("a.tsv", "\t", "")],
)
def test_a_table_comes_out_with_new_columns(score, model, tmp_path, name, delimiter, mark):
    rows = [["id", "Text", "note"], ["007", 'the "cat",\nsat', "-1.5"], ["2", "", "=1+1"]]
    rows += [["3", "@SUM(A1) café", " +x"]]
    content = mark + as_csv(rows, delimiter=delimiter)
    assert not score(name, content, f"--output=new.{name}", "--per_word").stdout
    written = (tmp_path / f"new.{name}").read_bytes().decode()
    assert written.startswith(f"{mark}id")
    header, *found = csv.reader(io.StringIO(written.removeprefix(mark)), delimiter=delimiter)
    assert header == [*rows[0], *NEW, "per_word"]
    quoted = [rows[1], ["2", "", "'=1+1"], ["3", "'@SUM(A1) café", "' +x"]]
    assert [row[:3] for row in found] == quoted
    assert float(found[0][3]) == near(model.score(rows[1][1]).log_prob) and found[1][3] == ""
    assert json.loads(found[2][8])[1]["word"] == "café"


def test_a_spreadsheet_can_open_what_came_in_its_own_encoding(score, tmp_path):
    (tmp_path / "a.csv").write_bytes("id;text\n1;café\n".encode("cp1252"))
    score("a.csv", None, "--encoding=cp1252", "--output=new.csv")
    assert re.match("\ufeffid;text;.*\n1;café;", (tmp_path / "new.csv").read_text("utf-8"))


def test_json_lines_keep_their_fields(score, tmp_path):
    record = {"id": [1, {"a": None}], "text": "a dog", "tokens": "mine"}
    score("a.jsonl", json.dumps(record) + "\n", "--output=new.jsonl")
    [row] = json_lines((tmp_path / "new.jsonl").read_text())
    assert list(row) == [*record, *(f"{name}_2" for name in NEW)]
    assert row.items() >= record.items() and row["tokens_2"] == 3


def test_an_empty_json_object_stays_valid_json(score, tmp_path):
    score("a.jsonl", '{"text": "a"}\n{}\n', "--text_field=text", "--output=new.jsonl")
    assert list(json_lines((tmp_path / "new.jsonl").read_text())[1]) == NEW


def test_parquet_keeps_its_types(score, model):
    columns = {"n": pyarrow.array([1, None], pyarrow.int8()), "text": ["a dog", None]}
    columns["day"] = [datetime.date(2020, 1, 2)] * 2
    columns["time"] = pyarrow.array([1, 10**18 + 1], pyarrow.timestamp("ns"))
    table = pyarrow.table(columns)
    pyarrow.parquet.write_table(table, "a.parquet")
    score("a.parquet", None, "--output=new.parquet", "--per_token", "--per_word")
    found = pyarrow.parquet.read_table("new.parquet")
    assert found.select(list(columns)).equals(table)
    assert found["log_prob"].to_pylist() == [near(model.score("a dog").log_prob), None]
    assert found["per_token"][0][2]["token"].as_py() == "<eos>"
    assert found["per_word"][0][1]["start"].as_py() == 2


def test_entropy_is_a_list_with_a_number_for_each_token(score, model):
    score("a.txt", "a dog\n", "--entropy", "--output=new.parquet")
    [row] = pyarrow.parquet.read_table("new.parquet").to_pylist()
    assert row["entropy"] == near(list(model.score("a dog", entropy=True).entropy))


def test_each_score_of_a_long_parquet_file_stands_in_its_own_row(score):
    counts = [n % 3 for n in range(2500)]
    table = pyarrow.table({"n": counts, "text": ["a " * n or None for n in counts]})
    pyarrow.parquet.write_table(table, "a.parquet", row_group_size=700)
    assert "Scored 1666 records" in score("a.parquet", None, "--output=new.parquet").stderr
    found = pyarrow.parquet.read_table("new.parquet")
    assert found.select(["n", "text"]).equals(table)
    assert found["tokens"].to_pylist() == [n and n + 1 for n in counts]


def test_lines_can_become_a_table(score, tmp_path):
    score("lines.txt", "a dog\n- the cat\n", "--output=new.csv")
    header, *rows = csv.reader(io.StringIO((tmp_path / "new.csv").read_text()))
    assert header == ["text", *NEW] and [row[0] for row in rows] == ["a dog", "'- the cat"]
    score("lines.txt", None, "--output=new.parquet")
    score("lines.txt", None, "--output=new.jsonl")
    rows = json_lines((tmp_path / "new.jsonl").read_text())
    assert pyarrow.parquet.read_table("new.parquet").to_pylist() == rows
    assert [row["text"] for row in rows] == ["a dog", "- the cat"]


@pytest.mark.parametrize(
    ("output", "message"), [("a.csv", "already exists"), ("new.xlsx", "must end in .csv or .tsv")]
)
def test_a_refused_output_changes_nothing(score, tmp_path, output, message):
    assert message in score("a.csv", "id,text\n1,a\n", f"--output={output}", status=1).stderr
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "a.csv": "id,text\n1,a\n"
    }


def test_a_line_beyond_the_limit_is_refused(score, tmp_path):
    result = score("long.txt", "a " * MAX_SCORED_LENGTH, "--output=new.csv", status=1)
    assert f"{MAX_SCORED_LENGTH:,}" in result.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["long.txt"]


FOLDER = {"b/two.md": "a dog\nran\n", "a.txt": "the cat", "empty.txt": "", ".hidden": "x"}
FOLDER |= {"cat.png": b"\x89PNG\r\n"}


@pytest.mark.parametrize("name", ["texts", "texts.zip"])
def test_a_folder_gives_a_row_for_each_text_file(score, model, tmp_path, name):
    write_files(tmp_path / "texts", FOLDER)
    write_files(tmp_path, {"texts.zip": zipped(FOLDER)})
    result = score(name, None)
    rows = json_lines(result.stdout)
    assert [row["file"] for row in rows] == ["a.txt", "b/two.md", "empty.txt"]
    expected = [near(found.log_prob) for found in model.score(["the cat", "a dog\nran"])]
    assert [row["log_prob"] for row in rows] == [*expected, None]
    assert "cat.png, which is in a binary format" in result.stderr


def test_a_folder_can_become_a_table(score, tmp_path):
    write_files(tmp_path / "texts", FOLDER)
    score("texts", None, "--per_word", "--output=new.csv")
    assert [row["file"] for row in read_csv("new.csv")] == ["a.txt", "b/two.md", "empty.txt"]


def test_a_small_table_in_a_folder_is_left_out(score, tmp_path):
    write_files(tmp_path / "texts", FOLDER | {"index.csv": "id,text\n"})
    assert "index.csv, which is a CSV" in score("texts", None).stderr


@pytest.mark.parametrize("answer", ["--plain_text", "--documents=files"])
def test_a_folder_of_tables_gets_a_question_that_can_be_answered(score, tmp_path, answer):
    write_files(tmp_path / "texts", FOLDER | {"posts.csv": "id,text\n" + "1,the cat\n" * 9})
    assert answer in score("texts", None, status=1).stderr
    assert "Scored 3 files" in score("texts", None, answer).stderr


def test_rows_and_the_total_have_bits_per_byte(score):
    result = score("lines.txt", "café 東京\na\n")
    rows = json_lines(result.stdout)
    bits = [-row["log_prob"] / math.log(2) for row in rows]
    assert [row["bits_per_byte"] for row in rows] == near([bits[0] / 13, bits[1] / 2])
    assert float(re.search(r"([\d.]+) bits per byte", result.stderr)[1]) == near(sum(bits) / 15)


@pytest.mark.parametrize(("header", "flags"), [([["n", "body"]], []), ([], ["--text_field=2"])])
def test_a_scored_table_agrees_with_itself(score, header, flags):
    cells = ["@dog ran", "- the cat\r\n\r\nsat on\rthe mat", "'=a dog", "\r\nHello", "-1.5", "'a"]
    content = as_csv([*header, *enumerate(cells)])
    result = score("a.csv", content, "--per_word", "--output=b.csv", *flags)
    assert "4 cells for a formula" in result.stderr
    score("b.csv", None, "--per_word", "--output=c.csv", *flags)
    column = "body" if header else "2"
    first = read_csv("b.csv")
    second = read_csv("c.csv")
    assert [row[column] for row in first] == [f"'{cell}" for cell in cells[:4]] + cells[4:]
    for row, again, cell in zip(first, second, cells, strict=True):
        words = json.loads(row["per_word"])
        assert all(row[column][word["start"] : word["end"]] == word["word"] for word in words)
        assert [word["word"] for word in words if word["word"].strip()] == cell.split()
        assert again.items() >= row.items() and again["per_word_2"] == row["per_word"]


def test_json_columns_give_rows_whose_numbers_keep_their_digits(score, tmp_path):
    score("a.json", '{"n": [12345678901234567.89, 1.10], "text": ["a", "b"]}', "--output=n.jsonl")
    lines = (tmp_path / "n.jsonl").read_text().splitlines()
    own = [line.partition(', "log_prob"')[0] for line in lines]
    assert own == ['{"n": 12345678901234567.89, "text": "a"', '{"n": 1.10, "text": "b"']


def test_json_values_pass_as_typed_and_all_rows_get_the_same_keys(score, tmp_path):
    own = ['{"n": 12345678901234567.89, "text": "a dog", "e": 1E+400', '{"text": "caf\\u00e9"']
    own += ['{"text": "ran"'] * 5000 + ['{"text": "a", "tokens": "mine"']
    score("a.jsonl", "".join(f"{start}}}\n" for start in own), "--output=new.jsonl")
    lines = (tmp_path / "new.jsonl").read_text().splitlines()
    assert all(map(str.startswith, lines, own)) and len(lines) == len(own)
    assert {tuple(json.loads(line))[-5:] for line in lines} == {tuple(f"{n}_2" for n in NEW)}


# In TSV, a quoted cell that looks like two whole rows is read as those rows.
TEXTS = (
    st.lists(st.sampled_from(["a", "dog", "text", *" ,;\t\"\n=-'"]), max_size=5)
    .map("".join)
    .filter(lambda text: "\t" not in text.partition("\n")[2])
)


@settings(max_examples=40)
@given(st.lists(TEXTS, min_size=1, max_size=6), st.sampled_from(["csv", "tsv", "json", "parquet"]))
def test_every_record_of_any_table_comes_out_once(score, tmp_path_factory, texts, form):
    records = [{"id": str(n), "text": text} for n, text in enumerate(texts)]
    source = tmp_path_factory.mktemp("any") / f"a.{form}"
    target = source.with_name(f"b.{form.replace('json', 'jsonl')}")
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), source)
    elif form == "json":
        source.write_text(json.dumps(records, indent=2))
    else:
        rows = [records[0], *map(dict.values, records)]
        source.write_bytes(as_csv(rows, delimiter="\t" if form == "tsv" else ",").encode())
    score(source, None, f"--output={target}")
    first, again = (json_lines(score(path, None).stdout) for path in (source, target))
    assert [row["text"] or "" for row in first] == texts and again == first


@pytest.fixture(scope="module")
def model_of_ids(tmp_path_factory):
    numbers = [str(id) for id in range(20)]
    vocabulary = Vocabulary(numbers, style="ids", lines_are_documents=True).with_document_end()
    return f"--model_dir={write_model(tmp_path_factory.mktemp('ids'), vocabulary, n_layer=1)}"


def test_ids_get_the_same_score_in_a_table_and_on_a_line(model_of_ids, tmp_path):
    write_files(tmp_path, {"a.jsonl": '{"input_ids": [5, 6, 19]}', "a.txt": "5 6 19\n"})
    [record] = json_lines(run_here("score", model_of_ids, f"--input={tmp_path}/a.jsonl").stdout)
    [line] = json_lines(run_here("score", model_of_ids, f"--input={tmp_path}/a.txt").stdout)
    assert record == line | {"ids": [5, 6, 19]}
    assert (record["tokens"], record["bits_per_byte"]) == (4, None)


def test_generate_takes_and_returns_ids(model_of_ids):
    flags = ["--prompt=5 6", "--json", "--max_tokens=9", "--seed=0", "--samples=3"]
    for sample in json_lines(run_here("generate", model_of_ids, *flags).stdout):
        assert sample["ids"] == [int(word) for word in sample["text"].split()]
        assert set(sample["ids"]) <= set(range(20))


@pytest.mark.parametrize("text", ["5 20", "5, 6", "five"])
def test_what_is_no_id_of_the_model_is_refused(model_of_ids, tmp_path, text):
    write_files(tmp_path, {"a.txt": text})
    for command in (["score", f"--input={tmp_path}/a.txt"], ["generate", f"--prompt={text}"]):
        assert (
            "not one of the model's token ids" in run_here(*command, model_of_ids, status=1).stderr
        )
