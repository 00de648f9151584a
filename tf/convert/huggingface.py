"""Finds a Hugging Face Transformer-XL, and reads its config, weights and vocabulary."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints.description import Description
from ..config.model_options import ContextConfig, ModelConfig
from ..nn import memory_estimate
from ..nn.weight_specs import TAIL_BIASES, TAIL_WEIGHTS, cluster_names, layer_specs, weight_specs
from ..system.console import log
from ..system.errors import UserError
from ..system.files import read_json
from ..vocabulary import Vocabulary
from .tensor_files import read_object, read_tensors

# What Hugging Face assumes for a key that config.json leaves out. The first have our names.
_MODEL = {"n_layer": 18, "d_model": 1024, "d_embed": 1024, "n_head": 16, "d_head": 64}
_MODEL |= {"d_inner": 4096, "div_val": 4, "untie_r": True, "pre_lnorm": False, "vocab_size": 267735}
_DEFAULTS: dict[str, Any] = _MODEL | {"cutoffs": [20000, 40000, 200000], "layer_norm_epsilon": 1e-5}
_DEFAULTS |= {"tie_word_embeddings": True, "proj_share_all_but_first": True}
_CONTEXT: dict[str, Any] = {"tgt_len": 128, "mem_len": 1600, "same_length": True, "clamp_len": 1000}
_ONLY_SUPPORTED = {"model_type": "transfo-xl", "attn_type": 0}
_WITH_BIAS = ("dec_attn.layer_norm", "pos_ff.CoreNet.0", "pos_ff.CoreNet.3", "pos_ff.layer_norm")
_LAYER_KEYS = [  # In the order of `layer_specs`.
    *(f"dec_attn.{net}_net.weight" for net in ("qkv", "r", "o")),
    *(f"{part}.{kind}" for part in _WITH_BIAS for kind in ("weight", "bias")),
]
_FLOATS = ("float64", "float32", "float16", "bfloat16")
_MAX_CONFIG_BYTES = 2**24
# Each in the order of preference.
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
VOCABULARIES = ("vocab.pkl", "vocab.bin", "vocab.txt", "vocab.json")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SHARD = re.compile(r"\w+-\d+-of-\d+\.\w+", re.ASCII)
_AGAIN = "Copy or download the folder again."


def read_model(
    name: str, revision: str | None = None
) -> tuple[Description, Vocabulary, dict[str, np.ndarray]]:
    """`name` is a folder, or an id on the hub. The weights come under our names, all checked."""
    path = model_folder(name, revision, _read_config)
    if not (path / "config.json").is_file():
        raise UserError(f"{path} has no config.json. Name a Hugging Face model's folder.")
    config, context, tied = _read_config(path / "config.json")
    if (file := next(filter(Path.is_file, map(path.joinpath, VOCABULARIES)), None)) is None:
        raise UserError(f"{path} has no {' or '.join(VOCABULARIES)}. Put the model's there.")
    words, lower_case = _read_words(file)
    style = "lm1b" if "<S>" in words and "<eos>" not in words else None
    vocabulary = Vocabulary.from_words(_mended(words), style=style, lower_case=lower_case)
    vocabulary = dataclasses.replace(vocabulary, cutoffs=config.cutoffs, public_order=True)
    if len(vocabulary) != config.vocab_size:
        raise UserError(
            f"The vocabulary in {path} has {len(vocabulary)} words, and the model"
            f" {config.vocab_size}. Put the model's own vocabulary there."
        )
    memory_estimate.require_memory(
        2 * memory_estimate.weight_bytes(config), f"Importing {path}", "Free some memory."
    )
    weights, faults = _under_our_names(_read_weights(path), config, tied)
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UserError(
            f"The weights in {path} do not fit its config.json: {'; '.join(faults[:3])}{more}."
            " Both must come from one TransfoXLLMHeadModel."
        )
    return Description(config, context, vocabulary.fingerprint), vocabulary, weights


def _read_config(file: Path) -> tuple[ModelConfig, ContextConfig, list[bool]]:
    """The model, its context, and for each cluster whether it uses the embedding's projection."""
    if file.stat().st_size > _MAX_CONFIG_BYTES:
        raise UserError(f"{file} is too large to be a model's config. {_AGAIN}")
    given = read_json(file, {}, fix=_AGAIN)
    for name, value in _ONLY_SUPPORTED.items():
        if given.get(name, value) != value:
            raise UserError(f"{file} has {name}={given[name]!s:.80}. Only {value} can be imported.")
    older = {"n_token": "vocab_size", "tie_weight": "tie_word_embeddings"}
    fields = _DEFAULTS | {new: given[old] for old, new in older.items() if old in given} | given
    try:
        usual = [False] + [fields["proj_share_all_but_first"]] * len(fields["cutoffs"])
        tied = list(map(bool, fields.get("tie_projs") or usual))
        config = ModelConfig(
            **{name: fields[name] for name in (*_MODEL, "layer_norm_epsilon")},
            tie_weight=fields["tie_word_embeddings"],
            proj_share_all_but_first=all(tied[1:]),
            cutoffs=(0, *fields["cutoffs"], fields["vocab_size"]),
        )
        if len(tied) != len(usual):
            raise ValueError("tie_projs must have one item more than cutoffs")
        theirs = {name: given.get(name, default) for name, default in _CONTEXT.items()}
        theirs["clamp_len"] = max(-1, theirs["clamp_len"])
        context = ContextConfig(**theirs)
    except (TypeError, ValueError, UserError) as error:
        raise UserError(f"{file} describes no valid model: {error!s:.300}") from None
    # Their same_length window counts the token itself, and ours only those before it.
    mem_len = max(0, context.mem_len - context.same_length)
    return config, dataclasses.replace(context, mem_len=mem_len), tied


