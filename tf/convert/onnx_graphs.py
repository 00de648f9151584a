"""The model of model.py, stated again in standard ONNX operators, from a checkpoint's weights.

A change to the maths in model.py must be made here too. The tests compare both with one NumPy
model, and `export` compares them with each other. The numbered lines and the letters for shapes are
those of model.py. There are three kinds of graph:

    positions.onnx  distances [R]  ->  each layer's projected positions [N, H, R]

    read.onnx       ids [B, ids_before + T], distances [T, K], those positions, and each layer's
                    cached keys and values [N, B, slots, H]
                    ->  hidden [B·T, d_output], and each layer's new keys and values [N, B, T, H]

    cluster_I.onnx  hidden [rows, d_output]  ->  log_probs [rows, outputs of that cluster]
"""

from pathlib import Path

import numpy as np
from onnx import TensorProto

from ..checkpoints.onnx_folder import WEIGHTS
from ..config.model_options import ModelConfig
from ..nn.weight_specs import NGRAM_EMBEDDINGS, NGRAM_MODULUS, NGRAM_MULTIPLIER, cluster_names
from .onnx_graph_builder import FLOAT, INT32, INT64, GraphBuilder, ReadWeight, Value, WeightFile
from .onnx_match_model import OnnxMatches, mix_in_votes

_MASKED_SCORE = -1e30


def write_graphs(config: ModelConfig, read: ReadWeight, folder: Path, *, int8: bool) -> None:
    """Writes all graphs, and the file of weights that they share, into `folder`."""
    with (folder / WEIGHTS).open("wb") as file:
        weights = WeightFile(config, read, file, int8)

        graph = GraphBuilder(config, weights)
        _positions(graph)
        graph.save(folder / "positions.onnx")

        graph = GraphBuilder(config, weights)
        _read(graph)
        graph.save(folder / "read.onnx")

        for index in range(len(config.cluster_sizes)):
            graph = GraphBuilder(config, weights)
            _cluster(graph, index)
            graph.save(folder / f"cluster_{index}.onnx")


def _positions(g: GraphBuilder) -> None:
    """The positional encoding, times each layer's W_k,R."""
    config = g.config
    distances = g.Cast(g.Unsqueeze(g.input("distances", INT32, "R"), [1]), to=TensorProto.DOUBLE)
    frequencies = 10000.0 ** (-np.arange(0, config.d_model, 2) / config.d_model)
    # Whole turns are taken off in float64, because a large angle has too few digits in float32.
    turns = g.Mod(g.Mul(distances, frequencies / (2 * np.pi)), np.float64(1), fmod=1)
    angles = g.Mul(g.Cast(turns, to=FLOAT), 2 * np.pi)
    encoding = g.Concat(g.Sin(angles), g.Cos(angles), axis=1)
    for layer in range(config.n_layer):
        projected = g.dense(encoding, f"layer_{layer}/rel_attn/r/kernel")
        by_head = g.Reshape(projected, [-1, config.n_head, config.d_head])
        positions = g.Transpose(by_head, perm=[1, 2, 0])
        g.output(f"positions.{layer}", positions, config.n_head, config.d_head, "R")


def _read(g: GraphBuilder) -> None:
    """The embedding and the layers."""
    config = g.config
    text = g.input("ids", INT32, "B", "ids_before_plus_T")
    hidden = _embed(g, text)
    matches = OnnxMatches(g, text) if config.match_window else None
    if matches:
        hidden = g.Add(hidden, matches.embed())

    attention = _Attention(g, batch_shape=g.Sub(g.Shape(text), [0, config.ids_before]))
    for layer in range(config.n_layer):
        # Lines (1) to (5).
        block = f"layer_{layer}/rel_attn"
        x = _layer_norm(g, hidden, block, with_beta=False) if config.pre_lnorm else hidden
        hidden = _add_residual(g, hidden, g.dense(attention(layer, x), f"{block}/o/kernel"), block)

        # Line (6).
        block = f"layer_{layer}/ff"
        x = _layer_norm(g, hidden, block) if config.pre_lnorm else hidden
        x = g.dense(x, f"{block}/layer_1/kernel", f"{block}/layer_1/bias")
        x = {"relu": g.Relu, "gelu": g.Gelu}[config.activation](x)
        x = g.dense(x, f"{block}/layer_2/kernel", f"{block}/layer_2/bias")
        hidden = _add_residual(g, hidden, x, block)
    g.output("hidden", matches.with_votes(hidden) if matches else hidden, "rows", config.d_output)


