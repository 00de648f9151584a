"""People's own text: its layouts, its tokenizers, and changes to it."""

import collections
import json
import os
import re
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from corpora import (
    Prepared,
    decode,
    encode,
    ids_of,
    open_corpus,
    prepare,
    refusal,
    rows_of,
    snapshot,
    text_of,
    tokens_of,
    write_files,
    write_splits,
)
from miniatures import joined, prose, sentences, write_miniature
from support import shared

from transformer_xl.config.corpus_options import SPLITS, CorpusConfig, DataPaths
from transformer_xl.data import batches, tokenizing
from transformer_xl.data_utils import Corpus
from transformer_xl.system.errors import UserError
from transformer_xl.vocabulary import Vocabulary, choose_cutoffs

TEXT = "".join(f"{line}\n" for line in sentences(200))


@pytest.fixture
def book(tmp_path):
    return write_files(tmp_path, {"book.txt": TEXT}) / "book.txt"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no text files"),
        ({"valid.txt": "a", "test.txt": "a"}, "no train split"),
        (
            {"train.txt": "a", "valid.txt": " \n\n", "test.txt": "a"},
            r"valid split is empty.*valid\.txt",
        ),
        ({"a.txt": ""}, "corpus is empty"),
        ({"a.txt": "two words"}, "too few to split"),
        ({"README.md": "a", ".b.txt": "b"}, "left out: a hidden file; left out: a README"),
    ],
)
def test_empty_and_missing_splits_are_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        open_corpus(write_files(tmp_path, files))
    assert not (tmp_path / "corpus-info.json").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset": "wt2"}, "use --dataset=custom"),
        ({"dataset": "wt2", "tokenizer": "bpe"}, "need --dataset=custom"),
        ({"dataset": "wt2", "documents": "lines"}, "need --dataset=custom"),
        ({"files": "*.py"}, "not among --files"),
        ({"tokenizer": "char", "min_count": 2}, "--min_count is for words"),
        ({"tokenizer": "bpe", "max_vocab": 100}, "at least 256"),
        ({"max_vocab": 2**30}, "--max_vocab must be at most"),
        ({"encoding": "base64"}, "not a text encoding"),
        ({"cutoffs": "10,5"}, "--cutoffs must be whole numbers that rise"),
        ({"cutoffs": "5,5000"}, "within the vocabulary of"),
        ({"vocabulary": "nowhere"}, "nowhere does not exist"),
        ({"eval_batch_size": 0, "batch_chunk": 3}, "does not divide"),
        ({"corpus_info_path": "nowhere.json"}, "is not a file"),
    ],
)
def test_impossible_flags_get_a_message(book, capsys, flags, message):
    assert prepare(book, **flags) == 1
    assert message in capsys.readouterr().err


def test_rare_words_become_unknown(tmp_path):
    folder = write_splits(tmp_path, "c a a a b b\n")
    assert Prepared(folder, dataset="custom").vocabulary.tokens == ["<eos>", "<unk>", "a", "b", "c"]
    assert Prepared(folder, min_count=2).vocabulary.tokens == ["<eos>", "<unk>", "a", "b"]
    prepared = Prepared(folder, max_vocab=3)
    assert " ".join(prepared.tokens("train")) == "<unk> a a a <unk> <unk> <eos>"
    assert "train: 7 tokens, 3 unknown" in prepared.log


def test_a_text_that_is_mostly_unknown_is_refused(tmp_path):
    files = {"a.txt": joined(prose(99)), "list.txt": "<unk>\nba\nzebra\n"}
    book = write_files(tmp_path, files) / "a.txt"
    for flags in ({"vocabulary": tmp_path / "list.txt"}, {"max_vocab": 9}, {"min_count": 99}):
        assert re.search(r"lacks \d+% of the training text", refusal(book, **flags))
    model = {"model": Vocabulary.open(tmp_path / "list.txt")}
    with pytest.raises(UserError, match="--add_words"):
        open_corpus(book, **model, fine_tuning=True)
    assert open_corpus(book, **model, fine_tuning=True, add_words=True).info.vocab_size > 150


def test_the_order_of_words_shows_no_passage(tmp_path):
    secret = "my password is hidden under yellow flowerpot seven"
    folder = write_splits(tmp_path, f"{TEXT}{secret}\n")
    assert Prepared(folder, dataset="custom").vocabulary.tokens[-8:] == sorted(secret.split())


@pytest.mark.parametrize("flags", [{}, {"dataset": "wt103"}, {"dataset": "custom"}], ids=str)
@pytest.mark.parametrize(
    "line", ["Well, the well-known dog saw the quick brown fox.", "Bar ( Pos_1/4 : P_60 # , )"]
)
def test_words_are_cut_and_spaced_as_in_their_corpus(tmp_path, line, flags):
    prepared = Prepared(write_splits(tmp_path, f"{line}\n" * 9), **flags)
    ids = prepared.vocabulary.lookup(line)
    assert [prepared.vocabulary.tokens[id] for id in ids] == line.split()
    assert decode(prepared.vocabulary, ids) == line
    assert prepared.vocabulary.public_order == ("as custom" in prepared.log)


