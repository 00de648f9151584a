"""The collective operations through which the ranks of a run communicate."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..system import exit_status
from ..system.console import log
from ..system.errors import UserError


class DistributedBackend:
    """Connects rank number `rank` to the others, of which there are `size` with this one.

    Every rank must make the same calls in the same order, with the same shapes, and every rank
    gets the same results. `sum_gradients` and `all_gather` work on tensors inside a tf.function.
    `sum`, `gather` and `broadcast` work on the host, between steps.

    This class is also the backend of a single process. HorovodBackend and StrategyBackend override
    the methods from `is_lost_contact` on.
    """

    name = "single process"

    def __init__(self, rank: int = 0, size: int = 1, *, fp16_allreduce: bool = False) -> None:
        self.rank = rank
        self.size = size
        self._gradient_type = tf.float16 if fp16_allreduce else tf.float32

    def sum_gradients(self, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns each dense float32 gradient summed over the ranks, by one all-reduce.

        Call this inside a tf.function but outside XLA, which cannot compile the collective ops.
        """
        sent = [tf.cast(gradient, self._gradient_type) for gradient in gradients]
        return [tf.cast(total, tf.float32) for total in self._all_reduce(sent)]

    def all_gather(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns each tensor of shape [...] as [size, ...], with the values of all ranks.

        The order of the ranks is the same on every rank and for every tensor. It may not be that of
        their numbers, because sorting them would take a second copy of the result.

        Call this inside a tf.function but outside XLA. NCCL hangs if ranks start their collectives
        in different orders, so make it depend on the result of any collective that precedes it.
        """
        if self.size == 1:
            return [tensor[None] for tensor in tensors]
        results: list[tf.Tensor] = []
        for index, tensor in enumerate(tensors):
            # Both backends carry these two types, on the CPU and on GPUs.
            sent = tf.cast(tensor[None], tf.int64 if tensor.dtype.is_integer else tf.float32)
            with tf.control_dependencies(results[-1:]):
                gathered = self._all_gather(sent, index)
            gathered = tf.ensure_shape(gathered, [self.size, *tensor.shape])
            results.append(tf.cast(gathered, tensor.dtype))
        return results

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Returns `array` summed over the ranks, as floats."""
        array = _as_floats(array)
        if self.size == 1 or array.size == 0:
            return array
        with tf.device("CPU"):  # The array may be large, and the GPU's memory is scarce.
            return self._all_reduce_on_host(tf.constant(array)).numpy()

    def gather(self, array: np.ndarray) -> np.ndarray:
        """Returns `array` of shape [...] as [size, ...], with rank r's values at index r."""
        if self.size == 1 or array.size == 0:
            return np.stack([array] * self.size)
        with tf.device("CPU"):
            gathered = self._all_gather_on_host(tf.constant(_as_floats(array)[None]))
        return gathered.numpy().astype(array.dtype, copy=False)

    def broadcast(self, variables: Sequence[tf.Variable]) -> None:
        """Gives `variables` the values that they have on rank 0."""
        if self.size == 1:
            return
        for variable in variables:
            own = np.asarray(variable.numpy())
            variable.assign(self._from_first_rank(own))

    def broadcast_bytes(self, message: bytes) -> bytes:
        """Returns the `message` of rank 0. Those of the other ranks are ignored."""
        [length] = self._from_first_rank(np.array([len(message)]))
        data = np.frombuffer(message, np.uint8) if self.rank == 0 else np.zeros(length, np.uint8)
        return self._from_first_rank(data).tobytes()

    def barrier(self) -> None:
        """Waits until all ranks have come this far."""
        self.sum(np.zeros(1))

    def report_lost_contact(self, details: str = "") -> None:
        """Logs that another rank has gone. `details` is the backend's own message."""
        advice = "To resume from the last checkpoint, run the command again without --restart."
        # A fault in NCCL's set-up looks like a dead rank. Only NCCL's message tells them apart.
        nccl_message = re.search(r"nccl.*", details, re.IGNORECASE)
        if nccl_message:
            advice = f"{nccl_message[0]} (NCCL_DEBUG=INFO shows more.)"
        log.error(f"Error: rank {self.rank} lost contact with another rank. {advice}")

    def _from_first_rank(self, array: np.ndarray) -> np.ndarray:
        """Returns rank 0's `array`, as a sum to which the other ranks contribute zeros."""
        contribution = array if self.rank == 0 else np.zeros_like(array)
        return self.sum(contribution).astype(array.dtype, copy=False)

    def is_lost_contact(self, error: tf.errors.OpError) -> bool:
        """Returns whether `error` means that another rank has died or cannot be reached."""
        return False

    def disconnect(self) -> None:
        """Leaves the run."""

    def _all_reduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Sums each tensor over the ranks, on the training device."""
        return tensors

    def _all_gather(self, tensor: tf.Tensor, index: int) -> tf.Tensor:
        """Concatenates the ranks' tensors on the training device. `index` tells calls apart."""
        return tensor

    def _all_reduce_on_host(self, tensor: tf.Tensor) -> tf.Tensor:
        """Sums a tensor over the ranks, eagerly and on the CPU."""
        return tensor

    def _all_gather_on_host(self, tensor: tf.Tensor) -> tf.Tensor:
        """Concatenates the ranks' tensors in the order of their numbers, eagerly and on the CPU."""
        return tensor


def on_first_rank(backend: DistributedBackend, work: Callable[[], Any]) -> Any:
    """Runs `work` on rank 0 only, and returns its result on every rank. It travels as JSON.

    If `work` fails with a UserError or an OSError, rank 0 raises that error and the others exit.
    """
    if backend.rank != 0:
        message = backend.broadcast_bytes(b"")
        if not message:
            raise SystemExit(exit_status.FAILURE)
        return json.loads(message)
    try:
        message = json.dumps(work()).encode()
    except (UserError, OSError):
        backend.broadcast_bytes(b"")  # JSON is never empty, so this tells the others to exit.
        raise
    return json.loads(backend.broadcast_bytes(message))


def _as_floats(array: np.ndarray) -> np.ndarray:
    """Returns `array` as float32, or as float64 if it has that type or one of wide integers."""
    return array.astype(np.result_type(array.dtype, np.float32), copy=False)
