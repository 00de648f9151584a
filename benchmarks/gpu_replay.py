"""Times our GPU programs on a machine that has JAX but no TensorFlow.

    python benchmarks/gpu_replay.py export FOLDER    # needs this package, and no GPU
    python benchmarks/gpu_replay.py replay FOLDER    # needs only this file, JAX and NumPy

`export` writes each job's step, in each precision, as a StableHLO program without weights. It also
writes what TensorFlow computes for two steps in float32. `replay` checks its own first two steps
against that, and times some more. With --peer, it also times Hugging Face's implementation.

A step is a single program here. So the times are those of the device alone, and leave out
TensorFlow's launch of each layer.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import gc
import gzip
import json
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

JOBS = {
    "update": "a training step of the base model, at batch size 32",
    "eval_1": "its evaluation at batch size 1",
    "eval_32": "its evaluation at batch size 32",
    "auto": "a training step of the model that auto plans for a GPU",
}
# For each precision, the largest error allowed in a token's loss, and relatively in the gradient's
# norm. For comparison, another text would change a loss by about 1.
TOLERANCES = {"float32": 2e-3, "tf32": 0.05, "float16": 0.05, "bfloat16": 0.3}
CHECKED_STEPS = 2


class Case(NamedTuple):
    job: str
    precision: str


# The exported folder.


class VariableSpec(NamedTuple):
    """A variable of a program. Its values are too large to carry, so both machines draw them."""

    name: str  # This seeds the values, so that a weight and its 16-bit copy agree.
    shape: Sequence[int]
    fill: str  # "zeros", "ones" or "random"
    dtype: str

    def first_value(self) -> np.ndarray:
        """Returns the value before the first step, in float32."""
        return _draw(self.name, tuple(self.shape), self.fill)


@functools.cache
def _draw(name: str, shape: tuple[int, ...], fill: str) -> np.ndarray:
    if fill != "random":
        return np.broadcast_to(np.float32(1 if fill == "ones" else 0), shape)
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    return generator.standard_normal(shape, np.float32) * np.float32(0.02)


class Program(NamedTuple):
    """One case's step. Its arguments are the job's inputs, and then its variables."""

    stablehlo: str
    variables: list[VariableSpec]

    def save(self, folder: Path, case: Case) -> None:
        content = json.dumps(self._asdict()).encode()
        (folder / f"{case.job}-{case.precision}.json.gz").write_bytes(gzip.compress(content))

    @classmethod
    def load(cls, folder: Path, case: Case) -> "Program":
        compressed = (folder / f"{case.job}-{case.precision}.json.gz").read_bytes()
        content = json.loads(gzip.decompress(compressed))
        return cls(content["stablehlo"], [VariableSpec(*spec) for spec in content["variables"]])


class Reference(NamedTuple):
    """What all precisions of a job have in common, and what TensorFlow computes in float32."""

    sizes: dict[str, Any]  # The model's flags, and "batch_size" and "trains".
    inputs: list[np.ndarray]  # The first is the ids. Every step reads the same inputs.
    outputs: np.ndarray  # One row for each checked step.

    def save(self, folder: Path, job: str) -> None:
        (folder / f"{job}.json").write_text(json.dumps(self.sizes), "utf-8")
        np.savez(folder / f"{job}.npz", self.outputs, *self.inputs)

    @classmethod
    def load(cls, folder: Path, job: str) -> "Reference":
        sizes = json.loads((folder / f"{job}.json").read_text("utf-8"))
        outputs, *inputs = np.load(folder / f"{job}.npz").values()
        return cls(sizes, inputs, outputs)


# Exporting, with TensorFlow.


def export(flags: argparse.Namespace) -> None:
    """Exports each case. float32 is always among them, because it gives the reference."""
    from transformer_xl.system import startup

    startup.start_tensorflow(as_library=True)
    flags.folder.mkdir(parents=True, exist_ok=True)
    other_precisions = [precision for precision in flags.precisions if precision != "float32"]
    for job in flags.jobs:
        for precision in ["float32", *other_precisions]:
            export_case(Case(job, precision), flags.folder, flags.n_layer, flags.max_streams)
            print(f"Wrote {job} in {precision}", flush=True)
            gc.collect()  # This frees the model before the next one is built.


def export_case(case: Case, folder: Path, n_layer: int | None, max_batch_size: int | None) -> None:
    """Writes the case's program and, in float32, its job's reference."""
    import gpu_steps

    step = gpu_steps.build_step(case.job, case.precision, n_layer, max_batch_size)
    stablehlo, variables = gpu_steps.compile_step(step)
    weight_names = gpu_steps.weight_names(step.model)
    specs = [
        describe_variable(variable, weight_names.get(id(variable)), step.sizes["trains"])
        for variable in variables
    ]
    Program(stablehlo, specs).save(folder, case)

    if case.precision == "float32":
        for variable, spec in zip(variables, specs, strict=True):
            variable.assign(spec.first_value().astype(spec.dtype))
        outputs = gpu_steps.run_in_tensorflow(step, CHECKED_STEPS)
        inputs = [tensor.numpy() for tensor in step.inputs]
        Reference(step.sizes, inputs, np.array(outputs)).save(folder, case.job)


def describe_variable(variable: Any, weight_name: str | None, trains: bool) -> VariableSpec:
    """Chooses a variable's first value. Training starts with empty memories and moments."""
    if weight_name:
        fill = "ones" if "gamma" in weight_name else "random"
    elif variable.dtype.is_floating and not trains:
        fill = "random"  # The KV cache, and the projected positions.
    else:
        fill = "zeros"
    return VariableSpec(weight_name or "past", variable.shape.as_list(), fill, variable.dtype.name)


