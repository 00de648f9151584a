"""The yardstick and the advice that end a run of auto."""

import numpy as np
import pytest

from transformer_xl.training.verdict import (
    Yardstick,
    advise,
    xz_bits_per_byte,
    yardstick_sentence,
)


def random_bytes(seed):
    return np.random.default_rng(seed).bytes(20_000)


def test_xz_needs_8_bits_for_a_random_byte():
    assert xz_bits_per_byte(random_bytes(0), random_bytes(1)) == pytest.approx(8, abs=0.15)


def test_xz_gains_from_what_it_has_read():
    assert xz_bits_per_byte(random_bytes(0), random_bytes(0)) < 0.2


@pytest.mark.parametrize(("model", "comparison"), [(1.5, "25% less"), (2.2, "10% more")])
def test_the_model_is_compared_with_xz_whichever_is_better(model, comparison):
    sentence = yardstick_sentence(model, Yardstick(2.0, read_all_training_text=True))
    assert sentence.endswith(f"The model needs {comparison}.")


def test_it_says_when_xz_has_read_only_a_part_of_the_training_text():
    sentence = yardstick_sentence(1.5, Yardstick(2.0, read_all_training_text=False))
    assert sentence.startswith("After reading 2 MB of the training text")


@pytest.mark.parametrize(
    ("best_step", "extension_start", "epochs", "time_helps", "text_helps"),
    [
        (1000, 0, 0.5, True, False),
        (900, 0, 0.5, True, False),  # A model cannot overfit text that it has read only once.
        (1000, 0, 8, True, True),
        (1000, 0, 40, False, True),
        (600, 0, 8, False, True),
        (800, 800, 8, False, True),
        (1000, 800, 8, True, True),
    ],
)
def test_only_what_would_help_is_advised(
    best_step, extension_start, epochs, time_helps, text_helps
):
    advice = advise(step=1000, best_step=best_step, extension_start=extension_start, epochs=epochs)
    assert advice.more_time_would_help == time_helps
    assert (
        "more time would help" in advice.sentence.lower().replace("help little", "")
    ) == time_helps
    assert ("more text" in advice.sentence.lower()) == text_helps
