"""The learning rate at each step of a run."""

import dataclasses
import math

from ..config.training_options import OptimizerConfig, ScheduleExtension


def learning_rate_at(
    config: OptimizerConfig,
    step: int,
    train_steps: int,
    extension: ScheduleExtension | None = None,
) -> float:
    """Returns the learning rate of `step`, counted from 0, in a run that ends at `train_steps`.

    It rises linearly during the warm-up. Then it falls to --min_lr_ratio of its peak, along a
    cosine or, with --cooldown, linearly over the last part of the run. If --minutes has added steps
    to the run, `extension` describes them.
    """
    if extension:
        return _extended_learning_rate(config, step, train_steps, extension)
    if step < config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps

    if config.cooldown:
        steps_left = max(0, train_steps - step)
        remaining = min(1.0, steps_left / (config.cooldown * train_steps))
    else:
        decay_steps = max(1, train_steps - config.warmup_steps)
        progress = min(1.0, (step - config.warmup_steps) / decay_steps)
        remaining = (1 + math.cos(math.pi * progress)) / 2
    return config.learning_rate * (config.min_lr_ratio + (1 - config.min_lr_ratio) * remaining)


def _extended_learning_rate(
    config: OptimizerConfig, step: int, train_steps: int, extension: ScheduleExtension
) -> float:
    """An extension is a run of its own, whose warm-up starts from the last learning rate."""
    own_step = max(0, step - extension.start)
    own_config = dataclasses.replace(config, warmup_steps=extension.warmup_steps)
    own_steps = train_steps - extension.start
    learning_rate = extension.peak * learning_rate_at(own_config, own_step, own_steps)
    if own_step < extension.warmup_steps:
        learning_rate += extension.first_rate * (1 - own_step / extension.warmup_steps)
    return learning_rate
