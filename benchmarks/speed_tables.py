"""Prints the results of speed.py as tables."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from measure import GB, median_and_range, print_table
from workloads import JOBS, Figures

FiguresBySide = dict[str, list[Figures]]  # Of one job. Each side has one entry for each turn.

# The figures that get a row, with their labels. For all but the speed, less is better.
FIGURE_LABELS = {
    "speed": "tok/s",
    "seconds": "seconds",
    "first_step": "seconds to the end of the first step",
    "ratio_to_counting": "time over that of counting the words",
    "peak": "peak GB",
}
# Tokens per second on one A100 in mixed precision, for NVIDIA's TensorFlow 1 and PyTorch releases.
PUBLISHED_SPEEDS = {
    "Training, batch 32": (33_117, 59_961),
    "Evaluation, batch 1": (2_593, 6_936),
    "Evaluation, batch 32": (21_855, 107_082),
}


@dataclasses.dataclass
class SpeedResults:
    """Everything that speed.py has measured. This is the content of its --json file."""

    machine: dict[str, Any]  # The output of machine.py.
    revision: str | None
    jobs: dict[str, FiguresBySide] = dataclasses.field(default_factory=dict)
    failures: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)  # By job, side.
    as_published: dict[str, float] = dataclasses.field(default_factory=dict)

    def values(self, job: str, side: str, figure: str) -> list[float]:
        """Returns a figure's value in each turn. The list is empty if it was not measured."""
        turns = self.jobs.get(job, {}).get(side, [])
        return [figures[figure] for figures in turns if figure in figures]


class FigureRow(NamedTuple):
    """One figure of one job. Its methods format the cells of its row in a table."""

    results: SpeedResults
    job: str
    figure: str

    @property
    def title(self) -> str:
        return f"{JOBS[self.job].title}, {FIGURE_LABELS[self.figure]}"

    def values(self, side: str) -> list[float]:
        return self.results.values(self.job, side, self.figure)

    def cell(self, side: str) -> str:
        values = self.values(side)
        return median_and_range(values) if values else ""

    def gain(self, side: str, other_side: str) -> str:
        """Formats how many times better `side` was, within each turn that both took part in."""
        pairs = zip(self.values(side), self.values(other_side), strict=False)
        if self.figure == "speed":
            gains = [own / other for own, other in pairs]
        else:
            gains = [other / own for own, other in pairs]
        return median_and_range(gains, "×") if gains else ""

    def fraction_of_limit(self, side: str) -> str:
        """Formats a side's speed as a fraction of the highest that the machine allows."""
        cost = JOBS[self.job].token_cost
        if not cost or self.figure != "speed":
            return ""
        machine_speed = cost.machine_speed
        if side == "bfloat16" and machine_speed == "flops":
            machine_speed = "bfloat16_flops"
        limit = self.results.machine[machine_speed] / cost.amount
        return f"{statistics.median(self.values(side)) / limit:.0%}"


def show(results: SpeedResults) -> None:
    """Prints every table that has at least one row."""
    machine = results.machine
    print(
        f"\n{machine['device']} ({machine['processor']}), TensorFlow {machine['tensorflow']}:"
        f" {machine['flops'] / 1e9:.0f} GFLOP/s in float32,"
        f" {machine['bfloat16_flops'] / 1e9:.0f} in bfloat16,"
        f" {machine['bytes_per_second'] / GB:.0f} GB/s."
        "\nFigures are medians, with their ranges. A gain above 1 is in the first column's favour."
    )
    _show_float32(results)
    _show_bfloat16(results)
    _show_hugging_face(results, "float32", our_side="ours", eager_side="peer")
    _show_hugging_face(results, "bfloat16", our_side="bfloat16", eager_side="peer_bfloat16")
    _show_latencies(results)
    _show_published(results)


