"""A training run from end to end: find where it starts, build it, loop, sum up."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from .. import runtime
from ..checkpoints.folder import Description, ModelFolder
from ..config.fields import names_a_path
from ..config.model import ModelConfig
from ..config.presets import AUTO
from ..config.run import RunSettings
from ..console import log, nvidia_log
from ..data_utils import Corpus, Records
from ..distributed.cluster import placement
from ..distributed.engine import start
from ..distributed.first_rank import on_first_rank
from ..distributed.interface import Engine
from ..errors import UserError
from ..exp_utils import Profiler, Report, exit_status
from ..model import TransformerXL
from ..nn.specs import count_parameters
from ..nn.weights import initial_values, zeros
from ..runtime import available_host_memory
from . import hooks, loop, state
from .closing import close_with_a_summary
from .curves import Curves, WrittenCurves
from .memory_estimate import GB, MemoryEstimate
from .pacing import PacingHook
from .resume import StartingPoint
from .step import Trainer


def train(settings: RunSettings, corpus: Corpus) -> int:
    """Joins the other ranks, if there are any, and trains. Returns the exit status."""
    with contextlib.closing(start(settings.cluster)) as engine, engine.failures():
        return Run(settings, corpus, engine).train()


class Run:
    """Every rank has one. What concerns files, rank 0 does for all."""

    def __init__(self, settings: RunSettings, corpus: Corpus, engine: Engine) -> None:
        self.settings, self.corpus, self.engine = settings, corpus, engine
        self.execution = runtime.choose_execution(settings.device)
        self.folder = ModelFolder(settings.model_dir)
        self.report = Report(Path(settings.report.raport_file))
        self._origin: StartingPoint | None = None
        self._curves = Curves()
        self._since_best = 0

    def train(self) -> int:
        settings, engine = self.settings, self.engine
        with contextlib.ExitStack() as stack:
            on_first_rank(engine, lambda: stack.enter_context(self.folder.locked()))
            if (description := on_first_rank(engine, self._describe_unless_finished)) is None:
                return 0
            self._require_one_recipe()
            config = Description.from_json(description).model
            itemsize = tf.as_dtype(self.execution.dtype).size
            estimate = MemoryEstimate(config, settings, engine.size, itemsize)
            on_first_rank(engine, lambda: self._require_room(estimate))
            if not runtime.has_gpu():
                runtime.reserve_host_memory(estimate.tensor_bytes())
            valid = self._validation_records()
            # The last refusal. With these records, new ids stay in the corpus.
            layout = settings.train.streams, settings.context.tgt_len
            rotate = settings.train.rotate
            records = (
                self.corpus.rotations(*layout) if rotate else self.corpus.records("train", *layout)
            )
            stack.enter_context(_out_of_memory_advice(estimate))
            return self._loop(self._build(config), records, valid)

    def _describe_unless_finished(self) -> dict[str, Any] | None:
        self._origin = StartingPoint(self.settings, self.corpus)
        return None if self._origin.is_finished() else self._origin.description().to_json()

    def _require_one_recipe(self) -> None:
        """Each rank has looked into the model folder itself, and a machine may not see it."""
        if self.engine.size == 1:
            return
        settings, vocabulary = self.settings, self.corpus.vocabulary()
        own = {k: v for k, v in settings.recipe().items() if not names_a_path(k)}
        own = {k: v for k, v in own.items() if k not in vars(settings.corpus) | {"ranks": 0}}
        own |= {"evaluation context": vars(settings.evaluation_context)}
        own |= {"vocabulary": vocabulary and vocabulary.fingerprint}
        own, first = json.loads(json.dumps(own)), on_first_rank(self.engine, lambda: own)
        differing = self.engine.sum(np.array([own[name] != first[name] for name in own]))
        if names := [name for name, count in zip(own, differing, strict=True) if count]:
            raise UserError(
                f"The ranks differ in {', '.join(names)}. Give every machine the same command and"
                " text, and let all of them see the model folders that it names."
            )

    def _require_room(self, estimate: MemoryEstimate) -> None:
        size = estimate.tensor_bytes() if runtime.has_gpu() else estimate.bytes()
        log.info("Estimated memory: %.1f GB for each rank", size / GB)
        # A GPU raises an error when it is full. The host would kill the run instead.
        if self.settings.train.memory_check and not runtime.has_gpu():
            estimate.require(available_host_memory() / placement().local_size)
        if self.settings.train.memory_check:
            self._require_disk(estimate.model)

    def _require_disk(self, config: ModelConfig) -> None:
        assert self._origin
        train, step = self.settings.train, self._origin.step
        memory = config.n_layer * train.streams * self.settings.context.mem_len * config.d_model
        size = 4 * (3 * count_parameters(config) + memory)
        saves = -((step - train.train_steps) // (train.save_steps or train.train_steps))
        # A checkpoint is written before the oldest is deleted.
        room = train.keep_checkpoints + 1 - (len(self.folder.checkpoints()) if step else 0)
        count, free = max(1, min(saves, room)), shutil.disk_usage(self.folder.path).free
        if count * size > free:
            fewer = f"use --keep_checkpoints={free // size - 1}, " if free >= 2 * size else ""
            raise UserError(
                f"No space in {self.folder.path} for {count} checkpoints of {size / 1e6:,.1f} MB:"
                f" {free / 1e6:,.1f} MB are free. Free some, {fewer}or choose another --model_dir."
            )

    def _validation_records(self) -> Records | None:
        if not self.settings.train.eval_interval:
            return None
        rows, context = self.settings.evaluation.eval_batch_size, self.settings.evaluation_context
        return self.corpus.records("valid", rows, context.tgt_len)

    def _build(self, config: ModelConfig) -> Trainer:
        engine, origin = self.engine, self._origin
        devices = f"{engine.size} x {runtime.device_name()}"
        log.info("Engine: %s, %s, %s", engine.name, devices, self.execution.describe())
        nvidia_log.info("#params: %d", count_parameters(config))
        source = initial_values(self.settings.init) if origin and not origin.saved else zeros
        trainer = Trainer(TransformerXL(config, source, self.execution), self.settings, engine)
        memory: list[np.ndarray] = []

        def load() -> int:
            assert origin
            memory.extend(origin.load(trainer))
            self._curves = WrittenCurves(self.folder.path, self.report, origin.history, origin.step)
            return origin.since_best

        self._since_best = on_first_rank(engine, load)
        self._origin = None  # An open checkpoint would keep its disk space after it is pruned.
        state.share(trainer, memory)
        return trainer

    def _loop(self, trainer: Trainer, records: Records, valid: Records | None) -> int:
        traced = self.settings.report.profile and self.engine.rank == 0
        in_records = records.num_batch * records.batch_size * records.tgt_len
        pass_tokens = self.corpus.tokens("train") or in_records // (records.passes or 1)
        logging = hooks.LogHook(trainer, self._curves, pass_tokens)
        # A run that resumes keeps the length that it has recorded.
        paced = self.settings.budget.max_passes and not trainer.progress.step
        validation = (
            hooks.ValidationHook(trainer, valid, self._curves, self._since_best) if valid else None
        )
        all_hooks = [
            hooks.WatchHook(trainer, Profiler(self.folder.path if traced else None)),
            *([PacingHook(trainer, self.folder, pass_tokens)] if paced else []),
            logging,
            *([validation] if validation else []),
            hooks.SaveHook(trainer, self.folder, validation),
            *([hooks.PatienceHook(validation)] if validation else []),
        ]
        try:
            stop = loop.run(trainer, records, all_hooks)
        except hooks.OutOfPatience:
            stop, patience = 0, self.settings.train.patience
            logging.flush()
            step = trainer.progress.step
            log.info(
                "Finished at step %d: the last %d validations were not the best", step, patience
            )
        if stop:
            command = "command without --restart" if self.settings.train.restart else "command"
            log.info(
                "Stopped at step %d. The same %s resumes the run.", trainer.progress.step, command
            )
            return 128 + stop
        if self.engine.rank:
            return 0
        nvidia_log.info("Training throughput: %6.0f tok/s", logging.meter.throughput)
        self.report.log(None, {"train_throughput": logging.meter.throughput})
        if self.settings.preset.preset == AUTO:
            close_with_a_summary(self.settings, self.corpus, trainer.progress)
        loss = validation.loss if validation else logging.loss
        if self.settings.train.use_best:
            loss = trainer.progress.best_loss
        return exit_status(self.settings.report, loss, logging.meter.throughput)


@contextlib.contextmanager
def _out_of_memory_advice(estimate: MemoryEstimate) -> Iterator[None]:
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError):
        # What it had taken when it failed is the best figure there is for what it can hold.
        peak = tf.config.experimental.get_memory_info("GPU:0")["peak"] if runtime.has_gpu() else 0
        room = min(peak or available_host_memory(), estimate.bytes())
        raise UserError(f"The run is out of memory. {estimate.advice(room)}") from None
