"""A model folder: its description, its checkpoints, and how they are added and removed safely.

    model.json, history.json, vocabulary.*
    model.ckpt-STEP.*   the checkpoints
    checkpoint          TensorFlow's list of them
    model.ckpt.*        NVIDIA's name for the newest: a link, where the system allows links

In NVIDIA's folders, and in shared ones, `model.ckpt` is the one checkpoint itself. The code here
calls that an *unnumbered* checkpoint.
"""

import contextlib
import dataclasses
import filecmp
import itertools
import math
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

from ..compat.model_formats import MODEL_FORMAT
from ..exp_utils import Row
from ..system.errors import UserError
from ..system.files import sync, write_json, write_text
from ..vocabulary import Vocabulary
from . import onnx_folder
from .description import Description
from .history import read_history

NEWEST = "model.ckpt"
DESCRIPTION = "model.json"
HISTORY = "history.json"
# The names of all files that belong to a run. A folder may hold any others too.
OWN_NAMES = re.compile(
    r"""
      (model\.ckpt(-\d+)? | initial\.ckpt) \. (index | meta | data-\d+-of-\d+)
    | checkpoint
    | events\.out\.tfevents\.\d+\.\d{6}
    | vocabulary\.(txt | json)
    | (model | history | tokenizer)\.json
    """,
    re.VERBOSE,
)

