"""Times this checkout beside another revision, bfloat16, and Hugging Face's implementation.

A job is one command, such as training or evaluating a model. A side is one way to run it: `ours`
is this checkout in float32, `bfloat16` is the same under --amp, `revision` is --revision, and the
`peer` sides are Hugging Face's implementation. The sides take turns at each job, because a
machine's speed drifts. Run nothing else meanwhile.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil
from measure import (
    GB,
    ROOT,
    SHARED,
    Caps,
    CommandFailed,
    export_revision,
    fresh_corpus,
    in_turn_order,
    made_once,
    run,
    write_json,
)
from speed_tables import PUBLISHED_SPEEDS, FiguresBySide, SpeedResults, show
from workloads import DEFAULT_JOBS, JOBS, HuggingFaceSide, Product, SpeedJob

BFLOAT16_FLAGS = ("--amp", "--amp_dtype=bfloat16")
HUGGING_FACE_SIDES = {  # Each with its flags for hugging_face_speed.py.
    "peer": (),
    "peer_compiled": ("--compile",),
    "peer_bfloat16": ("--bfloat16",),
    "peer_bfloat16_compiled": ("--bfloat16", "--compile"),
}
SIDES = ("ours", "revision", "bfloat16", *HUGGING_FACE_SIDES)
# Where to look for WikiText-2.
SMALL_TEXTS = (ROOT / "data" / "wikitext-2", SHARED / "corpora" / "wikitext-2")

Sides = dict[str, Product | HuggingFaceSide]


def parse_flags() -> argparse.Namespace:
    """Returns the flags. It is an error to ask for a `peer` side that is not installed."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--revision", help="a git revision to compare with")
    add("--jobs", nargs="+", choices=JOBS, default=list(DEFAULT_JOBS))
    add("--sides", nargs="+", choices=SIDES, default=SIDES, help="default: all")
    add("--turns", type=int, default=3, help="default: 3; 0 only makes the corpora and models")
    add("--work", type=Path, help="a folder that keeps the corpora and models for the next time")
    add("--corpus", type=Path, help="WikiText-103, or another text of its size")
    add("--small_corpus", type=Path, help="WikiText-2")
    add("--small_model", type=Path, help="a fully trained wt2_small, for the job `perplexity`")
    add("--published", action="store_true", help="run NVIDIA's published jobs even without a GPU")
    add("--json", type=Path, default=ROOT / "results" / "speed.json", help="the file of results")
    add("--show", action="store_true", help="only print the tables of --json again")

    add = parser.add_argument_group("Hugging Face's implementation").add_argument
    usual_python = ROOT / ".venv-peer/bin/python"
    most_gb = round(0.7 * psutil.virtual_memory().total / GB)
    add("--peer_python", type=Path, default=usual_python, help="has peer-requirements.txt")
    add("--peer_turns", type=int, help="fewer turns than --turns, because it is slow")
    add("--peer_seconds", type=float, default=600, help="a run that takes longer has failed")
    add("--peer_gb", type=float, default=most_gb, help="a run that takes more memory has failed")

    flags = parser.parse_args()
    runs_hugging_face = not flags.show and any(side in HUGGING_FACE_SIDES for side in flags.sides)
    if runs_hugging_face and not flags.peer_python.exists():
        parser.error(f"{flags.peer_python} does not exist. `make benchmark` installs it.")
    return flags


def make_ours(flags: argparse.Namespace, work: Path, on_gpu: bool) -> Product:
    """Returns the side `ours`. WikiText-103 is only written if a job reads it."""
    large_text = work / "wikitext-103"
    if any(name == "prepare" or JOBS[name].model == "base" for name in flags.jobs):
        made_once(large_text, lambda: fresh_corpus(flags.corpus, work))
    small_text = flags.small_corpus or next(filter(Path.exists, SMALL_TEXTS), SMALL_TEXTS[0])
    return Product(
        ROOT,
        work / "checkout",
        large_text,
        small_text,
        length_factor=20 if on_gpu else 1,
        trained_small=flags.small_model,
    )


def make_sides(flags: argparse.Namespace, ours: Product, revision_code: Path | None) -> Sides:
    """Returns the sides that --sides asks for."""
    sides: Sides = {"ours": ours}
    if revision_code:
        sides["revision"] = dataclasses.replace(
            ours, code=revision_code, work=revision_code.parent, trained_small=None
        )
    sides["bfloat16"] = dataclasses.replace(ours, flags=BFLOAT16_FLAGS)
    caps = Caps(flags.peer_seconds, flags.peer_gb * GB)
    for name, mode_flags in HUGGING_FACE_SIDES.items():
        sides[name] = HuggingFaceSide(flags.peer_python, ours, caps, mode_flags)
    return {name: side for name, side in sides.items() if name in flags.sides}


