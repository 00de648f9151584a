"""A run's training and validation curves, as columns that are ready to plot."""

import math
from collections.abc import Sequence

from ..exp_utils import Row

Curve = dict[str, list[float]]  # A column for each figure, with a value for each logged step.


def training_curves(rows: Sequence[Row]) -> dict[str, Curve]:
    """Returns the curves "train" and "valid", from the rows of a model folder's history."""
    return {split: _curve(rows, split) for split in ("train", "valid")}


def _curve(rows: Sequence[Row], split: str) -> Curve:
    """A figure loses its prefix, so `valid_loss` becomes `loss`. One that is missing is NaN."""
    points = []
    for row in rows:
        if f"{split}_loss" in row["data"]:
            figures = {name.removeprefix(f"{split}_"): value for name, value in row["data"].items()}
            points.append({"step": row["step"], **figures})

    names = ["step", "loss", "perplexity", *(name for point in points for name in point)]
    return {
        name: [math.nan if point.get(name) is None else point[name] for point in points]
        for name in dict.fromkeys(names)
    }
