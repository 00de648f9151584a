"""The tokenizers whose tokens are Unicode characters, or the bytes of their UTF-8."""

import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from .special_tokens import DOCUMENT_END, DOCUMENT_END_CHAR, UNK
from .tokenizer import LINE_END, Span, Tokenizer

_CHARACTER_OR_CRLF = re.compile(r"\r\n|.", re.DOTALL)
_DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_TEXT8_SPACE = "_"


class CharacterTokenizer(Tokenizer):
    """One token for each character. The style text8 first reduces the text to its 27 symbols."""

    def __init__(self, tokens: Sequence[str], style: str) -> None:
        super().__init__(tokens)
        self._is_text8 = style == "text8"
        self.eos_id = self.ids.get("\n")
        self.unk_id = self.ids.get(UNK)

    def _as_in_corpus(self, text: str) -> str:
        if self._is_text8:
            text = re.sub("[0-9]", lambda digit: f" {_DIGIT_NAMES[int(digit[0])]} ", text.lower())
            return re.sub("[^a-z]+", _TEXT8_SPACE, text)
        return text if "\r" in self.ids else LINE_END.sub("\n", text)

    def encode(self, text: str) -> np.ndarray:
        return self.ids_of(self._as_in_corpus(text))

    def spans(self, text: str) -> Iterator[Span]:
        """Yields the place of each token. In text8, all letters of "five" have the digit's."""
        as_in_corpus = functools.cache(self._as_in_corpus)
        previous = ""
        for match in _CHARACTER_OR_CRLF.finditer(text):
            tokens = as_in_corpus(match[0])
            if self._is_text8 and previous == _TEXT8_SPACE:  # Several spaces are one token.
                tokens = tokens.removeprefix(_TEXT8_SPACE)
            previous = tokens[-1:] or previous
            yield from _spans_of(match, len(tokens))

    def spellings(self) -> list[bytes]:
        special = {UNK: "\ufffd", DOCUMENT_END: ""}
        if self._is_text8:
            special[_TEXT8_SPACE] = " "
        return [special.get(token, token).encode() for token in self.tokens]


class ByteTokenizer(Tokenizer):
    """One token for each byte, named by its decimal value. The style enwik8 has no line feeds."""

    def __init__(self, tokens: Sequence[str], style: str) -> None:
        super().__init__(tokens)
        self._is_enwik8 = style == "enwik8"
        self.eos_id = self.ids.get(str(ord("\n")))
        self.unk_id = self.ids.get(UNK)
        # UTF-8 never has the byte 255, so that is free to stand for the end of a document.
        self._id_of_byte = self.ids_of([*map(str, range(255)), DOCUMENT_END])

    def _as_in_corpus(self, text: str) -> bytes:
        if self._is_enwik8:
            text = text.replace("\n", "")
        return text.encode().replace(DOCUMENT_END_CHAR.encode(), b"\xff")

    def encode(self, text: str) -> np.ndarray:
        return self._id_of_byte[np.frombuffer(self._as_in_corpus(text), np.uint8)]

    def spans(self, text: str) -> Iterator[Span]:
        as_in_corpus = functools.cache(self._as_in_corpus)
        for match in _CHARACTER_OR_CRLF.finditer(text):
            yield from _spans_of(match, len(as_in_corpus(match[0])))

    def spellings(self) -> list[bytes]:
        spelling_of = {str(byte): bytes([byte]) for byte in range(256)} | {DOCUMENT_END: b""}
        return [spelling_of.get(token, token.encode()) for token in self.tokens]


def _spans_of(match: re.Match[str], token_count: int) -> list[Span]:
    """Returns the places of the tokens that one character, or one CRLF, has become."""
    start, end = match.span()
    if match[0] == "\r\n" and token_count == 2:
        return [(start, start + 1), (start + 1, end)]
    return [(start, end)] * token_count
