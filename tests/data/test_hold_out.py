"""Held-out text is a fair sample that training never saw."""

import collections
import gzip
import itertools
import json
import random
import textwrap

import pytest
from corpora import HELD_OUT, Prepared, Splits, open_corpus, write_files
from hypothesis import given, settings
from hypothesis import strategies as st
from miniatures import joined, long_prose, prose
from table_files import as_json_lines

from transformer_xl.config.corpus_options import SPLITS
from transformer_xl.data import hold_out, overlap, shingles
from transformer_xl.system.errors import UserError

BOOK = prose(6000)
PLACE_IN_BOOK = {line: number for number, line in enumerate(BOOK)}


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    return Splits(tmp_path_factory.mktemp("book"), {"book.txt": joined(BOOK)})


# A fair sample.


def test_every_line_is_in_exactly_one_split(book):
    assert sorted(book.lines()) == sorted(BOOK)


@pytest.mark.parametrize("split", SPLITS)
def test_each_split_keeps_the_order_of_the_book(book, split):
    assert book.lines(split) == sorted(book.lines(split), key=PLACE_IN_BOOK.get)


def test_about_four_percent_are_held_out_from_all_over_the_book(book):
    held = [PLACE_IN_BOOK[line] for line in book.lines(*HELD_OUT)]
    assert 0.025 < len(held) / len(BOOK) < 0.06
    assert {3 * number // len(BOOK) for number in held} == {0, 1, 2}


def test_lines_are_held_out_in_blocks(book):
    held = {PLACE_IN_BOOK[line] for line in book.lines(*HELD_OUT)}
    block_count = sum(number - 1 not in held for number in held)
    assert len(held) / block_count > 12


@pytest.mark.parametrize("split", HELD_OUT)
def test_a_licence_at_the_end_is_not_what_validates(tmp_path, split):
    licence = [line.upper() for line in prose(600, seed=1)]
    lines = Splits(tmp_path, {"book.txt": joined(BOOK + licence)}).lines(split)
    assert sum(map(str.isupper, lines)) < 0.4 * len(lines)


def test_each_forum_of_a_sorted_table_is_held_out_in_proportion(tmp_path):
    forums = ["cars"] * 2700 + ["food"] * 2640 + ["zoos"] * 660
    rows = joined(f"{forum},{forum} {line}" for forum, line in zip(forums, BOOK, strict=True))
    held = Splits(tmp_path, {"posts.csv": f"forum,text\n{rows}"}).documents(*HELD_OUT)
    counts = collections.Counter(post.split()[0] for post in held)
    fractions = {forum: count / len(held) for forum, count in counts.items()}
    assert fractions == pytest.approx({"cars": 0.45, "food": 0.44, "zoos": 0.11}, abs=0.07)


def test_the_first_letters_of_a_sorted_list_are_spread_evenly(tmp_path):
    draw = random.Random(0)
    names = sorted({"".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(6000)})
    splits = Splits(tmp_path, {"names.txt": joined(names)})
    for some in (splits.documents("train")[:600], splits.documents(*HELD_OUT)):
        first_letters = collections.Counter(name[0] for name in some)
        assert len(first_letters) == 26
        assert max(first_letters.values()) < 0.08 * len(some)


@pytest.mark.parametrize(
    ("count", "most"), [(400, 0.12), (1000, 0.12), (2000, 0.085), (4000, 0.07)]
)
def test_a_small_text_holds_out_about_a_tenth_at_most(tmp_path, count, most):
    held = Splits(tmp_path, {"a.txt": joined(BOOK[:count])}).lines(*HELD_OUT)
    assert 0.03 < len(held) / count < most


@pytest.mark.parametrize("split", HELD_OUT)
def test_a_large_text_holds_out_no_more_than_the_maximum(tmp_path, monkeypatch, split):
    monkeypatch.setattr(hold_out, "_MAX_SIZE", 3000)
    monkeypatch.setattr(hold_out, "_MIN_SIZE", 100)
    splits = Splits(tmp_path, {"a.txt": joined(BOOK)}, documents="lines")
    assert 2900 < len("".join(splits.text(split).split())) < 3040


@pytest.mark.parametrize("split", HELD_OUT)
def test_adding_or_editing_a_file_moves_nothing_else(tmp_path, book, split):
    edited = [*BOOK[:3000], "one more line.", *BOOK[3000:]]
    splits = Splits(tmp_path, {"book.txt": joined(edited), "a.txt": joined(prose(900, seed=4))})
    moved = (set(splits.lines(split)) & set(BOOK)) ^ set(book.lines(split))
    assert moved <= set(BOOK[2950:3050])


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": joined(BOOK).replace("\n", "\r\n").encode("utf-16")},
        {"a.txt": joined(BOOK).replace("\n", " \r")},
        {"a.txt.gz": gzip.compress(joined(BOOK).rstrip().encode())},
    ],
    ids=["CRLF in UTF-16", "CR", "gzip"],
)
def test_a_file_as_people_save_it_has_the_same_splits(tmp_path, book, files):
    splits = Splits(tmp_path, files)
    assert all(splits.text(split).split() == book.text(split).split() for split in SPLITS)


