"""What the commands that run a trained model on text have in common."""

import io
import sys

from ..config.inference import TextModelConfig
from ..config.model import ContextConfig
from ..config.run import CommandSettings, ModelPaths
from ..console import log
from ..inference.loading import load_text_model
from ..inference.text_model import TextModel


class ModelSettings(CommandSettings):
    paths: ModelPaths
    reading: TextModelConfig
    context: ContextConfig


def load_model(settings: ModelSettings) -> TextModel:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may have no way to write its text.
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    model = load_text_model(settings.chosen)
    log.info("Device: %s", model.runtime.description)
    return model
