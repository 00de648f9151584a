"""The loss of a split, token by token, with the original's log lines and report."""

import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from ..config.evaluation import EvalConfig
from ..config.model import ContextConfig
from ..console import log, nvidia_log, progress_bar
from ..data_utils import Batch
from ..exp_utils import Profiler, Report, SpeedMeter, loss_columns, perplexity
from ..model import TransformerXL
from ..nn.adaptive import PADDING
from .cache import CachedModel
from .passes import Reader, segments_at_once

_WARM_UP, _TIMED_ALONE = 2, 10  # Batches.


class Scorer(Protocol):
    """Scores the next ids of each stream. It is quickest on `segments_at_once` segments a call."""

    segments_at_once: int

    def __call__(self, batch: Batch) -> np.ndarray:
        """Each label's loss, and 0 where it is PADDING."""


class CachedScorer:
    def __init__(
        self, model: TransformerXL, streams: int, context: ContextConfig, hide_empty: bool = False
    ) -> None:
        self.cache = CachedModel(model, streams, context, hide_empty=hide_empty)
        self.segments_at_once = segments_at_once(self.cache)
        self._reader = Reader(self.cache)

    def __call__(self, batch: Batch) -> np.ndarray:
        return 0 - self._reader.log_probs(*batch)

    def losses_and_hidden(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        log_probs, hidden = self._reader.log_probs_and_hidden(*batch)
        return 0 - log_probs, hidden

    def reset(self) -> None:
        self.cache.reset()


class Batches(Protocol):
    @property
    def num_batch(self) -> int: ...

    def batches(self) -> Iterator[Batch]: ...


def batch_count(records: Batches, config: EvalConfig) -> int:
    limit = config.max_eval_batch
    return min(limit, records.num_batch) if limit > 0 else records.num_batch


def first_batches(records: Batches, config: EvalConfig) -> Iterator[Batch]:
    return itertools.islice(records.batches(), batch_count(records, config))


def evaluate(
    score: Scorer,
    records: Batches,
    config: EvalConfig,
    report: Report,
    profiler: Profiler,
    token_bytes: np.ndarray | None,
    *,
    text: tuple[str, int] | None = None,
) -> tuple[float, float]:
    """Returns the mean loss and the tokens a second.

    `token_bytes` is each id's length in text. `text` is the name and the bytes of what is scored,
    if that is not a split.
    """
    speed, latency, kept = SpeedMeter(_WARM_UP), SpeedMeter(_WARM_UP), []
    total, tokens, text_bytes, done = 0.0, 0, 0, 0
    count = batch_count(records, config)
    tenth = max(1, count // 10)
    with progress_bar("Evaluating", count, unit="batch") as bar, profiler:
        for group in _grouped(first_batches(records, config), score.segments_at_once):
            batch = Batch(*map(np.hstack, zip(*group, strict=True)))
            start = time.perf_counter()
            losses = score(batch)
            seconds, labels = time.perf_counter() - start, batch.labels[batch.labels != PADDING]
            speed.add(labels.size, seconds)
            if len(group) == 1:
                latency.add(labels.size, seconds)
                last = {"eval_latency": 1000 * seconds, "eval_throughput": labels.size / seconds}
            total, tokens = total + float(losses.sum(dtype=np.float64)), tokens + labels.size
            kept += [losses] if config.token_losses else []
            text_bytes += 0 if token_bytes is None else int(token_bytes[labels].sum())
            for step in range(
                done // tenth * tenth + tenth, (done := done + len(group)) + 1, tenth
            ):
                report.log(step, last)
            bar.update(len(group))
            profiler.step()
    if config.token_losses:
        with Path(config.token_losses).open("wb") as file:
            np.save(file, np.concatenate(kept, axis=1))
    name, text_bytes = text or (f"the {config.eval_split} split", text_bytes)
    log.info("Mean over %d tokens of %s", tokens, name)
    loss, throughput = total / tokens, speed.throughput
    report.log(None, _summarize(loss, tokens, text_bytes, throughput, latency, config))
    return loss, throughput


def _grouped(batches: Iterator[Batch], size: int) -> Iterator[list[Batch]]:
    """Groups of up to `size`. Latency needs batches alone: the first few, and one after a group."""
    yield from ([batch] for batch in itertools.islice(batches, _TIMED_ALONE))
    # Number 0 is a batch alone, and number 1 a group.
    turns = zip(itertools.cycle([1] * size + [0]), batches)
    for _, group in itertools.groupby(turns, lambda turn: (turn[0], turn[1].inputs.shape)):
        yield [batch for _, batch in group]


def _summarize(
    loss: float,
    tokens: int,
    text_bytes: int,
    throughput: float,
    meter: SpeedMeter,
    config: EvalConfig,
) -> dict[str, float]:
    latencies = 1000 * np.array(meter.seconds)
    nvidia_log.info(
        "| %s, tok/s %6.1f, ms/batch %.2f", loss_columns(loss), throughput, latencies.mean()
    )
    summary = {
        "eval_loss": loss,
        "eval_ppl": perplexity(loss),
        "eval_tokens": tokens,
        "eval_avg_throughput": throughput,
        "eval_avg_latency": float(latencies.mean()),
    }
    if text_bytes:
        summary["eval_bits_per_byte"] = bits = loss * tokens / text_bytes / math.log(2)
        log.info("Bits per byte: %.4f, over %d bytes", bits, text_bytes)
    for percentile in config.percentiles:
        latency = float(np.percentile(latencies, percentile))
        summary[f"eval_{percentile:g}%_latency"] = latency
        nvidia_log.info("Latency %g%%: %.2f ms", percentile, latency)
    return summary
