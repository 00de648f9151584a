"""Runs the product's own commands, and reads time, memory and the report off them."""

import contextlib
import dataclasses
import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).resolve().parent.parent
MAIN = [sys.executable, str(ROOT / "tf" / "main.py")]
STAND_IN = ROOT.parent / "shared" / "tools" / "wt103_standin.py"
GB = 1e9


class Failure(SystemExit):
    """A command failed. Unless it is caught, the benchmark ends with the command's output."""

    def __init__(self, reason: str, output: str) -> None:
        super().__init__(f"{output}\nThat command {reason}.")
        self.reason = reason


class Caps(NamedTuple):
    """What a command may use, together with all that it starts."""

    seconds: float
    bytes: float


@dataclasses.dataclass(frozen=True)
class Run:
    started: float
    seconds: float
    peak_bytes: int  # Resident, of the largest process, mapped libraries included.
    lines: list[tuple[float, str]]  # Each with the seconds from the command's start to its arrival.
    rows: list[dict[str, Any]]

    @property
    def output(self) -> str:
        return "".join(line for _, line in self.lines)

    @property
    def last_json(self) -> dict[str, Any]:
        return dict(json.loads([line for _, line in self.lines if line.startswith("{")][-1]))

    def times_of(self, start: str) -> list[float]:
        """When the lines that begin with `start` arrived."""
        return [seconds for seconds, line in self.lines if line.startswith(start)]

    @property
    def summary(self) -> dict[str, float]:
        return dict(self.rows[-1]["data"])

    @property
    def training_speed(self) -> float:
        """Tokens a second: the median of the log lines after the first."""
        speeds = [row["data"]["train_throughput"] for row in self.rows if row["step"]]
        return float(statistics.median(speeds[1:]))


def run(
    command: Sequence[object],
    report: Path | None = None,
    *,
    until: str = "",
    caps: Caps | None = None,
) -> Run:
    """Runs a command to its end, or until it prints a line that begins with `until`."""
    argv = [*map(str, command), *([f"--raport_file={report}"] if report else [])]
    print("$", *argv, file=sys.stderr, flush=True)
    started, lines, cut_short = time.time(), [], False
    exceeded: list[str] = []
    with psutil.Popen(
        argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        if caps:
            threading.Thread(target=_enforce, args=(process, caps, exceeded), daemon=True).start()
        for line in process.stdout:
            lines.append((time.time() - started, line))
            if cut_short := bool(until) and line.startswith(until):
                _kill(process)
                break
        _, status, usage = os.wait4(process.pid, 0)
    finished = Run(started, time.time() - started, usage.ru_maxrss * 1024, lines, [])
    if status and not cut_short:
        last_words = "".join(line.strip()[:200] for _, line in lines[-1:])
        raise Failure(exceeded[0] if exceeded else f"failed: {last_words}", finished.output)
    written = report.read_text().splitlines() if report and not cut_short else []
    rows = [json.loads(line.removeprefix("DLLL ")) for line in written]
    return dataclasses.replace(finished, rows=[row for row in rows if row["type"] == "LOG"])


def _enforce(process: psutil.Process, caps: Caps, exceeded: list[str]) -> None:
    deadline = time.monotonic() + caps.seconds
    while process.is_running() and not exceeded:
        time.sleep(0.5)
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            if sum(member.memory_info().rss for member in family) > caps.bytes:
                exceeded.append(f"took more than {caps.bytes / GB:g} GB")
            elif time.monotonic() > deadline:
                exceeded.append(f"took more than {caps.seconds:g} s")
            if exceeded:
                _kill(process)


def _kill(process: psutil.Process) -> None:
    for member in [*process.children(recursive=True), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


def train(corpus: Path, folder: Path, *flags: str, prefix: Sequence[str] = ()) -> Run:
    paths = [f"--data_dir={corpus}", f"--model_dir={folder}"]
    return run([*prefix, *MAIN, "train", *paths, *flags], folder.with_suffix(".json"))


def made_once(folder: Path, make: Callable[[], object]) -> Path:
    """Calls `make` to write `folder`, unless an earlier invocation got to the end of that."""
    done = folder.with_name(f"{folder.name}.done")
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        make()
        done.touch()
    return folder


def export(revision: str, work: Path) -> Path:
    """Writes a revision's files to a folder that is named after its commit."""
    git = ["git", "-C", str(ROOT)]
    ask = [*git, "rev-parse", "--short", "--verify", "--end-of-options", f"{revision}^{{commit}}"]
    if not (commit := subprocess.run(ask, capture_output=True, text=True).stdout.strip()):
        sys.exit(f"{revision!r} is no revision of this repository.")
    code = work / commit / "code"

    def write() -> None:
        code.mkdir()
        archive = subprocess.check_output([*git, "archive", commit])
        subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)

    return made_once(code, write)


def fresh_corpus(source: Path | None, work: Path) -> Path:
    """WikiText-103's text, or its stand-in's, in a folder where nothing is prepared yet."""
    corpus, source = work / "wikitext-103", source or ROOT / "data" / "wikitext-103"
    if not (source / "train.txt").exists() and STAND_IN.exists():
        run([sys.executable, STAND_IN, corpus])
        return corpus
    return link_splits(source, corpus)


def link_splits(source: Path, corpus: Path) -> Path:
    """Makes `corpus` a folder of links to a WikiText's three files, under either of their names."""
    corpus.mkdir(parents=True)
    for split in ("train", "valid", "test"):
        files = [*source.glob(f"{split}.txt"), *source.glob(f"wiki.{split}.tokens")]
        if not files:
            sys.exit(f"{source} has no {split}.txt. Run `bash getdata.sh full`, or see --help.")
        (corpus / f"{split}.txt").symlink_to(files[0].resolve())
    return corpus


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def write_json(path: Path, results: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=2) + "\n")
    print(f"\nWrote {path}")
