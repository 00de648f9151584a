"""Writes files and folders so that they appear whole or not at all, and reads checked JSON."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from .errors import UserError

# A new folder is written inside a hidden scratch folder beside it, which also holds a lock file.
_SCRATCH_PREFIX = ".transformer-xl-draft-"
_DRAFT = "draft"
_LOCK = "lock"


def user_cache() -> Path:
    """Returns the folder for files that can be made again."""
    root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    # Path.expanduser would raise an error for a user without a home folder.
    return Path(os.path.expanduser(root), "transformer-xl")  # noqa: PTH111


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a file whose content replaces that of `path` if the block succeeds.

    Readers see the old content or the new, whenever the writer dies. The caller must be the only
    writer of `path`: the draft has a fixed name, so that a killed command's draft is reused.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") as file:
            yield file
        sync(draft)
        draft.replace(path)
    except OSError as error:
        # The message should name the file that the user knows.
        filename = path if error.filename in (None, str(draft)) else error.filename
        raise OSError(error.errno, error.strerror, str(filename)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def new_folder(path: Path, flag: str) -> Iterator[Path]:
    """Yields an empty draft folder, which becomes `path` if the block succeeds.

    `path` must be missing or empty. `flag` is the flag that named it, for messages. Drafts that
    killed commands have left beside `path` are removed.
    """
    target = path.resolve()
    _remove_abandoned_drafts(target.parent)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{path} already exists. Name a new folder with {flag}.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=target.parent))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another {flag}.") from None
    try:
        with contextlib.ExitStack() as stack:
            # Where the file system has no locks, other commands leave all drafts alone.
            with contextlib.suppress(OSError, NotImplementedError):
                stack.enter_context(filelock.FileLock(scratch / _LOCK))
            # Only its owner may read the scratch folder. This one gets the usual permissions.
            draft = scratch / _DRAFT
            draft.mkdir()
            yield draft
            if target.is_dir():
                target.rmdir()  # This fails if files have appeared there meanwhile.
            draft.rename(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned_drafts(parent: Path) -> None:
    """Removes the drafts in `parent` whose writers have died, and so have lost their locks."""
    for draft in list(parent.glob(f"{_SCRATCH_PREFIX}*/{_DRAFT}")):
        scratch = draft.parent
        with contextlib.suppress(OSError, NotImplementedError):
            with filelock.FileLock(scratch / _LOCK, timeout=0):
                pass  # While the writer lives, this raises filelock.Timeout, which is an OSError.
            shutil.rmtree(scratch)


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is safe from a power cut."""
    is_folder = path.is_dir()
    if is_folder and os.name == "nt":
        return  # Windows cannot open a folder.
    # Windows flushes only a file that is open for writing.
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_WRONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Replaces the content of `path` in one step, as UTF-8 and with the line ends of `text`."""
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Mapping[str, Any], *, indent: int | None = None) -> None:
    """Replaces the content of `path` in one step."""
    write_text(path, json.dumps(value, indent=indent))


def read_json(path: Path, fields: Mapping[str, type], *, fix: str) -> dict[str, Any]:
    """Returns a JSON object that has `fields`. `fix` tells the user what to do if it has not."""
    content = read_json_object(path, fix=fix)
    require_fields(content, fields, path, fix=fix)
    return content


def read_json_object(path: Path, *, fix: str) -> dict[str, Any]:
    """Returns the object in a JSON file, or an empty one if the file holds another JSON value."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). {fix}") from None
    return content if isinstance(content, dict) else {}


def require_fields(
    content: Mapping[str, Any], fields: Mapping[str, type], path: Path, *, fix: str
) -> None:
    """Refuses the `content` of the file at `path` unless it has `fields`, with their types."""
    for name, kind in fields.items():
        if not isinstance(content.get(name), kind):
            raise UserError(f'{path} needs "{name}", of type {kind.__name__}. {fix}')


def file_state(path: Path) -> list[int]:
    """Returns numbers that change whenever the file's content does, and sometimes without it."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def is_writable(path: Path) -> bool:
    """Returns whether a file or a folder can be written, or created if it does not exist."""
    existing = next((level for level in (path, *path.parents) if level.exists()), None)
    if existing is None or not os.access(existing, os.W_OK):
        return False
    if os.name == "nt":
        return True  # Windows marks folders such as Documents as read-only, and ignores the mark.
    # Root may write anywhere, but should keep out of a folder that its owner has made read-only.
    return bool(existing.stat().st_mode & 0o222)


def digest(items: Iterable[Any]) -> str:
    """Returns the SHA-256 of the items as a JSON list, without building that list in memory.

    Stored files contain the result, so it must never change.
    """
    sha = hashlib.sha256(b"[")
    for index, item in enumerate(items):
        if index:
            sha.update(b", ")
        sha.update(json.dumps(item).encode())
    sha.update(b"]")
    return sha.hexdigest()
