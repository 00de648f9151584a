"""Turns --ranks=N into N processes on this machine. Nothing here imports TensorFlow."""

import contextlib
import importlib.util
import platform
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from ..config.training_options import ClusterConfig
from ..system.console import log
from ..system.errors import UserError
from ..system.gpu_checks import require_usable_gpus
from ..system.gpus import count_gpus
from . import rank_count
from .cluster import Address, Placement, placement, tf_config
from .supervisor import run_ranks

_PACKAGE = Path(__file__).resolve().parent.parent
_MAIN = _PACKAGE / "main.py"
# A Horovod that was built for another TensorFlow can crash the process that imports it.
_ASK_HOROVOD = [sys.executable, str(_PACKAGE / "_bootstrap.py"), "distributed.horovod_backend"]
_LOOPBACK = "127.0.0.1"


def launch_if_asked(
    config: ClusterConfig, argv: Sequence[str], *, train_batch_size: int, batch_chunk: int
) -> int | None:
    """Checks the GPUs and the number of ranks, and runs `main.py ARGV` for each rank to be started.

    Returns the exit status of those ranks. Returns None if this process is itself to train, because
    it runs alone or is a rank that a launcher has started.
    """
    place = placement()
    gpus = count_gpus()
    is_rank = _is_started_rank(place)
    if is_rank:
        _require_launchers_count(place, config.ranks)
        local_ranks = place.local_size
        all_ranks = place.size
    else:
        local_ranks = config.ranks or max(gpus, 1)
        all_ranks = place.size * local_ranks  # Here `place.size` is the number of hosts.

    require_usable_gpus(local_ranks)
    slurm_shows_own_gpu = place.launcher == "srun" and gpus == 1
    if not slurm_shows_own_gpu:
        rank_count.require_a_gpu_each(local_ranks, gpus, train_batch_size // batch_chunk)
    max_ranks = gpus if place.size == 1 else 0
    rank_count.require_even_split(all_ranks, train_batch_size, batch_chunk, max_ranks=max_ranks)
    if all_ranks > 1 and platform.system() != "Linux":
        raise UserError(
            f"Training on {all_ranks} ranks needs Linux (on Windows, WSL 2 will do). Use --ranks=1"
            " and no launcher: one process uses all cores."
        )
    if is_rank or local_ranks == 1:
        return None

    rank_count.require_memory_to_start(local_ranks)
    command = [sys.executable, str(_MAIN), *argv]
    if place.size == 1 and config.horovod and _horovod_is_usable(needs_nccl=gpus > 0):
        return _run_on_horovod(command, local_ranks)
    return _run_on_tf_distribute(command, place, local_ranks)


def _is_started_rank(place: Placement) -> bool:
    """Returns whether a launcher has started this process as one of several ranks.

    A TF_CONFIG that names each host once describes hosts, not ranks. The process on each host then
    starts that host's ranks.
    """
    if place.launcher == "TF_CONFIG":
        hosts = {host for host, _ in place.addresses}
        return len(hosts) < place.size
    return place.size > 1


def _require_launchers_count(place: Placement, asked_ranks: int) -> None:
    # 0 and 1 are the defaults of run_wt103_base.sh and of --ranks.
    if asked_ranks not in (0, 1, place.local_size, place.size):
        raise UserError(
            f"{place.launcher} gives this machine {place.local_size} of {place.size} ranks, but"
            f" {asked_ranks} were asked for. Leave the number of ranks to {place.launcher}."
        )


def _horovod_is_usable(*, needs_nccl: bool) -> bool:
    """Returns whether Horovod loads and has the libraries for this run. Logs the reason if not."""
    if not importlib.util.find_spec("horovod"):
        return False
    # Without Gloo, Horovod would need mpirun, which listens on every network interface.
    needed = ["Gloo", "NCCL"] if needs_nccl else ["Gloo"]
    answer = subprocess.run(_ASK_HOROVOD, capture_output=True, text=True)
    missing = [library for library in needed if library not in answer.stdout]
    if not missing:
        return True
    fault = "does not work" if answer.returncode else f"was built without {' and '.join(missing)}"
    log.info(f"Horovod {fault}, so this run uses tf.distribute. See docs/guides/many-gpus.md.")
    return False


def _run_on_horovod(command: Sequence[str], size: int) -> int:
    """Does the job of `horovodrun --gloo`: serves the store where ranks meet, and starts them.

    horovodrun itself listens on every interface, and on a signal leaves the ranks no time to save.
    """
    from horovod.runner.common.util.hosts import HostInfo, get_host_assignments
    from horovod.runner.gloo_run import create_run_env_vars, create_slot_env_vars
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    slots = get_host_assignments([HostInfo("localhost", size)], size)
    with RendezvousHTTPServer((_LOOPBACK, 0), RendezvousHandler, verbose=False) as store:
        store.init(slots)
        threading.Thread(target=store.serve_forever, daemon=True).start()
        common = create_run_env_vars(_LOOPBACK, ["lo"], str(store.server_port))
        common["HOROVOD_GLOO_TIMEOUT_SECONDS"] = "300"  # Ranks may finish starting minutes apart.
        environments = {slot.rank: common | create_slot_env_vars(slot) for slot in slots}
        try:
            return run_ranks(command, environments)
        finally:
            store.shutdown()


def _run_on_tf_distribute(command: Sequence[str], place: Placement, local_ranks: int) -> int:
    """Starts this host's ranks, each with a TF_CONFIG that lists the ranks of all hosts."""
    if place.addresses:
        # The user's TF_CONFIG gives the first port on each host.
        offsets = range(local_ranks)
        addresses = [(host, port + offset) for host, port in place.addresses for offset in offsets]
    else:
        addresses = _free_local_addresses(local_ranks)
    first_rank = place.rank * local_ranks
    ranks = range(first_rank, first_rank + local_ranks)
    return run_ranks(command, {rank: tf_config(addresses, rank) for rank in ranks})


def _free_local_addresses(count: int) -> list[Address]:
    with contextlib.ExitStack() as stack:
        # All sockets stay open until the end, so that the system picks a different port for each.
        sockets = [stack.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname() for listener in sockets]
