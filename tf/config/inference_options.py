"""The settings of `eval`, `score` and `generate`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..system.errors import UserError
from .fields import Settings, setting
from .model_options import ContextConfig
from .training_options import MAX_BATCH, MAX_FACTOR


def override_context(inherited: ContextConfig, given: Mapping[str, Any]) -> ContextConfig:
    """Returns a model's or a preset's context, with the context flags among `given` applied.

    Under `same_length`, a token sees only the `mem_len` tokens before it. With a memory shorter
    than a segment, that would hide part of the token's own segment. So such lengths turn
    `same_length` off, unless it is given too.
    """
    context = dataclasses.replace(inherited, **ContextConfig.among(given))
    has_new_lengths = (context.mem_len, context.tgt_len) != (inherited.mem_len, inherited.tgt_len)
    would_hide_the_segment = context.mem_len < context.tgt_len - 1
    if has_new_lengths and would_hide_the_segment and "same_length" not in given:
        return dataclasses.replace(context, same_length=False)
    return context


class EvalConfig(Settings):
    """Evaluation."""

    eval_batch_size: int = setting(
        16,
        "Batch size: the text is split into this many sequences, each with its own memory.",
        minimum=1,
        maximum=MAX_BATCH,
        kept="eval",
    )
    eval_split: str = setting(
        "valid", "The split to evaluate.", choices=("train", "valid", "test"), kept="eval"
    )
    max_eval_batch: int = setting(-1, "If above 0, stop after this many batches.", minimum=-1)
    percentiles: tuple[float, ...] = setting(
        (90, 95, 99), "Latency percentiles to report.", minimum=0, maximum=100, kept="eval"
    )
    token_losses: str | None = setting(
        None,
        "Save each token's loss in this .npy file, as [sequence, position].",
        path=True,
        kept="never",
    )


class EvalInput(Settings):
    """Input and output."""

    input: str | None = setting(
        None, "Evaluate all of this file or folder, instead of a split.", path=True
    )
    json: bool = setting(False, "Print the loss, perplexity, bits per byte and tokens as JSON.")


class DynamicConfig(Settings):
    """Dynamic evaluation."""

    dynamic_eval: bool = setting(
        False, "Take a gradient step on each segment after scoring it. The batch size becomes 1."
    )
    dynamic_lr: float = setting(
        4e-5, "Learning rate of those steps.", minimum=0, maximum=MAX_FACTOR, needs="dynamic_eval"
    )
    dynamic_decay: float = setting(
        5e-3,
        "Rate at which the weights decay towards the checkpoint's.",
        minimum=0,
        maximum=MAX_FACTOR,
        needs="dynamic_eval",
    )
    dynamic_epsilon: float = setting(
        1e-4,
        "Added to the root mean square by which each gradient is divided.",
        above=0,
        maximum=MAX_FACTOR,
        needs="dynamic_eval",
    )
    dynamic_batches: int = setting(
        100,
        "Training batches on which that root mean square is measured.",
        minimum=1,
        maximum=MAX_FACTOR,
        needs="dynamic_eval",
    )


class CacheConfig(Settings):
    """The continuous cache. Unless they are set, theta and lambda are fitted on other text."""

    cache: bool = setting(
        False, "Also predict each token from what followed similar passages earlier in the text."
    )
    cache_size: int = setting(
        4096, "Tokens that the cache remembers.", minimum=1, maximum=2**18, needs="cache"
    )
    cache_theta: float | None = setting(
        None,
        "How strongly the cache prefers the most similar hidden states.",
        minimum=0,
        maximum=1000,
        needs="cache",
    )
    cache_lambda: float | None = setting(
        None, "Weight of the cache's prediction, from 0 to 1.", minimum=0, below=1, needs="cache"
    )

    @property
    def needs_fitting(self) -> bool:
        return self.cache and (self.cache_theta is None or self.cache_lambda is None)


class TextModelConfig(Settings):
    """Reading text."""

    hide_empty: bool = setting(False, "Mask the memory of zeros that a text starts on.")
    data_dir: str = setting("", "The corpus of a model that holds no vocabulary.", path=True)


class ScoreConfig(Settings):
    """Scoring."""

    context: str = setting("", "Score each text as the continuation of this one.")
    document: bool = setting(False, "Score each text as the continuation of all texts before it.")
    end_of_line: bool = setting(True, "Score the end of each line too.")
    per_token: bool = setting(False, "Also give each token and its log-probability.")
    per_word: bool = setting(
        False, "Also give each word, its offsets, its surprisal in bits, and whether it is unknown."
    )
    entropy: bool = setting(
        False, "Also give the entropy, in nats, of the model's prediction of each token."
    )
    batch_size: int | None = setting(None, "The most texts that are scored at once.", minimum=1)


class PromptConfig(Settings):
    """Prompt."""

    prompt: str = setting("", "The text to continue.")
    prompt_file: str | None = setting(None, "Continue this file; - is standard input.", path=True)
    interactive: bool = setting(False, "Continue each line of standard input in turn.")
    remember: bool = setting(False, "Also remember all the earlier turns.", needs="interactive")
    samples: int = setting(1, "Number of continuations of each prompt.", minimum=1)
    echo: bool = setting(True, "Print the prompt before its continuation.")
    json: bool = setting(False, "Print each sample as one line of JSON.")

    def __post_init__(self) -> None:
        super().__post_init__()
        sources = [self.prompt, self.prompt_file, self.interactive]
        if sum(map(bool, sources)) > 1:
            raise UserError("Give only one of --prompt, --prompt_file and --interactive.")
        if self.remember and self.samples > 1:
            raise UserError("--remember follows one text. Leave --samples out.")


class GenerateConfig(Settings):
    """Generation: the temperature applies first, then top_k, then top_p."""

    temperature: float = setting(1.0, "Divides the log-probabilities; 0 is greedy.", minimum=0)
    top_k: int = setting(0, "If above 0, keep only this many of the likeliest tokens.", minimum=0)
    top_p: float = setting(
        1.0, "Keep the likeliest tokens whose probabilities add up to this.", above=0, maximum=1
    )
    max_tokens: int = setting(100, "Tokens to generate for each sample.", minimum=1)
    seed: int | None = setting(None, "Makes the samples repeatable.", minimum=0)
    stop_at_line_end: bool = setting(False, "End a sample at its first line end.")
    allow_unknown: bool = setting(False, "Let the model write <unk>.")
    stop: tuple[str, ...] = setting((), "End a sample before this text.", repeated=True)
    no_repeat_ngram: int = setting(
        0, "If above 0, never repeat an n-gram of this many tokens.", minimum=0, maximum=64
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if "" in self.stop:
            raise UserError("--stop needs a text. An empty one would end every sample at once.")
