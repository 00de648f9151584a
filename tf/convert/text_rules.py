"""States as data how a model turns text into ids and back, and which ids it may write.

The script and the web page of an ONNX export follow this data, which they read from
text_rules.json. So they need almost no knowledge of the kinds of tokenizers and data sets. Where
it can, this module finds the rules by asking the real tokenizer and decoder.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..inference.text_model import TextModel
from ..vocabulary import Vocabulary

# In JSON, a token is spelt as text, or as a list of bytes if it has only a part of a character.
Spelling = str | list[int]

# These patterns mean the same to Python and to JavaScript.
_NOT_TEXT = r"[\ud800-\udfff\ufdd0]"
_LINE_END = r"\r\n?|\n"
_DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_EXAMPLES = (
    "Hello, world! It's a \"well-known\" shop (isn't it?)...\n",
    "  x_1 += 12,345.67;\t# 100%  done",
    "Él bebió café, ¿no? Привет, 東京 😀",
)


class EncodingRules(NamedTuple):
    """From text to ids: normalize, lower the case, replace, split, and look the tokens up."""

    normal_form: str | None  # Of Unicode, if the corpus had one.
    lower_case: bool
    replacements: list[tuple[str, str]]  # Regular expressions, and what each match becomes.
    kind: str  # How to split: word, char, byte, or bpe for the rules in tokenizer.json.
    splits_punctuation: bool  # Words are split further, by the rules of wikitext.py.
    marks_joins: bool  # There, "well-known" becomes "well @-@ known".
    tokens: Sequence[str]  # In the order of their ids. Subwords are in tokenizer.json instead.
    holds_ids: bool  # The words are numbers from the user's own tokenizer. Others are refused.
    line_start_ids: list[int]  # A scored text follows these ids, as it does in `score`.
    line_end: str  # What a line end in the page's text box stands for.
    # Texts with their ids. The page tests its library with them, which lacks some rare features.
    examples: list[tuple[str, list[int]]]


class DecodingRules(NamedTuple):
    """From ids to text. A token is *joined* if no space may come between it and the text before."""

    spellings: list[Spelling]  # What each id adds after an ordinary word, such as " the" or ",".
    starts_joined: bool  # Whether a text's first token is joined.
    joins_next_ids: list[int]  # The token after one of these, such as "(", is joined.
    joined_spellings: dict[int, str]  # A joined token drops its space, unless it is listed here.
    quote_id: int | None  # Within a line, this token opens and closes a quotation in turn.
    paired_line_ends: bool  # In lm1b, one token closes a line and a second one opens the next.


class SamplingRules(NamedTuple):
    """Which ids the model may write."""

    banned_ids: list[int]  # Between two characters, any other id may come.
    # Within a character, only these ids may come. "230,2" means two bytes, of which 230 is first.
    continuation_ids: dict[str, list[int]]
    space_ids: list[int]  # A prompt's last space is not encoded, if one of these can write it.


def special_ids(model: TextModel) -> dict[str, Any]:
    """Returns the ids that do not stand for text, as both kinds of export record them."""
    vocabulary = model.vocabulary
    return {
        "start_ids": model.document_start_ids.tolist(),
        "eos_id": vocabulary.eos_id,
        "unk_id": vocabulary.unk_id,
        "document_end_id": vocabulary.document_end_id,
        "lines_are_documents": vocabulary.lines_are_documents,
    }


def text_rules(model: TextModel) -> dict[str, Any]:
    """Returns the content of text_rules.json."""
    return {
        **special_ids(model),
        **_encoding_rules(model)._asdict(),
        **_decoding_rules(model.vocabulary)._asdict(),
        **_sampling_rules(model)._asdict(),
    }


def splits_punctuation(vocabulary: Vocabulary) -> bool:
    return vocabulary.kind == "word" and vocabulary.style in ("wikitext", "lm1b")


# From text to ids.


def _encoding_rules(model: TextModel) -> EncodingRules:
    vocabulary = model.vocabulary
    is_words = vocabulary.kind == "word"
    examples = _EXAMPLES if vocabulary.kind == "bpe" else ()
    return EncodingRules(
        normal_form=vocabulary.normal_form,
        lower_case=(is_words and vocabulary.lower_case) or vocabulary.style == "text8",
        replacements=[(_NOT_TEXT, "\ufffd"), *_replacements(vocabulary)],
        kind=vocabulary.kind,
        splits_punctuation=splits_punctuation(vocabulary),
        marks_joins=vocabulary.style == "wikitext",
        tokens=[] if vocabulary.kind == "bpe" else vocabulary.tokens,
        holds_ids=vocabulary.holds_ids,
        line_start_ids=model.line_start_ids.tolist(),
        line_end=vocabulary.line_end("\n"),
        examples=[(text, vocabulary.resolve(model.encode(text).ids).tolist()) for text in examples],
    )


def _replacements(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Returns how the tokenizers in tokenization/ rewrite a text before they split it."""
    if vocabulary.kind == "word":
        line_end_tokens = " ".join(vocabulary.tokens[id] for id in vocabulary.lookup("\n"))
        return [(_LINE_END, f" {line_end_tokens} ")]
    if vocabulary.style == "text8":
        digits = [(str(digit), f" {name} ") for digit, name in enumerate(_DIGIT_NAMES)]
        return [*digits, ("[^a-z]+", "_")]
    if vocabulary.style == "enwik8":
        return [(r"\n", "")]
    if vocabulary.kind == "char" and "\r" not in vocabulary.ids:
        return [(_LINE_END, "\n")]
    return []


