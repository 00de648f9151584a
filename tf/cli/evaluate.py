"""The steps of the `eval` command that turn its flags into a model, a context and a scorer."""

import dataclasses
import functools
from pathlib import Path
from typing import cast

from ..checkpoints import onnx_folder
from ..checkpoints.ownership import require_outputs
from ..config.command_settings import EvalSettings
from ..config.inference_options import DynamicConfig, override_context
from ..config.model_options import ContextConfig
from ..data_utils import Corpus
from ..inference import evaluation
from ..inference.evaluation_data import EvaluationData, find_evaluation_data
from ..inference.loading import OpenedModel, model_folder, open_model, random_model, start_device
from ..inference.runner import InferenceBackend, RunnerConfig, Scorer
from ..system.errors import UserError


def data_to_evaluate(settings: EvalSettings) -> EvaluationData:
    """Checks the flags and the paths, and returns a split of the corpus or all of --input."""
    if settings.paths.eval_ckpt_path == "random":
        check_files(settings, [])
        return find_evaluation_data(settings, vocabulary=None)

    folder = model_folder(settings.paths.source)
    for flag in ("dynamic_eval", "profile"):
        if settings.given.get(flag):
            onnx_folder.refuse(folder.path, f"--{flag}")
    check_files(settings, [folder.path])
    return find_evaluation_data(settings, folder.vocabulary())


def check_files(settings: EvalSettings, model_folders: list[Path]) -> None:
    """Refuses a missing input, and outputs that cannot be written or would overwrite something."""
    token_losses = settings.evaluation.token_losses
    if token_losses and not Path(token_losses).parent.is_dir():
        raise UserError(
            f"--token_losses={token_losses} is in no existing folder. Create that first."
        )
    path = settings.file.input
    if path is not None and not (path and Path(path).exists()):
        raise UserError(f"--input={path} does not exist. Name a file or a folder of text.")
    require_outputs(settings.chosen, model_folders)


def model_to_evaluate(settings: EvalSettings, corpus: Corpus | None) -> OpenedModel:
    """Loads the checkpoint, and refuses it if it was trained with another vocabulary."""
    start = functools.partial(start_device, inference_only=not settings.dynamic.dynamic_eval)
    if settings.paths.eval_ckpt_path == "random":
        assert corpus  # Random weights have no vocabulary, so the corpus has been opened for one.
        execution = start(settings.device)
        config = settings.new_model(corpus.info.vocab_size, corpus.info.cutoffs)
        return random_model(config, settings.init, execution)

    model = open_model(settings.paths, settings.device, start)
    if corpus:
        model.description.require_corpus(corpus, settings.given, settings.paths.source)
    return model


def context_to_evaluate(settings: EvalSettings, models_own: ContextConfig) -> ContextConfig:
    """Returns the context. A given flag wins, then --preset, and then the model's own."""
    chosen = ContextConfig.among(settings.chosen)
    inherited = {name: value for name, value in chosen.items() if name not in settings.given}
    return override_context(dataclasses.replace(models_own, **inherited), settings.given)


def make_scorer(
    settings: EvalSettings,
    backend: InferenceBackend,
    context: ContextConfig,
    batch_size: int,
    data: EvaluationData,
) -> Scorer:
    """Returns what scores the batches: the model, with --dynamic_eval and --cache if given."""
    is_dynamic = settings.dynamic.dynamic_eval
    evaluation.require_memory_to_evaluate(backend, context, batch_size, dynamic=is_dynamic)

    # Fitting the cache needs a batch size of 1. If the evaluation does too, it reuses that scorer.
    @functools.lru_cache(maxsize=1)
    def scorer_for(batch_size: int) -> Scorer:
        if is_dynamic:
            assert data.corpus
            return _dynamic_scorer(backend, batch_size, context, settings.dynamic, data.corpus)
        return backend.runner(RunnerConfig(batch_size, context))

    return evaluation.with_cache_if_asked(settings, data, scorer_for, batch_size, context.tgt_len)


def _dynamic_scorer(
    backend: InferenceBackend,
    batch_size: int,
    context: ContextConfig,
    config: DynamicConfig,
    corpus: Corpus,
) -> Scorer:
    from ..inference.dynamic_evaluation import DynamicRunner  # These two import TensorFlow.
    from ..inference.tensorflow_backend import TensorFlowBackend

    model = cast(TensorFlowBackend, backend).model
    records = corpus.records("train", evaluation.GRADIENT_STATISTICS_BATCH_SIZE, context.tgt_len)
    return DynamicRunner(model, batch_size, context, config, records)
