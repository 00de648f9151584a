"""The names and shapes of a model's weights, as checkpoints hold them. This needs no TensorFlow."""

import math
from typing import Literal, NamedTuple

from ..config.model_options import MATCH_ORDERS, ModelConfig

SCOPE = "transformer/"  # In a checkpoint, every weight's name starts with this.
MAX_SHARD_SIZE = 2**24  # Numbers in one shard of an embedding matrix.

# The softmax's head has one more output for each tail cluster. These are their weights and biases.
TAIL_WEIGHTS = "adaptive_softmax/cutoff_0/cluster_W"
TAIL_BIASES = "adaptive_softmax/cutoff_0/cluster_b"
# The embeddings of bigrams, then those of trigrams, and so on.
NGRAM_EMBEDDINGS = "ngram_embed/lookup_table"
# The constants of the hash that picks an n-gram's row. Stored models depend on them.
NGRAM_MULTIPLIER = 1_597_334_677
NGRAM_MODULUS = 2**31 - 1
# The match model's weights: from its features to the embedding, and to its gates.
MATCH_INPUT = "match_model/input_kernel"
MATCH_GATES = "match_model/gate_kernel"


class WeightSpec(NamedTuple):
    """Describes one variable of a checkpoint.

    In memory, an embedding matrix is split into shards, and `shard_rows` has the rows of each.
    A weight with `float32` stays in that type under mixed precision.
    """

    shape: tuple[int, ...]
    role: Literal["matrix", "embedding", "vector"] = "matrix"
    init: Literal["random", "projection", "zeros", "ones"] = "random"
    shard_rows: tuple[int, ...] = ()
    float32: bool = False


class ClusterNames(NamedTuple):
    """The names of the weights of one cluster of the vocabulary. Tied weights share a name."""

    embedding_matrix: str
    embedding_projection: str | None
    softmax_matrix: str
    softmax_projection: str | None
    softmax_bias: str


def weight_specs(config: ModelConfig) -> dict[str, WeightSpec]:
    """Returns every weight of the model, by its name under `SCOPE`."""
    specs = specs_outside_layers(config)
    for layer in range(config.n_layer):
        for name, spec in layer_specs(config).items():
            specs[f"layer_{layer}/{name}"] = spec
    return specs


def count_parameters(config: ModelConfig) -> int:
    return sum(math.prod(spec.shape) for spec in weight_specs(config).values())


def layer_specs(config: ModelConfig) -> dict[str, WeightSpec]:
    """Returns the weights under each `layer_N/`, in the order of `LayerWeights`' fields."""
    d_model = config.d_model
    d_attention = config.n_head * config.d_head
    gamma = WeightSpec((d_model,), "vector", "ones", float32=True)
    beta = WeightSpec((d_model,), "vector", "zeros", float32=True)
    return {
        "rel_attn/qkv/kernel": WeightSpec((d_model, 3 * d_attention)),
        "rel_attn/r/kernel": WeightSpec((d_model, d_attention)),
        "rel_attn/o/kernel": WeightSpec((d_attention, d_model)),
        "rel_attn/LayerNorm/gamma": gamma,
        "rel_attn/LayerNorm/beta": beta,
        "ff/layer_1/kernel": WeightSpec((d_model, config.d_inner)),
        "ff/layer_1/bias": WeightSpec((config.d_inner,), "vector", "zeros"),
        "ff/layer_2/kernel": WeightSpec((config.d_inner, d_model)),
        "ff/layer_2/bias": WeightSpec((d_model,), "vector", "zeros"),
        "ff/LayerNorm/gamma": gamma,
        "ff/LayerNorm/beta": beta,
    }


