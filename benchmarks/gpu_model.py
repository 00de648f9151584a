"""The models and batches of the two benchmarks of the GPU's path."""

from typing import Any

import numpy as np

from transformer_xl.config import auto_rules
from transformer_xl.config.command_settings import RunSettings
from transformer_xl.config.model_options import ModelConfig
from transformer_xl.config.presets import PRESETS
from transformer_xl.data_utils import Batch

CUTOFFS = (0, 19_997, 39_997, 199_997, 267_735)
SHARES = (0.93, 0.034, 0.033, 0.003)  # About those of WikiText-103's tokens in each cluster.
EVALUATION = PRESETS["wt103_base"].evaluation


def base_recipe(**flags: Any) -> tuple[RunSettings, ModelConfig]:
    chosen = PRESETS["wt103_base"].flags | {"train_batch_size": 32, "amp": True} | flags
    settings = RunSettings.build(chosen, given={})
    return settings, settings.new_model(CUTOFFS[-1], CUTOFFS)


def auto_recipe(**flags: Any) -> tuple[RunSettings, ModelConfig]:
    """What --preset=auto plans for ten minutes of a usual GPU, on about 100 MB of text."""
    tokens, machine = (
        auto_rules.Tokens(25_000_000, 8192),
        auto_rules.Machine(1e14, amp=True, gpu=True),
    )
    planned = auto_rules.plan(tokens, machine, 10, {}, fine_tuning=False).flags
    settings = RunSettings.build(planned | flags, given={})
    return settings, settings.new_model(tokens.vocab_size, ())


def random_batch(model: ModelConfig, streams: int, length: int, seed: int = 0) -> Batch:
    random, edges = np.random.default_rng(seed), np.array(model.cluster_edges)
    shares = SHARES if model.cutoffs else [1]
    clusters = random.choice(len(shares), (streams, length + 1), p=shares)
    ids = random.integers(edges[clusters], edges[clusters + 1]).astype(np.int32)
    return Batch(ids[:, :-1].copy(), ids[:, 1:].copy())


def new_trainer(model: Any, settings: RunSettings) -> Any:
    """Returns the product's `Trainer` for one process. Call it once TensorFlow has started."""
    from transformer_xl.distributed.backend import DistributedBackend
    from transformer_xl.training.step import Trainer

    return Trainer(
        model,
        DistributedBackend(),
        train=settings.train,
        optimizer=settings.optimizer,
        context=settings.context,
        dropout=settings.dropout,
        seed=settings.init.seed,
    )
