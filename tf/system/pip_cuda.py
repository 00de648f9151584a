"""Helps TensorFlow find the parts of CUDA that pip has installed."""

import contextlib
import ctypes
import sys
from pathlib import Path

from . import xla_flags
from .gpus import count_gpus, version_numbers


def prefer_pips_assembler() -> None:
    """Makes XLA use pip's ptxas. The one on the PATH may be CUDA 13's, which lacks the V100."""
    ptxas = _installed_file("cuda_nvcc/bin/ptxas")
    if ptxas:
        xla_flags.set_default_folder("xla_gpu_cuda_data_dir", ptxas.parent.parent)


def preload_cusolver(tensorflow_version: str) -> None:
    """Loads pip's cuSOLVER for TensorFlow 2.21, which looks for it in the wrong place.

    Without that library TensorFlow ignores all GPUs. It does find one that is already loaded.
    """
    if version_numbers(tensorflow_version) != (2, 21) or not count_gpus():
        return
    library = _installed_file("cusolver/lib/libcusolver.so.11")
    if library:
        with contextlib.suppress(OSError):  # The check for unseen GPUs then advises a reinstall.
            ctypes.CDLL(str(library))


def _installed_file(name: str) -> Path | None:
    """Returns a file of NVIDIA's packages, which all install into a folder called `nvidia`."""
    candidates = (Path(entry, "nvidia", name) for entry in sys.path)
    return next((path for path in candidates if path.exists()), None)
