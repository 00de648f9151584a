"""A model folder: its description, its checkpoints, and how they are replaced safely."""

import contextlib
import dataclasses
import filecmp
import itertools
import math
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from ..compat import model_formats
from ..compat.model_formats import MODEL_FORMAT
from ..exp_utils import Row
from ..system.errors import UserError
from ..system.files import sync, write_json, write_text
from ..vocabulary import Vocabulary
from . import onnx_folder
from .description import Description

NEWEST, DESCRIPTION, HISTORY = "model.ckpt", "model.json", "history.json"
OWN_NAMES = re.compile(
    r"(model\.ckpt(-\d+)?|initial\.ckpt)\.(index|meta|data-\d+-of-\d+)|checkpoint"
    r"|events\.out\.tfevents\.\d+\.\d{6}|vocabulary\.(txt|json)|(model|history|tokenizer)\.json"
)
_INITIAL = "initial.ckpt"
_SUFFIXES = (".data-00000-of-00001", ".index")  # In the order in which they appear.
_SCRATCH = ".saving"
_MAX_DESCRIPTION = 2**20  # Bytes.


@dataclasses.dataclass(frozen=True)
class ModelFolder:
    path: Path

    def description(self) -> Description | None:
        """None for a folder that the original wrote."""
        file = self.path / DESCRIPTION
        if not file.is_file():
            return None
        fix = "Restore it, or if it is a file of yours, choose another model folder."
        if file.stat().st_size > _MAX_DESCRIPTION:
            raise UserError(f"{file} is too large to be a model's description. {fix}")
        fields = MODEL_FORMAT.read(file, {"model": dict, "context": dict}, fix=fix)
        try:
            return Description.from_json(fields)
        except (TypeError, UserError) as error:
            raise UserError(f"{file} is damaged: {str(error).rstrip('.')}. {fix}") from None

    def vocabulary(self) -> Vocabulary | None:
        """None for a folder without one, as the original's are."""
        if not Vocabulary.exists(self.path):
            return None
        found, described = Vocabulary.load(self.path), self.description()
        if described and (
            described.vocabulary not in (None, found.fingerprint)
            or described.model.vocab_size != len(found)
        ):
            raise UserError(
                f"The vocabulary in {self.path} is not the one that the model was trained with,"
                f" by its {DESCRIPTION}. Restore it, or delete it and name the model's"
                " corpus with --data_dir."
            )
        return found

    def history(self, step: float = math.inf) -> list[Row]:
        """The report's rows up to `step`."""
        file = self.path / HISTORY
        rows = (
            model_formats.history(file.read_text("utf-8", "replace"), file)
            if file.is_file()
            else []
        )
        return [row for row in rows if _is_a_row(row) and row["step"] <= step]

    def describe(self, description: Description) -> None:
        write_json(self.path / DESCRIPTION, description.to_json(), indent=2)

    def own_files(self) -> list[Path]:
        """Those that have a model's names: checkpoints first, and the description last."""
        files = (file for file in self.path.glob("*") if OWN_NAMES.fullmatch(file.name))
        return sorted(files, key=lambda file: (".ckpt" not in file.name, file.name == DESCRIPTION))

    def checkpoints(self) -> list[Path]:
        """Newest first. The original's single `model.ckpt` counts as the oldest."""
        found = [self.checkpoint(step) for step in self._steps()]
        return [*found, self.path / NEWEST] if self._has_unnumbered() else found

    def checkpoint(self, step: int) -> Path:
        return self.path / f"{NEWEST}-{step}"

    def add(self, step: int, write: Callable[[Path], None]) -> Path:
        """Adds the checkpoint that `write` makes: whole, or not at all."""
        scratch, target = self.path / _SCRATCH, self.checkpoint(step)
        try:
            scratch.mkdir(exist_ok=True)
            write(scratch / NEWEST)
            for suffix in _SUFFIXES:
                sync(scratch / f"{NEWEST}{suffix}")
                (scratch / f"{NEWEST}{suffix}").replace(f"{target}{suffix}")
            sync(self.path)
            self.publish()
        except OSError as error:
            raise UserError(
                f"Cannot save step {step} in {self.path}: {error.strerror}. Earlier checkpoints are"
                " intact. Free some space or fix the folder, then resume the run."
            ) from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return target

    def prune(self, newest: int, best_step: int, is_ours: Callable[[Path], bool]) -> None:
        """Deletes the older checkpoints, but for the best and those that another program wrote."""
        initial = self.path / f"{_INITIAL}.index"
        for step in self._steps()[newest:]:
            prefix = self.checkpoint(step)
            kept_twice = initial.exists() and filecmp.cmp(initial, f"{prefix}.index", False)
            if step != best_step and (kept_twice or is_ours(prefix)):
                for suffix in reversed(_SUFFIXES):
                    Path(f"{prefix}{suffix}").unlink(missing_ok=True)
        self.publish()

    def publish(self) -> None:
        """Points `model.ckpt` and TensorFlow's list at the newest checkpoint."""
        names = [self.checkpoint(step).name for step in self._steps()]
        if not names:
            return
        lines = [f'model_checkpoint_path: "{names[0]}"\n']
        lines += [f'all_model_checkpoint_paths: "{name}"\n' for name in reversed(names)]
        write_text(self.path / "checkpoint", "".join(lines))
        for suffix in () if self._has_unnumbered() else reversed(_SUFFIXES):
            draft = self.path / f".link{suffix}"
            with contextlib.suppress(OSError):  # Some file systems have no links.
                draft.unlink(missing_ok=True)
                draft.symlink_to(f"{names[0]}{suffix}")
                draft.replace(self.path / f"{NEWEST}{suffix}")

    def go_on_from(self, prefix: Path, step: int, *, keep: bool) -> None:
        """Makes `prefix` the newest checkpoint. Those that were newer did not load.

        With `keep`, it also gets a name that is never pruned.
        """
        for newer in itertools.takewhile(lambda other: other != prefix, self.checkpoints()):
            for file in reversed(_files_of(newer)):
                names = (file.with_name("damaged-" * n + file.name) for n in itertools.count(1))
                file.replace(next(name for name in names if not name.exists()))
        if keep:
            _duplicate(prefix, self.path / _INITIAL)
        if prefix.name == NEWEST:  # Numbered, so that the name can go on meaning the newest.
            _duplicate(prefix, self.checkpoint(step))
            for file in reversed(_files_of(prefix)):
                file.unlink()
        self.publish()

    def set_run_aside(self) -> Path:
        """Moves the run into a new subfolder. Other files stay where they are."""
        names = (self.path / f"previous-{number}" for number in itertools.count(1))
        target = next(name for name in names if not name.exists())
        target.mkdir()
        for file in self.own_files():
            file.replace(target / file.name)
        return target

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes this process the folder's only writer. A failure leaves no trace of the lock."""
        file = self.path / ".lock"
        new = [path for path in (file, *file.parents) if not path.exists()]
        try:
            lock = filelock.FileLock(file).acquire(timeout=0)
        except OSError as error:
            busy = isinstance(error, filelock.Timeout)
            cause = "Another run is writing to it" if busy else error.strerror
            raise UserError(f"Cannot use {self.path}: {cause}. Choose another folder.") from None
        with lock:
            shutil.rmtree(self.path / _SCRATCH, ignore_errors=True)
            try:
                yield
            except UserError:
                with contextlib.suppress(OSError):  # A folder that has gained files stays.
                    for path in new:
                        path.unlink() if path == file else path.rmdir()
                raise

    def _has_unnumbered(self) -> bool:
        """Whether `model.ckpt` is a checkpoint itself, rather than a link or a copy of one."""
        index = self.path / f"{NEWEST}.index"
        if not index.is_file():
            return False
        numbered = (Path(f"{self.checkpoint(step)}.index") for step in self._steps())
        return all(index.read_bytes() != other.read_bytes() for other in numbered)

    def _steps(self) -> list[int]:
        names = (file.name for file in self.path.glob(f"{NEWEST}-*.index"))
        matches = (re.fullmatch(rf"{NEWEST}-(0|[1-9]\d*)\.index", name) for name in names)
        return sorted((int(match[1]) for match in matches if match), reverse=True)


