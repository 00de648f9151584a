"""How time and memory grow with the job and with the ranks. Run nothing else meanwhile."""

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
from pathlib import Path
from typing import Any

from measure import (
    GB,
    MAIN,
    ROOT,
    Run,
    fresh_corpus,
    link_splits,
    print_table,
    run,
    train,
    write_json,
)

from transformer_xl.config.corpus_options import CorpusConfig, DataPaths
from transformer_xl.data_utils import Corpus

BASE = ["--preset=wt103_base", "--train_steps=4", "--log_interval=1"]
SMALL = ["--preset=wt2_small", "--train_steps=12", "--log_interval=3"]


def train_once(corpus: Path, work: Path, *flags: str, prefix: tuple[str, ...] = ()) -> Run:
    finished = train(corpus, work / "model", *flags, prefix=prefix)
    shutil.rmtree(work / "model")
    return finished


def estimated_bytes(finished: Run) -> float:
    return GB * float(re.findall(r"Estimated memory: ([\d.]+) GB", finished.output)[0])


def write_start(source: Path, target: Path, size: float) -> Path:
    """Streamed, since a child's peak memory is never reported as less than this process's."""
    with source.open("rb") as text, target.open("wb") as start:
        start.writelines(itertools.takewhile(lambda _: start.tell() < size, text))
    return target


def write_posts(source: Path, target: Path, count: int) -> Path:
    """So many documents of two lines, as the rows of a CSV file or as the files of a folder."""
    with source.open(encoding="utf-8") as text:
        pairs = map("".join, zip(*[filter(str.strip, text)] * 2, strict=False))
        posts = enumerate(itertools.islice(pairs, count))
        if target.suffix == ".csv":
            with target.open("w", encoding="utf-8", newline="") as table:
                csv.writer(table).writerows(itertools.chain([("id", "text")], posts))
        else:
            target.mkdir()
            for number, post in posts:
                (target / f"{number}.txt").write_text(post, encoding="utf-8")
    return target


def preparing(corpus: Path, work: Path, flags: argparse.Namespace) -> dict[str, Any]:
    """NVIDIA's `train_data`, then a user's text in three forms, each made ten times larger."""
    results: dict[str, list[tuple[float, ...]]] = collections.defaultdict(list)

    def prepare(name: str, data: Path, *options: str, root: Path = ROOT) -> None:
        before = sum(os.times()[2:4])
        main = [sys.executable, root / "tf" / "main.py"]
        done = run([*main, "prepare", f"--data_dir={data}", "--eval_batch_size=0", *options])
        results[name].append((done.seconds, sum(os.times()[2:4]) - before, done.peak_bytes / GB))
        shutil.rmtree(data.parent)

    def folder() -> Path:
        return Path(tempfile.mkdtemp(dir=work))

    roots = {"": ROOT} | ({" with --against": flags.against} if flags.against else {})
    source, own = corpus / "train.txt", ["--train_batch_size=0", "--valid_batch_size=0"]
    for _ in range(3):
        for name, root in roots.items():
            data = link_splits(corpus, folder() / "wikitext-103")
            prepare(f"WikiText-103{name}", data, "--tgt_len=192", "--num_passes=2", root=root)
        for size in (50 * flags.scale, 500 * flags.scale):
            data = write_start(source, folder() / "book.txt", size * 1e6)
            prepare(f"One file of {size:g} MB, subwords", data, "--tokenizer=bpe", *own)
        for unit, name in (("files", "posts"), ("rows", "posts.csv")):
            for count in (round(10_000 * flags.scale), round(100_000 * flags.scale)):
                data = write_posts(source, folder() / name, count)
                prepare(f"{count:,} {unit}, bytes", data, "--tokenizer=byte", *own)
    rows = [
        [
            name,
            *(
                f"{statistics.median(x):.3g} ({min(x):.3g}-{max(x):.3g})"
                for x in zip(*turns, strict=True)
            ),
        ]
        for name, turns in results.items()
    ]
    print_table("Preparing", ["Text", "Seconds", "CPU seconds", "Peak GB"], rows)
    return results


