"""The `average` command: writes a model whose weights are the mean of several checkpoints."""

from collections.abc import Sequence
from pathlib import Path

from ..checkpoints.model_folder import candidates
from ..config.command_settings import CommandSettings
from ..config.fields import Settings, setting
from ..system.console import log
from ..system.errors import UserError
from ..system.files import new_folder
from .open_model import open_on_cpu


class AverageConfig(Settings):
    """Averaging."""

    model_dir: str = setting(
        "LM-TFM", "Average this folder's checkpoints, if no CHECKPOINT is named.", path=True
    )
    last: int | None = setting(
        None, "Average only this many of the folder's newest checkpoints.", minimum=1
    )
    output: str | None = setting(
        None, "The new model folder. By default it is MODEL_DIR/average.", path=True
    )


class AverageSettings(CommandSettings):
    average: AverageConfig


def average(settings: AverageSettings) -> None:
    """Runs the command."""
    config = settings.average
    paths = _checkpoint_paths(config, settings.arguments)
    output = Path(config.output or Path(config.model_dir, "average"))
    with new_folder(output, "--output") as draft:
        checkpoints = [open_on_cpu(path) for path in paths]
        # This module imports TensorFlow, which `open_on_cpu` must start first.
        from ..convert.averaging import mean_model

        mean_model(checkpoints, output).save(draft)
    log.info("Averaged %s", ", ".join(str(saved.checkpoint.prefix) for saved in checkpoints))
    log.info("Model saved in path: %s", output)


def _checkpoint_paths(config: AverageConfig, named: Sequence[str]) -> list[Path]:
    if named and config.last:
        raise UserError(
            "--last chooses among the checkpoints of --model_dir. Leave it out when you name the"
            " checkpoints."
        )
    paths = [Path(name) for name in named] or candidates(Path(config.model_dir))[: config.last]
    if len(paths) < 2:
        raise UserError(
            f"There is only {paths[0]} to average. Name two or more checkpoints, or train with"
            " a lower --save_steps."
        )
    return paths