def _embed(g: GraphBuilder, text: Value) -> Value:
    """Returns the embeddings [B·T, D] of the last T ids of `text`."""
    config = g.config
    ids = _ids_back(g, text, 0)
    terms = _ngram_embeddings(g, text) if config.ngram_rows else []
    for index, names in enumerate(cluster_names(config)):
        start, end = np.array(config.cluster_edges[index : index + 2], np.int32)
        is_inside = g.GreaterOrEqual(ids, start)
        if end < config.vocab_size:  # The last cluster's Gather refuses an id that is too large.
            is_inside = g.And(is_inside, g.Less(ids, end))
        rows = g.Where(is_inside, g.Sub(ids, start), np.int32(0))
        scales = g.Unsqueeze(g.Where(is_inside, config.d_model**0.5, 0.0), [1])
        vectors = g.Mul(g.look_up(rows, names.embedding_matrix, index), scales)
        if names.embedding_projection:
            vectors = g.dense(vectors, names.embedding_projection)
        terms.append(vectors)
    return g.Sum(*terms)


def _ngram_embeddings(g: GraphBuilder, text: Value) -> list[Value]:
    """Returns the scaled rows [B·T, D] of each order, as nn/ngram_embedding.py picks them."""
    config = g.config
    hashes = g.Add(g.Cast(_ids_back(g, text, 0), to=INT64), 1)
    terms = []
    for back in range(1, config.ngram_order):
        earlier_tokens = g.Add(g.Cast(_ids_back(g, text, back), to=INT64), 1)
        hashes = g.Mod(g.Add(g.Mul(hashes, NGRAM_MULTIPLIER), earlier_tokens), NGRAM_MODULUS)
        rows = g.Add(g.Mod(hashes, config.ngram_rows), (back - 1) * config.ngram_rows)
        terms.append(g.Mul(g.look_up(rows, NGRAM_EMBEDDINGS), 0.5 * config.d_model**0.5))
    return terms


def _ids_back(g: GraphBuilder, text: Value, back: int) -> Value:
    """Returns [B·T]: for each new token, the id that lies `back` positions before it."""
    return g.Reshape(g.columns(text, g.config.ids_before - back, -back or None), [-1])


