"""Reads the architecture off a checkpoint that does not state it, as NVIDIA's do not."""

import itertools
from collections.abc import Mapping
from typing import Any

from ..config.model_options import ModelConfig
from ..nn.weight_specs import weight_specs
from ..system.errors import UserError

Shapes = Mapping[str, tuple[int, ...]]


def from_shapes(shapes: Shapes) -> ModelConfig | None:
    """The architecture with exactly these variables, if there is one."""
    try:
        sizes = _sizes(shapes)
        for share, same_dim in itertools.product((False, True), (True, False)):
            config = ModelConfig(**sizes, proj_share_all_but_first=share, proj_same_dim=same_dim)
            if shapes == {name: spec.shape for name, spec in weight_specs(config).items()}:
                return config
    except (KeyError, ValueError, IndexError, StopIteration, UserError):
        pass
    return None


def _sizes(shapes: Shapes) -> dict[str, Any]:
    def series(pattern: str) -> list[tuple[int, ...]]:
        names = (pattern.format(i) for i in itertools.count())
        return [shapes[name] for name in itertools.takewhile(shapes.__contains__, names)]

    layers = series("layer_{}/ff/layer_1/kernel")
    cutoffs = [0, *itertools.accumulate(size for (size,) in series("adaptive_softmax/cutoff_{}/b"))]
    widths = [width for _, width in series("adaptive_embed/cutoff_{}/lookup_table")]
    d_embed = widths[0] if widths else shapes["adaptive_embed/lookup_table"][1]
    steps = range(len(widths))
    fitting = (n for n in range(2, d_embed + 2) if widths == [d_embed // n**i for i in steps])
    return {
        "n_layer": len(layers),
        "d_model": layers[0][0],
        "d_inner": layers[0][1],
        "d_embed": d_embed,
        "n_head": shapes["r_w_bias"][-2],
        "d_head": shapes["r_w_bias"][-1],
        "untie_r": len(shapes["r_w_bias"]) == 3,
        "div_val": next(fitting) if widths else 1,
        "tie_weight": not any("softmax" in name and "lookup_table" in name for name in shapes),
        "vocab_size": cutoffs[-1] or shapes["adaptive_softmax/bias"][0],
        "cutoffs": tuple(cutoffs) if cutoffs[-1] else (),
    }
