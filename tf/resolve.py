"""From the flags that were given to a command's settings, for the command line and the API alike.

A given flag wins, then the model folder, then the preset, then the default.
"""

import difflib
import os
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from .checkpoints import ownership
from .checkpoints.description import Description, require_agreement
from .checkpoints.folder import ModelFolder, folder_of
from .config.data import CorpusConfig, DataPaths
from .config.fields import as_path
from .config.model import ModelConfig
from .config.outputs import ModelPaths
from .config.presets import AUTO, PRESETS, BudgetConfig
from .config.run import CommandSettings, RunSettings
from .data_utils import is_own_text
from .distributed.cluster import placement
from .errors import UserError
from .training import auto
from .training.launch import warm_start_folder

C = TypeVar("C", bound=CommandSettings)
Flags = dict[str, Any]
_ELSEWHERE = {  # What other programs call our flags.
    "amp": "fp16 bf16 half mixed_precision precision",
    "batch_chunk": "gradient_accumulation_steps grad_accum",
    "data_dir": "data corpus text train_file dataset_path",
    "eval_batch_size": "batch_size bs",
    "learning_rate": "lr",
    "max_passes": "epochs num_epochs num_train_epochs",
    "max_tokens": "max_new_tokens max_length length",
    "minutes": "time hours max_time",
    "model_dir": "model output_dir out_dir work_dir checkpoint resume",
    "raport_file": "report_file",
    "ranks": "gpus num_gpus nproc_per_node",
    "tgt_len": "seq_len block_size context_length",
    "train_batch_size": "batch_size bs",
    "train_steps": "steps max_step max_steps max_iters",
}


def resolve(kind: type[C], given: Mapping[str, Any], arguments: Sequence[str] = ()) -> C:
    """`given` has text as it was typed, or Python's values."""
    started, flags = time.time(), kind.flags()
    for name in given.keys() - flags.keys() - set(kind.IGNORED):
        raise unknown_flag(name, flags)
    given = {name: flags[name].read(value) for name, value in given.items() if name in flags}
    if issubclass(kind, RunSettings):
        left_out, record = _for_training(given)
    else:
        left_out, record = _for_using(kind, given)
    chosen = left_out | given
    for name in given:
        if (needed := flags[name].needs) and given[name] and not chosen.get(needed):
            raise UserError(f"--{name} has no effect without --{needed}. Give both, or neither.")
    paths = list(map(as_path, arguments))
    return kind.build(chosen, given=given, arguments=paths, corpus_record=record, started=started)


def unknown_flag(name: str, known: Collection[str]) -> UserError:
    plain = name.replace("-", "_").lower()
    meant = [ours for ours, theirs in _ELSEWHERE.items() if plain in theirs.split()]
    meant = sorted(set(meant) & set(known), reverse=True) or difflib.get_close_matches(plain, known)
    hint = f"Did you mean --{meant[0]}?" if meant else "--help lists the flags."
    return UserError(f"Unknown flag --{name}. {hint}")


def _for_using(kind: type[CommandSettings], given: Flags) -> tuple[Flags, Flags | None]:
    """Only a given preset can apply here, so its context beats the folder's."""
    flags, paths = kind.flags(), ModelPaths(**ModelPaths.among(given))
    recorded, folder = {}, None
    if "eval_ckpt_path" in flags and paths.eval_ckpt_path != "random":
        folder = ModelFolder(paths.source) if paths.source.is_dir() else folder_of(paths.source)
        if own := folder.description():
            require_agreement(own.model, ModelConfig.among(given), folder.path)
            recorded = _recorded(own, folder, given) | vars(own.context)
    kept = {n: v for n, v in recorded.items() if n in flags and flags[n].kept in ("model", "eval")}
    if "data_dir" not in given and _is_gone(kept.get("data_dir")):
        if "eval_split" in flags and not given.get("input"):
            raise _moved(kept["data_dir"])
        kept = {name: value for name, value in kept.items() if name not in DataPaths.flags()}
    if preset := PRESETS.get(given.get("preset", "")):
        kept = preset.flags | kept | (vars(preset.evaluation) if kind.evaluates(given) else {})
    return kept, _corpus_record(folder)


