"""Spreads the work on a corpus's shards over processes."""

import concurrent.futures
import multiprocessing
from collections.abc import Callable
from typing import Any, TypeVar

from ..console import progress_bar

T = TypeVar("T")

_task: Callable[[int], Any]


def map_in_processes(task: Callable[[int], T], count: int, processes: int, name: str) -> list[T]:
    """`task(number)` for each number below `count`, in order."""
    if processes == 1:
        return list(progress_bar(name, count, iterable=map(task, range(count))))
    global _task
    _task = task  # Forked workers inherit it with its vocabulary, which would be slow to send.
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(min(processes, count), context) as pool:
        return list(progress_bar(name, count, iterable=pool.map(_run, range(count))))


def _run(number: int) -> Any:
    return _task(number)
