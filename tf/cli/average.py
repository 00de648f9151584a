"""The `average` command."""

import dataclasses
from pathlib import Path

from .. import runtime
from ..checkpoints.folder import candidates
from ..config.fields import Settings, setting
from ..config.run import CommandSettings


@dataclasses.dataclass(frozen=True)
class AverageConfig(Settings):
    """Averaging."""

    model_dir: str = setting(
        "LM-TFM", "Without CHECKPOINTs, average those in this folder.", path=True
    )
    last: int | None = setting(None, "Take only this many of its newest.", minimum=1)
    output: str | None = setting(
        None, "The new model folder; MODEL_DIR/average if unset.", path=True
    )


@dataclasses.dataclass(frozen=True)
class AverageSettings(CommandSettings):
    average: AverageConfig


def run(settings: AverageSettings) -> None:
    config = settings.average
    runtime.start_tensorflow()
    from ..convert.average import write_average

    named = [candidates(Path(path))[0] for path in settings.arguments]
    prefixes = named or candidates(Path(config.model_dir))[: config.last]
    write_average(prefixes, Path(config.output or Path(config.model_dir, "average")))