def test_wikitext_in_three_files_gets_the_originals_ids(tmp_path):
    prepared = Prepared(write_miniature("wt103", tmp_path))
    assert "as wt103" in prepared.log and prepared.vocabulary.style == "wikitext"
    assert prepared.tokens("train").count("<eos>") == 400 and prepared.vocabulary.unk_id != 1


def test_too_many_different_words_are_refused(book, monkeypatch):
    monkeypatch.setattr(tokenizing, "MAX_VOCABULARY", 10)
    with pytest.raises(UserError, match="over 10 different words"):
        open_corpus(book)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("shakespeare.txt", {"tokenizer": "bpe", "max_vocab": 1000}),
        ("sanguo-yanyi.utf8.txt", {"tokenizer": "char"}),
        ("don-quijote.latin1.txt", {"tokenizer": "char", "encoding": "latin-1"}),
        ("enwik-piece.xml", {"tokenizer": "byte"}),
        ("text8-head.txt", {"tokenizer": "bpe"}),
    ],
)
@pytest.mark.slow
def test_real_text_survives_preparation(tmp_path, name, flags):
    (tmp_path / name).symlink_to(shared(f"corpora/other/{name}"))
    text = (tmp_path / name).read_bytes().decode(flags.get("encoding", "utf-8"))
    corpus = open_corpus(tmp_path / name, **flags)
    splits = [text_of(corpus, split) for split in SPLITS]
    assert collections.Counter("".join(splits)) == collections.Counter(text)
    assert all(text.find(split[:300]) >= 0 and len(split) > 2500 for split in splits)
    assert 0.9 < len(splits[0]) / len(text) < 0.98
    assert sum(map(corpus.text_bytes, SPLITS)) == len(text.encode())


def test_subwords_do_not_depend_on_how_the_text_was_cut(tmp_path):
    corpus = open_corpus(write_splits(tmp_path, TEXT.replace("\n", " \n\n  ") * 5), tokenizer="bpe")
    text = (tmp_path / "test.txt").read_text(encoding="utf-8")
    assert ids_of(corpus, "test") == encode(corpus.vocabulary(), text)


def test_text_without_spaces_gets_a_hint(tmp_path, capsys):
    lines = ["".join(chr(0x4E00 + line * 7 + n) for n in range(12)) for line in range(50)]
    assert prepare(write_splits(tmp_path / "zh", "\n".join(lines)), dataset="custom") == 0
    assert "--tokenizer=char or --tokenizer=bpe suits it" in capsys.readouterr().err
    assert prepare(write_splits(tmp_path / "en", TEXT), dataset="custom") == 0
    assert "suits it" not in capsys.readouterr().err


def test_cutoffs_follow_the_counts():
    counts = 10**7 // np.arange(1, 100_001)
    cutoffs = choose_cutoffs(counts)
    assert (cutoffs[0], cutoffs[-1]) == (0, len(counts))
    assert counts[: cutoffs[1]].sum() / counts.sum() == pytest.approx(0.85, abs=0.01)
    assert choose_cutoffs(counts[:300]) == choose_cutoffs(np.ones(50_000)) == ()


def test_the_users_cutoffs_win(tmp_path):
    folder = write_splits(tmp_path / "corpus", TEXT)
    assert prepare(folder, dataset="custom", cutoffs="4,8") == 0
    size = open_corpus(folder).info.vocab_size
    assert open_corpus(folder).info.cutoffs == (0, 4, 8, size)
    assert open_corpus(folder, cutoffs=(0,)).info.cutoffs == ()

    edited = json.dumps(
        {"vocab_size": size, "cutoffs": [0, 6, size], "dataset": "custom"}, indent=1
    )
    (folder / "corpus-info.json").write_text(edited)
    assert prepare(folder, tgt_len=5) == 0
    assert (folder / "corpus-info.json").read_text() == edited

    given = tmp_path / "given.json"
    given.write_text(edited.replace("6,", "7,"))
    paths = DataPaths(str(folder / "tfrecords"), corpus_info_path=str(given))
    assert Corpus.open(paths, CorpusConfig()).info.cutoffs == (0, 7, size)

    write_splits(folder, TEXT + "new\n")
    assert open_corpus(folder).info.cutoffs == (0, 6, size + 1)
    with pytest.raises(UserError, match=rf"given\.json has a vocabulary of {size}"):
        Corpus.open(paths, CorpusConfig())


