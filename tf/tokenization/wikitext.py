"""Splits raw text as WikiText is split.

Hello, (world) costs 1,000.50 in a well-known shop
Hello , ( world ) costs 1 @,@ 000 @.@ 50 in a well @-@ known shop
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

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
_ABBREVIATION = re.compile(
    r"(?:Mrs?|Ms|Dr|Prof|St|Jr|Sr|Rev|Gov|Gen|Col|Maj|Capt|Lt|Sgt|Nr|Op|Bros|Inc|Ltd|pp|vs|var|ssp)\."
)
# Abbreviations that are also words, with which a sentence may end.
_ALSO_A_WORD = re.compile(r"(?:Nos?|lit)\.")
_GOES_ON = re.compile(r"<unk>|<UNK>|\S*\d|[IVX]{2,}$")
_STOP_ON_A_WORD = re.compile(r"\S*[^\W\d_]{2}[,;!?]|[^\W\d_]{3,}\.")


def is_prose(counts: Iterable[tuple[str, int]]) -> bool:
    """Whether punctuation stands on these words, as in raw text, more often than on its own."""
    balance = 0
    for word, count in counts:
        if word[-1:] in ",.;!?":
            balance += -count if len(word) == 1 else count * bool(_STOP_ON_A_WORD.fullmatch(word))
    return balance > 0


def split_words(
    words: Sequence[str], ids: Mapping[str, int], *, mark_joins: bool
) -> Iterator[list[str]]:
    """The tokens of each word of text that was cut at its spaces.

    A word that has an id is a token already. Without `mark_joins`, numbers and hyphenated words
    stay whole, as in One Billion Word.
    """
    for previous, word, following in zip(["", *words], words, [*words[1:], ""], strict=False):
        # WikiText-103 has "world." from the few places where a small letter came next.
        ends_sentence = (
            word.endswith(".")
            and word[:-1].isalpha()
            and not (following[:1].islower() or _is_abbreviation(previous, word, following, ids))
        )
        if (word in ids and not ends_sentence) or word.isalnum() or _CLITIC.fullmatch(word):
            yield [word]
        else:
            yield _split(previous, word, following, ids, mark_joins)


def _split(
    previous: str, word: str, following: str, ids: Mapping[str, int], mark_joins: bool
) -> list[str]:
    pieces = _PIECE.findall(re.sub(r"(?<=\w)’(?=\w)", "'", word))
    tokens: list[str] = []
    glue = False
    for before, piece, after in zip(["", *pieces], pieces, [*pieces[1:], ""], strict=False):
        left, right = before.rstrip(">")[-1:], after.lstrip("<")[:1]  # <unk> is a word.
        joins = (piece == "-" and left.isalnum() and right.isalnum()) or (
            piece in ",." and left.isdigit() and right.isdigit()
        )
        earlier = tokens[-2] if len(tokens) > 1 else previous
        abbreviates = piece == "." and _is_abbreviation(
            earlier, before + piece, after or following, ids
        )
        if joins and mark_joins:
            tokens.append(f"@{piece}@")
        elif joins or glue or abbreviates:
            tokens[-1] += piece
        else:
            tokens.append(piece)
        glue = joins and not mark_joins
    return tokens


def _is_abbreviation(previous: str, word: str, following: str, ids: Mapping[str, int]) -> bool:
    """A common one, an initial, or a word that is more frequent with its dot than without."""
    stem = word[:-1]
    if _ABBREVIATION.fullmatch(word):
        return True
    if _ALSO_A_WORD.fullmatch(word):  # As in "No. 5" and "(lit. 'dog')".
        goes_on = following[:1].islower() or following == "," or _GOES_ON.match(following)
        return bool(goes_on or previous == "(") and (word in ids or stem not in ids)
    if not (stem.isalpha() and word in ids):
        return False
    return len(stem) == 1 or ids[word] < ids.get(stem, len(ids))


def spelt(token: str) -> str:
    """A token as it stood in raw text."""
    return _JOINERS.get(token, token)
