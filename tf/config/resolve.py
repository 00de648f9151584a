"""From the flags that were given to a command's settings, for the command line and the API alike.

A given flag wins, then the model folder, then the preset, then the default.
"""

import difflib
import os
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..checkpoints import ownership
from ..checkpoints.description import Description, require_agreement
from ..checkpoints.model_folder import ModelFolder, folder_of
from ..data_utils import is_own_text
from ..distributed.cluster import placement
from ..system.errors import UserError
from . import auto_plan
from .command_settings import CommandSettings, EvaluationContext, ModelPaths, RunSettings
from .corpus_options import TOKEN_FLAGS, CorpusConfig, DataPaths
from .fields import as_path
from .model_options import InitConfig, ModelConfig
from .presets import AUTO, BUDGET_FLAGS, PRESETS

C = TypeVar("C", bound=CommandSettings)
Flags = dict[str, Any]
_DECIDE_THE_SHARES = ("execution", "d_model", "n_layer")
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
        left_out, folder = _to_train(given)
    else:  # Arguments name models in place of --model_dir.
        left_out, folder = ({}, None) if arguments else _to_use(kind, given)
    chosen, known = left_out | given, Flags(arguments=list(map(as_path, arguments)))
    if folder:
        known["start"] = str(folder.path)
        if own := folder.description():
            known |= {"corpus_record": own.corpus_record(folder.path), "fitted": own.fitted}
    for name in given:
        if (needed := flags[name].needs) and given[name] and not chosen.get(needed):
            raise UserError(f"--{name} has no effect without --{needed}. Give both, or neither.")
    return kind.build(chosen, given=given, started=started, **known)


def unknown_flag(name: str, known: Collection[str]) -> UserError:
    plain = name.replace("-", "_").lower()
    meant = [ours for ours, theirs in _ELSEWHERE.items() if plain in theirs.split()]
    meant = sorted(set(meant) & set(known), reverse=True) or difflib.get_close_matches(plain, known)
    hint = f"Did you mean --{meant[0]}?" if meant else "--help lists the flags."
    problem = "This command does not take" if name in RunSettings.flags() else "Unknown flag"
    return UserError(f"{problem} --{name}. {hint}")


def _to_use(kind: type[CommandSettings], given: Flags) -> tuple[Flags, ModelFolder | None]:
    """Only a given preset can apply here, so its context beats the folder's."""
    flags, paths = kind.flags(), ModelPaths.of(given)
    kept, folder = {}, None
    if given.get("input") and "eval_split" in given:
        raise UserError("--input and --eval_split each name a text to score. Give one of them.")
    if "eval_ckpt_path" in flags and paths.eval_ckpt_path != "random":
        folder = ModelFolder(paths.source) if paths.source.is_dir() else folder_of(paths.source)
        if own := folder.description():
            require_agreement(own.model, ModelConfig.among(given), folder.path)
            needs_corpus = "eval_split" in flags and not given.get("input")
            kept = _recorded(own, folder, given, needs_corpus=needs_corpus) | vars(own.context)
    kept = {n: v for n, v in kept.items() if n in flags and flags[n].kept in ("model", "eval")}
    if preset := PRESETS.get(given.get("preset", "")):
        kept = preset.flags | kept | (vars(preset.evaluation) if kind.evaluates(given) else {})
    return kept, folder


def _to_train(given: Flags) -> tuple[Flags, ModelFolder | None]:
    """With the folder whose weights the run starts from."""
    for name in given.keys() & {"eval_ckpt_path", "token_losses"}:
        raise UserError(f"--{name} is for `eval`. Leave it out of training.")
    folder, recorded = ModelFolder(Path(given.get("model_dir", ModelPaths.model_dir))), {}
    resumes = not given.get("restart") and bool(folder.checkpoints())
    # A run that never saved starts again, unless the command reads as that of a new one.
    again = not (given.get("restart") or given.keys() & {"data_dir", "like"})
    if (resumes or again) and (own := folder.description()):
        recorded = _of_the_run(own, folder, given, resumes)
    elif "like" in given:
        recorded = _like(ModelFolder(Path(given["like"])), given)
    if placement().size > 1:  # The launcher has decided.
        recorded.pop("ranks", None)
    start = folder if resumes else _warm_start((recorded | given).get("warm_start_path"))
    if start and (described := start.description()):
        require_agreement(described.model, ModelConfig.among(given), start.path)
        flags, flags_of_start = RunSettings.flags(), described.flags(start.path).items()
        kept = {n: v for n, v in flags_of_start if flags[n].kept == "model"}
        recorded = dict.fromkeys(EvaluationContext.flags()) | kept | recorded  # Never a preset's.
    if start and not resumes and (unused := InitConfig.among(given).keys() - {"seed"}):
        raise UserError(f"--{min(unused)} has no effect on a warm start. Leave it out.")
    if placement().rank == 0:
        ownership.require_room_for_a_run(recorded | given, folder, start, resumes)
    planned = {} if "preset" in recorded else _preset(recorded, given, start, resumes)
    if given.keys() & BUDGET_FLAGS and (planned | recorded).get("preset") != AUTO:
        raise UserError("--minutes and --max_passes are for runs of auto. Set --train_steps.")
    return planned | recorded, start


