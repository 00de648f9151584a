"""The model against an obvious one in NumPy, and the faults that other implementations had."""

import collections
import copy
import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy_model import VARIANTS, NumpyModel

from transformer_xl.checkpoints import architecture
from transformer_xl.checkpoints.description import differences
from transformer_xl.config.model_options import (
    ContextConfig,
    DropoutConfig,
    InitConfig,
    ModelConfig,
)
from transformer_xl.inference.runner import Layout, padded
from transformer_xl.inference.tensorflow_backend import TensorFlowRuntime
from transformer_xl.model import Forward, TransformerXL
from transformer_xl.nn import adaptive
from transformer_xl.nn.execution import Execution
from transformer_xl.nn.specs import count_parameters, specs
from transformer_xl.nn.weights import Weights, initial_values, zeros
from transformer_xl.system.errors import UserError
from transformer_xl.training.gradients import Backward

SIZE = {"n_layer": 2, "d_model": 8, "d_embed": 8, "n_head": 2, "d_head": 3, "d_inner": 10}
SMALL = ModelConfig(**SIZE, vocab_size=30, cutoffs=(0, 7, 15, 30))
NO_DROPOUT = DropoutConfig(0.0, 0.0)
Batch = collections.namedtuple("Batch", "inputs labels")


@st.composite
def architectures(draw):
    d_model = draw(st.sampled_from([6, 12]))
    return ModelConfig(
        n_layer=draw(st.integers(1, 2)),
        d_model=d_model,
        d_embed=draw(st.sampled_from([12, 9])),
        n_head=draw(st.integers(1, 3)),
        d_head=draw(st.sampled_from([3, 4, 16])),
        d_inner=7,
        div_val=draw(st.sampled_from([1, 2, 3])),
        vocab_size=23,
        cutoffs=draw(st.sampled_from([(0, 5, 11, 23), (), (0, 9, 23), (0, 23)])),
        **draw(st.sampled_from(list(VARIANTS.values()))),
        **{
            switch: draw(st.booleans())
            for switch in ("untie_r", "tie_weight", "proj_share_all_but_first", "proj_same_dim")
        },
    )


contexts = st.builds(
    ContextConfig, st.integers(1, 5), st.integers(0, 7), st.booleans(), st.sampled_from([-1, 3])
)


def random_values(config, seed=0):
    random = np.random.default_rng(seed)
    return {
        name: (random.normal(spec.init == "ones", 0.4, spec.shape)).astype(np.float32)
        for name, spec in specs(config).items()
    }


def build(config, values, execution=None):
    return TransformerXL(config, lambda name, spec: values[name], execution or Execution())


def segments(config, length, total, rows=2):
    text = np.random.default_rng(1).integers(config.vocab_size, size=(rows, total + 1), dtype="i")
    starts = range(0, total, length)
    return [Batch(text[:, :-1][:, i : i + length], text[:, 1:][:, i : i + length]) for i in starts]


def slow_losses(streams, batch):
    return np.array([stream.losses(*row) for stream, *row in zip(streams, *batch, strict=True)])


class Cached:
    """Inference, on one batch at a time."""

    def __init__(self, model, *layout, **options):
        self.runner = TensorFlowRuntime(model).runner(Layout(*layout, **options))

    def __call__(self, batch):
        return self.runner.read(*batch).losses


class Training:
    """The forward and backward pass of training, on one batch at a time."""

    def __init__(self, model, context, rates=NO_DROPOUT, *, streams=2, recompute=False):
        self.sums, self.length = Weights(model.config, zeros).without_ngrams(), context.tgt_len
        self.forward = Forward(model, context, rates, recompute=recompute)
        backward = Backward(self.forward, self.sums, streams)
        self.state = backward.state
        self.run = tf.function(lambda *ids: backward(backward.send(*ids), 1.0), autograph=False)
        self.seeds = np.random.default_rng(2).integers(2**63, size=self.forward.seeds_shape)

    def __call__(self, batch):
        self.sums.assign(zeros)
        segment = (padded(ids, self.length) for ids in batch)
        losses, *_ = self.run(*segment, self.seeds)
        return losses.numpy().reshape(-1, self.length)[:, : batch.labels.shape[1]]

    def gradients(self):
        return {name: self.sums.whole(name) for name in self.sums.specs}


def test_two_layers_that_share_their_biases_match_numpy():
    assert_losses_and_gradients_match_numpy(SMALL, ContextConfig(3, 2))


@pytest.mark.slow
@settings(max_examples=4)
@given(architectures(), contexts)
def test_any_architecture_matches_numpy(config, context):
    assert_losses_and_gradients_match_numpy(config, context)


