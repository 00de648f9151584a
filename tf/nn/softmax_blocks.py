"""Sorts a batch's labels into the softmax's clusters, and works through each cluster in blocks.

Blocks bound the memory that the logits take, whatever the batch holds. The labels come from the
host, so the host sorts them, and never has to wait for the device.

XLA needs fixed shapes. Its blocks all have one size: the last block is padded, and a batch with
many rare tokens takes more blocks. So a new batch never causes a new compilation.
"""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from ..config.model_options import ModelConfig
from .execution import Execution
from .fused_ops import xla_function
from .memory_estimate import MAX_LOGITS
from .padding import PADDING

# Takes a block's targets and its rows of each input. Returns the block's rows of each result.
BlockFunction = Callable[..., list[tf.Tensor]]


class SoftmaxBlocks:
    """Runs a function on the positions that need one cluster of the softmax.

    A cluster's *route* is int64 [n, 2]. Each row has a position in the flattened batch, and the
    output of that cluster which is its target. Every label is routed to the head. A label in a tail
    is also routed to that tail.
    """

    def __init__(self, config: ModelConfig, execution: Execution) -> None:
        self._edges = config.cluster_edges
        head_tokens, *tail_sizes = config.cluster_sizes
        self._sizes = [head_tokens + len(tail_sizes), *tail_sizes]
        self.uses_xla = execution.xla or bool(execution.cpu_workers)
        # A CPU worker's whole micro-batch is one XLA program, so even its routes have fixed
        # lengths.
        self._has_fixed_routes = bool(execution.cpu_workers)

    def route(self, labels: tf.Tensor) -> list[tf.Tensor]:
        """Returns each cluster's route for `labels`. This runs on the host."""
        with tf.device("CPU"):
            labels = tf.reshape(tf.cast(labels, tf.int64), [-1])
            head_tokens = self._edges[1]
            head_targets = labels
            tail_routes = []
            for index in range(1, len(self._sizes)):
                start, end = self._edges[index : index + 2]
                is_inside = (start <= labels) & (labels < end)
                tail_routes.append(self._route_of(index, is_inside, labels - start))
                output_of_tail = tf.constant(head_tokens + index - 1, tf.int64)
                head_targets = tf.where(is_inside, output_of_tail, head_targets)
            return [self._route_of(0, labels != PADDING, head_targets), *tail_routes]

    def accumulate(
        self,
        cluster: int,
        route: tf.Tensor,
        function: BlockFunction,
        inputs: Sequence[tf.Tensor],
        totals: list[tf.Tensor],
        **options: tf.Tensor,
    ) -> list[tf.Tensor]:
        """Calls `function(targets, *rows of inputs, **options)` on each block of a route.

        Its results are added to the block's rows of `totals`, which are returned. `inputs` and
        `totals` have a row for each position. If the route is empty, no weights are read.
        """
        positions_in_batch = inputs[0].shape[0]
        is_fixed = self._has_fixed_blocks(positions_in_batch)
        block_size = self._block_size(cluster, positions_in_batch)

        def add_block(
            block: tf.Tensor, inputs: list[tf.Tensor], totals: list[tf.Tensor], **options: tf.Tensor
        ) -> list[tf.Tensor]:
            positions, targets = tf.unstack(block, axis=1)
            results = function(targets, *(tf.gather(x, positions) for x in inputs), **options)
            # Padding has the position -1, and XLA's scatter skips it.
            return [
                tf.tensor_scatter_nd_add(total, positions[:, None], result)
                for total, result in zip(totals, results, strict=True)
            ]

        run_block = xla_function(add_block) if is_fixed else add_block

        # Waiting for the totals keeps two clusters from holding their logits at the same time.
        with tf.control_dependencies(totals):
            length = tf.identity(tf.shape(route)[0])
        if cluster > 0 and self._has_fixed_routes:  # Most of such a route is padding.
            length = tf.reduce_sum(tf.cast(route[:, 0] != PADDING, tf.int32))

        def loop_body(start: tf.Tensor, totals: list[tf.Tensor]) -> list[object]:
            size = block_size if is_fixed else tf.minimum(block_size, length - start)
            block = tf.ensure_shape(tf.slice(route, [start, 0], [size, 2]), [None, 2])
            return [start + block_size, run_block(block, list(inputs), totals, **options)]

        _, totals = tf.while_loop(
            lambda start, _: start < length, loop_body, [0, totals], parallel_iterations=1
        )
        return list(totals)

    def _route_of(self, cluster: int, is_inside: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Lists the positions that are inside a cluster, padded to whole blocks for XLA."""
        positions = tf.where(is_inside)
        route = tf.concat([positions, tf.gather(targets, positions)], axis=1)
        positions_in_batch = targets.shape[0]
        if self._has_fixed_blocks(positions_in_batch):
            length = positions_in_batch if self._has_fixed_routes else tf.shape(route)[0]
            padded_length = length + -length % self._block_size(cluster, positions_in_batch)
            padding = [[0, padded_length - tf.shape(route)[0]], [0, 0]]
            route = tf.pad(route, padding, constant_values=PADDING)
        return tf.ensure_shape(route, [None, 2])

    def _has_fixed_blocks(self, positions_in_batch: int | None) -> bool:
        return self.uses_xla and positions_in_batch is not None

    def _block_size(self, cluster: int, positions_in_batch: int | None) -> int:
        """Returns the most positions in one block. It is a multiple of 8, for tensor cores."""
        max_logits = 2 * MAX_LOGITS if self.uses_xla else MAX_LOGITS  # XLA keeps fewer copies.
        largest = max(8, max_logits // self._sizes[cluster] // 8 * 8)
        if positions_in_batch is None or not self.uses_xla:
            return largest

        expected = positions_in_batch
        if cluster > 0:
            # Few labels lie in a tail. Below 64 rows, reading its matrix is the cost anyway.
            expected = min(positions_in_batch, max(positions_in_batch // 16, 64))
        blocks = math.ceil(expected / largest)
        return math.ceil(expected / blocks / 8) * 8
