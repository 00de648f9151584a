"""Spreads lm1b's shards over the processes of --num_procs."""

import concurrent.futures
import multiprocessing
from collections.abc import Callable
from typing import Any, TypeVar

from ..system.console import log, progress_bar

Result = TypeVar("Result")

_task: Callable[[int], Any]


def map_in_processes(task: Callable[[int], Result], count: int, processes: int) -> list[Result]:
    """Returns `task(number)` for each number below `count`, in order.

    A task must open its own files, because forked processes share the position in an open one.
    """
    if processes > 1 and "fork" not in multiprocessing.get_all_start_methods():
        log.info("This system cannot fork, so one process does the work of --num_procs")
        processes = 1
    if processes == 1:
        return [task(number) for number in range(count)]
    global _task
    _task = task  # The workers inherit it with its vocabulary, which would be slow to send.
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(min(processes, count), context) as pool:
        return list(progress_bar("Shards", count, iterable=pool.map(_run_task, range(count))))


def _run_task(number: int) -> Any:
    return _task(number)
