"""Cuts a long text into pieces that a tokenizer can take one at a time.

The places of the cuts depend only on the text, and no token reaches across one. So a text has the
same tokens however it was read.
"""

import io
import re
from collections.abc import Iterable, Iterator

from ..system.errors import UserError
from .special_tokens import DOCUMENT_END_CHAR

MAX_WORD_LENGTH = 2**16

_OVERLONG_WORD = re.compile(rf"\s?\S{{{MAX_WORD_LENGTH + 1}}}")
_SPACE = r"[^\S\x1c-\x1f]"  # Python takes those four for white space, but `tokenizers` does not.
# Where to cut a line that is too long, best first. After a letter is best, because WikiText's
# rules look at the word that follows a full stop.
_CUTS_WITHIN_A_LINE = [
    re.compile(rf".*\w(?={_SPACE})", re.DOTALL),
    re.compile(rf".*\S(?={_SPACE})", re.DOTALL),
    re.compile(r".*\s", re.DOTALL),
]


def cut_between_words(pieces: Iterable[str], length: int = MAX_WORD_LENGTH + 2) -> Iterator[str]:
    """Yields the same text in pieces of at most `length` characters.

    A piece ends at the end of a line if it can, and otherwise at the end of a word if it can.
    """
    text = ""
    for piece in pieces:
        text += piece
        start = 0
        while len(text) - start > length:
            stop = _last_cut(text, start, start + length)
            yield text[start:stop]
            start = stop
        text = text[start:]
    if text:
        yield text


def _last_cut(text: str, start: int, stop: int) -> int:
    last_line_end = text.rfind("\n", start, stop)
    if last_line_end >= 0:
        return last_line_end + 1
    for pattern in _CUTS_WITHIN_A_LINE:
        match = pattern.match(text, start, stop)
        if match:
            return match.end()
    return stop


def cut_into_whole_words(
    pieces: Iterable[str], source: str, *, cr_ends_lines: bool = True
) -> Iterator[str]:
    """Cuts a text for a tokenizer of words, and ends it with a line end if it has none.

    With `cr_ends_lines`, CRLF and CR become LF. `source` names the text in messages.
    """
    if cr_ends_lines:
        pieces = _with_lf_line_ends(pieces)
    piece = "\n"
    for piece in cut_between_words(pieces):
        if _OVERLONG_WORD.match(piece):
            raise UserError(
                f"{source} has a word of more than {MAX_WORD_LENGTH:,} characters, starting"
                f" {piece.lstrip()[:20]!r}. For text without spaces, use --tokenizer=char or bpe."
            )
        yield piece.replace(DOCUMENT_END_CHAR, f"{DOCUMENT_END_CHAR} ")
    if not piece.endswith(("\n", DOCUMENT_END_CHAR)):
        yield "\n"


def _with_lf_line_ends(pieces: Iterable[str]) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(None, translate=True)
    for piece in pieces:
        yield decoder.decode(piece)
    yield decoder.decode("", final=True)
