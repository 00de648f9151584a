"""New folders of a model: the mean of checkpoints, a model for other people, and the exports."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..checkpoints import bundle, onnx_folder
from ..checkpoints.description import Description, differences, places_of
from ..checkpoints.model_folder import NEWEST, ModelFolder
from ..checkpoints.saved_checkpoint import BEST_LOSS_KEY, BEST_STEP_KEY, SavedCheckpoint
from ..compat.model_formats import SAVED_MODEL_FORMAT
from ..config.corpus_options import DATASETS
from ..exp_utils import perplexity
from ..inference.onnx_backend import OnnxBackend
from ..inference.runner import RunnerConfig, whole_distribution
from ..inference.tensorflow_backend import TensorFlowBackend
from ..inference.text_model import TextModel
from ..model import TransformerXL
from ..nn.execution import Execution
from ..nn.initialization import WeightSource
from ..nn.weight_specs import WeightSpec, cluster_names, count_parameters
from ..nn.weights import Weights
from ..system.console import log
from ..system.errors import UserError
from ..system.files import write_json, write_text
from ..vocabulary import Vocabulary
from .saved_model import StatelessModel

_TEXTS, _TOKENS = 16, 64
_MOST_IN_FLOAT32, _MOST_IN_INT8 = 0.01, 0.02  # Of a token's log-probability; of the perplexity.
_UNITS = {"word": "words", "char": "characters", "byte": "bytes", "bpe": "subwords"}
_SCORE = "After {:,} updates, its loss on held-out text was {:.4f} nats a token: perplexity {:.2f}."
_NO_SCORE = "No score is recorded: `transformer-xl eval --model_dir=. --input=FILE` measures one."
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
    source: WeightSource
    step: int = 0

    def describe(self, path: Path) -> None:
        ModelFolder(path).describe(self.description)
        if self.vocabulary:
            self.vocabulary.save(path)

    def write(self, draft: Path, numbers: Mapping[str, Any] = {}) -> None:
        """Plain files, since archives and uploads lose links."""
        self.describe(draft)
        with tf.device("CPU"):
            weights = {"": Weights(self.description.model, self.source)}
        bundle.write(draft / NEWEST, weights, {"global_step": np.int64(self.step), **numbers})
        write_text(draft / "checkpoint", f'model_checkpoint_path: "{NEWEST}"\n')

    def load(self, hide_empty: bool = False) -> tuple[TransformerXL, TextModel]:
        assert self.vocabulary
        model = TransformerXL(self.description.model, self.source, Execution())
        context = self.description.context
        return model, TextModel(TensorFlowBackend(model), self.vocabulary, context, hide_empty)


def average(every: Sequence[SavedCheckpoint], output: Path) -> NewModel:
    first, *others = every
    for other in others:
        names = differences(first.description.model, vars(other.description.model))
        if len({saved.description.vocabulary for saved in (first, other)} - {None}) > 1:
            names.append("vocabulary")
        if names:
            raise UserError(
                f"{first.checkpoint.prefix} and {other.checkpoint.prefix} differ in"
                f" {', '.join(names)}. Only checkpoints of one model can be averaged."
            )

    def mean(name: str, spec: WeightSpec) -> np.ndarray:
        values = (saved.checkpoint.source()(name, spec) for saved in every)
        return sum(values, np.zeros(spec.shape)) / len(every)

    places = places_of(first.description.inputs(first.folder), output)
    description = dataclasses.replace(first.description, places=places, fitted={})
    step = max(saved.checkpoint.step for saved in every)
    return NewModel(description, first.vocabulary(), mean, step)


def for_others(saved: SavedCheckpoint, vocabulary: Vocabulary | None, **fields: Any) -> NewModel:
    """The model with no path of this machine, and with its ids in an order that shows no text.

    NVIDIA's order puts words of equal count as they first occur, which spells out rare passages.
    Within a cluster of the softmax any order gives the same scores. `fields` change model.json.
    """
    own, source = saved.description, saved.checkpoint.source()
    config, rows = own.model, {}  # For each variable with a row for each word, its new order.
    if vocabulary and _may_show_text(vocabulary, own):
        if config.ngram_rows:
            raise UserError(
                f"The order of the ids in {saved.folder} may spell out passages of a text, and its"
                " hashed tables forbid another. Train with --ngram_rows=0, or a new vocabulary."
            )
        keys = [hashlib.sha256(token.encode()).digest() for token in vocabulary.tokens]
        spans = list(pairwise(config.cluster_edges))
        order = np.hstack([sorted(range(*span), key=keys.__getitem__) for span in spans])
        for names, (start, end) in zip(cluster_names(config), spans, strict=True):
            rows[names.softmax_bias] = within = order[start:end] - start
            for table in (names.embedding_matrix, names.softmax_matrix):
                rows[table] = within if config.div_val > 1 else order
        tokens = [vocabulary.tokens[i] for i in order]
        vocabulary = dataclasses.replace(vocabulary, tokens=tokens, renumbered=True)
    fields["vocabulary"] = vocabulary.fingerprint if vocabulary else own.vocabulary
    description, step = dataclasses.replace(own.without_paths(), **fields), saved.checkpoint.step
    public = vocabulary and dataclasses.replace(vocabulary, public_order=True)
    return NewModel(description, public, lambda n, spec: source(n, spec)[rows.get(n, ...)], step)


def _may_show_text(vocabulary: Vocabulary, own: Description) -> bool:
    """A release recorded only its data set, under whose name a user's prose may have been read."""
    dataset = DATASETS.get(own.corpus.get("settings", {}).get("dataset"))
    is_standard = dataset and dataset != DATASETS["custom"] and dataset.style == vocabulary.style
    was_imported = own.vocabulary and not own.training
    is_public = vocabulary.public_order or is_standard or was_imported
    return vocabulary.kind in ("word", "char") and not is_public


