"""The `score` command."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.data import CorpusConfig, DataPaths
from ..config.device import DeviceConfig
from ..config.evaluation import CacheConfig
from ..config.inference import InputConfig, ScoreConfig
from ..data_utils import Corpus
from ..errors import UserError
from ..inference.score_file import score_file
from .trained import ModelSettings, load_model

if TYPE_CHECKING:
    from ..inference.evaluation import Scorer
    from ..inference.text_model import TextModel


@dataclasses.dataclass(frozen=True)
class ScoreSettings(ModelSettings):
    score: ScoreConfig
    input: InputConfig
    cache: CacheConfig
    device: DeviceConfig


def run(settings: ScoreSettings) -> None:
    if settings.cache.cache and not settings.score.document:
        raise UserError("--cache remembers the lines before, so it needs --document.")
    scorer = (lambda model: _caching_scorer(settings, model)) if settings.cache.cache else None
    score_file(lambda: load_model(settings), settings.score, settings.input, scorer)


def _caching_scorer(settings: ScoreSettings, model: "TextModel") -> "Scorer":
    record = settings.corpus_record
    place = settings.reading.data_dir or (record and record.get("path"))
    if not (settings.cache.needs_fitting and place and Path(place).exists()):
        return model.caching_scorer(settings.cache, None)
    with Corpus.open(
        DataPaths(place),
        CorpusConfig(),
        read_only=True,
        vocabulary=model.vocabulary,
        recorded=record,
    ) as corpus:
        return model.caching_scorer(settings.cache, corpus)
