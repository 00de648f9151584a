"""The `export` command: writes a SavedModel, or ONNX graphs with a script and a web page."""

import sys
from pathlib import Path

from ..checkpoints import onnx_folder
from ..checkpoints.model_folder import ModelFolder
from ..config.fields import Settings, setting
from ..config.inference_options import override_context
from ..inference.loading import vocabulary_of
from ..system.console import log
from ..system.errors import UserError
from ..system.files import new_folder
from .model_flags import ModelSettings
from .open_model import fit_cache, open_on_cpu


class ExportConfig(Settings):
    """Exporting."""

    export_dir: str = setting("", "The new folder for the export.", path=True)
    format: str = setting(
        "saved_model",
        "saved_model is for TensorFlow. onnx is for ONNX Runtime, and comes with a script and a web"
        " page that run the model.",
        choices=("saved_model", "onnx"),
    )
    int8: bool = setting(False, "With --format=onnx, store the weight matrices in 8 bits.")


class ExportSettings(ModelSettings):
    export: ExportConfig


def export(settings: ExportSettings) -> None:
    """Runs the command."""
    config = settings.export
    _check_flags(config, hide_empty=settings.reading.hide_empty)
    with new_folder(Path(config.export_dir), "--export_dir") as draft:
        _write_export(settings, draft)
    log.info("Exported to %s", config.export_dir)
    if config.format == "onnx":
        log.info("Its README.md says how to run the model in a browser, or with generate.py.")


def _check_flags(config: ExportConfig, *, hide_empty: bool) -> None:
    if not config.export_dir:
        raise UserError("--export_dir is missing. Name a new folder for the export.")
    if config.format == "onnx":
        onnx_folder.require("onnx", "onnxruntime")
        if hide_empty:
            raise UserError(
                "An ONNX export does not store --hide_empty, but takes the flag when it is used."
                " Leave it out here."
            )
    elif config.int8:
        raise UserError("A SavedModel has no 8-bit form. Add --format=onnx, or leave --int8 out.")
    elif sys.platform == "win32" and not str(Path(config.export_dir).resolve()).isascii():
        raise UserError(
            "On Windows, TensorFlow cannot write a SavedModel under a path with characters outside"
            r" ASCII. Choose an --export_dir such as C:\models\mine."
        )


def _write_export(settings: ExportSettings, folder: Path) -> None:
    saved = open_on_cpu(settings.paths.source, settings.paths.which)
    # These modules import TensorFlow, which `open_on_cpu` must start first.
    from ..convert.publishing import published_model
    from ..convert.saved_model_export import export_saved_model

    description = saved.description
    vocabulary = vocabulary_of(ModelFolder(saved.folder), description, settings.reading.data_dir)
    context = override_context(description.context, settings.given)
    model = published_model(saved, vocabulary, context, fit_cache(settings, saved, vocabulary))
    if settings.export.format == "onnx":
        from ..convert.onnx_export import export_onnx  # This needs the optional package onnx.

        export_onnx(model, folder, int8=settings.export.int8)
    else:
        export_saved_model(model, folder, hide_empty=settings.reading.hide_empty)
