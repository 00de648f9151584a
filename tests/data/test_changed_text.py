"""A model and its corpus: what it holds out stays held out, whatever happens to the folder."""

import dataclasses
import shutil

import numpy as np
import pytest
import tiny
from corpora import (
    HELD_OUT,
    Prepared,
    all_ids,
    as_model,
    ids_of,
    open_corpus,
    snapshot,
    text_of,
    tokens_of,
    write_files,
    write_splits,
)
from miniatures import joined, prose
from support import report_rows, run_here
from table_files import as_csv

from transformer_xl.config.corpus_options import CorpusConfig, DataPaths
from transformer_xl.data_utils import file_ids, unsplit_text
from transformer_xl.system.errors import UserError
from transformer_xl.vocabulary import Vocabulary

TEXT = joined(prose(900))
MORE = joined(prose(900, seed=1))
NEW = joined(prose(900, seed=2))
CANNOT_TELL = "splits are unknown, because its ids are gone"
ANOTHER_CORPUS = "not the corpus that this run was trained on.*--warm_start_path"
CHANGES = {
    "a file is added": lambda folder: write_files(folder, {"c.txt": NEW}),
    "a file is removed": lambda folder: (folder / "b.txt").unlink(),
    "a file becomes valid.txt": lambda folder: (folder / "b.txt").rename(folder / "valid.txt"),
    "a file is edited": lambda folder: write_files(folder, {"a.txt": TEXT.replace("ba ", "BE ")}),
    "a copy is added": lambda folder: write_files(
        folder, {"c.txt": TEXT.replace(".\n", ". ", 450)}
    ),
}


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "books", {"a.txt": TEXT, "b.txt": MORE})


@pytest.fixture
def corpus(folder):
    return open_corpus(folder, tokenizer="byte")


@pytest.fixture
def model(corpus):
    return as_model(corpus)


def held_out_ids(corpus):
    return [ids_of(corpus, split) for split in HELD_OUT]


def lines_of(corpus, *splits):
    return {line for split in splits for line in text_of(corpus, split).splitlines()}


# Evaluating.


@pytest.mark.parametrize("change", CHANGES)
def test_eval_scores_the_models_own_held_out_text(folder, corpus, model, change):
    CHANGES[change](folder)
    Prepared(folder, tokenizer="byte")
    assert held_out_ids(open_corpus(folder, **model, read_only=True)) == held_out_ids(corpus)


@pytest.mark.parametrize("change", CHANGES)
def test_eval_refuses_a_changed_text_once_the_ids_are_gone(folder, model, change):
    CHANGES[change](folder)
    shutil.rmtree(folder / "txl-prepared")
    with pytest.raises(UserError, match=f"{CANNOT_TELL}.*--input"):
        open_corpus(folder, **model, read_only=True)


def test_eval_refuses_flags_that_would_read_other_splits(folder, model):
    with pytest.raises(UserError, match="read with other flags"):
        open_corpus(folder, **model, read_only=True, documents="lines")


def test_eval_reads_an_edited_test_file_while_train_is_as_it_was(tmp_path):
    model = as_model(open_corpus(write_splits(tmp_path, TEXT, "a\n", "b\n"), tokenizer="byte"))
    write_splits(tmp_path, TEXT, "a\n", "new\n")
    assert text_of(open_corpus(tmp_path, **model, read_only=True), "test") == "new\n"


def test_eval_keeps_its_test_file_when_training_text_has_moved_there(tmp_path):
    model = as_model(open_corpus(write_splits(tmp_path, TEXT, "a\n", "b\n"), tokenizer="byte"))
    write_splits(tmp_path, MORE, "a\n", TEXT)
    assert text_of(open_corpus(tmp_path, **model, read_only=True), "test") == "b\n"


@pytest.mark.slow
def test_the_eval_command_gives_the_same_loss_after_a_file_is_added(tmp_path, folder):
    run_here(*tiny.train_flags(folder, tmp_path / "m", tokenizer="char", train_steps=2))

    def loss():
        run_here(*tiny.eval_flags(folder, tmp_path / "m"))
        return report_rows(tmp_path / "m-eval.json")[-1]["data"]["eval_loss"]

    before = loss()
    write_files(folder, {"c.txt": NEW.replace("a", "ä")})
    assert loss() == before


