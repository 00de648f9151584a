"""Counts launches, copies, waits and memory of the base model under --amp, on a stand-in GPU.

The stand-in is a set of CUDA libraries that count calls and compute nothing. The real TensorFlow
places, compiles and allocates on it as on an A100, so these are counts, and no timings.
"""

import argparse
import ctypes
import functools
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gpu_model import EVALUATION, base_recipe, new_trainer, random_batch
from measure import GB, ROOT, print_table, run, write_json

from transformer_xl import load
from transformer_xl.nn.execution import choose_execution
from transformer_xl.system import startup

_COUNTERS = "kernels products to_device from_device on_device on_device_bytes memsets syncs ran_dry"
_COUNTERS += " idle_us graphs all_reduces all_reduce_bytes modules reserved_bytes"


def counters() -> dict[str, float]:
    names = _COUNTERS.split()
    values = (ctypes.c_double * len(names)).in_dll(ctypes.CDLL("libcuda.so.1"), "fake_counts")
    return dict(zip(names, values, strict=True))


def launched(counts: dict[str, float]) -> float:
    return counts["kernels"] + counts["products"] + counts["memsets"] + counts["on_device"]


def cost_of(step: Callable[[int], object], repeats: int) -> dict[str, float]:
    """The mean of each counter for `step(number)`, once it is warm."""
    step(0)
    before = counters()
    for number in range(repeats):
        step(number + 1)
    cost = {name: (value - before[name]) / repeats for name, value in counters().items()}
    return cost | {"launches": launched(cost), "copies": cost["to_device"] + cost["from_device"]}


def waits_for_the_device(update: Callable[[], object], launches: float) -> bool:
    """Whether most of an update's launches must wait for the work before them, which never ends.

    So a slow host changes nothing. The device is of no use afterwards.
    """
    import tensorflow as tf

    kernel_time = ctypes.c_double.in_dll(ctypes.CDLL("libcuda.so.1"), "fake_us")
    one = tf.ones(2)
    kernel_time.value = 3e9
    tf.negative(one)
    kernel_time.value = 0
    before, patience = launched(counters()), time.monotonic() + 120
    threading.Thread(target=update, daemon=True).start()
    while (waits := launched(counters()) - before < launches / 2) and time.monotonic() < patience:
        time.sleep(0.05)
    return waits


def count_training(repeats: int) -> dict[str, float]:
    import tensorflow as tf

    from transformer_xl.model import TransformerXL
    from transformer_xl.nn.initialization import zeros
    from transformer_xl.training.resource_check import MemoryNeed

    settings, config = base_recipe()
    model = TransformerXL(config, zeros, choose_execution(settings.device))
    trainer = new_trainer(model, settings)

    def update(number: int) -> None:
        chunk, upcoming = (random_batch(config, 32, 192, n) for n in (number, number + 1))
        trainer.train_step([chunk], upcoming)

    cost = cost_of(update, repeats)
    peak = tf.config.experimental.get_memory_info("GPU:0")["peak"]
    estimate = MemoryNeed.of(config, settings, itemsize=2).tensor_bytes()
    waits = cost["syncs"] + waits_for_the_device(lambda: update(repeats + 1), cost["launches"])
    return {
        "Launches and copies on the device, an update of one chunk": cost["launches"],
        "Copies from the host, that update": cost["to_device"],
        "Copies to the host, that update": cost["from_device"],
        "Waits, that update": waits,
        "The allocator's peak at 32 streams, GB": peak / GB,
        "The run's own estimate of it, GB": estimate / GB,
    }


def count_inference(repeats: int, batch_sizes: tuple[int, ...]) -> dict[str, float]:
    from transformer_xl.inference.runner import RunnerConfig
    from transformer_xl.inference.tensorflow_backend import TensorFlowBackend
    from transformer_xl.model import TransformerXL
    from transformer_xl.nn.initialization import zeros

    settings, config = base_recipe()
    model = TransformerXL(config, zeros, choose_execution(settings.device, inference_only=True))

    def evaluation(streams: int) -> dict[str, float]:
        runner = TensorFlowBackend(model).runner(RunnerConfig(streams, EVALUATION))
        batch = functools.partial(random_batch, config, streams, EVALUATION.tgt_len)
        cost = cost_of(lambda number: runner.read(*batch(number)), repeats)
        return {
            f"Launches, evaluation at batch {streams}": cost["launches"],
            f"Copies either way, evaluation at batch {streams}": cost["copies"],
        }

    counts = {name: value for size in batch_sizes for name, value in evaluation(size).items()}
    runner = TensorFlowBackend(model).runner(RunnerConfig(1, EVALUATION))
    cost = cost_of(lambda n: runner.decode(np.array([n]))(0), repeats)
    return counts | {
        "Launches, a decoded token": cost["launches"],
        "Copies either way, a decoded token": cost["copies"],
    }


def write_tiny_model(folder: Path) -> None:
    from transformer_xl.checkpoints import bundle
    from transformer_xl.checkpoints.model_folder import ModelFolder
    from transformer_xl.config.model_options import ModelConfig
    from transformer_xl.nn.initialization import zeros
    from transformer_xl.nn.weights import Weights
    from transformer_xl.vocabulary import Vocabulary

    weights = Weights(ModelConfig(1, 32, 32, 2, 16, 32, vocab_size=2), zeros)
    ModelFolder(folder).add(0, lambda prefix: bundle.write(prefix, {"": weights}, {}))
    Vocabulary.from_words(["<eos>", "word"]).save(folder)


def on_the_stand_in(part: str, folder: Path, quick: bool) -> dict[str, float]:
    repeats = 2 if quick else 10
    if part == "training":
        startup.start_tensorflow()
        write_tiny_model(folder)
        return count_training(repeats)
    load(folder).score("word")  # First, while nothing else has taken memory.
    held = {"Memory that load() holds for a tiny model, GB": counters()["reserved_bytes"] / GB}
    return count_inference(repeats, (1,) if quick else (1, 16, 32)) | held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    stand_in = ROOT.parent / "shared" / "tools" / "gpu_stand_in" / "run"
    parser.add_argument("--stand_in", type=Path, default=stand_in, help="the script that starts it")
    parser.add_argument("--quick", action="store_true", help="fewer steps and batch sizes")
    parser.add_argument("--json", type=Path, default=ROOT / "results" / "gpu_counts.json")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.inside:
        print(json.dumps(on_the_stand_in(flags.inside[0], Path(flags.inside[1]), flags.quick)))
        sys.stdout.flush()
        os._exit(0)  # TensorFlow would wait for the device.
    if not flags.stand_in.exists():
        sys.exit(f"{flags.stand_in} does not exist. Name the stand-in's script with --stand_in.")
    os.environ["PYTHON"] = sys.executable
    counts: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        for part in ("training", "inference"):
            command = [flags.stand_in, sys.executable, __file__, "--inside", part, folder]
            counts |= run([*command, *["--quick"] * flags.quick]).last_json
    rows = [
        [name, f"{value:,.2f}" if "GB" in name else f"{value:,.0f}"]
        for name, value in counts.items()
    ]
    print_table("The base model under --amp, on the stand-in", ["What", "Count"], rows)
    write_json(flags.json, counts)


if __name__ == "__main__":
    main()
