"""A model for other people, from `share` and `export`: it shows no path, and no passage of text."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints.folder import NEWEST, ModelFolder
from ..checkpoints.loading import BEST_LOSS_KEY, BEST_STEP_KEY, SavedCheckpoint
from ..config.convert import ExportConfig
from ..config.inference import TextModelConfig
from ..console import log
from ..exp_utils import perplexity
from ..files import write_text
from ..inference.loading import vocabulary_of
from ..inference.text_model import TextModel
from ..inference.tf_runner import TensorFlowRuntime
from ..model import TransformerXL
from ..nn.specs import cluster_names, count_parameters
from ..runtime import Execution
from ..training.curves import read_history
from ..vocabulary import Vocabulary
from . import onnx_export, saved_model
from .folders import NewModel

Fit = Callable[
    [TextModel, dict[str, float]], dict[str, float]
]  # The cache's values, given the old.
_README = """\
# A Transformer-XL language model

It has {count:,} parameters in {model.n_layer} layers of width {model.d_model}, and {tokens}.
{score}

Use it with the package `transformer-xl`, {version} or newer, from this folder:

    transformer-xl generate --model_dir=. --prompt="Once"
    transformer-xl score --model_dir=. --input=FILE
    transformer-xl train --warm_start_path=. --data_dir=TEXT --model_dir=NEW

In Python, `transformer_xl.load(".")` gives a model with `generate` and `score`.
"""
_UNITS = {"word": "words", "char": "characters", "byte": "bytes", "bpe": "subwords"}


def share(saved: SavedCheckpoint, draft: Path, data_dir: str, fit: Fit) -> None:
    """One checkpoint in plain files, since archives and uploads lose links, and a README."""
    described, vocabulary = saved.description, saved.vocabulary()
    if vocabulary or data_dir:
        vocabulary = vocabulary_of(ModelFolder(saved.folder), described, data_dir)
        loaded = TensorFlowRuntime(saved.model(Execution(frozen=True)))
        fitted = fit(TextModel(loaded, vocabulary, described.context), described.fitted)
        saved = SavedCheckpoint(saved.checkpoint, dataclasses.replace(described, fitted=fitted))
    new, loss = _for_others(saved, vocabulary), _validation_loss(saved)
    best = {BEST_STEP_KEY: np.int64(new.step), BEST_LOSS_KEY: np.float64(loss)}
    prefix = new.write(draft, best if math.isfinite(loss) else None)
    for file in draft.glob(f"{prefix.name}.*"):
        file.replace(draft / file.name.replace(prefix.name, NEWEST))
    write_text(draft / "checkpoint", f'model_checkpoint_path: "{NEWEST}"\n')

    model = new.description.model
    unit = _UNITS[new.vocabulary.kind] if new.vocabulary else "tokens, which `--data_dir` must give"
    score = "No score is recorded: `transformer-xl eval --model_dir=. --input=FILE` measures one."
    if math.isfinite(loss):
        score = (
            f"After {new.step:,} updates, its loss on text held out of training was {loss:.4f} nats"
            f" a token, a perplexity of {perplexity(loss):.2f}."
        )
    facts = {"count": count_parameters(model), "tokens": f"{model.vocab_size:,} {unit}"}
    text = _README.format(model=model, score=score, version=new.description.written_by, **facts)
    write_text(draft / "README.md", text)
    log.info("Took the weights of %s", saved.checkpoint.prefix)


def export(
    saved: SavedCheckpoint,
    draft: Path,
    config: ExportConfig,
    reading: TextModelConfig,
    context: Mapping[str, Any],
) -> None:
    """`context` holds the settings that are to differ from the model's own."""
    vocabulary = vocabulary_of(ModelFolder(saved.folder), saved.description, reading.data_dir)
    new = _for_others(saved, vocabulary)
    chosen = dataclasses.replace(new.description.context, **context)
    loaded = TensorFlowRuntime(TransformerXL(new.description.model, new.source, Execution()))
    model = TextModel(loaded, new.vocabulary or vocabulary, chosen, reading.hide_empty)
    if config.format == "saved_model":
        saved_model.export(loaded.model, model, draft)
        return
    new._replace(description=dataclasses.replace(new.description, context=chosen)).describe(draft)
    onnx_export.export(model, draft, int8=config.int8)


def _validation_loss(saved: SavedCheckpoint) -> float:
    """Of this very checkpoint, or infinity."""
    checkpoint, step = saved.checkpoint, saved.checkpoint.step
    if checkpoint.number(BEST_STEP_KEY, None) == step:
        return float(checkpoint.number(BEST_LOSS_KEY, math.inf))
    rows = (row.get("data") for row in read_history(saved.folder, step) if row["step"] == step)
    losses = (row.get("valid_loss") for row in rows if isinstance(row, dict))
    return next((loss for loss in losses if isinstance(loss, float)), math.inf)


def _for_others(saved: SavedCheckpoint, vocabulary: Vocabulary | None) -> NewModel:
    """The model with no path of this machine, and with its ids in an order that shows no text.

    NVIDIA's order puts words of equal count as they first occur, which spells out rare passages.
    Within a cluster of the softmax any order gives the same scores.
    """
    description, source = saved.description.without_paths(), saved.checkpoint.source()
    if vocabulary is None or _has_a_public_order(saved, vocabulary):
        return NewModel(description, vocabulary, source, saved.checkpoint.step)
    config, tokens = description.model, vocabulary.tokens
    keys = [hashlib.sha256(token.encode()).digest() for token in tokens]
    spans = list(pairwise(config.edges))
    order = np.array([old for span in spans for old in sorted(range(*span), key=keys.__getitem__)])
    rows = {}  # For each variable that has a row for each word, where its new rows come from.
    for names, (start, end) in zip(cluster_names(config), spans, strict=True):
        rows[names.softmax_bias] = own = order[start:end] - start
        for table in (names.embedding_table, names.softmax_table):
            rows[table] = own if config.div_val > 1 else order
    vocabulary = dataclasses.replace(
        vocabulary, tokens=[tokens[old] for old in order], public_order=True
    )
    return NewModel(
        dataclasses.replace(description, vocabulary=vocabulary.fingerprint),
        vocabulary,
        lambda name, spec: source(name, spec)[rows.get(name, ...)],
        saved.checkpoint.step,
    )


def _has_a_public_order(saved: SavedCheckpoint, vocabulary: Vocabulary) -> bool:
    """Subwords and bytes never had NVIDIA's order. A model without a recipe was imported."""
    dataset = saved.description.corpus.get("settings", {}).get("dataset", "custom")
    imported = not saved.description.training and saved.description.vocabulary is not None
    in_text_order = vocabulary.kind in ("word", "char") and not vocabulary.public_order
    return not in_text_order or dataset != "custom" or imported
