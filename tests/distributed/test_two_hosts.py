"""The commands of docs/guides/many-gpus.md, between two network namespaces."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from reference_cases import assert_trained_weights, train_flags
from running import (
    ENDLESS,
    TRAIN,
    Job,
    need_horovod,
    need_program,
    run,
    soak,
    tiny_run_flags,
    write_program,
)
from support import ROOT

ADDRESSES = ("10.77.0.9", "10.77.0.10")  # As text, they sort the other way.
NAMESPACES = tuple(f"txl-{os.getpid()}-{host}" for host in (1, 2))
CASE = ("base_like", 1)

# A mock of ssh, which runs the command on the second host.
SSH = f"""#!/bin/bash
while [[ $1 != {ADDRESSES[1]} ]]; do shift || exit 255; done
shift
while [[ $1 == -* ]]; do shift 2; done
exec ip netns exec {NAMESPACES[1]} unshare --uts bash -c "hostname node2; $*"
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture
def environment(tmp_path):
    """Makes two hosts whose only link is to each other, and the environment for running on them."""
    need_program("ip")
    with contextlib.ExitStack() as stack:
        for namespace in NAMESPACES:
            try:
                ip(f"netns add {namespace}")
            except subprocess.CalledProcessError:
                pytest.skip("needs the right to make network namespaces")
            stack.callback(ip, f"netns delete {namespace}")
        ip(f"-n {NAMESPACES[0]} link add eth0 type veth peer name eth0 netns {NAMESPACES[1]}")
        for namespace, address in zip(NAMESPACES, ADDRESSES, strict=True):
            ip(f"-n {namespace} address add {address}/24 dev eth0")
            ip(f"-n {namespace} link set eth0 up")
            ip(f"-n {namespace} link set lo up")
        write_program(tmp_path / "ssh", SSH)
        yield os.environ | {
            "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHON": sys.executable,
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }


def manual_command(start, flags, *, host=0, per_host=1):
    """Returns the manual's command that begins with `start`, with `per_host` ranks for its 8."""
    manual = (ROOT / "docs" / "guides" / "many-gpus.md").read_text("utf-8")
    (script,) = re.findall(rf"```bash\n({start}.*?)\n```", manual, re.DOTALL)
    script = re.sub(r"\b(8|16)\b", lambda n: str(int(n[1]) // 8 * per_host), script)
    script = script.replace("node1", ADDRESSES[0]).replace("node2", ADDRESSES[1])
    script = f"cd {shlex.quote(str(ROOT))}; INDEX={host}; {script} {shlex.join(flags)}"
    return ["ip", "netns", "exec", NAMESPACES[host], "bash", "-c", script]


@pytest.mark.parametrize("launcher", [soak("horovodrun"), soak("mpirun")])
def test_horovod_trains_on_two_hosts(launcher, environment, tmp_path):
    need_horovod()
    if launcher == "mpirun":
        need_program("mpirun")
    output = run(*manual_command(launcher, train_flags(*CASE, tmp_path / "model")), env=environment)
    assert "Backend: Horovod, 2 x " in output
    assert_trained_weights(*CASE, tmp_path / "model")


@pytest.mark.parametrize("per_host", [soak(1), soak(2)])
def test_tf_distribute_trains_on_two_hosts(per_host, environment, tmp_path):
    first, second = (
        manual_command(
            "export", train_flags(*CASE, tmp_path / f"on-{host}"), host=host, per_host=per_host
        )
        for host in (0, 1)
    )
    with Job(*second, env=environment) as other:
        assert f"Backend: tf.distribute, {2 * per_host} x " in run(*first, env=environment)
        assert other.finish() == 0
    assert_trained_weights(*CASE, tmp_path / "on-0")
    assert not (tmp_path / "on-1").exists()


@pytest.mark.soak
def test_slurm_tasks_in_cyclic_distribution_find_each_other(environment, tmp_path):
    with contextlib.ExitStack() as stack:
        jobs = []
        for task in range(4):
            local, node = divmod(task, 2)
            variables = {"JOB_ID": 7, "PROCID": task, "NODEID": node, "LOCALID": local}
            variables |= {"STEP_NODELIST": "10.77.0.[9-10]", "STEP_NUM_TASKS": 4}
            variables |= {"STEP_TASKS_PER_NODE": "2(x2)"}
            slurm = {f"SLURM_{name}": str(value) for name, value in variables.items()}
            command = ["ip", "netns", "exec", NAMESPACES[node], *TRAIN]
            flags = train_flags(*CASE, tmp_path / "model")
            jobs.append(stack.enter_context(Job(*command, *flags, env=environment | slurm)))
        assert [job.finish() for job in jobs] == [0] * 4
        assert "Backend: tf.distribute, 4 x " in jobs[0].output
    assert_trained_weights(*CASE, tmp_path / "model")


@pytest.mark.soak
def test_tf_distribute_gives_up_on_a_silent_host(environment, tmp_path):
    flags = [*tiny_run_flags(tmp_path), *ENDLESS]
    with (
        Job(*manual_command("export", flags, host=0), env=environment) as first,
        Job(*manual_command("export", flags, host=1), env=environment) as second,
    ):
        first.wait_for("step 3 |")
        ip(f"-n {NAMESPACES[1]} link set eth0 down")
        assert (first.finish(60), second.finish(10)) == (75, 75)
        assert "rank 0 lost contact" in first.output


@pytest.mark.soak
def test_horovod_gives_up_on_a_silent_host(environment, tmp_path):
    need_horovod()
    with Job(
        *manual_command("horovodrun", [*tiny_run_flags(tmp_path), *ENDLESS]), env=environment
    ) as job:
        job.wait_for("step 3 |")
        ip(f"-n {NAMESPACES[1]} link set eth0 down")
        # horovodrun ends any failed job with a traceback of its own. The ranks must have none.
        assert job.finish(60, forbidden="<stderr>:Traceback") != 0
        assert "rank 0 lost contact" in job.output
