"""Computes a model's mean loss on a text. `eval` and `Model.evaluate` both run this.

It prints no results. evaluation_log.py does that for the command.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..config.command_settings import EvalSettings
from ..config.model_options import ContextConfig
from ..exp_utils import perplexity
from ..nn import memory_estimate
from ..nn.padding import PADDING
from ..system import startup
from ..system.errors import UserError
from .batch_scoring import ScoredBatches, score_batches
from .continuous_cache import ContinuousCache
from .evaluation_data import EvaluationBatches, EvaluationData, Split
from .fitting import choose_cache_config
from .onnx_backend import OnnxBackend
from .runner import InferenceBackend, Scorer

# The batch size at which dynamic evaluation measures the gradients on the training text.
GRADIENT_STATISTICS_BATCH_SIZE = 8
_HOW_TO_SAVE_MEMORY = "Lower --eval_batch_size, --tgt_len or --mem_len."

MakeScorer = Callable[[int], Scorer]  # Returns a scorer for a batch size.


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """How well a model predicts a text.

    `loss` is the mean over the scored `tokens`, in nats. `bits_per_byte` is None where the bytes of
    the text are unknown: for token ids, and for a split that is tokenized into words.
    """

    loss: float
    perplexity: float
    bits_per_byte: float | None
    tokens: int


class LossTotals(NamedTuple):
    """Sums over all scored tokens. `text_bytes` is 0 if it is unknown."""

    loss: float
    tokens: int
    text_bytes: int

    def averaged(self) -> Evaluation:
        mean_loss = self.loss / self.tokens
        bits_per_byte = self.loss / self.text_bytes / math.log(2) if self.text_bytes else None
        return Evaluation(mean_loss, perplexity(mean_loss), bits_per_byte, self.tokens)


def evaluate_batches(
    scorer: Scorer,
    batches: EvaluationBatches,
    on_scored: Callable[[ScoredBatches], None] | None = None,
) -> LossTotals:
    """Scores the batches in order, each with the memory of those before it."""
    total_loss = 0.0
    tokens = 0
    bytes_of_tokens = 0
    for scored in score_batches(scorer, batches.batches, timed=True):
        labels = scored.labels[scored.labels != PADDING]
        total_loss += float(scored.losses.sum(dtype=np.float64))
        tokens += len(labels)
        if batches.token_bytes is not None:
            bytes_of_tokens += int(batches.token_bytes[labels].sum())
        if on_scored:
            on_scored(scored)
    text_bytes = bytes_of_tokens if batches.text_bytes is None else batches.text_bytes
    return LossTotals(total_loss, tokens, text_bytes)


def with_cache_if_asked(
    settings: EvalSettings,
    data: EvaluationData,
    make_scorer: MakeScorer,
    batch_size: int,
    tgt_len: int,
) -> Scorer:
    """Returns the scorer for `batch_size`. Under --cache, it gets a fitted continuous cache."""
    if not settings.cache.cache:
        return make_scorer(batch_size)
    scored = data.text.split if isinstance(data.text, Split) else data.text.pieces
    config = choose_cache_config(
        settings, scored, data.corpus, data.vocabulary, lambda: make_scorer(1), tgt_len
    )
    return ContinuousCache(make_scorer(batch_size), config)


def require_memory_to_evaluate(
    backend: InferenceBackend, context: ContextConfig, batch_size: int, *, dynamic: bool = False
) -> None:
    """Refuses an evaluation that the host has no memory for. A GPU raises its own error."""
    if not isinstance(backend, OnnxBackend) and startup.has_gpu():
        return
    model = backend.config
    needed: float = memory_estimate.inference_bytes(model, context, batch_size)
    if dynamic:
        largest_batch = max(batch_size, GRADIENT_STATISTICS_BATCH_SIZE)
        needed = memory_estimate.training_bytes(model, context, largest_batch)
        needed += memory_estimate.weight_bytes(model, copies=3)
    memory_estimate.require_memory(needed, "This evaluation", _HOW_TO_SAVE_MEMORY)


@contextlib.contextmanager
def explaining_out_of_memory(backend: InferenceBackend) -> Iterator[None]:
    """Turns the backend's out-of-memory error into a message that says what to change."""
    try:
        yield
    except backend.memory_errors:
        raise UserError(f"The evaluation is out of memory. {_HOW_TO_SAVE_MEMORY}") from None
