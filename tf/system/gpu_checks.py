"""Finds the reasons why the installed TensorFlow cannot use a GPU, and words the fix.

Nothing here imports TensorFlow, so a command can check its GPUs before it does any work.
"""

import importlib.metadata
import importlib.util
import os
import re
from pathlib import Path
from typing import NamedTuple

from .console import counted
from .errors import UserError, cause_of
from .gpus import (
    Driver,
    Gpu,
    pip_has_cuda,
    pip_requirements,
    query_driver,
    version_numbers,
    version_text,
)

_USE_THE_CONTAINER = "use NVIDIA's container (tf/scripts/docker/build.sh)"
_OR_USE_THE_CPU = "To run on the CPU instead, set CUDA_VISIBLE_DEVICES=-1."

# By CUDA's error code: what keeps the driver from starting, and what to do.
_START_ERRORS = {
    34: "libcuda.so.1 is only the CUDA toolkit's stub. Remove its `stubs` folder from"
    " LD_LIBRARY_PATH",
    802: "On a server with NVSwitch, this means that the Fabric Manager is not running. Install the"
    " one for your driver's version, and run `sudo systemctl start nvidia-fabricmanager`",
    803: "The driver's library and its kernel module have different versions. Reboot if the driver"
    " was updated, and remove any cuda/compat folder from LD_LIBRARY_PATH",
    804: "CUDA's forward compatibility does not support this GPU. Reboot if the driver was updated."
    " In a container, update the host's driver",
}
_OTHER_START_ERROR = "Check that `nvidia-smi` works. If it does not, reboot or reinstall the driver"

# The wheels on PyPI are built for these compute capabilities. For the last one, most kernels are
# only PTX, which the driver has to compile.
_PYPI_CAPABILITIES = "60, 70, 80, 89, 90"
_HOPPER = (9, 0)
_BLACKWELL = (10, 0)
_RTX_50 = (12, 0)
_BLACKWELL_CUDA = (12, 8)


class _Build(NamedTuple):
    """How the installed TensorFlow was built. Fields that it does not tell are empty."""

    version: str = ""
    cuda_version: tuple[int, ...] = ()
    is_from_pypi: bool = False


def require_usable_gpus(count: int) -> None:
    """Raises a UserError if the driver or one of the first `count` GPUs is known not to work.

    A machine without NVIDIA's driver, or without a visible GPU, passes.
    """
    require_started_driver()
    for gpu in query_driver().gpus[:count]:
        require_supported_gpu(gpu)


def require_started_driver() -> None:
    """Raises a UserError if the driver does not start. TensorFlow would silently use the CPU."""
    driver = query_driver()
    if driver.start_error:
        advice = _START_ERRORS.get(driver.start_error, _OTHER_START_ERROR)
        raise UserError(
            f"NVIDIA's driver does not start: error {driver.start_error}"
            f" ({driver.start_error_name}). {advice}. {_OR_USE_THE_CPU}"
        )


def require_supported_gpu(gpu: Gpu) -> None:
    """Raises a UserError if the driver or TensorFlow is too old for `gpu`."""
    driver = query_driver()
    build = _tensorflow_build()
    if not driver.gpus or not build.cuda_version:
        return  # There is nothing to compare. `startup.check_device` still tries the GPU.
    if driver.cuda_version < _oldest_driver(gpu, build):
        raise UserError(_driver_is_too_old(gpu, driver, build))
    if _needs_newer_cuda(gpu, build):
        fix = _USE_THE_CONTAINER
        if gpu.capability >= _RTX_50:
            fix = f"run `pip install {pip_requirements('2.22.*')}`, or {fix}"
        raise UserError(
            f"{gpu} needs CUDA {version_text(_BLACKWELL_CUDA)}, and TensorFlow {build.version} has"
            f" {version_text(build.cuda_version)}. To fix that, {fix}. {_OR_USE_THE_CPU}"
        )


