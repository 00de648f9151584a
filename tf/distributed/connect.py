"""Joins a run's other ranks, through the backend that its launcher calls for."""

import contextlib
import os
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from ..config.training_options import ClusterConfig
from ..system.errors import UserError
from ..system.startup import pin_gpu
from .backend import DistributedBackend
from .cluster import placement, with_slurms_addresses
from .supervisor import LOST_PEER


@contextlib.contextmanager
def join_ranks(config: ClusterConfig) -> Iterator[DistributedBackend]:
    """Takes this rank's GPU and joins the run. Enter it before any TensorFlow operation."""
    backend = _connect(config)
    try:
        yield backend
        # Launchers end a run when one rank leaves with a status, so all wait for rank 0's save.
        backend.sum(np.zeros(1))
    except tf.errors.OpError as error:
        if not backend.is_lost_peer(error):
            raise
        backend.report_lost_peer(error.message)
        raise SystemExit(LOST_PEER) from None
    finally:
        backend.disconnect()


def _connect(config: ClusterConfig) -> DistributedBackend:
    place, fp16 = placement(), config.fp16_allreduce
    pin_gpu(place.local_rank, one_of_many=place.size > 1)
    if place.size == 1:
        return DistributedBackend()
    # Under srun, Horovod's ranks find each other through MPI: `srun --mpi=pmix` or pmi2.
    srun, mpi = place.launcher == "srun", {"PMIX_RANK", "PMI_RANK"} & os.environ.keys()
    if place.addresses or (srun and not (mpi and config.horovod)):
        from .strategy_backend import StrategyBackend

        place = with_slurms_addresses(place) if srun else place
        return StrategyBackend(place, fp16_allreduce=fp16, open_ports=config.open_ports)
    problem = f"{place.launcher} started {place.size} ranks, which need Horovod to train together"
    other = "use --nohorovod" if srun else f"use --ranks, without {place.launcher}"
    if not config.horovod:
        raise UserError(f"{problem}. Drop --nohorovod, or {other}.")
    try:
        from .horovod_backend import HorovodBackend
    except Exception as error:  # A build for another TensorFlow fails in many ways.
        fix = f"Run tf/scripts/install_horovod.sh, or {other}."
        raise UserError(f"{problem}, and it does not load ({str(error)[:200]}). {fix}") from None
    return HorovodBackend(place, fp16_allreduce=fp16)
