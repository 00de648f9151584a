"""Finds where a run starts: at its newest checkpoint, at --warm_start_path, or at new weights.

Only rank 0 does this. Nothing here changes a file.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checkpoints.bundle import Checkpoint
from ..checkpoints.description import Description
from ..checkpoints.model_folder import ModelFolder
from ..checkpoints.saved_checkpoint import SavedCheckpoint, open_checkpoint
from ..config import auto_rules
from ..config.command_settings import EvaluationContext, RunSettings
from ..config.presets import BUDGET_FLAGS
from ..config.recorded_flags import changes_any
from ..config.training_options import OptimizerConfig, ScheduleExtension
from ..data_utils import Corpus
from ..vocabulary import Vocabulary
from .schedule import learning_rate_at
from .state import VALIDATIONS_SINCE_BEST_KEY
from .step import Progress

_FLAGS_OF_VALIDATION = ("eval_batch_size", "max_eval_batch", *EvaluationContext.flags())
_FEWEST_ADDED_STEPS = 2 * auto_rules.VALIDATIONS


@dataclasses.dataclass
class StartingPoint:
    """Where a run starts. `saved` has its first weights, unless they are new."""

    progress: Progress
    saved: SavedCheckpoint | None = None
    resumes: bool = False  # Whether `saved` is the run's own checkpoint.
    schedule_extension: ScheduleExtension | None = None


def has_steps_left(progress: Progress, patience: int) -> bool:
    """Returns False once a run has taken all its steps, or has stopped early by --patience."""
    is_out_of_patience = 0 < patience <= progress.validations_since_best
    return progress.step < progress.train_steps and not is_out_of_patience


def find_starting_point(settings: RunSettings, corpus: Corpus) -> StartingPoint:
    """Opens the checkpoint that the run starts from, and checks it against the corpus."""
    folder = ModelFolder(settings.model_dir)
    check = functools.partial(_checked, corpus=corpus, given=settings.given)
    if folder.checkpoints() and not settings.train.restart:
        return _resume(open_checkpoint(folder.path, check, "newest"), settings, corpus)

    if not folder.description():
        # The new run will set these aside. This refuses another kind of model, which must stay.
        for prefix in folder.checkpoints():
            Checkpoint(prefix).architecture()
    start = StartingPoint(Progress(settings.train.train_steps))
    if settings.train.warm_start_path:
        start.saved = open_checkpoint(Path(settings.train.warm_start_path), check)
    return start


def _checked(saved: SavedCheckpoint, corpus: Corpus, given: Mapping[str, Any]) -> SavedCheckpoint:
    """Returns `saved` if it is undamaged, and if its token ids mean the same in `corpus`."""
    saved.checkpoint.verify()
    if not _adds_tokens(saved.vocabulary(), corpus.vocabulary()):
        saved.description.require_corpus(corpus, given, saved.folder)
    return saved


def _adds_tokens(old: Vocabulary | None, new: Vocabulary | None) -> bool:
    if old is None or new is None or len(new) <= len(old):
        return False
    return list(new.tokens[: len(old)]) == list(old.tokens)


def _resume(saved: SavedCheckpoint, settings: RunSettings, corpus: Corpus) -> StartingPoint:
    checkpoint = saved.checkpoint
    before = saved.description
    progress = Progress(
        settings.train.train_steps,
        checkpoint.step,
        best_step=checkpoint.best_step,
        best_loss=checkpoint.best_loss,
    )
    # --patience counts from 0 in a new extension, and when validation has changed.
    extension = before.schedule_extension
    extension_has_just_begun = extension is not None and progress.step <= extension.start
    if _validates_as_before(before, settings.given, corpus) and not extension_has_just_begun:
        progress.validations_since_best = checkpoint.number(VALIDATIONS_SINCE_BEST_KEY, 0)

    is_unfinished = has_steps_left(progress, settings.train.patience) or before.awaits_score
    if _asks_for_more_time(settings.given, before.training, is_unfinished=is_unfinished):
        steps, extension = _extend_schedule(before, progress, settings.given)
        progress.train_steps = progress.step + steps
        progress.validations_since_best = 0
    return StartingPoint(progress, saved, resumes=True, schedule_extension=extension)


def _validates_as_before(before: Description, given: Mapping[str, Any], corpus: Corpus) -> bool:
    old_text = before.corpus.get("settings", {}).get("text")
    new_text = corpus.settings().get("text")
    if old_text and new_text and old_text != new_text:
        return False
    recorded_names = [name for name in _FLAGS_OF_VALIDATION if name in before.training]
    return not changes_any(given, before.training, recorded_names)


def _asks_for_more_time(
    given: Mapping[str, Any], recorded: Mapping[str, Any], *, is_unfinished: bool
) -> bool:
    """Returns whether --minutes adds steps to a resumed run.

    It does not if it only repeats the budget of an unfinished run. That happens when a scheduler
    runs the same command again after a crash, and the run then finishes as it was planned.
    """
    if "minutes" not in given or "train_steps" in given:
        return False
    return not is_unfinished or changes_any(given, recorded, BUDGET_FLAGS)


def _extend_schedule(
    before: Description, progress: Progress, given: Mapping[str, Any]
) -> tuple[int, ScheduleExtension]:
    """Returns the number of steps that --minutes adds, and their learning-rate schedule."""
    # A first guess at the steps, from the speed that the run last had. The Pacer corrects it.
    previous = before.schedule_extension
    timed_steps = progress.train_steps - (previous.start if previous else 0)
    steps_per_minute = timed_steps / (before.training.get("minutes") or given["minutes"])
    steps = max(_FEWEST_ADDED_STEPS, round(steps_per_minute * given["minutes"]))

    # The learning rate warms up again from its current value. A short extension of a long run gets
    # a low peak, because it has little time to recover from a high one.
    optimizer = OptimizerConfig.of(before.training)
    current = learning_rate_at(optimizer, progress.step, progress.train_steps, previous)
    peak = math.sqrt(steps / (steps + progress.step))
    peak = max(peak, current / (optimizer.learning_rate or 1))
    if "learning_rate" in given:
        peak = 1.0
    warmup_steps = given.get("warmup_steps", auto_rules.warmup_steps(steps))
    return steps, ScheduleExtension(progress.step, current, warmup_steps, peak)
