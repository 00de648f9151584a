"""The cores, memory and instruction sets of hosts that mock files describe."""

import os

import psutil
import pytest

from transformer_xl.system import host, startup


@pytest.fixture
def big_host(tmp_path, monkeypatch):
    """A host of 64 cores. Call it with /proc/self/cgroup, and the files under /sys/fs/cgroup."""
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)

    def describe(own_cgroups, files):
        for name, text in {"own": own_cgroups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return describe


def version_1_quota(microseconds):
    return {"cpu/cpu.cfs_quota_us": microseconds, "cpu/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("own_cgroups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),  # docker run --cpus=2
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/docker/abc", version_1_quota(200_000), 2),
        ("3:cpu,cpuacct:/", version_1_quota(-1), 64),
        ("3:cpuset:/", version_1_quota(200_000), 64),
    ],
)
def test_a_cpu_quota_limits_the_usable_cores(own_cgroups, files, cores, big_host):
    big_host(own_cgroups, files)
    assert host.usable_cores() == cores


def test_ranks_divide_a_cpu_quota(big_host):
    big_host("0::/", {"cpu.max": "800000 100000"})
    assert host.cores_per_process(4) == 2


def test_a_rank_keeps_the_cores_that_its_launcher_has_bound_it_to(big_host, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    assert host.cores_per_process(8) == 8


def test_a_system_without_affinity_or_cgroups_uses_all_cores(big_host, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert host.usable_cores() == 64


@pytest.mark.parametrize(
    ("own_cgroups", "file"),
    [("0::/job", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_containers_limit_lowers_the_available_memory(own_cgroups, file, big_host):
    big_host(own_cgroups, {file: 1000})
    assert host.available_host_memory() < 1000


def test_the_available_memory_is_known_on_a_windows_without_performance_counters(monkeypatch):
    def swap_memory():
        raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")

    monkeypatch.setattr(psutil, "swap_memory", swap_memory)
    assert 0 < host.available_host_memory() <= psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("cpu_info", "dtype"),
    [
        ("flags\t\t: sse avx2 fma", "float32"),
        ("flags\t\t: sse avx512_bf16", "bfloat16"),
        ("flags\t\t: sse amx_bf16", "bfloat16"),
        ("Features\t: fp asimd fphp asimddp", "float32"),  # Graviton 2
        ("Features\t: fp asimd sve svebf16 i8mm bf16", "bfloat16"),  # Graviton 3
        ("", "float32"),
    ],
)
def test_amp_on_a_cpu_uses_bfloat16_only_if_the_processor_has_it(
    cpu_info, dtype, tmp_path, monkeypatch
):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\n{cpu_info}\n")
    monkeypatch.setattr(host, "_CPU_INFO", tmp_path / "cpuinfo")
    assert startup.fastest_type() == dtype
