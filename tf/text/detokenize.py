"""Decoders that turn ids into readable text as they arrive."""

import codecs
from collections.abc import Callable, Sequence
from typing import Protocol

from .wikitext import Joiner


class Decoder(Protocol):
    def push(self, id: int) -> str:
        """The text that `id` completes, which may be none yet."""


class WordDecoder:
    def __init__(
        self, words: Sequence[str], eos_id: int | None, silent_id: int | None, style: str
    ) -> None:
        self._words, self._eos_id, self._silent_id = words, eos_id, silent_id
        self._joiner = Joiner(punctuation=style != "plain")
        self._doubled_line_ends = style == "lm1b"
        self._line_just_ended = False

    def push(self, id: int) -> str:
        if id == self._silent_id:
            return ""
        ends_line = id == self._eos_id
        opens_next = ends_line and self._doubled_line_ends and self._line_just_ended
        self._line_just_ended = ends_line and not opens_next
        return "" if opens_next else self._joiner.push("\n" if ends_line else self._words[id])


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
