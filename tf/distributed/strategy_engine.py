"""The engine on tf.distribute: a MultiWorkerMirroredStrategy with one device per worker."""

import contextlib
import os
import signal
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from . import loopback
from .cluster import Placement, Workers
from .interface import ManyRanks

_HOST = "/CPU:0"
_BYTES_PER_PACK = 32 << 20
# The strategy numbers its own groups and instances upward from near zero.
_FIRST_KEY = 1 << 30


class StrategyEngine(ManyRanks):
    name = "tf.distribute"

    def __init__(self, place: Placement, *, fp16_allreduce: bool) -> None:
        super().__init__(place.rank, place.size, fp16_allreduce=fp16_allreduce)
        workers = Workers.from_environment() if place.launcher == "TF_CONFIG" else None
        self._strategy = _join(workers or _slurm_workers(place))
        self._instance_keys: dict[object, int] = {}

    def sum(self, array: np.ndarray) -> np.ndarray:
        return self._sum_on_host(np.asarray(array, np.float64))

    def gather(self, array: np.ndarray) -> np.ndarray:
        return self._on_host(tf.raw_ops.CollectiveGatherV2, np.asarray(array, np.float32)[None])

    def broadcast(self, variables: Sequence[tf.Variable]) -> None:
        for variable in variables:
            mine = variable.numpy()
            variable.assign(self._sum_on_host(mine if self.rank == 0 else np.zeros_like(mine)))

    def _all_reduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return self._strategy.run(
            lambda: tf.distribute.get_replica_context().all_reduce("SUM", tensors)
        )

    def _sum_on_host(self, array: np.ndarray) -> np.ndarray:
        return self._on_host(tf.raw_ops.CollectiveReduceV2, array, merge_op="Add", final_op="Id")

    def _on_host(self, op: Callable[..., tf.Tensor], array: np.ndarray, **more: Any) -> np.ndarray:
        """The strategy's own collectives would go through the GPU."""
        # TensorFlow remembers each instance for good, and an instance has one shape.
        kind = (op, array.shape, array.dtype)
        key = self._instance_keys.setdefault(kind, _FIRST_KEY + len(self._instance_keys))
        with tf.device(_HOST):
            return op(
                input=array,
                group_size=self.size,
                group_key=_FIRST_KEY,
                instance_key=key,
                ordering_token=[],
                **more,
            ).numpy()

    def _is_lost_peer(self, error: tf.errors.OpError) -> bool:
        return "ollective" in error.message or isinstance(error, tf.errors.UnavailableError)

    def _disconnect(self) -> None:
        pass


def _slurm_workers(place: Placement) -> Workers:
    # Jobs that share a node get different ports, below the kernel's ephemeral range.
    first_port = 12000 + int(os.environ["SLURM_JOB_ID"]) % 1000 * 16
    resolver = tf.distribute.cluster_resolver.SlurmClusterResolver(
        port_base=first_port, gpus_per_node=0, gpus_per_task=0, auto_set_gpu=False
    )
    pairs = [address.rsplit(":", 1) for address in resolver.cluster_spec().job_tasks("worker")]
    one_node = place.local_size == place.size
    return Workers(tuple(("localhost" if one_node else h, int(p)) for h, p in pairs), place.rank)


def _join(workers: Workers) -> tf.distribute.Strategy:
    os.environ["TF_CONFIG"] = workers.as_json()
    kinds = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        bytes_per_pack=_BYTES_PER_PACK,
        implementation=kinds.NCCL if tf.config.get_visible_devices("GPU") else kinds.RING,
    )
    private = all(host in ("localhost", "127.0.0.1") for host, _ in workers.addresses)
    _, port = workers.addresses[workers.index]
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with loopback.confine(port) if private else contextlib.nullcontext():
        strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    signal.signal(signal.SIGTERM, on_sigterm)  # TensorFlow takes it for its preemption notices.
    return strategy
