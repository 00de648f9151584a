"""Says in plain sentences how good a model is, and whether more time or more text would help."""

import lzma
from typing import NamedTuple

from ..checkpoints.description import ValidationScore
from ..config.training_options import FINAL_VALIDATION_BYTES

XZ_TRAINING_BYTES = 2_000_000  # xz reads this much in about a second.

# Up to this many epochs, a model has not begun to learn its text by heart.
_FEW_EPOCHS = 4
_MANY_EPOCHS = 16


class Yardstick(NamedTuple):
    """What the file compressor xz needs for the held-out text."""

    bits_per_byte: float
    read_all_training_text: bool


class Advice(NamedTuple):
    sentence: str
    more_time_would_help: bool


def xz_bits_per_byte(training_text: bytes, held_out_text: bytes) -> float:
    """Returns how many bits xz needs for each byte of `held_out_text`, after `training_text`."""
    added_bytes = len(lzma.compress(training_text + held_out_text))
    added_bytes -= len(lzma.compress(training_text))
    return 8 * max(added_bytes, 1) / len(held_out_text)


def score_sentence(score: ValidationScore) -> str:
    """Returns a sentence on the score of a final validation."""
    per_token = f"loss {score.loss:.4f} and perplexity {score.perplexity:.2f} per token"
    figures = per_token
    if score.bits_per_byte is not None:
        figures = f"{score.bits_per_byte:.3f} bits per byte ({per_token})"
    text = "the whole valid split"
    if not score.is_whole_split:
        text = f"the first {FINAL_VALIDATION_BYTES / 1e6:g} MB of the valid split"
    return f"Score at step {score.step:,}, on {text}: {figures}. Lower is better."


def yardstick_sentence(model_bits_per_byte: float, xz: Yardstick) -> str:
    """Returns a sentence that compares the model with xz."""
    read = "the training text"
    if not xz.read_all_training_text:
        read = f"{XZ_TRAINING_BYTES / 1e6:g} MB of the training text"
    change = model_bits_per_byte / xz.bits_per_byte - 1
    comparison = f"{-change:.0%} less" if change < 0 else f"{change:.0%} more"
    return (
        f"After reading {read}, the file compressor xz needs {xz.bits_per_byte:.3f} bits per byte"
        f" for the same text. The model needs {comparison}."
    )


def advise(*, step: int, best_step: int, extension_start: int, epochs: float) -> Advice:
    """Judges a finished run. `extension_start` is the step at which --minutes extended it, or 0."""
    if epochs > 1 and extension_start and best_step <= extension_start:
        return Advice(
            f"More time did not help: no validation was better than that of step {best_step:,}."
            " More text would help.",
            more_time_would_help=False,
        )
    if epochs > 1 and best_step < step:
        return Advice(
            f"More time did not help: the validation loss stopped falling at step {best_step:,}."
            " More text would help.",
            more_time_would_help=False,
        )
    if epochs >= _MANY_EPOCHS:
        return Advice(
            f"After {epochs:.0f} epochs, more time would help little. More text would help.",
            more_time_would_help=False,
        )
    if epochs <= _FEW_EPOCHS:
        return Advice(
            f"The validation loss was still falling after {epochs:.1f} epochs, so more time would"
            " help. There is enough text for that.",
            more_time_would_help=True,
        )
    return Advice(
        f"The validation loss was still falling after {epochs:.1f} epochs. More time would help,"
        " and so would more text.",
        more_time_would_help=True,
    )
