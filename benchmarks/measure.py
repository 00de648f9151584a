"""What the benchmarks share: running a command, measuring it from outside, and printing tables."""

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
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"  # Corpora and tools that are not part of the repository.
MAIN = [sys.executable, str(ROOT / "tf" / "main.py")]
GB = 1e9


# Running a command.


class CommandFailed(SystemExit):
    """A command failed. Unless this is caught, the benchmark ends with the command's output."""

    def __init__(self, reason: str, output: str) -> None:
        super().__init__(f"{output}\nThat command {reason}.")
        self.reason = reason


class Caps(NamedTuple):
    """The most time and memory that a command may use, together with its child processes."""

    seconds: float
    bytes: float


class OutputLine(NamedTuple):
    seconds: float  # From the start of the command until the line arrived.
    text: str


@dataclasses.dataclass(frozen=True)
class FinishedCommand:
    """What was measured of one command."""

    seconds: float
    peak_bytes: int  # The resident memory of its largest process, with mapped libraries.
    lines: list[OutputLine]  # Standard output and standard error together.
    report_rows: list[dict[str, Any]]  # The LOG rows of its --raport_file.

    @property
    def output(self) -> str:
        return "".join(line.text for line in self.lines)

    @property
    def last_json(self) -> dict[str, Any]:
        """The last JSON object that the command printed."""
        json_lines = [line.text for line in self.lines if line.text.startswith("{")]
        return dict(json.loads(json_lines[-1]))

    def times_of(self, prefix: str) -> list[float]:
        """Returns when each line that starts with `prefix` arrived."""
        return [line.seconds for line in self.lines if line.text.startswith(prefix)]

    @property
    def summary(self) -> dict[str, float]:
        """The figures in the report's last row."""
        return dict(self.report_rows[-1]["data"])

    @property
    def training_speed(self) -> float:
        """The median of the logged tokens per second. The first is left out, as it compiles."""
        speeds = [row["data"]["train_throughput"] for row in self.report_rows if row["step"]]
        return float(statistics.median(speeds[1:]))


