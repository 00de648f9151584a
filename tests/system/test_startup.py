"""Starting TensorFlow, each time in a process of its own."""

import os
import subprocess
import sys

import pytest
from running import slow, soak
from support import ROOT

from transformer_xl.config.model_options import DeviceConfig
from transformer_xl.nn.execution import choose_execution
from transformer_xl.system import compile_cache, startup
from transformer_xl.system.console import start_logging


def printed_by(script):
    command = [sys.executable, "-c", f"from transformer_xl.system import host, startup\n{script}"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()


@pytest.mark.parametrize("as_library", [slow(False), soak(True)])
def test_keras_and_the_collector_work_after_the_start(as_library):
    script = f"""
startup.start_tensorflow(as_library={as_library})
import gc, tensorflow as tf
print(gc.isenabled(), gc.get_freeze_count() > 0, tf.keras.optimizers.SGD.__name__)
"""
    assert printed_by(script) == ["True", str(not as_library), "SGD"]


@pytest.mark.slow
def test_reserved_memory_is_addresses_only_and_too_much_is_no_error():
    script = """
startup.start_tensorflow()
import psutil
before = psutil.Process().memory_info()
host.reserve_host_memory(1e9)
after = psutil.Process().memory_info()
print(after.vms - before.vms, after.rss - before.rss, flush=True)
host.reserve_host_memory(1e13)
"""
    addresses, resident = map(int, printed_by(script))
    assert addresses >= 1e9 and resident < 2e8


@pytest.mark.parametrize(
    ("features", "wanted"),
    [("avx2 fma", "float32"), ("avx512_bf16", "bfloat16"), ("amx_bf16", "bfloat16")],
)
def test_amp_on_a_cpu_picks_what_is_fast_there(features, wanted, monkeypatch, capsys):
    start_logging()
    monkeypatch.setattr(startup.Path, "read_text", lambda _: f"flags : sse {features}")
    assert choose_execution(DeviceConfig(amp=True)).dtype == wanted
    assert f"--amp uses {wanted}" in capsys.readouterr().err
    assert choose_execution(DeviceConfig(amp=True, amp_dtype="float16")).dtype == "float16"


@pytest.mark.slow
def test_compiled_programs_are_kept_and_one_cut_short_is_made_again(
    tiny_run, tmp_path, monkeypatch
):
    monkeypatch.delenv("TF_XLA_FLAGS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    flags = ["generate", f"--model_dir={tiny_run.folder}", "--max_tokens=5", "--seed=1"]

    def generate():
        command = [sys.executable, ROOT / "tf" / "main.py", *flags]
        return subprocess.run(command, capture_output=True, text=True)

    def programs():
        return {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.pb")}

    first, kept = generate(), programs()
    truncated, *others = sorted(kept)
    os.truncate(truncated, truncated.stat().st_size // 2)
    cut = programs()
    second = generate()
    assert first.returncode == second.returncode == 0 and first.stdout == second.stdout
    assert others and programs().keys() == kept.keys()
    assert {file for file, _ in programs().items() - cut.items()} == {truncated}

    for file in kept:  # Whole, but rubbish within.
        data = file.read_bytes()
        file.write_bytes(data[:2] + b"\xff" * 20 + data[22:])
    third = generate()
    assert third.returncode == 1 and "was damaged, and is now gone" in third.stderr
    assert not programs()


def test_a_program_cut_anywhere_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TF_XLA_FLAGS")
    compile_cache.enable("2.22")
    (folder,) = tmp_path.glob("transformer-xl/compiled/*")
    whole = b"\x0a\x01k" + b"\x12\x81\x01" + bytes(129) + b"\x1a\x02ok"
    for length in range(len(whole) + 1):
        (folder / f"{length}.pb").write_bytes(whole[:length])
    (folder / "zeros.pb").write_bytes(bytes(len(whole)))
    monkeypatch.delenv("TF_XLA_FLAGS")
    compile_cache.enable("2.22")
    assert [file.read_bytes() for file in folder.iterdir()] == [whole]


@pytest.mark.parametrize(
    ("ending", "shown"),
    [("pass", False), ("os.abort()", True), ("os._exit(1)", True), ("1/0", True)],
)
def test_what_tensorflow_says_as_it_starts_is_shown_only_if_it_fails(ending, shown, tmp_path):
    (tmp_path / "tensorflow.py").write_text(
        f"import os; os.write(2, b'its last words'); {ending}\n"
        "from unittest.mock import Mock; config = get_logger = Mock()"
    )
    script = "from transformer_xl.system import startup; startup.start_tensorflow(as_library=True)"
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert ("its last words" in done.stderr, bool(done.returncode)) == (shown, shown)


def test_the_oldest_programs_make_room(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_XLA_FLAGS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 25)
    folder = tmp_path / "transformer-xl" / "compiled" / "another-machine"
    folder.mkdir(parents=True)
    for age in range(4):
        (folder / f"{age}.pb").write_bytes(bytes(10))
        os.utime(folder / f"{age}.pb", (0, 1000 - age))
    compile_cache.enable("2.22")
    assert sorted(file.stem for file in folder.iterdir()) == ["0", "1"]
