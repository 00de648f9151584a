"""A training run from end to end: find where it starts, build it, loop, sum up.

Every rank runs all of this. What concerns files, rank 0 does for all.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import shlex
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from ..checkpoints.description import Description
from ..checkpoints.model_folder import ModelFolder
from ..config.command_settings import RunSettings
from ..config.inference_options import GenerateConfig
from ..config.presets import AUTO
from ..data_utils import Batch, Corpus, Records
from ..distributed.backend import DistributedBackend, on_first_rank
from ..distributed.connect import join_ranks
from ..exp_utils import Profiler, Report, exit_status
from ..inference import generation
from ..inference.batch_scoring import score_batches
from ..inference.loading import load_text_model
from ..inference.runner import RunnerConfig
from ..inference.tensorflow_backend import TensorFlowBackend
from ..model import TransformerXL
from ..nn.execution import Execution, choose_execution
from ..nn.initialization import initial_values, zeros
from ..nn.weight_specs import count_parameters
from ..system import startup
from ..system.console import log, nvidia_log
from ..system.errors import UserError
from ..system.host import reserve_host_memory
from . import state
from .curves import Curves
from .loop import Loop
from .pacing import Pacer
from .resource_check import Room
from .resume import StartingPoint
from .step import Trainer

_SAMPLE_BYTES = 300


def train(settings: RunSettings, corpus: Corpus) -> int:
    """Joins the other ranks, if there are any, and trains. Returns the exit status."""
    folder, origin = ModelFolder(settings.model_dir), StartingPoint(settings, corpus)
    report = Report(Path(settings.report.raport_file))
    with join_ranks(settings.cluster) as backend, contextlib.ExitStack() as stack:
        on_first_rank(backend, lambda: stack.enter_context(folder.locked()))
        if not on_first_rank(backend, origin.find):
            return 0
        described = on_first_rank(backend, lambda: origin.description(backend.size).to_json())
        description = Description.from_json(described)
        config, shares = description.model, description.training["shares"]
        _require_one_recipe(settings, corpus, backend)

        execution = dataclasses.replace(choose_execution(settings.device), cpu_workers=shares)
        room = Room(config, settings, backend.size, tf.as_dtype(execution.dtype).size, shares)
        on_first_rank(backend, lambda: room.require(origin.progress))
        if not startup.has_gpu():
            reserve_host_memory(room.tensor_bytes())
        stack.enter_context(room.advising())

        valid, records = _held_out(settings, corpus), _training_records(settings, corpus)
        batch_tokens = records.batch_size * records.tgt_len
        in_records = records.num_batch * batch_tokens // (records.passes or 1)
        pass_batches = (corpus.tokens("train") or in_records) / batch_tokens
        devices = f"{backend.size} x {startup.device_name()}"
        log.info("Backend: %s, %s, %s", backend.name, devices, execution.describe_training())
        nvidia_log.info("n_token %d", config.vocab_size)
        nvidia_log.info("num of batches %d", records.num_batch)
        nvidia_log.info("#params: %d", count_parameters(config))

        source = zeros if backend.rank or origin.saved else initial_values(settings.init)
        trainer = Trainer(
            TransformerXL(config, source, execution),
            backend,
            train=settings.train,
            optimizer=settings.optimizer,
            context=settings.context,
            dropout=settings.dropout,
            seed=settings.init.seed,
        )
        validate = _validation(trainer, settings, valid) if valid else None
        origin.load(trainer, description, validate)
        curves = Curves(folder, report, _bits_for_a_nat(corpus, valid))
        on_first_rank(backend, lambda: curves.begin(trainer.progress.step))

        def record_length(steps: int) -> int:
            description.training["train_steps"] = steps
            folder.describe(description)
            return steps

        loop = Loop(
            trainer,
            pass_batches,
            save=lambda: state.save(trainer, folder),
            record=lambda step, figures: None if backend.rank else curves.add(step, figures),
            record_length=record_length,
            validate=validate,
            pacer=_pacer(trainer, settings, pass_batches),
            profiler=Profiler(
                folder.path if settings.report.profile and not backend.rank else None
            ),
        )
        share = {"rank": backend.rank, "ranks": backend.size, "seed": settings.init.seed}
        if stop := loop.run(
            records.batches(trainer.progress.micro_batches_read, repeat=True, **share)
        ):
            log.info(f"Stopped at step {trainer.progress.step}. To go on:")
            log.info("  %s", _command("train", settings))
            return 128 + stop
        return 0 if backend.rank else _sum_up(loop, settings, corpus, curves)


def _require_one_recipe(settings: RunSettings, corpus: Corpus, backend: DistributedBackend) -> None:
    """Under a launcher each rank resolves its settings, and may not see the folder."""
    vocabulary, flags = corpus.vocabulary(), RunSettings.flags()
    own = {name: value for name, value in settings.recipe().items() if flags[name].is_recipe}
    told = {"shares", *vars(settings.corpus)}  # By rank 0, or by the vocabulary.
    own = {name: value for name, value in own.items() if name not in told}
    own = json.loads(json.dumps(own | {"vocabulary": vocabulary and vocabulary.fingerprint}))
    first = on_first_rank(backend, lambda: own)
    differing = backend.sum(np.array([own[name] != first[name] for name in own]))
    if names := list(itertools.compress(own, differing)):
        raise UserError(
            f"The ranks differ in {', '.join(names)}. Give every machine the same command and"
            " text, and let all of them see the model folders that it names."
        )


def _training_records(settings: RunSettings, corpus: Corpus) -> Records:
    shape = settings.train.micro_batch_size, settings.context.tgt_len
    return corpus.rotations(*shape) if settings.train.rotate else corpus.records("train", *shape)


def _held_out(settings: RunSettings, corpus: Corpus) -> list[Batch]:
    """What a validation reads."""
    if not settings.train.eval_interval:
        return []
    rows, most = settings.evaluation.eval_batch_size, settings.evaluation.max_eval_batch
    records = corpus.records("valid", rows, settings.evaluation_context.tgt_len)
    return list(itertools.islice(records.batches(), most if 0 < most < records.num_batch else None))


def _validation(
    trainer: Trainer, settings: RunSettings, batches: list[Batch]
) -> Callable[[], float]:
    """It has a memory of its own. The ranks share its rows."""
    backend, context = trainer.backend, settings.evaluation_context
    rows = range(backend.rank, len(batches[0].inputs), backend.size)
    runner = (
        TensorFlowBackend(trainer.model).runner(RunnerConfig(len(rows), context)) if rows else None
    )
    tokens = sum(labels.size for _, labels in batches)

    def validate() -> float:
        own = ((inputs[rows], labels[rows]) for inputs, labels in batches)
        read = score_batches(runner, own) if runner else ()
        total = sum(found.losses.sum(dtype=np.float64) for found in read)
        return float(backend.sum(np.array([total], np.float64))[0]) / tokens

    return validate


def _bits_for_a_nat(corpus: Corpus, valid: list[Batch]) -> dict[str, float]:
    """By split, the bits per byte of a loss of 1, where tokens stand for exact bytes."""
    vocabulary = corpus.vocabulary()
    if (sizes := vocabulary.token_bytes() if vocabulary else None) is None:
        return {}
    read = [sizes[labels] for _, labels in valid]
    counts = {
        "train": (corpus.tokens("train"), corpus.text_bytes("train")),
        "valid": (sum(part.size for part in read), sum(int(part.sum()) for part in read)),
    }
    return {split: n / size / math.log(2) for split, (n, size) in counts.items() if n and size}


def _pacer(trainer: Trainer, settings: RunSettings, pass_batches: float) -> Pacer | None:
    """For a new run of auto, or added minutes. A resume and --like keep the recorded length."""
    step, given = trainer.progress.step, settings.given
    minutes, cooldown = settings.plan.minutes, settings.optimizer.cooldown
    passes = given.get("max_passes") if step else settings.plan.max_passes
    is_new = passes and not step and ("max_passes" in given or not settings.plan.like)
    if not (minutes and (is_new or "minutes" in given)) or "train_steps" in given or cooldown == 1:
        return None
    longest = (passes or math.inf) * pass_batches / settings.train.batch_chunk
    warm_up = (trainer.schedule_extension or settings.optimizer).warmup_steps
    return Pacer(settings.started, minutes, step, warm_up, cooldown, longest)


def _sum_up(loop: Loop, settings: RunSettings, corpus: Corpus, curves: Curves) -> int:
    progress, speed = loop.trainer.progress, loop.speed.throughput
    nvidia_log.info("Training throughput: %6.0f tok/s", speed)
    curves.report.log(None, {"train_throughput": speed})
    if loop.validate and math.isfinite(best := progress.best_loss):
        rate = curves.bits_for_a_nat.get("valid")
        log.info(
            f"The best model, after {progress.best_step} updates, needs {best / math.log(2):.2f}"
            " bits a token (`bpc` above) on held-out text"
            + (f": about {best * rate:.3f} bits per byte." if rate else ".")
        )
        if progress.best_step != progress.step:
            way = "The folder stands for" if settings.train.use_best else "--eval_ckpt_path=best is"
            log.info(f"{way} that one.")
    if settings.preset.preset == AUTO and corpus.vocabulary():
        _show_what_it_can_do(settings, corpus)
    loss = loop.valid_loss if loop.validate else loop.train_loss
    loss = progress.best_loss if settings.train.use_best else loss
    return exit_status(settings.report, loss, speed)


def _show_what_it_can_do(settings: RunSettings, corpus: Corpus) -> None:
    plain = Execution(inference_only=True)  # For so few tokens, compiling would not pay.
    model = load_text_model(vars(settings.paths), lambda _: plain)
    tokens, size = corpus.tokens("valid"), corpus.text_bytes("valid")
    length = round(_SAMPLE_BYTES * (tokens / size if tokens and size else 0.2)) + 1
    config = GenerateConfig(top_p=0.9, max_tokens=length, seed=settings.init.seed)
    log.info("A sample:")
    for line in generation.sample(model, config).strip().splitlines():
        log.info("  | %s", line)
    log.info("To try next:")
    log.info("  %s --top_p=0.9", _command("generate", settings))
    log.info("  echo 'A line to score.' | %s", _command("score", settings))
    log.info("  %s --eval_split=test --cache", _command("eval", settings))
    log.info("  %s --minutes=%g", _command("train", settings), settings.plan.minutes or 10)


def _command(name: str, settings: RunSettings) -> str:
    return f"transformer-xl {name} {shlex.quote(f'--model_dir={settings.model_dir}')}"
