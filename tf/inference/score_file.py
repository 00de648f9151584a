"""The work of `score`: reads the input, scores each row, and writes the results in order."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ..config.corpus_options import CorpusConfig
from ..config.inference_options import ScoreConfig
from ..config.score_file_options import InputConfig, ScoreFileConfig
from ..data.scored_input import InputOptions, InputRow, ScoredInput, open_scored_input
from ..exp_utils import perplexity
from ..system.console import counted, log
from ..system.errors import UserError
from ..tokenization.token_ids import require_known_ids, text_as_ids
from ..vocabulary import Vocabulary
from . import score_table_words
from .runner import Scorer
from .score_table import Cells, ScoredRow, as_json, rounded, write_table
from .scoring import Score, Text, score_groups
from .text_model import TextModel


def score_file(
    load_model: Callable[[], TextModel],
    files: ScoreFileConfig,
    reading: InputConfig,
    config: ScoreConfig,
    make_scorer: Callable[[TextModel], Scorer] | None = None,
) -> None:
    """Prints a JSON object for each row of the input, or writes the table that --output names.

    `make_scorer` returns what reads a document in place of the plain model.
    """
    corpus_flags = CorpusConfig.among(vars(reading) | vars(files))
    options = InputOptions(files.context_field, rows_are_words=files.word_rows)
    names = _new_columns(files, config)

    def scored_rows(scored_input: ScoredInput) -> Iterator[ScoredRow]:
        model = load_model()  # Only once the input and the output have turned out to be usable.
        scorer = _RowScorer(model, make_scorer(model) if make_scorer else None, files)
        for row, results in scorer.score(scored_input, config):
            yield row, [{name: cells[name] for name in names} for cells in results]
        scorer.log_totals(scored_input.unit)

    with open_scored_input(files.input, CorpusConfig(**corpus_flags), options) as scored_input:
        if scored_input.table:
            log.info(f"Scoring the column {' and '.join(map(repr, scored_input.text_columns))}")
        if files.output:
            write_table(Path(files.output), scored_input, scored_rows(scored_input), names)
            return
        for row, results in scored_rows(scored_input):
            for cells in results:
                print(as_json(_shown_of(row, scored_input) | cells), flush=True)


def _new_columns(files: ScoreFileConfig, config: ScoreConfig) -> list[str]:
    if files.word_rows:
        return ["log_prob", "surprisal", "unknown"]
    if files.word_table:
        return ["word_number", "word", "log_prob", "surprisal", "unknown"]
    names = ["log_prob", "perplexity", "tokens", "unknown", "bits_per_byte"]
    if config.per_token:
        names += ["per_token", "pieces"]
    if config.per_word:
        names.append("per_word")
    if config.entropy:
        names.append("entropy")
    return names


def _shown_of(row: InputRow, scored_input: ScoredInput) -> Cells:
    """Returns what standard output shows of the input. Of a table, that is only the text."""
    shown: Cells = {"text": row.text}
    if not scored_input.table:
        shown = dict(zip(scored_input.columns, row.cells, strict=True))
    if row.text and row.record and row.record.holds_ids:
        shown["ids"] = text_as_ids(row.text)
    return shown


@dataclasses.dataclass
class _Totals:
    scored_rows: int = 0
    rows_without_text: int = 0
    log_prob: float = 0.0
    tokens: int = 0
    unknown: int = 0
    bytes: int = 0


class _RowScorer:
    """Scores the rows of one input, and adds the scores up."""

    def __init__(self, model: TextModel, scorer: Scorer | None, files: ScoreFileConfig) -> None:
        self._model = model
        self._scorer = scorer
        self._vocabulary = model.vocabulary
        self._files = files
        self._totals = _Totals()

    def score(self, scored_input: ScoredInput, config: ScoreConfig) -> Iterator[ScoredRow]:
        """Yields each row with its results."""
        files = self._files
        checked = (list(map(self._checked, batch)) for batch in scored_input.batches)
        scored_input = dataclasses.replace(scored_input, batches=checked)
        if files.word_rows:
            return score_table_words.score_word_rows(
                scored_input, self._score_texts, self._vocabulary, config, files
            )
        if not files.word_table:
            pairs = self._score_rows(scored_input, config)
            return ((row, [_cells_of(score, self._vocabulary)]) for row, score in pairs)
        pairs = self._score_rows(scored_input, dataclasses.replace(config, per_word=True))
        cells_of_words = functools.partial(score_table_words.cells_of_words, self._vocabulary)
        return ((row, cells_of_words(score)) for row, score in pairs)

    def _checked(self, row: InputRow) -> InputRow:
        """Counts a row, and refuses it unless it is of the model's kind: text, or token ids."""
        if row.text is None:
            self._totals.rows_without_text += 1
            return row
        self._totals.scored_rows += 1
        if self._vocabulary.holds_ids:
            require_known_ids(f"{row.context} {row.text}", self._vocabulary.ids, "The input")
            return row._replace(line_end="")  # Ids have no line ends, so a line is a document.
        if row.record and row.record.holds_ids:
            raise UserError(
                "The input is token ids, but the model reads text. Decode the ids to text first."
            )
        return row

    def _score_rows(
        self, scored_input: ScoredInput, config: ScoreConfig
    ) -> Iterator[tuple[InputRow, Score | None]]:
        # With --document the scores lag behind the rows, so the rows wait in `tee`.
        to_score, to_yield = itertools.tee(scored_input.batches)
        has_lines = scored_input.unit == "line" and not self._vocabulary.holds_ids
        scores = self._score_texts(_as_texts(to_score, has_lines), config)
        for row in itertools.chain.from_iterable(to_yield):
            yield row, None if row.text is None else next(scores)

    def _score_texts(
        self, batches: Iterable[Sequence[Text]], config: ScoreConfig
    ) -> Iterator[Score]:
        totals = self._totals
        for scores in score_groups(self._model, batches, config, self._scorer):
            for score in scores:
                totals.log_prob += self._log_prob_of(score)
                totals.tokens += score.tokens
                totals.unknown += score.unknown
                totals.bytes += score.bytes
                yield score

    def _log_prob_of(self, score: Score) -> float:
        """The last of some word rows also pays for its word's ending, which is no token's."""
        if self._files.word_rows and score.per_word is not None:
            return -math.log(2) * sum(word.surprisal for word in score.per_word)
        return score.log_prob

    def log_totals(self, unit: str) -> None:
        """Logs the score of the whole input. `unit` says what a row is."""
        totals = self._totals
        if totals.rows_without_text:
            log.info(f"{counted(totals.rows_without_text, unit)} had no text, and so got no score")
        if not totals.tokens:
            log.info("The input has no token to score")
            return
        figures = [
            f"log_prob {totals.log_prob:.2f}",
            f"perplexity {perplexity(-totals.log_prob / totals.tokens):.2f}",
        ]
        if not self._vocabulary.holds_ids:
            figures.append(f"{-totals.log_prob / math.log(2) / totals.bytes:.4f} bits per byte")
        are_left_out = totals.unknown > 0 and self._vocabulary.unk_id is None
        all_tokens = totals.tokens + totals.unknown if are_left_out else totals.tokens
        figures.append(f"{totals.unknown} unknown ({totals.unknown / all_tokens:.2%})")
        if are_left_out:
            figures.append("left out")
        counts = f"{counted(totals.scored_rows, unit)}, {counted(totals.tokens, 'token')}"
        log.info(f"Scored {counts}: {', '.join(figures)}")


