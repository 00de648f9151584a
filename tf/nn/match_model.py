"""The match model, which lets the network copy from much further back than it can attend.

File compressors have the same idea. If "Duke of" was followed by "York" a page ago, then "York" is
likely to follow "Duke of" again. So each of the last --match_window tokens votes for itself as the
next token. It has a *match of order n* if the n tokens before it equal the text's last n tokens.
Every token has a match of order 0. The network decides what each order is worth, through a gate:

    vote of a token in the window = its recency · Σ gateₙ, over the orders n that it matches

    P(next token) = (P_softmax(next token) + the votes for it) / (1 + all votes)

This sums to 1 for any gates. The network's input also says which orders have matches, and how many.

With an adaptive softmax, the formula applies at two *levels*, each with its own gates. In the head,
a rare token votes for its cluster. Within that cluster, it votes for itself.

The window holds only ids of the text that is being read, so the weights store no text. Shapes use
W for the window, S = W + T for its slots, O for the orders, and L for the levels.
convert/onnx_match_model.py states the same computation in ONNX.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..config.model_options import MATCH_ORDERS
from .dropout import Dropout, random_bits
from .fused_ops import xla_function
from .match_constants import (
    FEATURE_SCALE,
    FIRST_LOG_GATE,
    HASH_MULTIPLIERS,
    MAX_LOG_GATE,
    RECENCY_UNIT,
    recency_by_distance,
)
from .padding import PADDING
from .weight_specs import MATCH_GATES, MATCH_INPUT
from .weights import Weights

_SLICES = 16  # See `_add_up_recency`.


class Matches(NamedTuple):
    """What is needed to compare each position of a segment with the tokens in its window."""

    tokens: tf.Tensor  # [B, S]: the W tokens before the segment, and then the segment
    contexts: tf.Tensor  # [O, B, S]: for each order n, a hash of the n tokens before each of those
    queries: tf.Tensor  # [O, B, T]: a hash of the n tokens that end at each position
    totals: tf.Tensor  # [B·T, O]: the recency of all matches of each order, added up


class Comparison(NamedTuple):
    """Asks whether a value at a position of the segment equals a value at a slot of its window."""

    by_position: tf.Tensor  # [..., B, T]
    by_slot: tf.Tensor  # [..., B, S]


class MatchCounts(NamedTuple):
    """The recency of the matches of each order, added up at each level. Both are [L, B·T, O]."""

    for_label: tf.Tensor
    for_any: tf.Tensor

    def votes(self, gates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the votes for the label and all votes, each [L, B·T]."""
        return tf.reduce_sum(gates * self.for_label, -1), tf.reduce_sum(gates * self.for_any, -1)


