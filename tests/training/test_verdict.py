"""The yardstick and the advice that end a run of auto."""

import numpy as np
import pytest

from transformer_xl.training.step import Progress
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
    assert sentence.startswith("After reading 1.2 MB of the training text")


def advice_for(*, epochs, train_fall=1.0, valid_fall=1.0, best_step=1000, odd_step=None):
    """Judges a run of 1,000 steps whose losses fall evenly, by the given amounts."""
    history = []
    for step in range(100, 1001, 100):
        losses = {
            "train_loss": 4 - train_fall * step / 1000,
            "valid_loss": 4 - valid_fall * step / 1000,
        }
        if step == odd_step:
            losses["train_loss"] = 0.1
        history.append({"timestamp": "0", "elapsedtime": "0", "step": step, "data": losses})
    return advise(history, Progress(1000, step=1000, best_step=best_step), 0, epochs)


@pytest.mark.parametrize("curves", [{}, {"best_step": 900}, {"valid_fall": 0.1}])
def test_within_the_first_epoch_only_more_time_is_advised(curves):
    advice = advice_for(epochs=0.5, **curves)
    assert advice.more_time_would_help
    assert "more time would help" in advice.sentence and "more text" not in advice.sentence.lower()


@pytest.mark.parametrize("odd_step", [None, 1000])
def test_more_time_is_advised_while_both_losses_fall_alike(odd_step):
    advice = advice_for(epochs=4, valid_fall=0.8, odd_step=odd_step)
    assert advice.more_time_would_help
    assert "more time would help" in advice.sentence


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ({"epochs": 4, "best_step": 600}, "More time did not help"),
        ({"epochs": 4, "valid_fall": 0.3}, "memorizing"),
        ({"epochs": 40}, "through its text 40 times"),
    ],
)
def test_only_more_text_is_advised_once_the_text_is_the_limit(run, reason):
    advice = advice_for(**run)
    assert not advice.more_time_would_help
    assert reason in advice.sentence and "More text would help" in advice.sentence


def test_a_history_that_is_missing_leaves_the_epochs_to_judge_by():
    assert advise([], Progress(1000, step=1000, best_step=1000), 0, epochs=4).more_time_would_help
