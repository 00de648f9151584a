"""The work of `eval`: the loss of a split or of a whole text, with NVIDIA's lines and report."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import data_utils, memory, runtime
from ..checkpoints import onnx_folder
from ..checkpoints.description import Description
from ..checkpoints.folder import ModelFolder, folder_of
from ..checkpoints.ownership import require_outputs
from ..config.data import CorpusConfig, DataPaths
from ..config.evaluation import STATISTICS_ROWS, CacheConfig, EvalConfig
from ..config.model import ContextConfig
from ..config.run import CommandSettings, EvalSettings
from ..console import log, nvidia_log, progress_bar
from ..data_utils import Batch, Corpus
from ..errors import UserError
from ..exp_utils import Profiler, Report, SpeedMeter, exit_status, loss_columns, perplexity
from ..nn.specs import count_parameters
from ..vocabulary import UNKNOWN, Vocabulary
from .continuous_cache import ContinuousCache, Scored, settled
from .loading import Opened, open_model, start_device
from .runner import PADDING, Layout, Scorer, spans, total_loss
from .text_model import opening_ids

_WARM_UP = 2  # Batches.
_SHORTEST_ROW = 100_000  # Each row starts on an empty memory, which must cost next to nothing.
_BYTES_A_TOKEN = 24  # Its id, as it is joined and laid out, and its loss.
_LESS_MEMORY = "Lower --eval_batch_size, --tgt_len or --mem_len."


class _WholeText(NamedTuple):
    """`ids` start with the one that is only read."""

    name: str
    ids: np.ndarray
    bytes: int


def evaluate(settings: EvalSettings, *, append: bool = False) -> int:
    """Returns the exit status. With `append`, the report keeps the rows that it has."""
    paths, config = settings.paths, settings.evaluation
    folder = None if paths.eval_ckpt_path == "random" else model_folder(paths.source)
    if settings.dynamic.dynamic_eval:
        onnx_folder.refuse(paths.source, "--dynamic_eval")
    check_files(settings, [folder.path] if folder else [])
    text, corpus, vocabulary = _find_text(settings, folder.vocabulary() if folder else None)
    rows = settings.rows or config.eval_batch_size
    if text:
        count = len(text.ids) - 1
        if not ("eval_batch_size" in settings.given or settings.dynamic.dynamic_eval):
            rows = min(EvalConfig.eval_batch_size, max(1, count // _SHORTEST_ROW))
        rows = math.ceil(count / math.ceil(count / rows))
    opened = _open(settings, corpus, rows)
    context, model = _context(settings, opened.description), opened.runtime
    if text:
        count, batches = _in_rows(text.ids, rows, context.tgt_len)
    else:
        assert corpus
        records = corpus.records(config.eval_split, rows, context.tgt_len)
        count, batches = records.num_batch, records.batches()
    count = min(count, config.max_eval_batch) if config.max_eval_batch > 0 else count
    nvidia_log.info("n_token %d", model.config.vocab_size)
    nvidia_log.info("num of batches %d", count)
    nvidia_log.info("Evaluate %s", opened.source)
    nvidia_log.info("#params: %d", count_parameters(model.config))
    nvidia_log.info("Evaluating with: bs %d, math %s", rows, "amp" if model.is_amp else "fp32")
    described = ", ".join(f"{name} {value}" for name, value in vars(context).items())
    log.info("Context: %s; %s", described, model.description)

    report = Report(Path(settings.report.raport_file))
    token_bytes = vocabulary.token_bytes() if vocabulary else None
    profiler = Profiler(Path(paths.model_dir) if settings.report.profile else None)
    try:
        runner = _runner(settings, opened, context, rows, corpus, text)
        if not (append and report.path.exists()):
            report.begin()
        with progress_bar("Evaluating", count, unit="batch") as bar, profiler:
            watch = _Watch(count, config, report, token_bytes, bar.update, profiler)
            total, tokens = total_loss(runner, itertools.islice(batches, count), watch)
    except model.memory_errors:
        raise UserError(f"The evaluation is out of memory. {_LESS_MEMORY}") from None
    split = config.eval_split if corpus and corpus.has(config.eval_split) else "valid"
    log.info("Mean over %d tokens of %s", tokens, text.name if text else f"the {split} split")
    whole = text.bytes if text and tokens == len(text.ids) - 1 else 0
    watch.summarize(total / tokens, tokens, whole or watch.bytes)
    return exit_status(settings.report, total / tokens, watch.speed.throughput)


def check_files(settings: EvalSettings, folders: list[Path]) -> None:
    losses, file = settings.evaluation.token_losses, settings.file.input
    if losses and not Path(losses).parent.is_dir():
        raise UserError(f"--token_losses={losses} is in no existing folder.")
    if file is not None and not (file and Path(file).exists()):
        raise UserError(f"--input={file} does not exist. Name a file or a folder of text.")
    require_outputs(settings.chosen, folders)


def model_folder(source: Path) -> ModelFolder:
    return ModelFolder(source) if onnx_folder.is_onnx(source) else folder_of(source)


def own_corpus(settings: CommandSettings, named: str, vocabulary: Vocabulary) -> Corpus | None:
    """The corpus that is `named`, or else the model's own if that is still there."""
    record = settings.corpus_record
    place = named or (record or {}).get("path")
    if not (named or (place and any(Path(f"{place}{end}").exists() for end in ("", ".prepared")))):
        return None
    paths = DataPaths(**DataPaths.among(settings.chosen) | {"data_dir": place})
    return Corpus.open(
        paths, CorpusConfig(), read_only=True, vocabulary=vocabulary, recorded=record
    )


