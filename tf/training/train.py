"""A training run from end to end: find where it starts, build it, loop, sum up."""

import contextlib
import dataclasses
import itertools
import json
import math
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from .. import runtime
from ..checkpoints.description import Description
from ..checkpoints.folder import ModelFolder
from ..config.inference import GenerateConfig
from ..config.presets import AUTO
from ..config.run import RunSettings
from ..console import log, nvidia_log
from ..data_utils import Corpus, Records
from ..distributed.engine import Engine, joined, on_first_rank
from ..errors import UserError
from ..exp_utils import Profiler, Report, exit_status
from ..inference import generation
from ..inference.loading import load_text_model
from ..inference.runner import Layout, total_loss
from ..inference.tf_runner import TensorFlowRuntime
from ..model import TransformerXL
from ..nn.specs import count_parameters
from ..nn.weights import initial_values, zeros
from . import state
from .auto import Pacer
from .curves import Curves
from .loop import Loop
from .resume import StartingPoint
from .room import Room
from .step import Progress, Trainer

_SAMPLE_BYTES = 300


def train(settings: RunSettings, corpus: Corpus) -> int:
    """Joins the other ranks, if there are any, and trains. Returns the exit status."""
    with joined(settings.cluster) as engine:
        return Run(settings, corpus, engine).train()


