"""The `import` command."""

import dataclasses

from ..config.inference import ImportConfig
from ..config.run import CommandSettings
from ..errors import UserError


@dataclasses.dataclass(frozen=True)
class ImportSettings(CommandSettings):
    source: ImportConfig


def run(settings: ImportSettings) -> None:
    config = settings.source
    if len(settings.arguments) != 1 or not config.model_dir:
        raise UserError(
            "Name one Hugging Face model, by its id or its folder, and a new folder:"
            " import transfo-xl/transfo-xl-wt103 --model_dir=wt103."
        )
    from ..convert.huggingface import import_model

    import_model(settings.arguments[0], config)
