"""Where a command finds its model and leaves its report."""

import dataclasses
from pathlib import Path

from .fields import Settings, setting


@dataclasses.dataclass(frozen=True)
class ModelPaths(Settings):
    """Model files."""

    KEPT = "never"
    model_dir: str = setting("LM-TFM", "A run's folder: checkpoints, settings, tokens.", path=True)
    eval_ckpt_path: str | None = setting(
        None,
        "A checkpoint to use instead of the one that --model_dir stands for. `newest` and `best`"
        " (at validation) choose within that folder, and `random` is fresh weights.",
        path=True,
    )

    @property
    def source(self) -> Path:
        """The folder or the checkpoint to look in."""
        return Path(self.model_dir if self.which else self.eval_ckpt_path or self.model_dir)

    @property
    def which(self) -> str:
        """The choice within a folder, if one was made."""
        return self.eval_ckpt_path if self.eval_ckpt_path in ("best", "newest") else ""


@dataclasses.dataclass(frozen=True)
class ReportConfig(Settings):
    """Reports."""

    raport_file: str = setting("summary.json", "The report, in dllogger's format.", path=True)
    target_perplexity: float | None = setting(
        None, "Exit with status 3 if the last perplexity is above this.", above=0
    )
    target_throughput: float | None = setting(
        None, "Exit with status 3 if the mean tokens a second are below this.", above=0
    )
    profile: bool = setting(
        False, "Trace a few steps into MODEL_DIR/plugins for TensorBoard.", kept="never"
    )
