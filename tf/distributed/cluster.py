"""Where this process stands in its run, read from the environment that its launcher set."""

import dataclasses
import json
import os
import re

from ..errors import UserError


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
    """The content of TF_CONFIG: everyone's (host, port), and which of them this process is."""

    addresses: tuple[tuple[str, int], ...]
    index: int

    @classmethod
    def from_environment(cls) -> "Workers | None":
        text = os.environ.get("TF_CONFIG", "").strip()
        if text in ("", "{}"):
            return None
        try:
            config = json.loads(text)
            cluster, task = config["cluster"], config["task"]
            chief = cluster.get("chief", [])
            pairs = [address.rsplit(":", 1) for address in chief + cluster.get("worker", [])]
            addresses = tuple((host, int(port)) for host, port in pairs)
            index = {"chief": 0, "worker": len(chief)}[task["type"]] + int(task["index"])
        except (AttributeError, KeyError, TypeError, ValueError):
            raise UserError(
                'TF_CONFIG must look like {"cluster": {"worker": ["HOST:PORT", "HOST:PORT"]},'
                f' "task": {{"type": "worker", "index": 0}}}}, not {text}'
            ) from None
        if not 0 <= index < len(addresses):
            raise UserError(f"TF_CONFIG's index must be from 0 to {len(addresses) - 1}.")
        if len(set(addresses)) < len(addresses) or not all(0 < p < 65536 for _, p in addresses):
            raise UserError("Each worker in TF_CONFIG needs a port of its own, from 1 to 65535.")
        return cls(addresses, index)

    def as_json(self) -> str:
        cluster = {"worker": [f"{host}:{port}" for host, port in self.addresses]}
        return json.dumps({"cluster": cluster, "task": {"type": "worker", "index": self.index}})

    @property
    def one_per_host(self) -> bool:
        return len({host for host, _ in self.addresses}) == len(self.addresses)

    def each_host_times(self, count: int) -> list["Workers"]:
        """This host's ranks, when every entry stands for `count` ranks on consecutive ports."""
        addresses = tuple((host, port + i) for host, port in self.addresses for i in range(count))
        return [Workers(addresses, self.index * count + i) for i in range(count)]

    def placement(self) -> Placement:
        hosts = [host for host, _ in self.addresses]
        here = hosts[self.index]
        before = hosts[: self.index].count(here)
        return Placement(self.index, len(hosts), before, hosts.count(here), "TF_CONFIG")


def placement() -> Placement:
    """The innermost launcher wins: horovodrun or mpirun may well run inside a Slurm job."""
    workers = Workers.from_environment()
    candidates = [
        _read("horovodrun", "HOROVOD_", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"),
        _read("mpirun", "OMPI_COMM_WORLD_", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"),
        _read("mpirun", "", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
        workers.placement() if workers else Placement(),
        _slurm_step(),
    ]
    return next((place for place in candidates if place.size > 1), Placement())


def _read(launcher: str, prefix: str, *names: str) -> Placement:
    values = [os.environ.get(prefix + name, "") for name in names]
    if not all(value.isdigit() for value in values):
        return Placement()
    rank, size, local_rank, local_size = map(int, values)
    return Placement(rank, size, local_rank, local_size, launcher)


def _slurm_step() -> Placement:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun sets SLURM_STEP_*.
    step = _read("srun", "SLURM_", "PROCID", "STEP_NUM_TASKS", "LOCALID", "STEP_NUM_TASKS")
    if step.size == 1:
        return Placement()
    # "4(x2),3" is two nodes with four tasks each, then one with three.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    return dataclasses.replace(step, local_size=tasks[int(os.environ["SLURM_NODEID"])])
