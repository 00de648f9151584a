"""The collective operations on tf.distribute: a MultiWorkerMirroredStrategy, a device per rank."""

import contextlib
import functools
import os
import socket
import threading
import time
from typing import Any

import psutil
import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager.context import context

from ..system import exit_status
from ..system.console import log
from ..system.errors import UserError
from ..system.startup import has_gpu
from .backend import DistributedBackend
from .cluster import Placement, tf_config

# TensorFlow identifies a set of devices by a group key, and an operation on it by an instance key.
# The strategy counts its own keys upward from near zero, so the keys here are far above them.
_HOST_GROUP = 2**30
_DEVICE_GROUP = _HOST_GROUP + 1
_FIRST_INSTANCE = 2**30

_BYTES_PER_PACK = 32 * 2**20  # Small gradients are packed together, to need fewer all-reduces.
_JOIN_SECONDS = 600  # How long a rank waits for the others to start.
_SILENCE_SECONDS = 30  # A rank that does not answer for this long is taken for dead.
_CHECK_INTERVAL_SECONDS = 2
_EXIT_DELAY_SECONDS = 5


class StrategyBackend(DistributedBackend):
    """The strategy starts TensorFlow's server and sums the gradients, over NCCL on GPUs.

    The other operations are TensorFlow's collective ops, called directly. The strategy's wrappers
    would send host arrays through the GPU, and would exchange shapes before each all-gather.
    """

    name = "tf.distribute"

    def __init__(self, place: Placement, *, fp16_allreduce: bool, open_ports: bool) -> None:
        super().__init__(place.rank, place.size, fp16_allreduce=fp16_allreduce)
        self._strategy = _start_strategy(place, open_ports=open_ports)
        self._instance_keys: dict[tuple[Any, ...], int] = {}
        _wait_for_all_ranks(place)
        self._disconnected = threading.Event()
        self._watchdog = threading.Thread(target=self._exit_if_contact_is_lost, daemon=True)
        self._watchdog.start()

    def is_lost_contact(self, error: tf.errors.OpError) -> bool:
        return isinstance(error, tf.errors.UnavailableError) or not self._has_contact()

    def disconnect(self) -> None:
        self._disconnected.set()
        self._watchdog.join()

    def _all_reduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        def on_replica() -> list[tf.Tensor]:
            # The strategy needs inputs that name its device, which these copies do.
            placed = [tf.identity(tensor) for tensor in tensors]
            return tf.distribute.get_replica_context().all_reduce("SUM", placed)

        return self._strategy.run(on_replica)

    def _all_gather(self, tensor: tf.Tensor, index: int) -> tf.Tensor:
        [device] = self._strategy.extended.worker_devices
        with tf.device(device):
            return tf.raw_ops.CollectiveGatherV2(
                **self._arguments(tensor, _DEVICE_GROUP, f"gather {index}"),
                communication_hint=_transport().lower(),
            )

    def _all_reduce_on_host(self, tensor: tf.Tensor) -> tf.Tensor:
        arguments = self._arguments(tensor, _HOST_GROUP, "sum")
        return tf.raw_ops.CollectiveReduceV2(**arguments, merge_op="Add", final_op="Id")

    def _all_gather_on_host(self, tensor: tf.Tensor) -> tf.Tensor:
        gathered = self._gather_in_tensorflows_order(tensor)
        return tf.gather(gathered, self._position_of_each_rank)

    def _gather_in_tensorflows_order(self, tensor: tf.Tensor) -> tf.Tensor:
        """TensorFlow sorts the ranks by their names, so rank 10 comes before rank 2."""
        return tf.raw_ops.CollectiveGatherV2(**self._arguments(tensor, _HOST_GROUP, "gather"))

    @functools.cached_property
    def _position_of_each_rank(self) -> tf.Tensor:
        """Where TensorFlow's all-gather puts each rank. Gathering the ranks' numbers shows it."""
        ranks = self._gather_in_tensorflows_order(tf.constant([self.rank], tf.int64))
        return tf.argsort(ranks)

    def _arguments(self, tensor: tf.Tensor, group_key: int, operation: str) -> dict[str, Any]:
        """Returns the arguments that all collective ops take."""
        # An instance has one shape and type, and TensorFlow never forgets it. So keys are reused.
        instance = (group_key, operation, tuple(tensor.shape), tensor.dtype)
        unused_key = _FIRST_INSTANCE + len(self._instance_keys)
        return {
            "input": tensor,
            "group_size": self.size,
            "group_key": group_key,
            "instance_key": self._instance_keys.setdefault(instance, unused_key),
            "ordering_token": [],
        }

    def _exit_if_contact_is_lost(self) -> None:
        """Ends the process when another rank falls silent, as a collective would wait for ever."""
        while not self._disconnected.wait(_CHECK_INTERVAL_SECONDS):
            if self._has_contact():
                continue
            # The other rank may just have finished first, or the main thread may get an error.
            if not self._disconnected.wait(_EXIT_DELAY_SECONDS):
                self.report_lost_contact()
                os._exit(exit_status.LOST_CONTACT)

    def _has_contact(self) -> bool:
        """Rank 0 checks on all other ranks, and each of those checks on rank 0."""
        watched = range(1, self.size) if self.rank == 0 else [0]
        return all(_answers(rank, _SILENCE_SECONDS) for rank in watched)


