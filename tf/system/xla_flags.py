"""Passes folders to XLA, which takes its flags from environment variables."""

import os
from pathlib import Path


def folder_flag(name: str, folder: Path) -> str:
    """Returns `--name="folder"`, quoted as XLA's parser expects."""
    escaped = str(folder).replace("\\", "\\\\").replace('"', '\\"')
    return f'--{name}="{escaped}"'


def set_default_folder(name: str, folder: Path) -> None:
    """Adds a flag to XLA_FLAGS, unless the user has set it."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    names_a_file = bool(flags) and not flags.startswith("-")  # Nothing can be added to a file name.
    if name not in flags and not names_a_file:
        os.environ["XLA_FLAGS"] = f"{folder_flag(name, folder)} {flags}"