def takes_part(side: str, job: SpeedJob) -> bool:
    if "bfloat16" in side and not job.also_in_bfloat16:
        return False
    if side in HUGGING_FACE_SIDES:
        return job.measure_hugging_face is not None
    if job is JOBS["perplexity"]:  # It only shows what bfloat16 does to one model's perplexity.
        return side != "revision"
    return True


def make_models(job: SpeedJob, sides: Sides) -> None:
    for side in sides.values():
        if job.model and isinstance(side, Product):
            side.model(job.model)


def take_turns(
    job: SpeedJob, sides: Sides, turns: int, hugging_face_turns: int
) -> tuple[FiguresBySide, dict[str, str]]:
    """Returns each side's figures, and the reason for each Hugging Face side that failed."""
    figures: FiguresBySide = {name: [] for name in sides}
    failures: dict[str, str] = {}
    for turn in range(turns):
        for name in in_turn_order(sides, turn):
            side = sides[name]
            if isinstance(side, Product):
                figures[name].append(job.measure(side))
            elif job.measure_hugging_face and turn < hugging_face_turns and name not in failures:
                try:
                    figures[name].append(job.measure_hugging_face(side))
                except CommandFailed as failure:
                    print(failure, file=sys.stderr)
                    failures[name] = failure.reason.replace("|", "/")  # It goes into a table.
    return figures, failures


def measure_published_jobs(ours: Product, on_gpu: bool) -> dict[str, float]:
    """Returns our tokens per second in the jobs that NVIDIA published figures for."""
    mixed_precision = dataclasses.replace(ours, flags=("--amp",) if on_gpu else BFLOAT16_FLAGS)
    runs = (
        mixed_precision.train_as_published(),
        mixed_precision.evaluate(batch_size=1),
        mixed_precision.evaluate(batch_size=32),
    )
    return {title: figures["speed"] for title, figures in zip(PUBLISHED_SPEEDS, runs, strict=True)}


def measure_machine() -> dict[str, Any]:
    return run([sys.executable, ROOT / "benchmarks" / "machine.py"]).last_json


def measure_machine_again(machine: dict[str, Any]) -> None:
    """Keeps the higher speeds in `machine`, because its limit is the best that it ever did."""
    again = measure_machine()
    for speed in ("flops", "bfloat16_flops", "bytes_per_second"):
        machine[speed] = max(machine[speed], again[speed])


def measure(flags: argparse.Namespace, work: Path) -> SpeedResults:
    """Runs the jobs, and writes --json after each, in case a later one fails."""
    revision_code = export_revision(flags.revision, work) if flags.revision else None
    results = SpeedResults(measure_machine(), flags.revision)
    on_gpu = results.machine["gpu"]
    ours = make_ours(flags, work, on_gpu)
    all_sides = make_sides(flags, ours, revision_code)
    if not results.machine["bfloat16_flops"]:
        print("This CPU has no instructions for bfloat16, so those sides are left out.")
        all_sides = {name: side for name, side in all_sides.items() if "bfloat16" not in name}
    hugging_face_turns = flags.turns if flags.peer_turns is None else flags.peer_turns

    for name in flags.jobs:
        job = JOBS[name]
        sides = {key: side for key, side in all_sides.items() if takes_part(key, job)}
        make_models(job, sides)
        if not flags.turns:
            continue
        turns = 1 if name == "perplexity" else flags.turns  # A perplexity does not vary.
        figures, failures = take_turns(job, sides, turns, hugging_face_turns)
        results.jobs[name] = figures
        results.failures[name] = failures
        if job.token_cost:
            measure_machine_again(results.machine)
        write_json(flags.json, dataclasses.asdict(results))

    if flags.turns and (on_gpu or flags.published):
        results.as_published = measure_published_jobs(ours, on_gpu)
        write_json(flags.json, dataclasses.asdict(results))
    return results


def main() -> None:
    flags = parse_flags()
    if flags.show:
        show(SpeedResults(**json.loads(flags.json.read_text("utf-8"))))
        return
    with tempfile.TemporaryDirectory() as temporary:
        work = flags.work or Path(temporary)
        show(measure(flags, work.resolve()))


if __name__ == "__main__":
    main()