def run(
    command: Sequence[object],
    report: Path | None = None,
    *,
    until: str = "",
    caps: Caps | None = None,
) -> FinishedCommand:
    """Runs a command and measures it. Raises `CommandFailed` if it fails or exceeds its `caps`.

    `report` becomes the command's --raport_file. With `until`, the command is killed as soon as it
    prints a line that starts with that text.
    """
    argv = [str(word) for word in command]
    if report:
        argv.append(f"--raport_file={report}")
    print("$", *argv, file=sys.stderr, flush=True)

    start = time.time()
    lines = []
    was_stopped = False
    with psutil.Popen(
        argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        watchdog = _Watchdog(process, caps)
        for text in process.stdout:
            lines.append(OutputLine(time.time() - start, text))
            if until and text.startswith(until):
                _kill_with_children(process)
                was_stopped = True
                break
        _, status, usage = os.wait4(process.pid, 0)  # Unlike `wait`, this gives the peak memory.
    finished = FinishedCommand(time.time() - start, usage.ru_maxrss * 1024, lines, report_rows=[])

    if was_stopped:
        return finished
    if status:
        last_line = lines[-1].text.strip()[:200] if lines else ""
        raise CommandFailed(watchdog.reason or f"failed: {last_line}", finished.output)
    if report:
        return dataclasses.replace(finished, report_rows=_read_report(report))
    return finished


class _Watchdog:
    """Kills a process that exceeds its caps, if it has any. `reason` then says which cap."""

    def __init__(self, process: psutil.Process, caps: Caps | None) -> None:
        self.reason = ""
        if caps:
            threading.Thread(target=self._watch, args=(process, caps), daemon=True).start()

    def _watch(self, process: psutil.Process, caps: Caps) -> None:
        deadline = time.monotonic() + caps.seconds
        while process.is_running() and not self.reason:
            time.sleep(0.5)
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                if sum(member.memory_info().rss for member in family) > caps.bytes:
                    self.reason = f"took more than {caps.bytes / GB:g} GB"
                elif time.monotonic() > deadline:
                    self.reason = f"took more than {caps.seconds:g} s"
                if self.reason:
                    _kill_with_children(process)


def _kill_with_children(process: psutil.Process) -> None:
    for member in [*process.children(recursive=True), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


def _read_report(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text("utf-8").splitlines()
    rows = [json.loads(line.removeprefix("DLLL ")) for line in lines]
    return [row for row in rows if row["type"] == "LOG"]


def train(corpus: Path, folder: Path, *flags: str, prefix: Sequence[str] = ()) -> FinishedCommand:
    """Trains a model into `folder`. `prefix` is a command to run it under, such as taskset."""
    paths = [f"--data_dir={corpus}", f"--model_dir={folder}"]
    return run([*prefix, *MAIN, "train", *paths, *flags], folder.with_suffix(".json"))


def in_turn_order(sides: Iterable[str], turn: int) -> list[str]:
    """Returns the sides, backwards in every other turn, so that a drift in speed favours none."""
    order = list(sides)
    return order[::-1] if turn % 2 else order


# Code and corpora to run on.


def made_once(folder: Path, make: Callable[[], object]) -> Path:
    """Calls `make` to write `folder`, unless an earlier benchmark has finished doing so."""
    marker = folder.with_name(f"{folder.name}.done")
    if not marker.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        make()
        marker.touch()
    return folder


def export_revision(revision: str, work: Path) -> Path:
    """Writes the files of a git revision to WORK/COMMIT/code, and returns that folder."""
    git = ["git", "-C", str(ROOT)]
    find_commit = ["rev-parse", "--short", "--verify", "--end-of-options", f"{revision}^{{commit}}"]
    commit = subprocess.run([*git, *find_commit], capture_output=True, text=True).stdout.strip()
    if not commit:
        sys.exit(f"{revision!r} is not a revision of this repository.")
    code = work / commit / "code"

    def unpack() -> None:
        code.mkdir()
        archive = subprocess.check_output([*git, "archive", commit])
        subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)

    return made_once(code, unpack)


def fresh_corpus(source: Path | None, work: Path) -> Path:
    """Returns a new folder with the text of WikiText-103, in which nothing is prepared yet.

    Without the real data set, the training text has WikiText-103's words in a random order.
    """
    corpus = work / "wikitext-103"
    source = source or ROOT / "data" / "wikitext-103"
    write_shuffled_corpus = SHARED / "tools" / "wt103_standin.py"
    if not (source / "train.txt").exists() and write_shuffled_corpus.exists():
        run([sys.executable, write_shuffled_corpus, corpus])
        return corpus
    return link_splits(source, corpus)


def link_splits(source: Path, corpus: Path) -> Path:
    """Makes `corpus` a folder of links to the three splits of the WikiText in `source`."""
    corpus.mkdir(parents=True)
    for split in ("train", "valid", "test"):
        files = [*source.glob(f"{split}.txt"), *source.glob(f"wiki.{split}.tokens")]
        if not files:
            sys.exit(f"{source} has no {split}.txt. Run `bash getdata.sh full`, or see --help.")
        (corpus / f"{split}.txt").symlink_to(files[0].resolve())
    return corpus


# Results.


def median_and_range(values: Sequence[float], unit: str = "") -> str:
    """Formats several measurements of one figure, as in "1.52× (1.48–1.60)"."""
    median = statistics.median(values)
    if median >= 100:
        style = ",.0f"
    elif median >= 10:
        style = ",.1f"
    else:
        style = ",.2f"
    if len(values) == 1:
        return f"{median:{style}}{unit}"
    return f"{median:{style}}{unit} ({min(values):{style}}–{max(values):{style}})"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Prints a table in Markdown."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def write_json(path: Path, results: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=2) + "\n", "utf-8")
    print(f"\nWrote {path}")
