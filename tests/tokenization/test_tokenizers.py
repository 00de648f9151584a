"""Text is split into the same tokens in a corpus and in use, for every kind of vocabulary."""

import numpy as np
import pytest
from corpora import decode, encode, ids_of, open_corpus, write_files, write_splits
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from transformer_xl.tokenization import bpe, pieces, word_cache
from transformer_xl.vocabulary import Vocabulary

WORDS = "The cat cats No. lit. 5 1,000 a-b café 語 don’t İ <unk>".split()  # noqa: SIM905
GAPS = [" ", " ", "  ", "\n", "\r\n", "\r", "\t", "\xa0 ", " \n\n ", "\x1c", "  \u3000"]
GAPS += [". ", ", ", '" ']
TEXTS = st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from(GAPS)), min_size=1).map(
    lambda pairs: "".join(word + gap for word, gap in pairs) + "\n"
)
SAMPLE = "".join(word + gap for word in WORDS for gap in GAPS) + "\n"
WIKITEXT = ["<eos>", "<unk>", "@-@", "@,@", ".", ",", '"', "(", "No.", "lit.", "No", "lit", "The"]


def like_bert():
    pieces = ["[UNK]", "the", "cat", "##s", ".", "5"]
    tokenizer = Tokenizer(models.WordPiece({p: n for n, p in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def like_t5():
    pieces = ["<unk>", "▁", "▁the", "▁cat", "s", ".", "5"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    splitters = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    folder = write_splits(tmp_path_factory.mktemp("corpus"), SAMPLE * 2)
    kinds = ("word", "char", "byte", "bpe")
    found = {kind: open_corpus(folder, tokenizer=kind).vocabulary() for kind in kinds}
    for name, tokenizer in {"bert": like_bert(), "t5": like_t5()}.items():
        model = tmp_path_factory.mktemp(name)
        tokenizer.save(str(model / "tokenizer.json"))
        found[name] = Vocabulary.open(model)
    return found | {
        "list": Vocabulary.open(write_files(folder, {".words": "The 5\ncat\n<unk>"}) / ".words"),
        "wikitext": Vocabulary.from_words(WIKITEXT),
        "lm1b": Vocabulary.from_words(["<S>", "<UNK>", *WIKITEXT[4:]], style="lm1b"),
        "ptb": Vocabulary.from_words(["<eos>", "the", "<unk>"], lower_case=True),
        "lf": Vocabulary([*"The cat\n", "<unk>"], "char"),
        "text8": Vocabulary([*"_acefhitv"], "char", "text8", lower_case=True),
        "enwik8": Vocabulary([str(n) for n in range(256) if n != 10], "byte", "enwik8"),
    }


OURS = ["word", "char", "byte", "bpe"]
GIVEN = [*OURS, "bert", "t5", "list", "wikitext", "lm1b", "ptb", "lf"]


def line_by_line(vocabulary, text):
    return [id for line in text.split("\n")[:-1] for id in encode(vocabulary, f"{line}\n")]


@pytest.mark.parametrize("kind", OURS)
@settings(max_examples=10)
@given(text=TEXTS)
def test_a_corpus_has_the_ids_of_its_lines(tmp_path_factory, kind, text):
    folder = write_splits(tmp_path_factory.mktemp("lines"), text * 2)
    corpus = open_corpus(folder, tokenizer=kind, read_only=True)
    assert ids_of(corpus, "train") == line_by_line(corpus.vocabulary(), text * 2)
    again = open_corpus(folder, model=corpus.vocabulary(), read_only=True)
    assert ids_of(again, "train") == ids_of(corpus, "train")


@pytest.mark.parametrize("name", GIVEN)
@settings(max_examples=40)
@given(text=TEXTS)
def test_new_text_has_the_ids_of_its_lines_however_it_is_read(vocabularies, name, text):
    vocabulary = vocabularies[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces.cut_between_words, "__defaults__", (80,))
        patch.setattr(bpe, "_PIECES_AT_ONCE", 1)
        patch.setattr(bpe, "_MAX_CACHED_IDS", 40)
        patch.setattr(word_cache, "_SLOT_BITS", 4)
        ids = np.concatenate(list(vocabulary.tokenizer.encode_pieces(text, "text")))
    assert vocabulary.resolve(ids).tolist() == line_by_line(vocabulary, text)


@pytest.mark.parametrize("name", [*GIVEN, "text8", "enwik8"])
@settings(max_examples=30)
@given(text=TEXTS)
def test_each_token_has_its_span(vocabularies, name, text):
    spans = vocabularies[name].spans(text)
    assert len(spans) == len(vocabularies[name].lookup(text))
    assert (np.diff(spans, axis=0) >= 0).all() and spans.min() >= 0 and spans.max() <= len(text)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "wikitext",
            ' "a-b," don’t @-@\r\n',
            ['"', "a", "-", "b", ",", '"', "don", "’t", "@-@", "\r\n"],
        ),
        ("byte", "aé", ["a", "é", "é"]),
        ("bert", "The cats\nthe", ["The", "cat", "s", "\n", "the"]),
        ("text8", "A, 5", ["A", ",", "5", "5", "5", "5", "5"]),
    ],
)
def test_spans_are_of_the_raw_text(vocabularies, name, text, expected):
    assert [text[start:end] for start, end in vocabularies[name].spans(text)] == expected


@pytest.mark.parametrize("name", ["bert", "t5", "list", "bpe"])
def test_line_ends_are_kept_and_joined_back(vocabularies, name):
    vocabulary = vocabularies[name]
    text = "The cat\n\ncat The\n" if name == "list" else "the cats\n\ncat the cat.\n"
    ids = encode(vocabulary, text)
    assert ids.count(vocabulary.eos_id) == 3 and decode(vocabulary, ids) == text


def test_tokens_can_be_read(vocabularies):
    def spelt(name, text):
        return list(map(vocabularies[name].spelling, encode(vocabularies[name], text)))

    assert spelt("bert", "the cats\n") == spelt("t5", "the cats\n") == [" the", " cat", "s", "\n"]
    assert "".join(spelt("bpe", "The cat café")) == "The cat café"
    assert spelt("byte", "aé") == ["a", "\\xc3", "\\xa9"]
