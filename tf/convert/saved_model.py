"""A SavedModel that keeps no state: the caller passes each text's memory in and gets it back.

The layers need fixed shapes, so the graph loops over the rows, and over padded segments of a row.
A row's memory is each layer's keys and values, [n_layer, 2, N, M, H], oldest first.
"""

import dataclasses
import errno
import os
from pathlib import Path
from typing import Any

import tensorflow as tf

from ..config.model import ContextConfig
from ..files import write_json
from ..inference.text_model import TextModel
from ..model import Attended, Layer, TransformerXL, distances, is_visible, position_table
from ..nn.adaptive import PADDING


def export(model: TextModel, folder: Path) -> None:
    runtime: Any = model.runtime
    graph = _Stateless(runtime.model, model.context, model.hide_empty)
    ids, labels = (tf.TensorSpec((None, None), tf.int32, name) for name in ("ids", "labels"))
    memory = tf.TensorSpec((None, *graph.memory_shape), tf.float32, "memory")
    seen = tf.TensorSpec((None,), tf.int32, "seen")
    score = _traced(graph.score, ids, labels, memory, seen)
    signatures = {"score": score, "serving_default": score}
    signatures["next_token"] = _traced(graph.next_token, ids, memory, seen)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        tf.saved_model.save(graph.root, str(folder), signatures, options)
    except tf.errors.ResourceExhaustedError:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from None

    model.vocabulary.save(folder / "assets")
    facts = {
        "format_version": 1,
        "start_ids": model.opening.tolist(),
        "eos_id": model.vocabulary.eos_id,
        "unk_id": model.vocabulary.unk_id,
        "memory_shape": graph.memory_shape,
        "hide_empty": model.hide_empty,
        "context": vars(model.context),
    }
    if (mark := model.vocabulary.document_end_id) is not None:  # No tokenizer.json has this id.
        facts |= {"format_version": 2, "document_end_id": mark}
        facts["lines_are_documents"] = model.vocabulary.lines_are_documents
    write_json(folder / "assets" / "export.json", facts)


def _traced(function: Any, *inputs: tf.TensorSpec) -> Any:
    """With the XLA kernels as plain operations, so that a server needs no compiler."""
    tf.config.run_functions_eagerly(True)
    try:
        return tf.function(function, autograph=False).get_concrete_function(*inputs)
    finally:
        tf.config.run_functions_eagerly(False)


@dataclasses.dataclass
class _Given:
    """An export's past: the caller's keys and values for one text, [2, N, M, H]."""

    both: tf.Tensor
    positions: tf.Tensor
    visible: tf.Tensor
    streams = 1

    def extend(self, layer: Layer, keys: tf.Tensor, values: tf.Tensor) -> Attended:
        self.both = tf.concat([self.both, tf.stack([keys[:, 0], values[:, 0]])], 2)
        keys, values = tf.unstack(self.both[:, :, None])
        return Attended(keys, values, self.positions, self.visible)


