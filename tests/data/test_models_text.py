"""A model and its text: what it holds out stays held out, whatever happens to the folder."""

import dataclasses
import functools
import shutil

import numpy as np
import pytest
import tiny
from corpora import (
    Prepared,
    all_ids,
    as_model,
    decode,
    ids_of,
    open_corpus,
    rows_of,
    snapshot,
    text_of,
    tokens_of,
    unpack_release,
    write_files,
    write_splits,
)
from miniatures import joined, prose
from support import report_rows, run_here

from transformer_xl.checkpoints.model_folder import ModelFolder
from transformer_xl.config.corpus_options import CorpusConfig, DataPaths
from transformer_xl.data_utils import file_ids, unsplit_text
from transformer_xl.system.errors import UserError
from transformer_xl.vocabulary import Vocabulary

TEXT, MORE = joined(prose(900)), joined(prose(900, seed=1))
UNFAIR = "can no longer be told from what it was trained on"


@pytest.fixture
def trained(tmp_path):
    """The folder, its corpus, and the model's record of it."""
    folder = write_files(tmp_path / "books", {"a.txt": TEXT, "b.txt": MORE})
    corpus = open_corpus(folder, tokenizer="byte")
    return folder, corpus, as_model(corpus)


def held_out(corpus):
    return all_ids(corpus)[1:]


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: (folder / "c.txt").write_text(joined(prose(900, seed=2))),
        lambda folder: (folder / "b.txt").unlink(),
        lambda folder: (folder / "b.txt").rename(folder / "valid.txt"),
        lambda folder: (folder / "a.txt").write_text(TEXT.replace(".", "!")),
    ],
    ids=["added", "removed", "moved to valid", "edited"],
)
def test_eval_scores_the_models_own_held_out_text_or_refuses(trained, change):
    folder, corpus, model = trained
    change(folder)
    Prepared(folder, tokenizer="byte")
    assert held_out(open_corpus(folder, **model, read_only=True)) == held_out(corpus)
    shutil.rmtree(folder / "txl-prepared")
    with pytest.raises(UserError, match=f"{UNFAIR}.*--input"):
        open_corpus(folder, **model, read_only=True)


@pytest.mark.slow
def test_the_commands_keep_to_that_text(tmp_path):
    folder = write_files(tmp_path / "books", {"a.txt": TEXT, "b.txt": MORE})
    run_here(*tiny.train_flags(folder, tmp_path / "m", tokenizer="char", train_steps=2))

    def evaluated():
        run_here(*tiny.eval_flags(folder, tmp_path / "m"))
        return report_rows(tmp_path / "m-eval.json")[-1]["data"]["eval_loss"]

    before = evaluated()
    (folder / "c.txt").write_text(joined(prose(900, seed=2)).replace("a", "ä"), encoding="utf-8")
    assert evaluated() == before
    flags = tiny.train_flags(folder, tmp_path / "n", warm_start_path=tmp_path / "m", train_steps=2)
    run_here(*flags)
    assert Vocabulary.load(tmp_path / "n").tokens == [*Vocabulary.load(tmp_path / "m").tokens, "ä"]


def test_eval_reads_an_edited_test_file_while_train_is_as_it_was(tmp_path):
    model = as_model(open_corpus(write_splits(tmp_path, TEXT, "a\n", "b\n"), tokenizer="byte"))
    write_splits(tmp_path, TEXT, "a\n", "new\n")
    assert text_of(open_corpus(tmp_path, **model, read_only=True), "test") == "new\n"
    write_splits(tmp_path, MORE, "a\n", TEXT)
    assert text_of(open_corpus(tmp_path, **model, read_only=True), "test") == "b\n"


def test_a_run_on_an_edited_text_holds_out_only_what_it_did(trained):
    folder, corpus, model = trained
    lines = text_of(corpus, "train").splitlines()
    write_files(
        folder, {"a.txt": TEXT.replace(lines[5], "mended."), "c.txt": joined(prose(999, 2))}
    )
    (folder / "b.txt").write_text(MORE.replace(lines[5], "mended."))
    resumed = open_corpus(folder, **model)
    assert (
        "mended." in text_of(resumed, "train")
        and resumed.tokens("train") > 1.5 * len(TEXT + MORE) - 9999
    )
    for split in ("valid", "test"):
        assert set(text_of(resumed, split).split("\n")) == set(text_of(corpus, split).split("\n"))
    assert open_corpus(folder, **as_model(resumed)).settings() == resumed.settings()

    write_files(folder, dict.fromkeys(["a.txt", "b.txt"], joined(prose(900, seed=3))))
    with pytest.raises(UserError, match=r"Too little of the text that this run held out"):
        open_corpus(folder, **model)


