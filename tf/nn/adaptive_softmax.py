"""The adaptive softmax (Grave et al. 2017, arXiv 1609.04309).

The vocabulary is sorted by frequency and split into clusters. The first cluster, the head, has the
frequent tokens and one more output for each other cluster. Those others are the tails. For a token
in a tail,

    log P(token) = log P(its tail | head) + log P(token | its tail)

So a tail is computed only for the few positions whose label lies in it. Without cutoffs there is
only a head, and this is an ordinary softmax.

softmax_blocks.py sorts the labels into clusters, and training/output_gradient.py has the gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from .softmax_blocks import SoftmaxBlocks
from .weight_specs import TAIL_BIASES, TAIL_WEIGHTS, cluster_names
from .weights import Weights, numbered_shards

# oneDNN multiplies a few rows by a long matrix twice as fast when the matrix is the first operand.
_FEWEST_ROWS_TO_SWAP = 8
_MOST_ROWS_TO_SWAP = 128
_SHORTEST_MATRIX_TO_SWAP = 8192


class Cluster(NamedTuple):
    """The weights of one cluster's softmax.

    `matrices` has the rows for its outputs, in order. Each entry lists the variables that training
    joins into one matrix before it multiplies.
    """

    matrices: list[list[tf.Variable]]
    projection: tf.Variable | None  # [width, D]
    biases: list[tf.Variable]

    @property
    def size(self) -> int:
        """The number of outputs."""
        return sum(bias.shape[0] for bias in self.biases)

    def log_probs(self, hidden: tf.Tensor) -> tf.Tensor:
        """Returns the float32 distribution [rows, size] within this cluster, for [rows, D]."""
        return tf.nn.log_softmax(self.logits(hidden))

    def logits(self, hidden: tf.Tensor) -> tf.Tensor:
        # For the few rows of inference, joining the logits is cheaper than joining the matrices.
        shards = [variable.value() for matrix in self.matrices for variable in matrix]
        return self.logits_of_projected(self.project(hidden), shards)

    def project(self, hidden: tf.Tensor) -> tf.Tensor:
        """Brings [rows, D] to the width of this cluster's matrices."""
        if self.projection is None:
            return hidden
        return tf.matmul(hidden, self.projection, transpose_b=True)

    def logits_of_projected(self, x: tf.Tensor, matrices: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns float32 [rows, size]. `matrices` has this cluster's rows, in any pieces."""

        def rows_first() -> tf.Tensor:
            return tf.concat([tf.matmul(x, matrix, transpose_b=True) for matrix in matrices], 1)

        def matrix_first() -> tf.Tensor:
            products = [tf.matmul(matrix, x, transpose_b=True) for matrix in matrices]
            return tf.transpose(tf.concat(products, 0))

        runs_on_onednn = x.shape[0] is None  # XLA's blocks have a fixed number of rows.
        if runs_on_onednn and self.size >= _SHORTEST_MATRIX_TO_SWAP:
            rows = tf.shape(x)[0]
            has_few_rows = (rows >= _FEWEST_ROWS_TO_SWAP) & (rows <= _MOST_ROWS_TO_SWAP)
            products = tf.cond(has_few_rows, matrix_first, rows_first)
        else:
            products = rows_first()
        bias = tf.concat([bias.value() for bias in self.biases], 0)
        return tf.nn.bias_add(tf.cast(products, tf.float32), bias)


def clusters_of(weights: Weights) -> list[Cluster]:
    """Finds each cluster's variables among `weights`, which may also be a model's gradients."""
    config = weights.config
    edges = config.cluster_edges
    clusters = []
    for index, names in enumerate(cluster_names(config)):
        start, end = edges[index : index + 2]
        # With div_val 1, the matrix holds all clusters, so its first row is that of token 0.
        first_id = start if config.div_val > 1 else 0
        shards = numbered_shards(weights.shards(names.softmax_matrix), first_id)
        matrices = [[shard.variable] for shard in shards if start <= shard.first_row < end]
        biases = list(weights.shards(names.softmax_bias))
        if index == 0 and TAIL_WEIGHTS in weights.specs:
            # Joined, NVIDIA's 19,997 + 3 rows are a multiple of 8, as tensor cores need.
            matrices[-1] += weights.shards(TAIL_WEIGHTS)
            biases += weights.shards(TAIL_BIASES)
        projection = None
        if names.softmax_projection:
            [projection] = weights.shards(names.softmax_projection)
        clusters.append(Cluster(matrices, projection, biases))
    return clusters


class AdaptiveSoftmax:
    """The clusters, and the losses in them. nn/output_layer.py joins their distributions."""

    def __init__(self, weights: Weights, blocks: SoftmaxBlocks) -> None:
        self.clusters = clusters_of(weights)
        self.blocks = blocks

    def losses(self, hidden: tf.Tensor, routes: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns each label's negative log-likelihood [rows].

        `routes` are the labels as `self.blocks.route` has sorted them into clusters.
        """
        losses = tf.zeros(tf.shape(hidden)[:1])
        for index, route in enumerate(routes):
            losses = self._add_cluster_losses(index, hidden, route, losses)
        return losses

    def losses_by_level(self, hidden: tf.Tensor, routes: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the parts of `losses`: a row for the head, and one for any tails."""
        by_level = [tf.zeros(tf.shape(hidden)[:1]) for _ in routes[:2]]
        for index, route in enumerate(routes):
            level = min(index, 1)
            by_level[level] = self._add_cluster_losses(index, hidden, route, by_level[level])
        return tf.stack(by_level)

    def _add_cluster_losses(
        self, index: int, hidden: tf.Tensor, route: tf.Tensor, losses: tf.Tensor
    ) -> tf.Tensor:
        """Adds the loss within the cluster `index` to `losses`, for the labels that lie in it."""

        def block_losses(targets: tf.Tensor, hidden: tf.Tensor) -> list[tf.Tensor]:
            logits = self.clusters[index].logits(hidden)
            if logits.shape[0] is None:
                return [cross_entropy_from_probs(tf.nn.softmax(logits), logits, targets)]
            return [cross_entropy(logits, targets)]

        [losses] = self.blocks.accumulate(index, route, block_losses, [hidden], [losses])
        return losses


def cross_entropy(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    return -tf.gather(tf.nn.log_softmax(logits), targets, batch_dims=1)


def cross_entropy_from_probs(probs: tf.Tensor, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns the same as `cross_entropy`, sooner on a CPU.

    oneDNN's softmax is much faster than log_softmax, but a tiny probability underflows in it. Only
    then is log_softmax used.
    """
    target_probs = tf.gather(probs, targets, batch_dims=1)
    is_exact = tf.reduce_all(target_probs > 1e-30)
    return tf.cond(
        is_exact, lambda: -tf.math.log(target_probs), lambda: cross_entropy(logits, targets)
    )
