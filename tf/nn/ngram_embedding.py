"""N-gram embeddings: a vector for the bigram, the trigram and so on that ends at each token.

There are too many n-grams for each to have a row, so a hash picks one. The rows are added to the
token's embedding. They are only looked up, never multiplied, so they hold much of what a small
model knows at almost no cost in time.
"""

import tensorflow as tf

from .dropout import Dropout
from .fused_ops import apply_dropout, xla_function
from .padding import PADDING
from .weight_specs import NGRAM_EMBEDDINGS, NGRAM_MODULUS, NGRAM_MULTIPLIER
from .weights import Weights


class NgramEmbedding:
    """With G = ngram_order - 1, each token has G rows: its bigram's, its trigram's, and so on."""

    def __init__(self, weights: Weights) -> None:
        self._config = weights.config
        [self._matrix] = weights.shards(NGRAM_EMBEDDINGS)

    @xla_function
    def row_indices(self, ids: tf.Tensor, recent_ids: tf.Tensor) -> tf.Tensor:
        """Returns [B·T, G]: the rows for ids [B, T].

        `recent_ids` ends with the G ids before those. Before the start of a text they are PADDING.
        """
        lookback = self._config.ngram_order - 1
        rows_per_order = self._config.ngram_rows
        before = tf.cast(recent_ids[:, -lookback:], tf.int64)
        text = tf.concat([before, tf.cast(ids, tf.int64)], axis=1) - PADDING  # None is negative.

        # Each round mixes in the token that lies one further back.
        hashes = text[:, lookback:]
        indices = []
        for back in range(1, lookback + 1):
            earlier_tokens = text[:, lookback - back : -back]
            hashes = (hashes * NGRAM_MULTIPLIER + earlier_tokens) % NGRAM_MODULUS
            first_row_of_order = (back - 1) * rows_per_order
            indices.append(tf.reshape(first_row_of_order + hashes % rows_per_order, [-1]))
        return tf.stack(indices, axis=1)

    @xla_function
    def look_up(self, ids: tf.Tensor, recent_ids: tf.Tensor) -> tf.Tensor:
        """Returns the rows that `row_indices` picks, [B·T, G, D]."""
        return tf.gather(self._matrix.value(), self.row_indices(ids, recent_ids))

    def combine(self, rows: tf.Tensor, dropout: Dropout) -> tf.Tensor:
        """Adds up each token's rows, [B·T, G, D] to [B·T, D]. Dropout removes whole rows."""
        if dropout.rate:
            # A dropped row is like the zeros of an n-gram that training never met, so the other
            # rows are not scaled up. Starting from 1 - rate undoes the scaling of dropout.
            rows *= apply_dropout(tf.fill([*rows.shape[:2], 1], 1 - dropout.rate), dropout)
        return tf.add_n(tf.unstack(rows, axis=1)) * (0.5 * self._config.d_model**0.5)
