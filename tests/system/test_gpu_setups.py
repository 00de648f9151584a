"""The GPUs, drivers and CUDA installations that people have, played by a mock of CUDA."""

import json
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from running import (
    TRAIN,
    mock_gpu_variables,
    on_mock_gpu,
    slow,
    soak,
    tiny_run_flags,
    write_program,
)
from support import MAIN, ROOT

from transformer_xl.system import gpu_checks

# Major compute capabilities.
V100 = "7"
A100 = "8"
H100 = "9"
B200 = "10"
RTX_50 = "12"

START_DEVICE = """
import sys
from transformer_xl.system import console, errors, gpu_checks, pip_cuda, startup
console.start_logging()
{before}
try:
    startup.start_tensorflow(cpu_only={cpu_only})
    startup.pin_gpu(one_of_many={one_of_many})
    startup.check_device(tf32=True)
except errors.UserError as error:
    sys.exit(f"Error: {{error}}")
print("On", startup.device_name())
"""
CHECK_WITHOUT_TENSORFLOW = """
from transformer_xl.system import exit_status, gpu_checks
raise SystemExit(exit_status.run_command(lambda: gpu_checks.require_usable_gpus(1)))
"""


def start_device(before="", *, cpu_only=False, one_of_many=False, **machine):
    """Runs the calls with which every command starts, after the code `before`."""
    script = START_DEVICE.format(before=before, cpu_only=cpu_only, one_of_many=one_of_many)
    return on_mock_gpu(sys.executable, "-c", script, **machine)


def check_without_tensorflow(**machine):
    return on_mock_gpu(sys.executable, "-c", CHECK_WITHOUT_TENSORFLOW, **machine)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "cause_and_fix"),
    [
        ({"FAKE_INIT_ERROR": "802"}, "error 802 .*SYSTEM_NOT_READY.* start nvidia-fabricmanager"),
        ({"FAKE_INIT_ERROR": "999"}, "does not start: error 999 .*nvidia-smi"),
        ({"FAKE_CC": H100, "FAKE_DRIVER": "12040"}, r"too old.* CUDA 12\.4\. Update the driver"),
        ({"FAKE_CC": A100, "FAKE_DRIVER": "11080"}, r"too old.* shows CUDA 12\.0 or later"),
        ({"FAKE_CC": B200}, r"capability 10\.0\) needs CUDA 12\.8.*NVIDIA's container"),
    ],
)
def test_an_unusable_gpu_stops_training_before_any_work(machine, cause_and_fix, tmp_path):
    flags = tiny_run_flags(tmp_path)
    files_before = set(tmp_path.rglob("*"))
    [line] = on_mock_gpu(*TRAIN, *flags, status=1, **machine).splitlines()
    assert re.match(f"Error: .*{cause_and_fix}", line)
    assert set(tmp_path.rglob("*")) == files_before


@pytest.mark.slow
@pytest.mark.parametrize(
    "machine",
    [
        {"FAKE_INIT_ERROR": "100"},  # The driver is installed, and there is no GPU.
        {"FAKE_INIT_ERROR": "802", "CUDA_VISIBLE_DEVICES": "-1"},
        {"FAKE_INIT_ERROR": "802", "CUDA_VISIBLE_DEVICES": ""},
        {"FAKE_CC": A100, "FAKE_DRIVER": "12000"},
        {"FAKE_CC": H100, "FAKE_DRIVER": "12050"},
    ],
    ids=str,
)
def test_a_driver_that_works_or_does_not_matter_is_accepted(machine):
    assert check_without_tensorflow(**machine) == ""


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        slow({"FAKE_INIT_ERROR": "802"}, "Fabric Manager"),
        soak({"FAKE_CC": H100, "FAKE_DRIVER": "12020"}, "driver is too old"),
        soak({"FAKE_CC": B200}, "needs CUDA 12.8"),
    ],
)
def test_an_unusable_gpu_stops_inference_too(machine, cause, tiny_run):
    generate = [sys.executable, MAIN, "generate", f"--model_dir={tiny_run.folder}"]
    [line] = on_mock_gpu(*generate, status=1, **machine).splitlines()
    assert line.startswith("Error: ") and cause in line


@pytest.mark.slow
def test_an_old_driver_that_no_rule_foresees_fails_the_trial_program():
    unknown_build = "gpu_checks._PYPI_CAPABILITIES = 'others'"
    output = start_device(unknown_build, FAKE_CC=H100, FAKE_DRIVER="12020", status=1)
    [line] = output.splitlines()
    assert "cuLaunchKernel" in line
    assert "update NVIDIA's driver, which supports CUDA 12.2" in line


@pytest.mark.soak
def test_an_abort_inside_xla_shows_its_fatal_message():
    no_check = "gpu_checks.require_supported_gpu = lambda gpu: None"
    assert "llvm::report_fatal_error" in start_device(no_check, FAKE_CC=B200, status=1)


