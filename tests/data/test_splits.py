"""Held-out text is a fair sample that training never saw."""

import collections
import gzip
import itertools
import json
import random
import unicodedata

import pytest
from corpora import Prepared, open_corpus, refusal, write_files
from hypothesis import given, settings
from hypothesis import strategies as st
from miniatures import joined, prose

from transformer_xl.config.corpus_options import SPLITS, CorpusConfig, DataPaths
from transformer_xl.data import splitting
from transformer_xl.data_utils import sample_text

BOOK = prose(6000)
HELD_OUT = ("valid", "test")


def prepared(folder, files, **flags):
    return Prepared(write_files(folder, files), **{"tokenizer": "word"} | flags)


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("book"), {"book.txt": joined(BOOK)})


def test_a_book_is_held_out_in_blocks_all_over(book):
    place = {line: number for number, line in enumerate(BOOK)}
    places = {split: [place[line] for line in book.lines(split)] for split in SPLITS}
    assert sorted(sum(places.values(), [])) == list(range(len(BOOK)))  # noqa: RUF017
    assert all(numbers == sorted(numbers) for numbers in places.values())
    held = {*places["valid"], *places["test"]}
    assert 0.025 < len(held) / len(BOOK) < 0.06
    assert len({3 * number // len(BOOK) for number in held}) == 3
    assert len(held) / sum(number - 1 not in held for number in held) > 12  # Lines in a block.
    assert book.vocabulary.document_end_id is None


def test_a_licence_at_the_end_is_not_what_validates(tmp_path):
    licence = [line.upper() for line in prose(600, seed=1)]
    corpus = prepared(tmp_path, {"book.txt": joined(BOOK + licence)})
    for split in HELD_OUT:
        assert sum(map(str.isupper, lines := corpus.lines(split))) < 0.4 * len(lines)


def test_each_forum_is_held_out_in_about_its_share(tmp_path):
    forums = ["cars"] * 2700 + ["food"] * 2640 + ["zoos"] * 660
    rows = joined(f"{forum},{forum} {line}" for forum, line in zip(forums, BOOK, strict=True))
    held = prepared(tmp_path, {"posts.csv": f"forum,text\n{rows}"}).documents(*HELD_OUT)
    counts = collections.Counter(post.split()[0] for post in held)
    shares = {forum: count / len(held) for forum, count in counts.items()}
    assert shares == pytest.approx({"cars": 0.45, "food": 0.44, "zoos": 0.11}, abs=0.07)


def test_a_sorted_list_is_learnt_evenly(tmp_path):
    draw = random.Random(0)
    names = sorted({"".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(6000)})
    corpus = prepared(tmp_path, {"names.txt": joined(names)}, tokenizer="char")
    assert sorted(corpus.documents()) == [f"{name}\n" for name in names]
    for some in (corpus.documents("train")[:600], corpus.documents(*HELD_OUT)):
        firsts = collections.Counter(name[0] for name in some)
        assert len(firsts) == 26 and max(firsts.values()) < 0.08 * len(some)
    assert corpus.vocabulary.lines_are_documents and "sorted lines are a list" in corpus.log
    assert Prepared(tmp_path, documents="files").vocabulary.document_end_id is None


@pytest.mark.parametrize("start", ["[2024-01-02T10:{:02}:{:02}]", "Genesis {}:{}"])
def test_numbered_lines_are_no_list(tmp_path, start):
    log = [f"{start.format(*divmod(n, 60))} {line}" for n, line in enumerate(BOOK[:300])]
    corpus = prepared(tmp_path, {"chat.txt": joined(log)}, tokenizer="byte")
    assert corpus.vocabulary.document_end_id is None


RECUT = ("wrapped anew", "without punctuation")  # Their blocks are not the book's.
COPIES = {
    "the same": joined(BOOK),
    "with a new preface": joined(prose(7, seed=2) + BOOK),
    "with CRLF and indents": "".join(f"  {line}\r\n" for line in BOOK),
    "wrapped anew": joined(" ".join(BOOK[n : n + 3]) for n in range(0, len(BOOK), 3)),
    "its first half": joined(BOOK[:3000]),
    "in capitals": joined(BOOK).upper(),
    "without punctuation": joined(BOOK).replace(".", ""),
    "shuffled": joined(random.Random(0).sample(BOOK, len(BOOK))),
}


@pytest.mark.parametrize("copy", COPIES)
def test_no_held_out_text_has_a_copy_in_train(tmp_path, copy):
    corpus = prepared(tmp_path, {"book.txt": joined(BOOK), "book (copy).txt": COPIES[copy]})
    train, held = " ".join(corpus.lines("train")).lower(), corpus.lines(*HELD_OUT)
    seen = sum(line[:40].lower() in train for line in held) / len(held)
    assert seen <= (0.1 if copy in (*RECUT, "its first half") else 0)
    assert len(held) > 50 and ("copies of held-out text" in corpus.log) == (copy in RECUT)


def test_subtitles_with_other_times_are_a_copy(tmp_path):
    def subtitles(delay):
        times = (f"{n + delay:08},000 --> {n + delay + 2:08},000" for n in range(0, 6000, 3))
        return joined(f"{time}\n{line[:30]}\n" for time, line in zip(times, BOOK, strict=False))

    corpus = prepared(tmp_path, {"a.srt": subtitles(0), "b.srt": subtitles(1)}, tokenizer="byte")
    said = {line for line in corpus.lines(*HELD_OUT) if line[:1].isalpha()}
    assert len(said) > 50 and not said & set(corpus.lines("train"))


def test_a_licence_in_every_book_stays_in_train(tmp_path):
    licence = [line.upper() for line in prose(1500, seed=1)]
    books = {f"{n}.txt": joined(BOOK[n : n + 2000] + licence) for n in range(0, 6000, 2000)}
    held = prepared(tmp_path, books).lines(*HELD_OUT)
    assert len(held) > 100 and sum(map(str.isupper, held)) < 0.1 * len(held)


def test_a_whole_book_beside_its_held_out_parts_is_trained_on_without_them(tmp_path):
    parts = {"valid.txt": joined(BOOK[5000:5500]), "test.txt": joined(BOOK[5500:])}
    corpus = prepared(tmp_path, {"book.txt": joined(BOOK)} | parts)
    assert set(BOOK[:4900]) <= set(corpus.lines("train")) <= set(BOOK[:5001])
    assert "copies of held-out text" in corpus.log
    write_files(tmp_path, {"valid.txt": joined(BOOK)})
    assert "also in the valid split" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("lines", "most"), [(400, 0.12), (1000, 0.12), (2000, 0.085), (4000, 0.07)]
)
def test_a_small_text_holds_out_a_tenth_at_most(tmp_path, lines, most):
    assert (
        0.03
        < len(prepared(tmp_path, {"a.txt": joined(BOOK[:lines])}).lines(*HELD_OUT)) / lines
        < most
    )


def in_letters(letters):
    return str.maketrans("abcdefghijklmnopqrstuvwxyz", letters)


ACCENTED = in_letters("\xe1bcd\xe9fgh\xedjklm\xf1\xf3pqrst\xfcvwxyz")
CYRILLIC = in_letters("".join(map(chr, range(0x430, 0x44A))))
CHINESE = in_letters("".join(map(chr, range(0x4E00, 0x4E1A))))
EDITIONS = {  # The text's own letters, and what the edition makes of a line and its number.
    "curly quotes": ({}, lambda line, _: f"\u201c{line}\u201d"),
    "decomposed accents": (ACCENTED, lambda line, _: unicodedata.normalize("NFD", line)),
    "no accents": (ACCENTED, lambda _, number: BOOK[number]),
    "Cyrillic capitals": (CYRILLIC, lambda line, _: line.upper()),
    "Chinese stops": (CHINESE, lambda line, _: line.replace(" ", "\u3002")),
    "HTML": (ACCENTED, lambda x, _: f"<p>{x.encode('ascii', 'xmlcharrefreplace').decode()}<br>"),
    "numbered lines": ({}, lambda line, number: f"[{number // 60}:{number % 60}] {line}"),
}


@pytest.mark.parametrize("edition", EDITIONS)
def test_another_edition_is_a_copy(tmp_path, edition):
    letters, edit = EDITIONS[edition]
    own = [line.translate(letters) for line in BOOK[:4000]]
    other = list(map(edit, own, itertools.count()))
    corpus = prepared(tmp_path, {"a.txt": joined(own), "b.txt": joined(other)}, tokenizer="byte")
    place = {line: number for lines in (own, other) for number, line in enumerate(lines)}
    train, held = ({*map(place.get, corpus.lines(*splits))} for splits in (["train"], HELD_OUT))
    assert len(held) > 50 and len(held & train) < 0.1 * len(held) and len(train) > 3000


SHORT = [line[:45] for line in BOOK[:3000]]
SHARING = {  # Records, each as the lines that it has of SHORT and the way that it writes them.
    "a chain of replies": [(pair, "user: {}\nbot: {}") for pair in itertools.pairwise(SHORT)],
    "retweets": [([x], form) for x in SHORT for form in ("{}", "RT @ann: {} https://t.co/a1")],
    "another stop": [([x], form) for x in SHORT for form in ("{}", "{}!")],
    "ten questions on a text": [
        (SHORT[n // 10 * 3 :][:3], f"{{}}\n{{}}\n{{}}\n{n}?") for n in range(9990)
    ],
}


@pytest.mark.parametrize("case", SHARING)
def test_short_records_stay_whole_and_share_no_line_with_train(tmp_path, case):
    records = {form.format(*lines) + "\n": lines for lines, form in SHARING[case]}
    corpus = prepared(tmp_path, {"a.json": json.dumps(list(records))}, tokenizer="byte")
    train, held = (corpus.documents(*splits) for splits in (["train"], HELD_OUT))
    assert len(held) > 50 and len(train) > 0.75 * len(records)
    assert not {x for text in train for x in records[text]} & {x for t in held for x in records[t]}


def test_a_log_that_repeats_its_messages_loses_nothing(tmp_path):
    draw = random.Random(0)
    log = [f"{n // 60}:{n % 60} INFO: {draw.choice(SHORT[:300])}" for n in range(6000)]
    corpus = prepared(tmp_path, {"a.log": joined(log)}, tokenizer="byte")
    assert sorted(corpus.lines()) == sorted(log) and len(corpus.lines(*HELD_OUT)) > 150
    corpus = prepared(tmp_path, {"a.log": joined(log[:5000]), "valid.log": joined(log[5000:])})
    assert len(corpus.lines("train")) == 5000


@pytest.mark.parametrize("form", ["{0},{0}.5", "https://a.b/{}"])
def test_numbers_and_links_are_text_like_any_other(tmp_path, form):
    lines = [form.format(n * 7919 % 10007 * 104729) for n in range(4000)]
    files = {"all.txt": joined(lines), "valid.txt": joined(lines[3600:])}
    train = prepared(tmp_path, files, tokenizer="byte").lines("train")
    assert len(train) > 3400 and len(set(train) & set(lines[3600:])) < 9


def test_many_copies_of_a_short_text_fall_on_one_side(tmp_path):
    corpus = prepared(tmp_path, {f"{n}.txt": joined(BOOK[:400]) for n in range(6)})
    assert not set(corpus.lines("train")) & set(corpus.lines(*HELD_OUT))


@pytest.mark.parametrize(("gap", "count"), [(" ", 1), ("\n", 1), ("\n", 10)])
def test_a_shared_prompt_makes_no_record_a_copy(tmp_path, gap, count):
    prompts = itertools.cycle(gap.join(prose(6, seed=3 + n)) for n in range(count))
    rows = joined(json.dumps({"text": f"{next(prompts)}{gap}{line}"}) for line in BOOK[:1500])
    corpus = prepared(tmp_path, {"chats.jsonl": rows})
    assert 40 < len(corpus.documents(*HELD_OUT)) < 90 and "repeats itself" not in corpus.log
    assert len(corpus.documents()) == 1500
    assert len({tuple(text.split()[:9]) for text in corpus.documents()}) == count


def test_a_common_row_swamps_no_split(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "_SHARE", 0.45)
    rows = [f"thanks {n % 5}" for n in range(1000)] + BOOK[:300]
    corpus = prepared(tmp_path, {"a.txt": joined(rows)}, documents="lines")
    assert "thanks" not in corpus.text("valid") + corpus.text("test")


def test_a_text_that_only_repeats_itself_says_so(tmp_path):
    corpus = prepared(tmp_path, {"a.txt": "the quick brown fox\n" * 200})
    assert "only repeats itself" in corpus.log and len(corpus.lines("train")) > 160


def test_adding_or_editing_a_file_moves_nothing_else(tmp_path, book):
    edited = [*BOOK[:3000], "one more line.", *BOOK[3000:]]
    corpus = prepared(tmp_path, {"book.txt": joined(edited), "a.txt": joined(prose(900, seed=4))})
    for split in HELD_OUT:
        moved = set(corpus.lines(split)) & set(BOOK) ^ set(book.lines(split))
        assert moved <= set(BOOK[2950:3050])


def test_a_large_text_holds_out_no_more_than_the_ceiling(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "_CEILING", 3000)
    monkeypatch.setattr(splitting, "_FLOOR", 100)
    corpus = prepared(tmp_path, {"a.txt": joined(BOOK)}, documents="lines")
    assert all(2900 < len("".join(corpus.text(split).split())) < 3040 for split in HELD_OUT)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", joined(BOOK).replace("\n", "\r\n").encode("utf-16")),
        ("a.txt", joined(BOOK).replace("\n", " \r")),
        ("a.txt.gz", gzip.compress(joined(BOOK).rstrip().encode())),
    ],
    ids=["CRLF in UTF-16", "CR", "gzip"],
)
def test_a_file_as_people_save_it_has_the_clean_ones_ids(tmp_path, book, name, content):
    assert prepared(tmp_path, {name: content}).ids == book.ids


def test_without_valid_it_is_a_sample_of_train(tmp_path, book):
    corpus = prepared(tmp_path, {"train.txt": joined(BOOK), "test.txt": "ba"})
    assert corpus.lines("valid") == book.lines("valid") and corpus.lines("test") == ["ba"]
    assert sorted(corpus.lines("train")) == sorted(book.lines("train", "test"))


def test_without_test_valid_serves(tmp_path):
    files = {"Tales-train.txt": joined(BOOK[:9]), "Tales-valid.txt": "held out\n" * 20}
    corpus = prepared(tmp_path, files, tokenizer="char")
    assert [corpus.text(split) for split in corpus.ids] == list(files.values())
    assert "For valid, which also serves as test: Tales-valid.txt" in corpus.log
    opened = open_corpus(tmp_path)
    assert not opened.has("test") and opened.records("test", 1, 1000).num_batch == 1


@settings(max_examples=8)
@given(st.lists(st.text("abé語 \r\n", min_size=1), min_size=1, max_size=5), st.integers(60, 900))
def test_every_tokenizer_gets_the_same_splits(tmp_path_factory, phrases, length):
    text = "".join(f"x{n}{phrases[n % len(phrases)]}" for n in range(length))
    folder = write_files(tmp_path_factory.mktemp("same"), {"a.txt": text})
    corpora = [Prepared(folder, tokenizer=k, documents="files") for k in ("byte", "char", "bpe")]
    splits = [corpora[0].text(split) for split in SPLITS]
    assert sorted("".join(splits)) == sorted(text)
    assert all([corpus.text(split) for split in SPLITS] == splits for corpus in corpora)
    words = open_corpus(folder, tokenizer="word")
    assert [words.text_bytes(split) for split in SPLITS] == [len(s.encode()) for s in splits]


def test_a_sample_is_spread_over_train_alone(tmp_path, book):
    path = write_files(tmp_path, {"a.txt": joined(BOOK)}) / "a.txt"
    sample = sample_text(DataPaths(str(path)), CorpusConfig(), 16_000)
    assert list(tmp_path.iterdir()) == [path] and 15_000 < len(sample.text) < 17_500
    lines = sample.text.splitlines()
    assert set(lines) <= set(book.lines("train")) and BOOK.index(lines[-1]) > 5400
    assert sample.train_bytes == len(book.text("train"))