@settings(max_examples=8)
@given(st.lists(st.text("abé語 \r\n", min_size=1), min_size=1, max_size=5), st.integers(60, 900))
def test_every_tokenizer_gets_the_same_splits(tmp_path_factory, phrases, length):
    text = "".join(f"x{n}{phrases[n % len(phrases)]}" for n in range(length))
    folder = tmp_path_factory.mktemp("same")
    expected = Splits(folder, {"a.txt": text}, documents="files")
    for tokenizer in ("byte", "char", "bpe"):
        prepared = Prepared(folder, tokenizer=tokenizer, documents="files")
        assert all(prepared.text(split) == expected.text(split) for split in SPLITS)


def test_without_a_valid_file_valid_is_drawn_from_train(tmp_path, book):
    splits = Splits(tmp_path, {"train.txt": joined(BOOK), "test.txt": "ba"})
    assert splits.lines("valid") == book.lines("valid")
    assert sorted(splits.lines("train")) == sorted(book.lines("train", "test"))


def test_without_a_test_file_valid_is_used_in_its_place(tmp_path):
    files = {"Tales-train.txt": joined(BOOK[:9]), "Tales-valid.txt": "held out\n" * 20}
    corpus = open_corpus(write_files(tmp_path, files), tokenizer="char")
    assert corpus.serving("test") == "valid"
    assert corpus.tokens("test") == len(files["Tales-valid.txt"])


# Copies.


def fraction_in_train(splits):
    """Returns how many of the longer held-out lines train has, however it is wrapped."""
    train = "".join(splits.text("train").lower().split())
    held = ["".join(line.lower().split()) for line in splits.lines(*HELD_OUT) if len(line) > 30]
    assert len(held) > 40
    return sum(line in train for line in held) / len(held)


