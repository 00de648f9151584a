"""Times this checkout beside another revision, in bfloat16, and beside Hugging Face's model.

The sides take turns at each job, so that a machine's moods fall on all alike. Run nothing else.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil
from measure import GB, ROOT, Caps, Failure, export, fresh_corpus, made_once, run, write_json
from speed_tables import PUBLISHED, Turns, show
from workloads import JOBS, JOBS_ON_REQUEST, Job, Peer, Product

BFLOAT16 = ("--amp", "--amp_dtype=bfloat16")
PEER_MODES = {
    "peer": (),
    "peer_compiled": ("--compile",),
    "peer_bfloat16": ("--bfloat16",),
    "peer_bfloat16_compiled": ("--bfloat16", "--compile"),
}
SIDES = ("ours", "revision", "bfloat16", *PEER_MODES)
SMALL_TEXTS = (ROOT / "data" / "wikitext-2", ROOT.parent / "shared" / "corpora" / "wikitext-2")


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--revision", help="a git revision to compare with")
    add("--jobs", nargs="+", choices=[*JOBS, *JOBS_ON_REQUEST], default=list(JOBS))
    add("--sides", nargs="+", choices=SIDES, default=SIDES, help="default: all")
    add("--turns", type=int, default=3, help="default: 3; 0 only makes the corpora and models")
    add("--peer_turns", type=int, help="fewer turns for the peer, which is slow")
    add("--work", type=Path, help="keeps the corpora and models here, for the next time")
    add("--corpus", type=Path, help="WikiText-103, or a stand-in of its size")
    add("--small_corpus", type=Path, help="WikiText-2")
    add("--small_model", type=Path, help="a fully trained wt2_small, for the job `perplexity`")
    add("--peer_python", type=Path, default=ROOT / ".venv-peer/bin/python")
    add("--peer_seconds", type=float, default=600, help="a run of the peer fails past this")
    add("--peer_gb", type=float, default=round(0.7 * psutil.virtual_memory().total / GB))
    add("--published", action="store_true", help="NVIDIA's table, even without a GPU")
    add("--json", type=Path, default=ROOT / "results" / "speed.json")
    add("--show", action="store_true", help="only prints the tables of that file again")
    flags = parser.parse_args()
    if PEER_MODES.keys() & flags.sides and not (flags.show or flags.peer_python.exists()):
        parser.error(f"{flags.peer_python} does not exist. `make benchmark` installs the peer.")
    return flags


def make_sides(flags: argparse.Namespace, work: Path, on_gpu: bool) -> dict[str, Product | Peer]:
    other = export(flags.revision, work) if flags.revision else None
    large = work / "wikitext-103"
    if any(
        name == "prepare" or (JOBS | JOBS_ON_REQUEST)[name].model == "base" for name in flags.jobs
    ):
        made_once(large, lambda: fresh_corpus(flags.corpus, work))
    small = flags.small_corpus or next(filter(Path.exists, SMALL_TEXTS), SMALL_TEXTS[0])
    ours = Product(
        ROOT,
        work / "checkout",
        large,
        small,
        repeats=20 if on_gpu else 1,
        trained_small=flags.small_model,
    )
    sides: dict[str, Product | Peer] = {"ours": ours}
    if other:
        sides["revision"] = dataclasses.replace(
            ours, code=other, work=other.parent, trained_small=None
        )
    sides["bfloat16"] = dataclasses.replace(ours, flags=BFLOAT16)
    caps = Caps(flags.peer_seconds, flags.peer_gb * GB)
    sides |= {name: Peer(flags.peer_python, ours, caps, mode) for name, mode in PEER_MODES.items()}
    return sides


def takes_part(side: str, job: Job) -> bool:
    if "bfloat16" in side and not job.in_bfloat16:
        return False
    if job is JOBS["perplexity"]:
        return side in ("ours", "bfloat16")
    return bool(job.peer) or side not in PEER_MODES


def take_turns(
    job: Job, sides: dict[str, Product | Peer], turns: int, peer_turns: int
) -> tuple[Turns, dict[str, str]]:
    """Returns the figures, and why each mode of the peer that failed did."""
    figures: Turns = {name: [] for name in sides}
    failures: dict[str, str] = {}
    for turn in range(turns):
        for name, side in reversed(sides.items()) if turn % 2 else sides.items():
            if isinstance(side, Product):
                figures[name].append(job.measure(side))
            elif job.peer and turn < peer_turns and name not in failures:
                try:
                    figures[name].append(side.measure(*job.peer))
                except Failure as failure:
                    print(failure, file=sys.stderr)
                    failures[name] = failure.reason.replace("|", "/")
    return figures, failures


def as_published(ours: Product, on_gpu: bool) -> dict[str, float]:
    mixed = dataclasses.replace(ours, flags=("--amp",) if on_gpu else BFLOAT16)
    runs = (mixed.train_as_published(), mixed.evaluate(1), mixed.evaluate(32))
    return {name: figures["speed"] for name, figures in zip(PUBLISHED, runs, strict=True)}


def probe_machine() -> dict[str, Any]:
    return run([sys.executable, ROOT / "benchmarks" / "machine.py"]).last_json


def measure(flags: argparse.Namespace, work: Path) -> dict[str, Any]:
    machine = probe_machine()
    all_sides = make_sides(flags, work, machine["gpu"])
    results = {"machine": machine, "revision": flags.revision, "as_published": {}}
    results |= {"jobs": {}, "failures": {}}
    for name in flags.jobs:
        job = (JOBS | JOBS_ON_REQUEST)[name]
        sides = {n: s for n, s in all_sides.items() if n in flags.sides and takes_part(n, job)}
        for side in sides.values():
            if job.model and isinstance(side, Product):
                side.model(job.model)
        turns = min(flags.turns, 1) if name == "perplexity" else flags.turns  # It never varies.
        results["jobs"][name], results["failures"][name] = take_turns(
            job, sides, turns, turns if flags.peer_turns is None else flags.peer_turns
        )
        if turns and job.limit:  # The limit is the best that the machine did at any time.
            again = probe_machine()
            machine |= {key: max(machine[key], again[key]) for key in ("flops", "bytes_per_second")}
        if turns:
            write_json(flags.json, results)  # After each job, in case a later one fails.
    if flags.turns and (machine["gpu"] or flags.published):
        ours = all_sides["ours"]
        assert isinstance(ours, Product)
        results["as_published"] = as_published(ours, machine["gpu"])
        write_json(flags.json, results)
    return results


def main() -> None:
    flags = parse_flags()
    if flags.show:
        return show(json.loads(flags.json.read_text()))
    with tempfile.TemporaryDirectory() as temporary:
        show(measure(flags, (flags.work or Path(temporary)).resolve()))


if __name__ == "__main__":
    main()
