"""Follows a page of the manual as its reader would, but in this process and at a tiny size."""

import contextlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tiny
from support import ROOT, as_flags, run_here

import transformer_xl

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]

# Every run gets these flags, and a run that starts from random weights also gets `TINY_MODEL`.
SHORT_RUN = {"train_steps": 40, "train_batch_size": 8, "ranks": 1}
# Each of these would compile a further program.
SHORT_RUN |= {"jit_optimizer": False, "eval_interval": 0, "final_validation": False}
# The two parts that auto adds would double the time to compile. tests/training has them.
TINY_MODEL = tiny.ARCHITECTURE | {"tgt_len": 16, "mem_len": 16, "ngram_rows": 0, "match_window": 0}

# A block that starts like this needs other hosts. tests/distributed/test_two_hosts.py runs those.
_BLOCKS_NOT_RUN = ("horovodrun", "mpirun", "export TF_CONFIG", "#!/bin/bash")
# A command that starts like this installs, downloads or serves, or has a slower test of its own.
_COMMANDS_NOT_RUN = (
    *("pip install", "sudo apt-get", "make ", "source ", "python3 -m venv"),
    "bash getdata.sh",  # tests/data/test_getdata.py
    "bash tf/scripts/install_horovod.sh",  # tests/distributed/test_install_horovod.py
    "python -m http.server",  # tests/convert/test_page.py
    "transformer-xl harness",  # tests/test_harness.py
)
_NVIDIAS_SCRIPTS = (
    "run_wt103_base.sh",
    "tf/run_wt103_base.sh",
    "tf/scripts/inference_benchmark.sh",
)

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"[^\n]*<<'END'\n.*?\nEND$|\S[^\n]*", re.MULTILINE | re.DOTALL)
_OUR_PROGRAM = re.compile(r"(?:echo (.*?) \| )?(?:transformer-xl|python tf/main\.py) (.*)")


def blocks_of(page):
    """Returns the language and the source of each fenced block."""
    return _BLOCK.findall(page.read_text("utf-8"))


def prose_of(page):
    """Returns a page without its fenced blocks."""
    return _BLOCK.sub("", page.read_text("utf-8"))


def examples_of(page):
    """Yields ("python", source) for each Python block, and ("bash", command) for each command."""
    for language, source in blocks_of(page):
        if language == "python":
            yield language, source
        elif language == "bash" and not source.startswith(_BLOCKS_NOT_RUN):
            for command in _COMMAND.findall(re.sub(r" \\\n *", " ", source)):
                if not command.startswith(_COMMANDS_NOT_RUN):
                    yield language, command


class Session:
    """Runs examples in the current folder, and keeps what they gave.

    `run_flags` are added to every command or call that trains, and win over the tiny defaults.
    None leaves such a default out.
    """

    def __init__(self, **run_flags):
        self.variables = {"__name__": "__main__"}  # Those of the Python examples.
        self.printed = ""  # By the Python examples.
        self._results = []
        self._run_flags = run_flags

    def follow(self, page, leave_out=()):
        """Runs a page's examples in order, except for those in `leave_out`."""
        for language, source in examples_of(page):
            if (language, source) not in leave_out:
                print(source)  # pytest shows this if the example fails.
                self._run_python(source) if language == "python" else self._run_command(source)
        return self

    def results(self, *parts):
        """Returns the finished processes of the commands that contain all of `parts`."""
        return [result for command, result in self._results if all(p in command for p in parts)]

    def result(self, *parts):
        """Returns the finished process of the only command that contains all of `parts`."""
        [result] = self.results(*parts)
        return result

    def _run_command(self, command):
        ours = _OUR_PROGRAM.fullmatch(command)
        if ours:
            echoed, arguments = (shlex.split(part or "", comments=True) for part in ours.groups())
            results = [self._run_our_program(arguments, " ".join(echoed) + "\n")]
        elif command.startswith("bash "):
            results = [self._run_our_program(arguments) for arguments in _calls_of_script(command)]
        else:
            results = [_run_in_bash(command)]
        self._results += [(command, result) for result in results]

    def _run_our_program(self, arguments, piped_text=""):
        has_no_command = arguments[0].startswith("--")
        if arguments[0] == "train" or (has_no_command and "--do_train=False" not in arguments):
            given = {argument.removeprefix("--").partition("=")[0] for argument in arguments}
            arguments = [*arguments, *as_flags(**self._flags_for_tiny_run(given))]
        with tempfile.TemporaryFile("w+", encoding="utf-8") as pipe:
            pipe.write(piped_text)
            pipe.seek(0)
            with mock.patch.object(sys, "stdin", pipe):
                return run_here(*arguments)

    def _flags_for_tiny_run(self, given):
        if "like" in given:
            return {}  # The other run is tiny already.
        if "data_dir" not in given:
            return {"minutes": 0.01}  # This extends a run.
        if "warm_start_path" in given:
            return SHORT_RUN | self._run_flags
        flags = SHORT_RUN | TINY_MODEL | self._run_flags
        return {name: value for name, value in flags.items() if value is not None}

    def _run_python(self, source):
        real_train = transformer_xl.train

        def tiny_train(data, model_dir, **flags):
            return real_train(data, model_dir, **flags | self._flags_for_tiny_run({"data_dir"}))

        output = io.StringIO()
        training_is_tiny = mock.patch.object(transformer_xl, "train", tiny_train)
        with training_is_tiny, contextlib.redirect_stdout(output):
            exec(compile(source, "example", "exec"), self.variables)
        self.printed += output.getvalue()


def _run_in_bash(command, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | variables
    result = subprocess.run(
        ["bash", "-c", command], env=environment, capture_output=True, encoding="utf-8"
    )
    assert result.returncode == 0, result.stderr
    return result


def _calls_of_script(command):
    """Runs one of NVIDIA's scripts, and returns the arguments of each of its calls of main.py.

    In place of Python, the script gets a program that prints its arguments. So the current folder
    acts as the checkout, and TensorFlow does not have to load again.
    """
    Path("tf/scripts").mkdir(parents=True, exist_ok=True)
    for script in _NVIDIAS_SCRIPTS:
        shutil.copy(ROOT / script, script)
    printer = Path("print-arguments").absolute()
    printer.write_text('#!/bin/bash\nshift\nprintf "%q " "$@"\necho\n', "utf-8")
    printer.chmod(0o755)
    printed = _run_in_bash(command, PYTHON=str(printer), BATCH_SIZES="16").stdout
    return [shlex.split(line) for line in printed.splitlines()]