def assert_losses_and_gradients_match_numpy(config, context):
    values = random_values(config)
    model = build(config, values)
    cached, training = Cached(model, 2, context), Training(model, context)
    streams = [NumpyModel(config, context, values) for _ in range(2)]
    for batch in segments(config, context.tgt_len, 13):  # Most lengths end in a short segment.
        before = copy.deepcopy(streams)
        wanted = slow_losses(streams, batch)
        np.testing.assert_allclose(cached(batch), wanted, atol=1e-4)
        np.testing.assert_allclose(training(batch), wanted, atol=1e-4)

    def moved(name, change):
        streams = copy.deepcopy(before)
        for stream in streams:
            stream.w[name] += change
        return slow_losses(streams, batch).mean()

    for name, gradient in training.gradients().items():
        direction = np.random.default_rng(3).normal(size=gradient.shape)
        slope = (moved(name, 1e-6 * direction) - moved(name, -1e-6 * direction)) / 2e-6
        assert (gradient * direction).sum() == pytest.approx(slope, rel=2e-3, abs=2e-4), name


@given(architectures())
def test_architecture_can_be_read_off_the_shapes(config):
    config = dataclasses.replace(config, ngram_rows=0)  # Only our checkpoints have those.
    found = architecture.from_shapes({name: spec.shape for name, spec in specs(config).items()})
    assert specs(found) == specs(config)
    assert set(differences(found, vars(config))) <= {"div_val", "pre_lnorm", "activation"}


@pytest.mark.parametrize("mem_len", [0, 2, 7])
@pytest.mark.parametrize("same_length", [False, True])
def test_short_segments_equal_a_plain_loop_and_see_no_future(mem_len, same_length):
    context, values = ContextConfig(3, mem_len, same_length), random_values(SMALL)
    cached = Cached(build(SMALL, values), 2, context)
    streams = [NumpyModel(SMALL, context, values) for _ in range(2)]
    batches = segments(SMALL, 3, 15)
    losses = [cached(batch) for batch in batches]
    np.testing.assert_allclose(losses, [slow_losses(streams, b) for b in batches], atol=1e-4)

    cached.runner.restore()
    batches[-1] = Batch((batches[-1].inputs + np.int32([0, 0, 1])) % 30, batches[-1].labels)
    changed = [cached(batch) for batch in batches][-1]
    np.testing.assert_array_equal(changed[:, :2], losses[-1][:, :2])
    assert (changed[:, 2] != losses[-1][:, 2]).all()


@pytest.mark.parametrize("variant", VARIANTS)
def test_single_tokens_in_bands_match_numpy(variant):
    config, context = dataclasses.replace(SMALL, **VARIANTS[variant]), ContextConfig(1, 4)
    values = random_values(config)
    model = build(config, values, Execution(xla_inference=True))
    assert model.execution.banded_decoding
    cached, streams = Cached(model, 1, context), [NumpyModel(config, context, values)]
    for batch in segments(SMALL, 1, 8, rows=1):
        np.testing.assert_allclose(cached(batch), slow_losses(streams, batch), atol=1e-4)


def test_one_pass_equals_segments_with_memory_enough():
    model = build(SMALL, random_values(SMALL))
    whole = Cached(model, 2, ContextConfig(12, 12, same_length=True))
    pieces = Cached(model, 2, ContextConfig(4, 12, same_length=True))
    in_pieces = np.concatenate([pieces(batch) for batch in segments(SMALL, 4, 12)], axis=1)
    np.testing.assert_allclose(in_pieces, whole(segments(SMALL, 12, 12)[0]), atol=1e-5)


