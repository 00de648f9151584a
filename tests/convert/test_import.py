"""`import`, on folders that are written here in Hugging Face's layout."""

import itertools
import json
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file
from support import read_weights, run_here, shared
from their_models import CONFIG, their_tokenizer, their_weights, torch_save, with_tied_names
from tiny_models import WIKITEXT

import transformer_xl
from transformer_xl.checkpoints.model_folder import ModelFolder
from transformer_xl.config.model_options import ContextConfig
from transformer_xl.convert import huggingface
from transformer_xl.vocabulary import Vocabulary

TOKENIZER = their_tokenizer()


@pytest.fixture
def source(tmp_path):
    """A Hugging Face model's folder."""
    folder = tmp_path / "theirs"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "vocab.pkl").write_bytes(pickle.dumps(TOKENIZER))
    save_file(their_weights(), folder / "model.safetensors")
    return folder


def imported(source):
    run_here("import", source, f"--model_dir={source.parent / 'ours'}")
    return source.parent / "ours"


def refusal(source):
    """Returns the message of an import that fails, after checking that it left nothing behind."""
    result = run_here("import", source, f"--model_dir={source.parent / 'ours'}", status=1)
    assert list(source.parent.iterdir()) == [source]
    return result.stderr


def test_an_imported_model_scores_a_text(source):
    score = transformer_xl.load(imported(source)).score("a well-known shop")
    assert (score.tokens, score.unknown) == (6, 0) and score.log_prob < 0


def test_their_settings_and_defaults_become_ours(source):
    description = ModelFolder(imported(source)).description()
    assert description.context == ContextConfig(128, 8, same_length=True, clamp_len=6)
    assert description.model.layer_norm_epsilon == 1e-5


def test_weights_get_our_names_and_shapes(source):
    theirs = their_weights()
    ours = read_weights(imported(source))
    expected = {
        "layer_1/rel_attn/qkv/kernel": theirs["transformer.layers.1.dec_attn.qkv_net.weight"].T,
        "adaptive_embed/cutoff_2/proj_W": theirs["transformer.word_emb.emb_projs.2"].T,
        "adaptive_softmax/cutoff_0/proj": theirs["crit.out_projs.0"].T,
        "r_r_bias": [theirs[f"transformer.layers.{i}.dec_attn.r_r_bias"] for i in (0, 1)],
    }
    for name, value in expected.items():
        np.testing.assert_array_equal(ours[f"transformer/{name}"], value)


def test_every_learnt_number_is_imported_once(source):
    def sorted_numbers(weights):
        return np.sort(np.concatenate(list(weights.values()), axis=None))

    theirs = their_weights()
    del theirs["transformer.pos_emb.inv_freq"]
    ours = read_weights(imported(source))
    np.testing.assert_array_equal(sorted_numbers(ours), sorted_numbers(theirs))


def test_an_imported_vocabulary_is_marked_as_public(source):
    assert Vocabulary.load(imported(source)).public_order


def two_shards(weights):
    items = list(weights.items())
    return {1: dict(items[::2]), 2: dict(items[1::2])}