@pytest.mark.parametrize("split", ["valid", "test"])
def test_all_blocks_of_a_split_may_be_mended(tmp_path, split):
    rows = [" ".join(prose(4, seed=n)) for n in range(25)]
    flags = {"tokenizer": "byte", "documents": "lines"}
    corpus = open_corpus(write_files(tmp_path, {"a.txt": joined(rows)}), **flags)
    held = text_of(corpus, split).splitlines()
    write_files(tmp_path, {"a.txt": joined(f"x{row}" if row in held else row for row in rows)})
    resumed = open_corpus(tmp_path, **as_model(corpus))
    assert text_of(resumed, split) == joined(f"x{row}" for row in held)
    assert ids_of(resumed, "train") == ids_of(corpus, "train")


def test_a_run_that_held_out_single_lines_keeps_them(tmp_path):
    files = {"a.txt": TEXT, "sorted.txt": joined(sorted(TEXT.splitlines(), key=lambda x: x[::-1]))}
    corpus = open_corpus(write_files(tmp_path, files), tokenizer="byte")
    resumed = open_corpus(write_files(tmp_path, {"more.txt": MORE}), **as_model(corpus))
    before, after = (set(text_of(c, "valid").splitlines()) for c in (corpus, resumed))
    assert before == after and not after & set(text_of(resumed, "train").splitlines())


@pytest.mark.parametrize("split", ["valid", "test"])
@pytest.mark.parametrize("has_ids", [True, False])
def test_a_resume_takes_no_new_held_out_file(trained, split, has_ids):
    folder, _, model = trained
    write_files(folder, {f"{split}.txt": TEXT[:9999]})
    if not has_ids:
        shutil.rmtree(folder / "txl-prepared")
    with pytest.raises(UserError, match=f"{split}.txt would be a new {split} split"):
        open_corpus(folder, **model)


def test_a_resume_takes_a_new_test_file_if_nothing_was_cut_from_train(tmp_path):
    write_files(tmp_path, {"train.txt": TEXT, "valid.txt": "a\n"})
    model = as_model(open_corpus(tmp_path, tokenizer="byte"))
    write_files(tmp_path, {"test.txt": "new\n"})
    assert text_of(open_corpus(tmp_path, **model), "test") == "new\n"


@pytest.mark.slow
def test_a_moved_and_edited_text_does_not_pass_for_its_held_out_split(tmp_path):
    book = write_files(tmp_path, {"a.txt": TEXT}) / "a.txt"
    run_here(*tiny.train_flags(book, tmp_path / "m", tokenizer="char", train_steps=2))
    (moved := tmp_path / "b.txt").write_text(f"{TEXT}more\n")
    command = ["eval", f"--model_dir={tmp_path}/m", "--eval_split=valid"]
    assert "splits are unknown" in run_here(*command, f"--data_dir={moved}", status=1).stderr
    book.unlink()
    assert "no longer at" in run_here(*command, status=1).stderr
    assert "splits are unknown" in run_here(*command, f"--data_dir={moved}", status=1).stderr


def test_a_resume_on_another_text_is_refused(trained, tmp_path):
    other = write_files(tmp_path / "other", {"c.txt": TEXT})
    with pytest.raises(UserError, match=r"not the corpus that this run.*--warm_start_path"):
        open_corpus(other, **trained[2])
    assert open_corpus(other, **trained[2], fine_tuning=True).info == trained[1].info
    named = open_corpus(other, **trained[2], vocabulary=str(trained[1].prepared.folder))
    assert named.info == trained[1].info and named.tokens("train") < len(TEXT)


def test_only_another_text_without_named_splits_is_evaluated_whole(trained, tmp_path):
    folder, _, model = trained
    files = {"one.txt": TEXT, "moved/x.txt": TEXT, "moved/y.txt": MORE, "loose/x.txt": MORE}
    write_splits(write_files(tmp_path, files) / "named", TEXT)
    Prepared(tmp_path / "one.txt", tokenizer="byte")
    expected = {"books": True, "moved": True, "named": True, "one.txt": False, "loose": False}
    for name, answer in expected.items():
        paths = DataPaths(str(folder.with_name(name)))
        assert (unsplit_text(paths, CorpusConfig(), *model.values()) is None) == answer, name