def share(new: NewModel, saved: SavedCheckpoint, draft: Path) -> None:
    rows = (row["data"] for row in ModelFolder(saved.folder).history() if row["step"] == new.step)
    loss = next((row["valid_loss"] for row in rows if "valid_loss" in row), None)
    if saved.checkpoint.number(BEST_STEP_KEY, None) == new.step:
        loss = saved.checkpoint.number(BEST_LOSS_KEY, None)
    score, model, best = _NO_SCORE, new.description.model, {}
    if isinstance(loss, float) and math.isfinite(loss):
        best = {BEST_STEP_KEY: np.int64(new.step), BEST_LOSS_KEY: np.float64(loss)}
        score = _SCORE.format(new.step, loss, perplexity(loss))
    new.write(draft, best)
    unit = _UNITS[new.vocabulary.kind] if new.vocabulary else "tokens, which `--data_dir` must give"
    facts = {"count": count_parameters(model), "tokens": f"{model.vocab_size:,} {unit}"}
    text = _README.format(model=model, score=score, version=Description.written_by, **facts)
    write_text(draft / "README.md", text)


def as_saved_model(model: TransformerXL, text: TextModel, folder: Path) -> None:
    graph = StatelessModel(model, text.context, text.hide_empty)
    graph.save(folder)
    text.vocabulary.save(folder / "assets")
    facts = _special_ids(text) | {"memory_shape": graph.memory_shape, "context": vars(text.context)}
    # Programs for version 1 serve every model without the mark, whose id no tokenizer.json has.
    version = 1 if text.vocabulary.document_end_id is None else SAVED_MODEL_FORMAT.version
    facts |= {"format_version": version, "hide_empty": text.hide_empty}
    write_json(folder / "assets" / "export.json", facts)


def as_onnx(model: TransformerXL, text: TextModel, folder: Path, *, int8: bool) -> None:
    from .onnx_graphs import write_graphs

    write_graphs(model.config, model.weights.to_numpy, folder, int8=int8)
    slots, clamp_len = text.stepping.mem_len, text.stepping.clamp_len
    facts = {"slots": slots, "farthest": min(slots, clamp_len) if clamp_len > 0 else slots}
    onnx_folder.describe(folder, model.config, facts | _special_ids(text), int8=int8)

    ids, ours = _sample(text)
    runner = OnnxBackend(folder, model.config).runner(RunnerConfig(_TEXTS, text.stepping))
    theirs = runner.read(ids[:, :-1], ids[:, 1:]).losses
    worst, change = np.abs(theirs - ours).max(), np.expm1(theirs.mean() - ours.mean())
    found = (
        f"On {ours.size:,} tokens that the model wrote, the perplexity is"
        f" {np.exp(ours.mean()):.3f} with TensorFlow and {np.exp(theirs.mean()):.3f} with ONNX"
        f" ({change:+.2%}). A token's log-probability differs by at most {worst:.1g}"
    )
    if not (abs(change) <= _MOST_IN_INT8 if int8 else worst <= _MOST_IN_FLOAT32):
        fix = "Leave --int8 out." if int8 else "Try another version of onnxruntime."
        raise UserError(f"{found}. That is too much, so nothing was written. {fix}")
    log.info("%s", found)


def _special_ids(text: TextModel) -> dict[str, Any]:
    names = ("eos_id", "unk_id", "document_end_id", "lines_are_documents")
    return {"start_ids": text.opening.tolist()} | {n: getattr(text.vocabulary, n) for n in names}


def _sample(model: TextModel) -> tuple[np.ndarray, np.ndarray]:
    """Texts and their losses. A model's own suit it, and need no corpus."""
    runner = model.backend.runner(RunnerConfig(_TEXTS, model.stepping, max_length=_TOKENS))
    ids, losses, random = [np.full(_TEXTS, model.opening[-1])], [], np.random.default_rng(0)
    for _ in range(_TOKENS):
        log_probs = whole_distribution(runner.decode(ids[-1]), model.backend.config)
        sums = np.exp(log_probs).cumsum(1, np.float64)
        ids.append(np.argmax(sums >= random.random((_TEXTS, 1)) * sums[:, -1:], 1))
        losses.append(-log_probs[np.arange(_TEXTS), ids[-1]])
    return np.stack(ids, 1), np.stack(losses, 1)
