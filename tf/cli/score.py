"""The `score` command: the log-probability of each line, record or file."""

import functools
from collections.abc import Mapping
from typing import Any

from ..config.inference_options import CacheConfig, ScoreConfig
from ..config.model_options import DeviceConfig
from ..config.score_file_options import InputConfig, ScoreFileConfig
from ..inference.fitting import caching_scorer
from ..inference.score_file import score_file
from ..system.errors import UserError
from .model_flags import ModelSettings, load_model

# For each flag, the flags that cannot apply beside it.
_EXCLUDED_BY = {
    "word_rows": (
        *("per_word", "per_token", "entropy"),
        *("end_of_line", "word_table", "document_separator"),
    ),
    "word_table": ("per_word", "per_token", "entropy"),
    "context_field": (
        *("context", "document", "word_rows"),
        *("documents", "group_by", "document_separator"),
    ),
}


class ScoreSettings(ModelSettings):
    files: ScoreFileConfig
    score: ScoreConfig
    input: InputConfig
    cache: CacheConfig
    device: DeviceConfig


def score(settings: ScoreSettings) -> None:
    """Scores --input with the model, which is loaded only once the input has turned out usable."""
    _require_compatible(settings.given)
    make_scorer = functools.partial(caching_scorer, settings) if settings.cache.cache else None
    load = functools.partial(load_model, settings)
    score_file(load, settings.files, settings.input, settings.score, make_scorer)


def _require_compatible(given: Mapping[str, Any]) -> None:
    if given.get("cache") and not given.get("document"):
        raise UserError(
            "--cache remembers the lines before, so it needs --document. Add that flag."
        )
    if given.get("word_rows") and given.get("documents") not in (None, "files"):
        raise UserError(
            f"--documents={given['documents']} does not go with --word_rows. Divide the rows into"
            " texts with --group_by."
        )
    if given.get("word_rows") and given.get("group_by") and given.get("document"):
        raise UserError("--group_by scores each text of --word_rows alone. Leave --document out.")
    for flag, excluded in _EXCLUDED_BY.items():
        for other in excluded:
            if given.get(flag) and given.get(other):
                raise UserError(f"--{other} does not go with --{flag}. Leave one of them out.")
