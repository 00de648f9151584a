"""The collective operations on Horovod."""

import os
import sys
import types

from ..system import startup
from ..system.console import log
from ..system.errors import UserError
from .cluster import Placement

# Horovod imports TensorFlow, which must be set up first.
startup.start_tensorflow()
# Horovod would also import Keras, which can take longer than TensorFlow, for a layer that is not
# used here. A placeholder for that layer's module prevents it.
if "keras" not in sys.modules:
    _placeholder = types.ModuleType("horovod.tensorflow.sync_batch_norm")
    vars(_placeholder)["SyncBatchNormalization"] = None
    sys.modules.setdefault(_placeholder.__name__, _placeholder)

import horovod.tensorflow as hvd  # noqa: E402
import tensorflow as tf  # noqa: E402

from .backend import DistributedBackend  # noqa: E402

_REBUILD = "Run `pip uninstall horovod`, and then tf/scripts/install_horovod.sh."


class HorovodBackend(DistributedBackend):
    """Horovod matches the ranks' operations by name, and carries them over NCCL, Gloo or MPI."""

    name = "Horovod"

    def __init__(self, place: Placement, *, fp16_allreduce: bool) -> None:
        super().__init__(place.rank, place.size, fp16_allreduce=fp16_allreduce)
        # Ranks often wait over a minute while rank 0 saves or validates. That is not a stall.
        os.environ.setdefault("HOROVOD_STALL_CHECK_TIME_SECONDS", "1800")
        if not startup.has_gpu():
            # Horovod polls every millisecond by default, which takes a fifth of a core.
            os.environ.setdefault("HOROVOD_CYCLE_TIME", "20")
        elif not hvd.nccl_built():
            log.warning(f"This Horovod was built without NCCL, so it is slow on GPUs. {_REBUILD}")
        hvd.init()
        if hvd.rank() != place.rank or hvd.size() != place.size:
            raise UserError(
                f"{place.launcher} started {place.size} ranks, but Horovod sees {hvd.size()}: it"
                f" was built without MPI, or with another MPI. {_REBUILD}"
            )

    def is_lost_contact(self, error: tf.errors.OpError) -> bool:
        # Horovod's errors have no code of their own, but their messages name it.
        return isinstance(error, tf.errors.UnknownError) and "horovod" in error.message.lower()

    def disconnect(self) -> None:
        hvd.shutdown()

    def _all_reduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return hvd.grouped_allreduce(tensors, op=hvd.Sum, name="gradients")

    def _all_gather(self, tensor: tf.Tensor, index: int) -> tf.Tensor:
        return hvd.allgather(tensor, name=f"gathered_{index}")

    def _all_reduce_on_host(self, tensor: tf.Tensor) -> tf.Tensor:
        return hvd.allreduce(tensor, op=hvd.Sum, name="summed_on_host")

    def _all_gather_on_host(self, tensor: tf.Tensor) -> tf.Tensor:
        return hvd.allgather(tensor, name="gathered_on_host")


def main() -> None:
    """Prints the libraries that Horovod was built with, for `launch.py`."""
    if hvd.gloo_built():
        print("Gloo")
    if hvd.nccl_built():
        print("NCCL")
