"""The tensors in safetensors and in PyTorch's two formats, without PyTorch.

`torch.save` writes a pickle in which each tensor is a view of a numbered storage, and then the
storages' raw bytes. Since PyTorch 1.6 these are the members of a zip archive. Before, they followed
one another in a plain file. Tied tensors are views of one storage.
"""

import contextlib
import math
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from ..system.errors import UserError
from .pickled import Call, read_pickle

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_TYPES: dict[str, Any] = {"Double": "f8", "Float": "f4", "Half": "f2", "Bool": "?", "Byte": "u1"}
_TYPES |= {"BFloat16": ml_dtypes.bfloat16, "Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1"}
_MALFORMED = (TypeError, LookupError, OverflowError, EOFError, OSError, RuntimeError, struct.error)


def read_tensors(file: Path) -> dict[str, np.ndarray]:
    """Raises ValueError if the file is damaged."""
    if file.suffix != ".safetensors":
        return _torch_tensors(file)
    try:
        import safetensors.numpy
    except ModuleNotFoundError:
        raise UserError('These weights need safetensors: pip install ".[import]"') from None
    try:
        return safetensors.numpy.load_file(file)
    except (safetensors.SafetensorError, AttributeError, TypeError) as error:  # Or an odd type.
        raise ValueError(str(error)) from None


def read_object(file: Path) -> Any:
    """The plain data in a pickle, or in a file from `torch.save`. Raises ValueError if neither."""
    with _opened(file) as (saved, _, _):
        return saved


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[tuple[Any, IO[bytes], zipfile.ZipFile | None]]:
    """The saved object, and where its storages lie. Whatever goes wrong means a damaged file."""
    with file.open("rb") as stream:
        try:
            if stream.peek(4).startswith(b"PK\x03\x04"):
                archive = zipfile.ZipFile(stream)
                if any(member.compress_type for member in archive.infolist()):
                    raise ValueError("compressed, which torch.save does not do")
                names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
                yield read_pickle(archive.open(names[0])), stream, archive
            else:
                if (saved := read_pickle(stream)) == _TORCH_MAGIC:
                    _protocol, _machine, saved = (read_pickle(stream) for _ in range(3))
                yield saved, stream, None
        except (zipfile.BadZipFile, *_MALFORMED):
            raise ValueError("not as torch.save writes it") from None


def _torch_tensors(file: Path) -> dict[str, np.ndarray]:
    with _opened(file) as (saved, stream, archive):
        if not isinstance(saved, dict):
            raise ValueError("no dictionary of tensors")
        views = {key: _view(value) for key, value in saved.items()}
        storages = _archived_storages(archive) if archive else {}
        dtypes = {storage: dtype for storage, dtype, *_ in views.values()}
        for storage in () if archive else read_pickle(stream):  # Their names come first.
            if not isinstance(storage, str):  # Hashing a nested tuple may never end.
                raise ValueError("a name is not text")
            length = struct.unpack("<Q", stream.read(8))[0] * dtypes[storage].itemsize
            storages[storage] = stream.read(min(length, file.stat().st_size))
        tensors: dict[str, np.ndarray] = {}
        for key, (storage, dtype, first, shape, steps) in views.items():
            size, data = dtype.itemsize, storages[storage]
            last = first + sum((count - 1) * step for count, step in zip(shape, steps, strict=True))
            if max(last + 1, math.prod(shape)) * size > len(data):
                raise ValueError(f"{key!r:.80} is cut short")
            tensors[key] = np.ndarray(shape, dtype, data, first * size, [s * size for s in steps])
        return tensors


def _view(value: Any) -> tuple[str, np.dtype, int, list[int], list[int]]:
    """A tensor's storage, type, first element, shape and strides."""
    if isinstance(value, Call) and value.name.startswith("torch._utils._rebuild_parameter"):
        value = value.arguments[0]
    if not (isinstance(value, Call) and value.name.startswith("torch._utils._rebuild_tensor")):
        raise ValueError("it holds something other than tensors")
    match value.arguments:
        case ((_, str(kind), str(storage), *_), first, [*shape], [*steps], *_) if len(shape) <= 8:
            if all(isinstance(n, int) and 0 <= n < 2**40 for n in (first, *shape, *steps)):
                dtype = np.dtype(_TYPES[kind.rpartition(".")[2].removesuffix("Storage")])
                return storage, dtype, first, shape, steps
    raise ValueError("a tensor is malformed")


def _archived_storages(archive: zipfile.ZipFile) -> dict[str, bytes]:
    storages = {}
    for member in archive.infolist():
        name = member.filename.partition("/")[2]
        member.CRC = member.CRC or None  # type: ignore[assignment]  # PyTorch may leave it out.
        if name == "byteorder" and archive.read(member) != b"little":
            raise ValueError("saved on a big-endian machine")
        if name.startswith("data/"):
            storages[name.removeprefix("data/")] = archive.read(member)
    return storages
