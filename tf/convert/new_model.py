"""A model that a command has made, and is about to write into a new folder."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints import bundle
from ..checkpoints.description import Description
from ..checkpoints.model_folder import NEWEST, ModelFolder
from ..inference.tensorflow_backend import TensorFlowBackend
from ..inference.text_model import TextModel
from ..model import TransformerXL
from ..nn.execution import Execution
from ..nn.initialization import WeightSource
from ..nn.weights import Weights
from ..system.files import write_text
from ..vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class NewModel:
    """A model without any state of training. `weights` computes each weight when it is needed."""

    description: Description
    vocabulary: Vocabulary | None  # NVIDIA's checkpoints have none.
    weights: WeightSource
    step: int = 0

    def save(self, folder: Path, extra_values: Mapping[str, Any] | None = None) -> None:
        """Writes a whole model folder. `extra_values` go into the checkpoint under their keys.

        The folder has only plain files, because archives and uploads often lose symbolic links.
        """
        self.save_metadata(folder)
        weights = Weights(self.description.model, self.weights)
        values = {"global_step": np.int64(self.step), **(extra_values or {})}
        bundle.write(folder / NEWEST, {"": weights}, values)
        write_text(folder / "checkpoint", f'model_checkpoint_path: "{NEWEST}"\n')

    def save_metadata(self, folder: Path) -> None:
        """Writes model.json and the vocabulary."""
        ModelFolder(folder).describe(self.description)
        if self.vocabulary:
            self.vocabulary.save(folder)

    def build(self) -> TransformerXL:
        """Returns the model in TensorFlow, in float32."""
        return TransformerXL(self.description.model, self.weights, Execution())

    def text_model(self, network: TransformerXL) -> TextModel:
        """Returns the `network` from `build`, together with the vocabulary and the context."""
        assert self.vocabulary
        backend = TensorFlowBackend(network)
        return TextModel(backend, self.vocabulary, self.description.context)
