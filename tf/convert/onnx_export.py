"""Writes the folder of `export --format=onnx`, and checks that its graphs compute the model.

There are two checks, so that the rounding of an 8-bit model cannot hide a wrong graph:

1. The float32 graphs must give each token the log-probability that TensorFlow gives it.
2. With --int8, the 8-bit graphs must give nearly the perplexity of the float32 graphs.
"""

import gc
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..checkpoints import onnx_folder
from ..inference.onnx_backend import OnnxBackend
from ..inference.runner import RunnerConfig, whole_distribution
from ..inference.text_model import TextModel
from ..model import TransformerXL
from ..system.console import log
from ..system.errors import UserError
from .new_model import NewModel
from .onnx_graphs import write_graphs
from .standalone_files import write_standalone_files
from .text_rules import special_ids

_SAMPLE_COUNT = 16
_SAMPLE_LENGTH = 64
_MAX_LOG_PROB_ERROR = 0.01  # Of any token, in float32.
_MAX_PERPLEXITY_CHANGE = 0.02  # As a fraction, from float32 to 8 bits.


class _Samples(NamedTuple):
    ids: np.ndarray  # [texts, length + 1]
    losses: np.ndarray  # [texts, length]: TensorFlow's loss of each id but the first


def export_onnx(model: NewModel, folder: Path, *, int8: bool) -> None:
    """Writes the graphs, the metadata, and the files with which the folder runs by itself."""
    network = model.build()
    text_model = model.text_model(network)
    samples = _draw_samples(text_model)

    def write_and_score(graph_folder: Path, *, int8: bool) -> np.ndarray:
        _write_graph_folder(network, text_model, graph_folder, int8=int8)
        losses = _onnx_losses(graph_folder, text_model, samples.ids)
        # Windows cannot move or delete the weights until ONNX Runtime's sessions have been freed.
        gc.collect()
        return losses

    if int8:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            float32_losses = write_and_score(Path(scratch), int8=False)
        _check_float32(samples.losses, float32_losses)
        _check_int8(float32_losses, write_and_score(folder, int8=True))
    else:
        _check_float32(samples.losses, write_and_score(folder, int8=False))

    model.save_metadata(folder)
    write_standalone_files(model, text_model, folder, int8=int8)


def _write_graph_folder(
    network: TransformerXL, text_model: TextModel, folder: Path, *, int8: bool
) -> None:
    write_graphs(network.config, network.weights.to_numpy, folder, int8=int8)
    context = text_model.decoding_context
    farthest = context.mem_len
    if context.clamp_len > 0:
        farthest = min(farthest, context.clamp_len)
    facts = {
        "slots": context.mem_len,
        "farthest": farthest,
        "segment_length": context.tgt_len,
        **special_ids(text_model),
    }
    onnx_folder.describe(folder, network.config, facts, int8=int8)


def _draw_samples(model: TextModel) -> _Samples:
    """Lets TensorFlow write some texts. These are typical input, and need no corpus."""
    config = RunnerConfig(_SAMPLE_COUNT, model.decoding_context, max_length=_SAMPLE_LENGTH)
    runner = model.backend.runner(config)
    random = np.random.default_rng(0)
    ids = np.full((_SAMPLE_COUNT, _SAMPLE_LENGTH + 1), model.document_start_ids[-1], np.int32)
    losses = np.zeros((_SAMPLE_COUNT, _SAMPLE_LENGTH), np.float32)
    for position in range(_SAMPLE_LENGTH):
        log_probs = whole_distribution(runner.decode(ids[:, position]), model.backend.config)
        cumulative = np.exp(log_probs).cumsum(axis=1, dtype=np.float64)
        thresholds = random.random((_SAMPLE_COUNT, 1)) * cumulative[:, -1:]
        drawn = np.argmax(cumulative >= thresholds, axis=1)
        ids[:, position + 1] = drawn
        losses[:, position] = -log_probs[np.arange(_SAMPLE_COUNT), drawn]
    return _Samples(ids, losses)


def _onnx_losses(folder: Path, model: TextModel, ids: np.ndarray) -> np.ndarray:
    backend = OnnxBackend(folder, model.backend.config)
    runner = backend.runner(RunnerConfig(len(ids), model.decoding_context))
    return runner.read(ids[:, :-1], ids[:, 1:]).losses


def _check_float32(tensorflow_losses: np.ndarray, onnx_losses: np.ndarray) -> None:
    error = np.abs(onnx_losses - tensorflow_losses).max()
    finding = (
        f"On {onnx_losses.size:,} sampled tokens, the log-probabilities of the ONNX graphs in"
        f" float32 differ from TensorFlow's by up to {error:.1g}."
    )
    if not error <= _MAX_LOG_PROB_ERROR:  # This is also true of NaN.
        raise UserError(
            f"{finding} The limit is {_MAX_LOG_PROB_ERROR}, so nothing was written. If you have"
            " changed model.py, make the same change in convert/onnx_graphs.py. Otherwise this is"
            " a bug in transformer-xl, and --format=saved_model avoids it."
        )
    log.info("%s", finding)


def _check_int8(float32_losses: np.ndarray, int8_losses: np.ndarray) -> None:
    float32_perplexity = np.exp(float32_losses.mean())
    int8_perplexity = np.exp(int8_losses.mean())
    change = int8_perplexity / float32_perplexity - 1
    finding = (
        f"The perplexity of the sampled tokens is {float32_perplexity:.3f} in float32 and"
        f" {int8_perplexity:.3f} in 8 bits ({change:+.2%})."
    )
    if not abs(change) <= _MAX_PERPLEXITY_CHANGE:
        raise UserError(
            f"{finding} The limit is {_MAX_PERPLEXITY_CHANGE:.0%}, so nothing was written."
            " Leave --int8 out."
        )
    log.info("%s", finding)
