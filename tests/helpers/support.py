"""What the tests share: where things are, and how to run a command."""

import contextlib
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from transformer_xl import main

ROOT = Path(__file__).resolve().parents[2]
MAIN = ROOT / "tf" / "main.py"


def shared(relative):
    """Returns a path in ../shared, which is not part of the repository."""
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


def run_here(*arguments, status=0):
    """Runs a command line in this process, which saves loading TensorFlow again."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        returned = main.run([str(argument) for argument in arguments])
    assert returned == status, stderr.getvalue()
    return subprocess.CompletedProcess(arguments, returned, stdout.getvalue(), stderr.getvalue())


def error_of(*arguments):
    """Runs a command line that must be refused, and returns its error message."""
    message = run_here(*arguments, status=1).stderr.splitlines()[-1]
    assert message.startswith("Error: ")
    return message


def copy_folder(source, target):
    """Copies a folder with its links, and returns the copy's path."""
    return Path(shutil.copytree(source, target, symlinks=True))


def read_description(folder):
    """Returns the content of a model folder's model.json."""
    return json.loads(Path(folder, "model.json").read_bytes())


@contextlib.contextmanager
def editing_description(folder):
    """Yields the content of a folder's model.json, and writes it back afterwards."""
    content = read_description(folder)
    yield content
    Path(folder, "model.json").write_text(json.dumps(content))


def delete_checkpoint(folder, step):
    """Leaves a run as if it had been killed before it saved `step`."""
    for file in Path(folder).glob(f"model.ckpt-{step}.*"):
        file.unlink()


def read_checkpoint(path):
    """Returns every tensor of a checkpoint, or of a folder's newest, by TensorFlow's own reader."""
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(path))
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


def read_weights(path):
    """Returns the model's weights in a checkpoint, without the optimizer's moments."""
    slots = ("/LAMB", "/LAMB_1", "/Adam", "/Adam_1")
    tensors = read_checkpoint(path).items()
    return {
        key: value
        for key, value in tensors
        if key.startswith("transformer/") and not key.endswith(slots)
    }


def report_rows(path):
    """Returns the LOG rows of a report."""
    rows = [json.loads(line.removeprefix("DLLL ")) for line in path.read_text().splitlines()]
    return [row for row in rows if row["type"] == "LOG"]


def reported(path, figure):
    """Returns the values of one figure in a report, by step."""
    rows = [row for row in report_rows(Path(path)) if row["step"] and figure in row["data"]]
    return {row["step"]: row["data"][figure] for row in rows}


def info_json(*arguments):
    """Returns what `info --json` prints about each model."""
    lines = run_here("info", "--json", *arguments).stdout.splitlines()
    return [json.loads(line) for line in lines]