def _warm_start(path: str | None) -> ModelFolder | None:
    try:
        return folder_of(Path(path)) if path else None
    except UserError:
        if placement().rank == 0:
            raise
        return None  # Rank 0 loads the weights for all.


def _of_the_run(own: Description, folder: ModelFolder, given: Flags, resumes: bool) -> Flags:
    """All its settings. Those that it is too late to change must be as they were."""
    recorded, flags = _recorded(own, folder, given), RunSettings.flags()
    fixed = {"preset"}
    if resumes:  # The vocabulary now stands for the flags that made it.
        recorded = {"like": None} | _without(recorded, CorpusConfig.flags())
        fixed |= {name for name in recorded if flags[name].kept == "start"}
        if "minutes" not in given or "train_steps" in given:  # Otherwise a new stretch is timed.
            fixed |= BUDGET_FLAGS
    for name in fixed & given.keys() & recorded.keys():
        if given[name] != recorded[name]:
            had = f"--{name}={recorded[name]}" if recorded[name] is not None else f"no --{name}"
            raise UserError(
                f"The run in {folder.path} began with {had}, so --{name}={given[name]} cannot"
                " apply. Leave it out to go on, or add --restart to start afresh."
            )
    has_a_place = Path(recorded.get("raport_file", "")).parent.is_dir()
    return recorded if has_a_place else _without(recorded, ["raport_file"])


def _like(other: ModelFolder, given: Flags) -> Flags:
    """Its settings, with the length that it settled on."""
    if not ((plan := other.description()) and "train_steps" in plan.training):
        raise UserError(f"--like={other.path} holds no run's settings. Name a run's model folder.")
    if "preset" in given:
        raise UserError("--like and --preset both give a recipe. Leave one of them out.")
    flags = _without(_recorded(plan, other, given), ["raport_file"])
    flags |= {"cutoffs": plan.model.cutoffs[1:-1] or (0,)}
    if any(given.get(name, flags.get(name)) != flags.get(name) for name in TOKEN_FLAGS[:2]):
        flags = _without(flags, [*TOKEN_FLAGS, "cutoffs"])  # They belong to its kind of tokens.
    return flags


def _preset(recorded: Flags, given: Flags, start: ModelFolder | None, resumes: bool) -> Flags:
    """A user's own text gets auto, unless a flag of the model shows a recipe of their own."""
    name = given.get("preset")
    if name is None and not resumes and "data_dir" in given:
        paths, corpus = DataPaths.of(given), CorpusConfig.among(given)
        plain = not ModelConfig.among(given) and is_own_text(paths, CorpusConfig(**corpus))
        name = AUTO if plain or given.keys() & BUDGET_FLAGS else None
    if name is None:
        return {}
    if name == AUTO and resumes:
        raise UserError("auto plans only a new run. Leave --preset out, or add --restart.")
    preset = auto_plan.make_plan(recorded | given, start) if name == AUTO else PRESETS[name]
    evaluation = {f"eval_{field}": value for field, value in vars(preset.evaluation).items()}
    return preset.flags | evaluation | {"preset": name}


def _recorded(
    own: Description, folder: ModelFolder, given: Flags, *, needs_corpus: bool = True
) -> Flags:
    """The folder's flags, but for those that a given one displaces, and a corpus that is gone."""
    flags = own.flags(folder.path)
    if any(given.get(name, flags.get(name)) != flags.get(name) for name in _DECIDE_THE_SHARES):
        flags.pop("shares", None)
    place = flags.get("data_dir", "")
    if "data_dir" in given:
        is_meant = bool(place) and os.path.realpath(given["data_dir"]) == os.path.realpath(place)
    else:
        is_meant = not place or Path(place).exists()
        if needs_corpus and not is_meant:
            raise UserError(f"The model's corpus is no longer at {place}. Name it with --data_dir.")
    return flags if is_meant else _without(flags, DataPaths.flags())


def _without(flags: Flags, names: Collection[str]) -> Flags:
    return {name: value for name, value in flags.items() if name not in names}
