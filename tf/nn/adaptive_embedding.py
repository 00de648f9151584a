"""The adaptive embedding (Baevski and Auli 2018, arXiv 1809.10853).

The vocabulary is sorted by frequency and split into clusters. With --div_val above 1, each cluster
has a narrower embedding matrix than the one before it, and a projection to the model's width. With
--div_val=1 there is one matrix, so this is an ordinary embedding.

Looking up and projecting are separate steps. Training differentiates only the projection, and then
adds the gradients of the vectors to their rows. So no gradient as large as a matrix is ever made.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from .fused_ops import xla_function
from .weight_specs import cluster_names
from .weights import Shard, Weights, numbered_shards


class TokenVectors(NamedTuple):
    """What the embedding has read from its weights for one segment, or the gradients of that."""

    vectors: Sequence[tf.Tensor]  # [B·T, width] from each matrix; zeros for the others' tokens.
    projections: Sequence[tf.Tensor]  # [width, D] for each matrix that has a projection.


class AdaptiveEmbedding:
    """Embeds tokens with `weights`. Built on a model's gradients instead, it adds to those."""

    def __init__(self, weights: Weights) -> None:
        config = weights.config
        self._scale = config.d_model**0.5
        self._matrices: list[list[Shard]] = []
        self._projections: list[tf.Variable] = []
        self._is_projected: list[bool] = []

        all_names = cluster_names(config)
        if config.div_val == 1:
            all_names = all_names[:1]  # The first cluster's matrix holds all clusters.
        for names, first_id in zip(all_names, config.cluster_edges, strict=False):
            self._matrices.append(numbered_shards(weights.shards(names.embedding_matrix), first_id))
            self._is_projected.append(names.embedding_projection is not None)
            if names.embedding_projection:
                self._projections += weights.shards(names.embedding_projection)

    def look_up(self, ids: tf.Tensor) -> TokenVectors:
        """Reads the vectors of ids [B, T], and the projections."""
        projections = [projection.value() for projection in self._projections]
        return TokenVectors(self._gather(ids), projections)

    def project(self, looked_up: TokenVectors) -> tf.Tensor:
        """Returns the embeddings [B·T, D], scaled by √D."""
        projections = iter(looked_up.projections)
        terms = []
        for vectors, is_projected in zip(looked_up.vectors, self._is_projected, strict=True):
            scaled = vectors * self._scale
            terms.append(tf.matmul(scaled, next(projections)) if is_projected else scaled)
        return tf.add_n(terms)

    @xla_function
    def scatter_add(self, ids: tf.Tensor, gradients: TokenVectors) -> None:
        """Adds the gradients of what `look_up(ids)` returned to this embedding's variables."""
        for shards, d_vectors in zip(self._matrices, gradients.vectors, strict=True):
            for first_row, variable in shards:
                # XLA scatters in place, and skips the rows that lie outside this shard.
                rows = tf.reshape(ids, [-1, 1]) - first_row
                total = tf.tensor_scatter_nd_add(variable, rows, tf.cast(d_vectors, tf.float32))
                variable.assign(total)
        for variable, d_projection in zip(self._projections, gradients.projections, strict=True):
            variable.assign_add(tf.cast(d_projection, tf.float32))

    @xla_function
    def _gather(self, ids: tf.Tensor) -> list[tf.Tensor]:
        ids = tf.reshape(ids, [-1])
        return [
            tf.add_n([_rows_or_zeros(shard, ids) for shard in shards]) for shards in self._matrices
        ]


def _rows_or_zeros(shard: Shard, ids: tf.Tensor) -> tf.Tensor:
    """Returns the shard's row for each id, or zeros for an id that lies in another shard."""
    size = shard.variable.shape[0]
    rows = ids - shard.first_row
    # Gathering from the variable itself would make TensorFlow copy it at every later read.
    vectors = tf.gather(shard.variable.value(), tf.clip_by_value(rows, 0, size - 1))
    is_inside = (rows >= 0) & (rows < size)
    return tf.where(is_inside[:, None], vectors, tf.zeros((), vectors.dtype))
