"""Estimates the bytes that a model takes, in training and in inference. This needs no TensorFlow.

`itemsize` is the size of one activation: 4 bytes, or 2 under mixed precision.
"""

import math

from ..config.model_options import MATCH_ORDERS, ContextConfig, ModelConfig
from ..system.errors import UserError
from ..system.host import available_host_memory
from .weight_specs import NGRAM_EMBEDDINGS, count_parameters, layer_specs, specs_outside_layers

GB = 1e9
MAX_LOGITS = 2**25  # In one block of the softmax, whatever the batch holds: 128 MB in float32.


def weight_bytes(model: ModelConfig, itemsize: int = 4, *, copies: float = 1) -> float:
    """Returns the size of `copies` of the weights. N-gram embeddings count once, in float32."""
    ngram_spec = specs_outside_layers(model).get(NGRAM_EMBEDDINGS)
    ngram_parameters = math.prod(ngram_spec.shape) if ngram_spec else 0
    return (count_parameters(model) - ngram_parameters) * itemsize * copies + ngram_parameters * 4


def inference_bytes(
    model: ModelConfig, context: ContextConfig, batch_size: int, itemsize: int = 4
) -> int:
    """Returns what inference needs beside the weights: the KV cache and the activations."""
    keys = context.mem_len + context.tgt_len
    # Each sequence has its keys and values, and all share the positions.
    cache = model.n_layer * (2 * batch_size + 1) * keys * model.n_head * model.d_head
    activations = batch_size * context.tgt_len * (3 * model.n_head * keys + 2 * model.d_inner)
    # A match model holds about four float32 copies of its wide outputs while it builds them.
    votes = batch_size * context.tgt_len * (model.d_output - model.d_model)
    return (cache + activations) * itemsize + 4 * votes * 4


def training_bytes(
    model: ModelConfig,
    context: ContextConfig,
    batch_size: int,
    itemsize: int = 4,
    *,
    attention_dropout: bool = False,
    recompute: bool = False,
) -> float:
    """Returns what one micro-batch's forward and backward pass need, beside the model's copies."""
    tgt_len = context.tgt_len
    keys = context.mem_len + tgt_len
    scores = model.n_head * tgt_len * keys

    # These two count numbers for one sequence.
    saved = _saved_by_a_layer(model, context, attention_dropout)
    if not recompute:
        saved *= model.n_layer
    memories = model.n_layer * keys * model.d_model
    temporary = 4 * scores + 3 * tgt_len * model.d_inner + memories

    # As the backward pass frees a layer's activations, its gradients take their place.
    layer_parameters = sum(math.prod(spec.shape) for spec in layer_specs(model).values())
    layer_gradients = 1.5 * model.n_layer * layer_parameters
    activations = max(batch_size * saved, layer_gradients) + batch_size * temporary

    logits = min(MAX_LOGITS, batch_size * tgt_len * model.cluster_sizes[0])
    # For each order, a match model holds a sixteenth of its comparisons as partial sums.
    partial_sums = batch_size * tgt_len * len(MATCH_ORDERS) * model.match_window // 16
    return activations * itemsize + (2 * logits + partial_sums) * 4  # Logits have a gradient too.


def _saved_by_a_layer(model: ModelConfig, context: ContextConfig, attention_dropout: bool) -> int:
    """Returns how many numbers a layer saves for the backward pass, for one sequence."""
    tgt_len = context.tgt_len
    keys = context.mem_len + tgt_len
    d_attention = model.n_head * model.d_head
    attention_weights = model.n_head * tgt_len * keys * (2 if attention_dropout else 1)
    keys_and_values = 2 * keys * d_attention
    # ReLU's gradient needs only its output. Any other activation saves its input too.
    inner = model.d_inner * (1 if model.activation == "relu" else 2)
    per_token = 3 * d_attention + 4 * model.d_model + inner
    return attention_weights + keys_and_values + tgt_len * per_token


def require_memory(needed: float, job: str, advice: str, free: float | None = None) -> None:
    """Refuses a `job` that needs more of the host's memory than is `free`.

    The host would kill a process that takes too much, whereas a GPU raises an error.
    """
    if free is None:
        free = available_host_memory()
    if needed > free:
        raise UserError(
            f"{job} needs about {needed / GB:,.1f} GB, and {free / GB:,.1f} GB are free. {advice}"
        )
