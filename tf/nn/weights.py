"""Variables in the shape of a model: its weights, their gradients, or an optimizer's moments."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..config.model_options import ModelConfig
from .initialization import WeightSource, zeros
from .weight_specs import (
    NGRAM_EMBEDDINGS,
    WeightSpec,
    layer_specs,
    specs_outside_layers,
    weight_specs,
)


class LayerWeights(NamedTuple):
    """The weights of one layer: those of `layer_specs`, in order, then the attention's biases."""

    qkv_kernel: tf.Tensor  # [D, 3·N·H]: the paper's W_q, W_k,E and W_v, side by side
    position_kernel: tf.Tensor  # [D, N·H]: the paper's W_k,R
    output_kernel: tf.Tensor  # [N·H, D]
    attention_gamma: tf.Tensor  # [D]
    attention_beta: tf.Tensor  # [D]
    inner_kernel: tf.Tensor  # [D, d_inner]
    inner_bias: tf.Tensor  # [d_inner]
    outer_kernel: tf.Tensor  # [d_inner, D]
    outer_bias: tf.Tensor  # [D]
    feed_forward_gamma: tf.Tensor  # [D]
    feed_forward_beta: tf.Tensor  # [D]
    content_bias: tf.Tensor  # [N, H]: the paper's u, and `r_w_bias` in a checkpoint
    position_bias: tf.Tensor  # [N, H]: the paper's v, and `r_r_bias` in a checkpoint


