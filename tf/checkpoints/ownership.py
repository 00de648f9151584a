"""Which files a command may write: never one of its own inputs, and never a file of the user's."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..config.command_settings import ReportConfig
from ..exp_utils import REPORT_PREFIX
from ..system.errors import UserError
from ..system.files import is_writable
from . import onnx_folder
from .description import INPUT_FLAGS
from .model_folder import DESCRIPTION, OWN_NAMES, ModelFolder

PLOT_SOFTWARE = "transformer-xl"  # The "Software" field of our PNG files, by which we know them.


class _OutputKind(NamedTuple):
    noun: str
    start: str  # A pattern for the first bytes of such a file.


# The flags whose output may replace an earlier one of its kind. An empty file counts as a report.
_REPLACEABLE = {
    "raport_file": _OutputKind("report", rf"{REPORT_PREFIX}|\Z"),
    "plot": _OutputKind("plot", f".PNG.*Software.{PLOT_SOFTWARE}"),
}


def require_safe_run(
    flags: Mapping[str, Any],
    folder: ModelFolder,
    weights_folder: ModelFolder | None,
    *,
    resumes: bool,
) -> None:
    """Refuses a run in `folder` that would replace or move a file that is not its own.

    `weights_folder` is where its first weights come from, if they are not new.
    """
    onnx_folder.refuse(folder.path, "Training")
    _require_no_foreign_files(folder)
    corpus = flags.get("data_dir")
    if corpus and Path(corpus).resolve() == folder.path.resolve() and not folder.checkpoints():
        raise UserError(
            "--model_dir is the corpus's own folder, where the model's files would be taken for"
            f" text. Use another, such as {folder.path / 'model'}."
        )
    if folder.own_files() and not resumes:
        _require_no_input_from_old_run(flags, folder.path)
    require_outputs(flags, [each.path for each in (folder, weights_folder) if each])


def _require_no_foreign_files(folder: ModelFolder) -> None:
    """Refuses a folder without a model.json of ours, if its files have the names that a run needs.

    It may hold checkpoints and their list, as NVIDIA's folders do.
    """
    if folder.description():
        return
    foreign = [file.name for file in folder.own_files() if ".ckpt" not in file.name]
    if folder.checkpoints():
        foreign = [name for name in foreign if name != "checkpoint"]
    if foreign:
        raise UserError(
            f"A model in {folder.path} would replace {', '.join(foreign)}, which no {DESCRIPTION}"
            " there describes. Move those files away, or name another folder with --model_dir."
        )


def _require_no_input_from_old_run(flags: Mapping[str, Any], folder: Path) -> None:
    """Refuses an input that a new run in `folder` would move away, with the old run's files."""
    for name in INPUT_FLAGS:
        if not flags.get(name):
            continue
        path = Path(flags[name]).resolve()
        has_own_name = OWN_NAMES.fullmatch(path.name) or OWN_NAMES.fullmatch(f"{path.name}.index")
        is_file_of_run = path.parent == folder.resolve() and has_own_name
        is_run_itself = path == folder.resolve() and name != "data_dir"
        if is_file_of_run or is_run_itself:
            raise UserError(
                f"--{name}={flags[name]} belongs to the run in {folder}, which a new run there"
                " would set aside. Choose another --model_dir."
            )


def require_outputs(
    flags: Mapping[str, Any],
    folders: Sequence[Path],
    outputs: Sequence[str] = ("raport_file", "token_losses"),
) -> None:
    """Refuses any of the flags `outputs` whose file would replace something, or cannot be written.

    Only a report or a plot may replace an earlier one. `folders` are the command's model folders,
    in which a model's names are reserved even before its files exist.
    """
    flags = {"raport_file": ReportConfig.raport_file, **flags}
    inputs = [flags[flag] for flag in (*INPUT_FLAGS, "input") if flags.get(flag)]
    in_use = {Path(os.path.realpath(path)): "is an input of this command" for path in inputs}
    model_folders = [folder.resolve() for folder in folders]
    for flag in outputs:
        name = flags.get(flag)
        if name is None or Path(name).is_char_device() or Path(name).is_fifo():
            continue  # Writing to /dev/null or to a pipe replaces nothing.
        path = Path(os.path.realpath(name))
        problem = in_use.get(path) or _problem_with_output(path, flag, model_folders)
        if problem:
            raise UserError(f"--{flag}={name} {problem}. Name another file.")
        in_use[path] = f"is also --{flag}"


def _problem_with_output(path: Path, flag: str, model_folders: Sequence[Path]) -> str | None:
    """Returns why `flag` must not write to `path`, or None if it may."""
    if path.is_dir() or any(folder.is_relative_to(path) for folder in model_folders):
        return "is a folder"
    if OWN_NAMES.fullmatch(path.name) and path.parent in model_folders:
        return "is a file of the model"
    if path.exists():
        kind = _REPLACEABLE.get(flag)
        if kind is None:
            return "exists already"
        if not _starts_like(path, kind.start):
            return f"exists already, and is no earlier {kind.noun}"
    if not is_writable(path) or any(parent.is_file() for parent in path.parents):
        return "cannot be written"
    return None


def _starts_like(path: Path, pattern: str) -> bool:
    with path.open("rb") as file:
        return bool(re.match(pattern.encode(), file.read(100), re.DOTALL))
