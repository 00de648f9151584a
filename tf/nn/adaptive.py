"""The adaptive embedding and softmax (Baevski and Auli 2018; Grave et al. 2017).

The tables are most of the model, so their gradients are never returned as tensors. Both classes add
them straight into the gradients of an update.

The labels come from the host, which therefore sorts them into clusters. A cluster's tokens are then
scored in blocks. For XLA those have a fixed size: the last is padded, and a batch with many rare
words takes more of them. So the device never compiles again, and the host never waits for it.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from .execution import Execution
from .kernels import compiled
from .specs import HEAD_BIAS, HEAD_ROWS, block_rows, cluster_names
from .weights import Weights

PADDING = -1  # An id or a label that belongs to no cluster: it has no loss and no gradient.
# oneDNN multiplies this many rows by a long table twice as fast when the table comes first.
_FEW_ROWS, _LONG_TABLE = (8, 128), 8192


def _numbered(parts: Sequence[tf.Variable], first: int = 0) -> list[tuple[int, tf.Variable]]:
    """Each part of a table, after the number of its first row."""
    starts = itertools.accumulate((part.shape[0] for part in parts), initial=first)
    return list(zip(starts, parts, strict=False))


class AdaptiveEmbedding:
    def __init__(self, weights: Weights) -> None:
        self._scale, self._tables, self._projections = weights.config.d_model**0.5, [], []
        found = cluster_names(weights.config)[: None if weights.config.div_val > 1 else 1]
        for names, first_word in zip(found, weights.config.edges, strict=False):
            self._tables.append(_numbered(weights[names.embedding_table], first_word))
            name = names.embedding_projection
            self._projections.append(weights[name][0] if name else None)

    def __call__(self, ids: tf.Tensor) -> tf.Tensor:
        """[B, T] to [B·T, D]"""
        return self.project(self.look_up(ids), self.projections())

    @compiled
    def look_up(self, ids: tf.Tensor) -> list[tf.Tensor]:
        """A vector from each table for each id: zeros, where the table does not hold the word."""

        def rows(start: int, table: tf.Variable) -> tf.Tensor:
            row, size = tf.reshape(ids, [-1]) - start, table.shape[0]
            # Gathering from the variable itself would make TensorFlow copy it at every later read.
            found = tf.gather(table.value(), tf.clip_by_value(row, 0, size - 1))
            return tf.where(((row >= 0) & (row < size))[:, None], found, tf.zeros((), found.dtype))

        return [tf.add_n([rows(*part) for part in parts]) for parts in self._tables]

    def projections(self) -> list[tf.Tensor]:
        return [matrix.value() for matrix in self._projections if matrix is not None]

    def project(self, vectors: Sequence[tf.Tensor], projections: Sequence[tf.Tensor]) -> tf.Tensor:
        matrices, scaled = iter(projections), (x * self._scale for x in vectors)
        pairs = zip(scaled, self._projections, strict=True)
        return tf.add_n([x if own is None else tf.matmul(x, next(matrices)) for x, own in pairs])

    @compiled
    def add(
        self, ids: tf.Tensor, vectors: Sequence[tf.Tensor], projections: Sequence[tf.Tensor]
    ) -> None:
        """Adds to what `look_up` and `projections` return. This is for a model's gradients."""
        for parts, rows in zip(self._tables, vectors, strict=True):
            for start, table in parts:
                # XLA does this in place, and drops the indices that lie outside the table.
                places = tf.reshape(ids, [-1, 1]) - start
                table.assign(tf.tensor_scatter_nd_add(table, places, tf.cast(rows, tf.float32)))
        own = [matrix for matrix in self._projections if matrix is not None]
        for matrix, change in zip(own, projections, strict=True):
            matrix.assign_add(tf.cast(change, tf.float32))


