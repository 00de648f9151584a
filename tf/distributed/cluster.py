"""Finds this process's rank in its run, from the environment that its launcher has set."""

import itertools
import json
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..system.errors import UserError
from . import slurm

MAX_RANKS = 65_536
_MAX_PORT = 65_535
# Under srun, each job takes a block of ports by its number, so jobs that share a node get different
# ones. All blocks lie below the range from which Linux picks ports for outgoing connections.
_FIRST_SLURM_PORT = 12_000
_PORTS_PER_JOB = 16
_PORT_BLOCKS = 1000

Address = tuple[str, int]  # A host and a port.


class Placement(NamedTuple):
    """A process's place among the ranks. The defaults describe a process that runs alone."""

    rank: int = 0
    size: int = 1  # The number of ranks.
    local_rank: int = 0  # Among the ranks on this machine. It chooses the GPU.
    local_size: int = 1
    launcher: str = ""  # horovodrun, mpirun, srun or TF_CONFIG.
    addresses: Sequence[Address] = ()  # Where each rank listens. Only tf.distribute needs them.


class _LauncherVariables(NamedTuple):
    """The names of the variables in which a launcher gives the fields of a Placement."""

    launcher: str
    rank: str
    size: str
    local_rank: str
    local_size: str


_HOROVODRUN = _LauncherVariables(
    "horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"
)
_OPEN_MPI = _LauncherVariables(
    "mpirun",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
)
_MPICH = _LauncherVariables("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
# A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun sets SLURM_STEP_NUM_TASKS.
# No variable holds the local size, so the size is used as its upper bound.
_SRUN = _LauncherVariables(
    "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"
)


def placement() -> Placement:
    """Returns this process's place in its run.

    horovodrun or mpirun may run inside a Slurm job, so the innermost launcher is asked first.
    """
    return (
        _from_variables(_HOROVODRUN)
        or _from_variables(_OPEN_MPI)
        or _from_variables(_MPICH)
        or _from_tf_config()
        or _from_srun()
        or Placement()
    )


def tf_config(addresses: Sequence[Address], rank: int) -> dict[str, str]:
    """Returns the environment variable that describes a run of tf.distribute to one rank."""
    cluster = {"worker": [f"{host}:{port}" for host, port in addresses]}
    task = {"type": "worker", "index": rank}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}


def with_slurm_addresses(place: Placement) -> Placement:
    """Returns the placement of an srun task with the addresses that tf.distribute needs.

    srun does not tell a task where the others run. So the ranks are numbered anew, node by node,
    which every task can work out for itself.
    """
    tasks_per_node, node = _slurm_layout(place.size)
    node_list = os.environ.get("SLURM_STEP_NODELIST", "")
    # One name too many is enough to see a mismatch, however long the list is.
    hosts = list(itertools.islice(slurm.node_names(node_list), len(tasks_per_node) + 1))
    rank = sum(tasks_per_node[:node]) + place.local_rank

    if (
        len(hosts) != len(tasks_per_node)
        or hosts[node] != os.environ.get("SLURMD_NODENAME", hosts[node])
        or (rank == 0) != (place.rank == 0)  # Task 0 has already been chosen to write the log.
    ):
        raise UserError(
            f"srun's variables do not say which of the nodes {node_list[:200]!r} runs task"
            f" {place.rank}. Start one job step with `srun --distribution=block`, or use Horovod"
            " with `srun --mpi=pmix`."
        )
    if len(hosts) == 1:
        hosts = ["127.0.0.1"]
    job = _integer_variable("SLURM_JOB_ID", 0, 2**32)
    first_port = _FIRST_SLURM_PORT + job % _PORT_BLOCKS * _PORTS_PER_JOB
    addresses = [
        (host, first_port + local_rank)
        for host, tasks in zip(hosts, tasks_per_node, strict=True)
        for local_rank in range(tasks)
    ]
    return place._replace(rank=rank, addresses=addresses)


def _from_variables(names: _LauncherVariables) -> Placement | None:
    """Returns the placement that a launcher gives, or None unless it started several ranks."""
    needed = (names.rank, names.size, names.local_rank, names.local_size)
    if not all(os.environ.get(name) for name in needed):
        return None
    size = _integer_variable(names.size, 1, MAX_RANKS)
    if size == 1:
        return None
    rank = _integer_variable(names.rank, 0, size - 1)
    local_size = _integer_variable(names.local_size, 1, size)
    local_rank = _integer_variable(names.local_rank, 0, local_size - 1)
    return Placement(rank, size, local_rank, local_size, names.launcher)


def _from_tf_config() -> Placement | None:
    text = os.environ.get("TF_CONFIG", "").strip()
    if text in ("", "{}"):
        return None
    addresses, rank = _parse_tf_config(text)
    size = len(addresses)
    if not 0 <= rank < size:
        raise UserError(f"TF_CONFIG's index must be from 0 to {size - 1}, not {rank}.")
    if len(set(addresses)) < size or not all(1 <= port <= _MAX_PORT for _, port in addresses):
        raise UserError(f"Each worker in TF_CONFIG needs a port of its own, from 1 to {_MAX_PORT}.")
    if size == 1:
        return None
    hosts = [host for host, _ in addresses]
    local_rank = hosts[:rank].count(hosts[rank])
    local_size = hosts.count(hosts[rank])
    return Placement(rank, size, local_rank, local_size, "TF_CONFIG", addresses)


def _parse_tf_config(text: str) -> tuple[list[Address], int]:
    """Returns the addresses of all ranks, and this one's rank. A chief comes before the workers."""
    try:
        config = json.loads(text)
        chiefs = config["cluster"].get("chief", [])
        workers = config["cluster"].get("worker", [])
        addresses = []
        for address in chiefs + workers:
            host, port = address.rsplit(":", 1)
            addresses.append((host, int(port)))
        first_rank = {"chief": 0, "worker": len(chiefs)}[config["task"]["type"]]
        return addresses, first_rank + int(config["task"]["index"])
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        example = tf_config([("node1", 12000), ("node2", 12000)], 0)["TF_CONFIG"]
        raise UserError(f"TF_CONFIG must look like {example}, not {text[:200]!r}") from None


def _from_srun() -> Placement | None:
    place = _from_variables(_SRUN)
    if place is None or slurm.typed_at_interactive_prompt():
        return None
    tasks_per_node, node = _slurm_layout(place.size)
    return place._replace(local_size=tasks_per_node[node])


def _slurm_layout(size: int) -> tuple[list[int], int]:
    """Returns the number of tasks on each node, and the index of this node."""
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    tasks_per_node = slurm.tasks_per_node(layout)
    if sum(tasks_per_node) != size:
        raise UserError(
            f"SLURM_STEP_TASKS_PER_NODE={layout} does not add up to {size} tasks."
            " Start the command with srun, and do not change its SLURM_ variables."
        )
    return tasks_per_node, _integer_variable("SLURM_NODEID", 0, len(tasks_per_node) - 1)


def _integer_variable(name: str, minimum: int, maximum: int) -> int:
    text = os.environ.get(name, "")
    if not re.fullmatch("[0-9]{1,10}", text) or not minimum <= int(text) <= maximum:
        raise UserError(
            f"{name} must be a number from {minimum} to {maximum}, not {text[:40]!r}."
            " A launcher of ranks sets this variable. If you use none, unset it."
        )
    return int(text)
