"""The `export` command."""

import dataclasses
from pathlib import Path

from ..config.inference import ExportConfig
from ..console import log
from ..errors import UserError
from ..files import new_folder
from ..runtime import Execution
from .trained import ModelSettings, load_model


@dataclasses.dataclass(frozen=True)
class ExportSettings(ModelSettings):
    export: ExportConfig


def run(settings: ExportSettings) -> None:
    if not (target := settings.export.export_dir):
        raise UserError("Name a new folder for the SavedModel with --export_dir.")
    with new_folder(Path(target).expanduser(), "--export_dir") as folder:
        model = load_model(settings, Execution())
        from ..convert.saved_model import export

        export(model, folder)
    log.info("SavedModel written to %s", target)
