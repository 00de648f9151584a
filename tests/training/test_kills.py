"""Real processes that are really killed end with the same state as an undisturbed run."""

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
    """Starts training, and returns the process once it has logged `steps` steps."""
    process = subprocess.Popen([sys.executable, MAIN, *flags], stderr=subprocess.PIPE, text=True)
    lines = []
    for line in process.stderr:
        lines.append(line)
        if sum("tensorflow:step " in line for line in lines) == steps:
            return process
    raise AssertionError("".join(lines))


def stop_within_a_save(process, folder):
    """Suspends the process while it saves, so that it cannot finish before the kill arrives."""
    while process.poll() is None:
        if not (folder / ".saving").exists():
            continue
        process.send_signal(signal.SIGSTOP)
        while psutil.Process(process.pid).status() not in ("stopped", "zombie"):
            pass
        if (folder / ".saving").exists():
            return
        process.send_signal(signal.SIGCONT)


def kill_during_run(flags, folder, generator, *, in_a_save):
    """Starts a run and kills it after its first save. Returns whether the kill hit a save."""
    with start(flags, steps=generator.randint(3, 6)) as process:
        parent = psutil.Process(process.pid)
        ranks = parent.children(recursive=True)
        time.sleep(generator.uniform(0, 0.05))
        if in_a_save:
            stop_within_a_save(process, folder)
        generator.choice([parent, *ranks]).kill()  # Any one rank may die, or their launcher.
        process.send_signal(signal.SIGCONT)
        assert process.wait(90) != 0
        _, survivors = psutil.wait_procs(ranks, 60)
        assert all(survivor.status() == "zombie" for survivor in survivors)
    return (folder / ".saving").exists()


@pytest.mark.parametrize(("kills", "ranks"), [(1, 1), soak(50, 1), soak(50, 2)])
def test_kills_within_saves_and_at_random_change_nothing(kills, ranks, tiny_corpus, tmp_path):
    steps = (100 + 20 * kills) // ranks
    options = tiny.BUSY | {"train_steps": steps, "save_steps": 2, "log_interval": 1, "ranks": ranks}
    run = run_here if ranks == 1 else run_process  # Only what is killed has to be a process.
    undisturbed = tmp_path / "undisturbed"
    run(*tiny.train_flags(tiny_corpus, undisturbed, **options), "--save_steps=0")

    killed = tmp_path / "killed"
    flags = tiny.train_flags(tiny_corpus, killed, **options)
    generator = random.Random(kills)
    hit_a_save = [
        kill_during_run(flags, killed, generator, in_a_save=kill % 2 == 0) for kill in range(kills)
    ]
    assert any(hit_a_save)
    assert "Resuming from" in run(*flags, "--save_steps=0").stderr
    np.testing.assert_equal(read_checkpoint(killed), read_checkpoint(undisturbed))


@pytest.mark.slow
def test_sigterm_finishes_the_step_and_saves(tiny_corpus, tmp_path):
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
