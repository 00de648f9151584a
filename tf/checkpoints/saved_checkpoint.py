"""Opens the checkpoint that a user means, together with what its folder says about it."""

import dataclasses
import math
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
from .description import (
    VOCABULARY_GREW,
    Description,
    ValidationScore,
    differences,
    with_vocab_size,
)
from .history import curve
from .model_folder import DESCRIPTION, ModelFolder, candidates

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint and its description. Without a model.json, that has only the architecture."""

    checkpoint: Checkpoint
    description: Description

    @classmethod
    def open(cls, prefix: Path) -> "SavedCheckpoint":
        """Opens a checkpoint, and refuses it if the model.json beside it is another model's."""
        description = ModelFolder(prefix.parent).description()
        checkpoint = Checkpoint(prefix)
        if description is None:
            return cls(checkpoint, Description(checkpoint.architecture(), ContextConfig()))
        _require_same_model(description, checkpoint)
        return cls(checkpoint, description)

    @property
    def folder(self) -> Path:
        return self.checkpoint.prefix.parent

    def model(self, execution: Execution) -> TransformerXL:
        return TransformerXL(self.description.model, self.checkpoint.source(), execution)

    def vocabulary(self) -> Vocabulary | None:
        return ModelFolder(self.folder).vocabulary()

    def score(self, step: int | None = None) -> ValidationScore | None:
        """Returns the validation score of this checkpoint, or of an earlier `step` of its run.

        That is the final validation's if there was one. Otherwise it is the score from training,
        which may cover only a part of the valid split.
        """
        step = self.checkpoint.step if step is None else step
        final = self.description.score
        if final and final.step == step:
            return final

        history = ModelFolder(self.folder).history(self.checkpoint.step)
        losses = {point.step: point.value for point in curve(history, "valid_loss")}
        bits = {point.step: point.value for point in curve(history, "valid_bits_per_byte")}
        # A resume validates the best checkpoint again, so this loss is newer than the history's.
        is_best = step == self.checkpoint.best_step
        loss = self.checkpoint.best_loss if is_best else losses.get(step, math.inf)
        if not math.isfinite(loss):
            return None
        last = max(bits, default=0)
        bits_per_byte = loss * bits[last] / losses[last] if bits and losses.get(last) else None
        return ValidationScore(step, loss, bits_per_byte)


def _require_same_model(description: Description, checkpoint: Checkpoint) -> None:
    stored = checkpoint.architecture()
    described = dict(vars(description.model))
    if VOCABULARY_GREW in description.changed_at and stored.vocab_size < described["vocab_size"]:
        stored = with_vocab_size(stored, described["vocab_size"])  # See `Checkpoint.source`.
    if MODEL_KEY not in checkpoint.shapes:
        del described["layer_norm_epsilon"]  # The shapes alone say nothing about this.

    contradictions = [
        f"{name} is {described[name]} in the first and {getattr(stored, name)} in the second"
        for name in differences(stored, described)
    ]
    if contradictions:
        prefix = checkpoint.prefix
        raise UserError(
            f"{prefix.parent / DESCRIPTION} contradicts {prefix}: {'; '.join(contradictions)}."
            " Restore the one that is wrong, or move the checkpoint to a folder of its own."
        )


def verified(saved: SavedCheckpoint) -> SavedCheckpoint:
    """A `use` for `open_checkpoint` that returns the checkpoint once all of it has been read."""
    saved.checkpoint.verify()
    return saved


def open_checkpoint(path: Path, use: Callable[[SavedCheckpoint], T], which: str = "") -> T:
    """Opens the checkpoint or the model folder at `path`, and returns `use` of the checkpoint.

    In a folder, `which` is "best" or "newest". By default it is the best checkpoint of a run with
    --use_best, and otherwise the newest. Damage shows only as a checkpoint is read. So if `use`
    meets damage, it is called again with the next older checkpoint.
    """
    prefixes = candidates(path)
    if which == "best":
        best = _use_first_undamaged(prefixes, _best_checkpoint)
        if best is None:
            raise UserError(
                f"{path} has no best checkpoint, because it was trained without --eval_interval or"
                " has had no validation yet. Leave --eval_ckpt_path out to use the newest."
            )
        prefixes = [best]
    elif not which and _prefers_best(path):
        best = _use_first_undamaged(prefixes, _best_checkpoint)
        if best:
            prefixes = [best, *(prefix for prefix in prefixes if prefix != best)]
    return _use_first_undamaged(prefixes, use)


def _prefers_best(path: Path) -> bool:
    description = ModelFolder(path).description() if path.is_dir() else None
    return bool(description and description.training.get("use_best"))


def _best_checkpoint(saved: SavedCheckpoint) -> Path | None:
    """Returns the prefix of the best checkpoint up to `saved`, if the run was validated."""
    checkpoint = saved.checkpoint
    if not checkpoint.best_step:
        return None
    if checkpoint.best_step == checkpoint.step:
        return checkpoint.prefix
    return ModelFolder(saved.folder).checkpoint(checkpoint.best_step)


def _use_first_undamaged(prefixes: list[Path], use: Callable[[SavedCheckpoint], T]) -> T:
    for index, prefix in enumerate(prefixes[:-1]):
        try:
            return use(SavedCheckpoint.open(prefix))
        except DamagedCheckpoint:
            log.warning("%s is damaged or gone; using %s", prefix, prefixes[index + 1].name)
    return use(SavedCheckpoint.open(prefixes[-1]))
