"""Writes a model as ONNX graphs, and checks them against TensorFlow on a text."""

from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints import onnx_folder
from ..console import log
from ..errors import UserError
from ..inference.onnx_runtime import OnnxRuntime
from ..inference.runner import Layout, whole_distribution
from ..inference.text_model import TextModel
from .onnx_graphs import write_graphs

_TEXTS, _TOKENS = 16, 64
_MOST_IN_FLOAT32, _MOST_IN_INT8 = 0.01, 0.02  # Of a token's log-probability; of the perplexity.


def export(model: TextModel, folder: Path, *, int8: bool) -> None:
    """`folder` is a draft that has model.json and the vocabulary. `model` runs on TensorFlow."""
    runtime: Any = model.runtime
    config, context = runtime.config, model.stepping
    write_graphs(config, runtime.model.weights.whole, folder, int8=int8)
    clamp_len = context.clamp_len if context.clamp_len > 0 else context.mem_len
    facts = {
        "weights": "int8" if int8 else "float32",
        "start_ids": model.opening.tolist(),
        **{id: getattr(model.vocabulary, id) for id in ("eos_id", "unk_id", "document_end_id")},
        "slots": context.mem_len,
        "farthest": min(context.mem_len, clamp_len),
    }
    onnx_folder.describe(folder, config, facts)

    ids, ours = _sample(model)
    runner = OnnxRuntime(folder, config).runner(Layout(_TEXTS, context))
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


def _sample(model: TextModel) -> tuple[np.ndarray, np.ndarray]:
    """Texts and their losses. A model's own suit it, and need no corpus."""
    runner = model.runtime.runner(Layout(_TEXTS, model.stepping, longest=_TOKENS))
    ids, losses, random = [np.full(_TEXTS, model.opening[-1])], [], np.random.default_rng(0)
    for _ in range(_TOKENS):
        log_probs = whole_distribution(runner.step(ids[-1]), model.runtime.config)
        sums = np.exp(log_probs).cumsum(1, np.float64)
        ids.append(np.argmax(sums >= random.random((_TEXTS, 1)) * sums[:, -1:], 1))
        losses.append(-log_probs[np.arange(_TEXTS), ids[-1]])
    return np.stack(ids, 1), np.stack(losses, 1)
