"""A new model's weights."""

import numpy as np
import pytest

from transformer_xl.config.model_options import InitConfig, ModelConfig
from transformer_xl.nn.initialization import initial_values
from transformer_xl.nn.weight_specs import weight_specs

CONFIG = ModelConfig(n_layer=1, div_val=2, vocab_size=300, cutoffs=(0, 100, 300))
KERNEL = "layer_0/ff/layer_1/kernel"


def draw(name, config=CONFIG, **flags):
    return initial_values(InitConfig(**flags))(name, weight_specs(config)[name])


def test_a_kernel_is_normal_with_init_std():
    assert draw(KERNEL).std() == pytest.approx(0.02, rel=0.01)


def test_a_uniform_kernel_fills_init_range():
    values = draw(KERNEL, init="uniform")
    assert (values.min(), values.max()) == pytest.approx((-0.1, 0.1), rel=0.001)


def test_a_projection_has_proj_init_std_even_under_uniform():
    values = draw("adaptive_embed/cutoff_1/proj_W", init="uniform")
    assert values.std() == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(
    ("name", "value"),
    [("adaptive_softmax/cutoff_0/cluster_W", 0), ("layer_0/ff/LayerNorm/gamma", 1)],
)
def test_some_weights_start_as_constants(name, value):
    assert (draw(name) == value).all()


def test_the_seed_decides_the_values():
    assert (draw(KERNEL) == draw(KERNEL)).all()
    assert (draw(KERNEL) != draw(KERNEL, seed=1)).any()


@pytest.mark.slow
def test_each_block_of_a_large_matrix_has_its_own_repeatable_values():
    config = ModelConfig(n_layer=1, vocab_size=3 * 2**15 - 1)
    matrix = draw("adaptive_embed/lookup_table", config)
    assert (matrix == draw("adaptive_embed/lookup_table", config)).all()
    assert matrix.std(axis=1) == pytest.approx(0.02, rel=0.2)
    assert len(np.unique(matrix[:, :4], axis=0)) == len(matrix)
