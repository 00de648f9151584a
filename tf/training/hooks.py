"""Makes the objects that the training loop calls between its steps."""

import math
from typing import NamedTuple

from ..config.command_settings import RunSettings
from ..data_utils import Corpus, Records
from ..exp_utils import Profiler
from .monitor import Monitor
from .pacing import Pacer, TimeBudget
from .run import Run
from .saver import Saver
from .step import Trainer
from .validation import token_count

_VALIDATION_SPEEDUP = 2  # Scoring a token is about this many times as fast as training on it.


class Hooks(NamedTuple):
    monitor: Monitor
    saver: Saver
    pacer: Pacer | None  # None unless the clock sets the run's length.


def make_hooks(run: Run, trainer: Trainer, records: Records) -> Hooks:
    """Returns the hooks for a trainer that `run` has restored, and that trains on `records`."""
    per_epoch = micro_batches_per_epoch(run.corpus, records)
    pacer = None
    if _clock_sets_the_length(run.settings, trainer):
        pacer = Pacer(trainer, _time_budget(run, trainer, per_epoch), run.record_flags)

    is_profiled = run.settings.report.profile and run.backend.rank == 0
    monitor = Monitor(
        trainer,
        run.reporter,
        run.record_figures,
        micro_batches_per_epoch=per_epoch,
        length_is_fixed=pacer is None,
        profiler=Profiler(run.folder.path if is_profiled else None),
    )
    return Hooks(monitor, Saver(trainer, lambda: run.save(trainer)), pacer)


def micro_batches_per_epoch(corpus: Corpus, records: Records) -> float:
    """Returns the length of an epoch. Without the text, it is estimated from the records."""
    micro_batch_tokens = records.batch_size * records.tgt_len
    from_records = records.num_batch * micro_batch_tokens // (records.passes or 1)
    return (corpus.tokens("train") or from_records) / micro_batch_tokens


def _clock_sets_the_length(settings: RunSettings, trainer: Trainer) -> bool:
    """Returns True at the start of a run of auto, and at the start of a schedule extension.

    Any other resume keeps its recorded length, and so does --like unless it is given a budget.
    """
    given = settings.given
    if not settings.plan.minutes or "train_steps" in given or settings.optimizer.cooldown == 1:
        return False
    extension = trainer.schedule_extension
    if extension:
        return "minutes" in given and trainer.progress.step == extension.start
    if trainer.progress.step > 0:
        return False
    if "minutes" in given or "max_passes" in given:
        return True
    # auto sets no --max_passes for a run whose --train_steps was given.
    return settings.plan.max_passes is not None and not settings.plan.like


def _time_budget(run: Run, trainer: Trainer, micro_batches_per_epoch: float) -> TimeBudget:
    settings = run.settings
    assert settings.plan.minutes
    extension = trainer.schedule_extension
    # An extension is meant to go beyond the epochs that were first planned.
    max_epochs = settings.given.get("max_passes") if extension else settings.plan.max_passes
    steps_per_epoch = micro_batches_per_epoch / settings.train.batch_chunk

    final_tokens = 0
    if run.final_validation and not run.final_validation.reads_the_same_as(run.valid_batches):
        final_tokens = token_count(run.final_validation.batches)
    tokens_per_step = settings.train.train_batch_size * settings.context.tgt_len
    return TimeBudget(
        settings.started,
        settings.plan.minutes,
        warmup_steps=(extension or settings.optimizer).warmup_steps,
        cooldown=settings.optimizer.cooldown,
        max_steps=(max_epochs or math.inf) * steps_per_epoch,
        final_validation_steps=final_tokens / tokens_per_step / _VALIDATION_SPEEDUP,
        planned_intervals=_intervals_chosen_by_auto(settings),
    )


def _intervals_chosen_by_auto(settings: RunSettings) -> list[str]:
    """Returns the intervals that auto has just planned. Any others may be the user's choice."""
    has_new_plan = "data_dir" in settings.given and not (settings.resumes or settings.plan.like)
    names = ["log_interval", "eval_interval"] if has_new_plan else []
    return [name for name in names if name not in settings.given]
