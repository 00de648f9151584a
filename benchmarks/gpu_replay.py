"""Runs the GPU's programs where there is JAX but no TensorFlow, and the peer beside them.

    python benchmarks/gpu_replay.py export FOLDER    # needs this package, and no GPU
    python benchmarks/gpu_replay.py replay FOLDER    # needs only this file, JAX and NumPy

`export` writes each job's step in each precision as StableHLO, without weights, and what TensorFlow
computes for two steps in float32. `replay` checks its own two steps against that, and times more.
A step is one program here, so the time is the device's, without TensorFlow's launch of each layer.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import gc
import gzip
import itertools
import json
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

JOBS = ("update", "eval_1", "eval_32", "auto")
# The largest error allowed: in a token's loss, and relative in a gradient's norm. Another text
# would move a loss by about 1.
TOLERANCES = {"float32": 2e-3, "tf32": 0.05, "float16": 0.05, "bfloat16": 0.3}
_LOSS_SCALE = 1024.0


@functools.cache
def state_value(name: str, shape: tuple[int, ...], kind: str) -> np.ndarray:
    """Both machines draw the weights, which are too large to carry from one to the other."""
    if kind != "random":
        return np.broadcast_to(np.float32(kind == "ones"), shape)
    random = np.random.default_rng(zlib.crc32(name.encode()))
    return random.standard_normal(shape, np.float32) * np.float32(0.02)


def build_step(job: str, precision: str, own: argparse.Namespace) -> tuple[Any, ...]:
    """The model, a step made of the product's own parts, its inputs, and the job's sizes."""
    import tensorflow as tf
    from gpu_model import EVALUATION, auto_recipe, base_recipe, new_trainer, random_batch

    from transformer_xl.inference.kv_cache import KVCache
    from transformer_xl.inference.runner import RunnerConfig
    from transformer_xl.model import TransformerXL
    from transformer_xl.nn.execution import choose_execution
    from transformer_xl.nn.initialization import zeros
    from transformer_xl.training.gradients import MicroBatch

    flags: dict[str, Any] = {"execution": "xla", "tf32": precision != "float32", "amp": False}
    flags |= {"amp": True, "amp_dtype": precision} if precision.endswith("16") else {}
    flags |= {"n_layer": own.n_layer} if own.n_layer else {}
    settings, config = (auto_recipe if job == "auto" else base_recipe)(**flags)
    trains = not job.startswith("eval")
    context = settings.context if trains else EVALUATION
    streams = settings.train.micro_batch_size if trains else int(job.removeprefix("eval_"))
    streams = min(streams, own.max_streams or streams)
    execution = choose_execution(settings.device, inference_only=not trains)
    model = TransformerXL(config, zeros, execution)
    ids, labels = random_batch(config, streams, context.tgt_len)
    sizes = vars(config) | vars(context) | vars(settings.dropout)
    sizes |= {"streams": streams, "trains": trains}
    if not trains:
        cache = KVCache(model, RunnerConfig(streams, context))

        def evaluate(ids: Any, *routes: Any) -> list[Any]:
            return [model.softmax.losses(cache(ids).hidden, routes)]

        return model, evaluate, [ids, *model.softmax.blocks.route(labels)], sizes

    train = dataclasses.replace(settings.train, train_batch_size=streams, batch_chunk=1)
    trainer = new_trainer(model, dataclasses.replace(settings, train=train))

    def update(ids: Any, labels: Any, seeds: Any, *routes: Any) -> list[Any]:
        scale = tf.constant(_LOSS_SCALE)
        outcome = trainer.accumulator.accumulate(MicroBatch(ids, labels, seeds, routes), scale)
        rate = tf.constant(settings.optimizer.learning_rate / 100)  # As early in the warm-up.
        norm = trainer.optimizer.apply(rate, 1 / scale)
        if trainer.ngram_optimizer:
            trainer.ngram_optimizer.apply(
                outcome.ngram_gradients, rate, 1 / scale, tf.math.is_finite(norm)
            )
        return [outcome.losses, tf.math.log(norm)]

    seeds = np.random.default_rng(0).integers(2**63, size=trainer.accumulator.seeds_shape)
    return model, update, [ids, labels, seeds, *model.softmax.blocks.route(labels)], sizes


def export(job: str, precision: str, own: argparse.Namespace) -> None:
    from transformer_xl.system import startup

    startup.start_tensorflow(as_library=True)
    import tensorflow as tf

    model, step, arrays, sizes = build_step(job, precision, own)
    inputs = [tf.cast(array, tf.int64) for array in arrays]
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
    function = tf.function(step, jit_compile=True, autograph=False)
    concrete = function.get_concrete_function(*specs)
    by_handle = {id(variable.handle): variable for variable in concrete.variables}
    variables = [by_handle[id(handle)] for handle in concrete.captured_inputs]
    # A weight and its 16-bit copy are drawn alike. So are evaluation's past and positions.
    drawn = {
        id(part): (f"{name}/{number}", "ones" if "gamma" in name else "random")
        for weights in (model.weights, model.compute_weights)
        for name, parts in weights.variables.items()
        for number, part in enumerate(parts)
    }
    state = []
    for variable in variables:
        kind = "random" if variable.dtype.is_floating and not sizes["trains"] else "zeros"
        name, kind = drawn.get(id(variable), ("past", kind))
        state.append([name, variable.shape.as_list(), kind, variable.dtype.name])
    text = function.experimental_get_compiler_ir(*specs)(stage="stablehlo")
    program = json.dumps({"text": text, "state": state}).encode()
    (own.folder / f"{job}-{precision}.json.gz").write_bytes(gzip.compress(program))
    if precision == "float32":  # The product's own programs, one for each layer, are the yardstick.
        for variable, (name, shape, kind, dtype) in zip(variables, state, strict=True):
            variable.assign(state_value(name, tuple(shape), kind).astype(dtype))
        in_layers = tf.function(step, autograph=False)
        outputs = [np.hstack(in_layers(*inputs)) for _ in range(2)]
        np.savez(own.folder / f"{job}.npz", outputs, *inputs)
        (own.folder / f"{job}.json").write_text(json.dumps(sizes))
    print(f"Wrote {job} in {precision}", flush=True)


def median_seconds(step: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def replay(cells: Sequence[tuple[str, str]], own: argparse.Namespace) -> dict[str, Any]:
    """Each cell's error, and its seconds a step."""
    import jax
    import jax.extend

    jax.config.update("jax_enable_x64", True)  # Ids and seeds are int64.
    client = jax.extend.backend.get_backend()
    device, options = client.devices()[0], jax.extend.backend.get_compile_options(1, 1)

    def load(cell: tuple[str, str]) -> tuple[Any, Any]:
        file = own.folder / "{}-{}.json.gz".format(*cell)
        program = json.loads(gzip.decompress(file.read_bytes()))
        return client.compile_and_load(program["text"], [device], options), program["state"]

    def measure(job: str, program: Any, state: Any) -> dict[str, Any]:
        wanted, *arrays = np.load(own.folder / f"{job}.npz").values()
        inputs = [jax.device_put(array, device) for array in arrays]
        for name, shape, kind, dtype in state:
            value = state_value(name, tuple(shape), kind).astype(jax.numpy.dtype(dtype))
            inputs.append(jax.device_put(value, device, may_alias=False))

        def step() -> list[Any]:
            outputs = jax.block_until_ready(program.execute(inputs))
            # Last come the variables that it wrote, each in the memory of the input it replaces.
            used_up = [place for place, value in enumerate(inputs) if value.is_deleted()]
            for place in reversed(used_up):
                inputs[place] = outputs.pop()
            return list(outputs)

        error = float(np.abs([np.hstack(step()) for _ in wanted] - wanted).max())
        seconds = median_seconds(step, own.repeats)
        return {"device": device.device_kind, "error": error, "seconds": seconds}

    with concurrent.futures.ThreadPoolExecutor(own.compilers) as pool:  # All before any timing.
        loaded = dict(zip(cells, pool.map(load, cells), strict=True))
    return {" ".join(cell): measure(cell[0], *loaded.pop(cell)) for cell in cells}


