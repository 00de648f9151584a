"""Measures what --preset=auto reaches in a given time, beside another revision and beside PPMd.

docs/recipes.md gives the results. auto works against the clock, so they depend on the machine: run
nothing else meanwhile. Every score is in bits per byte of UTF-8, on text that was cut off before
training. With --work, a second call reuses the runs of the first.
"""

import argparse
import dataclasses
import json
import math
import re
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyppmd
from measure import GB, ROOT, export_revision, made_once, print_table, run, write_json
from quality_texts import TEXTS, Text


class Minutes(NamedTuple):
    """The --minutes of a text's runs."""

    ours: tuple[float, ...]
    revision: tuple[float, ...]


MINUTES = {
    "shakespeare": Minutes(ours=(0.5, 1, 3), revision=(3,)),
    "wikitext": Minutes(ours=(0.5, 1, 3), revision=(3,)),
    "code": Minutes(ours=(1, 3), revision=(10,)),
    "quijote": Minutes(ours=(0.5,), revision=(1.5,)),
    "chinese": Minutes(ours=(0.5,), revision=(1.5,)),
    "small": Minutes(ours=(0.25, 1), revision=(1,)),
    "names": Minutes(ours=(0.5,), revision=(0.5,)),
}
_PPMD_ORDERS = (4, 5, 6, 8, 12, 16, 32)
_PPMD_MEMORY = 2**30
_SENTENCES = 1000
_SAMPLES = 8
_SAMPLE_TOKENS = 1000
_LOOP_TOKENS = 8  # A run of this many tokens that comes twice in a sample counts as a repeat.


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--texts", nargs="+", choices=TEXTS, default=list(TEXTS))
    add("--revision", default="cf7ba3f", help="the git revision to compare with")
    add("--work", type=Path, help="a folder that keeps the models and their scores")
    add("--json", type=Path, default=ROOT / "results" / "quality.json", help="the file of results")
    return parser.parse_args()


@dataclasses.dataclass
class AutoRun:
    """A run of auto with default settings, by the code in `checkout`, in a folder of its own."""

    checkout: Path
    folder: Path
    text: Text
    minutes: float
    checks_details: bool  # Whether to score sentences alone and to count loops too.

    def figures(self) -> dict[str, float]:
        """Trains and measures the model, unless the folder already has its figures."""
        path = self.folder / "figures.json"
        made_once(self.folder, lambda: write_json(path, self._measure()))
        return dict(json.loads(path.read_text("utf-8")))

    def _measure(self) -> dict[str, float]:
        self.folder.mkdir()
        figures = self._train()
        if self.text.flags:  # Its lines are separate documents.
            return figures | {"bits": self._bits_of_lines(self.text.held_out.splitlines())}
        figures["bits"] = self._bits_of_running_text()
        if self.checks_details:
            figures["sentence_bits"] = self._bits_of_lines(sentences_of(self.text.held_out))
            figures |= self._repeats()
        return figures

    def _train(self) -> dict[str, float]:
        corpus = self._write("text.txt", self.text.training)
        flags = [f"--data_dir={corpus}", f"--minutes={self.minutes}", *self.text.flags]
        done = run(self._command("train", *flags), self.folder / "train.json")
        self._write("train.log", "".join(f"{at:6.1f} {line}" for at, line in done.lines))
        steps = [row for row in done.report_rows if row["step"]]
        return {
            "seconds": done.seconds,
            "training_seconds": float(steps[-1]["elapsedtime"]) - float(steps[0]["elapsedtime"]),
            "peak_gb": done.peak_bytes / GB,
        }

    def _bits_of_running_text(self) -> float:
        held_out = self._write("held-out.txt", self.text.held_out)
        command = self._command("eval", f"--input={held_out}", "--eval_batch_size=1")
        return run(command, self.folder / "eval.json").summary["eval_bits_per_byte"]

    def _bits_of_lines(self, lines: Sequence[str]) -> float:
        """Scores each line alone, without the text before it. A sentence has no line end."""
        ends_count = bool(self.text.flags)
        path = self._write("lines.txt", "\n".join(lines) + "\n")
        rows = self._json_rows("score", f"--input={path}", f"--end_of_line={ends_count}")
        size = sum(len(line.encode()) + ends_count for line in lines)
        return float(-sum(row["log_prob"] for row in rows) / math.log(2) / size)

    def _repeats(self) -> dict[str, float]:
        """Returns how often runs of tokens repeat in samples, and in as much held-out text."""
        flags = [f"--samples={_SAMPLES}", f"--max_tokens={_SAMPLE_TOKENS}", "--json"]
        samples = self._json_rows("generate", *flags, "--top_p=0.9", "--seed=1")
        texts = [*(sample["text"] for sample in samples), self.text.held_out]
        path = self._write("texts.jsonl", "".join(json.dumps({"text": t}) + "\n" for t in texts))
        scored = self._json_rows("score", f"--input={path}", "--per_token")
        *generated, held_out = [[token for token, _ in row["per_token"]] for row in scored]
        starts = range(0, len(held_out) - _SAMPLE_TOKENS, _SAMPLE_TOKENS)
        real = [held_out[start : start + _SAMPLE_TOKENS] for start in starts]
        return {
            "sample_repeats": statistics.mean(map(repeated_fraction, generated)),
            "held_out_repeats": statistics.mean(map(repeated_fraction, real)),
        }

    def _json_rows(self, name: str, *flags: str) -> list[dict[str, Any]]:
        lines = run(self._command(name, *flags)).lines
        return [json.loads(line.text) for line in lines if line.text.startswith("{")]

    def _command(self, name: str, *flags: str) -> list[object]:
        main = self.checkout / "tf" / "main.py"
        return [sys.executable, main, name, f"--model_dir={self.folder / 'model'}", *flags]

    def _write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.write_text(text, "utf-8")
        return path