@pytest.mark.slow
def test_a_moved_and_edited_text_does_not_pass_for_its_held_out_split(tmp_path):
    write_files(tmp_path, {"a.txt": TEXT, "b.txt": f"{TEXT}more\n"})
    run_here(*tiny.train_flags(tmp_path / "a.txt", tmp_path / "m", tokenizer="char", train_steps=2))
    flags = [f"--model_dir={tmp_path}/m", "--eval_split=valid", f"--data_dir={tmp_path}/b.txt"]
    assert "splits are unknown" in run_here("eval", *flags, status=1).stderr


@pytest.mark.parametrize(
    ("name", "is_scored_whole"),
    [("books", False), ("moved", False), ("named", False), ("one.txt", True), ("part", True)],
)
def test_only_another_text_without_named_splits_is_scored_whole(
    tmp_path, model, name, is_scored_whole
):
    files = {"one.txt": TEXT, "moved/x.txt": TEXT, "moved/y.txt": MORE, "part/x.txt": MORE}
    write_splits(write_files(tmp_path, files) / "named", TEXT)
    whole = unsplit_text(DataPaths(str(tmp_path / name)), CorpusConfig(), *model.values())
    assert whole == (tmp_path / name if is_scored_whole else None)


@pytest.mark.parametrize("kind", ["word", "char", "bpe"])
def test_eval_of_a_file_reads_all_of_it_and_writes_nothing(tmp_path, kind):
    book = write_files(tmp_path, {"book.txt": TEXT * 2}) / "book.txt"
    vocabulary = open_corpus(book, tokenizer=kind, read_only=True).vocabulary()
    ids, sizes = zip(*file_ids(book, vocabulary, CorpusConfig()), strict=True)
    assert np.array_equal(np.concatenate(ids), vocabulary.lookup(TEXT * 2))
    assert sum(sizes) == book.stat().st_size
    assert list(tmp_path.iterdir()) == [book]


def test_a_model_of_one_line_documents_reads_new_text_so_too(tmp_path):
    lines = prose(50)
    folder = write_splits(tmp_path / "lines", joined(lines))
    vocabulary = open_corpus(folder, tokenizer="bpe", documents="lines").vocabulary()
    other = write_files(tmp_path / "other", {"a.txt": joined(lines[:2]), "b.txt": lines[2]})
    ids = [ids for ids, _ in file_ids(other, vocabulary, CorpusConfig())]
    expected = [[*vocabulary.lookup(f"{line}\n"), vocabulary.document_end_id] for line in lines[:3]]
    assert np.array_equal(np.concatenate(ids), np.concatenate(expected))


# Resuming.


@pytest.mark.parametrize("change", CHANGES)
def test_a_resume_holds_out_exactly_what_the_run_did(folder, corpus, model, change):
    CHANGES[change](folder)
    assert held_out_ids(open_corpus(folder, **model)) == held_out_ids(corpus)


@pytest.mark.parametrize("change", CHANGES)
def test_a_resume_trains_on_none_of_its_held_out_text(folder, corpus, model, change):
    CHANGES[change](folder)
    train = " ".join(text_of(open_corpus(folder, **model), "train").split())
    assert not [line for line in lines_of(corpus, *HELD_OUT) if line in train]


@pytest.mark.parametrize(
    "flags",
    [{"tokenizer": "byte"}, {"tokenizer": "word", "max_vocab": 250}, {"documents": "lines"}],
    ids=str,
)
def test_a_resume_trains_on_all_the_old_training_text_and_all_the_new(folder, flags):
    corpus = open_corpus(folder, **flags)
    resumed = open_corpus(write_files(folder, {"c.txt": NEW}), **as_model(corpus))
    assert lines_of(corpus, "train") <= lines_of(resumed, "train")
    assert text_of(resumed, "train").count("\n") == text_of(corpus, "train").count("\n") + 900


