"""The Python API. TensorFlow is imported when the first model that needs it is loaded."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, overload

import numpy as np

from . import runtime
from .config.device import DeviceConfig
from .config.inference import GenerateConfig, SamplingConfig, ScoreConfig, TextModelConfig
from .config.outputs import ModelPaths
from .errors import UserError, explain
from .inference import generation, scoring
from .inference.loading import load_text_model
from .inference.scoring import Score
from .inference.text_model import Prefix, TextModel
from .text.files import MAX_SCORED_LENGTH


class Model:
    """A trained model, from `load`. Calls share no memory, and threads take turns."""

    def __init__(self, model: TextModel) -> None:
        self._model = model
        self._lock = threading.Lock()

    @overload
    def score(self, text: str, **options: Any) -> Score: ...
    @overload
    def score(self, text: Iterable[str], **options: Any) -> list[Score]: ...
    def score(  # type: ignore[misc]
        self,
        text: str | Iterable[str],
        *,
        context: str | Iterable[str] = "",
        end_of_line: bool = ScoreConfig.end_of_line,
        per_word: bool = ScoreConfig.per_word,
        batch_size: int | None = None,
    ) -> Score | list[Score]:
        """Scores a text, or each of several, as a line: after a line end, and with its own.

        `context` comes first on that line and is not scored. It is one string, which is read once
        for all the texts, or one for each text.
        """
        texts, contexts = _listed(text, "text"), _listed(context, "context")
        if isinstance(context, str):
            contexts *= len(texts)
        if len(contexts) != len(texts):
            raise UserError(
                f"There are {len(texts)} texts and {len(contexts)} contexts. Give one context for"
                " each text, or one string for all."
            )
        options = {"end_of_line": end_of_line, "per_word": per_word, "batch_size": batch_size}
        scores = self._score(texts, contexts, options)
        return scores[0] if isinstance(text, str) else scores

    @overload
    def hidden_states(self, text: str, *, batch_size: int | None = ...) -> np.ndarray: ...  # type: ignore[overload-overlap]
    @overload
    def hidden_states(
        self, text: Iterable[str], *, batch_size: int | None = ...
    ) -> list[np.ndarray]: ...
    def hidden_states(
        self, text: str | Iterable[str], *, batch_size: int | None = None
    ) -> np.ndarray | list[np.ndarray]:
        """The last layer's output for a text, or for each of several, as float32 [tokens, d_model].

        Row i is the state after token i of `Score.per_token`, so the last has seen the whole text.
        """
        texts, config = _listed(text, "text"), ScoreConfig(batch_size=batch_size)
        with self._lock:
            states = scoring.hidden_states(self._model, texts, config)
        return states[0] if isinstance(text, str) else states

    def next_tokens(self, prompt: str = "", k: int = 10) -> list[tuple[str, float]]:
        """The `k` likeliest tokens after `prompt`, best first, each with its log-probability."""
        return self._next_tokens(self._prompt(prompt), k)

    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = GenerateConfig.max_tokens,
        temperature: float = SamplingConfig.temperature,
        top_k: int = SamplingConfig.top_k,
        top_p: float = SamplingConfig.top_p,
        seed: int | None = None,
        stop_at_line_end: bool = False,
        stop: str | Iterable[str] | None = None,
        no_repeat_ngram: int = GenerateConfig.no_repeat_ngram,
    ) -> str:
        """A continuation, spaced so that `prompt + continuation` is the whole text.

        `temperature` applies first (0 is greedy), then `top_k` (0 keeps all), then `top_p`.
        """
        pieces = self.stream(
            prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop_at_line_end=stop_at_line_end,
            stop=stop,
            no_repeat_ngram=no_repeat_ngram,
        )
        return "".join(pieces)

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """As `generate`, but yields the text piece by piece, as soon as each is certain."""
        return self._stream(self._prompt(prompt), options)

    def reader(self, text: str = "") -> "Reader":
        """A `Reader` that has read `text`."""
        reader = Reader(self)
        reader.read(text)
        return reader

    def _prompt(self, prompt: str) -> Prefix:
        return generation.add_prompt(Prefix(self._model), _text(prompt, "prompt"))

    def _score(
        self, texts: list[str], contexts: Iterable[str | Prefix], options: Mapping[str, Any]
    ) -> list[Score]:
        _require_known(options, "end_of_line", "per_word", "batch_size")
        config = ScoreConfig(per_token=True, **options)
        with self._lock:
            group = list(map(scoring.Text, texts, contexts))
            return next(scoring.score_groups(self._model, [group], config))

    def _next_tokens(self, prefix: Prefix, k: int) -> list[tuple[str, float]]:
        if not isinstance(k, int | np.integer) or k < 1:
            raise UserError(f"k must be a whole number of at least 1, not {k!r:.40}.")
        with self._lock:
            return generation.next_tokens(self._model, prefix, k)

    def _stream(self, prefix: Prefix, options: Mapping[str, Any]) -> Iterator[str]:
        """Not itself a generator, so that a bad option is refused by the call that gave it."""
        cuts = [field.name for field in dataclasses.fields(SamplingConfig)]
        others = ["max_tokens", "seed", "stop_at_line_end", "stop", "no_repeat_ngram"]
        _require_known(options, *cuts, *others)
        sampling = SamplingConfig(**{name: options[name] for name in cuts if name in options})
        given = {name: options[name] for name in others if name in options}
        given["stop"] = () if given.get("stop") is None else tuple(_listed(given["stop"], "stop"))
        [([sample], steps)] = generation.generate_groups(
            self._model, [prefix], GenerateConfig(**given), sampling
        )

        def pieces() -> Iterator[str]:
            while True:
                with self._lock:  # For one token, so that the caller may use the model meanwhile.
                    step = next(steps, None)
                if step is None:
                    return
                if step[sample]:
                    yield step[sample]

        return pieces()


class Reader:
    """A growing text, from `Model.reader`. It keeps the model's memory, so that each part of the
    text is read once. Its methods are `Model`'s, with that text as the context or the prompt."""

    def __init__(self, model: Model) -> None:
        self._model, self._prefix = model, Prefix(model._model, lasting=True)
        self._taken: list[str] = []  # Pieces of a stream. They are cut into tokens as one text.

    def read(self, text: str) -> None:
        """Adds `text` to the end, as it is: no space or line end is put before or after it."""
        prefix = self._so_far()
        with self._model._lock:
            prefix.extend(_text(text, "text"))

    @overload
    def score(self, text: str, **options: Any) -> Score: ...
    @overload
    def score(self, text: Iterable[str], **options: Any) -> list[Score]: ...
    def score(self, text: str | Iterable[str], **options: Any) -> Score | list[Score]:
        """Scores what might come next, and adds none of it."""
        texts = _listed(text, "text")
        scores = self._model._score(texts, [self._so_far()] * len(texts), options)
        return scores[0] if isinstance(text, str) else scores

    def next_tokens(self, k: int = 10) -> list[tuple[str, float]]:
        return self._model._next_tokens(self._so_far(), k)

    def generate(self, **options: Any) -> str:
        """Continues the text, and adds the continuation to it."""
        return "".join(self.stream(**options))

    def stream(self, **options: Any) -> Iterator[str]:
        """As `generate`, piece by piece. Each piece is added as you take it."""
        return self._remembered(self._model._stream(self._so_far(), options))

    def _remembered(self, pieces: Iterator[str]) -> Iterator[str]:
        for piece in pieces:
            self._taken.append(piece)
            yield piece

    def _so_far(self) -> Prefix:
        with self._model._lock:
            if self._taken:
                self._prefix.extend("".join(self._taken))
                self._taken.clear()
        return self._prefix


