"""Finds the values of the flags that `train` is not given. There are four kinds of run:

    A resume      --model_dir has a checkpoint. The run inherits all of its own flags.
    A repeat      --like names another run. The new run inherits that run's flags.
    Fine-tuning   --warm_start_path names a model. The run inherits its architecture and context.
    A new run     It inherits nothing.

A preset supplies the flags that are still missing, unless the run has inherited its preset's.
"""

from pathlib import Path

from ..checkpoints import ownership
from ..checkpoints.description import Description, require_agreement
from ..checkpoints.model_folder import ModelFolder, folder_of
from ..data_utils import is_own_text
from ..distributed.cluster import placement
from ..system.console import log
from ..system.errors import UserError
from ..system.gpu_checks import require_usable_gpus
from . import auto_plan
from .command_settings import EvaluationContext, ModelPaths, RunSettings, evaluation_context_of
from .corpus_options import TOKEN_FLAGS, CorpusConfig, DataPaths
from .fields import FlagValues, without
from .inference_options import override_context
from .model_options import ContextConfig, InitConfig, ModelConfig
from .presets import AUTO, BUDGET_FLAGS, PRESETS
from .recorded_flags import Inherited, changes_any, recorded_flags

EVAL_ONLY_FLAGS = ("eval_ckpt_path", "token_losses")  # They share their groups with other flags.
_SIZE_FLAGS = ("n_layer", "d_model", "d_embed", "n_head", "d_head", "d_inner")


def inherit_for_training(given: FlagValues) -> Inherited:
    """Returns the flags that a run inherits, and the folder that its first weights come from."""
    _refuse_flags_of_eval(given)
    folder = ModelFolder(Path(ModelPaths.of(given).model_dir))
    resumes = bool(folder.checkpoints()) and not given.get("restart")

    inherited = _flags_of_earlier_run(folder, given, resumes=resumes)
    if placement().size > 1:  # A launcher has already decided the number of ranks.
        inherited = without(inherited, ["ranks"])

    weights_folder = folder if resumes else _warm_start_folder(inherited | given)
    if weights_folder:
        inherited = _flags_of_weights(weights_folder, given) | inherited
    if weights_folder and not resumes:
        _refuse_initial_values(given)
    if placement().rank == 0:  # Only this rank writes files.
        ownership.require_safe_run(inherited | given, folder, weights_folder, resumes=resumes)

    if "preset" not in inherited:
        preset = _choose_preset(given, resumes=resumes)
        inherited = _flags_of_preset(preset, inherited | given, weights_folder) | inherited
    if BUDGET_FLAGS & given.keys() and inherited.get("preset") != AUTO:
        raise UserError(
            "--minutes and --max_passes are for runs of auto. Give --train_steps instead."
        )
    return Inherited(_with_whole_segments_visible(inherited, given), weights_folder)


def _refuse_flags_of_eval(given: FlagValues) -> None:
    for name in EVAL_ONLY_FLAGS:
        if name in given:
            raise UserError(f"--{name} is for `eval`. Leave it out of training.")


def _with_whole_segments_visible(inherited: FlagValues, given: FlagValues) -> FlagValues:
    """Turns off an inherited --same_length that the given lengths would make hide a segment.

    `override_context` has the rule. It applies to the context of training and of evaluation.
    """
    flags = dict(inherited)
    if not override_context(ContextConfig.of(inherited), given).same_length:
        flags["same_length"] = False

    evaluation = evaluation_context_of(flags | given)
    lengths = {"tgt_len": evaluation.tgt_len, "mem_len": evaluation.mem_len}
    would_stay_on = override_context(evaluation_context_of(inherited), lengths).same_length
    if flags.get("eval_same_length") and not would_stay_on:
        flags["eval_same_length"] = False
    return flags


# The flags of an earlier run.


def _flags_of_earlier_run(folder: ModelFolder, given: FlagValues, *, resumes: bool) -> FlagValues:
    """Returns the flags of the run in `folder`, or else of the run that --like names, if any."""
    # A run that was stopped before its first checkpoint starts again, with its recorded flags.
    describes_a_new_run = given.get("restart") or "data_dir" in given or "like" in given
    if resumes or not describes_a_new_run:
        description = folder.description()
        if description:
            return _flags_of_own_run(description, folder.path, given, resumes=resumes)
    if "like" in given:
        return _flags_of_run_to_repeat(ModelFolder(Path(given["like"])), given)
    return {}


