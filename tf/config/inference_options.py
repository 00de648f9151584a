"""The settings of `eval`, `score` and `generate`."""

import functools
from typing import Any

from ..system.errors import UserError
from .fields import Settings, setting
from .training_options import MAX_BATCH, MAX_FACTOR

STATISTICS_ROWS = 8  # The batch size at which dynamic evaluation measures a typical gradient.
_dynamic: Any = functools.partial(setting, needs="dynamic_eval", maximum=MAX_FACTOR)
_cache: Any = functools.partial(setting, needs="cache")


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


class EvalInput(Settings):
    """A file in place of a split."""

    input: str | None = setting(None, "Evaluate all of this file or folder.", path=True)


class DynamicConfig(Settings):
    """Dynamic evaluation."""

    dynamic_eval: bool = setting(False, "Learn from each segment after scoring it, in one row.")
    dynamic_lr: float = _dynamic(4e-5, "The size of each step.", minimum=0)
    dynamic_decay: float = _dynamic(5e-3, "The pull back towards the checkpoint.", minimum=0)
    dynamic_epsilon: float = _dynamic(1e-4, "Added to a gradient's typical size.", above=0)
    dynamic_batches: int = _dynamic(100, "Training batches that measure that size.", minimum=1)


class CacheConfig(Settings):
    """The continuous cache. Unless they are set, theta and lambda are fitted on other text."""

    cache: bool = setting(False, "Also predict from what followed like passages of the text.")
    cache_size: int = _cache(4096, "How many tokens it remembers.", minimum=1, maximum=2**18)
    cache_theta: float | None = _cache(None, "How much likeness counts.", minimum=0, maximum=1000)
    cache_lambda: float | None = _cache(None, "Its usual share.", minimum=0, below=1)

    @property
    def needs_fitting(self) -> bool:
        return self.cache and None in (self.cache_theta, self.cache_lambda)


class TextModelConfig(Settings):
    """Reading text."""

    hide_empty: bool = setting(False, "Mask the memory of zeros that a text starts on.")
    data_dir: str = setting("", "The corpus of a model that holds no vocabulary.", path=True)


class ScoreConfig(Settings):
    """Scoring."""

    context: str = setting("", "Score each text after this one.")
    document: bool = setting(False, "Score each text after all those before it.")
    end_of_line: bool = setting(True, "Score the end of each line too.")
    per_token: bool = setting(False, "Also give each token and its log-probability.")
    per_word: bool = setting(False, "Also give each word, its place and its surprisal in bits.")
    batch_size: int | None = setting(None, "The most texts read side by side.", minimum=1)


class PromptConfig(Settings):
    """Prompt."""

    prompt: str = setting("", "The text to continue.")
    prompt_file: str | None = setting(None, "Continue this file; - is standard input.", path=True)
    interactive: bool = setting(False, "Continue each line of standard input in turn.")
    remember: bool = setting(False, "Also remember all the earlier turns.", needs="interactive")
    samples: int = setting(1, "Continuations of each prompt.", minimum=1)
    echo: bool = setting(True, "Print the prompt before its continuation.")
    json: bool = setting(False, "Print each sample as one line of JSON.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.prompt) + bool(self.prompt_file) + self.interactive > 1:
            raise UserError("Give only one of --prompt, --prompt_file and --interactive.")
        if self.remember and self.samples > 1:
            raise UserError("--remember follows one text. Leave --samples out.")


class GenerateConfig(Settings):
    """Generation: the temperature applies first, then top_k, then top_p."""

    temperature: float = setting(1.0, "Divides the log-probabilities; 0 is greedy.", minimum=0)
    top_k: int = setting(0, "If above 0, keep only this many of the likeliest tokens.", minimum=0)
    top_p: float = setting(1.0, "Keep the fewest tokens that hold this share.", above=0, maximum=1)
    max_tokens: int = setting(100, "Tokens to generate for each sample.", minimum=1)
    seed: int | None = setting(None, "Makes the samples repeatable.", minimum=0)
    stop_at_line_end: bool = setting(False, "End a sample at its first line end.")
    allow_unknown: bool = setting(False, "Let the model write <unk>.")
    stop: tuple[str, ...] = setting((), "End a sample before this text.", repeated=True)
    no_repeat_ngram: int = setting(0, "Repeat no run of this many tokens.", minimum=0, maximum=64)

    def __post_init__(self) -> None:
        super().__post_init__()
        if "" in self.stop:
            raise UserError("--stop needs a text. An empty one would end every sample at once.")
