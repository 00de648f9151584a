"""One update: the gradients of its chunks, one all-reduce, one step of the optimizer.

Nothing here waits for the device. Whether an update is finite is decided on it, and the figures for
the log add up on it until `read_metrics` fetches them. A copy to a GPU waits for all the work
before it, so each chunk's ids travel while the chunk before them is launched.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..config.command_settings import RunSettings
from ..config.training_options import OptimizerConfig, Stretch
from ..data_utils import Batch
from ..distributed.backend import DistributedBackend
from ..inference.runner import padded
from ..lamb import Optimizer, RowOptimizer, learning_rate
from ..model import Forward, TransformerXL
from ..nn.kernels import compiled
from ..nn.ngrams import Rows
from ..nn.specs import NGRAM_TABLE
from ..nn.transfer import on_host
from ..system.host import return_free_heap
from .gradients import Backward, SharedBackward

DOUBLE_SCALE_AFTER = 2000  # Finite updates in a row.


@dataclasses.dataclass
class Progress:
    """Where a run stands. With the seed, `step` is also its random state."""

    length: int  # The step at which it is finished.
    step: int = 0
    position: int = 0  # Batches read, over all passes.
    best_step: int = 0
    best_loss: float = math.inf
    since_best: int = 0  # Validations in a row that were not the best.


class Metrics(NamedTuple):
    """Over all ranks. `loss_sum` and `losses` cover the finite updates since the last log line."""

    loss_sum: float
    losses: float
    first_loss: float
    gradient_norm: float
    loss_scale: float
    skipped: float
    skipped_in_a_row: float
    finite_in_a_row: float

    @property
    def loss(self) -> float:
        return self.loss_sum / self.losses if self.losses else math.nan


class Trainer:
    def __init__(
        self, model: TransformerXL, settings: RunSettings, backend: DistributedBackend
    ) -> None:
        self.model, self.settings, self.backend = model, settings, backend
        self.progress = Progress(settings.train.train_steps)
        self.stretch: Stretch | None = None
        self.optimizer = Optimizer(model.weights, settings.optimizer, model.working)
        streams, context = settings.train.streams // backend.size, settings.context
        self.forward = Forward(model, context, settings.dropout, recompute=settings.train.recompute)
        job, shares = (self.forward, self.optimizer.gradients, streams), model.execution.shares
        self.backward = SharedBackward(*job, shares) if shares else Backward(*job)
        tables = model.weights.held.get(NGRAM_TABLE)
        self.row_optimizer = RowOptimizer(tables[0], settings.optimizer) if tables else None
        self.optimizer_state = {"optimizer_updates": self.optimizer.updates}  # Beside its slots.
        if self.row_optimizer:
            self.optimizer_state["ngram_squares"] = self.row_optimizer.squares
        self.scales_loss = model.execution.dtype == "float16"
        # The same fields, as variables on the device.
        start = dict.fromkeys(Metrics._fields, 0.0) | {"loss_scale": 1.0}
        if self.scales_loss:
            start["loss_scale"] = _first_loss_scale(streams * context.tgt_len)
        self.metrics: Any = Metrics(*map(tf.Variable, start.values()))
        self._chunk_losses = tf.Variable(0.0)
        self._last_chunk: list[tf.Tensor] = []
        self._sent: Any = None
        ids = tf.TensorSpec((streams, context.tgt_len), tf.int32)
        host = [ids, ids, tf.TensorSpec(self.backward.seeds_shape, tf.int64)]
        self._send = tf.function(self.backward.send, autograph=False).get_concrete_function(*host)
        sent = tf.nest.map_structure(tf.TensorSpec.from_tensor, self._send.structured_outputs)
        signature = [sent, host, tf.TensorSpec(())]
        self.run_chunk = tf.function(self._run_chunk, input_signature=signature, autograph=False)
        self.run_update = tf.function(self._run_update, autograph=False)

    @property
    def learning_rate(self) -> float:
        return rate_at(self.settings.optimizer, self.progress, self.stretch)

    def update(self, chunks: Sequence[Batch], upcoming: Batch) -> None:
        """`upcoming` is the first chunk of the next update."""
        step = self.progress.step
        inputs = self._on_host(chunks, step) + self._on_host([upcoming], step + 1)
        if compiles := self._sent is None:
            self.model.working.follow(self.model.weights)  # They may have been loaded since.
            self._sent = self._send(*inputs[0])
        [rate] = on_host(np.float32(self.learning_rate))
        rows = []
        for following in inputs[1:]:
            self._sent, sent_rate, own = self.run_chunk(self._sent, following, rate)
            rows.append(own)
            if compiles:
                return_free_heap()
        if self.row_optimizer:
            self.row_optimizer.decay(step, self.learning_rate)
        self.run_update(sent_rate, rows)
        if compiles:
            return_free_heap()
        self._last_chunk = inputs[-2]
        self.progress.step += 1
        self.progress.position += len(chunks)

    def _on_host(self, chunks: Sequence[Batch], step: int) -> list[list[tf.Tensor]]:
        """Each chunk's ids, labels and seeds."""
        random = np.random.default_rng([self.settings.init.seed, self.backend.rank, step])
        length, shape = self.settings.context.tgt_len, self.backward.seeds_shape
        return [
            on_host(*(padded(ids, length) for ids in chunk), random.integers(2**63, size=shape))
            for chunk in chunks
        ]

    def trial_loss(self) -> float:
        """The last chunk's loss under the weights as they are now, which no loss has seen yet.

        It is not finite if any weight is not. Every rank must call this together. It leaves no
        trace. A forward pass alone would be less work, but would have to be compiled.
        """
        state = {name: variable.read_value() for name, variable in self.backward.state.items()}
        self.run_chunk(self._send(*self._last_chunk), self._last_chunk, *on_host(np.float32(0)))
        loss = (self._chunk_losses + 0 * tf.linalg.global_norm(self.model.weights.parts)).numpy()
        for name, variable in self.backward.state.items():
            variable.assign(state[name])
        for total in (self._chunk_losses, *self.optimizer.gradients.parts):
            total.assign(tf.zeros(total.shape))
        return float(self.backend.sum(np.array([loss]))[0]) / self.backend.size

    def read_metrics(self, *, reset: bool = False) -> Metrics:
        """Every rank must call this together."""
        own = tf.stack(self.metrics).numpy().astype(np.float64)
        if reset:
            self.metrics.loss_sum.assign(0)
            self.metrics.losses.assign(0)
        return Metrics(*(self.backend.sum(own) / self.backend.size).tolist())

    def _run_chunk(
        self, segment: Any, following: list[tf.Tensor], rate: tf.Tensor
    ) -> tuple[Any, tf.Tensor, Rows | None]:
        """Also brings the following chunk and the rate to the device."""
        sent = self.backward.send(*following), tf.abs(rate)
        outcome = self.backward(segment, self.metrics.loss_scale)
        self._chunk_losses.assign_add(outcome.mean)
        return *sent, outcome.rows

    def _run_update(self, rate: tf.Tensor, rows: list[Rows]) -> None:
        if self.backend.size > 1:
            gradients = self.optimizer.gradients.parts
            summed = self.backend.sum_gradients([gradient.value() for gradient in gradients])
            for gradient, value in zip(gradients, summed, strict=True):
                gradient.assign(value, read_value=False)
        scale = 1 / (self.settings.train.batch_chunk * self.backend.size * self.metrics.loss_scale)
        norm = self.optimizer.apply(rate, scale)
        if self.row_optimizer:
            with tf.control_dependencies([norm]):  # All ranks exchange in one order.
                read = [tf.concat(parts, 0) for parts in zip(*rows, strict=True)]
                self.row_optimizer.apply(Rows(*self.backend.stack(read)), rate, scale, norm)
        self._record(norm)

    @compiled
    def _record(self, norm: tf.Tensor) -> None:
        m, finite = self.metrics, tf.math.is_finite(norm)
        loss = self._chunk_losses / self.settings.train.batch_chunk
        self._chunk_losses.assign(0)
        counts = tf.math.is_finite(loss)  # It may be, when only the scaled gradient overflows.
        m.loss_sum.assign_add(tf.where(counts, loss, 0.0))
        m.losses.assign_add(tf.cast(counts, tf.float32))
        m.first_loss.assign(tf.where(counts & (m.first_loss == 0), loss, m.first_loss))
        m.gradient_norm.assign(norm)
        m.skipped.assign_add(tf.cast(~finite, tf.float32))
        m.skipped_in_a_row.assign(tf.where(finite, 0.0, m.skipped_in_a_row + 1))
        calm = m.finite_in_a_row.assign(tf.where(finite, m.finite_in_a_row + 1, 0.0))
        if self.scales_loss:
            factor = tf.where(finite, tf.where(calm % DOUBLE_SCALE_AFTER == 0, 2.0, 1.0), 0.5)
            m.loss_scale.assign(tf.maximum(m.loss_scale * factor, 1.0))


def rate_at(config: OptimizerConfig, progress: Progress, stretch: Stretch | None) -> float:
    """A `stretch` has a schedule of its own, which starts from the rate that the run had."""
    if stretch is None:
        return learning_rate(config, progress.step, progress.length)
    step, warm_up = max(0, progress.step - stretch.start), stretch.warmup_steps
    own = dataclasses.replace(config, warmup_steps=warm_up)
    fading = stretch.first_rate * (1 - step / warm_up) if step < warm_up else 0.0
    return stretch.peak * learning_rate(own, step, progress.length - stretch.start) + fading


def _first_loss_scale(tokens: int) -> float:
    """Each of a rank's tokens carries its share of the scale, so very few would overflow."""
    return 2.0 ** min(15, 8 + tokens.bit_length())
