"""A vocabulary knows how its corpus was written, and scored text is spelt the same way."""

import unicodedata

import numpy as np
import pytest
from corpora import open_corpus, write_files, write_splits

from transformer_xl.config.corpus_options import CorpusConfig
from transformer_xl.data_utils import file_ids
from transformer_xl.vocabulary import Vocabulary

FRENCH = "un été à la mer\n"


def saved_vocabulary(folder, text, tokenizer="byte"):
    open_corpus(write_splits(folder, text), tokenizer=tokenizer).vocabulary().save(
        folder / ".model"
    )
    return Vocabulary.load(folder / ".model")


def ids_for_eval(folder, text, vocabulary):
    path = write_files(folder, {"scored.txt": text}) / "scored.txt"
    return np.concatenate([ids for ids, _ in file_ids(path, vocabulary, CorpusConfig())]).tolist()


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_scored_line_ends_as_the_lines_of_the_corpus_did(tmp_path, tokenizer, line_end):
    vocabulary = saved_vocabulary(tmp_path, f"the{line_end}" * 9, tokenizer)
    assert vocabulary.line_end("\r\n") == vocabulary.line_end("\n") == line_end


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_eval_gives_a_file_the_crlf_of_the_corpus(tmp_path, line_end):
    vocabulary = saved_vocabulary(tmp_path / "corpus", "the\r\n" * 9)
    assert ids_for_eval(tmp_path, f"the{line_end}" * 3, vocabulary) == list(b"the\r\n" * 3)


@pytest.mark.parametrize("scored_form", ["NFC", "NFD"])
@pytest.mark.parametrize("corpus_form", ["NFC", "NFD"])
def test_eval_gives_a_file_the_normal_form_of_the_corpus(tmp_path, corpus_form, scored_form):
    in_corpus = unicodedata.normalize(corpus_form, FRENCH)
    vocabulary = saved_vocabulary(tmp_path / "corpus", in_corpus * 9)
    scored = unicodedata.normalize(scored_form, FRENCH)
    assert ids_for_eval(tmp_path, scored, vocabulary) == list(in_corpus.encode())


def test_a_corpus_that_mixes_normal_forms_leaves_scored_text_alone(tmp_path):
    decomposed = unicodedata.normalize("NFD", FRENCH)
    vocabulary = saved_vocabulary(tmp_path, (FRENCH + decomposed) * 9)
    assert vocabulary.with_own_normal_form(FRENCH + decomposed) == FRENCH + decomposed


@pytest.mark.parametrize(
    ("line", "has_spaces"),
    [
        (FRENCH, True),
        ("話說天下大勢，分久必合，合久必分。周末七國分爭，並入於秦。 Q\n", False),
        ("天下 大勢 分久 必 合\n", True),
    ],
)
def test_a_vocabulary_knows_whether_words_had_spaces_between_them(tmp_path, line, has_spaces):
    assert saved_vocabulary(tmp_path, line * 9).spaces_between_words is has_spaces


def test_a_vocabulary_knows_the_control_characters_of_its_corpus(tmp_path):
    assert saved_vocabulary(tmp_path, "a\tb\x85\n" * 9).controls == "\t\n\x85"
