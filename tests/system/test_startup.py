"""Starting TensorFlow, each time in a process of its own."""

import os
import subprocess
import sys

import pytest
from running import slow, soak

MOCK_TENSORFLOW = """
from unittest.mock import Mock
__version__ = "2.22.1"
config = Mock(**{"get_visible_devices.return_value": [], "list_physical_devices.return_value": []})
get_logger = test = Mock()
"""


def run_script(script, **options):
    imports = "from transformer_xl.system import exit_status, host, startup"
    command = [sys.executable, "-c", f"{imports}\n{script}"]
    return subprocess.run(command, capture_output=True, text=True, **options)


def printed_by(script, **options):
    return run_script(script, check=True, **options).stdout.split()


@pytest.mark.parametrize("as_library", [slow(False), soak(True)])
def test_keras_and_the_garbage_collector_work_after_the_start(as_library):
    script = f"""
startup.start_tensorflow(as_library={as_library})
import gc, tensorflow as tf
print(gc.isenabled(), gc.get_freeze_count() > 0, tf.keras.optimizers.SGD.__name__)
"""
    assert printed_by(script) == ["True", str(not as_library), "SGD"]


@pytest.mark.slow
def test_reserving_host_memory_takes_addresses_only_and_never_fails():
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


def test_tensorflow_gets_a_thread_for_each_core_of_a_containers_quota(tmp_path):
    (tmp_path / "tensorflow.py").write_text(MOCK_TENSORFLOW)
    script = """
import os
os.environ.pop("TF_NUM_INTRAOP_THREADS", None)
os.cpu_count = lambda: 64
os.sched_getaffinity = lambda pid: range(64)
host._cpu_quotas = lambda: [3]
startup.start_tensorflow()
import tensorflow as tf
print(*tf.config.threading.set_intra_op_parallelism_threads.call_args.args)
"""
    assert printed_by(script, cwd=tmp_path) == ["3"]


def start_a_mock_that_ends_with(statement, folder):
    """Starts a mock TensorFlow that prints as native code does, and then runs `statement`."""
    prints = "import os\nos.write(2, b'a native message')"
    (folder / "tensorflow.py").write_text(f"{prints}\n{statement}\n{MOCK_TENSORFLOW}")
    script = "raise SystemExit(exit_status.run_command(startup.start_tensorflow))"
    return run_script(script, cwd=folder)


def test_tensorflows_native_messages_are_hidden_when_it_starts_well(tmp_path):
    result = start_a_mock_that_ends_with("pass", tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("failure", ["os.abort()", "os._exit(1)", "1/0"])
def test_tensorflows_native_messages_are_shown_when_it_fails_to_start(failure, tmp_path):
    result = start_a_mock_that_ends_with(failure, tmp_path)
    assert result.returncode != 0 and "a native message" in result.stderr


def test_log_level_0_shows_tensorflows_native_messages(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "TF_CPP_MIN_LOG_LEVEL", "0")
    assert start_a_mock_that_ends_with("pass", tmp_path).stderr == "a native message"


def test_a_tensorflow_metal_that_does_not_load_is_named_with_the_fix(tmp_path):
    failure = "raise OSError('dlopen(libmetal_plugin.dylib, 0x0006): Symbol not found')"
    [line] = start_a_mock_that_ends_with(failure, tmp_path).stderr.splitlines()
    assert line.startswith("Error: ") and "pip uninstall tensorflow-metal" in line
