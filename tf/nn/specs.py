"""The names and shapes of a model's weights, as checkpoints hold them. No TensorFlow here."""

import math
from typing import Literal, NamedTuple

from ..config.model_options import ModelConfig

SCOPE = "transformer/"
MAX_TABLE_PART = 2**24  # Numbers in one part of a table, and so in one gradient of it.
MAX_LOGITS = 2**25  # In one block of the softmax, whatever the batch holds: 128 MB in float32.


class Spec(NamedTuple):
    """A checkpoint variable. In memory, a table is cut into `parts` of this many rows."""

    shape: tuple[int, ...]
    role: Literal["matrix", "table", "vector"] = "matrix"
    init: Literal["random", "projection", "zeros", "ones"] = "random"
    parts: tuple[int, ...] = ()
    float32: bool = False  # Even in a model of 16 bits: the norms and the softmax add in float32.


class ClusterNames(NamedTuple):
    """Where one cluster of words finds its weights. Tied weights have the same name."""

    embedding_table: str
    embedding_projection: str | None
    softmax_table: str
    softmax_projection: str | None
    softmax_bias: str


HEAD_ROWS = "adaptive_softmax/cutoff_0/cluster_W"
HEAD_BIAS = "adaptive_softmax/cutoff_0/cluster_b"
NGRAM_TABLE = "ngram_embed/lookup_table"  # The rows of pairs, then those of triples, and so on.
NGRAM_MULTIPLIER, NGRAM_MODULUS = 1_597_334_677, 2**31 - 1


def cluster_names(config: ModelConfig) -> list[ClusterNames]:
    names = []
    for i, width in enumerate(config.cluster_widths):
        folder = f"cutoff_{i}/" if config.div_val > 1 else ""
        projected = width != config.d_model or (config.div_val > 1 and config.proj_same_dim)
        table = f"adaptive_embed/{folder}lookup_table"
        projection = f"adaptive_embed/{folder}proj_W" if projected else None
        own_projection = f"adaptive_softmax/cutoff_{i}/proj" if projected else None
        shares = not config.cutoffs or (i > 0 and config.proj_share_all_but_first)
        names.append(
            ClusterNames(
                table,
                projection,
                table if config.tie_weight else f"adaptive_softmax/{folder}lookup_table",
                projection if shares else own_projection,
                f"adaptive_softmax/cutoff_{i}/b" if config.cutoffs else "adaptive_softmax/bias",
            )
        )
    return names


def specs(config: ModelConfig) -> dict[str, Spec]:
    """Every variable of the model, by its name under `SCOPE`."""
    found = shared_specs(config)
    for layer in range(config.n_layer):
        found |= {f"layer_{layer}/{name}": spec for name, spec in layer_specs(config).items()}
    return found


def layer_specs(config: ModelConfig) -> dict[str, Spec]:
    """The variables under each `layer_N/`."""
    model, heads, inner = config.d_model, config.n_head * config.d_head, config.d_inner
    gamma, beta = (Spec((model,), "vector", init, float32=True) for init in ("ones", "zeros"))
    return {
        "rel_attn/qkv/kernel": Spec((model, 3 * heads)),
        "rel_attn/r/kernel": Spec((model, heads)),
        "rel_attn/o/kernel": Spec((heads, model)),
        "rel_attn/LayerNorm/gamma": gamma,
        "rel_attn/LayerNorm/beta": beta,
        "ff/layer_1/kernel": Spec((model, inner)),
        "ff/layer_1/bias": Spec((inner,), "vector", "zeros"),
        "ff/layer_2/kernel": Spec((inner, model)),
        "ff/layer_2/bias": Spec((model,), "vector", "zeros"),
        "ff/LayerNorm/gamma": gamma,
        "ff/LayerNorm/beta": beta,
    }


def shared_specs(config: ModelConfig) -> dict[str, Spec]:
    """The variables outside the layers."""
    found, sizes = {}, config.cluster_sizes
    for names, size, width in zip(cluster_names(config), sizes, config.cluster_widths, strict=True):
        held = sizes if config.div_val == 1 else [size]
        parts = tuple(rows for cluster in held for rows in _table_parts(cluster, width))
        for table in (names.embedding_table, names.softmax_table):
            found[table] = Spec((sum(held), width), "table", parts=parts)
        for projection in filter(None, (names.embedding_projection, names.softmax_projection)):
            found[projection] = Spec((width, config.d_model), init="projection")
        found[names.softmax_bias] = Spec((size,), "vector", "zeros", float32=True)
    if tails := len(sizes) - 1:
        found[HEAD_ROWS] = Spec((tails, config.d_embed), init="zeros")
        found[HEAD_BIAS] = Spec((tails,), "vector", "zeros", float32=True)
    if rows := config.ids_before * config.ngram_rows:
        found[NGRAM_TABLE] = Spec((rows, config.d_model), "table", "zeros", float32=True)
    bias = Spec((config.n_layer,) * config.untie_r + (config.n_head, config.d_head), "vector")
    return found | {"r_w_bias": bias, "r_r_bias": bias}


def _table_parts(size: int, width: int) -> list[int]:
    """A cluster's rows are held apart, since a slice's gradient is as large as the whole table."""
    step = max(8, MAX_TABLE_PART // width // 8 * 8)
    return [min(step, size - start) for start in range(0, size, step)]


def count_parameters(config: ModelConfig) -> int:
    return sum(math.prod(spec.shape) for spec in specs(config).values())


def block_rows(cluster_size: int, tokens: int | None, *, is_tail: bool, xla: bool) -> int:
    """The most tokens that a cluster scores at once. Given `tokens`, every block has that many."""
    most = max(8, MAX_LOGITS * (1 + xla) // cluster_size // 8 * 8)  # XLA keeps fewer copies.
    if tokens is None:
        return most
    # Few words are rare. A small batch still gets rows enough to be worth reading the table.
    expected = min(tokens, max(tokens // 16, 64)) if is_tail else tokens
    return math.ceil(expected / math.ceil(expected / most) / 8) * 8
