"""An evaluation from end to end: load the checkpoint, choose a scorer, read a text, report."""

import dataclasses
from pathlib import Path

import tensorflow as tf

from .. import runtime
from ..checkpoints.loading import SavedCheckpoint, chosen_path, load_preferred
from ..config.model import ContextConfig, ModelConfig
from ..config.run import EvalSettings
from ..console import log, nvidia_log
from ..data_utils import Corpus, Records
from ..errors import UserError
from ..exp_utils import Profiler, Report, exit_status
from ..model import TransformerXL
from ..nn.specs import count_parameters
from ..nn.weights import Source, initial_values
from ..vocabulary import Vocabulary
from .continuous_cache import StateScorer, with_cache
from .dynamic import STATISTICS_ROWS, DynamicScorer
from .evaluation import CachedScorer, Scorer, evaluate
from .whole_file import WholeFile

_LESS_MEMORY = "Lower --eval_batch_size, --tgt_len or --mem_len."


def measure(
    settings: EvalSettings, corpus: Corpus | None, vocabulary: Vocabulary | None, *, append: bool
) -> int:
    """Returns the exit status. With `append`, the report keeps the rows that it has.

    `vocabulary` is the model's. `corpus` is None where --input and the model are all it takes.
    """
    config, report = settings.evaluation, Report(Path(settings.report.raport_file))
    vocabulary = vocabulary or (corpus.vocabulary() if corpus else None)
    try:
        file = WholeFile.read(settings, vocabulary) if settings.file.input else None
        rows = file.batch_size if file else settings.rows or config.eval_batch_size
        model, context = _load(settings, corpus, rows)
        batches: Records
        if file:
            batches, token_bytes = dataclasses.replace(file, tgt_len=context.tgt_len), None
        else:
            assert corpus
            batches = corpus.records(config.eval_split, rows, context.tgt_len)
            token_bytes = vocabulary.token_bytes() if vocabulary else None
            _say_which_part(corpus, config.eval_split)
        _describe(model, context, rows, settings)
        scorer = _scorer(model, context, rows, settings, corpus)
        if not (append and report.path.exists()):
            report.begin()
        profiler = Profiler(Path(settings.paths.model_dir) if settings.report.profile else None)
        text = (file.name, file.text_bytes) if file else None
        loss, speed = evaluate(scorer, batches, config, report, profiler, token_bytes, text=text)
    except (tf.errors.ResourceExhaustedError, MemoryError):
        raise UserError(f"The evaluation is out of memory. {_LESS_MEMORY}") from None
    return exit_status(settings.report, loss, speed)


def _load(
    settings: EvalSettings, corpus: Corpus | None, rows: int
) -> tuple[TransformerXL, ContextConfig]:
    execution = runtime.choose_execution(settings.device, frozen=not settings.dynamic.dynamic_eval)

    def build(
        config: ModelConfig, source: Source, own: ContextConfig
    ) -> tuple[TransformerXL, ContextConfig]:
        context = dataclasses.replace(own, **settings.context)
        if not runtime.has_gpu():  # A GPU raises an error when it is full. The host kills instead.
            _require_memory(config, context, rows, learns=settings.dynamic.dynamic_eval)
        return TransformerXL(config, source, execution), context

    def load(saved: SavedCheckpoint) -> tuple[TransformerXL, ContextConfig]:
        if corpus:
            saved.require_agreement(settings.architecture, corpus)
        built = build(saved.description.model, saved.checkpoint.source(), saved.description.context)
        nvidia_log.info("Evaluate %s", saved.checkpoint.prefix)
        return built

    if corpus and settings.paths.eval_ckpt_path == "random":
        nvidia_log.info("Evaluate random")
        info = corpus.info
        config = dataclasses.replace(
            settings.model, vocab_size=info.vocab_size, cutoffs=info.cutoffs
        )
        return build(config, initial_values(settings.init), ContextConfig())
    return load_preferred(chosen_path(settings.paths), load)


def _require_memory(
    config: ModelConfig, context: ContextConfig, rows: int, *, learns: bool
) -> None:
    keys, width = context.mem_len + context.tgt_len, config.n_head * config.d_head
    weights = count_parameters(config) * (4 if learns else 1)
    cache = config.n_layer * (2 * rows + 1) * keys * width  # Keys, values and positions.
    layer = context.tgt_len * (3 * config.n_head * keys + 2 * config.d_inner)
    layers = max(rows, STATISTICS_ROWS) * (config.n_layer + 1) if learns else rows
    need, free = 4 * (weights + cache + layers * layer), runtime.available_host_memory()
    if need > free:
        advice = "Use a smaller model." if 4 * weights > free else _LESS_MEMORY
        raise UserError(
            f"This evaluation needs about {need / 1e9:,.1f} GB, and {free / 1e9:.1f} GB are free."
            f" {advice}"
        )


def _say_which_part(corpus: Corpus, split: str) -> None:
    if part := corpus.cut_from(split):
        log.warning(
            f"This scores the {split} split, which is {part}. --input=FILE scores all of a file"
        )


def _describe(
    model: TransformerXL, context: ContextConfig, rows: int, settings: EvalSettings
) -> None:
    nvidia_log.info("#params: %d", count_parameters(model.config))
    nvidia_log.info(
        "Evaluating with: bs %d, math %s", rows, "amp" if settings.device.amp else "fp32"
    )
    described = ", ".join(f"{name} {value}" for name, value in vars(context).items())
    device = f"{runtime.device_name()}, {model.execution.describe(inference=True)}"
    log.info("Context: %s; %s", described, device)


def _scorer(
    model: TransformerXL,
    context: ContextConfig,
    rows: int,
    settings: EvalSettings,
    corpus: Corpus | None,
) -> Scorer:
    def make(streams: int) -> StateScorer:
        if not (corpus and settings.dynamic.dynamic_eval):
            return CachedScorer(model, streams, context)
        training = corpus.records("train", STATISTICS_ROWS, context.tgt_len)
        return DynamicScorer(model, streams, context, settings.dynamic, training)

    if settings.cache.cache:
        return with_cache(make, rows, settings.cache, corpus, context.tgt_len)
    return make(rows)
