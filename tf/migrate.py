"""Files of earlier releases are mended here, in memory, and nothing else looks at a version."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import UserError

Fields = dict[str, Any]
VERSIONS = {"model": 3, "history": 2, "checkpoint": 2, "export": 1, "onnx": 1}
VERSIONS |= {"manifest": 3, "vocabulary": 2, "default": 1, "index": 1}


def require_known(format: str, version: int, path: Path) -> None:
    if version > VERSIONS[format]:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to"
            f" {VERSIONS[format]}. Upgrade transformer-xl."
        )


def current(format: str, fields: Fields, path: Path, fix: str) -> Fields:
    """The `fields` of the file at `path`, as this release would have written them."""
    version = fields.get("format_version", fields.get("version"))
    if type(version) is not int or version < 1:
        raise UserError(f"{path} states no format version. {fix}")
    require_known(format, version, path)
    try:
        for old in range(version, VERSIONS[format]):
            if step := _STEPS.get((format, old)):
                fields = step(fields, path.parent)
    except (KeyError, TypeError, AttributeError, ValueError):
        raise UserError(f"{path} is damaged. {fix}") from None
    return fields


def _model_1(fields: Fields, folder: Path) -> Fields:
    """It recorded neither its corpus nor --keep_checkpoints, and no checkpoint may be lost."""
    kept = max(3, len(list(folder.glob("model.ckpt-*.index"))))
    training = fields["training"] and {"keep_checkpoints": kept} | fields["training"]
    return fields | {"training": training, "places": {}, "corpus": {}, "written_by": "1.0.0"}


def _model_2(fields: Fields, folder: Path) -> Fields:
    """The evaluation context had no flags."""
    flags, context = fields["training"], fields["context"]
    if any(flags.get(name, value) != value for name, value in context.items()):
        flags |= {f"eval_{name}": value for name, value in context.items()}
    return fields


# What turns each version into the next. A version that only adds to the one before needs nothing.
_STEPS: dict[tuple[str, int], Callable[[Fields, Path], Fields]] = {
    ("model", 1): _model_1,
    ("model", 2): _model_2,
}
