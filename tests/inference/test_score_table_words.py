"""`score` with a row for each word, in its input (--word_rows) or its output (--word_table)."""

import csv
import dataclasses
import math
import string
import unicodedata

import pyarrow.parquet
import pytest
from corpora import write_files
from support import run_here
from table_files import as_csv, as_json_lines, parquet
from tiny_models import json_lines, write_model

import transformer_xl
from transformer_xl.tokenization.bpe import Subwords
from transformer_xl.vocabulary import DOCUMENT_END, Vocabulary

CHINESE = ["天下", "大勢", "分久", "必", "合"]
SENTENCES = {"1": "the cat sat on the mat", "2": "a dog ran"}
READINGS = [
    (subject, item, word)
    for subject, items in (("ann", "12"), ("bob", "21"))
    for item in items
    for word in SENTENCES[item].split()
]


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("english"), n_layer=1)


@pytest.fixture(scope="module")
def model(english):
    return transformer_xl.load(english)


@pytest.fixture
def score(english, model, tmp_path, monkeypatch):
    """Runs the command on a new file, with the English model, which has been compiled before."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformer_xl.cli.model_flags.load_text_model", lambda *_: model._model)

    def score(name, content, *flags, status=0):
        write_files(tmp_path, {name: content})
        return run_here("score", f"--model_dir={english}", f"--input={name}", *flags, status=status)

    return score


def read_csv(path, separator=","):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=separator))


def near(value):
    return pytest.approx(value, abs=1e-4)


def surprisals(model, text):
    return [word.surprisal for word in model.score(text, per_word=True).per_word[:-1]]


# --word_rows


@pytest.mark.parametrize("context", ["", "a dog"])
def test_word_rows_are_scored_as_one_running_text(score, model, context):
    words = ["the", "cat,", "sat on", "zebra", "the", "mat."]
    table = as_csv([("zone", "word"), *enumerate(words)])
    rows = json_lines(score("a.csv", table, "--word_rows", f"--context={context}").stdout)
    the, cat, sat, on, *rest = surprisals(model, f"{context} {' '.join(words)}")[-7:]
    assert [row["surprisal"] for row in rows] == near([the, cat, sat + on, *rest])
    assert [row["unknown"] for row in rows] == [0, 0, 0, 1, 0, 0]


def test_word_rows_keep_their_cells_and_an_empty_one_gets_no_score(score, tmp_path):
    table = as_csv([("word", "RT"), ("the", "31.50"), ("", "007"), ("cat", "9")], delimiter="\t")
    score("a.tsv", table, "--word_rows", "--output=new.tsv")
    rows = read_csv(tmp_path / "new.tsv", "\t")
    assert [(row["RT"], bool(row["surprisal"])) for row in rows] == [
        ("31.50", True),
        ("007", False),
        ("9", True),
    ]


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_group_by_scores_each_item_of_each_subject_alone(score, model, is_interleaved):
    readings = READINGS
    if is_interleaved:
        readings = [row for pair in zip(READINGS[:9], READINGS[9:], strict=True) for row in pair]
    table = as_csv([("subject", "item", "word"), *readings])
    result = score("a.csv", table, "--word_rows", "--group_by=subject", "--group_by=item")
    found = {}
    for (subject, item, _), row in zip(readings, json_lines(result.stdout), strict=True):
        found.setdefault((subject, item), []).append(row["surprisal"])
    assert found == {key: near(surprisals(model, SENTENCES[key[1]])) for key in found}


def test_a_group_of_word_rows_equals_its_stimulus_for_a_model_of_documents(tmp_path):
    vocabulary = Vocabulary([*string.ascii_lowercase, " ", "\n", DOCUMENT_END], "char")
    folder = write_model(tmp_path / "model", vocabulary, n_layer=1)
    tables = {
        "rows.csv": as_csv([("subject", "item", "word"), *READINGS[:9]]),
        "stimuli.csv": as_csv([("item", "text"), *SENTENCES.items()]),
    }
    write_files(tmp_path, tables)

    def surprisals_of(name, *flags):
        printed = run_here("score", f"--model_dir={folder}", f"--input={tmp_path / name}", *flags)
        return [row["surprisal"] for row in json_lines(printed.stdout)]

    of_stimuli = surprisals_of("stimuli.csv", "--word_table")
    assert surprisals_of("rows.csv", "--word_rows", "--group_by=item") == near(of_stimuli)


def test_a_table_of_several_texts_gets_a_question(score):
    result = score(
        "a.csv", as_csv([("subject", "item", "word"), *READINGS]), "--word_rows", status=1
    )
    assert "--group_by='subject' --group_by='item'" in result.stderr
    assert not result.stdout


def test_documents_files_answers_that_all_rows_are_one_text(score, model):
    table = as_csv([("subject", "item", "word"), *READINGS])
    rows = json_lines(score("a.csv", table, "--word_rows", "--documents=files").stdout)
    text = " ".join(word for _, _, word in READINGS)
    assert [row["surprisal"] for row in rows] == near(surprisals(model, text))


def test_columns_that_describe_each_word_get_no_question(score):
    rows = [("story", word, len(word) > 2, "") for word in SENTENCES["1"].split()]
    result = score("a.csv", as_csv([("item", "word", "is_long", "note"), *rows]), "--word_rows")
    assert len(json_lines(result.stdout)) == len(rows)


def chinese_vocabulary(kind):
    text = "".join(CHINESE) + "\n"
    if kind == "bpe":  # Its subwords reach across the words.
        vocabulary = Vocabulary.from_subwords(Subwords.train([text * 9], 268))
    else:
        vocabulary = Vocabulary([*sorted(set(text)), *" abcdefghij", "<unk>"], "char")
    spaces = None if kind == "char of an earlier release" else False
    return dataclasses.replace(vocabulary, spaces_between_words=spaces)


@pytest.mark.parametrize("kind", ["char", "bpe", "char of an earlier release"])
def test_words_of_a_text_without_spaces_add_up_to_their_sentence(tmp_path, kind):
    folder = write_model(tmp_path / "model", chinese_vocabulary(kind), n_layer=1)
    write_files(
        tmp_path, {"a.csv": as_csv([("n", "word"), *enumerate(CHINESE)]), "a.txt": "".join(CHINESE)}
    )

    def log_probs(name, flag):
        printed = run_here("score", f"--model_dir={folder}", f"--input={tmp_path / name}", flag)
        return [row["log_prob"] for row in json_lines(printed.stdout)]

    of_words = log_probs("a.csv", "--word_rows")
    assert [sum(of_words)] == near(log_probs("a.txt", "--noend_of_line"))
    assert max(of_words) < 0


def test_word_rows_are_spelt_in_the_normal_form_of_the_corpus(tmp_path):
    vocabulary = Vocabulary([str(byte) for byte in range(256)], "byte", normal_form="NFC")
    folder = write_model(tmp_path / "model", vocabulary, n_layer=1)
    rows = [(form, unicodedata.normalize(form, "été")) for form in ("NFC", "NFD")]
    write_files(tmp_path, {"a.csv": as_csv([("item", "word"), *rows])})
    flags = [f"--model_dir={folder}", f"--input={tmp_path}/a.csv", "--word_rows", "--group_by=item"]
    composed, decomposed = json_lines(run_here("score", *flags).stdout)
    assert composed["surprisal"] == decomposed["surprisal"]


@pytest.mark.parametrize(
    "flag",
    ["--per_word", "--per_token", "--context_field=id", "--end_of_line", "--documents=lines"],
)
def test_a_flag_that_cannot_apply_to_word_rows_is_refused(score, flag):
    assert "--word_rows" in score("a.csv", "id,text\n1,a\n", "--word_rows", flag, status=1).stderr


# --word_table

STIMULI = [
    {"item": "1", "text": "the zebra sat"},
    {"item": "2", "text": None},
    {"item": "3", "text": "a dog"},
]
FILES_OF_STIMULI = {
    "a.csv": (as_csv([("item", "text"), *map(dict.values, STIMULI)]), read_csv),
    "a.jsonl": (as_json_lines(STIMULI), lambda path: json_lines(path.read_text("utf-8"))),
    "a.parquet": (
        parquet(**{name: [row[name] for row in STIMULI] for name in ("item", "text")}),
        lambda path: pyarrow.parquet.read_table(path).to_pylist(),
    ),
}


@pytest.mark.parametrize("name", FILES_OF_STIMULI)
def test_word_table_has_a_row_for_each_word_with_the_users_columns(score, model, tmp_path, name):
    content, read = FILES_OF_STIMULI[name]
    score(name, content, "--word_table", f"--output=words.{name}")
    rows = read(tmp_path / f"words.{name}")
    assert list(rows[0]) == [
        "item",
        "text",
        "word_number",
        "word",
        "log_prob",
        "surprisal",
        "unknown",
    ]
    assert [row["item"] for row in rows] == list("111233")
    del rows[3]  # The row without text.
    assert [(int(row["word_number"]), row["word"], int(row["unknown"])) for row in rows] == [
        *[(1, "the", 0), (2, "zebra", 1), (3, "sat", 0)],
        *[(1, "a", 0), (2, "dog", 0)],
    ]
    expected = surprisals(model, "the zebra sat") + surprisals(model, "a dog")
    assert [float(row["surprisal"]) for row in rows] == near(expected)


def test_word_table_prints_an_object_for_each_word_of_a_line(score):
    first, second = json_lines(score("a.txt", "a dog\n", "--word_table").stdout)
    assert (first["text"], first["word"], second["word"]) == ("a dog", "a", "dog")
    assert first["log_prob"] == near(-first["surprisal"] * math.log(2))
