"""Spreads the work on a corpus's shards over processes."""

import concurrent.futures
import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..console import progress_bar

T = TypeVar("T")

_task: Callable[..., Any]  # Set in each worker.


def map_in_processes(
    function: Callable[..., T], jobs: Sequence[tuple[Any, ...]], processes: int, description: str
) -> list[T]:
    """`function(*job)` for each job, in order."""
    if processes == 1:
        return [function(*job) for job in progress_bar(description, len(jobs), iterable=jobs)]
    # Forked workers inherit the function with its vocabulary, which would be slow to send.
    context = multiprocessing.get_context("fork")
    workers = min(processes, len(jobs))
    with concurrent.futures.ProcessPoolExecutor(workers, context, _start, (function,)) as pool:
        return list(progress_bar(description, len(jobs), iterable=pool.map(_run, jobs)))


def _start(function: Callable[..., Any]) -> None:
    global _task
    _task = function


def _run(job: tuple[Any, ...]) -> Any:
    return _task(*job)
