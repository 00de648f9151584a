"""From a model folder to a runtime. An ONNX export never imports TensorFlow."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..checkpoints import onnx_folder
from ..checkpoints.description import Description
from ..checkpoints.model_folder import ModelFolder, folder_of
from ..config.command_settings import ModelPaths
from ..config.corpus_options import CorpusConfig, DataPaths
from ..config.inference_options import TextModelConfig
from ..config.model_options import ContextConfig, DeviceConfig
from ..data_utils import Corpus
from ..nn import memory_estimate
from ..nn.execution import Execution, choose_execution
from ..system import startup
from ..system.errors import UserError
from ..vocabulary import Vocabulary
from .onnx_backend import OnnxBackend
from .runner import InferenceBackend
from .text_model import TextModel

Start = Callable[[DeviceConfig], Execution]
Opened = tuple[
    InferenceBackend, Description, Path
]  # With the checkpoint or the export that it came from.


def model_folder(source: Path) -> ModelFolder:
    return ModelFolder(source) if onnx_folder.is_onnx(source) else folder_of(source)


def start_device(device: DeviceConfig, *, learns: bool = False) -> Execution:
    startup.start_tensorflow()
    startup.pin_gpu()
    return choose_execution(device, inference_only=not learns)


def open_model(paths: ModelPaths, device: DeviceConfig, start: Start = start_device) -> Opened:
    """`start` is called if TensorFlow is needed."""
    if onnx_folder.is_onnx(source := paths.source):
        changed = [name for name, own in vars(device).items() if own != getattr(DeviceConfig, name)]
        for name in changed + (["eval_ckpt_path"] if paths.which else []):
            onnx_folder.refuse(source, f"--{name}")
        if (described := ModelFolder(source).description()) is None:
            raise UserError(f"{source} has no model.json. Copy the whole export again.")
        return OnnxBackend(source, described.model), described, source
    execution = start(device)
    from ..checkpoints.saved_checkpoint import SavedCheckpoint, open_checkpoint
    from .tensorflow_backend import TensorFlowBackend

    def load(saved: SavedCheckpoint) -> Opened:
        require_room(saved.description, execution)
        return TensorFlowBackend(saved.model(execution)), saved.description, saved.checkpoint.prefix

    return open_checkpoint(source, load, paths.which)


def require_room(described: Description, execution: Execution) -> None:
    if not startup.has_gpu():
        weights = memory_estimate.weight_bytes(
            described.model, 4 if execution.dtype == "float32" else 2
        )
        memory_estimate.require_memory(weights, "This model", "Use a smaller one.")


def load_text_model(flags: Mapping[str, Any], start: Start = start_device) -> TextModel:
    """Of the context, `flags` holds the settings that are to differ from the model's own."""
    paths, config = ModelPaths.of(flags), TextModelConfig.among(flags)
    reading, folder = TextModelConfig(**config), model_folder(paths.source)
    loaded, described, _ = open_model(paths, DeviceConfig.of(flags), start)
    vocabulary = vocabulary_of(folder, described, reading.data_dir)
    context = dataclasses.replace(described.context, **ContextConfig.among(flags))
    return TextModel(loaded, vocabulary, context, reading.hide_empty)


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
