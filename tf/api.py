"""The Python API: `train`, `load`, and the `Model` that they return.

It calls the same functions as the commands do. TensorFlow is imported when a model first needs it.
"""

import contextlib
import copy
import dataclasses
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .config.command_settings import EvalSettings, RunSettings
from .config.inference_options import GenerateConfig, ScoreConfig, override_context
from .config.model_options import ContextConfig, DeviceConfig
from .config.resolve import read_given, resolve
from .data.saved_documents import save_documents
from .inference import api_arguments as arguments
from .inference import generation
from .inference.api_evaluation import evaluate_model
from .inference.evaluation import Evaluation
from .inference.inspection import Inspector
from .inference.loading import model_folder, open_text_model
from .inference.scored_texts import Text
from .inference.scoring import Score, score_groups
from .inference.text_model import Prefix, TextModel
from .inference.training_history import Curve, training_curves
from .nn.execution import Execution, choose_execution
from .system import exit_status, startup
from .system.console import start_logging
from .system.errors import UserError, explain
from .tokenization.token_ids import text_as_ids

# For a model that was trained on token ids, a text is a sequence of ids.
TextOrIds = str | Sequence[int] | np.ndarray
Texts = TextOrIds | Iterable[TextOrIds]  # Several texts give a list of results.
PathLike = str | os.PathLike[str]

_SCORE_OPTIONS = ("end_of_line", "per_word", "entropy", "batch_size")


def train(data: PathLike | Iterable[Any] | None, model_dir: PathLike, **flags: Any) -> "Model":
    """Does what `transformer-xl train --data_dir=DATA --model_dir=MODEL_DIR` does, and loads it.

    `data` is a path, or an iterable of documents that are all strings or all sequences of token
    ids. Documents are read once and saved in `model_dir`, so the run needs them no more.

    `flags` are the command's, as in `preset="wt2_small", cutoffs=[2000, 10000]`; None leaves one
    out. So `train(None, model_dir)` resumes. Bad input and a failed run raise `UserError`.
    """
    from . import main  # Not at the top, because main.py imports this package when it is run.

    if not isinstance(model_dir, str | os.PathLike):
        raise UserError(f"`model_dir` must be a path, not a {type(model_dir).__name__}.")
    if "data_dir" in flags:
        raise UserError("Give the corpus as the first argument, not as `data_dir`.")
    # The flags are checked first, because an iterable may be readable only once.
    given = read_given(RunSettings, arguments.without_none(model_dir=model_dir, **flags))
    start_logging()
    startup.start_tensorflow(as_library=True)
    with _as_user_errors():
        if isinstance(data, str | os.PathLike):
            given["data_dir"] = data
        elif data is not None:
            given["data_dir"] = save_documents(data, Path(given["model_dir"]))
        settings = resolve(RunSettings, given)
        status = main.train(settings)
    _require_success(status, settings.model_dir)
    return load(settings.model_dir, data_dir=settings.given.get("data_dir"))


def load(
    path: PathLike,
    *,
    mem_len: int | None = None,
    tgt_len: int | None = None,
    same_length: bool | None = None,
    clamp_len: int | None = None,
    hide_empty: bool = False,
    data_dir: PathLike | None = None,
    amp: bool | str = False,
) -> "Model":
    """Loads a model folder, a checkpoint or an ONNX export. Bad input raises `UserError`.

    `mem_len`, `tgt_len`, `same_length` and `clamp_len` replace the model's own. `hide_empty` masks
    the memory of zeros that a text starts on. `data_dir` is the corpus, for a checkpoint without a
    vocabulary or a corpus that has moved. `amp` computes in 16 bits: it is True, "bfloat16" or
    "float16".
    """
    paths = {"model_dir": arguments.checked_path(path, "path")}
    if data_dir is not None:
        paths["data_dir"] = arguments.checked_path(data_dir, "data_dir")
    context_flags = arguments.without_none(
        mem_len=mem_len, tgt_len=tgt_len, same_length=same_length, clamp_len=clamp_len
    )
    device_flags = {"amp": True, "amp_dtype": amp} if isinstance(amp, str) else {"amp": amp}
    flags = {**paths, **context_flags, **device_flags, "hide_empty": hide_empty}

    with _as_user_errors():
        text_model, description = open_text_model(flags, _start_as_library)
        folder = model_folder(Path(paths["model_dir"]))
        origin = _Origin(
            description.context,
            context_flags,
            {name: str(Path(path).absolute()) for name, path in paths.items() if path},
            description.corpus_record(folder.path),
            training_curves(folder.history()),
        )
    return Model(text_model, origin)


