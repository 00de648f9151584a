"""Keeps the machine code that XLA compiles for a CPU, so that the next command starts sooner."""

import contextlib
import hashlib
import os
import platform
import re
import shutil
from pathlib import Path

from .files import user_cache

MAX_BYTES = 2**28


def enable(tensorflow_version: str) -> None:
    """Call this before TensorFlow looks for devices. A user's own TF_XLA_FLAGS turn it off."""
    folder = user_cache() / "compiled" / _fingerprint(tensorflow_version)
    if "TF_XLA_FLAGS" in os.environ or re.search(r"""[\s'"]""", str(folder)):  # XLA splits there.
        return
    with contextlib.suppress(OSError):  # Without a writable home, every command compiles.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _prune(folder)
        # XLA fails a command whose program it cannot write.
        if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > MAX_BYTES:
            os.environ["TF_XLA_FLAGS"] = (
                f"--tf_xla_persistent_cache_directory={folder}"
                " --tf_xla_persistent_cache_device_types=CPU"
            )


def complaint(error: Exception) -> str | None:
    """What to say, if TensorFlow raised `error` because it could not read or write a program."""
    if str(root := user_cache() / "compiled") not in str(error):
        return None
    shutil.rmtree(root, ignore_errors=True)
    return f"A compiled program in {root} was damaged, and is now gone. Run the command again."


def _fingerprint(tensorflow_version: str) -> str:
    """All that the code depends on besides its program. Unlike machines may share one home."""
    info = Path("/proc/cpuinfo")
    features = re.findall(r"(?m)^(?:flags|Features).*", info.read_text() if info.exists() else "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    settings = [os.environ.get(name) for name in ("XLA_FLAGS", "TF_NUM_INTRAOP_THREADS")]
    facts = (tensorflow_version, platform.machine(), features[:1], cores, settings)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _prune(folder: Path) -> None:
    """Drops the oldest programs past the limit, and any that a power cut or a full disk cut."""
    found = [(file.stat(), file) for file in folder.parent.glob("*/*.pb")]
    total = 0
    for status, file in sorted(found, key=lambda pair: -pair[0].st_mtime):
        total += status.st_size
        if total > MAX_BYTES or (file.parent == folder and not _is_whole(file, status.st_size)):
            file.unlink(missing_ok=True)


def _is_whole(file: Path, size: int) -> bool:
    """A program is a protocol buffer of three fields, each a tag, a length and that many bytes."""
    with file.open("rb") as stream:
        for tag in b"\x0a\x12\x1a":
            head = re.match(rb"(?s)(.)([\x80-\xff]{,4}[\x00-\x7f])", stream.read(6))
            if not head or head[1][0] != tag:
                return False
            length = sum((byte & 127) << 7 * at for at, byte in enumerate(head[2]))
            stream.seek(head.end() - len(head.string) + length, os.SEEK_CUR)
        return stream.tell() == size
