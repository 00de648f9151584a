"""Says in plain sentences how good a model is, and whether more time or more text would help."""

import lzma
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..checkpoints.description import ValidationScore
from ..checkpoints.history import curve
from ..config.training_options import FINAL_VALIDATION_BYTES
from ..exp_utils import Row
from .score_words import score_in_words
from .step import Progress

XZ_TRAINING_BYTES = 1_200_000  # xz reads this twice, which takes about two seconds.

# From this many epochs on, more time gains next to nothing.
_MANY_EPOCHS = 12
# A model that memorizes its text improves less than this fraction as fast on held-out text.
_LEAST_TRANSFER = 0.5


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
    text = "the whole valid split"
    if not score.is_whole_split:
        text = f"the first {FINAL_VALIDATION_BYTES / 1e6:g} MB of the valid split"
    figure = score_in_words(score.loss, score.bits_per_byte)
    return f"Score at step {score.step:,}, on {text}: {figure}."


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


def advise(history: Sequence[Row], progress: Progress, first_step: int, epochs: float) -> Advice:
    """Judges a finished run by its curves. `first_step` is where its last extension began, or 0."""
    if epochs <= 1:  # Every batch was new to the model, so it cannot have memorized any.
        return Advice(
            "The model has not been through all of the text yet, so more time would help.",
            more_time_would_help=True,
        )
    if progress.best_step < progress.step:
        return Advice(
            "More time did not help: no validation was better than that of step"
            f" {progress.best_step:,}. More text would help.",
            more_time_would_help=False,
        )

    halfway = (first_step + progress.step) / 2
    train_fall = _fall_per_step(history, "train_loss", halfway)
    valid_fall = _fall_per_step(history, "valid_loss", halfway)
    if valid_fall < _LEAST_TRANSFER * train_fall:  # This is false if either is not known.
        return Advice(
            "The training loss now falls much faster than the validation loss, so the model is"
            " memorizing its text. More text would help, and more time hardly would.",
            more_time_would_help=False,
        )
    if epochs >= _MANY_EPOCHS:
        return Advice(
            f"The model has been through its text {epochs:.0f} times. More text would help, and"
            " more time hardly would.",
            more_time_would_help=False,
        )
    return Advice(
        f"After {epochs:.1f} epochs, the model shows no sign of memorizing its text, so more time"
        " would help. So would more text.",
        more_time_would_help=True,
    )


def _fall_per_step(history: Sequence[Row], figure: str, since: float) -> float:
    """Returns how fast a loss has fallen from the step `since` on, or NaN if that is not known.

    It compares the medians of the earlier and the later half, which one odd batch cannot move.
    """
    points = [(point.step, point.value) for point in curve(history, figure) if point.step >= since]
    half = len(points) // 2
    if not half:
        return math.nan
    early_step, early_loss = np.median(points[:half], axis=0)
    late_step, late_loss = np.median(points[-half:], axis=0)
    return float((early_loss - late_loss) / (late_step - early_step))
