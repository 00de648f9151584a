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

from ..config.training_options import ClusterConfig, divisors, nearest_divisors
from ..system.console import log
from ..system.errors import UserError
from ..system.gpus import count_gpus
from .cluster import placement, tf_config
from .supervisor import run_ranks

_MAIN = Path(__file__).resolve().parent.parent / "main.py"
_ASK_HOROVOD = [
    sys.executable,
    str(_MAIN.with_name("_bootstrap.py")),
    "distributed.horovod_backend",
]
_BYTES_PER_RANK = 0.25e9  # About what TensorFlow takes in each process, before any model.


def launch_if_asked(
    config: ClusterConfig, argv: Sequence[str], *, train_batch_size: int, batch_chunk: int
) -> int | None:
    """Returns the exit status of the ranks that it started, or None if this process is to train."""
    place, gpus = placement(), count_gpus()
    # A TF_CONFIG that names each host once leaves the host's ranks for us to start.
    is_rank = place.size > 1 and len(dict(place.addresses)) < place.size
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
    if train_batch_size // batch_chunk % size:
        raise _uneven(size, train_batch_size, batch_chunk, gpus if place.size == 1 else 0)
    if is_rank or count == 1:
        return None
    if count * _BYTES_PER_RANK > (free := psutil.virtual_memory().available):
        raise UserError(f"{count} ranks cannot start in {free / 1e9:.1f} GB free. Lower --ranks.")

    command = [sys.executable, str(_MAIN), *argv]
    if not place.addresses and config.horovod and _horovod_serves(gpus):
        return _run_on_gloo(command, count)
    addresses = [(host, port + i) for host, port in place.addresses for i in range(count)]
    with contextlib.ExitStack() as stack:
        free_ports = (socket.create_server(("127.0.0.1", 0)) for _ in range(count))
        addresses = addresses or [stack.enter_context(held).getsockname() for held in free_ports]
    ranks = range(place.rank * count, (place.rank + 1) * count)
    return run_ranks(command, {rank: tf_config(addresses, rank) for rank in ranks})


def _uneven(ranks: int, batch: int, chunks: int, max_ranks: int) -> UserError:
    streams, below = batch // chunks, batch - batch % (ranks * chunks)
    counts = [n for n in nearest_divisors(streams, ranks) if n <= (max_ranks or streams)]
    options = {
        "--train_batch_size=": [size for size in (below, below + ranks * chunks) if size],
        "--batch_chunk=": [] if batch % ranks else nearest_divisors(batch // ranks, chunks),
        "a rank count of ": counts,
    }
    fixes = [text + " or ".join(map(str, fit)) for text, fit in options.items() if fit]
    return UserError(
        f"--train_batch_size={batch} with --batch_chunk={chunks} gives {streams} streams of text,"
        f" which {ranks} ranks cannot share equally. Use {', or '.join(fixes)}."
    )


def _horovod_serves(gpus: int) -> bool:
    """Without Gloo it would need mpirun, which listens on every interface. GPUs need NCCL."""
    if not importlib.util.find_spec("horovod"):
        return False
    answer = subprocess.run(_ASK_HOROVOD, capture_output=True, text=True)
    lacks = [part for part in ["Gloo", "NCCL"][: 1 + bool(gpus)] if part not in answer.stdout]
    if lacks:
        fault = "does not work" if answer.returncode else f"was built without {' and '.join(lacks)}"
        log.info(f"Horovod {fault}, so this run uses tf.distribute. See docs/distributed.md.")
    return not lacks


def _run_on_gloo(command: Sequence[str], size: int) -> int:
    """Stands in for horovodrun, which listens on every interface, and gives no time to save."""
    from horovod.runner.common.util.hosts import HostInfo, get_host_assignments
    from horovod.runner.gloo_run import create_run_env_vars, create_slot_env_vars
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    slots = get_host_assignments([HostInfo("localhost", size)], size)
    with RendezvousHTTPServer(("127.0.0.1", 0), RendezvousHandler, verbose=False) as store:
        store.init(slots)
        threading.Thread(target=store.serve_forever, daemon=True).start()
        env = create_run_env_vars("127.0.0.1", ["lo"], str(store.server_port))
        env["HOROVOD_GLOO_TIMEOUT_SECONDS"] = "300"  # The ranks may load TensorFlow far apart.
        try:
            return run_ranks(command, {s.rank: env | create_slot_env_vars(s) for s in slots})
        finally:
            store.shutdown()
