"""The output layer: the adaptive softmax and, if the model has a match model, its votes.

The layer reads one *output* for each token. Without a match model, that is the last layer's hidden
state. With one, the window's ids and their votes follow it, all in float32:

    [hidden state (D) | ids (W) | votes in the head (W) | votes in the tails (W), if there are
    tails]

So an output is all that is needed to compute any part of the next token's distribution later.
"""

from collections.abc import Sequence

import tensorflow as tf

from ..config.model_options import ModelConfig
from .adaptive_softmax import AdaptiveSoftmax
from .match_model import Matches, MatchModel, mixed_log_probs, mixed_losses
from .padding import PADDING


class OutputLayer:
    """Turns the last layer's hidden states, in `dtype`, into float32 log-probabilities."""

    def __init__(
        self,
        config: ModelConfig,
        softmax: AdaptiveSoftmax,
        match_model: MatchModel | None,
        dtype: str,
    ) -> None:
        self._config = config
        self._softmax = softmax
        self._match_model = match_model
        self._dtype = dtype

    def outputs(self, hidden: tf.Tensor, matches: Matches | None) -> tf.Tensor:
        """Returns [B·T, d_output] for a segment's hidden states and its matches."""
        if not (self._match_model and matches):
            return hidden
        tokens, votes = self._match_model.votes(hidden, matches)
        parts = [tf.cast(hidden, tf.float32), tf.cast(tokens, tf.float32), *tf.unstack(votes)]
        return tf.concat(parts, axis=1)

    def cluster_log_probs(self, cluster: int, outputs: tf.Tensor) -> tf.Tensor:
        """Returns the distribution [rows, size] within one cluster of the softmax."""
        log_probs = self._softmax.clusters[cluster].log_probs(self._hidden(outputs))
        if not self._match_model:
            return log_probs
        tokens, votes = self._window(outputs)
        if cluster == 0:
            return mixed_log_probs(log_probs, self._match_model.head_outputs(tokens), votes[0])
        start, end = self._config.cluster_edges[cluster : cluster + 2]
        votes_inside = tf.where((tokens >= start) & (tokens < end), votes[1], 0.0)
        return mixed_log_probs(log_probs, tokens - start, votes_inside)

    def log_probs(self, outputs: tf.Tensor) -> tf.Tensor:
        """Returns the distribution [rows, V] over the whole vocabulary."""
        head = self.cluster_log_probs(0, outputs)
        head_tokens = self._config.cluster_edges[1]
        parts = [head[:, :head_tokens]]
        for tail in range(1, len(self._softmax.clusters)):
            tail_log_prob = head[:, head_tokens + tail - 1, None]
            parts.append(tail_log_prob + self.cluster_log_probs(tail, outputs))
        return tf.concat(parts, axis=1)

    def losses(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Returns -log P(label), [rows], without computing the whole distribution."""
        routes = self._softmax.blocks.route(labels)
        hidden = self._hidden(outputs)
        if not self._match_model:
            return self._softmax.losses(hidden, routes)

        tokens, votes = self._window(outputs)
        column = tf.reshape(labels, [-1, 1])
        head_outputs = self._match_model.head_outputs
        # At each level, the votes that take part and those that are for the label.
        is_same_in_head = head_outputs(tokens) == head_outputs(column)
        takes_part = tf.stack([tf.ones_like(is_same_in_head), is_same_in_head])[: len(votes)]
        is_for_label = tf.stack([is_same_in_head, tokens == column])[: len(votes)]
        losses = mixed_losses(
            self._softmax.losses_by_level(hidden, routes),
            tf.reduce_sum(tf.where(is_for_label, votes, 0.0), axis=-1),
            tf.reduce_sum(tf.where(takes_part, votes, 0.0), axis=-1),
        )
        return without_padding(losses, labels)

    def segment_losses(
        self,
        hidden: tf.Tensor,
        matches: Matches | None,
        labels: tf.Tensor,
        routes: Sequence[tf.Tensor],
    ) -> tf.Tensor:
        """Returns the same as `losses` for labels [B, T], sooner, without building outputs."""
        if not (self._match_model and matches):
            return self._softmax.losses(hidden, routes)
        counts = self._match_model.count(matches, labels)
        gates = self._match_model.gates(hidden, matches, self._match_model.gate_kernel)
        losses = mixed_losses(self._softmax.losses_by_level(hidden, routes), *counts.votes(gates))
        return without_padding(losses, labels)

    def _hidden(self, outputs: tf.Tensor) -> tf.Tensor:
        hidden = outputs[:, : self._config.d_model] if self._match_model else outputs
        return tf.cast(hidden, self._dtype)

    def _window(self, outputs: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the ids [rows, W], and each level's votes [rows, W]."""
        window = outputs[:, self._config.d_model :]
        tokens, *votes = tf.split(window, 1 + self._config.match_levels, axis=1)
        return tf.cast(tokens, tf.int32), votes


def without_padding(losses: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Sets the loss of each padded label to 0."""
    return tf.where(tf.reshape(labels, [-1]) == PADDING, 0.0, losses)
