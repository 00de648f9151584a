import numpy as np
import pytest
import tensorflow as tf

from transformer_xl.config.model_options import InitConfig, ModelConfig
from transformer_xl.config.training_options import OptimizerConfig
from transformer_xl.lamb import Optimizer, RowOptimizer, learning_rate
from transformer_xl.nn.ngrams import Rows
from transformer_xl.nn.weights import Weights, initial_values

CONFIG = ModelConfig(1, 4, 4, 1, 4, 4, vocab_size=900, cutoffs=(0, 400, 900))
RATE, ONE = tf.constant(0.01), tf.constant(1.0)


def values(weights):
    return {name: weights.whole(name).astype(np.float64) for name in weights.specs}


@pytest.mark.parametrize("rule", ["lamb", "adam"])
def test_updates_follow_the_formulas(rule):
    weights = Weights(CONFIG, initial_values(InitConfig(init_std=0.5)))  # The table's norm is 30.
    optimizer = Optimizer(weights, OptimizerConfig(optimizer=rule, weight_decay=0.1))
    w, m, v = map(values, (weights, *optimizer.slots.values()))
    random = np.random.default_rng(0)
    for step in (1, 2, 3):
        g = {name: random.normal(size=value.shape) for name, value in w.items()}
        optimizer.gradients.assign(lambda name, _, g=g: g[name])
        norm = np.sqrt(sum(np.square(value).sum() for value in g.values()))
        assert float(optimizer.apply(RATE, ONE)) == pytest.approx(norm, rel=1e-5)
        for name in w:
            clipped = g[name] * 0.25 / norm
            m[name] = 0.9 * m[name] + 0.1 * clipped
            v[name] = 0.999 * v[name] + 0.001 * clipped**2
            if rule == "adam":
                u = m[name] / (1 - 0.9**step) / (np.sqrt(v[name] / (1 - 0.999**step)) + 1e-8)
                w[name] -= 0.01 * (u + 0.1 * w[name])
            else:
                u, size = (
                    m[name] / (np.sqrt(v[name]) + 1e-6) + 0.1 * w[name],
                    np.linalg.norm(w[name]),
                )
                w[name] -= 0.01 * u * (min(size, 10) / np.linalg.norm(u) if size else 1)
    for name, value in values(weights).items():
        np.testing.assert_allclose(value, w[name], atol=2e-6, err_msg=name)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_non_finite_gradient_changes_nothing_and_is_cleared(bad):
    weights = Weights(CONFIG, initial_values(InitConfig()))
    optimizer, before = Optimizer(weights, OptimizerConfig()), values(weights)
    optimizer.gradients.assign(lambda name, spec: np.full(spec.shape, bad if "r_w" in name else 1))
    assert not np.isfinite(optimizer.apply(RATE, ONE))
    np.testing.assert_equal(values(weights), before)
    for group in (optimizer.gradients, *optimizer.slots.values()):
        assert not any(value.any() for value in values(group).values())


def test_only_the_rows_that_were_read_move_and_each_by_the_sum_of_its_gradients():
    random = np.random.default_rng(0)
    wanted, squares = random.normal(size=(9, 4)).astype("f"), np.zeros((9, 1))
    table = tf.Variable(wanted)
    optimizer = RowOptimizer(table, OptimizerConfig(ngram_lr_ratio=5))
    for norm in (1.0, np.inf, 1.0):
        numbers, gradients = random.integers(7, size=(4, 2)), random.normal(size=(4, 2, 4))
        rows = Rows(tf.constant(numbers), tf.constant(gradients * norm, tf.float32))
        optimizer.apply(rows, RATE, ONE / 2, tf.constant(norm))
        dense = np.zeros((9, 4))
        np.add.at(dense, numbers, gradients / 2 * np.isfinite(norm))
        squares += np.square(dense).mean(1, keepdims=True)
        wanted = wanted - 0.05 * dense / np.sqrt(squares + 30 * np.square(gradients / 2).mean())
        np.testing.assert_allclose(table, wanted, atol=1e-6)


def test_the_tables_shrink_as_if_at_every_update():
    table = tf.Variable(tf.ones((3, 2)))
    optimizer, seen = RowOptimizer(table, OptimizerConfig(ngram_decay=0.5)), set()
    for step in range(100):
        optimizer.decay(step, 0.004)
        seen.add(float(table[0, 0]))
    assert len(seen) == 10 and min(seen) == pytest.approx((1 - 0.004 * 0.5) ** 100, rel=1e-3)


def test_schedule():
    rates = [learning_rate(OptimizerConfig(), step, 3000) for step in (0, 500, 1000, 2000, 3000)]
    assert rates == pytest.approx([0, 0.005, 0.01, 0.0055, 0.001])
    assert learning_rate(OptimizerConfig(), 10, 10) == pytest.approx(1e-4)  # Within the warm-up.
    assert learning_rate(OptimizerConfig(warmup_steps=0), 0, 10) == 0.01


def test_a_cooldown_leaves_the_rates_before_it_free_of_the_runs_length():
    config = OptimizerConfig(warmup_steps=10, cooldown=0.5, min_lr_ratio=0)
    rates = [learning_rate(config, step, 100) for step in (5, 10, 50, 75, 100)]
    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.005, 0])
    assert [learning_rate(config, step, 900) for step in (5, 10, 50)] == rates[:3]


def test_vectors_can_be_spared_the_weight_decay():
    weights = Weights(CONFIG, lambda name, spec: np.ones(spec.shape))
    config = OptimizerConfig(optimizer="adam", weight_decay=1, decay_vectors=False)
    Optimizer(weights, config).apply(RATE, ONE)
    decayed = {name for name, value in values(weights).items() if value.max() < 1}
    assert decayed == {n for n in weights.specs if n.endswith(("kernel", "table", "cluster_W"))}


def test_an_update_copies_no_gradient():
    optimizer = Optimizer(Weights(CONFIG, initial_values(InitConfig())), OptimizerConfig())
    update = tf.function(lambda: optimizer.apply(RATE, ONE))

    def addresses():
        return [np.asarray(memoryview(p.value())).ctypes.data for p in optimizer.gradients.parts]

    update()
    before = addresses()
    update()
    assert addresses() == before
