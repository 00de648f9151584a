"""The cache of XLA's compiled programs and autotuning results."""

import atexit
import json
import os
import sys

import pytest
from running import on_mock_gpu
from support import run_process

from transformer_xl.system import compile_cache

PAGE = 4096


class MockCommands:
    """Starts and ends commands as far as the cache can tell, without TensorFlow."""

    def __init__(self, cache_home, monkeypatch):
        self.root = cache_home / "transformer-xl" / "compiled"
        self._at_exit = []
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
        monkeypatch.setenv("TF_XLA_FLAGS", "")  # So that the test's end restores it.
        monkeypatch.setattr(atexit, "register", lambda *call: self._at_exit.append(call))

    def start(self):
        """Returns the folder that XLA would write to."""
        del os.environ["TF_XLA_FLAGS"]
        compile_cache.enable("2.22.1")
        _, folder, _ = self._at_exit[-1]
        return folder

    def end(self):
        function, *arguments = self._at_exit.pop()
        function(*arguments)

    def compile(self, name):
        """Runs a command that adds a program to the cache, and returns the program's file."""
        program = self.start() / name
        program.write_bytes(b"code" * PAGE)
        self.end()
        return program


@pytest.fixture
def commands(tmp_path, monkeypatch):
    return MockCommands(tmp_path, monkeypatch)


def zero_a_page(file):
    with file.open("r+b") as stream:
        stream.seek(PAGE)
        stream.write(bytes(PAGE))


def cut_in_half(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize("damage", [zero_a_page, cut_in_half])
def test_only_the_damaged_program_is_deleted(damage, commands):
    intact = commands.compile("intact.pb")
    damage(commands.compile("damaged.pb"))
    folder = commands.start()
    assert list(folder.glob("*.pb")) == [intact]
    assert not list(folder.glob("damaged*"))


def test_a_program_of_a_killed_command_is_deleted(commands):
    program = commands.start() / "unchecked.pb"
    program.write_bytes(b"code")
    os.utime(program, (0, 0))
    commands.start()
    assert not program.exists()


def test_a_file_that_another_command_is_writing_is_neither_deleted_nor_vouched_for(commands):
    draft = commands.start() / "program.pb.tmp"
    draft.write_bytes(b"co")
    commands.start()
    commands.end()
    assert list(draft.parent.iterdir()) == [draft]


def test_the_oldest_programs_are_deleted_when_the_cache_is_full(commands, monkeypatch):
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 25)
    folder = commands.root / "another-machine"
    folder.mkdir(parents=True)
    for age in range(4):
        (folder / f"{age}.pb").write_bytes(bytes(10))
        os.utime(folder / f"{age}.pb", (0, 1000 - age))
    commands.start()
    assert sorted(file.stem for file in folder.iterdir()) == ["0", "1"]


def test_a_users_own_xla_flags_turn_the_cache_off(commands, monkeypatch):
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_auto_jit=0")
    compile_cache.enable("2.22.1")
    assert os.environ["TF_XLA_FLAGS"] == "--tf_xla_auto_jit=0" and not commands.root.exists()


@pytest.mark.slow
def test_score_recompiles_a_damaged_program_and_reuses_the_others(tiny_run, tmp_path, monkeypatch):
    monkeypatch.delenv("TF_XLA_FLAGS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / 'Ann\'s "own" cache'))

    def score():
        flags = [f"--model_dir={tiny_run.folder}", "--execution=xla"]
        return run_process("score", *flags, input="w1 w2 w3\n").stdout

    def modification_times():
        return {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.pb")}

    first_scores = score()
    largest = max(modification_times(), key=lambda file: file.stat().st_size)
    zero_a_page(largest)
    before = modification_times()
    assert score() == first_scores
    after = modification_times()
    assert len(after) > 1
    assert [file for file in after if after[file] != before.get(file)] == [largest]


@pytest.mark.slow
def test_the_next_command_does_not_autotune_again(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_XLA_FLAGS")
    script = """
from transformer_xl.system import startup
startup.start_tensorflow()
import tensorflow as tf
tf.function(lambda x: tf.nn.softmax(x @ x), jit_compile=True)(tf.ones((256, 256), tf.float16))
"""
    machine = {
        # Unlike the mock's own flags, this leaves autotuning and Triton's kernels on.
        "XLA_FLAGS": "--xla_gpu_enable_command_buffer=",
        "XDG_CACHE_HOME": str(tmp_path),
        "FAKE_REPORT": str(tmp_path / "counts.jsonl"),
    }
    for _ in range(2):
        on_mock_gpu(sys.executable, "-c", script, **machine)
    first, second = map(json.loads, (tmp_path / "counts.jsonl").read_text().splitlines())
    assert first["kernels"] > 10 * second["kernels"]  # Autotuning launches each candidate.
