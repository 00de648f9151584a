"""Trains and evaluates Transformer-XL, in the order of NVIDIA's main.py.

    1. The flags           `parse_flags`
    2. The input function  `input_fn`
    3. The model           `model_fn`
    4. Training            `train`, `training_loop`
    5. Evaluation          `Validator`, `evaluate`
    6. The command line    `COMMANDS`, `main`

    python main.py --data_dir=DIR --do_train --do_eval    NVIDIA's command line
    python main.py COMMAND --help                         any command of section 6

The Python API calls the same `train`. TensorFlow takes seconds to load, and --help, a mistyped flag
and several commands have no use for it. So each function imports what needs TensorFlow itself.
"""

from __future__ import annotations

import sys

if __name__ == "__main__" and not __package__:
    from _bootstrap import run_as_package_module

    run_as_package_module("main")

import difflib
import importlib
import itertools
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from absl import flags as absl_flags

from .cli import evaluate as eval_command
from .cli import help_text, original
from .config.command_settings import CommandSettings, EvalSettings, RunSettings
from .config.fields import FlagValues
from .config.model_options import ContextConfig
from .config.resolve import resolve
from .config.training_options import TrainConfig
from .config.unknown_flags import unknown_flag_error
from .data_utils import Batch, Corpus, Records
from .distributed.cluster import placement
from .inference.batch_scoring import score_batches
from .inference.evaluation import evaluate_batches, explaining_out_of_memory
from .inference.evaluation_log import EvaluationLog, log_evaluation_setup
from .inference.runner import Runner, RunnerConfig
from .system import exit_status, startup
from .system.console import ending_line_on_ctrl_c, start_logging
from .system.errors import UserError
from .training import start

if TYPE_CHECKING:
    from .distributed.backend import DistributedBackend
    from .model import TransformerXL
    from .training.hooks import Hooks
    from .training.run import Run
    from .training.step import Trainer


# 1. The flags
#
# Each flag is one field of a dataclass in config/: the model's in model_options.py, and those of
# training in training_options.py. The docstring of `ModelConfig` lists the steps that add a flag
# to the model. After any change to a flag, run docs/flag_reference.py.


def parse_flags(
    settings_class: type[CommandSettings], argv: Sequence[str]
) -> tuple[FlagValues, list[str]]:
    """Returns the flags that `argv` gives, as they were typed, and its other arguments.

    `resolve` then checks the values, and takes the missing ones from the model folder, the preset
    or the defaults. That is why absl is told of no types and no defaults here.
    """
    flags = settings_class.flags()
    flags |= {name: RunSettings.flags()[name] for name in settings_class.IGNORED}
    registry = absl_flags.FlagValues()  # Not absl's global one, as each command has other flags.
    for name, flag in flags.items():
        define: Callable[..., object] = absl_flags.DEFINE_string
        if flag.kind is bool:
            define = absl_flags.DEFINE_boolean
        elif flag.repeated:
            define = absl_flags.DEFINE_multi_string
        define(name, None, flag.help, flag_values=registry, module_name=__name__)

    try:
        _program, *arguments = registry(["transformer-xl", *argv])
    except absl_flags.UnrecognizedFlagError as error:
        raise unknown_flag_error(error.flagname, settings_class.flags()) from None
    except (absl_flags.Error, ValueError) as error:
        raise UserError(f"Cannot read the flags: {error}") from None
    return {name: registry[name].value for name in flags if registry[name].present}, arguments


# 2. The input function


class StepInput(NamedTuple):
    """What one step reads on one rank."""

    micro_batches: list[Batch]  # --batch_chunk consecutive segments of this rank's sequences.
    upcoming: Batch  # The next step's first micro-batch, which is sent to the device early.


def training_records(corpus: Corpus, config: TrainConfig, tgt_len: int) -> Records:
    """Returns the training text as `micro_batch_size` long sequences, cut into segments."""
    if config.rotate:
        return corpus.rotations(config.micro_batch_size, tgt_len)
    return corpus.records("train", config.micro_batch_size, tgt_len)