def cache_values(
    settings: CommandSettings,
    config: CacheConfig,
    folder: ModelFolder | None,
    one_stream: Callable[[], Scorer],
    context: ContextConfig,
    corpus: Corpus | None,
    scored: Scored,
) -> CacheConfig:
    """The folder keeps the values that suit the model as it stands there."""
    own, record = folder.description() if folder else None, settings.corpus_record or {}
    unusual = ("eval_ckpt_path", "dynamic_eval", "hide_empty")
    usual = own and own.context == context and not any(map(settings.given.get, unusual))
    same_text = corpus and corpus.settings().get("text") == record.get("text")
    keep = folder.remember if folder and usual and same_text else None
    return settled(
        config, one_stream, context.tgt_len, corpus, scored, own.fitted if own else {}, keep
    )


# The text.


def _find_text(
    settings: EvalSettings, vocabulary: Vocabulary | None
) -> tuple[_WholeText | None, Corpus | None, Vocabulary | None]:
    """A text without splits is scored whole. The corpus then serves only to fit and to adapt."""
    name, data, record = settings.file.input, settings.data, settings.corpus_record
    named = settings.given.get("data_dir", "")
    other = vocabulary and named and not name
    if other and not data_utils.has_splits(data, settings.corpus, vocabulary, record):
        name, named = named, ""
    corpus = None
    if not (name and vocabulary):
        flags = CorpusConfig() if name else settings.corpus
        corpus = Corpus.open(data, flags, read_only=True, vocabulary=vocabulary, recorded=record)
        vocabulary = vocabulary or corpus.vocabulary()
    elif settings.dynamic.dynamic_eval or settings.cache.needs_fitting:
        corpus = own_corpus(settings, named, vocabulary)
    if settings.dynamic.dynamic_eval and not corpus:
        raise UserError("--dynamic_eval needs the model's training text. Name it with --data_dir.")
    return _read(name, vocabulary, settings.corpus) if name else None, corpus, vocabulary


def _read(name: str, vocabulary: Vocabulary | None, reading: CorpusConfig) -> _WholeText:
    if vocabulary is None:
        raise UserError("The model has no vocabulary. Give --data_dir its corpus, with the text.")
    pieces, size, tokens, unknown = [opening_ids(vocabulary)[-1:]], 0, 0, 0
    limit = runtime.available_host_memory() // _BYTES_A_TOKEN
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
    return _WholeText(name, ids, size)


def _in_rows(ids: np.ndarray, rows: int, tgt_len: int) -> tuple[int, Iterator[Batch]]:
    """The number of batches, and the batches. The last row may end in padding."""
    padding = (0, -(len(ids) - 1) % rows)
    inputs = np.pad(ids[:-1], padding).reshape(rows, -1)
    labels = np.pad(ids[1:], padding, constant_values=PADDING).reshape(rows, -1)
    segments = spans(inputs.shape[1], tgt_len)
    return len(segments), (Batch(inputs[segment], labels[segment]) for segment in segments)


# The model.


def _context(settings: EvalSettings, described: Description) -> ContextConfig:
    return dataclasses.replace(described.context, **ContextConfig.among(settings.chosen))


