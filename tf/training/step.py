"""One training step.

1. Each rank runs its micro-batches forwards and backwards, and adds up their gradients. Under --amp
   it multiplies with a 16-bit copy of the weights, and in float16 it scales the loss. On a CPU
   without bfloat16 instructions, --amp stays in float32: see `choose_execution`.
2. One all-reduce sums the gradients over the ranks, in float32 unless --fp16_allreduce is given.
   The n-gram embeddings' gradients are sparse, so an all-gather exchanges only the touched rows.
3. The optimizer unscales and clips the sums, moves the float32 weights, and refreshes the 16-bit
   copy. All ranks have the same sums, so all take the same step, or all skip it after an overflow.
   The n-gram embeddings have an optimizer of their own, and take no part in the clipping.
4. The loss scale and the metrics are updated.

Nothing here waits for the device. The metrics add up on it until `read_metrics` fetches them. A
copy to a GPU waits for all the work before it, so each micro-batch is sent before the one ahead of
it runs.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..config.model_options import ContextConfig, DropoutConfig
from ..config.training_options import OptimizerConfig, ScheduleExtension, TrainConfig
from ..data_utils import Batch
from ..distributed.backend import DistributedBackend
from ..lamb import Optimizer
from ..model import TransformerXL
from ..nn.fused_ops import xla_function
from ..nn.padding import padded
from ..nn.transfer import on_host
from ..nn.weight_specs import NGRAM_EMBEDDINGS
from ..system.host import return_free_heap
from .gradients import CpuWorkersAccumulator, GradientAccumulator
from .loss_scale import first_loss_scale, next_loss_scale
from .ngram_optimizer import NgramOptimizer, RowGradients
from .schedule import learning_rate_at


@dataclasses.dataclass
class Progress:
    """Where a run stands. Together with the seed, `step` also decides its random numbers."""

    train_steps: int  # The step at which the run is finished.
    step: int = 0
    micro_batches_read: int = 0  # Over all epochs.
    best_step: int = 0
    best_loss: float = math.inf
    validations_since_best: int = 0


class Metrics(NamedTuple):
    """A run's figures, averaged over the ranks. Checkpoints store some under these names."""

    loss_sum: float  # Of the finite steps since the last log line.
    loss_count: float  # The number of those steps.
    first_loss: float
    gradient_norm: float  # Of the last step, before clipping.
    loss_scale: float
    skipped: float  # Steps whose gradient was not finite.
    skipped_in_a_row: float
    finite_in_a_row: float

    @property
    def loss(self) -> float:
        """The mean loss since the last log line."""
        return self.loss_sum / self.loss_count if self.loss_count else math.nan


class HostBatch(NamedTuple):
    """A micro-batch in the host's memory, padded to the full length."""

    ids: tf.Tensor
    labels: tf.Tensor
    dropout_seeds: tf.Tensor


