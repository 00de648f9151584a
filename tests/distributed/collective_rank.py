"""Calls each collective operation on every rank, and writes the results to `rank-N.npz`.

Usage: python collective_rank.py --ranks=N --horovod=True|False
"""

import sys
from pathlib import Path

import numpy as np

from transformer_xl.config.training_options import ClusterConfig
from transformer_xl.distributed import launch
from transformer_xl.system import startup

LARGE_ID = 2**40 + 1  # No float32 holds this number.


def run_as_rank(config):
    startup.start_tensorflow()
    import tensorflow as tf

    from transformer_xl.distributed.backend import on_first_rank
    from transformer_xl.distributed.connect import join_ranks

    with join_ranks(config) as backend:
        rank = backend.rank

        @tf.function(autograph=False)
        def step(ids, rows):
            [total] = backend.sum_gradients([tf.cast(rows, tf.float32)])
            with tf.control_dependencies([total]):
                return total, *backend.all_gather([ids, rows])

        ids = tf.constant([LARGE_ID + rank, rank], tf.int64)
        rows = tf.fill([2, 3], tf.constant(rank + 1, tf.bfloat16))
        step(ids * 0, rows * 0)  # A later call must not see the values of an earlier one.
        total, all_ids, all_rows = step(ids, rows)

        variables = [tf.Variable(rank + 0.5), tf.Variable([rank + 7], dtype=tf.int64)]
        backend.broadcast(variables)
        np.savez(
            f"rank-{rank}.npz",
            summed_gradients=total,
            gathered_ids=all_ids,
            gathered_rows=tf.cast(all_rows, tf.float32),
            summed_on_host=backend.sum(np.array([rank + 1])),
            gathered_on_host=backend.gather(np.array([rank, LARGE_ID])),
            gathered_nothing=backend.gather(np.zeros((2, 0))),
            broadcast=[variables[0].numpy(), variables[1].numpy()[0]],
            from_first_rank=on_first_rank(backend, lambda: f"é from {rank}"),
        )


if __name__ == "__main__":
    ranks, horovod = (flag.partition("=")[2] for flag in sys.argv[1:])
    config = ClusterConfig(ranks=int(ranks), horovod=horovod == "True")
    launch._MAIN = Path(__file__).resolve()  # The ranks run this file instead of main.py.
    status = launch.launch_if_asked(
        config, sys.argv[1:], train_batch_size=int(ranks), batch_chunk=1
    )
    if status is None:
        run_as_rank(config)
    sys.exit(status)
