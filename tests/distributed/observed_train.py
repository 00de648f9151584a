"""`main.py` with instruments: each rank records its updates in the file `seen-RANK.pkl`.

Rank 1 also finds an infinity in its gradient after the first chunk of its second update.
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
    from transformer_xl.training.step import Trainer

    seen = {"sent": [], "updates": []}
    sum_gradients, update = DistributedBackend.sum_gradients, Trainer.update

    def observed_sum(backend, tensors):
        seen["sent"].append([(isinstance(t, tf.Tensor), tuple(t.shape)) for t in tensors])
        return sum_gradients(backend, tensors)

    def observed_update(trainer, *chunks):
        run_chunk, chunks_done = trainer.run_chunk, []

        def observed_chunk(*arguments):
            sent = run_chunk(*arguments)
            if rank == 1 and trainer.progress.step == 1 and not chunks_done:
                total = trainer.optimizer.gradients.parts[-1]
                total.assign_add(tf.fill(total.shape, np.inf))
            chunks_done.append(True)
            return sent

        trainer.run_chunk = observed_chunk
        update(trainer, *chunks)
        trainer.run_chunk = run_chunk
        weights = np.concatenate([part.numpy().ravel() for part in trainer.model.weights.parts])
        # Layer 0 remembers the embeddings after dropout, so its zeros are the mask.
        dropped = trainer.backward.state["memory/layer_0"].numpy() == 0
        skipped = int(trainer.metrics.skipped)
        seen["updates"].append({"weights": weights, "dropped": dropped, "skipped": skipped})
        Path(f"seen-{rank}.pkl").write_bytes(pickle.dumps(seen))

    DistributedBackend.sum_gradients, Trainer.update = observed_sum, observed_update


if __name__ == "__main__":
    launch._MAIN = Path(__file__).resolve()
    if launch.placement().size > 1:
        instrument(launch.placement().rank)
    sys.exit(main.run(sys.argv[1:]))
