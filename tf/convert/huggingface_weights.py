"""Reads the weights of a Hugging Face Transformer-XL, and gives them our names and shapes.

PyTorch stores a linear layer as [out, in], and we store it as [in, out]. A tied weight has several
keys in their model, and a file may hold it under any of these keys.
"""

from pathlib import Path

import numpy as np

from ..nn.weight_specs import TAIL_BIASES, TAIL_WEIGHTS, ClusterNames, cluster_names, weight_specs
from ..system.errors import UserError
from .huggingface_config import HOW_TO_RESTORE, HuggingFaceConfig
from .tensor_files import read_tensors

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # The preferred first.

# Our name for each weight of a layer, and theirs.
_LAYER_KEYS = {
    "rel_attn/qkv/kernel": "dec_attn.qkv_net.weight",
    "rel_attn/r/kernel": "dec_attn.r_net.weight",
    "rel_attn/o/kernel": "dec_attn.o_net.weight",
    "rel_attn/LayerNorm/gamma": "dec_attn.layer_norm.weight",
    "rel_attn/LayerNorm/beta": "dec_attn.layer_norm.bias",
    "ff/layer_1/kernel": "pos_ff.CoreNet.0.weight",
    "ff/layer_1/bias": "pos_ff.CoreNet.0.bias",
    "ff/layer_2/kernel": "pos_ff.CoreNet.3.weight",
    "ff/layer_2/bias": "pos_ff.CoreNet.3.bias",
    "ff/LayerNorm/gamma": "pos_ff.layer_norm.weight",
    "ff/LayerNorm/beta": "pos_ff.layer_norm.bias",
}
_FREQUENCIES_KEY = "transformer.pos_emb.inv_freq"  # These are constants, which we compute.
_FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")
_GIT_LFS_POINTER = b"version https://git-lfs"
_MOST_PROBLEMS_SHOWN = 3


def read_weights(folder: Path, config: HuggingFaceConfig) -> dict[str, np.ndarray]:
    """Returns the weights by our names. Every key, shape and type must fit `config`."""
    tensors = {}
    for file in _weight_files(folder):
        tensors.update(_read_weight_file(file))

    translator = _Translator(tensors, config)
    translator.take_layers()
    translator.take_attention_biases()
    translator.take_embedding_and_softmax()

    problems = translator.problems()
    if problems:
        listed = "; ".join(problems[:_MOST_PROBLEMS_SHOWN])
        if len(problems) > _MOST_PROBLEMS_SHOWN:
            listed += f"; and {len(problems) - _MOST_PROBLEMS_SHOWN} more"
        raise UserError(
            f"The weights in {folder} do not fit its config.json: {listed}."
            " Both must come from one TransfoXLLMHeadModel."
        )
    return translator.weights


def _weight_files(folder: Path) -> list[Path]:
    """Returns the one file of weights, or its shards."""
    for name in WEIGHT_FILES:
        file = folder / name
        if file.exists():
            return [file]
        shards = sorted(folder.glob(f"{file.stem}-*-of-*{file.suffix}"))
        if shards:
            return shards
    raise UserError(f"{folder} has no {' or '.join(WEIGHT_FILES)}. Put the model's weights there.")


