"""The model in standard ONNX operators, written straight from a checkpoint's weights.

    positions.onnx  distances [W] -> each layer's positions [N, H, W]
    read.onnx       ids [B, ids_before + T], distances [T, K], those positions, keys and values
                    [N, B, slots, H] -> hidden [B·T, D], and the new keys and values [N, B, T, H]
    cluster_I.onnx  hidden [rows, D] -> log_probs [rows, words]

All point into one file of weights, which holds a tied table once and may exceed protobuf's 2 GB.
The tests hold these graphs to the layer of model.py, whose letters for shapes they share.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from ..checkpoints.onnx_folder import WEIGHTS
from ..config.model_options import ModelConfig
from ..nn import weight_specs
from ..system.errors import UserError

Read = Callable[[str], np.ndarray]  # A variable, by its name in a checkpoint.
_OPSET, _IR_VERSION = 20, 9
_FLOAT, _INT = TensorProto.FLOAT, TensorProto.INT32
# Without VNNI, x86 adds two products of a byte and a weight in 16 bits: 2 * 255 * 64 just fits.
_LARGEST_WEIGHT = 64


def write_graphs(config: ModelConfig, read: Read, folder: Path, *, int8: bool) -> None:
    with (folder / WEIGHTS).open("wb") as file:
        g = _Graph(config, read, file, int8)
        _positions(g)
        g.save(folder / "positions.onnx")
        _read(g)
        g.save(folder / "read.onnx")
        for i in range(len(config.cluster_sizes)):
            _cluster(g, i)
            g.save(folder / f"cluster_{i}.onnx")


def _positions(g: "_Graph") -> None:
    heads, width, d_model = g.config.n_head, g.config.d_head, g.config.d_model
    distances = g.Cast(g.Unsqueeze(g.input("distances", _INT, "W"), [1]), to=TensorProto.DOUBLE)
    # Whole turns are taken off in float64, as a large angle has too few digits in float32.
    turns = g.Mul(distances, 10000.0 ** (-np.arange(0, d_model, 2) / d_model) / (2 * np.pi))
    angles = g.Mul(g.Cast(g.Mod(turns, np.float64(1), fmod=1), to=_FLOAT), 2 * np.pi)
    table = g.Concat(g.Sin(angles), g.Cos(angles), axis=1)
    for i in range(g.config.n_layer):
        projected = g.Reshape(g.dense(table, f"layer_{i}/rel_attn/r/kernel"), [-1, heads, width])
        g.output(f"positions.{i}", g.Transpose(projected, perm=[1, 2, 0]), heads, width, "W")


def _read(g: "_Graph") -> None:
    config, text = g.config, g.input("ids", _INT, "B", "ids_before_plus_T")
    hidden, attend = _embed(g, text), _attention(g, g.Sub(g.Shape(text), [0, config.ids_before]))
    for i in range(config.n_layer):
        attention, ff = f"layer_{i}/rel_attn", f"layer_{i}/ff"
        x = g.norm(hidden, attention, ["gamma"]) if config.pre_lnorm else hidden
        hidden = g.Add(hidden, g.dense(attend(i, x), f"{attention}/o/kernel"))
        hidden = hidden if config.pre_lnorm else g.norm(hidden, attention)

        x = g.norm(hidden, ff) if config.pre_lnorm else hidden
        x = g.dense(x, f"{ff}/layer_1/kernel", f"{ff}/layer_1/bias")
        x = {"relu": g.Relu, "gelu": g.Gelu}[config.activation](x)
        hidden = g.Add(hidden, g.dense(x, f"{ff}/layer_2/kernel", f"{ff}/layer_2/bias"))
        hidden = hidden if config.pre_lnorm else g.norm(hidden, ff)
    g.output("hidden", hidden, "rows", config.d_model)


def _attention(g: "_Graph", batch: str) -> Callable[[int, str], str]:
    """`batch` is [B, T]. The K keys are the slots, then the new ids, then any keys of zeros."""
    config, heads, width = g.config, g.config.n_head, g.config.d_head
    distances = g.input("distances", _INT, "T", "K")
    queries, (length, count) = g.join([heads], batch), g.Split(g.Shape(distances), results=2)
    slots = g.Shape("keys.0", start=2, end=3)
    zeros = g.Sub(g.Sub(count, slots), length)
    by_head, by_query = g.join(batch, [-1, width]), g.join(queries, [-1])
    zero_scores, kinds = g.ConstantOfShape(g.join(queries, zeros)), g.join(slots, length, zeros)
    farthest = g.Cast(g.Sub(g.Shape("positions.0", start=2), [1]), to=_INT)
    columns = g.Expand(g.Min(g.Max(distances, np.int32(-1)), farthest), g.join(queries, count))

    def attend(i: int, x: str) -> Any:
        old_keys = g.input(f"keys.{i}", _FLOAT, heads, "B", "slots", width)
        old_values = g.input(f"values.{i}", _FLOAT, heads, "B", "slots", width)
        positions = g.input(f"positions.{i}", _FLOAT, heads, width, "W")
        block = f"layer_{i}/rel_attn"
        projected = g.Reshape(g.dense(x, f"{block}/qkv/kernel"), by_head)
        query, keys, values = g.Split(g.Transpose(projected, perm=[2, 0, 1, 3]), results=3)
        g.output(f"new_keys.{i}", keys, heads, "B", "T", width)
        g.output(f"new_values.{i}", values, heads, "B", "T", width)

        biases = np.stack([g.read("r_w_bias"), g.read("r_r_bias")])
        biases = (biases[:, i] if config.untie_r else biases).reshape(2, heads, 1, 1, width)
        if config.pre_lnorm:  # Beta stays out of the keys and values, as in model.Layer.
            of_beta = g.read(f"{block}/LayerNorm/beta") @ g.read(f"{block}/qkv/kernel")
            in_query, _, in_values = of_beta.reshape(3, heads, 1, 1, width)
            biases = biases + in_query
        # Scaled last, the factor would be fused into the product, whose one-row kernel takes none.
        query = g.Mul(query, width**-0.5)
        to_content, to_position = (g.Add(query, bias * width**-0.5) for bias in biases)
        # Joining the scores, and not the keys, leaves the caller's memory where it is.
        parts = [g.MatMul(to_content, g.Transpose(k, perm=[0, 1, 3, 2])) for k in (old_keys, keys)]
        position = g.MatMul(g.Reshape(to_position, [heads, -1, width]), positions)
        position = g.Pad(position, [0, 1], -1e30, [2])  # Column -1 hides a key.
        position = g.GatherElements(g.Reshape(position, by_query), columns, axis=3)
        scores = g.Add(g.Concat(*parts, zero_scores, axis=3), position)
        on_old, on_new, _ = g.Split(g.Softmax(scores), kinds, axis=3, results=3)
        mixed = g.Add(g.MatMul(on_old, old_values), g.MatMul(on_new, values))
        mixed = g.Add(mixed, in_values) if config.pre_lnorm else mixed
        return g.Reshape(g.Transpose(mixed, perm=[1, 2, 0, 3]), [-1, heads * width])

    return attend


def _embed(g: "_Graph", text: str) -> Any:
    config, found, before = g.config, [], g.config.ids_before
    ids, *earlier = (  # Each token's own id, then the one before it, and so on.
        g.Reshape(g.Slice(text, [before - back], [-back or 2**31], [1]), [-1])
        for back in range(before + 1)
    )
    code = g.Add(g.Cast(ids, to=TensorProto.INT64), 1)
    for i, other in enumerate(earlier):
        code = g.Add(
            g.Mul(code, weight_specs.NGRAM_MULTIPLIER), g.Cast(other, to=TensorProto.INT64)
        )
        code = g.Mod(g.Add(code, 1), weight_specs.NGRAM_MODULUS)
        row = g.Add(g.Mod(code, config.ngram_rows), i * config.ngram_rows)
        found.append(
            g.Mul(g.look_up(row, weight_specs.NGRAM_EMBEDDINGS), 0.5 * config.d_model**0.5)
        )
    for i, names in enumerate(weight_specs.cluster_names(config)):
        start, end = map(np.int32, config.cluster_edges[i : i + 2])
        inside = g.GreaterOrEqual(ids, start)
        if end < config.vocab_size:  # The last table's Gather refuses an id that is too large.
            inside = g.And(inside, g.Less(ids, end))
        rows = g.look_up(g.Where(inside, g.Sub(ids, start), np.int32(0)), names.embedding_matrix, i)
        rows = g.Mul(rows, g.Unsqueeze(g.Where(inside, config.d_model**0.5, 0.0), [1]))
        found.append(g.dense(rows, name) if (name := names.embedding_projection) else rows)
    return g.Sum(*found)


def _cluster(g: "_Graph", i: int) -> None:
    x, names = (
        g.input("hidden", _FLOAT, "rows", g.config.d_model),
        weight_specs.cluster_names(g.config)[i],
    )
    x = g.dense(x, names.softmax_projection, axis=1) if names.softmax_projection else x
    logits = g.dense(x, names.softmax_matrix, names.softmax_bias, axis=1, cluster=i)
    g.output("log_probs", g.LogSoftmax(logits), "rows", "words")


class _Graph:
    """`g.Add(x, 1.0)` adds that operator and returns its result's name. 1.0 is a constant."""

    def __init__(self, config: ModelConfig, read: Read, file: BinaryIO, int8: bool) -> None:
        self.config, self.read, self._file, self._int8 = config, read, file, int8
        self._graph, self._stored = GraphProto(), functools.cache(self._store)

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        def add(*inputs: Any, results: int = 1, **attributes: Any) -> Any:
            names = [f"{operator}_{len(self._graph.node)}_{i}" for i in range(results)]
            if results > 1 and len(inputs) == 1:
                attributes["num_outputs"] = results
            given = list(map(self._name, inputs))
            self._graph.node.append(helper.make_node(operator, given, names, **attributes))
            return names[0] if results == 1 else names

        return add

    def input(self, name: str, kind: int, *shape: int | str) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, *shape: int | str) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, _FLOAT, shape))

    def join(self, *sizes: Any) -> Any:
        return self.Concat(*sizes, axis=0)

    def look_up(self, ids: str, table: str, cluster: int | None = None) -> Any:
        rows, *scale = (self.Gather(part, ids) for part in self._stored(table, 1, cluster))
        return self.Mul(self.Cast(rows, to=_FLOAT), self.Unsqueeze(*scale, [1])) if scale else rows

    def dense(
        self, x: str, name: str, bias: str = "", *, axis: int = 0, cluster: int | None = None
    ) -> Any:
        """The products sum over the matrix's `axis`."""
        matrix, *scales = self._stored(name, axis, cluster)
        if scales:  # Each row of x has its own, so that no token depends on the rest of its batch.
            largest, zero = self.Max(self.ReduceMax(self.Abs(x), [1]), 1e-20), np.uint8(128)
            x = self.QuantizeLinear(self.Div(x, largest), 1 / 127, zero)
            x = self.MatMulInteger(x, self.Transpose(matrix) if axis else matrix, zero)
            x = self.Mul(self.Cast(x, to=_FLOAT), self.Mul(largest, self.Div(*scales, 127.0)))
        else:
            x = self.Gemm(x, matrix, transB=axis)
        # ONNX Runtime would fuse an Add into an 8-bit product, and scale the bias by mistake.
        return self.Sum(x, *self._stored(bias, None, cluster)) if bias else x

    def norm(self, x: str, block: str, names: Sequence[str] = ("gamma", "beta")) -> Any:
        learnt = (self._stored(f"{block}/LayerNorm/{name}")[0] for name in names)
        return self.LayerNormalization(x, *learnt, epsilon=float(self.config.layer_norm_epsilon))

    def save(self, path: Path) -> None:
        """Ends this graph, and begins the next."""
        self._graph.name, opsets = path.stem, [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=_IR_VERSION)
        path.write_bytes(model.SerializeToString())
        self._graph = GraphProto()

    def _name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if not isinstance(value, TensorProto):
            value = np.asarray(value, np.float32 if type(value) is float else None)
            value = numpy_helper.from_array(value)
        value.name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(value)
        return str(value.name)

    def _store(self, name: str, axis: int | None = None, cluster: int | None = None) -> list[Any]:
        """A variable, or a cluster's rows of it. In 8 bits, each line along `axis` has a scale."""
        value, edges = self.read(name), self.config.cluster_edges
        if cluster is not None and len(value) == self.config.vocab_size:
            value = value[edges[cluster] : edges[cluster + 1]]
        if cluster == 0 and len(edges) > 2:  # The head ends with a row for each tail.
            tails = self.read(weight_specs.TAIL_WEIGHTS if axis else weight_specs.TAIL_BIASES)
            value = np.concatenate([value, tails])
        if not np.isfinite(value).all():
            raise UserError(f"{name} is not all numbers. Export a checkpoint that is sound.")
        if axis is None or not self._int8:
            return [self._write(value)]
        scales = np.maximum(np.abs(value).max(axis), 1e-20) / np.float32(_LARGEST_WEIGHT)
        scaled = value / np.expand_dims(scales, axis)
        return [self._write(np.rint(scaled, out=scaled).astype(np.int8)), self._write(scales)]

    def _write(self, array: np.ndarray) -> TensorProto:
        self._file.write(bytes(-self._file.tell() % 64))
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(dims=array.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
        place = {"location": WEIGHTS, "offset": self._file.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._file.write(np.ascontiguousarray(array).data)
        return tensor
