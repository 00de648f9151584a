"""Variables by checkpoint name: the model's, and anything of the same shape, such as gradients."""

import copy
import dataclasses
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..config.model_options import InitConfig, ModelConfig
from .specs import Spec, layer_specs, shared_specs, specs

Source = Callable[[str, Spec], np.ndarray]
_STREAM_LENGTH = 2**24  # A larger variable is drawn in blocks, on all cores.


class LayerWeights(NamedTuple):
    """In the order of `layer_specs`, and then the attention's biases."""

    qkv: tf.Tensor  # [D, 3·N·H]
    position: tf.Tensor  # [D, N·H]
    output: tf.Tensor  # [N·H, D]
    attention_gamma: tf.Tensor
    attention_beta: tf.Tensor
    expand: tf.Tensor  # [D, d_inner]
    expand_bias: tf.Tensor
    contract: tf.Tensor  # [d_inner, D]
    contract_bias: tf.Tensor
    output_gamma: tf.Tensor
    output_beta: tf.Tensor
    content_bias: tf.Tensor  # [N, H]
    position_bias: tf.Tensor  # [N, H]


class Weights:
    """`weights[name]` is the list of a checkpoint variable's parts. Most have just one.

    The layers' weights of one name are held as a stack, so that the optimizer needs few kernels.
    `held` has the variables, with those stacks under the names in `stacked`, such as
    `ff/layer_1/kernel`. They have the type `dtype`, but for those that stay in float32.
    """

    def __init__(self, config: ModelConfig, source: Source, dtype: str = "float32") -> None:
        self.config, self.dtype = config, dtype
        self.specs, self.stacked = specs(config), layer_specs(config)
        self.held_specs = shared_specs(config) | self.stacked
        self.held = {name: self._variables(name, source) for name in self.held_specs}

    def __getitem__(self, name: str) -> list[Any]:
        if name in self.held:
            return self.held[name]
        layer, name = name.removeprefix("layer_").split("/", 1)
        return [stack[int(layer)] for stack in self.held[name]]

    @property
    def parts(self) -> list[tf.Variable]:
        return [part for parts in self.held.values() for part in parts]

    def whole(self, name: str) -> np.ndarray:
        """The variable as a checkpoint holds it."""
        return np.concatenate([np.asarray(tf.convert_to_tensor(part)) for part in self[name]])

    def assign(self, source: Source) -> None:
        for name, parts in self.held.items():
            for part, value in zip(parts, self._values(name, source), strict=True):
                part.assign(tf.cast(value, part.dtype))

    def layer_variables(self) -> LayerWeights:
        """Each is a stack over the layers, but for biases that all layers share."""
        return LayerWeights(*(self.held[n][0] for n in (*self.stacked, "r_w_bias", "r_r_bias")))

    def layers(self) -> list[LayerWeights]:
        """Views of the stacks: outside XLA, nothing is copied."""
        *stacks, u, v = self.layer_variables()
        # Each layer reads a shared bias for itself, or a tape would give each the whole sum.
        each = range(self.config.n_layer)
        biases = (
            tf.unstack(b) if self.config.untie_r else [b.value() for _ in each] for b in (u, v)
        )
        return [LayerWeights(*own) for own in zip(*map(tf.unstack, stacks), *biases, strict=True)]

    def without_ngrams(self) -> "Weights":
        """The same variables, less the table whose gradient is never held whole."""
        other = copy.copy(self)
        other.config = dataclasses.replace(self.config, ngram_rows=0)
        other.specs, other.held_specs = (
            specs(other.config),
            shared_specs(other.config) | self.stacked,
        )
        other.held = {name: self.held[name] for name in other.held_specs}
        return other

    def with_variables(self, held: dict[str, list[tf.Variable]]) -> "Weights":
        other = copy.copy(self)
        other.held = held
        return other

    def as_type(self, dtype: str) -> "Weights":
        """These weights in `dtype`. `follow` brings those up to date."""
        if dtype == self.dtype:
            return self
        other = self.with_variables(dict(self.held))
        other.dtype = dtype
        for name in (name for name, spec in self.held_specs.items() if not spec.float32):
            other.held[name] = [tf.Variable(tf.cast(part, dtype)) for part in self.held[name]]
        return other

    def follow(self, leader: "Weights") -> None:
        for own, theirs in zip(self.parts, leader.parts, strict=True):
            if own is not theirs:
                own.assign(tf.cast(theirs, own.dtype), read_value=False)

    def _variables(self, name: str, source: Source) -> list[tf.Variable]:
        spec = self.held_specs[name]
        dtype = "float32" if spec.float32 else self.dtype
        if source is zeros:  # Made on the device, which is sooner.
            layers = (self.config.n_layer,) * (name in self.stacked)
            parts = _split(zeros(name, spec), spec)
            return [tf.Variable(tf.zeros(layers + part.shape, dtype)) for part in parts]
        return [tf.Variable(tf.cast(value, dtype)) for value in self._values(name, source)]

    def _values(self, name: str, source: Source) -> list[np.ndarray]:
        spec = self.held_specs[name]
        if name not in self.stacked:
            return _split(source(name, spec), spec)
        names = (f"layer_{i}/{name}" for i in range(self.config.n_layer))
        by_layer = [_split(source(name, spec), spec) for name in names]
        return [np.stack(part) for part in zip(*by_layer, strict=True)]


def zeros(name: str, spec: Spec) -> np.ndarray:
    return np.zeros(spec.shape, np.float32)


def initial_values(config: InitConfig) -> Source:
    """Each variable has its own random streams, so it does not depend on which others exist."""

    def fill(block: np.ndarray, random: np.random.Generator, init: str) -> None:
        if init == "random" and config.init == "uniform":
            block[:] = (2 * random.random(block.size, np.float32) - 1) * config.init_range
        else:
            random.standard_normal(out=block, dtype=np.float32)
            block *= config.proj_init_std if init == "projection" else config.init_std

    def draw(name: str, spec: Spec) -> np.ndarray:
        if spec.init in ("zeros", "ones"):
            return np.full(spec.shape, spec.init == "ones", np.float32)
        values = np.empty(spec.shape, np.float32)
        blocks = np.split(values.reshape(-1), range(_STREAM_LENGTH, values.size, _STREAM_LENGTH))
        first = np.random.default_rng([config.seed, *name.encode()])
        streams = [first, *first.spawn(len(blocks) - 1)]
        with ThreadPoolExecutor() as pool:
            list(pool.map(fill, blocks, streams, itertools.repeat(spec.init)))
        return values

    return draw


def _split(value: np.ndarray, spec: Spec) -> list[np.ndarray]:
    return np.split(value.astype(np.float32, copy=False), np.cumsum(spec.parts[:-1], dtype=int))
