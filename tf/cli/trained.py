"""What the commands that run a trained model on text have in common."""

import dataclasses
import io
import sys
from typing import TYPE_CHECKING

from .. import runtime
from ..config.device import DeviceConfig
from ..config.inference import TextModelConfig
from ..config.model import ContextConfig
from ..config.outputs import ModelPaths
from ..config.run import CommandSettings
from ..console import log

if TYPE_CHECKING:
    from ..inference.text_model import TextModel


@dataclasses.dataclass(frozen=True)
class ModelSettings(CommandSettings):
    paths: ModelPaths
    reading: TextModelConfig
    context: ContextConfig


def load_model(settings: ModelSettings, execution: runtime.Execution | None = None) -> "TextModel":
    runtime.start_tensorflow()
    from ..checkpoints.loading import chosen_path
    from ..inference.text_model import TextModel

    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may have no way to write its text.
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    runtime.pin_gpu()
    chosen = execution or runtime.choose_execution(
        DeviceConfig(**DeviceConfig.among(settings.chosen)), frozen=True
    )
    model = TextModel.load(
        chosen_path(settings.paths),
        settings.reading,
        ContextConfig.among(settings.chosen),
        chosen,
    )
    log.info("Device: %s, %s", runtime.device_name(), chosen.describe(inference=True))
    return model
