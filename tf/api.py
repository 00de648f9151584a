"""The Python API. TensorFlow is imported when the first model that needs it is loaded."""

import contextlib
import os
import signal
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .config.command_settings import RunSettings
from .config.inference_options import GenerateConfig, ScoreConfig
from .config.model_options import DeviceConfig
from .config.resolve import resolve
from .exp_utils import MISSED_TARGET
from .inference import generation, scoring
from .inference.loading import load_text_model
from .inference.text_model import Prefix, TextModel
from .nn.execution import Execution, choose_execution
from .system import startup
from .system.console import start_logging
from .system.errors import UserError, explain
from .system.text_files import MAX_SCORED_LENGTH

Texts = str | Iterable[str]  # Several texts give a list of results.


class Model:
    """A trained model, from `load`. Calls share no memory, and threads take turns."""

    def __init__(self, model: TextModel) -> None:
        self._model, self._lock = model, threading.Lock()

    def score(self, text: Texts, *, context: Texts = "", **options: Any) -> Any:
        """The `Score` of a text, or of each of several, after a line end and with its own.

        `context` comes first on that line and is not scored: one string for all, or one for each.
        The options are `end_of_line=True`, `per_word=False` and `batch_size=None`.
        """
        one = isinstance(context, str)
        return self._score(text, _text(context, "context") if one else context, options)

    def hidden_states(self, text: Texts, *, batch_size: int | None = None) -> Any:
        """The last layer's output for a text, or for each of several, as float32 [tokens, d_model].

        Row i is the state after token i of `Score.per_token`, so the last has seen the whole text.
        """
        texts, config = _listed(text, "text"), ScoreConfig(batch_size=batch_size)
        with self._lock:
            states = scoring.hidden_states(self._model, texts, config)
        return states[0] if isinstance(text, str) else states

    def next_tokens(self, prompt: str = "", k: int = 10) -> list[tuple[str, float]]:
        """The `k` likeliest tokens after `prompt`, best first, each with its log-probability."""
        return self._prompted(prompt).next_tokens(k)

    def generate(self, prompt: str = "", **options: Any) -> str:
        """A continuation, spaced so that `prompt + continuation` is the whole text.

        The options are `max_tokens=100`, `temperature=1.0` (0 is greedy), `top_k=0`, `top_p=1.0`,
        `seed`, `stop`, `stop_at_line_end`, `no_repeat_ngram` and `allow_unknown`.
        """
        return self._prompted(prompt).generate(**options)

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """As `generate`, but yields the text piece by piece, as soon as each is certain."""
        return self._prompted(prompt).stream(**options)

    def reader(self, text: str = "") -> "Reader":
        """A `Reader` that has read `text`."""
        return Reader(self, Prefix(self._model, _text(text, "text"), lasting=True))

    def _prompted(self, prompt: str) -> "Reader":
        (prefix := Prefix(self._model)).add_prompt(_text(prompt, "prompt"))
        return Reader(self, prefix)

    def _score(self, text: Texts, context: Texts | Prefix, options: Mapping[str, Any]) -> Any:
        texts, shared = _listed(text, "text"), isinstance(context, str | Prefix)
        contexts: list[Any] = [context] * len(texts) if shared else _listed(context, "context")
        if len(contexts) != len(texts):
            raise UserError(
                f"There are {len(texts)} texts and {len(contexts)} contexts. Give one context for"
                " each text, or one string for all."
            )
        _require_known(options, ("end_of_line", "per_word", "batch_size"))
        config, group = ScoreConfig(per_token=True, **options), map(scoring.Text, texts, contexts)
        with self._lock:
            scores = next(scoring.score_groups(self._model, [list(group)], config))
        return scores[0] if isinstance(text, str) else scores


class Reader:
    """A growing text, from `Model.reader`. It keeps the model's memory, so that each part of the
    text is read once. Its methods are `Model`'s, with that text as the context or the prompt."""

    def __init__(self, model: Model, prefix: Prefix) -> None:
        self._owner, self._prefix = model, prefix
        self._taken: list[str] = []  # Pieces of a stream. They are cut into tokens as one text.

    def read(self, text: str) -> None:
        """Adds `text` to the end, as it is: no space or line end is put before or after it."""
        self._so_far().extend(_text(text, "text"))

    def score(self, text: Texts, **options: Any) -> Any:
        """Scores what might come next, and adds none of it."""
        return self._owner._score(text, self._so_far(), options)

    def next_tokens(self, k: int = 10) -> list[tuple[str, float]]:
        if not isinstance(k, int | np.integer) or k < 1:
            raise UserError(f"k must be a whole number of at least 1, not {k!r:.40}.")
        with self._owner._lock:
            return generation.next_tokens(self._owner._model, self._so_far(), k)

    def generate(self, **options: Any) -> str:
        """Continues the text, and adds the continuation to it."""
        return "".join(self.stream(**options))

    def stream(self, *, stop: Texts | None = None, **options: Any) -> Iterator[str]:
        """As `generate`, piece by piece. Each piece is added as you take it."""
        _require_known(options, GenerateConfig.flags())
        config = GenerateConfig(**options, stop=() if stop is None else (*_listed(stop, "stop"),))
        return self._taking(generation.generate(self._owner._model, [self._so_far()], config))

    def _taking(self, pieces: Iterator[tuple[generation.Sample, str]]) -> Iterator[str]:
        while True:
            with self._owner._lock:  # For one token, so that the caller may use the model too.
                sample, piece = next(pieces, (None, ""))
            if sample is None:
                return
            if piece:
                if self._prefix.lasting:
                    self._taken.append(piece)
                yield piece

    def _so_far(self) -> Prefix:
        if self._taken:
            self._prefix.extend("".join(self._taken))
            self._taken.clear()
        return self._prefix


