"""The `share` command: writes a model folder for other people."""

from pathlib import Path

from ..checkpoints.model_folder import ModelFolder
from ..config.command_settings import CommandSettings, ModelPaths
from ..config.fields import Settings, setting
from ..inference.loading import vocabulary_of
from ..system.console import log
from ..system.errors import UserError
from ..system.files import new_folder
from .open_model import fit_cache, open_on_cpu


class ShareConfig(Settings):
    """Sharing."""

    output: str = setting("", "The new model folder.", path=True)
    data_dir: str = setting(
        "",
        "The model's corpus, if it has moved. The continuous cache is fitted on it, and a missing"
        " vocabulary is rebuilt from it.",
        path=True,
    )


class ShareSettings(CommandSettings):
    share: ShareConfig
    paths: ModelPaths


def share(settings: ShareSettings) -> None:
    """Runs the command."""
    config = settings.share
    if not config.output:
        raise UserError("--output is missing. Name a new folder for the shared model.")
    with new_folder(Path(config.output), "--output") as draft:
        saved = open_on_cpu(settings.paths.source, settings.paths.which)
        # These modules import TensorFlow, which `open_on_cpu` must start first.
        from ..convert.publishing import published_model
        from ..convert.shared_folder import write_shared_folder

        vocabulary = saved.vocabulary()  # NVIDIA's checkpoints may be shared without one.
        if vocabulary or config.data_dir:
            folder = ModelFolder(saved.folder)
            vocabulary = vocabulary_of(folder, saved.description, config.data_dir)
        fitted = fit_cache(settings, saved, vocabulary)
        model = published_model(saved, vocabulary, saved.description.context, fitted)
        write_shared_folder(model, draft)
    log.info("Took the weights of %s", saved.checkpoint.prefix)
    log.info("Model saved in path: %s", config.output)
