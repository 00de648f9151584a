"""Translates a Hugging Face model's config.json into our settings."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from ..config.model_options import ContextConfig, ModelConfig
from ..system.errors import UserError
from ..system.files import read_json_object

CONFIG_FILE = "config.json"
HOW_TO_RESTORE = "Copy or download the folder again."

_MAX_CONFIG_BYTES = 2**24
_REQUIRED_VALUES = {"model_type": "transfo-xl", "attn_type": 0}
_OLDER_NAMES = {"n_token": "vocab_size", "tie_weight": "tie_word_embeddings"}

# What `transformers` assumes for a key that config.json leaves out. The keys of the first two
# groups have the same names in `ModelConfig` and `ContextConfig`.
_MODEL_DEFAULTS = {
    "n_layer": 18,
    "d_model": 1024,
    "d_embed": 1024,
    "n_head": 16,
    "d_head": 64,
    "d_inner": 4096,
    "div_val": 4,
    "untie_r": True,
    "pre_lnorm": False,
    "vocab_size": 267735,
    "layer_norm_epsilon": 1e-5,
}
_CONTEXT_DEFAULTS = {"tgt_len": 128, "mem_len": 1600, "same_length": True, "clamp_len": 1000}
_OTHER_DEFAULTS = {
    "cutoffs": [20000, 40000, 200000],
    "tie_word_embeddings": True,
    "proj_share_all_but_first": True,
}


class HuggingFaceConfig(NamedTuple):
    model: ModelConfig
    context: ContextConfig
    # For each cluster, whether the softmax uses the embedding's projection. `ModelConfig` can
    # express only some of the patterns. For the others, the import copies the projection.
    tied_projections: list[bool]


def read_config(file: Path) -> HuggingFaceConfig:
    """Reads config.json, and refuses any model but a valid Transformer-XL."""
    if file.stat().st_size > _MAX_CONFIG_BYTES:
        raise UserError(f"{file} is too large to be a model's config. {HOW_TO_RESTORE}")
    stated = read_json_object(file, fix=HOW_TO_RESTORE)
    for name, value in _REQUIRED_VALUES.items():
        if stated.get(name, value) != value:
            raise UserError(
                f"{file} has {name}={stated[name]!s:.80}. Only {name}={value} can be imported."
            )

    renamed = {new: stated[old] for old, new in _OLDER_NAMES.items() if old in stated}
    fields = {**_MODEL_DEFAULTS, **_CONTEXT_DEFAULTS, **_OTHER_DEFAULTS, **renamed, **stated}
    try:
        tied_projections = _tied_projections(fields)
        model = _model_config(fields, tied_projections)
        if len(tied_projections) != len(model.cluster_sizes):
            raise ValueError("tie_projs must have one item more than cutoffs")
        return HuggingFaceConfig(model, _context_config(fields), tied_projections)
    except (TypeError, ValueError, UserError) as error:
        cause = f"{error!s:.300}".rstrip(".")
        raise UserError(f"{file} describes no valid model: {cause}. {HOW_TO_RESTORE}") from None


def _tied_projections(fields: dict[str, Any]) -> list[bool]:
    default = [False] + [fields["proj_share_all_but_first"]] * len(fields["cutoffs"])
    return [bool(value) for value in fields.get("tie_projs") or default]


def _model_config(fields: dict[str, Any], tied_projections: list[bool]) -> ModelConfig:
    return ModelConfig(
        **{name: fields[name] for name in _MODEL_DEFAULTS},
        tie_weight=fields["tie_word_embeddings"],
        proj_share_all_but_first=all(tied_projections[1:]),
        cutoffs=(0, *fields["cutoffs"], fields["vocab_size"]),
    )


def _context_config(fields: dict[str, Any]) -> ContextConfig:
    context = ContextConfig(
        tgt_len=fields["tgt_len"],
        mem_len=fields["mem_len"],
        same_length=fields["same_length"],
        clamp_len=max(-1, fields["clamp_len"]),
    )
    if context.same_length and context.mem_len > 0:
        # Their window of mem_len tokens includes the query itself. Ours lies before the query.
        return dataclasses.replace(context, mem_len=context.mem_len - 1)
    return context
