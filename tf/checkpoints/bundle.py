"""Reads and writes one name-based TensorFlow checkpoint, with NVIDIA's variable names.

A checkpoint is two files, PREFIX.index and PREFIX.data-00000-of-00001. Its keys are:

    transformer/NAME       a weight
    transformer/NAME/SLOT  one of the optimizer's moments for that weight
    global_step            the number of steps that were taken
    run/...                our additions: the architecture, and what training/state.py stores
"""

import errno
import json
import math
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

STEP_KEY = "global_step"
VERSION_KEY = "run/format_version"
MODEL_KEY = "run/model"
BEST_STEP_KEY = "run/best_step"
BEST_LOSS_KEY = "run/best_loss"
MICRO_BATCHES_READ_KEY = "run/position"
MICRO_BATCH_SIZE_KEY = "run/streams"
TGT_LEN_KEY = "run/tgt_len"

_READ_ERRORS = (tf.errors.OpError, ValueError, RuntimeError, IndexError)
_GLOB_CHARACTERS = set("*?[\\")
_RAREST_FRACTION = 0.1


class DamagedCheckpoint(UserError):
    def __init__(self, prefix: Path) -> None:
        super().__init__(
            f"{prefix} is damaged: a file is missing, cut short or fails its checksum."
            " Restore it from a copy, or use another checkpoint."
        )


