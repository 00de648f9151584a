"""The tokens that auto chooses, and which corpora get auto at all."""

import random

import pytest
from corpora import Prepared, copy_reference, open_corpus, prepare, write_files, write_splits
from miniatures import joined, prose, sentences, write_miniature
from table_files import as_json_lines

from transformer_xl.config.auto_tokens import choose_tokens
from transformer_xl.config.corpus_options import CorpusConfig, DataPaths
from transformer_xl.data_utils import is_own_text

PROSE = joined(prose(900))


def lines_of_symbols(symbols, count=300):
    draw = random.Random(0)
    return joined(" ".join(draw.choices(symbols, k=20)) for _ in range(count))


MUSIC = ["Bar", *(f"Pos_{n}/16" for n in range(16)), *(f"Pitch_{n}" for n in range(40, 90))]
SYMBOLS = {
    "ids from 0 to 299": lines_of_symbols([str(id) for id in range(300)]),
    "ids of a large vocabulary": lines_of_symbols([str(7 * id) for id in range(5000)]),
    "music events": lines_of_symbols(MUSIC),
    "codons": lines_of_symbols([a + b + c for a in "ACGT" for b in "ACGT" for c in "ACGT"]),
}
NOT_SYMBOLS = {
    "prose": PROSE,
    "prose of few words": joined(sentences(900)),
    "DNA": lines_of_symbols("ACGT").replace(" ", ""),
    "numbers that never recur": joined(str(7919 * n % 100_003) for n in range(5000)),
}


def flags_for(path, **given):
    return choose_tokens({"data_dir": str(path), **given})[0]


@pytest.mark.parametrize("name", SYMBOLS)
def test_a_text_of_symbols_gets_a_token_for_each_and_no_others(tmp_path, name):
    write_files(tmp_path, {"a.txt": SYMBOLS[name]})
    tokens = open_corpus(tmp_path, **flags_for(tmp_path)).vocabulary().tokens
    assert set(tokens[2:]) <= set(SYMBOLS[name].split())


@pytest.mark.parametrize("name", NOT_SYMBOLS)
def test_any_other_text_gets_subwords(tmp_path, name):
    assert flags_for(write_files(tmp_path, {"a.txt": NOT_SYMBOLS[name]}))["tokenizer"] == "bpe"


def test_token_ids_need_no_tokenizer(tmp_path):
    write_files(tmp_path, {"a.jsonl": as_json_lines([[n, 299] * 20 for n in range(200)])})
    flags, tokens = choose_tokens({"data_dir": str(tmp_path)})
    assert flags == {}
    assert tokens.vocab_size == 300


@pytest.mark.parametrize("tokenizer", ["word", "char", "byte", "bpe"])
def test_the_estimate_of_the_training_tokens_is_close(tmp_path, tokenizer):
    given = {"tokenizer": tokenizer}
    flags, tokens = choose_tokens(
        {"data_dir": str(write_files(tmp_path, {"a.txt": PROSE})), **given}
    )
    assert tokens.count == pytest.approx(
        open_corpus(tmp_path, **flags | given).tokens("train"), rel=0.1
    )


def test_choosing_writes_nothing(tmp_path):
    flags_for(write_files(tmp_path, {"a.txt": PROSE}))
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


def test_prepare_with_auto_makes_the_ids_that_auto_would(tmp_path):
    flags = flags_for(write_files(tmp_path, {"a.txt": PROSE}))
    prepared = Prepared(tmp_path, preset="auto")
    assert flags_for(tmp_path) == flags
    assert open_corpus(tmp_path, **flags).prepared.folder == prepared.folder


def test_tokens_that_the_user_named_to_prepare_are_kept(tmp_path):
    write_files(tmp_path, {"a.txt": PROSE})
    assert prepare(tmp_path, tokenizer="char") == prepare(tmp_path) == 0
    assert open_corpus(tmp_path, **flags_for(tmp_path)).vocabulary().kind == "char"


@pytest.mark.parametrize(
    "text",
    [PROSE, PROSE.replace(".", ""), SYMBOLS["music events"]],
    ids=["prose", "words", "music"],
)
def test_prepare_changes_neither_the_plan_nor_the_ids_of_a_later_train(tmp_path, text):
    def planned(folder):
        flags, tokens = choose_tokens({"data_dir": str(folder)})
        is_own = is_own_text(DataPaths(str(folder)), CorpusConfig())
        corpus = open_corpus(folder, **flags)
        return is_own, flags, tokens, corpus.info, corpus.settings()["train_ids"]

    prepared = write_splits(tmp_path / "prepared", text)
    assert prepare(prepared) == prepare(prepared) == 0
    alone = planned(write_splits(tmp_path / "alone", text))
    assert planned(prepared) == alone
    assert alone[0]


def test_a_run_without_auto_gets_the_nvidia_ids_that_prepare_made(tmp_path):
    assert prepare(write_miniature("wt103", tmp_path)) == 0
    assert open_corpus(tmp_path).info.dataset == "wt103"


@pytest.mark.parametrize("text", [PROSE, PROSE.replace(".", "")], ids=["prose", "words"])
def test_the_folder_of_records_in_nvidias_commands_is_no_own_text(tmp_path, text):
    assert prepare(write_splits(tmp_path, text)) == 0
    assert not is_own_text(DataPaths(str(tmp_path / "tfrecords")), CorpusConfig())


def test_a_data_set_that_its_folder_names_is_no_own_text(tmp_path):
    folder = write_miniature("wt2", tmp_path / "wikitext-2")
    assert not is_own_text(DataPaths(str(folder)), CorpusConfig())


def test_a_data_set_that_prepare_was_told_is_no_own_text(tmp_path):
    assert prepare(write_miniature("wt103", tmp_path), dataset="wt103") == 0
    assert not is_own_text(DataPaths(str(tmp_path)), CorpusConfig())


def test_records_without_their_text_are_no_own_text(tmp_path):
    records = copy_reference(tmp_path)
    for path in records.glob("*.txt"):
        path.unlink()
    assert not is_own_text(DataPaths(str(records)), CorpusConfig())


@pytest.mark.parametrize("dataset", ["enwik8", "text8"])
def test_the_data_sets_of_characters_keep_their_own_tokens(tmp_path, dataset):
    assert flags_for(write_miniature(dataset, tmp_path / dataset)) == {}
