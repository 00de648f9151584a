"""Measures how time and memory grow with the job and with the ranks. Run nothing else meanwhile."""

import argparse
import collections
import csv
import itertools
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from measure import (
    GB,
    MAIN,
    ROOT,
    FinishedCommand,
    fresh_corpus,
    link_splits,
    print_table,
    run,
    train,
    write_json,
)

from transformer_xl.config.corpus_options import CorpusConfig, DataPaths
from transformer_xl.data_utils import Corpus

BASE_MODEL = ["--preset=wt103_base", "--train_steps=4", "--log_interval=1"]
SMALL_MODEL = ["--preset=wt2_small", "--train_steps=12", "--log_interval=3"]
SMALL_TGT_LEN = 64
TURNS = 3


def train_once(
    corpus: Path, work: Path, *flags: str, prefix: Sequence[str] = ()
) -> FinishedCommand:
    finished = train(corpus, work / "model", *flags, "--nofinal_validation", prefix=prefix)
    shutil.rmtree(work / "model")
    return finished


# Preparing.


class TextToPrepare(NamedTuple):
    """A text to prepare. `write` puts it into an empty folder, and returns its --data_dir."""

    name: str
    write: Callable[[Path], Path]
    flags: Sequence[str]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float


def copy_start(source: Path, target: Path, size: float) -> Path:
    """Copies about `size` bytes, line by line.

    A child's peak memory is never reported as less than this process's, so this must stay small.
    """
    with source.open("rb") as lines, target.open("wb") as copy:
        for line in lines:
            if copy.tell() >= size:
                break
            copy.write(line)
    return target


def posts(source: Path, count: int) -> Iterator[str]:
    """Yields `count` documents, each of two lines of `source`."""
    with source.open(encoding="utf-8") as text:
        lines = filter(str.strip, text)
        for first_line in itertools.islice(lines, count):
            yield first_line + next(lines, "")


def write_book(source: Path, size: float, folder: Path) -> Path:
    return copy_start(source, folder / "book.txt", size)


def write_rows(source: Path, count: int, folder: Path) -> Path:
    path = folder / "posts.csv"
    with path.open("w", encoding="utf-8", newline="") as table:
        writer = csv.writer(table)
        writer.writerow(["id", "text"])
        writer.writerows(enumerate(posts(source, count)))
    return path


def write_files(source: Path, count: int, folder: Path) -> Path:
    for number, post in enumerate(posts(source, count)):
        (folder / f"{number}.txt").write_text(post, encoding="utf-8")
    return folder


def texts_to_prepare(corpus: Path, scale: float) -> list[TextToPrepare]:
    """Returns NVIDIA's `train_data`, and a user's text in three forms, each at two sizes."""
    source = corpus / "train.txt"
    no_records = ["--train_batch_size=0", "--valid_batch_size=0"]
    as_subwords = ["--tokenizer=bpe", *no_records]
    as_bytes = ["--tokenizer=byte", *no_records]

    def link_wikitext(folder: Path) -> Path:
        return link_splits(corpus, folder / "wikitext-103")

    texts = [TextToPrepare("WikiText-103", link_wikitext, ["--tgt_len=192", "--num_passes=2"])]
    for megabytes in (50 * scale, 500 * scale):
        write = partial(write_book, source, megabytes * 1e6)
        texts.append(TextToPrepare(f"One file of {megabytes:g} MB, subwords", write, as_subwords))
    for unit, write_posts in (("files", write_files), ("rows", write_rows)):
        for count in (round(10_000 * scale), round(100_000 * scale)):
            write = partial(write_posts, source, count)
            texts.append(TextToPrepare(f"{count:,} {unit}, bytes", write, as_bytes))
    return texts


def cpu_seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def prepare_once(text: TextToPrepare, checkout: Path, work: Path) -> Cost:
    command = [sys.executable, checkout / "tf" / "main.py", "prepare", "--eval_batch_size=0"]
    with tempfile.TemporaryDirectory(dir=work) as folder:
        data_dir = text.write(Path(folder))
        cpu_seconds_before = cpu_seconds_of_children()
        finished = run([*command, f"--data_dir={data_dir}", *text.flags])
        cpu_seconds = cpu_seconds_of_children() - cpu_seconds_before
    return Cost(finished.seconds, cpu_seconds, finished.peak_bytes / GB)


def median_and_range(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})"


def preparing(corpus: Path, work: Path, flags: argparse.Namespace) -> dict[str, Any]:
    """Prepares each text several times, in turns with the checkout of --against."""
    costs: dict[str, list[Cost]] = collections.defaultdict(list)
    for _ in range(TURNS):
        for text in texts_to_prepare(corpus, flags.scale):
            costs[text.name].append(prepare_once(text, ROOT, work))
            if flags.against:
                costs[f"{text.name} with --against"].append(prepare_once(text, flags.against, work))

    rows = []
    for name, turns in costs.items():
        columns = zip(*turns, strict=True)
        rows.append([name, *map(median_and_range, columns)])
    print_table("Preparing", ["Text", "Seconds", "CPU seconds", "Peak GB"], rows)
    return costs


# Training.