class Checkpoint:
    """A checkpoint that is open for reading. Each tensor's checksum is verified as it is read."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        try:
            # Unlike tf.train.load_checkpoint, this opens paths that are not ASCII on Windows.
            self._reader = tf.compat.v1.train.NewCheckpointReader(str(self._path_for_tensorflow()))
            shapes = self._reader.get_variable_to_shape_map()
        except _READ_ERRORS:
            raise DamagedCheckpoint(prefix) from None
        self.shapes = {key: tuple(shape) for key, shape in shapes.items()}
        CHECKPOINT_FORMAT.refuse_if_newer(self.number(VERSION_KEY, 0), prefix)

    def _path_for_tensorflow(self) -> Path:
        """Returns a path to the checkpoint that TensorFlow does not take for a glob pattern."""
        folder = self.prefix.parent
        # On Windows, TensorFlow matches only * and ?, which no name there can contain.
        if os.name == "nt" or _GLOB_CHARACTERS.isdisjoint(str(folder)):
            return self.prefix
        self._link_folder = tempfile.TemporaryDirectory()  # It lasts as long as this object.
        link = Path(self._link_folder.name, "link")
        link.symlink_to(folder.resolve())
        return link / self.prefix.name

    def close(self) -> None:
        """Closes the files, so that they can be moved or deleted on any system."""
        del self._reader

    def __getitem__(self, key: str) -> np.ndarray:
        try:
            return np.asarray(self._reader.get_tensor(key))
        except _READ_ERRORS:
            raise DamagedCheckpoint(self.prefix) from None

    def verify(self) -> None:
        """Reads every tensor, and so raises DamagedCheckpoint if any is damaged."""
        for key in self.shapes:
            self[key]

    def number(self, key: str, default: Any) -> Any:
        """Returns a scalar as a Python number, or `default` if the checkpoint lacks it."""
        return self[key].item() if key in self.shapes else default

    @property
    def step(self) -> int:
        return int(self.number(STEP_KEY, 0))

    @property
    def best_step(self) -> int:
        """The step of the run's best validation so far, or 0 if it has had none."""
        return int(self.number(BEST_STEP_KEY, 0))

    @property
    def best_loss(self) -> float:
        return float(self.number(BEST_LOSS_KEY, math.inf))

    @property
    def has_run_state(self) -> bool:
        """False for NVIDIA's checkpoints, and for imported, shared and averaged ones."""
        return MICRO_BATCHES_READ_KEY in self.shapes

    @property
    def tokens_read(self) -> int:
        """The number of tokens that training has read, or 0 if that is not known."""
        factors = (MICRO_BATCHES_READ_KEY, MICRO_BATCH_SIZE_KEY, TGT_LEN_KEY)
        return math.prod(int(self.number(key, 0)) for key in factors)

    def has_slot(self, slot: str) -> bool:
        """Returns whether the checkpoint has the moments with a suffix such as "/LAMB"."""
        return f"{SCOPE}r_w_bias{slot}" in self.shapes  # Every model has this weight.

    def architecture(self) -> ModelConfig:
        """Returns the architecture that the checkpoint states, or else that of its shapes."""
        if MODEL_KEY in self.shapes:
            return ModelConfig(**json.loads(self[MODEL_KEY].item()))
        algorithms = ALGORITHMS.values()
        slots = tuple(f"/{name}" for algorithm in algorithms for name in algorithm.slot_names)
        weight_shapes = {
            key.removeprefix(SCOPE): shape
            for key, shape in self.shapes.items()
            if key.startswith(SCOPE) and not key.endswith(slots)
        }
        config = architecture.from_shapes(weight_shapes)
        if config is None:
            raise UserError(
                f"{self.prefix} does not hold a Transformer-XL under the names `{SCOPE}...`."
                " For a Hugging Face model, use the `import` command."
            )
        return config

    def source(self, slot: str = "") -> WeightSource:
        """Returns a function that reads a weight or, with a `slot` such as "/LAMB", its moment.

        If the model's vocabulary has grown since the checkpoint, the new tokens get rows too.
        """

        def read(name: str, spec: WeightSpec) -> np.ndarray:
            stored = self[SCOPE + name + slot]
            if stored.shape == spec.shape:
                return stored
            return self._with_new_tokens(stored, spec.shape[0] - len(stored))

        return read

    def _with_new_tokens(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Appends `count` copies of the mean of the rarest tokens' rows.

        A new token's logit is then the mean of theirs in every context, so it starts as a rare
        token. Zeros or random rows could take most of the probability from the old tokens.
        """
        rarest = max(1, round(_RAREST_FRACTION * self.architecture().cluster_sizes[-1]))
        new_row = rows[-rarest:].mean(axis=0, keepdims=True)
        return np.concatenate([rows, np.repeat(new_row, count, axis=0)])


def is_ours(prefix: Path) -> bool:
    """Returns False for a checkpoint that another program wrote, or that does not open."""
    try:
        return VERSION_KEY in Checkpoint(prefix).shapes
    except UserError:
        return False


def write(prefix: Path, groups: Mapping[str, Weights], others: Mapping[str, Any]) -> None:
    """Writes a checkpoint. This is not atomic, but `ModelFolder.add` makes it so.

    `groups` has the weights under "", and each of their moments under its suffix, such as "/LAMB".
    `others` has any further tensors, by key.
    """
    # With its architecture, a checkpoint can be used even without its folder.
    model = json.dumps(vars(groups[""].config))
    others = {**others, VERSION_KEY: CHECKPOINT_FORMAT.version, MODEL_KEY: model}
    entries = [(key, "", value) for key, value in others.items()]
    for slot, weights in groups.items():
        for name, spec in weights.specs.items():
            # Every reader joins the slices of a tensor. Joining them here would cost a copy.
            for slice_spec, shard in zip(_slice_specs(spec), weights.shards(name), strict=True):
                entries.append((SCOPE + name + slot, slice_spec, shard))

    keys, slice_specs, values = zip(*entries, strict=True)
    try:
        with tf.device("CPU"):
            tensors = [tf.convert_to_tensor(value) for value in values]
            tf.raw_ops.SaveV2(
                prefix=str(prefix), tensor_names=keys, shape_and_slices=slice_specs, tensors=tensors
            )
    except tf.errors.OpError as error:
        raise _as_os_error(error, prefix) from None


def _slice_specs(spec: WeightSpec) -> list[str]:
    """Returns SaveV2's description of each shard, such as "1000 64 200,800:-" for rows 200 on."""
    if len(spec.shard_rows) < 2:
        return [""]
    whole_shape = " ".join(map(str, spec.shape))
    starts = np.cumsum([0, *spec.shard_rows[:-1]])
    shards = zip(starts, spec.shard_rows, strict=True)
    return [f"{whole_shape} {start},{rows}:-" for start, rows in shards]


def _as_os_error(error: tf.errors.OpError, path: Path) -> OSError:
    """Recovers the system's error, such as a full disk, which TensorFlow gives only as text."""
    mentioned = [code for code in errno.errorcode if os.strerror(code) in error.message]
    code = max(mentioned, key=lambda code: len(os.strerror(code)), default=errno.EIO)
    return OSError(code, os.strerror(code), str(path))
