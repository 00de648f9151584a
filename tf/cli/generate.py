"""The `generate` command."""

import dataclasses

from ..config.device import DeviceConfig
from ..config.inference import GenerateConfig, PromptConfig, SamplingConfig
from ..config.score_files import InputConfig
from ..inference.prompting import continue_prompts
from .trained import ModelSettings, load_model


@dataclasses.dataclass(frozen=True)
class GenerateSettings(ModelSettings):
    prompt: PromptConfig
    generate: GenerateConfig
    sampling: SamplingConfig
    input: InputConfig
    device: DeviceConfig


def run(settings: GenerateSettings) -> None:
    continue_prompts(
        lambda: load_model(settings),
        settings.prompt,
        settings.input,
        settings.generate,
        settings.sampling,
    )
