"""Counts the launches, copies, waits and memory of the base model under --amp, on a mock GPU.

The mock is a set of CUDA libraries that count calls and compute nothing. The real TensorFlow
places, compiles and allocates on it as on an A100. So these figures are counts, and not timings.

The mock's libraries must be in place when a process starts. So this script starts itself again
under the mock, once for training and once for inference.
"""

import argparse
import ctypes
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gpu_model import EVALUATION_CONTEXT, base_settings, new_trainer, random_batch
from measure import GB, ROOT, SHARED, print_table, run, write_json

from transformer_xl import load
from transformer_xl.nn.execution import choose_execution
from transformer_xl.system import startup

Counts = dict[str, float]  # By the title of a row in the table.


# Reading the mock.


class MockCounters(NamedTuple):
    """The mock's counters, in the order of its array `fake_counts`."""

    kernels: float
    matrix_products: float
    copies_to_device: float
    copies_to_host: float
    copies_on_device: float
    bytes_copied_on_device: float
    memsets: float
    synchronizations: float
    times_idle: float
    idle_microseconds: float
    graphs: float
    all_reduces: float
    all_reduce_bytes: float
    modules: float
    reserved_bytes: float

    @property
    def launches(self) -> float:
        """All the work that the host gives the device, but for copies between the two."""
        return self.kernels + self.matrix_products + self.memsets + self.copies_on_device

    @property
    def copies_either_way(self) -> float:
        return self.copies_to_device + self.copies_to_host


def read_counters() -> MockCounters:
    array_type = ctypes.c_double * len(MockCounters._fields)
    return MockCounters(*array_type.in_dll(ctypes.CDLL("libcuda.so.1"), "fake_counts"))


def cost_per_call(work: Callable[[int], object], repeats: int) -> MockCounters:
    """Returns how much `work(number)` adds to each counter, after a first call that compiles."""
    work(0)
    before = np.array(read_counters())
    for number in range(1, repeats + 1):
        work(number)
    after = np.array(read_counters())
    return MockCounters(*((after - before) / repeats).tolist())


def waits_for_the_device(step: Callable[[], object], launches_per_step: float) -> bool:
    """Returns whether the host waits for earlier work on the device before it launches a step.

    The device is given a kernel that runs for most of an hour, so it is of no use afterwards. A
    host that does not wait launches the step all the same, however slow that host is.
    """
    import tensorflow as tf

    kernel_microseconds = ctypes.c_double.in_dll(ctypes.CDLL("libcuda.so.1"), "fake_us")
    ones = tf.ones(2)
    kernel_microseconds.value = 3e9
    tf.negative(ones)
    kernel_microseconds.value = 0

    launches_before = read_counters().launches
    deadline = time.monotonic() + 120
    threading.Thread(target=step, daemon=True).start()
    while read_counters().launches - launches_before < launches_per_step / 2:
        if time.monotonic() >= deadline:
            return True
        time.sleep(0.05)
    return False


# What is counted. These functions run under the mock, and import TensorFlow once it has started.


def count_training(repeats: int) -> Counts:
    """Counts a training step of one micro-batch, at batch size 32."""
    import tensorflow as tf

    from transformer_xl.model import TransformerXL
    from transformer_xl.nn.initialization import zeros
    from transformer_xl.training.resource_check import MemoryNeed

    settings, config = base_settings()
    model = TransformerXL(config, zeros, choose_execution(settings.device))
    trainer = new_trainer(model, settings)

    def step(number: int) -> None:
        micro_batch = random_batch(config, 32, 192, seed=number)
        upcoming = random_batch(config, 32, 192, seed=number + 1)
        trainer.train_step([micro_batch], upcoming)

    cost = cost_per_call(step, repeats)
    peak_bytes = tf.config.experimental.get_memory_info("GPU:0")["peak"]
    estimated_bytes = MemoryNeed.of(config, settings, itemsize=2).tensor_bytes()
    waits_before_launching = waits_for_the_device(lambda: step(repeats + 1), cost.launches)
    return {
        "Training step: launches": cost.launches,
        "Training step: copies from the host": cost.copies_to_device,
        "Training step: copies to the host": cost.copies_to_host,
        "Training step: waits": cost.synchronizations + waits_before_launching,
        "Training: the allocator's peak, GB": peak_bytes / GB,
        "Training: the run's estimate of that peak, GB": estimated_bytes / GB,
    }


