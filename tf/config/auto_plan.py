"""--preset=auto: looks at the text and the machine, makes a plan, and logs it."""

from collections.abc import Mapping
from typing import Any

from ..checkpoints.model_folder import ModelFolder
from ..system.console import counted, log
from .auto_machine import measured_machine, planned_ranks, typical_machine
from .auto_rules import Tokens, plan
from .auto_tokens import choose_tokens
from .presets import DEFAULT_MINUTES, Preset

_NAMES_OF_TOKENS = {"bpe": "subwords", "word": "words", "char": "characters", "byte": "bytes"}


def make_plan(chosen: Mapping[str, Any], parent: ModelFolder | None) -> Preset:
    """Returns auto's flags for a new run.

    `chosen` are the flags that were given, or that come with `parent`, the model to fine-tune.
    """
    minutes = chosen.get("minutes") or DEFAULT_MINUTES
    token_flags, tokens = choose_tokens(chosen, parent.vocabulary() if parent else None)

    # Several ranks must all make the same plan before any of them starts, so they measure nothing.
    ranks = planned_ranks(chosen)
    machine = typical_machine(ranks) if ranks > 1 else measured_machine(chosen)

    preset = plan(tokens, machine, minutes, chosen, fine_tuning=parent is not None)
    flags = {"minutes": minutes, **token_flags, **preset.flags}
    _log_plan(flags, chosen, tokens)
    return preset._replace(flags=flags)


def _log_plan(flags: Mapping[str, Any], chosen: Mapping[str, Any], tokens: Tokens) -> None:
    if "train_steps" in chosen:
        length = counted(flags["train_steps"], "step")
    else:
        length = counted(flags["minutes"], "minute")

    parts = [f"{counted(flags['n_layer'], 'layer')} of width {flags['d_model']}"]
    if flags["ngram_rows"]:
        parts.append("n-gram embeddings")
    if flags["match_window"]:
        parts.append("a match model")
    tokenizer = flags.get("tokenizer", chosen.get("tokenizer", ""))
    vocabulary = f"about {tokens.vocab_size:,} {_NAMES_OF_TOKENS.get(tokenizer, 'tokens')}"
    log.info(f"Plan for {length}: {', '.join(parts)}, and a vocabulary of {vocabulary}.")

    tokens_per_step = flags["train_batch_size"] * flags["tgt_len"]
    log.info(f"Batch: {tokens_per_step:,} tokens per step.")
