"""The published recipes, as flag values. A flag on the command line overrides its preset."""

from typing import Any, NamedTuple

from .fields import Settings, setting
from .model_options import ContextConfig


class Preset(NamedTuple):
    """`flags` describe training; evaluation swaps in its own context."""

    flags: dict[str, Any]
    evaluation: ContextConfig
    cutoffs: tuple[int, ...] = ()  # For a corpus that has none, as far as they fit.


AUTO, DEFAULT_MINUTES, BUDGET_FLAGS = "auto", 10, {"minutes", "max_passes"}
_ADAM = dict(optimizer="adam", learning_rate=2.5e-4, min_lr_ratio=0.004, warmup_steps=0)
_WIKITEXT = dict(proj_share_all_but_first=True, untie_r=True)
_CHARACTERS = Preset(
    dict(n_layer=12, d_model=512, d_embed=512, n_head=8, d_head=64, d_inner=2048)
    | dict(tgt_len=512, mem_len=512, train_batch_size=24, train_steps=400_000, **_ADAM),
    ContextConfig(tgt_len=80, mem_len=2100, same_length=True, clamp_len=820),
)

_SMALL = (
    dict(n_layer=4, d_model=192, d_embed=192, n_head=4, d_head=48, d_inner=768, **_WIKITEXT)
    | dict(tgt_len=64, mem_len=64, train_batch_size=32)
    | dict(optimizer="adam", warmup_steps=200)
)

# What a recipe leaves out is at the flag's default.
PRESETS = {
    "wt103_base": Preset(
        dict(n_layer=16, d_model=512, d_embed=512, n_head=8, d_head=64, d_inner=2048, **_WIKITEXT)
        | dict(tgt_len=192, mem_len=192, train_batch_size=256)
        | dict(warmup_steps=1000, train_steps=40_000),
        ContextConfig(tgt_len=64, mem_len=640, same_length=True, clamp_len=400),
    ),
    "wt103_large": Preset(
        dict(n_layer=18, d_model=1024, d_embed=1024, n_head=16, d_head=64, d_inner=4096)
        | dict(div_val=4, proj_share_all_but_first=True, dropout=0.2, dropatt=0.2, init_std=0.005)
        | dict(tgt_len=384, mem_len=384, train_batch_size=128)
        | dict(warmup_steps=16_000, train_steps=100_000, min_lr_ratio=0.01, weight_decay=0.0),
        ContextConfig(tgt_len=128, mem_len=1600, same_length=True, clamp_len=1000),
    ),
    "wt103_paper": Preset(
        dict(n_layer=16, d_model=410, d_embed=410, n_head=10, d_head=41, d_inner=2100, **_WIKITEXT)
        | dict(tgt_len=150, mem_len=150, train_batch_size=60, train_steps=400_000, **_ADAM),
        ContextConfig(tgt_len=64, mem_len=640, same_length=True, clamp_len=400),
    ),
    "enwik8_base": _CHARACTERS,
    "text8_base": _CHARACTERS,
    "lm1b_base": Preset(
        dict(n_layer=18, d_model=1024, d_embed=1024, n_head=8, d_head=128, d_inner=4096)
        | dict(div_val=4, untie_r=True, proj_same_dim=False)
        | dict(tgt_len=256, mem_len=256, train_batch_size=256, train_steps=400_000, **_ADAM),
        ContextConfig(tgt_len=32, mem_len=128, same_length=True, clamp_len=-1),
    ),
    "wt2_small": Preset(
        _SMALL | dict(learning_rate=2e-3, min_lr_ratio=0.01, weight_decay=0.25, train_steps=7000),
        ContextConfig(tgt_len=64, mem_len=256, same_length=True, clamp_len=128),
        cutoffs=(2000, 10_000),
    ),
    "wt2_tuned": Preset(
        _SMALL
        | dict(learning_rate=2.5e-3, cooldown=0.6, min_lr_ratio=0.0, train_steps=7500)
        | dict(weight_decay=0.3, decay_vectors=False, dropin=0.2, dropfinal=0.2)
        | dict(init_std=0.05, rotate=True, amp=True),
        ContextConfig(tgt_len=64, mem_len=128, same_length=True, clamp_len=128),
        cutoffs=(2000, 10_000),
    ),
}


class PresetConfig(Settings):
    """Recipe."""

    preset: str | None = setting(
        None,
        "Start from a recipe's settings; other flags override them. auto makes one for your text"
        " and machine, and is what your own text gets if you give no flag of the model.",
        choices=(*PRESETS, AUTO),
    )


class PlanConfig(Settings):
    """Another run as the recipe, and the budget of auto."""

    like: str | None = setting(
        None, "Take all settings that are left out from this run's folder.", path=True, kept="start"
    )
    minutes: float | None = setting(
        None, f"Time to train, or to train on; at first {DEFAULT_MINUTES}.", above=0, maximum=10**6
    )
    max_passes: float | None = setting(
        None, "End sooner, after this many passes over the text.", above=0, maximum=10**6
    )