def _open(settings: EvalSettings, corpus: Corpus | None, rows: int) -> Opened:
    paths, learns = settings.paths, settings.dynamic.dynamic_eval
    start = functools.partial(start_device, learns=learns)

    def check(described: Description) -> None:
        model, context = described.model, _context(settings, described)
        if corpus and paths.eval_ckpt_path != "random":
            described.require_corpus(corpus, settings.given, paths.source)
        if onnx_folder.is_onnx(paths.source) or not runtime.has_gpu():
            weights = memory.for_weights(model) * (4 if learns else 1)
            memory.require(weights, "This model", "Use a smaller one.")
            need: float = memory.for_reading(model, context, rows)
            if learns:
                need = memory.for_gradients(model, context, max(rows, STATISTICS_ROWS))
            memory.require(weights + need, "This evaluation", _LESS_MEMORY)

    if not (corpus and paths.eval_ckpt_path == "random"):
        if settings.report.profile:
            onnx_folder.refuse(paths.source, "--profile")
        return open_model(paths, settings.device, start, check)
    execution = start(settings.device)
    from ..model import TransformerXL
    from ..nn.weights import initial_values
    from .tf_runner import TensorFlowRuntime

    config = settings.new_model(corpus.info.vocab_size, corpus.info.cutoffs)
    check(described := Description(config, ContextConfig()))
    fresh = TransformerXL(config, initial_values(settings.init), execution)
    return Opened(TensorFlowRuntime(fresh), described, None, Path("random"))


def _runner(
    settings: EvalSettings,
    opened: Opened,
    context: ContextConfig,
    rows: int,
    corpus: Corpus | None,
    text: _WholeText | None,
) -> Scorer:
    model: Any = opened.runtime

    @functools.lru_cache(1)
    def runner(streams: int) -> Scorer:
        if not (corpus and settings.dynamic.dynamic_eval):
            return opened.runtime.runner(Layout(streams, context))
        from .dynamic import DynamicRunner

        training = corpus.records("train", STATISTICS_ROWS, context.tgt_len)
        return DynamicRunner(model.model, streams, context, settings.dynamic, training)

    if not settings.cache.cache:
        return runner(rows)
    split = settings.evaluation.eval_split
    scored: Scored = split if corpus and corpus.has(split) else "valid"
    if text:
        scored = functools.partial(np.array_split, text.ids, len(text.ids) // 2**20 + 1)
    one = functools.partial(runner, 1)  # One stream is long enough to fill its cache.
    values = cache_values(settings, settings.cache, opened.folder, one, context, corpus, scored)
    return ContinuousCache(runner(rows), values, np.zeros(model.config.vocab_size, bool))


# The figures.


class _Watch:
    """Follows `total_loss`. Latencies come only from the batches that were read alone."""

    def __init__(
        self,
        count: int,
        config: EvalConfig,
        report: Report,
        token_bytes: np.ndarray | None,
        advance: Callable[[int], Any],
        profiler: Profiler,
    ) -> None:
        self._count, self._config, self._report = count, config, report
        self._token_bytes, self._advance, self._profiler = token_bytes, advance, profiler
        self.speed, self._latency = SpeedMeter(_WARM_UP), SpeedMeter(_WARM_UP)
        self.bytes = self._done = 0
        self._losses: list[np.ndarray] = []

    def __call__(
        self, batches: int, labels: np.ndarray, losses: np.ndarray, seconds: float
    ) -> None:
        labels, before, tenth = labels[labels != PADDING], self._done, max(1, self._count // 10)
        self.speed.add(labels.size, seconds)
        if batches == 1:
            self._latency.add(labels.size, seconds)
            self._last = {"eval_latency": 1000 * seconds, "eval_throughput": labels.size / seconds}
        self._losses += [losses] if self._config.token_losses else []
        self.bytes += 0 if self._token_bytes is None else int(self._token_bytes[labels].sum())
        self._done += batches
        for step in range(before // tenth * tenth + tenth, self._done + 1, tenth):
            self._report.log(step, self._last)
            nvidia_log.info(
                "  >> processing batch %*d/%d", len(str(self._count)), step, self._count
            )
        self._advance(batches)
        self._profiler.step()

    def summarize(self, loss: float, tokens: int, text_bytes: int) -> None:
        if self._config.token_losses:
            with Path(self._config.token_losses).open("wb") as file:
                np.save(file, np.concatenate(self._losses, axis=1))
        latencies, speed = 1000 * np.array(self._latency.seconds), self.speed.throughput
        nvidia_log.info(
            "| %s, tok/s %6.1f, ms/batch %.2f", loss_columns(loss), speed, latencies.mean()
        )
        summary = {"eval_loss": loss, "eval_ppl": perplexity(loss), "eval_tokens": tokens}
        summary |= {"eval_avg_throughput": speed, "eval_avg_latency": float(latencies.mean())}
        if text_bytes:
            summary["eval_bits_per_byte"] = bits = loss * tokens / text_bytes / math.log(2)
            log.info(
                "Bits per byte: %.4f, over %d bytes; bpc above is bits per token", bits, text_bytes
            )
        for percentile in self._config.percentiles:
            summary[f"eval_{percentile:g}%_latency"] = ms = float(
                np.percentile(latencies, percentile)
            )
            nvidia_log.info("Latency %g%%: %.2f ms", percentile, ms)
        self._report.log(None, summary)
