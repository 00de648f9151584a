"""Dynamic evaluation (Krause et al. 2019, arXiv 1904.08378): keep learning from the scored text.

Each segment is scored first. Then the weights take one step of RMSprop, in which each gradient is
divided by its typical size on the training text, and they decay towards the checkpoint's weights.
The n-gram embeddings do not change, and nothing is written to disk.
"""

import itertools

import numpy as np
import tensorflow as tf

from ..config.inference_options import DynamicConfig
from ..config.model_options import ContextConfig, DropoutConfig
from ..data_utils import Records
from ..model import TransformerXL
from ..nn.fused_ops import xla_function
from ..nn.padding import padded
from ..system.console import progress_bar
from ..training.gradients import GradientAccumulator, MicroBatchResult
from .runner import ReadResult, column_slices

_NO_DROPOUT = DropoutConfig(dropout=0.0, match_dropout=0.0)
_FLOAT16_LOSS_SCALE = 1024.0


class DynamicRunner:
    """A `Scorer` that changes `model`'s weights as it reads. `restore` changes them back.

    `training_records` has the batches on which the gradients' typical size is measured.
    """

    segments_at_once = 1

    def __init__(
        self,
        model: TransformerXL,
        batch_size: int,
        context: ContextConfig,
        config: DynamicConfig,
        training_records: Records,
    ) -> None:
        self._model = model
        self._context = context
        self._config = config
        self._loss_scale = _FLOAT16_LOSS_SCALE if model.execution.dtype == "float16" else 1.0
        self._weights = model.weights.without_ngrams()
        self._compute_weights = model.compute_weights.without_ngrams()
        self._trained_weights = self._weights.zeros_like()
        self._trained_weights.copy_from(self._weights)
        self._gradients = self._weights.zeros_like()

        self._gradient_rms = self._weights.zeros_like()
        self._measure_gradient_rms(training_records)
        self._mean_gradient_rms = self._mean_of_gradient_rms()

        self._accumulator = self._new_accumulator(batch_size)
        self._step = tf.function(self._score_then_learn, autograph=False)

    def read(
        self,
        ids: np.ndarray,
        labels: np.ndarray | None = None,
        *,
        hidden: bool = False,
        outputs: bool = False,
    ) -> ReadResult:
        """Scores `labels` segment by segment, and learns from each segment after it is scored."""
        assert labels is not None and not outputs, "Dynamic evaluation gives no distributions."
        batch_size, length = ids.shape
        tgt_len = self._context.tgt_len
        losses = []
        states = []
        for segment in column_slices(length, tgt_len):
            result = self._step(padded(ids[segment], tgt_len), padded(labels[segment], tgt_len))
            losses.append(np.reshape(result.losses, (batch_size, tgt_len)))
            states.append(np.reshape(result.hidden, (batch_size, tgt_len, -1)))
        return ReadResult(
            np.hstack(losses)[:, :length], np.hstack(states)[:, :length].astype(np.float32)
        )

    def restore(self) -> None:
        """Forgets the text, and what the weights have learnt from it."""
        self._weights.copy_from(self._trained_weights)
        self._compute_weights.copy_from(self._weights)
        for memory in self._accumulator.memories.values():
            memory.assign(tf.zeros_like(memory))

    def _new_accumulator(self, batch_size: int) -> GradientAccumulator:
        return GradientAccumulator(
            self._model, self._context, _NO_DROPOUT, self._gradients, batch_size
        )

    def _compute_gradients(
        self, accumulator: GradientAccumulator, ids: tf.Tensor, labels: tf.Tensor
    ) -> MicroBatchResult:
        unused_seeds = tf.zeros(accumulator.seeds_shape, tf.int64)
        batch = accumulator.send(ids, labels, unused_seeds)
        return accumulator.accumulate(batch, tf.constant(self._loss_scale))

    def _measure_gradient_rms(self, records: Records) -> None:
        """Measures the root mean square of each weight's gradient, over some training batches."""
        accumulator = self._new_accumulator(records.batch_size)
        count = min(self._config.dynamic_batches, records.num_batch)
        tgt_len = self._context.tgt_len

        @tf.function(autograph=False)
        def add_squares(ids: tf.Tensor, labels: tf.Tensor) -> None:
            self._compute_gradients(accumulator, ids, labels)
            for mean, gradient in zip(
                self._gradient_rms.flat(), self._gradients.flat(), strict=True
            ):
                mean.assign_add(tf.square(self._unscaled(gradient)) / count)
                gradient.assign(tf.zeros_like(gradient))

        with progress_bar("Measuring gradients", count, unit="batch") as bar:
            for ids, labels in itertools.islice(records.batches(), count):
                add_squares(padded(ids, tgt_len), padded(labels, tgt_len))
                bar.update()
        for mean in self._gradient_rms.flat():
            mean.assign(tf.sqrt(mean))

    def _mean_of_gradient_rms(self) -> float:
        """Each shard of each weight in a checkpoint counts alike, whatever its size."""
        rms = self._gradient_rms
        means = [tf.reduce_mean(shard) for name in rms.specs for shard in rms.shards(name)]
        return float(np.mean(means))

    def _score_then_learn(self, ids: tf.Tensor, labels: tf.Tensor) -> MicroBatchResult:
        result = self._compute_gradients(self._accumulator, ids, labels)
        self._learn()
        return result._replace(ngram_gradients=None)

    @xla_function
    def _learn(self) -> None:
        config = self._config
        groups = (self._weights, self._gradients, self._gradient_rms, self._trained_weights)
        for weight, scaled, rms, trained in zip(*(group.flat() for group in groups), strict=True):
            gradient = self._unscaled(scaled)
            step = config.dynamic_lr * (gradient / (rms + config.dynamic_epsilon))
            # A weight with large gradients is pulled back faster.
            decay = config.dynamic_decay * tf.math.divide_no_nan(rms, self._mean_gradient_rms)
            weight.assign_add(tf.minimum(decay, 1.0) * (trained - weight) - step)
            scaled.assign(gradient * 0)
        self._compute_weights.copy_from(self._weights)

    def _unscaled(self, gradient: tf.Tensor) -> tf.Tensor:
        """Undoes the loss scale, and replaces what has overflowed by zero."""
        gradient = gradient / self._loss_scale
        return tf.where(tf.math.is_finite(gradient), gradient, 0.0)
