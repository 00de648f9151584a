"""What a text means to `score`, on a backend whose right answers are in a table."""

import itertools
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import WIKITEXT, json_lines
from toy_backend import counted, toy
from toy_models import BYTES, LETTERS, MODELS, NAMES, POEMS

import transformer_xl
from transformer_xl.config.inference_options import ScoreConfig
from transformer_xl.config.model_options import ContextConfig
from transformer_xl.inference.scoring import Text, score_groups
from transformer_xl.vocabulary import DOCUMENT_END, Vocabulary


def tokens(score):
    return [token for token, _ in score.per_token]


def bits(score):
    return {word.word: word.surprisal for word in score.per_word}


# Tokens.


def test_raw_text_is_tokenized_as_wikitext_is():
    score = MODELS["wikitext"].score("Hello, (world) costs 1,000.50 in a well-known shop")
    assert " ".join(tokens(score)) == (
        "Hello , ( world ) costs 1 @,@ 000 @.@ 50 in a well @-@ known shop <eos>"
    )


def test_accents_as_separate_characters_are_the_same_word():
    loose, joined = (
        MODELS["wikitext"].score(f"{word} {word} a zebra", per_word=True)
        for word in ("cafe\u0301", "café")
    )
    assert loose.per_token == joined.per_token
    assert list(bits(loose).values()) == list(bits(joined).values())


def test_the_border_between_context_and_text():
    def pieces(kind, context, text):
        return MODELS[kind].score(text, context=context, end_of_line=False).pieces

    assert pieces("bpe", "the", " cat") == pieces("bpe", "the ", "cat") == (" cat",)
    assert pieces("bpe", "the  ", "cat") == pieces("bpe", "the\n ", "cat") == (" cat",)
    assert pieces("bpe", "the ca", "t") == ("t",)
    assert pieces("wikitext", "the", "cat") == pieces("wikitext", "zebra", "cat") == ("cat",)
    assert tokens(MODELS["bpe"].score("the cat"))[1] == "Ġcat"
    assert pieces("bpe", "", "é\n") == ("\\xc3", "\\xa9", "\n")


def test_a_character_model_of_crlf_text_scores_the_carriage_return(command):
    rows = json_lines(command(MODELS["crlf"], "score", "--per_token", text="the\r\nend").stdout)
    assert [row["text"] for row in rows] == ["the", "end"]
    assert ["".join(row["pieces"]) for row in rows] == ["the\r\n", "end\r\n"]


def test_models_without_a_line_end(command):
    assert "".join(tokens(MODELS["text8"].score("Hi, you"))) == "hi_you_"
    for mode in ("--document", "--nodocument"):
        result = command(MODELS["enwik8"], "score", mode, text="\nHé!\n\n")
        empty, word, _ = json_lines(result.stdout)
        assert (empty["tokens"], empty["log_prob"], empty["perplexity"]) == (0, 0, None)
        assert (word["tokens"], word["unknown"]) == (2, 2)
        assert "2 unknown (50.00%), left out" in result.stderr
    assert re.fullmatch("[a-z ]{40}", MODELS["text8"].generate(max_tokens=40, seed=0))
    with pytest.raises(transformer_xl.UserError, match="no end-of-line token"):
        MODELS["text8"].generate(stop_at_line_end=True)


def test_a_model_that_knows_nothing_needs_eight_bits_a_byte():
    model, _ = toy(BYTES, np.zeros((256, 256)))
    for end_of_line in (True, False):
        score = model.score("café 東京", context="a", end_of_line=end_of_line)
        assert (score.bytes, score.bits_per_byte) == (12 + end_of_line, pytest.approx(8))


# Words.


@pytest.mark.parametrize("kind", MODELS)
@settings(max_examples=40)
@given(st.text("ac té東🙂\u0301İ1,.-\t\n", max_size=12), st.sampled_from(["", "a", "a ", "a\n"]))
def test_with_the_lines_end_the_entries_add_up_to_the_text(kind, text, context):
    score = MODELS[kind].score(text, context=context, per_word=True)
    entries = score.per_word
    assert sum(e.surprisal for e in entries) == pytest.approx(-score.log_prob / np.log(2), abs=1e-4)
    assert all(text[e.start : e.end] == e.word and e.surprisal > -1e-4 for e in entries)
    assert [e.word for e in entries if e.word.strip()] == text.split()
    assert entries[-1][:3] == ("", len(text), len(text))