def input_fn(records: Records, trainer: Trainer, seed: int) -> Iterator[StepInput]:
    """Yields the input of every step, without end, from where `trainer` stands in the data.

    Each sequence continues from one micro-batch to the next, so that its memory stays valid. Rank r
    reads the sequences r, r + ranks, and so on.
    """
    batches = records.batches(
        trainer.progress.micro_batches_read,
        rank=trainer.backend.rank,
        ranks=trainer.backend.size,
        repeat=True,
        seed=seed,
    )
    upcoming = next(batches)
    while True:
        others = itertools.islice(batches, trainer.train_config.batch_chunk - 1)
        micro_batches = [upcoming, *others]
        upcoming = next(batches)
        yield StepInput(micro_batches, upcoming)


# 3. The model


def model_fn(run: Run) -> Trainer:
    """Builds the model (model.py), and the trainer that has its optimizer (lamb.py)."""
    from .model import TransformerXL
    from .nn.initialization import initial_values, zeros
    from .training.step import Trainer

    settings = run.settings
    first_weights = initial_values(settings.init) if run.draws_new_weights else zeros
    # `run.execution` has the precision, which is 16 bits under --amp, and what XLA compiles.
    model = TransformerXL(run.description.model, first_weights, run.execution)
    return Trainer(
        model,
        run.backend,
        train=settings.train,
        optimizer=settings.optimizer,
        context=settings.context,
        dropout=settings.dropout,
        seed=settings.init.seed,
    )


# 4. Training


def train(settings: RunSettings) -> int:
    """Trains a model, or resumes the run in --model_dir. Returns the exit status.

    With --ranks=N, this process only starts N others, which each call `train_on_this_rank`.
    """
    start.start_log_of_run(settings)
    status_of_ranks = start.launch_ranks(settings)
    return train_on_this_rank(settings) if status_of_ranks is None else status_of_ranks


def train_on_this_rank(settings: RunSettings) -> int:
    """Trains in this process, in step with the other ranks if there are any."""
    corpus = start.open_corpus(settings)
    startup.start_tensorflow(processes=placement().local_size)
    from .cli.train import ClosingReport, command_line
    from .training.hooks import make_hooks
    from .training.run import open_run

    with open_run(settings, corpus) as run:  # This joins the other ranks, and locks --model_dir.
        if run is None:
            return exit_status.SUCCESS  # It was finished already.
        records = training_records(corpus, settings.train, settings.context.tgt_len)
        run.announce(records.num_batch)
        closing_report = ClosingReport(run)

        trainer = model_fn(run)
        validator = Validator(trainer.model, settings.evaluation_context, run.backend)
        run.restore(trainer, validator.mean_loss)  # From a checkpoint, and from rank 0.

        hooks = make_hooks(run, trainer, records)
        inputs = input_fn(records, trainer, settings.init.seed)
        stop_signal = training_loop(
            trainer, inputs, lambda: validator.mean_loss(run.valid_batches), hooks
        )
        if stop_signal:
            resume_command = command_line("train", settings.model_dir)
            run.reporter.interrupted(trainer.progress.step, resume_command)
            return exit_status.after_signal(stop_signal)

        score = run.final_score(trainer, validator.mean_loss)
        if run.backend.rank > 0:
            return exit_status.SUCCESS
        monitor = hooks.monitor
        run.record_results(score, monitor.throughput)
        run.reporter.conclude(closing_report.conclusion(trainer.progress, score, monitor.epochs))
        return monitor.status_for_targets(settings.report)


def training_loop(
    trainer: Trainer, inputs: Iterator[StepInput], validate: Callable[[], float], hooks: Hooks
) -> int:
    """Takes steps until the run is finished, and logs, validates and saves when that is due.

    Returns the number of the signal that stopped the run sooner, or 0. All ranks run this loop and
    take the same turns in it. `Trainer.train_step`, in training/step.py, explains a step.
    """
    from .training.resume import has_steps_left
    from .training.stop_signals import StopSignals

    progress = trainer.progress
    monitor, saver, pacer = hooks

    def is_finished() -> bool:
        return not has_steps_left(progress, trainer.train_config.patience)

    def is_due(interval: int) -> bool:
        return interval > 0 and (progress.step % interval == 0 or is_finished())

    if is_finished():
        return 0
    with StopSignals(trainer.backend, monitor.note_stop_signal) as signals, monitor:
        for micro_batches, upcoming in inputs:
            with monitor.timing_step(micro_batches):
                trainer.train_step(micro_batches, upcoming)
                requests = signals.exchange(wants_to_save=saver.is_overdue())

            if pacer:  # With --minutes, the clock corrects `progress.train_steps`.
                pacer.after_step(on_last_change=monitor.note_length_is_fixed)
            if is_due(trainer.train_config.log_interval):
                monitor.log_interval()
            if is_due(trainer.train_config.eval_interval):
                monitor.note_validation(validate())  # With --patience, this may finish the run.

            if is_finished() or requests.stop_signal:
                break
            if saver.is_due() or requests.save:
                saver.save(is_last=False)

        monitor.log_interval()  # Of the steps that are not logged yet, if there are any.
        saver.save(is_last=True)
    if not is_finished():
        return requests.stop_signal
    monitor.note_finished()
    return 0


