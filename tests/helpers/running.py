"""Starts real ranks for the tests, watches them, and leaves none behind."""

import contextlib
import functools
import importlib.util
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import filelock
import psutil
import pytest
from support import MAIN, as_flags, shared

BACKENDS = HOROVOD, STRATEGY = "Horovod", "tf.distribute"
TRAIN = [sys.executable, str(MAIN), "train"]
HOROVODRUN = [sys.executable, "-m", "horovod.runner.launch"]
ENDLESS = ["--train_steps=1000000", "--learning_rate=0.0001"]
FLOAT16 = ["--amp", "--amp_dtype=float16"]
_USER_CACHE = os.environ.get("XDG_CACHE_HOME", "")  # Read before the tests get their own.


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def need_horovod():
    if not importlib.util.find_spec("horovod"):
        pytest.skip("needs Horovod: run tf/scripts/install_horovod.sh")


def need_program(name):
    if not shutil.which(name):
        pytest.skip(f"needs {name}")


def on(backend, ranks):
    """The flags for `ranks` ranks of an backend."""
    if backend == HOROVOD:
        need_horovod()
    return [f"--ranks={ranks}", f"--horovod={backend == HOROVOD}"]


def with_gpus(count=1):
    """The environment in which the stand-in shows `count` GPUs, although the tests hide all."""
    kept = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return kept | {"FAKE_GPUS": str(count), "PYTHON": sys.executable, "XDG_CACHE_HOME": _USER_CACHE}


@functools.cache
def _stand_in():
    """The variables that the stand-in's script sets, once it has built its libraries."""
    show = [sys.executable, "-Sc", "import json, os; print(json.dumps(dict(os.environ)))"]
    lock = Path(tempfile.gettempdir(), f"txl-stand-in-{os.getuid()}.lock")
    with filelock.FileLock(lock):  # Two workers must not build them at once.
        output = run(shared("tools/gpu_stand_in/run"), *show, env=with_gpus())
    return json.loads(output.splitlines()[-1])


def on_stand_in(*command, gpus=1, status=0, pips_ptxas=True, driver_only=False, **variables):
    """Runs a command on the stand-in GPU, whose kernels compute nothing. Returns its output.

    The stand-in's script tells XLA where ptxas is. Here it lies where pip puts it, as for a user.
    """
    told, xla_flags = _stand_in()["XLA_FLAGS"].split(" ", 1)
    site = str(Path(told.removeprefix("--xla_gpu_cuda_data_dir=")).parents[1])
    environment = with_gpus(gpus) | {
        "LD_LIBRARY_PATH": _stand_in()["LD_LIBRARY_PATH"] + "/driver-only" * driver_only,
        "XLA_FLAGS": xla_flags,
        "PYTHONPATH": site * pips_ptxas,
    }
    return run(*command, status=status, env=environment | variables)


def tiny_run(folder):
    """The flags of a run that starts quickly. Its corpus has no records yet."""
    words, corpus = random.Random(0), folder / "corpus"
    corpus.mkdir(exist_ok=True)
    for split in ("train", "valid", "test"):
        lines = (" ".join(f"w{words.randrange(40)}" for _ in range(12)) for _ in range(300))
        (corpus / f"{split}.txt").write_text("\n".join(lines) + "\n")
    sizes = as_flags(n_layer=1, d_model=16, d_embed=16, n_head=2, d_head=8, d_inner=16)
    return sizes + as_flags(
        data_dir=corpus,
        dataset="wt2",
        model_dir=folder / "model",
        raport_file=folder / "report.json",
        tgt_len=16,
        mem_len=16,
        train_batch_size=8,
        warmup_steps=0,
        log_interval=1,
        jit_optimizer=False,
    )


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
    return True


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Job(contextlib.AbstractContextManager):
    """A command in the background, in a process group of its own, as a shell would start it."""

    def __init__(self, *command, **options):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        self.process = psutil.Popen(
            list(map(str, command)), preexec_fn=os.setpgrp, **streams, **options
        )
        self._seen = set()

    def __exit__(self, *error):
        for process in [*self.descendants(), self.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._log.close()

    @property
    def output(self):
        with open(self._log.name, errors="replace") as log:  # noqa: PTH123
            return log.read()

    def descendants(self):
        """Those still alive, including any that were seen before and have lost their parent."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update(self.process.children(recursive=True))
        return sorted(filter(is_alive, self._seen), key=lambda process: process.pid)

    def wait_for(self, text, count=1):
        wait_until(lambda: self.output.count(text) >= count or not is_alive(self.process), 600)
        assert self.output.count(text) >= count, self.output
        self.descendants()

    def finish(self, seconds=600, forbidden="Traceback"):
        """Returns the exit status, once neither the command nor anything it started is left."""
        ended = wait_until(lambda: not (self.descendants() or is_alive(self.process)), seconds)
        assert ended, f"Left: {self.descendants()}\n{self.output}"
        assert forbidden not in self.output, self.output
        return self.process.wait()


def run(*command, status=0, **options):
    with Job(*command, **options) as job:
        assert job.finish() == status, job.output
        return job.output
