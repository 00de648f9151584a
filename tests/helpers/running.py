"""Starts real processes and ranks for the tests, watches them, and leaves none behind."""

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

# The backends, by the names that the log gives them.
HOROVOD = "Horovod"
STRATEGY = "tf.distribute"
BACKENDS = (HOROVOD, STRATEGY)

TRAIN = [sys.executable, str(MAIN), "train"]
HOROVODRUN = [sys.executable, "-m", "horovod.runner.launch"]
HOROVODRUN_TWO_RANKS = [*HOROVODRUN, "--gloo", "--network-interface", "lo", "-np", "2"]
ENDLESS = ["--train_steps=1000000", "--learning_rate=0.0001"]
FLOAT16 = ["--amp", "--amp_dtype=float16"]

# The mock GPU keeps its libraries in the user's cache. This is read before the tests get their own.
_USER_CACHE = os.environ.get("XDG_CACHE_HOME", "")


def slow(*values):
    """Returns a case for `parametrize` that `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def soak(*values):
    """Returns a case for `parametrize` that `make soak` runs."""
    return pytest.param(*values, marks=pytest.mark.soak)


def need_horovod():
    if not importlib.util.find_spec("horovod"):
        pytest.skip("needs Horovod: run tf/scripts/install_horovod.sh")


def need_program(name):
    if not shutil.which(name):
        pytest.skip(f"needs {name}")


def rank_flags(backend, ranks):
    """Returns the flags that train on `ranks` ranks of a backend."""
    if backend == HOROVOD:
        need_horovod()
    return [f"--ranks={ranks}", f"--horovod={backend == HOROVOD}"]


def tiny_run_flags(folder):
    """Writes a corpus into `folder`, and returns the flags of a run on it that starts quickly."""
    generator = random.Random(0)
    corpus = folder / "corpus"
    corpus.mkdir(exist_ok=True)
    for split in ("train", "valid", "test"):
        lines = (" ".join(f"w{generator.randrange(40)}" for _ in range(12)) for _ in range(300))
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
        train_steps=2,
        warmup_steps=0,
        log_interval=1,
        jit_optimizer=False,
    )


def write_program(path, text):
    """Writes an executable file, such as a mock of one of the system's programs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def with_gpus(count=1):
    """Returns the environment in which the mock shows `count` GPUs, although the tests hide all."""
    environment = dict(os.environ)
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    environment.update(FAKE_GPUS=str(count), PYTHON=sys.executable, XDG_CACHE_HOME=_USER_CACHE)
    return environment


@functools.cache
def mock_gpu_variables():
    """Builds the mock of NVIDIA's libraries, and returns the environment that its script sets."""
    show = [sys.executable, "-Sc", "import json, os; print(json.dumps(dict(os.environ)))"]
    lock = Path(tempfile.gettempdir(), f"txl-mock-gpu-{os.getuid()}.lock")
    with filelock.FileLock(lock):  # Two workers must not build it at once.
        output = run(shared("tools/gpu_stand_in/run"), *show, env=with_gpus())
    return json.loads(output.splitlines()[-1])


def on_mock_gpu(*command, gpus=1, status=0, pips_ptxas=True, driver_only=False, **variables):
    """Runs a command on mock GPUs, whose kernels compute nothing, and returns its output.

    With `pips_ptxas`, the assembler lies where pip would put it. `driver_only` leaves out CUDA's
    libraries. `variables` are added to the environment.
    """
    mock = mock_gpu_variables()
    # The script's first flag tells XLA where ptxas is. The product should find it without that.
    ptxas_flag, other_xla_flags = mock["XLA_FLAGS"].split(" ", 1)
    site_packages = Path(ptxas_flag.removeprefix("--xla_gpu_cuda_data_dir=")).parents[1]
    libraries = Path(mock["LD_LIBRARY_PATH"])
    environment = with_gpus(gpus) | {
        "LD_LIBRARY_PATH": str(libraries / "driver-only" if driver_only else libraries),
        "XLA_FLAGS": other_xla_flags,
        "PYTHONPATH": str(site_packages) if pips_ptxas else "",
    }
    return run(*command, status=status, env=environment | variables)


def wait_until(condition, seconds):
    """Returns whether `condition()` became true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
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
        self.process = psutil.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            preexec_fn=os.setpgrp,
            **options,
        )
        self._seen_descendants = set()

    def __exit__(self, *error):
        for process in [*self.descendants(), self.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._log.close()

    @property
    def output(self):
        """Standard output and standard error so far, together."""
        return Path(self._log.name).read_text(errors="replace")

    def descendants(self):
        """Returns the living descendants, with any seen earlier that have lost their parent."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen_descendants.update(self.process.children(recursive=True))
        return sorted(filter(is_alive, self._seen_descendants), key=lambda process: process.pid)

    def wait_for(self, text, count=1):
        """Waits until the output has `text`, `count` times."""
        wait_until(lambda: self.output.count(text) >= count or not is_alive(self.process), 600)
        assert self.output.count(text) >= count, self.output
        self.descendants()  # They may outlive the command, so they are noted now.

    def finish(self, seconds=600, forbidden="Traceback"):
        """Returns the exit status, once neither the command nor anything it started is left."""
        ended = wait_until(lambda: not (self.descendants() or is_alive(self.process)), seconds)
        assert ended, f"Still running: {self.descendants()}\n{self.output}"
        assert forbidden not in self.output, self.output
        return self.process.wait()


def run(*command, status=0, **options):
    """Runs a command to its end, checks its exit status, and returns its output."""
    with Job(*command, **options) as job:
        assert job.finish() == status, job.output
        return job.output
