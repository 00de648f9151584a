"""Which files are named for a split."""

import pytest
from corpora import Prepared, read, write_files
from miniatures import joined, prose

from transformer_xl.config.corpus_options import CorpusConfig
from transformer_xl.data.corpus_files import find_corpus_files
from transformer_xl.system.errors import UserError


def write_named(folder, names):
    return write_files(folder, {name: joined(prose(30, seed=name)) for name in names})


def parts_of(folder, **flags):
    files = find_corpus_files(folder, CorpusConfig(**flags))
    return {part: " ".join(file.name for file in found) for part, found in files.parts.items()}


@pytest.mark.parametrize(
    "expected",
    [
        {"train": "wiki.train.tokens", "valid": "wiki.valid.tokens", "test": "wiki.test.tokens"},
        {"train": "Train.TXT", "valid": "val.txt", "test": "test"},
        {"train": "Tales-train.txt", "valid": "Tales-valid.txt"},
        {"train": "TalesTrain.txt", "test": "TalesTest.txt"},
        {"train": "train/a.txt", "valid": "validation/a.txt", "test": "test/a.txt"},
        {"train": "train/a.md", "valid": "valid/b.md"},
        {"train": "train.md", "valid": "valid.md"},
        {"train": "my_training_set.txt", "valid": "my_dev_set.txt"},
        {"train": "train.txt train2.txt", "valid": "eval.txt"},
        {"train": "train-00000-of-00001-a1b2.txt", "test": "test-00000-of-00001-c3d4.txt"},
        {
            "train": "en/c4-train.00000-of-01024.json",
            "valid": "en/c4-validation.00000-of-00008.json",
        },
        {"train": "en/train/the-test.txt", "valid": "en/val/night-train.txt"},
        {"train": "train_test_split/a.txt", "test": "train_test_split/test.txt"},
        {"train": "corpus.train", "test": "corpus.test"},
        {"train": "a.txt b.txt", "valid": "heldout.txt"},
        {"train": "ferry.txt night-train.txt", "valid": "valid.txt"},
        {"train": "book.txt scrape.py", "valid": "valid.txt"},
    ],
    ids=str,
)
def test_names_tell_the_splits(tmp_path, expected):
    write_named(tmp_path, " ".join(expected.values()).split())
    assert parts_of(tmp_path) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["The Storm.txt", "The Test.txt", "The Train.txt"],
        ["the-storm.txt", "the-test.txt", "the-train.txt"],
        ["Evaluation report.txt", "Test results.txt", "Training plan.txt"],
        ["train.txt", "train2.txt"],
        ["2020/news/a.txt", "2021/dev/a.txt", "2021/news/a.txt"],
        ["Love.txt", "Love_Test.txt"],
        ["1.txt", "Turing_test.txt", "Val_Kilmer.txt"],
        ["data.md", "dev/setup.md", "development.md", "test.md", "training.md"],
        ["tar.1", "test.1", "top.1"],
        ["eval.py", "model.py", "test/a.py", "train.py"],
        ["a.py", "requirements-dev.txt", "requirements.txt", "test/input.txt"],
    ],
    ids=str,
)
def test_other_names_are_ordinary_text(tmp_path, names):
    assert parts_of(write_named(tmp_path, names)) == {"all": " ".join(names)}


def test_a_name_that_may_mean_a_split_gets_the_flag_to_add(tmp_path):
    write_named(tmp_path, ["Tales.txt", "Tales-test.txt"])
    assert "--test_files" in Prepared(tmp_path).log
    assert parts_of(tmp_path, test_files=("*-test.txt",))["test"] == "Tales-test.txt"


@pytest.mark.parametrize("held_out", ["blog_test.txt", "test_hard.txt"])
def test_names_that_nearly_match_get_a_question(tmp_path, held_out):
    write_named(tmp_path, ["news_train.txt", held_out])
    with pytest.raises(UserError, match=f"--test_files='{held_out}'"):
        parts_of(tmp_path)
    assert parts_of(tmp_path, test_files=(held_out,)) == {
        "train": "news_train.txt",
        "test": held_out,
    }


def test_a_flag_names_one_split_and_leaves_the_other_to_the_rules(tmp_path):
    write_named(tmp_path, ["2023/a.txt", "2024/a.txt", "test.txt"])
    parts = parts_of(tmp_path, valid_files=("2024/*",))
    assert parts == {"train": "2023/a.txt", "valid": "2024/a.txt", "test": "test.txt"}


def test_an_empty_pattern_says_that_no_file_is_that_split(tmp_path):
    write_named(tmp_path, ["Ann.txt", "Val.txt"])
    assert parts_of(tmp_path, valid_files=("",)) == {"all": "Ann.txt Val.txt"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"valid_files": ("c.txt",)}, "matches none of the files"),
        ({"valid_files": ("b*",), "test_files": ("b.txt",)}, "both name b.txt"),
        ({"valid_files": ("*",)}, "no train split"),
    ],
)
def test_patterns_that_cannot_apply_are_refused(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        parts_of(write_named(tmp_path, ["a.txt", "b.txt"]), **flags)


def test_a_small_unnamed_file_beside_a_named_train_split_is_skipped(tmp_path):
    write_files(write_named(tmp_path, ["train.txt", "test.txt"]), {"vocab.txt": "a\nb\n"})
    assert [entry.file.name for entry in read(tmp_path).skipped] == ["vocab.txt"]


def test_much_unnamed_text_beside_a_named_train_split_needs_the_users_word(tmp_path):
    write_named(tmp_path, ["more.txt", "train.txt", "valid.txt"])
    with pytest.raises(UserError, match=r"would be lost, in more\.txt.*--files='\*'"):
        read(tmp_path)
    assert parts_of(tmp_path, files=("*",))["train"] == "more.txt train.txt"
