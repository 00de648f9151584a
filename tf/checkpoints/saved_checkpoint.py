"""Opens the checkpoint that a user means, with what is known about it."""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ..config.model_options import ContextConfig
from ..model import TransformerXL
from ..nn.execution import Execution
from ..system.console import log
from ..system.errors import UserError
from ..vocabulary import Vocabulary
from .bundle import MODEL_KEY, Checkpoint, DamagedCheckpoint
from .description import Description, differences
from .model_folder import DESCRIPTION, ModelFolder, candidates

T = TypeVar("T")
BEST_STEP_KEY, BEST_LOSS_KEY = "run/best_step", "run/best_loss"


@dataclasses.dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint and its description. Without a model.json, that has only the architecture."""

    checkpoint: Checkpoint
    description: Description

    @classmethod
    def open(cls, prefix: Path) -> "SavedCheckpoint":
        described, opened = ModelFolder(prefix.parent).description(), Checkpoint(prefix)
        held = opened.architecture()
        if described is None:
            return cls(opened, Description(held, ContextConfig()))
        said = dict(vars(described.model))
        if MODEL_KEY not in opened.shapes:
            del said["layer_norm_epsilon"]  # Shapes say nothing of this.
        if names := differences(held, said):
            listed = "; ".join(
                f"{n} is {said[n]} in the first and {getattr(held, n)} in the second" for n in names
            )
            raise UserError(
                f"{prefix.parent / DESCRIPTION} contradicts {prefix}: {listed}. Restore the one"
                " that is wrong, or move the checkpoint to a folder of its own."
            )
        return cls(opened, described)

    @property
    def folder(self) -> Path:
        return self.checkpoint.prefix.parent

    def model(self, execution: Execution) -> TransformerXL:
        return TransformerXL(self.description.model, self.checkpoint.source(), execution)

    def vocabulary(self) -> Vocabulary | None:
        return ModelFolder(self.folder).vocabulary()


def verified(saved: SavedCheckpoint) -> SavedCheckpoint:
    saved.checkpoint.verify()
    return saved


def open_checkpoint(path: Path, use: Callable[[SavedCheckpoint], T], which: str = "") -> T:
    """Calls `use` on the checkpoint that `path` names or, in a folder, the "best" or "newest".

    Left to choose, it takes the best of a run with --use_best. Damage shows only as a checkpoint is
    read, so `use` is called again on the next one in line.
    """
    in_line = candidates(path)
    described = ModelFolder(path).description() if path.is_dir() else None
    if which == "best" or (not which and described and described.training.get("use_best")):
        best = _first_sound(in_line, _best_known_to)
        in_line = best if which else [*best, *(other for other in in_line if other not in best)]
    if not in_line:
        raise UserError(
            f"{path} has no best checkpoint, as it has not been validated: see --eval_interval."
            " Leave --eval_ckpt_path out to use the newest."
        )
    return _first_sound(in_line, use)


def _best_known_to(saved: SavedCheckpoint) -> list[Path]:
    if not (step := saved.checkpoint.number(BEST_STEP_KEY, 0)):
        return []
    is_best = step == saved.checkpoint.step
    return [saved.checkpoint.prefix if is_best else ModelFolder(saved.folder).checkpoint(step)]


def _first_sound(prefixes: list[Path], use: Callable[[SavedCheckpoint], T]) -> T:
    for prefix, following in itertools.pairwise(prefixes):
        try:
            return use(SavedCheckpoint.open(prefix))
        except DamagedCheckpoint:
            log.warning("%s is damaged or gone; using %s", prefix, following.name)
    return use(SavedCheckpoint.open(prefixes[-1]))
