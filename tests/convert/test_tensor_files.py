"""The readers of pickles and of PyTorch's files, on intact and on damaged data."""

import contextlib
import io
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from their_models import torch_save

from transformer_xl.convert import pickled
from transformer_xl.convert.pickled import read_pickle
from transformer_xl.convert.tensor_files import read_tensors

PLAIN = st.recursive(
    st.text() | st.integers(-(2**70), 2**70) | st.booleans(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(PLAIN, st.integers(0, pickle.HIGHEST_PROTOCOL))
def test_plain_data_is_read_as_it_was_written(value, protocol):
    data = pickle.dumps([value, {1.5}, None, value], protocol)
    first, _, _, last = read_pickle(io.BytesIO(data))  # The middle two are not plain data.
    assert first == last == value


def test_a_pickle_cannot_import(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    call = read_pickle(io.BytesIO(b"cplanted\nanything\n(I1\ntR."))
    assert (call, call.name, call.arguments) == ({}, "planted.anything", (1,))


def test_too_long_a_pickle_is_refused(monkeypatch):
    monkeypatch.setattr(pickled, "MAX_INSTRUCTIONS", 100)
    with pytest.raises(ValueError, match="more than 100 instructions"):
        read_pickle(io.BytesIO(b"}" * 100 + b"."))


# Instructions that need no argument, and a few with theirs.
INSTRUCTIONS = [bytes([code]) for code in b"(012NQR]}ablsteudo)\x81\x85\x86\x88\x90\x92\x93\x94"]
INSTRUCTIONS += [b"K\x01", b"h\x00", b"q\x00", b"U\x01a", b"ca\nb\n", b"\x8d" + b"\x7f" * 8]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(INSTRUCTIONS) | st.binary(max_size=3), max_size=12))
def test_a_malformed_pickle_raises_only_value_error(instructions):
    with contextlib.suppress(ValueError):
        read_pickle(io.BytesIO(b"]}" + b"".join(instructions) + b"."))


MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
TENSORS = {"matrix": MATRIX, "tied": MATRIX.T, "ids": np.arange(2)}


@pytest.mark.parametrize("archive", [False, True])
def test_tensors_that_share_a_storage_are_read(tmp_path, archive):
    torch_save(TENSORS, tmp_path / "weights.bin", archive=archive)
    np.testing.assert_equal(read_tensors(tmp_path / "weights.bin"), TENSORS)


@pytest.mark.parametrize("archive", [False, True])
@settings(max_examples=150)
@given(changes=st.dictionaries(st.integers(0, 2000), st.integers(0, 255), min_size=1, max_size=2))
def test_a_damaged_file_is_refused_or_gives_tensors_no_larger_than_itself(
    tmp_path, archive, changes
):
    file = tmp_path / "weights.bin"
    torch_save(TENSORS, file, archive=archive)
    data = bytearray(file.read_bytes())
    for index, byte in changes.items():
        data[index % len(data)] = byte
    file.write_bytes(data)
    with contextlib.suppress(ValueError):
        assert all(tensor.copy().nbytes <= len(data) for tensor in read_tensors(file).values())
