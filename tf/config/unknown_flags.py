"""The message for a flag that a command does not take, with the flag that was probably meant."""

import difflib
from collections.abc import Collection

from ..system.errors import UserError
from .command_settings import RunSettings

# What other programs call our flags. The first of ours that the command takes is suggested.
_NAMES_ELSEWHERE = {
    "amp": ["fp16", "bf16", "half", "mixed_precision", "precision"],
    "batch_chunk": ["gradient_accumulation_steps", "grad_accum"],
    "data_dir": ["data", "corpus", "text", "train_file", "dataset_path"],
    "train_batch_size": ["batch_size", "bs"],
    "eval_batch_size": ["batch_size", "bs"],
    "learning_rate": ["lr"],
    "max_passes": ["epochs", "num_epochs", "num_train_epochs"],
    "max_tokens": ["max_new_tokens", "max_length", "length"],
    "minutes": ["time", "hours", "max_time"],
    "model_dir": ["model", "output_dir", "out_dir", "work_dir", "checkpoint", "resume"],
    "raport_file": ["report_file"],
    "ranks": ["gpus", "num_gpus", "nproc_per_node"],
    "tgt_len": ["seq_len", "block_size", "context_length"],
    "train_steps": ["steps", "max_step", "max_steps", "max_iters"],
}


def unknown_flag_error(name: str, known: Collection[str]) -> UserError:
    """Returns the error for the flag `name`, given to a command that takes the `known` flags."""
    problem = "This command does not take" if name in RunSettings.flags() else "Unknown flag"
    suggestion = _probably_meant(name.replace("-", "_").lower(), known)
    advice = f"Did you mean --{suggestion}?" if suggestion else "--help lists the flags."
    return UserError(f"{problem} --{name}. {advice}")


def _probably_meant(name: str, known: Collection[str]) -> str | None:
    for ours, theirs in _NAMES_ELSEWHERE.items():
        if name in theirs and ours in known:
            return ours
    similar = difflib.get_close_matches(name, known, n=1)
    return similar[0] if similar else None
