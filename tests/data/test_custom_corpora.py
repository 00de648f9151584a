"""Preparing a user's own text: its tokenizers, its cutoffs, and what can go wrong."""

import collections
import json
import logging
import os
import random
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
from transformer_xl.data import id_files
from transformer_xl.data.corpus_info import choose_cutoffs
from transformer_xl.data_utils import Corpus
from transformer_xl.system.errors import UserError
from transformer_xl.tokenization import word_numbers
from transformer_xl.vocabulary import Vocabulary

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
        ({"README.md": "a", ".b.txt": "b"}, "only files that are hidden, a README"),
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


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ({"dataset": "custom"}, "c a a a b b <eos>"),
        ({"min_count": 2}, "<unk> a a a b b <eos>"),
        ({"max_vocab": 3}, "<unk> a a a <unk> <unk> <eos>"),
    ],
    ids=str,
)
def test_rare_words_become_unknown_and_are_counted(tmp_path, flags, tokens):
    prepared = Prepared(write_splits(tmp_path, "c a a a b b\n"), **flags)
    assert " ".join(prepared.tokens("train")) == tokens
    assert f"train: 7 tokens, {tokens.count('<unk>')} unknown" in prepared.log


def test_words_are_numbered_by_falling_count(tmp_path):
    prepared = Prepared(write_splits(tmp_path, "c a a a b b\n"), dataset="custom")
    assert prepared.vocabulary.tokens == ["<eos>", "<unk>", "a", "b", "c"]


@pytest.mark.parametrize("flags", [{"max_vocab": 9}, {"min_count": 99}], ids=str)
def test_limits_that_leave_most_of_the_text_unknown_are_refused(tmp_path, flags):
    write_files(tmp_path, {"a.txt": joined(prose(99))})
    assert re.search(r"lacks \d+% of the training text", refusal(tmp_path, **flags))


def test_fine_tuning_on_mostly_unknown_words_gets_advice_that_can_be_followed(tmp_path):
    write_files(tmp_path, {"a.txt": joined(prose(99))})
    flags = {"model": Vocabulary.from_words(["<unk>", "ba", "<eos>"]), "fine_tuning": True}
    with pytest.raises(UserError, match="--add_words"):
        open_corpus(tmp_path, **flags)
    assert open_corpus(tmp_path, **flags, add_words=True).info.vocab_size > 150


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
    assert prepared.vocabulary.public_order == ("as the data set" not in prepared.log)


def test_wikitext_in_three_files_gets_the_originals_ids(tmp_path):
    prepared = Prepared(write_miniature("wt103", tmp_path))
    assert "as the data set wt103" in prepared.log and prepared.vocabulary.style == "wikitext"
    assert prepared.tokens("train").count("<eos>") == 400 and prepared.vocabulary.unk_id != 1


def test_too_many_different_words_are_refused(book, monkeypatch):
    monkeypatch.setattr(word_numbers, "MAX_VOCABULARY", 10)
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


@pytest.fixture
def with_cutoffs(tmp_path):
    """A prepared corpus, and the size of its vocabulary."""
    folder = write_splits(tmp_path / "corpus", TEXT)
    return folder, len(Prepared(folder, dataset="custom", cutoffs="4,8").vocabulary)


def corpus_info(size, cutoff):
    return json.dumps(
        {"vocab_size": size, "cutoffs": [0, cutoff, size], "dataset": "custom"}, indent=1
    )


def test_later_commands_get_the_cutoffs_of_prepare_unless_they_give_their_own(with_cutoffs):
    folder, size = with_cutoffs
    assert open_corpus(folder).info.cutoffs == (0, 4, 8, size)
    assert open_corpus(folder, cutoffs=(0,)).info.cutoffs == ()


def test_prepare_leaves_edited_cutoffs_alone(with_cutoffs):
    folder, size = with_cutoffs
    write_files(folder, {"corpus-info.json": corpus_info(size, 6)})
    assert prepare(folder, tgt_len=5) == 0
    assert (folder / "corpus-info.json").read_text("utf-8") == corpus_info(size, 6)


def test_edited_cutoffs_follow_a_vocabulary_that_has_grown(with_cutoffs):
    folder, size = with_cutoffs
    write_files(write_splits(folder, TEXT + "new\n"), {"corpus-info.json": corpus_info(size, 6)})
    assert open_corpus(folder).info.cutoffs == (0, 6, size + 1)


def open_with_info(folder, content):
    given = write_files(folder.parent, {"given.json": content}) / "given.json"
    paths = DataPaths(str(folder / "tfrecords"), corpus_info_path=str(given))
    return Corpus.open(paths, CorpusConfig())


def test_the_cutoffs_of_corpus_info_path_win(with_cutoffs):
    folder, size = with_cutoffs
    assert open_with_info(folder, corpus_info(size, 7)).info.cutoffs == (0, 7, size)


def test_a_corpus_info_path_of_another_vocabulary_is_refused(with_cutoffs):
    folder, size = with_cutoffs
    with pytest.raises(UserError, match=rf"given\.json has a vocabulary of {size + 1}"):
        open_with_info(folder, corpus_info(size + 1, 7))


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

    monkeypatch.setattr(id_files, "_IDS_AT_ONCE", 2**16)
    assert peak("long", "ab cd e " * 400_000) < peak("short", "ab cd e " * 100_000) + 1_000_000


def test_an_overlong_word_is_refused_with_the_way_out(tmp_path):
    folder = write_splits(tmp_path, "語" * 70_000, "a", "b")
    assert "--tokenizer=char" in refusal(folder, dataset="custom")
    assert len(Prepared(folder, tokenizer="char").ids["train"]) == 70_000


def test_sequences_one_on_each_line_get_advice_that_can_be_followed(tmp_path):
    draw = random.Random(0)
    proteins = joined("".join(draw.choices("ACDEFGHIKLMNPQRSTVWY", k=60)) for _ in range(3000))
    write_files(tmp_path, {"proteins.txt": proteins})
    assert "--tokenizer=char" in Prepared(tmp_path).log
    assert "unknown (0.00%)" in Prepared(tmp_path, tokenizer="char").log


def test_min_count_teaches_the_unknown_word(tmp_path):
    write_files(tmp_path, {"a.txt": joined(f"she met name{n} today" for n in range(200))})
    prepared = Prepared(tmp_path, min_count=2)
    assert prepared.vocabulary.unk_id in prepared.ids["train"]


@pytest.mark.parametrize("tokenizer", ["word", "char", "byte", "bpe"])
def test_an_empty_file_gets_a_message(tmp_path, tokenizer):
    path = write_files(tmp_path, {"a.txt": ""}) / "a.txt"
    assert "is empty" in refusal(path, tokenizer=tokenizer)


def test_a_run_logs_three_lines_on_its_corpus(tmp_path, caplog):
    rows = joined(f"{n},{line}" for n, line in enumerate(prose(300)))
    write_files(tmp_path, {"posts.csv": f"id,body\n{rows}", "README.md": "Posts"})
    open_corpus(tmp_path, tokenizer="byte")
    caplog.clear()
    with caplog.at_level(logging.INFO, logger="transformer_xl"):
        open_corpus(tmp_path, tokenizer="byte")
    corpus, tokens, sample = caplog.messages
    assert re.match(
        "Corpus: 1 file, .* 300 documents from the column 'body'; 1 file skipped", corpus
    )
    assert re.match(r"Tokens: train [\d,]+, valid [\d,]+ \(0% overlap\), test", tokens)
    assert sample.removeprefix("A sample of the corpus: '")[:30] in rows
