"""Turns a corpus of words into numbers quickly, by NVIDIA's rules for the lines of a data set."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ..config.corpus_options import MAX_VOCABULARY, Dataset
from ..system.errors import UserError
from .pieces import cut_into_whole_words
from .word_cache import WordCache


class WordNumbers:
    """Splits text at white space, and gives each word the number that `number_of` returns.

    `rules` says which tokens go around each line. Without `cr_ends_lines`, only LF ends a line.
    """

    def __init__(
        self, number_of: Callable[[str], int], rules: Dataset, *, cr_ends_lines: bool
    ) -> None:
        self._cache = WordCache(number_of)
        self._rules = rules
        self._cr_ends_lines = cr_ends_lines

    def __call__(self, text: Iterable[str], source: str) -> Iterator[np.ndarray]:
        """Yields the numbers of a text in pieces. `source` names it in messages."""
        line_start = self._rules.line_start
        line_end = self._rules.line_end
        starts_line = True
        for piece in cut_into_whole_words(text, source, cr_ends_lines=self._cr_ends_lines):
            if self._rules.lower_case:
                piece = piece.lower()
            # A piece's last line end opens no new line, because the text may end there.
            before = line_start if starts_line else ""
            starts_line = piece.endswith("\n")
            after = line_end if starts_line else ""
            words = piece.removesuffix("\n").replace("\n", f" {line_end} {line_start} ")
            yield self._cache.numbers(f"{before} {words} {after}")


class NewWordNumbers(WordNumbers):
    """Numbers the words of a new vocabulary as they first occur, starting with `first_words`."""

    def __init__(self, first_words: Sequence[str], rules: Dataset, *, cr_ends_lines: bool) -> None:
        self._numbers = collections.defaultdict[str, int](itertools.count().__next__)
        super().__init__(self._numbers.__getitem__, rules, cr_ends_lines=cr_ends_lines)
        self._cache.numbers(" ".join(first_words))

    def __call__(self, text: Iterable[str], source: str) -> Iterator[np.ndarray]:
        for numbers in super().__call__(text, source):
            require_few_words(len(self._numbers))
            yield numbers

    @property
    def words(self) -> list[str]:
        """The words so far, in the order of their numbers."""
        return list(self._numbers)


def require_few_words(count: int) -> None:
    if count > MAX_VOCABULARY:
        raise UserError(
            f"The text has over {MAX_VOCABULARY:,} different words. Use --tokenizer=bpe."
        )
