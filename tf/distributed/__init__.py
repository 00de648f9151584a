"""Data-parallel training: one process, called a rank, for each GPU.

Every rank holds the whole model and reads its own sequences of the batch. In a training step
(`training/step.py`) the ranks communicate twice:

1. An all-reduce sums the dense gradients, in float32 unless --fp16_allreduce is given. Under --amp
   with float16 they are still multiplied by the loss scale. If one rank's gradient has overflowed,
   the sum is not finite on any rank, so all ranks skip the step and lower the loss scale together.
2. If the model has n-gram embeddings, an all-gather gives every rank the rows that each rank has
   touched, with their gradients.

Each rank then applies the same update to the same weights, so the copies stay equal without ever
being sent again. Rank 0 alone logs and writes files.

The modules, in the order in which a run meets them:

    launch.py             turns --ranks=N into N processes, once rank_count.py has checked N
    supervisor.py         waits for those processes, and stops them together
    cluster.py, slurm.py  tell a process its rank, from the variables that its launcher has set
    connect.py            chooses the backend and joins the other ranks
    backend.py            the collective operations that training calls
    horovod_backend.py    those operations on Horovod
    strategy_backend.py   those operations on tf.distribute
"""
