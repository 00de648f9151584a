"""Raw text to ids and back, and vocabularies on disk."""

import pytest
from corpora import (
    decode,
    encode,
    ids_of,
    open_corpus,
    refusal,
    tokens_of,
    write_files,
    write_splits,
)
from hypothesis import given
from hypothesis import strategies as st
from miniatures import sentences
from tokenizers import Tokenizer, models, pre_tokenizers

from transformer_xl.system.errors import UserError
from transformer_xl.tokenization.special_tokens import DOCUMENT_END_CHAR
from transformer_xl.vocabulary import UNKNOWN, Vocabulary

KINDS = ("word", "char", "byte", "bpe")
LETTERS = 'ab é語😀"\\\t\r\n\x85\u2028'


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    folder = write_splits(tmp_path_factory.mktemp("corpus"), "\n".join([*sentences(50), LETTERS]))
    return {kind: open_corpus(folder, tokenizer=kind).vocabulary() for kind in KINDS}


@pytest.mark.parametrize("kind", ["char", "byte", "bpe"])
@given(data=st.data())
def test_decoding_gives_the_text_back(vocabularies, kind, data):
    text = data.draw(
        st.text(LETTERS)
        if kind == "char"
        else st.text().filter(lambda t: DOCUMENT_END_CHAR not in t)
    )
    vocabulary = vocabularies[kind]
    ids = encode(vocabulary, text)
    assert decode(vocabulary, ids) == text
    assert vocabulary.token_bytes()[ids].sum() == len(text.encode())
    assert ids.count(vocabulary.eos_id) == text.count("\n")


def test_a_character_is_held_back_until_it_is_whole(vocabularies):
    decoder = vocabularies["byte"].decoder()
    assert [decoder.push(byte) for byte in "a語é".encode()[:-1]] == ["a", "", "", "語", ""]


def test_a_token_outside_the_vocabulary_becomes_the_unknown_token(vocabularies):
    assert encode(vocabularies["char"], "Z\udce9") == [vocabularies["char"].unk_id] * 2


def test_without_an_unknown_token_such_a_token_is_left_out():
    vocabulary = Vocabulary.from_words(["<eos>", "a"])
    assert vocabulary.lookup("a zebra").tolist() == [1, UNKNOWN]
    assert encode(vocabulary, "a zebra\r\na") == [1, 0, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_no_text_is_tokenized_to_the_end_of_a_document(vocabularies, kind):
    vocabulary = vocabularies[kind].with_document_end()
    ids = encode(vocabulary, f"{DOCUMENT_END_CHAR} <end of document>")
    assert vocabulary.document_end_id not in ids


@pytest.mark.parametrize("kind", KINDS)
def test_saving_keeps_everything(vocabularies, tmp_path, kind):
    vocabulary = vocabularies[kind].with_document_end()
    vocabulary.save(tmp_path)
    loaded = Vocabulary.load(tmp_path)
    assert loaded == vocabulary
    assert encode(loaded, LETTERS) == encode(vocabulary, LETTERS)


@pytest.mark.parametrize("kind", KINDS)
def test_the_saved_tokens_are_one_on_each_line(vocabularies, tmp_path, kind):
    vocabularies[kind].save(tmp_path)
    assert (tmp_path / "vocabulary.txt").read_bytes().count(b"\n") == len(vocabularies[kind])


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("vocabulary.txt", lambda _: "b\na\n", r"vocabulary\.txt was changed"),
        ("vocabulary.json", lambda _: '{"version": 9}', "format version 9"),
        ("vocabulary.json", lambda text: text.replace("plain", "fancy"), "is damaged"),
    ],
)
def test_a_changed_or_newer_vocabulary_is_refused(tmp_path, name, edit, message):
    Vocabulary.from_words(["a", "b"]).save(tmp_path)
    write_files(tmp_path, {name: edit((tmp_path / name).read_text("utf-8"))})
    with pytest.raises(UserError, match=message):
        Vocabulary.load(tmp_path)


def test_a_word_that_occurs_twice_is_refused():
    with pytest.raises(UserError, match="'a' occurs twice"):
        Vocabulary.from_words(["a", "b", "a"])


def test_a_list_of_words_gives_the_ids(tmp_path):
    folder = write_splits(tmp_path / "corpus", "the cats purr\n")
    write_files(tmp_path, {"words.txt": "the 9\r\n<eos>\r\n<unk>\r\ncats 2\r\n"})
    corpus = open_corpus(folder, vocabulary=str(tmp_path / "words.txt"))
    assert ids_of(corpus, "test") == [0, 3, 2, 1]


def test_a_tokenizer_file_gives_the_ids_and_gets_a_line_end(tmp_path):
    pieces = {"[UNK]": 0, "the": 1, "cat": 2, "##s": 3}
    tokenizer = Tokenizer(models.WordPiece(pieces, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    folder = write_splits(tmp_path / "corpus", "the cats purr\n")
    corpus = open_corpus(folder, vocabulary=str(tmp_path / "tokenizer.json"))
    assert tokens_of(corpus, "test") == ["the", "cat", "##s", "[UNK]", "\n"]
    assert corpus.prepared.splits["test"].unknown == 1


def test_a_broken_tokenizer_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="is not a valid tokenizer"):
        Vocabulary.open(write_files(tmp_path, {"tokenizer.json": "{}"}) / "tokenizer.json")


def test_a_list_of_subwords_is_refused(tmp_path):
    pieces = "<unk>\t0\n▁the\t-3.1\n▁cat\t-4\ns\t-5\n"
    folder = write_files(tmp_path, {"sp.vocab": pieces, "a.txt": "the cats\n" * 99})
    assert "tokenizer.json" in refusal(folder / "a.txt", vocabulary=folder / "sp.vocab")
