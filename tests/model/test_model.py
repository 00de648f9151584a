"""The model against a plain one in NumPy, and against other implementations' faults."""

import copy
import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_runs import (
    SMALL,
    Inference,
    Segment,
    Training,
    build,
    numpy_losses,
    random_segments,
    random_weights,
)
from numpy_model import VARIANTS, NumpyModel

from transformer_xl.checkpoints import architecture
from transformer_xl.checkpoints.description import differences
from transformer_xl.config.model_options import ContextConfig, DropoutConfig, ModelConfig
from transformer_xl.nn.execution import Execution
from transformer_xl.nn.weight_specs import count_parameters, weight_specs
from transformer_xl.system.errors import UserError

PRE_NORM_GELU = {"pre_lnorm": True, "activation": "gelu"}


@st.composite
def architectures(draw):
    switches = ("untie_r", "tie_weight", "proj_share_all_but_first", "proj_same_dim")
    return ModelConfig(
        d_model=draw(st.sampled_from([6, 12])),
        n_layer=draw(st.integers(1, 2)),
        d_embed=draw(st.sampled_from([12, 9])),
        n_head=draw(st.integers(1, 3)),
        d_head=draw(st.sampled_from([3, 4, 16])),
        d_inner=7,
        div_val=draw(st.sampled_from([1, 2, 3])),
        vocab_size=23,
        cutoffs=draw(st.sampled_from([(0, 5, 11, 23), (), (0, 9, 23), (0, 23)])),
        **draw(st.sampled_from(list(VARIANTS.values()))),
        **{switch: draw(st.booleans()) for switch in switches},
    )


contexts = st.builds(
    ContextConfig, st.integers(1, 5), st.integers(0, 7), st.booleans(), st.sampled_from([-1, 3])
)


def assert_losses_and_gradients_match_numpy(config, context):
    weights = random_weights(config)
    model = build(config, weights)
    inference = Inference(model, 2, context)
    training = Training(model, context)
    numpy_models = [NumpyModel(config, context, weights) for _ in range(2)]
    for segment in random_segments(config, context.tgt_len, 13):  # Most end in a short segment.
        before_last_segment = copy.deepcopy(numpy_models)
        expected = numpy_losses(numpy_models, segment)
        np.testing.assert_allclose(inference(segment), expected, atol=1e-4)
        np.testing.assert_allclose(training(segment), expected, atol=1e-4)

    def loss_after_moving(name, change):
        moved_models = copy.deepcopy(before_last_segment)
        for moved in moved_models:
            moved.weights[name] += change
        return numpy_losses(moved_models, segment).mean()

    for name, gradient in training.gradients().items():
        step = 1e-6 * np.random.default_rng(3).normal(size=gradient.shape)
        slope = (loss_after_moving(name, step) - loss_after_moving(name, -step)) / 2e-6
        assert (gradient * step / 1e-6).sum() == pytest.approx(slope, rel=2e-3, abs=2e-4), name


def test_two_layers_that_share_their_biases_match_numpy():
    assert_losses_and_gradients_match_numpy(SMALL, ContextConfig(3, 2))


@pytest.mark.slow
@settings(max_examples=4)
@given(architectures(), contexts)
def test_any_architecture_matches_numpy(config, context):
    assert_losses_and_gradients_match_numpy(config, context)


@given(architectures())
def test_the_architecture_can_be_read_off_the_shapes(config):
    config = dataclasses.replace(
        config, ngram_rows=0, match_window=0
    )  # Only our checkpoints have these.
    shapes = {name: spec.shape for name, spec in weight_specs(config).items()}
    found = architecture.from_shapes(shapes)
    assert weight_specs(found) == weight_specs(config)
    assert set(differences(found, vars(config))) <= {"div_val", "pre_lnorm", "activation"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "changes"), [("float16", {}), ("bfloat16", {}), ("float16", PRE_NORM_GELU)]
)
def test_amp_with_narrow_clusters_and_a_long_masked_memory_stays_close_to_float32(dtype, changes):
    config = dataclasses.replace(SMALL, d_embed=16, div_val=4, **changes)
    weights = random_weights(config)
    context = ContextConfig(4, 300, same_length=True)
    [segment] = random_segments(config, 4, 4)
    exact = numpy_losses([NumpyModel(config, context, weights) for _ in range(2)], segment).mean()
    model = build(config, weights, Execution(dtype=dtype))
    training = Training(model, context)
    assert Inference(model, 2, context)(segment).mean() == pytest.approx(exact, rel=0.02)
    assert training(segment).mean() == pytest.approx(exact, rel=0.02)
    assert all(np.isfinite(g).all() and g.dtype == "float32" for g in training.gradients().values())


