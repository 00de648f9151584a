"""Times every command and every call of the Python API, on a small and a large input.

    python benchmarks/interfaces.py --text=book.txt --revision=HEAD

Each side first trains two models with auto: one on all of --text, and one on its start. --model
replaces the first, so --revision must be able to open it. All work uses the first model, except
that the two models are the large and the small input of info, share, export and load.

Each measurement is a process of its own, and the sides take turns. Run nothing else meanwhile.
"""

import argparse
import importlib.util
import json
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from measure import GB, ROOT, CommandFailed, export_revision, in_turn_order, print_table, run
from workloads import python_manual


class InputSize(NamedTuple):
    """How much of --text is used, in characters, and how many tokens are generated."""

    corpus: int | None  # None is all of it.
    text: int
    prompt: int
    new_tokens: int


SIZES = {
    "small": InputSize(corpus=50_000, text=100, prompt=20, new_tokens=10),
    "large": InputSize(corpus=None, text=200_000, prompt=5_000, new_tokens=1_000),
}


class Inputs(NamedTuple):
    """What one side reads at one size. All but the last field are paths."""

    corpus: str
    text: str
    prompt: str
    model: str
    onnx_model: str
    sized_model: str  # The small or the large model, for work whose only input is a model.
    new_tokens: int


class Cost(NamedTuple):
    seconds: float
    peak_gb: float


Costs = dict[str, Cost]  # By the title of a row in the table.

# The commands. The names in braces are the fields of `Inputs`, and a new path as {output}.

_GENERATE = "generate --prompt_file={prompt} --max_tokens={new_tokens} --seed=1"
_START_UP = "train, to the end of the first step"
COMMANDS = {
    "prepare": "prepare --data_dir={corpus} --preset=auto",
    "preview": "preview --data_dir={corpus}",
    _START_UP: "train --data_dir={corpus} --model_dir={output} --preset=auto --minutes=1"
    " --log_interval=1 --raport_file={output}.json",
    "eval": "eval --model_dir={model} --input={text} --raport_file={output}.json",
    "score": "score --model_dir={model} --input={text}",
    "generate": _GENERATE + " --model_dir={model}",
    "info": "info {sized_model}",
    "share": "share --model_dir={sized_model} --output={output}",
    "export as a SavedModel": "export --model_dir={sized_model} --export_dir={output}",
    "export to ONNX": "export --model_dir={sized_model} --export_dir={output} --format=onnx",
    "score with ONNX": "score --model_dir={onnx_model} --input={text}",
    "generate with ONNX": _GENERATE + " --model_dir={onnx_model}",
}

# The Python API. Each name but `load` is a method of `Model`.

API_NAMES = (
    *("load", "score", "evaluate", "generate", "stream"),
    *("next_tokens", "hidden_states", "attention", "reader"),
)


def api_call(package: Any, name: str, inputs: Inputs) -> Callable[[], object]:
    """Loads what the call needs, and returns the call."""
    if name == "load":
        return lambda: package.load(inputs.sized_model)
    model = package.load(inputs.model)
    text = Path(inputs.text).read_text("utf-8")
    lines = text.splitlines()
    prompt = Path(inputs.prompt).read_text("utf-8")
    sampling = {"max_tokens": inputs.new_tokens, "seed": 1}

    def predict_after_each_line() -> None:
        reader = model.reader()
        for line in prompt.splitlines(keepends=True):
            reader.read(line)
            reader.next_tokens()

    calls: dict[str, Callable[[], object]] = {
        "score": lambda: model.score(lines),
        "evaluate": lambda: model.evaluate(text),
        "generate": lambda: model.generate(prompt, **sampling),
        "stream": lambda: list(model.stream(prompt, **sampling)),
        "next_tokens": lambda: model.next_tokens(prompt),
        "hidden_states": lambda: model.hidden_states(lines),
        "attention": lambda: model.attention(prompt),
        "reader": predict_after_each_line,
    }
    return calls[name]


def time_api_in_this_process(code: str, name: str, inputs: Inputs) -> Costs:
    """Times two calls with the checkout in `code`. The first call includes any compiling."""
    spec = importlib.util.spec_from_file_location("transformer_xl", f"{code}/tf/__init__.py")
    assert spec and spec.loader
    package = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = package
    spec.loader.exec_module(package)
    if name != "load" and not hasattr(package.Model, name):
        return {}

    call = api_call(package, name, inputs)
    costs = {}
    for which in ("first", "second"):
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        costs[f"{name}(), {which} call"] = Cost(seconds, peak_bytes / GB)
    return costs


