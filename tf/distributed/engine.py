"""What training needs from its ranks, and which engine its launcher calls for."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..config.cluster import ClusterConfig
from ..errors import UserError
from ..runtime import pin_gpu
from .cluster import placement, workers_of
from .supervisor import LOST_PEER

_HOST = "/CPU:0"


class Engine:
    """Every rank must make the same calls in the same order, and gets the same results.

    This one serves one process. Horovod and tf.distribute each replace the last five methods.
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

    def gather(self, array: np.ndarray) -> np.ndarray:
        """Stacks the ranks' arrays, of 32- or 64-bit numbers, on the host: [size, ...]."""
        with tf.device(_HOST):
            return np.asarray(self._all_gather(np.asarray(array)[None]))

    def sum(self, array: np.ndarray) -> np.ndarray:
        """Sums a few numbers over the ranks, on the host, as float64."""
        return self.gather(np.asarray(array, np.float64)).sum(axis=0)

    def broadcast(self, variables: Sequence[tf.Variable]) -> None:
        """Gives `variables` rank 0's values, through the host, so no GPU holds a second copy."""
        for variable in variables if self.size > 1 else ():
            with tf.device(_HOST):
                value = self._broadcast(tf.identity(variable))
            variable.assign(value)

    def broadcast_bytes(self, message: bytes) -> bytes:
        """Returns rank 0's `message`."""
        with tf.device(_HOST):
            length = int(self._broadcast(tf.constant([len(message)], tf.int64)).numpy()[0])
            # TensorFlow's collectives carry no type as narrow as a byte, so eight go together.
            words = np.frombuffer(message[:length].ljust(length // 8 * 8 + 8), np.int64)
            return self._broadcast(tf.constant(words)).numpy().tobytes()[:length]

    def report_lost_peer(self, details: str = "") -> None:
        advice = "To resume from the last checkpoint, run the command again without --restart."
        # To us, a fault in NCCL's set-up looks like a death. Its own words tell them apart.
        if nccl := re.search(r"nccl.*", details, re.IGNORECASE):
            advice = f"{nccl[0]} (NCCL_DEBUG=INFO shows more.)"
        print(f"Error: rank {self.rank} lost contact with another rank. {advice}", file=sys.stderr)

    def is_lost_peer(self, error: tf.errors.OpError) -> bool:
        return False

    def disconnect(self) -> None:
        pass

    def _all_reduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return tensors

    def _all_gather(self, array: np.ndarray) -> Any:
        return array

    def _broadcast(self, tensor: tf.Tensor) -> tf.Tensor:
        return tensor


@contextlib.contextmanager
def joined(config: ClusterConfig) -> Iterator[Engine]:
    """Takes this rank's GPU and joins the run. Enter it before any TensorFlow operation."""
    engine = _connect(config)
    try:
        yield engine
        # Launchers end a run when one rank leaves with a status, so all wait for rank 0's save.
        engine.sum(np.zeros(1))
    except tf.errors.OpError as error:
        if not engine.is_lost_peer(error):
            raise
        engine.report_lost_peer(error.message)
        raise SystemExit(LOST_PEER) from None
    finally:
        engine.disconnect()


def _connect(config: ClusterConfig) -> Engine:
    place = placement()
    pin_gpu(place.local_rank, one_of_many=place.size > 1)
    if place.size == 1:
        return Engine()
    # Under srun, Horovod's ranks find each other through MPI: `srun --mpi=pmix` or pmi2.
    has_mpi = place.launcher == "srun" and {"PMIX_RANK", "PMI_RANK"} & os.environ.keys()
    if place.launcher not in ("horovodrun", "mpirun") and not (has_mpi and config.horovod):
        from .strategy_engine import StrategyEngine

        return StrategyEngine(workers_of(place), config)
    problem = f"{place.launcher} started {place.size} ranks, which need Horovod to train together"
    without = "--nohorovod" if place.launcher == "srun" else f"--ranks, without {place.launcher}"
    if not config.horovod:
        raise UserError(f"{problem}. Drop --nohorovod, or use {without}.")
    try:
        from .horovod_engine import HorovodEngine
    except Exception as error:  # A build for another TensorFlow fails in many ways.
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"{problem}, and it does not load ({reason})."
            f" Run tf/scripts/install_horovod.sh, or use {without}."
        ) from None
    return HorovodEngine(place, config)


def on_first_rank(engine: Engine, work: Callable[[], Any]) -> Any:
    """Runs `work` on rank 0 and returns its result, which must suit JSON, on every rank."""
    message, failure = b"", None
    if engine.rank == 0:
        try:
            message = json.dumps(work()).encode()
        except (UserError, OSError) as error:
            failure = error
    if message := engine.broadcast_bytes(message):
        return json.loads(message)
    raise failure or SystemExit(1)  # Rank 0 shows the error. The other ranks only leave.