# Replaying, with JAX.


class Replayed(NamedTuple):
    device: str
    error: float  # The largest difference from the reference's outputs.
    seconds: float  # Of one step.


def median_seconds(step: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def replay_with_jax(
    cases: Sequence[Case], folder: Path, repeats: int, compilers: int
) -> list[Replayed]:
    """Compiles all programs first, so that no compiler disturbs a timing. Then runs each."""
    import jax
    import jax.extend

    jax.config.update("jax_enable_x64", True)  # The ids and the dropout seeds are int64.
    client = jax.extend.backend.get_backend()
    device = client.devices()[0]
    options = jax.extend.backend.get_compile_options(1, 1)

    def compile_program(program: Program) -> Any:
        return client.compile_and_load(program.stablehlo, [device], options)

    programs = [Program.load(folder, case) for case in cases]
    with concurrent.futures.ThreadPoolExecutor(compilers) as pool:
        executables = list(pool.map(compile_program, programs))

    results = []
    for case, program in zip(cases, programs, strict=True):
        executable = executables.pop(0)  # Out of the list, it is freed after its turn.
        reference = Reference.load(folder, case.job)
        results.append(replay_program(executable, program.variables, reference, device, repeats))
    return results


def replay_program(
    executable: Any,
    variables: Sequence[VariableSpec],
    reference: Reference,
    device: Any,
    repeats: int,
) -> Replayed:
    """Compares a compiled program's first steps with the reference, and times `repeats` more."""
    import jax

    arguments = [jax.device_put(array, device) for array in reference.inputs]
    for spec in variables:
        value = spec.first_value().astype(jax.numpy.dtype(spec.dtype))
        arguments.append(jax.device_put(value, device, may_alias=False))

    def step() -> list[Any]:
        outputs = jax.block_until_ready(executable.execute(arguments))
        # The last outputs are the new values of the variables that the step wrote. Each has taken
        # over the memory of an argument, which JAX therefore marks as deleted.
        written = [index for index, argument in enumerate(arguments) if argument.is_deleted()]
        for index in reversed(written):
            arguments[index] = outputs.pop()
        return list(outputs)

    outputs = np.array([np.hstack(step()) for _ in range(CHECKED_STEPS)])
    error = float(np.abs(outputs - reference.outputs).max())
    return Replayed(device.device_kind, error, median_seconds(step, repeats))


# Hugging Face's implementation, with PyTorch.


def hugging_face_model(sizes: dict[str, Any]) -> Any:
    """Returns a model of the same sizes. It has no n-gram embeddings and no match model."""
    from transformers import TransfoXLConfig, TransfoXLLMHeadModel

    same_names = (
        *("vocab_size", "n_layer", "d_model", "d_embed", "n_head", "d_head", "d_inner", "div_val"),
        *("dropout", "mem_len", "clamp_len", "same_length"),
    )
    same_sizes = {name: sizes[name] for name in same_names}
    model = TransfoXLLMHeadModel(TransfoXLConfig(cutoffs=sizes["cutoffs"][1:-1], **same_sizes))
    # Its softmax needs logits in float32, which autocast provides only on a GPU.
    compute_logits = model.crit._compute_logit
    model.crit._compute_logit = lambda *arguments: compute_logits(*arguments).float()
    return model


def time_hugging_face(case: Case, folder: Path, repeats: int) -> float:
    """Returns the seconds of its step on the same ids. It trains with a fused Adam."""
    import torch

    reference = Reference.load(folder, case.job)
    trains = reference.sizes["trains"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = hugging_face_model(reference.sizes).to(device).train(trains)
    ids = torch.from_numpy(reference.inputs[0]).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
    torch.backends.cuda.matmul.allow_tf32 = case.precision != "float32"
    amp_dtype = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(case.precision)
    autocast = functools.partial(torch.autocast, device, amp_dtype, enabled=amp_dtype is not None)
    memory = None

    def step() -> None:
        """Reads the ids after the memory and, in training, changes the weights."""
        nonlocal memory
        with torch.set_grad_enabled(trains), autocast():
            output = model(ids, mems=memory, labels=ids, return_dict=True)
        memory = output.mems
        if trains:
            output.loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
            optimizer.zero_grad()
        output.loss.item()  # This waits for the device.

    # In evaluation, one autocast around all steps lets it cast each weight only once.
    with contextlib.nullcontext() if trains else autocast():
        step()
        return median_seconds(step, repeats)


# The command line.


def results_of_new_process(python: str, action: str) -> list[Any]:
    """Runs this script with another action, so that its library has the device to itself."""
    command = [python, __file__, action, *sys.argv[2:]]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"The process for {action} failed.")
    return list(json.loads(done.stdout.splitlines()[-1]))


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def replay(cases: Sequence[Case], folder: Path, hugging_face_python: str | None) -> None:
    """Prints the speed of each case, and fails if its outputs differ from TensorFlow's."""
    results = [Replayed(*result) for result in results_of_new_process(sys.executable, "jax")]
    ours = dict(zip(cases, results, strict=True))
    tokens = {case: Reference.load(folder, case.job).inputs[0].size for case in cases}

    print_row("Job", "Precision", "Device", "Error", "ms", "Tokens per second")
    for case, (device, error, seconds) in ours.items():
        speed = tokens[case] / seconds
        print_row(*case, device, f"{error:.1e}", f"{1000 * seconds:,.1f}", f"{speed:,.0f}")

    if hugging_face_python:
        their_seconds = results_of_new_process(hugging_face_python, "torch")
        print()
        print_row("Job", "Precision", "Hugging Face's tokens per second", "Our speed over theirs")
        for case, seconds in zip(cases, their_seconds, strict=True):
            gain = seconds / ours[case].seconds
            print_row(*case, f"{tokens[case] / seconds:,.0f}", f"{gain:.2f}")

    # With `not`, an error of NaN also counts as wrong.
    wrong = [" ".join(case) for case in cases if not ours[case].error <= TOLERANCES[case.precision]]
    if wrong:
        sys.exit(f"These differ from TensorFlow's outputs: {', '.join(wrong)}.")


def parse_flags() -> argparse.Namespace:
    """Returns the flags. The actions "jax" and "torch" are the processes that `replay` starts."""
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    add = parser.add_argument
    add("action", choices=("export", "replay", "jax", "torch"), metavar="{export,replay}")
    add("folder", type=Path)
    about_jobs = "; ".join(f"{name}: {description}" for name, description in JOBS.items())
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help=about_jobs)
    add("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))

    add = parser.add_argument_group("export").add_argument
    add("--n_layer", type=int, help="fewer layers than the presets have")
    add("--max_streams", type=int, help="the largest batch size, for a trial on a CPU")

    add = parser.add_argument_group("replay").add_argument
    add("--repeats", type=int, default=10, help="the number of steps to time")
    add("--compilers", type=int, default=8, help="the number of programs to compile at once")
    add("--peer", help="a Python that has peer-requirements.txt, for Hugging Face's implementation")
    return parser.parse_args()


def main() -> None:
    """Runs an action. The two that `replay` starts print a JSON list, with an entry per case."""
    flags = parse_flags()
    cases = [Case(job, precision) for job in flags.jobs for precision in flags.precisions]
    if flags.action == "export":
        export(flags)
    elif flags.action == "replay":
        replay(cases, flags.folder, flags.peer)
    elif flags.action == "jax":
        print(json.dumps(replay_with_jax(cases, flags.folder, flags.repeats, flags.compilers)))
    else:
        print(json.dumps([time_hugging_face(case, flags.folder, flags.repeats) for case in cases]))


if __name__ == "__main__":
    main()
