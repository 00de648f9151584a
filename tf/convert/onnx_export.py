"""Writes a model as ONNX graphs, and checks them against TensorFlow on a text."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..checkpoints import onnx_folder
from ..console import log
from ..errors import UserError
from ..inference.onnx_runtime import OnnxRuntime
from ..inference.runner import Layout

if TYPE_CHECKING:
    from ..inference.text_model import TextModel

_TEXTS, _TOKENS = 8, 128
_MOST_IN_FLOAT32, _MOST_IN_INT8 = 0.01, 0.02  # Of a token's log-probability; of the perplexity.


def export(model: "TextModel", folder: Path, *, int8: bool) -> None:
    """`folder` is a draft that has model.json and the vocabulary. `model` runs on TensorFlow."""
    onnx_folder.require("onnx", "onnxruntime")
    from .onnx_graphs import write_graphs

    config, vocabulary, context = model.runtime.config, model.vocabulary, model.stepping
    write_graphs(config, model.runtime.model.weights.whole, folder, int8=int8)
    clamp_len = context.clamp_len if context.clamp_len > 0 else context.mem_len
    facts = {
        "weights": "int8" if int8 else "float32",
        "start_ids": model.opening.tolist(),
        **{name: getattr(vocabulary, name) for name in ("eos_id", "unk_id", "document_end_id")},
        "slots": context.mem_len,
        "farthest": min(context.mem_len, clamp_len),
    }
    onnx_folder.describe(folder, config, facts)
    _compare(model, OnnxRuntime(folder, config), int8)


def _compare(model: "TextModel", exported: OnnxRuntime, int8: bool) -> None:
    ids, losses = _sample(model)
    runner = exported.runner(Layout(_TEXTS, model.stepping))
    theirs = runner.read(ids[:, :-1], ids[:, 1:]).losses[:, -_TOKENS:]
    worst, change = np.abs(theirs - losses).max(), np.expm1(theirs.mean() - losses.mean())
    found = (
        f"On {losses.size:,} tokens that the model wrote, the perplexity is"
        f" {np.exp(losses.mean()):.3f} with TensorFlow and {np.exp(theirs.mean()):.3f} with ONNX"
        f" ({change:+.2%}). A token's log-probability differs by at most {worst:.1g}"
    )
    if not (abs(change) <= _MOST_IN_INT8 if int8 else worst <= _MOST_IN_FLOAT32):
        fix = "Leave --int8 out." if int8 else "Try another version of onnxruntime."
        raise UserError(f"{found}. That is too much, so nothing was written. {fix}")
    log.info("%s", found)


def _sample(model: "TextModel") -> tuple[np.ndarray, np.ndarray]:
    """Texts, and their losses after the opening. A model's own suit it, and need no corpus."""
    runner, edges = model.runtime.runner(Layout(_TEXTS, model.stepping)), model.runtime.config.edges
    random, opened = np.random.default_rng(0), len(model.opening)
    ids = np.tile(np.pad(model.opening, (0, _TOKENS)), (_TEXTS, 1))
    losses = np.zeros(ids.shape)

    def draw(log_probs: np.ndarray) -> tuple[int, float]:
        word = int(np.argmax(log_probs + random.gumbel(size=len(log_probs))))
        return word, -log_probs[word]

    runner.prefill(ids[:, : opened - 1])
    for place in range(opened, ids.shape[1]):
        cluster = runner.step(ids[:, place - 1])
        for text, head in enumerate(cluster(0)):
            word, loss = draw(head)
            if (tail := word - edges[1] + 1) > 0:
                word, within = draw(cluster(tail)[text])
                word, loss = edges[tail] + word, loss + within
            ids[text, place], losses[text, place] = word, loss
    return ids, losses[:, opened:]
