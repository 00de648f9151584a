"""Where this process stands in its run, read from the environment that its launcher set."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import psutil

from ..system.errors import UserError

MAX_RANKS = 65_536


class Placement(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launcher: str = ""  # horovodrun, mpirun, srun or TF_CONFIG.
    addresses: Sequence[tuple[str, int]] = ()  # Each rank's host and port, for tf.distribute.


def placement() -> Placement:
    """The innermost launcher wins: horovodrun or mpirun may well run inside a Slurm job."""
    return (
        _read("horovodrun", "HOROVOD_", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        or _read("mpirun", "OMPI_COMM_WORLD_", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        or _read("mpirun", "", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
        or _in_tf_config(os.environ.get("TF_CONFIG", "").strip())
        or _in_slurm_step()
        or Placement()
    )


def tf_config(addresses: Sequence[tuple[str, int]], rank: int) -> dict[str, str]:
    cluster = {"worker": [f"{host}:{port}" for host, port in addresses]}
    task = {"type": "worker", "index": rank}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}


def _number(name: str, low: int, high: int) -> int:
    text = os.environ.get(name, "")
    if not (re.fullmatch("[0-9]{1,10}", text) and low <= int(text) <= high):
        fix = "Without a launcher, unset its variables."
        raise UserError(f"{name} must be a number from {low} to {high}, not {text[:40]!r}. {fix}")
    return int(text)


def _read(launcher: str, prefix: str, *names: str) -> Placement | None:
    rank, size, local_rank, local_size = variables = [prefix + name for name in names]
    if not all(map(os.environ.get, variables)) or (ranks := _number(size, 1, MAX_RANKS)) == 1:
        return None
    local_ranks = _number(local_size, 1, ranks)
    local_index = _number(local_rank, 0, local_ranks - 1)
    return Placement(_number(rank, 0, ranks - 1), ranks, local_index, local_ranks, launcher)


def _in_tf_config(text: str) -> Placement | None:
    if text in ("", "{}"):
        return None
    try:
        cluster, task = (json.loads(text)[key] for key in ("cluster", "task"))
        chief = cluster.get("chief", [])
        pairs = [address.rsplit(":", 1) for address in chief + cluster.get("worker", [])]
        addresses = [(host, int(port)) for host, port in pairs]
        rank = {"chief": 0, "worker": len(chief)}[task["type"]] + int(task["index"])
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        example = tf_config([("node1", 12000), ("node2", 12000)], 0)["TF_CONFIG"]
        raise UserError(f"TF_CONFIG must look like {example}, not {text[:200]!r}") from None
    if not 0 <= rank < (size := len(addresses)):
        raise UserError(f"TF_CONFIG's index must be from 0 to {size - 1}.")
    if len(set(addresses)) < size or not all(0 < port < 65536 for _, port in addresses):
        raise UserError("Each worker in TF_CONFIG needs a port of its own, from 1 to 65535.")
    here = [host == addresses[rank][0] for host, _ in addresses]
    place = Placement(rank, size, sum(here[:rank]), sum(here), "TF_CONFIG", addresses)
    return place if size > 1 else None


def _in_slurm_step() -> Placement | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun sets SLURM_STEP_*.
    step = _read("srun", "SLURM_", "PROCID", "STEP_NUM_TASKS", "LOCALID", "STEP_NUM_TASKS")
    if not step or ("SLURM_PTY_PORT" in os.environ and _typed_at_the_prompt(psutil.Process())):
        return None
    tasks, node = _slurm_layout(step.size)
    return step._replace(local_size=tasks[node])


def _typed_at_the_prompt(process: psutil.Process) -> bool:
    """Of `srun --pty bash`, where it runs once. The tasks of a further srun have no terminal."""
    return bool(process.terminal()) or all(p.name() != "slurmstepd" for p in process.parents())


def _slurm_layout(size: int) -> tuple[list[int], int]:
    """The tasks of each node, which "4(x2),3" gives as 4, 4 and 3, and which node this is."""
    layout = os.environ.get(name := "SLURM_STEP_TASKS_PER_NODE", "")
    groups = re.findall(r"([1-9]\d{0,4})(?:\(x(\d{1,5})\))?", layout)
    tasks = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]
    if sum(tasks) != size:
        raise UserError(f"{name}={layout} does not make {size} tasks. Let srun set its variables.")
    return tasks, _number("SLURM_NODEID", 0, len(tasks) - 1)


def with_slurms_addresses(place: Placement) -> Placement:
    """Numbers the ranks node by node, which each can do alone, however srun dealt the tasks."""
    tasks, node = _slurm_layout(place.size)
    listed = os.environ.get("SLURM_STEP_NODELIST", "")
    entries = re.findall(r"(?:\[[^]]*]|[^,])+", listed)
    hosts = list(itertools.islice(itertools.chain(*map(_node_names, entries)), len(tasks) + 1))
    rank = sum(tasks[:node]) + place.local_rank
    fits = len(hosts) == len(tasks) and (rank == 0) == (place.rank == 0)
    if not fits or hosts[node] != os.environ.get("SLURMD_NODENAME", hosts[node]):
        raise UserError(
            f"srun's variables do not say which of the nodes {listed[:200]!r} runs task"
            f" {place.rank}. Use one job step with --distribution=block, or Horovod: --mpi=pmix."
        )
    # Jobs that share a node get different ports, below the kernel's ephemeral range.
    port = 12000 + _number("SLURM_JOB_ID", 0, 2**32) % 1000 * 16
    nodes = zip(hosts if len(hosts) > 1 else ["127.0.0.1"], tasks, strict=True)
    return place._replace(rank=rank, addresses=[(h, port + i) for h, n in nodes for i in range(n)])


def _node_names(entry: str) -> Iterator[str]:
    """`gpu[08-10,12]` is gpu08, gpu09, gpu10 and gpu12, in that order."""
    if not (found := re.fullmatch(r"(.*?)\[([\d,-]+)](.*)", entry)):
        yield entry
        return
    for first, last in re.findall(r"(\d{1,18})(?:-(\d{1,18}))?", found[2]):
        for number in range(int(first), int(last or first) + 1):
            yield from _node_names(f"{found[1]}{number:0{len(first)}}{found[3]}")
