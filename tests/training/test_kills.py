"""Real processes, really killed, end with the state of a run that never was."""

import random
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import tiny
from running import soak
from support import MAIN, read_checkpoint, run_here, run_process


def start(flags, steps=1):
    """A training process that has just logged that many steps."""
    process = subprocess.Popen([sys.executable, MAIN, *flags], stderr=subprocess.PIPE, text=True)
    lines = []
    for line in process.stderr:
        lines.append(line)
        if sum("tensorflow:step " in line for line in lines) == steps:
            return process
    raise AssertionError("".join(lines))


def kill_during_run(flags, folder, chance, *, in_a_save):
    """Returns whether the kill fell into a save."""
    with start(flags, chance.randint(3, 6)) as process:  # Past a save, so each restart resumes.
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
        time.sleep(chance.uniform(0, 0.05))
        while in_a_save and process.poll() is None:
            if (folder / ".saving").exists():
                # Held still, a lone process cannot finish the save before the kill arrives.
                process.send_signal(signal.SIGSTOP)
                while family[0].status() not in ("stopped", "zombie"):
                    pass
                if (folder / ".saving").exists():
                    break
                process.send_signal(signal.SIGCONT)
        # Of several ranks, any one may die, or their launcher.
        chance.choice(family).kill()
        process.send_signal(signal.SIGCONT)
        assert process.wait(90) != 0
        assert not [p for p in psutil.wait_procs(family[1:], 60)[1] if p.status() != "zombie"]
    return (folder / ".saving").exists()


@pytest.mark.parametrize(("kills", "ranks"), [(1, 1), soak(50, 1), soak(50, 2)])
def test_sigkill_within_saves_and_at_random_moments(kills, ranks, tiny_corpus, tmp_path):
    steps = (100 + 20 * kills) // ranks
    options = tiny.BUSY | {"train_steps": steps, "save_steps": 2, "log_interval": 1, "ranks": ranks}
    calm, killed = tmp_path / "calm", tmp_path / "killed"
    run = run_here if ranks == 1 else run_process  # Only what is killed has to be a process.
    run(*tiny.train_flags(tiny_corpus, calm, **options), "--save_steps=0")
    flags, chance = tiny.train_flags(tiny_corpus, killed, **options), random.Random(kills)
    in_saves = sum(
        kill_during_run(flags, killed, chance, in_a_save=i % 2 == 0) for i in range(kills)
    )
    assert in_saves
    assert "Resuming from" in run(*flags, "--save_steps=0").stderr
    np.testing.assert_equal(read_checkpoint(killed), read_checkpoint(calm))


@pytest.mark.slow
def test_sigterm_finishes_the_update_and_saves(tiny_corpus, tmp_path):
    flags = tiny.train_flags(tiny_corpus, tmp_path / "m", train_steps=10**6, log_interval=1)
    with start(flags) as process:
        process.terminate()
        log = process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert f"Stopped at step {read_checkpoint(tmp_path / 'm')['global_step']}." in log


@pytest.mark.slow
def test_ctrl_c_saves_even_when_it_also_ends_the_logs_reader(tiny_corpus, tmp_path):
    flags = tiny.train_flags(tiny_corpus, tmp_path / "m", train_steps=10**6, log_interval=1)
    with start(flags) as process:
        process.stderr.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode != 0
    assert read_checkpoint(tmp_path / "m")["global_step"] > 0


@pytest.mark.soak
def test_memory_stays_flat_over_20000_steps(tmp_path):
    corpus = tiny.write_corpus(tmp_path / "corpus", words=3000, lines=5000)
    options = {"train_steps": 20_000, "log_interval": 1000, "save_steps": 1000}
    flags = tiny.train_flags(
        corpus, tmp_path / "m", **options, cutoffs="200,1000", eval_interval=1000
    )
    with start(flags) as process:
        memory = psutil.Process(process.pid).memory_info
        sizes = [memory().rss / 1e6 for line in process.stderr if "tensorflow:step " in line]
    print("Resident MB at every 1000th step from 2000:", *map(round, sizes))
    assert process.returncode == 0
    assert max(sizes) < 1.03 * sizes[1]
