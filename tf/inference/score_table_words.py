"""Tables with a row for each word: as the input (--word_rows), and as the output (--word_table)."""

import bisect
import collections
import dataclasses
import functools
import itertools
import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ..config.inference_options import ScoreConfig
from ..config.score_file_options import ScoreFileConfig
from ..data.readers.score_columns import is_score_column
from ..data.scored_input import InputRow, ScoredInput
from ..system.errors import UserError
from ..system.text_files import MAX_SCORED_LENGTH, too_long
from ..vocabulary import UNKNOWN, Vocabulary
from .score_table import Cells, ScoredRow, rounded
from .scoring import Score, Text

ScoreTexts = Callable[[Iterable[Sequence[Text]], ScoreConfig], Iterator[Score]]

_TEXTS_AT_ONCE = 1024


def cells_of_words(vocabulary: Vocabulary, score: Score | None) -> list[Cells]:
    """Returns a row for each word of a scored text. A text without words keeps one empty row."""
    words = [word for word in (score and score.per_word) or () if word.word.strip()]
    if not words:
        return [dict.fromkeys(["word_number", "word", "log_prob", "surprisal", "unknown"])]
    return [
        {"word_number": number, "word": word.word}
        | _cells_of_word(word.surprisal, _unknown_tokens(vocabulary, word.word))
        for number, word in enumerate(words, start=1)
    ]


def score_word_rows(
    scored_input: ScoredInput,
    score_texts: ScoreTexts,
    vocabulary: Vocabulary,
    config: ScoreConfig,
    files: ScoreFileConfig,
) -> Iterator[ScoredRow]:
    """Joins the rows of each group into a running text, and yields each row with its surprisal.

    Unless a flag says how the rows are grouped, the table must look like one text.
    """
    rows = list(scored_input.rows())
    if not files.group_by and files.documents != "files":
        _require_one_text(rows, scored_input.text_columns)
    words = [vocabulary.with_own_normal_form(" ".join((row.text or "").split())) for row in rows]
    has_spaces = _has_spaces_between_words(vocabulary, words)

    groups_of_text = _groups_of_each_text(rows, words)
    texts = [_RunningText(own, has_spaces, config.context) for own in groups_of_text]
    config = dataclasses.replace(
        config, per_word=has_spaces, per_token=not has_spaces, end_of_line=False
    )
    # A group is a record, as a stimulus of --word_table is, so that both get the same surprisals.
    line_end = "" if files.group_by else "\n"
    batches = (
        [Text(text.text, line_end=line_end) for text in texts[start : start + _TEXTS_AT_ONCE]]
        for start in range(0, len(texts), _TEXTS_AT_ONCE)
    )
    surprisals = np.full(len(rows), math.nan)
    scores = score_texts(batches, config)
    for text, groups, score in zip(texts, groups_of_text.values(), scores, strict=True):
        surprisals[groups] = text.by_word(score) if has_spaces else text.by_token(score, vocabulary)

    unknown_tokens = functools.cache(functools.partial(_unknown_tokens, vocabulary))
    for row, word, surprisal in zip(rows, words, surprisals.tolist(), strict=True):
        yield row, [_cells_of_word(surprisal, unknown_tokens(word))]


def _groups_of_each_text(
    rows: Sequence[InputRow], words: Sequence[str]
) -> dict[tuple[str, ...], list[list[int]]]:
    """Returns the words of each distinct text, with the rows of every group that has that text."""
    rows_of_group = collections.defaultdict(list)
    for index, (row, word) in enumerate(zip(rows, words, strict=True)):
        if word:
            rows_of_group[row.group].append(index)
    # Every subject of an experiment reads the same sentences, and each is scored only once.
    groups_of_text = collections.defaultdict(list)
    for indices in rows_of_group.values():
        groups_of_text[tuple(words[index] for index in indices)].append(indices)
    return groups_of_text