# From ids to text.


def _decoding_rules(vocabulary: Vocabulary) -> DecodingRules:
    if vocabulary.token_bytes() is None:
        return _rules_of_implied_spaces(vocabulary)
    # Each token has all of its bytes, spaces included, so the text is their concatenation.
    return DecodingRules(
        spellings=[_as_json(spelling) for spelling in vocabulary.spellings or ()],
        starts_joined=False,
        joins_next_ids=[],
        joined_spellings={},
        quote_id=None,
        paired_line_ends=False,
    )


def _rules_of_implied_spaces(vocabulary: Vocabulary) -> DecodingRules:
    """Finds the spacing of words, or of subwords such as BERT's, by decoding each token."""
    word_id = _ordinary_word(vocabulary)
    _, spaced_word = _decode_each(vocabulary, [word_id, word_id])
    line_breaks = {vocabulary.eos_id, vocabulary.document_end_id}

    spellings: list[Spelling] = []
    joins_next_ids = []
    joined_spellings = {}
    for id in range(len(vocabulary)):
        if vocabulary.spellings and "\ufffd" in vocabulary.spellings[id].decode(errors="replace"):
            spellings.append(_as_json(vocabulary.spellings[id]))  # The decoder would hold it back.
            continue
        _, spelling, next_word = _decode_each(vocabulary, [word_id, id, word_id])
        spellings.append(spelling)
        if id in line_breaks or next_word != spaced_word:
            joins_next_ids.append(id)
        [joined_spelling] = _decode_each(vocabulary, [id])
        if joined_spelling != spelling.removeprefix(" "):
            joined_spellings[id] = joined_spelling

    return DecodingRules(
        spellings=spellings,
        starts_joined=True,
        joins_next_ids=joins_next_ids,
        joined_spellings=joined_spellings,
        quote_id=vocabulary.ids.get('"') if splits_punctuation(vocabulary) else None,
        paired_line_ends=vocabulary.style == "lm1b",
    )


def _ordinary_word(vocabulary: Vocabulary) -> int:
    """Returns the id of a token that has a space on both sides, or else of any letters."""
    for pattern in (r" \w+", r"\w+"):
        for id in range(len(vocabulary)):
            _, after_itself = _decode_each(vocabulary, [id, id])
            if re.fullmatch(pattern, after_itself):
                return id
    return len(vocabulary) // 2  # A vocabulary of symbols. Its special tokens lie at its ends.


def _decode_each(vocabulary: Vocabulary, ids: list[int]) -> list[str]:
    decoder = vocabulary.decoder()
    return [decoder.push(id) for id in ids]


def _as_json(spelling: bytes) -> Spelling:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)


# Which ids may be written.


def _sampling_rules(model: TextModel) -> SamplingRules:
    vocabulary = model.vocabulary
    all_ids = np.arange(len(vocabulary))
    banned_ids = model.unwritable(b"").tolist()
    if vocabulary.unk_id is not None:
        banned_ids.append(vocabulary.unk_id)

    continuation_ids = {}
    if any(isinstance(_as_json(spelling), list) for spelling in vocabulary.spellings or ()):
        for start in _starts_of_characters():
            allowed = np.setdiff1d(all_ids, model.unwritable(start))
            continuation_ids[f"{start[0]},{len(start)}"] = allowed.tolist()

    space_ids = np.setdiff1d(all_ids, model.unspaced).tolist() if vocabulary.kind == "bpe" else []
    return SamplingRules(banned_ids, continuation_ids, space_ids)


def _starts_of_characters() -> list[bytes]:
    """Returns an unfinished character of UTF-8 for each possible first byte and length."""
    starts: list[bytes] = []
    for first_byte in range(0xC2, 0xF5):
        # After some first bytes, only the upper or only the lower second bytes are valid.
        second_byte = 0xA0 if first_byte in (0xE0, 0xF0) else 0x80
        padded = bytes([first_byte, second_byte, 0x80, 0x80])
        character = padded.decode(errors="ignore")
        starts.extend(padded[:length] for length in range(1, len(character.encode())))
    return starts