def load(
    path: str | os.PathLike[str],
    *,
    mem_len: int | None = None,
    hide_empty: bool = False,
    data_dir: str | os.PathLike[str] | None = None,
    amp: bool | str = False,
) -> Model:
    """Loads a model folder, a checkpoint or an ONNX export. Bad input raises `UserError`.

    `mem_len` replaces the model's own memory length, and `hide_empty` masks the memory of zeros
    that a text starts on. `data_dir` is the corpus, for a checkpoint without a vocabulary. `amp`
    computes in 16 bits: True, or the type's name, "bfloat16" or "float16".
    """
    flags: dict[str, Any] = {"model_dir": _path(path, "path"), "hide_empty": hide_empty}
    flags |= {"amp": True, "amp_dtype": amp} if isinstance(amp, str) else {"amp": amp}
    flags |= {} if mem_len is None else {"mem_len": mem_len}
    flags |= {} if data_dir is None else {"data_dir": _path(data_dir, "data_dir")}
    with _as_user_errors():
        return Model(load_text_model(flags, _start_as_library))


def train(
    data: str | os.PathLike[str] | None, model_dir: str | os.PathLike[str], **flags: Any
) -> Model:
    """Does what `transformer-xl train --data_dir=DATA --model_dir=MODEL_DIR` does, and loads it.

    `flags` are the command's, as in `preset="wt2_small", cutoffs=[2000, 10000]`; None leaves one
    out. So `train(None, model_dir)` resumes. Bad input and a failed run raise `UserError`.
    """
    for name, path in {"data": "" if data is None else data, "model_dir": model_dir}.items():
        if not isinstance(path, str | os.PathLike):
            raise UserError(f"`{name}` must be a path, not a {type(path).__name__}.")
    if "data_dir" in flags:
        raise UserError("Give the corpus as the first argument, not as `data_dir`.")
    from . import main  # Not at the top, because main.py imports this package when it is run.

    flags |= {"data_dir": data, "model_dir": model_dir}
    start_logging()
    startup.start_tensorflow(as_library=True)
    with _as_user_errors():
        settings = resolve(RunSettings, {n: v for n, v in flags.items() if v is not None})
        status = main.train(settings)
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt  # The run is saved, and the caller's program is to stop too.
    if status:
        cause = "missed its target" if status == MISSED_TARGET else f"ended with status {status}"
        raise UserError(f"The run {cause}; see its log. What it saved is in {model_dir}.")
    return load(settings.model_dir, data_dir=settings.given.get("data_dir"))


@contextlib.contextmanager
def _as_user_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        raise UserError(explain(error)) from None


def _start_as_library(device: DeviceConfig) -> Execution:
    startup.start_tensorflow(as_library=True)
    return choose_execution(device, inference_only=True)


def _path(value: Any, name: str) -> str:
    with contextlib.suppress(TypeError, RuntimeError):
        if "\0" not in (text := os.fsdecode(value)):
            return text and str(Path(text).expanduser())
    raise UserError(f"{name} must be the path of a folder or a file, not {value!r:.40}.")


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{name} must be a string, not {value!r:.40} ({type(value).__name__}).")
    if len(value) > MAX_SCORED_LENGTH:
        raise UserError(
            f"{name} has {len(value):,} characters, and the limit is {MAX_SCORED_LENGTH:,}."
            " Give it to a `Model.reader()` in parts."
        )
    return value


def _listed(value: Any, name: str) -> list[str]:
    if isinstance(value, str | bytes | bytearray | Mapping) or not np.iterable(value):
        return [_text(value, name)]
    return [_text(item, f"{name}[{i}]") for i, item in enumerate(value)]


def _require_known(options: Mapping[str, Any], known: Collection[str]) -> None:
    for name in options.keys() - known:
        raise UserError(f"There is no option {name}. The options are {', '.join(known)}.")
