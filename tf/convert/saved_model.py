"""Writes a SavedModel that keeps no state: the caller holds each text's memory.

The layers need fixed shapes, but the caller's ids may have any. So the graph loops over the texts
of a batch, and over the padded segments of each text.

One text's memory is [n_layer, 2, N, slots, H]. Its first M slots hold each layer's keys and values,
oldest first. If the model needs recent ids, they are packed into further slots, so that a caller
has only one tensor to pass. All zeros is the memory of an empty text.
"""

import dataclasses
import errno
import math
import os
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from ..config.model_options import ContextConfig
from ..inference.kv_cache import CachedAttended, relative_to_empty_memory
from ..model import (
    Attended,
    Layer,
    TransformerXL,
    attention_mask,
    key_distances,
    positional_encoding,
)
from ..nn.padding import PADDING

NamedTensors = dict[str, tf.Tensor]


class TextState(NamedTuple):
    """One text's memory, unpacked."""

    keys_and_values: tf.Tensor  # [n_layer, 2, N, M, H]
    recent_ids: tf.Tensor  # [config.ids_before]
    tokens_read: tf.Tensor


@dataclasses.dataclass
class CallersMemory:
    """One layer's `Memory` for one text. `extend` appends the segment to `keys_and_values`."""

    keys_and_values: tf.Tensor  # [2, N, M, H]
    positions: tf.Tensor
    visible: tf.Tensor
    batch_size = 1

    def extend(self, layer: Layer, keys: tf.Tensor, values: tf.Tensor) -> Attended:
        keys, values, value_offset = relative_to_empty_memory(layer, keys, values)
        segment = tf.stack([keys[:, 0], values[:, 0]])
        self.keys_and_values = tf.concat([self.keys_and_values, segment], axis=2)
        keys, values = tf.unstack(self.keys_and_values[:, :, None])
        return CachedAttended(keys, values, self.positions, self.visible, value_offset=value_offset)


class StatelessModel:
    """The SavedModel's two signatures, `score` and `next_token`."""

    def __init__(self, model: TransformerXL, context: ContextConfig, hide_empty: bool) -> None:
        self._model = model
        self._context = context
        self._hide_empty = hide_empty
        config = model.config
        numbers_per_slot = config.n_layer * 2 * config.n_head * config.d_head
        self._id_slots = math.ceil(config.ids_before / numbers_per_slot)
        slots = context.mem_len + self._id_slots
        self.memory_shape = (config.n_layer, 2, config.n_head, slots, config.d_head)

        keys = context.mem_len + context.tgt_len
        encoding = positional_encoding(keys, config.d_model, context.clamp_len)
        layers = [Layer(config, weights) for weights in model.weights.layers()]
        self._positions = [tf.Variable(layer.project_positions(encoding)) for layer in layers]

    def save(self, folder: Path) -> None:
        """Writes the SavedModel, which runs without this package and without XLA."""
        ids = tf.TensorSpec((None, None), tf.int32, "ids")
        labels = tf.TensorSpec((None, None), tf.int32, "labels")
        memory = tf.TensorSpec((None, *self.memory_shape), tf.float32, "memory")
        seen = tf.TensorSpec((None,), tf.int32, "seen")
        tf.config.run_functions_eagerly(True)  # This inlines the functions that XLA would compile.
        try:
            score = tf.function(self._score, autograph=False)
            score = score.get_concrete_function(ids, labels, memory, seen)
            next_token = tf.function(self._next_token, autograph=False)
            next_token = next_token.get_concrete_function(ids, memory, seen)
        finally:
            tf.config.run_functions_eagerly(False)

        root = tf.Module()
        root.weights = [*self._model.weights.flat(), *self._positions]
        signatures = {"score": score, "serving_default": score, "next_token": next_token}
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            tf.saved_model.save(root, str(folder), signatures, options)
        except tf.errors.ResourceExhaustedError:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from None

    def _score(
        self, ids: tf.Tensor, labels: tf.Tensor, memory: tf.Tensor, seen: tf.Tensor
    ) -> NamedTensors:
        """Returns each label's log-probability, [B, T], with the new `memory` and `seen`."""
        tf.debugging.assert_equal(tf.shape(labels), tf.shape(ids), "labels must be shaped as ids")
        self._check_range(labels, "labels")
        outputs, state = self._read_texts(ids, memory, seen)
        outputs = tf.reshape(outputs, [-1, outputs.shape[-1]])
        losses = self._model.losses(outputs, tf.where(ids == PADDING, PADDING, labels))
        # Subtracting from 0 gives padding the value 0.0, where a negation would give -0.0.
        return state | {"log_probs": 0 - tf.reshape(losses, tf.shape(labels))}

    def _next_token(self, ids: tf.Tensor, memory: tf.Tensor, seen: tf.Tensor) -> NamedTensors:
        """Returns the distribution after each text, [B, V], with the new `memory` and `seen`."""
        tf.debugging.assert_positive(_lengths(ids), "each row of ids needs a token")
        outputs, state = self._read_texts(ids, memory, seen)
        last_outputs = tf.gather(outputs, _lengths(ids) - 1, batch_dims=1)
        return state | {"log_probs": self._model.output_layer.log_probs(last_outputs)}

    def _check_range(self, ids: tf.Tensor, name: str) -> None:
        size = self._model.config.vocab_size
        is_inside = tf.reduce_all((ids >= PADDING) & (ids < size))
        tf.debugging.Assert(is_inside, [f"{name} must be below {size}, or {PADDING} for padding"])

    def _read_texts(
        self, ids: tf.Tensor, memory: tf.Tensor, seen: tf.Tensor
    ) -> tuple[tf.Tensor, NamedTensors]:
        """Returns the outputs [B, T, d_output], and the new `memory` and `seen`."""
        self._check_range(ids, "ids")
        is_token = tf.sequence_mask(_lengths(ids), tf.shape(ids)[1])
        tf.debugging.assert_equal(ids != PADDING, is_token, "padding must come at the end of a row")

        def read_one(arguments: list[tf.Tensor]) -> list[tf.Tensor]:
            # A single token gets layers of its own shape, so that decoding computes no padding.
            return tf.cond(
                _lengths(arguments[0]) == 1,
                lambda: self._read_text(1, *arguments),
                lambda: self._read_text(self._context.tgt_len, *arguments),
            )

        signature = [tf.TensorSpec((None, self._model.config.d_output)), tf.float32]
        outputs, memory = tf.map_fn(read_one, [ids, memory, seen], fn_output_signature=signature)
        return outputs, {"memory": memory, "seen": seen + _lengths(ids)}

    def _read_text(
        self, tgt_len: int, ids: tf.Tensor, memory: tf.Tensor, seen: tf.Tensor
    ) -> list[tf.Tensor]:
        """Reads one text's ids in segments of `tgt_len`. Returns its output and its new memory."""
        length = _lengths(ids)
        padded_ids = tf.pad(tf.maximum(ids, 0), [[0, tgt_len]])
        width = self._model.config.d_output

        def read_next(index: tf.Tensor, outputs: tf.TensorArray, state: TextState) -> list[object]:
            start = index * tgt_len
            segment = tf.slice(padded_ids, [start], [tgt_len])
            output, state = self._read_segment(segment, tf.minimum(tgt_len, length - start), state)
            return [index + 1, outputs.write(index, output), state]

        segments = tf.size(ids) // tgt_len + 1
        outputs = tf.TensorArray(tf.float32, segments, element_shape=(tgt_len, width))
        _, outputs, state = tf.while_loop(
            lambda index, *_: index * tgt_len < length,
            read_next,
            [0, outputs, self._unpack(memory, seen)],
        )
        return [tf.reshape(outputs.stack(), [-1, width])[: tf.size(ids)], self._pack(state)]

    def _read_segment(
        self, ids: tf.Tensor, length: tf.Tensor, state: TextState
    ) -> tuple[tf.Tensor, TextState]:
        """Runs the model on ids [T], of which the first `length` are no padding."""
        model = self._model
        context = self._context
        tgt_len = ids.shape[0]
        tokens_read = tf.cast(state.tokens_read, tf.int64) if self._hide_empty else None
        visible = attention_mask(key_distances(context.mem_len, tgt_len), context, tokens_read)

        hidden, matches = model.embedding(ids[None], state.recent_ids[None])
        kept = []
        for index, weights in enumerate(model.weights.layers()):
            # A shorter segment has fewer keys, so it skips the greatest distances.
            positions = self._positions[index][:, context.tgt_len - tgt_len :]
            memory = CallersMemory(state.keys_and_values[index], positions, visible)
            hidden = Layer(model.config, weights)(hidden, memory)
            shape = state.keys_and_values.shape[1:]
            kept.append(tf.slice(memory.keys_and_values, [0, 0, length, 0], shape))

        all_ids = tf.concat([state.recent_ids, ids], axis=0)
        recent_ids = tf.slice(all_ids, [length], [model.config.ids_before])
        outputs = model.output_layer.outputs(hidden, matches)
        return outputs, TextState(tf.stack(kept), recent_ids, state.tokens_read + length)

    def _unpack(self, memory: tf.Tensor, seen: tf.Tensor) -> TextState:
        mem_len = self._context.mem_len
        stored_ids = tf.reshape(memory[..., mem_len:, :], [-1])[: self._model.config.ids_before]
        return TextState(memory[..., :mem_len, :], tf.cast(stored_ids, tf.int32) + PADDING, seen)

    def _pack(self, state: TextState) -> tf.Tensor:
        *outer_shape, _, d_head = self.memory_shape
        shape = [*outer_shape, self._id_slots, d_head]
        stored_ids = tf.cast(state.recent_ids - PADDING, tf.float32)  # PADDING is stored as zero.
        stored_ids = tf.pad(stored_ids, [[0, math.prod(shape) - stored_ids.shape[0]]])
        return tf.concat([state.keys_and_values, tf.reshape(stored_ids, shape)], axis=3)


def _lengths(ids: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(ids != PADDING, tf.int32), axis=-1)
