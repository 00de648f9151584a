"""Keeps XLA's work between commands: machine code for the CPU, and autotuning results for GPUs.

XLA reads and writes these files itself, and trusts them. A damaged one would fail every later
command, or run as wrong code. So a command records the checksum of each new file as it exits, and
the next command deletes the files that no longer match. XLA then makes them again.

A checksum is recorded as the name of an empty file: `program.pb.1a2b3c4d.crc32` for `program.pb`.
Commands that run at the same time therefore never write to one list.
"""

import atexit
import contextlib
import hashlib
import os
import platform
import shutil
import sys
import time
import zlib
from pathlib import Path

from . import xla_flags
from .files import user_cache
from .gpus import count_gpus, version_numbers
from .host import cpu_features, usable_cores

MAX_BYTES = 64 * 2**20  # Every command reads the whole cache to check it.
_CHECKSUM_SUFFIX = ".crc32"
# A file without a checksum may be one that another command is writing, but only for this long.
_WRITING_SECONDS = 60


def enable(tensorflow_version: str, threads: int = 0) -> None:
    """Checks the cache and tells XLA to use it. Call this before TensorFlow looks for devices.

    `threads` is the size of TensorFlow's thread pool, if that is not the default. A user's own
    TF_XLA_FLAGS turn the cache off.
    """
    if "TF_XLA_FLAGS" in os.environ:
        return
    root = user_cache() / "compiled"
    folder = root / _fingerprint(tensorflow_version, threads)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _delete_oldest(root)
        _delete_damaged(folder)
        if not _xla_can_write(folder):
            return
    except OSError:
        return  # Without a writable home folder, every command compiles.
    atexit.register(_record_checksums, folder, set(_cached_files(folder)))

    programs = xla_flags.folder_flag("tf_xla_persistent_cache_directory", folder)
    os.environ["TF_XLA_FLAGS"] = f"{programs} --tf_xla_persistent_cache_device_types=CPU"
    # An older TensorFlow lacks this flag, and would abort on it.
    if count_gpus() and version_numbers(tensorflow_version) >= (2, 18):
        xla_flags.set_default_folder("xla_gpu_per_fusion_autotune_cache_dir", folder)


def _fingerprint(tensorflow_version: str, threads: int) -> str:
    """Returns a hash of all that XLA's results depend on, as unlike machines may share a home."""
    # Where the system does not tell the processor's features, each machine gets its own folder.
    processor = sorted(cpu_features()) or platform.node()
    cuda_packages = sorted(
        package.name for entry in sys.path for package in Path(entry).glob("nvidia_*.dist-info")
    )
    facts = [
        tensorflow_version,
        platform.machine(),
        processor,
        usable_cores(),
        threads,
        cuda_packages,
        os.environ.get("XLA_FLAGS"),
        os.environ.get("TF_NUM_INTRAOP_THREADS"),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _xla_can_write(folder: Path) -> bool:
    """Returns whether `folder` is safe to use. XLA fails a command whose result it cannot write."""
    if os.name == "nt" and not str(folder).isascii():
        return False  # XLA would read the name from the environment in the wrong encoding.
    return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > MAX_BYTES


def _delete_oldest(root: Path) -> None:
    """Deletes the oldest files of all fingerprints, until the rest fit into MAX_BYTES."""
    statuses = {}
    for file in _all_files(root):
        with contextlib.suppress(FileNotFoundError):  # Another command has just deleted it.
            statuses[file] = file.stat()
    total = 0
    for file in sorted(statuses, key=lambda file: statuses[file].st_mtime, reverse=True):
        total += statuses[file].st_size
        if total > MAX_BYTES:
            file.unlink(missing_ok=True)


def _delete_damaged(folder: Path) -> None:
    """Deletes the files that their checksums do not vouch for, and the checksums of no file."""
    checksums = {file for file in _all_files(folder) if file.suffix == _CHECKSUM_SUFFIX}
    checksummed = {checksum.with_suffix("").with_suffix("") for checksum in checksums}
    for file in _cached_files(folder):
        with contextlib.suppress(FileNotFoundError):  # Another command has just deleted it.
            checksum = _checksum_path(file)
            if checksum in checksums:
                checksums.remove(checksum)
            elif file in checksummed or time.time() - file.stat().st_mtime > _WRITING_SECONDS:
                file.unlink()
    for unused in checksums:
        unused.unlink(missing_ok=True)


def _record_checksums(folder: Path, earlier_files: set[Path]) -> None:
    """Records the checksums of the files that have appeared while this command ran."""
    for file in set(_cached_files(folder)) - earlier_files:
        with contextlib.suppress(OSError):
            _checksum_path(file).touch()


def _checksum_path(file: Path) -> Path:
    checksum = zlib.crc32(file.read_bytes())
    return file.with_name(f"{file.name}.{checksum:08x}{_CHECKSUM_SUFFIX}")


def _cached_files(folder: Path) -> list[Path]:
    return [file for file in _all_files(folder) if file.suffix != _CHECKSUM_SUFFIX]


def _all_files(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