def _as_texts(batches: Iterable[list[InputRow]], has_lines: bool) -> Iterator[list[Text]]:
    line_end = "\n" if has_lines else ""
    for batch in batches:
        texts = []
        for row in batch:
            if row.text is not None:
                line_end = row.line_end or line_end  # A last line without one takes the one before.
                texts.append(Text(row.text, row.context, line_end))
        yield texts


def _cells_of(score: Score | None, vocabulary: Vocabulary) -> Cells:
    """Returns every column that a row may get. A row without text has empty ones."""
    if score is None:
        numbers: Cells = dict.fromkeys(["log_prob", "perplexity", "bits_per_byte"])
        lists: Cells = {name: [] for name in ("per_token", "pieces", "per_word", "entropy")}
        return numbers | {"tokens": 0, "unknown": 0} | lists
    words = [
        word._asdict() | {"surprisal": rounded(word.surprisal)} for word in score.per_word or ()
    ]
    return {
        "log_prob": rounded(score.log_prob),
        "perplexity": rounded(score.perplexity),
        "bits_per_byte": None if vocabulary.holds_ids else rounded(score.bits_per_byte),
        "tokens": score.tokens,
        "unknown": score.unknown,
        "per_token": [(token, rounded(log_prob)) for token, log_prob in score.per_token],
        "pieces": score.pieces,
        "per_word": words,
        "entropy": [rounded(entropy) for entropy in score.entropy or ()],
    }