@pytest.mark.soak
def test_a_lower_log_level_shows_the_errors_before_an_abort():
    no_check = "gpu_checks.require_supported_gpu = lambda gpu: None"
    output = start_device(no_check, FAKE_CC=B200, TF_CPP_MIN_LOG_LEVEL="2", status=1)
    assert "does not support target 'sm_100a'" in output


@pytest.fixture
def cuda_13_on_path(tmp_path, monkeypatch):
    """A toolkit whose assembler has dropped the V100."""
    script = """#!/bin/sh
[ "$1" = --version ] && exec echo "Cuda compilation tools, release 13.0, V13.0.88"
echo "ptxas fatal   : Value 'sm_70' is not defined for option 'gpu-name'" >&2
exit 255
"""
    write_program(tmp_path / "ptxas", script)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


@pytest.mark.parametrize("gpu", [slow(V100), soak(A100), soak(H100), soak(RTX_50)])
def test_pips_assembler_is_used_although_the_path_has_another(gpu, cuda_13_on_path):
    assert start_device(FAKE_CC=gpu) == "On Mock A100\n"


@pytest.mark.slow
def test_a_v100_with_only_cuda_13_is_told_what_to_install(cuda_13_on_path):
    [line] = start_device(FAKE_CC=V100, pips_ptxas=False, status=1).splitlines()
    assert "capability 7.0" in line and "ptxas" in line
    assert "'nvidia-cudnn-cu12<9.11'" in line


@pytest.mark.slow
def test_without_cudas_libraries_one_process_warns_and_uses_the_cpu():
    warning, device = start_device(driver_only=True).splitlines()
    assert warning.startswith("Warning: This machine has 1 CUDA GPU, but TensorFlow cannot load")
    assert "pip install 'tensorflow[and-cuda]==" in warning
    assert device == "On CPU"


@pytest.mark.soak
def test_without_cudas_libraries_a_rank_stops():
    output = start_device(one_of_many=True, driver_only=True, status=1)
    assert output.startswith("Error: This machine has 1 CUDA GPU, but TensorFlow cannot load")


def test_an_arm_host_with_gpus_is_sent_to_the_container(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    explanation = gpu_checks.explain_unseen_gpus()
    assert "Arm host" in explanation and "container" in explanation
    assert "pip install" not in explanation


def test_a_container_that_sees_no_gpu_is_sent_to_an_older_image(monkeypatch):
    monkeypatch.setenv("NVIDIA_TENSORFLOW_VERSION", "25.02")
    assert "older image" in gpu_checks.explain_unseen_gpus()


@pytest.mark.slow
def test_tensorflow_2_21_finds_the_gpu_although_cusolver_is_not_on_its_path(tmp_path):
    """The installed TensorFlow plays 2.21: it gets all of CUDA's libraries but cuSOLVER."""
    libraries = tmp_path / "lib"
    libraries.mkdir()
    for library in Path(mock_gpu_variables()["LD_LIBRARY_PATH"]).glob("*.so.*"):
        if "cusolver" not in library.name:
            (libraries / library.name).symlink_to(library)
    cusolver = tmp_path / "nvidia" / "cusolver" / "lib" / "libcusolver.so.11"
    cusolver.parent.mkdir(parents=True)
    empty_library = ["gcc", "-shared", f"-Wl,-soname,{cusolver.name}", "-xc", "/dev/null"]
    subprocess.run([*empty_library, "-o", cusolver], check=True)

    as_2_21 = f"""
sys.path.append({str(tmp_path)!r})
preload = pip_cuda.preload_cusolver
pip_cuda.preload_cusolver = lambda version: preload("2.21.0")
"""
    assert start_device(as_2_21, LD_LIBRARY_PATH=str(libraries)) == "On Mock A100\n"


@pytest.mark.slow
def test_starting_tensorflow_does_not_reserve_the_whole_gpu(tmp_path):
    script = """
from transformer_xl.system import startup
startup.start_tensorflow()
import tensorflow as tf
tf.abs(tf.ones(1000))
"""
    report = tmp_path / "counts.json"
    on_mock_gpu(sys.executable, "-c", script, FAKE_REPORT=str(report))
    assert 0 < json.loads(report.read_text())["reserved_bytes"] < 0.1e9


@pytest.mark.slow
def test_a_gpu_that_cudas_driver_does_not_show_is_hidden():
    """That is how tensorflow-metal's GPU looks. The mock ignores CUDA_VISIBLE_DEVICES."""
    assert start_device(cpu_only=True) == "On CPU\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "requirements"),
    [
        ({"gpus": 0}, ""),
        ({"gpus": 2}, "'tensorflow[and-cuda]'"),
        ({"FAKE_INIT_ERROR": "802"}, "'tensorflow[and-cuda]'"),
        ({"FAKE_CC": V100}, "'tensorflow[and-cuda]' 'nvidia-cudnn-cu12<9.11'"),
    ],
)
def test_make_setup_installs_what_the_gpu_needs(machine, requirements):
    script = ROOT / "tf" / "system" / "gpus.py"
    assert on_mock_gpu(sys.executable, "-S", script, **machine) == f"{requirements}\n"