def test_div_val_1_is_imported_from_bfloat16_shards_with_only_the_softmaxs_key(source):
    theirs = their_weights(clusters=[(30, 16)])
    theirs = {key: value.astype(ml_dtypes.bfloat16) for key, value in theirs.items()}
    theirs["crit.out_layers.0.weight"] = theirs.pop("transformer.word_emb.emb_layers.0.weight")
    (source / "config.json").write_text(json.dumps(CONFIG | {"div_val": 1}))
    (source / "model.safetensors").unlink()
    for number, shard in two_shards(theirs).items():
        save_file(shard, source / f"model-{number}-of-2.safetensors")

    ours = read_weights(imported(source))
    expected = {
        "adaptive_embed/lookup_table": theirs["crit.out_layers.0.weight"],
        "adaptive_softmax/cutoff_1/b": theirs["crit.out_layers.0.bias"][8:18],
    }
    for name, value in expected.items():
        np.testing.assert_array_equal(ours[f"transformer/{name}"], value.astype(np.float32))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("crit.cluster_bias", None, "crit.cluster_bias is missing"),
        ("crit.out_projs.0", np.zeros((16, 12), np.float32), "is [16, 12], not [12, 16]"),
        ("crit.cluster_bias", np.zeros(2, np.int8), "has the type int8"),
        ("score.weight", np.zeros(2, np.float32), "score.weight is unexpected"),
        ("crit.out_projs.1", np.zeros((12, 8), np.float32), "but they differ"),
    ],
)
def test_every_key_and_shape_is_checked(source, key, value, message):
    weights = their_weights() | {key: value}
    if value is None:
        del weights[key]
    save_file(weights, source / "model.safetensors")
    assert message in refusal(source)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "not valid JSON"),
        ("config.json", {"model_type": "gpt2"}, "model_type=gpt2"),
        ("config.json", {"tie_projs": [False]}, "one item more than cutoffs"),
        ("config.json", {"attn_type": 1}, "attn_type=1"),
        ("config.json", {"pre_lnorm": "yes"}, "pre_lnorm must be"),
        ("config.json", {"layer_norm_epsilon": 0}, "must be above 0"),
        ("config.json", {"d_model": 2**16, "n_layer": 1024, "d_inner": 2**20}, "GB are free"),
        ("config.json", {"n_layer": "2"}, "n_layer must be"),
        ("config.json", {"cutoffs": [18, 8]}, "must rise"),
        ("config.json", {"n_layer": 100_000_000}, "n_layer must be at most 1024"),
        ("config.json", {"mem_len": 10**12}, "mem_len must be at most"),
        ("config.json", {"cutoffs": [float("inf")]}, "must be a list of up to"),
        ("config.json", {"layer_norm_epsilon": float("nan")}, "must be above 0"),
        ("model.safetensors", None, "no model.safetensors or pytorch_model.bin"),
        ("model.safetensors", b"version https://git-lfs", "git lfs pull"),
        ("model.safetensors", b"\x08\0\0\0\0\0\0\0{", "damaged"),
        ("vocab.pkl", None, "no vocab.pkl"),
        ("vocab.pkl", pickle.dumps(TOKENIZER)[:-40], "holds no Transformer-XL vocabulary"),
        ("vocab.pkl", pickle.dumps([1, 2]), "holds no Transformer-XL vocabulary"),
        ("vocab.pkl", pickle.dumps({"idx2sym": ["a"]}), "1 words, but the model has 30"),
    ],
    ids=itertools.count(),
)
def test_a_bad_file_is_named(source, name, content, message):
    (source / name).unlink()
    if content:
        data = content if isinstance(content, bytes) else json.dumps(CONFIG | content).encode()
        (source / name).write_bytes(data)
    assert message in refusal(source)


