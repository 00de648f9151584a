"""Joins a run's other ranks, through the backend that its launcher calls for."""

import contextlib
import os
from collections.abc import Iterator

import tensorflow as tf

from ..config.training_options import ClusterConfig
from ..system import exit_status
from ..system.errors import UserError, cause_of
from ..system.startup import pin_gpu
from .backend import DistributedBackend
from .cluster import Placement, placement, with_slurm_addresses


@contextlib.contextmanager
def join_ranks(config: ClusterConfig) -> Iterator[DistributedBackend]:
    """Takes this rank's GPU and yields its backend. Enter this before any TensorFlow operation."""
    place = placement()
    pin_gpu(place.local_rank, one_of_many=place.size > 1)
    backend = _connect(place, config)
    try:
        yield backend
        # A launcher may kill all ranks as soon as one exits, so all wait until rank 0 has saved.
        backend.barrier()
    except tf.errors.OpError as error:
        if not backend.is_lost_contact(error):
            raise
        backend.report_lost_contact(error.message)
        raise SystemExit(exit_status.LOST_CONTACT) from None
    finally:
        backend.disconnect()


def _connect(place: Placement, config: ClusterConfig) -> DistributedBackend:
    if place.size == 1:
        return DistributedBackend()
    if place.launcher == "TF_CONFIG":
        return _connect_tf_distribute(place, config)
    # Under srun, Horovod's ranks can find each other only through MPI, as with `--mpi=pmix`.
    has_mpi = "PMIX_RANK" in os.environ or "PMI_RANK" in os.environ
    if place.launcher == "srun" and not (has_mpi and config.horovod):
        return _connect_tf_distribute(with_slurm_addresses(place), config)
    return _connect_horovod(place, config)


def _connect_tf_distribute(place: Placement, config: ClusterConfig) -> DistributedBackend:
    from .strategy_backend import StrategyBackend

    return StrategyBackend(
        place, fp16_allreduce=config.fp16_allreduce, open_ports=config.open_ports
    )


def _connect_horovod(place: Placement, config: ClusterConfig) -> DistributedBackend:
    problem = f"{place.launcher} started {place.size} ranks, which need Horovod to train together"
    if place.launcher == "srun":
        alternative = "use --nohorovod"
    else:
        alternative = f"use --ranks, without {place.launcher}"
    if not config.horovod:
        raise UserError(f"{problem}. Leave --nohorovod out, or {alternative}.")
    try:
        from .horovod_backend import HorovodBackend
    except Exception as error:  # A build for another TensorFlow fails in many ways.
        raise UserError(
            f"{problem}, but Horovod does not load ({cause_of(error)})."
            f" Run tf/scripts/install_horovod.sh, or {alternative}."
        ) from None
    return HorovodBackend(place, fp16_allreduce=config.fp16_allreduce)