def test_a_model_finds_its_ids_on_a_fresh_copy_but_lends_no_encoding(tmp_path):
    latin = f"café\n{TEXT}".encode("latin-1")
    write_files(tmp_path, {"a.txt": latin, "copy.txt": latin, "other.txt": f"été\n{MORE}"})
    trained = open_corpus(tmp_path / "a.txt", encoding="latin-1", tokenizer="bpe", max_vocab=280)
    model = as_model(trained)
    copy = open_corpus(tmp_path / "copy.txt", **model, tokenizer="bpe", max_vocab=280)
    assert all_ids(copy) == all_ids(trained) and copy.settings()["max_vocab"] == 280
    other = open_corpus(tmp_path / "other.txt", **model, fine_tuning=True)
    assert "été\n" in "".join(map(functools.partial(decode, trained.vocabulary()), all_ids(other)))
    assert open_corpus(tmp_path / "other.txt").vocabulary().kind == "word"
    for flag in ({"tokenizer": "char"}, {"max_vocab": 300}):
        with pytest.raises(UserError, match="The model fixes the tokens"):
            open_corpus(tmp_path / "a.txt", **model, **flag)


def test_new_words_come_after_the_old(tmp_path):
    old = Vocabulary.from_words(["<eos>", "<unk>", "@-@", ".", "a"], cutoffs=(0, 2, 5))
    folder = write_splits(tmp_path, "rare a yak. A zebra-yak zebra yak\n", "a gnu yak\n")
    flags = {"add_words": True, "min_count": 2}
    corpus = open_corpus(folder, model=old, fine_tuning=True, **flags)
    assert corpus.vocabulary().tokens == [*old.tokens, "yak", "zebra"]
    assert corpus.info.cutoffs == (0, 2, 7)
    assert tokens_of(corpus, "valid") == ["a", "<unk>", "yak", "<eos>"]
    for again in ({}, flags):  # A resume.
        assert open_corpus(folder, **as_model(corpus), **again).settings() == corpus.settings()
    with pytest.raises(UserError, match="needs a model of words"):
        open_corpus(folder, model=dataclasses.replace(old, kind="char"), fine_tuning=True, **flags)


def test_fine_tuning_adds_new_characters_and_the_mark(tmp_path):
    model = as_model(open_corpus(write_splits(tmp_path / "a", TEXT), tokenizer="char"))
    poems = {f"{n}.txt": f"ÉTÉ\t{line}\r\n" for n, line in enumerate(prose(40))}
    folder, old = write_files(tmp_path / "poems", poems), model["model"]
    grown = open_corpus(folder, **model, fine_tuning=True)
    new = grown.vocabulary()
    assert new.tokens == [*old.tokens, "<end of document>", "\t", "T", "É"] and "\t" in new.controls
    assert new.unk_id not in ids_of(grown, "train")
    assert sum(ids.count(new.document_end_id) for ids in all_ids(grown)) == 40
    assert open_corpus(folder, **model, read_only=True).vocabulary().tokens == old.tokens


@pytest.mark.parametrize("kind", ["word", "char", "bpe"])
def test_all_of_a_file_is_read_and_nothing_written(tmp_path, kind):
    book = write_files(tmp_path, {"book.txt": TEXT * 2}) / "book.txt"
    vocabulary = open_corpus(book, tokenizer=kind, read_only=True).vocabulary()
    ids, sizes = zip(*file_ids(book, vocabulary, CorpusConfig()), strict=True)
    assert np.array_equal(np.concatenate(ids), vocabulary.lookup(TEXT * 2))
    assert sum(sizes) == book.stat().st_size and list(tmp_path.iterdir()) == [book]


def test_a_model_of_documents_reads_new_text_as_documents(tmp_path):
    lines = prose(50)
    folder = write_splits(tmp_path / "lines", joined(lines))
    vocabulary = open_corpus(folder, tokenizer="bpe", documents="lines").vocabulary()
    other = write_files(tmp_path / "other", {"a.txt": joined(lines[:2]), "b.txt": lines[2]})
    ids, sizes = zip(*file_ids(other, vocabulary, CorpusConfig()), strict=True)
    expected = [[*vocabulary.lookup(f"{line}\n"), vocabulary.document_end_id] for line in lines[:3]]
    assert np.array_equal(np.concatenate(ids), np.concatenate(expected))
    assert sum(sizes) == len(joined(lines[:3]))


