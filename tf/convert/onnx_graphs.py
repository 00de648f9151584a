"""The model in standard ONNX operators, written straight from a checkpoint's weights.

    positions.onnx  distances [W] -> each layer's positions [N, H, W]
    read.onnx       ids [B, T], distances [T, K], those positions, keys and values [N, B, slots, H]
                    -> hidden [B·T, D], and the new keys and values [N, B, T, H]
    cluster_I.onnx  hidden [rows, D] -> log_probs [rows, words]

All point into one file of weights, which holds a tied table once and may exceed protobuf's 2 GB.
The tests hold these graphs to the layer of model.py, whose letters for shapes they share.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..checkpoints.onnx_folder import WEIGHTS
from ..config.model import ModelConfig
from ..errors import UserError
from ..nn.specs import HEAD_BIAS, HEAD_ROWS, cluster_names

Read = Callable[[str], np.ndarray]  # A variable, by its name in a checkpoint.
_ALL = slice(None)
_OPSET, _IR_VERSION = 20, 9
_FLOAT, _INT = TensorProto.FLOAT, TensorProto.INT32
# Without VNNI, x86 adds two products of a byte and a weight in 16 bits: 2 * 255 * 64 just fits.
_LARGEST_WEIGHT = 64


def write_graphs(config: ModelConfig, read: Read, folder: Path, *, int8: bool) -> None:
    with (folder / WEIGHTS).open("wb") as file:
        graph = functools.partial(_Graph, config, _Store(read, file, int8))
        _positions(graph()).save(folder / "positions.onnx")
        _read(graph()).save(folder / "read.onnx")
        for i in range(len(config.cluster_sizes)):
            _cluster(graph(), i).save(folder / f"cluster_{i}.onnx")


def _positions(g: "_Graph") -> "_Graph":
    heads, width, d_model = g.config.n_head, g.config.d_head, g.config.d_model
    distances = g.Cast(g.Unsqueeze(g.input("distances", _INT, "W"), [1]), to=TensorProto.DOUBLE)
    # Whole turns are taken off in float64, as a large angle has too few digits in float32.
    turns = g.Mul(distances, 10000.0 ** (-np.arange(0, d_model, 2) / d_model) / (2 * np.pi))
    whole = g.Cast(g.Cast(turns, to=_INT), to=TensorProto.DOUBLE)
    angles = g.Mul(g.Cast(g.Sub(turns, whole), to=_FLOAT), 2 * math.pi)
    table = g.Concat(g.Sin(angles), g.Cos(angles), axis=1)
    for i in range(g.config.n_layer):
        projected = g.Reshape(g.dense(table, f"layer_{i}/rel_attn/r/kernel"), [-1, heads, width])
        g.output(f"positions.{i}", g.Transpose(projected, perm=[1, 2, 0]), heads, width, "W")
    return g


def _read(g: "_Graph") -> "_Graph":
    config, geometry = g.config, _geometry(g)
    hidden = _embed(g, g.Reshape("ids", [-1]))
    for i in range(config.n_layer):
        attention, ff = f"layer_{i}/rel_attn", f"layer_{i}/ff"
        x = g.norm(hidden, attention, beta=False) if config.pre_lnorm else hidden
        hidden = g.Add(hidden, g.dense(_attend(g, i, x, geometry), f"{attention}/o/kernel"))
        hidden = hidden if config.pre_lnorm else g.norm(hidden, attention)

        x = g.norm(hidden, ff) if config.pre_lnorm else hidden
        x = g.biased(g.dense(x, f"{ff}/layer_1/kernel"), f"{ff}/layer_1/bias")
        x = {"relu": g.Relu, "gelu": g.Gelu}[config.activation](x)
        x = g.biased(g.dense(x, f"{ff}/layer_2/kernel"), f"{ff}/layer_2/bias")
        hidden = g.Add(hidden, x) if config.pre_lnorm else g.norm(g.Add(hidden, x), ff)
    g.output("hidden", hidden, "rows", config.d_model)
    return g


class _Geometry(NamedTuple):
    """What all layers share. The K keys are the slots, then the ids, then any keys of zeros."""

    by_head: str  # The shape [B, T, -1, H].
    by_query: str  # The shape [N, B, T, -1].
    key_counts: str  # How many of each of those three kinds.
    zero_scores: str
    position_of_key: str  # [N, B, T, K]
    mask: str  # [T, K]


def _geometry(g: "_Graph") -> _Geometry:
    ids, distances = g.input("ids", _INT, "B", "T"), g.input("distances", _INT, "T", "K")
    rows, length = g.Concat([g.config.n_head], g.Shape(ids), axis=0), g.Shape(ids, start=1)
    slots, keys = g.Shape("keys.0", start=2, end=3), g.Shape(distances, start=1)
    zeros = g.Sub(g.Sub(keys, slots), length)
    farthest = g.Cast(g.Sub(g.Shape("positions.0", start=2), [1]), to=_INT)
    return _Geometry(
        g.Concat(g.Shape(ids), [-1, g.config.d_head], axis=0),
        g.Concat(rows, [-1], axis=0),
        g.Concat(slots, length, zeros, axis=0),
        g.ConstantOfShape(g.Concat(rows, zeros, axis=0)),
        g.Expand(g.Min(g.Max(distances, np.int32(0)), farthest), g.Concat(rows, keys, axis=0)),
        g.Where(g.Less(distances, np.int32(0)), -1e30, 0.0),
    )


def _attend(g: "_Graph", i: int, x: str, geometry: _Geometry) -> Any:
    config, heads, width, read = g.config, g.config.n_head, g.config.d_head, g.store.read
    past_keys = g.input(f"keys.{i}", _FLOAT, heads, "B", "slots", width)
    past_values = g.input(f"values.{i}", _FLOAT, heads, "B", "slots", width)
    positions = g.input(f"positions.{i}", _FLOAT, heads, width, "W")
    block = f"layer_{i}/rel_attn"
    projected = g.Reshape(g.dense(x, f"{block}/qkv/kernel"), geometry.by_head)
    query, keys, values = g.Split(g.Transpose(projected, perm=[2, 0, 1, 3]), results=3)
    g.output(f"new_keys.{i}", keys, heads, "B", "T", width)
    g.output(f"new_values.{i}", values, heads, "B", "T", width)

    biases = np.stack([read("r_w_bias"), read("r_r_bias")])
    biases = (biases[:, i] if config.untie_r else biases).reshape(2, heads, 1, 1, width)
    if config.pre_lnorm:  # Beta stays out of the keys and values, as in model.Layer.
        of_beta = read(f"{block}/LayerNorm/beta") @ read(f"{block}/qkv/kernel")
        in_query, _, in_values = of_beta.reshape(3, heads, 1, 1, width)
        biases = biases + in_query
    to_content, to_position = (g.Mul(g.Add(query, bias), width**-0.5) for bias in biases)
    # Joining the scores, and not the keys, leaves the caller's memory where it is.
    content = [g.MatMul(to_content, g.Transpose(k, perm=[0, 1, 3, 2])) for k in (past_keys, keys)]
    position = g.MatMul(g.Reshape(to_position, [heads, -1, width]), positions)
    position = g.Reshape(position, geometry.by_query)
    position = g.GatherElements(position, geometry.position_of_key, axis=3)
    scores = g.Add(g.Add(g.Concat(*content, geometry.zero_scores, axis=3), position), geometry.mask)
    on_past, on_new, _ = g.Split(g.Softmax(scores), geometry.key_counts, axis=3, results=3)
    mixed = g.Add(g.MatMul(on_past, past_values), g.MatMul(on_new, values))
    if config.pre_lnorm:
        mixed = g.Add(mixed, in_values)
    return g.Reshape(g.Transpose(mixed, perm=[1, 2, 0, 3]), [-1, heads * width])


def _embed(g: "_Graph", ids: str) -> Any:
    config, found = g.config, []
    tables = cluster_names(config)[: None if config.div_val > 1 else 1]
    edges = config.edges if config.div_val > 1 else (0, config.vocab_size)
    for names, start, end in zip(tables, edges, edges[1:], strict=False):
        inside = g.GreaterOrEqual(ids, np.int32(start))
        if end < config.vocab_size:  # The last table's Gather refuses an id that is too large.
            inside = g.And(inside, g.Less(ids, np.int32(end)))
        rows = g.Where(inside, g.Sub(ids, np.int32(start)), np.int32(0))
        table, *scales = g.matrix(names.embedding_table, axis=1)
        factor = g.Where(inside, config.d_model**0.5, 0.0)
        factor = g.Mul(factor, g.Gather(*scales, rows)) if scales else factor
        vectors = g.Mul(g.Cast(g.Gather(table, rows), to=_FLOAT), g.Unsqueeze(factor, [1]))
        projection = names.embedding_projection
        found.append(g.dense(vectors, projection) if projection else vectors)
    return g.Sum(*found)


def _cluster(g: "_Graph", i: int) -> "_Graph":
    """The head, cluster 0, ends with a column for each tail."""
    config, names = g.config, cluster_names(g.config)[i]
    x, size = g.input("hidden", _FLOAT, "rows", config.d_model), config.cluster_sizes[i]
    if names.softmax_projection:
        x = g.dense(x, names.softmax_projection, transposed=True)
    rows = slice(*config.edges[i : i + 2]) if config.div_val == 1 else _ALL
    logits = g.biased(
        g.dense(x, names.softmax_table, transposed=True, rows=rows), names.softmax_bias
    )
    if i == 0 and (tails := len(config.cluster_sizes) - 1):
        to_tails = g.biased(g.dense(x, HEAD_ROWS, transposed=True), HEAD_BIAS)
        logits, size = g.Concat(logits, to_tails, axis=1), size + tails
    g.output("log_probs", g.LogSoftmax(logits), "rows", size)
    return g


class _Store:
    """Writes each array once, and hands out references to its rows."""

    def __init__(self, read: Read, file: BinaryIO, int8: bool) -> None:
        self.read, self.int8, self._file = read, int8, file
        self._written: dict[tuple[str, int | None], list[Callable[[slice], TensorProto]]] = {}

    def tensors(self, name: str, axis: int | None, rows: slice = _ALL) -> list[TensorProto]:
        """Given an `axis`, 8-bit numbers and a scale for each line along it."""
        if (name, axis) not in self._written:
            if not np.isfinite(value := self.read(name)).all():
                raise UserError(f"{name} is not all numbers. Export a checkpoint that is sound.")
            arrays = [value] if axis is None else _quantized(value, axis)
            self._written[name, axis] = list(map(self._write, arrays))
        return [reference(rows) for reference in self._written[name, axis]]

    def _write(self, array: np.ndarray) -> Callable[[slice], TensorProto]:
        self._file.write(bytes(-self._file.tell() % 64))
        offset, (count, *rest), row_bytes = self._file.tell(), array.shape, array[:1].nbytes
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        self._file.write(np.ascontiguousarray(array).data)

        def reference(rows: slice) -> TensorProto:
            kept = range(count)[rows]
            place = {"offset": offset + kept.start * row_bytes, "length": len(kept) * row_bytes}
            tensor = TensorProto(dims=[len(kept), *rest], data_type=kind)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": WEIGHTS, **place}.items():
                tensor.external_data.add(key=key, value=str(value))
            return tensor

        return reference


def _quantized(matrix: np.ndarray, axis: int) -> list[np.ndarray]:
    largest = np.maximum(matrix.max(axis), -matrix.min(axis))
    scales = np.maximum(largest, 1e-20) / np.float32(_LARGEST_WEIGHT)
    scaled = matrix / np.expand_dims(scales, axis)
    return [np.rint(scaled, out=scaled).astype(np.int8), scales]


class _Graph:
    """`g.Add(x, 1.0)` adds that operator and returns its result's name. 1.0 is a constant."""

    def __init__(self, config: ModelConfig, store: _Store) -> None:
        self.config, self.store, self._graph = config, store, onnx.GraphProto()

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        def add(*inputs: Any, results: int = 1, **attributes: Any) -> Any:
            names = [f"{operator}_{len(self._graph.node)}_{i}" for i in range(results)]
            if results > 1 and len(inputs) == 1:
                attributes["num_outputs"] = results
            given = list(map(self._name, inputs))
            self._graph.node.append(helper.make_node(operator, given, names, **attributes))
            return names[0] if results == 1 else names

        return add

    def _name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if not isinstance(value, TensorProto):
            value = np.asarray(value, np.float32 if type(value) is float else None)
            value = numpy_helper.from_array(value)
        value.name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(value)
        return str(value.name)

    def input(self, name: str, kind: int, *shape: int | str) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, *shape: int | str) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, _FLOAT, shape))

    def weight(self, name: str) -> TensorProto:
        return self.store.tensors(name, None)[0]

    def matrix(self, name: str, axis: int, rows: slice = _ALL) -> list[TensorProto]:
        """A matrix whose products sum over `axis`, and in 8 bits its scales."""
        return self.store.tensors(name, axis if self.store.int8 else None, rows)

    def dense(self, x: str, name: str, *, transposed: bool = False, rows: slice = _ALL) -> Any:
        matrix, *scales = self.matrix(name, int(transposed), rows)
        if not scales:
            return self.Gemm(x, matrix, transB=1) if transposed else self.MatMul(x, matrix)
        # A scale for each row of x, so that no token's result depends on the others in its batch.
        largest, zero = self.Max(self.ReduceMax(self.Abs(x), [1]), 1e-20), np.uint8(128)
        x = self.QuantizeLinear(self.Div(x, largest), 1 / 127, zero)
        product = self.MatMulInteger(x, self.Transpose(matrix) if transposed else matrix, zero)
        return self.Mul(self.Cast(product, to=_FLOAT), self.Mul(largest, self.Div(*scales, 127.0)))

    def biased(self, x: str, name: str) -> Any:
        """ONNX Runtime would fuse an Add into an 8-bit product, and scale the bias by mistake."""
        return self.Sum(x, self.weight(name))

    def norm(self, x: str, block: str, *, beta: bool = True) -> Any:
        learnt = [
            self.weight(f"{block}/LayerNorm/{name}") for name in ("gamma", "beta")[: 1 + beta]
        ]
        return self.LayerNormalization(x, *learnt, epsilon=float(self.config.layer_norm_epsilon))

    def save(self, path: Path) -> None:
        self._graph.name = path.stem
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=_IR_VERSION)
        path.write_bytes(model.SerializeToString())
