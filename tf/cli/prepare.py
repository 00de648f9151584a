"""The `prepare` command, which is also `python data_utils.py`."""

from collections.abc import Mapping
from typing import Any

from .. import data_utils
from ..config.auto_tokens import choose_tokens
from ..config.command_settings import CommandSettings
from ..config.corpus_options import TOKEN_FLAGS, CorpusConfig, DataPaths, RecordConfig
from ..config.fields import Settings, setting
from ..config.presets import AUTO, PresetConfig


class Ignored(Settings):
    """Accepted for the original's sake, without effect."""

    num_core_per_host: int = setting(8, "Unused.")
    max_batch: int = setting(-1, "Unused.")
    debug: bool = setting(False, "Unused.")
    use_tpu: bool = setting(False, "Unused.")


class PrepareSettings(CommandSettings):
    preset: PresetConfig
    data: DataPaths
    corpus: CorpusConfig
    records: RecordConfig
    ignored: Ignored

    @classmethod
    def evaluates(cls, given: Mapping[str, Any]) -> bool:
        return bool(given.get("eval_batch_size", RecordConfig.eval_batch_size))


def prepare(settings: PrepareSettings) -> None:
    flags, given = settings.corpus, CorpusConfig.among(settings.given)
    if settings.preset.preset == AUTO:
        flags = CorpusConfig(**choose_tokens(settings.given)[0] | given)
    data_utils.prepare(settings.data, flags, settings.records, bool(given.keys() & TOKEN_FLAGS))
