"""The `share` command: writes a model folder for other people."""

from ..checkpoints.model_folder import ModelFolder
from ..config.command_settings import CommandSettings, ModelPaths
from ..config.fields import Settings, setting
from ..inference.fitting import values_to_share
from ..inference.loading import vocabulary_of
from ..system.console import log
from .open_model import from_checkpoint


class ShareConfig(Settings):
    """Sharing."""

    output: str = setting("", "The new model folder.", path=True)
    data_dir: str = setting(
        "", "The model's corpus, to fit the cache on, or if it holds no vocabulary.", path=True
    )


class ShareSettings(CommandSettings):
    share: ShareConfig
    paths: ModelPaths


def share(settings: ShareSettings) -> None:
    with from_checkpoint(settings.paths, settings.share.output, "--output") as (saved, draft):
        from ..convert import folders

        own, vocabulary, fitted = saved.description, None, saved.description.fitted
        if saved.vocabulary() or settings.share.data_dir:
            vocabulary = vocabulary_of(ModelFolder(saved.folder), own, settings.share.data_dir)
            _, model = folders.NewModel(own, vocabulary, saved.checkpoint.source()).load()
            fitted = values_to_share(settings, model)
        folders.share(folders.for_others(saved, vocabulary, fitted=fitted), saved, draft)
    log.info("Took the weights of %s", saved.checkpoint.prefix)
    log.info("Model saved in path: %s", settings.share.output)
