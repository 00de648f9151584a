import os

import pytest
from hypothesis import HealthCheck, settings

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
