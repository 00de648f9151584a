"""A model folder that holds ONNX graphs in place of a checkpoint. `onnx.json` describes them."""

import importlib.util
import zlib
from pathlib import Path
from typing import Any

from ..config.model import ModelConfig
from ..errors import UserError
from ..files import read_json, write_json
from ..migrate import VERSIONS

DESCRIPTION, WEIGHTS = "onnx.json", "weights.bin"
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


def describe(folder: Path, config: ModelConfig, facts: dict[str, Any]) -> None:
    checksums = {name: _checksum(folder / name) for name in _files(config)}
    fields = {"format_version": VERSIONS["onnx"], **facts, **_shapes(config), "crc32": checksums}
    write_json(folder / DESCRIPTION, fields, indent=2)


def summary(folder: Path) -> str:
    kind, size = _read(folder)["weights"], (folder / WEIGHTS).stat().st_size
    return f"ONNX, {size / 1e6:,.1f} MB of weights in {kind}"


def verify(folder: Path, config: ModelConfig) -> str:
    """Returns the weights' type. ONNX Runtime would read damaged ones without a word."""
    recorded = _read(folder)
    if any(recorded.get(name) != value for name, value in _shapes(config).items()):
        raise UserError(f"model.json and {DESCRIPTION} in {folder} describe two models. {_FIX}")
    for file in (folder / name for name in _files(config)):
        if not file.is_file() or _checksum(file) != recorded["crc32"].get(file.name):
            raise UserError(f"{file} is missing, or was changed after the export. {_FIX}")
    return str(recorded["weights"])


def _read(folder: Path) -> dict[str, Any]:
    return read_json(folder / DESCRIPTION, {"weights": str, "crc32": dict}, fix=_FIX, format="onnx")


def _shapes(config: ModelConfig) -> dict[str, Any]:
    sizes = {name: getattr(config, name) for name in ("n_layer", "n_head", "d_head", "d_model")}
    return sizes | {"cutoffs": list(config.edges)}


def _files(config: ModelConfig) -> list[str]:
    clusters = (f"cluster_{i}.onnx" for i in range(len(config.cluster_sizes)))
    return ["positions.onnx", "read.onnx", *clusters, WEIGHTS]


def _checksum(path: Path) -> int:
    found = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            found = zlib.crc32(block, found)
    return found