def sentences_of(text: str) -> list[str]:
    """Returns sentences, or lines, of 20 to 200 characters, from all over the text."""
    pieces = [piece.strip() for piece in re.split(r"(?<=[.!?])\s|\n", text)]
    sentences = [piece for piece in pieces if 20 <= len(piece) <= 200]
    return sentences[:: math.ceil(len(sentences) / _SENTENCES)]


def repeated_fraction(tokens: Sequence[str]) -> float:
    """Returns the fraction of the runs of `_LOOP_TOKENS` tokens that repeat an earlier run."""
    starts = range(len(tokens) - _LOOP_TOKENS + 1)
    runs = [tuple(tokens[start : start + _LOOP_TOKENS]) for start in starts]
    return 1 - len(set(runs)) / len(runs)


def ppmd_bits(text: Text) -> float:
    """Returns what the held-out text adds to the training text's size under PPMd's best order.

    Unlike a model, PPMd goes on learning from the held-out text as it reads it.
    """
    training = text.training.encode()
    held_out = text.held_out.encode()

    def size(data: bytes, order: int) -> int:
        return len(pyppmd.compress(data, max_order=order, mem_size=_PPMD_MEMORY, variant="H"))

    added = min(size(training + held_out, order) - size(training, order) for order in _PPMD_ORDERS)
    return 8 * added / len(held_out)


def measure_text(name: str, checkouts: dict[str, Path], work: Path) -> dict[str, Any]:
    """Returns PPMd's bits for one text, and the figures of each side's runs."""
    text = TEXTS[name]()
    minutes = MINUTES[name]
    runs = []
    for side, all_minutes in minutes._asdict().items():
        for each in all_minutes:
            has_equal_time = each in minutes.ours and each in minutes.revision
            folder = work / side / f"{name}-{each}"
            figures = AutoRun(checkouts[side], folder, text, each, has_equal_time).figures()
            runs.append({"side": side, "minutes": each, **figures})
    return {"bytes": len(text.training.encode()), "ppmd_bits": ppmd_bits(text), "runs": runs}


_COLUMNS = {  # Each title has its figure, and that figure's format.
    "Side": ("side", ""),
    "--minutes": ("minutes", "g"),
    "Seconds": ("seconds", ".0f"),
    "Seconds of training": ("training_seconds", ".0f"),
    "Peak GB": ("peak_gb", ".2f"),
    "Bits": ("bits", ".3f"),
    "Bits of lone sentences": ("sentence_bits", ".3f"),
    "Repeats in samples": ("sample_repeats", ".2%"),
    "Repeats in held-out text": ("held_out_repeats", ".2%"),
}


def show(name: str, result: dict[str, Any]) -> None:
    title = f"{name}: {result['bytes']:,} bytes. PPMd needs {result['ppmd_bits']:.3f} bits."
    rows = [
        [format(figures[key], style) if key in figures else "" for key, style in _COLUMNS.values()]
        for figures in result["runs"]
    ]
    print_table(title, list(_COLUMNS), rows)


def main() -> None:
    flags = parse_flags()
    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        work = (flags.work or Path(temporary)).resolve()
        checkouts = {"ours": ROOT, "revision": export_revision(flags.revision, work)}
        for name in flags.texts:
            results[name] = measure_text(name, checkouts, work)
            show(name, results[name])
    write_json(flags.json, results)


if __name__ == "__main__":
    main()
