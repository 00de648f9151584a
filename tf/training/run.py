"""A training run in its model folder: how it starts, what it saves, and how it is scored.

Every rank has a `Run`, and all call its methods together. Only rank 0 reads and writes the folder,
and it tells the other ranks what they need through `on_first_rank`.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tensorflow as tf

from ..checkpoints import bundle
from ..checkpoints.description import Description, ValidationScore
from ..checkpoints.model_folder import NEWEST, ModelFolder
from ..checkpoints.saved_checkpoint import SavedCheckpoint
from ..config.command_settings import RunSettings
from ..data_utils import Batch, Corpus
from ..distributed.backend import DistributedBackend, on_first_rank
from ..distributed.connect import join_ranks
from ..exp_utils import Report
from ..nn.execution import choose_execution
from ..system import startup
from ..system.console import log, log_is_brief
from . import resource_check, state, validation
from .curves import Curves
from .describe import describe_run, log_changes
from .reporter import Reporter
from .resume import StartingPoint, find_starting_point, has_steps_left
from .same_settings import require_same_settings
from .step import Trainer
from .terminal_reporter import TerminalReporter

T = TypeVar("T")
Validate = Callable[[Sequence[Batch]], float]  # Returns the model's mean loss on these batches.


@contextlib.contextmanager
def open_run(settings: RunSettings, corpus: Corpus) -> Iterator["Run | None"]:
    """Joins the other ranks and locks the model folder. Yields None if the run is finished."""
    folder = ModelFolder(settings.model_dir)
    with join_ranks(settings.cluster) as backend, contextlib.ExitStack() as stack:
        _only_on_first_rank(backend, lambda: stack.enter_context(folder.locked()))
        start = _only_on_first_rank(backend, lambda: find_starting_point(settings, corpus))
        description = on_first_rank(
            backend, lambda: _describe_unless_finished(settings, corpus, start, backend.size)
        )
        if description is None:
            yield None
            return
        require_same_settings(settings, corpus, backend)
        run = Run(settings, corpus, backend, Description.from_json(description), start)
        on_first_rank(backend, run.require_resources)
        with resource_check.using_memory(run.memory_need):
            yield run


def _only_on_first_rank(backend: DistributedBackend, work: Callable[[], T]) -> T | None:
    """Like `on_first_rank`, but the result stays on rank 0, and so may be any object."""
    results: list[T] = []
    on_first_rank(backend, lambda: results.append(work()))
    return results[0] if results else None


def _describe_unless_finished(
    settings: RunSettings, corpus: Corpus, start: StartingPoint | None, ranks: int
) -> dict[str, Any] | None:
    """Returns the run's description as JSON, or None if nothing is left to do."""
    assert start  # This runs on rank 0.
    if _has_work_left(start, settings):
        return describe_run(settings, corpus, start, ranks).to_json()
    _say_it_is_finished(ModelFolder(settings.model_dir), start, settings.is_auto)
    return None


def _has_work_left(start: StartingPoint, settings: RunSettings) -> bool:
    """Returns whether the run has steps to take, or else a final validation to make up for."""
    if has_steps_left(start.progress, settings.train.patience):
        return True
    assert start.saved
    is_wanted = start.saved.description.awaits_score or "final_validation" in settings.given
    return is_wanted and settings.train.final_validation


def _say_it_is_finished(folder: ModelFolder, start: StartingPoint, is_auto: bool) -> None:
    folder.point_at_newest()  # A kill may have come right after the last save.
    progress = start.progress
    if is_auto:
        way = "Give --minutes=N"
    elif progress.step < progress.train_steps:
        way = "Raise --patience"
    else:
        way = "Raise --train_steps"
    log.info(
        f"The run in {folder.path} is finished, at step {progress.step}. {way} to extend it."
        " Or give --restart to move it to a subfolder and start a new run."
    )