class Trainer:
    """Takes the training steps of one rank. Every rank must call its methods together."""

    def __init__(
        self,
        model: TransformerXL,
        backend: DistributedBackend,
        *,
        train: TrainConfig,
        optimizer: OptimizerConfig,
        context: ContextConfig,
        dropout: DropoutConfig,
        seed: int,
    ) -> None:
        self.model = model
        self.backend = backend
        self.train_config = train
        self.context = context
        self._seed = seed
        self.progress = Progress(train.train_steps)
        self.schedule_extension: ScheduleExtension | None = None

        self.optimizer = Optimizer(model.weights, optimizer, model.compute_weights)
        self.ngram_optimizer = None
        if model.config.ngram_rows:
            [matrix] = model.weights.shards(NGRAM_EMBEDDINGS)
            self.ngram_optimizer = NgramOptimizer(matrix, optimizer)

        batch_size = train.micro_batch_size // backend.size
        accumulator = CpuWorkersAccumulator if model.execution.cpu_workers else GradientAccumulator
        self.accumulator = accumulator(
            model, context, dropout, self.optimizer.gradients, batch_size, recompute=train.recompute
        )

        self.scales_loss = model.execution.dtype == "float16"
        loss_scale = first_loss_scale(batch_size * context.tgt_len) if self.scales_loss else 1.0
        self.metrics = _metric_variables(loss_scale)
        self._loss_sum_of_step = tf.Variable(0.0)

        self._trace_functions(batch_size)
        self._batch_on_device: Any = None  # The micro-batch that runs next.
        self._last_batch: Any = None

    @property
    def learning_rate(self) -> float:
        """The learning rate of the next step."""
        progress = self.progress
        return learning_rate_at(
            self.optimizer.config, progress.step, progress.train_steps, self.schedule_extension
        )

    @property
    def optimizer_state(self) -> dict[str, tf.Variable]:
        """The optimizers' variables other than the moments, by their names in a checkpoint."""
        state = {"optimizer_updates": self.optimizer.steps}
        if self.ngram_optimizer:
            state["ngram_squares"] = self.ngram_optimizer.squares
        return state

    def train_step(self, micro_batches: Sequence[Batch], upcoming: Batch) -> None:
        """Takes one step. `upcoming` is the next step's first micro-batch, which is sent ahead."""
        step = self.progress.step
        batches = self._on_host(micro_batches, step)
        is_first_call = self._batch_on_device is None
        if is_first_call:
            self.model.compute_weights.copy_from(self.model.weights)  # They may have been restored.
            self._batch_on_device = self._send(*batches[0])

        learning_rate = on_host(np.float32(self.learning_rate))
        ngram_gradients = []
        for next_batch in [*batches[1:], *self._on_host([upcoming], step + 1)]:
            self._batch_on_device, learning_rate_on_device, rows = self.run_micro_batch(
                self._batch_on_device, next_batch, learning_rate
            )
            ngram_gradients.append(rows)
            if is_first_call:
                return_free_heap()  # Compiling has just freed a lot.

        if self.ngram_optimizer:
            self.ngram_optimizer.decay(step, self.learning_rate)
        self.run_optimizer(learning_rate_on_device, ngram_gradients)
        if is_first_call:
            return_free_heap()

        self._last_batch = batches[-1]
        self.progress.step += 1
        self.progress.micro_batches_read += len(micro_batches)

    def read_metrics(self, *, reset_loss: bool = False) -> Metrics:
        """Waits for the device, and returns the metrics. `reset_loss` starts a new mean loss."""
        own = tf.stack(self.metrics).numpy().astype(np.float64)
        if reset_loss:
            self.metrics.loss_sum.assign(0)
            self.metrics.loss_count.assign(0)
        return Metrics(*(self.backend.sum(own) / self.backend.size).tolist())

    def loss_with_current_weights(self) -> float:
        """Returns the last micro-batch's loss under the weights that the last step has left.

        No loss has been computed with those weights yet, so this tells whether they are fit to be
        saved. The result is NaN if any weight is not finite. The run's state does not change.
        """
        memories = self.accumulator.memories
        saved_memories = {name: variable.read_value() for name, variable in memories.items()}
        # A forward pass alone would be less work, but it would have to be compiled.
        batch = self._last_batch
        self.run_micro_batch(self._send(*batch), batch, on_host(np.float32(0)))
        nan_unless_finite = 0 * tf.linalg.global_norm(self.model.weights.flat())
        loss = (self._loss_sum_of_step + nan_unless_finite).numpy()

        for name, variable in memories.items():
            variable.assign(saved_memories[name])
        for total in (self._loss_sum_of_step, *self.optimizer.gradients.flat()):
            total.assign(tf.zeros(total.shape))
        return float(self.backend.sum(np.array([loss]))[0]) / self.backend.size

    def _run_micro_batch(
        self, batch: Any, next_batch: HostBatch, learning_rate: tf.Tensor
    ) -> tuple[Any, tf.Tensor, RowGradients | None]:
        """Stage 1. Also returns `next_batch` and the learning rate, sent to the device."""
        next_on_device = self.accumulator.send(*next_batch)
        learning_rate_on_device = tf.abs(learning_rate)  # Any real operation makes the copy.
        result = self.accumulator.accumulate(batch, self.metrics.loss_scale)
        self._loss_sum_of_step.assign_add(result.mean_loss)
        return next_on_device, learning_rate_on_device, result.ngram_gradients

    def _run_optimizer(self, learning_rate: tf.Tensor, ngram_gradients: list[RowGradients]) -> None:
        """Stages 2 to 4. `ngram_gradients` has an entry for each micro-batch."""
        if self.backend.size > 1:
            gradients = self.optimizer.gradients.flat()
            sums = self.backend.sum_gradients([gradient.value() for gradient in gradients])
            for gradient, total in zip(gradients, sums, strict=True):
                gradient.assign(total, read_value=False)

        # The sums cover all micro-batches of all ranks, and still carry the loss scale.
        micro_batches = self.train_config.batch_chunk * self.backend.size
        gradient_scale = 1 / (micro_batches * self.metrics.loss_scale)
        norm = self.optimizer.apply(learning_rate, gradient_scale)

        if self.ngram_optimizer:
            with tf.control_dependencies([norm]):  # All ranks must exchange in the same order.
                own_rows = [tf.concat(parts, 0) for parts in zip(*ngram_gradients, strict=True)]
                all_rows = RowGradients(*self.backend.all_gather(own_rows))
            is_finite = tf.math.is_finite(norm)
            self.ngram_optimizer.apply(all_rows, learning_rate, gradient_scale, is_finite)
        self._update_metrics(norm)

    @xla_function
    def _update_metrics(self, gradient_norm: tf.Tensor) -> None:
        metrics = self.metrics
        loss = self._loss_sum_of_step / self.train_config.batch_chunk
        self._loss_sum_of_step.assign(0)
        # A skipped step's loss counts too, if only its scaled gradient has overflowed.
        has_loss = tf.math.is_finite(loss)
        metrics.loss_sum.assign_add(tf.where(has_loss, loss, 0.0))
        metrics.loss_count.assign_add(tf.cast(has_loss, tf.float32))
        is_first_loss = has_loss & (metrics.first_loss == 0)
        metrics.first_loss.assign(tf.where(is_first_loss, loss, metrics.first_loss))

        metrics.gradient_norm.assign(gradient_norm)
        was_taken = tf.math.is_finite(gradient_norm)
        metrics.skipped.assign_add(tf.cast(~was_taken, tf.float32))
        metrics.skipped_in_a_row.assign(tf.where(was_taken, 0.0, metrics.skipped_in_a_row + 1))
        metrics.finite_in_a_row.assign(tf.where(was_taken, metrics.finite_in_a_row + 1, 0.0))
        if self.scales_loss:
            metrics.loss_scale.assign(next_loss_scale(metrics.loss_scale, metrics.finite_in_a_row))

    def _trace_functions(self, batch_size: int) -> None:
        """Fixes the shapes of a step's functions, so that none is ever traced a second time."""
        ids = tf.TensorSpec((batch_size, self.context.tgt_len), tf.int32)
        host_specs = HostBatch(ids, ids, tf.TensorSpec(self.accumulator.seeds_shape, tf.int64))
        send = tf.function(self.accumulator.send, autograph=False)
        self._send = send.get_concrete_function(*host_specs)
        device_specs = tf.nest.map_structure(
            tf.TensorSpec.from_tensor, self._send.structured_outputs
        )
        signature = [device_specs, host_specs, tf.TensorSpec(())]
        self.run_micro_batch = tf.function(self._run_micro_batch, signature, autograph=False)
        self.run_optimizer = tf.function(self._run_optimizer, autograph=False)

    def _on_host(self, micro_batches: Sequence[Batch], step: int) -> list[HostBatch]:
        """Pads the micro-batches of `step`, and draws their dropout seeds."""
        generator = np.random.default_rng([self._seed, self.backend.rank, step])
        batches = []
        for ids, labels in micro_batches:
            seeds = generator.integers(2**63, size=self.accumulator.seeds_shape)
            arrays = (
                padded(ids, self.context.tgt_len),
                padded(labels, self.context.tgt_len),
                seeds,
            )
            batches.append(HostBatch(*map(on_host, arrays)))
        return batches


def _metric_variables(loss_scale: float) -> Any:
    """Returns a `Metrics` whose fields are variables on the device."""
    first_values = dict.fromkeys(Metrics._fields, 0.0) | {"loss_scale": loss_scale}
    return Metrics(**{name: tf.Variable(value) for name, value in first_values.items()})