def _flags_of_own_run(
    description: Description, folder: Path, given: FlagValues, *, resumes: bool
) -> FlagValues:
    """Returns the flags of the run in `folder`, and refuses a change that comes too late."""
    recorded = recorded_flags(description, folder, given)
    fixed = ["preset"]
    if resumes:
        # The folder's vocabulary and its record of the corpus replace the flags that made them.
        recorded = without(recorded, CorpusConfig.flags())
        recorded.setdefault("like", None)
        fixed += [
            name for name, flag in RunSettings.flags().items() if flag.recorded == "for_information"
        ]
        sets_a_new_budget = "minutes" in given and "train_steps" not in given
        if not sets_a_new_budget:
            fixed += sorted(BUDGET_FLAGS)

    for name in fixed:
        if name in recorded and changes_any(given, recorded, [name]):
            before = f"no --{name}" if recorded[name] is None else f"--{name}={recorded[name]}"
            raise UserError(
                f"The run in {folder} began with {before}, so --{name}={given[name]} cannot"
                " apply. Leave it out to resume the run, or add --restart to start a new one."
            )
    if not Path(recorded.get("raport_file", "")).parent.is_dir():  # The run may have been moved.
        recorded = without(recorded, ["raport_file"])
    return recorded


def _flags_of_run_to_repeat(other: ModelFolder, given: FlagValues) -> FlagValues:
    """Returns the flags for --like. Its --train_steps is the length that the other run came to."""
    description = other.description()
    if description is None or "train_steps" not in description.training:
        raise UserError(f"--like={other.path} holds no run's settings. Name a run's model folder.")
    if "preset" in given:
        raise UserError("--like and --preset both supply hyperparameters. Leave one of them out.")
    if description.changed_at and placement().rank == 0:
        log.warning(
            f"The run in {other.path} was changed or extended when it resumed. This run has its"
            " last settings from the first step on, and so will not repeat it exactly."
        )

    flags = without(recorded_flags(description, other.path, given), ["raport_file"])
    flags["cutoffs"] = description.model.cutoffs[1:-1] or (0,)  # As --cutoffs spells them.
    if changes_any(given, flags, ["tokenizer", "vocabulary"]):
        flags = without(flags, [*TOKEN_FLAGS, "cutoffs"])  # They suit only the other run's tokens.
    return flags


# The flags that come with the first weights.


def _warm_start_folder(flags: FlagValues) -> ModelFolder | None:
    """Returns the folder of the checkpoint that --warm_start_path names, if there is one."""
    path = flags.get("warm_start_path")
    if not path:
        return None
    try:
        return folder_of(Path(path))
    except UserError:
        if placement().rank == 0:
            raise
        return None  # Another machine need not see the folder: rank 0 loads the weights for all.


def _flags_of_weights(folder: ModelFolder, given: FlagValues) -> FlagValues:
    """Returns the architecture and the contexts of the model in `folder`."""
    description = folder.description()
    if description is None:
        return {}
    require_agreement(description.model, ModelConfig.among(given), folder.path)
    known = RunSettings.flags()
    recorded = description.flags(folder.path).items()
    flags = {name: value for name, value in recorded if known[name].recorded == "for_every_command"}
    # None keeps a preset's evaluation context away from a model that has only one context.
    return dict.fromkeys(EvaluationContext.flags()) | flags


def _refuse_initial_values(given: FlagValues) -> None:
    for name in InitConfig.among(given):
        if name != "seed":
            raise UserError(f"--{name} has no effect with --warm_start_path. Leave it out.")


# The preset.


def _choose_preset(given: FlagValues, *, resumes: bool) -> str | None:
    """Returns the name of the preset, or None for NVIDIA's defaults.

    A user's own text gets auto, unless the user has chosen both a size and a length. The standard
    data sets and NVIDIA's records keep NVIDIA's defaults.
    """
    if "preset" in given:
        if resumes and given["preset"] == AUTO:
            raise UserError("auto plans only a new run. Leave --preset out, or add --restart.")
        return str(given["preset"])
    if resumes or "data_dir" not in given:
        return None
    if BUDGET_FLAGS & given.keys():
        return AUTO
    has_own_plan = "train_steps" in given and any(name in given for name in _SIZE_FLAGS)
    if has_own_plan:
        return None
    return AUTO if is_own_text(DataPaths.of(given), CorpusConfig.of(given)) else None


def _flags_of_preset(
    name: str | None, chosen: FlagValues, weights_folder: ModelFolder | None
) -> FlagValues:
    """Returns a preset as flags. auto plans around the flags that are already `chosen`."""
    if name is None:
        return {}
    if name == AUTO:
        require_usable_gpus(1)  # Planning reads the text, and a broken driver should not wait.
        preset = auto_plan.make_plan(chosen, weights_folder)
    else:
        preset = PRESETS[name]
    evaluation = {f"eval_{field}": value for field, value in vars(preset.evaluation).items()}
    return preset.flags | evaluation | {"preset": name}
