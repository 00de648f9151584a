"""A tiny model for each kind of vocabulary, and prompts that exercise their rules.

The weights are random, so a model of bytes often wants to write one that would break a character.
"""

import dataclasses
import string

import tokenizers
from tiny_models import WIKITEXT, subwords
from tokenizers import decoders, models, normalizers, pre_tokenizers

import transformer_xl
from transformer_xl.config.model_options import ContextConfig
from transformer_xl.tokenization.bpe import Subwords
from transformer_xl.vocabulary import Vocabulary

GREEDY_TOKENS = 40
PROMPTS = [
    "",
    "the cat sat ",
    "the dog\n",
    'Hello, (world) costs $1,000.50 in a "well-known shop',
    "cafe\u0301 東京 zorblax 42\n\nthe Cat's",
    "the cat sat on the mat, and a dog ran to the shop. " * 5 + "the",
]
ID_PROMPTS = ["", "3 14 15 ", "9\n2", " ".join(str(number**2 % 23) for number in range(70))]
_PUNCTUATION = ['"', "'s", "$", "%"]
_ABBREVIATIONS = ["etc.", "etc", "known.", "No", "No.", "J.", "Mr."]
_BYTES = [str(byte) for byte in range(256)]


def printed(text):
    """Returns what `generate` prints for a prompt with its continuation."""
    return text if text.endswith("\n") else f"{text}\n"


def python_log_probs(folder, text):
    score = transformer_xl.load(folder).score(text, end_of_line=False)
    return [log_prob for _, log_prob in score.per_token]


def _users_own(model, **parts):
    """Returns the vocabulary of a tokenizer.json that was not trained by this project."""
    tokenizer = tokenizers.Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.enable_truncation(8)  # This project ignores it, and so must the export.
    return Vocabulary.from_subwords(Subwords(tokenizer.to_str()).with_line_end())


def _numbered(pieces):
    return {piece: id for id, piece in enumerate(pieces)}


def _like_bert():
    word_parts = [f"##{letter}" for letter in string.ascii_lowercase]
    pieces = ["[UNK]", *",.'", "the", "cat", "東", *string.ascii_lowercase, *word_parts]
    return _users_own(
        models.WordPiece(_numbered(pieces), unk_token="[UNK]"),
        normalizer=normalizers.BertNormalizer(),
        pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
        decoder=decoders.WordPiece(),
    )


def _like_t5():
    pieces = ["<unk>", "▁", "▁▁", "▁the", "▁cat", "at", *string.ascii_lowercase, *",."]
    scores = [(piece, -1 - index / 7) for index, piece in enumerate(pieces)]
    return _users_own(
        models.Unigram(scores, unk_id=0),
        pre_tokenizer=pre_tokenizers.Metaspace(),
        decoder=decoders.Metaspace(),
    )


def _like_llama():
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = ["<unk>", *bytes_, "▁", *string.ascii_lowercase, "▁t", "at"]
    merges = [("▁", "t"), ("a", "t")]
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return _users_own(
        models.BPE(_numbered(pieces), merges, unk_token="<unk>", byte_fallback=True),
        normalizer=normalizers.Sequence(spaces),
        decoder=decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)]),
    )


def _with_word_ends():
    characters = [*string.ascii_lowercase, *"é東京,."]
    pieces = ["<unk>", *characters, *(f"{last}</w>" for last in characters), "th", "at</w>"]
    merges = [("t", "h"), ("a", "t</w>")]
    return _users_own(
        models.BPE(_numbered(pieces), merges, unk_token="<unk>", end_of_word_suffix="</w>"),
        pre_tokenizer=pre_tokenizers.Whitespace(),
        decoder=decoders.BPEDecoder(),
    )


def _lm1b():
    words = ["<S>", "<UNK>", "well-known", *_PUNCTUATION, *WIKITEXT.tokens[1:4]]
    return Vocabulary.from_words(
        [*words, "(", ")", "cat", "sat", "a", "in", "1,000.50"], style="lm1b"
    )


def _names():
    characters = Vocabulary(["\n", *string.ascii_lowercase, " ", "é", "東", "<unk>"], "char")
    return dataclasses.replace(characters.with_document_end(), lines_are_documents=True)


def _token_ids():
    ids = Vocabulary.from_words(map(str, range(30)), style="ids").with_document_end()
    return dataclasses.replace(ids, lines_are_documents=True)


@dataclasses.dataclass(frozen=True)
class Case:
    make_vocabulary: object
    changes: dict = dataclasses.field(default_factory=dict)  # To `write_model`'s defaults.
    flags: tuple = ()  # Of `export`.
    # The last is longer than the memory, and than a segment.
    prompts: list = dataclasses.field(default_factory=lambda: PROMPTS)

    def model_options(self):
        # The n-gram embeddings keep greedy text from falling into a short loop.
        usual = {"cutoffs": (), "div_val": 1, "ngram_rows": 101, "tie_weight": False}
        return usual | self.changes


CASES = {
    "subwords": Case(lambda: subwords().with_document_end(), {"pre_lnorm": True}),
    "subwords_in_8_bits": Case(subwords, {"context": ContextConfig(8, 70, True)}, ("--int8",)),
    # With random weights, a match model soon repeats one token. So it has cases of its own.
    "match_model": Case(subwords, {"match_window": 50}),
    "long_match_model": Case(lambda: WIKITEXT, {"match_window": 2048, "cutoffs": (0, 8, 16, 30)}),
    "bert": Case(_like_bert),
    "t5": Case(_like_t5),
    "llama": Case(_like_llama),
    "word_ends": Case(_with_word_ends),
    "names": Case(_names),
    "text8": Case(lambda: Vocabulary(["_", *string.ascii_lowercase], "char", "text8", True)),
    "bytes": Case(lambda: Vocabulary(_BYTES, "byte", controls="\n\t\x85", normal_form="NFD")),
    "crlf": Case(lambda: Vocabulary(_BYTES, "byte", keeps_cr=True, only_crlf=True)),
    "enwik8": Case(lambda: Vocabulary([*_BYTES[32:127], *_BYTES[160:196]], "byte", "enwik8", True)),
    "wikitext": Case(
        lambda: Vocabulary.from_words([*_PUNCTUATION, *_ABBREVIATIONS, *WIKITEXT.tokens]),
        {"cutoffs": (0, 36, 39, 41), "div_val": 2},
    ),
    "lm1b": Case(_lm1b),
    "token_ids": Case(_token_ids, prompts=ID_PROMPTS),
    "penn": Case(
        lambda: Vocabulary.from_words(WIKITEXT.tokens, style="plain", lower_case=True),
        {"ngram_rows": 0, "context": ContextConfig(4, 0, True)},
    ),
}
