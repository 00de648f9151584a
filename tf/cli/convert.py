"""The commands that make a new folder of a model: `import`, `export`, `share` and `average`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import runtime
from ..checkpoints import onnx_folder
from ..checkpoints.folder import ModelFolder, candidates
from ..config.fields import Settings, setting
from ..config.model import ContextConfig
from ..config.run import CommandSettings, ModelPaths
from ..console import log
from ..errors import UserError
from ..files import new_folder
from ..inference.fitting import values_to_share
from ..inference.loading import vocabulary_of
from .text import ModelSettings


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
        runtime.start_tensorflow()
        from ..convert.folders import NewModel

        NewModel(description, words, lambda name, _: weights.pop(name)).write(draft)
    log.info("Model saved in path: %s", target)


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

    with _from_checkpoint(settings.paths, config.export_dir, "--export_dir") as (saved, draft):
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
    with _from_checkpoint(settings.paths, settings.share.output, "--output") as (saved, draft):
        from ..convert import folders

        own, vocabulary, fitted = saved.description, None, saved.description.fitted
        if saved.vocabulary() or settings.share.data_dir:
            vocabulary = vocabulary_of(ModelFolder(saved.folder), own, settings.share.data_dir)
            _, model = folders.NewModel(own, vocabulary, saved.checkpoint.source()).load()
            fitted = values_to_share(settings, model)
        folders.share(folders.for_others(saved, vocabulary, fitted=fitted), saved, draft)
    log.info("Took the weights of %s", saved.checkpoint.prefix)
    log.info("Model saved in path: %s", settings.share.output)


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
        from_each = [_opened(path) for path in paths]
        from ..convert import folders

        folders.average(from_each, output).write(draft)
    log.info("Averaged %s", ", ".join(str(saved.checkpoint.prefix) for saved in from_each))
    log.info("Model saved in path: %s", output)


@contextlib.contextmanager
def _from_checkpoint(paths: ModelPaths, target: str, flag: str) -> Iterator[tuple[Any, Path]]:
    """The checkpoint that the user means, and a draft of the folder `target`."""
    if not target:
        raise UserError(f"Name a new folder with {flag}.")
    with new_folder(Path(target), flag) as draft:
        yield _opened(paths.source, paths.which), draft


def _opened(path: Path, which: str = "") -> Any:
    candidates(path)  # Refuses a wrong path before TensorFlow takes its seconds.
    runtime.start_tensorflow()
    runtime.pin_gpu()
    from ..checkpoints.loading import open_checkpoint, verified

    return open_checkpoint(path, verified, which)