def growth(corpus: Path, work: Path, flags: argparse.Namespace) -> dict[str, Any]:
    """wt2_small, with one thing at a time made ten times larger."""
    tenth, whole = link_splits(corpus, work / "tenth"), link_splits(corpus, work / "whole")
    (tenth / "train.txt").unlink()
    write_start(whole / "train.txt", tenth / "train.txt", (whole / "train.txt").stat().st_size / 10)
    for folder in (tenth, whole):
        run([*MAIN, "prepare", f"--data_dir={folder}", "--max_vocab=30000"])
    results = {}
    for name, folder, batch, chunks, mem_len in (
        ("An update: batch 8, memory 64", tenth, 8, 1, 64),
        ("10× the corpus", whole, 8, 1, 64),
        ("10× the batch", tenth, 80, 1, 64),
        ("10× the memory length", tenth, 8, 1, 640),
        ("10× the chunks", tenth, 80, 10, 64),
    ):
        layout = [f"--train_batch_size={batch}", f"--batch_chunk={chunks}", f"--mem_len={mem_len}"]
        done = train_once(folder, work, *SMALL, *layout)
        results[name] = {"seconds": batch * 64 / done.training_speed, "peak": done.peak_bytes}
    rows = [[name, f"{r['seconds']:.3g}", f"{r['peak'] / GB:.2f}"] for name, r in results.items()]
    print_table("Growth", ["Work", "Seconds", "Peak GB"], rows)

    records = Corpus.open(DataPaths(str(whole)), CorpusConfig()).records("train", 8, 64)
    began = time.perf_counter()
    tokens = sum(batch.labels.size for batch in itertools.islice(records.batches(), 20_000))
    rate = tokens / (time.perf_counter() - began)
    share = 8 * 64 / rate / results["An update: batch 8, memory 64"]["seconds"]
    print(f"\nInput alone: {rate / 1e6:.0f}M tokens a second, {share:.2%} of that first update")
    return results | {"input": {"tokens_per_second": rate, "share": share}}


def recompute(corpus: Path, work: Path, flags: argparse.Namespace) -> dict[str, Any]:
    results = {}
    for flag in ("--norecompute", "--recompute"):
        done = train_once(corpus, work, *BASE, "--train_batch_size=16", flag)
        results[flag] = [done.training_speed, done.peak_bytes / GB, estimated_bytes(done) / GB]
    rows = [[flag, f"{r[0]:.0f}", f"{r[1]:.1f}", r[2]] for flag, r in results.items()]
    print_table("The base model at batch 16", ["Flag", "tok/s", "Peak GB", "Estimated GB"], rows)
    return results


def ranks(corpus: Path, work: Path, flags: argparse.Namespace) -> dict[str, Any]:
    """Each rank has one core, and 4 chunks of 4 streams."""
    speeds = {}
    for count in (1, 2):
        prefix = ("taskset", "-c", f"0-{count - 1}", "env", "TF_NUM_INTRAOP_THREADS=1")
        layout = [f"--ranks={count}", f"--train_batch_size={16 * count}", "--batch_chunk=4"]
        done = train_once(
            corpus, work, *BASE, *layout, prefix=(*prefix, "TF_NUM_INTEROP_THREADS=1")
        )
        speeds[count] = done.training_speed
    backend = re.findall(r"Backend: ([^,]+)", done.output)[0]
    rows = [[count, f"{s:.0f}", f"{s / speeds[1]:.2f}×"] for count, s in speeds.items()]
    print_table(f"The base model on {backend}", ["Ranks", "tok/s", "Speed-up"], rows)
    return {"tokens_per_second": speeds}


def main() -> None:
    parts = {part.__name__: part for part in (preparing, growth, recompute, ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--corpus", type=Path, help="WikiText-103, or a stand-in of its size")
    parser.add_argument("--against", type=Path, help="another checkout to prepare WikiText-103")
    parser.add_argument("--scale", type=float, default=1, help="of the texts that are prepared")
    parser.add_argument("--json", type=Path, default=ROOT / "results" / "scaling.json")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        corpus = fresh_corpus(flags.corpus, Path(work))
        results = {name: parts[name](corpus, Path(work), flags) for name in flags.only}
        write_json(flags.json, results)


if __name__ == "__main__":
    main()