def _read_weight_file(file: Path) -> dict[str, np.ndarray]:
    with file.open("rb") as stream:
        if stream.read(len(_GIT_LFS_POINTER)) == _GIT_LFS_POINTER:
            raise UserError(f"{file} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
    try:
        tensors = read_tensors(file)
    except ValueError as error:
        raise UserError(f"{file} is damaged ({error!s:.200}). {HOW_TO_RESTORE}") from None
    # Early files use TensorFlow's names for LayerNorm's weights.
    return {
        key.replace("norm.gamma", "norm.weight").replace("norm.beta", "norm.bias"): tensor
        for key, tensor in tensors.items()
    }


class _Translator:
    """Takes each of our weights from their tensors, and notes what does not fit."""

    def __init__(self, tensors: dict[str, np.ndarray], config: HuggingFaceConfig) -> None:
        self.weights: dict[str, np.ndarray] = {}
        self._tensors = tensors
        self._model = config.model
        self._tied_projections = config.tied_projections
        self._specs = weight_specs(config.model)
        self._unused_keys = set(tensors) - {_FREQUENCIES_KEY}
        self._problems: list[str] = []

    def problems(self) -> list[str]:
        unexpected = [f"{key:.80} is unexpected" for key in sorted(self._unused_keys)]
        return [*dict.fromkeys(self._problems), *unexpected]

    def take_layers(self) -> None:
        for layer in range(self._model.n_layer):
            for name, key in _LAYER_KEYS.items():
                keys = [f"transformer.layers.{layer}.{key}"]
                self._take(f"layer_{layer}/{name}", keys, transposed=name.endswith("kernel"))

    def take_attention_biases(self) -> None:
        """Takes the paper's u and v. With untie_r, we stack those of all layers."""
        for name in ("r_w_bias", "r_r_bias"):
            layers = range(self._model.n_layer)
            keys = [f"transformer.layers.{layer}.dec_attn.{name}" for layer in layers]
            if self._model.untie_r:
                shape = self._specs[name].shape[1:]
                self.weights[name] = np.stack([self._tensor([key], shape) for key in keys])
            else:
                self._take(name, [f"transformer.{name}", *keys])

    def take_embedding_and_softmax(self) -> None:
        self._take(TAIL_WEIGHTS, ["crit.cluster_weight"])
        self._take(TAIL_BIASES, ["crit.cluster_bias"])
        for cluster, names in enumerate(cluster_names(self._model)):
            self._take_matrices(cluster, names)
            self._take_projections(cluster, names)
            self._take_softmax_bias(cluster, names)

    def _matrix_index(self, cluster: int) -> int:
        """Returns the number of a cluster's matrix. With div_val 1, all clusters share one."""
        return cluster if self._model.div_val > 1 else 0

    def _take_matrices(self, cluster: int, names: ClusterNames) -> None:
        index = self._matrix_index(cluster)
        embedding_key = f"transformer.word_emb.emb_layers.{index}.weight"
        softmax_key = f"crit.out_layers.{index}.weight"
        if self._model.tie_weight:
            self._take(names.embedding_matrix, [embedding_key, softmax_key])
        else:
            self._take(names.embedding_matrix, [embedding_key])
            self._take(names.softmax_matrix, [softmax_key])

    def _take_projections(self, cluster: int, names: ClusterNames) -> None:
        index = self._matrix_index(cluster)
        embedding_keys = [f"transformer.word_emb.emb_projs.{index}"]
        for other, is_tied in enumerate(self._tied_projections):
            if is_tied and self._matrix_index(other) == index:
                embedding_keys.append(f"crit.out_projs.{other}")
        self._take(names.embedding_projection, embedding_keys, transposed=True)

        is_tied = self._tied_projections[cluster]
        softmax_keys = embedding_keys if is_tied else [f"crit.out_projs.{cluster}"]
        self._take(names.softmax_projection, softmax_keys, transposed=True)

    def _take_softmax_bias(self, cluster: int, names: ClusterNames) -> None:
        if self._model.div_val > 1:
            self._take(names.softmax_bias, [f"crit.out_layers.{cluster}.bias"])
            return
        all_biases = self._tensor(["crit.out_layers.0.bias"], (self._model.vocab_size,))
        start, end = self._model.cluster_edges[cluster : cluster + 2]
        self.weights[names.softmax_bias] = all_biases[start:end]

    def _take(self, name: str | None, keys: list[str], *, transposed: bool = False) -> None:
        """Takes our weight `name`, unless this model has no such weight or it is already taken."""
        if name not in self._specs or name in self.weights:
            return
        shape = self._specs[name].shape
        if transposed:
            self.weights[name] = self._tensor(keys, shape[::-1]).T
        else:
            self.weights[name] = self._tensor(keys, shape)

    def _tensor(self, keys: list[str], shape: tuple[int, ...]) -> np.ndarray:
        """Returns the tensor that `keys` are tied to. After a problem, it returns zeros."""
        present = [key for key in keys if key in self._tensors]
        self._unused_keys.difference_update(present)
        problem = self._problem_with(present, shape) if present else f"{keys[0]} is missing"
        if problem:
            self._problems.append(problem)
            return np.broadcast_to(np.float32(0), shape)  # This takes no memory.
        return self._tensors[present[0]]

    def _problem_with(self, keys: list[str], shape: tuple[int, ...]) -> str | None:
        first = self._tensors[keys[0]]
        for key in keys:
            tensor = self._tensors[key]
            if tensor.shape != shape:
                return f"{key} is {list(tensor.shape)}, not {list(shape)}"
            if tensor.dtype.name not in _FLOAT_TYPES:
                return f"{key} has the type {tensor.dtype}"
            if tensor is not first and not np.array_equal(tensor, first):
                return f"{keys[0]} is tied to {key}, but they differ"
        return None
