"""One name-based TensorFlow checkpoint, with the original's variable names: read it, write it."""

import errno
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ..compat.model_formats import CHECKPOINT_FORMAT
from ..config.model_options import ModelConfig
from ..lamb import ALGORITHMS
from ..nn.initialization import WeightSource
from ..nn.weight_specs import SCOPE, WeightSpec
from ..nn.weights import Weights
from ..system.errors import UserError
from . import architecture

_VERSION_KEY, MODEL_KEY = "run/format_version", "run/model"
_UNREADABLE = (tf.errors.OpError, ValueError, RuntimeError, IndexError)


class DamagedCheckpoint(UserError):
    def __init__(self, prefix: Path) -> None:
        super().__init__(
            f"{prefix} is damaged: a file is missing, cut short or fails its checksum."
            " Restore it from a copy, or use another checkpoint."
        )


class Checkpoint:
    """A checkpoint open for reading. Each tensor's checksum is verified as it is read."""

    def __init__(self, prefix: Path) -> None:
        self.prefix, folder = prefix, prefix.parent
        if set(str(folder)) & set("*?[\\"):  # TensorFlow would take the name for a pattern.
            self._scratch = tempfile.TemporaryDirectory()
            folder = Path(self._scratch.name, "link")
            folder.symlink_to(prefix.parent.resolve())
        try:
            self._reader = tf.train.load_checkpoint(str(folder / prefix.name))
            self.shapes = {k: tuple(v) for k, v in self._reader.get_variable_to_shape_map().items()}
        except _UNREADABLE:
            raise DamagedCheckpoint(prefix) from None
        CHECKPOINT_FORMAT.refuse_if_newer(self.number(_VERSION_KEY, 0), prefix)

    def __getitem__(self, key: str) -> np.ndarray:
        try:
            return np.asarray(self._reader.get_tensor(key))
        except _UNREADABLE:
            raise DamagedCheckpoint(self.prefix) from None

    def verify(self) -> None:
        for key in self.shapes:
            self[key]

    def number(self, key: str, default: Any) -> Any:
        return self[key].item() if key in self.shapes else default

    @property
    def step(self) -> int:
        return int(self.number("global_step", 0))

    def has_slot(self, slot: str) -> bool:
        return f"{SCOPE}r_w_bias{slot}" in self.shapes

    def architecture(self) -> ModelConfig:
        if MODEL_KEY in self.shapes:
            return ModelConfig(**json.loads(self[MODEL_KEY].item()))
        slots = tuple(f"/{slot}" for rule in ALGORITHMS.values() for slot in rule.slot_names)
        shapes = {
            key.removeprefix(SCOPE): shape
            for key, shape in self.shapes.items()
            if key.startswith(SCOPE) and not key.endswith(slots)
        }
        if (config := architecture.from_shapes(shapes)) is None:
            raise UserError(
                f"{self.prefix} does not hold a Transformer-XL under the names `{SCOPE}...`."
                " For a Hugging Face model, use the `import` command."
            )
        return config

    def source(self, slot: str = "") -> WeightSource:
        """The weights, or one of their optimizer slots."""
        return lambda name, spec: self[SCOPE + name + slot]


def is_ours(prefix: Path) -> bool:
    """False for a checkpoint that another program wrote, or that does not open."""
    try:
        return _VERSION_KEY in Checkpoint(prefix).shapes
    except UserError:
        return False


def write(prefix: Path, groups: Mapping[str, Weights], others: Mapping[str, Any]) -> None:
    """Writes `groups`, by slot suffix, and `others`, by key. This alone is not atomic."""
    model = json.dumps(vars(groups[""].config))  # So that a checkpoint is understood by itself.
    others = {**others, _VERSION_KEY: CHECKPOINT_FORMAT.version, MODEL_KEY: model}
    rows = [(key, "", value) for key, value in others.items()]
    for slot, weights in groups.items():
        for name, spec in weights.specs.items():
            # As slices, which every reader joins, so that no table is copied to be saved.
            slices = zip(_slices(spec), weights.shards(name), strict=True)
            rows += [(SCOPE + name + slot, where, part) for where, part in slices]
    keys, slice_specs, values = zip(*rows, strict=True)
    try:
        with tf.device("CPU"):
            tensors = [tf.convert_to_tensor(value) for value in values]
            tf.raw_ops.SaveV2(
                prefix=str(prefix), tensor_names=keys, shape_and_slices=slice_specs, tensors=tensors
            )
    except tf.errors.OpError as error:
        named = (code for code in errno.errorcode if os.strerror(code) in error.message)
        code = max(named, key=lambda code: len(os.strerror(code)), default=errno.EIO)
        raise OSError(code, os.strerror(code), str(prefix)) from None


def _slices(spec: WeightSpec) -> list[str]:
    if len(spec.shard_rows) < 2:
        return [""]
    shape, starts = " ".join(map(str, spec.shape)), np.cumsum([0, *spec.shard_rows[:-1]])
    extents = [f"{start},{size}" for start, size in zip(starts, spec.shard_rows, strict=True)]
    return [f"{shape} {extent}:-" for extent in extents]
