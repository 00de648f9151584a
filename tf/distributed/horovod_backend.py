"""The backend on Horovod."""

import os
import sys
import types

from ..system import startup
from ..system.console import log
from ..system.errors import UserError
from .cluster import Placement

startup.start_tensorflow()
if "keras" not in sys.modules:
    # For this one layer Horovod would load Keras, which can take longer than TensorFlow does.
    _unused = types.SimpleNamespace(SyncBatchNormalization=None)
    sys.modules.setdefault("horovod.tensorflow.sync_batch_norm", _unused)  # type: ignore[arg-type]

import horovod.tensorflow as hvd  # noqa: E402
import tensorflow as tf  # noqa: E402

from .backend import DistributedBackend  # noqa: E402

_REBUILD = "Run `pip uninstall horovod`, and then tf/scripts/install_horovod.sh."


def main() -> None:
    """Answers the launcher, which asks in a process of its own since the import may crash."""
    print("Gloo" * bool(hvd.gloo_built()), "NCCL" * bool(hvd.nccl_built()))


class HorovodBackend(DistributedBackend):
    name = "Horovod"

    def __init__(self, place: Placement, *, fp16_allreduce: bool) -> None:
        super().__init__(place.rank, place.size, fp16_allreduce=fp16_allreduce)
        # Ranks often wait over a minute while rank 0 saves or validates. That is not a stall.
        os.environ.setdefault("HOROVOD_STALL_CHECK_TIME_SECONDS", "1800")
        if not startup.has_gpu():  # Polling every millisecond would take a fifth of a core.
            os.environ.setdefault("HOROVOD_CYCLE_TIME", "20")
        elif not hvd.nccl_built():
            log.warning(f"This Horovod was built without NCCL, so it is slow on GPUs. {_REBUILD}")
        hvd.init()
        if (hvd.rank(), hvd.size()) != (place.rank, place.size):
            raise UserError(
                f"{place.launcher} started {place.size} ranks, but Horovod sees {hvd.size()}: it"
                f" was built without MPI, or with another. {_REBUILD}"
            )

    def _all_reduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return hvd.grouped_allreduce(tensors, op=hvd.Sum, name="gradients")

    def _host_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        return hvd.allreduce(tensor, op=hvd.Sum, name="host")

    def is_lost_peer(self, error: tf.errors.OpError) -> bool:
        # Horovod's errors have no code of their own. The message names the op or its source.
        return isinstance(error, tf.errors.UnknownError) and "horovod" in error.message.lower()

    def disconnect(self) -> None:
        hvd.shutdown()