class Checkout:
    """One side: a revision's code, with the inputs and models that it has made in `folder`."""

    def __init__(self, code: Path, folder: Path, text: str, given_model: Path | None) -> None:
        self._code = code
        self._main = [sys.executable, code / "tf" / "main.py"]
        self._help = run([*self._main, "--help"]).output
        self._folder = folder
        for name, size in SIZES.items():
            (folder / name).mkdir(parents=True)
            (folder / name / "corpus.txt").write_text(text[: size.corpus], "utf-8")
            (folder / name / "text.txt").write_text(text[: size.text], "utf-8")
            (folder / name / "prompt.txt").write_text(text[: size.prompt], "utf-8")
        self._models = {"small": self._train("small"), "large": given_model or self._train("large")}
        paths = [f"--model_dir={self._models['large']}", f"--export_dir={folder / 'onnx'}"]
        run([*self._main, "export", *paths, "--format=onnx"])

    def time_command(self, title: str, size: str) -> Costs:
        """Runs one of `COMMANDS`. Returns nothing if this revision lacks the command."""
        words = COMMANDS[title].split()
        if f"\n  {words[0]} " not in self._help:
            return {}
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            values = self._inputs(size)._asdict()
            values["corpus"] = shutil.copy(values["corpus"], scratch)  # A copy is not yet prepared.
            values["output"] = Path(scratch, "output")
            arguments = [word.format(**values) for word in words]
            until = "INFO:tensorflow:step 1 |" if title == _START_UP else ""
            done = run([*self._main, *arguments], until=until)
        return {title: Cost(done.seconds, done.peak_bytes / GB)}

    def time_api(self, name: str, size: str) -> Costs:
        """Runs one of `API_NAMES`. Returns nothing if this revision lacks the call."""
        request = json.dumps([str(self._code), name, self._inputs(size)])
        answer = run([sys.executable, __file__, f"--api_request={request}"]).last_json
        return {title: Cost(*cost) for title, cost in answer.items()}

    def _train(self, size: str) -> Path:
        model = self._folder / size / "model"
        paths = [f"--data_dir={self._folder / size / 'corpus.txt'}", f"--model_dir={model}"]
        command = [*self._main, "train", *paths, "--preset=auto", "--minutes=1"]
        run(command, model.with_suffix(".json"))
        return model

    def _inputs(self, size: str) -> Inputs:
        return Inputs(
            corpus=str(self._folder / size / "corpus.txt"),
            text=str(self._folder / size / "text.txt"),
            prompt=str(self._folder / size / "prompt.txt"),
            model=str(self._models["large"]),
            onnx_model=str(self._folder / "onnx"),
            sized_model=str(self._models[size]),
            new_tokens=SIZES[size].new_tokens,
        )


def measure_rows(work: str, size: str, sides: dict[str, Checkout], turns: int) -> list[list[str]]:
    """Returns the table's rows for a key of `COMMANDS`, or for an API call such as "load()"."""
    costs: dict[str, dict[str, list[Cost]]] = {}  # By row, side and turn.
    for turn in range(turns):
        for name in in_turn_order(sides, turn):
            if work in COMMANDS:
                measured = sides[name].time_command(work, size)
            else:
                measured = sides[name].time_api(work.removesuffix("()"), size)
            for title, cost in measured.items():
                costs.setdefault(title, {side: [] for side in sides})[name].append(cost)
    return [[title, size, *format_cells(*by_side.values())] for title, by_side in costs.items()]


def format_cells(ours: list[Cost], theirs: list[Cost] | None = None) -> list[str]:
    """Returns each side's medians, and then the median ratio of their times within a turn."""
    if theirs is None:
        return format_medians(ours)
    ratios = [own.seconds / other.seconds for own, other in zip(ours, theirs, strict=False)]
    ratio = f"{statistics.median(ratios):.2f}" if ratios else ""
    return [*format_medians(ours), *format_medians(theirs), ratio]


def format_medians(costs: list[Cost]) -> list[str]:
    if not costs:
        return ["", ""]
    seconds = statistics.median(cost.seconds for cost in costs)
    peak_gb = statistics.median(cost.peak_gb for cost in costs)
    return [f"{seconds:.3f}", f"{peak_gb:.2f}"]


def measure_all(flags: argparse.Namespace, folder: Path) -> bool:
    """Prints the table, and returns whether all work succeeded. A failure costs only its row."""
    text = flags.text.read_text("utf-8") if flags.text else python_manual()
    code = {"ours": ROOT}
    header = ["Work", "Input", "Seconds", "Peak GB"]
    if flags.revision:
        code["revision"] = export_revision(flags.revision, folder)
        header += [f"{flags.revision}: seconds", "Peak GB", "Our time over theirs"]
    sides = {name: Checkout(code[name], folder / name, text, flags.model) for name in code}

    rows = []
    succeeded = True
    for work in [*COMMANDS, *(f"{name}()" for name in API_NAMES)]:
        if flags.only and not work.startswith(tuple(flags.only)):
            continue
        for size in flags.sizes:
            try:
                rows += measure_rows(work, size, sides, flags.turns)
            except CommandFailed as failure:
                print(failure, file=sys.stderr)
                rows.append([work, size, "failed"])
                succeeded = False
    print_table(f"Every interface, on a text of {len(text):,} characters", header, rows)
    return succeeded


def parse_flags() -> argparse.Namespace:
    """Returns the flags. `Checkout.time_api` starts this script again with --api_request."""
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    add = parser.add_argument
    add("--text", type=Path, help="a text file in UTF-8; default: Python's manual")
    add("--model", type=Path, help="a model folder; default: a minute of auto on --text")
    add("--revision", help="a git revision to compare with")
    add("--only", nargs="+", metavar="PREFIX", help="only the work whose name starts like this")
    add("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    add("--turns", type=int, default=3, help="default: 3")
    add("--api_request", type=json.loads, help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    flags = parse_flags()
    if flags.api_request:
        code, name, inputs = flags.api_request
        print(json.dumps(time_api_in_this_process(code, name, Inputs(*inputs))))
        return
    with tempfile.TemporaryDirectory() as folder:
        if not measure_all(flags, Path(folder)):
            sys.exit("Some work failed. Its output is above the table.")


if __name__ == "__main__":
    main()
