"""A model folder that holds ONNX graphs in place of a checkpoint. `onnx.json` describes them."""

import importlib.util
import zlib
from pathlib import Path
from typing import Any

from ..compat.model_formats import ONNX_FORMAT
from ..config.model_options import ModelConfig
from ..system.errors import UserError
from ..system.files import write_json

DESCRIPTION, WEIGHTS = "onnx.json", "weights.bin"
_SIZES = ("n_layer", "n_head", "d_head", "d_model", "ids_before")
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
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if missing:
        raise UserError(f"ONNX needs {' and '.join(missing)}. Run: pip install {' '.join(missing)}")


def describe(folder: Path, config: ModelConfig, facts: dict[str, Any], *, int8: bool) -> None:
    files = [*sorted(folder.glob("*.onnx")), folder / WEIGHTS]
    facts = {"format_version": ONNX_FORMAT.version, **facts, **_shapes(config)}
    facts["weights"] = "int8" if int8 else "float32"
    facts["crc32"] = {file.name: _checksum(file) for file in files}
    write_json(folder / DESCRIPTION, facts, indent=2)


def verify(folder: Path, config: ModelConfig) -> str:
    """Returns a line on the weights. ONNX Runtime would read damaged ones without a word."""
    fields = {"weights": str, "crc32": dict}
    facts = ONNX_FORMAT.read(folder / DESCRIPTION, fields, fix=_FIX)
    if facts | _shapes(config) != facts:
        raise UserError(f"model.json and {DESCRIPTION} in {folder} describe two models. {_FIX}")
    for name, checksum in facts["crc32"].items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            raise UserError(f"{folder / name} is missing, or was changed after the export. {_FIX}")
    megabytes = (folder / WEIGHTS).stat().st_size / 1e6
    return f"ONNX, {megabytes:,.1f} MB of weights in {facts['weights']}"


def _shapes(config: ModelConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in _SIZES} | {
        "cutoffs": list(config.cluster_edges)
    }


def _checksum(path: Path) -> int:
    found = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            found = zlib.crc32(block, found)
    return found
