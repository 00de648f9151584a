"""Adds the log-probabilities of tokens up to the surprisal of each word.

With subwords, characters or bytes, the tokens of "re" also begin "real". The word is only certain
to be "re" once the next token starts with white space. So the probability of a word includes the
probability that it ends there, which is taken from that next token:

    log P(word)      = Σ log P(its tokens) + log P(a word ends after it)
                                           - log P(a word ends before it)

This is the correction of Pimentel and Meister (arXiv 2406.14561). It only moves log-probability
from one entry to the one before, so the entries still add up to the whole text.
"""

import math
import re
from typing import NamedTuple

import numpy as np

from ..vocabulary import UNKNOWN, Vocabulary
from .scored_texts import TokenizedText
from .text_model import EncodedText

_WORD_OR_LINE_END = re.compile(r"\S+|\r\n?|\n")


class Word(NamedTuple):
    """One entry of `Score.per_word`: a word, a line end, or "" for the end of the text.

    `word` is `text[start:end]`, and `surprisal` is in bits. A word is `unknown` if the vocabulary
    lacks any of its tokens. Its surprisal is then too low.
    """

    word: str
    start: int
    end: int
    surprisal: float
    unknown: bool = False


def word_surprisals(
    vocabulary: Vocabulary, text: TokenizedText, token_scores: np.ndarray, *, with_end: bool
) -> tuple[Word, ...]:
    """Returns an entry for each word and line end. `token_scores` is the result of `TokenScores`.

    `with_end` adds a last entry, for the end of the text. It also gets what no other entry does:
    the probability that the context's last word ends.
    """
    spans = [match.span() for match in _WORD_OR_LINE_END.finditer(text.text)]
    is_word = np.array([not text.text[start].isspace() for start, _ in spans] + [False])
    end_entry = len(spans)

    encoded_entries = np.minimum(_entry_of_each_id(vocabulary, text.encoded), end_entry)
    is_unknown = text.encoded.ids == UNKNOWN
    unknown_entries = set(encoded_entries[is_unknown].tolist())
    if vocabulary.unk_id is None:  # Unknown tokens were left out, so they have no score.
        encoded_entries = encoded_entries[~is_unknown]
    # The tokens that were added after the text's own belong to its end.
    entries = np.append(encoded_entries, np.full(len(token_scores), end_entry))[: len(token_scores)]

    log_probs = np.zeros(end_entry + 1)
    scored = slice(text.scored_tokens)
    np.add.at(log_probs, entries[scored], token_scores["log_prob"][scored])

    # Move the probability of each word's end to that word, from the entry of the token after it.
    previous_entries = np.append(end_entry, entries)[:-1]
    follows_a_word = (previous_entries != entries) & is_word[previous_entries]
    follows_a_word[:1] = bool(text.prefix.tail[-1:].strip())
    word_end_log_probs = token_scores["word_end_log_prob"] * follows_a_word
    np.add.at(log_probs, previous_entries, word_end_log_probs)
    np.subtract.at(log_probs, entries, word_end_log_probs)

    surprisals = (0 - log_probs / math.log(2)).tolist()  # Negating 0 would give -0.0.
    if with_end:
        spans.append((len(text.text), len(text.text)))
    return tuple(
        Word(text.text[start:end], start, end, surprisals[entry], entry in unknown_entries)
        for entry, (start, end) in enumerate(spans)
    )


def _entry_of_each_id(vocabulary: Vocabulary, encoded: EncodedText) -> np.ndarray:
    """Returns the number of the word or line end that each id belongs to.

    A space belongs to what follows it, and an end-of-document token to the line end before it.
    """
    has_text = encoded.ids != vocabulary.document_end_id
    all_starts = vocabulary.spans(encoded.before + encoded.text)[:, 0] - len(encoded.before)
    token_starts = all_starts[len(all_starts) - has_text.sum() :]  # Without those of `before`.
    entry_ends = [match.end() for match in _WORD_OR_LINE_END.finditer(encoded.text)]
    entries = np.searchsorted(entry_ends, token_starts, side="right")
    return entries[has_text.cumsum() - 1]
