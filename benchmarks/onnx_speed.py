"""Times ONNX exports in float32 and 8 bits, beside TensorFlow and Hugging Face's model.

They run in turns. Give --work the folder of speed.py, to share its corpus and models.
"""

import argparse
import re
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from measure import GB, MAIN, ROOT, Caps, fresh_corpus, made_once, print_table, run, write_json
from speed import SMALL_TEXTS
from workloads import Figures, HuggingFaceSide, Product

EXPORTS = {"float32": (), "int8": ("--int8",)}
OUR_SIDES = ("tensorflow", *EXPORTS)
SIDES = (*OUR_SIDES, "peer")  # The peer is Hugging Face's implementation.
# For each row of the table: the job that measures it, its figure, and whether less is better.
ROWS = {
    "A token's log-probability, demo model, greatest difference": ("agreement", "token", True),
    "Its perplexity, change in %": ("agreement", "perplexity", True),
    "From the command to `score`'s first answer, demo model, s": ("first_answer", "seconds", True),
    "Decoding with the base model, memory full, tok/s": ("decode", "speed", False),
    "Its peak memory, GB": ("decode", "peak", True),
    "Scoring one long text with it at batch 1, tok/s": ("long_text", "speed", False),
    "Its peak memory in that, GB": ("long_text", "peak", True),
    "Its weights and vocabulary on disk, GB": ("export", "size", True),
    "Exporting it, s": ("export", "seconds", True),
    "The export's peak memory, GB": ("export", "peak", True),
}
Results = dict[str, dict[str, list[Figures]]]  # By job, side and turn.


