"""Dropout whose masks are a hash of a seed and of each element's index.

Such a mask takes no memory, because the backward pass computes it again. It is also the same on
every device and after a resume. The hash and the order of the seeds must never change, or a run
that an earlier release stopped would resume to other numbers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from ..config.model_options import DropoutConfig

_MASKS_PER_ROW = 4  # Each layer has four masks, and the rest of the model has four.


class Dropout(NamedTuple):
    """A dropout rate, and the seed of its mask, which is `seeds[seed_index]`.

    The seed is picked inside the kernel that uses it, which saves a GPU one launch for each mask.
    """

    rate: float = 0.0
    seeds: tf.Tensor | None = None  # uint32 [masks, 2]
    seed_index: int = 0


class LayerDropout(NamedTuple):
    """The dropout at each place in one layer. The default drops nothing."""

    attention_weights: Dropout = Dropout()
    attention_output: Dropout = Dropout()
    activation: Dropout = Dropout()
    feed_forward_output: Dropout = Dropout()


class EmbeddingDropout(NamedTuple):
    """The dropout of the input embedding. The default drops nothing."""

    output: Dropout = Dropout()
    ngram_rows: Dropout = Dropout()


class ModelDropout(NamedTuple):
    """The dropout at each place in the model, for one segment."""

    embedding: EmbeddingDropout
    positional_encoding: Dropout
    layers: Sequence[LayerDropout]
    final: Dropout
    match_window: Dropout


def dropout_seeds_shape(n_layer: int) -> tuple[int, int]:
    """Returns the shape of a segment's seeds: a row for each layer, and one for the rest."""
    return n_layer + 1, _MASKS_PER_ROW


def model_dropout(rates: DropoutConfig, seeds: tf.Tensor) -> ModelDropout:
    """Gives each place in the model its dropout rate and its seed.

    `seeds` holds random int64 numbers, in the shape that `dropout_seeds_shape` returns.
    """
    # TensorFlow slices a row without copying it only if the row has 64 bytes, so each is doubled.
    wide_seeds = tf.concat([seeds, seeds], axis=1)
    rows = [tf.bitcast(wide_seeds[row], tf.uint32) for row in range(seeds.shape[0])]
    *layer_rows, last_row = rows

    embedding_rate = rates.dropout if rates.dropin is None else rates.dropin
    final_rate = rates.dropout if rates.dropfinal is None else rates.dropfinal
    return ModelDropout(
        embedding=EmbeddingDropout(
            output=Dropout(embedding_rate, last_row, 0),
            ngram_rows=Dropout(rates.ngram_dropout, last_row, 3),
        ),
        positional_encoding=Dropout(rates.dropout, last_row, 1),
        layers=[_layer_dropout(rates, row) for row in layer_rows],
        final=Dropout(final_rate, last_row, 2),
        match_window=Dropout(rates.match_dropout, last_row + 1, 0),  # This gives another hash.
    )


def _layer_dropout(rates: DropoutConfig, seeds: tf.Tensor) -> LayerDropout:
    return LayerDropout(
        attention_weights=Dropout(rates.dropatt, seeds, 0),
        attention_output=Dropout(rates.dropout, seeds, 1),
        activation=Dropout(rates.dropout, seeds, 2),
        feed_forward_output=Dropout(rates.dropout, seeds, 3),
    )


def mask_and_rescale(x: tf.Tensor, dropout: Dropout) -> tf.Tensor:
    """Zeroes a random fraction of `x`, and scales the rest up to keep the mean.

    This is many small operations, so call it only inside a function that XLA fuses.
    """
    if not dropout.rate or dropout.seeds is None:
        return x
    columns = x.shape[-1]
    rows = x.shape.num_elements() // columns
    bits = random_bits(rows, columns, dropout.seeds[dropout.seed_index])
    rescaled = tf.reshape(x, [rows, columns]) * (1 / (1 - dropout.rate))
    is_kept = bits >= int(dropout.rate * 2**32)
    return tf.reshape(tf.where(is_kept, rescaled, tf.zeros((), x.dtype)), x.shape)


def random_bits(rows: int, columns: int, seed: tf.Tensor) -> tf.Tensor:
    """Returns uint32 [rows, columns]: a hash of each element's index and of the two-part seed."""
    # The seed is added before the columns. If it were added last, TensorFlow would fold the indices
    # into a constant as large as the mask.
    row_starts = tf.cast(tf.range(rows), tf.uint32) * columns + seed[0]
    bits = row_starts[:, None] + tf.cast(tf.range(columns), tf.uint32)
    # MurmurHash3's finalizer, with the seed's second part mixed in between its two rounds.
    bits = (bits ^ tf.bitwise.right_shift(bits, 16)) * 0x85EBCA6B
    bits = bits ^ seed[1]
    return (bits ^ tf.bitwise.right_shift(bits, 13)) * 0xC2B2AE35
