"""The measure of overlap between held-out text and training text."""

import random

import pytest
from corpora import Prepared, Splits, as_model, open_corpus, write_files, write_splits
from hypothesis import given, settings
from hypothesis import strategies as st
from miniatures import joined, long_prose, prose, write_miniature

from transformer_xl.data.corpus_log import overlap_sentence
from transformer_xl.data.overlap import measure_overlap, measure_overlap_of_units
from transformer_xl.data.shingles import SHINGLE_BYTES
from transformer_xl.tokenization.special_tokens import DOCUMENT_END_CHAR

BOOK = long_prose(1500)
NEW = long_prose(200, seed=1)


def overlap(held_out, train, held_out_bytes=0):
    """A large `held_out_bytes` gets the sample that so much text would get."""
    return measure_overlap({"valid": [held_out]}, held_out_bytes, [train])["valid"]


def slow_overlap(held_out, train):
    """Applies the definition to ASCII text of at least one shingle."""
    held_out, train = ("".join(text.lower().split()) for text in (held_out, train))
    covered = set()
    for start in range(len(held_out) - SHINGLE_BYTES + 1):
        if held_out[start : start + SHINGLE_BYTES] in train:
            covered.update(range(start, start + SHINGLE_BYTES))
    return len(covered) / len(held_out)


PARTS = st.lists(st.sampled_from([*prose(6, seed=2), "A", " \n"]), max_size=12).map("".join)


@settings(max_examples=50)
@given(PARTS, PARTS)
def test_without_sampling_the_measure_is_exactly_its_definition(held_out, train):
    held_out += NEW[0]
    assert overlap(held_out, train) == pytest.approx(slow_overlap(held_out, train), abs=1e-4)


@pytest.mark.parametrize("held_out_bytes", [10**6, 4 * 10**6])
@pytest.mark.parametrize("repeat_length", [SHINGLE_BYTES, 300])
def test_a_sample_finds_short_repeats_as_well_as_long_ones(held_out_bytes, repeat_length):
    train = "".join(joined(BOOK).split())
    draw = random.Random(0)
    starts = range(0, len(train) - repeat_length, repeat_length)
    held_out = "".join(
        train[start : start + repeat_length] + "".join(draw.choices("0123", k=2 * repeat_length))
        for start in starts
    )
    assert overlap(held_out, train, held_out_bytes) == pytest.approx(1 / 3, abs=0.04)


def test_each_unit_has_its_own_overlap():
    units = [BOOK[0], NEW[0], "", BOOK[1] + NEW[1]]
    expected = [1, 0, 0, slow_overlap(units[3], joined(BOOK[:9]))]
    measured = measure_overlap_of_units([DOCUMENT_END_CHAR.join(units)], 4, 0, [joined(BOOK[:9])])
    assert measured == pytest.approx(expected)


@pytest.mark.parametrize("first_letter", ["a", "а"], ids=["Latin", "Cyrillic"])
def test_white_space_and_letter_case_do_not_count(first_letter):
    alphabet = str.maketrans({chr(97 + n): chr(ord(first_letter) + n) for n in range(26)})
    train = joined(BOOK[:50]).translate(alphabet)
    assert overlap(train.upper().replace(" ", "\r\n\xa0"), train) == 1


def test_a_document_that_is_shorter_than_a_shingle_is_compared_whole():
    held_out = DOCUMENT_END_CHAR.join(["Emma\n", "Otto\n"])
    train = DOCUMENT_END_CHAR.join(["emma\n", "Ottokar\n"])
    assert overlap(held_out, train) == 0.5


def test_named_splits_are_measured_and_never_changed(tmp_path):
    files = {"train.txt": joined(BOOK), "valid.txt": joined(BOOK[:200] + NEW), "test.txt": NEW[0]}
    splits = Splits(tmp_path, files)
    assert [splits.text(split) for split in ("train", "valid", "test")] == list(files.values())
    assert splits.overlap == pytest.approx({"valid": 0.5, "test": 0}, abs=0.02)


def test_a_high_overlap_gets_a_warning(tmp_path):
    prepared = Prepared(write_splits(tmp_path, joined(BOOK)))
    assert "Warning: Of the valid split, 100% also occurs in the training text" in prepared.log


def test_a_model_records_the_overlap(tmp_path):
    corpus = open_corpus(write_splits(tmp_path, joined(BOOK), joined(BOOK[:9]), NEW[0]))
    assert corpus.settings()["overlap"] == {"valid": 1, "test": 0}


def test_a_standard_data_set_has_no_measured_overlap(tmp_path):
    corpus = open_corpus(write_miniature("wt2", tmp_path / "wikitext-2"))
    assert overlap_sentence(corpus.settings(), "valid") == ""


@pytest.fixture(params=["word", "char", "bpe"])
def parent(tmp_path, request):
    works = write_files(tmp_path / "works", {"train.txt": joined(BOOK), "valid.txt": NEW[0]})
    return as_model(open_corpus(works, tokenizer=request.param))


def fine_tuned(parent, folder, lines):
    return open_corpus(write_files(folder, {"play.txt": joined(lines)}), **parent, fine_tuning=True)


def test_fine_tuning_on_a_part_of_the_parents_text_shows_that_overlap(tmp_path, parent):
    record = fine_tuned(parent, tmp_path / "play", BOOK[300:700]).settings()
    assert record["overlap"]["valid"] == 0
    assert record["parent_overlap"]["valid"] > 0.95
    assert "also occurs in the parent model's training text" in overlap_sentence(record, "valid")


def test_fine_tuning_on_new_text_shows_no_overlap_with_the_parent(tmp_path, parent):
    assert fine_tuned(parent, tmp_path / "play", NEW).settings()["parent_overlap"]["valid"] == 0


def test_the_parents_text_is_enough_without_its_ids(tmp_path, parent):
    (tmp_path / "works/txl-prepared").rename(tmp_path / "gone")
    record = fine_tuned(parent, tmp_path / "play", BOOK[300:700]).settings()
    assert record["parent_overlap"]["valid"] > 0.95


def test_nothing_is_claimed_if_the_parents_corpus_is_gone(tmp_path, parent):
    (tmp_path / "works").rename(tmp_path / "gone")
    assert fine_tuned(parent, tmp_path / "play", BOOK[300:700]).settings()["parent_overlap"] == {}


def test_a_resume_keeps_the_overlap_with_the_parent(tmp_path, parent):
    corpus = fine_tuned(parent, tmp_path / "play", BOOK[300:700])
    assert open_corpus(tmp_path / "play", **as_model(corpus)).settings() == corpus.settings()
