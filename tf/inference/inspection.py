"""The hidden states and the attention weights of texts, with a row for each token that is scored.

The last layer's hidden states come from either backend. All else needs TensorFlow, and is computed
in layer_probes.py.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from ..config.inference_options import ScoreConfig
from ..nn import memory_estimate
from ..system.errors import UserError
from .onnx_backend import OnnxBackend
from .runner import Runner, RunnerConfig, Scorer
from .scored_texts import ScoringTokenizer, Text, TokenizedText
from .text_batches import read_independently
from .text_model import TextModel

if TYPE_CHECKING:
    from .layer_probes import AttentionRecorder, FirstLayersRunner
    from .tensorflow_backend import TensorFlowBackend

_CACHED_RUNNERS = 4
_SMALL_RESULT_BYTES = 2**28  # Below this, asking the system for its free memory is not worth it.


class Inspector:
    """Looks inside one model. It keeps what it has compiled for later calls."""

    def __init__(self, model: TextModel) -> None:
        self._model = model
        self._config = model.backend.config
        self._first_layers_runner = functools.lru_cache(_CACHED_RUNNERS)(self._new_runner)

    def hidden_states(
        self, texts: Sequence[Text], layer: int, batch_size: int | None
    ) -> list[np.ndarray]:
        """Returns [tokens, D] for each text: the output of `layer` once it has read each token.

        Layer 0 is the embedding, and `n_layer` is the last.
        """
        tokenized = self._tokenize(texts)
        result_bytes = 4 * self._config.d_model * sum(text.scored_tokens for text in tokenized)
        # Each batch's states are held twice more while they are collected.
        _require_memory(3 * result_bytes, "Holding these hidden states", "Ask for fewer at a time.")

        def get_runner(config: RunnerConfig) -> Runner:
            if layer == self._config.n_layer:
                return self._model.cached_runner(config)
            runner = self._first_layers_runner(config)
            runner.depth = layer
            return runner

        # A measure gives the state that predicts each token, which is the state after the token
        # before. So any one token is added at the end, and the first state is dropped.
        longer = [text._replace(ids=np.append(text.ids, 0)) for text in tokenized]
        measure = _HiddenStates(self._config.d_model)
        measured = read_independently(self._model, longer, measure, batch_size, get_runner)
        return [states[1:] for states in measured]

    def attention(self, text: Text) -> np.ndarray:
        """Returns [n_layer, n_head, tokens, memory + tokens]. See `Model.attention`."""
        [tokenized] = self._tokenize([text])
        context = self._model.context
        ids = np.concatenate([tokenized.prefix.ids, tokenized.ids])

        # These are positions in `ids`. The negative ones are the zeros that a text starts on.
        first_query = len(tokenized.prefix.ids)
        first_key = first_query - context.mem_len
        if not context.same_length:  # A query also sees all that is before it in its segment.
            first_key -= first_query % context.tgt_len

        heads = (self._config.n_layer, self._config.n_head)
        shape = (*heads, len(ids) - first_query, len(ids) - first_key)
        advice = "Give a shorter text, and what comes before it as `context`."
        _require_memory(4 * np.prod(shape, dtype=float), "Holding these attention weights", advice)
        weights = np.zeros(shape, np.float32)
        for number, segment_weights in enumerate(self._attention_recorder.read(ids)):
            start = number * context.tgt_len
            row = start - first_query
            column = start - context.mem_len - first_key
            _paste(weights, segment_weights, row, column)
        return weights

    def _tokenize(self, texts: Sequence[Text]) -> list[TokenizedText]:
        return ScoringTokenizer(self._model, ScoreConfig()).tokenize_independent(texts)

    def _new_runner(self, config: RunnerConfig) -> "FirstLayersRunner":
        backend = self._tensorflow_backend("A layer other than the last")
        from .layer_probes import FirstLayersRunner

        return FirstLayersRunner(backend, config)

    @functools.cached_property
    def _attention_recorder(self) -> "AttentionRecorder":
        backend = self._tensorflow_backend("Attention")
        from .layer_probes import AttentionRecorder

        return AttentionRecorder(backend.model, self._model.context, self._model.hide_empty)

    def _tensorflow_backend(self, what: str) -> "TensorFlowBackend":
        if isinstance(self._model.backend, OnnxBackend):
            raise UserError(
                f"{what} cannot be read from an ONNX export. Load the model folder that it was"
                " exported from."
            )
        return cast("TensorFlowBackend", self._model.backend)


class _HiddenStates:
    """The `Measure` that gives the hidden state from which each label is predicted."""

    needs_outputs = False

    def __init__(self, d_model: int) -> None:
        self.dtype = np.dtype((np.float32, (d_model,)))

    def __call__(self, scorer: Scorer, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return scorer.read(ids, hidden=True).hidden


def _require_memory(needed: float, job: str, advice: str) -> None:
    if needed > _SMALL_RESULT_BYTES:
        memory_estimate.require_memory(needed, job, advice)


def _paste(target: np.ndarray, block: np.ndarray, row: int, column: int) -> None:
    """Copies `block` to [..., row, column] of `target`, without the part that falls outside."""
    block = block[..., max(0, -row) :, max(0, -column) :]
    window = target[..., max(0, row) :, max(0, column) :]
    rows = min(block.shape[-2], window.shape[-2])
    columns = min(block.shape[-1], window.shape[-1])
    window[..., :rows, :columns] = block[..., :rows, :columns]