@pytest.mark.parametrize("kind", ["bpe", "byte", "text8", "wikitext", "poems", "names"])
def test_a_words_surprisal_does_not_depend_on_what_follows_it(kind):
    model = MODELS[kind]
    within = bits(model.score("a cat sat on", per_word=True))
    for text, end_of_line in itertools.product(["a cat sat", "a cat sat "], [True, False]):
        last = bits(model.score(text, per_word=True, end_of_line=end_of_line))
        assert last["sat"] == pytest.approx(within["sat"], abs=1e-4)
        assert ("" in last) == end_of_line
    for context, text in [("a cat", " sat"), ("a cat ", "sat")][: 1 + (kind == "bpe")]:
        alone = bits(model.score(text, context=context, per_word=True))
        assert alone["sat"] == pytest.approx(within["sat"], abs=1e-4)


def test_a_word_pays_for_ending_there():
    """After "a", the corpus has "in" once and "real" three times. "re" is no word."""
    model, _ = toy(LETTERS, counted(LETTERS, LETTERS.lookup("\no in\n" + "o real\n" * 3), 1e-4))
    words = {w: bits(model.score(f"o {w}", per_word=True))[w] for w in ("in", "real", "re")}
    assert words["in"] == pytest.approx(2, abs=0.02)
    assert words["real"] == pytest.approx(-np.log2(3 / 4), abs=0.02)
    assert words["re"] > 10


def test_a_words_surprisal_is_that_of_its_tokens_and_a_line_end_has_its_own():
    score = MODELS["wikitext"].score("the  well-known,\ncafé.", per_word=True)
    places = [
        ("the", 0, 3),
        ("well-known,", 5, 16),
        ("\n", 16, 17),
        ("café.", 17, 22),
        ("", 22, 22),
    ]
    assert [word[:3] for word in score.per_word] == places
    expected = np.add.reduceat([-p for _, p in score.per_token], [0, 1, 5, 6, 8]) / np.log(2)
    assert [word.surprisal for word in score.per_word] == pytest.approx(expected)


@pytest.mark.parametrize("end", ["--end_of_line", "--noend_of_line"])
def test_the_words_of_a_document_are_those_of_one_text(command, end):
    lines = ["the cat", "", "sat on a mat"]
    result = command(MODELS["bpe"], "score", "--document", "--per_word", end, text="\n".join(lines))
    found = [w["surprisal"] for r in json_lines(result.stdout) for w in r["per_word"] if w["word"]]
    whole = MODELS["bpe"].score("\n".join(lines), per_word=True).per_word
    assert found == pytest.approx([w.surprisal for w in whole if w.word.strip()], abs=1e-4)


def test_under_the_cache_the_words_of_a_choice_share_its_probability(command):
    """The chances of all the words that may come next add up to at most 1."""
    vocabulary = Vocabulary([*"\n ab"], "char")
    model, _ = toy(vocabulary)
    flags = ["--document", "--per_word", "--cache", "--cache_theta=3", "--cache_lambda=0.9"]
    chances = {}
    for word in ("a", "b", "aa", "ab", "ba", "bb"):
        [row] = json_lines(command(model, "score", *flags, text="ab " * 20 + word).stdout)
        chances[word] = 2 ** -row["per_word"][-2]["surprisal"]
    assert 0.9 < chances["ab"] < sum(chances.values()) <= 1


# Documents.


def corpus_ids(vocabulary, documents):
    mark = [vocabulary.document_end_id]
    return np.concatenate([mark, *(np.append(vocabulary.lookup(d), mark) for d in documents)])


def test_a_record_is_a_document_and_a_plain_line_is_a_line(command):
    model, backend = toy(POEMS)
    texts = ["ab\ncd", "ab\ncd\n", "ab"]
    table = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    for mode in ("--document", "--nodocument"):
        result = command(model, "score", mode, "--per_token", text=table, suffix=".jsonl")
        for row, text in zip(json_lines(result.stdout), texts, strict=True):
            ids = corpus_ids(POEMS, [text.removesuffix("\n") + "\n"])
            assert [token for token, _ in row["per_token"]][-2:] == ["\n", DOCUMENT_END]
            assert row["log_prob"] == pytest.approx(backend.table[ids[:-1], ids[1:]].sum())
    [row] = json_lines(command(model, "score", text="ab\n").stdout)
    ids = POEMS.lookup("\nab\n")
    assert row["log_prob"] == pytest.approx(backend.table[ids[:-1], ids[1:]].sum())
    assert model.score("ab").log_prob == pytest.approx(row["log_prob"])
    assert tokens(model.score("ab\ncd"))[-1] == DOCUMENT_END
    assert tokens(model.score("ab\ncd", end_of_line=False))[-1] == "d"


