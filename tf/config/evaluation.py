"""The settings of `eval`."""

import dataclasses
import functools
from typing import Any

from .fields import Settings, setting
from .training import MAX_BATCH, MAX_FACTOR

STATISTICS_ROWS = 8  # The batch size at which dynamic evaluation measures a typical gradient.
_dynamic: Any = functools.partial(setting, needs="dynamic_eval", maximum=MAX_FACTOR)
_cache: Any = functools.partial(setting, needs="cache")


@dataclasses.dataclass(frozen=True)
class EvalConfig(Settings):
    """Evaluation."""

    eval_batch_size: int = setting(
        16, "Rows of text that are read side by side.", minimum=1, maximum=MAX_BATCH, kept="eval"
    )
    eval_split: str = setting(
        "valid", "The text to score.", choices=("train", "valid", "test"), kept="eval"
    )
    max_eval_batch: int = setting(-1, "If above 0, stop after this many batches.", minimum=-1)
    percentiles: tuple[float, ...] = setting(
        (90, 95, 99), "Latency percentiles to report.", minimum=0, maximum=100, kept="eval"
    )
    token_losses: str | None = setting(
        None, "A .npy file for each token's loss, as [row, position].", path=True, kept="never"
    )


@dataclasses.dataclass(frozen=True)
class EvalInput(Settings):
    """A file in place of a split."""

    input: str | None = setting(None, "Evaluate all of this file or folder.", path=True)


@dataclasses.dataclass(frozen=True)
class DynamicConfig(Settings):
    """Dynamic evaluation."""

    dynamic_eval: bool = setting(False, "Learn from each segment after scoring it, in one row.")
    dynamic_lr: float = _dynamic(4e-5, "The size of each step.", minimum=0)
    dynamic_decay: float = _dynamic(5e-3, "The pull back towards the checkpoint.", minimum=0)
    dynamic_epsilon: float = _dynamic(1e-4, "Added to a gradient's typical size.", above=0)
    dynamic_batches: int = _dynamic(100, "Training batches that measure that size.", minimum=1)


@dataclasses.dataclass(frozen=True)
class CacheConfig(Settings):
    """The continuous cache. Unless they are set, theta and lambda are fitted on other text."""

    cache: bool = setting(False, "Also predict from what followed like passages of the text.")
    cache_size: int = _cache(4096, "How many tokens it remembers.", minimum=1, maximum=2**18)
    cache_theta: float | None = _cache(None, "How much likeness counts.", minimum=0, maximum=1000)
    cache_lambda: float | None = _cache(None, "Its usual share.", minimum=0, below=1)

    @property
    def needs_fitting(self) -> bool:
        return self.cache and None in (self.cache_theta, self.cache_lambda)
