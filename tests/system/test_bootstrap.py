"""Running a checkout in which the package is not installed."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT

MAIN = """
if __name__ == "__main__" and not __package__:
    from _bootstrap import run_as_package_module

    run_as_package_module("main")

from .work import main
"""
SPAWNS_A_WORKER = """
import multiprocessing

def module_name():
    return __name__

def main():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply_async(module_name).get(timeout=60))
"""


@pytest.fixture
def run_checkout(tmp_path):
    """Runs a miniature of tf/, whose module `work` has the given source, without site-packages."""

    def run(source):
        shutil.copy(ROOT / "tf" / "_bootstrap.py", tmp_path)
        for name, text in {"__init__.py": "", "main.py": MAIN, "work.py": source}.items():
            (tmp_path / name).write_text(text)
        command = [sys.executable, "-S", tmp_path / "main.py"]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_a_spawned_worker_can_import_the_package(run_checkout):
    """Windows and macOS start workers in this way."""
    assert run_checkout(SPAWNS_A_WORKER).stdout == "transformer_xl.work\n"


def test_a_missing_library_is_named_with_the_way_to_install_it(run_checkout):
    result = run_checkout("import numpy")
    assert result.returncode == 1
    assert "has no module numpy" in result.stderr and "requirements.txt" in result.stderr
