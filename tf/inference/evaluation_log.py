"""All that `eval` prints and writes. The lines of `nvidia_log` are NVIDIA's, to the letter."""

import contextlib
import dataclasses
import json
import math
from pathlib import Path

import numpy as np

from ..config.command_settings import EvalSettings
from ..config.model_options import ContextConfig
from ..exp_utils import Profiler, Report, SpeedMeter, exit_status, loss_columns
from ..nn.padding import PADDING
from ..nn.weight_specs import count_parameters
from ..system.console import log, log_is_brief, nvidia_log, progress_bar
from ..training.score_words import score_in_words
from .batch_scoring import ScoredBatches
from .evaluation import Evaluation, LossTotals
from .evaluation_data import EvaluationBatches
from .loading import OpenedModel

_WARM_UP_BATCHES = 2  # The speeds leave these out.
_PROGRESS_LINES = 10
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"


def log_evaluation_setup(
    model: OpenedModel, context: ContextConfig, batches: EvaluationBatches
) -> None:
    """Logs what is about to be evaluated."""
    backend = model.backend
    precision = "amp" if backend.is_amp else "fp32"
    nvidia_log.info("n_token %d", backend.config.vocab_size)
    nvidia_log.info("num of batches %d", batches.batch_count)
    nvidia_log.info("Evaluate %s", model.path)
    nvidia_log.info("#params: %d", count_parameters(backend.config))
    nvidia_log.info("Evaluating with: bs %d, math %s", batches.batch_size, precision)
    context_flags = ", ".join(f"{name} {value}" for name, value in vars(context).items())
    log.debug("Context: %s; %s", context_flags, backend.description)
    if batches.overlap_is_high:
        log.warning("%s", batches.overlap)
    elif batches.overlap:
        log.debug("%s", batches.overlap)


class EvaluationLog(contextlib.ExitStack):
    """Shows an evaluation's progress, measures its speed, and reports its result.

    Call `add` for all batches inside a `with` block, and `finish` after it. With `keep_report`, the
    rows are added to those that training has just written to --raport_file.
    """

    def __init__(self, settings: EvalSettings, batch_count: int, *, keep_report: bool) -> None:
        super().__init__()
        self._settings = settings
        self._batch_count = batch_count
        self._batches_done = 0
        self._throughput = SpeedMeter(_WARM_UP_BATCHES)
        self._latency = SpeedMeter(_WARM_UP_BATCHES)  # Of the batches that were scored alone.
        self._latest_speed: dict[str, float] = {}
        self._token_losses: list[np.ndarray] = []

        self._report = Report(Path(settings.report.raport_file))
        if not (keep_report and self._report.path.exists()):
            self._report.begin()
        self._bar = self.enter_context(
            progress_bar("Evaluating", batch_count, bar_format=_BAR_FORMAT)
        )
        trace_folder = Path(settings.paths.model_dir) if settings.report.profile else None
        self._profiler = self.enter_context(Profiler(trace_folder))

    def add(self, scored: ScoredBatches) -> None:
        """Records some batches that have just been scored."""
        tokens = int(np.count_nonzero(scored.labels != PADDING))
        self._throughput.add(tokens, scored.seconds)
        if scored.batches == 1:
            self._latency.add(tokens, scored.seconds)
            self._latest_speed = {
                "eval_latency": 1000 * scored.seconds,
                "eval_throughput": tokens / scored.seconds,
            }
        if self._settings.evaluation.token_losses:
            self._token_losses.append(scored.losses)
        for _ in range(scored.batches):
            self._count_batch()
        self._bar.update(scored.batches)
        self._profiler.step()

    def finish(self, totals: LossTotals, text_name: str) -> int:
        """Logs and reports the result, and returns the command's exit status."""
        self._save_token_losses()
        result = totals.averaged()
        throughput = self._throughput.throughput
        latencies = 1000 * np.array(self._latency.seconds)  # In milliseconds.
        summary = {
            "eval_loss": result.loss,
            "eval_ppl": result.perplexity,
            "eval_tokens": result.tokens,
            "eval_avg_throughput": throughput,
            "eval_avg_latency": float(latencies.mean()),
        }
        log.debug("Mean over %d tokens of %s", result.tokens, text_name)
        columns = loss_columns(result.loss)
        nvidia_log.info("| %s, tok/s %6.1f, ms/batch %.2f", columns, throughput, latencies.mean())

        if result.bits_per_byte is not None:
            summary["eval_bits_per_byte"] = result.bits_per_byte
            log.debug(
                f"Bits per byte: {result.bits_per_byte:.4f}, over {totals.text_bytes} bytes;"
                " bpc above is bits per token"
            )
        for percentile in self._settings.evaluation.percentiles:
            latency = float(np.percentile(latencies, percentile))
            summary[f"eval_{percentile:g}%_latency"] = latency
            nvidia_log.info("Latency %g%%: %.2f ms", percentile, latency)

        if log_is_brief():
            figure = score_in_words(result.loss, result.bits_per_byte)
            log.info(f"Score on {text_name} ({result.tokens:,} tokens): {figure}.")

        self._report.log(None, summary)
        if self._settings.file.json:
            _print_json(result)
        return exit_status(self._settings.report, result.loss, throughput)

    def _count_batch(self) -> None:
        """Logs a line after each tenth of the batches."""
        self._batches_done += 1
        if self._batches_done % max(1, self._batch_count // _PROGRESS_LINES) == 0:
            self._report.log(self._batches_done, self._latest_speed)
            width = len(str(self._batch_count))
            line = "  >> processing batch %*d/%d"
            nvidia_log.info(line, width, self._batches_done, self._batch_count)

    def _save_token_losses(self) -> None:
        path = self._settings.evaluation.token_losses
        if path:
            with Path(path).open("wb") as file:  # Given a name, NumPy would add a suffix to it.
                np.save(file, np.concatenate(self._token_losses, axis=1))


def _print_json(result: Evaluation) -> None:
    fields = dataclasses.asdict(result)
    for name, value in fields.items():
        if value is not None and not math.isfinite(value):
            fields[name] = None  # JSON has no NaN or infinity.
    print(json.dumps(fields))
