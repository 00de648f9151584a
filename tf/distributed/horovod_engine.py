"""The engine on Horovod. No other module imports it."""

import os
from collections.abc import Sequence

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf

from ..errors import UserError
from .cluster import Placement
from .interface import ManyRanks

_HOST = "/CPU:0"


class HorovodEngine(ManyRanks):
    name = "Horovod"

    def __init__(self, place: Placement, *, fp16_allreduce: bool) -> None:
        super().__init__(place.rank, place.size, fp16_allreduce=fp16_allreduce)
        if place.launcher != "horovodrun" and not hvd.mpi_built():
            raise UserError(
                f"{place.launcher} needs a Horovod built with MPI. Use horovodrun, or install MPI,"
                " `pip uninstall horovod` and run tf/scripts/install_horovod.sh."
            )
        # Ranks often wait over a minute while rank 0 saves or validates. That is not a stall.
        os.environ.setdefault("HOROVOD_STALL_CHECK_TIME_SECONDS", "1800")
        if not tf.config.get_visible_devices("GPU"):
            # Horovod polls its ranks every millisecond, which takes a fifth of a core.
            os.environ.setdefault("HOROVOD_CYCLE_TIME", "20")
        hvd.init()
        if (hvd.rank(), hvd.size()) != (place.rank, place.size):
            raise UserError(
                f"{place.launcher} started {place.size} ranks, but Horovod sees {hvd.size()}:"
                " it was built with another MPI. `pip uninstall horovod` and run"
                " tf/scripts/install_horovod.sh."
            )

    def sum(self, array: np.ndarray) -> np.ndarray:
        with tf.device(_HOST):
            values = tf.constant(array, tf.float64)
            return hvd.allreduce(values, device_dense=_HOST, op=hvd.Sum, name="sum").numpy()

    def gather(self, array: np.ndarray) -> np.ndarray:
        with tf.device(_HOST):
            return hvd.allgather(tf.constant(array[None], tf.float32), name="gather").numpy()

    def broadcast(self, variables: Sequence[tf.Variable]) -> None:
        # One at a time and through the host, so that the GPU never holds a second copy.
        for index, variable in enumerate(variables):
            with tf.device(_HOST):
                value = hvd.broadcast(tf.identity(variable), 0, name=f"broadcast_{index}")
            variable.assign(value)

    def _all_reduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return hvd.grouped_allreduce(tensors, op=hvd.Sum, name="gradients")

    def _is_lost_peer(self, error: tf.errors.OpError) -> bool:
        # Horovod's errors have no code of their own. The message names the op or its source.
        return isinstance(error, tf.errors.UnknownError) and "horovod" in error.message.lower()

    def _disconnect(self) -> None:
        hvd.shutdown()
