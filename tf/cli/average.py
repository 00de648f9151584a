"""The `average` command: writes the mean of several checkpoints."""

from pathlib import Path

from ..checkpoints.model_folder import candidates
from ..config.command_settings import CommandSettings
from ..config.fields import Settings, setting
from ..system.console import log
from ..system.errors import UserError
from ..system.files import new_folder
from .open_model import opened_checkpoint


class AverageConfig(Settings):
    """Averaging."""

    model_dir: str = setting("LM-TFM", "Without CHECKPOINTs, average this folder's.", path=True)
    last: int | None = setting(None, "Take only this many of its newest.", minimum=1)
    output: str | None = setting(None, "The new folder; MODEL_DIR/average if unset.", path=True)


class AverageSettings(CommandSettings):
    average: AverageConfig


def average(settings: AverageSettings) -> None:
    config, named = settings.average, list(map(Path, settings.arguments))
    if named and config.last:
        raise UserError("--last chooses among the checkpoints of --model_dir. Name none with it.")
    if len(paths := named or candidates(Path(config.model_dir))[: config.last]) < 2:
        raise UserError(
            f"There is only {paths[0]} to average. Name two or more checkpoints, or train with"
            " a lower --save_steps."
        )
    output = Path(config.output or Path(config.model_dir, "average"))
    with new_folder(output, "--output") as draft:
        from_each = [opened_checkpoint(path) for path in paths]
        from ..convert import folders

        folders.average(from_each, output).write(draft)
    log.info("Averaged %s", ", ".join(str(saved.checkpoint.prefix) for saved in from_each))
    log.info("Model saved in path: %s", output)