def test_a_missing_library_is_named(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert "pip install safetensors" in refusal(source)


def test_a_folder_in_use_is_left_alone(source):
    assert "already exists" in run_here("import", source, f"--model_dir={source}", status=1).stderr


def test_the_new_folder_must_be_named(source):
    assert "--model_dir" in run_here("import", source, status=1).stderr


@pytest.mark.parametrize("form", ["torch zip", "torch legacy", "saved again", "json", "text"])
def test_each_form_of_the_vocabulary_is_read(source, form):
    (source / "vocab.pkl").unlink()
    if form.startswith("torch"):
        torch_save(TOKENIZER, source / "vocab.bin", archive=form == "torch zip")
    elif form == "json":
        (source / "vocab.json").write_text(json.dumps(WIKITEXT.ids, sort_keys=True))
    elif form == "saved again":
        (source / "vocab.pkl").write_bytes(pickle.dumps(TOKENIZER | {"idx2sym": []}))
    else:
        (source / "vocab.txt").write_text("\n".join(WIKITEXT.tokens), encoding="utf-8")
    vocabulary = Vocabulary.load(imported(source))
    assert (vocabulary.tokens, vocabulary.style) == (WIKITEXT.tokens, "wikitext")


class TouchesAFile:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_code_in_the_vocabularys_pickle_is_not_run(source, tmp_path):
    data = pickle.dumps({"first": TouchesAFile(tmp_path / "ran")} | TOKENIZER)
    (source / "vocab.pkl").write_bytes(data)
    assert Vocabulary.load(imported(source)).tokens == WIKITEXT.tokens
    assert not (tmp_path / "ran").exists()
    pickle.loads(data)  # This shows that the file would have run the code.
    assert (tmp_path / "ran").exists()


def test_code_among_the_weights_is_refused_and_not_run(source, tmp_path):
    (source / "model.safetensors").unlink()
    weights = {"first": TouchesAFile(tmp_path / "ran")} | their_weights()
    torch_save(weights, source / "pytorch_model.bin", archive=False)
    assert "something other than tensors" in refusal(source)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("archive", [False, True])
def test_pytorch_files_give_the_weights_that_safetensors_give(source, archive):
    expected = read_weights(imported(source).rename(source / "first"))
    (source / "model.safetensors").unlink()
    theirs = their_weights()
    for key, value in theirs.items():
        if "net.weight" in key:  # Converted from TensorFlow: a transposed view.
            theirs[key] = np.asfortranarray(value)
        if key.endswith("bias"):  # A slice of a larger storage.
            theirs[key] = np.concatenate([value + 1, value])[len(value) :]
    torch_save(with_tied_names(theirs), source / "pytorch_model.bin", archive=archive)
    np.testing.assert_equal(read_weights(imported(source)), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_pytorch_shards_in_16_bits_are_read(source, dtype):
    (source / "model.safetensors").unlink()
    theirs = {key: value.astype(dtype) for key, value in their_weights().items()}
    for number, shard in two_shards(theirs).items():
        torch_save(shard, source / f"pytorch_model-{number}-of-2.bin", archive=number == 2)
    found = read_weights(imported(source))["transformer/adaptive_softmax/cutoff_0/proj"]
    np.testing.assert_array_equal(found, theirs["crit.out_projs.0"].T.astype(np.float32))


@pytest.mark.parametrize("damage", ["archive cut", "plain cut", "archive changed"])
def test_a_damaged_pytorch_file_is_named(source, damage):
    (source / "model.safetensors").unlink()
    file = source / "pytorch_model.bin"
    weights = their_weights()
    torch_save(weights, file, archive="archive" in damage)
    data = file.read_bytes()
    bias = weights["crit.cluster_bias"].tobytes()
    file.write_bytes(data[:-4] if "cut" in damage else data.replace(bias, bias[::-1]))
    assert "pytorch_model.bin is damaged" in refusal(source)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (["cafÃ©", "Ã\xa0", "â\x80\x93"], ["café", "à", "–"]),
        (["cafÃ©", "Ã\x83Â©", "Ã©"], ["café", "Ã©", "é"]),  # The corpus has such words too.
        (["café", "Ã©", "東京"], ["café", "Ã©", "東京"]),
        (["cafÃ©", "Ã©", "café"], ["cafÃ©", "é", "café"]),
    ],
)
def test_utf8_that_was_read_as_latin1_is_repaired(source, stored, expected):
    words = [*WIKITEXT.tokens[:-3], *stored]
    (source / "vocab.pkl").write_bytes(pickle.dumps(their_tokenizer(words)))
    assert Vocabulary.load(imported(source)).tokens[-3:] == expected


@pytest.mark.slow
def test_every_word_of_wikitext_103_is_repaired(source):
    counts = shared("corpora/wikitext-103/train-word-counts.txt").read_text(encoding="utf-8")
    words = [line.split()[0] for line in counts.splitlines()]
    stored = [word.encode().decode("latin-1") for word in words]
    assert sum(map(str.__ne__, words, stored)) == 10_354
    config = CONFIG | {"vocab_size": len(words), "cutoffs": [8, 18]}
    (source / "config.json").write_text(json.dumps(config))
    save_file(their_weights([(8, 16), (10, 8), (len(words) - 18, 4)]), source / "model.safetensors")
    (source / "vocab.pkl").write_bytes(pickle.dumps({"idx2sym": stored}))
    assert Vocabulary.load(imported(source)).tokens == words


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("a"), inner),
    max_leaves=4,
)
KEYS = [
    *CONFIG,
    "tgt_len",
    "same_length",
    "layer_norm_epsilon",
    "n_token",
    "tie_weight",
    "pre_lnorm",
]


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from(KEYS), JSON, min_size=1, max_size=2))
def test_any_config_is_read_or_refused(source, changes):
    (source / "config.json").write_text(json.dumps(CONFIG | changes))
    try:
        config = huggingface.read_model(str(source)).description.model
    except transformer_xl.UserError as error:
        assert str(source) in str(error) and len(str(error)) < 1000
    else:
        assert (config.n_layer, config.d_model, config.cutoffs) == (2, 12, (0, 8, 18, 30))
