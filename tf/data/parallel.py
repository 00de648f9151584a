"""Spreads the work on a corpus's shards over processes."""

import concurrent.futures
import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..console import progress_bar

T = TypeVar("T")


def map_in_processes(
    function: Callable[..., T], jobs: Sequence[tuple[Any, ...]], processes: int, description: str
) -> list[T]:
    """`function(*job)` for each job, in order."""
    if processes == 1:
        return [function(*job) for job in jobs]
    # Forked workers already have the package, which a script in the checkout loads by hand.
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(min(processes, len(jobs)), context) as pool:
        results = pool.map(function, *zip(*jobs, strict=True))
        return list(progress_bar(description, len(jobs), iterable=results))