def test_a_corpus_may_grow_again_and_again(folder, corpus, model):
    for seed in range(3, 6):
        write_files(folder, {f"{seed}.txt": joined(prose(3000, seed))})
        resumed = open_corpus(folder, **model)
        model = as_model(resumed)
    assert held_out_ids(resumed) == held_out_ids(corpus)
    assert not lines_of(resumed, "train") & lines_of(corpus, *HELD_OUT)


LONG_TITLES = as_csv([("title", "body"), *((line * 9, "new") for line in prose(900, seed=2))])


@pytest.mark.parametrize("added", [{"c.txt": NEW}, {"c.csv": LONG_TITLES}], ids=["text", "table"])
def test_a_resume_keeps_the_column_that_was_chosen_by_its_size(tmp_path, added):
    table = as_csv([("title", "body"), *enumerate(prose(900))])
    corpus = open_corpus(write_files(tmp_path, {"a.csv": table}), tokenizer="byte")
    resumed = open_corpus(write_files(tmp_path, added), **as_model(corpus))
    assert held_out_ids(resumed) == held_out_ids(corpus)
    assert lines_of(corpus, "train") < lines_of(resumed, "train")


def test_a_tiny_corpus_may_grow(tmp_path):
    corpus = open_corpus(write_files(tmp_path, {"a.txt": joined(prose(30))}), tokenizer="byte")
    resumed = open_corpus(write_files(tmp_path, {"b.txt": MORE}), **as_model(corpus))
    assert held_out_ids(resumed) == held_out_ids(corpus)


def test_a_second_resume_finds_the_ids_of_the_first(folder, model):
    resumed = open_corpus(write_files(folder, {"c.txt": NEW}), **model)
    assert open_corpus(folder, **as_model(resumed)).prepared.folder == resumed.prepared.folder


@pytest.mark.parametrize("names", [("a.txt", "c.txt"), ("train.txt", "train2.txt")])
def test_a_resume_adds_new_characters_after_the_old(tmp_path, names):
    held_out = {"valid.txt": MORE[:999]} if names[0] == "train.txt" else {}
    corpus = open_corpus(write_files(tmp_path, {names[0]: TEXT} | held_out), tokenizer="char")
    resumed = open_corpus(write_files(tmp_path, {names[1]: "mañana\n"}), **as_model(corpus))
    assert resumed.vocabulary().tokens == [*corpus.vocabulary().tokens, "ñ"]
    assert "mañana" in text_of(resumed, "train")


def test_a_new_held_out_file_is_neither_trained_on_nor_scored(folder, corpus, model):
    resumed = open_corpus(write_files(folder, {"valid.txt": NEW}), **model)
    assert all_ids(resumed) == all_ids(corpus)


def test_a_resume_takes_a_new_test_file_if_its_named_training_file_is_unchanged(tmp_path):
    write_files(tmp_path, {"train.txt": TEXT, "valid.txt": "a\n"})
    model = as_model(open_corpus(tmp_path, tokenizer="byte"))
    write_files(tmp_path, {"test.txt": "new\n"})
    assert text_of(open_corpus(tmp_path, **model), "test") == "new\n"


DAMAGED_GZIP = b"\x1f\x8b\x08\x00" + b"\xff" * 10**6
NAMED = {"train.txt": TEXT, "valid.txt": MORE[:2000], "test.txt": MORE[2000:4000]}
ADDED_TO_NAMED = {
    "an unnamed file": {"more.txt": NEW},
    "a second training file": {"train2.txt": NEW},
    "a second valid file": {"train2.txt": NEW, "valid2.txt": MORE[4000:]},
    "a longer valid file": {"train2.txt": NEW, "valid.txt": MORE},
    "another valid file and test file": {"more.txt": NEW, "valid.txt": "a\n", "test.txt": "b\n"},
    "a copy of the valid file": {"more.txt": NAMED["valid.txt"] + "\n" + NEW},
    "files that cannot be read": {"more.txt": NEW, "all.txt.gz": DAMAGED_GZIP},
}


