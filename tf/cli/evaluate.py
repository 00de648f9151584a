"""The `eval` command."""

from ..config.run import EvalSettings
from ..distributed.cluster import placement
from ..inference.evaluation import check_files, evaluate

__all__ = ["check_files", "run"]


def run(settings: EvalSettings, *, after_training: bool = False) -> int:
    """Of several ranks, only the first evaluates."""
    return 0 if placement().rank else evaluate(settings, append=after_training)