def time_peer(job: str, precision: str, own: argparse.Namespace) -> float:
    """Seconds a step of Hugging Face's model, with the same sizes and ids, and a fused Adam."""
    import torch
    from transformers import TransfoXLConfig, TransfoXLLMHeadModel

    sizes = json.loads((own.folder / f"{job}.json").read_text())
    device, trains = "cuda" if torch.cuda.is_available() else "cpu", sizes["trains"]
    names = "vocab_size n_layer d_model d_embed n_head d_head d_inner div_val dropout mem_len"
    same = {name: sizes[name] for name in [*names.split(), "clamp_len", "same_length"]}
    config = TransfoXLConfig(cutoffs=sizes["cutoffs"][1:-1], **same)
    model = TransfoXLLMHeadModel(config).to(device).train(trains)
    ids = torch.from_numpy(np.load(own.folder / f"{job}.npz")["arr_1"]).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
    torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
    half = getattr(torch, precision) if precision.endswith("16") else None
    autocast = functools.partial(torch.autocast, device, half, enabled=bool(half))
    # The peer needs its softmax in float32, which autocast sees to only on a GPU.
    logits, memory = model.crit._compute_logit, None
    model.crit._compute_logit = lambda *arguments: logits(*arguments).float()

    def step() -> None:
        nonlocal memory
        with torch.set_grad_enabled(trains), autocast():
            output = model(ids, mems=memory, labels=ids, return_dict=True)
        memory = output.mems
        if trains:
            output.loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
            optimizer.zero_grad()
        output.loss.item()

    with contextlib.nullcontext() if trains else autocast():  # Then each weight is cast once.
        step()
        return median_seconds(step, own.repeats)


