"""The two exports. Each describes itself for programs that lack this package."""

from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints import onnx_folder
from ..console import log
from ..errors import UserError
from ..files import write_json
from ..inference.onnx_runtime import OnnxRuntime
from ..inference.runner import Layout, whole_distribution
from ..inference.text_model import TextModel
from ..migrate import VERSIONS
from ..model import TransformerXL
from .saved_model import Stateless

_TEXTS, _TOKENS = 16, 64
_MOST_IN_FLOAT32, _MOST_IN_INT8 = 0.01, 0.02  # Of a token's log-probability; of the perplexity.


def as_saved_model(model: TransformerXL, text: TextModel, folder: Path) -> None:
    graph = Stateless(model, text.context, text.hide_empty)
    graph.save(folder)
    text.vocabulary.save(folder / "assets")
    facts = _special_ids(text) | {"memory_shape": graph.memory_shape, "context": vars(text.context)}
    # Programs for version 1 serve every model without the mark, whose id no tokenizer.json has.
    version = 1 if text.vocabulary.document_end_id is None else VERSIONS["export"]
    facts |= {"format_version": version, "hide_empty": text.hide_empty}
    write_json(folder / "assets" / "export.json", facts)


def as_onnx(model: TransformerXL, text: TextModel, folder: Path, *, int8: bool) -> None:
    from .onnx_graphs import write_graphs

    write_graphs(model.config, model.weights.whole, folder, int8=int8)
    slots, clamp_len = text.stepping.mem_len, text.stepping.clamp_len
    facts = {"slots": slots, "farthest": min(slots, clamp_len) if clamp_len > 0 else slots}
    onnx_folder.describe(folder, model.config, facts | _special_ids(text), int8=int8)

    ids, ours = _sample(text)
    runner = OnnxRuntime(folder, model.config).runner(Layout(_TEXTS, text.stepping))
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
    runner = model.runtime.runner(Layout(_TEXTS, model.stepping, longest=_TOKENS))
    ids, losses, random = [np.full(_TEXTS, model.opening[-1])], [], np.random.default_rng(0)
    for _ in range(_TOKENS):
        log_probs = whole_distribution(runner.step(ids[-1]), model.runtime.config)
        sums = np.exp(log_probs).cumsum(1, np.float64)
        ids.append(np.argmax(sums >= random.random((_TEXTS, 1)) * sums[:, -1:], 1))
        losses.append(-log_probs[np.arange(_TEXTS), ids[-1]])
    return np.stack(ids, 1), np.stack(losses, 1)
