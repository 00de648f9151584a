"""Variables by checkpoint name: the model's, and anything of the same shape, such as gradients."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from .config import InitConfig, ModelConfig
from .layout import Spec, specs

Source = Callable[[str, Spec], np.ndarray]


class Weights:
    """`weights[name]` is the list of that variable's parts. Most have just one."""

    def __init__(self, config: ModelConfig, source: Source) -> None:
        self.config = config
        self.specs = specs(config)

        def variables(name: str) -> list[tf.Variable]:
            spec = self.specs[name]
            if source is zeros:  # Made on the device, which is sooner.
                return [
                    tf.Variable(tf.zeros(part.shape)) for part in _split(zeros(name, spec), spec)
                ]
            return [tf.Variable(part) for part in _split(source(name, spec), spec)]

        self._parts = {name: variables(name) for name in self.specs}

    def __getitem__(self, name: str) -> list[tf.Variable]:
        return self._parts[name]

    @property
    def parts(self) -> list[tf.Variable]:
        return [part for parts in self._parts.values() for part in parts]

    def whole(self, name: str) -> np.ndarray:
        """The variable as a checkpoint holds it."""
        return np.concatenate(
            [np.asarray(part.value()) for part in self[name]], self.specs[name].axis
        )

    def assign(self, source: Source) -> None:
        for name, spec in self.specs.items():
            for part, value in zip(self[name], _split(source(name, spec), spec), strict=True):
                part.assign(value)


def zeros(name: str, spec: Spec) -> np.ndarray:
    return np.zeros(spec.shape, np.float32)


def initial_values(config: InitConfig) -> Source:
    """Each variable has its own random stream, so it does not depend on which others exist."""

    def draw(name: str, spec: Spec) -> np.ndarray:
        if spec.init in ("zeros", "ones"):
            return np.full(spec.shape, spec.init == "ones", np.float32)
        random = np.random.default_rng([config.seed, *name.encode()])
        if spec.init == "random" and config.init == "uniform":
            return (2 * random.random(spec.shape, np.float32) - 1) * np.float32(config.init_range)
        values = random.standard_normal(spec.shape, np.float32)
        values *= config.proj_init_std if spec.init == "projection" else config.init_std
        return values

    return draw


def _split(value: np.ndarray, spec: Spec) -> list[np.ndarray]:
    return np.split(
        value.astype(np.float32, copy=False), np.cumsum(spec.parts[:-1], dtype=int), spec.axis
    )
