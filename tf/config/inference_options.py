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
        recorded="for_resume_and_eval",
    )
    eval_split: str = setting(
        "valid",
        "The split to evaluate.",
        choices=("train", "valid", "test"),
        recorded="for_resume_and_eval",
    )
    max_eval_batch: int = setting(
        -1, "If above 0, evaluate or validate on only this many batches.", minimum=-1
    )
    percentiles: tuple[float, ...] = setting(
        (90, 95, 99),
        "Percentiles of a batch's latency, for the full log and the report.",
        minimum=0,
        maximum=100,
        recorded="for_resume_and_eval",
    )
    token_losses: str | None = setting(
        None,
        "Make eval save each token's loss in this .npy file, as an array [sequence, position].",
        path=True,
        recorded="never",
    )


class EvalInput(Settings):
    """Input and output of eval."""

    input: str | None = setting(
        None, "Evaluate all of this file or folder, instead of a split.", path=True
    )
    json: bool = setting(
        False, "Print the loss, perplexity, bits per byte and token count as JSON."
    )


class DynamicConfig(Settings):
    """Dynamic evaluation."""

    dynamic_eval: bool = setting(
        False,
        "Dynamic evaluation: adapt to the text, with a gradient step on each segment after scoring"
        " it. The default batch size becomes 1.",
    )
    dynamic_lr: float = setting(
        4e-5,
        "Learning rate of dynamic evaluation.",
        minimum=0,
        maximum=MAX_FACTOR,
        needs="dynamic_eval",
    )
    dynamic_decay: float = setting(
        5e-3,
        "How fast the adapted weights decay back towards the checkpoint's weights.",
        minimum=0,
        maximum=MAX_FACTOR,
        needs="dynamic_eval",
    )
    dynamic_epsilon: float = setting(
        1e-4,
        "Each gradient is divided by its root mean square on the training text, plus this.",
        above=0,
        maximum=MAX_FACTOR,
        needs="dynamic_eval",
    )
    dynamic_batches: int = setting(
        100,
        "Training batches on which the gradients' root mean square is measured.",
        minimum=1,
        maximum=MAX_FACTOR,
        needs="dynamic_eval",
    )


class CacheConfig(Settings):
    """Continuous cache. Unless you give them, theta and lambda are fitted on held-out text."""

    cache: bool = setting(
        False,
        "Use a continuous cache: also predict each token from what followed similar passages"
        " earlier in the text.",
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
    """Trained model."""

    hide_empty: bool = setting(
        False, "Do not attend to the memory of zeros that a text starts with."
    )
    data_dir: str = setting(
        "",
        "The model's corpus, if it has moved or if the checkpoint came without a vocabulary.",
        path=True,
    )


class ScoreConfig(Settings):
    """Scoring."""

    context: str = setting("", "A text to put before each scored text. It gets no score itself.")
    document: bool = setting(False, "Score each text as the continuation of all texts before it.")
    end_of_line: bool = setting(True, "Include the end of each line in its score.")
    per_token: bool = setting(False, "Also give each token and its log-probability.")
    per_word: bool = setting(
        False, "Also give each word, its offsets, its surprisal in bits, and whether it is unknown."
    )
    entropy: bool = setting(
        False, "Also give the entropy, in nats, of the model's prediction of each token."
    )
    batch_size: int | None = setting(None, "Score at most this many texts at once.", minimum=1)


class PromptConfig(Settings):
    """Prompt."""

    prompt: str = setting("", "The text to continue.")
    prompt_file: str | None = setting(
        None, "Continue the text in this file; - is standard input.", path=True
    )
    interactive: bool = setting(False, "Continue each line of standard input in turn.")
    remember: bool = setting(
        False, "Keep the earlier prompts and samples in the model's memory.", needs="interactive"
    )
    samples: int = setting(1, "Number of continuations of each prompt.", minimum=1)
    echo: bool = setting(True, "Print the prompt before its continuation.")
    json: bool = setting(False, "Print each sample as one line of JSON.")

    def __post_init__(self) -> None:
        super().__post_init__()
        sources = [self.prompt, self.prompt_file, self.interactive]
        if sum(map(bool, sources)) > 1:
            raise UserError(
                "--prompt, --prompt_file and --interactive each supply the prompt. Give only one"
                " of them."
            )
        if self.remember and self.samples > 1:
            raise UserError("--remember can continue only one sample. Leave --samples out.")


class GenerateConfig(Settings):
    """Sampling. The temperature applies first, then --top_k, and then --top_p."""

    temperature: float = setting(
        1.0,
        "Below 1, likely tokens become more likely. 0 always takes the likeliest token.",
        minimum=0,
    )
    top_k: int = setting(
        0, "If above 0, sample from only this many of the likeliest tokens.", minimum=0
    )
    top_p: float = setting(
        1.0,
        "Sample from only the likeliest tokens whose probabilities add up to this.",
        above=0,
        maximum=1,
    )
    max_tokens: int = setting(100, "End each sample after this many tokens.", minimum=1)
    seed: int | None = setting(None, "Random seed, which makes the samples repeatable.", minimum=0)
    stop_at_line_end: bool = setting(False, "End a sample at its first line end.")
    allow_unknown: bool = setting(False, "Let the model write <unk>, the token for unknown words.")
    stop: tuple[str, ...] = setting((), "End a sample where this text would appear.", repeated=True)
    no_repeat_ngram: int = setting(
        0, "If above 0, never repeat an n-gram of this many tokens.", minimum=0, maximum=64
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if "" in self.stop:
            raise UserError("An empty --stop would end every sample at once. Give it a text.")
