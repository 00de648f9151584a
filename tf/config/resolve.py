"""Turns the flags that the user gave into a command's settings, for the command line and the API.

Each setting comes from the first of these that has it:

1. the given flags,
2. the model folder's model.json,
3. the preset,
4. the flag's default.

A given flag always applies, or is refused. resolve_training.py finds 2 and 3 for `train`.
"""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from ..checkpoints import onnx_folder
from ..checkpoints.description import require_agreement
from ..checkpoints.model_folder import ModelFolder, folder_of
from ..system.errors import UserError
from .command_settings import CommandSettings, EvalSettings, ModelPaths, RunSettings
from .fields import Flag, FlagValues, as_path
from .model_options import ModelConfig
from .presets import PRESETS
from .recorded_flags import Inherited, recorded_flags
from .resolve_training import inherit_for_training
from .unknown_flags import unknown_flag_error

SettingsT = TypeVar("SettingsT", bound=CommandSettings)


def resolve(
    settings_class: type[SettingsT], given: Mapping[str, Any], arguments: Sequence[str] = ()
) -> SettingsT:
    """Returns a command's settings. `given` may hold text as it was typed, or Python's values."""
    started = time.time()
    given = read_given(settings_class, given)
    given = _given_by_environment(settings_class, given) | given

    if issubclass(settings_class, RunSettings):
        inherited = inherit_for_training(given)
    elif arguments:  # They name models in place of --model_dir, as in `info A B`.
        inherited = Inherited({}, None)
    else:
        inherited = _inherit_for_other_commands(settings_class, given)
    chosen = inherited.flags | given
    _require_needed_flags(settings_class.flags(), given, chosen)

    return settings_class.build(
        chosen,
        given=given,
        arguments=[as_path(argument) for argument in arguments],
        started=started,
        **_about_the_weights(inherited.weights_folder),
    )


def read_given(settings_class: type[CommandSettings], given: Mapping[str, Any]) -> FlagValues:
    """Converts and checks the given flags, and drops those that the command ignores."""
    flags = settings_class.flags()
    for name in given:
        if name not in flags and name not in settings_class.IGNORED:
            raise unknown_flag_error(name, flags)
    return {name: flags[name].read(value) for name, value in given.items() if name in flags}


def _given_by_environment(settings_class: type[CommandSettings], given: FlagValues) -> FlagValues:
    """Returns --amp for `train` and `eval` if NVIDIA's variable for mixed precision is set."""
    if os.environ.get("TF_ENABLE_AUTO_MIXED_PRECISION") != "1":
        return {}
    if not issubclass(settings_class, RunSettings | EvalSettings):
        return {}
    runs_on_tensorflow = not onnx_folder.is_onnx(ModelPaths.of(given).source)
    return {"amp": True} if runs_on_tensorflow else {}


def _inherit_for_other_commands(
    settings_class: type[CommandSettings], given: FlagValues
) -> Inherited:
    """Returns the flags that any command but `train` takes from the model folder and the preset."""
    if given.get("input") and "eval_split" in given:
        raise UserError("--input and --eval_split each name a text to score. Give one of them.")

    flags = settings_class.flags()
    paths = ModelPaths.of(given)
    loads_a_model = "eval_ckpt_path" in flags and paths.eval_ckpt_path != "random"
    folder = None
    from_folder = {}
    if loads_a_model:
        folder = ModelFolder(paths.source) if paths.source.is_dir() else folder_of(paths.source)
        from_folder = _flags_of_model(folder, flags, given)

    preset = PRESETS.get(given.get("preset", ""))
    if not preset:
        return Inherited(from_folder, folder)
    # The user has named this preset, so its evaluation context counts as given.
    context = vars(preset.evaluation) if settings_class.evaluates(given) else {}
    return Inherited(preset.flags | from_folder | context, folder)


def _flags_of_model(
    folder: ModelFolder, flags: Mapping[str, Flag], given: FlagValues
) -> FlagValues:
    """Returns the values that a trained model's folder has for a command's `flags`."""
    description = folder.description()
    if description is None:
        return {}
    require_agreement(description.model, ModelConfig.among(given), folder.path)
    needs_corpus = "eval_split" in flags and not given.get("input")
    recorded = recorded_flags(description, folder.path, given, needs_corpus=needs_corpus)
    recorded |= vars(description.context)  # The context of evaluation replaces that of training.
    return {
        name: value
        for name, value in recorded.items()
        if name in flags and flags[name].recorded in ("for_every_command", "for_resume_and_eval")
    }


def _require_needed_flags(flags: Mapping[str, Flag], given: FlagValues, chosen: FlagValues) -> None:
    """Refuses a flag such as --cache_size while the flag that it belongs to is off."""
    for name, value in given.items():
        needed = flags[name].needs
        if needed and value and not chosen.get(needed):
            raise UserError(f"--{name} has no effect without --{needed}. Give both, or neither.")


def _about_the_weights(folder: ModelFolder | None) -> dict[str, Any]:
    """Returns the fields of `CommandSettings` that describe the folder of the weights."""
    if folder is None:
        return {}
    fields: dict[str, Any] = {"weights_folder": str(folder.path)}
    description = folder.description()
    if description:
        fields["corpus_record"] = description.corpus_record(folder.path)
        fields["fitted"] = description.fitted
    return fields
