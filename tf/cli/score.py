"""The `score` command."""

import dataclasses
import functools

from ..config.device import DeviceConfig
from ..config.evaluation import CacheConfig
from ..config.inference import ScoreConfig
from ..config.score_files import InputConfig, ScoreFileConfig
from ..errors import UserError
from ..inference.score_file import score_file
from .trained import ModelSettings, caching_scorer, load_model


@dataclasses.dataclass(frozen=True)
class ScoreSettings(ModelSettings):
    files: ScoreFileConfig
    score: ScoreConfig
    input: InputConfig
    cache: CacheConfig
    device: DeviceConfig


def run(settings: ScoreSettings) -> None:
    if settings.cache.cache and not settings.score.document:
        raise UserError("--cache remembers the lines before, so it needs --document.")
    if settings.files.word_rows and settings.given.get("end_of_line"):
        raise UserError("--word_rows scores no line end. Leave out --end_of_line.")
    scorer = functools.partial(caching_scorer, settings) if settings.cache.cache else None
    score_file(lambda: load_model(settings), settings.files, settings.input, settings.score, scorer)