def _for_training(given: Flags) -> tuple[Flags, Flags | None]:
    for name in given.keys() & {"eval_ckpt_path", "token_losses"}:
        raise UserError(f"--{name} is for `eval`. Leave it out of training.")
    folder = ModelFolder(Path(given.get("model_dir", ModelPaths.model_dir)))
    resumes = not given.get("restart") and bool(folder.checkpoints())
    # A run that never saved starts again, unless the command names its text as a new one does.
    again = resumes or not (given.get("restart") or "data_dir" in given)
    own = folder.description() if again else None
    recorded = _of_the_run(own, folder, given, resumes) if own else {}
    start = folder if resumes else warm_start_folder((recorded | given).get("warm_start_path"))
    if start and (described := start.description()):
        require_agreement(described.model, ModelConfig.among(given), start.path)
        flags, flags_of_start = RunSettings.flags(), described.flags(start.path).items()
        recorded = {n: v for n, v in flags_of_start if flags[n].kept == "model"} | recorded
    if placement().rank == 0:
        ownership.require_room_for_a_run(recorded | given, folder, start, resumes)
    planned = {} if "preset" in recorded else _preset(recorded, given, start, resumes)
    if BudgetConfig.among(given) and (planned | recorded).get("preset") != AUTO:
        raise UserError("--minutes and --max_passes are for runs of auto. Set --train_steps.")
    return planned | recorded, _corpus_record(start)


def _of_the_run(own: Description, folder: ModelFolder, given: Flags, resumes: bool) -> Flags:
    """All its settings. Those that it is too late to change must be as they were."""
    recorded, flags = _recorded(own, folder, given), RunSettings.flags()
    fixed = {"preset"}
    if resumes:  # The vocabulary now stands for the flags that made it.
        recorded = {n: v for n, v in recorded.items() if n not in CorpusConfig.flags()}
        fixed |= {name for name in recorded if flags[name].kept == "start"}
        if "minutes" not in given or "train_steps" in given:  # Otherwise a new stretch is timed.
            fixed |= BudgetConfig.flags().keys()
    for name in fixed & given.keys() & recorded.keys():
        if given[name] != recorded[name]:
            had = f"--{name}={recorded[name]}" if recorded[name] is not None else f"no --{name}"
            raise UserError(
                f"The run in {folder.path} began with {had}, so --{name}={given[name]} cannot"
                " apply. Leave it out to go on, or add --restart to start afresh."
            )
    if "data_dir" not in given and _is_gone(recorded.get("data_dir")):
        raise _moved(recorded["data_dir"])
    if placement().size > 1:  # The launcher has decided.
        recorded.pop("ranks", None)
    if not Path(recorded.get("raport_file", "")).parent.is_dir():
        del recorded["raport_file"]
    return recorded


def _preset(recorded: Flags, given: Flags, start: ModelFolder | None, resumes: bool) -> Flags:
    """A user's own text gets auto, unless a flag of the model shows a recipe of their own."""
    name, chosen = given.get("preset"), recorded | given
    if name is None and not resumes and "data_dir" in given:
        paths, corpus = DataPaths(**DataPaths.among(given)), CorpusConfig.among(given)
        plain = not ModelConfig.among(given) and is_own_text(paths, CorpusConfig(**corpus))
        name = AUTO if plain or BudgetConfig.among(given) else None
    if name is None:
        return {}
    if name == AUTO and resumes:
        raise UserError("auto plans only a new run. Leave --preset out, or add --restart.")
    preset = auto.make_plan(chosen, start) if name == AUTO else PRESETS[name]
    evaluation = {f"eval_{field}": value for field, value in vars(preset.evaluation).items()}
    return preset.flags | evaluation | {"preset": name}


def _recorded(own: Description, folder: ModelFolder, given: Flags) -> Flags:
    """The folder's flags, but for where its corpus is, if another is given."""
    flags = own.flags(folder.path)
    here = os.path.realpath(flags.get("data_dir") or os.devnull)
    if "data_dir" in given and os.path.realpath(given["data_dir"]) != here:
        return {name: value for name, value in flags.items() if name not in DataPaths.flags()}
    return flags


def _corpus_record(folder: ModelFolder | None) -> Flags | None:
    """What the model recorded of its corpus, with the place where that is now."""
    if not (folder and (own := folder.description()) and own.corpus.get("settings")):
        return None
    place = own.inputs(folder.path).get("data_dir")
    return dict(own.corpus["settings"], **{"path": os.path.realpath(place)} if place else {})


def _is_gone(corpus: str | None) -> bool:
    return bool(corpus) and not any(Path(f"{corpus}{end}").exists() for end in ("", ".prepared"))


def _moved(corpus: str) -> UserError:
    return UserError(f"The model's corpus is no longer at {corpus}. Name it with --data_dir.")
