"""install_horovod.sh among mocks of pip, TensorFlow, Horovod and NVIDIA's tools."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from running import need_program
from support import ROOT

pytestmark = pytest.mark.slow

TENSORFLOW = """
__version__ = "2.22.0"
class sysconfig:
    get_build_info = lambda: {}
    get_include = lambda: __file__ + ".include"
"""
# The mock's wheel and its library are both a JSON object of the options of the build.
HOROVOD = """
import json, pathlib
built = json.loads(pathlib.Path(__file__).with_name("mpi_lib.so").read_text())
nccl_built = lambda: built["nccl"]
"""
PIP = f"""
import json, os, pathlib, shutil, sys, tarfile
words, site = sys.argv[1:], pathlib.Path(__file__).parent
if "download" in words:
    with tarfile.open(words[-1] + "/horovod-0.28.1.tar.gz", "w:gz") as source:
        for name in ("CMakeLists.txt", "horovod/common/ops/cuda/CMakeLists.txt",
                     "horovod/common/gloo/gloo_context.cc", "horovod/tensorflow/mpi_ops.cc"):
            source.addfile(tarfile.TarInfo("horovod-0.28.1/" + name))
elif "--wheel-dir" in words:
    folder = pathlib.Path(words[words.index("--wheel-dir") + 1])
    folder.mkdir()
    (site / "nvcc.txt").write_text(shutil.which("nvcc") or "")
    nccl = os.environ.get("HOROVOD_GPU_OPERATIONS") == "NCCL"
    (folder / "horovod-0.28.1.whl").write_text(json.dumps(dict(nccl=nccl)))
elif words[-1].endswith(".whl"):
    (site / "horovod").mkdir(exist_ok=True)
    (site / "horovod/tensorflow.py").write_text({HOROVOD!r})
    (site / "horovod/mpi_lib.so").write_text(pathlib.Path(words[-1]).read_text())
"""


class Machine:
    """A folder with the mocks. It starts with a compiler and TensorFlow, and without a GPU."""

    def __init__(self, folder):
        self.folder = folder
        self.write("site/tensorflow.py", TENSORFLOW)
        header = "site/tensorflow.py.include/third_party/gpus/cuda/cuda_config.h"
        self.write(header, '#define TF_CUDA_VERSION "12.5.1"')
        self.write("site/pip.py", PIP)
        self.program("bin/python", f'exec "{sys.executable}" -S "$@"')
        self.program("bin/c++", f'exec "{shutil.which("c++")}" -nostdinc "$@"')
        self.program("bin/cmake", "true")
        self.program("bin/nvidia-smi", "false")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def program(self, name, line):
        self.write(name, f"#!/bin/sh\n{line}\n").chmod(0o755)

    def add_gpu(self, cuda="12.8", nccl=True):
        self.program("bin/nvidia-smi", "true")
        if cuda:
            self.program("cuda/bin/nvcc", f"echo Cuda compilation tools, release {cuda}, V{cuda}.1")
        if nccl:
            self.write("cuda/include/nccl.h", "")

    def install(self, status=0):
        environment = {
            "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}",
            "PYTHON": "python",
            "PYTHONPATH": self.folder / "site",
            "XDG_CACHE_HOME": self.folder / "cache",
            "HOROVOD_CUDA_HOME": self.folder / "cuda",
            "HOROVOD_WITHOUT_MPI": "1",
        }
        command = ["bash", ROOT / "tf" / "scripts" / "install_horovod.sh"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    @property
    def built(self):
        return json.loads((self.folder / "site/horovod/mpi_lib.so").read_text())


@pytest.fixture
def machine(tmp_path):
    """A machine on which the script has already built Horovod once."""
    need_program("c++")
    machine = Machine(tmp_path)
    assert "Compiling" in machine.install() and machine.built == {"nccl": False}
    return machine


def test_a_horovod_that_fits_is_kept(machine):
    assert "already installed" in machine.install()


def test_the_cached_wheel_is_used_again(machine):
    shutil.rmtree(machine.folder / "site/horovod")
    assert "Compiling" not in machine.install() and machine.built == {"nccl": False}


def test_a_cached_wheel_that_does_not_load_is_built_again(machine):
    (wheel,) = machine.folder.rglob("*.whl")
    for damaged in (wheel, machine.folder / "site/horovod/mpi_lib.so"):
        damaged.write_text("")
    assert "Compiling" in machine.install() and machine.built == {"nccl": False}


def test_a_gpu_gets_a_build_with_nccl(machine):
    machine.add_gpu()
    assert "was built without NCCL" in machine.install() and machine.built == {"nccl": True}
    assert "already installed" in machine.install()


def test_a_build_for_another_cuda_than_tensorflows_is_replaced(machine):
    machine.add_gpu()
    machine.write("site/horovod/mpi_lib.so", '{"nccl": true, "needs": "libcudart.so.13"}')
    assert "was built with CUDA 13" in machine.install() and machine.built == {"nccl": True}


def test_of_two_toolkits_the_build_sees_only_the_chosen_one(machine):
    machine.add_gpu()
    machine.program("bin/nvcc", "echo Cuda compilation tools, release 13.0, V13.0.1")
    machine.install()
    assert (machine.folder / "site/nvcc.txt").read_text() == f"{machine.folder}/cuda/bin/nvcc"


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ({"cuda": None}, "needs nvcc"),
        ({"cuda": "13.0"}, "uses CUDA 12, and"),
        ({"nccl": False}, "needs NCCL"),
    ],
)
def test_missing_tools_are_named_before_any_build(tools, message, machine):
    machine.add_gpu(**tools)
    output = machine.install(status=1)
    assert message in output and "Compiling" not in output
    assert machine.built == {"nccl": False}
