"""The flags that a command can inherit from a model folder."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints.description import Description
from ..checkpoints.model_folder import ModelFolder
from ..system.errors import UserError
from .corpus_options import DataPaths
from .fields import FlagValues, without

_FLAGS_THAT_DECIDE_CPU_WORKERS = ("execution", "d_model", "n_layer")


class Inherited(NamedTuple):
    """The values for the flags that a command leaves out, and the folder of its weights."""

    flags: FlagValues
    weights_folder: ModelFolder | None


def recorded_flags(
    description: Description, folder: Path, given: FlagValues, *, needs_corpus: bool = True
) -> FlagValues:
    """Returns the flags in a folder's `description`, without those that no longer apply.

    If the command `needs_corpus`, and the recorded corpus is gone, it must name one.
    """
    flags = description.flags(folder)
    if changes_any(given, flags, _FLAGS_THAT_DECIDE_CPU_WORKERS):
        flags = without(flags, ["shares"])

    # The recorded paths of records and of corpus-info.json belong to the recorded corpus.
    recorded_corpus = flags.get("data_dir", "")
    if "data_dir" in given:
        uses_recorded_corpus = _is_same_path(given["data_dir"], recorded_corpus)
    else:
        uses_recorded_corpus = not recorded_corpus or Path(recorded_corpus).exists()
        if needs_corpus and not uses_recorded_corpus:
            raise UserError(
                f"The model's corpus is no longer at {recorded_corpus}. Name it with --data_dir."
            )
    return flags if uses_recorded_corpus else without(flags, DataPaths.flags())


def changes_any(
    given: Mapping[str, Any], recorded: Mapping[str, Any], names: Iterable[str]
) -> bool:
    """Returns whether any of the flags `names` is given with another value than the recorded."""
    return any(name in given and given[name] != recorded.get(name) for name in names)


def _is_same_path(given: str, recorded: str) -> bool:
    return bool(recorded) and os.path.realpath(given) == os.path.realpath(recorded)
