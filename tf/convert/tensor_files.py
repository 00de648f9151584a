"""Reads the tensors in safetensors files and in PyTorch's two formats, without PyTorch.

`torch.save` writes a pickle in which each tensor is a view of a named storage, and then the raw
bytes of the storages. Since PyTorch 1.6 these parts are the members of a zip archive. Before that,
they followed one another in a plain file. Tied tensors are views of one storage.
"""

import contextlib
import math
import struct
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from ..system.errors import UserError
from .pickled import Call, read_pickle

_ZIP_MAGIC = b"PK\x03\x04"
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # The first pickle in PyTorch's older format.
_STORAGE_TYPES: dict[str, Any] = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
_MAX_DIMENSIONS = 8
_MAX_ELEMENTS = 2**40
# What reading a damaged file can raise, apart from ValueError.
_SIGNS_OF_DAMAGE = (
    EOFError,
    LookupError,
    OSError,
    OverflowError,
    RuntimeError,
    TypeError,
    struct.error,
    zipfile.BadZipFile,
)


def read_tensors(file: Path) -> dict[str, np.ndarray]:
    """Returns a file's tensors by their keys, or raises ValueError if the file is damaged."""
    if file.suffix == ".safetensors":
        return _read_safetensors(file)
    return _read_torch_tensors(file)


def read_object(file: Path) -> Any:
    """Returns the plain data in a pickle or in a file from `torch.save`, or raises ValueError."""
    with _open_torch_file(file) as opened:
        return opened.saved_object


def _read_safetensors(file: Path) -> dict[str, np.ndarray]:
    try:
        import safetensors.numpy
    except ModuleNotFoundError:
        raise UserError("These weights need safetensors. Run: pip install safetensors") from None
    try:
        return safetensors.numpy.load_file(file)
    # The last two come from a tensor whose type NumPy lacks.
    except (safetensors.SafetensorError, AttributeError, TypeError) as error:
        raise ValueError(str(error)) from None


class _TorchFile(NamedTuple):
    """An open file. Its storages are in `archive`, or without one they come next in `stream`."""

    saved_object: Any
    stream: IO[bytes]
    archive: zipfile.ZipFile | None


@contextlib.contextmanager
def _open_torch_file(file: Path) -> Iterator[_TorchFile]:
    """Opens a file and reads its pickle. Any sign of damage, in the block too, is a ValueError."""
    with file.open("rb") as stream:
        try:
            if stream.peek(len(_ZIP_MAGIC)).startswith(_ZIP_MAGIC):
                archive = zipfile.ZipFile(stream)
                yield _TorchFile(_object_in_archive(archive), stream, archive)
            else:
                yield _TorchFile(_object_in_stream(stream), stream, None)
        except _SIGNS_OF_DAMAGE:
            raise ValueError("it is not as torch.save writes it") from None


def _object_in_archive(archive: zipfile.ZipFile) -> Any:
    if any(member.compress_type for member in archive.infolist()):
        raise ValueError("it is compressed, which torch.save does not do")
    pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    return read_pickle(archive.open(pickles[0]))


def _object_in_stream(stream: IO[bytes]) -> Any:
    first = read_pickle(stream)
    if first != _TORCH_MAGIC:
        return first  # This is an ordinary pickle.
    read_pickle(stream)  # The version of the format.
    read_pickle(stream)  # Facts about the machine that wrote the file.
    return read_pickle(stream)


class _TensorView(NamedTuple):
    """Where a tensor lies within a storage. The offset and the strides count elements."""

    storage: str
    dtype: np.dtype
    offset: int
    shape: list[int]
    strides: list[int]

    def array(self, data: bytes) -> np.ndarray:
        """Returns the tensor, without copying the storage's `data`."""
        size = self.dtype.itemsize
        axes = zip(self.shape, self.strides, strict=True)
        last_element = self.offset + sum((length - 1) * stride for length, stride in axes)
        # With a stride of 0, a tiny storage could claim to hold a huge tensor.
        if max(last_element + 1, math.prod(self.shape)) * size > len(data):
            raise ValueError("a tensor is cut short")
        byte_strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, data, self.offset * size, byte_strides)


def _read_torch_tensors(file: Path) -> dict[str, np.ndarray]:
    with _open_torch_file(file) as opened:
        if not isinstance(opened.saved_object, dict):
            raise ValueError("it holds no dictionary of tensors")
        views = {key: _tensor_view(value) for key, value in opened.saved_object.items()}
        if opened.archive:
            storages = _storages_in_archive(opened.archive)
        else:
            storages = _storages_in_stream(opened.stream, views.values(), file.stat().st_size)
        return {key: view.array(storages[view.storage]) for key, view in views.items()}


def _tensor_view(value: Any) -> _TensorView:
    """Reads the arguments of the call with which PyTorch would rebuild a tensor."""
    if _is_call_of(value, "torch._utils._rebuild_parameter"):
        value = value.arguments[0]
    if not _is_call_of(value, "torch._utils._rebuild_tensor"):
        raise ValueError("it holds something other than tensors")

    (_, storage_class, storage, *_), offset, shape, strides, *_ = value.arguments
    has_names = isinstance(storage_class, str) and isinstance(storage, str)
    has_sizes = all(map(_is_element_count, (offset, *shape, *strides)))
    if not (has_names and has_sizes and len(shape) <= _MAX_DIMENSIONS):
        raise ValueError("a tensor is malformed")
    dtype = np.dtype(_STORAGE_TYPES[storage_class.rpartition(".")[2]])
    return _TensorView(storage, dtype, offset, list(shape), list(strides))


def _is_call_of(value: Any, function: str) -> bool:
    """Returns whether `value` is a call of `function`, or of a later version such as its `_v2`."""
    return isinstance(value, Call) and value.name.startswith(function)


def _is_element_count(value: Any) -> bool:
    return isinstance(value, int) and 0 <= value < _MAX_ELEMENTS


def _storages_in_archive(archive: zipfile.ZipFile) -> dict[str, bytes]:
    storages = {}
    for member in archive.infolist():
        if member.CRC == 0:  # PyTorch may leave the checksum out. None tells zipfile so.
            member.CRC = None  # type: ignore[assignment]
        name = member.filename.partition("/")[2]
        if name == "byteorder" and archive.read(member) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        if name.startswith("data/"):
            storages[name.removeprefix("data/")] = archive.read(member)
    return storages


def _storages_in_stream(
    stream: IO[bytes], views: Iterable[_TensorView], file_size: int
) -> dict[str, bytes]:
    """Reads the list of the storages' names, and then each storage's length and bytes."""
    dtypes = {view.storage: view.dtype for view in views}
    storages = {}
    for name in read_pickle(stream):
        if not isinstance(name, str):  # Hashing a deeply nested tuple might never end.
            raise ValueError("a storage's name is not text")
        [elements] = struct.unpack("<Q", stream.read(8))
        # `read` would allocate whatever length a damaged file claims.
        storages[name] = stream.read(min(elements * dtypes[name].itemsize, file_size))
    return storages
