"""Splits raw text as WikiText is split, and joins such tokens back into readable text.

Hello, (world) costs 1,000.50 in a well-known shop
Hello , ( world ) costs 1 @,@ 000 @.@ 50 in a well @-@ known shop
"""

import re
import unicodedata
from collections.abc import Container

_JOINERS = {"@-@": "-", "@,@": ",", "@.@": "."}
_ACCENTS = "\u0300-\u036f"
_PIECE = re.compile(
    rf"""
      <unk> | <UNK> | <eos> | <formula> | @[-,.]@
    | \.{{2,}}
    | (?:[^\W\d_]\.){{2,}}(?!\w)                    # U.S.
    | (?<=\w)'[^\W\d_][\w{_ACCENTS}]*               # The end of "don't".
    | [\w{_ACCENTS}]+
    | .
    """,
    re.VERBOSE,
)
_CLITIC = re.compile(r"'(?:s|t|d|m|re|ve|ll)", re.IGNORECASE)
_ABBREVIATIONS = {"Mr.", "Mrs.", "Ms.", "Dr.", "St.", "Jr.", "Sr.", "vs.", "No."}
_TIGHT_LEFT = {*",.;:!?%)]}”’…", "..."}
_TIGHT_RIGHT = {*"([{“‘#"}


def split_word(word: str, known: Container[str], *, mark_joins: bool = True) -> list[str]:
    """The tokens of one run of non-space characters. A `known` one is a token already.

    Without `mark_joins`, numbers and hyphenated words stay whole, as in One Billion Word.
    """
    if word in known or word.isalnum() or _CLITIC.fullmatch(word):
        return [word]
    pieces = _PIECE.findall(re.sub(r"(?<=\w)’(?=\w)", "'", word))
    tokens: list[str] = []
    glue = False
    for before, piece, after in zip(["", *pieces], pieces, [*pieces[1:], ""], strict=False):
        left, right = before[-1:], after[:1]
        joins = (piece == "-" and left.isalnum() and right.isalnum()) or (
            piece in ",." and left.isdigit() and right.isdigit()
        )
        if joins and mark_joins:
            tokens.append(f"@{piece}@")
        elif joins or glue or (piece == "." and _is_abbreviation(before + piece, known)):
            tokens[-1] += piece
        else:
            tokens.append(piece)
        glue = joins and not mark_joins
    return tokens


def _is_abbreviation(word: str, known: Container[str]) -> bool:
    return word in _ABBREVIATIONS or (word[0].isalpha() and word in known)


class Joiner:
    """Puts spaces between tokens where a writer would, one token at a time."""

    def __init__(self, *, punctuation: bool) -> None:
        self._punctuation = punctuation
        self._tight = True
        self._in_quotes = False

    def push(self, token: str) -> str:
        tight_left = tight_right = False
        if token == "\n":
            tight_left, tight_right, self._in_quotes = True, True, False
        elif not self._punctuation:
            pass
        elif token in _JOINERS:
            token, tight_left, tight_right = _JOINERS[token], True, True
        elif token == '"':
            tight_left, tight_right = self._in_quotes, not self._in_quotes
            self._in_quotes = not self._in_quotes
        else:
            tight_left = token in _TIGHT_LEFT or (token[:1] == "'" and token[1:].isalpha())
            currency = len(token) == 1 and unicodedata.category(token) == "Sc"
            tight_right = token in _TIGHT_RIGHT or currency
        space = "" if self._tight or tight_left else " "
        self._tight = tight_right
        return space + token
