"""The output layer's losses and gradients, computed together, one block of tokens at a time.

The softmax's matrices are most of a word model, and its logits are the largest activations. So its
gradient is written by hand: a block's logits are dropped as soon as they are used, and each
matrix's gradient is added straight to the step's totals. For the logits, the gradient is

    softmax(logits) - one_hot(target)

With a match model, that is multiplied by the fraction of the label's probability that the softmax
has supplied. So the softmax spends no effort on tokens that the votes already predict.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from ..model import TransformerXL
from ..nn.adaptive_softmax import AdaptiveSoftmax, Cluster, clusters_of, cross_entropy_from_probs
from ..nn.match_model import Matches, MatchModel, mixed_losses
from ..nn.output_layer import without_padding
from ..nn.padding import PADDING
from ..nn.weights import Weights, numbered_shards


class OutputResult(NamedTuple):
    losses: tf.Tensor  # [B·T]
    d_hidden: tf.Tensor  # [B·T, D]


def output_backward(
    model: TransformerXL,
    hidden: tf.Tensor,
    matches: Matches | None,
    labels: tf.Tensor,
    routes: Sequence[tf.Tensor],
    loss_weight: tf.Tensor,
    gradients: Weights,
) -> OutputResult:
    """Returns each label's loss, and the gradient for `hidden` of `loss_weight` times their sum.

    The gradients for the output layer's own weights are added to `gradients`.
    """
    if not (model.match_model and matches):
        [losses], d_hidden = _softmax_backward(
            model.softmax, hidden, routes, loss_weight, gradients
        )
        return OutputResult(losses, tf.cast(d_hidden, hidden.dtype))

    counts = model.match_model.count(matches, labels)
    gate_kernel = model.match_model.gate_kernel.value()
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch([hidden, gate_kernel])
        label_votes, all_votes = counts.votes(model.match_model.gates(hidden, matches, gate_kernel))
        with tape.stop_recording():
            softmax_losses, d_hidden = _softmax_backward(
                model.softmax, hidden, routes, loss_weight, gradients, tf.unstack(label_votes)
            )
        losses = without_padding(
            mixed_losses(tf.stack(softmax_losses), label_votes, all_votes), labels
        )

    d_losses = tf.fill(losses.shape, loss_weight)
    d_hidden_of_gates, d_gate_kernel = tape.gradient(losses, [hidden, gate_kernel], d_losses)
    MatchModel(gradients).gate_kernel.assign_add(d_gate_kernel, read_value=False)
    return OutputResult(losses, tf.cast(d_hidden, hidden.dtype) + d_hidden_of_gates)


def _softmax_backward(
    softmax: AdaptiveSoftmax,
    hidden: tf.Tensor,
    routes: Sequence[tf.Tensor],
    loss_weight: tf.Tensor,
    gradients: Weights,
    label_votes: Sequence[tf.Tensor] = (),
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Returns the softmax's own losses, and its float32 gradient for `hidden`.

    A match model gives `label_votes` [B·T] for each of its levels, and gets the losses by level.
    """
    losses = [tf.zeros(hidden.shape[0]) for _ in range(max(1, len(label_votes)))]
    d_hidden = tf.zeros(hidden.shape)
    for index, cluster_gradients in enumerate(clusters_of(gradients)):
        level = min(index, len(losses) - 1)
        block = functools.partial(
            _block_backward, softmax.clusters[index], cluster_gradients, softmax.blocks.uses_xla
        )
        inputs = [hidden, label_votes[level]] if label_votes else [hidden]
        losses[level], d_hidden = softmax.blocks.accumulate(
            index, routes[index], block, inputs, [losses[level], d_hidden], loss_weight=loss_weight
        )
    return losses, d_hidden