class Run:
    """Connects a `Trainer` with the model folder. `start` is None on all ranks but the first."""

    def __init__(
        self,
        settings: RunSettings,
        corpus: Corpus,
        backend: DistributedBackend,
        description: Description,
        start: StartingPoint | None,
    ) -> None:
        self.settings = settings
        self.corpus = corpus
        self.backend = backend
        self.description = description
        self.folder = ModelFolder(settings.model_dir)
        self._start = start

        cpu_workers = description.training["shares"]
        execution = choose_execution(settings.device)
        self.execution = dataclasses.replace(execution, cpu_workers=cpu_workers)
        self.memory_need = resource_check.MemoryNeed.of(
            description.model,
            settings,
            ranks=backend.size,
            itemsize=tf.as_dtype(execution.dtype).size,
            cpu_workers=cpu_workers,
        )

        shape = (settings.evaluation.eval_batch_size, settings.evaluation_context.tgt_len)
        self.valid_batches: list[Batch] = []  # Of each periodic validation.
        if settings.train.eval_interval:
            limit = settings.evaluation.max_eval_batch
            self.valid_batches = validation.periodic_batches(corpus, *shape, limit)
        self.final_validation = None
        if settings.train.final_validation:
            self.final_validation = validation.FinalValidation.of(corpus, *shape)

        report = Report(Path(settings.report.raport_file))
        factors = validation.bits_per_byte_of_a_nat(corpus, self.valid_batches)
        self._curves = Curves(self.folder, report, factors)
        self.reporter = TerminalReporter(factors) if log_is_brief() else Reporter()

    # Starting.

    @property
    def draws_new_weights(self) -> bool:
        """False if this rank will get its weights from a checkpoint or from rank 0."""
        return self._start is not None and self._start.saved is None

    def require_resources(self) -> None:
        """Refuses a run that would not fit into memory or onto the disk. This is for rank 0."""
        assert self._start
        resource_check.require_memory(self.memory_need)
        resource_check.require_disk(self.memory_need, self.folder, self._start.progress)

    def announce(self, batch_count: int) -> None:
        """Reports the devices and the model. `batch_count` is that of the training records."""
        devices = f"{self.backend.size} x {startup.device_name()}"
        backend = f"{self.backend.name}, {devices}, {self.execution.describe_training()}"
        self.reporter.starting(backend, self.description.model, batch_count)

    def restore(self, trainer: Trainer, validate: Validate) -> None:
        """Gives `trainer` the state that the run starts from, and makes the folder ready."""
        if self._start:
            trainer.progress = self._start.progress
        trainer.schedule_extension = self.description.schedule_extension
        # The text or the flags may have changed since the best checkpoint was validated, and only a
        # checkpoint that is better on today's text may replace it.
        if self.valid_batches and self._load_best(trainer):
            trainer.progress.best_loss = validate(self.valid_batches)

        memories = _only_on_first_rank(self.backend, lambda: self._restore_on_first_rank(trainer))
        state.broadcast(trainer, memories or {})

    def _restore_on_first_rank(self, trainer: Trainer) -> state.Memories:
        assert self._start
        saved = self._start.saved
        vocabulary = self.corpus.vocabulary() or (saved.vocabulary() if saved else None)
        memories = {}
        if saved and self._start.resumes:
            memories = self._resume(trainer, saved)
        else:
            self._start_new_run(trainer, saved)

        self.folder.describe(self.description)
        if vocabulary:
            cutoffs = self.description.model.cutoffs
            dataclasses.replace(vocabulary, cutoffs=cutoffs).save(self.folder.path)
        self._curves.begin(trainer.progress.step)
        return memories

    def _resume(self, trainer: Trainer, saved: SavedCheckpoint) -> state.Memories:
        checkpoint = saved.checkpoint
        prefix = checkpoint.prefix
        step = checkpoint.step
        log.info("Resuming from %s, at step %d", prefix, step)
        log_changes(saved.description, self.description, set(self.settings.given))
        memories = state.restore(trainer, checkpoint)
        # Weights that no run of ours has made, such as NVIDIA's, must outlive the pruning.
        would_be_pruned = prefix.name == NEWEST or bundle.VERSION_KEY in checkpoint.shapes
        keep = would_be_pruned and not checkpoint.has_run_state
        checkpoint.close()
        self.folder.resume_from(prefix, step, keep_as_initial=keep)
        return memories

    def _start_new_run(self, trainer: Trainer, warm_start: SavedCheckpoint | None) -> None:
        if warm_start:
            log.info("Starting from the weights of %s", warm_start.checkpoint.prefix)
            trainer.model.weights.assign(warm_start.checkpoint.source())
            warm_start.checkpoint.close()
        if self.folder.own_files():
            log.info("The previous run is now in %s", self.folder.set_run_aside())

    def _load_best(self, trainer: Trainer) -> bool:
        """Gives the model on every rank the best checkpoint's weights. False if there is none."""
        if not on_first_rank(self.backend, lambda: self._load_best_on_first_rank(trainer)):
            return False
        model = trainer.model
        self.backend.broadcast(model.weights.flat())
        model.compute_weights.copy_from(model.weights)
        return True

    def _load_best_on_first_rank(self, trainer: Trainer) -> bool:
        progress = trainer.progress
        if not progress.best_step:
            return False
        try:
            best = bundle.Checkpoint(self.folder.checkpoint(progress.best_step))
            trainer.model.weights.assign(best.source())
        except bundle.DamagedCheckpoint:
            log.warning(
                "The best checkpoint is damaged or gone, so the next validation replaces it."
            )
            progress.best_step = 0
            progress.best_loss = math.inf
            return False
        return True

    # Recording.

    def save(self, trainer: Trainer) -> None:
        """Adds a checkpoint of the current step."""
        self.reporter.saved(state.save(trainer, self.folder))

    def record_figures(self, step: int, figures: Mapping[str, float]) -> None:
        if self.backend.rank == 0:
            self._curves.add(step, figures)

    def record_flags(self, flags: Mapping[str, Any]) -> None:
        """Stores flags that the clock has changed, such as --train_steps. This is for rank 0."""
        self._redescribe(training={**self.description.training, **flags})

    def _redescribe(self, **changes: Any) -> None:
        self.description = dataclasses.replace(self.description, **changes)
        self.folder.describe(self.description)

    # Ending.

    def final_score(self, trainer: Trainer, validate: Validate) -> ValidationScore | None:
        """Returns the final validation's score: of the best checkpoint, or else of the last step.

        This may change the model's weights, so training must be over.
        """
        final = self.final_validation
        if final is None:
            return None
        progress = trainer.progress
        if progress.best_step and final.reads_the_same_as(self.valid_batches):
            return final.score(progress.best_step, progress.best_loss)

        step = progress.step
        if progress.best_step != step and self._load_best(trainer):
            step = progress.best_step
        else:
            trainer.model.compute_weights.copy_from(trainer.model.weights)
        self.reporter.final_validation_starts(validation.token_count(final.batches))
        loss = validate(final.batches)
        return final.score(step, loss) if math.isfinite(loss) else None

    def record_results(self, score: ValidationScore | None, throughput: float | None) -> None:
        """Stores the score in model.json, and ends the report. This is for rank 0."""
        self._redescribe(score=score or self.description.score, awaits_score=False)
        summary = {"train_throughput": throughput}
        if score:
            summary["final_valid_loss"] = score.loss
            summary["final_valid_perplexity"] = score.perplexity
            summary["final_valid_bits_per_byte"] = score.bits_per_byte
        self._curves.add_summary(
            {key: value for key, value in summary.items() if value is not None}
        )
