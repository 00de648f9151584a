"""After the first step, training traces, compiles and fetches no more than it must.

These tests run the GPU's code on the CPU, with --execution=xla.
"""

import collections
import os
import re
from typing import NamedTuple

import pytest
import tensorflow as tf
import tiny
from running import soak
from support import run_here, run_process

from transformer_xl.config.model_options import ContextConfig, DropoutConfig, ModelConfig
from transformer_xl.model import TransformerXL
from transformer_xl.nn.execution import Execution
from transformer_xl.nn.initialization import zeros
from transformer_xl.training.gradients import GradientAccumulator
from transformer_xl.training.step import Trainer

# What XLA compiles.

PRECISIONS = ["--amp --amp_dtype=float16", soak("--amp --amp_dtype=bfloat16"), soak("--noamp")]
LOG_EACH_COMPILATION = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "xla_compiler=1"}


class Compilations(NamedTuple):
    """How often each function was compiled in a run."""

    in_first_step: collections.Counter  # With the validation after that step.
    later: collections.Counter


def count_compilations(log):
    return collections.Counter(re.findall(r"::CompileFunction (\w+)", log))


@pytest.fixture(scope="module", params=PRECISIONS)
def compilations(request, tiny_corpus, tmp_path_factory):
    """The run wraps around through a short segment, and its clusters vary from batch to batch."""
    options = tiny.BUSY | {
        "n_layer": 2,
        "log_interval": 1,
        "eval_interval": 1,
        "eval_batch_size": 4,
        "jit_optimizer": True,
        "execution": "xla",
    }
    flags = tiny.train_flags(tiny_corpus, tmp_path_factory.mktemp("run") / "model", **options)
    log = run_process(*flags, *request.param.split(), env=os.environ | LOG_EACH_COMPILATION).stderr
    first_step, _, later = log.partition("Validation at step 1:")
    assert count_compilations(first_step)
    assert "Validation at step 12:" in later
    return Compilations(count_compilations(first_step), count_compilations(later))


@pytest.mark.slow
def test_all_layers_share_their_programs(compilations):
    """A few functions are compiled a second time, but for another shape."""
    assert max(compilations.in_first_step.values()) <= 2


@pytest.mark.slow
def test_no_function_of_the_first_step_is_compiled_again(compilations):
    assert not compilations.later.keys() & compilations.in_first_step.keys()


@pytest.mark.slow
def test_later_steps_compile_at_most_two_functions_once_each(compilations):
    """So small a batch may lack a cluster. Its function is compiled when it first occurs."""
    assert len(compilations.later) <= 2
    assert all(count == 1 for count in compilations.later.values())


# What TensorFlow traces, and what the host fetches from the device.


class WatchedRun:
    """A run's trainer, and the steps after which the host fetched a tensor."""

    def __init__(self, patch):
        self.trainer = None
        self.steps_with_fetches = set()
        tensor_type = type(tf.constant(0))
        fetch = tensor_type._numpy
        train_step = Trainer.train_step

        def watched_fetch(tensor):
            if self.trainer:
                self.steps_with_fetches.add(self.trainer.progress.step)
            return fetch(tensor)

        def watched_step(trainer, *batches):
            self.trainer = trainer
            train_step(trainer, *batches)

        patch.setattr(tensor_type, "_numpy", watched_fetch)
        patch.setattr(Trainer, "train_step", watched_step)


@pytest.fixture(scope="module")
def watched_run(tiny_corpus, tmp_path_factory):
    """Twelve steps, with a log line after every six."""
    options = tiny.BUSY | {"log_interval": 6, "save_steps": 0, "execution": "xla"}
    flags = tiny.train_flags(tiny_corpus, tmp_path_factory.mktemp("run") / "model", **options)
    with pytest.MonkeyPatch.context() as patch:
        watched = WatchedRun(patch)
        run_here(*flags)
    return watched


@pytest.mark.slow
def test_the_host_fetches_tensors_only_for_log_lines(watched_run):
    while_tracing = {0}
    assert watched_run.steps_with_fetches - while_tracing == {6, 12}


@pytest.mark.slow
def test_the_functions_of_a_step_are_traced_once(watched_run):
    assert watched_run.trainer.run_micro_batch.experimental_get_tracing_count() == 1
    assert watched_run.trainer.run_optimizer.experimental_get_tracing_count() == 1


# The shapes of the matrix products.


def widths_of_matrix_products(graph):
    """Returns the last dimension of every matrix product in the functions that `graph` calls."""
    functions = graph.as_graph_def(add_shapes=True).library.function
    products = [node for function in functions for node in function.node_def if "MatMul" in node.op]
    shapes = [shape for node in products for shape in node.attr["_output_shapes"].list.shape]
    return {shape.dim[-1].size for shape in shapes}


def test_the_base_models_matrix_products_suit_tensor_cores():
    """Tensor cores need widths that are multiples of 8. Only the vocabulary's last block is not."""
    config = ModelConfig(n_layer=1, vocab_size=267_735, cutoffs=(0, 19997, 39997, 199997, 267_735))
    model = TransformerXL(config, zeros, Execution(xla=True, dtype="float16"))
    accumulator = GradientAccumulator(model, ContextConfig(), DropoutConfig(), model.weights, 4)
    ids = tf.zeros((4, 192), tf.int32)
    seeds = tf.zeros(accumulator.seeds_shape, tf.int64)
    step = tf.function(lambda *batch: accumulator.accumulate(accumulator.send(*batch), 1.0))

    widths = widths_of_matrix_products(step.get_concrete_function(ids, ids, seeds).graph)

    assert {512, 392, 20_000} < widths  # d_model, the positional encoding, and the softmax's head.
    last_cluster_size = 267_735 - 199_997
    block_size = 32_768
    assert {width for width in widths if width % 8} == {last_cluster_size % block_size}
