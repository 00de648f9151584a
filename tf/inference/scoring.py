"""Scores texts: the log-probability of each, and on request of its tokens and its words.

texts -> ids (scored_texts.py) -> batches (text_batches.py)
      -> a score for each token (token_measures.py) -> `Score`, with words (word_surprisal.py)
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..config.inference_options import ScoreConfig
from ..exp_utils import perplexity
from ..vocabulary import Vocabulary
from .runner import Scorer
from .scored_texts import ScoringTokenizer, Text, TokenizedText
from .text_batches import MeasuredText, read_in_sequence, read_independently
from .text_model import Prefix, TextModel
from .token_measures import Measure, TokenScores
from .word_surprisal import Word, word_surprisals


@dataclasses.dataclass(frozen=True)
class Score:
    """How likely the model finds `text`. Logarithms are natural.

    `tokens` and `bytes` count what was scored, which includes the line end. `unknown` counts the
    tokens that the vocabulary lacks. `per_token` pairs each scored token with its log-probability,
    and `pieces` spells those tokens as text.

    `per_word` and `entropy` are None unless they were asked for. `entropy` has, for each scored
    token, the entropy of the distribution that it was predicted with, in nats.
    """

    text: str
    log_prob: float
    tokens: int
    unknown: int
    per_token: tuple[tuple[str, float], ...] = dataclasses.field(repr=False)
    pieces: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    per_word: tuple[Word, ...] | None = dataclasses.field(default=None, repr=False)
    bytes: int = 0
    entropy: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)

    @property
    def perplexity(self) -> float:
        return perplexity(-self.log_prob / self.tokens) if self.tokens else math.nan

    @property
    def bits_per_byte(self) -> float:
        return -self.log_prob / math.log(2) / self.bytes if self.tokens and self.bytes else math.nan


def score_groups(
    model: TextModel,
    groups: Iterable[Sequence[Text]],
    config: ScoreConfig,
    scorer: Scorer | None = None,
) -> Iterator[list[Score]]:
    """Yields the scores of all texts, in order. It takes one group of texts at a time.

    With `config.document`, each text follows those before it, and its score may come with a later
    group's. A `scorer`, such as a continuous cache, then reads the texts in the model's place.
    """
    measure = TokenScores(model, word_ends=config.per_word, entropy=config.entropy)
    if config.document:
        measured_groups = _measure_as_one_document(model, groups, config, measure, scorer)
    else:
        measured_groups = _measure_independently(model, groups, config, measure)
    for measured_texts in measured_groups:
        yield [_score(model.vocabulary, text, scores, config) for text, scores in measured_texts]


def _measure_independently(
    model: TextModel, groups: Iterable[Sequence[Text]], config: ScoreConfig, measure: Measure
) -> Iterator[list[MeasuredText]]:
    tokenizer = ScoringTokenizer(model, config)
    for texts in groups:
        tokenized = tokenizer.tokenize_independent(texts)
        measured = read_independently(model, tokenized, measure, config.batch_size)
        yield list(zip(tokenized, measured, strict=True))


def _measure_as_one_document(
    model: TextModel,
    groups: Iterable[Sequence[Text]],
    config: ScoreConfig,
    measure: Measure,
    scorer: Scorer | None,
) -> Iterator[list[MeasuredText]]:
    tokenizer = ScoringTokenizer(model, config)
    context = Prefix(model, config.context)
    # Only the first text continues the context's last word. The others follow a line end.
    prefixes = itertools.chain([context], itertools.repeat(Prefix(model)))
    tokenized_groups = (
        [tokenizer.tokenize_in_sequence(text, next(prefixes)) for text in texts] for texts in groups
    )
    return read_in_sequence(model, context, tokenized_groups, measure, scorer)


def _score(
    vocabulary: Vocabulary, text: TokenizedText, token_scores: np.ndarray, config: ScoreConfig
) -> Score:
    scored = slice(text.scored_tokens)
    log_probs = token_scores["log_prob"][scored].tolist()

    per_token: tuple[tuple[str, float], ...] = ()
    pieces: tuple[str, ...] = ()
    if config.per_token:
        ids = text.ids[scored].tolist()
        per_token = tuple(zip([vocabulary.tokens[id] for id in ids], log_probs, strict=True))
        pieces = tuple(map(vocabulary.spelling, ids))
    per_word = None
    if config.per_word:
        per_word = word_surprisals(vocabulary, text, token_scores, with_end=config.end_of_line)

    return Score(
        text=text.text,
        log_prob=math.fsum(log_probs),
        tokens=text.scored_tokens,
        unknown=text.encoded.unknown_tokens,
        per_token=per_token,
        pieces=pieces,
        per_word=per_word,
        bytes=text.scored_bytes,
        entropy=tuple(token_scores["entropy"][scored].tolist()) if config.entropy else None,
    )
