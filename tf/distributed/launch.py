"""Turns --ranks=N into N processes on this machine. Nothing here loads TensorFlow."""

import contextlib
import importlib.util
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import psutil

from ..config.cluster import ClusterConfig
from ..config.training import divisors, nearest_divisors
from ..console import log
from ..errors import UserError
from ..gpus import count_gpus
from .cluster import Workers, placement, workers_of
from .supervisor import run_ranks

_MAIN = Path(__file__).resolve().parent.parent / "main.py"
_ASK_HOROVOD = [sys.executable, str(_MAIN.with_name("_bootstrap.py")), "distributed.horovod_engine"]
_BYTES_PER_RANK = 0.25e9  # About what TensorFlow takes in each process, before any model.


def launch_if_asked(
    config: ClusterConfig, argv: Sequence[str], *, train_batch_size: int, batch_chunk: int
) -> int | None:
    """Returns the exit status of the ranks that it started, or None if this process is to train."""
    place, gpus = placement(), count_gpus()
    # A TF_CONFIG that names each host once leaves the host's ranks for us to start.
    hosts = workers_of(place) if place.launcher == "TF_CONFIG" else None
    is_rank = place.size > 1 and not (hosts and len(set(hosts.hosts)) == place.size)
    count = place.local_size if is_rank else config.ranks or max(gpus, 1)

    if is_rank and config.ranks not in (0, 1, place.local_size, place.size):
        raise UserError(
            f"{place.launcher} gives this machine {place.local_size} of {place.size} ranks, but"
            f" {config.ranks} were asked for. Leave the number of ranks to {place.launcher}."
        )
    # Without a GPU any number of ranks share the CPU, and Slurm may show each only its own.
    if 0 < gpus < count and not (place.launcher == "srun" and gpus == 1):
        fits = max(n for n in divisors(train_batch_size // batch_chunk) if n <= gpus)
        raise UserError(
            f"{count} ranks on this machine need a GPU each, and it shows {gpus}."
            f" Start {fits}, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    size = place.size if is_rank else place.size * count
    _check_batch(size, train_batch_size, batch_chunk, gpus if place.size == 1 else 0)
    if is_rank or count == 1:
        return None
    if count * _BYTES_PER_RANK > (free := psutil.virtual_memory().available):
        raise UserError(
            f"{count} ranks need {count * _BYTES_PER_RANK / 1e9:.1f} GB just to start,"
            f" and this machine has {free / 1e9:.1f} GB free. Lower --ranks."
        )

    command = [sys.executable, str(_MAIN), *argv]
    if hosts:
        addresses = tuple((host, port + i) for host, port in hosts.addresses for i in range(count))
    elif config.horovod and _horovod_serves(gpus):
        return _run_on_gloo(command, count)
    else:
        with contextlib.ExitStack() as stack:
            held = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
            addresses = tuple(stack.enter_context(free_port).getsockname() for free_port in held)
    ranks = range(place.rank * count, (place.rank + 1) * count)
    return run_ranks(command, {n: {"TF_CONFIG": Workers(addresses, n).as_json()} for n in ranks})


def _check_batch(ranks: int, train_batch_size: int, batch_chunk: int, max_ranks: int) -> None:
    streams = train_batch_size // batch_chunk
    if streams % ranks == 0:
        return
    unit = ranks * batch_chunk
    below = train_batch_size // unit * unit
    per_rank = 0 if train_batch_size % ranks else train_batch_size // ranks
    counts = nearest_divisors(streams, ranks)
    options = {
        "--train_batch_size={}": [size for size in (below, below + unit) if size],
        "--batch_chunk={}": nearest_divisors(per_rank, batch_chunk),
        "a rank count of {}": [count for count in counts if count <= (max_ranks or streams)],
    }
    fixes = [text.format(" or ".join(map(str, fit))) for text, fit in options.items() if fit]
    raise UserError(
        f"--train_batch_size={train_batch_size} with --batch_chunk={batch_chunk} gives {streams}"
        f" streams of text, which {ranks} ranks cannot share equally. Use {', or '.join(fixes)}."
    )


def _horovod_serves(gpus: int) -> bool:
    """Without Gloo it would need mpirun, which listens on every interface. GPUs need NCCL."""
    if not importlib.util.find_spec("horovod"):
        return False
    answer = subprocess.run(_ASK_HOROVOD, capture_output=True, text=True)
    lacks = [part for part in ["Gloo", "NCCL"][: 1 + bool(gpus)] if part not in answer.stdout]
    if lacks:
        fault = "does not work" if answer.returncode else f"was built without {' and '.join(lacks)}"
        log.info(
            f"Horovod is installed but {fault}, so this run uses tf.distribute."
            " tf/scripts/install_horovod.sh rebuilds it."
        )
    return not lacks


def _run_on_gloo(command: Sequence[str], size: int) -> int:
    """Stands in for horovodrun, which listens on every interface, and gives no time to save."""
    from horovod.runner.common.util.hosts import HostInfo, get_host_assignments
    from horovod.runner.gloo_run import create_slot_env_vars
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    slots = get_host_assignments([HostInfo("localhost", size)], size)
    with RendezvousHTTPServer(("127.0.0.1", 0), RendezvousHandler, verbose=False) as store:
        store.init(slots)
        threading.Thread(target=store.serve_forever, daemon=True).start()
        shared = {
            "NCCL_SOCKET_IFNAME": "lo",
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_CPU_OPERATIONS": "gloo",
            "HOROVOD_GLOO_IFACE": "lo",
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": "127.0.0.1",
            "HOROVOD_GLOO_RENDEZVOUS_PORT": str(store.server_port),
            # The ranks may load TensorFlow far apart, and we see a death without its help.
            "HOROVOD_GLOO_TIMEOUT_SECONDS": "300",
        }
        try:
            return run_ranks(command, {s.rank: shared | create_slot_env_vars(s) for s in slots})
        finally:
            store.shutdown()
