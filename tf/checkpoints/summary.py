"""What a model is, how it was trained and how good it is, in words."""

import math
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .. import runtime
from ..config.model import ModelConfig
from ..config.outputs import ModelPaths
from ..config.run import RunSettings
from ..errors import printable
from ..exp_utils import perplexity
from ..nn.specs import count_parameters
from . import onnx_folder
from .description import Description
from .folder import ModelFolder, candidates

if TYPE_CHECKING:
    from .loading import SavedCheckpoint

_WIDTH, _INDENT = 100, 17
Facts = Iterator[tuple[str, str]]


def summarize(paths: ModelPaths) -> str:
    return "\n".join(
        textwrap.fill(
            printable(text),
            _WIDTH,
            initial_indent=f"{name}:".ljust(_INDENT),
            subsequent_indent=" " * _INDENT,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for name, text in _facts(paths)
    )


def _facts(paths: ModelPaths) -> Facts:
    folder = ModelFolder(paths.source)
    if onnx_folder.is_onnx(folder.path) and (described := folder.description()):
        yield "Export", onnx_folder.verify(folder.path, described.model)
        yield from _model(described, folder)
        return
    candidates(paths.source)
    runtime.start_tensorflow()
    from .loading import open_checkpoint

    saved = open_checkpoint(paths.source, lambda saved: saved, paths.which)
    yield "Checkpoint", str(saved.checkpoint.prefix)
    yield from _model(saved.description, folder := ModelFolder(saved.folder))
    if folder.checkpoints():
        saved = open_checkpoint(folder.path, lambda saved: saved, "newest")
    yield from _training(saved)


def _model(description: Description, folder: ModelFolder) -> Facts:
    model, vocabulary = description.model, folder.vocabulary()
    yield "Parameters", f"{count_parameters(model):,}"
    yield "Architecture", _as_flags(ModelConfig.among(vars(model)))
    kind = f"of kind {vocabulary.kind}" if vocabulary else "which the folder does not list"
    clusters = f"; cutoffs {', '.join(map(str, model.cutoffs[1:-1]))}" if model.cutoffs[2:] else ""
    yield "Vocabulary", f"{model.vocab_size:,} tokens, {kind}{clusters}"
    if folder.description():
        yield "Context", _as_flags(vars(description.context))
        yield "Written by", f"transformer-xl {description.written_by}"


def _training(saved: "SavedCheckpoint") -> Facts:
    from .loading import BEST_LOSS_KEY, BEST_STEP_KEY

    description, checkpoint = saved.description, saved.checkpoint
    flags, inputs = description.training, description.inputs(saved.folder)
    tokens = description.corpus.get("train_tokens")
    size = f", {tokens:,} training tokens" if tokens else ""
    yield "Corpus", inputs.get("data_dir", "its place is not recorded") + size
    if "warm_start_path" in inputs:
        yield "Started from", inputs["warm_start_path"]
    planned = f" of {flags['train_steps']:,}" if "train_steps" in flags else ""
    read = math.prod(checkpoint.number(f"run/{n}", 0) for n in ("position", "streams", "tgt_len"))
    passes = f", {read / tokens:.2f} passes" if read and tokens else ""
    yield "Updates", f"{checkpoint.step:,}{planned}{passes}"
    known, always = RunSettings.flags(), ("optimizer", "learning_rate", "train_batch_size", "seed")
    shown = {n: v for n, v in flags.items() if n in always or v != known[n].default}
    if recipe := {n: v for n, v in shown.items() if not known[n].path and n != "cutoffs"}:
        yield "Recipe", f"{_as_flags(recipe)}, and otherwise the defaults"
    step, loss = checkpoint.number(BEST_STEP_KEY, 0), checkpoint.number(BEST_LOSS_KEY, math.inf)
    best = f"loss {loss:.4f}, perplexity {perplexity(loss):.2f}, after {step:,} updates"
    yield "Best validation", best if math.isfinite(loss) else "none; `eval` measures one"


def _as_flags(values: Mapping[str, Any]) -> str:
    def flags(name: str, value: Any) -> list[str]:
        if isinstance(value, bool):
            return [f"--{name}" if value else f"--no{name}"]
        if not isinstance(value, tuple):
            value = [value]
        elif not RunSettings.flags()[name].repeated:
            value = [",".join(map(str, value))]
        return [f"--{name}={shlex.quote(str(item))}" for item in value]

    return " ".join(flag for pair in values.items() for flag in flags(*pair))