# 5. Evaluation


class Validator:
    """Scores held-out text with the weights that are being trained. It has a memory of its own."""

    def __init__(
        self, model: TransformerXL, context: ContextConfig, backend: DistributedBackend
    ) -> None:
        from .inference.tensorflow_backend import TensorFlowBackend

        self._model = TensorFlowBackend(model)
        self._context = context
        self._backend = backend
        self._runners: dict[int, Runner] = {}  # Each is compiled for one batch size.

    def mean_loss(self, batches: Sequence[Batch]) -> float:
        """Returns the mean loss per token. The ranks divide the sequences among them."""
        own = range(self._backend.rank, len(batches[0].inputs), self._backend.size)
        own_loss = 0.0
        if own:
            own_batches = ((inputs[own], labels[own]) for inputs, labels in batches)
            for scored in score_batches(self._runner(len(own)), own_batches):
                own_loss += scored.losses.sum(dtype=np.float64)
        [total_loss] = self._backend.sum(np.array([own_loss], np.float64))
        return float(total_loss) / sum(batch.labels.size for batch in batches)

    def _runner(self, batch_size: int) -> Runner:
        if batch_size not in self._runners:
            self._runners[batch_size] = self._model.runner(RunnerConfig(batch_size, self._context))
        return self._runners[batch_size]


def evaluate(settings: EvalSettings, *, after_training: bool = False) -> int:
    """Measures a checkpoint's loss, speed and latency, on rank 0. Returns the exit status."""
    if placement().rank > 0:
        return exit_status.SUCCESS
    start_logging(verbose=settings.report.verbose)
    data = eval_command.data_to_evaluate(settings)  # A split of the corpus, or all of --input.
    model = eval_command.model_to_evaluate(settings, data.corpus)
    context = eval_command.context_to_evaluate(settings, model.description.context)
    context = data.fastest_context(settings, context)
    batches = data.batches(settings, context.tgt_len)
    log_evaluation_setup(model, context, batches)

    with explaining_out_of_memory(model.backend):
        scorer = eval_command.make_scorer(
            settings, model.backend, context, batches.batch_size, data
        )
        with EvaluationLog(settings, batches.batch_count, keep_report=after_training) as progress:
            totals = evaluate_batches(scorer, batches, on_scored=progress.add)
    return progress.finish(totals, data.text.name)


# 6. The command line


def train_and_evaluate(given: FlagValues) -> int:
    """Runs NVIDIA's command line, on which --do_train and --do_eval take a command's place."""
    training, evaluation_flags = original.divide_flags(given)
    status = train(training) if training else exit_status.SUCCESS
    if evaluation_flags is None or status not in (exit_status.SUCCESS, exit_status.MISSED_TARGET):
        return status
    settings = resolve(EvalSettings, evaluation_flags)
    return evaluate(settings, after_training=training is not None) or status


class Command(NamedTuple):
    """One of the commands. Its module is imported only when the command runs.

    The function returns an exit status, or None for success. The annotation of its parameter
    `settings` is the class that declares its flags.
    """

    module: str
    function: str
    summary: str
    arguments: str = ""  # What it takes beside flags.

    def load(self) -> Callable[..., int | None]:
        module = importlib.import_module(f".{self.module}", __package__)
        function: Callable[..., int | None] = getattr(module, self.function)
        return function

    def settings_class(self) -> type[CommandSettings] | None:
        """Returns None for a command that passes its flags on to another program."""
        return typing.get_type_hints(self.load()).get("settings")


