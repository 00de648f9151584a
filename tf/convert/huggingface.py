"""Reads a Hugging Face Transformer-XL: its config, its vocabulary and its weights.

Neither PyTorch nor `transformers` is needed, and no code in the model's files is run.
"""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..checkpoints.description import Description
from ..nn import memory_estimate
from ..system.console import log
from ..system.errors import UserError
from ..system.files import read_json
from ..vocabulary import Vocabulary
from . import hub
from .huggingface_config import CONFIG_FILE, read_config
from .huggingface_vocabulary import VOCABULARY_FILES, read_vocabulary
from .huggingface_weights import WEIGHT_FILES, read_weights

_SHARD_NAME = re.compile(r"\w+-\d+-of-\d+\.\w+", re.ASCII)


class ImportedModel(NamedTuple):
    description: Description
    vocabulary: Vocabulary
    weights: dict[str, np.ndarray]  # By their names in our checkpoints.


def read_model(name: str, revision: str | None = None) -> ImportedModel:
    """Reads and checks the model that `name` means: a folder, or an id on the hub."""
    folder = _find_folder(name, revision)
    if not (folder / CONFIG_FILE).is_file():
        raise UserError(f"{folder} has no {CONFIG_FILE}. Name a Hugging Face model's folder.")
    config = read_config(folder / CONFIG_FILE)
    model = config.model

    vocabulary = read_vocabulary(folder)
    if len(vocabulary) != model.vocab_size:
        raise UserError(
            f"The vocabulary in {folder} has {len(vocabulary)} words, but the model has"
            f" {model.vocab_size}. Put the model's own vocabulary there."
        )
    # Its order is already published, so `share` need not change it.
    vocabulary = dataclasses.replace(vocabulary, cutoffs=model.cutoffs, public_order=True)

    # The weights are held twice: as they were read, and as TensorFlow's variables.
    needed_bytes = 2 * memory_estimate.weight_bytes(model)
    memory_estimate.require_memory(needed_bytes, f"Importing {folder}", "Free some memory.")
    weights = read_weights(folder, config)
    description = Description(model, config.context, vocabulary.fingerprint)
    return ImportedModel(description, vocabulary, weights)


def _find_folder(name: str, revision: str | None) -> Path:
    """Returns the model's folder on this machine, after downloading the model if need be."""
    path = Path(name).expanduser()
    if path.exists():
        if revision:
            raise UserError(
                f"--revision is for a model on the hub, but {path} is on this machine. Leave"
                " --revision out."
            )
        return path if path.is_dir() else path.parent
    if not hub.is_model_id(name):
        raise UserError(f"{path} does not exist. Name a folder, or a model on the hub: OWNER/NAME.")
    log.info("There is no folder %s, so the model is taken from the Hugging Face hub.", name)
    return _download_model(name, revision)


def _download_model(model_id: str, revision: str | None) -> Path:
    """Downloads only the files that are needed, and returns their folder in the hub's cache."""
    config_file = hub.download_first(model_id, revision, [CONFIG_FILE])
    read_config(config_file)  # This refuses another kind of model before its weights are fetched.
    folder = config_file.parent
    commit = folder.name  # A branch might move between two downloads.

    hub.download_first(model_id, commit, VOCABULARY_FILES)
    index_files = [f"{name}.index.json" for name in WEIGHT_FILES]
    weight_file = hub.download_first(model_id, commit, [*WEIGHT_FILES, *index_files])
    if weight_file.name in index_files:
        for shard in _shard_names(weight_file):
            hub.download_first(model_id, commit, [shard])
    return folder


def _shard_names(index_file: Path) -> list[str]:
    index = read_json(index_file, {"weight_map": dict}, fix="Try another --revision.")
    names = {name for name in index["weight_map"].values() if isinstance(name, str)}
    return sorted(filter(_SHARD_NAME.fullmatch, names))
