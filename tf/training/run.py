"""A training run from end to end: find out where it starts, build it, loop, sum up."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from .. import runtime
from ..config import ModelConfig
from ..console import log
from ..data_utils import Corpus, Records
from ..distributed.cluster import placement
from ..distributed.interface import Engine
from ..errors import UserError
from ..exp_utils import Report, exit_status
from ..layout import count_parameters
from ..model import TransformerXL
from ..model_folder import Description, ModelFolder
from ..profiling import Profiler
from ..saved import Saved, load_newest
from ..weights import initial_values, zeros
from . import hooks, loop, state
from .curves import Curves, WrittenCurves
from .footprint import GB, Footprint, available_host_memory
from .ranks import on_first_rank
from .settings import RunSettings
from .step import Trainer


class Run:
    """Every rank has one. What concerns the model folder, rank 0 does for all."""

    def __init__(
        self, settings: RunSettings, corpus: Corpus, engine: Engine, execution: runtime.Execution
    ) -> None:
        self.settings, self.corpus, self.engine, self.execution = (
            settings,
            corpus,
            engine,
            execution,
        )
        self.folder = ModelFolder(settings.model_dir)
        self.report = Report(Path(settings.report.raport_file))
        self._resumes = False
        self._memory: list[np.ndarray] = []
        self._curves = Curves()

    def train(self) -> int:
        """Returns the exit status."""
        settings, engine = self.settings, self.engine
        records = self.corpus.records("train", settings.train.streams, settings.context.tgt_len)
        valid = self._validation_records()
        with contextlib.ExitStack() as stack:
            on_first_rank(engine, lambda: stack.enter_context(self.folder.locked()))
            description = Description.from_json(on_first_rank(engine, self._describe))
            footprint = Footprint(
                description.model, settings, engine.size, tf.as_dtype(self.execution.dtype).size
            )
            if on_first_rank(engine, self._is_finished):
                return 0
            on_first_rank(engine, lambda: self._require_room(footprint))
            stack.enter_context(_out_of_memory_advice(footprint))
            trainer = self._build(description)
            return self._loop(trainer, records, valid)

    def _validation_records(self) -> Records | None:
        if not self.settings.train.eval_interval:
            return None
        rows, context = self.settings.evaluation.eval_batch_size, self.settings.evaluation_context
        return self.corpus.records("valid", rows, context.tgt_len)

    def _describe(self) -> dict[str, Any]:
        settings, info = self.settings, self.corpus.info
        self._resumes = bool(self.folder.checkpoints()) and not settings.train.restart
        if origin := (settings.model_dir if self._resumes else settings.train.warm_start_path):
            saved = load_newest(Path(origin), lambda saved: saved)
            saved.require_agreement(settings.architecture, self.corpus)
            model = saved.description.model
        else:
            sizes = {"vocab_size": info.vocab_size, "cutoffs": info.cutoffs}
            model = ModelConfig(**settings.architecture | sizes)
        vocabulary = self.corpus.vocabulary()
        fingerprint = vocabulary.fingerprint if vocabulary else None
        return Description(
            model, settings.evaluation_context, fingerprint, settings.recipe()
        ).to_json()

    def _is_finished(self) -> bool:
        def verified_step(saved: Saved) -> int:
            if saved.checkpoint.step >= self.settings.train.train_steps:
                saved.checkpoint.verify()
            return saved.checkpoint.step

        step = load_newest(self.folder.path, verified_step) if self._resumes else 0
        if step < self.settings.train.train_steps:
            return False
        self.folder.publish()  # A kill may have come between the last save and this.
        log.info(
            "The run in %s is finished, at step %d. Raise --train_steps to extend it, or add"
            " --restart to set it aside and start afresh.",
            *(self.folder.path, step),
        )
        return True

    def _require_room(self, footprint: Footprint) -> None:
        log.info("Estimated memory: %.1f GB for each rank", footprint.bytes() / GB)
        # A GPU raises an error when it is full. The host would kill the run instead.
        if self.settings.train.memory_check and not runtime.has_gpu():
            room = available_host_memory() / placement().local_size
            if footprint.bytes() > room:
                raise UserError(
                    f"This run needs about {footprint.bytes() / GB:.1f} GB for each rank, and"
                    f" {room / GB:.1f} GB are free. {footprint.advice(room)}"
                    " --nomemory_check tries anyway."
                )

    def _build(self, description: Description) -> Trainer:
        settings, engine = self.settings, self.engine
        fresh = engine.rank == 0 and not (self._resumes or settings.train.warm_start_path)
        source = initial_values(settings.init) if fresh else zeros
        trainer = Trainer(
            TransformerXL(description.model, source, self.execution), settings, engine
        )
        log.info(
            "Engine: %s, %d x %s, %s",
            engine.name,
            engine.size,
            runtime.device_name(),
            self.execution.describe(),
        )
        log.info("#params: %d", count_parameters(description.model))
        on_first_rank(engine, lambda: self._open_folder(trainer, description))
        state.share(trainer, self._memory)
        self._memory = []
        return trainer

    def _open_folder(self, trainer: Trainer, description: Description) -> None:
        """Loads what the run starts from. Only once that has worked does the folder change."""
        if self._resumes:
            load_newest(self.folder.path, lambda saved: self._resume(trainer, saved))
        else:
            if path := self.settings.train.warm_start_path:
                load_newest(Path(path), lambda saved: _warm_start(trainer, saved))
            if self.folder.checkpoints():
                log.info("The previous run is now in %s", self.folder.set_run_aside())
        if vocabulary := self.corpus.vocabulary():
            vocabulary.save(self.folder.path)
        elif self._resumes and (before := self.folder.description()):
            description = dataclasses.replace(description, vocabulary=before.vocabulary)
        self.folder.describe(description)
        self._curves = WrittenCurves(self.folder.path, self.report, trainer.progress.step)

    def _resume(self, trainer: Trainer, saved: Saved) -> None:
        self._memory = state.restore(trainer, saved.checkpoint)
        log.info("Resuming from %s, at step %d", saved.checkpoint.prefix, trainer.progress.step)
        before, now = saved.description.training, self.settings.recipe()
        if changes := [
            f"--{k} from {v} to {now[k]}" for k, v in before.items() if now.get(k, v) != v
        ]:
            log.info("Changed since then: %s", ", ".join(changes))
        self.folder.go_on_from(saved.checkpoint.prefix, trainer.progress.step)

    def _loop(self, trainer: Trainer, records: Records, valid: Records | None) -> int:
        traced = self.settings.report.profile and self.engine.rank == 0
        logging = hooks.LogHook(trainer, self._curves)
        validation = hooks.ValidationHook(trainer, valid, self._curves) if valid else None
        all_hooks = [
            hooks.ProfileHook(Profiler(self.folder.path if traced else None)),
            hooks.ProgressBarHook(trainer),
            logging,
            *([validation] if validation else []),
            hooks.SaveHook(trainer, self.folder),
        ]
        if stop := loop.run(trainer, records, all_hooks):
            log.info("Stopped at step %d. The same command resumes the run.", trainer.progress.step)
            return 128 + stop
        if self.engine.rank:
            return 0
        log.info("Training throughput: %6.0f tok/s", logging.meter.throughput)
        self.report.log(None, {"train_throughput": logging.meter.throughput})
        loss = validation.loss if validation else logging.loss
        return exit_status(self.settings.report, loss, logging.meter.throughput)


def _warm_start(trainer: Trainer, saved: Saved) -> None:
    trainer.model.weights.assign(saved.checkpoint.source())
    log.info("Starting from the weights of %s", saved.checkpoint.prefix)


@contextlib.contextmanager
def _out_of_memory_advice(footprint: Footprint) -> Iterator[None]:
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError):
        # What it had taken when it failed is the best figure there is for what it can hold.
        peak = tf.config.experimental.get_memory_info("GPU:0")["peak"] if runtime.has_gpu() else 0
        room = min(peak or available_host_memory(), footprint.bytes())
        raise UserError(f"The run is out of memory. {footprint.advice(room)}") from None