def explain_unseen_gpus() -> str:
    """Returns the cause and the fix for a TensorFlow that lists none of the driver's GPUs."""
    build = _tensorflow_build()
    if "NVIDIA_TENSORFLOW_VERSION" in os.environ:
        cause = "the TensorFlow of this container does not support the GPU or its driver"
        fix = "build on an older image, as tf/scripts/docker/build.sh does for a V100"
    elif not pip_has_cuda():
        cause = "pip's TensorFlow has no CUDA on an Arm host"
        fix = _USE_THE_CONTAINER
    else:
        cause = "TensorFlow was built without CUDA"
        if build.cuda_version:
            cause = "TensorFlow cannot load CUDA's libraries"
        fix = f"run `pip install {pip_requirements(build.version)}`"
    return (
        f"This machine has {counted(len(query_driver().gpus), 'CUDA GPU')}, but {cause}."
        f" To fix that, {fix}. TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's own messages."
    )


def explain_failed_test(gpu: Gpu, error: Exception) -> str:
    """Returns the cause and the fix for a GPU on which a trivial program has raised `error`."""
    driver = query_driver()
    build = _tensorflow_build()
    fix = f"install the CUDA tools that fit it: `pip install {pip_requirements(build.version)}`"
    if driver.gpus and driver.cuda_version < build.cuda_version:
        fix = (
            f"update NVIDIA's driver, which supports CUDA {version_text(driver.cuda_version)} while"
            f" TensorFlow has {version_text(build.cuda_version)}, or {fix}"
        )
    return (
        f"TensorFlow cannot run a program on {gpu}: {cause_of(error)}. If nothing else is using"
        f" the GPU, {fix}. {_OR_USE_THE_CPU}"
    )


def _oldest_driver(gpu: Gpu, build: _Build) -> tuple[int, ...]:
    """Returns the CUDA version of the oldest driver on which `build` can use `gpu`."""
    if build.is_from_pypi and gpu.capability >= _HOPPER:
        return build.cuda_version  # A driver cannot compile the PTX of a newer CUDA than its own.
    return (build.cuda_version[0], 0)  # Machine code runs on any driver of the same major version.


def _driver_is_too_old(gpu: Gpu, driver: Driver, build: _Build) -> str:
    return (
        f"NVIDIA's driver is too old for TensorFlow {build.version} on {gpu}: it supports CUDA"
        f" {version_text(driver.cuda_version)}. Update the driver until `nvidia-smi` shows CUDA"
        f" {version_text(_oldest_driver(gpu, build))} or later, or {_USE_THE_CONTAINER}."
        f" {_OR_USE_THE_CPU}"
    )


def _needs_newer_cuda(gpu: Gpu, build: _Build) -> bool:
    """Returns whether XLA would abort the process, because its CUDA does not know `gpu`."""
    if gpu.capability < _BLACKWELL or build.cuda_version >= _BLACKWELL_CUDA:
        return False
    # From TensorFlow 2.22 on, XLA can compile for an RTX 50 even with an older CUDA.
    return gpu.capability < _RTX_50 or version_numbers(build.version) < (2, 22)


def _tensorflow_build() -> _Build:
    """Reads TensorFlow's C headers, which is instant and is where recent versions name CUDA's."""
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        return _Build()
    try:
        version = importlib.metadata.version("tensorflow")
    except importlib.metadata.PackageNotFoundError:  # It is tensorflow-cpu or a nightly build.
        version = ""
    header = Path(spec.origin).parent / "include/third_party/gpus/cuda/cuda_config.h"
    text = header.read_text("utf-8") if header.exists() else ""
    defines = dict(re.findall(r"(?m)^#define (\w+) (.*)$", text))
    return _Build(
        version,
        cuda_version=version_numbers(defines.get("TF_CUDA_VERSION", "")),
        is_from_pypi=defines.get("TF_CUDA_COMPUTE_CAPABILITIES") == _PYPI_CAPABILITIES,
    )
