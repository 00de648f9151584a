"""What the commands that run a trained model on text have in common."""

import contextlib
import dataclasses
import io
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .. import runtime
from ..config.data import CorpusConfig
from ..config.device import DeviceConfig
from ..config.evaluation import CacheConfig
from ..config.inference import TextModelConfig
from ..config.model import ContextConfig
from ..config.outputs import ModelPaths
from ..config.run import CommandSettings
from ..console import log
from ..data_utils import file_ids
from ..errors import UserError
from ..inference.continuous_cache import ContinuousCache, fit
from ..inference.evaluation import cache_values, model_folder, own_corpus
from ..inference.loading import load_text_model, start_device
from ..inference.text_model import TextModel


@dataclasses.dataclass(frozen=True)
class ModelSettings(CommandSettings):
    paths: ModelPaths
    reading: TextModelConfig
    context: ContextConfig


def load_model(settings: ModelSettings, execution: runtime.Execution | None = None) -> TextModel:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may have no way to write its text.
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")

    def start(device: DeviceConfig) -> runtime.Execution:
        chosen = start_device(device)
        return execution or chosen

    device = DeviceConfig(**DeviceConfig.among(settings.chosen))
    context = ContextConfig.among(settings.chosen)
    model = load_text_model(settings.paths, settings.reading, context, device, start)
    log.info("Device: %s", model.runtime.description)
    return model


def caching_scorer(settings: ModelSettings, model: TextModel) -> ContinuousCache:
    """For `score --document --cache`."""
    config, vocabulary = CacheConfig(**CacheConfig.among(settings.chosen)), model.vocabulary

    def scored() -> Iterator[np.ndarray]:
        """A pipe can be read only once, and `score` itself says what is wrong with a file."""
        path = Path(settings.given.get("input", "-"))
        reading = CorpusConfig(**CorpusConfig.among(settings.given))
        with contextlib.suppress(UserError):
            pieces = file_ids(path, vocabulary, reading) if path.is_file() or path.is_dir() else ()
            yield from (vocabulary.resolve(ids) for ids, _ in pieces)

    runner, named = model.runner(1, model.context), settings.reading.data_dir
    corpus = own_corpus(settings, named, vocabulary) if config.needs_fitting else None
    folder = model_folder(settings.paths.source)
    values = cache_values(settings, config, folder, lambda: runner, model.context, corpus, scored)
    return ContinuousCache(runner, values, model.ends_a_word)


def fitted_cache(
    settings: CommandSettings, model: TextModel, kept: dict[str, float]
) -> dict[str, float]:
    """For `share`: the values that the folder `kept`, or else new ones if its corpus is at hand."""
    if kept and "eval_ckpt_path" not in settings.given:
        return kept
    try:
        corpus = own_corpus(settings, settings.given.get("data_dir", ""), model.vocabulary)
        valid = corpus.records("valid", 1, model.context.tgt_len) if corpus else None
    except UserError:  # A corpus that has changed is no reason not to share its model.
        valid = None
    return fit(model.runner(1, model.context), valid.batches(), CacheConfig()) if valid else kept
