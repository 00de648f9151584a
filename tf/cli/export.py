"""The commands that make a new folder of a model: `import`, `export`, `share` and `average`."""

import dataclasses

from ..checkpoints import onnx_folder
from ..checkpoints.model_folder import ModelFolder
from ..config.fields import Settings, setting
from ..config.model_options import ContextConfig
from ..inference.loading import vocabulary_of
from ..system.console import log
from ..system.errors import UserError
from .model_flags import ModelSettings
from .open_model import from_checkpoint


class ExportConfig(Settings):
    """Export."""

    export_dir: str = setting("", "The new folder.", path=True)
    format: str = setting("saved_model", "What to write.", choices=("saved_model", "onnx"))
    int8: bool = setting(False, "With --format=onnx, keep the matrices and tables in 8 bits.")


class ExportSettings(ModelSettings):
    export: ExportConfig


def export(settings: ExportSettings) -> None:
    config, reading = settings.export, settings.reading
    if config.format == "onnx":
        onnx_folder.require("onnx", "onnxruntime")
        if reading.hide_empty:
            raise UserError("An ONNX export takes --hide_empty when it is used. Leave it out here.")
    elif config.int8:
        raise UserError("A SavedModel has no 8-bit form. Add --format=onnx, or drop --int8.")

    with from_checkpoint(settings.paths, config.export_dir, "--export_dir") as (saved, draft):
        from ..convert import folders

        vocabulary = vocabulary_of(ModelFolder(saved.folder), saved.description, reading.data_dir)
        changes = ContextConfig.among(settings.chosen)
        context = dataclasses.replace(saved.description.context, **changes)
        new = folders.for_others(saved, vocabulary, context=context)
        if config.format == "onnx":
            new.describe(draft)
            folders.as_onnx(*new.load(), draft, int8=config.int8)
        else:
            folders.as_saved_model(*new.load(reading.hide_empty), draft)
    log.info("Exported to %s", config.export_dir)
