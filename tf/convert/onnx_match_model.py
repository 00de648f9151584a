"""The match model of nn/match_model.py and nn/output_layer.py, in standard ONNX operators."""

import numpy as np

from ..config.model_options import MATCH_ORDERS
from ..nn.match_constants import (
    FEATURE_SCALE,
    FIRST_LOG_GATE,
    HASH_MULTIPLIERS,
    MAX_LOG_GATE,
    RECENCY_UNIT,
    recency_by_distance,
)
from ..nn.padding import PADDING
from ..nn.weight_specs import MATCH_GATES, MATCH_INPUT
from .onnx_graph_builder import FLOAT, INT32, INT64, GraphBuilder, Value


class OnnxMatches:
    """The matches of the new tokens of `text` [B, ids_before + T], in the graph `g`."""

    def __init__(self, g: GraphBuilder, text: Value) -> None:
        self._g = g
        window = g.config.match_window
        first_slot = g.config.ids_before - window
        tokens = g.columns(text, first_slot)  # [B, S]
        self._slots = g.Shape(tokens, start=1)
        self._tokens = self._by_position(tokens)

        # For each order, the recency of each position's matches, [B·T, W], and zeros elsewhere.
        recency = recency_by_distance(window)[::-1] * np.float32(RECENCY_UNIT)
        is_padding = g.Equal(tokens, np.int32(PADDING))
        self._recencies = []
        for order, hashes in zip(MATCH_ORDERS, _suffix_hashes(g, text), strict=True):
            # The hashes of this order start at position `order - 1` of the text.
            first_context = first_slot - max(order, 1)
            contexts = g.Where(is_padding, np.int32(-1), g.columns(hashes, first_context, -1))
            queries = g.Reshape(g.columns(hashes, first_context + window + 1), [-1, 1])
            is_match = g.Cast(g.Equal(self._by_position(contexts), queries), to=FLOAT)
            self._recencies.append(g.Mul(is_match, recency))

        totals = g.Concat(*(g.ReduceSum(recency, [1]) for recency in self._recencies), axis=1)
        has_match = g.Greater(totals, 0.0)
        log_totals = g.Log(g.Where(has_match, totals, 1.0))
        features = g.Concat(g.Cast(has_match, to=FLOAT), g.Div(log_totals, 2.0), axis=1)
        self._features = g.Mul(features, FEATURE_SCALE)

    def embed(self) -> Value:
        """Returns what the matches add to the embeddings, [B·T, D]."""
        return self._g.MatMul(self._features, self._g.float32_weight(MATCH_INPUT))

    def with_votes(self, hidden: Value) -> Value:
        """Returns the outputs [B·T, d_output]: the hidden states, the windows and their votes."""
        g = self._g
        logits = g.MatMul(g.Concat(hidden, self._features, axis=1), g.float32_weight(MATCH_GATES))
        all_gates = g.Exp(g.Min(g.Add(logits, FIRST_LOG_GATE), MAX_LOG_GATE))
        gates = iter(g.Split(all_gates, axis=1, results=g.config.match_levels * len(MATCH_ORDERS)))
        votes = [
            g.Sum(*(g.Mul(recency, next(gates)) for recency in self._recencies))
            for _ in range(g.config.match_levels)
        ]
        return g.Concat(hidden, g.Cast(self._tokens, to=FLOAT), *votes, axis=1)

    def _by_position(self, by_slot: Value) -> Value:
        """Gives each position its own window: [B, S] to [B·T, W].

        Position t has the slots from t + 1 on. Copies of the slots, read back in rows that are one
        element longer, line those up. A gather would take ONNX Runtime several times as long.
        """
        g = self._g
        window = g.config.match_window
        tgt_len = g.Sub(self._slots, [window])
        row_length = g.Add(self._slots, [1])
        copies = g.Tile(by_slot, g.shape([1], g.Add(tgt_len, [1])))
        flat_rows = g.Slice(copies, [1], g.Add(g.Mul(tgt_len, row_length), [1]), [1])
        return g.columns(g.Reshape(flat_rows, g.shape([-1], row_length)), 0, window)


def mix_in_votes(g: GraphBuilder, cluster: int, log_probs: Value, outputs: Value) -> Value:
    """Adds the votes in `outputs` to one cluster's distribution, as `mixed_log_probs` does."""
    config = g.config
    edges = config.cluster_edges
    window = g.columns(outputs, config.d_model)
    tokens, *votes_by_level = g.Split(window, axis=1, results=1 + config.match_levels)
    tokens = g.Cast(tokens, to=INT64)
    if cluster == 0:
        votes = votes_by_level[0]
        indices = g.Clip(tokens, 0, edges[1])
        for start_of_tail in edges[2:-1]:
            indices = g.Add(indices, g.Cast(g.GreaterOrEqual(tokens, start_of_tail), to=INT64))
    else:
        start, end = edges[cluster : cluster + 2]
        is_inside = g.And(g.GreaterOrEqual(tokens, start), g.Less(tokens, end))
        votes = g.Where(is_inside, votes_by_level[1], 0.0)
        indices = g.Clip(g.Sub(tokens, start), 0, end - start - 1)

    zeros = g.ConstantOfShape(g.Shape(log_probs))
    by_output = g.ScatterElements(zeros, indices, votes, axis=1, reduction="add")
    with_votes = g.Log(g.Add(g.Exp(log_probs), by_output))
    log_numerators = g.Where(g.Greater(by_output, 0.0), with_votes, log_probs)
    return g.Sub(log_numerators, g.Log(g.Add(g.ReduceSum(votes, [1]), 1.0)))


def _suffix_hashes(g: GraphBuilder, text: Value) -> list[Value]:
    """Returns the same hashes as in TensorFlow. ONNX leaves an overflow of int32 undefined."""
    single_tokens = g.Sub(g.Cast(text, to=INT64), PADDING)
    hashes = [g.Mul(single_tokens, 0), single_tokens]
    for order, multiplier in zip(MATCH_ORDERS[1:-1], HASH_MULTIPLIERS, strict=True):
        earlier = g.Mul(g.columns(hashes[-1], 0, -order), multiplier)
        hashes.append(g.BitwiseAnd(g.Add(earlier, g.columns(hashes[-1], order)), 2**32 - 1))
    return [g.Cast(by_position, to=INT32) for by_position in hashes]
