"""From a model folder to a runtime. An ONNX export never imports TensorFlow."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .. import runtime
from ..checkpoints import onnx_folder
from ..checkpoints.description import Description
from ..checkpoints.folder import ModelFolder, folder_of
from ..config.data import CorpusConfig, DataPaths
from ..config.device import DeviceConfig
from ..config.inference import TextModelConfig
from ..config.outputs import ModelPaths
from ..data_utils import Corpus
from ..errors import UserError
from ..vocabulary import Vocabulary
from .runner import Runtime
from .text_model import TextModel


class Opened(NamedTuple):
    """`source` is the checkpoint or the export that `runtime` has the weights of."""

    runtime: Runtime
    description: Description
    folder: ModelFolder | None
    source: Path


def model_folder(source: Path) -> ModelFolder:
    return ModelFolder(source) if onnx_folder.is_onnx(source) else folder_of(source)


def start_device(device: DeviceConfig, *, learns: bool = False) -> runtime.Execution:
    runtime.start_tensorflow()
    runtime.pin_gpu()
    return runtime.choose_execution(device, frozen=not learns)


def open_model(
    paths: ModelPaths,
    device: DeviceConfig,
    start: Callable[[DeviceConfig], runtime.Execution] = start_device,
    check: Callable[[Description], None] = lambda _: None,
) -> Opened:
    """`start` is called if TensorFlow is needed, and `check` before any weight is read."""
    if onnx_folder.is_onnx(paths.source):
        from .onnx_runtime import OnnxRuntime

        usual = vars(DeviceConfig()) | {"eval_ckpt_path": ""}
        for name, value in (vars(device) | {"eval_ckpt_path": paths.which}).items():
            if value != usual[name]:
                onnx_folder.refuse(paths.source, f"--{name}")
        if (described := (folder := ModelFolder(paths.source)).description()) is None:
            raise UserError(f"{folder.path} has no model.json. Copy the whole export again.")
        check(described)
        return Opened(OnnxRuntime(folder.path, described.model), described, folder, folder.path)
    execution = start(device)
    from ..checkpoints.loading import SavedCheckpoint, open_checkpoint
    from .tf_runner import TensorFlowRuntime

    def load(saved: SavedCheckpoint) -> Opened:
        check(saved.description)
        loaded = TensorFlowRuntime(saved.model(execution))
        return Opened(loaded, saved.description, ModelFolder(saved.folder), saved.checkpoint.prefix)

    return open_checkpoint(paths.source, load, paths.which)


def load_text_model(
    paths: ModelPaths,
    config: TextModelConfig,
    context: Mapping[str, Any],
    device: DeviceConfig,
    start: Callable[[DeviceConfig], runtime.Execution] = start_device,
) -> TextModel:
    """`context` holds the settings that are to differ from the model's own."""
    loaded, described, folder, _ = open_model(paths, device, start)
    assert folder
    vocabulary = vocabulary_of(folder, described, config.data_dir)
    chosen = dataclasses.replace(described.context, **context)
    return TextModel(loaded, vocabulary, chosen, config.hide_empty)


def vocabulary_of(folder: ModelFolder, described: Description, data_dir: str) -> Vocabulary:
    """The folder's own. NVIDIA's checkpoints have none, so it is rebuilt from their corpus."""
    vocabulary = folder.vocabulary()
    if vocabulary is None and data_dir:
        corpus = Corpus.open(DataPaths(data_dir), CorpusConfig(), read_only=True)
        described.require_corpus(corpus, {}, folder.path)
        vocabulary = corpus.vocabulary()
    if vocabulary is None:
        raise UserError(
            f"{folder.path} holds no vocabulary. To rebuild it, give --data_dir the corpus that"
            " the model was trained on, with its text files."
        )
    if len(vocabulary) != described.model.vocab_size:  # With no model.json to tell.
        raise UserError(
            f"The vocabulary in {folder.path} is not the one that the model was trained with."
            " Restore it, or delete it and name the model's corpus with --data_dir."
        )
    return vocabulary
