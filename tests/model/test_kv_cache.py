"""The KV cache gives the losses of a model that has no cache."""

import dataclasses

import numpy as np
import pytest
from model_runs import (
    SMALL,
    Inference,
    Segment,
    build,
    numpy_losses,
    random_segments,
    random_weights,
)
from numpy_model import VARIANTS, NumpyModel

from transformer_xl.config.model_options import ContextConfig
from transformer_xl.nn.execution import Execution


def assert_matches_numpy(config, context, batch_size, tokens, execution=None):
    weights = random_weights(config)
    inference = Inference(build(config, weights, execution), batch_size, context)
    numpy_models = [NumpyModel(config, context, weights) for _ in range(batch_size)]
    for segment in random_segments(config, context.tgt_len, tokens, batch_size):
        expected = numpy_losses(numpy_models, segment)
        np.testing.assert_allclose(inference(segment), expected, atol=1e-4)


@pytest.mark.parametrize("mem_len", [0, 2, 7])
@pytest.mark.parametrize("same_length", [False, True])
def test_short_segments_equal_a_plain_loop_over_queries_and_keys(mem_len, same_length):
    assert_matches_numpy(SMALL, ContextConfig(3, mem_len, same_length), batch_size=2, tokens=15)


@pytest.mark.parametrize("variant", VARIANTS)
def test_decoding_single_tokens_in_bands_matches_numpy(variant):
    execution = Execution(xla_inference=True)
    assert execution.banded_decoding
    config = dataclasses.replace(SMALL, **VARIANTS[variant])
    assert_matches_numpy(config, ContextConfig(1, 4), 1, tokens=8, execution=execution)


def test_one_long_segment_equals_short_ones_with_memory_enough():
    model = build(SMALL)
    at_once = Inference(model, 2, ContextConfig(12, 12, same_length=True))
    in_segments = Inference(model, 2, ContextConfig(4, 12, same_length=True))
    [whole_text] = random_segments(SMALL, 12, 12)
    losses = np.hstack([in_segments(segment) for segment in random_segments(SMALL, 4, 12)])
    np.testing.assert_allclose(losses, at_once(whole_text), atol=1e-5)


def test_a_snapshot_after_a_short_segment_goes_on_in_a_cache_of_another_shape():
    model = build(dataclasses.replace(SMALL, ngram_rows=13, ngram_order=5))
    [text] = random_segments(SMALL, 20, 20, batch_size=1)
    one = Inference(model, 1, ContextConfig(4, 6, same_length=True))
    three = Inference(model, 3, ContextConfig(7, 6, same_length=True))
    expected = one(text)[:, 11:]

    one.runner.restore()
    one.runner.read(text.inputs[:, :11])
    three.runner.restore(one.runner.snapshot())
    rest = Segment(*(np.tile(ids[:, 11:], (3, 1)) for ids in text))
    np.testing.assert_allclose(three(rest), np.tile(expected, (3, 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("same_length", "hide_empty", "pre_lnorm"), [(True, False, True), (False, True, False)]
)
def test_a_cache_that_stores_only_a_short_texts_slots_scores_the_same(
    same_length, hide_empty, pre_lnorm
):
    model = build(dataclasses.replace(SMALL, pre_lnorm=pre_lnorm))
    context = ContextConfig(4, 20, same_length, clamp_len=9)
    [text] = random_segments(SMALL, 7, 7)
    whole = Inference(model, 2, context, hide_empty)
    short = Inference(model, 2, context, hide_empty, max_length=8)
    np.testing.assert_allclose(short(text), whole(text), atol=1e-5)
