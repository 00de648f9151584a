"""Dynamic evaluation (Krause et al. 2019, arXiv 1904.08378): go on learning from the scored text.

Each segment is scored first. Then the weights take a step against its gradient, divided by the
gradient's typical size in training, and decay towards the checkpoint's. All of it stays in memory.
The tables of pairs stay as they are.
"""

import itertools

import numpy as np
import tensorflow as tf

from ..config.inference_options import DynamicConfig
from ..config.model_options import ContextConfig, DropoutConfig
from ..data_utils import Records
from ..model import Forward, TransformerXL
from ..nn.kernels import compiled
from ..nn.weights import Weights, zeros
from ..system.console import progress_bar
from ..training.gradients import Backward, Outcome
from .runner import Reading, padded, spans

_NO_DROPOUT = DropoutConfig(dropout=0.0, dropatt=0.0)


class DynamicRunner:
    """`training` has the batches on which a gradient's typical size is measured."""

    segments_at_once = 1

    def __init__(
        self,
        model: TransformerXL,
        streams: int,
        context: ContextConfig,
        config: DynamicConfig,
        training: Records,
    ) -> None:
        self.model, self.context, self.config = model, context, config
        self.weights, self._working = model.weights.without_ngrams(), model.working.without_ngrams()
        self.gradients, self.typical = (Weights(self.weights.config, zeros) for _ in range(2))
        self.trained = Weights(self.weights.config, lambda name, spec: self.weights.whole(name))
        self._loss_scale = 1024.0 if model.execution.dtype == "float16" else 1.0
        self._measure_typical_gradient(training)
        self._backward = self._backward_pass(streams)
        self._step = tf.function(self._score_then_learn, autograph=False)

    def read(
        self, ids: np.ndarray, labels: np.ndarray | None = None, *, hidden: bool = False
    ) -> Reading:
        assert labels is not None
        (streams, length), whole = ids.shape, self.context.tgt_len
        steps = (self._step(*self._padded(ids[at], labels[at])) for at in spans(length, whole))
        losses, states = (
            np.hstack([np.reshape(part, (streams, whole, -1)) for part in parts])[:, :length]
            for parts in zip(*steps, strict=True)
        )
        return Reading(losses[..., 0], states.astype(np.float32))

    def restore(self) -> None:
        """Forgets the text, and what it has learnt from it."""
        for weight, trained in zip(self.weights.parts, self.trained.parts, strict=True):
            weight.assign(trained)
        self._working.follow(self.weights)
        for layer in self._backward.state.values():
            layer.assign(tf.zeros_like(layer))

    def _padded(self, *batch: np.ndarray) -> list[np.ndarray]:
        return [padded(ids, self.context.tgt_len) for ids in batch]

    def _backward_pass(self, streams: int) -> Backward:
        return Backward(Forward(self.model, self.context, _NO_DROPOUT), self.gradients, streams)

    def _gradients(self, backward: Backward, inputs: tf.Tensor, labels: tf.Tensor) -> Outcome:
        seeds = np.zeros(backward.seeds_shape, np.int64)
        return backward(
            backward.send(inputs, labels, tf.constant(seeds)), tf.constant(self._loss_scale)
        )

    def _measure_typical_gradient(self, training: Records) -> None:
        """Sets `typical` to the root mean square of each weight's gradient."""
        backward = self._backward_pass(training.batch_size)
        count = min(self.config.dynamic_batches, training.num_batch)

        @tf.function(autograph=False)
        def add_squares(inputs: tf.Tensor, labels: tf.Tensor) -> None:
            self._gradients(backward, inputs, labels)
            for total, gradient in zip(self.typical.parts, self.gradients.parts, strict=True):
                total.assign_add(tf.square(_finite(gradient / self._loss_scale)) / count)
                gradient.assign(tf.zeros_like(gradient))

        with progress_bar("Measuring gradients", count, unit="batch") as bar:
            for batch in itertools.islice(training.batches(), count):
                add_squares(*self._padded(*batch))
                bar.update()
        for total in self.typical.parts:
            total.assign(tf.sqrt(total))
        # Each checkpoint variable's parts count alike, whatever their size.
        parts = (part for name in self.typical.specs for part in self.typical[name])
        self._mean = float(np.mean([tf.reduce_mean(part) for part in parts]))

    def _score_then_learn(self, inputs: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        outcome = self._gradients(self._backward, inputs, labels)
        self._learn()
        return [outcome.losses, outcome.hidden]

    @compiled
    def _learn(self) -> None:
        config, groups = self.config, (self.weights, self.gradients, self.typical, self.trained)
        for weight, gradient, typical, trained in zip(*(g.parts for g in groups), strict=True):
            usable = _finite(gradient / self._loss_scale)
            step = usable / (typical + config.dynamic_epsilon)
            # Weights that move easily also return quickly.
            decay = config.dynamic_decay * tf.math.divide_no_nan(typical, self._mean)
            weight.assign_add(
                tf.minimum(decay, 1.0) * (trained - weight) - config.dynamic_lr * step
            )
            gradient.assign(usable * 0)
        self._working.follow(self.weights)


def _finite(gradient: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_finite(gradient), gradient, 0.0)
