"""The steps that gpu_replay.py exports, each as one function that is made of the product's parts.

Import this module once TensorFlow has started.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gpu_model import EVALUATION_CONTEXT, auto_settings, base_settings, new_trainer, random_batch

from transformer_xl.config.command_settings import RunSettings
from transformer_xl.config.model_options import ModelConfig
from transformer_xl.inference.kv_cache import KVCache
from transformer_xl.inference.runner import RunnerConfig
from transformer_xl.model import TransformerXL
from transformer_xl.nn.execution import choose_execution
from transformer_xl.nn.initialization import zeros
from transformer_xl.training.gradients import MicroBatch

_LOSS_SCALE = 1024.0


class GpuStep(NamedTuple):
    """One step of training or evaluation, on a batch of random ids."""

    model: TransformerXL
    function: Callable[..., list[tf.Tensor]]
    inputs: list[tf.Tensor]  # The function's arguments, as int64. The first is the ids.
    sizes: dict[str, Any]  # The model's flags, and "batch_size" and "trains".


def build_step(
    job: str, precision: str, n_layer: int | None, max_batch_size: int | None
) -> GpuStep:
    """Returns a job's step. The last two arguments make it smaller, for a trial on a CPU."""
    flags: dict[str, Any] = {"execution": "xla", "tf32": precision != "float32", "amp": False}
    if precision in ("float16", "bfloat16"):
        flags |= {"amp": True, "amp_dtype": precision}
    if n_layer:
        flags["n_layer"] = n_layer
    settings, config = auto_settings(**flags) if job == "auto" else base_settings(**flags)

    trains = not job.startswith("eval_")
    batch_size = settings.train.micro_batch_size if trains else int(job.removeprefix("eval_"))
    if max_batch_size:
        batch_size = min(batch_size, max_batch_size)
    build = _training_step if trains else _evaluation_step
    return build(settings, config, batch_size)


def _training_step(settings: RunSettings, config: ModelConfig, batch_size: int) -> GpuStep:
    """The step accumulates the gradients of one micro-batch, and runs the optimizers."""
    model = TransformerXL(config, zeros, choose_execution(settings.device))
    train = dataclasses.replace(settings.train, train_batch_size=batch_size, batch_chunk=1)
    trainer = new_trainer(model, dataclasses.replace(settings, train=train))
    early_learning_rate = settings.optimizer.learning_rate / 100  # As in the warm-up.

    def train_step(
        ids: tf.Tensor, labels: tf.Tensor, dropout_seeds: tf.Tensor, *routes: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns each token's loss, and the logarithm of the gradient's norm."""
        loss_scale = tf.constant(_LOSS_SCALE)
        micro_batch = MicroBatch(ids, labels, dropout_seeds, routes)
        result = trainer.accumulator.accumulate(micro_batch, loss_scale)
        learning_rate = tf.constant(early_learning_rate)
        norm = trainer.optimizer.apply(learning_rate, 1 / loss_scale)
        if trainer.ngram_optimizer:
            trainer.ngram_optimizer.apply(
                result.ngram_gradients, learning_rate, 1 / loss_scale, tf.math.is_finite(norm)
            )
        # With the logarithm, one absolute tolerance suits both outputs.
        return [result.losses, tf.math.log(norm)]

    ids, labels = random_batch(config, batch_size, settings.context.tgt_len)
    dropout_seeds = np.random.default_rng(0).integers(2**63, size=trainer.accumulator.seeds_shape)
    inputs = _as_int64([ids, labels, dropout_seeds, *model.softmax.blocks.route(labels)])
    sizes = vars(config) | vars(settings.context) | vars(settings.dropout)
    return GpuStep(model, train_step, inputs, sizes | {"batch_size": batch_size, "trains": True})


def _evaluation_step(settings: RunSettings, config: ModelConfig, batch_size: int) -> GpuStep:
    """The step reads one segment through the KV cache, and returns each token's loss."""
    model = TransformerXL(config, zeros, choose_execution(settings.device, inference_only=True))
    cache = KVCache(model, RunnerConfig(batch_size, EVALUATION_CONTEXT))

    def evaluate(ids: tf.Tensor, *routes: tf.Tensor) -> list[tf.Tensor]:
        return [model.softmax.losses(cache(ids).hidden, routes)]

    ids, labels = random_batch(config, batch_size, EVALUATION_CONTEXT.tgt_len)
    inputs = _as_int64([ids, *model.softmax.blocks.route(labels)])
    sizes = vars(config) | vars(EVALUATION_CONTEXT) | vars(settings.dropout)
    return GpuStep(model, evaluate, inputs, sizes | {"batch_size": batch_size, "trains": False})


def _as_int64(arrays: Sequence[Any]) -> list[tf.Tensor]:
    return [tf.cast(array, tf.int64) for array in arrays]


class CompiledStep(NamedTuple):
    """A step as one XLA program, whose arguments are the step's inputs and then `variables`."""

    stablehlo: str
    variables: list[tf.Variable]


def compile_step(step: GpuStep) -> CompiledStep:
    """Traces the step with `TensorSpec`s, because real tensors would become constants in it."""
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in step.inputs]
    function = tf.function(step.function, jit_compile=True, autograph=False)
    concrete = function.get_concrete_function(*specs)
    by_handle = {id(variable.handle): variable for variable in concrete.variables}
    variables = [by_handle[id(handle)] for handle in concrete.captured_inputs]
    stablehlo = function.experimental_get_compiler_ir(*specs)(stage="stablehlo")
    return CompiledStep(stablehlo, variables)


def weight_names(model: TransformerXL) -> dict[int, str]:
    """Returns a name for each weight's variable, by its `id`. A 16-bit copy gets the same name."""
    return {
        id(shard): f"{name}/{number}"
        for weights in (model.weights, model.compute_weights)
        for name, shards in weights.variables.items()
        for number, shard in enumerate(shards)
    }


def run_in_tensorflow(step: GpuStep, times: int) -> list[np.ndarray]:
    """Returns the outputs of each run. As in the product, each layer is a program of its own."""
    function = tf.function(step.function, autograph=False)
    return [np.hstack(function(*step.inputs)) for _ in range(times)]
