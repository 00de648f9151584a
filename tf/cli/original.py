"""NVIDIA's command line, which names no command: --do_train and --do_eval say what to do.

It takes the flags of both `train` and `eval`. This module divides them between the two.
"""

from typing import NamedTuple

from ..checkpoints.model_folder import candidates
from ..config.command_settings import CommandSettings, EvalSettings, ModelPaths, RunSettings
from ..config.fields import FlagValues, Settings, as_path, setting, without
from ..config.resolve import resolve
from ..config.resolve_training import EVAL_ONLY_FLAGS
from ..system.errors import UserError
from ..training.start import open_corpus
from .evaluate import check_files


class WorkConfig(Settings):
    """What to do."""

    do_train: bool = setting(True, "Train the model.")
    do_eval: bool = setting(False, "Evaluate the model, after training it if --do_train is on.")


class OriginalSettings(CommandSettings):
    """Lists the flags of this command line. They are resolved as those of `train` and `eval`."""

    @classmethod
    def groups(cls) -> dict[str, type[Settings]]:
        return {"work": WorkConfig} | RunSettings.groups() | EvalSettings.groups()


class Work(NamedTuple):
    """What the command line asks for. None stands for a job that it leaves out."""

    training: RunSettings | None
    # These cannot be resolved yet, because `eval` inherits from the folder that training writes.
    evaluation_flags: FlagValues | None


def divide_flags(given: FlagValues) -> Work:
    """Returns the settings for training and the flags for evaluation."""
    wanted = WorkConfig.of(given)
    flags = {"verbose": True} | without(given, WorkConfig.flags())  # NVIDIA's lines, always.
    if not wanted.do_train:
        if not wanted.do_eval:
            raise UserError("There is nothing to do. Give --do_train or --do_eval.")
        return Work(None, flags)

    eval_only = {*EVAL_ONLY_FLAGS, *(EvalSettings.flags().keys() - RunSettings.flags().keys())}
    if not wanted.do_eval:
        for name in flags:
            if name in eval_only:
                raise UserError(f"--{name} has no effect without --do_eval. Give both, or neither.")
        return Work(_resolve_training(flags), None)

    # The perplexity target is the evaluation's, and the speed target is training's. The preset
    # reaches the evaluation through the model folder.
    training = _resolve_training(without(flags, [*eval_only, "target_perplexity"]))
    evaluation = {name: value for name, value in flags.items() if name in EvalSettings.flags()}
    evaluation = without(evaluation, ["target_throughput", "preset"])
    evaluation["raport_file"] = training.report.raport_file
    _check_evaluation(training, evaluation)
    return Work(training, evaluation)


def _resolve_training(flags: FlagValues) -> RunSettings:
    """Resolves a run. One that NVIDIA's release could make gets no final validation by default."""
    settings = resolve(RunSettings, flags)
    if settings.is_auto or settings.train.eval_interval:
        return settings
    return settings.with_defaults(final_validation=False)


def _check_evaluation(training: RunSettings, flags: FlagValues) -> None:
    """Refuses now what the evaluation would refuse after hours of training."""
    paths = ModelPaths(training.paths.model_dir, as_path(flags.get("eval_ckpt_path", "")))
    if paths.which == "best" and not training.train.eval_interval:
        raise UserError("--eval_ckpt_path=best needs validations. Give --eval_interval.")
    is_made_by_training = paths.source.resolve().is_relative_to(training.model_dir.resolve())
    if not is_made_by_training and paths.eval_ckpt_path != "random":
        candidates(paths.source)  # This refuses a path without a checkpoint.

    # With random weights, the other flags can be resolved before the model exists.
    evaluation = resolve(EvalSettings, flags | {"eval_ckpt_path": "random"})
    check_files(evaluation, [training.model_dir])
    if not evaluation.file.input:
        reads_one_sequence = evaluation.dynamic.dynamic_eval and "eval_batch_size" not in flags
        batch_size = 1 if reads_one_sequence else evaluation.evaluation.eval_batch_size
        split = training.evaluation.eval_split
        # This refuses a split that is too short for the batch.
        open_corpus(training).records(split, batch_size, training.evaluation_context.tgt_len)
