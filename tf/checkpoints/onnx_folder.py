"""A model folder that holds ONNX graphs in place of a checkpoint, and the onnx.json in it."""

import importlib.util
import zlib
from pathlib import Path
from typing import Any

from ..compat.model_formats import ONNX_FORMAT
from ..config.model_options import ModelConfig
from ..system.errors import UserError
from ..system.files import write_json

DESCRIPTION = "onnx.json"
WEIGHTS = "weights.bin"

_HOW_TO_RESTORE = "Copy the whole folder again, or export the model again."
_BLOCK_BYTES = 2**20


def is_onnx(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file()


def refuse(folder: Path, job: str) -> None:
    """Refuses an ONNX export for a `job` that needs a checkpoint, such as "Training"."""
    if is_onnx(folder):
        raise UserError(
            f"{job} needs TensorFlow's checkpoint, and {folder} is an ONNX export."
            " Use the model folder that it was exported from."
        )


def require(*packages: str) -> None:
    """Raises a UserError unless these optional packages are installed."""
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if missing:
        raise UserError(f"ONNX needs {' and '.join(missing)}. Run: pip install {' '.join(missing)}")


def describe(folder: Path, config: ModelConfig, facts: dict[str, Any], *, int8: bool) -> None:
    """Writes onnx.json: the `facts`, the graphs' shapes, and each file's size and checksum."""
    files = [*sorted(folder.glob("*.onnx")), folder / WEIGHTS]
    description = {
        "format_version": ONNX_FORMAT.version,
        **facts,
        **_shapes(config),
        "weights": "int8" if int8 else "float32",
        "bytes": {file.name: file.stat().st_size for file in files},
        "crc32": {file.name: _crc32(file) for file in files},
    }
    write_json(folder / DESCRIPTION, description, indent=2)


def verify(folder: Path, config: ModelConfig) -> str:
    """Checks that the graphs are intact and fit `config`. Returns a phrase about their weights.

    ONNX Runtime would compute with damaged weights and report no error.
    """
    required_fields = {"weights": str, "crc32": dict}
    description = ONNX_FORMAT.read(folder / DESCRIPTION, required_fields, fix=_HOW_TO_RESTORE)
    if any(description.get(name) != value for name, value in _shapes(config).items()):
        raise UserError(
            f"model.json and {DESCRIPTION} in {folder} describe two different models."
            f" {_HOW_TO_RESTORE}"
        )
    for name, checksum in description["crc32"].items():
        file = folder / name
        if not file.is_file() or _crc32(file) != checksum:
            raise UserError(
                f"{file} is missing, or was changed after the export. {_HOW_TO_RESTORE}"
            )
    megabytes = (folder / WEIGHTS).stat().st_size / 1e6
    return f"ONNX, {megabytes:,.1f} MB of weights in {description['weights']}"


def _shapes(config: ModelConfig) -> dict[str, Any]:
    return {
        "n_layer": config.n_layer,
        "n_head": config.n_head,
        "d_head": config.d_head,
        "d_model": config.d_model,
        "ids_before": config.ids_before,
        "cutoffs": list(config.cluster_edges),
    }


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(_BLOCK_BYTES), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum
