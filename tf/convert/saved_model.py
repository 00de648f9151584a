"""A SavedModel that keeps no state: the caller passes each text's memory in and gets it back.

The layers need fixed shapes, so the graph loops over the rows, and over padded segments of a row.
A row's memory is each layer's keys and values, [n_layer, 2, N, M, H], oldest first. For the hashed
tables, each of the last ids fills one more slot, so that callers have nothing new to pass.
"""

import dataclasses
import errno
import os
from pathlib import Path

import tensorflow as tf

from ..config.model_options import ContextConfig
from ..model import Attended, Layer, TransformerXL, distances, is_visible, position_table
from ..nn.adaptive import PADDING

Outputs = dict[str, tf.Tensor]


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


class Stateless:
    def __init__(self, model: TransformerXL, context: ContextConfig, hide_empty: bool) -> None:
        self._model, self._context, self._hide_empty = model, context, hide_empty
        config, slots = model.config, context.mem_len + model.config.ids_before
        self.memory_shape = (config.n_layer, 2, config.n_head, slots, config.d_head)
        table = position_table(context.mem_len + context.tgt_len, config.d_model, context.clamp_len)
        layers = (Layer(config, w) for w in model.weights.layers())
        self._positions = [tf.Variable(layer.positions(table)) for layer in layers]

    def save(self, folder: Path) -> None:
        ids, labels = (tf.TensorSpec((None, None), tf.int32, name) for name in ("ids", "labels"))
        memory = tf.TensorSpec((None, *self.memory_shape), tf.float32, "memory")
        seen, root = tf.TensorSpec((None,), tf.int32, "seen"), tf.Module()
        root.weights = [*self._model.weights.parts, *self._positions]
        score, step = (tf.function(f, autograph=False) for f in (self._score, self._next_token))
        tf.config.run_functions_eagerly(True)  # Inlines XLA's kernels: a server needs no compiler.
        try:
            score = score.get_concrete_function(ids, labels, memory, seen)
            step = step.get_concrete_function(ids, memory, seen)
        finally:
            tf.config.run_functions_eagerly(False)
        signatures = {"score": score, "serving_default": score, "next_token": step}
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            tf.saved_model.save(root, str(folder), signatures, options)
        except tf.errors.ResourceExhaustedError:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from None

    def _score(self, ids: tf.Tensor, labels: tf.Tensor, *state: tf.Tensor) -> Outputs:
        tf.debugging.assert_equal(tf.shape(labels), tf.shape(ids), "labels must be shaped as ids")
        self._check_range(labels, "labels")
        hidden, outputs = self._read_rows(ids, *state)
        hidden = tf.reshape(hidden, [-1, self._model.config.d_model])
        losses = self._model.softmax.losses(hidden, tf.where(ids == PADDING, PADDING, labels))
        return outputs | {"log_probs": 0 - losses}

    def _next_token(self, ids: tf.Tensor, *state: tf.Tensor) -> Outputs:
        tf.debugging.assert_positive(_length(ids), "each row of ids needs a token")
        hidden, outputs = self._read_rows(ids, *state)
        last = tf.gather(hidden, _length(ids) - 1, batch_dims=1)
        return outputs | {"log_probs": self._model.softmax.log_probs(last)}

    def _check_range(self, ids: tf.Tensor, name: str) -> None:
        size = self._model.config.vocab_size
        inside = tf.reduce_all((ids >= PADDING) & (ids < size))
        tf.debugging.Assert(inside, [f"{name} must be below {size}, or {PADDING} for padding"])

    def _read_rows(self, ids: tf.Tensor, memory: tf.Tensor, seen: tf.Tensor) -> list[tf.Tensor]:
        self._check_range(ids, "ids")
        tokens = tf.sequence_mask(_length(ids), tf.shape(ids)[1])
        tf.debugging.assert_equal(ids != PADDING, tokens, "padding must come at the end of a row")

        def read(row: list[tf.Tensor]) -> list[tf.Tensor]:
            steps = (lambda n=n: self._read_row(n, *row) for n in (1, self._context.tgt_len))
            return tf.cond(_length(row[0]) == 1, *steps)

        results = [tf.TensorSpec((None, self._model.config.d_model)), tf.float32]
        hidden, memory = tf.map_fn(read, [ids, memory, seen], fn_output_signature=results)
        return [hidden, {"memory": memory, "seen": seen + _length(ids)}]

    def _read_row(
        self, step: int, ids: tf.Tensor, memory: tf.Tensor, seen: tf.Tensor
    ) -> list[tf.Tensor]:
        config, mem_len, length = self._model.config, self._context.mem_len, _length(ids)
        before = tf.cast(memory[0, 0, 0, mem_len:, 0], tf.int32) + PADDING
        text = tf.pad(tf.concat([before, tf.maximum(ids, 0)], 0), [[0, step]])

        def read_segment(i: tf.Tensor, found: tf.TensorArray, memory: tf.Tensor) -> list[tf.Tensor]:
            first, kept = i * step, []
            own = tf.slice(text[None], [0, first], [1, config.ids_before + step])
            hidden = self._model.embedding(own[:, -step:], own[:, :-step])
            hidden_zeros = tf.cast(seen + first, tf.int64) if self._hide_empty else None
            visible = is_visible(distances(mem_len, step), self._context, hidden_zeros)
            for n, w in enumerate(self._model.weights.layers()):
                positions = self._positions[n][:, self._context.tgt_len - step :]
                hidden = Layer(config, w)(hidden, past := _Given(memory[n], positions, visible))
                start = [0, 0, tf.minimum(step, length - first), 0]
                kept.append(tf.slice(past.both, start, memory.shape[1:]))
            return [i + 1, found.write(i, hidden), tf.stack(kept)]

        shape = (step, config.d_model)
        found = tf.TensorArray(tf.float32, tf.size(ids) // step + 1, element_shape=shape)
        state = [0, found, memory[..., :mem_len, :]]
        _, found, memory = tf.while_loop(lambda i, *_: i * step < length, read_segment, state)
        if count := config.ids_before:  # Less PADDING, so that an empty memory is all zeros.
            last = tf.cast(tf.slice(text, [length], [count])[:, None] - PADDING, tf.float32)
            last = tf.broadcast_to(last, [*memory.shape[:3], count, config.d_head])
            memory = tf.concat([memory, last], 3)
        return [tf.reshape(found.stack(), [-1, config.d_model])[: tf.size(ids)], memory]


def _length(ids: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(ids != PADDING, tf.int32), -1)
