"""The engine on Horovod."""

import os
import sys
import types

from .. import runtime
from ..config.cluster import ClusterConfig
from ..console import log
from ..errors import UserError
from .cluster import Placement

runtime.start_tensorflow()
if "keras" not in sys.modules:
    # For this one layer Horovod would load Keras, which can take longer than TensorFlow does.
    _unused = types.ModuleType("horovod.tensorflow.sync_batch_norm")
    vars(_unused)["SyncBatchNormalization"] = None
    sys.modules.setdefault(_unused.__name__, _unused)

import horovod.tensorflow as hvd  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

from .engine import Engine  # noqa: E402


def main() -> None:
    """Answers the launcher, which asks in a process of its own since the import may crash."""
    print("Gloo" * bool(hvd.gloo_built()), "NCCL" * bool(hvd.nccl_built()))


class HorovodEngine(Engine):
    name = "Horovod"

    def __init__(self, place: Placement, config: ClusterConfig) -> None:
        super().__init__(place.rank, place.size, fp16_allreduce=config.fp16_allreduce)
        if place.launcher != "horovodrun" and not hvd.mpi_built():
            raise UserError(
                f"{place.launcher} needs a Horovod built with MPI. Use horovodrun, or install MPI"
                " and run tf/scripts/install_horovod.sh."
            )
        # Ranks often wait over a minute while rank 0 saves or validates. That is not a stall.
        os.environ.setdefault("HOROVOD_STALL_CHECK_TIME_SECONDS", "1800")
        if not tf.config.get_visible_devices("GPU"):
            # Horovod polls its ranks every millisecond, which takes a fifth of a core.
            os.environ.setdefault("HOROVOD_CYCLE_TIME", "20")
        elif not hvd.nccl_built():
            log.warning(
                "This Horovod was built without NCCL, so gradients may travel through the host,"
                " which is slow. Rebuild it with tf/scripts/install_horovod.sh, or use --ranks or"
                f" TF_CONFIG in place of {place.launcher}."
            )
        hvd.init()
        if (hvd.rank(), hvd.size()) != (place.rank, place.size):
            raise UserError(
                f"{place.launcher} started {place.size} ranks, but Horovod sees {hvd.size()}:"
                " it was built with another MPI. `pip uninstall horovod` and run"
                " tf/scripts/install_horovod.sh."
            )

    def _all_gather(self, array: np.ndarray) -> tf.Tensor:
        return hvd.allgather(tf.constant(array), name="gather")

    def _broadcast(self, tensor: tf.Tensor) -> tf.Tensor:
        return hvd.broadcast(tensor, 0, name="broadcast")

    def _all_reduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return hvd.grouped_allreduce(tensors, op=hvd.Sum, name="gradients")

    def is_lost_peer(self, error: tf.errors.OpError) -> bool:
        # Horovod's errors have no code of their own. The message names the op or its source.
        return isinstance(error, tf.errors.UnknownError) and "horovod" in error.message.lower()

    def disconnect(self) -> None:
        hvd.shutdown()
