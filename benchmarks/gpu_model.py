"""The models and batches that gpu_counts.py and gpu_replay.py run."""

from typing import Any

import numpy as np

from transformer_xl.config import auto_rules
from transformer_xl.config.command_settings import RunSettings
from transformer_xl.config.model_options import ModelConfig
from transformer_xl.config.presets import PRESETS
from transformer_xl.data_utils import Batch

# The clusters of WikiText-103's vocabulary, and roughly the fraction of its tokens in each.
CUTOFFS = (0, 19_997, 39_997, 199_997, 267_735)
CLUSTER_FRACTIONS = (0.93, 0.034, 0.033, 0.003)
EVALUATION_CONTEXT = PRESETS["wt103_base"].evaluation


def base_settings(**flags: Any) -> tuple[RunSettings, ModelConfig]:
    """Returns NVIDIA's base model, with the batch of one GPU and --amp. `flags` override those."""
    chosen = PRESETS["wt103_base"].flags | {"train_batch_size": 32, "amp": True} | flags
    settings = RunSettings.build(chosen, given={})
    return settings, settings.new_model(CUTOFFS[-1], CUTOFFS)


def auto_settings(**flags: Any) -> tuple[RunSettings, ModelConfig]:
    """Returns what auto plans for ten minutes on a typical GPU, with about 100 MB of text."""
    tokens = auto_rules.Tokens(count=25_000_000, vocab_size=8192)
    machine = auto_rules.Machine(flops=1e14, amp=True, gpu=True)
    plan = auto_rules.plan(tokens, machine, minutes=10, chosen={}, fine_tuning=False)
    settings = RunSettings.build(plan.flags | flags, given={})
    return settings, settings.new_model(tokens.vocab_size, ())


def random_batch(config: ModelConfig, batch_size: int, tgt_len: int, seed: int = 0) -> Batch:
    """Returns random ids. With an adaptive softmax, each cluster is as common as in real text."""
    generator = np.random.default_rng(seed)
    fractions = CLUSTER_FRACTIONS if config.cutoffs else [1]
    clusters = generator.choice(len(fractions), (batch_size, tgt_len + 1), p=fractions)
    edges = np.array(config.cluster_edges)
    ids = generator.integers(edges[clusters], edges[clusters + 1]).astype(np.int32)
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