_INITIAL = "initial.ckpt"
# A checkpoint exists once its index does. So the index is created last, and removed first.
_SUFFIXES = (".data-00000-of-00001", ".index")
_SCRATCH = ".saving"
_MAX_DESCRIPTION_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class ModelFolder:
    """The folder at `path`, which need not exist yet."""

    path: Path

    # Reading.

    def description(self) -> Description | None:
        """Returns the content of model.json, or None if there is none, as in NVIDIA's folders."""
        file = self.path / DESCRIPTION
        if not file.is_file():
            return None
        fix = "Restore it, or if it is a file of yours, choose another model folder."
        if file.stat().st_size > _MAX_DESCRIPTION_BYTES:
            raise UserError(f"{file} is too large to be a model's description. {fix}")
        content = MODEL_FORMAT.read(file, {"model": dict, "context": dict}, fix=fix)
        try:
            return Description.from_json(content)
        except (TypeError, UserError) as error:
            raise UserError(f"{file} is damaged: {str(error).rstrip('.')}. {fix}") from None

    def vocabulary(self) -> Vocabulary | None:
        """Returns the model's vocabulary, or None if there is none, as in NVIDIA's folders."""
        if not Vocabulary.exists(self.path):
            return None
        vocabulary = Vocabulary.load(self.path)
        description = self.description()
        if description and not _is_vocabulary_of(description, vocabulary):
            raise UserError(
                f"The vocabulary in {self.path} is not the one that the model was trained with,"
                f" by its {DESCRIPTION}. Restore it, or delete it and name the model's"
                " corpus with --data_dir."
            )
        return vocabulary

    def history(self, step: float = math.inf) -> list[Row]:
        """Returns the rows of history.json up to `step`."""
        return [row for row in read_history(self.path / HISTORY) if row["step"] <= step]

    def checkpoints(self) -> list[Path]:
        """Returns the checkpoints' prefixes, newest first. An unnumbered one is the oldest."""
        prefixes = [self.checkpoint(step) for step in self._steps()]
        if self._has_unnumbered():
            prefixes.append(self.path / NEWEST)
        return prefixes

    def checkpoint(self, step: int) -> Path:
        """Returns the prefix for the checkpoint of `step`."""
        return self.path / f"{NEWEST}-{step}"

    def own_files(self) -> list[Path]:
        """Returns the files that have a run's names: checkpoints first, and model.json last."""
        files = [file for file in self.path.glob("*") if OWN_NAMES.fullmatch(file.name)]
        return sorted(files, key=lambda file: (".ckpt" not in file.name, file.name == DESCRIPTION))

    def _steps(self) -> list[int]:
        """Returns the steps of the numbered checkpoints, newest first."""
        names = [file.name for file in self.path.glob(f"{NEWEST}-*.index")]
        matches = [re.fullmatch(rf"{NEWEST}-(0|[1-9]\d*)\.index", name) for name in names]
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _has_unnumbered(self) -> bool:
        """Returns whether `model.ckpt` is a checkpoint of its own, and no link or copy of one."""
        index = self.path / f"{NEWEST}.index"
        if not index.is_file():
            return False
        numbered = [Path(f"{self.checkpoint(step)}.index") for step in self._steps()]
        return all(index.read_bytes() != other.read_bytes() for other in numbered)

    # Writing.

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes this process the folder's only writer. A refused run leaves nothing behind."""
        lock_file = self.path / ".lock"
        is_new_lock = not lock_file.exists()
        new_folders = [folder for folder in lock_file.parents if not folder.exists()]
        lock = self._acquire(lock_file)
        try:
            shutil.rmtree(self.path / _SCRATCH, ignore_errors=True)  # A killed run's draft.
            yield
        except UserError:
            # Windows cannot delete the open file, but there releasing the lock deletes it.
            with contextlib.suppress(OSError):
                if is_new_lock:
                    lock_file.unlink()
            lock.release()
            with contextlib.suppress(OSError):  # A folder that has gained files stays.
                for folder in new_folders:
                    folder.rmdir()
            raise
        finally:
            lock.release()

    def _acquire(self, lock_file: Path) -> filelock.BaseFileLock:
        lock = filelock.FileLock(lock_file)
        try:
            lock.acquire(timeout=0)
        except OSError as error:
            is_busy = isinstance(error, filelock.Timeout)
            cause = "Another run is writing to it" if is_busy else error.strerror
            raise UserError(f"Cannot use {self.path}: {cause}. Choose another folder.") from None
        return lock

    def describe(self, description: Description) -> None:
        """Writes model.json."""
        write_json(self.path / DESCRIPTION, description.to_json(), indent=2)

    def add(self, step: int, write: Callable[[Path], None]) -> Path:
        """Adds the checkpoint that `write(prefix)` makes, whole or not at all."""
        scratch = self.path / _SCRATCH
        target = self.checkpoint(step)
        try:
            scratch.mkdir(exist_ok=True)
            write(scratch / NEWEST)
            for suffix in _SUFFIXES:
                draft = scratch / f"{NEWEST}{suffix}"
                sync(draft)
                draft.replace(f"{target}{suffix}")
            sync(self.path)
            self.point_at_newest()
        except OSError as error:
            raise UserError(
                f"Cannot save step {step} in {self.path}: {error.strerror}. Earlier checkpoints are"
                " intact. Free some space or fix the folder, then resume the run."
            ) from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return target

    def prune(self, keep: int, best_step: int, is_ours: Callable[[Path], bool]) -> None:
        """Deletes all checkpoints but the newest `keep`, the best, and other programs'."""
        for step in self._steps()[keep:]:
            prefix = self.checkpoint(step)
            if step != best_step and (self._is_kept_as_initial(prefix) or is_ours(prefix)):
                # Windows cannot delete a file that another command is reading. A later save will.
                with contextlib.suppress(PermissionError):
                    _delete(prefix)
        self.point_at_newest()

    def _is_kept_as_initial(self, prefix: Path) -> bool:
        initial = self.path / f"{_INITIAL}.index"
        return initial.exists() and filecmp.cmp(initial, f"{prefix}.index", shallow=False)

    def point_at_newest(self) -> None:
        """Updates TensorFlow's list of the checkpoints, and the links named `model.ckpt`."""
        names = [self.checkpoint(step).name for step in self._steps()]
        if not names:
            return
        lines = [f'model_checkpoint_path: "{names[0]}"\n']
        lines += [f'all_model_checkpoint_paths: "{name}"\n' for name in reversed(names)]
        write_text(self.path / "checkpoint", "".join(lines))
        if not self._has_unnumbered():
            for suffix in reversed(_SUFFIXES):
                self._link(f"{NEWEST}{suffix}", f"{names[0]}{suffix}")

    def _link(self, name: str, target: str) -> None:
        """Makes `name` a link to `target`. Without links, it removes an outdated `name`.

        Our own commands find the newest checkpoint without the links.
        """
        draft = self.path / ".link"
        try:
            draft.unlink(missing_ok=True)
            draft.symlink_to(target)
            draft.replace(self.path / name)
        except OSError:
            with contextlib.suppress(OSError):
                (self.path / name).unlink()

    def resume_from(self, prefix: Path, step: int, *, keep_as_initial: bool) -> None:
        """Makes the checkpoint of `step`, at `prefix`, the newest. Any newer ones are damaged.

        With `keep_as_initial`, the checkpoint also gets a name that is never pruned.
        """
        checkpoints = self.checkpoints()
        for damaged in checkpoints[: checkpoints.index(prefix)]:
            for file in reversed(_files_of(damaged)):
                names = ("damaged-" * count + file.name for count in itertools.count(1))
                file.replace(self._first_unused(names))
        if keep_as_initial:
            _duplicate(prefix, self.path / _INITIAL)
        if prefix.name == NEWEST:  # It gets its number, so that this name can mean the newest.
            _duplicate(prefix, self.checkpoint(step))
            _delete(prefix)
        self.point_at_newest()

    def set_run_aside(self) -> Path:
        """Moves the run into a new subfolder, and returns that. Other files stay where they are."""
        target = self._first_unused(f"previous-{number}" for number in itertools.count(1))
        target.mkdir()
        for file in self.own_files():
            file.replace(target / file.name)
        return target

    def _first_unused(self, names: Iterable[str]) -> Path:
        return next(self.path / name for name in names if not (self.path / name).exists())


