"""The cards, Pythons and containers that people have. A stand-in plays the cards."""

import re
import subprocess
import sys

import pytest
from running import on_stand_in, slow, soak
from support import MAIN, ROOT


def start_on_stand_in(before="", after="choose_execution(DeviceConfig())", **machine):
    """What every command does before its work."""
    script = f"""
import platform, sys
from transformer_xl.nn.execution import choose_execution
from transformer_xl.system import console, errors, gpus, startup
from transformer_xl.config.model_options import DeviceConfig
console.start_logging()
{before}
startup.start_tensorflow()
try:
    {after}
except errors.UserError as error:
    sys.exit(f"Error: {{error}}")
print("On", startup.device_name())
"""
    return on_stand_in(sys.executable, "-c", script, **machine)


@pytest.fixture
def cuda_13(tmp_path, monkeypatch):
    """A toolkit on the PATH whose assembler has dropped the V100."""
    (tmp_path / "ptxas").write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exec echo "Cuda compilation tools, release 13.0,'
        " V13.0.88\"\necho \"ptxas fatal   : Value 'sm_70' is not defined for option"
        " 'gpu-name'\" >&2; exit 255\n"
    )
    (tmp_path / "ptxas").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


@pytest.mark.slow
def test_a_b200_is_named_before_any_work_with_the_way_that_works(tiny_run):
    command = [sys.executable, MAIN, "generate", f"--model_dir={tiny_run.folder}"]
    (line,) = on_stand_in(*command, FAKE_CC="10", status=1).splitlines()
    assert re.match(r"Error: .*capability 10\.0\) needs CUDA 12\.8.*NVIDIA's container", line)


@pytest.mark.soak
def test_were_it_not_named_its_abort_would_show_its_last_words():
    if_unknown = "gpus.why_unserved = lambda *_: None"
    assert "llvm::report_fatal_error" in start_on_stand_in(if_unknown, FAKE_CC="10", status=1)
    # LLVM's reason is logged as a mere error, and TensorFlow's errors are hidden by default.
    told = start_on_stand_in(if_unknown, FAKE_CC="10", TF_CPP_MIN_LOG_LEVEL="2", status=1)
    assert "does not support target 'sm_100a'" in told


@pytest.mark.parametrize("capability", [slow("7"), soak("8"), soak("9"), soak("12")])
def test_pips_assembler_is_used_although_the_path_has_another(capability, cuda_13):
    assert start_on_stand_in(FAKE_CC=capability) == "On Mock A100\n"


@pytest.mark.slow
def test_a_v100_with_only_cuda_13_is_told_what_to_install(cuda_13):
    (line,) = start_on_stand_in(FAKE_CC="7", pips_ptxas=False, status=1).splitlines()
    assert "capability 7.0" in line and "ptxas" in line and "'nvidia-cudnn-cu12<9.11'" in line


@pytest.mark.slow
def test_a_gpu_that_tensorflow_does_not_see_is_explained_for_each_kind_of_host():
    steps = """import os, tensorflow as tf
    choose_execution(DeviceConfig())
    platform.machine = lambda: "aarch64"
    print(gpus.why_unused(tf), flush=True)
    os.environ["NVIDIA_TENSORFLOW_VERSION"] = "25.02"
    startup.pin_gpu(1, one_of_many=True)"""
    pip, arm, container = start_on_stand_in(after=steps, driver_only=True, status=1).splitlines()
    assert "has 1 CUDA GPU, but TensorFlow cannot load" in pip and "tensorflow[and-cuda]" in pip
    assert pip.endswith("this runs on the CPU.")
    assert "Arm host" in arm and "container" in arm and "pip install" not in arm
    assert container.startswith("Error: ") and "older image" in container


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("version", [(3, 9), (3, 15)])
def test_make_names_a_python_that_tensorflow_lacks(version, tmp_path):
    python = program(
        tmp_path / "python",
        f"#!{sys.executable}\nimport sys\nsys.version_info = {(*version, 0)}\n"
        "if sys.argv[1] == '-c': exec(sys.argv[2])\n",
    )
    for name in ("Makefile", "requirements.txt", "pyproject.toml"):
        (tmp_path / name).symlink_to(ROOT / name)
    command = ["make", "setup", f"PYTHON={python}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "-m venv" not in done.stdout
    assert "Python {}.{}, and TensorFlow needs 3.10 to 3.14".format(*version) in done.stderr


@pytest.mark.parametrize(("capability", "older"), [("7.0", True), ("7.5", False), ("10.0", False)])
def test_a_v100_gets_an_image_that_knows_it(capability, older, tmp_path, monkeypatch):
    program(tmp_path / "docker", '#!/bin/sh\necho "$@"')
    program(tmp_path / "nvidia-smi", f"#!/bin/sh\necho {capability}")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    scripts = ROOT / "tf" / "scripts" / "docker"
    assert (b"24.12-tf2" in subprocess.check_output(["bash", scripts / "build.sh"])) == older
    assert b"--gpus all" in subprocess.check_output(["bash", scripts / "interactive.sh"])
    program(tmp_path / "nvidia-smi", "#!/bin/sh\nexit 127")
    assert b"--gpus" not in subprocess.check_output(["bash", scripts / "interactive.sh"])


def test_the_image_gets_every_package():
    included = re.findall(r"(?m)^!(.*)/\*\.py$", (ROOT / ".dockerignore").read_text())
    packages = [str(file.parent.relative_to(ROOT)) for file in ROOT.glob("tf/**/__init__.py")]
    assert sorted(included) == sorted(packages)
