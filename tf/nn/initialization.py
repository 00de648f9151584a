"""Where a model's first values come from: zeros, or seeded random numbers."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..config.model_options import InitConfig
from .weight_specs import WeightSpec

# Gives the value of the weight with this name and spec. A checkpoint is such a source too.
WeightSource = Callable[[str, WeightSpec], np.ndarray]

_BLOCK_SIZE = 2**24  # A larger weight is drawn in blocks of this many numbers, on all cores.


def zeros(name: str, spec: WeightSpec) -> np.ndarray:
    return np.zeros(spec.shape, np.float32)


def initial_values(config: InitConfig) -> WeightSource:
    """Returns the source of a new model's weights."""
    return functools.partial(_initial_value, config)


def _initial_value(config: InitConfig, name: str, spec: WeightSpec) -> np.ndarray:
    if spec.init == "zeros":
        return np.zeros(spec.shape, np.float32)
    if spec.init == "ones":
        return np.ones(spec.shape, np.float32)

    values = np.empty(spec.shape, np.float32)
    blocks = np.split(values.reshape(-1), range(_BLOCK_SIZE, values.size, _BLOCK_SIZE))
    # The name is part of the seed, so a weight does not depend on which other weights exist.
    first_generator = np.random.default_rng([config.seed, *name.encode()])
    generators = [first_generator, *first_generator.spawn(len(blocks) - 1)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(functools.partial(_fill, config, spec), blocks, generators))
    return values


def _fill(
    config: InitConfig, spec: WeightSpec, block: np.ndarray, generator: np.random.Generator
) -> None:
    if spec.init == "random" and config.init == "uniform":
        block[:] = (2 * generator.random(block.size, np.float32) - 1) * config.init_range
    else:
        generator.standard_normal(out=block, dtype=np.float32)
        block *= config.proj_init_std if spec.init == "projection" else config.init_std
