"""The machine's NVIDIA GPUs, and what to do about one that the installed TensorFlow cannot use."""

import ctypes
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

from .errors import UserError

_CONTAINER = "use NVIDIA's container (tf/scripts/docker/build.sh)"
_OR_THE_CPU = "CUDA_VISIBLE_DEVICES= runs on the CPU."


def count_gpus() -> int:
    """The visible GPUs. The driver answers at once, where TensorFlow takes seconds to load."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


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
        fix = f"run pip install 'tensorflow[and-cuda]=={tf.__version__}'"
    return (
        f"This machine has {count} CUDA GPU{'s' * (count > 1)}, but TensorFlow {cause}."
        f" To mend that, {fix}. TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's own account."
    )


def check_served(tf: Any, gpu: Any) -> None:
    """Blackwell needs CUDA 12.8, and XLA aborts without it. 2.22 makes do for capability 12."""
    name, capability = _describe(tf, gpu)
    if capability < (10, 0) or (cuda := _built_with_cuda(tf)) >= (12, 8):
        return
    if capability >= (12, 0) and version_numbers(tf.__version__) >= (2, 22):
        return
    upgrade = "run pip install 'tensorflow[and-cuda]==2.22.*', or " if capability >= (12, 0) else ""
    raise UserError(
        f"{name} needs CUDA 12.8, and TensorFlow {tf.__version__} has {cuda[0]}.{cuda[1]}."
        f" To mend that, {upgrade}{_CONTAINER}. {_OR_THE_CPU}"
    )


def cannot_compile(tf: Any, gpu: Any, error: Exception) -> UserError:
    """For a GPU on which the smallest program has failed."""
    name, capability = _describe(tf, gpu)
    cudnn = " 'nvidia-cudnn-cu12<9.11'" if capability < (7, 5) else ""  # 9.11 dropped the V100.
    return UserError(
        f"TensorFlow cannot run a program on {name}: {' '.join(str(error).split())[:300]}"
        " If nothing else is using the GPU, get the CUDA tools that fit both: pip install"
        f" 'tensorflow[and-cuda]=={tf.__version__}'{cudnn}. {_OR_THE_CPU}"
    )


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _describe(tf: Any, gpu: Any) -> tuple[str, tuple[int, int]]:
    details = tf.config.experimental.get_device_details(gpu)
    major, minor = details.get("compute_capability") or (0, 0)
    return f"{details.get('device_name')} (compute capability {major}.{minor})", (major, minor)


def _built_with_cuda(tf: Any) -> tuple[int, ...]:
    """Later releases tell it only in their headers. A build that tells nothing gets its chance."""
    told = tf.sysconfig.get_build_info().get("cuda_version", "")
    header = Path(tf.sysconfig.get_include(), "third_party/gpus/cuda/cuda_config.h")
    if not told and header.exists():
        told = "".join(re.findall(r'TF_CUDA_VERSION "(.*)"', header.read_text()))
    return version_numbers(told) if "." in told else (12, 8)
