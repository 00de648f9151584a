"""The host's processor and memory, as far as this process may use them."""

import contextlib
import ctypes
import math
import mmap
import os
import sys
from pathlib import Path

import psutil

_CPU_INFO = Path("/proc/cpuinfo")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_BFLOAT16_FEATURES = {"avx512_bf16", "amx_bf16", "bf16"}  # The last one is Arm's.
_MIB = 2**20


def usable_cores() -> int:
    """Returns how many cores this process can keep busy. Size every pool of workers by this.

    The machine's count is lowered by `taskset`, by a scheduler, and by `docker run --cpus`.
    """
    return cores_per_process(1)


def cores_per_process(processes: int) -> int:
    """Returns the usable cores of one of `processes` processes that work side by side."""
    machine = os.cpu_count() or 1
    shared = min([machine, *_cpu_quotas()])
    # A launcher may have bound each process to cores of its own, so those are not divided.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    return max(1, min(allowed, shared // processes))


def cpu_features() -> set[str]:
    """Returns the names of the processor's instruction sets. Only Linux tells them."""
    for line in _read_or_empty(_CPU_INFO).splitlines():
        name, _, features = line.partition(":")
        if name.strip() in ("flags", "Features"):  # On x86, and on Arm.
            return set(features.split())
    return set()


def cpu_has_bfloat16() -> bool:
    """Returns whether the processor is known to multiply bfloat16 numbers in hardware."""
    return bool(cpu_features() & _BFLOAT16_FEATURES)


def available_host_memory() -> float:
    """Returns the bytes that this process can still take, within a container's or job's limit."""
    available = [psutil.virtual_memory().available + _free_swap()]
    used = psutil.Process().memory_info().rss
    for group in _cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # Versions 2 and 1 of cgroups.
            limit = _read_or_empty(group / name).strip()
            if limit.isdigit():
                available.append(int(limit) - used)
    return min(available)


def reserve_host_memory(size: float) -> None:
    """Makes TensorFlow's allocator take `size` bytes of addresses in one piece, on huge pages.

    An allocator that grows step by step wastes the end of each piece, and has a page fault for
    every 4 kB. Nothing is written here, so no memory is used until a tensor needs it.
    """
    import numpy as np
    import tensorflow as tf

    if sys.platform != "linux":  # Windows would charge the whole piece to the process at once.
        return
    shape = [int(size) // _MIB + 1, _MIB // tf.float32.size]
    with contextlib.suppress(tf.errors.ResourceExhaustedError), tf.device("CPU"):
        # When this tensor is freed, the allocator keeps its memory for later tensors.
        tensor = tf.raw_ops.Empty(shape=shape, dtype=tf.float32)
        array = np.asarray(memoryview(tensor))
        _ask_for_huge_pages(array.ctypes.data, array.nbytes)


def return_free_heap() -> None:
    """Gives the system the memory that tracing and compiling have freed, which glibc would keep."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _free_swap() -> int:
    try:
        return psutil.swap_memory().free
    except RuntimeError:  # Windows tells it through performance counters, which may be turned off.
        return 0


def _ask_for_huge_pages(address: int, size: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        page_start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(page_start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def _cpu_quotas() -> list[int]:
    """Returns each limit on this process's CPU time as a number of cores, rounded up."""
    cores = []
    for group in _cgroup_folders("cpu"):
        # Version 2 of cgroups has the quota and its period in one file, and version 1 in two.
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = " ".join(_read_or_empty(group / name) for name in files).split()
        if len(words) == 2 and words[0].isdigit():  # No limit is written as "max" or -1.
            quota, period = map(int, words)
            cores.append(math.ceil(quota / period))
    return cores


def _cgroup_folders(controller: str) -> list[Path]:
    """Returns the folders of the Linux control groups that may limit this process's resource.

    `controller` is "cpu" or "memory". The limits of a group's ancestors apply too.
    """
    folders = []
    for line in _read_or_empty(_OWN_CGROUPS).splitlines():
        _, controllers, group_name = line.split(":", 2)
        if not controllers:
            root = _CGROUP_ROOT  # Version 2 has one tree for all controllers.
        elif controller in controllers.split(","):
            root = _CGROUP_ROOT / controller
        else:
            continue
        group = Path(group_name.lstrip("/"))
        folders += [root / level for level in (group, *group.parents)]
    return folders


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text("utf-8", errors="replace")
    except OSError:
        return ""
