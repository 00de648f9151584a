"""Runs a model with random weights in the ways that training and inference do."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from transformer_xl.config.model_options import DropoutConfig, ModelConfig
from transformer_xl.inference.runner import RunnerConfig
from transformer_xl.inference.tensorflow_backend import TensorFlowBackend
from transformer_xl.model import TransformerXL
from transformer_xl.nn.execution import Execution
from transformer_xl.nn.initialization import zeros
from transformer_xl.nn.padding import padded
from transformer_xl.nn.weight_specs import weight_specs
from transformer_xl.training.gradients import GradientAccumulator

SIZE = {"n_layer": 2, "d_model": 8, "d_embed": 8, "n_head": 2, "d_head": 3, "d_inner": 10}
SMALL = ModelConfig(**SIZE, vocab_size=30, cutoffs=(0, 7, 15, 30))
NO_DROPOUT = DropoutConfig(0.0, match_dropout=0.0)


class Segment(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray


def random_weights(config, seed=0):
    """Large values, so that every weight has a clear effect on the loss."""
    generator = np.random.default_rng(seed)
    return {
        name: generator.normal(spec.init == "ones", 0.4, spec.shape).astype(np.float32)
        for name, spec in weight_specs(config).items()
    }


def build(config, weights=None, execution=None):
    weights = weights or random_weights(config)
    return TransformerXL(config, lambda name, spec: weights[name], execution or Execution())


def random_segments(config, tgt_len, tokens, batch_size=2):
    """Consecutive segments of random texts. The last one may be short."""
    generator = np.random.default_rng(1)
    text = generator.integers(config.vocab_size, size=(batch_size, tokens + 1), dtype=np.int32)
    return segments_of(text, tgt_len)


def segments_of(text, tgt_len):
    inputs = text[:, :-1]
    labels = text[:, 1:]
    starts = range(0, inputs.shape[1], tgt_len)
    return [Segment(inputs[:, i : i + tgt_len], labels[:, i : i + tgt_len]) for i in starts]


def numpy_losses(numpy_models, segment):
    """Each sequence of the batch has a NumPy model of its own."""
    return np.array(
        [model.losses(*row) for model, *row in zip(numpy_models, *segment, strict=True)]
    )


class Inference:
    """Returns the losses of one segment after another, through the KV cache."""

    def __init__(self, model, *config, **options):
        self.runner = TensorFlowBackend(model).runner(RunnerConfig(*config, **options))

    def __call__(self, segment):
        return self.runner.read(*segment).losses


class Training:
    """Returns the losses of one segment after another, through the forward and backward pass."""

    def __init__(self, model, context, dropout=NO_DROPOUT, *, batch_size=2, recompute=False):
        self.totals = model.weights.without_ngrams().zeros_like()
        self.tgt_len = context.tgt_len
        accumulator = GradientAccumulator(
            model, context, dropout, self.totals, batch_size, recompute=recompute
        )
        self.memories = accumulator.memories
        self.seeds = np.random.default_rng(2).integers(2**63, size=accumulator.seeds_shape)
        self.run = tf.function(
            lambda *batch: accumulator.accumulate(accumulator.send(*batch), 1.0), autograph=False
        )

    def __call__(self, segment):
        self.totals.assign(zeros)
        result = self.run(*(padded(ids, self.tgt_len) for ids in segment), self.seeds)
        return result.losses.numpy().reshape(-1, self.tgt_len)[:, : segment.labels.shape[1]]

    def gradients(self):
        """Those of the last segment's mean loss."""
        return {name: self.totals.to_numpy(name) for name in self.totals.specs}