def specs_outside_layers(config: ModelConfig) -> dict[str, WeightSpec]:
    """Returns the weights of the embeddings and the output layer, and the attention's biases."""
    specs = _vocabulary_specs(config)
    if config.ngram_rows:
        shape = ((config.ngram_order - 1) * config.ngram_rows, config.d_model)
        specs[NGRAM_EMBEDDINGS] = WeightSpec(shape, "embedding", "zeros", float32=True)
    if config.match_window:
        features = 2 * len(MATCH_ORDERS)
        gates = config.match_levels * len(MATCH_ORDERS)
        specs[MATCH_INPUT] = WeightSpec((features, config.d_model), init="zeros", float32=True)
        specs[MATCH_GATES] = WeightSpec(
            (config.d_model + features, gates), init="zeros", float32=True
        )

    bias_shape: tuple[int, ...] = (config.n_head, config.d_head)
    if config.untie_r:
        bias_shape = (config.n_layer, *bias_shape)
    specs["r_w_bias"] = WeightSpec(bias_shape, "vector")
    specs["r_r_bias"] = WeightSpec(bias_shape, "vector")
    return specs


def cluster_names(config: ModelConfig) -> list[ClusterNames]:
    """Returns the names of each cluster's weights, as NVIDIA's release chooses them."""
    return [_names_of_cluster(config, index) for index in range(len(config.cluster_sizes))]


def _names_of_cluster(config: ModelConfig, index: int) -> ClusterNames:
    # With div_val 1, all clusters have the same width and lie in one matrix.
    has_own_matrix = config.div_val > 1
    folder = f"cutoff_{index}/" if has_own_matrix else ""
    embedding_matrix = f"adaptive_embed/{folder}lookup_table"
    softmax_matrix = f"adaptive_softmax/{folder}lookup_table"
    if config.tie_weight:
        softmax_matrix = embedding_matrix

    embedding_projection = softmax_projection = None
    if config.cluster_widths[index] != config.d_model or (has_own_matrix and config.proj_same_dim):
        embedding_projection = f"adaptive_embed/{folder}proj_W"
        softmax_projection = f"adaptive_softmax/cutoff_{index}/proj"
    if not config.cutoffs or (index > 0 and config.proj_share_all_but_first):
        softmax_projection = embedding_projection

    bias = f"adaptive_softmax/cutoff_{index}/b" if config.cutoffs else "adaptive_softmax/bias"
    return ClusterNames(
        embedding_matrix, embedding_projection, softmax_matrix, softmax_projection, bias
    )


def _vocabulary_specs(config: ModelConfig) -> dict[str, WeightSpec]:
    """Returns the weights of the adaptive embedding and the adaptive softmax."""
    specs = {}
    sizes = config.cluster_sizes
    for names, size, width in zip(cluster_names(config), sizes, config.cluster_widths, strict=True):
        sizes_in_matrix = sizes if config.div_val == 1 else [size]
        shard_rows = _shard_rows(sizes_in_matrix, width)
        matrix = WeightSpec((sum(sizes_in_matrix), width), "embedding", shard_rows=shard_rows)
        specs[names.embedding_matrix] = matrix
        specs[names.softmax_matrix] = matrix
        for projection in (names.embedding_projection, names.softmax_projection):
            if projection:
                specs[projection] = WeightSpec((width, config.d_model), init="projection")
        specs[names.softmax_bias] = WeightSpec((size,), "vector", "zeros", float32=True)

    tails = len(sizes) - 1
    if tails:
        specs[TAIL_WEIGHTS] = WeightSpec((tails, config.d_embed), init="zeros")
        specs[TAIL_BIASES] = WeightSpec((tails,), "vector", "zeros", float32=True)
    return specs


def _shard_rows(cluster_sizes: list[int], width: int) -> tuple[int, ...]:
    """Splits an embedding matrix into shards that are small and lie within one cluster.

    The softmax multiplies by one cluster at a time. If that were a slice of a single variable, its
    gradient would be as large as the whole matrix.
    """
    max_rows = max(8, MAX_SHARD_SIZE // width // 8 * 8)  # Tensor cores need multiples of 8.
    return tuple(
        min(max_rows, size - start) for size in cluster_sizes for start in range(0, size, max_rows)
    )
