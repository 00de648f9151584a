"""The `import` command: makes a model folder from a Hugging Face model."""

from pathlib import Path

from ..config.command_settings import CommandSettings
from ..config.fields import Settings, setting
from ..convert.huggingface import read_model
from ..system import startup
from ..system.console import log
from ..system.errors import UserError
from ..system.files import new_folder


class ImportConfig(Settings):
    """Importing."""

    model_dir: str = setting("", "The new model folder.", path=True)
    revision: str | None = setting(None, "The branch or commit on the hub. By default it is main.")


class ImportSettings(CommandSettings):
    source: ImportConfig


def import_model(settings: ImportSettings) -> None:
    """Runs the command."""
    config = settings.source
    if len(settings.arguments) != 1 or not config.model_dir:
        raise UserError(
            "import needs one Hugging Face model, by its id or its folder, and a new --model_dir."
            " For example: transformer-xl import transfo-xl/transfo-xl-wt103 --model_dir=wt103"
        )
    with new_folder(Path(config.model_dir), "--model_dir") as draft:
        description, vocabulary, weights = read_model(settings.arguments[0], config.revision)
        startup.start_tensorflow(cpu_only=True)  # It only writes the checkpoint.
        from ..convert.new_model import NewModel

        # Each array is popped, so that it can be freed once TensorFlow has its own copy.
        NewModel(description, vocabulary, lambda name, _: weights.pop(name)).save(draft)
    log.info("Model saved in path: %s", config.model_dir)