@pytest.mark.parametrize("cutoffs", [(0, 1000, 2000, 8000, 10_000), ()])
def test_distribution_sums_to_one_and_agrees_with_the_loss(cutoffs):
    config = ModelConfig(**SIZE, vocab_size=10_000, cutoffs=cutoffs)
    softmax = build(config, random_values(config)).softmax
    hidden = tf.constant(np.random.default_rng(0).normal(size=(5, 8)), tf.float32)
    labels = np.int32([0, 999, 2000, 8000, 9999])  # None of them is in the first tail.
    log_probs = softmax.log_probs(hidden).numpy()
    np.testing.assert_allclose(np.exp(log_probs).sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(softmax.losses(hidden, labels), -log_probs[range(5), labels], 1e-5)


@pytest.mark.parametrize("rows", [4, 40, 400])
def test_long_tables_give_the_same_losses_for_any_number_of_rows(rows):
    config = ModelConfig(**SIZE, vocab_size=20_000, cutoffs=(0, 9000, 20_000))
    softmax, random = build(config, random_values(config)).softmax, np.random.default_rng(0)
    hidden = tf.constant(random.normal(size=(rows, 8)), tf.float32)
    labels = random.integers(20_000, size=rows, dtype="i")
    wanted = -softmax.log_probs(hidden).numpy()[range(rows), labels]
    np.testing.assert_allclose(tf.function(softmax.losses)(hidden, labels), wanted, 1e-5)


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_batch_of_rare_words_is_scored_in_blocks(xla, monkeypatch):
    model, context = build(SMALL, random_values(SMALL)), ContextConfig(21, 0)
    rare = np.random.default_rng(0).integers(15, 30, size=(2, 21), dtype="i")
    at_once = Training(model, context)
    wanted = at_once(Batch(rare, rare))

    monkeypatch.setattr("transformer_xl.nn.specs.MAX_LOGITS", 8 * 15 // (1 + xla))
    logits, largest = adaptive.Cluster.logits, tf.Variable(0, dtype=tf.int64)

    def watched(self, *arguments):
        block = logits(self, *arguments)
        largest.assign(tf.maximum(largest, tf.size(block, tf.int64)))
        return block

    monkeypatch.setattr(adaptive.Cluster, "logits", watched)
    monkeypatch.setattr("transformer_xl.nn.specs.MAX_TABLE_PART", 8 * 8)
    in_parts = build(SMALL, random_values(SMALL), Execution(xla))
    assert len(in_parts.softmax.clusters[2].groups) == 2
    in_blocks = Training(in_parts, context)
    np.testing.assert_allclose(in_blocks(Batch(rare, rare)), wanted, atol=1e-5)
    assert largest.numpy() == 8 * 15
    for name, gradient in at_once.gradients().items():
        np.testing.assert_allclose(in_blocks.gradients()[name], gradient, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "changes"),
    [("float16", {}), ("bfloat16", {}), ("float16", {"pre_lnorm": True, "activation": "gelu"})],
)
def test_amp_with_narrow_clusters_and_a_long_masked_memory(dtype, changes):
    config = dataclasses.replace(SMALL, d_embed=16, div_val=4, **changes)
    values, context = random_values(config), ContextConfig(4, 300, same_length=True)
    batch = segments(config, 4, 4)[0]
    exact = slow_losses([NumpyModel(config, context, values) for _ in range(2)], batch).mean()
    model = build(config, values, Execution(dtype=dtype))
    assert Cached(model, 2, context)(batch).mean() == pytest.approx(exact, rel=0.02)
    frozen = build(config, values, Execution(dtype=dtype, frozen=True))
    assert frozen.working is frozen.weights
    assert frozen.weights.layers()[0].qkv.dtype == dtype
    training = Training(model, context)
    assert training(batch).mean() == pytest.approx(exact, rel=0.02)
    assert all(np.isfinite(g).all() and g.dtype == "float32" for g in training.gradients().values())


@pytest.mark.parametrize(
    "changes", [{}, pytest.param({"pre_lnorm": True, "activation": "gelu"}, marks=pytest.mark.slow)]
)
def test_gradients_under_dropout_and_when_recomputed(changes):
    values, context, rates = random_values(SMALL), ContextConfig(5, 0), DropoutConfig(0.2, 0.3)
    model, batch = build(dataclasses.replace(SMALL, **changes), values), segments(SMALL, 5, 5)[0]
    training, recomputing = (Training(model, context, rates, recompute=r) for r in (False, True))
    np.testing.assert_allclose(recomputing(batch), training(batch), atol=1e-6)
    gradients = training.gradients()
    for name, gradient in gradients.items():
        np.testing.assert_allclose(recomputing.gradients()[name], gradient, atol=1e-6)

    norm = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values()))

    def loss_at(distance):
        model.weights.assign(lambda name, _: values[name] + distance * gradients[name] / norm)
        return training(batch).mean()

    assert (loss_at(1e-3) - loss_at(-1e-3)) / 2e-3 == pytest.approx(norm, rel=5e-3)


