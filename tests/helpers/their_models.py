"""Miniatures of Hugging Face's Transformer-XL folders, written without PyTorch."""

import collections
import io
import pickle
import struct
import sys
import types
import zipfile
from unittest import mock

import numpy as np
from tiny_models import WIKITEXT

CONFIG = {
    "model_type": "transfo-xl",
    "vocab_size": 30,
    "cutoffs": [8, 18],
    "div_val": 2,
    "n_layer": 2,
    "d_model": 12,
    "d_embed": 16,
    "n_head": 2,
    "d_head": 5,
    "d_inner": 20,
    "mem_len": 9,
    "clamp_len": 6,
    "tie_projs": [False, True, True],
}
_LAYER_SHAPES = {
    "dec_attn.qkv_net.weight": (30, 12),
    "dec_attn.r_net.weight": (10, 12),
    "dec_attn.o_net.weight": (12, 10),
    "dec_attn.r_w_bias": (2, 5),
    "dec_attn.r_r_bias": (2, 5),
    "pos_ff.CoreNet.0.weight": (20, 12),
    "pos_ff.CoreNet.0.bias": (20,),
    "pos_ff.CoreNet.3.weight": (12, 20),
    "pos_ff.CoreNet.3.bias": (12,),
    "dec_attn.layer_norm.weight": (12,),
    "dec_attn.layer_norm.bias": (12,),
    "pos_ff.layer_norm.weight": (12,),
    "pos_ff.layer_norm.bias": (12,),
}


def their_tokenizer(words=WIKITEXT.tokens):
    """Returns the attributes of their tokenizer, which is what vocab.pkl holds."""
    ids = collections.OrderedDict((word, i) for i, word in enumerate(words))
    counter = collections.Counter(words)
    return {"counter": counter, "lower_case": False, "idx2sym": list(words), "sym2idx": ids}


def their_weights(clusters=((8, 16), (10, 8), (12, 4))):
    """Returns random weights for `CONFIG`. `clusters` has the shape of each embedding matrix."""
    _, head_width = clusters[0]
    shapes = {
        f"transformer.layers.{layer}.{key}": shape
        for layer in (0, 1)
        for key, shape in _LAYER_SHAPES.items()
    }
    shapes["crit.cluster_weight"] = (2, head_width)
    shapes["crit.cluster_bias"] = (2,)
    shapes["crit.out_projs.0"] = (12, head_width)
    shapes["transformer.pos_emb.inv_freq"] = (6,)
    for i, (size, width) in enumerate(clusters):
        shapes[f"transformer.word_emb.emb_layers.{i}.weight"] = (size, width)
        shapes[f"transformer.word_emb.emb_projs.{i}"] = (12, width)
        shapes[f"crit.out_layers.{i}.bias"] = (size,)
    random = np.random.default_rng(0)
    return {key: 0.3 * random.standard_normal(shape, np.float32) for key, shape in shapes.items()}


def with_tied_names(weights):
    """Returns the weights as in a PyTorch state dict: a tied tensor under each of its keys."""
    state_dict = collections.OrderedDict(weights)
    for key, value in weights.items():
        is_tied_projection = ".emb_projs." in key and not key.endswith(".0")
        if ".emb_layers." in key or is_tied_projection:
            state_dict[key.replace("transformer.word_emb.emb_", "crit.out_")] = value
    return state_dict


# Pickle stores a class by its module and name, so these mocks give the same bytes as PyTorch's own.
_STORAGE_CLASSES = {
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
}
_TORCH = types.ModuleType("torch")
for _name in _STORAGE_CLASSES.values():
    setattr(_TORCH, _name, type(_name, (), {"__module__": "torch"}))
_TORCH_UTILS = types.ModuleType("torch._utils")
_TORCH_UTILS._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})
_LEGACY_HEADER = (119547037146038801333356, 1001, {"little_endian": True})


class _TensorPickler(pickle.Pickler):
    """Pickles each array as a view of a storage, and collects the storages by their names."""

    def __init__(self, file, *, archive):
        super().__init__(file, protocol=2)
        self.storages = {}
        self._names = {}  # By the id of the storage's array.
        self._archive = archive

    def reducer_override(self, array):
        if not isinstance(array, np.ndarray):
            return NotImplemented
        base = array if array.base is None else array.base
        offset = (array.ctypes.data - base.ctypes.data) // array.itemsize
        strides = tuple(stride // array.itemsize for stride in array.strides)
        storage = types.SimpleNamespace(array=base)
        arguments = (storage, offset, array.shape, strides, False, collections.OrderedDict())
        return _TORCH_UTILS._rebuild_tensor_v2, arguments

    def persistent_id(self, storage):
        if not isinstance(storage, types.SimpleNamespace):
            return None
        name = self._names.setdefault(id(storage.array), str(len(self._names)))
        self.storages[name] = storage.array
        storage_class = getattr(_TORCH, _STORAGE_CLASSES[storage.array.dtype.name])
        fields = ("storage", storage_class, name, "cpu", storage.array.size)
        return fields if self._archive else (*fields, None)


def torch_save(value, path, *, archive):
    """Writes as `torch.save` does, with arrays for tensors: a zip `archive` or the older form."""
    pickled = io.BytesIO()
    pickler = _TensorPickler(pickled, archive=archive)
    with mock.patch.dict(sys.modules, {"torch": _TORCH, "torch._utils": _TORCH_UTILS}):
        pickler.dump(value)
    storages = dict(sorted(pickler.storages.items()))
    write = _write_archive if archive else _write_legacy_file
    write(path, pickled.getvalue(), storages)


def _write_archive(path, pickled, storages):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("saved/data.pkl", pickled)
        for name, array in storages.items():
            member = zipfile.ZipInfo(f"saved/data/{name}")
            member.extra = b"FB\x03\x00ZZZ"  # PyTorch pads each member's header.
            file.writestr(member, array.tobytes("A"))


def _write_legacy_file(path, pickled, storages):
    with path.open("wb") as file:
        for part in _LEGACY_HEADER:
            pickle.dump(part, file, protocol=2)
        file.write(pickled)
        pickle.dump(list(storages), file, protocol=2)
        for array in storages.values():
            file.write(struct.pack("<q", array.size) + array.tobytes("A"))