class _RunningText:
    """The text of some rows. Its methods return the surprisal of each row, in bits."""

    def __init__(self, words: Sequence[str], has_spaces: bool, context: str) -> None:
        space = " " if has_spaces else ""
        start = space if context[-1:].strip() else ""
        self.text = start + space.join(words)
        if len(self.text) > MAX_SCORED_LENGTH:
            raise too_long("The running text of the rows", MAX_SCORED_LENGTH)
        lengths = (len(word) + len(space) for word in words)
        self._ends = list(itertools.accumulate(lengths, initial=len(start) - len(space)))[1:]

    def by_word(self, score: Score) -> np.ndarray:
        """A row may have several words. Each includes the chance that it ends where it does."""
        surprisals = np.zeros(len(self._ends))
        for word in score.per_word or ():
            surprisals[bisect.bisect_left(self._ends, word.end)] += word.surprisal
        return surprisals

    def by_token(self, score: Score, vocabulary: Vocabulary) -> np.ndarray:
        """Without spaces a subword may span rows, which share it by their characters in it."""
        spans = vocabulary.spans(self.text)
        if vocabulary.unk_id is None:  # Unknown tokens are not scored.
            spans = spans[vocabulary.lookup(self.text) != UNKNOWN]
        bits = [-log_prob / math.log(2) for _, log_prob in score.per_token]
        of_each_character = np.zeros(len(self.text))
        # A space at the end of the context may be one more token, which counts for the first row.
        extra = max(0, len(bits) - len(spans))
        of_each_character[0] += sum(bits[:extra])
        for (start, end), token_bits in zip(spans.tolist(), bits[extra:], strict=False):
            of_each_character[start : max(end, start + 1)] += token_bits / max(1, end - start)
        return np.add.reduceat(of_each_character, [0, *self._ends[:-1]])


def _cells_of_word(surprisal: float, unknown: int) -> Cells:
    log_prob = -surprisal * math.log(2)
    return {"log_prob": rounded(log_prob), "surprisal": rounded(surprisal), "unknown": unknown}


def _unknown_tokens(vocabulary: Vocabulary, word: str) -> int:
    ids = vocabulary.lookup(vocabulary.with_own_normal_form(word))
    return int(np.count_nonzero(ids == UNKNOWN))


def _has_spaces_between_words(vocabulary: Vocabulary, words: Sequence[str]) -> bool:
    """Follows the model's corpus. If that is unknown, Chinese and Japanese get no spaces."""
    if vocabulary.kind == "word":
        return True
    if vocabulary.spaces_between_words is not None:
        return vocabulary.spaces_between_words
    first_letters = [word[0] for word in words if word]
    names = (unicodedata.name(letter, "") for letter in first_letters)
    unspaced = sum(name.startswith(("CJK", "HIRAGANA", "KATAKANA")) for name in names)
    return unspaced <= len(first_letters) / 2


def _require_one_text(rows: Sequence[InputRow], text_columns: Sequence[str]) -> None:
    """Asks the user if some column seems to divide the rows into items or subjects."""
    all_fields = [row.record.fields for row in rows if row.record and row.record.fields]
    names = [name for name in all_fields[0] if name not in text_columns] if all_fields else []
    grouping = [
        name
        for name in names
        if not is_score_column(name) and _comes_in_runs([fields.get(name) for fields in all_fields])
    ]
    if grouping:
        flags = " ".join(f"--group_by={name!r}" for name in grouping[:4])
        raise UserError(
            f"The column {grouping[0]!r} seems to divide the rows into several texts. To score each"
            f" text alone, name the columns that tell them apart, as in {flags}. If all rows are"
            " one running text, give --documents=files."
        )


def _comes_in_runs(values: Sequence[object]) -> bool:
    """Returns whether values change, but nearly always stay the same for several rows."""
    runs = [(value, len(list(run))) for value, run in itertools.groupby(values)]
    lengths = [length for value, length in runs if isinstance(value, str | int | float)]
    return len(lengths) > 1 and sum(length > 1 for length in lengths) >= 0.9 * len(lengths)