def test_a_model_for_inference_keeps_its_weights_in_16_bits_alone():
    model = build(SMALL, execution=Execution(dtype="bfloat16", inference_only=True))
    assert model.compute_weights is model.weights
    assert model.weights.layers()[0].qkv_kernel.dtype == "bfloat16"


@pytest.fixture(scope="module", params=[{}, pytest.param(PRE_NORM_GELU, marks=pytest.mark.slow)])
def under_dropout(request):
    """A model, a segment, and the pass of training that has just read it."""
    model = build(dataclasses.replace(SMALL, **request.param))
    [segment] = random_segments(SMALL, 5, 5)
    training = Training(model, ContextConfig(5, 0), DropoutConfig(0.2, 0.3))
    return model, segment, training


def test_recomputing_gives_the_same_losses_and_gradients(under_dropout):
    model, segment, training = under_dropout
    recomputing = Training(model, ContextConfig(5, 0), DropoutConfig(0.2, 0.3), recompute=True)
    np.testing.assert_allclose(recomputing(segment), training(segment), atol=1e-6)
    for name, gradient in training.gradients().items():
        np.testing.assert_allclose(recomputing.gradients()[name], gradient, atol=1e-6)


def test_under_dropout_the_loss_changes_as_its_gradient_says(under_dropout):
    model, segment, training = under_dropout
    weights = random_weights(model.config)
    training(segment)
    gradients = training.gradients()
    norm = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values()))

    def loss_at(distance):
        model.weights.assign(lambda name, _: weights[name] + distance * gradients[name] / norm)
        return training(segment).mean()

    slope = (loss_at(1e-3) - loss_at(-1e-3)) / 2e-3
    loss_at(0)  # Other tests use this model.
    assert slope == pytest.approx(norm, rel=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "in_embeddings", "in_output"), [("dropin", 0.4, 0), ("dropfinal", 0, 0.4)]
)
def test_the_embeddings_and_the_output_have_their_own_dropout_rates(flag, in_embeddings, in_output):
    training = Training(build(SMALL), ContextConfig(60, 60), DropoutConfig(0.0, **{flag: 0.4}))
    [segment] = random_segments(SMALL, 60, 60)
    output = training.run(*segment, training.seeds).hidden.numpy()
    embeddings = training.memories["memory/layer_0"].numpy()
    assert (embeddings == 0).mean() == pytest.approx(in_embeddings, rel=0.15)
    assert (output == 0).mean() == pytest.approx(in_output, rel=0.15)


def test_no_token_sees_its_future():
    inference = Inference(build(SMALL), 2, ContextConfig(3, 7))
    first, last = random_segments(SMALL, 3, 6)

    def losses_of_last(inputs):
        inference.runner.restore()
        inference(first)
        return inference(Segment(inputs, last.labels))

    before = losses_of_last(last.inputs)
    after = losses_of_last((last.inputs + np.int32([0, 0, 1])) % SMALL.vocab_size)
    np.testing.assert_array_equal(after[:, :2], before[:, :2])
    assert (after[:, 2] != before[:, 2]).all()


def test_the_base_model_has_nvidias_number_of_parameters():
    cutoffs = (0, 19997, 39997, 199997, 267735)
    base = ModelConfig(untie_r=True, vocab_size=267735, cutoffs=cutoffs)
    assert count_parameters(base) == 191_965_658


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