def count_inference(repeats: int, batch_sizes: Sequence[int]) -> Counts:
    """Counts the evaluation of one segment at each batch size, and the decoding of one token."""
    from transformer_xl.inference.runner import RunnerConfig
    from transformer_xl.inference.tensorflow_backend import TensorFlowBackend
    from transformer_xl.model import TransformerXL
    from transformer_xl.nn.initialization import zeros

    settings, config = base_settings()
    model = TransformerXL(config, zeros, choose_execution(settings.device, inference_only=True))

    def cost_of_evaluation(batch_size: int) -> MockCounters:
        runner = TensorFlowBackend(model).runner(RunnerConfig(batch_size, EVALUATION_CONTEXT))

        def evaluate(number: int) -> None:
            runner.read(*random_batch(config, batch_size, EVALUATION_CONTEXT.tgt_len, seed=number))

        return cost_per_call(evaluate, repeats)

    def cost_of_decoding() -> MockCounters:
        runner = TensorFlowBackend(model).runner(RunnerConfig(1, EVALUATION_CONTEXT))

        def decode(token: int) -> None:
            log_probs_of_cluster = runner.decode(np.array([token]))
            log_probs_of_cluster(0)  # Most tokens need only the head of the adaptive softmax.

        return cost_per_call(decode, repeats)

    costs = {f"Evaluation at batch {size}": cost_of_evaluation(size) for size in batch_sizes}
    costs["Decoding a token"] = cost_of_decoding()
    counts = {}
    for work, cost in costs.items():
        counts[f"{work}: launches"] = cost.launches
        counts[f"{work}: copies either way"] = cost.copies_either_way
    return counts


def write_tiny_model(folder: Path) -> None:
    """Writes a model folder with one narrow layer and a vocabulary of two words."""
    from transformer_xl.checkpoints import bundle
    from transformer_xl.checkpoints.model_folder import ModelFolder
    from transformer_xl.config.model_options import ModelConfig
    from transformer_xl.nn.initialization import zeros
    from transformer_xl.nn.weights import Weights
    from transformer_xl.vocabulary import Vocabulary

    config = ModelConfig(
        n_layer=1, d_model=32, d_embed=32, n_head=2, d_head=16, d_inner=32, vocab_size=2
    )
    weights = Weights(config, zeros)
    ModelFolder(folder).add(0, lambda prefix: bundle.write(prefix, {"": weights}, {}))
    Vocabulary.from_words(["<eos>", "word"]).save(folder)


def count_under_the_mock(part: str, tiny_model: Path, quick: bool) -> Counts:
    """Counts "training" or "inference". The first also writes `tiny_model`, for the second."""
    repeats = 2 if quick else 10
    if part == "training":
        startup.start_tensorflow()
        write_tiny_model(tiny_model)
        return count_training(repeats)

    load(tiny_model).score("word")  # This comes first, while nothing else has reserved memory.
    reserved_bytes = read_counters().reserved_bytes
    counts = count_inference(repeats, batch_sizes=(1,) if quick else (1, 16, 32))
    counts["load() of a tiny model: reserved memory, GB"] = reserved_bytes / GB
    return counts


# The command line.


def count_in_new_processes(mock_gpu: Path, quick: bool) -> Counts:
    """Runs this script under the mock for each part, and joins the counts that it prints."""
    os.environ["PYTHON"] = sys.executable  # The mock is built against this Python's TensorFlow.
    counts: Counts = {}
    with tempfile.TemporaryDirectory() as tiny_model:
        for part in ("training", "inference"):
            command = [mock_gpu, sys.executable, __file__, "--under_the_mock", part, tiny_model]
            if quick:
                command.append("--quick")
            counts |= run(command).last_json
    return counts


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    usual_mock = SHARED / "tools" / "gpu_stand_in" / "run"
    add("--mock_gpu", type=Path, default=usual_mock, help="the script that starts the mock")
    add("--quick", action="store_true", help="fewer steps and batch sizes")
    add("--json", type=Path, default=ROOT / "results" / "gpu_counts.json")
    add("--under_the_mock", nargs=2, help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    """Prints the table or, under the mock, the counts of one part as JSON."""
    flags = parse_flags()
    if flags.under_the_mock:
        part, tiny_model = flags.under_the_mock
        print(json.dumps(count_under_the_mock(part, Path(tiny_model), flags.quick)), flush=True)
        os._exit(0)  # In a normal exit, TensorFlow would wait for the device's endless kernel.

    if not flags.mock_gpu.exists():
        sys.exit(f"{flags.mock_gpu} does not exist. Name the mock GPU's script with --mock_gpu.")
    counts = count_in_new_processes(flags.mock_gpu, flags.quick)
    rows = [
        [title, f"{value:,.2f}" if title.endswith("GB") else f"{value:,.0f}"]
        for title, value in counts.items()
    ]
    print_table("The base model under --amp, on the mock GPU", ["What", "Count"], rows)
    write_json(flags.json, counts)


if __name__ == "__main__":
    main()
