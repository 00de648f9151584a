"""The learning rate over a run."""

import pytest

from transformer_xl.config.training_options import OptimizerConfig
from transformer_xl.training.schedule import learning_rate_at

COOLDOWN = OptimizerConfig(warmup_steps=10, cooldown=0.5, min_lr_ratio=0)


def learning_rates(config, steps, train_steps):
    return [learning_rate_at(config, step, train_steps) for step in steps]


def test_nvidias_schedule_warms_up_and_then_follows_a_cosine():
    found = learning_rates(OptimizerConfig(), (0, 500, 1000, 2000, 3000), train_steps=3000)
    assert found == pytest.approx([0, 0.005, 0.01, 0.0055, 0.001])


def test_a_run_may_end_within_its_warm_up():
    assert learning_rate_at(OptimizerConfig(), 10, train_steps=10) == pytest.approx(1e-4)


def test_without_a_warm_up_the_first_step_has_the_peak():
    assert learning_rate_at(OptimizerConfig(warmup_steps=0), 0, train_steps=10) == 0.01


def test_a_cooldown_falls_linearly_over_the_last_part():
    found = learning_rates(COOLDOWN, (5, 10, 50, 75, 100), train_steps=100)
    assert found == pytest.approx([0.005, 0.01, 0.01, 0.005, 0])


def test_before_a_cooldown_the_learning_rate_does_not_depend_on_the_runs_length():
    assert learning_rates(COOLDOWN, (5, 10, 50), 900) == learning_rates(COOLDOWN, (5, 10, 50), 100)
