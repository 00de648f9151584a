"""A folder that appears whole or not at all, and never in place of a user's files."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import UserError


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
