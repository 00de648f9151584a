"""Steps that several commands take on the way from flags to settings."""

import dataclasses
from typing import Any

from ..config import InitConfig, ModelConfig
from ..data.config import CorpusConfig, DataPaths
from ..data_utils import Corpus
from ..presets import PresetConfig, preset_flags
from .options import Options


def with_preset(options: Options, *, evaluation: bool = False) -> Options:
    flags = preset_flags(options.get(PresetConfig).preset, evaluation=evaluation)
    return dataclasses.replace(options, preset=flags)


def open_corpus(options: Options) -> Corpus:
    seed = options.get(InitConfig).seed
    return Corpus.open(options.get(DataPaths), options.get(CorpusConfig), seed=seed)


def architecture_flags(options: Options, corpus: Corpus) -> dict[str, Any]:
    """The part of the architecture that the user chose, which a checkpoint must not contradict."""
    cutoffs = {"cutoffs": corpus.info.cutoffs} if "cutoffs" in options.given else {}
    return options.chosen(ModelConfig) | cutoffs