def candidates(path: Path) -> list[Path]:
    """The checkpoints that a folder, a checkpoint or one of its files may mean, newest first."""
    prefix = path / NEWEST if path.is_dir() else _prefix_of(path)
    if prefix.name == NEWEST:
        found = ModelFolder(prefix.parent).checkpoints()
    else:
        found = [prefix] if Path(f"{prefix}.index").is_file() else []
    if not found:
        onnx_folder.refuse(path, "This command")
        raise UserError(
            f"There is no checkpoint at {path}. Name a trained model's folder, or one of its"
            " checkpoints."
        )
    return found


def folder_of(path: Path) -> ModelFolder:
    """The folder of the checkpoint that `path` means. Refuses a path that means none."""
    return ModelFolder(candidates(path)[0].parent)


def _is_a_row(row: Any) -> bool:
    try:
        is_timed = math.isfinite(float(row["timestamp"]) + float(row["elapsedtime"]))
        return is_timed and type(row["step"]) is int and isinstance(row["data"], dict)
    except (KeyError, TypeError, ValueError, OverflowError):
        return False


def _prefix_of(file: Path) -> Path:
    return file.parent / re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", file.name)


def _files_of(prefix: Path) -> list[Path]:
    """The data before the index."""
    files = prefix.parent.glob(f"{prefix.name}.*")
    return sorted(file for file in files if _prefix_of(file) == prefix)


def _duplicate(prefix: Path, target: Path) -> None:
    for file in _files_of(prefix):
        copy = target.with_name(file.name.replace(prefix.name, target.name))
        if not copy.exists():
            try:
                copy.hardlink_to(file.resolve())
            except OSError:
                shutil.copyfile(file, target.with_name(".copy")).replace(copy)