@pytest.mark.parametrize(
    ("vocabulary", "documents"), [(POEMS, ["ab\ncd\n"]), (NAMES, ["ab\n", "cd\n"])]
)
def test_a_file_of_lines_starts_a_document(command, vocabulary, documents):
    model, backend = toy(vocabulary)
    ids = corpus_ids(vocabulary, documents)[: None if vocabulary is NAMES else -1]
    rows = json_lines(command(model, "score", "--document", text="ab\ncd\n").stdout)
    total = backend.table[ids[:-1], ids[1:]].sum()
    assert sum(row["log_prob"] for row in rows) == pytest.approx(total)
    if vocabulary is NAMES:
        assert sum(s.log_prob for s in model.score(["ab", "cd"])) == pytest.approx(total)


def test_generation_writes_one_whole_document(command):
    model, _ = toy(POEMS, counted(POEMS, corpus_ids(POEMS, ["ab\ncd\n"] * 3)))
    poems = {model.generate(seed=seed) for seed in range(20)}
    assert len(poems) > 1 and all(re.fullmatch("ab\n(cd\n)*", poem) for poem in poems)
    rows = json_lines(command(model, "generate", "--json", "--samples=5", "--seed=0").stdout)
    assert {row["end"] for row in rows} == {"document_end"}

    names, _ = toy(NAMES, counted(NAMES, corpus_ids(NAMES, ["bo\n", "eva\n"])))
    assert {names.generate("bo\n", seed=seed) for seed in range(20)} == {"bo\n", "eva\n"}


def test_a_weak_model_writes_no_empty_document():
    model, _ = toy(POEMS, np.eye(len(POEMS))[[POEMS.document_end_id] * len(POEMS)] * 9)
    assert {len(model.generate(seed=seed)) for seed in range(10)} == {1}


def test_a_document_is_read_no_further_than_the_next_segment():
    endless = ([Text(f"the cat {number}")] for number in itertools.count())
    groups = score_groups(MODELS["wikitext"]._model, endless, ScoreConfig(document=True))
    assert list(itertools.islice(itertools.chain.from_iterable(groups), 5))[-1].text == "the cat 4"
    assert next(endless)[0].text == "the cat 5"


# What is read, and on how many streams.


def test_a_long_context_is_read_once():
    model, backend = toy(WIKITEXT)
    model.score(["ran"] * 20, context="the cat " * 200, batch_size=4)
    assert 400 < backend.read < 600
    backend.read, reader = 0, model.reader()
    for _ in range(4):
        reader.read("the cat " * 200)
        reader.score("ran")
        reader.generate(max_tokens=1)
    assert 1600 < backend.read < 1800


def test_short_lines_get_a_short_cache_and_no_batch_is_too_wide():
    model, backend = toy(WIKITEXT, context=ContextConfig(16, 100, same_length=True))
    model.score(["the cat"] * 3000, batch_size=100_000)
    assert [(layout.batch_size, layout.max_length) for layout in backend.layouts] == [(256, 48)]
    backend.read = 0
    model.score(["the cat " * 500, "the", "cat"])  # Side by side, they would be mostly padding.
    assert backend.read < 1100


def test_a_huge_batch_size_costs_no_more_than_the_lines_need(command):
    model, backend = toy(WIKITEXT, context=ContextConfig(16, 100, same_length=True))
    result = command(model, "score", "--batch_size=100000", text="the cat\n" * 3000)
    assert len(json_lines(result.stdout)) == 3000
    assert 3 * 3000 <= backend.read < 1.2 * 3 * 3000


def test_one_sample_has_one_stream(command):
    model, backend = toy(WIKITEXT)
    command(model, "generate", "--max_tokens=20000000", "--stop_at_line_end")
    assert [layout.batch_size for layout in backend.layouts] == [1]


def test_word_rows_add_up_to_the_total_in_the_log(command):
    result = command(MODELS["bpe"], "score", "--word_rows", text="the\ncat\nsat\n")
    total = sum(row["log_prob"] for row in json_lines(result.stdout))
    assert f"log_prob {total:.2f}," in result.stderr