def _rows_measured_by(results: SpeedResults, side: str) -> Iterator[FigureRow]:
    for job in results.jobs:
        for figure in FIGURE_LABELS:
            if results.values(job, side, figure):
                yield FigureRow(results, job, figure)


def _show_float32(results: SpeedResults) -> None:
    header = ["Work", "Ours"]
    if results.revision:
        header += [results.revision, "Gain"]
    table = []
    for row in _rows_measured_by(results, "ours"):
        cells = [row.title, row.cell("ours")]
        if results.revision:
            cells += [row.cell("revision"), row.gain("ours", "revision")]
        table.append([*cells, row.fraction_of_limit("ours")])
    _print_unless_empty("In float32", [*header, "Fraction of the limit"], table)


def _show_bfloat16(results: SpeedResults) -> None:
    table = []
    for row in _rows_measured_by(results, "bfloat16"):
        cells = [row.title, row.cell("bfloat16"), row.cell("ours"), row.gain("bfloat16", "ours")]
        table.append([*cells, row.fraction_of_limit("bfloat16")])
    perplexity = FigureRow(results, "perplexity", "perplexity")
    pairs = zip(perplexity.values("bfloat16"), perplexity.values("ours"), strict=False)
    for bfloat16, float32 in pairs:
        change = f"{bfloat16 / float32 - 1:+.3%}"
        table.append(["Perplexity of wt2_small", f"{bfloat16:.2f}", f"{float32:.2f}", change, ""])
    header = ["Work", "bfloat16", "float32", "Gain", "Fraction of the limit in bfloat16"]
    _print_unless_empty("Ours in bfloat16", header, table)


def _show_hugging_face(
    results: SpeedResults, precision: str, our_side: str, eager_side: str
) -> None:
    """Compares one of our sides with Hugging Face's implementation, eager and compiled."""
    their_sides = (eager_side, f"{eager_side}_compiled")
    table = []
    for row in _rows_measured_by(results, our_side):
        failures = results.failures.get(row.job, {})
        their_cells = [failures.get(side) or row.cell(side) for side in their_sides]
        if row.figure in ("speed", "peak") and any(their_cells):
            gain = row.gain(our_side, _fastest_side(results, row.job, their_sides))
            table.append([row.title, row.cell(our_side), *their_cells, gain])
    header = ["Work", "Ours", "Theirs, eager", "Theirs, compiled", "Gain over the faster"]
    _print_unless_empty(f"Beside Hugging Face's implementation, in {precision}", header, table)


def _fastest_side(results: SpeedResults, job: str, sides: Sequence[str]) -> str:
    def median_speed(side: str) -> float:
        return statistics.median(results.values(job, side, "speed") or [0])

    return max(sides, key=median_speed)


def _show_latencies(results: SpeedResults) -> None:
    latencies = [f"eval_{statistic}_latency" for statistic in ("avg", "90%", "95%", "99%")]
    table = []
    for batch_size in (1, 2, 4, 8, 16, 32):
        job = f"eval_{batch_size}"
        columns = [results.values(job, "ours", figure) for figure in ("speed", *latencies)]
        if all(columns):
            medians = [f"{statistics.median(column):,.0f}" for column in columns]
            table.append([str(batch_size), *medians])
    header = ["Batch size", "tok/s", "Mean ms", "90%", "95%", "99%"]
    _print_unless_empty("Evaluation, with tgt_len 64 and mem_len 640", header, table)


def _show_published(results: SpeedResults) -> None:
    table = [
        [title, f"{speed:.0f}", *PUBLISHED_SPEEDS[title]]
        for title, speed in results.as_published.items()
    ]
    header = ["Work", "Ours, here", "NVIDIA's TF1, A100", "NVIDIA's PyTorch, A100"]
    _print_unless_empty("Mixed precision, tok/s", header, table)


def _print_unless_empty(
    title: str, header: Sequence[str], table: Sequence[Sequence[object]]
) -> None:
    if table:
        print_table(title, header, table)
