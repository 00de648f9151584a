"""The supervisor's handling of signals and deaths, on ranks that need no TensorFlow."""

import os
import signal
import sys

import pytest
from running import Job

SUPERVISE = """
import sys
from transformer_xl.distributed import supervisor
supervisor._GRACE_SECONDS = 3
ranks = {rank: {"RANK": str(rank)} for rank in range(3)}
sys.exit(supervisor.run_ranks([sys.executable, "-uc", sys.argv[1]], ranks))
"""
# Prints each signal that it gets. Once the file `go` exists, it exits with the status in that file.
WAITING_RANK = """
import os, signal, sys, time
for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
    signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
os.write(1, b"ready\\n")
while not os.path.exists("go"):
    time.sleep(0.02)
sys.exit(int(open("go").read() or 143))
"""


@pytest.fixture
def waiting_ranks(tmp_path):
    with Job(sys.executable, "-c", SUPERVISE, WAITING_RANK, cwd=tmp_path) as job:
        job.wait_for("ready", 3)
        yield job


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_each_rank_once(waiting_ranks, tmp_path, number):
    os.killpg(waiting_ranks.process.pid, number)  # As a terminal does.
    waiting_ranks.wait_for(f"got {number:d}", 3)
    waiting_ranks.process.terminate()
    (tmp_path / "go").touch()
    assert waiting_ranks.finish(60) == 128 + number
    assert waiting_ranks.output.count("got") == 3


def test_nohup_is_obeyed(tmp_path):
    with Job("nohup", sys.executable, "-c", SUPERVISE, WAITING_RANK, cwd=tmp_path) as job:
        job.wait_for("ready", 3)
        job.process.send_signal(signal.SIGHUP)
        job.process.terminate()
        job.wait_for(f"got {signal.SIGTERM:d}", 3)
        (tmp_path / "go").touch()
        assert job.finish(60) == 128 + signal.SIGTERM
        assert job.output.count("got") == 3


def test_an_error_after_a_signal_is_not_hidden(waiting_ranks, tmp_path):
    waiting_ranks.process.terminate()
    waiting_ranks.wait_for("got", 3)
    (tmp_path / "status").write_text("1")
    (tmp_path / "status").rename(tmp_path / "go")
    assert waiting_ranks.finish(60) == 1


def test_a_second_ctrl_c_ends_the_ranks(waiting_ranks):
    waiting_ranks.process.send_signal(signal.SIGINT)
    waiting_ranks.wait_for("got", 3)
    waiting_ranks.process.send_signal(signal.SIGINT)
    assert waiting_ranks.finish(60) == 130


def test_killing_the_launcher_leaves_no_rank(waiting_ranks):
    waiting_ranks.process.kill()
    assert waiting_ranks.finish(60) == -signal.SIGKILL


def test_ranks_that_do_not_notice_a_death_are_ended(waiting_ranks):
    waiting_ranks.descendants()[1].kill()
    assert waiting_ranks.finish(60) == 137
    assert "Error: rank 1 was ended by SIGKILL" in waiting_ranks.output


@pytest.mark.parametrize(
    ("statuses", "status", "shown"),
    [
        ((0, 0, 0), 0, ["from 0"]),
        ((1, 1, 1), 1, ["from 0"]),
        ((75, 75, 3), 3, ["from 0", "[rank 2] from 2"]),
    ],
)
def test_only_the_first_rank_and_the_one_at_fault_are_shown(statuses, status, shown):
    rank = "import os, sys; r = int(os.environ['RANK']); print('from', r, file=sys.stderr)"
    with Job(sys.executable, "-c", SUPERVISE, f"{rank}; sys.exit({statuses}[r])") as job:
        assert job.finish(60) == status
        assert job.output.splitlines() == shown
