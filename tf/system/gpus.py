"""The machine's NVIDIA GPUs, and what to do about one that the installed TensorFlow cannot use.

`make setup` runs this file before anything is installed, so it needs only the standard library.
"""

import ctypes
import os
import platform
import re
import shlex
import sys
from pathlib import Path
from typing import Any

_CONTAINER = "use NVIDIA's container (tf/scripts/docker/build.sh)"
_OR_THE_CPU = "CUDA_VISIBLE_DEVICES= runs on the CPU."
_CAPABILITY = 75, 76  # The driver's numbers for its two parts.


def count_gpus() -> int:
    return len(_capabilities())


def _capabilities() -> list[tuple[int, ...]]:
    """Of the visible GPUs. The driver answers at once, where TensorFlow takes seconds to load."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []

    def ask(function: str, *arguments: int) -> int:
        getattr(driver, function)(ctypes.byref(answer := ctypes.c_int(0)), *arguments)
        return answer.value

    count = 0 if driver.cuInit(0) else ask("cuDeviceGetCount")
    cards = [ask("cuDeviceGet", index) for index in range(count)]
    return [tuple(ask("cuDeviceGetAttribute", part, c) for part in _CAPABILITY) for c in cards]


def requirements(version: str = "") -> str:
    """What pip must install for these GPUs, as words for a shell."""
    old = any(card < (7, 5) for card in _capabilities())
    cudnn = ["nvidia-cudnn-cu12<9.11"] if old else []  # 9.11 dropped the V100.
    return shlex.join([f"tensorflow[and-cuda]{version and '=='}{version}", *cudnn])


def prefer_pips_assembler() -> None:
    """XLA would take the PATH's ptxas, which may be of another CUDA: 13's has dropped the V100."""
    given, flag = os.environ.get("XLA_FLAGS", ""), "--xla_gpu_cuda_data_dir"
    folders = (Path(entry, "nvidia", "cuda_nvcc") for entry in sys.path)
    found = next((folder for folder in folders if (folder / "bin" / "ptxas").exists()), None)
    if found and flag not in given and given.lstrip()[:1] in "-":  # Else it names a file of flags.
        os.environ["XLA_FLAGS"] = f'{flag}="{found}" {given}'


def why_unused(tf: Any) -> str | None:
    """If the driver has GPUs and TensorFlow has none: the cause, and the way that works."""
    if tf.config.list_physical_devices("GPU") or not (count := count_gpus()):
        return None
    if "NVIDIA_TENSORFLOW_VERSION" in os.environ:
        cause = "in this container does not support this card or its driver"
        fix = "build it on an older image, as tf/scripts/docker/build.sh does on a host with a V100"
    elif platform.machine() == "aarch64":
        cause, fix = "from pip has no CUDA on an Arm host", _CONTAINER
    else:
        built = tf.test.is_built_with_cuda()
        cause = "cannot load CUDA's libraries" if built else "was built without CUDA"
        fix = f"run pip install {requirements(tf.__version__)}"
    return (
        f"This machine has {count} CUDA GPU{'s' * (count > 1)}, but TensorFlow {cause}."
        f" To mend that, {fix}. TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's own account."
    )


def why_unserved(tf: Any, gpu: Any) -> str | None:
    """Blackwell needs CUDA 12.8, and XLA aborts without it. 2.22 makes do for capability 12."""
    name, major = _describe(tf, gpu)
    if major < 10 or (cuda := _built_with_cuda(tf)) >= (12, 8):
        return None
    if major >= 12 and version_numbers(tf.__version__) >= (2, 22):
        return None
    upgrade = f"run pip install {requirements('2.22.*')}, or " if major >= 12 else ""
    return (
        f"{name} needs CUDA 12.8, and TensorFlow {tf.__version__} has {cuda[0]}.{cuda[1]}."
        f" To mend that, {upgrade}{_CONTAINER}. {_OR_THE_CPU}"
    )


def why_failed(tf: Any, gpu: Any, error: Exception) -> str:
    """For a GPU on which the smallest program has failed."""
    return (
        f"TensorFlow cannot run a program on {_describe(tf, gpu)[0]}:"
        f" {' '.join(str(error).split())[:300]} If nothing else is using the GPU, get the CUDA"
        f" tools that fit both: pip install {requirements(tf.__version__)}. {_OR_THE_CPU}"
    )


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _describe(tf: Any, gpu: Any) -> tuple[str, int]:
    details = tf.config.experimental.get_device_details(gpu)
    major, minor = details.get("compute_capability") or (0, 0)
    return f"{details.get('device_name')} (compute capability {major}.{minor})", major


def _built_with_cuda(tf: Any) -> tuple[int, ...]:
    """Later releases tell it only in their headers. A build that tells nothing gets its chance."""
    told = tf.sysconfig.get_build_info().get("cuda_version", "")
    header = Path(tf.sysconfig.get_include(), "third_party/gpus/cuda/cuda_config.h")
    if not told and header.exists():
        told = "".join(re.findall(r'TF_CUDA_VERSION "(.*)"', header.read_text()))
    return version_numbers(told) if "." in told else (12, 8)


if __name__ == "__main__":
    # TensorFlow's wheel for Arm has no CUDA, so the libraries would be gigabytes for nothing.
    print(requirements() if count_gpus() and platform.machine() != "aarch64" else "")