def _read_weights(path: Path) -> dict[str, np.ndarray]:
    for whole in (path / name for name in WEIGHTS):
        shards = sorted(path.glob(f"{whole.stem}-*-of-*{whole.suffix}"))
        if files := [whole] if whole.exists() else shards:
            break
    else:
        raise UserError(f"{path} has no {' or '.join(WEIGHTS)}. Put the model's weights there.")
    tensors: dict[str, np.ndarray] = {}
    for file in files:
        try:
            tensors |= read_tensors(file)
        except ValueError as error:
            with file.open("rb") as stream:
                pointer = stream.read(23) == b"version https://git-lfs"
            cause = "it is a Git LFS pointer: run `git lfs pull`" if pointer else f"{error!s:.200}"
            raise UserError(f"{file} is damaged ({cause}). {_AGAIN}") from None
    # Early files have TensorFlow's names for these.
    return {
        key.replace("norm.gamma", "norm.weight").replace("norm.beta", "norm.bias"): tensor
        for key, tensor in tensors.items()
    }


def _under_our_names(
    tensors: dict[str, np.ndarray], config: ModelConfig, tied: list[bool]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Our variables, and what is wrong with their tensors."""
    shapes = {name: spec.shape for name, spec in weight_specs(config).items()}
    ours: dict[str, np.ndarray] = {}
    faults, unused = [], set(tensors) - {"transformer.pos_emb.inv_freq"}

    def find(shape: tuple[int, ...], *keys: str) -> np.ndarray:
        """Tied weights have several keys, of which a file may hold any."""
        held = [key for key in keys if key in tensors]
        unused.difference_update(held)
        wrong = [] if held else [f"{keys[0]} is missing"]
        for key, tensor in ((key, tensors[key]) for key in held):
            if tensor.shape != shape:
                wrong.append(f"{key} is {list(tensor.shape)}, not {list(shape)}")
            elif tensor.dtype.name not in _FLOATS:
                wrong.append(f"{key} has the type {tensor.dtype}")
            elif key != held[0] and not np.array_equal(tensor, tensors[held[0]]):
                wrong.append(f"{held[0]} is tied to {key}, but they differ")
        faults.extend(wrong)
        return np.zeros(0) if wrong else tensors[held[0]]

    def take(name: str | None, *keys: str, transposed: bool = False) -> None:
        if name in shapes and name not in ours:
            shape = shapes[name]
            ours[name] = find(shape[::-1], *keys).T if transposed else find(shape, *keys)

    layers = [f"transformer.layers.{i}." for i in range(config.n_layer)]
    for i, layer in enumerate(layers):
        for name, key in zip(layer_specs(config), _LAYER_KEYS, strict=True):
            take(f"layer_{i}/{name}", layer + key, transposed=name.endswith("kernel"))
    for name in ("r_w_bias", "r_r_bias"):
        keys = [f"{layer}dec_attn.{name}" for layer in layers]
        if config.untie_r:
            own = [find(shapes[name][1:], key) for key in keys]
            ours[name] = np.zeros(0) if faults else np.stack(own)
        take(name, f"transformer.{name}", *keys)

    take(TAIL_WEIGHTS, "crit.cluster_weight")
    take(TAIL_BIASES, "crit.cluster_bias")
    one_table = config.div_val == 1
    for i, names in enumerate(cluster_names(config)):
        n = 0 if one_table else i
        tables = [f"transformer.word_emb.emb_layers.{n}.weight", f"crit.out_layers.{n}.weight"]
        take(names.embedding_matrix, *tables[: 2 if config.tie_weight else 1])
        take(names.softmax_matrix, tables[1])
        shared = [f"transformer.word_emb.emb_projs.{n}"]
        shared += [f"crit.out_projs.{j}" for j, t in enumerate(tied) if t and (one_table or j == i)]
        take(names.embedding_projection, *shared, transposed=True)
        own_keys = shared if tied[i] else [f"crit.out_projs.{i}"]
        take(names.softmax_projection, *own_keys, transposed=True)
        if one_table:
            bias = find((config.vocab_size,), "crit.out_layers.0.bias")
            ours[names.softmax_bias] = bias[slice(*config.cluster_edges[i : i + 2])]
        take(names.softmax_bias, f"crit.out_layers.{i}.bias")
    return ours, [*dict.fromkeys(faults), *(f"{key:.80} is unexpected" for key in sorted(unused))]


def _read_words(file: Path) -> tuple[list[str], bool]:
    """The words in id order, and whether text is put in lower case first."""
    if file.suffix == ".txt":
        return list(Vocabulary.open(file).tokens), False
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
        is_json = file.suffix == ".json"
        state = {"sym2idx": read_json(file, {}, fix=_AGAIN)} if is_json else read_object(file)
        # A tokenizer that was loaded and saved again has only sym2idx.
        ids = state.get("sym2idx") or {
            word: i for i, word in enumerate(state["idx2sym"]) if isinstance(word, str)
        }
        by_id = {i: word for word, i in ids.items() if isinstance(i, int)}
        words = [by_id[i] for i in range(len(ids))]
        if "".join(words).encode():  # This fails on half a character.
            return words, state.get("lower_case") is True
    raise UserError(f"{file} holds no Transformer-XL vocabulary. {_AGAIN}")


def _mended(words: list[str]) -> list[str]:
    """Undoes reading UTF-8 as Latin-1, which made the published vocabulary spell café cafÃ©.

    Real words are seldom valid UTF-8 when so read, so a vocabulary is mended only if most are.
    """
    foreign, mended = [word for word in words if not word.isascii()], {}
    for word in foreign:
        with contextlib.suppress(UnicodeError):
            mended[word] = word.encode("latin-1").decode()
    result = [mended.get(word, word) for word in words]
    if 2 * len(mended) <= len(foreign):
        return words
    log.info("Mended %d words of the vocabulary, which were UTF-8 read as Latin-1", len(mended))
    counts = collections.Counter(result)
    return [new if counts[new] == 1 else old for old, new in zip(words, result, strict=True)]


def model_folder(name: str, revision: str | None, check_config: Callable[[Path], object]) -> Path:
    """`check_config` sees config.json first, so that no other kind of model is downloaded."""
    if (path := Path(name).expanduser()).exists():
        if revision:
            raise UserError(f"--revision is for a model on the hub, and {path} is on this machine.")
        return path if path.is_dir() else path.parent
    if not _HUB_ID.fullmatch(name):
        raise UserError(f"{path} does not exist. Name a folder, or a model on the hub: OWNER/NAME.")
    log.info("%s is no folder here, so it is taken from the Hugging Face hub", name)
    config = _download(name, revision, ["config.json"])
    check_config(config)
    commit = config.parent.name  # So that all files are of one version.
    _download(name, commit, VOCABULARIES)
    weights = _download(name, commit, [*WEIGHTS, *(f"{file}.index.json" for file in WEIGHTS)])
    if weights.suffix == ".json":
        shards = read_json(weights, {"weight_map": dict}, fix="Try another --revision.")
        for shard in sorted({s for s in shards["weight_map"].values() if isinstance(s, str)}):
            if _SHARD.fullmatch(shard):
                _download(name, commit, [shard])
    return config.parent


def _download(repository: str, revision: str | None, choices: Sequence[str]) -> Path:
    """The first of these files that the repository has, in the hub's cache on this machine."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ModuleNotFoundError:
        raise UserError(
            f"{repository} is no folder, and a download needs the huggingface_hub package:"
            ' pip install ".[import]"'
        ) from None
    for file in choices:
        try:
            return Path(hf_hub_download(repository, file, revision=revision))
        except errors.EntryNotFoundError as error:  # Also when offline, and not in the cache.
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            failure: BaseException = cause or error
        except Exception as error:  # Its versions use different HTTP clients.
            failure = error
            break
    reason = str(failure).strip().partition("\n")[0].rstrip(".")
    raise UserError(
        f"{repository} is no folder, and its {' or '.join(choices)} cannot be had from the hub"
        f" ({reason}). Check the name and the connection, or import a downloaded folder."
    )