COPIES = {
    "with a new preface": joined(prose(7, seed=2) + BOOK),
    "with CRLF and indents": "".join(f"  {line}\r\n" for line in BOOK),
    "with longer lines": joined(" ".join(BOOK[n : n + 3]) for n in range(0, len(BOOK), 3)),
    "wrapped at 72 columns": textwrap.fill(" ".join(BOOK), 72) + "\n",
    "its first half": joined(BOOK[:3000]),
    "in capitals": joined(BOOK).upper(),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_of_the_book_is_held_out_where_the_book_is(tmp_path, copy):
    splits = Splits(tmp_path, {"book.txt": joined(BOOK), "book (copy).txt": COPIES[copy]})
    assert fraction_in_train(splits) < 0.05
    assert max(splits.overlap.values()) < 0.1


@pytest.mark.parametrize("copy", COPIES)
def test_holding_copies_out_loses_no_text(tmp_path, copy):
    splits = Splits(tmp_path, {"book.txt": joined(BOOK), "book (copy).txt": COPIES[copy]})
    words = " ".join(map(splits.text, SPLITS)).split()
    assert collections.Counter(words) == collections.Counter(
        f"{joined(BOOK)}{COPIES[copy]}".split()
    )


def test_an_exact_copy_of_the_book_changes_nothing(tmp_path, book):
    splits = Splits(tmp_path, {"book.txt": joined(BOOK), "book (copy).txt": joined(BOOK)})
    assert all(splits.text(split) == book.text(split) for split in SPLITS)


def test_many_repeats_of_a_short_text_fall_on_one_side(tmp_path):
    splits = Splits(tmp_path, {"a.txt": joined(BOOK[:400]) * 12})
    assert fraction_in_train(splits) < 0.05


def related_genomes(length, mutation_rate):
    """Returns seven sequences, each of which starts 7 letters later than the one before."""
    draw = random.Random(length)
    ancestor = draw.choices("ACGT", k=length + 49)
    return [
        "".join(
            draw.choice("ACGT") if draw.random() < mutation_rate else letter
            for letter in ancestor[start : start + length]
        )
        for start in range(0, 49, 7)
    ]


@pytest.mark.parametrize("suffix", [".txt", ".fasta"])
@pytest.mark.parametrize("mutation_rate", [0, 0.002, 0.01])
@pytest.mark.parametrize("length", [9000, 30_000])
def test_nearly_equal_dna_sequences_are_held_out_at_the_same_places(
    tmp_path, length, mutation_rate, suffix
):
    genomes = related_genomes(length, mutation_rate)
    text = "".join(f">{n}\n{textwrap.fill(genome, 60)}\n" for n, genome in enumerate(genomes))
    splits = Splits(tmp_path, {f"genomes{suffix}": text})
    train = "".join(splits.text("train").split())
    held = textwrap.wrap("".join(splits.lines(*HELD_OUT)), 60)
    assert sum(line in train for line in held) < 0.1 * len(held)
    assert max(splits.overlap.values()) < 0.1


LONG_LINES = long_prose(3000)
SHARED_LINES = {  # Each record is the lines that it has, and the way in which it writes them.
    "a chain of replies": [(pair, "user: {}\nbot: {}") for pair in itertools.pairwise(LONG_LINES)],
    "retweets": [([line], form) for line in LONG_LINES for form in ("{}", "RT @ann: {} #news")],
    "ten questions on a text": [
        (LONG_LINES[n // 10 * 3 :][:3], f"{{}}\n{{}}\n{{}}\n{n}?") for n in range(3000)
    ],
}


@pytest.mark.parametrize("case", SHARED_LINES)
def test_short_records_stay_whole_and_share_next_to_no_line_with_train(tmp_path, case):
    lines_of = {form.format(*lines) + "\n": lines for lines, form in SHARED_LINES[case]}
    splits = Splits(tmp_path, {"a.json": json.dumps(list(lines_of))})
    train = {line for record in splits.documents("train") for line in lines_of[record]}
    held = {line for record in splits.documents(*HELD_OUT) for line in lines_of[record]}
    assert len(splits.documents("train")) > 0.9 * len(lines_of)
    assert len(held & train) < 0.05 * len(held)


@pytest.mark.parametrize("measured_shingles", [2**18, 2**13], ids=["exact", "sampled"])
def test_short_repeats_that_the_search_for_copies_misses_do_not_stay_held_out(
    tmp_path, monkeypatch, measured_shingles
):
    monkeypatch.setattr(overlap, "_MAX_SHINGLES", measured_shingles)
    monkeypatch.setattr(shingles, "_SHINGLES_IN_A_SMALL_TEXT", 1)  # It samples as in a large text.
    draw = random.Random(0)
    idioms = ["".join(draw.choices("abcdefgh", k=50)) for _ in range(300)]
    records = [f"{line} {draw.choice(idioms) * (n % 2)}" for n, line in enumerate(LONG_LINES)]
    splits = Splits(tmp_path, {"a.txt": joined(records)}, documents="lines")
    assert max(splits.overlap.values()) < 0.1
    assert len(splits.lines("train")) > 0.9 * len(records)


def test_a_licence_in_every_file_stays_in_train(tmp_path):
    licence = [line.upper() for line in prose(60, seed=1)]
    files = {f"{n}.txt": joined(licence + BOOK[n : n + 500]) for n in range(0, 6000, 500)}
    held = Splits(tmp_path, files).lines(*HELD_OUT)
    assert len(held) > 100
    assert sum(map(str.isupper, held)) < 0.05 * len(held)


def test_a_common_row_swamps_no_split(tmp_path):
    rows = [f"thanks {n % 50}" for n in range(2000)] + BOOK
    splits = Splits(tmp_path, {"a.txt": joined(rows)}, documents="lines")
    assert "thanks" not in splits.text("valid") + splits.text("test")


@pytest.mark.parametrize("prompt_count", [1, 10])
def test_records_that_share_a_prompt_are_held_out_by_hash_and_the_overlap_shows_it(
    tmp_path, prompt_count
):
    prompts = itertools.cycle(" ".join(prose(6, seed=3 + n)) for n in range(prompt_count))
    records = ({"text": f"{next(prompts)}\n{line}"} for line in BOOK[:1500])
    splits = Splits(tmp_path, {"chats.jsonl": as_json_lines(records)})
    assert 40 < len(splits.documents(*HELD_OUT)) < 90
    assert len(splits.documents()) == 1500
    assert 0.8 < splits.overlap["valid"] < 0.9


def test_a_log_of_few_messages_loses_nothing(tmp_path):
    draw = random.Random(0)
    log = [f"{n // 60}:{n % 60} INFO: {draw.choice(LONG_LINES[:30])}" for n in range(6000)]
    splits = Splits(tmp_path, {"a.log": joined(log)})
    assert sorted(splits.lines()) == sorted(log)
    assert len(splits.lines(*HELD_OUT)) > 150


def test_a_text_of_one_repeated_line_keeps_most_of_it_for_training(tmp_path):
    splits = Splits(tmp_path, {"a.txt": "the quick brown fox jumps over the dog\n" * 2000})
    assert len(splits.lines("train")) > 1600
    assert splits.overlap["valid"] > 0.9


# Unnamed files beside named held-out ones.


def test_a_whole_book_beside_its_held_out_parts_is_trained_on_without_them(tmp_path):
    parts = {"valid.txt": joined(BOOK[5000:5500]), "test.txt": joined(BOOK[5500:])}
    train = Splits(tmp_path, {"book.txt": joined(BOOK)} | parts).lines("train")
    assert set(BOOK[:4995]) <= set(train) <= set(BOOK[:5001])


def test_a_book_that_is_mostly_held_out_is_refused(tmp_path):
    with pytest.raises(UserError, match="also in the valid split"):
        Splits(tmp_path, {"book.txt": joined(BOOK), "valid.txt": joined(BOOK[100:])})


def test_a_log_is_not_a_copy_of_its_later_part(tmp_path):
    draw = random.Random(0)
    log = [f"{n // 60}:{n % 60} INFO: {draw.choice(LONG_LINES[:100])}" for n in range(6000)]
    splits = Splits(tmp_path, {"a.log": joined(log[:5000]), "valid.log": joined(log[5000:])})
    assert len(splits.lines("train")) == 5000
