"""The `share` command."""

import dataclasses
from pathlib import Path

from .. import runtime
from ..checkpoints.folder import candidates
from ..config.fields import Settings, setting
from ..config.outputs import ModelPaths
from ..config.run import CommandSettings
from ..errors import UserError


@dataclasses.dataclass(frozen=True)
class ShareConfig(Settings):
    """Sharing."""

    output: str = setting("", "The new model folder.", path=True)


@dataclasses.dataclass(frozen=True)
class ShareSettings(CommandSettings):
    share: ShareConfig
    paths: ModelPaths


def run(settings: ShareSettings) -> None:
    paths, output = settings.paths, settings.share.output
    if not output:
        raise UserError("Name the new folder with --output.")
    candidates(paths.source)
    runtime.start_tensorflow()
    from ..checkpoints.loading import chosen_path
    from ..convert.average import write_shared

    write_shared(chosen_path(paths), Path(output))
