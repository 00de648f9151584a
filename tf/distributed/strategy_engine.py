"""The engine on tf.distribute: a MultiWorkerMirroredStrategy with one device per worker."""

import contextlib
import os
import socket
import threading
import time

import numpy as np
import psutil
import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy
from tensorflow.python.eager import context

from ..config.cluster import ClusterConfig
from ..console import log
from ..errors import UserError
from .cluster import Workers
from .engine import Engine
from .supervisor import LOST_PEER

_BYTES_PER_PACK = 32 << 20
# The strategy numbers its own groups and instances upward from near zero.
_FIRST_KEY = 1 << 30
_JOIN_SECONDS = 600
_SILENCE_SECONDS = 30


class StrategyEngine(Engine):
    name = "tf.distribute"

    def __init__(self, workers: Workers, config: ClusterConfig) -> None:
        super().__init__(workers.index, len(workers.hosts), fp16_allreduce=config.fp16_allreduce)
        self._strategy = _start_worker(workers, open_ports=config.open_ports)
        self._instance_keys: dict[object, int] = {}
        self._closed = threading.Event()
        _wait_for(workers)
        self._watcher = threading.Thread(target=self._watch_peers, daemon=True)
        self._watcher.start()

    def _all_reduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        def on_replica() -> list[tf.Tensor]:
            placed = [tf.identity(tensor) for tensor in tensors]  # Inputs must name a device.
            return tf.distribute.get_replica_context().all_reduce("SUM", placed)

        return self._strategy.run(on_replica)

    def _all_gather(self, array: np.ndarray) -> tf.Tensor:
        group = self._group("gather", tensor := tf.constant(array))
        return tf.raw_ops.CollectiveGatherV2(input=tensor, ordering_token=[], **group)

    def _broadcast(self, tensor: tf.Tensor) -> tf.Tensor:
        group = self._group("broadcast", tensor)
        if self.rank == 0:
            return tf.raw_ops.CollectiveBcastSendV2(input=tensor, **group)
        return tf.raw_ops.CollectiveBcastRecvV2(shape=tensor.shape, T=tensor.dtype, **group)

    def _group(self, operation: str, tensor: tf.Tensor) -> dict[str, int]:
        """Names a collective on the host. The strategy's own would go through the GPU."""
        # TensorFlow remembers each instance for good, and an instance has one shape.
        kind = (operation, tuple(tensor.shape), tensor.dtype)
        key = self._instance_keys.setdefault(kind, _FIRST_KEY + len(self._instance_keys))
        return {"group_size": self.size, "group_key": _FIRST_KEY, "instance_key": key}

    def is_lost_peer(self, error: tf.errors.OpError) -> bool:
        return isinstance(error, tf.errors.UnavailableError) or not self._peers_answer()

    def disconnect(self) -> None:
        self._closed.set()
        self._watcher.join()

    def _watch_peers(self) -> None:
        """A collective would wait for ever on a host that has gone silent."""
        while not self._closed.wait(2):
            # The peer may have finished a moment before us, or the main thread may yet notice.
            if not self._peers_answer() and not self._closed.wait(5):
                self.report_lost_peer()
                os._exit(LOST_PEER)

    def _peers_answer(self) -> bool:
        """Rank 0 watches the others, and they watch it."""
        peers = range(1, self.size) if self.rank == 0 else [0]
        return all(_answers(peer, _SILENCE_SECONDS) for peer in peers)


def _start_worker(workers: Workers, *, open_ports: bool) -> tf.distribute.Strategy:
    hosts = set(workers.hosts)
    if one_host := hosts <= {"localhost", "127.0.0.1"}:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # Or it listens on the outside address.
    _, port = workers.addresses[workers.index]
    os.environ["TF_CONFIG"] = workers.as_json()
    os.environ.setdefault("no_grpc_proxy", ",".join(hosts))  # gRPC would obey http_proxy.
    # Either of TensorFlow's ways to watch the peers makes the constructor wait for them, with its
    # port open and deaf to signals. Neither has a public switch.
    context.context().configure_coordination_service(service_type="")
    collective_all_reduce_strategy.CollectiveAllReduceExtended._enable_check_health = False

    kinds = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        bytes_per_pack=_BYTES_PER_PACK,
        implementation=kinds.NCCL if tf.config.get_visible_devices("GPU") else kinds.RING,
    )
    try:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    except tf.errors.UnknownError:
        raise UserError(f"Cannot listen on port {port}. Name a free one in TF_CONFIG.") from None
    if one_host and not (_confine_to_loopback(port) or open_ports):
        raise UserError(
            "tf.distribute listens on every network interface, without authentication, and this"
            " system does not let us close its ports. Install Horovod with"
            " tf/scripts/install_horovod.sh, or on a network that you trust add --open_ports."
        )
    return strategy


def _confine_to_loopback(port: int) -> bool:
    """Closes this process's listener on `port` to other machines. Returns whether it could."""
    confined = False
    with contextlib.suppress(AttributeError, OSError, psutil.Error):  # It takes Linux 5.7, or root.
        for found in psutil.Process().net_connections("tcp"):
            if found.status == psutil.CONN_LISTEN and found.laddr.port == port:
                with socket.fromfd(found.fd, found.family, found.type) as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                confined = True
    return confined


def _wait_for(workers: Workers) -> None:
    started = time.monotonic()
    for rank, (host, port) in enumerate(workers.addresses):
        announced = False
        while not _answers(rank, 2):
            waited = time.monotonic() - started
            if waited > _JOIN_SECONDS:
                raise UserError(
                    f"Rank {rank} did not answer at {host}:{port} within {_JOIN_SECONDS} s. Start"
                    " the run on every host in TF_CONFIG, and let their firewalls pass its ports."
                )
            if waited > 10 and not announced:
                log.warning("Waiting for rank %d at %s:%d.", rank, host, port)
                announced = True
            time.sleep(0.2)


def _answers(rank: int, seconds: int) -> bool:
    """TensorFlow's server replies from threads of its own, however busy the rank is."""
    try:
        context.context().check_collective_ops_peer_health(
            f"/job:worker/replica:0/task:{rank}", timeout_in_ms=seconds * 1000
        )
    except tf.errors.OpError:
        return False
    return True