class Run:
    """Every rank has one. What concerns files, rank 0 does for all."""

    _origin: StartingPoint  # On rank 0 alone, as are the curves.
    _curves: Curves

    def __init__(self, settings: RunSettings, corpus: Corpus, engine: Engine) -> None:
        self.settings, self.corpus, self.engine = settings, corpus, engine
        self.execution = runtime.choose_execution(settings.device)
        self.folder = ModelFolder(settings.model_dir)
        self.report = Report(Path(settings.report.raport_file))

    def train(self) -> int:
        settings, engine = self.settings, self.engine
        with contextlib.ExitStack() as stack:
            on_first_rank(engine, lambda: stack.enter_context(self.folder.locked()))
            if (described := on_first_rank(engine, self._describe_unless_finished)) is None:
                return 0
            self._require_one_recipe()
            description = Description.from_json(described)
            shares = description.training["shares"]
            self.execution = dataclasses.replace(self.execution, shares=shares)
            itemsize = tf.as_dtype(self.execution.dtype).size
            room = Room(description.model, settings, engine.size, itemsize, shares)
            on_first_rank(engine, lambda: room.require(self._origin.progress))
            if not runtime.has_gpu():
                runtime.reserve_host_memory(room.tensor_bytes())
            records, valid = self._records()
            stack.enter_context(room.advising())
            loop = self._loop(description, records, valid)
            position, seed = loop.trainer.progress.position, settings.init.seed
            stop = loop.run(
                records.batches(
                    position, rank=engine.rank, ranks=engine.size, repeat=True, seed=seed
                )
            )
        if stop:
            log.info(f"Stopped at step {loop.trainer.progress.step}. To go on:")
            log.info("  %s", self._command("train"))
            return 128 + stop
        return 0 if engine.rank else self._sum_up(loop)

    def _describe_unless_finished(self) -> dict[str, Any] | None:
        self._origin = StartingPoint(self.settings, self.corpus)
        if self._origin.is_finished():
            return None
        description, train = self._origin.description(), self.settings.train
        if train.shares is None:  # They decide the dropout's masks, so a resume must keep them.
            job = (
                description.model,
                train.streams // self.engine.size,
                self.settings.context.tgt_len,
            )
            description.training["shares"] = runtime.shares_that_pay(self.settings.device, *job)
        return description.to_json()

    def _require_one_recipe(self) -> None:
        """Under a launcher each rank resolves its settings, and may not see the folder."""
        if self.engine.size == 1:
            return
        settings, vocabulary, flags = self.settings, self.corpus.vocabulary(), RunSettings.flags()
        own = {name: value for name, value in settings.recipe().items() if not flags[name].path}
        own = {k: v for k, v in own.items() if k not in vars(settings.corpus) | {"ranks": 0}}
        own |= {"vocabulary": vocabulary and vocabulary.fingerprint}
        own, first = json.loads(json.dumps(own)), on_first_rank(self.engine, lambda: own)
        differing = self.engine.sum(np.array([own[name] != first[name] for name in own]))
        if names := [name for name, count in zip(own, differing, strict=True) if count]:
            raise UserError(
                f"The ranks differ in {', '.join(names)}. Give every machine the same command and"
                " text, and let all of them see the model folders that it names."
            )

    def _records(self) -> tuple[Records, Records | None]:
        settings, corpus, valid = self.settings, self.corpus, None
        if settings.train.eval_interval:
            rows, context = settings.evaluation.eval_batch_size, settings.evaluation_context
            valid = corpus.records("valid", rows, context.tgt_len)
        layout = settings.train.streams, settings.context.tgt_len
        rotate = settings.train.rotate
        return corpus.rotations(*layout) if rotate else corpus.records("train", *layout), valid

    def _loop(self, description: Description, records: Records, valid: Records | None) -> Loop:
        settings, engine, config = self.settings, self.engine, description.model
        devices = f"{engine.size} x {runtime.device_name()}"
        log.info("Engine: %s, %s, %s", engine.name, devices, self.execution.describe())
        nvidia_log.info("n_token %d", config.vocab_size)
        nvidia_log.info("num of batches %d", records.num_batch)
        nvidia_log.info("#params: %d", count_parameters(config))
        source = zeros if engine.rank or self._origin.saved else initial_values(settings.init)
        trainer = Trainer(TransformerXL(config, source, self.execution), settings, engine)
        trainer.stretch = description.stretch
        validate = self._validation(trainer.model, valid) if valid else None
        self._load(trainer, description, validate)

        def record(step: int, figures: Mapping[str, float]) -> None:
            if engine.rank == 0:
                self._curves.add(step, figures)

        def record_length(steps: int) -> int:
            training = description.training | {"train_steps": steps}
            self.folder.describe(dataclasses.replace(description, training=training))
            return steps

        batch_tokens = records.batch_size * records.tgt_len
        in_records = records.num_batch * batch_tokens // (records.passes or 1)
        pass_batches = (self.corpus.tokens("train") or in_records) / batch_tokens
        return Loop(
            trainer,
            pass_batches,
            lambda: state.save(trainer, self.folder),
            record,
            record_length,
            validate,
            self._pacer(trainer, pass_batches),
            Profiler(self.folder.path if settings.report.profile and engine.rank == 0 else None),
        )

    def _load(
        self, trainer: Trainer, description: Description, validate: Callable[[], float] | None
    ) -> None:
        engine, model, streams = self.engine, trainer.model, {}
        # The text or the flags may have changed, and only a better one may replace the best.
        if validate and on_first_rank(engine, lambda: self._origin.load_best(trainer)):
            engine.broadcast(model.weights.parts)
            model.working.follow(model.weights)
            loss = validate()
            if engine.rank == 0:
                self._origin.progress.best_loss = loss

        def load() -> None:
            origin = vars(self).pop("_origin")  # An open checkpoint would keep its disk space.
            streams.update(origin.load(trainer, description))
            self._curves = Curves(
                self.folder.path, self.report, origin.history, origin.progress.step
            )

        on_first_rank(engine, load)
        state.share(trainer, streams)

    def _validation(self, model: TransformerXL, records: Records) -> Callable[[], float]:
        """It has a memory of its own. The ranks share its rows."""
        engine, most = self.engine, self.settings.evaluation.max_eval_batch
        rows = range(engine.rank, records.batch_size, engine.size)
        layout = Layout(len(rows), self.settings.evaluation_context)
        runner = TensorFlowRuntime(model).runner(layout) if rows else None

        def validate() -> float:
            count = min(most, records.num_batch) if most > 0 else None
            batches = itertools.islice(records.batches(), count)
            own = ((inputs[rows], labels[rows]) for inputs, labels in batches)
            total, tokens = engine.sum(np.array(total_loss(runner, own) if runner else (0, 0)))
            return float(total / tokens)

        return validate

    def _pacer(self, trainer: Trainer, pass_batches: float) -> Pacer | None:
        """For a new run of auto, or added minutes. A plain resume keeps its recorded length."""
        settings, step, given = self.settings, trainer.progress.step, self.settings.given
        budget, cooldown = settings.budget, settings.optimizer.cooldown
        timed = "minutes" in given and "train_steps" not in given if step else budget.max_passes
        if not (timed and budget.minutes) or cooldown == 1:
            return None
        passes = given.get("max_passes", math.inf) if step else budget.max_passes or math.inf
        longest = passes * pass_batches / settings.train.batch_chunk
        warm_up = (trainer.stretch or settings.optimizer).warmup_steps
        return Pacer(settings.started, budget.minutes, step, warm_up, cooldown, longest)

    def _sum_up(self, loop: Loop) -> int:
        settings, progress, speed = self.settings, loop.trainer.progress, loop.speed.throughput
        nvidia_log.info("Training throughput: %6.0f tok/s", speed)
        self.report.log(None, {"train_throughput": speed})
        if settings.preset.preset == AUTO:
            self._close_auto(progress)
        elif loop.validate and progress.best_step != progress.step:
            choice = (
                "The folder stands for" if settings.train.use_best else "--eval_ckpt_path=best is"
            )
            log.info(f"{choice} the best model, that after {progress.best_step} updates")
        loss = loop.valid_loss if loop.validate else loop.train_loss
        return exit_status(
            settings.report, progress.best_loss if settings.train.use_best else loss, speed
        )

    def _close_auto(self, progress: Progress) -> None:
        """How good the model is, a sample, and what to try next."""
        tokens, size = self.corpus.tokens("valid"), self.corpus.text_bytes("valid")
        if tokens and size and math.isfinite(bits := progress.best_loss / math.log(2)):
            log.info(
                f"The best model, after {progress.best_step} updates, needs {bits:.2f} bits a token"
                f" (`bpc` above) on held-out text: about {bits * tokens / size:.3f} bits per byte."
            )
        if self.corpus.vocabulary():
            execution = runtime.Execution(
                frozen=True
            )  # For so few tokens, compiling would not pay.
            model = load_text_model(vars(self.settings.paths), lambda _: execution)
            length = round(_SAMPLE_BYTES * (tokens / size if tokens and size else 0.2)) + 1
            config = GenerateConfig(top_p=0.9, max_tokens=length, seed=self.settings.init.seed)
            log.info("A sample:")
            for line in (
                generation.sample(model, config).strip().splitlines()
            ):
                log.info("  | %s", line)
        log.info("To try next:")
        log.info("  %s --top_p=0.9", self._command("generate"))
        log.info("  echo 'A line to score.' | %s", self._command("score"))
        log.info("  %s --eval_split=test --cache", self._command("eval"))
        log.info("  %s --minutes=%g", self._command("train"), self.settings.budget.minutes or 10)

    def _command(self, name: str) -> str:
        return f"transformer-xl {name} {shlex.quote(f'--model_dir={self.folder.path}')}"
