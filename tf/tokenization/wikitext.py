"""Splits raw text into tokens as WikiText is split, so that a WikiText model can read it.

Raw:      Hello, (world) costs 1,000.50 in a well-known shop
WikiText: Hello , ( world ) costs 1 @,@ 000 @.@ 50 in a well @-@ known shop
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

_RAW_SPELLINGS = {"@-@": "-", "@,@": ",", "@.@": "."}
_ACCENTS = "\u0300-\u036f"
_PIECE = re.compile(
    rf"""
      <unk> | <UNK> | <eos> | <formula> | @[-,.]@   # WikiText's own tokens.
    | \.{{2,}}                                      # An ellipsis.
    | (?:[^\W\d_]\.){{2,}}(?!\w)                    # U.S.
    | (?<=\w)'[^\W\d_][\w{_ACCENTS}]*               # The end of "don't".
    | [\w{_ACCENTS}]+                               # A word or a number.
    | .                                             # A punctuation mark.
    """,
    re.VERBOSE,
)
_CURLY_APOSTROPHE = re.compile(r"(?<=\w)’(?=\w)")
_CLITIC = re.compile(r"'(?:s|t|d|m|re|ve|ll)", re.IGNORECASE)
_ABBREVIATION = re.compile(
    r"(?:Mrs?|Ms|Dr|Prof|St|Jr|Sr|Rev|Gov|Gen|Col|Maj|Capt|Lt|Sgt|Nr|Op|Bros|Inc|Ltd|pp|vs|var|ssp)\."
)
_ABBREVIATION_OR_WORD = re.compile(r"(?:Nos?|lit)\.")  # "No. 5", but also "He said No."
_NUMBER_OR_UNKNOWN = re.compile(r"<unk>|<UNK>|\S*\d|[IVX]{2,}$")
_WORD_WITH_PUNCTUATION = re.compile(r"\S*[^\W\d_]{2}[,;!?]|[^\W\d_]{3,}\.")


def raw_spelling(token: str) -> str:
    """Returns a token as it stood in the raw text: `-` for `@-@`."""
    return _RAW_SPELLINGS.get(token, token)


def is_raw_prose(word_counts: Iterable[tuple[str, int]]) -> bool:
    """Returns whether punctuation is attached to a word more often than it stands alone."""
    attached = 0
    alone = 0
    for word, count in word_counts:
        if word[-1:] not in ",.;!?":
            continue
        if len(word) == 1:
            alone += count
        elif _WORD_WITH_PUNCTUATION.fullmatch(word):
            attached += count
    return attached > alone


def split_words(
    words: Sequence[str], ids: Mapping[str, int], *, mark_joins: bool
) -> Iterator[list[str]]:
    """Yields the tokens of each of `words`, which is a text that was split at white space.

    `ids` is the vocabulary, in order of falling frequency. Without `mark_joins`, numbers and
    hyphenated words stay whole, as in One Billion Word.
    """
    for previous, word, following in _with_neighbours(words):
        # WikiText-103 has tokens such as "world.", which must not swallow the end of a sentence.
        is_token = word in ids and not _ends_sentence(previous, word, following, ids)
        if is_token or word.isalnum() or _CLITIC.fullmatch(word):
            yield [word]
        else:
            yield _split_word(previous, word, following, ids, mark_joins)


def _with_neighbours(items: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    return zip(["", *items], items, [*items[1:], ""], strict=False)


def _ends_sentence(previous: str, word: str, following: str, ids: Mapping[str, int]) -> bool:
    if not (word.endswith(".") and word[:-1].isalpha()) or following[:1].islower():
        return False
    return not _is_abbreviation(previous, word, following, ids)


def _split_word(
    previous: str, word: str, following: str, ids: Mapping[str, int], mark_joins: bool
) -> list[str]:
    """Splits the punctuation off one word."""
    pieces = _PIECE.findall(_CURLY_APOSTROPHE.sub("'", word))
    tokens: list[str] = []
    follows_a_join = False
    for before, piece, after in _with_neighbours(pieces):
        is_join = _joins_its_neighbours(before, piece, after)
        earlier = tokens[-2] if len(tokens) > 1 else previous
        ends_abbreviation = piece == "." and _is_abbreviation(
            earlier, before + piece, after or following, ids
        )
        if is_join and mark_joins:
            tokens.append(f"@{piece}@")
        elif is_join or follows_a_join or ends_abbreviation:
            tokens[-1] += piece
        else:
            tokens.append(piece)
        follows_a_join = is_join and not mark_joins
    return tokens


def _joins_its_neighbours(before: str, piece: str, after: str) -> bool:
    """Returns whether `piece` is a hyphen within a word, or a comma or a point within a number."""
    # Without its brackets, <unk> counts as a word.
    left = before.rstrip(">")[-1:]
    right = after.lstrip("<")[:1]
    if piece == "-":
        return left.isalnum() and right.isalnum()
    return piece in (",", ".") and left.isdigit() and right.isdigit()


def _is_abbreviation(previous: str, word: str, following: str, ids: Mapping[str, int]) -> bool:
    """Returns whether the full stop at the end of `word` belongs to the word."""
    stem = word[:-1]
    if _ABBREVIATION.fullmatch(word):
        return True
    if _ABBREVIATION_OR_WORD.fullmatch(word):
        return _is_within_sentence(previous, following) and (word in ids or stem not in ids)
    if not (stem.isalpha() and word in ids):
        return False
    is_initial = len(stem) == 1
    is_more_frequent_with_stop = ids[word] < ids.get(stem, len(ids))
    return is_initial or is_more_frequent_with_stop


def _is_within_sentence(previous: str, following: str) -> bool:
    """Tells "(lit. Dog)" and "No. 5" from the end of a sentence, by the words around them."""
    if previous == "(" or following == "," or following[:1].islower():
        return True
    return bool(_NUMBER_OR_UNKNOWN.match(following))