def candidates(path: Path) -> list[Path]:
    """Returns the checkpoints that `path` may mean, newest first, and refuses a path without any.

    `path` is a model folder, a checkpoint's prefix, or one of a checkpoint's files.
    """
    prefix = path / NEWEST if path.is_dir() else _prefix_of(path)
    if prefix.name == NEWEST:
        prefixes = ModelFolder(prefix.parent).checkpoints()
    else:
        prefixes = [prefix] if Path(f"{prefix}.index").is_file() else []
    if not prefixes:
        onnx_folder.refuse(path, "This command")
        raise UserError(
            f"There is no checkpoint at {path}. Name a trained model's folder, or one of its"
            " checkpoints."
        )
    return prefixes


def folder_of(path: Path) -> ModelFolder:
    """Returns the folder of the checkpoint that `path` means, and refuses a path without one."""
    return ModelFolder(candidates(path)[0].parent)


def _is_vocabulary_of(description: Description, vocabulary: Vocabulary) -> bool:
    has_its_fingerprint = description.vocabulary in (None, vocabulary.fingerprint)
    return has_its_fingerprint and description.model.vocab_size == len(vocabulary)


def _prefix_of(file: Path) -> Path:
    return file.parent / re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", file.name)


def _files_of(prefix: Path) -> list[Path]:
    """Returns a checkpoint's files, with the data before the index."""
    files = prefix.parent.glob(f"{prefix.name}.*")
    return sorted(file for file in files if _prefix_of(file) == prefix)


def _delete(prefix: Path) -> None:
    for file in reversed(_files_of(prefix)):
        file.unlink()


def _duplicate(prefix: Path, target: Path) -> None:
    """Gives a checkpoint a second prefix, by hard links or else by copies."""
    for file in _files_of(prefix):
        duplicate = target.with_name(file.name.replace(prefix.name, target.name))
        if duplicate.exists():
            continue
        try:
            duplicate.hardlink_to(file.resolve())
        except OSError:
            draft = target.with_name(".copy")
            shutil.copyfile(file, draft)
            draft.replace(duplicate)
