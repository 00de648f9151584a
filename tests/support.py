"""What the tests share: where things are, and how to run a command."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
MAIN = ROOT / "tf" / "main.py"


def shared(relative):
    """A path in ../shared, which is not part of the repository."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/{relative}")
    return path


def as_flags(**flags):
    return [f"--{name}={value}" for name, value in flags.items()]


def run_process(*arguments, status=0, **options):
    """Runs `python tf/main.py ARGUMENTS` as a real process."""
    command = [sys.executable, str(MAIN), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stderr
    return result
