"""The commands that make a new folder of a model: `import`, `export`, `share` and `average`."""

import dataclasses
from functools import partial
from pathlib import Path

from .. import runtime
from ..checkpoints import onnx_folder
from ..checkpoints.folder import candidates
from ..config.convert import AverageConfig, ExportConfig, ImportConfig, ShareConfig
from ..config.model import ContextConfig
from ..config.outputs import ModelPaths
from ..config.run import CommandSettings
from ..console import log
from ..errors import UserError
from ..files import new_folder
from .trained import ModelSettings, fitted_cache


@dataclasses.dataclass(frozen=True)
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
        description, vocabulary, weights = read_model(*settings.arguments, settings.source.revision)
        runtime.start_tensorflow()
        from ..convert.folders import NewModel

        NewModel(description, vocabulary, lambda name, _: weights.pop(name)).write(draft)
    log.info("Model saved in path: %s", target)


@dataclasses.dataclass(frozen=True)
class ExportSettings(ModelSettings):
    export: ExportConfig


def export(settings: ExportSettings) -> None:
    if not (target := settings.export.export_dir):
        raise UserError("Name a new folder with --export_dir.")
    if settings.export.format == "onnx":
        onnx_folder.require("onnx", "onnxruntime")
        if settings.reading.hide_empty:
            raise UserError("An ONNX export takes --hide_empty when it is used. Leave it out here.")
    with new_folder(Path(target), "--export_dir") as draft:
        _start(settings.paths)
        from ..checkpoints.loading import open_checkpoint
        from ..convert import publish

        how = settings.export, settings.reading, ContextConfig.among(settings.chosen)
        paths = settings.paths
        open_checkpoint(paths.source, lambda saved: publish.export(saved, draft, *how), paths.which)
    log.info("Exported to %s", target)


@dataclasses.dataclass(frozen=True)
class ShareSettings(CommandSettings):
    share: ShareConfig
    paths: ModelPaths


def share(settings: ShareSettings) -> None:
    if not (target := settings.share.output):
        raise UserError("Name the new folder with --output.")
    with new_folder(Path(target), "--output") as draft:
        _start(settings.paths)
        from ..checkpoints.loading import open_checkpoint
        from ..convert import publish

        how, paths = (settings.share.data_dir, partial(fitted_cache, settings)), settings.paths
        open_checkpoint(paths.source, lambda saved: publish.share(saved, draft, *how), paths.which)
    log.info("Model saved in path: %s", target)


@dataclasses.dataclass(frozen=True)
class AverageSettings(CommandSettings):
    average: AverageConfig


def average(settings: AverageSettings) -> None:
    config, named = settings.average, [candidates(Path(path))[0] for path in settings.arguments]
    if named and config.last:
        raise UserError("--last chooses among the checkpoints of --model_dir. Name none with it.")
    prefixes = named or candidates(Path(config.model_dir))[: config.last]
    if len(prefixes) < 2:
        raise UserError(
            f"There is only {prefixes[0]} to average. Name two or more checkpoints, or train with"
            " a lower --save_steps."
        )
    runtime.start_tensorflow()
    from ..convert.folders import write_average

    written = write_average(prefixes, Path(config.output or Path(config.model_dir, "average")))
    log.info("Averaged %s", ", ".join(map(str, prefixes)))
    log.info("Model saved in path: %s", written)


def _start(paths: ModelPaths) -> None:
    candidates(paths.source)  # Refuses a wrong path before TensorFlow takes its seconds.
    runtime.start_tensorflow()
    runtime.pin_gpu()