class Cluster(NamedTuple):
    """The words from `start` to `end`. In the head, a row for each tail follows them.

    `groups` are the table's rows, in the lists of variables that are multiplied as one matrix.
    """

    start: int
    end: int
    groups: list[list[tf.Variable]]
    projection: tf.Variable | None
    biases: list[tf.Variable]

    @property
    def size(self) -> int:
        return sum(bias.shape[0] for bias in self.biases)

    def project(self, hidden: tf.Tensor) -> tf.Tensor:
        if self.projection is None:
            return hidden
        return tf.matmul(hidden, self.projection, transpose_b=True)

    def log_probs(self, hidden: tf.Tensor) -> tf.Tensor:
        """[rows, D] to [rows, size]: the distribution within this cluster, in float32."""
        return tf.nn.log_softmax(self.logits_of(hidden))

    def logits_of(self, hidden: tf.Tensor) -> tf.Tensor:
        # For the few rows of inference, joining logits is cheaper than joining tables.
        parts = [part.value() for group in self.groups for part in group]
        return self.logits(self.project(hidden), parts)

    def logits(self, x: tf.Tensor, matrices: Sequence[tf.Tensor]) -> tf.Tensor:
        def direct() -> tf.Tensor:
            return tf.concat([tf.matmul(x, matrix, transpose_b=True) for matrix in matrices], 1)

        def transposed() -> tf.Tensor:
            return tf.transpose(tf.concat([tf.matmul(m, x, transpose_b=True) for m in matrices], 0))

        if self.size >= _LONG_TABLE and x.shape[0] is None:
            rows = tf.shape(x)[0]
            logits = tf.cond((_FEW_ROWS[0] <= rows) & (rows <= _FEW_ROWS[1]), transposed, direct)
        else:
            logits = direct()
        bias = tf.concat([bias.value() for bias in self.biases], 0)
        return tf.nn.bias_add(tf.cast(logits, tf.float32), bias)


def _clusters(weights: Weights) -> list[Cluster]:
    clusters, config = [], weights.config
    for i, names in enumerate(cluster_names(config)):
        start, end = config.edges[i : i + 2]
        parts = _numbered(weights[names.softmax_table], start if config.div_val > 1 else 0)
        groups = [[part] for first, part in parts if start <= first < end]
        biases = list(weights[names.softmax_bias])
        if i == 0 and HEAD_ROWS in weights.specs:
            groups[-1] += weights[HEAD_ROWS]  # 19,997 + 3 rows suit tensor cores; 19,997 do not.
            biases += weights[HEAD_BIAS]
        projection = weights[names.softmax_projection][0] if names.softmax_projection else None
        clusters.append(Cluster(start, end, groups, projection, biases))
    return clusters


