"""A long text in pieces that a tokenizer can take one at a time."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from ..system.errors import UserError

MAX_WORD_LENGTH = 2**16
# Stands for the end of a document on the way to the tokenizer. Unicode keeps it for such uses.
MARK = "\ufdd0"

_OVERLONG_WORD = re.compile(rf"\s?\S{{{MAX_WORD_LENGTH + 1}}}")
# After a plain word no tokenizer looks at what follows; after a stop, WikiText's rules do.
_BLANK = r"[^\S\x1c-\x1f]"  # Those four are blank to Python, but not to `tokenizers`.
_CUTS = [re.compile(f"(?s).*{cut}") for cut in (rf"\w(?={_BLANK})", rf"\S(?={_BLANK})", r"\s")]


def between_words(pieces: Iterable[str], length: int = MAX_WORD_LENGTH + 2) -> Iterator[str]:
    """The same text in pieces of at most `length`, cut at places that only the text decides.

    A piece ends with a line if it can, and otherwise with a word if it can.
    """
    text = ""
    for piece in pieces:
        text, start = text + piece, 0
        while len(text) - start > length:
            stop = start + length
            cuts = (found.end() for cut in _CUTS if (found := cut.match(text, start, stop)))
            stop = text.rfind("\n", start, stop) + 1 or next(cuts, stop)
            yield text[start:stop]
            start = stop
        text = text[start:]
    if text:
        yield text


def whole_words(pieces: Iterable[str], name: str, *, any_line_ends: bool = True) -> Iterator[str]:
    """`between_words` for a tokenizer of words. The text is closed with a line end."""
    text, to_lf = "\n", io.IncrementalNewlineDecoder(None, translate=True)
    if any_line_ends:
        pieces = (to_lf.decode(piece or "", final=piece is None) for piece in chain(pieces, [None]))
    for text in between_words(pieces):
        if _OVERLONG_WORD.match(text):
            raise UserError(
                f"{name} has a word of more than {MAX_WORD_LENGTH:,} characters, starting"
                f" {text.lstrip()[:20]!r}. For text without spaces, use --tokenizer=char or bpe."
            )
        yield text.replace(MARK, f"{MARK} ")
    if not text.endswith(("\n", MARK)):
        yield "\n"
