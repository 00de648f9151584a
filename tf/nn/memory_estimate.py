"""The one estimate of memory, for training and for inference. No TensorFlow here."""

import math

from ..config.model_options import ContextConfig, ModelConfig
from ..system.errors import UserError
from ..system.host import available_host_memory
from .specs import MAX_LOGITS, count_parameters, layer_specs

GB = 1e9


def for_weights(model: ModelConfig, itemsize: int = 4, *, copies: float = 1) -> float:
    """At `itemsize` bytes a number. The tables of pairs are held once, and in float32."""
    in_tables = model.ids_before * model.ngram_rows * model.d_model
    return (count_parameters(model) - in_tables) * itemsize * copies + in_tables * 4


def for_reading(model: ModelConfig, context: ContextConfig, streams: int, itemsize: int = 4) -> int:
    """Beside the weights: the cached keys, values and positions, and one layer's work."""
    keys = context.mem_len + context.tgt_len
    cached = model.n_layer * (2 * streams + 1) * keys * model.n_head * model.d_head
    working = streams * context.tgt_len * (3 * model.n_head * keys + 2 * model.d_inner)
    return (cached + working) * itemsize


def for_gradients(
    model: ModelConfig,
    context: ContextConfig,
    streams: int,
    itemsize: int = 4,
    *,
    dropatt: bool = False,
    recompute: bool = False,
) -> float:
    """Beside the weights and their like: what one segment takes, forwards and backwards."""
    length, keys = context.tgt_len, context.tgt_len + context.mem_len
    heads, scores = model.n_head * model.d_head, model.n_head * length * keys
    # Numbers for each stream: what a layer keeps for the backward pass, and needs in it.
    kept = scores * (1 + dropatt) + 2 * keys * heads
    kept += length * (3 * heads + 4 * model.d_model + model.d_inner)
    kept += length * model.d_inner * (model.activation != "relu")  # Its gradient needs its input.
    kept *= 1 if recompute else model.n_layer
    working = 4 * scores + 3 * length * model.d_inner + model.n_layer * keys * model.d_model
    # The layers' gradients take the place of what they kept, until they are added up.
    in_layers = model.n_layer * sum(math.prod(s.shape) for s in layer_specs(model).values())
    logits = 2 * min(MAX_LOGITS, streams * length * model.cluster_sizes[0])
    return (max(streams * kept, 1.5 * in_layers) + streams * working) * itemsize + 4 * logits


def require(need: float, job: str, advice: str, free: float | None = None) -> None:
    """For the host, which kills a process that takes too much. A GPU raises an error instead."""
    free = available_host_memory() if free is None else free
    if need > free:
        raise UserError(
            f"{job} needs about {need / GB:,.1f} GB, and {free / GB:,.1f} GB are free. {advice}"
        )
