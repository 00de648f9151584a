"""Refuses a number of ranks that cannot work, and names the nearest settings that can."""

import psutil

from ..config.training_options import divisors, nearest_divisors
from ..system.console import counted
from ..system.errors import UserError

_BYTES_PER_RANK = 0.25e9  # About what TensorFlow takes in each process, before any model.


def require_a_gpu_each(local_ranks: int, gpus: int, micro_batch_size: int) -> None:
    """Refuses more ranks than GPUs. On a machine without GPUs, any number of ranks use the CPU."""
    if gpus == 0 or local_ranks <= gpus:
        return
    most_that_fit = max(count for count in divisors(micro_batch_size) if count <= gpus)
    raise UserError(
        f"{local_ranks} ranks on this machine need a GPU each, but it shows only {gpus}."
        f" Start {counted(most_that_fit, 'rank')}, or set CUDA_VISIBLE_DEVICES=-1 to train on the"
        " CPU."
    )


def require_even_split(
    ranks: int, train_batch_size: int, batch_chunk: int, *, max_ranks: int = 0
) -> None:
    """Refuses a micro-batch whose sequences cannot be divided equally among the ranks.

    The advice names no rank count above `max_ranks`, unless that is 0.
    """
    micro_batch_size = train_batch_size // batch_chunk
    if micro_batch_size % ranks == 0:
        return

    multiple = ranks * batch_chunk
    smaller_batch = train_batch_size - train_batch_size % multiple
    batch_sizes = [size for size in (smaller_batch, smaller_batch + multiple) if size > 0]
    accumulation_steps = []
    if train_batch_size % ranks == 0:
        accumulation_steps = nearest_divisors(train_batch_size // ranks, batch_chunk)
    rank_counts = nearest_divisors(micro_batch_size, ranks)
    if max_ranks:
        rank_counts = [count for count in rank_counts if count <= max_ranks]

    choices = {
        "--train_batch_size=": batch_sizes,
        "--batch_chunk=": accumulation_steps,
        "a rank count of ": rank_counts,
    }
    fixes = [name + " or ".join(map(str, values)) for name, values in choices.items() if values]
    raise UserError(
        f"--train_batch_size={train_batch_size} with --batch_chunk={batch_chunk} gives"
        f" micro-batches of {micro_batch_size} sequences, which cannot be divided equally among"
        f" {ranks} ranks. Use {', or '.join(fixes)}."
    )


def require_memory_to_start(local_ranks: int) -> None:
    """Refuses so many processes that importing TensorFlow alone would fill the memory."""
    free = psutil.virtual_memory().available
    if local_ranks * _BYTES_PER_RANK > free:
        raise UserError(
            f"{local_ranks} ranks cannot start in {free / 1e9:.1f} GB of free memory."
            " Lower --ranks."
        )