class MatchModel:
    """Finds matches, and turns them into an input of the network and into votes."""

    def __init__(self, weights: Weights) -> None:
        self._config = weights.config
        self._window = weights.config.match_window
        [self.input_kernel] = weights.shards(MATCH_INPUT)  # [2·O, D]
        [self.gate_kernel] = weights.shards(MATCH_GATES)  # [D + 2·O, L·O]

    @xla_function
    def find(self, ids: tf.Tensor, recent_ids: tf.Tensor) -> Matches:
        """Finds the matches of ids [B, T], which follow `recent_ids` [B, config.ids_before]."""
        tgt_len = ids.shape[1]
        slots = self._window + tgt_len
        text = tf.concat([tf.cast(recent_ids, tf.int32), tf.cast(ids, tf.int32)], axis=1)
        tokens = text[:, -slots:]
        hashes = tf.stack([by_position[:, -slots - 1 :] for by_position in _suffix_hashes(text)])
        # Before the start of a text, a slot gets a context that matches nothing, even in order 0.
        contexts = tf.where(tokens == PADDING, -1, hashes[..., :-1])
        queries = hashes[..., -tgt_len:]
        totals = self._add_up_recency(Comparison(queries, contexts))
        return Matches(tokens, contexts, queries, totals)

    def features(self, matches: Matches) -> tf.Tensor:
        """Returns [B·T, 2·O]: whether each order has a match, and the logarithm of its total."""
        has_match = matches.totals > 0
        log_totals = tf.math.log(tf.where(has_match, matches.totals, 1.0))
        return FEATURE_SCALE * tf.concat([tf.cast(has_match, tf.float32), log_totals / 2], axis=1)

    def gates(self, hidden: tf.Tensor, matches: Matches, kernel: tf.Tensor) -> tf.Tensor:
        """Returns [L, B·T, O]: what a match of each order is worth. `kernel` is `gate_kernel`."""
        inputs = tf.concat([tf.cast(hidden, tf.float32), self.features(matches)], axis=1)
        log_gates = tf.minimum(tf.matmul(inputs, kernel) + FIRST_LOG_GATE, MAX_LOG_GATE)
        return tf.stack(tf.split(tf.exp(log_gates), self._config.match_levels, axis=1))

    @xla_function
    def count(self, matches: Matches, labels: tf.Tensor) -> MatchCounts:
        """Counts the matches for labels [B, T]. Times the gates, these sums are the votes.

        A loss needs only these sums, so training never computes a vote for each slot.
        """
        labels = tf.cast(labels, tf.int32)
        same_context = Comparison(matches.queries, matches.contexts)
        for_token = self._add_up_recency(same_context, Comparison(labels, matches.tokens))
        if self._config.match_levels == 1:
            return MatchCounts(for_token[None], matches.totals[None])
        same_in_head = Comparison(self.head_outputs(labels), self.head_outputs(matches.tokens))
        for_head_output = self._add_up_recency(same_context, same_in_head)
        return MatchCounts(
            for_label=tf.stack([for_head_output, for_token]),
            for_any=tf.stack([matches.totals, for_head_output]),
        )

    @xla_function
    def votes(self, hidden: tf.Tensor, matches: Matches) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each position's window [B·T, W], and the votes of its tokens [L, B·T, W]."""
        _, batch_size, tgt_len = matches.queries.shape
        gates = self.gates(hidden, matches, self.gate_kernel)
        gates = tf.reshape(gates, [-1, batch_size, tgt_len, len(MATCH_ORDERS), 1])
        windows = np.arange(tgt_len)[:, None] + 1 + np.arange(self._window)  # [T, W], in slots
        gate_sums = 0.0
        for order in range(len(MATCH_ORDERS)):
            contexts = tf.gather(matches.contexts[order], windows, axis=1)
            is_match = contexts == matches.queries[order, :, :, None]
            gate_sums += tf.where(is_match, gates[..., order, :], 0.0)
        recency = recency_by_distance(self._window)[::-1] * np.float32(RECENCY_UNIT)
        votes = tf.reshape(gate_sums * recency, [-1, batch_size * tgt_len, self._window])
        tokens = tf.reshape(tf.gather(matches.tokens, windows, axis=1), [-1, self._window])
        return tokens, votes

    def head_outputs(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns the output of the softmax's head for each id: its own, or that of its cluster."""
        edges = self._config.cluster_edges
        outputs = tf.minimum(ids, edges[1])
        for start_of_tail in edges[2:-1]:
            outputs += tf.cast(ids >= start_of_tail, ids.dtype)
        return outputs

    def _add_up_recency(self, *comparisons: Comparison) -> tf.Tensor:
        """Returns [B·T, O]: the recency of the slots in each window that pass all `comparisons`."""
        tgt_len = comparisons[0].by_position.shape[-1]
        slots = self._window + tgt_len
        distances = self._window + np.arange(tgt_len)[:, None] - np.arange(slots)  # [T, S]
        is_in_window = (distances >= 0) & (distances < self._window)
        recency = recency_by_distance(self._window)[distances % self._window] * is_in_window

        # XLA on a CPU would write all of [O, B, T, S] to memory before it sums it. A sum of slices
        # is fused with the comparisons instead, which is five times as fast, if it is of integers.
        slice_size = slots // math.gcd(slots, _SLICES)
        partial_sums = 0
        for start in range(0, slots, slice_size):
            part = slice(start, start + slice_size)
            counted = recency[:, part].astype(np.int32)
            for by_position, by_slot in comparisons:
                counted = tf.where(by_position[..., None] == by_slot[..., None, part], counted, 0)
            partial_sums += counted
        sums = tf.reduce_sum(partial_sums, axis=-1)
        by_position = tf.transpose(tf.reshape(sums, [len(MATCH_ORDERS), -1]))
        return tf.cast(by_position, tf.float32) * RECENCY_UNIT


def mixed_losses(
    softmax_losses: tf.Tensor, label_votes: tf.Tensor, all_votes: tf.Tensor
) -> tf.Tensor:
    """Returns -log P(label), [rows], by the formula at the top. Each argument is [L, rows]."""
    has_votes = label_votes > 0
    log_votes = tf.where(has_votes, tf.math.log(tf.where(has_votes, label_votes, 1.0)), -1e30)
    log_numerators = tf.reduce_logsumexp(tf.stack([-softmax_losses, log_votes]), axis=0)
    return tf.reduce_sum(tf.math.log1p(all_votes) - log_numerators, axis=0)


def mixed_log_probs(log_probs: tf.Tensor, outputs: tf.Tensor, votes: tf.Tensor) -> tf.Tensor:
    """Applies the formula at the top to one cluster's distribution, [rows, size].

    Each of the `votes` [rows, W] goes to the output of the cluster that `outputs` [rows, W] names.
    """
    rows = tf.shape(log_probs)[0]
    size = log_probs.shape[1]
    flat_outputs = tf.range(rows)[:, None] * size + tf.clip_by_value(outputs, 0, size - 1)
    by_output = tf.math.unsorted_segment_sum(votes, flat_outputs, rows * size)
    by_output = tf.reshape(by_output, [-1, size])
    # Without votes, the softmax's value is kept as it is, because its exponential may underflow.
    log_numerators = tf.where(by_output > 0, tf.math.log(tf.exp(log_probs) + by_output), log_probs)
    return log_numerators - tf.math.log1p(tf.reduce_sum(votes, axis=1, keepdims=True))


@xla_function
def forget_at_random(recent_ids: tf.Tensor, dropout: Dropout) -> tf.Tensor:
    """In training, makes some sequences look as if their text had only just begun.

    Without this, a model would rely on a full window, and score a lone sentence much worse.
    """
    if not dropout.rate or dropout.seeds is None:
        return recent_ids
    batch_size, length = recent_ids.shape
    bits = random_bits(batch_size, 2, dropout.seeds[dropout.seed_index])
    choice, fraction = tf.split(tf.cast(bits, tf.float32) / 2**32, 2, axis=1)
    # The power makes short texts common, with every length up to the whole window still possible.
    kept = tf.where(choice < dropout.rate, fraction**8 * length, float(length))
    ages = np.arange(length, 0, -1, dtype=np.float32)
    return tf.where(ages <= kept, recent_ids, tf.cast(PADDING, recent_ids.dtype))


def _suffix_hashes(text: tf.Tensor) -> list[tf.Tensor]:
    """Returns, for each order n, a 32-bit hash of the n tokens that end at each position."""
    hashes = [tf.zeros_like(text), text - PADDING]
    for order, multiplier in zip(MATCH_ORDERS[1:-1], HASH_MULTIPLIERS, strict=True):
        # Two neighbouring hashes of this order make one of the next, which is twice as long.
        hashes.append(hashes[-1][:, :-order] * multiplier + hashes[-1][:, order:])
    return hashes
