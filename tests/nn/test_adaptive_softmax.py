"""The adaptive softmax: its distribution, its losses in blocks, and its gradient."""

import numpy as np
import pytest
import tensorflow as tf
from model_runs import SIZE, SMALL, Segment, Training, build

from transformer_xl.config.model_options import ContextConfig, ModelConfig
from transformer_xl.nn.adaptive_softmax import Cluster
from transformer_xl.nn.execution import Execution
from transformer_xl.training.output_gradient import output_backward


def random_hidden(rows, scale=1):
    return tf.constant(scale * np.random.default_rng(0).normal(size=(rows, 8)), tf.float32)


@pytest.fixture(scope="module", params=[(0, 1000, 2000, 8000, 10_000), ()], ids=str)
def large_model(request):
    return build(ModelConfig(**SIZE, vocab_size=10_000, cutoffs=request.param))


def test_the_distribution_sums_to_one(large_model):
    log_probs = large_model.output_layer.log_probs(random_hidden(5))
    np.testing.assert_allclose(np.exp(log_probs).sum(1), 1, atol=1e-5)


def test_the_losses_agree_with_the_distribution_when_a_cluster_has_no_label(large_model):
    hidden = random_hidden(5)
    labels = np.int32([0, 999, 2000, 8000, 9999])  # None of them is in the first tail.
    expected = -large_model.output_layer.log_probs(hidden).numpy()[range(5), labels]
    np.testing.assert_allclose(large_model.losses(hidden, labels), expected, 1e-5)


@pytest.mark.parametrize("rows", [4, 40, 400])
def test_long_matrices_give_the_same_losses_for_any_number_of_rows(rows):
    model = build(ModelConfig(**SIZE, vocab_size=20_000, cutoffs=(0, 9000, 20_000)))
    hidden = random_hidden(rows)
    labels = np.random.default_rng(1).integers(20_000, size=rows, dtype=np.int32)
    expected = -model.output_layer.log_probs(hidden).numpy()[range(rows), labels]
    np.testing.assert_allclose(tf.function(model.losses)(hidden, labels), expected, 1e-5)


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_batch_of_rare_tokens_is_scored_in_blocks_with_the_same_result(xla, monkeypatch):
    context = ContextConfig(21, 0)
    rare = np.random.default_rng(0).integers(15, 30, size=(2, 21), dtype=np.int32)
    at_once = Training(build(SMALL), context)
    expected = at_once(Segment(rare, rare))

    most_logits = tf.Variable(0, dtype=tf.int64)
    compute_logits = Cluster.logits_of_projected

    def watched_logits(self, *arguments):
        logits = compute_logits(self, *arguments)
        most_logits.assign(tf.maximum(most_logits, tf.size(logits, tf.int64)))
        return logits

    monkeypatch.setattr(Cluster, "logits_of_projected", watched_logits)
    monkeypatch.setattr("transformer_xl.nn.softmax_blocks.MAX_LOGITS", 8 * 15 // (1 + xla))
    monkeypatch.setattr("transformer_xl.nn.weight_specs.MAX_SHARD_SIZE", 8 * 8)
    sharded = build(SMALL, execution=Execution(xla))
    assert len(sharded.softmax.clusters[2].matrices) == 2
    in_blocks = Training(sharded, context)
    np.testing.assert_allclose(in_blocks(Segment(rare, rare)), expected, atol=1e-5)
    assert most_logits.numpy() == 8 * 15
    for name, gradient in at_once.gradients().items():
        np.testing.assert_allclose(in_blocks.gradients()[name], gradient, atol=1e-5)


def test_a_label_whose_probability_underflows_keeps_its_loss_and_gradient():
    model = build(SMALL)
    hidden = random_hidden(30, scale=3000)
    labels = tf.range(30)
    with tf.GradientTape() as tape:
        tape.watch(hidden)
        expected = -tf.linalg.diag_part(model.output_layer.log_probs(hidden))
    assert expected.numpy().max() > 200
    np.testing.assert_allclose(tf.function(model.losses)(hidden, labels), expected, 1e-5)

    routes = model.softmax.blocks.route(labels)
    result = tf.function(output_backward)(
        model, hidden, None, labels, routes, tf.constant(1.0), model.weights.zeros_like()
    )
    np.testing.assert_allclose(result.losses, expected, 1e-5)
    np.testing.assert_allclose(result.d_hidden, tape.gradient(expected, hidden), atol=1e-4)
