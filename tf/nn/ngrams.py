"""Hashed tables of token pairs, triples and so on, whose rows are added to a token's embedding.

They are looked up and never multiplied, so they hold much of what a small model knows at no cost.
"""

from typing import NamedTuple

import tensorflow as tf

from .adaptive import PADDING
from .kernels import Dropout, compiled, dropout
from .specs import NGRAM_MODULUS, NGRAM_MULTIPLIER, NGRAM_TABLE
from .weights import Weights


class Rows(NamedTuple):
    """Some rows of the table, which may repeat, and the gradient of each."""

    numbers: tf.Tensor  # [tokens, ids_before]
    gradients: tf.Tensor  # [tokens, ids_before, D]


class Ngrams:
    def __init__(self, weights: Weights) -> None:
        self._config, [self._table] = weights.config, weights[NGRAM_TABLE]

    @compiled
    def look_up(self, ids: tf.Tensor, before: tf.Tensor) -> list[tf.Tensor]:
        """The numbers of each token's rows, [B·T, ids_before], and the rows.

        `before` [B, ids_before] has the ids before `ids`, and PADDING before a text's start.
        """
        count, size = self._config.ids_before, self._config.ngram_rows
        text = tf.concat([tf.cast(before, tf.int64), tf.cast(ids, tf.int64)], 1) - PADDING
        code, numbers = text[:, count:], []
        for back in range(1, count + 1):
            code = (code * NGRAM_MULTIPLIER + text[:, count - back : -back]) % NGRAM_MODULUS
            numbers.append(tf.reshape((back - 1) * size + code % size, [-1]))
        return [tf.stack(numbers, 1), tf.gather(self._table.value(), tf.stack(numbers, 1))]

    def add(self, embedded: tf.Tensor, rows: tf.Tensor, drop: Dropout) -> tf.Tensor:
        """A dropped row is like that of a pair that training never met, so none is scaled up."""
        if drop.rate:
            rows *= dropout(tf.fill([*rows.shape[:2], 1], 1 - drop.rate), drop)
        added = tf.add_n(tf.unstack(rows, axis=1)) * (0.5 * self._config.d_model**0.5)
        return embedded + tf.cast(added, embedded.dtype)
