"""Which tokens `score` reads for a text, on a bigram model whose right answers are in a table."""

import dataclasses
import json

import numpy as np
import pytest
from tiny_models import json_lines
from toy_backend import toy
from toy_models import BYTES, MODELS, NAMES, POEMS, corpus_ids, tokens_of

from transformer_xl.vocabulary import DOCUMENT_END


def bigram_log_prob(backend, ids):
    return pytest.approx(backend.table[ids[:-1], ids[1:]].sum())


# Tokens.


def test_raw_text_is_tokenized_as_wikitext_is():
    score = MODELS["wikitext"].score("Hello, (world) costs 1,000.50 in a well-known shop")
    assert " ".join(tokens_of(score)) == (
        "Hello , ( world ) costs 1 @,@ 000 @.@ 50 in a well @-@ known shop <eos>"
    )


def test_an_accent_as_a_separate_character_gives_the_same_word():
    model = MODELS["wikitext"]
    decomposed = model.score("cafe\u0301 cafe\u0301 a zebra", per_word=True)
    composed = model.score("café café a zebra", per_word=True)
    assert decomposed.per_token == composed.per_token
    assert [w.surprisal for w in decomposed.per_word] == [w.surprisal for w in composed.per_word]


@pytest.mark.parametrize(("normal_form", "spelling"), [("NFC", "é"), ("NFD", "e\u0301")])
@pytest.mark.parametrize("text", ["é", "e\u0301"])
def test_a_text_is_read_in_the_normal_form_of_the_corpus(normal_form, spelling, text):
    model, _ = toy(dataclasses.replace(BYTES, normal_form=normal_form))
    score = model.score(text, end_of_line=False)
    assert bytes(map(int, tokens_of(score))).decode() == spelling
    assert model.next_tokens(text) == MODELS["byte"].next_tokens(spelling)


def test_the_offsets_of_words_are_those_in_the_text_as_it_was_given():
    model, _ = toy(dataclasses.replace(BYTES, normal_form="NFD"))
    words = model.score("été à", per_word=True).per_word
    assert [word[:3] for word in words] == [("été", 0, 3), ("à", 4, 5), ("", 5, 5)]
    as_in_corpus = MODELS["byte"].score("e\u0301te\u0301 a\u0300", per_word=True).per_word
    assert [word.surprisal for word in words] == [word.surprisal for word in as_in_corpus]


@pytest.mark.parametrize(
    ("kind", "context", "text", "piece"),
    [
        ("bpe", "the", " cat", " cat"),
        ("bpe", "the ", "cat", " cat"),
        ("bpe", "the  ", "cat", " cat"),
        ("bpe", "the\n ", "cat", " cat"),
        ("bpe", "the ca", "t", "t"),
        ("wikitext", "the", "cat", "cat"),
        ("wikitext", "zebra", "cat", "cat"),
    ],
)
def test_only_a_space_crosses_the_border_from_the_context_to_the_text(kind, context, text, piece):
    assert MODELS[kind].score(text, context=context, end_of_line=False).pieces == (piece,)


def test_pieces_spell_tokens_as_text():
    score = MODELS["bpe"].score("é cat")
    assert tokens_of(score)[2] == "Ġcat"
    assert score.pieces == ("\\xc3", "\\xa9", " cat", "\n")


def test_a_character_model_of_crlf_text_scores_the_carriage_return(command):
    rows = json_lines(command(MODELS["crlf"], "score", "--per_token", text="the\r\nend").stdout)
    assert [row["text"] for row in rows] == ["the", "end"]
    assert ["".join(row["pieces"]) for row in rows] == ["the\r\n", "end\r\n"]


def test_text8_reads_punctuation_and_the_line_end_as_spaces():
    assert "".join(tokens_of(MODELS["text8"].score("Hi, you"))) == "hi_you_"


@pytest.mark.parametrize("mode", ["--document", "--nodocument"])
def test_an_empty_line_has_no_token_for_a_model_without_line_ends(command, mode):
    empty, _, _ = json_lines(command(MODELS["enwik8"], "score", mode, text="\nHi\n\n").stdout)
    assert (empty["tokens"], empty["log_prob"], empty["perplexity"]) == (0, 0, None)


@pytest.mark.parametrize("mode", ["--document", "--nodocument"])
def test_unknown_tokens_are_left_out_for_a_model_without_unk(command, mode):
    result = command(MODELS["enwik8"], "score", mode, text="Hé!\n")
    [row] = json_lines(result.stdout)
    assert (row["tokens"], row["unknown"]) == (2, 2)
    assert "2 unknown (50.00%), left out" in result.stderr


@pytest.mark.parametrize(("end_of_line", "size"), [(True, 13), (False, 12)])
def test_a_uniform_model_of_bytes_needs_eight_bits_per_byte(end_of_line, size):
    model, _ = toy(BYTES, np.zeros((256, 256)))
    score = model.score("café 東京", context="a", end_of_line=end_of_line)
    assert score.bytes == size
    assert score.bits_per_byte == pytest.approx(8)


# Documents.


@pytest.mark.parametrize("mode", ["--document", "--nodocument"])
def test_a_record_is_a_document(command, mode):
    model, backend = toy(POEMS)
    texts = ["ab\ncd", "ab\ncd\n", "ab"]
    table = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    result = command(model, "score", mode, "--per_token", text=table, suffix=".jsonl")
    for row, text in zip(json_lines(result.stdout), texts, strict=True):
        ids = corpus_ids(POEMS, [text.removesuffix("\n") + "\n"])
        assert [token for token, _ in row["per_token"]][-2:] == ["\n", DOCUMENT_END]
        assert row["log_prob"] == bigram_log_prob(backend, ids)


def test_a_single_line_is_a_line_within_a_document(command):
    model, backend = toy(POEMS)
    expected = bigram_log_prob(backend, POEMS.lookup("\nab\n"))
    [row] = json_lines(command(model, "score", text="ab\n").stdout)
    assert row["log_prob"] == expected
    assert model.score("ab").log_prob == expected


def test_a_string_of_several_lines_is_a_document():
    assert tokens_of(MODELS["poems"].score("ab\ncd"))[-1] == DOCUMENT_END


def test_without_end_of_line_a_document_is_not_ended():
    assert tokens_of(MODELS["poems"].score("ab\ncd", end_of_line=False))[-1] == "d"


def test_the_lines_of_a_file_start_a_document_and_do_not_end_it(command):
    model, backend = toy(POEMS)
    rows = json_lines(command(model, "score", "--document", text="ab\ncd\n").stdout)
    ids = corpus_ids(POEMS, ["ab\ncd\n"])[:-1]
    assert sum(row["log_prob"] for row in rows) == bigram_log_prob(backend, ids)


def test_each_line_is_a_document_if_it_was_in_the_corpus(command):
    model, backend = toy(NAMES)
    expected = bigram_log_prob(backend, corpus_ids(NAMES, ["ab\n", "cd\n"]))
    rows = json_lines(command(model, "score", "--document", text="ab\ncd\n").stdout)
    assert sum(row["log_prob"] for row in rows) == expected
    assert sum(score.log_prob for score in model.score(["ab", "cd"])) == expected