def _transport() -> str:
    return "NCCL" if has_gpu() else "RING"


def _start_strategy(place: Placement, *, open_ports: bool) -> tf.distribute.Strategy:
    """Starts this rank's server. In a run on one host, other machines cannot reach it."""
    hosts = {host for host, _ in place.addresses}
    is_one_host = hosts <= {"localhost", "127.0.0.1"}
    _, port = place.addresses[place.rank]
    if is_one_host:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # NCCL would listen on the outside address.
    else:
        log.info(f"Waiting up to {_JOIN_SECONDS} s for the ranks on {', '.join(sorted(hosts))}")
    os.environ.update(tf_config(place.addresses, place.rank))
    os.environ.setdefault("no_grpc_proxy", ",".join(hosts))  # gRPC would obey http_proxy.

    # TensorFlow has two ways to watch the other ranks, and neither has a public switch. Both make
    # the constructor wait for all ranks, while its port is open and it ignores signals.
    context().configure_coordination_service(service_type="")
    CollectiveAllReduceExtended._enable_check_health = False

    options = tf.distribute.experimental.CommunicationOptions(
        bytes_per_pack=_BYTES_PER_PACK,
        implementation=tf.distribute.experimental.CommunicationImplementation(_transport()),
    )
    try:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    except tf.errors.UnknownError:
        raise UserError(f"Cannot listen on port {port}. Name a free one in TF_CONFIG.") from None

    if is_one_host and not _confine_to_loopback(port) and not open_ports:
        raise UserError(
            "Anyone on the network could use tf.distribute's ports, because this system cannot"
            " close them to other machines. Install Horovod with tf/scripts/install_horovod.sh, or"
            " add --open_ports if you trust the network."
        )
    return strategy


def _confine_to_loopback(port: int) -> bool:
    """Binds the server's socket to the loopback interface, and returns whether that worked.

    TensorFlow always listens on every interface. Changing that needs Linux 5.7, or root.
    """
    confined = False
    with contextlib.suppress(AttributeError, OSError, psutil.Error):
        for connection in psutil.Process().net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
                with socket.fromfd(connection.fd, connection.family, connection.type) as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                confined = True
    return confined


def _wait_for_all_ranks(place: Placement) -> None:
    deadline = time.monotonic() + _JOIN_SECONDS
    for rank, (host, port) in enumerate(place.addresses):
        while not _answers(rank, _CHECK_INTERVAL_SECONDS):
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {rank} does not answer at {host}:{port}. Start the run on every host,"
                    " and let their firewalls pass its ports."
                )
            time.sleep(0.2)


def _answers(rank: int, seconds: int) -> bool:
    """Returns whether a rank's server replies in time. It does so however busy the rank is."""
    task = f"/job:worker/replica:0/task:{rank}"
    try:
        context().check_collective_ops_peer_health(task, timeout_in_ms=seconds * 1000)
    except tf.errors.OpError:
        return False
    return True
