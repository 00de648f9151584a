"""New model folders: the mean of checkpoints, and a model for other people."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..checkpoints import bundle, ownership
from ..checkpoints.description import Description, differences, places_of
from ..checkpoints.folder import NEWEST, ModelFolder
from ..checkpoints.loading import BEST_LOSS_KEY, BEST_STEP_KEY, SavedCheckpoint
from ..errors import UserError
from ..exp_utils import perplexity
from ..files import write_text
from ..inference.text_model import TextModel
from ..inference.tf_runner import TensorFlowRuntime
from ..model import TransformerXL
from ..nn.specs import Spec, cluster_names, count_parameters
from ..nn.weights import Source, Weights
from ..runtime import Execution
from ..vocabulary import Vocabulary

_UNITS = {"word": "words", "char": "characters", "byte": "bytes", "bpe": "subwords"}
_README = """\
# A Transformer-XL language model

It has {count:,} parameters, {model.n_layer} layers of width {model.d_model}, and {tokens}.
{score}

Use it with the package `transformer-xl`, {version} or newer, from this folder:

    transformer-xl generate --model_dir=. --prompt="Once"
    transformer-xl score --model_dir=. --input=FILE
    transformer-xl train --warm_start_path=. --data_dir=TEXT --model_dir=NEW

In Python, `transformer_xl.load(".")` gives a model with `generate` and `score`.
"""


class NewModel(NamedTuple):
    description: Description
    vocabulary: Vocabulary | None
    source: Source
    step: int = 0

    def describe(self, path: Path) -> None:
        ModelFolder(path).describe(self.description)
        if self.vocabulary:
            self.vocabulary.save(path)

    def write_weights(self, prefix: Path, numbers: Mapping[str, Any] = {}) -> None:
        with tf.device("CPU"):
            weights = Weights(self.description.model, self.source)
        bundle.write(prefix, {"": weights}, {"global_step": np.int64(self.step), **numbers})

    def write(self, path: Path) -> Path:
        self.describe(path)
        return ModelFolder(path).add(self.step, self.write_weights)

    def load(self, hide_empty: bool = False) -> tuple[TransformerXL, TextModel]:
        assert self.vocabulary
        model = TransformerXL(self.description.model, self.source, Execution())
        context = self.description.context
        return model, TextModel(TensorFlowRuntime(model), self.vocabulary, context, hide_empty)


def average(prefixes: Sequence[Path], output: Path) -> Path:
    first, *others = every = [SavedCheckpoint.open(prefix) for prefix in prefixes]
    for other in others:
        names = differences(first.description.model, vars(other.description.model))
        if len({saved.description.vocabulary for saved in (first, other)} - {None}) > 1:
            names.append("vocabulary")
        if names:
            raise UserError(
                f"{first.checkpoint.prefix} and {other.checkpoint.prefix} differ in"
                f" {', '.join(names)}. Only checkpoints of one model can be averaged."
            )

    def mean(name: str, spec: Spec) -> np.ndarray:
        values = (saved.checkpoint.source()(name, spec) for saved in every)
        return sum(values, np.zeros(spec.shape)) / len(every)

    places = places_of(first.description.inputs(first.folder), output)
    description = dataclasses.replace(first.description, places=places, fitted={})
    step, folder = max(saved.checkpoint.step for saved in every), ModelFolder(output)
    with folder.locked():
        if folder.checkpoints():
            raise UserError(f"{output} already holds a model. Choose another --output.")
        ownership.require_own(output, "--output")
        return NewModel(description, first.vocabulary(), mean, step).write(output)


def for_others(saved: SavedCheckpoint, vocabulary: Vocabulary | None, **fields: Any) -> NewModel:
    """The model with no path of this machine, and with its ids in an order that shows no text.

    NVIDIA's order puts words of equal count as they first occur, which spells out rare passages.
    Within a cluster of the softmax any order gives the same scores. `fields` change model.json.
    """
    own, source = saved.description, saved.checkpoint.source()
    config, rows = own.model, {}  # For each variable with a row for each word, its new order.
    is_standard = own.corpus.get("settings", {}).get("dataset", "custom") != "custom"
    was_imported = own.vocabulary and not own.training
    if vocabulary and vocabulary.kind in ("word", "char"):
        tokens = vocabulary.tokens
        if not (vocabulary.public_order or is_standard or was_imported):
            if config.ngram_rows:
                raise UserError(
                    f"{saved.folder} has its ids from --vocabulary, in an order that may spell out"
                    " passages, and its hashed tables forbid another. Train with --ngram_rows=0,"
                    " or give --vocabulary a folder that `share` wrote."
                )
            keys, spans = [_hash(token) for token in tokens], list(pairwise(config.edges))
            order = np.hstack([sorted(range(*span), key=keys.__getitem__) for span in spans])
            for names, (start, end) in zip(cluster_names(config), spans, strict=True):
                rows[names.softmax_bias] = within = order[start:end] - start
                for table in (names.embedding_table, names.softmax_table):
                    rows[table] = within if config.div_val > 1 else order
            tokens = [tokens[old] for old in order]
        vocabulary = dataclasses.replace(vocabulary, tokens=tokens, public_order=True)
    fields["vocabulary"] = vocabulary.fingerprint if vocabulary else own.vocabulary
    return NewModel(
        dataclasses.replace(own.without_paths(), **fields),
        vocabulary,
        lambda name, spec: source(name, spec)[rows.get(name, ...)],
        saved.checkpoint.step,
    )


def share(new: NewModel, saved: SavedCheckpoint, draft: Path) -> None:
    """Plain files, since archives and uploads lose links, and a README."""
    loss, model, best = _validation_loss(saved), new.description.model, {}
    score = "No score is recorded: `transformer-xl eval --model_dir=. --input=FILE` measures one."
    if math.isfinite(loss):
        best = {BEST_STEP_KEY: np.int64(new.step), BEST_LOSS_KEY: np.float64(loss)}
        score = (
            f"After {new.step:,} updates, its loss on text held out of training was {loss:.4f} nats"
            f" a token, a perplexity of {perplexity(loss):.2f}."
        )
    new.describe(draft)
    new.write_weights(draft / NEWEST, best)
    write_text(draft / "checkpoint", f'model_checkpoint_path: "{NEWEST}"\n')
    unit = _UNITS[new.vocabulary.kind] if new.vocabulary else "tokens, which `--data_dir` must give"
    facts = {"count": count_parameters(model), "tokens": f"{model.vocab_size:,} {unit}"}
    text = _README.format(model=model, score=score, version=Description.written_by, **facts)
    write_text(draft / "README.md", text)


def _validation_loss(saved: SavedCheckpoint) -> float:
    """Of this very checkpoint, or infinity."""
    checkpoint, step = saved.checkpoint, saved.checkpoint.step
    if checkpoint.number(BEST_STEP_KEY, None) == step:
        return float(checkpoint.number(BEST_LOSS_KEY, math.inf))
    rows = ModelFolder(saved.folder).history()
    losses = (row["data"].get("valid_loss") for row in rows if row["step"] == step)
    return next((loss for loss in losses if isinstance(loss, float)), math.inf)


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
