"""Reads the architecture off the shapes of a checkpoint's variables.

NVIDIA's checkpoints do not state their architecture.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from ..config.model_options import ModelConfig
from ..nn.weight_specs import weight_specs
from ..system.errors import UserError

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]  # By the variable's name.


def from_shapes(shapes: Shapes) -> ModelConfig | None:
    """Returns the architecture that has exactly these variables, or None if there is none."""
    try:
        sizes = _layer_sizes(shapes) | _vocabulary_sizes(shapes)
        # These two only decide which projections exist, so each combination is tried.
        for shared, same_dim in itertools.product((False, True), (True, False)):
            config = ModelConfig(**sizes, proj_share_all_but_first=shared, proj_same_dim=same_dim)
            if shapes == {name: spec.shape for name, spec in weight_specs(config).items()}:
                return config
    except (KeyError, ValueError, IndexError, UserError):
        pass  # A variable is missing, or has a shape that no Transformer-XL has.
    return None


def _layer_sizes(shapes: Shapes) -> dict[str, Any]:
    feed_forward_kernels = _numbered(shapes, "layer_{}/ff/layer_1/kernel")
    d_model, d_inner = feed_forward_kernels[0]
    *layer_axis, n_head, d_head = shapes["r_w_bias"]
    return {
        "n_layer": len(feed_forward_kernels),
        "d_model": d_model,
        "d_inner": d_inner,
        "n_head": n_head,
        "d_head": d_head,
        "untie_r": bool(layer_axis),
    }


def _vocabulary_sizes(shapes: Shapes) -> dict[str, Any]:
    cluster_sizes = [size for (size,) in _numbered(shapes, "adaptive_softmax/cutoff_{}/b")]
    cutoffs = (0, *itertools.accumulate(cluster_sizes)) if cluster_sizes else ()
    # With --div_val=1 there is one embedding matrix. Otherwise each cluster has its own.
    matrices = _numbered(shapes, "adaptive_embed/cutoff_{}/lookup_table")
    widths = [width for _, width in matrices]
    has_softmax_matrix = any("softmax" in name and "lookup_table" in name for name in shapes)
    return {
        "vocab_size": cutoffs[-1] if cutoffs else shapes["adaptive_softmax/bias"][0],
        "cutoffs": cutoffs,
        "d_embed": widths[0] if widths else shapes["adaptive_embed/lookup_table"][1],
        "div_val": _div_val(widths) if widths else 1,
        "tie_weight": not has_softmax_matrix,
    }


def _div_val(widths: list[int]) -> int:
    """Returns the smallest --div_val above 1 that gives the clusters these widths."""
    for div_val in range(2, widths[0] + 2):
        if widths == [widths[0] // div_val**cluster for cluster in range(len(widths))]:
            return div_val
    raise ValueError(f"No div_val gives the widths {widths}")


def _numbered(shapes: Shapes, pattern: str) -> list[Shape]:
    """Returns the shapes of the variables `pattern.format(0)`, `pattern.format(1)` and so on."""
    found: list[Shape] = []
    while pattern.format(len(found)) in shapes:
        found.append(shapes[pattern.format(len(found))])
    return found
