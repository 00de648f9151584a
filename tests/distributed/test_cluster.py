"""A process learns its place from whichever launcher started it."""

import json
import os

import pytest

from transformer_xl.distributed.cluster import Placement, Workers, placement
from transformer_xl.errors import UserError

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
        (SRUN | OPEN_MPI, Placement(5, 8, 1, 4, "mpirun")),
        (tf_config(2, worker=["a:1", "b:1", "a:2"]), Placement(2, 3, 1, 2, "TF_CONFIG")),
        (tf_config(0, chief=["a:1"], worker=["b:1"]), Placement(1, 2, 0, 1, "TF_CONFIG")),
    ],
)
def test_placement(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert placement() == expected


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
    ],
)
def test_a_bad_tf_config_is_explained(monkeypatch, environment, message):
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(UserError, match=message):
        placement()


def test_a_host_stands_for_its_ranks_on_consecutive_ports():
    ranks = Workers((("a", 2000), ("b", 3000)), index=1).each_host_times(2)
    assert [rank.placement() for rank in ranks] == [
        Placement(2, 4, 0, 2, "TF_CONFIG"),
        Placement(3, 4, 1, 2, "TF_CONFIG"),
    ]
    assert ranks[0].addresses == (("a", 2000), ("a", 2001), ("b", 3000), ("b", 3001))
