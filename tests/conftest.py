import gc
import os
import signal
import types

import filelock
import pytest
import tiny
from hypothesis import HealthCheck, settings
from support import run_here

from transformer_xl.system import startup

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on the GPU, which is otherwise hidden")


def pytest_configure(config):
    """Most tests compare numbers exactly, or start more ranks than a machine has GPUs."""
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if "gpu-stand-in" in os.environ.get("LD_LIBRARY_PATH", ""):
            os.environ["FAKE_GPUS"] = "0"  # The stand-in reads only this.
    if config.getoption("markexpr") not in ("soak", "peer"):
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # Each core has a worker of its own.
        # These models are so small that optimizing their machine code takes most of their time.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        # Under nohup, go on ignoring it, but in a way that the processes under test do not inherit.
        signal.signal(signal.SIGHUP, lambda *_: None)
    # Empty, it keeps this process out of the user's cache of machine code.
    os.environ.setdefault("TF_XLA_FLAGS", "")
    startup.start_tensorflow()  # Before a test imports it untuned.
    if config.getoption("--gpu") and not startup.has_gpu():
        raise pytest.UsageError("TensorFlow sees no GPU. `make test` runs these tests on the CPU.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Under .ci/run everything is installed, so a skipped test is a failure."""
    report = yield
    if report.skipped and os.environ.get("TXL_FORBID_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"Skipped, but TXL_FORBID_SKIPS is set: {report.longrepr}"
    return report


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """TensorFlow keeps most of what it has traced. Later collections need not search all that."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """A temporary folder that all workers see."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


def run_once(log, make_arguments):
    """Whichever worker comes first runs the command. All get its log."""
    with filelock.FileLock(log.with_suffix(".lock")):
        if not log.exists():
            log.write_text(run_here(*make_arguments()).stderr)
    return log.read_text()


@pytest.fixture(scope="session", autouse=True)
def private_caches(common_folder):
    """Tests must not fill the user's cache. Their processes share XLA's machine code."""
    os.environ["XDG_CACHE_HOME"] = str(common_folder / "cache")
    os.environ["TF_XLA_FLAGS"] = os.environ["TF_XLA_FLAGS"] or (
        f"--tf_xla_persistent_cache_directory={common_folder / 'xla'}"
        " --tf_xla_persistent_cache_device_types=CPU"
    )


@pytest.fixture(scope="session")
def tiny_corpus(common_folder):
    """Shared by all tests. Copy it before changing it."""
    folder, flags = common_folder / "tiny_corpus", ["--dataset=custom", "--eval_batch_size=4"]
    run_once(
        common_folder / "tiny_corpus.log",
        lambda: ["prepare", f"--data_dir={tiny.write_corpus(folder)}", *flags],
    )
    return folder


@pytest.fixture(scope="session")
def tiny_run(tiny_corpus, common_folder):
    """An undisturbed run, with checkpoints at steps 4, 8 and 12. Copy it before changing it."""
    folder = common_folder / "tiny_run" / "model"
    folder.parent.mkdir(exist_ok=True)
    flags = tiny.train_flags(tiny_corpus, folder, **tiny.BUSY)
    return types.SimpleNamespace(
        folder=folder, log=run_once(common_folder / "tiny_run.log", lambda: flags)
    )
