"""A process learns its place from whichever launcher started it."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from transformer_xl.distributed.cluster import Placement, placement, with_slurm_addresses
from transformer_xl.system.errors import UserError

HOROVODRUN = {
    "HOROVOD_RANK": "5",
    "HOROVOD_SIZE": "8",
    "HOROVOD_LOCAL_RANK": "1",
    "HOROVOD_LOCAL_SIZE": "4",
}
OPEN_MPI = {name.replace("HOROVOD", "OMPI_COMM_WORLD"): value for name, value in HOROVODRUN.items()}
MPICH = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"}
SBATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "11", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
SRUN = {
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
}


def tf_config(index, kind="worker", **cluster):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, Placement(0, 1, 0, 1)),
        (SBATCH, Placement(0, 1, 0, 1)),
        ({"TF_CONFIG": "{}"}, Placement(0, 1, 0, 1)),
        (HOROVODRUN, Placement(5, 8, 1, 4, "horovodrun")),
        (OPEN_MPI, Placement(5, 8, 1, 4, "mpirun")),
        (MPICH, Placement(5, 8, 1, 4, "mpirun")),
        (SRUN, Placement(9, 11, 1, 3, "srun")),
        (SRUN | {"SLURM_PTY_PORT": "40000"}, Placement(0, 1, 0, 1)),
        (SRUN | {"SLURM_PTY_PORT": "40000"} | OPEN_MPI, Placement(5, 8, 1, 4, "mpirun")),
        (SRUN | OPEN_MPI, Placement(5, 8, 1, 4, "mpirun")),
        (tf_config(2, worker=["a:1", "b:1", "a:2"]), Placement(2, 3, 1, 2, "TF_CONFIG")),
        (tf_config(0, chief=["a:1"], worker=["b:1"]), Placement(1, 2, 0, 1, "TF_CONFIG")),
    ],
)
def test_the_innermost_launchers_variables_give_the_placement(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert placement()._replace(addresses=()) == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"TF_CONFIG": "{cluster"}, "must look like"),
        ({"TF_CONFIG": "[]"}, "must look like"),
        (tf_config(0, worker=["a", "b"]), "must look like"),
        (tf_config(0, "ps", worker=["a:1"], ps=["b:1"]), "must look like"),
        (tf_config(2, worker=["a:1", "b:1"]), "from 0 to 1"),
        (tf_config(0, worker=["a:1", "a:1"]), "a port of its own"),
        (tf_config(0, worker=["a:1", "b:70000"]), "from 1 to 65535"),
        (tf_config(1e999, worker=["a:1"]), "must look like"),
        ({"TF_CONFIG": "[" * 100_000}, "must look like"),
        (HOROVODRUN | {"HOROVOD_RANK": "8"}, "HOROVOD_RANK must be a number from 0 to 7"),
        (HOROVODRUN | {"HOROVOD_RANK": "²"}, "HOROVOD_RANK must be"),
        (HOROVODRUN | {"HOROVOD_SIZE": "-8"}, "HOROVOD_SIZE must be"),
        (HOROVODRUN | {"HOROVOD_SIZE": "9" * 5000}, "from 1 to 65536"),
        (HOROVODRUN | {"HOROVOD_LOCAL_SIZE": "0"}, "HOROVOD_LOCAL_SIZE must be"),
        (MPICH | {"MPI_LOCALRANKID": "4"}, "MPI_LOCALRANKID must be a number from 0 to 3"),
        (SRUN | {"SLURM_NODEID": "3"}, "SLURM_NODEID must be a number from 0 to 2"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": ""}, "does not add up to 11 tasks"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "4(x99999999999)"}, "does not add up to 11 tasks"),
    ],
)
def test_a_bad_variable_is_explained(monkeypatch, environment, message):
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(UserError, match=message):
        placement()


def slurm_task(nodes, layout, size, task, node, local):
    """Returns the variables that srun sets for a task. `node` is an index and a name."""
    node_index, node_name = node
    return {
        "SLURM_JOB_ID": "1000",
        "SLURM_STEP_NODELIST": nodes,
        "SLURM_STEP_TASKS_PER_NODE": layout,
        "SLURM_STEP_NUM_TASKS": str(size),
        "SLURM_PROCID": str(task),
        "SLURM_NODEID": str(node_index),
        "SLURMD_NODENAME": node_name,
        "SLURM_LOCALID": str(local),
    }


@pytest.mark.parametrize("cyclic", [False, True])
@pytest.mark.parametrize(
    ("nodes", "names"),
    [
        ("node[9-10]", ["node9", "node10"]),
        ("zeta,gpu[08-10,7],alpha", ["zeta", "gpu08", "gpu09", "gpu10", "gpu7", "alpha"]),
        ("r[9-10]n[1,2]-ib", ["r9n1-ib", "r9n2-ib", "r10n1-ib", "r10n2-ib"]),
    ],
)
def test_each_slurm_task_is_listed_at_its_own_node(monkeypatch, nodes, names, cyclic):
    count = len(names)
    places = []
    for task in range(2 * count):
        if cyclic:  # srun deals the tasks to the nodes in turn.
            local, node = divmod(task, count)
        else:
            node, local = divmod(task, 2)
        variables = slurm_task(nodes, f"2(x{count})", 2 * count, task, (node, names[node]), local)
        monkeypatch.setattr(os, "environ", variables)
        place = with_slurm_addresses(placement())
        places.append(place)
        assert place.addresses[place.rank] == (names[node], 12000 + local)
    assert places[0].rank == 0 and len({place.rank for place in places}) == 2 * count
    assert all(place.addresses == places[0].addresses for place in places)


@pytest.mark.parametrize(
    ("nodes", "task", "node"),
    [
        ("a,b", 0, (1, "b")),  # --distribution=arbitrary, with task 0 elsewhere.
        ("b,a", 1, (1, "b")),
        ("a", 1, (1, "b")),  # One part of a heterogeneous job.
        ("n[1-999999999999]", 1, (1, "n2")),
        ("", 1, (1, "b")),
    ],
)
def test_a_slurm_layout_without_known_addresses_is_refused(monkeypatch, nodes, task, node):
    monkeypatch.setattr(os, "environ", slurm_task(nodes, "1(x2)", 2, task, node, 0))
    with pytest.raises(UserError, match="--distribution=block"):
        with_slurm_addresses(placement())


def test_an_srun_typed_at_a_slurm_prompt_starts_real_ranks(tmp_path):
    """They inherit SLURM_PTY_PORT, and run under a slurmstepd that gives them no terminal."""
    daemon = shutil.copy(shutil.which("bash"), tmp_path / "slurmstepd")
    task = "from transformer_xl.distributed.cluster import placement; print(placement().size)"
    environment = os.environ | SRUN | {"SLURM_PTY_PORT": "40000"}
    command = [daemon, "-c", '"$@"; exit', "-", sys.executable, "-c", task]
    assert subprocess.check_output(command, env=environment, start_new_session=True) == b"11\n"
