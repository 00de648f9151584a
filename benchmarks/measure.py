"""Runs the product's own commands, and reads time, memory and the report off them."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MAIN = [sys.executable, str(ROOT / "tf" / "main.py")]
STAND_IN = ROOT.parent / "shared" / "tools" / "wt103_standin.py"
GB = 1e9


@dataclasses.dataclass(frozen=True)
class Run:
    started: float
    seconds: float
    peak_bytes: int  # Resident, of the largest process, mapped libraries included.
    output: str
    rows: list[dict[str, Any]]

    @property
    def summary(self) -> dict[str, float]:
        return dict(self.rows[-1]["data"])

    @property
    def training_speed(self) -> float:
        """Tokens a second: the median of the log lines after the first."""
        speeds = [row["data"]["train_throughput"] for row in self.rows if row["step"]]
        return float(statistics.median(speeds[1:]))


def run(command: Sequence[object], report: Path | None = None) -> Run:
    argv = [*map(str, command), *([f"--raport_file={report}"] if report else [])]
    print("$", *argv, file=sys.stderr, flush=True)
    started = time.time()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(argv, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.time() - started
        output.seek(0)
        text = output.read()
    if status:
        sys.exit(f"That command failed:\n{text}")
    lines = report.read_text().splitlines() if report else []
    rows = [json.loads(line.removeprefix("DLLL ")) for line in lines]
    logged = [row for row in rows if row["type"] == "LOG"]
    return Run(started, seconds, usage.ru_maxrss * 1024, text, logged)


def train(corpus: Path, folder: Path, *flags: str, prefix: Sequence[str] = ()) -> Run:
    paths = [f"--data_dir={corpus}", f"--model_dir={folder}"]
    return run([*prefix, *MAIN, "train", *paths, *flags], folder.with_suffix(".json"))


def fresh_corpus(source: Path | None, work: Path) -> Path:
    """WikiText-103's text, or its stand-in's, in a folder where nothing is prepared yet."""
    corpus, source = work / "wikitext-103", source or ROOT / "data" / "wikitext-103"
    if (source / "train.txt").exists():
        corpus.mkdir()
        for split in ("train", "valid", "test"):
            (corpus / f"{split}.txt").symlink_to((source / f"{split}.txt").resolve())
    elif STAND_IN.exists():
        run([sys.executable, STAND_IN, corpus])
    else:
        sys.exit(
            f"{source} has no train.txt. Run `bash getdata.sh`, or name a folder with --corpus."
        )
    return corpus


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def write_json(path: Path, results: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=2) + "\n")
    print(f"\nWrote {path}")