def half_in_a_process(python: str, half: str) -> dict[str, Any]:
    """Each library gets the whole device, and gives back its memory."""
    command = [python, __file__, half, *sys.argv[2:]]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{half} failed.")
    found: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return found


def report(own: argparse.Namespace) -> None:
    ours = half_in_a_process(sys.executable, "jax")
    tokens, wrong = {}, []
    print("| Job | Precision | Device | Error | ms | Tokens a second |")
    for cell, found in ours.items():
        job, precision = cell.split()
        sizes = json.loads((own.folder / f"{job}.json").read_text())
        tokens[cell], seconds = sizes["streams"] * sizes["tgt_len"], found["seconds"]
        wrong += [] if found["error"] <= TOLERANCES[precision] else [cell]
        figures = f"{found['error']:.1e} | {1000 * seconds:,.1f} | {tokens[cell] / seconds:,.0f}"
        print(f"| {job} | {precision} | {found['device']} | {figures} |", flush=True)
    if own.peer:
        print("\n| Job | Precision | The peer's tokens a second | Ours over the peer's |")
        for cell, seconds in half_in_a_process(own.peer, "torch").items():
            figures = f"{tokens[cell] / seconds:,.0f} | {seconds / ours[cell]['seconds']:.2f}"
            print("| {} | {} | {} |".format(*cell.split(), figures))
    if wrong:
        sys.exit(f"These differ from TensorFlow's outputs: {', '.join(wrong)}.")


def main() -> None:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    parser.add_argument("half", choices=("export", "replay", "jax", "torch"), metavar="HALF")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--n_layer", type=int, help="export: fewer layers than the recipes have")
    parser.add_argument("--max_streams", type=int, help="export: smaller batches, for a CPU")
    parser.add_argument("--repeats", type=int, default=10, help="replay: steps to time")
    parser.add_argument("--compilers", type=int, default=8, help="replay: programs at a time")
    parser.add_argument("--peer", help="replay: a Python that has peer-requirements.txt")
    own = parser.parse_args()
    cells = list(itertools.product(own.jobs, own.precisions))
    if own.half == "export":
        own.folder.mkdir(parents=True, exist_ok=True)
        with_yardstick = dict.fromkeys(["float32", *own.precisions])
        for job, precision in itertools.product(own.jobs, with_yardstick):
            export(job, precision, own)
            gc.collect()
    elif own.half == "replay":
        report(own)
    elif own.half == "jax":
        print(json.dumps(replay(cells, own)))
    else:
        print(json.dumps({" ".join(cell): time_peer(*cell, own) for cell in cells}))


if __name__ == "__main__":
    main()
