"""The `prepare` command, which is also `python data_utils.py`."""

from collections.abc import Mapping
from typing import Any

from .. import data_utils
from ..config.auto_tokens import choose_tokens
from ..config.command_settings import CommandSettings
from ..config.corpus_options import TOKEN_FLAGS, CorpusConfig, DataPaths, RecordConfig
from ..config.fields import Settings, setting
from ..config.presets import AUTO, PresetConfig


class IgnoredFlags(Settings):
    """Unused flags. They are accepted because NVIDIA's release accepts them."""

    num_core_per_host: int = setting(8, "Has no effect.")
    max_batch: int = setting(-1, "Has no effect.")
    debug: bool = setting(False, "Has no effect.")
    use_tpu: bool = setting(False, "Has no effect.")


class PrepareSettings(CommandSettings):
    """The flags of `prepare`."""

    preset: PresetConfig
    data: DataPaths
    corpus: CorpusConfig
    records: RecordConfig
    ignored: IgnoredFlags

    @classmethod
    def evaluates(cls, given: Mapping[str, Any]) -> bool:
        """Records of the test split get a preset's context of evaluation."""
        return bool(given.get("eval_batch_size", RecordConfig.eval_batch_size))


def prepare(settings: PrepareSettings) -> None:
    """Tokenizes the corpus and writes its records. With --preset=auto, auto chooses the tokens."""
    config = settings.corpus
    given = CorpusConfig.among(settings.given)
    if settings.preset.preset == AUTO:
        token_flags, _ = choose_tokens(settings.given)
        config = CorpusConfig(**token_flags | given)
    chose_tokens = any(flag in given for flag in TOKEN_FLAGS)
    data_utils.prepare(settings.data, config, settings.records, chose_tokens=chose_tokens)
