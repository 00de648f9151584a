"""The host's cores and memory."""

import contextlib
import ctypes
import mmap
import os
from pathlib import Path

import psutil


def reserve_host_memory(size: float) -> None:
    """Makes TensorFlow's pool take `size` bytes of addresses in one piece, on huge pages.

    Grown step by step, the pool strands the end of each piece and faults in every 4 kB page.
    Nothing is written here, so no memory is used until a tensor needs it.
    """
    import numpy as np
    import tensorflow as tf

    with contextlib.suppress(tf.errors.ResourceExhaustedError), tf.device("CPU"):
        block = tf.raw_ops.Empty(shape=[int(size) // 2**20 + 1, 2**18], dtype=tf.float32)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            view = np.asarray(memoryview(block))
            page = ctypes.c_void_p(view.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(page, ctypes.c_size_t(view.nbytes), mmap.MADV_HUGEPAGE)


def return_free_heap() -> None:
    """Tracing and compiling free much of what they took, but glibc keeps it."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def cores_per_process(processes: int) -> int:
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    return max(1, min(allowed, machine // processes))


def available_host_memory() -> float:
    """Bytes that this process can still take: the machine's, or fewer in a container or a job."""
    limits = [psutil.virtual_memory().available + psutil.swap_memory().free]
    used = psutil.Process().memory_info().rss
    for file in _cgroup_limit_files():
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            limits.append(int(file.read_text()) - used)
    return min(limits)


def _cgroup_limit_files() -> list[Path]:
    root, files = Path("/sys/fs/cgroup"), []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for level in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                if not controllers:
                    files.append(root / level / "memory.max")
                elif "memory" in controllers:
                    files.append(root / "memory" / level / "memory.limit_in_bytes")
    return files