@pytest.mark.parametrize("added", ADDED_TO_NAMED)
def test_text_added_to_named_splits_is_learnt_and_changes_nothing_held_out(tmp_path, added):
    corpus = open_corpus(write_files(tmp_path, NAMED), tokenizer="byte")
    resumed = open_corpus(write_files(tmp_path, ADDED_TO_NAMED[added]), **as_model(corpus))
    assert held_out_ids(resumed) == held_out_ids(corpus)
    assert lines_of(resumed, "train") >= {*TEXT.splitlines(), *NEW.splitlines()[1:]}
    assert not lines_of(resumed, "train") & set(MORE.splitlines()[:20])

    scored = open_corpus(tmp_path, **as_model(resumed), read_only=True)
    assert scored.prepared.folder == resumed.prepared.folder


def test_a_file_that_the_run_has_always_skipped_stays_skipped(tmp_path):
    corpus = open_corpus(write_files(tmp_path, NAMED | {"notes.txt": "to do\n"}), tokenizer="byte")
    assert open_corpus(tmp_path, **as_model(corpus)).prepared.folder == corpus.prepared.folder
    resumed = open_corpus(write_files(tmp_path, {"more.txt": NEW}), **as_model(corpus))
    assert lines_of(resumed, "train") == set((TEXT + NEW).splitlines())


@pytest.mark.parametrize(
    "added",
    [{"train.txt": NEW, "valid.txt": "a\n"}, {"new-train.txt": NEW * 20, "old-test.txt": "a\n"}],
    ids=["named splits", "doubtful names"],
)
def test_the_names_of_added_files_never_stop_a_resume(folder, corpus, model, added):
    resumed = open_corpus(write_files(folder, added), **model)
    assert held_out_ids(resumed) == held_out_ids(corpus)
    assert lines_of(resumed, "train") >= lines_of(corpus, "train") | set(NEW.splitlines())


def test_a_resume_stops_if_text_that_it_had_can_no_longer_be_read(folder, model):
    (write_files(folder, {"b.txt.gz": DAMAGED_GZIP}) / "b.txt").unlink()
    with pytest.raises(UserError, match=r"would be lost, in b\.txt\.gz"):
        open_corpus(folder, **model)


def test_a_resume_follows_a_corpus_that_has_moved_and_grown(tmp_path, corpus, model):
    moved = write_files(tmp_path / "moved", {"all.txt": TEXT + NEW + MORE})
    assert held_out_ids(open_corpus(moved, **model)) == held_out_ids(corpus)


@pytest.mark.parametrize("name", ["books", "other"])
def test_a_resume_on_another_text_is_refused(tmp_path, model, name):
    other = write_files(tmp_path / name, {"a.txt": NEW, "b.txt": "the end"})
    with pytest.raises(UserError, match=ANOTHER_CORPUS):
        open_corpus(other, **model)


def test_a_resume_on_a_part_of_the_text_elsewhere_is_refused(tmp_path, model):
    with pytest.raises(UserError, match=ANOTHER_CORPUS):
        open_corpus(write_files(tmp_path / "other", {"c.txt": TEXT}), **model)


def test_the_vocabulary_flag_lets_a_run_go_on_with_another_text(tmp_path, corpus, model):
    other = write_files(tmp_path / "other", {"c.txt": NEW})
    resumed = open_corpus(other, **model, vocabulary=str(corpus.prepared.folder))
    assert lines_of(resumed, "train", *HELD_OUT) == set(NEW.splitlines())


def test_a_resume_refuses_a_changed_text_once_the_ids_are_gone(folder, model):
    shutil.rmtree(write_files(folder, {"c.txt": NEW}) / "txl-prepared")
    with pytest.raises(UserError, match=f"{CANNOT_TELL}.*--warm_start_path"):
        open_corpus(folder, **model)