def _block_backward(
    cluster: Cluster,
    gradients: Cluster,
    uses_xla: bool,
    targets: tf.Tensor,
    hidden: tf.Tensor,
    label_votes: tf.Tensor | None = None,
    *,
    loss_weight: tf.Tensor,
) -> list[tf.Tensor]:
    """Returns one block's losses and its gradient for `hidden`, and adds to `gradients`."""
    x = cluster.project(hidden)
    matrices = [tf.concat(variables, 0) for variables in cluster.matrices]
    logits = cluster.logits_of_projected(x, matrices)
    losses, d_logits = _cross_entropy_with_gradient(logits, targets)
    if label_votes is not None:
        # P_softmax / (P_softmax + votes), for each row.
        d_logits *= tf.sigmoid(-losses - tf.math.log(label_votes))[:, None]

    # The weight can multiply the logits' gradient or, later, the much smaller tensors around it.
    # The first is free where XLA fuses it, or where a cast reads that gradient anyway.
    late_weight = loss_weight
    if uses_xla or x.dtype != tf.float32:
        d_logits *= loss_weight
        late_weight = tf.constant(1.0)
    _add_to_shards(gradients.biases, tf.raw_ops.BiasAddGrad(out_backprop=d_logits) * late_weight)

    late_weight = tf.cast(late_weight, x.dtype)
    d_logits = tf.cast(d_logits, x.dtype)
    d_x = _matrices_backward(d_logits, x * late_weight, matrices, gradients.matrices) * late_weight

    d_hidden = d_x
    if cluster.projection is not None:
        _add_to_shards([gradients.projection], tf.matmul(d_x, hidden, transpose_a=True))
        d_hidden = tf.matmul(d_x, cluster.projection)
    return [losses, tf.cast(d_hidden, tf.float32)]


def _matrices_backward(
    d_logits: tf.Tensor,
    x: tf.Tensor,
    matrices: Sequence[tf.Tensor],
    gradients: Sequence[Sequence[tf.Variable]],
) -> tf.Tensor:
    """For logits = x @ matricesᵀ, adds to the matrices' `gradients`, and returns that of x."""
    d_logits_by_matrix = tf.split(d_logits, [matrix.shape[0] for matrix in matrices], axis=1)
    d_x = tf.zeros_like(x)
    additions: list[tf.Operation] = []
    for matrix, shards, d_own_logits in zip(matrices, gradients, d_logits_by_matrix, strict=True):
        # Forcing this order keeps only one tensor of a matrix's size alive at a time.
        with tf.control_dependencies(additions):
            d_x += tf.matmul(d_own_logits, matrix)
        with tf.control_dependencies([d_x]):
            additions = _add_to_shards(shards, tf.matmul(d_own_logits, x, transpose_a=True))
    return d_x


def _cross_entropy_with_gradient(
    logits: tf.Tensor, targets: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each row's loss, and the gradient of their sum for the logits."""
    is_xla_block = logits.shape[0] is not None  # Only XLA's blocks have a fixed size, and padding.
    if not is_xla_block:
        return _cross_entropy_with_gradient_in_place(logits, targets)
    log_probs = tf.nn.log_softmax(logits)
    losses = -tf.gather(log_probs, targets, batch_dims=1)
    d_logits = tf.exp(log_probs) - tf.one_hot(targets, logits.shape[1])
    return losses, d_logits * tf.cast(targets != PADDING, tf.float32)[:, None]


def _cross_entropy_with_gradient_in_place(
    logits: tf.Tensor, targets: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Without XLA, a one-hot matrix would cost two more passes over the logits."""
    probs = tf.nn.softmax(logits)
    losses = cross_entropy_from_probs(probs, logits, targets)
    outputs = logits.shape[1]
    flat_targets = tf.range(tf.size(targets)) * outputs + tf.cast(targets, tf.int32)
    with tf.control_dependencies([losses]):  # InplaceSub overwrites `probs`, which the losses read.
        d_logits = tf.raw_ops.InplaceSub(
            x=tf.reshape(probs, [-1]), i=flat_targets, v=tf.ones_like(losses)
        )
    return losses, tf.reshape(d_logits, [-1, outputs])


def _add_to_shards(variables: Sequence[tf.Variable], gradient: tf.Tensor) -> list[tf.Operation]:
    """Adds consecutive rows of `gradient` to each variable."""
    additions = []
    for shard in numbered_shards(variables):
        own_rows = tf.cast(gradient[shard.first_row : shard.end_row], tf.float32)
        additions.append(shard.variable.assign_add(own_rows, read_value=False))
    return additions
