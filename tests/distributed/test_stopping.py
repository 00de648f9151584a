"""Real training runs that are stopped, resumed, broken or refused."""

import contextlib
import fcntl
import importlib.util
import ipaddress
import os
import re
import shutil
import signal
import subprocess
import termios
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from running import (
    ENDLESS,
    HOROVOD,
    HOROVODRUN_TWO_RANKS,
    STRATEGY,
    TRAIN,
    Job,
    need_horovod,
    need_program,
    rank_flags,
    run,
    slow,
    soak,
    tiny_run_flags,
)
from support import read_checkpoint, run_here


def listening_addresses(job):
    """Returns the local addresses on which the job listens, as `ss` writes them."""
    need_program("ss")
    pids = {process.pid for process in [job.process, *job.descendants()]}
    lines = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    ours = [line for line in lines if pids & set(map(int, re.findall(r"pid=(\d+)", line)))]
    return [line.split()[3].rpartition(":")[0].strip("[]") for line in ours]


@pytest.mark.parametrize(
    ("backend", "number"),
    [
        soak(STRATEGY, signal.SIGTERM),
        soak(HOROVOD, signal.SIGTERM),
        soak(HOROVOD, signal.SIGINT),
        soak(HOROVOD, signal.SIGHUP),
    ],
)
def test_a_signal_saves_and_the_resumed_run_equals_an_undisturbed_one(backend, number, tmp_path):
    stopped = tmp_path / "stopped"
    undisturbed = tmp_path / "undisturbed"
    # With a constant learning rate, the run's length can be chosen after the signal.
    command = [
        *TRAIN,
        *tiny_run_flags(tmp_path),
        *rank_flags(backend, 2),
        *ENDLESS,
        "--min_lr_ratio=1",
    ]
    with Job(*command, f"--model_dir={stopped}") as job:
        job.wait_for("step 3 |")
        os.killpg(job.process.pid, number)
        assert job.finish() == 128 + number
        assert "Error" not in job.output

    command.append(f"--train_steps={read_checkpoint(stopped)['global_step'] + 5}")
    assert "Resuming from" in run(*command, f"--model_dir={stopped}")
    run(*command, f"--model_dir={undisturbed}")
    np.testing.assert_equal(read_checkpoint(stopped), read_checkpoint(undisturbed))


