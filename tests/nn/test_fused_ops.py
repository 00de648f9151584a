"""Each hand-written gradient against plain automatic differentiation of its forward pass."""

import numpy as np
import pytest
import tensorflow as tf

from transformer_xl.config.model_options import ContextConfig
from transformer_xl.model import attention_mask, key_distances, relative_shift
from transformer_xl.nn import fused_ops
from transformer_xl.nn.dropout import Dropout

DROP = Dropout(0.3, tf.constant([[7, 256]], tf.uint32))
VISIBLE = attention_mask(key_distances(2, 3), ContextConfig(3, 2, same_length=True))
# Each operation whose gradient is written by hand, the shapes of its inputs, and its options.
BY_HAND = {
    "relu": (fused_ops.ACTIVATIONS["relu"], [(6, 8), (8,)], {"dropout": DROP}),
    "residual_layer_norm": (
        fused_ops.residual_layer_norm,
        [(6, 8), (6, 8), (8,), (8,)],
        {"dropout": DROP, "epsilon": 1e-12},
    ),
    "attention_softmax": (
        fused_ops.attention_softmax,
        [(2, 2, 3, 5), (2, 2, 3, 8)],
        {"visible": VISIBLE, "shift": relative_shift},
    ),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_an_operations_gradient_is_that_of_its_forward_pass(name):
    operation, shapes, options = BY_HAND[name]
    random = np.random.default_rng(0)
    inputs = [tf.constant(random.normal(size=shape), tf.float32) for shape in shapes]
    upstream = tf.constant(random.normal(size=shapes[0]), tf.float32)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        outputs = operation(*inputs, **options), operation.forward(*inputs, **options)[0]
    np.testing.assert_allclose(*outputs, atol=1e-5)
    for pair in zip(*(tape.gradient(y, inputs, upstream) for y in outputs), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)


def test_dropout_masks_the_gradient_as_it_masks_its_input():
    x = tf.ones((6, 8))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = fused_ops.apply_dropout(x, DROP)
    assert not y.numpy().all()
    np.testing.assert_array_equal(tape.gradient(y, x), y)


def test_dropout_masks_are_fair_and_independent():
    seeds = np.random.default_rng(0).integers(2**32, size=(2, 2), dtype=np.uint32)
    drops = (Dropout(0.25, tf.constant(seeds), index) for index in (0, 1))
    a, b = (fused_ops.apply_dropout(tf.ones((500, 512)), drop) for drop in drops)
    np.testing.assert_allclose(np.unique(a), [0, 4 / 3])
    a = a.numpy() == 0
    b = b.numpy() == 0
    assert a.mean() == pytest.approx(0.25, abs=0.004)
    for other in (b, np.roll(a, 1, 0), np.roll(a, 1, 1)):
        assert (a & other).mean() == pytest.approx(0.25**2, abs=0.002)
