"""The flags that name a trained model, and loading that model for `score` and `generate`."""

import io
import sys

from ..config.command_settings import CommandSettings, ModelPaths
from ..config.inference_options import TextModelConfig
from ..config.model_options import ContextConfig
from ..inference.loading import load_text_model
from ..inference.text_model import TextModel
from ..system.console import log


class ModelSettings(CommandSettings):
    paths: ModelPaths
    reading: TextModelConfig
    context: ContextConfig


def load_model(settings: ModelSettings) -> TextModel:
    """Loads the model, and makes standard output able to print any text that it may give."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    model = load_text_model(settings.given)
    log.info("Device: %s", model.backend.description)
    return model
