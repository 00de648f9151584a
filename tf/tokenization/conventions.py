"""Learns how a training text is written, so that scored and generated text can follow it."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Literal

from .special_tokens import DOCUMENT_END_CHAR

_NOT_CONTROLS = bytes([*range(0x20, 0x7F), *range(0x80, 0x100)])
_LATIN_1_CONTROL = re.compile(rb"\xc2[\x80-\x9f]")  # In UTF-8.
_MAX_NORMALIZED = 2**21  # Characters. Normalizing is slow, and so many show the form.
_NEARLY_ALL = 0.9
_FEWEST_SPACES = 0.05  # For each character. English has 0.17, and Chinese next to none.


class TextConventions:
    """Counts what passes through `counting`."""

    def __init__(self) -> None:
        self.text_bytes = 0
        self.controls: set[str] = set()
        self._characters = 0
        self._spaces = 0
        self._line_feeds = 0
        self._carriage_returns = 0
        self._document_ends = 0
        self._normalized = 0
        self._composed = 0  # Accented letters that are one character.
        self._decomposed = 0  # Those that are a letter and an accent.

    def counting(self, pieces: Iterable[str]) -> Iterator[str]:
        """Yields `pieces` unchanged."""
        for piece in pieces:
            data = piece.encode()
            document_ends = piece.count(DOCUMENT_END_CHAR)
            self._document_ends += document_ends
            self.text_bytes += len(data) - document_ends * len(DOCUMENT_END_CHAR.encode())
            self._characters += len(piece)
            self._spaces += data.count(b" ")
            self._count_controls(data)
            if self._normalized < _MAX_NORMALIZED and len(data) > len(piece) + 2 * document_ends:
                self._count_accents(piece)
            yield piece

    def _count_controls(self, data: bytes) -> None:
        controls = data.translate(None, _NOT_CONTROLS)
        self._line_feeds += controls.count(b"\n")
        self._carriage_returns += controls.count(b"\r")
        self.controls.update(map(chr, set(controls)))
        self.controls.update(control.decode() for control in _LATIN_1_CONTROL.findall(data))

    def _count_accents(self, piece: str) -> None:
        self._normalized += len(piece)
        self._composed += max(0, len(unicodedata.normalize("NFD", piece)) - len(piece))
        self._decomposed += max(0, len(piece) - len(unicodedata.normalize("NFC", piece)))

    @property
    def has_carriage_returns(self) -> bool:
        return self._carriage_returns > self._line_feeds / 10

    @property
    def has_only_crlf(self) -> bool:
        return abs(self._carriage_returns - self._line_feeds) < self._line_feeds / 20

    @property
    def lines_are_documents(self) -> bool:
        return self._document_ends > max(1, _NEARLY_ALL * self._line_feeds)

    @property
    def has_spaces_between_words(self) -> bool:
        return self._spaces > _FEWEST_SPACES * self._characters

    @property
    def normal_form(self) -> Literal["NFC", "NFD"] | None:
        """None if the text mixes the two. A text without accents counts as NFC, the usual one."""
        accented = self._composed + self._decomposed
        if self._composed >= _NEARLY_ALL * accented:
            return "NFC"
        return "NFD" if self._decomposed >= _NEARLY_ALL * accented else None