@dataclasses.dataclass(frozen=True)
class _Origin:
    """What `load` was given, and what the model's folder held at that time."""

    context: ContextConfig  # The model's own.
    context_flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    paths: Mapping[str, str] = dataclasses.field(default_factory=dict)
    corpus_record: Mapping[str, Any] | None = None
    curves: dict[str, Curve] = dataclasses.field(default_factory=lambda: training_curves([]))


class Model:
    """A trained model, from `load` or `train`.

    No call remembers the text of another. Threads may share a model, and then take turns.

    A model that was trained on token ids takes a list of ids wherever others take a string. It
    generates lists of ids, and its tokens are integers.
    """

    def __init__(self, model: TextModel, origin: _Origin | None = None) -> None:
        self._model = model
        self._origin = origin or _Origin(model.context)
        self._texts = arguments.TextArguments(model.vocabulary)
        self._inspector = Inspector(model)
        self._lock = threading.RLock()  # `evaluate` may read documents that this model generates.

    # Scoring and evaluating.

    def score(self, text: Texts, *, context: Texts = "", **options: Any) -> Any:
        """Returns the `Score` of a text, or a list of them for several texts.

        A text is scored as a line: after a line end, and with its own. `context` comes first on
        that line and is not scored. It is one string for all texts, or one for each. The options
        are `end_of_line=True`, `per_word=False`, `entropy=False` and `batch_size=None`.
        """
        texts, is_single = self._texts.one_or_several(text, "text")
        contexts, is_common = self._texts.one_or_several(context, "context")
        if is_common:
            contexts *= len(texts)
        elif self._texts.are_ids and not contexts:  # This is one context, without any ids.
            contexts = [""] * len(texts)
        if len(contexts) != len(texts):
            raise UserError(
                f"There are {len(texts)} texts and {len(contexts)} contexts. Give one context for"
                " each text, or one string for all."
            )
        scores = self._score(list(map(self._texts.to_score, texts, contexts)), options)
        return scores[0] if is_single else scores

    def evaluate(
        self,
        text: Any = None,
        *,
        split: str | None = None,
        mem_len: int | None = None,
        tgt_len: int | None = None,
        same_length: bool | None = None,
        clamp_len: int | None = None,
        cache: bool = False,
        batch_size: int | None = None,
    ) -> Evaluation:
        """Returns the loss on a text or a split, as `transformer-xl eval --json` prints it.

        `text` is a string, an iterable of documents as for `train`, or a `pathlib.Path` of a file
        or a folder. Without it, a `split` of the model's corpus is evaluated: "valid" by default,
        or "test" or "train". `cache` adds the continuous cache. The context options apply to this
        call only.
        """
        if text is not None and split is not None:
            raise UserError("`text` and `split` each name a text to evaluate. Give one of them.")
        context_flags = arguments.without_none(
            mem_len=mem_len, tgt_len=tgt_len, same_length=same_length, clamp_len=clamp_len
        )
        origin = self._origin
        context = override_context(origin.context, {**origin.context_flags, **context_flags})
        flags = arguments.without_none(eval_split=split, eval_batch_size=batch_size, cache=cache)
        with _as_user_errors():
            settings = self._evaluation_settings(flags, has_text=text is not None)
            with self._lock:
                return evaluate_model(self._model, text, settings, context)

    @property
    def history(self) -> dict[str, Curve]:
        """The run's curves, as they were when the model was loaded.

        `history["train"]` and `history["valid"]` each hold lists of one length: `step`, `loss`,
        `perplexity`, and whatever else the run logged. They are empty if the folder has no history.
        """
        return copy.deepcopy(self._origin.curves)

    # Looking inside.

    def hidden_states(self, text: Texts, *, layer: int = -1, batch_size: int | None = None) -> Any:
        """Returns a layer's output for a text as float32 [tokens, d_model], or a list for several.

        Row i is the state after token i of `Score.per_token`, so the last has seen the whole text.
        `layer` is 0 for the embedding and 1 for the first layer. Negative ones count from the end.
        """
        texts, is_single = self._texts.one_or_several(text, "text")
        batch_size = ScoreConfig(batch_size=batch_size).batch_size  # This checks it.
        n_layer = self._model.backend.config.n_layer
        if not (arguments.is_whole_number(layer) and -n_layer - 1 <= layer <= n_layer):
            raise UserError(
                f"layer must be from 0, the embedding, to {n_layer}, the last, not {layer!r:.40}."
            )
        depth = int(layer) % (n_layer + 1)
        to_score = list(map(self._texts.to_score, texts))
        with self._lock:
            states = self._inspector.hidden_states(to_score, depth, batch_size)
        return states[0] if is_single else states

    def attention(self, text: TextOrIds, *, context: TextOrIds = "") -> np.ndarray:
        """Returns the attention weights of a text, as float32 [layer, head, query, key].

        Query i is token i of `Score.per_token`, and each query's weights add up to 1. The last keys
        are the same tokens, so `weights[..., -tokens:]` is square. The keys before them are the
        memory, oldest first: the zeros that a text starts on, the start token, and the `context`.
        """
        text = self._texts.one(text, "text")
        context = self._texts.one(context, "context")
        with self._lock:
            return self._inspector.attention(self._texts.to_score(text, context))

    # Generating.

    def next_tokens(self, prompt: TextOrIds = "", k: int | None = 10) -> list[tuple[Any, float]]:
        """Returns the `k` likeliest tokens after `prompt`, each with its log-probability.

        The likeliest comes first. With `k=None`, this is the whole distribution.
        """
        return self._after_prompt(prompt).next_tokens(k)

    def generate(self, prompt: TextOrIds = "", **options: Any) -> Any:
        """Returns a continuation, spaced so that `prompt + continuation` is the whole text.

        The options are `max_tokens=100`, `temperature=1.0` (0 is greedy), `top_k=0`, `top_p=1.0`,
        `seed`, `stop`, `stop_at_line_end`, `no_repeat_ngram` and `allow_unknown`.
        """
        return self._after_prompt(prompt).generate(**options)

    def stream(self, prompt: TextOrIds = "", **options: Any) -> Iterator[Any]:
        """Does what `generate` does, but yields each piece of text as soon as it is certain."""
        return self._after_prompt(prompt).stream(**options)

    def reader(self, text: TextOrIds = "") -> "Reader":
        """Returns a `Reader` that has read `text`."""
        return Reader(self, Prefix(self._model, self._texts.one(text, "text"), keeps_cache=True))

    def _after_prompt(self, prompt: TextOrIds) -> "Reader":
        prefix = Prefix(self._model)
        prefix.add_prompt(self._texts.one(prompt, "prompt"))
        return Reader(self, prefix)

    def _score(self, texts: list[Text], options: Mapping[str, Any]) -> list[Score]:
        arguments.require_known_options(options, _SCORE_OPTIONS)
        config = ScoreConfig(per_token=True, **options)
        with self._lock:
            scores = next(score_groups(self._model, [texts], config))
        if not self._texts.are_ids:
            return scores
        return [
            dataclasses.replace(
                score, per_token=tuple(self._texts.with_own_tokens(score.per_token))
            )
            for score in scores
        ]

    def _evaluation_settings(self, flags: dict[str, Any], *, has_text: bool) -> EvalSettings:
        """Returns the settings that `eval` would have. They say where the model's corpus is."""
        settings = EvalSettings.build(flags, given=flags)
        if has_text and not settings.cache.cache:  # This needs nothing of the model's folder.
            return settings
        flags = {**flags, **self._origin.paths}
        if has_text:
            flags["input"] = "-"  # With any --input, a corpus that is gone is no error.
        settings = resolve(EvalSettings, flags)
        if settings.corpus_record != self._origin.corpus_record:
            raise UserError(
                f"The run in {settings.paths.model_dir} has changed its corpus since this model was"
                " loaded. Load the model again."
            )
        return settings


