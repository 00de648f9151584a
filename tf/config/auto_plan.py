"""--preset=auto: looks at the text and the machine, makes a plan, and fits the run to the clock."""

from collections.abc import Mapping
from typing import Any

from ..checkpoints.model_folder import ModelFolder
from ..system.console import counted, log
from .auto_machine import measured_machine, planned_ranks, typical_machine
from .auto_rules import plan
from .auto_tokens import choose_tokens
from .presets import DEFAULT_MINUTES, Preset

_TOKENS = {"bpe": "subwords", "word": "words", "char": "characters", "byte": "bytes"}


def make_plan(chosen: Mapping[str, Any], start: ModelFolder | None) -> Preset:
    """`chosen` are the flags that were given, or that come with `start`, the model to fine-tune."""
    minutes, ranks = chosen.get("minutes") or DEFAULT_MINUTES, planned_ranks(chosen)
    token_flags, tokens = choose_tokens(chosen, start.vocabulary() if start else None)
    # Several ranks must all make the same plan, before any of them starts.
    machine = typical_machine(ranks) if ranks > 1 else measured_machine(chosen)
    preset = plan(tokens, machine, minutes, chosen, fine_tuning=start is not None)
    flags = {"minutes": minutes, **token_flags, **preset.flags}
    kind = _TOKENS.get(flags.get("tokenizer", chosen.get("tokenizer", "")), "tokens")
    length = (chosen["train_steps"], "update") if "train_steps" in chosen else (minutes, "minute")
    log.info(
        f"The plan for {counted(*length)}: {counted(flags['n_layer'], 'layer')} of width"
        f" {flags['d_model']}, {'hashed tables, ' * bool(flags['ngram_rows'])}and a vocabulary of"
        f" about {tokens.vocab_size:,} {kind}."
    )
    log.info(
        f"The text has about {tokens.count:,} of them, and an update reads"
        f" {flags['train_batch_size'] * flags['tgt_len']:,}. `info` will list the flags."
    )
    return preset._replace(flags=flags)