class _Attention:
    """Lines (2) to (4), for any layer. `batch_shape` is [B, T].

    The K keys are the caller's cached slots, then the new tokens, then any further slots, which are
    zeros and need not be passed.
    """

    def __init__(self, g: GraphBuilder, batch_shape: Value) -> None:
        self._g = g
        config = g.config
        distances = g.input("distances", INT32, "T", "K")
        tgt_len, keys = g.Split(g.Shape(distances), results=2)
        cached_slots = g.Shape("keys.0", start=2, end=3)
        zero_slots = g.Sub(g.Sub(keys, cached_slots), tgt_len)
        self._key_counts = g.shape(cached_slots, tgt_len, zero_slots)

        queries_shape = g.shape([config.n_head], batch_shape)  # [N, B, T]
        self._shape_by_query = g.shape(queries_shape, [-1])
        self._shape_by_head = g.shape(batch_shape, [-1, config.d_head])
        self._scores_of_zero_slots = g.ConstantOfShape(g.shape(queries_shape, zero_slots))

        # For each query and key, the column of the position scores. -1 stands for a hidden key.
        max_distance = g.Cast(g.Sub(g.Shape("positions.0", start=2), [1]), to=INT32)
        columns = g.Min(g.Max(distances, np.int32(-1)), max_distance)
        self._position_columns = g.Expand(columns, g.shape(queries_shape, keys))

    def __call__(self, layer: int, x: Value) -> Value:
        """[B·T, D] to [B·T, N·H]. Also declares the layer's inputs and outputs."""
        g = self._g
        n_head = g.config.n_head
        d_head = g.config.d_head
        cached_keys = g.input(f"keys.{layer}", FLOAT, n_head, "B", "slots", d_head)
        cached_values = g.input(f"values.{layer}", FLOAT, n_head, "B", "slots", d_head)
        positions = g.input(f"positions.{layer}", FLOAT, n_head, d_head, "R")

        # (2)
        projected = g.Reshape(g.dense(x, f"layer_{layer}/rel_attn/qkv/kernel"), self._shape_by_head)
        queries, keys, values = g.Split(g.Transpose(projected, perm=[2, 0, 1, 3]), results=3)
        g.output(f"new_keys.{layer}", keys, n_head, "B", "T", d_head)
        g.output(f"new_values.{layer}", values, n_head, "B", "T", d_head)

        # (3). The scale comes before the biases. After them, ONNX Runtime would fuse it into the
        # product, and could then not use its fast kernel for a single row.
        scale = g.config.attention_scale
        u, v, value_offset = self._biases(layer)
        queries = g.Mul(queries, scale)
        content_scores = self._content_scores(g.Add(queries, u * scale), cached_keys, keys)
        position_scores = self._position_scores(g.Add(queries, v * scale), positions)

        # (4)
        weights = g.Softmax(g.Add(content_scores, position_scores))
        on_cached, on_new, _ = g.Split(weights, self._key_counts, axis=3, results=3)
        by_head = g.Add(g.MatMul(on_cached, cached_values), g.MatMul(on_new, values))
        if value_offset is not None:
            by_head = g.Add(by_head, value_offset)
        return g.Reshape(g.Transpose(by_head, perm=[1, 2, 0, 3]), [-1, n_head * d_head])

    def _content_scores(self, queries: Value, cached_keys: Value, new_keys: Value) -> Value:
        """Terms (a) and (c). Joining the scores, and not the keys, saves a copy of the cache."""
        g = self._g
        scores = [
            g.MatMul(queries, g.Transpose(keys, perm=[0, 1, 3, 2]))
            for keys in (cached_keys, new_keys)
        ]
        return g.Concat(*scores, self._scores_of_zero_slots, axis=3)

    def _position_scores(self, queries: Value, positions: Value) -> Value:
        """Terms (b) and (d), and the mask. A gather does the work of the relative shift."""
        g = self._g
        by_distance = g.MatMul(
            g.Reshape(queries, [g.config.n_head, -1, g.config.d_head]), positions
        )
        with_mask = g.Pad(by_distance, [0, 1], _MASKED_SCORE, [2])  # This adds the column -1.
        by_query = g.Reshape(with_mask, self._shape_by_query)
        return g.GatherElements(by_query, self._position_columns, axis=3)

    def _biases(self, layer: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Returns u, v and an offset of the values, each [N, 1, 1, H].

        With --pre_lnorm, the norm's beta is left out of the projection's input, so that an empty
        memory has keys and values of zeros. Its projection is added here instead. See also
        `relative_to_empty_memory` in inference/kv_cache.py.
        """
        config = self._g.config
        read = self._g.weights.read
        shape = (config.n_head, 1, 1, config.d_head)
        biases = [read("r_w_bias"), read("r_r_bias")]
        u, v = ((bias[layer] if config.untie_r else bias).reshape(shape) for bias in biases)
        if not config.pre_lnorm:
            return u, v, None
        block = f"layer_{layer}/rel_attn"
        projected_beta = read(f"{block}/LayerNorm/beta") @ read(f"{block}/qkv/kernel")
        query_offset, _, value_offset = projected_beta.reshape(3, *shape)
        return u + query_offset, v + query_offset, value_offset


def _add_residual(g: GraphBuilder, hidden: Value, output: Value, block: str) -> Value:
    total = g.Add(hidden, output)
    return total if g.config.pre_lnorm else _layer_norm(g, total, block)


def _layer_norm(g: GraphBuilder, x: Value, block: str, *, with_beta: bool = True) -> Value:
    names = ["gamma", "beta"] if with_beta else ["gamma"]
    weights = [g.float32_weight(f"{block}/LayerNorm/{name}") for name in names]
    return g.LayerNormalization(x, *weights, epsilon=float(g.config.layer_norm_epsilon))


def _cluster(g: GraphBuilder, index: int) -> None:
    """One cluster of the adaptive softmax."""
    config = g.config
    names = cluster_names(config)[index]
    outputs = g.input("hidden", FLOAT, "rows", config.d_output)
    x = g.columns(outputs, 0, config.d_model) if config.match_window else outputs
    if names.softmax_projection:
        x = g.dense(x, names.softmax_projection, transposed=True)
    logits = g.dense(x, names.softmax_matrix, names.softmax_bias, transposed=True, cluster=index)
    log_probs = g.LogSoftmax(logits)
    if config.match_window:
        log_probs = mix_in_votes(g, index, log_probs, outputs)
    g.output("log_probs", log_probs, "rows", "words")
