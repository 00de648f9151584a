"""`preview` shows what `train` would read, and writes nothing unless it is asked to."""

import csv
import re

import pytest
from corpora import Prepared, everything_in, write_files
from miniatures import joined, prose, write_miniature
from support import run_here
from table_files import as_csv

from transformer_xl.config.corpus_options import SPLITS

BOOK = prose(3000)
POSTS = prose(600, seed=1)
FILES = {
    "book.txt": joined(BOOK),
    "short.txt": "A short note.\n",
    "cover.png": b"\x89PNG" + bytes(99),
    "README.md": "About the books",
}


def preview(path, *flags, status=0):
    result = run_here("preview", f"--data_dir={path}", *flags, status=status)
    return result.stderr if status else result.stdout


def held_out_rows(folder):
    with (folder / "splits.tsv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def lines_at(row, lines):
    return lines[int(row["first_line"]) - 1 : int(row["last_line"])]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("books"), FILES)


@pytest.fixture(scope="module")
def report(corpus):
    return preview(corpus)


def test_it_lists_the_files_that_are_read_with_the_largest_first(report):
    assert re.search(r"Read 2 files.*\n.* KB  book\.txt\n.* 14 bytes  short\.txt\n", report)


def test_it_says_why_each_other_file_is_skipped(report):
    assert "in a binary format: cover.png" in report
    assert "a README or LICENSE: README.md" in report


def test_its_samples_are_from_the_text(report):
    samples = re.findall(r"^  '(.{20})", report, re.MULTILINE)
    assert len(samples) == 4
    assert all(sample in FILES["book.txt"] for sample in samples)


def test_it_gives_the_size_and_the_overlap_of_each_split(report):
    assert re.search(r"train +[\d.]+ KB +9\d%\n  valid +[\d.]+ KB .* overlap +0% +held", report)


def test_it_names_the_column_and_counts_the_documents(tmp_path):
    report = preview(write_files(tmp_path, {"a.csv": as_csv([("id", "body"), *enumerate(POSTS)])}))
    assert "600 documents" in report
    assert "the column 'body'" in report


def test_a_users_control_characters_are_shown_escaped(tmp_path):
    report = preview(write_files(tmp_path, {"a.txt": joined(f"\x1b[2J{line}" for line in BOOK)}))
    assert "\x1b" not in report


def test_it_writes_nothing(tmp_path):
    before = everything_in(write_files(tmp_path, FILES))
    preview(tmp_path, "--tokenizer=bpe")
    assert everything_in(tmp_path) == before


def test_it_takes_the_flags_that_prepare_was_given(tmp_path):
    Prepared(write_files(tmp_path, FILES), documents="lines")
    assert "3,001 documents" in preview(tmp_path)


def test_the_splits_that_it_writes_are_those_that_train_gets(tmp_path):
    book = write_files(tmp_path, FILES) / "book.txt"
    preview(book, f"--output={tmp_path}/out")
    prepared = Prepared(book, tokenizer="byte")
    for split in SPLITS:
        assert (tmp_path / f"out/{split}.txt").read_text("utf-8") == prepared.text(split)


@pytest.mark.parametrize("flags", [[], ["--documents=lines"]], ids=str)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_splits_tsv_names_the_lines_of_each_held_out_passage(tmp_path, line_end, flags):
    book = write_files(tmp_path, {"book.txt": joined(BOOK).replace("\n", line_end)}) / "book.txt"
    preview(book, f"--output={tmp_path}/out", *flags)
    rows = held_out_rows(tmp_path / "out")
    assert {(row["file"], row["reason"]) for row in rows} == {("book.txt", "hash")}
    for split in ("valid", "test"):
        named = [line for row in rows if row["split"] == split for line in lines_at(row, BOOK)]
        assert named == (tmp_path / f"out/{split}.txt").read_text("utf-8").splitlines()


def test_splits_tsv_names_the_line_of_a_tables_row(tmp_path):
    table = write_files(tmp_path, {"a.csv": as_csv([("id", "text"), *enumerate(POSTS)])}) / "a.csv"
    preview(table, f"--output={tmp_path}/out")
    rows = [row for row in held_out_rows(tmp_path / "out") if row["split"] == "valid"]
    named = [line for row in rows for line in lines_at(row, ["header", *POSTS])]
    assert named == (tmp_path / "out/valid.txt").read_text("utf-8").splitlines()


def test_splits_tsv_says_which_passage_a_copy_repeats(tmp_path):
    files = {"a.txt": joined(BOOK), "b.txt": joined(["A preface.", *BOOK])}
    preview(write_files(tmp_path / "in", files), f"--output={tmp_path}/out")
    rows = held_out_rows(tmp_path / "out")
    originals = {
        f"repeats {row['file']}, lines {row['first_line']} to {row['last_line']}"
        for row in rows
        if row["reason"] == "hash"
    }
    assert {row["reason"] for row in rows} == {"hash", *originals}


def test_splits_tsv_names_the_lines_that_are_in_no_split(tmp_path):
    files = {"book.txt": joined(BOOK), "valid.txt": joined(BOOK[500:900])}
    report = preview(write_files(tmp_path / "in", files), f"--output={tmp_path}/out")
    rows = [row for row in held_out_rows(tmp_path / "out") if row["split"] == "none"]
    train = (tmp_path / "out/train.txt").read_text("utf-8").splitlines()
    assert {line for row in rows for line in lines_at(row, BOOK)} == set(BOOK) - set(train)
    assert re.search(r"Left out of all splits: 2\d\.\d KB", report)


def test_its_output_is_never_read_as_a_part_of_the_corpus(tmp_path):
    write_files(tmp_path, FILES)
    preview(tmp_path, f"--output={tmp_path}/out")
    assert "an output of `preview`: out/" in preview(tmp_path)


def test_it_replaces_no_file(corpus):
    before = everything_in(corpus)
    assert "already exists" in preview(corpus, f"--output={corpus}", status=1)
    assert everything_in(corpus) == before


def test_a_refusal_leaves_no_output(tmp_path):
    write_files(tmp_path, {"a.txt": b"caf\xe9"})
    assert "--encoding" in preview(tmp_path / "a.txt", f"--output={tmp_path}/out", status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


def test_a_standard_data_set_is_listed_as_its_files(tmp_path):
    report = preview(write_miniature("wt2", tmp_path / "wikitext-2"))
    assert re.search(r"standard data set wt2.*\n  train .* train\.txt", report)
