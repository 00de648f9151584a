"""Raw text is split as WikiText is, and generated tokens are joined back."""

from itertools import chain

import pytest
from corpora import decode, encode
from support import shared

from transformer_xl.tokenization import wikitext
from transformer_xl.vocabulary import Vocabulary, read_word_list


@pytest.mark.parametrize(
    ("raw", "tokenized"),
    [
        (
            "Hello, (world) costs 1,000.50 in a well-known shop",
            "Hello , ( world ) costs 1 @,@ 000 @.@ 50 in a well @-@ known shop",
        ),
        ('She said: "I don\'t know."', 'She said : " I don \'t know . "'),
        (
            "Mr. O'Brien's U.S. tour cost $5, or 3%...",
            "Mr. O 'Brien 's U.S. tour cost $ 5 , or 3 % ...",
        ),
        ("= = Café [1990s] = =", "= = Café [ 1990s ] = ="),
        ("An <unk>, then <unk>-like.", "An <unk> , then <unk> @-@ like ."),
    ],
)
def test_wikitext_is_split_and_joined(raw, tokenized):
    assert [*chain(*wikitext.split_words(raw.split(), {}, mark_joins=True))] == tokenized.split()
    vocabulary = Vocabulary.from_words(dict.fromkeys(["<eos>", "@-@", *tokenized.split()]))
    assert encode(vocabulary, raw) == encode(vocabulary, tokenized)
    assert decode(vocabulary, encode(vocabulary, f"{raw}\n{raw}")) == f"{raw}\n{raw}"


@pytest.fixture(scope="module")
def wikitext_103():
    words = read_word_list(shared("corpora/wikitext-103/train-word-counts.txt"))
    return Vocabulary.from_words(["<eos>", "<unk>", *words])


def tokens_of(vocabulary, text):
    return [vocabulary.tokens[id] for id in encode(vocabulary, text)]


def test_wikitext_103_itself_passes_unchanged(wikitext_103):
    text = shared("corpora/wikitext-103/wiki.test.tokens").read_text(encoding="utf-8")
    assert tokens_of(wikitext_103, text) == text.replace("\n", " <eos> ").split()


def test_a_stray_token_with_a_full_stop_ends_no_sentence(wikitext_103):
    assert "world." in wikitext_103.ids
    tokens = tokens_of(wikitext_103, "Hello world. J. Doe, Ltd. saw it.")
    assert " ".join(tokens) == "Hello world . J. Doe , Ltd. saw it ."


def test_lm1b_keeps_numbers_and_hyphenated_words_whole():
    tokens = wikitext.split_words(["(well-known)", "1,000.50."], {}, mark_joins=False)
    assert [*chain(*tokens)] == ["(", "well-known", ")", "1,000.50", "."]


@pytest.mark.parametrize(
    ("raw", "tokenized"),
    [
        ("The lamp was lit.", "lit ."),
        ("He said No.\n", "No . <eos>"),
        ('He said "No." The', 'No . " The'),
        ("It was lit. The", "lit . The"),
        ("At No. 5", "No. 5"),
        ("Ku (lit. Dog", "( lit. Dog"),
    ],
)
def test_a_stop_after_a_word_that_can_be_an_abbreviation(raw, tokenized):
    vocabulary = Vocabulary.from_words(["<eos>", "@-@", "No.", "lit.", "No", "lit"])
    assert " ".join(vocabulary.tokenizer.tokenize(raw)).endswith(tokenized)
