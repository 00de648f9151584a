"""The `import` command: makes a model folder of a Hugging Face model."""

from pathlib import Path

from ..config.command_settings import CommandSettings
from ..config.fields import Settings, setting
from ..system import startup
from ..system.console import log
from ..system.errors import UserError
from ..system.files import new_folder


class ImportConfig(Settings):
    """Import."""

    model_dir: str = setting("", "The new model folder.", path=True)
    revision: str | None = setting(None, "The branch or commit on the hub, if not main.")


class ImportSettings(CommandSettings):
    source: ImportConfig


def import_model(settings: ImportSettings) -> None:
    from ..convert.huggingface import read_model

    if len(settings.arguments) != 1 or not (target := settings.source.model_dir):
        raise UserError(
            "Name one Hugging Face model, by its id or its folder, and a new folder:"
            " import transfo-xl/transfo-xl-wt103 --model_dir=wt103."
        )
    with new_folder(Path(target), "--model_dir") as draft:
        description, words, weights = read_model(settings.arguments[0], settings.source.revision)
        startup.start_tensorflow()
        from ..convert.folders import NewModel

        NewModel(description, words, lambda name, _: weights.pop(name)).write(draft)
    log.info("Model saved in path: %s", target)