@pytest.mark.parametrize("ranks", [slow(1), soak(2)])
def test_closing_the_terminal_saves(ranks, tmp_path):
    window, terminal = os.openpty()
    with psutil.Popen(
        [*TRAIN, *tiny_run_flags(tmp_path), *rank_flags(STRATEGY, ranks), *ENDLESS],
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as process:
        os.close(terminal)
        try:
            with open(window, errors="replace") as screen:  # noqa: PTH123
                assert any("step 3 |" in line for line in screen)
            assert process.wait(120) == 128 + signal.SIGHUP
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    assert read_checkpoint(tmp_path / "model")["global_step"] >= 3


@pytest.mark.parametrize("backend", [soak(HOROVOD), soak(STRATEGY)])
def test_two_different_signals_end_in_the_status_of_one(backend, tmp_path):
    with Job(*TRAIN, *tiny_run_flags(tmp_path), *rank_flags(backend, 2), *ENDLESS) as job:
        job.wait_for("step 3 |")
        ranks = job.descendants()
        for rank in ranks:  # Both signals should arrive within one step.
            rank.suspend()
        for rank, number in zip(ranks, (signal.SIGINT, signal.SIGTERM), strict=True):
            rank.send_signal(number)
        for rank in ranks:
            rank.resume()
        assert job.finish() in (128 + signal.SIGINT, 128 + signal.SIGTERM)
        assert "Error" not in job.output
    assert read_checkpoint(tmp_path / "model")["global_step"] >= 3


@pytest.fixture(
    scope="module",
    params=[soak((HOROVOD, 1)), slow((STRATEGY, 1)), soak((HOROVOD, 0)), soak((STRATEGY, 0))],
    ids=str,
)
def killed_run(request, tmp_path_factory):
    """A run of two ranks, one of which was killed while they trained."""
    backend, victim = request.param
    flags = tiny_run_flags(tmp_path_factory.mktemp("killed"))
    with Job(*TRAIN, *flags, *rank_flags(backend, 2), *ENDLESS) as job:
        job.wait_for("step 3 |")
        addresses = listening_addresses(job)
        job.descendants()[victim].kill()
        status = job.finish(60)
        return SimpleNamespace(victim=victim, addresses=addresses, status=status, output=job.output)


def test_no_port_is_open_to_other_machines(killed_run):
    assert killed_run.addresses
    for address in killed_run.addresses:
        assert address.endswith("%lo") or ipaddress.ip_address(address).is_loopback


def test_the_death_of_a_rank_ends_the_run_and_is_reported(killed_run):
    assert killed_run.status == 128 + signal.SIGKILL
    assert f"Error: rank {killed_run.victim} was ended by SIGKILL" in killed_run.output
    assert ("rank 0 lost contact" in killed_run.output) == (killed_run.victim == 1)


@pytest.mark.parametrize("launcher", [soak("horovodrun"), soak("mpirun")])
def test_a_signal_to_one_rank_of_another_launcher_saves(launcher, tmp_path):
    need_horovod()
    need_program("mpirun")
    start = {
        "horovodrun": HOROVODRUN_TWO_RANKS,
        "mpirun": ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"],
    }[launcher]
    with Job(*start, *TRAIN, *tiny_run_flags(tmp_path), *ENDLESS) as job:
        job.wait_for("step 3 |")
        ranks = [p for p in job.descendants() if p.cmdline()[:2] == TRAIN[:2]]
        ranks[-1].terminate()
        job.wait_for("Stopped at step")
        assert psutil.wait_procs([job.process], 60)[1] == []
    assert read_checkpoint(tmp_path / "model")["global_step"] >= 3


@pytest.fixture
def broken_horovod(tmp_path):
    """An environment whose Horovod has a library that does not load."""
    need_horovod()
    package = Path(importlib.util.find_spec("horovod").origin).parent
    copy = shutil.copytree(package, tmp_path / "site" / "horovod")
    for library in copy.rglob("*.so"):
        library.write_bytes(b"")
    return os.environ | {"PYTHONPATH": str(copy.parent)}


@pytest.mark.soak
@pytest.mark.parametrize("fault", ["--nohorovod", "does not load"])
def test_horovodrun_without_horovod_is_refused(fault, broken_horovod, tmp_path):
    # horovodrun would notice a broken Horovod on its own host, but not on another.
    broken = ["env", f"PYTHONPATH={broken_horovod['PYTHONPATH']}", *TRAIN]
    rank = [*TRAIN, fault] if fault == "--nohorovod" else broken
    command = [*HOROVODRUN_TWO_RANKS, *rank]
    result = subprocess.run([*command, *tiny_run_flags(tmp_path)], capture_output=True, text=True)
    assert result.returncode != 0
    assert re.search(
        f"Error: horovodrun started 2 ranks, which need Horovod.*{fault}", result.stderr
    )
    assert not (tmp_path / "model").exists()


@pytest.mark.soak
def test_a_broken_horovod_is_replaced_by_tf_distribute(broken_horovod, tmp_path):
    output = run(*TRAIN, *tiny_run_flags(tmp_path), "--ranks=2", env=broken_horovod)
    assert "Horovod does not work" in output
    assert "Backend: tf.distribute, 2 x " in output


@pytest.mark.soak
def test_ports_that_cannot_be_closed_stay_open_only_if_asked(tmp_path):
    """As on a system without SO_BINDTODEVICE."""
    (tmp_path / "sitecustomize.py").write_text("import socket; del socket.SO_BINDTODEVICE")
    command = [*TRAIN, *tiny_run_flags(tmp_path), *rank_flags(STRATEGY, 2), "--train_steps=1"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert "add --open_ports" in run(*command, env=environment, status=1)
    assert "Model saved" in run(*command, "--open_ports", env=environment)


def test_a_batch_that_does_not_divide_among_the_ranks_is_refused_before_any_work(tmp_path):
    result = run_here("train", *tiny_run_flags(tmp_path), "--ranks=3", status=1)
    assert "--train_batch_size=6 or 9, or a rank count of 2 or 4" in result.stderr
    assert not (tmp_path / "corpus" / "tfrecords").exists()
