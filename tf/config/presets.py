"""The published hyperparameters, as values of flags. A given flag overrides its preset."""

from typing import Any, NamedTuple

from .fields import Settings, setting
from .model_options import ContextConfig

AUTO = "auto"  # The preset that is computed, by auto_plan.py.
DEFAULT_MINUTES = 10
BUDGET_FLAGS = {"minutes", "max_passes"}  # They tell auto how long to train.


class Preset(NamedTuple):
    """The flags of training, and the context of evaluation. Other flags keep their defaults."""

    flags: dict[str, Any]
    evaluation: ContextConfig
    cutoffs: tuple[int, ...] = ()  # For a corpus that has none of its own, as far as they fit.


_PAPERS_ADAM = dict(optimizer="adam", learning_rate=2.5e-4, min_lr_ratio=0.004, warmup_steps=0)
_FOR_WIKITEXT = dict(proj_share_all_but_first=True, untie_r=True)

_WT103_BASE = Preset(
    dict(n_layer=16, d_model=512, d_embed=512, n_head=8, d_head=64, d_inner=2048, **_FOR_WIKITEXT)
    | dict(tgt_len=192, mem_len=192, train_batch_size=256)
    | dict(warmup_steps=1000, train_steps=40_000),
    ContextConfig(tgt_len=64, mem_len=640, same_length=True, clamp_len=400),
)
_WT103_LARGE = Preset(
    dict(n_layer=18, d_model=1024, d_embed=1024, n_head=16, d_head=64, d_inner=4096)
    | dict(div_val=4, proj_share_all_but_first=True, dropout=0.2, dropatt=0.2, init_std=0.005)
    | dict(tgt_len=384, mem_len=384, train_batch_size=128)
    | dict(warmup_steps=16_000, train_steps=100_000, min_lr_ratio=0.01, weight_decay=0.0),
    ContextConfig(tgt_len=128, mem_len=1600, same_length=True, clamp_len=1000),
)
_WT103_PAPER = Preset(
    dict(n_layer=16, d_model=410, d_embed=410, n_head=10, d_head=41, d_inner=2100, **_FOR_WIKITEXT)
    | dict(tgt_len=150, mem_len=150, train_batch_size=60, train_steps=400_000, **_PAPERS_ADAM),
    ContextConfig(tgt_len=64, mem_len=640, same_length=True, clamp_len=400),
)
_CHARACTERS_BASE = Preset(
    dict(n_layer=12, d_model=512, d_embed=512, n_head=8, d_head=64, d_inner=2048)
    | dict(tgt_len=512, mem_len=512, train_batch_size=24, train_steps=400_000, **_PAPERS_ADAM),
    ContextConfig(tgt_len=80, mem_len=2100, same_length=True, clamp_len=820),
)
_LM1B_BASE = Preset(
    dict(n_layer=18, d_model=1024, d_embed=1024, n_head=8, d_head=128, d_inner=4096)
    | dict(div_val=4, untie_r=True, proj_same_dim=False)
    | dict(tgt_len=256, mem_len=256, train_batch_size=256, train_steps=400_000, **_PAPERS_ADAM),
    ContextConfig(tgt_len=32, mem_len=128, same_length=True, clamp_len=-1),
)

# These two are our own, and are small enough for a CPU.
_WT2_MODEL = (
    dict(n_layer=4, d_model=192, d_embed=192, n_head=4, d_head=48, d_inner=768, **_FOR_WIKITEXT)
    | dict(tgt_len=64, mem_len=64, train_batch_size=32)
    | dict(optimizer="adam", warmup_steps=200)
)
_WT2_SMALL = Preset(
    _WT2_MODEL | dict(learning_rate=2e-3, min_lr_ratio=0.01, weight_decay=0.25, train_steps=7000),
    ContextConfig(tgt_len=64, mem_len=256, same_length=True, clamp_len=128),
    cutoffs=(2000, 10_000),
)
_WT2_TUNED = Preset(
    _WT2_MODEL
    | dict(learning_rate=2.5e-3, cooldown=0.6, min_lr_ratio=0.0, train_steps=7500)
    | dict(weight_decay=0.3, decay_vectors=False, dropin=0.2, dropfinal=0.2)
    | dict(init_std=0.05, rotate=True, amp=True),
    ContextConfig(tgt_len=64, mem_len=128, same_length=True, clamp_len=128),
    cutoffs=(2000, 10_000),
)

PRESETS = {
    "wt103_base": _WT103_BASE,
    "wt103_large": _WT103_LARGE,
    "wt103_paper": _WT103_PAPER,
    "enwik8_base": _CHARACTERS_BASE,
    "text8_base": _CHARACTERS_BASE,
    "lm1b_base": _LM1B_BASE,
    "wt2_small": _WT2_SMALL,
    "wt2_tuned": _WT2_TUNED,
}


class PresetConfig(Settings):
    """Preset."""

    preset: str | None = setting(
        None,
        "A set of hyperparameters, which other flags override. auto chooses them for your text and"
        " machine. Your own text gets auto, unless you give both the model's size and"
        " --train_steps.",
        choices=(*PRESETS, AUTO),
    )


class PlanConfig(Settings):
    """Repeating another run, and the budget of auto."""

    like: str | None = setting(
        None,
        "Take every flag that is left out from the run in this model folder.",
        path=True,
        recorded="for_information",
    )
    minutes: float | None = setting(
        None,
        f"Train for this many minutes, start-up included; {DEFAULT_MINUTES} by default. On a"
        " finished run, train this much longer.",
        above=0,
        maximum=10**6,
    )
    max_passes: float | None = setting(
        None, "Stop after this many epochs, even if time is left.", above=0, maximum=10**6
    )