class Update(NamedTuple):
    name: str
    corpus: Path
    batch_size: int = 8
    batch_chunk: int = 1
    mem_len: int = 64

    @property
    def tokens(self) -> int:
        return self.batch_size * SMALL_TGT_LEN

    def flags(self) -> list[str]:
        return [
            f"--train_batch_size={self.batch_size}",
            f"--batch_chunk={self.batch_chunk}",
            f"--mem_len={self.mem_len}",
        ]


def growth(corpus: Path, work: Path, flags: argparse.Namespace) -> dict[str, Any]:
    """Times an update of wt2_small, with one thing at a time made ten times larger."""
    whole = link_splits(corpus, work / "whole")
    tenth = link_splits(corpus, work / "tenth")
    (tenth / "train.txt").unlink()
    copy_start(whole / "train.txt", tenth / "train.txt", (whole / "train.txt").stat().st_size / 10)
    for folder in (tenth, whole):
        run([*MAIN, "prepare", f"--data_dir={folder}", "--max_vocab=30000"])

    baseline = Update("An update: batch 8, memory 64", tenth)
    updates = [
        baseline,
        Update("10× the corpus", whole),
        Update("10× the batch", tenth, batch_size=80),
        Update("10× the memory length", tenth, mem_len=640),
        Update("10× the chunks", tenth, batch_size=80, batch_chunk=10),
    ]
    results = {}
    rows = []
    for update in updates:
        finished = train_once(update.corpus, work, *SMALL_MODEL, *update.flags())
        seconds = update.tokens / finished.training_speed
        results[update.name] = {"seconds": seconds, "peak": finished.peak_bytes}
        rows.append([update.name, f"{seconds:.3g}", f"{finished.peak_bytes / GB:.2f}"])
    print_table("Growth", ["Work", "Seconds", "Peak GB"], rows)

    speed = input_speed(whole, baseline.batch_size)
    share = baseline.tokens / speed / results[baseline.name]["seconds"]
    print(f"\nInput alone: {speed / 1e6:.0f}M tokens a second, {share:.2%} of that first update")
    return results | {"input": {"tokens_per_second": speed, "share": share}}


def input_speed(folder: Path, batch_size: int) -> float:
    """Returns the tokens a second that the input pipeline gives when nothing else runs."""
    corpus = Corpus.open(DataPaths(str(folder)), CorpusConfig())
    batches = corpus.records("train", batch_size, SMALL_TGT_LEN).batches()
    started = time.perf_counter()
    tokens = sum(batch.labels.size for batch in itertools.islice(batches, 20_000))
    return tokens / (time.perf_counter() - started)


def recompute(corpus: Path, work: Path, flags: argparse.Namespace) -> dict[str, Any]:
    """Compares the base model's speed and memory with and without --recompute."""
    results = {}
    rows = []
    for flag in ("--norecompute", "--recompute"):
        finished = train_once(corpus, work, *BASE_MODEL, "--train_batch_size=16", flag)
        peak_gb = finished.peak_bytes / GB
        estimated_gb = float(re.findall(r"Estimated memory: ([\d.]+) GB", finished.output)[0])
        results[flag] = [finished.training_speed, peak_gb, estimated_gb]
        rows.append([flag, f"{finished.training_speed:.0f}", f"{peak_gb:.1f}", estimated_gb])
    print_table("The base model at batch 16", ["Flag", "tok/s", "Peak GB", "Estimated GB"], rows)
    return results


def ranks(corpus: Path, work: Path, flags: argparse.Namespace) -> dict[str, Any]:
    """Compares one rank with two. Each has one core, and 4 chunks of 4 streams."""
    one_thread = ["env", "TF_NUM_INTRAOP_THREADS=1", "TF_NUM_INTEROP_THREADS=1"]
    speeds = {}
    for count in (1, 2):
        prefix = ["taskset", "-c", f"0-{count - 1}", *one_thread]
        layout = [f"--ranks={count}", f"--train_batch_size={16 * count}", "--batch_chunk=4"]
        finished = train_once(corpus, work, *BASE_MODEL, *layout, prefix=prefix)
        speeds[count] = finished.training_speed
    backend = re.findall(r"Backend: ([^,]+)", finished.output)[0]
    rows = [[count, f"{speed:.0f}", f"{speed / speeds[1]:.2f}×"] for count, speed in speeds.items()]
    print_table(f"The base model on {backend}", ["Ranks", "tok/s", "Speed-up"], rows)
    return {"tokens_per_second": speeds}


def main() -> None:
    parts = {part.__name__: part for part in (preparing, growth, recompute, ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--corpus", type=Path, help="WikiText-103, or a stand-in of its size")
    parser.add_argument("--against", type=Path, help="another checkout, to prepare the same texts")
    parser.add_argument("--scale", type=float, default=1, help="of the texts that are prepared")
    parser.add_argument("--json", type=Path, default=ROOT / "results" / "scaling.json")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        corpus = fresh_corpus(flags.corpus, Path(work))
        results = {name: parts[name](corpus, Path(work), flags) for name in flags.only}
        write_json(flags.json, results)


if __name__ == "__main__":
    main()