def load(
    path: str | os.PathLike[str],
    *,
    mem_len: int | None = None,
    hide_empty: bool = TextModelConfig.hide_empty,
    data_dir: str | os.PathLike[str] | None = None,
    amp: bool | str = False,
) -> Model:
    """Loads a model folder, a checkpoint or an ONNX export. Bad input raises `UserError`.

    `mem_len` replaces the model's own memory length, and `hide_empty` masks the memory of zeros
    that a text starts on. `data_dir` is the corpus, for a checkpoint without a vocabulary. `amp`
    computes in 16 bits: True, or the type's name, "bfloat16" or "float16".
    """
    paths = ModelPaths(_path(path, "path"))
    config = TextModelConfig(hide_empty, "" if data_dir is None else _path(data_dir, "data_dir"))
    device = (
        DeviceConfig(amp=True, amp_dtype=amp) if isinstance(amp, str) else DeviceConfig(amp=amp)
    )
    context = {} if mem_len is None else {"mem_len": mem_len}
    try:
        return Model(load_text_model(paths, config, context, device, _start_as_library))
    except (OSError, MemoryError) as error:
        raise UserError(explain(error)) from None


def _start_as_library(device: DeviceConfig) -> runtime.Execution:
    runtime.start_tensorflow(as_library=True)
    return runtime.choose_execution(device, frozen=True)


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
    if not isinstance(value, str | bytes | bytearray | Mapping):
        try:
            items = iter(value)
        except TypeError:
            pass
        else:
            return [_text(item, f"{name}[{i}]") for i, item in enumerate(items)]
    return [_text(value, name)]


def _require_known(options: Mapping[str, Any], *known: str) -> None:
    for name in options.keys() - known:
        raise UserError(f"There is no option {name}. The options are {', '.join(known)}.")
