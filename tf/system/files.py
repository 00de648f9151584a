"""Files and folders that appear whole or not at all, and JSON that states its format's version."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from .errors import UserError


def user_cache() -> Path:
    """Holds only what can be made again."""
    # Unlike Path's, this expanduser does not raise for a user without a home.
    root = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")  # noqa: PTH111
    return Path(root, "transformer-xl")


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old file or the new, whenever the writer dies.

    The caller is the only writer of `path`, so a killed run's leftover gets reused.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        sync(partial)
        partial.replace(path)
    except OSError as error:
        named = path if error.filename in (None, str(partial)) else error.filename
        raise OSError(error.errno, error.strerror, str(named)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def new_folder(path: Path, flag: str) -> Iterator[Path]:
    """Yields a draft, which becomes `path` if the block succeeds. `flag` is for messages."""
    target = path.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{path} already exists. Name a new folder with {flag}.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another {flag}.") from None
    with scratch:
        draft = Path(scratch.name, "draft")  # The scratch folder itself is private to its owner.
        draft.mkdir()
        yield draft
        draft.rename(target)  # Fails if files have appeared there meanwhile.


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Mapping[str, Any], *, indent: int | None = None) -> None:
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
    """Changes whenever the file's content does, and sometimes when it does not."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def is_writable(folder: Path) -> bool:
    """Whether `folder` can be written or made. Root, too, respects a folder marked read-only."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return os.access(existing, os.W_OK) and bool(existing.stat().st_mode & 0o222)


def digest(items: Iterable[Any]) -> str:
    """Of the items as a JSON list. Stored files have it, so it must never change."""
    sha = hashlib.sha256(b"[")
    for number, item in enumerate(items):
        sha.update(b", " * bool(number) + json.dumps(item).encode())
    sha.update(b"]")
    return sha.hexdigest()
