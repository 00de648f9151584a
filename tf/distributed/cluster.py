"""Where this process stands in its run, read from the environment that its launcher set."""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterator

import psutil

from ..errors import UserError

MAX_RANKS = 65_536


@dataclasses.dataclass(frozen=True)
class Placement:
    """`launcher` is horovodrun, mpirun, srun or TF_CONFIG: whose variables gave the numbers."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launcher: str = ""


@dataclasses.dataclass(frozen=True)
class Workers:
    """What tf.distribute must know: everyone's (host, port), and which of them this process is."""

    addresses: tuple[tuple[str, int], ...]
    index: int

    def as_json(self) -> str:
        cluster = {"worker": [f"{host}:{port}" for host, port in self.addresses]}
        return json.dumps({"cluster": cluster, "task": {"type": "worker", "index": self.index}})

    @property
    def hosts(self) -> list[str]:
        return [host for host, _ in self.addresses]


def placement() -> Placement:
    """The innermost launcher wins: horovodrun or mpirun may well run inside a Slurm job."""
    return (
        _read("horovodrun", "HOROVOD_", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        or _read("mpirun", "OMPI_COMM_WORLD_", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        or _read("mpirun", "", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
        or _in_tf_config()
        or _in_slurm_step()
        or Placement()
    )


def workers_of(place: Placement) -> Workers:
    """For a rank of TF_CONFIG or of srun."""
    return _tf_config() if place.launcher == "TF_CONFIG" else _slurm_workers(place)


def _number(name: str, low: int, high: int) -> int:
    text = os.environ.get(name, "")
    if not (re.fullmatch("[0-9]{1,10}", text) and low <= int(text) <= high):
        raise UserError(
            f"The variable {name} must be a number from {low} to {high}, not {text[:40]!r}."
            " A launcher sets it. Without one, unset the launcher's variables."
        )
    return int(text)


def _read(launcher: str, prefix: str, *names: str) -> Placement | None:
    """`names` are the variables that hold the rank, the size, the local rank and the local size."""
    rank, size, local_rank, local_size = variables = [prefix + name for name in names]
    if not all(map(os.environ.get, variables)) or (ranks := _number(size, 1, MAX_RANKS)) == 1:
        return None
    local_ranks = _number(local_size, 1, ranks)
    local_index = _number(local_rank, 0, local_ranks - 1)
    return Placement(_number(rank, 0, ranks - 1), ranks, local_index, local_ranks, launcher)


def _in_tf_config() -> Placement | None:
    if os.environ.get("TF_CONFIG", "").strip() in ("", "{}"):
        return None
    workers = _tf_config()
    hosts, rank = workers.hosts, workers.index
    local_rank, local_size = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    return Placement(rank, len(hosts), local_rank, local_size, "TF_CONFIG") if hosts[1:] else None


def _tf_config() -> Workers:
    text = os.environ["TF_CONFIG"]
    try:
        config = json.loads(text)
        cluster, task = config["cluster"], config["task"]
        chief = cluster.get("chief", [])
        pairs = [address.rsplit(":", 1) for address in chief + cluster.get("worker", [])]
        addresses = tuple((host, int(port)) for host, port in pairs)
        index = {"chief": 0, "worker": len(chief)}[task["type"]] + int(task["index"])
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        raise UserError(
            'TF_CONFIG must look like {"cluster": {"worker": ["HOST:PORT", "HOST:PORT"]},'
            f' "task": {{"type": "worker", "index": 0}}}}, not {text[:200]!r}'
        ) from None
    if not 0 <= index < len(addresses):
        raise UserError(f"TF_CONFIG's index must be from 0 to {len(addresses) - 1}.")
    if len(set(addresses)) < len(addresses) or not all(0 < p < 65536 for _, p in addresses):
        raise UserError("Each worker in TF_CONFIG needs a port of its own, from 1 to 65535.")
    return Workers(addresses, index)


def _in_slurm_step() -> Placement | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun sets SLURM_STEP_*.
    step = _read("srun", "SLURM_", "PROCID", "STEP_NUM_TASKS", "LOCALID", "STEP_NUM_TASKS")
    if not step or _typed_at_a_slurm_prompt():
        return None
    tasks, node = _slurm_layout(step.size)
    return dataclasses.replace(step, local_size=tasks[node])


def _typed_at_a_slurm_prompt() -> bool:
    """Of the tasks of `srun --pty bash`, only one has a prompt, so only one runs the command."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    # The tasks of a further srun inherit that variable from the prompt, but not its terminal.
    process = psutil.Process()
    return bool(process.terminal()) or all(p.name() != "slurmstepd" for p in process.parents())


def _slurm_layout(size: int) -> tuple[list[int], int]:
    """The tasks of each node, which "4(x2),3" gives as 4, 4 and 3, and which node this is."""
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    found = re.findall(r"([1-9]\d{0,5})(?:\(x(\d{1,6})\))?", layout)
    groups = [(int(tasks), int(nodes or 1)) for tasks, nodes in found]
    if sum(tasks * nodes for tasks, nodes in groups) != size:
        raise UserError(
            f"SLURM_STEP_TASKS_PER_NODE is {layout[:40]!r}, which does not make {size} tasks."
            " srun sets it. Without srun, unset SLURM_STEP_NUM_TASKS."
        )
    per_node = [tasks for tasks, nodes in groups for _ in range(nodes)]
    return per_node, _number("SLURM_NODEID", 0, len(per_node) - 1)


def _slurm_workers(place: Placement) -> Workers:
    """Numbers the ranks node by node, which each can do alone, however srun dealt the tasks."""
    tasks, node = _slurm_layout(place.size)
    listed = os.environ.get("SLURM_STEP_NODELIST", "")
    entries = re.findall(r"(?:\[[^]]*]|[^,])+", listed)
    hosts = list(itertools.islice(itertools.chain(*map(_node_names, entries)), len(tasks) + 1))
    index = sum(tasks[:node]) + place.local_rank
    if (
        len(hosts) != len(tasks)
        or hosts[node] != os.environ.get("SLURMD_NODENAME", hosts[node])
        or (index == 0) != (place.rank == 0)
    ):
        raise UserError(
            f"srun's variables do not say which of the nodes {listed[:200]!r} runs task"
            f" {place.rank}. Use one job step with --distribution=block, or Horovod: --mpi=pmix."
        )
    # Jobs that share a node get different ports, below the kernel's ephemeral range.
    port = 12000 + _number("SLURM_JOB_ID", 0, 2**32) % 1000 * 16
    nodes = zip(hosts if len(hosts) > 1 else ["127.0.0.1"], tasks, strict=True)
    return Workers(tuple((host, port + i) for host, count in nodes for i in range(count)), index)


def _node_names(entry: str) -> Iterator[str]:
    """`gpu[08-10,12]` is gpu08, gpu09, gpu10 and gpu12, in that order."""
    if not (found := re.fullmatch(r"(.*?)\[([\d,-]+)](.*)", entry)):
        yield entry
        return
    for first, last in re.findall(r"(\d{1,18})(?:-(\d{1,18}))?", found[2]):
        for number in range(int(first), int(last or first) + 1):
            yield from _node_names(f"{found[1]}{number:0{len(first)}}{found[3]}")