class Reader:
    """A growing text, from `Model.reader`. It keeps the KV cache, so each part is read only once.

    Its methods are `Model`'s, with the text so far as the context or the prompt.
    """

    def __init__(self, model: Model, prefix: Prefix) -> None:
        self._owner = model
        self._texts = model._texts
        self._prefix = prefix
        self._streamed: list[str] = []  # Generated pieces that are not in the prefix yet.

    def read(self, text: TextOrIds) -> None:
        """Adds `text` to the end, as it is: no space or line end is put before or after it."""
        self._text_so_far().extend(self._texts.one(text, "text"))

    def score(self, text: Texts, **options: Any) -> Any:
        """Scores what might come next, and adds none of it."""
        texts, is_single = self._texts.one_or_several(text, "text")
        prefix = self._text_so_far()
        scores = self._owner._score([self._texts.to_score(text, prefix) for text in texts], options)
        return scores[0] if is_single else scores

    def next_tokens(self, k: int | None = 10) -> list[tuple[Any, float]]:
        """Returns the `k` likeliest next tokens, or all of them, and adds none."""
        if k is not None and not (arguments.is_whole_number(k) and k >= 1):
            raise UserError(f"k must be a whole number of at least 1, or None, not {k!r:.40}.")
        with self._owner._lock:
            likeliest = generation.next_tokens(self._owner._model, self._text_so_far(), k)
        return self._texts.with_own_tokens(likeliest)

    def generate(self, **options: Any) -> Any:
        """Continues the text, and adds the continuation to it."""
        pieces = self.stream(**options)
        return list(pieces) if self._texts.are_ids else "".join(pieces)

    def stream(self, *, stop: Any = None, **options: Any) -> Iterator[Any]:
        """Does what `generate` does, piece by piece. Each piece is added as you take it."""
        arguments.require_known_options(options, GenerateConfig.flags())
        config = GenerateConfig(**options, stop=self._texts.stop_strings(stop))
        samples = generation.generate(self._owner._model, [self._text_so_far()], config)
        pieces = self._under_lock(piece for _, piece in samples)
        if self._texts.are_ids:
            return self._add_as_taken(id for piece in pieces for id in text_as_ids(piece))
        return self._add_as_taken(piece for piece in pieces if piece)

    def _under_lock(self, pieces: Iterator[str]) -> Iterator[str]:
        """Holds the lock only while a piece is made, so that the caller can use the model too."""
        while True:
            with self._owner._lock:
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece

    def _add_as_taken(self, pieces: Iterator[Any]) -> Iterator[Any]:
        for piece in pieces:
            if self._prefix.keeps_cache:  # Otherwise nobody will continue this text.
                self._streamed.append(f" {piece}" if self._texts.are_ids else piece)
            yield piece

    def _text_so_far(self) -> Prefix:
        if self._streamed:  # The pieces are joined first, so that they are tokenized as one text.
            self._prefix.extend("".join(self._streamed))
            self._streamed.clear()
        return self._prefix


def _require_success(status: int, model_dir: Path) -> None:
    """Raises the exception that stands for a run's exit status."""
    if status == exit_status.SUCCESS:
        return
    if status == exit_status.after_signal(signal.SIGINT):
        raise KeyboardInterrupt  # The run is saved, and the caller's program should stop too.
    outcome = f"ended with status {status}"
    if status == exit_status.MISSED_TARGET:
        outcome = "missed its target"
    raise UserError(f"The run {outcome}; see its log. What it saved is in {model_dir}.")


@contextlib.contextmanager
def _as_user_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        raise UserError(explain(error)) from None


def _start_as_library(device: DeviceConfig) -> Execution:
    """Starts TensorFlow without the settings that would affect the rest of the caller's program."""
    startup.start_tensorflow(as_library=True)
    return choose_execution(device, inference_only=True)
