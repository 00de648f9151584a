"""Opens the checkpoint that a converting command reads."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..checkpoints.model_folder import candidates
from ..config.command_settings import ModelPaths
from ..system import startup
from ..system.errors import UserError
from ..system.files import new_folder


@contextlib.contextmanager
def from_checkpoint(paths: ModelPaths, target: str, flag: str) -> Iterator[tuple[Any, Path]]:
    """The checkpoint that the user means, and a draft of the folder `target`."""
    if not target:
        raise UserError(f"Name a new folder with {flag}.")
    with new_folder(Path(target), flag) as draft:
        yield opened_checkpoint(paths.source, paths.which), draft


def opened_checkpoint(path: Path, which: str = "") -> Any:
    candidates(path)  # Refuses a wrong path before TensorFlow takes its seconds.
    startup.start_tensorflow()
    startup.pin_gpu()
    from ..checkpoints.saved_checkpoint import open_checkpoint, verified

    return open_checkpoint(path, verified, which)
