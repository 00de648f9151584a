"""Raw text to ids and back, and vocabularies on disk."""

import json
from itertools import chain

import pytest
from corpora import decode, encode, open_corpus, refusal, tokens_of, write_files, write_splits
from hypothesis import given
from hypothesis import strategies as st
from miniatures import sentences
from support import shared

from transformer_xl.system.errors import UserError
from transformer_xl.tokenization import wikitext
from transformer_xl.tokenization.pieces import MARK
from transformer_xl.vocabulary import UNKNOWN, Vocabulary, read_word_list

LETTERS = 'ab é語😀"\\\t\r\n\x85\u2028'


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    folder = write_splits(tmp_path_factory.mktemp("corpus"), "\n".join([*sentences(50), LETTERS]))
    kinds = ("word", "char", "byte", "bpe")
    return {kind: open_corpus(folder, tokenizer=kind).vocabulary() for kind in kinds}


@pytest.mark.parametrize("kind", ["char", "byte", "bpe"])
@given(data=st.data())
def test_decoding_gives_the_text_back(vocabularies, kind, data):
    text = data.draw(
        st.text(LETTERS) if kind == "char" else st.text().filter(lambda t: MARK not in t)
    )
    vocabulary = vocabularies[kind]
    ids = encode(vocabulary, text)
    assert decode(vocabulary, ids) == text
    assert vocabulary.token_bytes()[ids].sum() == len(text.encode())
    assert ids.count(vocabulary.eos_id) == text.count("\n")


def test_a_character_is_held_back_until_it_is_whole(vocabularies):
    decoder = vocabularies["byte"].decoder()
    assert [decoder.push(byte) for byte in "a語é".encode()[:-1]] == ["a", "", "", "語", ""]


def test_tokens_outside_the_vocabulary(vocabularies):
    assert encode(vocabularies["char"], "Z\udce9") == [vocabularies["char"].unk_id] * 2
    without_unk = Vocabulary.from_words(["<eos>", "a"])
    assert encode(without_unk, "a zebra\r\na") == [1, 0, 1]
    assert without_unk.lookup("a zebra").tolist() == [1, UNKNOWN]
    assert encode(without_unk, "") == []


@pytest.mark.parametrize("kind", ["word", "char", "byte", "bpe"])
def test_saving_keeps_everything(vocabularies, tmp_path, kind):
    vocabulary = vocabularies[kind].with_document_end()
    assert vocabulary.document_end_id not in encode(vocabulary, f"{MARK} <end of document>")
    assert vocabulary.controls == "\t\n\r\x85" and vocabulary.public_order
    assert not Vocabulary.exists(tmp_path)
    vocabulary.save(tmp_path)
    loaded = Vocabulary.load(tmp_path)
    assert loaded == vocabulary
    assert encode(loaded, LETTERS) == encode(vocabulary, LETTERS)
    assert (tmp_path / "vocabulary.txt").read_bytes().count(b"\n") == len(vocabulary)


def test_a_changed_or_newer_vocabulary_is_refused(tmp_path):
    Vocabulary.from_words(["a", "b"]).save(tmp_path)
    (tmp_path / "vocabulary.txt").write_text("b\na\n")
    with pytest.raises(UserError, match=r"vocabulary\.txt was changed"):
        Vocabulary.load(tmp_path)
    (tmp_path / "vocabulary.json").write_text(json.dumps({"version": 9}))
    with pytest.raises(UserError, match="format version 9"):
        Vocabulary.load(tmp_path)
    with pytest.raises(UserError, match="'a' occurs twice"):
        Vocabulary.from_words(["a", "b", "a"])


def test_a_word_list_or_a_tokenizer_file_gives_the_ids(tmp_path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder = write_splits(tmp_path / "corpus", "the cats purr\n")
    (tmp_path / "words.txt").write_text("the 9\r\n<eos>\r\n<unk>\r\ncats 2\r\n")
    corpus = open_corpus(folder, vocabulary=str(tmp_path / "words.txt"))
    assert tokens_of(corpus, "test") == ["the", "cats", "<unk>", "<eos>"]

    pieces = {"[UNK]": 0, "the": 1, "cat": 2, "##s": 3}
    tokenizer = Tokenizer(models.WordPiece(pieces, unk_token="[UNK]"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    corpus = open_corpus(folder, vocabulary=str(tmp_path / "tokenizer.json"))
    assert tokens_of(corpus, "test") == ["the", "cat", "##s", "[UNK]", "\n"]
    assert corpus.prepared.splits["test"].unknown == 1
    assert decode(corpus.vocabulary(), [1, 2, 3, 1]) == "the cats the"

    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(UserError, match="is not a valid tokenizer"):
        Vocabulary.open(tmp_path / "tokenizer.json")


def test_a_list_of_subwords_is_refused(tmp_path):
    pieces = "<unk>\t0\n▁the\t-3.1\n▁cat\t-4\ns\t-5\n"
    folder = write_files(tmp_path, {"sp.vocab": pieces, "a.txt": "the cats\n" * 99})
    assert "tokenizer.json" in refusal(folder / "a.txt", vocabulary=folder / "sp.vocab")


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


def test_wikitext_103_passes_unchanged_but_its_stray_tokens_end_no_sentence():
    folder = shared("corpora/wikitext-103")
    words = read_word_list(folder / "train-word-counts.txt")
    vocabulary = Vocabulary.from_words(["<eos>", "<unk>", *words])
    text = (folder / "wiki.test.tokens").read_text(encoding="utf-8")
    tokens = list(map(vocabulary.tokens.__getitem__, encode(vocabulary, text)))
    assert tokens == text.replace("\n", " <eos> ").split()
    assert "world." in words
    ids = encode(vocabulary, "Hello world. J. Doe, Ltd. saw it.")
    assert (
        " ".join(map(vocabulary.tokens.__getitem__, ids)) == "Hello world . J. Doe , Ltd. saw it ."
    )


def test_lm1b_keeps_numbers_and_hyphenated_words_whole():
    tokens = wikitext.split_words(["(well-known)", "1,000.50."], {}, mark_joins=False)
    assert [*chain(*tokens)] == ["(", "well-known", ")", "1,000.50", "."]