class AdaptiveSoftmax:
    def __init__(self, weights: Weights, execution: Execution) -> None:
        self.clusters = _clusters(weights)
        self._xla = execution.xla or bool(execution.shares)
        self._one_program = bool(execution.shares)  # Which needs routes of one length.

    def log_probs(self, hidden: tf.Tensor) -> tf.Tensor:
        """[rows, D] to [rows, V]: the whole distribution."""
        head, *tails = self.clusters
        top = head.log_probs(hidden)
        rest = [top[:, head.end + i, None] + tail.log_probs(hidden) for i, tail in enumerate(tails)]
        return tf.concat([top[:, : head.end], *rest], 1)

    def route(self, labels: tf.Tensor) -> list[tf.Tensor]:
        """For each cluster, [tokens, 2]: the places of its tokens, and their targets within it."""
        head, *tails = self.clusters
        with tf.device("CPU"):
            labels = in_head = tf.reshape(tf.cast(labels, tf.int64), [-1])
            choices = []
            for i, tail in enumerate(tails):
                inside = (tail.start <= labels) & (labels < tail.end)
                choices.append((inside, labels - tail.start))
                in_head = tf.where(inside, tf.constant(head.end + i, tf.int64), in_head)
            routes = []
            for i, (inside, targets) in enumerate([(labels != PADDING, in_head), *choices]):
                places = tf.where(inside)
                route = tf.concat([places, tf.gather(targets, places)], 1)
                rows, fixed = self._block_rows(i, labels.shape[0])
                if fixed:
                    count = labels.shape[0] if self._one_program else tf.shape(route)[0]
                    missing = count + -count % rows - tf.shape(route)[0]
                    route = tf.pad(route, [[0, missing], [0, 0]], constant_values=PADDING)
                routes.append(tf.ensure_shape(route, [None, 2]))
            return routes

    def losses(self, hidden: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Each token's negative log-likelihood, in the shape of `labels`."""
        return tf.reshape(self.routed_losses(hidden, self.route(labels)), tf.shape(labels))

    def routed_losses(self, hidden: tf.Tensor, routes: Sequence[tf.Tensor]) -> tf.Tensor:
        start = [tf.zeros(tf.shape(hidden)[:1])]
        return self._sum_over_blocks(self._block_losses, hidden, routes, start)[0]

    def backward(
        self, hidden: tf.Tensor, routes: Sequence[tf.Tensor], weight: tf.Tensor, gradients: Weights
    ) -> list[tf.Tensor]:
        """The tokens' losses, and the gradient for `hidden` of `weight` times their sum.

        The gradients of the softmax's own weights are added to `gradients`.
        """
        block = functools.partial(self._block_backward, _clusters(gradients))
        start = [tf.zeros(hidden.shape[0]), tf.zeros(hidden.shape)]
        losses, d_hidden = self._sum_over_blocks(block, hidden, routes, start, weight)
        return [losses, tf.cast(d_hidden, hidden.dtype)]

    def _block_losses(self, i: int, hidden: tf.Tensor, targets: tf.Tensor) -> list[tf.Tensor]:
        logits = self.clusters[i].logits_of(hidden)
        if logits.shape[0] is None:
            return [_losses_from(tf.nn.softmax(logits), logits, targets)]
        return [_losses(logits, targets)]

    def _block_backward(
        self,
        gradients: Sequence[Cluster],
        i: int,
        hidden: tf.Tensor,
        targets: tf.Tensor,
        weight: tf.Tensor,
    ) -> list[tf.Tensor]:
        cluster, gradient = self.clusters[i], gradients[i]
        x, matrices = cluster.project(hidden), [tf.concat(group, 0) for group in cluster.groups]
        losses, d_logits = _losses_and_errors(cluster.logits(x, matrices), targets)
        # Weighting the products instead spares a pass over the logits, where no cast makes one.
        late = weight
        if self._xla or x.dtype != tf.float32:
            d_logits, late = d_logits * weight, tf.constant(1.0)
        _add_to_parts(gradient.biases, tf.raw_ops.BiasAddGrad(out_backprop=d_logits) * late)
        late = tf.cast(late, x.dtype)
        by_matrix = tf.split(tf.cast(d_logits, x.dtype), [m.shape[0] for m in matrices], axis=1)
        d_x = tf.zeros_like(x)
        added: list[tf.Operation] = []
        for matrix, parts, d in zip(matrices, gradient.groups, by_matrix, strict=True):
            # In this order, no matrix's gradient exists beside another, or beside a joined matrix.
            with tf.control_dependencies(added):
                d_x += tf.matmul(d, matrix)
            with tf.control_dependencies([d_x]):
                added = _add_to_parts(parts, tf.matmul(d, x * late, transpose_a=True))
        d_x *= late
        if cluster.projection is not None:
            _add_to_parts([gradient.projection], tf.matmul(d_x, hidden, transpose_a=True))
            d_x = tf.matmul(d_x, cluster.projection)
        return [losses, tf.cast(d_x, tf.float32)]

    def _block_rows(self, cluster: int, tokens: int | None) -> tuple[int, bool]:
        """The most tokens in a block, and whether it is padded to that many and compiled."""
        fixed = tokens is not None and self._xla
        size, known = self.clusters[cluster].size, tokens if fixed else None
        return block_rows(size, known, is_tail=cluster > 0, xla=self._xla), fixed

    def _sum_over_blocks(
        self,
        block: Callable[..., list[tf.Tensor]],
        hidden: tf.Tensor,
        routes: Sequence[tf.Tensor],
        sums: list[tf.Tensor],
        *more: tf.Tensor,
    ) -> list[tf.Tensor]:
        """Adds `block(cluster, hidden states, targets, *more)` to the sums of a block's tokens.

        A cluster without tokens is never read.
        """

        def add_block(i: int, sums: list[tf.Tensor], route: tf.Tensor, *rest: tf.Tensor) -> Any:
            places, targets = tf.unstack(route, axis=1)  # XLA drops the sums of the padding.
            results = block(i, tf.gather(rest[0], places), targets, *rest[1:])
            pairs = zip(sums, results, strict=True)
            return [tf.tensor_scatter_nd_add(s, places[:, None], r) for s, r in pairs]

        def add_cluster(i: int, sums: list[tf.Tensor]) -> list[tf.Tensor]:
            rows, fixed = self._block_rows(i, hidden.shape[0])
            add = compiled(add_block) if fixed else add_block

            def body(first: tf.Tensor, sums: list[tf.Tensor]) -> tuple[tf.Tensor, Any]:
                size = rows if fixed else tf.minimum(rows, count - first)
                route = tf.ensure_shape(tf.slice(routes[i], [first, 0], [size, 2]), [None, 2])
                return first + rows, add(i, sums, route, hidden, *more)

            with tf.control_dependencies(sums):  # Or several clusters would hold logits at once.
                count = tf.identity(tf.shape(routes[i])[0])
            if i and self._one_program:
                count = tf.reduce_sum(tf.cast(routes[i][:, 0] != PADDING, tf.int32))
            last = tf.while_loop(lambda at, _: at < count, body, (0, sums), parallel_iterations=1)
            return list(last[1])

        for i in range(len(routes)):
            sums = add_cluster(i, sums)
        return sums


def _losses(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    return -tf.gather(tf.nn.log_softmax(logits), targets, batch_dims=1)


def _losses_from(probs: tf.Tensor, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """oneDNN's softmax is much faster than log_softmax, but it can underflow."""
    picked = tf.gather(probs, targets, batch_dims=1)
    exact = tf.reduce_all(picked > 1e-30)
    return tf.cond(exact, lambda: -tf.math.log(picked), lambda: _losses(logits, targets))


def _losses_and_errors(logits: tf.Tensor, targets: tf.Tensor) -> list[tf.Tensor]:
    """The rows' losses, and the gradient of their sum for the logits."""
    if logits.shape[0] is not None:
        log_probs = tf.nn.log_softmax(logits)
        errors = tf.exp(log_probs) - tf.one_hot(targets, logits.shape[1])
        losses = -tf.gather(log_probs, targets, batch_dims=1)
        return [losses, errors * tf.cast(targets != PADDING, tf.float32)[:, None]]
    probs = tf.nn.softmax(logits)
    losses = _losses_from(probs, logits, targets)
    # Unlike the scatters, this does not copy its input, so it must wait for the losses.
    places = tf.range(tf.size(targets)) * logits.shape[1] + tf.cast(targets, tf.int32)
    with tf.control_dependencies([losses]):
        errors = tf.raw_ops.InplaceSub(x=tf.reshape(probs, [-1]), i=places, v=tf.ones_like(losses))
    return [losses, tf.reshape(errors, [-1, logits.shape[1]])]


def _add_to_parts(parts: Sequence[tf.Variable], gradient: tf.Tensor) -> list[tf.Operation]:
    return [
        part.assign_add(tf.cast(gradient[at : at + part.shape[0]], tf.float32), read_value=False)
        for at, part in _numbered(parts)
    ]
