"""What a command may write: nothing that is an input of it, or a file of the user's."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.command_settings import ReportConfig
from ..exp_utils import REPORT_PREFIX
from ..system.errors import UserError
from ..system.files import is_writable
from . import onnx_folder
from .description import INPUT_FLAGS
from .model_folder import DESCRIPTION, OWN_NAMES, ModelFolder

PLOT_MARK = "transformer-xl"  # Its "Software".
_REPLACEABLE = {  # With how such a file starts.
    "raport_file": ("report", rf"{REPORT_PREFIX}|\Z"),
    "plot": ("plot", f".PNG.*Software.{PLOT_MARK}"),
}


def require_own(folder: Path, flag: str) -> None:
    """A folder is ours if its description loads. Any other may hold a checkpoint, as NVIDIA's."""
    model = ModelFolder(folder)
    if model.description():
        return
    names = [file.name for file in model.own_files() if ".ckpt" not in file.name]
    if foreign := [name for name in names if name != "checkpoint" or not model.checkpoints()]:
        raise UserError(
            f"A model in {folder} would replace {', '.join(foreign)}, which no {DESCRIPTION} there"
            f" describes. Move that away, or name another folder with {flag}."
        )


def require_room_for_a_run(
    flags: Mapping[str, Any], folder: ModelFolder, start: ModelFolder | None, resumes: bool
) -> None:
    """`start` holds the weights that the run in `folder` begins with."""
    onnx_folder.refuse(folder.path, "Training")
    require_own(folder.path, "--model_dir")
    home, text = folder.path.resolve(), flags.get("data_dir")
    if text and Path(text).resolve() == home and not folder.checkpoints():
        raise UserError(
            "--model_dir is the corpus's own folder, where the model's files would be taken for"
            f" text. Use another, such as {folder.path / 'model'}."
        )
    for name in () if resumes or not folder.own_files() else INPUT_FLAGS:
        path = Path(flags.get(name) or os.devnull).resolve()
        is_own = path.parent == home and any(
            OWN_NAMES.fullmatch(path.name + suffix) for suffix in ("", ".index")
        )
        if is_own or (path == home and name != "data_dir"):
            raise UserError(
                f"--{name}={flags[name]} belongs to the run in {folder.path}, which a new run there"
                " would set aside. Choose another --model_dir."
            )
    require_outputs(flags, [found.path for found in (folder, start) if found])


def require_outputs(
    flags: Mapping[str, Any],
    folders: Sequence[Path],
    outputs: Sequence[str] = ("raport_file", "token_losses"),
) -> None:
    """A report or a plot may replace an earlier one, and nothing else replaces anything.

    `folders` are model folders, whose own names are taken even before their files exist.
    """
    flags = {"raport_file": ReportConfig.raport_file, **flags}
    inputs = filter(None, map(flags.get, (*INPUT_FLAGS, "input")))
    taken = {os.path.realpath(path): "an input of this command" for path in inputs}
    for flag in outputs:
        if (name := flags.get(flag)) is None or Path(name).is_char_device() or Path(name).is_fifo():
            continue
        path, kind = Path(os.path.realpath(name)), _REPLACEABLE.get(flag)
        if str(path) in taken:
            problem = f"is {taken[str(path)]}"
        elif path.is_dir() or any(f.resolve().is_relative_to(path) for f in folders):
            problem = "is a folder"
        elif OWN_NAMES.fullmatch(path.name) and path.parent in map(Path.resolve, folders):
            problem = "is a file of the model"
        elif path.exists() and not (kind and _starts_like(path, kind[1])):
            problem = f"exists already, and is no earlier {kind[0]}" if kind else "exists already"
        elif not is_writable(path) or any(parent.is_file() for parent in path.parents):
            problem = "cannot be written"
        else:
            taken[str(path)] = f"also --{flag}"
            continue
        raise UserError(f"--{flag}={name} {problem}. Name another file.")


def _starts_like(path: Path, pattern: str) -> bool:
    with path.open("rb") as file:
        return bool(re.match(pattern.encode(), file.read(100), re.DOTALL))
