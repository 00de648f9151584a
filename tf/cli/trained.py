"""What the commands that run a trained model on text have in common."""

import dataclasses
import io
import sys
from pathlib import Path

from ..config.data import CorpusConfig
from ..config.device import DeviceConfig
from ..config.evaluation import CacheConfig
from ..config.inference import TextModelConfig
from ..config.model import ContextConfig
from ..config.outputs import ModelPaths
from ..config.run import CommandSettings
from ..console import log
from ..data_utils import Batch, file_ids
from ..errors import UserError
from ..inference.continuous_cache import ContinuousCache, fit
from ..inference.fitting import cache_values, first_tokens, is_among, own_corpus
from ..inference.loading import load_text_model, model_folder
from ..inference.text_model import TextModel


@dataclasses.dataclass(frozen=True)
class ModelSettings(CommandSettings):
    paths: ModelPaths
    reading: TextModelConfig
    context: ContextConfig


def load_model(settings: ModelSettings) -> TextModel:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may have no way to write its text.
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    device = DeviceConfig(**DeviceConfig.among(settings.chosen))
    context = ContextConfig.among(settings.chosen)
    model = load_text_model(settings.paths, settings.reading, context, device)
    log.info("Device: %s", model.runtime.description)
    return model


def caching_scorer(settings: ModelSettings, model: TextModel) -> ContinuousCache:
    """For `score --document --cache`."""
    vocabulary, path = model.vocabulary, Path(settings.given.get("input", "-"))

    def is_scored(_: str, batches: list[Batch]) -> bool:
        """A pipe can be read only once, and `score` itself says what is wrong with a file."""
        pieces = file_ids(path, vocabulary, CorpusConfig(**CorpusConfig.among(settings.given)))
        try:
            return is_among(batches, (vocabulary.resolve(ids) for ids, _ in pieces))
        except UserError:
            return False

    runner, folder = model.runner(1, model.context), model_folder(settings.paths.source)
    fits = CacheConfig(**CacheConfig.among(settings.chosen)).needs_fitting
    corpus = own_corpus(settings, settings.reading.data_dir, vocabulary) if fits else None
    values = cache_values(settings, folder, lambda: runner, model.context, corpus, is_scored)
    return ContinuousCache(runner, values, model.ends_a_word)


def fitted_cache(
    settings: CommandSettings, model: TextModel, kept: dict[str, float]
) -> dict[str, float]:
    """For `share`: the values that the folder `kept`, or else new ones if its corpus is at hand."""
    if kept and "eval_ckpt_path" not in settings.given:
        return kept
    if not (corpus := own_corpus(settings, settings.given.get("data_dir", ""), model.vocabulary)):
        return kept
    valid = first_tokens(corpus, "valid", model.context.tgt_len)
    return fit(model.runner(1, model.context), valid, CacheConfig())