def test_a_model_makes_its_ids_again_from_a_fresh_copy_with_its_own_flags(tmp_path):
    latin = f"café\n{TEXT}".encode("latin-1")
    write_files(tmp_path, {"a.txt": latin, "copy.txt": latin})
    trained = open_corpus(tmp_path / "a.txt", encoding="latin-1", tokenizer="bpe", max_vocab=280)
    assert all_ids(open_corpus(tmp_path / "copy.txt", **as_model(trained))) == all_ids(trained)


def test_stored_ids_are_used_when_the_text_is_gone(folder, corpus, model):
    for path in folder.glob("*.txt"):
        path.unlink()
    before = snapshot(folder)
    assert all_ids(open_corpus(folder, **model)) == all_ids(corpus)
    assert all_ids(open_corpus(folder, tokenizer="byte")) == all_ids(corpus)
    assert snapshot(folder) == before


@pytest.mark.parametrize("flag", [{"tokenizer": "char"}, {"max_vocab": 300}], ids=str)
def test_a_flag_for_other_tokens_than_the_models_is_refused(folder, model, flag):
    with pytest.raises(UserError, match=r"The model has a vocabulary .* which fixes the tokens"):
        open_corpus(folder, **model, **flag)


# Fine-tuning.


def test_fine_tuning_does_not_take_the_encoding_of_the_parents_text(tmp_path):
    write_files(tmp_path, {"a.txt": f"café\n{TEXT}".encode("latin-1"), "b.txt": f"été\n{MORE}"})
    parent = as_model(open_corpus(tmp_path / "a.txt", encoding="latin-1", tokenizer="byte"))
    corpus = open_corpus(tmp_path / "b.txt", **parent, fine_tuning=True)
    assert "été" in lines_of(corpus, "train", *HELD_OUT)


WORDS = Vocabulary.from_words(["<eos>", "<unk>", "@-@", ".", "a"], cutoffs=(0, 2, 5))
ADD_WORDS = {"add_words": True, "min_count": 2}


@pytest.fixture
def with_new_words(tmp_path):
    folder = write_splits(tmp_path, "rare a yak. A zebra-yak zebra yak\n", "a gnu yak\n")
    return open_corpus(folder, model=WORDS, fine_tuning=True, **ADD_WORDS)


def test_add_words_puts_the_frequent_new_words_into_the_last_cluster(with_new_words):
    assert with_new_words.vocabulary().tokens == [*WORDS.tokens, "yak", "zebra"]
    assert with_new_words.info.cutoffs == (0, 2, 7)
    assert tokens_of(with_new_words, "valid") == ["a", "<unk>", "yak", "<eos>"]


@pytest.mark.parametrize("flags", [{}, ADD_WORDS], ids=str)
def test_a_resume_may_repeat_add_words(tmp_path, with_new_words, flags):
    resumed = open_corpus(tmp_path, **as_model(with_new_words), **flags)
    assert resumed.settings() == with_new_words.settings()


def test_add_words_needs_a_model_of_words(folder):
    characters = dataclasses.replace(WORDS, kind="char")
    with pytest.raises(UserError, match="needs a model of words"):
        open_corpus(folder, model=characters, fine_tuning=True, **ADD_WORDS)


@pytest.fixture
def poems_and_parent(tmp_path):
    poems = {f"{n}.txt": f"ÉTÉ\t{line}\r\n" for n, line in enumerate(prose(40))}
    parent = as_model(open_corpus(write_splits(tmp_path / "a", TEXT), tokenizer="char"))
    return write_files(tmp_path / "poems", poems), parent


def test_fine_tuning_adds_new_characters_and_the_end_of_document_token(poems_and_parent):
    poems, parent = poems_and_parent
    vocabulary = open_corpus(poems, **parent, fine_tuning=True).vocabulary()
    assert vocabulary.tokens == [*parent["model"].tokens, "<end of document>", "\t", "T", "É"]


def test_eval_adds_nothing_to_the_vocabulary(poems_and_parent):
    poems, parent = poems_and_parent
    assert (
        open_corpus(poems, **parent, read_only=True).vocabulary().tokens == parent["model"].tokens
    )
