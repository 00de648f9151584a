"""Hidden states and attention weights, against a model in NumPy that shares no code with ours."""

import collections

import numpy as np
import pytest
from numpy_model import NumpyModel, log_softmax
from support import read_weights, run_here
from tiny_models import WIKITEXT, write_model

import transformer_xl
from transformer_xl import UserError
from transformer_xl.checkpoints.model_folder import ModelFolder
from transformer_xl.config.model_options import ContextConfig

CONTEXT = "a dog ran in the shop "
TEXT = "the cat sat on a mat , a dog sat"
TOKENS = 11  # With the line end.
TGT_LEN = 4
MEM_LEN = 6


class RecordingModel(NumpyModel):
    """Reads a text, and records each layer's output and attention for each token."""

    def __init__(self, folder, context, text):
        weights = {name.removeprefix("transformer/"): w for name, w in read_weights(folder).items()}
        super().__init__(ModelFolder(folder).description().model, context, weights)
        self.states = collections.defaultdict(list)  # By layer. 0 is the embedding.
        self.attention = collections.defaultdict(list)  # [heads, visible keys] for each query.
        ids = WIKITEXT.lookup(text)
        for start in range(0, len(ids), context.tgt_len):
            self.hidden(ids[start : start + context.tgt_len])

    def layer(self, layer, seen, i):
        query = self.context.mem_len + i
        first_key = i if self.context.same_length else 0
        self.attention[layer].append(self._weights(layer, seen[first_key : query + 1]))
        if layer == 0:
            self.states[0].append(seen[query])
        self.states[layer + 1].append(super().layer(layer, seen, i))
        return self.states[layer + 1][-1]

    def _weights(self, layer, inputs):
        """The last of `inputs` is the query's."""
        heads = (self.config.n_head, self.config.d_head)
        projected = inputs @ self.weights[f"layer_{layer}/rel_attn/qkv/kernel"]
        queries, keys, _ = projected.reshape(-1, 3, *heads).swapaxes(0, 1)
        encoding = np.array([self.position(distance) for distance in range(len(inputs))[::-1]])
        positions = (encoding @ self.weights[f"layer_{layer}/rel_attn/r/kernel"]).reshape(
            -1, *heads
        )
        content = (queries[-1] + self.weights["r_w_bias"][layer]) * keys
        position = (queries[-1] + self.weights["r_r_bias"][layer]) * positions
        scores = (content + position).sum(axis=2).T / np.sqrt(self.config.d_head)
        return np.exp([log_softmax(head) for head in scores])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    context = ContextConfig(TGT_LEN, MEM_LEN, same_length=True, clamp_len=5)
    folder = tmp_path_factory.mktemp("model")
    return write_model(folder, context=context, ngram_rows=11, match_window=12)


@pytest.fixture(scope="module")
def model(folder):
    return transformer_xl.load(folder)


# Hidden states.


@pytest.mark.parametrize(("layer", "expected_layer"), [(0, 0), (1, 1), (2, 2), (-1, 2), (-3, 0)])
def test_the_hidden_states_of_each_layer_match_numpy(folder, model, layer, expected_layer):
    recorded = RecordingModel(folder, model._model.context, f"\n{TEXT}\n")
    states = model.hidden_states(TEXT, layer=layer)
    assert states.dtype == np.float32
    np.testing.assert_allclose(states, recorded.states[expected_layer][1:], atol=1e-4)


def test_a_layers_hidden_states_are_the_same_alone_and_in_a_batch(model):
    texts = [TEXT, "", "a dog ran", TEXT[4:]]
    together = model.hidden_states(texts, layer=1, batch_size=4)
    for text, states in zip(texts, together, strict=True):
        np.testing.assert_allclose(states, model.hidden_states(text, layer=1), atol=1e-4)


@pytest.mark.parametrize("layer", [3, -4, 1.0, True, None])
def test_a_layer_that_the_model_lacks_is_refused(model, layer):
    with pytest.raises(UserError, match="layer must be from 0, the embedding, to 2"):
        model.hidden_states(TEXT, layer=layer)


# Attention.


@pytest.mark.parametrize("same_length", [True, False])
@pytest.mark.parametrize("context", ["", CONTEXT])
def test_attention_matches_numpy(folder, model, same_length, context):
    if not same_length:
        model = transformer_xl.load(folder, same_length=False)
    weights = model.attention(TEXT, context=context)
    recorded = RecordingModel(folder, model._model.context, f"\n{context}{TEXT}\n")

    expected = np.zeros_like(weights)
    memory_keys = weights.shape[3] - TOKENS
    for layer, by_query in recorded.attention.items():
        for query, visible in enumerate(by_query[-TOKENS:]):
            end = memory_keys + query + 1
            expected[layer, :, query, end - visible.shape[1] : end] = visible
    np.testing.assert_allclose(weights, expected, atol=1e-5)


def test_attention_has_a_query_for_each_scored_token_and_keys_for_the_memory(model):
    assert model.score(TEXT).tokens == TOKENS
    assert model.attention(TEXT).shape == (2, 2, TOKENS, MEM_LEN + TOKENS)


def test_with_hide_empty_no_query_attends_to_the_memory_of_zeros(folder):
    weights = transformer_xl.load(folder, hide_empty=True).attention(TEXT)
    start_token = MEM_LEN - 1
    assert not weights[..., :start_token].any()
    assert weights[:, :, 0, start_token].all()
    np.testing.assert_allclose(weights.sum(axis=3), 1, atol=1e-5)


def test_attention_without_a_memory_has_the_start_token_as_its_first_key(folder):
    weights = transformer_xl.load(folder, mem_len=0).attention(TEXT)
    assert weights.shape[2:] == (TOKENS, 1 + TOKENS)
    np.testing.assert_allclose(weights.sum(axis=3), 1, atol=1e-5)


def test_attention_for_too_long_a_text_is_refused_at_once(model):
    with pytest.raises(UserError, match=r"attention weights needs about .* Give a shorter text"):
        model.attention("a " * 1_000_000)


def test_attention_traces_nothing_for_a_second_text(model):
    model.attention("a dog")
    model.attention(TEXT, context=CONTEXT)
    assert model._inspector._attention_recorder._segment.experimental_get_tracing_count() == 1


@pytest.mark.slow
def test_an_onnx_export_gives_only_its_last_layer(folder, model, tmp_path):
    run_here("export", "--format=onnx", f"--model_dir={folder}", f"--export_dir={tmp_path}/onnx")
    exported = transformer_xl.load(tmp_path / "onnx")
    last_layer = exported.hidden_states(TEXT, layer=2)
    np.testing.assert_allclose(last_layer, model.hidden_states(TEXT), atol=1e-4)
    with pytest.raises(UserError, match="cannot be read from an ONNX export"):
        exported.hidden_states(TEXT, layer=1)
    with pytest.raises(UserError, match="cannot be read from an ONNX export"):
        exported.attention(TEXT)