def test_a_label_whose_probability_underflows_keeps_its_loss_and_gradient():
    model = build(SMALL, random_values(SMALL))
    hidden, labels = 3000 * np.random.default_rng(0).normal(size=(30, 8)), tf.range(30)
    hidden = tf.constant(hidden, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(hidden)
        wanted = -tf.linalg.diag_part(model.softmax.log_probs(hidden))
    assert wanted.numpy().max() > 200
    np.testing.assert_allclose(tf.function(model.softmax.losses)(hidden, labels), wanted, 1e-5)
    losses, d_hidden = tf.function(model.softmax.backward)(
        hidden, model.softmax.route(labels), tf.constant(1.0), Weights(SMALL, zeros)
    )
    np.testing.assert_allclose(losses, wanted, 1e-5)
    np.testing.assert_allclose(d_hidden, tape.gradient(wanted, hidden), atol=1e-4)


@pytest.mark.slow
def test_the_input_and_the_output_have_rates_of_their_own():
    def dropped(**rates):
        model, context = build(SMALL, random_values(SMALL)), ContextConfig(60, 60)
        training = Training(model, context, DropoutConfig(0.0, **rates))
        last = training.run(*segments(SMALL, 60, 60)[0], training.seeds).hidden
        return [states.numpy() == 0 for states in (training.state["memory/layer_0"], last)]

    first, last = dropped(dropfinal=0.5)
    assert 0.4 < last.mean() < 0.6 and not first.any()
    first, last = dropped(dropin=0.25)
    assert 0.2 < first.mean() < 0.3 and not last.any()


def test_a_snapshot_goes_on_in_another_cache_after_a_short_segment():
    config = dataclasses.replace(SMALL, ngram_rows=13, ngram_order=5)
    model, context = build(config, random_values(config)), ContextConfig(4, 6, same_length=True)
    [(inputs, labels)] = segments(SMALL, 20, 20, rows=1)
    one, three = Cached(model, 1, context), Cached(model, 3, ContextConfig(7, 6, same_length=True))
    wanted = one(Batch(inputs, labels))
    one.runner.restore()
    one.runner.read(inputs[:, :11])
    three.runner.restore(one.runner.snapshot())
    found = three(Batch(*(np.tile(ids[:, 11:], (3, 1)) for ids in (inputs, labels))))
    np.testing.assert_allclose(found, np.tile(wanted[:, 11:], (3, 1)), atol=1e-5)


def test_initial_values():
    config = ModelConfig(n_layer=1, div_val=2, vocab_size=300, cutoffs=(0, 100, 300))

    def draw(name, **flags):
        return initial_values(InitConfig(**flags))(name, specs(config)[name])

    kernel, projection = "layer_0/ff/layer_1/kernel", "adaptive_embed/cutoff_1/proj_W"
    assert draw(kernel).std() == pytest.approx(0.02, rel=0.01)
    assert draw(projection, init="uniform").std() == pytest.approx(0.01, rel=0.01)
    uniform = draw(kernel, init="uniform")
    assert (uniform.min(), uniform.max()) == pytest.approx((-0.1, 0.1), rel=0.001)
    assert not draw("adaptive_softmax/cutoff_0/cluster_W").any()
    assert (draw("layer_0/ff/LayerNorm/gamma") == 1).all()
    assert (draw(kernel) == draw(kernel)).all() and (draw(kernel) != draw(kernel, seed=1)).any()


@pytest.mark.slow
def test_each_block_of_a_large_table_has_values_of_its_own():
    config = ModelConfig(n_layer=1, vocab_size=3 * 2**15 - 1)
    name = "adaptive_embed/lookup_table"
    table, again = (initial_values(InitConfig())(name, specs(config)[name]) for _ in range(2))
    assert (table == again).all()
    assert table.std(axis=1) == pytest.approx(0.02, rel=0.2)
    assert len(np.unique(table[:, :4], axis=0)) == len(table)


def test_the_base_models_size():
    cutoffs = (0, 19997, 39997, 199997, 267735)
    base = ModelConfig(untie_r=True, vocab_size=267735, cutoffs=cutoffs)
    assert count_parameters(base) == 191_965_658


@pytest.mark.parametrize(("same_length", "hide_empty"), [(True, False), (False, True)])
def test_a_cache_for_short_texts_scores_the_same(same_length, hide_empty):
    model, context = build(SMALL, random_values(SMALL)), ContextConfig(4, 20, same_length, 9)
    whole, short = (Cached(model, 2, context, hide_empty, longest) for longest in (None, 8))
    [batch] = segments(SMALL, 7, 7)
    np.testing.assert_allclose(short(batch), whole(batch), atol=1e-5)


@pytest.mark.parametrize(
    "fields",
    [
        {"vocab_size": "30"},
        {"vocab_size": 2**31},
        {"cutoffs": [0, 0.5, 1]},
        {"cutoffs": None},
        {"layer_norm_epsilon": 0},
        {"layer_norm_epsilon": float("nan")},
        {"activation": "swish"},
    ],
)
def test_a_field_that_describes_no_model_is_named(fields):
    with pytest.raises(UserError, match=f"{''.join(fields)}.? must be"):
        ModelConfig(**fields)
