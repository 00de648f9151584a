"""The `eval` command: the loss of a split or of a whole text, with NVIDIA's lines and report."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from .. import data_utils
from ..checkpoints import onnx_folder
from ..checkpoints.description import Description
from ..checkpoints.ownership import require_outputs
from ..config.command_settings import EvalSettings
from ..config.corpus_options import CorpusConfig, DataPaths
from ..config.inference_options import STATISTICS_ROWS, EvalConfig
from ..config.model_options import ContextConfig
from ..data_utils import Batch, Corpus
from ..distributed.cluster import placement
from ..exp_utils import Profiler, Report, SpeedMeter, exit_status, loss_columns, perplexity
from ..inference.batch_scoring import score_batches
from ..inference.continuous_cache import ContinuousCache
from ..inference.fitting import cache_values, own_corpus
from ..inference.loading import Opened, model_folder, open_model, require_room, start_device
from ..inference.runner import InferenceBackend, RunnerConfig, Scorer, column_slices
from ..inference.text_model import opening_ids
from ..nn import memory_estimate
from ..nn.padding import PADDING
from ..nn.weight_specs import count_parameters
from ..system import startup
from ..system.console import log, nvidia_log, progress_bar
from ..system.errors import UserError
from ..system.host import available_host_memory
from ..vocabulary import UNKNOWN, Vocabulary

_WARM_UP = 2  # Batches.
_SHORTEST_ROW = 100_000  # Each row starts on an empty memory, which must cost next to nothing.
_BYTES_A_TOKEN = 24  # Its id, as it is joined and laid out, and its loss.
_LESS_MEMORY = "Lower --eval_batch_size, --tgt_len or --mem_len."


class _Text(NamedTuple):
    """A `split` of `corpus`, or a whole text's `ids`, of which the first is only read.

    Beside a whole text, a corpus serves only to fit the cache and to adapt the weights.
    """

    name: str
    corpus: Corpus | None
    vocabulary: Vocabulary | None
    split: str = ""
    ids: np.ndarray = np.zeros(0)
    bytes: int = 0

    def batches(self, rows: int, tgt_len: int) -> tuple[int, Iterator[Batch]]:
        """With their number. A whole text's last row may end in padding."""
        if self.split and self.corpus:
            records = self.corpus.records(self.split, rows, tgt_len)
            return records.num_batch, records.batches()
        padding = (0, -(len(self.ids) - 1) % rows)
        inputs = np.pad(self.ids[:-1], padding).reshape(rows, -1)
        labels = np.pad(self.ids[1:], padding, constant_values=PADDING).reshape(rows, -1)
        segments = column_slices(inputs.shape[1], tgt_len)
        return len(segments), (Batch(inputs[segment], labels[segment]) for segment in segments)