RELEASED = {  # The model, its text, and its ids.
    "8ffd9e1/word": ("word.txt", "word.txt.prepared/txl-prepared/tokens"),
    "8ffd9e1/char": ("char.txt", "char.txt.prepared/txl-prepared/tokens"),
    "db31764/word": ("wiki.txt", "wiki.txt.prepared/txl-prepared/tokens"),
    "db31764/table": ("lines.csv", "lines.csv.prepared/txl-prepared/tokens"),
    "db31764/auto": ("books", "books/txl-prepared/tokens"),
    "db31764/char": ("books", "books/txl-prepared/tokens-26a0d424ed22"),
}


def released(name, tmp_path):
    release, model = name.split("/")
    folder = ModelFolder(unpack_release(release, tmp_path) / model)
    text, ids = (tmp_path / path for path in RELEASED[name])
    stored = [np.fromfile(ids / f"{s}-000.ids", "<i4").tolist() for s in ("train", "valid", "test")]
    recorded = folder.description().corpus["settings"] | {"path": str(text)}
    return text, stored, {"model": folder.vocabulary(), "recorded": recorded}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_model_keeps_its_ids_and_a_new_run_gets_new_splits(tmp_path, name):
    text, stored, model = released(name, tmp_path)
    shape = (2 if "table" in name else 4), 16
    before = rows_of(open_corpus(text, 2, **model).records("train", *shape))
    new = Prepared(text, train_batch_size=shape[0], tgt_len=16, tokenizer=model["model"].kind)
    assert new.ids["test"] != stored[2]
    corpus = open_corpus(text, 2, **model)
    assert all_ids(corpus) == stored
    assert np.array_equal(rows_of(corpus.records("train", *shape)), before)


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_models_deleted_ids_come_back_exactly_or_not_at_all(tmp_path, name):
    text, stored, model = released(name, tmp_path)
    shutil.rmtree((tmp_path / RELEASED[name][1]).parent)
    if name.startswith("8ffd9e1"):  # It recorded nothing by which to check them.
        with pytest.raises(UserError, match=f"{UNFAIR}.*--warm_start_path"):
            open_corpus(text, **model)
        return
    assert all_ids(open_corpus(text, **model, read_only=True)) == stored
    assert all_ids(open_corpus(text, **model)) == stored


def test_a_released_run_goes_on_while_its_held_out_text_is_unseen(tmp_path):
    text, stored, model = released("db31764/char", tmp_path)
    (text / "part0.txt").write_bytes((text / "part0.txt").read_bytes().replace(b"e", b"a", 1))
    train, *others = all_ids(open_corpus(text, **model))
    assert train != stored[0] and others == stored[1:]
    with sorted(text.glob("part*.txt"))[-1].open("a") as last:
        last.write("and the tale goes on\n" * 20)
    assert all_ids(open_corpus(text, **model))[2] != stored[2]
    (text / "part1.txt").unlink()
    with pytest.raises(UserError, match=UNFAIR):
        open_corpus(text, **model)
    assert all_ids(open_corpus(text, **model, read_only=True)) == stored


@pytest.mark.parametrize("name", ["db31764/word", "db31764/char"])
def test_a_released_run_goes_on_if_its_text_has_grown_and_its_ids_are_gone(tmp_path, name):
    text, stored, model = released(name, tmp_path)
    shutil.rmtree((tmp_path / RELEASED[name][1]).parent)
    last = max(text.glob("part*.txt")) if text.is_dir() else text
    last.write_bytes(last.read_bytes() + b"and the tale goes on\n" * 20)
    train = ids_of(open_corpus(text, **model), "train")
    assert len(train) > len(stored[0]) and train[: len(stored[0]) - 1] == stored[0][:-1]


def test_a_released_run_holds_out_the_end_of_an_edited_copy_too(tmp_path):
    text, stored, model = released("db31764/word", tmp_path)
    (copy := tmp_path / "copy.txt").write_bytes(text.read_bytes() + b"the end\n")
    corpus = open_corpus(copy, **model, vocabulary=str(tmp_path / "word"))
    assert ids_of(corpus, "valid")[:50] == stored[1][2:52]  # The cut has moved on a little.


def test_stored_ids_serve_when_the_text_is_gone(trained):
    folder, corpus, model = trained
    for path in folder.glob("*.txt"):
        path.unlink()
    before = snapshot(folder)
    assert all_ids(open_corpus(folder, **model)) == all_ids(corpus)
    assert all_ids(open_corpus(folder, tokenizer="byte")) == all_ids(corpus)
    assert snapshot(folder) == before
