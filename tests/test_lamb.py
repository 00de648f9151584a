"""LAMB and Adam against their formulas."""

import numpy as np
import pytest
import tensorflow as tf

from transformer_xl.config.model_options import InitConfig, ModelConfig
from transformer_xl.config.training_options import OptimizerConfig
from transformer_xl.lamb import ALGORITHMS, Optimizer
from transformer_xl.nn.initialization import initial_values
from transformer_xl.nn.weights import Weights

CONFIG = ModelConfig(1, 4, 4, 1, 4, 4, vocab_size=900, cutoffs=(0, 400, 900))
LEARNING_RATE = tf.constant(0.01)
UNSCALED = tf.constant(1.0)


def values(weights):
    return {name: weights.to_numpy(name).astype(np.float64) for name in weights.specs}


def adam_update(w, m, v, step):
    return m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8) + 0.1 * w


def lamb_update(w, m, v, step):
    update = m / (np.sqrt(v) + 1e-6) + 0.1 * w
    weight_norm = np.linalg.norm(w)
    return update * (min(weight_norm, 10) / np.linalg.norm(update) if weight_norm else 1)


def test_no_two_algorithms_store_their_moments_under_one_name():
    names = [name for algorithm in ALGORITHMS.values() for name in algorithm.slot_names]
    assert len(names) == len(set(names))


def test_the_flag_offers_exactly_the_algorithms_that_exist():
    assert set(OptimizerConfig.flags()["optimizer"].choices) == set(ALGORITHMS)


@pytest.mark.parametrize(("algorithm", "update"), [("lamb", lamb_update), ("adam", adam_update)])
def test_three_steps_follow_the_formulas(algorithm, update):
    # The embedding matrix gets a norm of 30, which is above LAMB's limit of 10.
    weights = Weights(CONFIG, initial_values(InitConfig(init_std=0.5)))
    optimizer = Optimizer(weights, OptimizerConfig(optimizer=algorithm, weight_decay=0.1))
    w, m, v = map(values, (weights, *optimizer.moments.values()))
    generator = np.random.default_rng(0)
    for step in (1, 2, 3):
        g = {name: generator.normal(size=value.shape) for name, value in w.items()}
        optimizer.gradients.assign(lambda name, _, g=g: g[name])
        norm = np.sqrt(sum(np.square(value).sum() for value in g.values()))
        assert float(optimizer.apply(LEARNING_RATE, UNSCALED)) == pytest.approx(norm, rel=1e-5)
        for name in w:
            clipped = g[name] * 0.25 / norm
            m[name] = 0.9 * m[name] + 0.1 * clipped
            v[name] = 0.999 * v[name] + 0.001 * clipped**2
            w[name] -= 0.01 * update(w[name], m[name], v[name], step)
    for name, value in values(weights).items():
        np.testing.assert_allclose(value, w[name], atol=2e-6, err_msg=name)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_gradient_that_is_not_finite_changes_nothing_and_is_cleared(bad):
    weights = Weights(CONFIG, initial_values(InitConfig()))
    optimizer = Optimizer(weights, OptimizerConfig())
    before = values(weights)
    optimizer.gradients.assign(lambda name, spec: np.full(spec.shape, bad if "r_w" in name else 1))
    assert not np.isfinite(optimizer.apply(LEARNING_RATE, UNSCALED))
    np.testing.assert_equal(values(weights), before)
    for group in (optimizer.gradients, *optimizer.moments.values()):
        assert not any(value.any() for value in values(group).values())


def test_vectors_can_be_spared_the_weight_decay():
    weights = Weights(CONFIG, lambda name, spec: np.ones(spec.shape))
    config = OptimizerConfig(optimizer="adam", weight_decay=1, decay_vectors=False)
    Optimizer(weights, config).apply(LEARNING_RATE, UNSCALED)
    decayed = {name for name, value in values(weights).items() if value.max() < 1}
    assert decayed == {n for n in weights.specs if n.endswith(("kernel", "table", "cluster_W"))}


def test_a_step_copies_no_gradient():
    optimizer = Optimizer(Weights(CONFIG, initial_values(InitConfig())), OptimizerConfig())
    step = tf.function(lambda: optimizer.apply(LEARNING_RATE, UNSCALED))

    def addresses():
        return [np.asarray(memoryview(g.value())).ctypes.data for g in optimizer.gradients.flat()]

    step()
    before = addresses()
    step()
    assert addresses() == before
