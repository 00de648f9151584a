"""The commands. Each takes its settings and returns its exit status, or None for 0."""

import dataclasses
from typing import Any

from ..checkpoints.folder import candidates
from ..checkpoints.summary import summarize
from ..config.fields import Settings, as_path, setting
from ..config.outputs import ModelPaths
from ..config.run import CommandSettings, EvalSettings, RunSettings
from ..errors import UserError
from ..exp_utils import MISSED_TARGET
from ..resolve import resolve
from ..training import launch
from . import evaluate


def train(settings: RunSettings) -> int:
    return launch.run(settings)


@dataclasses.dataclass(frozen=True)
class InfoSettings(CommandSettings):
    paths: ModelPaths


def info(settings: InfoSettings) -> None:
    print(summarize(settings.paths))


@dataclasses.dataclass(frozen=True)
class WorkConfig(Settings):
    """Run."""

    do_train: bool = setting(True, "Train.")
    do_eval: bool = setting(False, "Evaluate; after training, if both are set.")


@dataclasses.dataclass(frozen=True)
class OriginalSettings(CommandSettings):
    """The original's command line has the flags of both `train` and `eval`."""

    @classmethod
    def groups(cls) -> dict[str, type[Settings]]:
        return {"work": WorkConfig} | RunSettings.groups() | EvalSettings.groups()


def original(flags: dict[str, Any]) -> int:
    """Without a command, --do_train and --do_eval choose the work."""
    work = WorkConfig(**WorkConfig.among(flags))
    flags = {name: value for name, value in flags.items() if name not in WorkConfig.flags()}
    if not work.do_train:
        if not work.do_eval:
            raise UserError("There is nothing to do. Set --do_train or --do_eval.")
        return evaluate.run(resolve(EvalSettings, flags))
    # The perplexity target is the evaluation's, and the speed target is training's.
    later = EvalSettings.flags().keys() - RunSettings.flags().keys() | {"token_losses"}
    for name in () if work.do_eval else later & flags.keys():
        raise UserError(f"--{name} has no effect without --do_eval. Give both, or neither.")
    later |= {"eval_ckpt_path", *["target_perplexity"] * work.do_eval}
    run = resolve(RunSettings, {name: flags[name] for name in flags.keys() - later})
    if not work.do_eval:
        return launch.run(run)

    used = EvalSettings.flags().keys() - {"target_throughput", "preset"}
    flags = {name: flags[name] for name in flags.keys() & used}
    flags["raport_file"] = run.report.raport_file
    _check_the_evaluation(run, flags)
    if (status := launch.run(run)) not in (0, MISSED_TARGET):
        return status
    return evaluate.run(resolve(EvalSettings, flags), after_training=True) or status


def _check_the_evaluation(run: RunSettings, flags: dict[str, Any]) -> None:
    """Refuses now what the evaluation after hours of training would."""
    planned = resolve(EvalSettings, flags | {"eval_ckpt_path": "random"})
    paths = ModelPaths(run.paths.model_dir, as_path(flags.get("eval_ckpt_path", "")))
    if paths.which == "best" and not run.train.eval_interval:
        raise UserError("--eval_ckpt_path=best needs an --eval_interval.")
    is_ours = paths.source.resolve().is_relative_to(run.model_dir.resolve())
    if not is_ours and paths.eval_ckpt_path != "random":
        candidates(paths.source)
    evaluate.check_files(planned, [run.model_dir])
    if planned.rows and not planned.file.input:
        split, length = run.evaluation.eval_split, run.evaluation_context.tgt_len
        launch.open_corpus(run).records(split, planned.rows, length)
