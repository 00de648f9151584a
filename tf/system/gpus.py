"""Asks NVIDIA's driver about the machine's GPUs. It answers at once, without TensorFlow.

`make setup` runs this file to learn what to install, so it uses only the standard library.
"""

import ctypes
import os
import platform
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

# Constants of CUDA's driver API.
_ERROR_NO_DEVICE = 100
_ATTRIBUTE_CAPABILITY_MAJOR = 75
_ATTRIBUTE_CAPABILITY_MINOR = 76


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, ...]  # Its compute capability: (8, 0) is an A100, and (9, 0) an H100.

    def __str__(self) -> str:
        return f"{self.name} (compute capability {version_text(self.capability)})"


class Driver(NamedTuple):
    """NVIDIA's driver. The defaults describe a machine without one."""

    gpus: Sequence[Gpu] = ()  # Those that CUDA_VISIBLE_DEVICES shows.
    cuda_version: tuple[int, ...] = ()  # The newest CUDA that the driver supports.
    start_error: int = 0  # CUDA's error code, if the driver is installed but does not start.
    start_error_name: str = ""


def query_driver() -> Driver:
    """Returns the driver's GPUs and its version, or the reason why it does not start."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Driver()  # The user has chosen the CPU, so even a broken driver does not matter.
    try:
        cuda = ctypes.CDLL("libcuda.so.1")  # TensorFlow uses CUDA on Linux only.
    except OSError:
        return Driver()

    error = cuda.cuInit(0)
    if error == _ERROR_NO_DEVICE:
        return Driver()
    if error:
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(error, ctypes.byref(name))
        return Driver(start_error=error, start_error_name=(name.value or b"unknown").decode())

    gpus = [_query_gpu(cuda, index) for index in range(_ask(cuda, "cuDeviceGetCount"))]
    version = _ask(cuda, "cuDriverGetVersion")  # 12040 means CUDA 12.4.
    return Driver(gpus, cuda_version=(version // 1000, version % 1000 // 10))


def count_gpus() -> int:
    """Returns the number of visible GPUs. `gpu_checks` explains a driver that does not start."""
    return len(query_driver().gpus)


def pip_requirements(tensorflow_version: str = "") -> str:
    """Returns what pip must install for this machine's GPUs, as arguments for a shell."""
    requirements = ["tensorflow[and-cuda]"]
    if tensorflow_version:
        requirements = [f"tensorflow[and-cuda]=={tensorflow_version}"]
    if any(gpu.capability < (7, 5) for gpu in query_driver().gpus):
        requirements.append("nvidia-cudnn-cu12<9.11")  # cuDNN 9.11 dropped the V100.
    return shlex.join(requirements)


def pip_has_cuda() -> bool:
    """Returns whether pip's TensorFlow for this processor can use CUDA. The one for Arm cannot."""
    return platform.machine() != "aarch64"


def version_numbers(version: str) -> tuple[int, ...]:
    """Returns the major and minor numbers of a version: (2, 22) for "2.22.1"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def version_text(numbers: Sequence[int]) -> str:
    """Returns "12.4" for (12, 4)."""
    return ".".join(map(str, numbers))


def _query_gpu(cuda: ctypes.CDLL, index: int) -> Gpu:
    device = _ask(cuda, "cuDeviceGet", index)
    name = ctypes.create_string_buffer(256)
    cuda.cuDeviceGetName(name, len(name), device)
    major = _ask(cuda, "cuDeviceGetAttribute", _ATTRIBUTE_CAPABILITY_MAJOR, device)
    minor = _ask(cuda, "cuDeviceGetAttribute", _ATTRIBUTE_CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(errors="replace"), (major, minor))


def _ask(cuda: ctypes.CDLL, function: str, *arguments: int) -> int:
    """Calls a function of the driver that returns an integer through its first argument."""
    answer = ctypes.c_int(0)
    getattr(cuda, function)(ctypes.byref(answer), *arguments)
    return answer.value


if __name__ == "__main__":
    # A driver that does not start still has GPUs, which need CUDA's libraries once it is fixed.
    _driver = query_driver()
    _needs_cuda = (_driver.gpus or _driver.start_error) and pip_has_cuda()
    print(pip_requirements() if _needs_cuda else "")
