"""Loads a trained model into a backend: a checkpoint into TensorFlow, an export into ONNX Runtime.

TensorFlow is imported inside the functions that need it, so that an ONNX export runs without it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints import onnx_folder
from ..checkpoints.description import Description
from ..checkpoints.model_folder import ModelFolder, folder_of
from ..config.command_settings import ModelPaths
from ..config.corpus_options import CorpusConfig, DataPaths
from ..config.inference_options import TextModelConfig, override_context
from ..config.model_options import ContextConfig, DeviceConfig, InitConfig, ModelConfig
from ..data_utils import Corpus
from ..nn import memory_estimate
from ..nn.execution import Execution, choose_execution
from ..system import startup
from ..system.errors import UserError
from ..vocabulary import Vocabulary
from .onnx_backend import OnnxBackend
from .runner import InferenceBackend
from .text_model import TextModel

# Starts TensorFlow, and returns the way in which it will run the model.
StartDevice = Callable[[DeviceConfig], Execution]


class OpenedModel(NamedTuple):
    """A model's weights in a backend, with what its folder records about it."""

    backend: InferenceBackend
    description: Description
    path: Path  # The checkpoint or the ONNX export.


def start_device(device: DeviceConfig, *, inference_only: bool = True) -> Execution:
    """Starts TensorFlow on one device, for a command that has the process to itself."""
    startup.start_tensorflow()
    startup.pin_gpu()
    return choose_execution(device, inference_only=inference_only)


def model_folder(path: Path) -> ModelFolder:
    """Returns the folder of a checkpoint or of an ONNX export. Any other path is refused."""
    return ModelFolder(path) if onnx_folder.is_onnx(path) else folder_of(path)


def open_model(
    paths: ModelPaths, device: DeviceConfig, start: StartDevice = start_device
) -> OpenedModel:
    """Opens the model that `paths` names. `start` is called only if it needs TensorFlow."""
    if onnx_folder.is_onnx(paths.source):
        return _open_onnx_export(paths, device)
    return _open_checkpoint(paths, start(device))


def random_model(config: ModelConfig, init: InitConfig, execution: Execution) -> OpenedModel:
    """Returns an untrained model, for --eval_ckpt_path=random."""
    from ..model import TransformerXL
    from ..nn.initialization import initial_values
    from .tensorflow_backend import TensorFlowBackend

    _require_memory_for_weights(config, execution)
    backend = TensorFlowBackend(TransformerXL(config, initial_values(init), execution))
    return OpenedModel(backend, Description(config, ContextConfig()), Path("random"))


def load_text_model(flags: Mapping[str, Any], start: StartDevice = start_device) -> TextModel:
    """Loads the model that `flags` name, with its vocabulary.

    `flags` has only those that the user gave. The context is otherwise the model's own.
    """
    return open_text_model(flags, start)[0]


def open_text_model(flags: Mapping[str, Any], start: StartDevice) -> tuple[TextModel, Description]:
    """Does what `load_text_model` does, and also returns what the model's folder records."""
    paths = ModelPaths.of(flags)
    config = TextModelConfig.of(flags)
    folder = model_folder(paths.source)
    backend, description, _ = open_model(paths, DeviceConfig.of(flags), start)
    vocabulary = vocabulary_of(folder, description, config.data_dir)
    context = override_context(description.context, flags)
    return TextModel(backend, vocabulary, context, config.hide_empty), description


def vocabulary_of(folder: ModelFolder, description: Description, data_dir: str) -> Vocabulary:
    """Returns the folder's vocabulary. NVIDIA's checkpoints have none, so `data_dir` gives it."""
    vocabulary = folder.vocabulary()
    if vocabulary is None and data_dir:
        corpus = Corpus.open(DataPaths(data_dir), CorpusConfig(), read_only=True)
        description.require_corpus(corpus, {}, folder.path)
        vocabulary = corpus.vocabulary()
    if vocabulary is None:
        raise UserError(
            f"{folder.path} holds no vocabulary. To rebuild it, give --data_dir the corpus that"
            " the model was trained on, with its text files."
        )
    # Without a model.json there is no fingerprint to compare, but the sizes must still agree.
    if len(vocabulary) != description.model.vocab_size:
        raise UserError(
            f"The vocabulary in {folder.path} is not the one that the model was trained with."
            " Restore it, or delete it and name the model's corpus with --data_dir."
        )
    return vocabulary


def _open_onnx_export(paths: ModelPaths, device: DeviceConfig) -> OpenedModel:
    folder = paths.source
    for field in dataclasses.fields(device):  # These flags all concern TensorFlow.
        if getattr(device, field.name) != field.default:
            onnx_folder.refuse(folder, f"--{field.name}")
    if paths.which:
        onnx_folder.refuse(folder, "--eval_ckpt_path")
    description = ModelFolder(folder).description()
    if description is None:
        raise UserError(f"{folder} has no model.json. Copy the whole export again.")
    return OpenedModel(OnnxBackend(folder, description.model), description, folder)


def _open_checkpoint(paths: ModelPaths, execution: Execution) -> OpenedModel:
    from ..checkpoints.saved_checkpoint import SavedCheckpoint, open_checkpoint
    from .tensorflow_backend import TensorFlowBackend

    def load(saved: SavedCheckpoint) -> OpenedModel:
        _require_memory_for_weights(saved.description.model, execution)
        backend = TensorFlowBackend(saved.model(execution))
        return OpenedModel(backend, saved.description, saved.checkpoint.prefix)

    return open_checkpoint(paths.source, load, paths.which)


def _require_memory_for_weights(config: ModelConfig, execution: Execution) -> None:
    if startup.has_gpu():
        return
    itemsize = 4 if execution.dtype == "float32" else 2
    needed = memory_estimate.weight_bytes(config, itemsize)
    memory_estimate.require_memory(needed, "This model", "Free some memory, or use a smaller one.")
