"""Reads the notation of Slurm's variables, and recognizes its interactive shells."""

import os
import re
from collections.abc import Iterator

import psutil


def tasks_per_node(layout: str) -> list[int]:
    """Expands Slurm's count of each node's tasks: "4(x2),3" means 4, 4 and 3."""
    tasks = []
    for count, repeats in re.findall(r"([1-9]\d{0,4})(?:\(x(\d{1,5})\))?", layout):
        tasks += [int(count)] * int(repeats or 1)
    return tasks


def node_names(node_list: str) -> Iterator[str]:
    """Expands Slurm's list of nodes: "a,gpu[08-09,12]" means a, gpu08, gpu09 and gpu12."""
    for entry in re.findall(r"(?:\[[^]]*]|[^,])+", node_list):  # Splits at commas outside brackets.
        yield from _expand_ranges(entry)


def typed_at_interactive_prompt() -> bool:
    """Returns whether this command was typed into the shell of `srun --pty bash`.

    Such a command runs once, although it inherits variables that describe several tasks. If the
    user types another `srun` there, its tasks run under a slurmstepd and have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    process = psutil.Process()
    if process.terminal():
        return True
    return all(parent.name() != "slurmstepd" for parent in process.parents())


def _expand_ranges(entry: str) -> Iterator[str]:
    match = re.fullmatch(r"(.*?)\[([\d,-]+)](.*)", entry)
    if not match:
        yield entry
        return
    prefix, ranges, rest = match.groups()
    for first, last in re.findall(r"(\d{1,18})(?:-(\d{1,18}))?", ranges):
        for number in range(int(first), int(last or first) + 1):
            # The rest may have more ranges, as in "rack[1-2]node[1-4]".
            yield from _expand_ranges(prefix + str(number).zfill(len(first)) + rest)
