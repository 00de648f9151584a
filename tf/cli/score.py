"""The commands that run a trained model on text: `score` and `generate`."""

import functools

from ..config.inference_options import CacheConfig, ScoreConfig
from ..config.model_options import DeviceConfig
from ..config.score_file_options import InputConfig, ScoreFileConfig
from ..inference.fitting import caching_scorer
from ..inference.score_file import score_file
from ..system.errors import UserError
from .model_flags import ModelSettings, load_model

_CLASHES = {
    "word_rows": ("per_word", "per_token", "end_of_line"),
    "context_field": ("context", "document", "word_rows"),
}


class ScoreSettings(ModelSettings):
    files: ScoreFileConfig
    score: ScoreConfig
    input: InputConfig
    cache: CacheConfig
    device: DeviceConfig


def score(settings: ScoreSettings) -> None:
    if settings.cache.cache and not settings.score.document:
        raise UserError("--cache remembers the lines before, so it needs --document.")
    for flag, others in _CLASHES.items():
        if settings.given.get(flag) and (other := next(filter(settings.given.get, others), None)):
            raise UserError(f"--{other} does not go with --{flag}. Leave one of them out.")
    scorer = functools.partial(caching_scorer, settings) if settings.cache.cache else None
    score_file(lambda: load_model(settings), settings.files, settings.input, settings.score, scorer)
