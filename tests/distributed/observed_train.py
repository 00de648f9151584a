"""`main.py` with instruments: each rank records its steps in the file `seen-RANK.pkl`.

Rank 1 also finds an infinity in its gradient after the first micro-batch of its second step.
"""

import pickle
import sys
from pathlib import Path

from transformer_xl import main
from transformer_xl.distributed import launch
from transformer_xl.system import startup


def instrument(rank):
    startup.start_tensorflow(processes=2)
    import numpy as np
    import tensorflow as tf

    from transformer_xl.distributed.backend import DistributedBackend
    from transformer_xl.nn.weight_specs import NGRAM_EMBEDDINGS
    from transformer_xl.training.step import Trainer

    seen = {"sent": [], "steps": []}
    sum_gradients = DistributedBackend.sum_gradients
    train_step = Trainer.train_step

    def observed_sum(backend, tensors):
        seen["sent"].append([(isinstance(t, tf.Tensor), tuple(t.shape)) for t in tensors])
        return sum_gradients(backend, tensors)

    def observed_step(trainer, *micro_batches):
        run_micro_batch = trainer.run_micro_batch
        micro_batches_done = []

        def observed_micro_batch(*arguments):
            sent = run_micro_batch(*arguments)
            if rank == 1 and trainer.progress.step == 1 and not micro_batches_done:
                total = trainer.optimizer.gradients.flat()[-1]
                total.assign_add(tf.fill(total.shape, np.inf))
            micro_batches_done.append(True)
            return sent

        trainer.run_micro_batch = observed_micro_batch
        train_step(trainer, *micro_batches)
        trainer.run_micro_batch = run_micro_batch
        [ngram_embeddings] = trainer.model.weights.shards(NGRAM_EMBEDDINGS)
        dense = [
            weight for weight in trainer.model.weights.flat() if weight is not ngram_embeddings
        ]
        # Layer 0's memory has the embeddings after dropout, so its zeros are the mask.
        dropped = trainer.accumulator.memories["memory/layer_0"].numpy() == 0
        step = {
            "weights": np.concatenate([weight.numpy().ravel() for weight in dense]),
            "ngram_embeddings": ngram_embeddings.numpy(),
            "dropped": dropped,
            "skipped": int(trainer.metrics.skipped),
        }
        seen["steps"].append(step)
        Path(f"seen-{rank}.pkl").write_bytes(pickle.dumps(seen))

    DistributedBackend.sum_gradients = observed_sum
    Trainer.train_step = observed_step


if __name__ == "__main__":
    launch._MAIN = Path(__file__).resolve()  # The ranks run this file instead of main.py.
    if launch.placement().size > 1:
        instrument(launch.placement().rank)
    sys.exit(main.run(sys.argv[1:]))
