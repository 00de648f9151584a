"""From ids to readable text. `push` gives the text that an id completes, which may be none yet."""

import codecs
import unicodedata
from collections.abc import Callable, Sequence

from .wikitext import spelt

_TIGHT_LEFT, _TIGHT_RIGHT = {*",.;:!?%)]}”’…", "..."}, {*"([{“‘#"}


class WordDecoder:
    """Puts a space between words, but unless `style` is plain, none where a writer would not."""

    def __init__(
        self, words: Sequence[str], eos_id: int | None, silent_id: int | None, style: str
    ) -> None:
        self._words, self._eos_id, self._silent_id, self._style = words, eos_id, silent_id, style
        self._tight, self._in_quotes, self._opens_line = True, False, False

    def push(self, id: int) -> str:
        if id == self._silent_id:
            return ""
        if id == self._eos_id:  # In lm1b one closes a line, and one more opens the next.
            text, self._tight, self._in_quotes = "" if self._opens_line else "\n", True, False
            self._opens_line = self._style == "lm1b" and not self._opens_line
            return text
        word, self._opens_line = self._words[id], False
        if self._style == "plain":
            left = right = False
        elif word != spelt(word):
            word, left, right = spelt(word), True, True
        elif word == '"':
            left, self._in_quotes = self._in_quotes, not self._in_quotes
            right = not left
        else:
            left = word in _TIGHT_LEFT or (word[:1] == "'" and word[1:].isalpha())
            right = word in _TIGHT_RIGHT or (len(word) == 1 and unicodedata.category(word) == "Sc")
        space, self._tight = "" if self._tight or left else " ", right
        return space + word


class ByteDecoder:
    """Holds a character back until its last byte. Bytes that form none show as U+FFFD."""

    def __init__(self, spellings: Sequence[bytes]) -> None:
        self._spellings = spellings
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, id: int) -> str:
        return self._utf8.decode(self._spellings[id])


class ContextDecoder:
    """For tokenizers whose spacing depends on the token before: decodes the two together."""

    def __init__(self, decode: Callable[[list[int]], str], eos_id: int | None) -> None:
        self._decode, self._eos_id = decode, eos_id
        self._context: list[int] = []
        self._pending: list[int] = []

    def push(self, id: int) -> str:
        if id == self._eos_id:  # Each line was cut on its own, so no space stands beside its end.
            text, self._context = self._flush(), []
            return text + "\n"
        self._pending.append(id)
        # A character has at most four bytes, each of which may be a token.
        unfinished = len(self._pending) < 4 and self._decode(self._pending).endswith("\ufffd")
        return "" if unfinished else self._flush()

    def _flush(self) -> str:
        text = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        self._context, self._pending = self._pending or self._context, []
        return text


Decoder = WordDecoder | ByteDecoder | ContextDecoder