class _Stateless:
    def __init__(self, model: TransformerXL, context: ContextConfig, hide_empty: bool) -> None:
        self._model, self._context, self._hide_empty = model, context, hide_empty
        config = model.config
        self.memory_shape = (config.n_layer, 2, config.n_head, context.mem_len, config.d_head)
        table = position_table(context.mem_len + context.tgt_len, config.d_model, context.clamp_len)
        layers, self.root = model.weights.layers(), tf.Module()
        self._positions = [tf.Variable(Layer(config, w).positions(table)) for w in layers]
        self.root.weights = [*model.weights.parts, *self._positions]

    def score(
        self, ids: tf.Tensor, labels: tf.Tensor, memory: tf.Tensor, seen: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        tf.debugging.assert_equal(tf.shape(labels), tf.shape(ids), "labels must be shaped as ids")
        self._check_range(labels, "labels")
        hidden, memory, seen = self._read_rows(ids, memory, seen)
        hidden = tf.reshape(hidden, [-1, self._model.config.d_model])
        losses = self._model.softmax.losses(hidden, tf.where(ids == PADDING, PADDING, labels))
        return {"log_probs": 0 - losses, "memory": memory, "seen": seen}

    def next_token(
        self, ids: tf.Tensor, memory: tf.Tensor, seen: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        tf.debugging.assert_positive(_length(ids), "each row of ids needs a token")
        hidden, memory, seen = self._read_rows(ids, memory, seen)
        last = tf.gather(hidden, _length(ids) - 1, batch_dims=1)
        return {"log_probs": self._model.softmax.log_probs(last), "memory": memory, "seen": seen}

    def _check_range(self, ids: tf.Tensor, name: str) -> None:
        size = self._model.config.vocab_size
        inside = tf.reduce_all((ids >= PADDING) & (ids < size))
        tf.debugging.Assert(inside, [f"{name} must be below {size}, or {PADDING} for padding"])

    def _read_rows(self, ids: tf.Tensor, memory: tf.Tensor, seen: tf.Tensor) -> list[tf.Tensor]:
        self._check_range(ids, "ids")
        tokens = tf.sequence_mask(_length(ids), tf.shape(ids)[1])
        tf.debugging.assert_equal(ids != PADDING, tokens, "padding must come at the end of a row")

        def read(row: list[tf.Tensor]) -> list[tf.Tensor]:
            return tf.cond(
                _length(row[0]) == 1,
                lambda: self._read_row(1, *row),
                lambda: self._read_row(self._context.tgt_len, *row),
            )

        hidden = tf.TensorSpec((None, self._model.config.d_model))
        results = [hidden, tf.TensorSpec(self.memory_shape), tf.TensorSpec((), tf.int32)]
        return tf.map_fn(read, [ids, memory, seen], fn_output_signature=results)

    def _read_row(
        self, step: int, ids: tf.Tensor, memory: tf.Tensor, seen: tf.Tensor
    ) -> list[tf.Tensor]:
        length, width = _length(ids), self._model.config.d_model
        padded = tf.pad(tf.maximum(ids, 0), [[0, step]])

        def body(i: tf.Tensor, states: tf.TensorArray, memory: tf.Tensor) -> list[tf.Tensor]:
            first = i * step
            segment = tf.reshape(padded[first : first + step], [1, step])
            count = tf.minimum(step, length - first)
            hidden, memory = self._read_segment(segment, count, memory, seen + first)
            return [i + 1, states.write(i, hidden), memory]

        states = tf.TensorArray(tf.float32, tf.size(padded) // step, element_shape=(step, width))
        _, states, memory = tf.while_loop(
            lambda i, *_: i * step < length, body, [0, states, memory]
        )
        return [tf.reshape(states.stack(), [-1, width])[: tf.size(ids)], memory, seen + length]

    def _read_segment(
        self, ids: tf.Tensor, count: tf.Tensor, memory: tf.Tensor, seen: tf.Tensor
    ) -> list[tf.Tensor]:
        """Reads `ids` [1, T], of which the first `count` go into the memory."""
        config, mem_len, length = self._model.config, self._context.mem_len, ids.shape[1]
        hidden_zeros = tf.cast(seen, tf.int64) if self._hide_empty else None
        visible = is_visible(distances(mem_len, length), self._context, hidden_zeros)
        hidden, kept = self._model.embedding(ids), []
        for i, w in enumerate(self._model.weights.layers()):
            positions = self._positions[i][:, self._context.tgt_len - length :]
            past = _Given(memory[i], positions, visible)
            hidden = Layer(config, w)(hidden, past)
            kept.append(past.both[:, :, count : count + mem_len])
        return [hidden, tf.ensure_shape(tf.stack(kept), self.memory_shape)]


def _length(ids: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(ids != PADDING, tf.int32), -1)
