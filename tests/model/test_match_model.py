"""The match model: its distribution is a true one, it sees no future, and it learns to copy."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
import tensorflow as tf
from model_runs import (
    SMALL,
    Inference,
    Segment,
    Training,
    build,
    numpy_losses,
    random_weights,
    segments_of,
)
from numpy_model import NumpyModel

from transformer_xl.config.model_options import (
    ContextConfig,
    DropoutConfig,
    InitConfig,
    ModelConfig,
)
from transformer_xl.config.training_options import OptimizerConfig, TrainConfig
from transformer_xl.distributed.backend import DistributedBackend
from transformer_xl.inference.runner import whole_distribution
from transformer_xl.model import TransformerXL
from transformer_xl.nn.dropout import Dropout
from transformer_xl.nn.execution import Execution
from transformer_xl.nn.initialization import initial_values
from transformer_xl.nn.match_model import forget_at_random
from transformer_xl.training.step import Trainer

CONTEXT = ContextConfig(4, 4, same_length=True)
# Two texts whose second half repeats the first. The second text's repeat lies outside the window.
TEXT = np.random.default_rng(0).integers(30, size=(2, 28), dtype=np.int32)
TEXT[0, 12:] = np.tile(TEXT[0, :12], 2)[:16]
TEXT[1, 17:] = TEXT[1, :11]


@pytest.fixture(scope="module", params=[SMALL.cutoffs, ()], ids=["adaptive", "full softmax"])
def config(request):
    return dataclasses.replace(SMALL, n_layer=1, cutoffs=request.param, match_window=16)


@pytest.fixture(scope="module")
def expected(config):
    numpy_models = [NumpyModel(config, CONTEXT, random_weights(config)) for _ in TEXT]
    return np.hstack([numpy_losses(numpy_models, part) for part in segments_of(TEXT, 4)])


@pytest.fixture(scope="module")
def shared_inference(config):
    return Inference(build(config), 2, CONTEXT)


@pytest.fixture
def runner(shared_inference):
    shared_inference.runner.restore()
    return shared_inference.runner


def test_training_has_numpys_losses(config, expected):
    training = Training(build(config), CONTEXT)
    losses = np.hstack([training(segment) for segment in segments_of(TEXT, 4)])
    np.testing.assert_allclose(losses, expected, atol=1e-4)


@pytest.mark.parametrize("hidden", [False, True], ids=["from counts", "from votes"])
def test_evaluation_has_numpys_losses(runner, expected, hidden):
    losses = runner.read(TEXT[:, :-1], TEXT[:, 1:], hidden=hidden).losses
    np.testing.assert_allclose(losses, expected, atol=1e-4)


def test_decoding_has_numpys_losses(config, runner, expected):
    for position in range(TEXT.shape[1] - 1):
        log_probs = whole_distribution(runner.decode(TEXT[:, position]), config)
        losses = -log_probs[[0, 1], TEXT[:, position + 1]]
        np.testing.assert_allclose(losses, expected[:, position], atol=1e-4)


def test_every_distribution_sums_to_one(config, runner):
    outputs = runner.read(TEXT, outputs=True).outputs.reshape(-1, config.d_output)
    [log_probs] = runner.backend.distributions(outputs)
    np.testing.assert_allclose(np.exp(log_probs).sum(axis=1), 1, atol=1e-5)


def test_no_token_sees_its_future(runner):
    """Position 21 is the second of its segment, so later tokens lie in the same slots."""
    changed = TEXT.copy()
    changed[:, 22:] = (changed[:, 22:] + 1) % 30
    before = runner.read(TEXT[:, :-1], TEXT[:, 1:]).losses
    runner.restore()
    after = runner.read(changed[:, :-1], TEXT[:, 1:]).losses
    np.testing.assert_array_equal(after[:, :22], before[:, :22])
    assert (after[:, 22] != before[:, 22]).all()


def test_a_snapshot_carries_the_window(runner, expected):
    runner.read(TEXT[:, :14])
    snapshot = runner.snapshot()
    runner.restore()
    runner.restore(snapshot)
    losses = runner.read(TEXT[:, 14:-1], TEXT[:, 15:]).losses
    np.testing.assert_allclose(losses, expected[:, 14:], atol=1e-4)


def test_dropout_cuts_the_oldest_ids_from_about_its_fraction_of_the_sequences():
    dropout = Dropout(0.25, tf.constant([[3, 5]], tf.uint32))
    is_kept = forget_at_random(tf.ones((2000, 500)), dropout).numpy() == 1
    assert (np.sort(is_kept, axis=1) == is_kept).all()
    assert (~is_kept.all(axis=1)).mean() == pytest.approx(0.25, abs=0.03)
    assert (is_kept.sum(axis=1) < 10).mean() > 0.1


@pytest.fixture(scope="module")
def trained_inference():
    """A tiny model, trained on random tokens of which half of the sequences repeat themselves."""
    config = ModelConfig(1, 16, 16, 1, 8, 16, match_window=64, vocab_size=50)
    context = ContextConfig(16, 4)
    model = TransformerXL(config, initial_values(InitConfig()), Execution(cpu_workers=1))
    trainer = Trainer(
        model,
        DistributedBackend(),
        train=TrainConfig(train_batch_size=16, train_steps=150),
        optimizer=OptimizerConfig(optimizer="adam", warmup_steps=10),
        context=context,
        dropout=DropoutConfig(dropout=0.0),
        seed=0,
    )
    text = np.random.default_rng(0).integers(50, size=(16, 16 * 151 + 1), dtype=np.int32)
    text[:8] = np.repeat(text[:8, :2400].reshape(8, -1, 40), 2, axis=1).reshape(8, -1)[:, :2417]
    segments = segments_of(text, 16)
    for segment, upcoming in itertools.pairwise(segments):
        trainer.train_step([segment], upcoming)
    return Inference(model, 8, context)


def test_on_uniformly_random_tokens_the_loss_stays_at_ln_v(trained_inference):
    text = np.random.default_rng(1).integers(50, size=(8, 1001), dtype=np.int32)
    trained_inference.runner.restore()
    loss = trained_inference(Segment(text[:, :-1], text[:, 1:])).mean()
    assert math.log(50) - 0.01 < loss < math.log(50) + 0.1


def test_it_copies_from_far_beyond_the_memory(trained_inference):
    text = np.tile(np.random.default_rng(2).integers(50, size=(8, 40), dtype=np.int32), 2)
    trained_inference.runner.restore()
    losses = trained_inference(Segment(text[:, :-1], text[:, 1:]))
    assert losses[:, 45:].mean() < 0.5
