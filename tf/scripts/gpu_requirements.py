"""Prints, as quoted words for a shell, what pip must install for this machine's NVIDIA GPUs.

It runs before anything is installed, so it asks the driver, through the standard library alone.
"""

import ctypes
import platform
import shlex

MAJOR, MINOR = 75, 76  # The driver's numbers for the two parts of a compute capability.


def compute_capabilities() -> list[tuple[int, ...]]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int(0)
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    driver.cuInit(0)
    devices = [ask("cuDeviceGet", index) for index in range(ask("cuDeviceGetCount"))]
    return [tuple(ask("cuDeviceGetAttribute", part, d) for part in (MAJOR, MINOR)) for d in devices]


def main() -> None:
    # TensorFlow's wheel for Arm has no CUDA, so the libraries would be gigabytes for nothing.
    capabilities = [] if platform.machine() == "aarch64" else compute_capabilities()
    requirements = ["tensorflow[and-cuda]"] if capabilities else []
    if any(capability < (7, 5) for capability in capabilities):
        requirements.append("nvidia-cudnn-cu12<9.11")  # 9.11 dropped the V100 and all before it.
    print(shlex.join(requirements))


if __name__ == "__main__":
    main()
