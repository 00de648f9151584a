"""Decoders, which turn ids into readable text one id at a time, as generation needs them to."""

import codecs
import unicodedata
from collections.abc import Callable, Sequence
from typing import Protocol

from .wikitext import raw_spelling

_NO_SPACE_BEFORE = {*",.;:!?%)]}”’…", "..."}
_NO_SPACE_AFTER = {*"([{“‘#"}
_LONGEST_CHARACTER = 4  # In bytes of UTF-8.


class Decoder(Protocol):
    def push(self, id: int) -> str:
        """Returns the text that this id completes, which may be none yet."""


class WordDecoder:
    """Joins words with spaces. The styles wikitext and lm1b attach punctuation to its word."""

    def __init__(
        self, words: Sequence[str], eos_id: int | None, document_end_id: int | None, style: str
    ) -> None:
        self._words = words
        self._eos_id = eos_id
        self._document_end_id = document_end_id
        self._style = style
        self._needs_space = False
        self._in_quotes = False
        self._expects_sentence_start = False

    def push(self, id: int) -> str:
        """Returns the word, after a space if it needs one."""
        if id == self._document_end_id:
            return ""
        if id == self._eos_id:
            return self._end_line()
        self._expects_sentence_start = False
        word = self._words[id]
        joins_left = joins_right = False
        if self._style in ("wikitext", "lm1b"):
            joins_left, joins_right = self._joins(word)
            word = raw_spelling(word)
        space = " " if self._needs_space and not joins_left else ""
        self._needs_space = not joins_right
        return space + word

    def _end_line(self) -> str:
        self._needs_space = False
        self._in_quotes = False
        if self._expects_sentence_start:
            self._expects_sentence_start = False
            return ""
        # In lm1b one <S> closes a sentence, and a second one opens the next.
        self._expects_sentence_start = self._style == "lm1b"
        return "\n"

    def _joins(self, word: str) -> tuple[bool, bool]:
        """Returns whether a writer leaves out the space before `word`, and the space after it."""
        if word != raw_spelling(word):  # As in `well @-@ known`.
            return True, True
        if word == '"':
            closes = self._in_quotes
            self._in_quotes = not closes
            return closes, not closes
        is_clitic = word.startswith("'") and word[1:].isalpha()
        is_currency = len(word) == 1 and unicodedata.category(word) == "Sc"
        return word in _NO_SPACE_BEFORE or is_clitic, word in _NO_SPACE_AFTER or is_currency


class ByteDecoder:
    """Holds a character back until its last byte. Bytes that form no character show as U+FFFD."""

    def __init__(self, spellings: Sequence[bytes]) -> None:
        self._spellings = spellings
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, id: int) -> str:
        return self._utf8.decode(self._spellings[id])


class ContextDecoder:
    """Decodes each token together with the one before, for tokenizers whose spacing needs that."""

    def __init__(self, decode: Callable[[list[int]], str], eos_id: int | None) -> None:
        self._decode = decode
        self._eos_id = eos_id
        self._context: list[int] = []
        self._pending: list[int] = []

    def push(self, id: int) -> str:
        """Returns the text of the tokens so far, unless they end inside a character."""
        if id == self._eos_id:
            text = self._flush()
            self._context = []  # Each line was tokenized alone, so it is decoded alone.
            return text + "\n"
        self._pending.append(id)
        may_go_on = len(self._pending) < _LONGEST_CHARACTER
        if may_go_on and self._decode(self._pending).endswith("\ufffd"):
            return ""
        return self._flush()

    def _flush(self) -> str:
        context_text = self._decode(self._context)
        text = self._decode(self._context + self._pending)[len(context_text) :]
        if self._pending:
            self._context = self._pending
            self._pending = []
        return text
