"""The settings of the optimizer, of the training loop and of the ranks."""

import math

from ..system.errors import UserError
from .fields import Settings, setting

MAX_BATCH = 2**17
MAX_STEPS = 10**12
MAX_FACTOR = 1e30  # This still fits into a float32.
FINAL_VALIDATION_BYTES = 1_200_000  # This holds all of WikiText's valid split.


class OptimizerConfig(Settings):
    """Optimizer."""

    # Each choice is a key of ALGORITHMS in lamb.py, which says how to add one.
    optimizer: str = setting(
        "lamb",
        "The optimizer of all weights but the n-gram embeddings, which always use Adagrad.",
        choices=("lamb", "adam"),
    )
    learning_rate: float = setting(
        0.01, "The peak learning rate, at the end of the warm-up.", minimum=0, maximum=MAX_FACTOR
    )
    warmup_steps: int = setting(
        1000, "Steps over which the learning rate rises from 0.", minimum=0, maximum=MAX_STEPS
    )
    min_lr_ratio: float = setting(
        0.1, "The final learning rate, as a fraction of --learning_rate.", minimum=0, maximum=1000
    )
    cooldown: float = setting(
        0.0,
        "If above 0, hold the peak learning rate, and lower it linearly over this last fraction of"
        " the run. With 0, the learning rate follows a cosine.",
        minimum=0,
        maximum=1,
    )
    clip: float = setting(
        0.25, "Gradients are clipped to this global norm.", above=0, maximum=MAX_FACTOR
    )
    weight_decay: float | None = setting(
        None,
        "Decoupled weight decay. By default it is 0.01 for LAMB and 0 for Adam.",
        minimum=0,
        maximum=MAX_FACTOR,
    )
    decay_vectors: bool = setting(True, "Apply weight decay to biases and LayerNorm's gains too.")
    table_lr_ratio: float = setting(
        1.0,
        "Factor on the learning rate of the embedding matrix and of the softmax's weights.",
        minimum=0,
        maximum=1000,
    )
    ngram_lr_ratio: float = setting(
        40.0,
        "Factor on the learning rate of the n-gram embeddings.",
        minimum=0,
        maximum=10**6,
        needs="ngram_rows",
    )
    ngram_decay: float = setting(
        0.0,
        "Weight decay of the n-gram embeddings.",
        minimum=0,
        maximum=MAX_FACTOR,
        needs="ngram_rows",
    )
    jit_optimizer: bool = setting(True, "Compile the optimizer's step with XLA.")


class TrainConfig(Settings):
    """Training."""

    train_batch_size: int = setting(
        256,
        "Batch size: the segments in one step, over all ranks and micro-batches.",
        minimum=1,
        maximum=MAX_BATCH,
    )
    batch_chunk: int = setting(
        1,
        "Split each batch into this many micro-batches and accumulate their gradients, to save"
        " memory.",
        minimum=1,
    )
    train_steps: int = setting(40000, "Steps in the whole run.", minimum=1, maximum=MAX_STEPS)
    rotate: bool = setting(False, "Start each epoch at a new random position in the text.")
    log_interval: int = setting(100, "Steps between log lines.", minimum=1)
    save_steps: int = setting(
        5000,
        "Steps between checkpoints; 0 turns these saves off. A run always saves at its end.",
        minimum=0,
    )
    save_minutes: float = setting(
        15.0, "Also save after this many minutes without a checkpoint; 0 turns this off.", minimum=0
    )
    keep_checkpoints: int = setting(3, "How many of the newest checkpoints to keep.", minimum=1)
    eval_interval: int = setting(
        0,
        "Steps between validations; 0 turns them off. The best checkpoint is always kept.",
        minimum=0,
    )
    use_best: bool = setting(
        False,
        "Make other commands load the best checkpoint by default, instead of the newest.",
        needs="eval_interval",
    )
    patience: int = setting(
        0,
        "If above 0, stop after this many validations in a row without an improvement.",
        needs="eval_interval",
        minimum=0,
    )
    final_validation: bool = setting(
        True,
        f"End by scoring the whole valid split, up to its first {FINAL_VALIDATION_BYTES:,} bytes."
        " NVIDIA's command line, which names no command, skips this without --eval_interval.",
        recorded="never",
    )
    warm_start_path: str | None = setting(
        None, "Fine-tune the model in this folder or checkpoint.", path=True
    )
    restart: bool = setting(
        False, "Move the run in --model_dir to a subfolder, and start a new one.", recorded="never"
    )
    shares: int | None = setting(
        None,
        "The number of CPU workers, each of which runs the whole model on a part of the batch. With"
        " 0, the batch runs layer by layer. By default a small model gets a worker for each core.",
        minimum=0,
        maximum=1024,
    )
    recompute: bool = setting(False, "Save memory by recomputing layers in the backward pass.")
    memory_check: bool = setting(
        True, "Refuse a run that is estimated not to fit in memory or on disk."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train_batch_size % self.batch_chunk:
            nearest = nearest_divisors(self.train_batch_size, self.batch_chunk)
            raise UserError(
                f"--batch_chunk={self.batch_chunk} does not divide"
                f" --train_batch_size={self.train_batch_size}."
                f" Use --batch_chunk={' or '.join(map(str, nearest))}."
            )

    @property
    def micro_batch_size(self) -> int:
        """The number of sequences that are read side by side, over all ranks."""
        return self.train_batch_size // self.batch_chunk


class ScheduleExtension(Settings):
    """The learning-rate schedule of the steps that --minutes has added to a run.

    No command has these flags. They are settings so that they are checked as model.json is read.
    """

    start: int = setting(0, "The step at which it starts.", minimum=0, maximum=MAX_STEPS)
    first_rate: float = setting(0.0, "The learning rate there.", minimum=0, maximum=MAX_FACTOR)
    warmup_steps: int = setting(0, "Steps from there to its peak.", minimum=0, maximum=MAX_STEPS)
    peak: float = setting(
        1.0, "Its peak, as a fraction of --learning_rate.", minimum=0, maximum=1000
    )


class ClusterConfig(Settings):
    """Many GPUs."""

    ranks: int = setting(
        1,
        "Train in this many processes on this machine, one for each GPU; 0 uses all visible GPUs.",
        minimum=0,
        maximum=256,
        recorded="for_resume_but_not_portable",
    )
    horovod: bool = setting(
        True, "Connect the ranks with Horovod if it is installed, instead of with tf.distribute."
    )
    fp16_allreduce: bool = setting(False, "Send gradients between ranks as float16.")
    open_ports: bool = setting(
        False,
        "Let tf.distribute train on one machine even if other machines can reach its ports.",
        recorded="for_resume_but_not_portable",
    )
    num_core_per_host: int = setting(
        8, "Has no effect, and is accepted for NVIDIA's command lines. Use --ranks."
    )


def divisors(number: int) -> list[int]:
    """Returns all divisors of `number`, in rising order."""
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    large = [number // divisor for divisor in small]
    return sorted({*small, *large})


def nearest_divisors(number: int, near: int) -> list[int]:
    """Returns the divisor of `number` next below `near` and the one next above, if they exist."""
    below = [divisor for divisor in divisors(number) if divisor < near]
    above = [divisor for divisor in divisors(number) if divisor > near]
    return below[-1:] + above[:1]
