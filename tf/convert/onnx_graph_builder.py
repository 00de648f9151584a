"""Builds ONNX graphs operator by operator, with their weights in one shared file."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from ..checkpoints.onnx_folder import WEIGHTS
from ..config.model_options import ModelConfig
from ..nn.weight_specs import TAIL_BIASES, TAIL_WEIGHTS
from ..system.errors import UserError

FLOAT = TensorProto.FLOAT
INT32 = TensorProto.INT32
INT64 = TensorProto.INT64

ReadWeight = Callable[[str], np.ndarray]  # Gives a weight by its name in a checkpoint.
Value = Any  # The name of a tensor in the graph, or a number, list or array for a constant.

_OPSET = 20
_IR_VERSION = 9
_ALIGNMENT = 64  # Bytes.
# Without VNNI, x86 adds two products of a byte and a weight in 16 bits. 2 · 255 · 64 just fits.
_LARGEST_INT8_WEIGHT = 64


class StoredWeight(NamedTuple):
    """A weight in the shared file. In 8 bits, its values must be multiplied by `scales`."""

    values: TensorProto
    scales: TensorProto | None = None


class WeightFile:
    """Writes each weight once, when a graph first uses it, so that all graphs share tied weights.

    The file also lets a model exceed the 2 GB that one ONNX file can hold.
    """

    def __init__(self, config: ModelConfig, read: ReadWeight, file: BinaryIO, int8: bool) -> None:
        self.read = read
        self._config = config
        self._file = file
        self._int8 = int8
        self.stored = functools.cache(self._store)

    def _store(self, name: str, summed_axis: int | None, cluster: int | None) -> StoredWeight:
        """Writes the weight `name`, or only its rows for one `cluster` of the vocabulary.

        A matrix has a `summed_axis`. In 8 bits, each line along that axis gets its own scale.
        """
        value = self.read(name) if cluster is None else self._rows_of_cluster(name, cluster)
        if not np.isfinite(value).all():
            raise UserError(
                f"The weight {name} has values that are not finite. Export an earlier checkpoint."
            )
        if summed_axis is None or not self._int8:
            return StoredWeight(self._write(value))
        largest = np.maximum(np.abs(value).max(summed_axis), 1e-20)
        scales = largest / np.float32(_LARGEST_INT8_WEIGHT)
        scaled = value / np.expand_dims(scales, summed_axis)
        rounded = np.rint(scaled, out=scaled).astype(np.int8)
        return StoredWeight(self._write(rounded), self._write(scales))

    def _rows_of_cluster(self, name: str, cluster: int) -> np.ndarray:
        value = self.read(name)
        edges = self._config.cluster_edges
        if len(value) == self._config.vocab_size:  # This weight holds all clusters.
            value = value[edges[cluster] : edges[cluster + 1]]
        if cluster == 0 and len(edges) > 2:  # The head ends with a row for each tail.
            tail_rows = self.read(TAIL_WEIGHTS if value.ndim == 2 else TAIL_BIASES)
            value = np.concatenate([value, tail_rows])
        return value

    def _write(self, array: np.ndarray) -> TensorProto:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(dims=array.shape, data_type=dtype, data_location=TensorProto.EXTERNAL)
        location = {"location": WEIGHTS, "offset": self._file.tell(), "length": array.nbytes}
        for key, value in location.items():
            tensor.external_data.add(key=key, value=str(value))
        self._file.write(np.ascontiguousarray(array).data)
        return tensor


class GraphBuilder:
    """One graph. Each ONNX operator is a method, which adds a node and returns its result's name.

    For example, `g.Add(x, 1.0)` adds a constant to x. Keyword arguments are the operator's
    attributes. An operator with several results needs their number, as in `g.Split(x, results=2)`.
    """

    def __init__(self, config: ModelConfig, weights: WeightFile) -> None:
        self.config = config
        self.weights = weights
        self._graph = GraphProto()

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        return functools.partial(self._add_node, operator)

    def input(self, name: str, dtype: int, *shape: int | str) -> str:
        """Declares an input. A string in its shape names a size that may vary."""
        self._graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name: str, value: Value, *shape: int | str) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, FLOAT, shape))

    def shape(self, *sizes: Value) -> Value:
        """Joins lists of sizes, constant or computed, into one shape."""
        return self.Concat(*sizes, axis=0)

    def columns(self, x: Value, start: int, end: int | None = None) -> Value:
        """Returns `x[..., start:end]`."""
        return self.Slice(x, [start], [2**31 if end is None else end], [-1])

    def look_up(self, ids: Value, matrix: str, cluster: int | None = None) -> Value:
        """Returns the rows `ids` of an embedding matrix, or of one cluster's part of it."""
        values, scales = self.weights.stored(matrix, 1, cluster)
        rows = self.Gather(values, ids)
        if scales is None:
            return rows
        return self.Mul(self.Cast(rows, to=FLOAT), self.Unsqueeze(self.Gather(scales, ids), [1]))

    def dense(
        self,
        x: Value,
        kernel: str,
        bias: str | None = None,
        *,
        transposed: bool = False,
        cluster: int | None = None,
    ) -> Value:
        """Returns `x @ kernel + bias`, or with `transposed` `x @ kernel.T + bias`."""
        values, scales = self.weights.stored(kernel, int(transposed), cluster)
        if scales is None:
            product = self.Gemm(x, values, transB=int(transposed))
        else:
            product = self._int8_product(
                x, self.Transpose(values) if transposed else values, scales
            )
        if bias is None:
            return product
        # ONNX Runtime would fuse an Add into an 8-bit product, and scale the bias by mistake.
        return self.Sum(product, self.float32_weight(bias, cluster))

    def float32_weight(self, name: str, cluster: int | None = None) -> Value:
        """Returns a weight that stays in float32, even in an 8-bit model."""
        return self.weights.stored(name, None, cluster).values

    def save(self, path: Path) -> None:
        self._graph.name = path.stem
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=_IR_VERSION)
        path.write_bytes(model.SerializeToString())

    def _int8_product(self, x: Value, matrix: Value, scales: Value) -> Value:
        # Each row of x has its own scale, so that no token depends on the rest of its batch.
        largest = self.Max(self.ReduceMax(self.Abs(x), [1]), 1e-20)
        zero_point = np.uint8(128)
        quantized = self.QuantizeLinear(self.Div(x, largest), 1 / 127, zero_point)
        product = self.Cast(self.MatMulInteger(quantized, matrix, zero_point), to=FLOAT)
        return self.Mul(product, self.Mul(largest, self.Div(scales, 127.0)))

    def _add_node(self, operator: str, *inputs: Value, results: int = 1, **attributes: Any) -> Any:
        names = [f"{operator}_{len(self._graph.node)}_{index}" for index in range(results)]
        if results > 1 and len(inputs) == 1:  # A split into equal parts.
            attributes["num_outputs"] = results
        input_names = [self._name_of(value) for value in inputs]
        self._graph.node.append(helper.make_node(operator, input_names, names, **attributes))
        return names[0] if results == 1 else names

    def _name_of(self, value: Value) -> str:
        """Returns a tensor's name. A constant or a stored weight is first added to the graph."""
        if isinstance(value, str):
            return value
        if not isinstance(value, TensorProto):
            dtype = np.float32 if type(value) is float else None
            value = numpy_helper.from_array(np.asarray(value, dtype))
        value.name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(value)
        return str(value.name)