COMMANDS = {
    "train": Command("main", "train", "Train a model, or resume the run in --model_dir."),
    "eval": Command("main", "evaluate", "Measure how well a model predicts held-out text."),
    "generate": Command("cli.generate", "generate", "Write text that continues a prompt."),
    "score": Command("cli.score", "score", "Print the log-probability of each line or record."),
    "info": Command("cli.info", "info", "Describe a model, or compare runs.", "[FOLDER ...]"),
    "preview": Command("cli.preview", "preview", "Show how a corpus would be read and split."),
    "prepare": Command("cli.prepare", "prepare", "Turn text into a vocabulary and tfrecords."),
    "share": Command("cli.share", "share", "Write a model folder that can be published."),
    "export": Command("cli.export", "export", "Write a SavedModel, or ONNX files with a web page."),
    "import": Command("cli.import_model", "import_model", "Import a Hugging Face model.", "MODEL"),
    "harness": Command("cli.run_harness", "forward", "Run lm-evaluation-harness on a model."),
    "average": Command(
        "cli.average", "average", "Average the weights of checkpoints.", "[CHECKPOINT ...]"
    ),
}
_FULL_HELP = "--helpfull"
_HELP_FLAGS = {"-h", "-help", "--help", "--helpshort", _FULL_HELP}


@ending_line_on_ctrl_c()
def _run_command_line(argv: Sequence[str], is_script: bool) -> int | None:
    wants_help = bool(_HELP_FLAGS.intersection(argv))
    if not argv or argv[0].startswith("-"):
        if wants_help:
            return _print_help(_program_help(is_script=is_script, is_full=_FULL_HELP in argv))
        return _run_nvidias_command_line(argv)
    name, *argv = argv
    if name == start.RANK_COMMAND:
        settings = start.settings_of_rank(Path(*argv))
        start.start_log_of_run(settings)
        return train_on_this_rank(settings)

    command = _find_command(name)
    settings_class = command.settings_class()
    if wants_help:
        _print_help(_command_help(name, is_full=_FULL_HELP in argv))
        # The other program of such a command lists its own flags.
        return command.load()(["--help"]) if settings_class is None else exit_status.SUCCESS
    if settings_class is None:
        return command.load()(argv)
    given, arguments = parse_flags(settings_class, argv)
    if not command.arguments:
        _refuse_arguments(arguments)
    return command.load()(resolve(settings_class, given, arguments))


def _run_nvidias_command_line(argv: Sequence[str]) -> int:
    given, arguments = parse_flags(original.OriginalSettings, argv)
    _refuse_arguments(arguments)
    return train_and_evaluate(given)


def _find_command(name: str) -> Command:
    if name not in COMMANDS:
        similar = difflib.get_close_matches(name, COMMANDS, n=1)
        advice = f"Did you mean {similar[0]}?" if similar else "--help lists the commands."
        raise UserError(f"Unknown command {name!r}. {advice}")
    return COMMANDS[name]


def _program_help(*, is_script: bool, is_full: bool) -> Iterator[str]:
    summaries = {name: command.summary for name, command in COMMANDS.items()}
    if is_script or is_full:
        yield from help_text.nvidias_help(summaries, original.OriginalSettings)
    else:
        yield from help_text.overview(summaries)
    if is_full:
        for name in COMMANDS:
            yield "\n"
            yield from _command_help(name, is_full=True)


def _command_help(name: str, *, is_full: bool) -> Iterator[str]:
    command = COMMANDS[name]
    yield from help_text.introduction(name, command.summary, command.arguments)
    settings_class = command.settings_class()
    if settings_class and is_full:
        yield from help_text.all_flags(settings_class)
    elif settings_class:
        yield from help_text.common_flags(name, settings_class)


def _print_help(paragraphs: Iterable[str]) -> int:
    print("\n".join(paragraphs))
    return exit_status.SUCCESS


def _refuse_arguments(arguments: Sequence[str]) -> None:
    if arguments:
        raise UserError(
            f"Unexpected argument {arguments[0]!r}. Flags look like --name=value,"
            " and a switch is turned off with --noname or --name=false."
        )


def run(argv: Sequence[str], *, is_script: bool = False) -> int:
    """Runs one command line, and returns its exit status. Bad input becomes a short message.

    `is_script` is for `python main.py`, whose --help lists NVIDIA's flags.
    """
    start_logging()
    return exit_status.run_command(lambda: _run_command_line(argv, is_script))


def main() -> int:
    """The entry point of `transformer-xl` and of `python main.py`."""
    is_script = Path(sys.argv[0]).name == "main.py"
    return exit_status.run_program(lambda: run(sys.argv[1:], is_script=is_script))


if __name__ == "__main__":
    sys.exit(main())
