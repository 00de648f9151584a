"""The sparse optimizer of the n-gram embeddings."""

import numpy as np
import pytest
import tensorflow as tf

from transformer_xl.config.training_options import OptimizerConfig
from transformer_xl.training.ngram_optimizer import NgramOptimizer, RowGradients


def take_step(optimizer, indices, gradients, is_finite=True):
    rows = RowGradients(tf.constant(indices), tf.constant(gradients, tf.float32))
    optimizer.apply(rows, tf.constant(0.01), tf.constant(0.5), tf.constant(is_finite))


def test_only_the_rows_that_were_read_move_and_each_by_the_sum_of_its_gradients():
    generator = np.random.default_rng(0)
    expected = generator.normal(size=(9, 4)).astype(np.float32)
    matrix = tf.Variable(expected)
    optimizer = NgramOptimizer(matrix, OptimizerConfig(ngram_lr_ratio=5))
    squares = np.zeros((9, 1))
    for _ in range(2):
        indices = generator.integers(7, size=(4, 2))
        gradients = generator.normal(size=(4, 2, 4))
        take_step(optimizer, indices, gradients)

        dense = np.zeros((9, 4))
        np.add.at(dense, indices, gradients / 2)
        squares += np.square(dense).mean(1, keepdims=True)
        prior = 30 * np.square(gradients / 2).mean()
        expected = expected - 0.05 * dense / np.sqrt(squares + prior)
        np.testing.assert_allclose(matrix, expected, atol=1e-6)


def test_a_step_that_is_not_finite_changes_nothing():
    matrix = tf.Variable(tf.ones((9, 4)))
    optimizer = NgramOptimizer(matrix, OptimizerConfig())
    take_step(optimizer, np.ones((4, 2), int), np.full((4, 2, 4), np.inf), is_finite=False)
    assert (matrix.numpy() == 1).all()
    assert not optimizer.squares.numpy().any()


def test_the_order_in_which_a_rows_gradients_are_added_does_not_matter():
    """A GPU adds them in any order, and the ranks' copies must stay identical."""
    optimizer = NgramOptimizer(tf.Variable(tf.zeros((1, 8))), OptimizerConfig())
    gradients = np.random.default_rng(0).normal(size=(1000, 8)).astype(np.float32)
    indices = tf.zeros((1000, 1), tf.int64)
    forwards = optimizer._sum_repeated_rows(indices, gradients)[-1]
    backwards = optimizer._sum_repeated_rows(indices, gradients[::-1])[-1]
    np.testing.assert_array_equal(forwards, backwards)
    np.testing.assert_allclose(forwards, gradients.sum(0, np.float64), rtol=1e-6)


def test_decay_in_a_few_large_steps_equals_decay_at_every_step():
    matrix = tf.Variable(tf.ones((3, 2)))
    optimizer = NgramOptimizer(matrix, OptimizerConfig(ngram_decay=0.5))
    values = set()
    for step in range(100):
        optimizer.decay(step, 0.004)
        values.add(float(matrix[0, 0]))
    assert len(values) == 10
    assert min(values) == pytest.approx((1 - 0.004 * 0.5) ** 100, rel=1e-3)