def run(settings: EvalSettings, *, after_training: bool = False) -> int:
    """Of several ranks, only the first evaluates. Training's report keeps the rows that it has."""
    if placement().rank:
        return 0
    paths, config = settings.paths, settings.evaluation
    folder = None if paths.eval_ckpt_path == "random" else model_folder(paths.source)
    for flag in filter(settings.given.get, ("dynamic_eval", "profile")):
        onnx_folder.refuse(paths.source, f"--{flag}")
    check_files(settings, [folder.path] if folder else [])
    text = _find_text(settings, folder.vocabulary() if folder else None)
    rows = settings.rows or config.eval_batch_size
    if not text.split:
        tokens = len(text.ids) - 1
        if not ("eval_batch_size" in settings.given or settings.dynamic.dynamic_eval):
            rows = min(EvalConfig.eval_batch_size, max(1, tokens // _SHORTEST_ROW))
        rows = math.ceil(tokens / math.ceil(tokens / rows))
    model, described, source = _open(settings, text.corpus)
    context = dataclasses.replace(described.context, **ContextConfig.among(settings.chosen))
    count, batches = text.batches(rows, context.tgt_len)
    count = min(count, config.max_eval_batch) if config.max_eval_batch > 0 else count
    nvidia_log.info("n_token %d", model.config.vocab_size)
    nvidia_log.info("num of batches %d", count)
    nvidia_log.info("Evaluate %s", source)
    nvidia_log.info("#params: %d", count_parameters(model.config))
    nvidia_log.info("Evaluating with: bs %d, math %s", rows, "amp" if model.is_amp else "fp32")
    listed = ", ".join(f"{name} {value}" for name, value in vars(context).items())
    log.info("Context: %s; %s", listed, model.description)
    report = Report(Path(settings.report.raport_file))
    try:
        runner = _runner(settings, model, context, rows, text)
        if not (after_training and report.path.exists()):
            report.begin()
        return _measure(settings, runner, text, itertools.islice(batches, count), count, report)
    except model.memory_errors:
        raise UserError(f"The evaluation is out of memory. {_LESS_MEMORY}") from None


def _measure(
    settings: EvalSettings,
    runner: Scorer,
    text: _Text,
    batches: Iterator[Batch],
    count: int,
    report: Report,
) -> int:
    """Latencies come only from the batches that were read alone."""
    config, speed, latency = settings.evaluation, SpeedMeter(_WARM_UP), SpeedMeter(_WARM_UP)
    profiler = Profiler(Path(settings.paths.model_dir) if settings.report.profile else None)
    token_bytes = text.vocabulary.token_bytes() if text.vocabulary else None
    done, tokens, size, total, kept, tenth = 0, 0, 0, 0.0, [], max(1, count // 10)
    with progress_bar("Evaluating", count, unit="batch") as bar, profiler:
        for read, labels, losses, seconds in score_batches(runner, batches, timed=True):
            labels, due, done = labels[labels != PADDING], (done // tenth + 1) * tenth, done + read
            total, tokens = total + float(losses.sum(dtype=np.float64)), tokens + len(labels)
            size += 0 if token_bytes is None else int(token_bytes[labels].sum())
            speed.add(len(labels), seconds)
            if read == 1:  # As the first always is.
                latency.add(len(labels), seconds)
                last = {"eval_latency": 1000 * seconds, "eval_throughput": len(labels) / seconds}
            if config.token_losses:
                kept.append(losses)
            for step in range(due, done + 1, tenth):
                report.log(step, last)
                nvidia_log.info("  >> processing batch %*d/%d", len(str(count)), step, count)
            bar.update(read)
            profiler.step()
    if config.token_losses:
        with Path(config.token_losses).open("wb") as file:
            np.save(file, np.concatenate(kept, axis=1))
    loss, rate, ms = total / tokens, speed.throughput, 1000 * np.array(latency.seconds)
    log.info("Mean over %d tokens of %s", tokens, text.name)
    nvidia_log.info("| %s, tok/s %6.1f, ms/batch %.2f", loss_columns(loss), rate, ms.mean())
    summary = {"eval_loss": loss, "eval_ppl": perplexity(loss), "eval_tokens": tokens}
    summary |= {"eval_avg_throughput": rate, "eval_avg_latency": float(ms.mean())}
    if size := text.bytes if tokens == len(text.ids) - 1 else size:
        summary["eval_bits_per_byte"] = bits = total / size / math.log(2)
        log.info("Bits per byte: %.4f, over %d bytes; bpc above is bits per token", bits, size)
    for percentile in config.percentiles:
        summary[f"eval_{percentile:g}%_latency"] = found = float(np.percentile(ms, percentile))
        nvidia_log.info("Latency %g%%: %.2f ms", percentile, found)
    report.log(None, summary)
    return exit_status(settings.report, loss, rate)


def check_files(settings: EvalSettings, folders: list[Path]) -> None:
    losses, file = settings.evaluation.token_losses, settings.file.input
    if losses and not Path(losses).parent.is_dir():
        raise UserError(f"--token_losses={losses} is in no existing folder.")
    if file is not None and not (file and Path(file).exists()):
        raise UserError(f"--input={file} does not exist. Name a file or a folder of text.")
    require_outputs(settings.chosen, folders)


def _find_text(settings: EvalSettings, vocabulary: Vocabulary | None) -> _Text:
    """A text that has no splits is scored whole."""
    name, data, record = settings.file.input, settings.data, settings.corpus_record
    if vocabulary and not name and data == DataPaths():
        raise UserError("Give --input a text to evaluate, or --data_dir the model's corpus.")
    named = settings.given.get("data_dir", "")
    other = vocabulary and named and not name
    if other and (whole := data_utils.unsplit_text(data, settings.corpus, vocabulary, record)):
        if "eval_split" in settings.given:  # It may be an edited copy, or have left no digest.
            raise UserError(
                f"{named} is not known as the model's corpus, so its splits are unknown."
                " Restore that corpus, or score all of a text with --input."
            )
        log.info(f"{named} is not known as the model's corpus, so all of it is scored")
        name, named = str(whole), ""
    corpus = None
    if not (name and vocabulary):
        flags = CorpusConfig() if name else settings.corpus
        corpus = Corpus.open(data, flags, read_only=True, vocabulary=vocabulary, recorded=record)
        vocabulary = vocabulary or corpus.vocabulary()
    elif settings.dynamic.dynamic_eval or settings.cache.needs_fitting:
        corpus = own_corpus(settings, vocabulary, named)
    if settings.dynamic.dynamic_eval and not corpus:
        raise UserError("--dynamic_eval needs the model's training text. Name it with --data_dir.")
    if corpus and not name:
        split = corpus.serving(settings.evaluation.eval_split)
        return _Text(f"the {split} split", corpus, vocabulary, split)
    if not (name and vocabulary):
        raise UserError("The model has no vocabulary. Give --data_dir its corpus, with the text.")
    return _Text(name, corpus, vocabulary, "", *_read(name, vocabulary, settings.corpus))


def _read(name: str, vocabulary: Vocabulary, reading: CorpusConfig) -> tuple[np.ndarray, int]:
    pieces, size, tokens, unknown = [opening_ids(vocabulary)[-1:]], 0, 0, 0
    limit = available_host_memory() // _BYTES_A_TOKEN
    for ids, covered in data_utils.file_ids(Path(name), vocabulary, reading):
        pieces.append(vocabulary.resolve(ids).astype(np.int32))
        size, tokens = size + covered, tokens + len(ids)
        unknown += int(np.count_nonzero(ids == UNKNOWN))
        if tokens > limit:
            raise UserError(f"{name} has more tokens than fit in memory. Evaluate it in parts.")
    ids = np.concatenate(pieces)
    alone = np.count_nonzero(ids == vocabulary.document_end_id) == 2
    if alone and ids[-1] == ids[0] and not vocabulary.lines_are_documents:
        ids = ids[:-1]  # One file may be a part of a document, and need not end it.
    if len(ids) == 1 or 2 * unknown > tokens:
        raise UserError(
            f"The model knows only {tokens - unknown} of the {tokens} tokens of {name}, so a score"
            " would mean nothing. Check the text and its --encoding, or use a model of its kind."
        )
    if unknown:
        fate = "left out" if vocabulary.unk_id is None else "scored as <unk>"
        log.warning(
            f"{unknown} of {tokens} tokens ({unknown / tokens:.2%}) are unknown and {fate},"
            " so the figures understate what the text costs"
        )
    return ids, size


def _open(settings: EvalSettings, corpus: Corpus | None) -> Opened:
    start = functools.partial(start_device, learns=settings.dynamic.dynamic_eval)
    if not (corpus and settings.paths.eval_ckpt_path == "random"):
        model, described, source = open_model(settings.paths, settings.device, start)
        if corpus:
            described.require_corpus(corpus, settings.given, settings.paths.source)
        return model, described, source
    execution = start(settings.device)
    from ..inference.tensorflow_backend import TensorFlowBackend
    from ..model import TransformerXL
    from ..nn.initialization import initial_values

    config = settings.new_model(corpus.info.vocab_size, corpus.info.cutoffs)
    require_room(described := Description(config, ContextConfig()), execution)
    fresh = TransformerXL(config, initial_values(settings.init), execution)
    return TensorFlowBackend(fresh), described, Path("random")


def _runner(
    settings: EvalSettings, model: InferenceBackend, context: ContextConfig, rows: int, text: _Text
) -> Scorer:
    need: float = memory_estimate.inference_bytes(model.config, context, rows)
    if learns := settings.dynamic.dynamic_eval:
        need = memory_estimate.training_bytes(model.config, context, max(rows, STATISTICS_ROWS))
        need += memory_estimate.weight_bytes(model.config, copies=3)
    if onnx_folder.is_onnx(settings.paths.source) or not startup.has_gpu():
        memory_estimate.require_memory(need, "This evaluation", _LESS_MEMORY)

    @functools.lru_cache(1)
    def runner(streams: int) -> Scorer:
        if not (text.corpus and learns):
            return model.runner(RunnerConfig(streams, context))
        from ..inference.dynamic_evaluation import DynamicRunner

        training = text.corpus.records("train", STATISTICS_ROWS, context.tgt_len)
        return DynamicRunner(cast(Any, model).model, streams, context, settings.dynamic, training)

    if not settings.cache.cache:
        return runner(rows)
    scored = text.split or (lambda: np.array_split(text.ids, len(text.ids) // 2**20 + 1))
    values = cache_values(
        settings, lambda: runner(1), context, text.corpus, text.vocabulary, scored
    )
    return ContinuousCache(runner(rows), values, np.zeros(model.config.vocab_size, bool))
