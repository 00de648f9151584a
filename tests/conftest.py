import os
import types

import pytest
import tiny
from hypothesis import HealthCheck, settings
from support import run_here

from transformer_xl import runtime

runtime.start_tensorflow()  # Before a test imports it untuned.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Under .ci/run everything is installed, so a skipped test is a failure."""
    report = yield
    if report.skipped and os.environ.get("TXL_FORBID_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"Skipped, but TXL_FORBID_SKIPS is set: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def tiny_corpus(tmp_path_factory):
    folder = tiny.write_corpus(tmp_path_factory.mktemp("tiny_corpus"))
    run_here("prepare", f"--data_dir={folder}", "--dataset=custom", "--eval_batch_size=4")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Records of a read-only corpus go to the user's cache, which tests must not fill."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_run(tiny_corpus, tmp_path_factory):
    """An undisturbed run, with checkpoints at steps 4, 8 and 12. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("tiny_run") / "model"
    flags = tiny.train_flags(tiny_corpus, folder, **tiny.BUSY)
    return types.SimpleNamespace(folder=folder, log=run_here(*flags).stderr)
