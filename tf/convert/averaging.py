"""Takes the mean of several checkpoints of one model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..checkpoints.description import differences
from ..checkpoints.saved_checkpoint import SavedCheckpoint
from ..nn.weight_specs import WeightSpec
from ..system.errors import UserError
from .new_model import NewModel


def mean_model(checkpoints: Sequence[SavedCheckpoint], new_folder: Path) -> NewModel:
    """Returns a model with the mean of each weight, and the settings of the first checkpoint."""
    first, *others = checkpoints
    for other in others:
        _require_same_model(first, other)

    def mean_weight(name: str, spec: WeightSpec) -> np.ndarray:
        total = np.zeros(spec.shape, np.float64)
        for saved in checkpoints:
            total += saved.checkpoint.source()(name, spec)
        return total / len(checkpoints)

    description = first.description.for_other_weights(first.folder, new_folder)
    step = max(saved.checkpoint.step for saved in checkpoints)
    return NewModel(description, first.vocabulary(), mean_weight, step)


def _require_same_model(first: SavedCheckpoint, other: SavedCheckpoint) -> None:
    differing = differences(first.description.model, vars(other.description.model))
    # NVIDIA's checkpoints record no vocabulary, so they may be averaged with any.
    fingerprints = {first.description.vocabulary, other.description.vocabulary} - {None}
    if len(fingerprints) > 1:
        differing.append("vocabulary")
    if differing:
        raise UserError(
            f"{first.checkpoint.prefix} and {other.checkpoint.prefix} differ in"
            f" {', '.join(differing)}. Name checkpoints of one model, such as those of one run."
        )
