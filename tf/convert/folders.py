"""New model folders: of any weights, and of the mean of checkpoints."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..checkpoints import bundle, ownership
from ..checkpoints.description import Description, differences, places_of
from ..checkpoints.folder import ModelFolder
from ..checkpoints.loading import SavedCheckpoint
from ..errors import UserError
from ..nn.specs import Spec
from ..nn.weights import Source, Weights
from ..vocabulary import Vocabulary


class NewModel(NamedTuple):
    description: Description
    vocabulary: Vocabulary | None
    source: Source
    step: int = 0

    def describe(self, path: Path) -> None:
        ModelFolder(path).describe(self.description)
        if self.vocabulary:
            self.vocabulary.save(path)

    def write(self, path: Path, others: dict[str, Any] | None = None) -> Path:
        with tf.device("CPU"):
            groups = {"": Weights(self.description.model, self.source)}
        numbers = {"global_step": np.int64(self.step), **(others or {})}
        self.describe(path)
        return ModelFolder(path).add(self.step, lambda to: bundle.write(to, groups, numbers))


def write_average(prefixes: Sequence[Path], output: Path) -> Path:
    first, *others = every = [SavedCheckpoint.open(prefix) for prefix in prefixes]
    for other in others:
        names = differences(first.description.model, vars(other.description.model))
        if len({saved.description.vocabulary for saved in (first, other)} - {None}) > 1:
            names.append("vocabulary")
        if names:
            raise UserError(
                f"{first.checkpoint.prefix} and {other.checkpoint.prefix} differ in"
                f" {', '.join(names)}. Only checkpoints of one model can be averaged."
            )

    def mean(name: str, spec: Spec) -> np.ndarray:
        values = (saved.checkpoint.source()(name, spec) for saved in every)
        return sum(values, np.zeros(spec.shape)) / len(every)

    places = places_of(first.description.inputs(first.folder), output)
    description = dataclasses.replace(first.description, places=places, fitted={})
    step, folder = max(saved.checkpoint.step for saved in every), ModelFolder(output)
    with folder.locked():
        if folder.checkpoints():
            raise UserError(f"{output} already holds a model. Choose another --output.")
        ownership.require_own(output, "--output")
        return NewModel(description, first.vocabulary(), mean, step).write(output)
