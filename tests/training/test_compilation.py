"""The GPU's path, forced on the CPU: once warm, nothing is traced, compiled or fetched again."""

import os
import re
import subprocess
import sys

import pytest
import tensorflow as tf
import tiny
from running import soak
from support import MAIN, run_here

from transformer_xl.config.model_options import ContextConfig, DropoutConfig, ModelConfig
from transformer_xl.model import TransformerXL
from transformer_xl.nn.execution import Execution
from transformer_xl.nn.initialization import zeros
from transformer_xl.training.gradients import GradientAccumulator
from transformer_xl.training.step import Trainer


@pytest.mark.parametrize(
    "precision", ["--amp --amp_dtype=float16", soak("--amp --amp_dtype=bfloat16"), soak("--noamp")]
)
@pytest.mark.slow
def test_nothing_compiles_after_the_first_step(precision, tiny_corpus, tmp_path):
    """The run wraps around through a short segment, and its clusters vary from batch to batch."""
    options = tiny.BUSY | {
        "n_layer": 2,
        "log_interval": 1,
        "eval_interval": 1,
        "eval_batch_size": 4,
        "jit_optimizer": True,
    }
    flags = tiny.train_flags(tiny_corpus, tmp_path / "m", **options, execution="xla")
    verbose = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "xla_compiler=1"}
    command = [sys.executable, MAIN, *flags, *precision.split()]
    result = subprocess.run(command, env=os.environ | verbose, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]

    warm_up, _, later = result.stderr.partition("Validation after 1 updates")
    compiled = re.findall(r"::CompileFunction (\w+)", warm_up)
    # A layer's programs serve all layers, so few are compiled twice, and those for other shapes.
    assert compiled and max(map(compiled.count, compiled)) <= 2
    assert "Validation after 12 updates" in later
    # So small a batch may lack a cluster, whose block is then compiled when it first comes.
    late = re.findall(r"::CompileFunction (\w+)", later)
    assert not set(late) & set(compiled)
    assert len(set(late)) == len(late) <= 2


@pytest.mark.slow
def test_one_trace_and_no_fetch_between_log_lines(tiny_corpus, tmp_path, monkeypatch):
    tensor_type, fetches, trainers = type(tf.constant(0)), [], []
    fetch = tensor_type._numpy
    train_step = Trainer.train_step

    def watched_fetch(tensor):
        fetches.append(trainers[0].progress.step)
        return fetch(tensor)

    def watched_step(trainer, *batches):
        if not trainers:
            trainers.append(trainer)
            monkeypatch.setattr(tensor_type, "_numpy", watched_fetch)
        train_step(trainer, *batches)

    monkeypatch.setattr(Trainer, "train_step", watched_step)
    options = tiny.BUSY | {"log_interval": 6, "save_steps": 0, "execution": "xla"}
    run_here(*tiny.train_flags(tiny_corpus, tmp_path / "m", **options))
    assert set(fetches) - {0} == {6, 12}  # Step 0 traces.
    for function in (trainers[0].run_micro_batch, trainers[0].run_optimizer):
        assert function.experimental_get_tracing_count() == 1


def test_the_base_models_products_suit_tensor_cores():
    """Rows in memory are multiples of 8 long, but for what is left at the end of the vocabulary."""
    config = ModelConfig(n_layer=1, vocab_size=267_735, cutoffs=(0, 19997, 39997, 199997, 267_735))
    model = TransformerXL(config, zeros, Execution(xla=True, dtype="float16"))
    accumulator = GradientAccumulator(model, ContextConfig(), DropoutConfig(), model.weights, 4)
    ids = tf.zeros((4, 192), tf.int32)
    seeds = tf.zeros(accumulator.seeds_shape, tf.int64)
    step = tf.function(lambda *batch: accumulator.accumulate(accumulator.send(*batch), 1.0))
    graph = step.get_concrete_function(ids, ids, seeds).graph
    widths = {
        shape.dim[-1].size
        for function in graph.as_graph_def(add_shapes=True).library.function
        for node in function.node_def
        if "MatMul" in node.op
        for shape in node.attr["_output_shapes"].list.shape
    }
    assert {512, 392, 20_000} < widths
    assert {width for width in widths if width % 8} == {67_738 % 32_768}