def test_edited_text_never_gives_stale_ids(tmp_path):
    folder = write_splits(tmp_path, "a a b c\n")
    assert rows_of(open_corpus(folder).records("test", 1, 9)).tolist() == [[2, 2, 3, 4, 0]]
    status = (folder / "train.txt").stat()
    (folder / "train.txt").write_text("a b c c\n")  # With its old size and date.
    os.utime(folder / "train.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert rows_of(open_corpus(folder).records("test", 1, 9)).tolist() == [[3, 3, 4, 2, 0]]


def test_settings_are_remembered_and_nothing_is_made_twice(book, capsys):
    assert prepare(book, tokenizer="char", eval_batch_size=2, tgt_len=8) == 0
    capsys.readouterr()
    book.touch()
    for flags in ({}, {"tokenizer": "char"}, {"dataset": "custom"}):
        corpus = open_corpus(book, **flags)
        assert corpus.info.vocab_size == len(set(TEXT)) + 1
    assert "Preparing" not in capsys.readouterr().err
    assert open_corpus(book, tokenizer="byte").info.vocab_size == 256


def test_a_failed_preparation_keeps_the_one_before(book):
    open_corpus(book).records("test", 1, 8)
    before = snapshot(book.parent)
    with pytest.raises(UserError, match="--encoding=ascii"):
        open_corpus(book, encoding="ascii")
    assert snapshot(book.parent) == before


@pytest.mark.slow
@pytest.mark.parametrize("renames", [0, 3, 4, 5, 6, 7, 8, 9])
def test_a_killed_preparation_leaves_nothing_that_looks_complete(tmp_path, renames):
    script = """
import itertools, os, signal, sys
from transformer_xl.main import run
count = itertools.count()
def die(event, _):
    if event == "os.rename" and next(count) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(die)
run(["prepare", "--eval_batch_size=1", "--tgt_len=9", "--data_dir", sys.argv[2]])
"""
    assert (
        prepare(write_splits(tmp_path, "a a b\n"), dataset="custom", eval_batch_size=1, tgt_len=9)
        == 0
    )
    write_splits(tmp_path, "d c b b\n")
    killed = subprocess.run([sys.executable, "-c", script, str(renames), tmp_path])
    assert killed.returncode == -signal.SIGKILL
    corpus = open_corpus(tmp_path)
    assert decode(corpus.vocabulary(), rows_of(corpus.records("test", 1, 9))[0]) == "d c b b\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("corpus-info.json", "{oops", "is not valid JSON.*run `prepare`"),
        ("corpus-info.json", '{"vocab_size": "9"}', 'needs "vocab_size"'),
        ("tfrecords/record_info-test.bsz-1.tlen-8.json", "[]", 'needs "filenames".*Delete it'),
        ("txl-prepared/tokens-*/manifest.json", '{"version": 99}', "has format version 99"),
        ("txl-prepared/tokens-*/manifest.json", '{"version": 2}', "is damaged. Delete"),
        ("txl-prepared/default.json", '{"version": 99}', "has format version 99"),
        ("txl-prepared/indexes/test.bsz-1.tlen-8.json", '{"version": 99}', "has format version 99"),
    ],
)
def test_a_broken_or_newer_file_is_named(tmp_path, name, content, message):
    assert prepare(write_splits(tmp_path, TEXT), eval_batch_size=1, tgt_len=8) == 0
    [path] = tmp_path.glob(name)
    path.write_text(content)
    with pytest.raises(UserError, match=f"{path} {message}"):
        open_corpus(tmp_path).records("test", 1, 8)


def test_raw_text_is_prepared_with_a_models_vocabulary(tmp_path):
    trained_on = open_corpus(write_miniature("wt103", tmp_path / "wikitext-103"), cutoffs=(5,))
    model = tmp_path / "model"
    trained_on.vocabulary().save(model)
    folder = write_splits(tmp_path / "raw", "The cat sees a well-known zebra, and waits.\r\n")
    assert prepare(folder, vocabulary=model, eval_batch_size=1) == 0
    corpus = open_corpus(folder)
    expected = "The cat sees a well @-@ known <unk> , and waits . <eos>"
    assert " ".join(tokens_of(corpus, "train")) == expected
    assert corpus.prepared.splits["train"].unknown == 1
    assert corpus.info.cutoffs == trained_on.info.cutoffs

    model.rename(tmp_path / "moved")
    write_splits(folder, "A dog.\n")
    assert open_corpus(folder).vocabulary().fingerprint == trained_on.vocabulary().fingerprint
    assert len(open_corpus(folder, vocabulary="").vocabulary()) == 4


@pytest.mark.parametrize("tokenizer", ["word", "byte"])
@pytest.mark.slow
def test_one_long_line_takes_no_more_memory(tmp_path, monkeypatch, tokenizer):
    def peak(name, content):
        write_splits(tmp_path / name, content, "a\n", "b\n")
        tracemalloc.start()
        try:
            open_corpus(tmp_path / name, tokenizer=tokenizer)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(batches, "_IDS_AT_ONCE", 2**16)
    assert peak("long", "ab cd e " * 400_000) < peak("short", "ab cd e " * 100_000) + 1_000_000


def test_an_overlong_word_is_refused_with_the_way_out(tmp_path):
    folder = write_splits(tmp_path, "語" * 70_000, "a", "b")
    assert "--tokenizer=char" in refusal(folder, dataset="custom")
    assert len(Prepared(folder, tokenizer="char").ids["train"]) == 70_000