class Weights:
    """Holds a value for every weight of a model, in the layout that is fastest to train.

    That layout differs from a checkpoint's in two ways:

    - An embedding matrix is a list of shards. Every other weight is a list of one variable.
    - The layers' weights of one name are stacked, so the optimizer needs few kernels. For example,
      `variables["ff/layer_1/kernel"]` holds `layer_0/ff/layer_1/kernel`, `layer_1/ff/...` and so
      on.

    `variables` and `variable_specs` use this layout. `specs`, `shards` and `to_numpy` use a
    checkpoint's names.
    """

    def __init__(
        self,
        config: ModelConfig,
        source: WeightSource,
        dtype: str = "float32",
        *,
        with_ngrams: bool = True,
    ) -> None:
        self.config = config
        self.dtype = dtype
        self._stacked_specs = layer_specs(config)
        self.specs = weight_specs(config)
        self.variable_specs = specs_outside_layers(config) | self._stacked_specs
        if not with_ngrams:
            self._forget_ngram_specs()
        self.variables = {name: self._create(name, source) for name in self.variable_specs}

    def is_stacked(self, name: str) -> bool:
        """Says whether `variables[name]` has a first axis for the layer."""
        return name in self._stacked_specs

    def flat(self) -> list[tf.Variable]:
        """Returns all variables, in an order that is the same for any weights of this model."""
        return [variable for shards in self.variables.values() for variable in shards]

    def shards(self, name: str) -> list[Any]:
        """Returns the shards of the weight that a checkpoint calls `name`."""
        if name in self.variables:
            return self.variables[name]
        layer, name_in_layer = name.removeprefix("layer_").split("/", 1)
        return [stack[int(layer)] for stack in self.variables[name_in_layer]]

    def to_numpy(self, name: str) -> np.ndarray:
        """Returns the weight `name` as a checkpoint holds it."""
        shards = [np.asarray(tf.convert_to_tensor(shard)) for shard in self.shards(name)]
        return np.concatenate(shards)

    def assign(self, source: WeightSource) -> None:
        for name, shards in self.variables.items():
            for variable, value in zip(shards, self._read(name, source), strict=True):
                variable.assign(tf.cast(value, variable.dtype))

    def stacked_layers(self) -> LayerWeights:
        """Returns the layers' variables as stacks. Biases that all layers share are not stacked."""
        names = [*self._stacked_specs, "r_w_bias", "r_r_bias"]
        return LayerWeights(*(self.variables[name][0] for name in names))

    def layers(self) -> list[LayerWeights]:
        """Returns each layer's weights. Outside XLA they are views, so nothing is copied."""
        *stacks, content_bias, position_bias = self.stacked_layers()
        by_weight = [tf.unstack(stack) for stack in stacks]
        for bias in (content_bias, position_bias):
            if self.config.untie_r:
                by_weight.append(tf.unstack(bias))
            else:
                # Each layer reads the shared bias for itself. Given the same tensor, a tape would
                # return the sum over all layers as the gradient for each of them.
                by_weight.append([bias.value() for _ in range(self.config.n_layer)])
        return [LayerWeights(*weights) for weights in zip(*by_weight, strict=True)]

    def without_ngrams(self) -> "Weights":
        """Returns the same variables without the n-gram embeddings, whose gradient is sparse."""
        view = copy.copy(self)
        view._forget_ngram_specs()
        view.variables = {name: self.variables[name] for name in view.variable_specs}
        return view

    def zeros_like(self) -> "Weights":
        """Returns new float32 zeros for the same weights, such as a gradient or a moment needs."""
        return Weights(self.config, zeros, with_ngrams=NGRAM_EMBEDDINGS in self.variables)

    def with_variables(self, variables: dict[str, list[tf.Variable]]) -> "Weights":
        """Wraps other variables of the same shapes, such as the arguments of a tf.function."""
        view = copy.copy(self)
        view.variables = variables
        return view

    def cast(self, dtype: str) -> "Weights":
        """Returns a copy in `dtype`, which shares the variables that stay in float32."""
        if dtype == self.dtype:
            return self
        copied = self.with_variables(dict(self.variables))
        copied.dtype = dtype
        for name, spec in self.variable_specs.items():
            if not spec.float32:
                shards = self.variables[name]
                copied.variables[name] = [tf.Variable(tf.cast(shard, dtype)) for shard in shards]
        return copied

    def copy_from(self, original: "Weights") -> None:
        """Brings a copy that `original.cast` made up to date."""
        for variable, source in zip(self.flat(), original.flat(), strict=True):
            if variable is not source:
                variable.assign(tf.cast(source, variable.dtype), read_value=False)

    def _forget_ngram_specs(self) -> None:
        self.specs = _without(self.specs, NGRAM_EMBEDDINGS)
        self.variable_specs = _without(self.variable_specs, NGRAM_EMBEDDINGS)

    def _create(self, name: str, source: WeightSource) -> list[tf.Variable]:
        spec = self.variable_specs[name]
        dtype = "float32" if spec.float32 else self.dtype
        if source is not zeros:
            return [tf.Variable(tf.cast(value, dtype)) for value in self._read(name, source)]

        # Making zeros on the device is faster than sending them there.
        if self.is_stacked(name):
            shapes = [(self.config.n_layer, *spec.shape)]
        else:
            shapes = [(rows, *spec.shape[1:]) for rows in spec.shard_rows or spec.shape[:1]]
        return [tf.Variable(tf.zeros(shape, dtype)) for shape in shapes]

    def _read(self, name: str, source: WeightSource) -> list[np.ndarray]:
        """Returns the values of `variables[name]`, from a source that uses a checkpoint's names."""
        spec = self.variable_specs[name]
        if self.is_stacked(name):
            layers = [source(f"layer_{index}/{name}", spec) for index in range(self.config.n_layer)]
            return [np.stack(layers).astype(np.float32, copy=False)]
        value = source(name, spec).astype(np.float32, copy=False)
        return np.split(value, np.cumsum(spec.shard_rows[:-1], dtype=int))


class Shard(NamedTuple):
    """Some consecutive rows of a matrix, of which the first has the number `first_row`."""

    first_row: int
    variable: tf.Variable

    @property
    def end_row(self) -> int:
        return self.first_row + int(self.variable.shape[0])


def numbered_shards(variables: Sequence[tf.Variable], first_row: int = 0) -> list[Shard]:
    """Numbers the rows of `variables` consecutively, from `first_row` on."""
    first_rows = itertools.accumulate((v.shape[0] for v in variables), initial=first_row)
    return [Shard(*pair) for pair in zip(first_rows, variables, strict=False)]


def _without(specs: dict[str, WeightSpec], name: str) -> dict[str, WeightSpec]:
    return {other: spec for other, spec in specs.items() if other != name}
