"""Text is cut into the same tokens in a corpus and in use, for every kind of vocabulary."""

import random

import numpy as np
import pytest
from corpora import decode, encode, ids_of, open_corpus, prepare, write_files, write_splits
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from transformer_xl.config.corpus_options import CorpusConfig
from transformer_xl.data_utils import file_ids
from transformer_xl.tokenization import bpe, pieces, word_cache
from transformer_xl.vocabulary import UNKNOWN, Vocabulary

WORDS = [
    "The",
    "cat",
    "cats",
    "No.",
    "lit.",
    "5",
    "1,000",
    "a-b",
    "café",
    "語",
    "don’t",
    "İ",
    "<unk>",
]
GAPS = [
    " ",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\r",
    "\t",
    "\xa0 ",
    " \n\n ",
    "\x1c",
    "  \u3000",
    ". ",
    ", ",
    '" ',
]
TEXTS = st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from(GAPS)), min_size=1).map(
    lambda pairs: "".join(word + gap for word, gap in pairs) + "\n"
)
SAMPLE = "".join(word + gap for word in WORDS for gap in GAPS) + "\n"
WIKITEXT = ["<eos>", "<unk>", "@-@", "@,@", ".", ",", '"', "(", "No.", "lit.", "No", "lit", "The"]


def like_bert():
    pieces = ["[UNK]", "the", "cat", "##s", ".", "5"]
    tokenizer = Tokenizer(models.WordPiece({p: n for n, p in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def like_t5():
    pieces = ["<unk>", "▁", "▁the", "▁cat", "s", ".", "5"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    splitters = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence(splitters),
        decoders.Metaspace(),
    )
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
        patch.setattr(pieces.between_words, "__defaults__", (80,))
        patch.setattr(bpe, "_PIECES_AT_ONCE", 1)
        patch.setattr(bpe, "_REMEMBERED_IDS", 40)
        patch.setattr(word_cache, "_SLOT_BITS", 4)
        ids = np.concatenate(list(vocabulary.lookup_each(text, "text")))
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


@pytest.mark.parametrize("kind", ["char", "byte", "bpe"])
def test_a_carriage_return_counts_if_training_had_them(tmp_path, kind):
    for ending in ("\n", "\r\n"):
        folder = write_splits(tmp_path / str(len(ending)), f"the{ending}" * 9)
        open_corpus(folder, tokenizer=kind).vocabulary().save(folder / ".model")
        vocabulary = Vocabulary.load(folder / ".model")
        assert vocabulary.line_end("\r\n") == vocabulary.line_end("\n") == ending
    for name, ending in {"lf.txt": b"\n", "crlf.txt": b"\r\n"}.items():
        (tmp_path / name).write_bytes((b"the" + ending) * 3)
        ids, sizes = zip(*file_ids(tmp_path / name, vocabulary, CorpusConfig()), strict=True)
        assert [*ids[0]] == [*vocabulary.lookup("the\r\n" * 3)] and sum(sizes) == 9 + 3 * len(
            ending
        )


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
def test_a_stop_after_a_word_that_can_be_an_abbreviation(vocabularies, raw, tokenized):
    assert " ".join(vocabularies["wikitext"].words(raw)).endswith(tokenized)


def test_the_advice_for_sequences_can_be_followed(tmp_path, capsys):
    draw = random.Random(0)
    lines = ("".join(draw.choices("ACDEFGHIKLMNPQRSTVWY", k=60)) + "\n" for _ in range(3000))
    path = write_files(tmp_path, {"proteins.txt": "".join(lines)}) / "proteins.txt"
    assert prepare(path) == 0
    said = capsys.readouterr().err
    assert "--tokenizer=char" in said and "--min_count" not in said
    assert prepare(path, min_count=2) == 1
    assert prepare(path, tokenizer="char") == 0
    assert UNKNOWN not in open_corpus(path).vocabulary().lookup("MKV\n")


def test_min_count_teaches_the_unknown_word(tmp_path):
    text = "".join(f"she met name{n} today\n" for n in range(200))
    path = write_files(tmp_path, {"a.txt": text}) / "a.txt"
    assert prepare(path, min_count=2) == 0
    corpus = open_corpus(path)
    assert corpus.vocabulary().unk_id in ids_of(corpus, "train")


@pytest.mark.parametrize("kind", OURS)
def test_an_empty_file_gets_a_message(tmp_path, capsys, kind):
    assert prepare(write_files(tmp_path, {"a.txt": ""}) / "a.txt", tokenizer=kind) == 1
    assert "is empty" in capsys.readouterr().err