def parse_flags() -> argparse.Namespace:
    """Reads the flags, and checks that Hugging Face's environment exists if it is needed."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--turns", type=int, default=3, help="default: 3; 0 only makes the corpus and models")
    add("--peer_turns", type=int, default=1, help="default: 1, as Hugging Face's model is slow")
    add("--work", type=Path, help="keeps the corpus and models here, for the next time")
    add("--corpus", type=Path, help="WikiText-103, or a stand-in of its size")
    add("--peer_python", type=Path, default=ROOT / ".venv-peer/bin/python")
    add("--json", type=Path, default=ROOT / "results" / "onnx_speed.json")
    flags = parser.parse_args()
    if flags.turns and flags.peer_turns and not flags.peer_python.exists():
        parser.error(f"{flags.peer_python} does not exist. Give --peer_turns=0 to leave it out.")
    return flags


def export(model: Path, side: str) -> Figures:
    """Writes the folder that one side runs, and returns its size and the cost of writing it."""
    folder = folder_of(model, side)
    shutil.rmtree(folder, ignore_errors=True)
    if side == "tensorflow":
        # The mean of a checkpoint and itself has only the weights, as an export has.
        run([*MAIN, "average", model, model, f"--output={folder}"])
        figures = {}
    else:
        flags = ["--format=onnx", f"--export_dir={folder}", *EXPORTS[side]]
        done = run([*MAIN, "export", f"--model_dir={model}", *flags])
        print(done.output, end="", flush=True)
        figures = {"seconds": done.seconds, "peak": done.peak_bytes / GB}
    return figures | {"size": sum(file.stat().st_size for file in folder.iterdir()) / GB}


def agreement(model: Path, work: Path) -> dict[str, list[Figures]]:
    """Returns how far each export's log-probabilities and perplexity are from TensorFlow's."""
    text = work / "manual.txt"
    text.write_text(topics["compound"], "utf-8")

    def log_probs(side: str) -> np.ndarray:
        flags = [f"--model_dir={folder_of(model, side)}", f"--input={text}", "--document"]
        scores = run([*MAIN, "score", *flags, "--per_token"]).last_json["per_token"]
        return np.array([log_prob for _, log_prob in scores])

    exact = log_probs("tensorflow")
    errors = {side: exact - log_probs(side) for side in EXPORTS}
    return {
        side: [{"token": np.abs(error).max(), "perplexity": 100 * np.expm1(error.mean())}]
        for side, error in errors.items()
    }


def folder_of(model: Path, side: str) -> Path:
    return model.with_name(f"{model.name}-{side}")


def first_answer(folder: Path, text: Path) -> Figures:
    done = run([*MAIN, "score", f"--model_dir={folder}", f"--input={text}"])
    return {"seconds": done.times_of("{")[0]}


def decode(folder: Path, text: Path) -> Figures:
    flags = [f"--prompt_file={text}", "--noecho", "--max_tokens=150", "--seed=1"]
    done = run([*MAIN, "generate", f"--model_dir={folder}", *flags])
    speed = float(re.findall(r"Generated \d+ tokens, ([\d.]+) tok/s", done.output)[-1])
    return {"speed": speed, "peak": done.peak_bytes / GB}


def long_text(folder: Path, text: Path) -> Figures:
    flags = [f"--model_dir={folder}", f"--input={text}", "--eval_batch_size=1"]
    done = run([*MAIN, "eval", *flags], text.with_suffix(".json"))
    return {"speed": done.summary["eval_avg_throughput"], "peak": done.peak_bytes / GB}


def first_words(source: Path, count: int, work: Path) -> Path:
    text = work / f"first-{count}-words.txt"
    words = re.findall(r"\s*\S+", source.read_text("utf-8"))
    text.write_text("".join(words[:count]).lstrip(), "utf-8")
    return text


class TimedJob(NamedTuple):
    measure: Callable[[Path, Path], Figures]  # It takes a model folder and a text file.
    model: Path
    words: int  # The length of its text.
    peer_workload: str | None  # The same job for Hugging Face's model, if that can do it.


def measure(flags: argparse.Namespace, work: Path) -> Results:
    """Makes the corpus, the models and their exports, and runs every job."""
    corpus = made_once(work / "wikitext-103", lambda: fresh_corpus(flags.corpus, work))
    product = Product(ROOT, work / "checkout", corpus, SMALL_TEXTS[0])
    base = product.model("base")
    demo = product.model("demo")
    if not flags.turns:
        return {}

    for side in OUR_SIDES:
        export(demo, side)
    results: Results = {"export": {side: [export(base, side)] for side in OUR_SIDES}}
    results["agreement"] = agreement(demo, work)
    peer = HuggingFaceSide(flags.peer_python, product, Caps(120, 12 * GB))
    for job in (
        TimedJob(first_answer, demo, 12, None),
        TimedJob(decode, base, 700, "decode"),
        TimedJob(long_text, base, 6000, "eval"),
    ):
        text = first_words(corpus / "test.txt", job.words, work)
        results[job.measure.__name__] = in_turns(job, text, peer, flags.turns, flags.peer_turns)
        write_json(flags.json, results)
    return results


def in_turns(
    job: TimedJob, text: Path, peer: HuggingFaceSide, turns: int, peer_turns: int
) -> dict[str, list[Figures]]:
    """Runs a job on each side. The order alternates, so that a drift in speed favours no side."""
    figures: dict[str, list[Figures]] = {side: [] for side in SIDES}
    for turn in range(turns):
        for side in reversed(SIDES) if turn % 2 else SIDES:
            if side != "peer":
                figures[side].append(job.measure(folder_of(job.model, side), text))
            elif job.peer_workload and turn < peer_turns:
                figures[side].append(peer.measure(job.peer_workload, 1))
    return figures


def cell(turns: list[float], baseline: list[float], less_is_better: bool) -> str:
    """Returns the median, and the gain over TensorFlow in the same turn with its range."""
    if not turns:
        return ""
    median = statistics.median(turns)
    text = f"{median:,.0f}" if median >= 100 else f"{median:.3g}"
    ratios = [own / theirs for own, theirs in zip(turns, baseline, strict=False)]
    gains = [1 / ratio for ratio in ratios] if less_is_better else ratios
    if gains:
        text += f", {statistics.median(gains):.2f}×"
    if len(gains) > 1:
        text += f" ({min(gains):.2f}–{max(gains):.2f})"
    return text


def show(results: Results) -> None:
    """Prints the table of the manual."""
    rows = []
    for title, (job, figure, less_is_better) in ROWS.items():
        baseline, *others = (
            [turn[figure] for turn in results[job].get(side, []) if figure in turn]
            for side in SIDES
        )
        cells = [cell(turns, baseline, less_is_better) for turns in others]
        rows.append([title, cell(baseline, [], less_is_better), *cells])
    header = ["Work", "TensorFlow", "ONNX, float32", "ONNX, 8 bits", "Hugging Face"]
    print_table("Each figure, and how many times better than TensorFlow's it is", header, rows)


def main() -> None:
    flags = parse_flags()
    with tempfile.TemporaryDirectory() as temporary:
        results = measure(flags, (flags.work or Path(temporary)).resolve())
    if results:
        show(results)


if __name__ == "__main__":
    main()
