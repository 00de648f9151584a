"""Keeps the machine code that XLA compiles for a CPU, so that the next command starts sooner."""

import contextlib
import hashlib
import os
import platform
import re
from pathlib import Path

from .files import user_cache

MAX_BYTES = 2**28
_FLAG = "--tf_xla_persistent_cache_directory="


def enable(tensorflow_version: str) -> None:
    """Call this before TensorFlow looks for devices. A user's own TF_XLA_FLAGS turn it off."""
    root = user_cache() / "compiled"
    folder = root / _fingerprint(tensorflow_version)
    if "TF_XLA_FLAGS" in os.environ or re.search(r"""[\s'"]""", str(folder)):  # XLA splits there.
        return
    with contextlib.suppress(OSError):  # Without a writable home, every command compiles.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _prune(root)
        if os.access(folder, os.W_OK):
            os.environ["TF_XLA_FLAGS"] = (
                f"{_FLAG}{folder} --tf_xla_persistent_cache_device_types=CPU"
            )


def complaint(error: Exception) -> str | None:
    """What to say, if TensorFlow raised `error` because it could not read or write a program."""
    if (root := str(user_cache() / "compiled")) not in str(error):
        return None
    return (
        f"{root} has a damaged file, or no room for a new one. Delete that folder, which holds only"
        " compiled programs, or set TF_XLA_FLAGS= to go without it."
    )


def _fingerprint(tensorflow_version: str) -> str:
    """All that the code depends on besides its program. Unlike machines may share one home."""
    info = Path("/proc/cpuinfo")
    features = re.findall(r"(?m)^(?:flags|Features).*", info.read_text() if info.exists() else "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    settings = [os.environ.get(name) for name in ("XLA_FLAGS", "TF_NUM_INTRAOP_THREADS")]
    facts = (tensorflow_version, platform.machine(), features[:1], cores, settings)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _prune(root: Path) -> None:
    """Drops the oldest programs past the limit, and the empty files that a power cut leaves."""
    found = sorted(
        ((file.stat(), file) for file in root.glob("*/*.pb")), key=lambda f: -f[0].st_mtime
    )
    total = 0
    for status, file in found:
        total += status.st_size
        if total > MAX_BYTES or not status.st_size:
            file.unlink(missing_ok=True)
