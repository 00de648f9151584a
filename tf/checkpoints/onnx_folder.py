"""A model folder that holds ONNX graphs in place of a checkpoint. `onnx.json` describes them."""

import importlib.util
import zlib
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import read_json, write_json

DESCRIPTION, WEIGHTS, FORMAT_VERSION = "onnx.json", "weights.bin", 1
_FIX = "Copy the whole folder again, or export the model again."


def is_onnx(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file()


def refuse(folder: Path, job: str) -> None:
    """`job`, such as "Training", needs a checkpoint."""
    if is_onnx(folder):
        raise UserError(
            f"{job} needs TensorFlow's checkpoint, and {folder} is an ONNX export."
            " Use the model folder that it was exported from."
        )


def require(*packages: str) -> None:
    if not all(map(importlib.util.find_spec, packages)):
        raise UserError('ONNX needs an extra. Run: pip install "transformer-xl[onnx]"')


def describe(folder: Path, facts: dict[str, Any]) -> None:
    files = [*sorted(folder.glob("*.onnx")), folder / WEIGHTS]
    checksums = {file.name: _checksum(file) for file in files}
    description = {"format_version": FORMAT_VERSION, **facts, "crc32": checksums}
    write_json(folder / DESCRIPTION, description, indent=2)


def summary(folder: Path) -> str:
    kind, size = _read(folder)["weights"], (folder / WEIGHTS).stat().st_size
    return f"ONNX, {size / 1e6:,.1f} MB of weights in {kind}"


def verify(folder: Path) -> None:
    """A runtime would read damaged weights without a word."""
    recorded = _read(folder)["crc32"]
    for name in sorted({WEIGHTS, *recorded}):
        file = folder / name
        if name != file.name or not file.is_file() or _checksum(file) != recorded.get(name):
            raise UserError(f"{file} is missing, or was changed after the export. {_FIX}")


def _read(folder: Path) -> dict[str, Any]:
    fields = {"format_version": int, "weights": str, "crc32": dict}
    return read_json(folder / DESCRIPTION, fields, fix=_FIX, version=FORMAT_VERSION)


def _checksum(path: Path) -> int:
    found = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            found = zlib.crc32(block, found)
    return found
