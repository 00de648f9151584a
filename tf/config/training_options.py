"""The settings of the optimizer, the training loop and its ranks."""

from ..system.errors import UserError
from .fields import Settings, setting

MAX_BATCH = 2**17
MAX_STEPS = 10**12
MAX_FACTOR = 1e30  # Within float32.


class OptimizerConfig(Settings):
    """Optimizer."""

    optimizer: str = setting("lamb", "The update rule.", choices=("lamb", "adam"))
    learning_rate: float = setting(
        0.01, "The rate at the end of the warm-up.", minimum=0, maximum=MAX_FACTOR
    )
    warmup_steps: int = setting(
        1000, "Updates over which the rate rises from 0.", minimum=0, maximum=MAX_STEPS
    )
    min_lr_ratio: float = setting(
        0.1, "The last rate, as a share of the peak.", minimum=0, maximum=1000
    )
    cooldown: float = setting(
        0.0,
        "Keep the rate, then lower it evenly over this last share of the run; 0 is a cosine.",
        minimum=0,
        maximum=1,
    )
    clip: float = setting(
        0.25, "Gradients are clipped to this global norm.", above=0, maximum=MAX_FACTOR
    )
    weight_decay: float | None = setting(
        None,
        "Decoupled weight decay. Unset, it is 0.01 for LAMB and 0 for Adam.",
        minimum=0,
        maximum=MAX_FACTOR,
    )
    decay_vectors: bool = setting(True, "Let the weight decay shrink gains and biases too.")
    table_lr_ratio: float = setting(
        1.0, "The embedding's and the softmax's rate, as a multiple.", minimum=0, maximum=1000
    )
    ngram_lr_ratio: float = setting(
        40.0,
        "The rate of --ngram_rows, as a multiple.",
        minimum=0,
        maximum=10**6,
        needs="ngram_rows",
    )
    ngram_decay: float = setting(
        0.0, "Their weight decay.", minimum=0, maximum=MAX_FACTOR, needs="ngram_rows"
    )
    jit_optimizer: bool = setting(True, "Fuse clipping and the update with XLA.")


class TrainConfig(Settings):
    """Training."""

    train_batch_size: int = setting(
        256, "Segments in one update, over all ranks.", minimum=1, maximum=MAX_BATCH
    )
    batch_chunk: int = setting(1, "Split each update into this many chunks.", minimum=1)
    train_steps: int = setting(40000, "Updates in the whole run.", minimum=1, maximum=MAX_STEPS)
    rotate: bool = setting(False, "Start each pass over the text at a new place.")
    log_interval: int = setting(100, "Updates between log lines.", minimum=1)
    save_steps: int = setting(5000, "Updates between checkpoints; 0 saves at the end.", minimum=0)
    save_minutes: float = setting(
        15.0, "Also save when this many minutes have passed without; 0 is never.", minimum=0
    )
    keep_checkpoints: int = setting(3, "How many of the newest checkpoints to keep.", minimum=1)
    eval_interval: int = setting(
        0, "Updates between validations, which keep the best checkpoint; 0 is never.", minimum=0
    )
    use_best: bool = setting(
        False,
        "Make the best checkpoint, not the newest, the one that the model folder stands for.",
        needs="eval_interval",
    )
    patience: int = setting(
        0,
        "Finish after this many validations in a row that are not the best; 0 is never.",
        needs="eval_interval",
        minimum=0,
    )
    warm_start_path: str | None = setting(
        None, "A checkpoint or model folder to take the first weights from.", path=True
    )
    restart: bool = setting(
        False, "Set the run in --model_dir aside and start afresh.", kept="never"
    )
    shares: int | None = setting(
        None,
        "Run the streams as this many whole programs side by side; 0 runs them layer by layer."
        " Unset, a small model on a CPU gets one for each core.",
        minimum=0,
        maximum=1024,
    )
    recompute: bool = setting(False, "Save memory by recomputing layers in the backward pass.")
    memory_check: bool = setting(
        True, "Refuse a run that is estimated not to fit in memory or on disk."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        batch, chunks = self.train_batch_size, self.batch_chunk
        if batch % chunks:
            nearest = nearest_divisors(batch, chunks)
            raise UserError(
                f"--batch_chunk={chunks} does not divide --train_batch_size={batch}."
                f" Use --batch_chunk={' or '.join(map(str, nearest))}."
            )

    @property
    def micro_batch_size(self) -> int:
        """The number of sequences that are read side by side, over all ranks."""
        return self.train_batch_size // self.batch_chunk


class ScheduleExtension(Settings):
    """The schedule of updates that --minutes added to a run. It is recorded, and has no flags."""

    start: int = setting(0, "The step that it starts at.", minimum=0, maximum=MAX_STEPS)
    first_rate: float = setting(0.0, "The rate there.", minimum=0, maximum=MAX_FACTOR)
    warmup_steps: int = setting(0, "Updates from there to its peak.", minimum=0, maximum=MAX_STEPS)
    peak: float = setting(1.0, "Its peak, as a share of --learning_rate.", minimum=0, maximum=1000)


def divisors(number: int) -> list[int]:
    small = [i for i in range(1, int(number**0.5) + 1) if number % i == 0]
    return sorted({*small, *(number // i for i in small)})


def nearest_divisors(number: int, near: int) -> list[int]:
    """The divisor next below `near` and the one next above it, where they exist."""
    found = divisors(number)
    return [n for n in found if n < near][-1:] + [n for n in found if n > near][:1]


class ClusterConfig(Settings):
    """Many GPUs."""

    ranks: int = setting(
        1,
        "Processes to start on this machine, one per GPU. 0 means every visible GPU.",
        minimum=0,
        maximum=256,
        kept="machine",
    )
    horovod: bool = setting(True, "Use Horovod where it is installed, else tf.distribute.")
    fp16_allreduce: bool = setting(False, "Send gradients between ranks as float16.")
    open_ports: bool = setting(
        False,
        "Let tf.distribute train on one host even if other machines can reach its ports.",
        kept="machine",
    )
    num_core_per_host: int = setting(8, "Has no effect: --ranks or the launcher sets the ranks.")
