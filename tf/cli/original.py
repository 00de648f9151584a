"""The original's two command lines: data_utils.py's, and main.py's, which names no command."""

from typing import Any

from ..checkpoints.model_folder import candidates
from ..config.command_settings import CommandSettings, EvalSettings, ModelPaths, RunSettings
from ..config.fields import Settings, as_path, setting
from ..config.resolve import resolve
from ..exp_utils import MISSED_TARGET
from ..system.errors import UserError
from ..training import start
from . import evaluate


class WorkConfig(Settings):
    """Run."""

    do_train: bool = setting(True, "Train.")
    do_eval: bool = setting(False, "Evaluate; after training, if both are set.")


class OriginalSettings(CommandSettings):
    @classmethod
    def groups(cls) -> dict[str, type[Settings]]:
        return {"work": WorkConfig} | RunSettings.groups() | EvalSettings.groups()


def run(given: dict[str, Any]) -> int:
    work = WorkConfig.of(given)
    flags = {name: value for name, value in given.items() if name not in WorkConfig.flags()}
    if not (work.do_train or work.do_eval):
        raise UserError("There is nothing to do. Set --do_train or --do_eval.")
    if not work.do_train:
        return evaluate.run(resolve(EvalSettings, flags))
    later = EvalSettings.flags().keys() - RunSettings.flags().keys()
    later |= {"eval_ckpt_path", "token_losses"}
    if not work.do_eval:
        for name in later & flags.keys():
            raise UserError(f"--{name} has no effect without --do_eval. Give both, or neither.")
        return start.run(resolve(RunSettings, flags))

    # The perplexity target is the evaluation's, and the speed target is training's.
    later.add("target_perplexity")
    training = resolve(RunSettings, {name: flags[name] for name in flags.keys() - later})
    used = flags.keys() & EvalSettings.flags().keys() - {"target_throughput", "preset"}
    flags = {name: flags[name] for name in used} | {"raport_file": training.report.raport_file}
    _check_the_evaluation(training, flags)
    if (status := start.run(training)) not in (0, MISSED_TARGET):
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
        start.open_corpus(run).records(split, planned.rows, length)
