"""What training needs from its ranks, and which backend its launcher calls for."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..system.console import log
from ..system.errors import UserError


class DistributedBackend:
    """Every rank must make the same calls in the same order, and gets the same results.

    This one serves one process. Horovod and tf.distribute each replace the last four methods.
    """

    name = "single process"

    def __init__(self, rank: int = 0, size: int = 1, *, fp16_allreduce: bool = False) -> None:
        self.rank, self.size = rank, size
        self._wire_type = tf.float16 if fp16_allreduce else tf.float32

    def sum_gradients(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Sums dense float32 tensors over the ranks. For use in a tf.function, outside XLA."""
        sums = self._all_reduce([tf.cast(tensor, self._wire_type) for tensor in tensors])
        return [tf.cast(total, tf.float32) for total in sums]

    def stack(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """The ranks' tensors as [size, ...], in a graph. Integers must be below 2**24."""
        if self.size == 1:
            return [x[None] for x in tensors]
        around = [self.rank, self.size - 1 - self.rank]
        own = [tf.pad(tf.cast(x[None], tf.float32), [around, *[[0, 0]] * x.ndim]) for x in tensors]
        return [tf.cast(s, x.dtype) for s, x in zip(self._all_reduce(own), tensors, strict=True)]

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Sums over the ranks, as floats. It runs on the host, so no GPU holds a second copy."""
        array = array.astype(np.result_type(array.dtype, np.float32), copy=False)
        with tf.device("CPU"):
            return (
                self._host_sum(tf.constant(array)).numpy()
                if array.size and self.size > 1
                else array
            )

    def gather(self, array: np.ndarray) -> np.ndarray:
        """The ranks' arrays as [size, ...]."""
        rows = np.zeros((self.size, *array.shape), array.dtype)
        rows[self.rank] = array
        return self.sum(rows)

    def broadcast(self, variables: Sequence[tf.Variable]) -> None:
        """Gives `variables` rank 0's values."""
        for own in variables if self.size > 1 else ():
            own.assign(self.sum(np.where(self.rank, np.float32(0), own.numpy())))

    def report_lost_peer(self, details: str = "") -> None:
        advice = "To resume from the last checkpoint, run the command again without --restart."
        # To us, a fault in NCCL's set-up looks like a death. Its own words tell them apart.
        if nccl := re.search(r"nccl.*", details, re.IGNORECASE):
            advice = f"{nccl[0]} (NCCL_DEBUG=INFO shows more.)"
        log.error(f"Error: rank {self.rank} lost contact with another rank. {advice}")

    def is_lost_peer(self, error: tf.errors.OpError) -> bool:
        return False

    def disconnect(self) -> None:
        pass

    def _all_reduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return tensors

    def _host_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        return tensor


def on_first_rank(backend: DistributedBackend, work: Callable[[], Any]) -> Any:
    """Runs `work` on rank 0 and returns its result, which must suit JSON, on every rank."""
    message, failure = b"", None
    try:
        message = b"" if backend.rank else json.dumps(work()).encode()
    except (UserError, OSError) as error:
        failure = error
    if not (length := int(backend.sum(np.array([len(message)]))[0])):
        raise failure or SystemExit(1)  # Rank 0 shows the error. The other ranks only leave.
    total = backend.sum(np.frombuffer(message.ljust(length, b"\0"), np.uint8))
    return json.loads(total.astype(np.uint8).tobytes())
