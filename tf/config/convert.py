"""The settings of the commands that make a new folder of a model."""

import dataclasses

from ..errors import UserError
from .fields import Settings, setting


@dataclasses.dataclass(frozen=True)
class ImportConfig(Settings):
    """Import."""

    KEPT = "never"

    model_dir: str = setting("", "The new model folder.", path=True)
    revision: str | None = setting(None, "The branch or commit on the hub, if not main.")


@dataclasses.dataclass(frozen=True)
class ExportConfig(Settings):
    """Export."""

    KEPT = "never"

    export_dir: str = setting("", "The new folder.", path=True)
    format: str = setting("saved_model", "What to write.", choices=("saved_model", "onnx"))
    int8: bool = setting(False, "With --format=onnx, keep the matrices and tables in 8 bits.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.int8 and self.format != "onnx":
            raise UserError("A SavedModel has no 8-bit form. Add --format=onnx, or drop --int8.")


@dataclasses.dataclass(frozen=True)
class ShareConfig(Settings):
    """Sharing."""

    KEPT = "never"

    output: str = setting("", "The new model folder.", path=True)
    data_dir: str = setting(
        "", "The model's corpus, to fit the cache on, or if it holds no vocabulary.", path=True
    )


@dataclasses.dataclass(frozen=True)
class AverageConfig(Settings):
    """Averaging."""

    KEPT = "never"

    model_dir: str = setting(
        "LM-TFM", "Without CHECKPOINTs, average those in this folder.", path=True
    )
    last: int | None = setting(None, "Take only this many of its newest.", minimum=1)
    output: str | None = setting(
        None, "The new model folder; MODEL_DIR/average if unset.", path=True
    )
