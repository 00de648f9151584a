"""The backend on tf.distribute: a MultiWorkerMirroredStrategy with one device per worker."""

import contextlib
import os
import socket
import threading
import time

import psutil
import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager.context import context

from ..system.console import log
from ..system.errors import UserError
from ..system.startup import has_gpu
from .backend import DistributedBackend
from .cluster import Placement, tf_config
from .supervisor import LOST_PEER

_FIRST_KEY = 1 << 30  # The strategy numbers its own groups and instances upward from near zero.
_JOIN_SECONDS, _SILENCE_SECONDS = 600, 30


class StrategyBackend(DistributedBackend):
    name = "tf.distribute"

    def __init__(self, place: Placement, *, fp16_allreduce: bool, open_ports: bool) -> None:
        super().__init__(place.rank, place.size, fp16_allreduce=fp16_allreduce)
        self._strategy = _start_worker(place, open_ports=open_ports)
        self._keys: dict[object, int] = {}
        self._closed, deadline = threading.Event(), time.monotonic() + _JOIN_SECONDS
        for rank, (host, port) in enumerate(place.addresses):
            while not _answers(rank, 2):
                if time.monotonic() > deadline:
                    fix = "Start the run on every host, and let their firewalls pass its ports."
                    raise UserError(f"Rank {rank} does not answer at {host}:{port}. {fix}")
                time.sleep(0.2)
        self._watcher = threading.Thread(target=self._watch_peers, daemon=True)
        self._watcher.start()

    def _all_reduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        def on_replica() -> list[tf.Tensor]:
            placed = [tf.identity(tensor) for tensor in tensors]  # Inputs must name a device.
            return tf.distribute.get_replica_context().all_reduce("SUM", placed)

        return self._strategy.run(on_replica)

    def _host_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        """The strategy's own would go through the GPU."""
        # TensorFlow remembers each instance for good, and an instance has one shape.
        key = self._keys.setdefault((*tensor.shape, tensor.dtype), _FIRST_KEY + len(self._keys))
        group = {"group_size": self.size, "group_key": _FIRST_KEY, "instance_key": key}
        add = {"merge_op": "Add", "final_op": "Id", "ordering_token": []}
        return tf.raw_ops.CollectiveReduceV2(input=tensor, **group, **add)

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
        peers = range(1, self.size) if self.rank == 0 else [0]
        return all(_answers(peer, _SILENCE_SECONDS) for peer in peers)


def _start_worker(place: Placement, *, open_ports: bool) -> tf.distribute.Strategy:
    hosts, (_, port) = {host for host, _ in place.addresses}, place.addresses[place.rank]
    if one_host := hosts <= {"localhost", "127.0.0.1"}:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # Or it listens on the outside address.
    else:
        log.info(f"Waiting up to {_JOIN_SECONDS} s for the ranks on {', '.join(sorted(hosts))}")
    os.environ |= tf_config(place.addresses, place.rank)
    os.environ.setdefault("no_grpc_proxy", ",".join(hosts))  # gRPC would obey http_proxy.
    # Either of TensorFlow's ways to watch the peers makes the constructor wait for them, with its
    # port open and deaf to signals. Neither has a public switch.
    context().configure_coordination_service(service_type="")
    CollectiveAllReduceExtended._enable_check_health = False

    kind = tf.distribute.experimental.CommunicationImplementation("NCCL" if has_gpu() else "RING")
    options = tf.distribute.experimental.CommunicationOptions(32 << 20, implementation=kind)
    try:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    except tf.errors.UnknownError:
        raise UserError(f"Cannot listen on port {port}. Name a free one in TF_CONFIG.") from None
    if one_host and not (_confine_to_loopback(port) or open_ports):
        raise UserError(
            "This system does not let us close tf.distribute's ports, which anyone could use. Run"
            " tf/scripts/install_horovod.sh, or on a network that you trust add --open_ports."
        )
    return strategy


def _confine_to_loopback(port: int) -> bool:
    confined = False
    with contextlib.suppress(AttributeError, OSError, psutil.Error):  # It takes Linux 5.7, or root.
        for found in psutil.Process().net_connections("tcp"):
            if found.status == psutil.CONN_LISTEN and found.laddr.port == port:
                with socket.fromfd(found.fd, found.family, found.type) as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                confined = True
    return confined


def _answers(rank: int, seconds: int) -> bool:
    """TensorFlow's server replies from threads of its own, however busy the rank is."""
    with contextlib.suppress(tf.errors.OpError):
        task = f"/job:worker/replica:0/task:{rank}"
        context().check_collective_ops_peer_health(task, timeout_in_ms=seconds * 1000)
        return True
    return False
