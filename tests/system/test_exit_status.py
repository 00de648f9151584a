"""How exceptions become messages and exit statuses."""

import errno
import importlib
import json
import os
import subprocess
import sys

import pytest
import tensorflow as tf

from transformer_xl.system import exit_status
from transformer_xl.system.errors import UserError, cause_of, printable


def raising(error):
    def command():
        raise error

    return command


def gather_out_of_range_deep_in_a_graph():
    def layer(index, depth):
        return layer(index, depth - 1) if depth else tf.gather([1.0, 2.0], index)

    @tf.function(autograph=False)
    def model(index):
        return layer(index, depth=20)

    with tf.device("CPU"):
        model(tf.constant(5))


@pytest.mark.parametrize(("returned", "status"), [(None, 0), (3, 3)])
def test_a_commands_own_status_is_kept(returned, status):
    assert exit_status.run_command(lambda: returned) == status


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (raising(UserError("Name a folder.")), "Name a folder."),
        (raising(OSError(28, "No space left", "model/x")), "model/x: No space left."),
        (raising(MemoryError()), "The machine is out of memory."),
        (lambda: importlib.import_module("a_missing_one"), "a_missing_one is not installed."),
    ],
)
def test_an_expected_failure_is_one_line_and_status_1(command, message, capsys):
    assert exit_status.run_command(command) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"Error: {message}")


@pytest.mark.parametrize(("error", "status"), [(BrokenPipeError(), 0), (KeyboardInterrupt(), 130)])
def test_a_closed_pipe_or_ctrl_c_ends_a_command_silently(error, status, capsys):
    assert exit_status.run_command(raising(error)) == status
    assert capsys.readouterr().err == ""


def test_a_closed_pipe_on_windows_ends_a_command_silently(capsys, monkeypatch):
    def write(_text):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(sys.stdout, "write", write)
    assert exit_status.run_command(lambda: print("text")) == 0
    assert capsys.readouterr().err == ""


def test_another_invalid_argument_is_not_taken_for_a_closed_pipe(capsys):
    assert exit_status.run_command(raising(OSError(errno.EINVAL, "Invalid argument"))) == 1
    assert "Invalid argument" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("main", "message"),
    [
        (lambda: UserError(3), "transformer-xl has a bug: TypeError: "),
        (lambda: json.loads(""), "json failed: JSONDecodeError: "),
    ],
)
def test_an_unexpected_error_names_the_package_that_raised_it(main, message, capsys):
    assert exit_status.run_program(main) == 70
    assert capsys.readouterr().err.startswith(f"Error: {message}")


def test_txl_traceback_lets_an_unexpected_error_through(monkeypatch):
    monkeypatch.setenv("TXL_TRACEBACK", "1")
    with pytest.raises(ZeroDivisionError):
        exit_status.run_program(lambda: 1 / 0)


def test_an_error_inside_a_graph_is_shown_by_its_cause():
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        gather_out_of_range_deep_in_a_graph()
    assert "is not in" not in str(caught.value)[:1000]  # TensorFlow's stack comes first.
    assert cause_of(caught.value) == "InvalidArgumentError: indices = 5 is not in [0, 2)"


def test_a_long_cause_keeps_its_start_and_its_end():
    cause = cause_of(ValueError("start " + "filler " * 1000 + "end"))
    assert cause.startswith("ValueError: start") and cause.endswith("end") and len(cause) < 700


def test_control_characters_are_escaped():
    assert printable("a\x1b[2J\n'b'\u202e") == r"a\x1b[2J\n'b'\u202e"


def test_piped_output_is_utf_8_whatever_the_systems_code_page():
    script = """
from transformer_xl.system import exit_status
exit_status.run_program(lambda: print("\\u4e09"))
"""
    as_on_windows = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output = subprocess.check_output([sys.executable, "-c", script], env=as_on_windows)
    assert output == "三\n".encode()
