"""The graphs, under the one runner, against the NumPy model."""

import dataclasses

import numpy as np
import onnx
import pytest
from numpy_model import VARIANTS, NumpyModel
from onnx.reference import ReferenceEvaluator

from transformer_xl.checkpoints import onnx_folder
from transformer_xl.config.model_options import ContextConfig, ModelConfig
from transformer_xl.convert.onnx_graphs import write_graphs
from transformer_xl.inference.onnx_backend import OnnxBackend
from transformer_xl.inference.runner import RunnerConfig, whole_distribution
from transformer_xl.nn.weight_specs import weight_specs

CONFIG = ModelConfig(2, 16, 16, 2, 6, 24, vocab_size=30, cutoffs=(0, 8, 16, 30))
EMBEDDINGS = {
    "full_softmax": {"cutoffs": ()},
    "one_cluster": {"cutoffs": (0, 30)},
    "ngrams_of_five": {"ngram_rows": 7, "ngram_order": 5, "div_val": 2},
    "match_model_with_full_softmax": {"match_window": 5, "ngram_rows": 7, "cutoffs": ()},
    "untied": {"tie_weight": False, "untie_r": True},
    "projected": {"d_embed": 12, "proj_share_all_but_first": True},
    "projected_full_softmax": {"d_embed": 12, "cutoffs": ()},
    "div_val": {"div_val": 2, "proj_share_all_but_first": True},
    "div_val_untied": {"div_val": 2, "tie_weight": False, "proj_same_dim": False},
}
MODELS = VARIANTS | EMBEDDINGS
CONTEXTS = {
    "same_length": ContextConfig(4, 7, True, 5),
    "as_in_training": ContextConfig(4, 6),
    "memory_shorter_than_a_segment": ContextConfig(5, 2),
    "no_memory": ContextConfig(4, 0),
    "itself_alone": ContextConfig(4, 0, True),
    "far": ContextConfig(11, 3000),
}
IDS = np.random.default_rng(1).integers(30, size=(3, 23), dtype=np.int32)
IDS[0, 11:] = IDS[0, 1:13]  # A repeat, so that a match model finds matches of every order.


def exported(folder, *, int8=False, draw=None, **changes):
    config = dataclasses.replace(CONFIG, **changes)
    random = np.random.default_rng(0)
    draw = draw or (lambda spec: random.normal(spec.init == "ones", 0.25, spec.shape))
    weights = {name: np.float32(draw(spec)) for name, spec in weight_specs(config).items()}
    write_graphs(config, weights.__getitem__, folder, int8=int8)
    onnx_folder.describe(folder, config, {}, int8=int8)
    return OnnxBackend(folder, config), weights


def expected_losses(backend, weights, context, ids=IDS):
    cuts = range(context.tgt_len, ids.shape[1] - 1, context.tgt_len)
    found = []
    for row in ids:
        model = NumpyModel(backend.config, context, weights)
        found.append(
            np.hstack(list(map(model.losses, np.split(row[:-1], cuts), np.split(row[1:], cuts))))
        )
    return np.array(found)


def losses(backend, context, ids=IDS, **layout):
    return (
        backend.runner(RunnerConfig(len(ids), context, **layout))
        .read(ids[:, :-1], ids[:, 1:])
        .losses
    )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("plain"), ngram_rows=11, match_window=12)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_is_the_numpy_model_in_segments_and_in_steps(name, tmp_path):
    backend, weights = exported(tmp_path, **MODELS[name])
    context = CONTEXTS["same_length"]
    expected = expected_losses(backend, weights, context)
    np.testing.assert_allclose(losses(backend, context), expected, atol=2e-5)
    runner = backend.runner(RunnerConfig(3, context))
    for position in range(IDS.shape[1] - 1):
        log_probs = whole_distribution(runner.decode(IDS[:, position]), backend.config)
        found = -log_probs[np.arange(3), IDS[:, position + 1]]
        np.testing.assert_allclose(found, expected[:, position], atol=2e-5)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_stays_close_in_8_bits_and_uses_standard_operators(name, tmp_path):
    backend, weights = exported(tmp_path, int8=True, **MODELS[name])
    context = CONTEXTS["as_in_training"]
    errors = np.abs(losses(backend, context) - expected_losses(backend, weights, context))
    assert 1e-4 < errors.mean() < 0.06
    for graph in tmp_path.glob("*.onnx"):
        onnx.checker.check_model(graph, full_check=True)
        assert {node.domain for node in onnx.load(graph).graph.node} == {""}


@pytest.mark.parametrize("name", CONTEXTS)
def test_every_context_is_the_numpy_models(name, plain):
    context = CONTEXTS[name]
    ids = IDS[:1, :3] if name == "far" else IDS
    expected = expected_losses(*plain, context, ids)
    np.testing.assert_allclose(losses(plain[0], context, ids), expected, atol=2e-5)


def test_a_hidden_empty_memory_is_no_memory(plain):
    expected = expected_losses(*plain, ContextConfig(22, 0))
    found = losses(plain[0], ContextConfig(3, 40), hide_empty=True)
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("read", [3, 17])
def test_one_texts_snapshot_serves_many_and_more_than_once(read, plain):
    context = CONTEXTS["same_length"]
    ids = np.hstack([np.tile(IDS[0, :read], (3, 1)), IDS[:, read:]])
    expected = expected_losses(*plain, context, ids)[:, read:]
    one = plain[0].runner(RunnerConfig(1, dataclasses.replace(context, tgt_len=9)))
    one.read(ids[:1, :read])
    state = one.snapshot()
    for runner in (one, one, plain[0].runner(RunnerConfig(3, context))):
        runner.restore(state)
        rows = ids[: runner.config.batch_size, read:]
        found = runner.read(rows[:, :-1], rows[:, 1:]).losses
        np.testing.assert_allclose(found, expected[: len(rows)], atol=2e-5)


def test_in_8_bits_a_text_scores_the_same_beside_any_other(tmp_path):
    backend, _ = exported(tmp_path, int8=True)
    context = CONTEXTS["same_length"]
    together, alone = losses(backend, context), losses(backend, context, IDS[:1])
    np.testing.assert_allclose(together[:1], alone, atol=1e-5)


def test_the_largest_8_bit_products_do_not_saturate(tmp_path):
    """Without VNNI they would. ONNX's own evaluator sums in 32 bits, as VNNI does."""
    signs = np.where(np.arange(30) % 2, 1.0, -1.0)[:, None]

    def draw(spec):
        return np.full(spec.shape, 0.01) * (signs if spec.shape == (30, 16) else 1)

    backend, _ = exported(tmp_path, int8=True, draw=draw, cutoffs=())
    hidden, graph = np.ones((5, 16), np.float32), onnx.load(tmp_path / "cluster_0.onnx")
    [exact] = ReferenceEvaluator(graph).run(None, {"hidden": hidden})
    np.testing.assert_allclose(exact[:, 1] - exact[:, 0], 2 * 16 * 0.01, rtol=1e-4)
    np.testing.assert_allclose(backend.cluster_log_probs(0, hidden), exact, atol=1e-5)
    # This holds on a processor with VNNI too, where the line above cannot fail.
    [table] = (t for t in graph.graph.initializer if t.data_type == onnx.TensorProto.INT8)
    assert 2 * 255 * int(np.abs(onnx.numpy_helper.to_array(table)).max()) < 2**15


@pytest.mark.parametrize(("int8", "bytes_each"), [(False, 4), (True, 1)])
def test_a_tied_matrix_is_stored_once(int8, bytes_each, tmp_path):
    exported(tmp_path, int8=int8, vocab_size=9000, cutoffs=(0, 8, 9000), d_model=64, d_embed=64)
    stored = sum(file.stat().st_size for file in tmp_path.iterdir())
    assert 1 < stored / (9000 * 64 * bytes_each) < 1.3


def test_ngram_embeddings_take_a_byte_a_number_in_8_bits(tmp_path):
    exported(tmp_path, int8=True, ngram_rows=9000, d_model=64, d_embed=64)
    assert 1 < (tmp_path / "weights.bin").stat().st_size / (2 * 9000 * 64) < 1.15


def test_a_tail_is_loaded_only_for_a_word_in_it(tmp_path):
    backend, _ = exported(tmp_path)
    (tmp_path / "cluster_2.onnx").unlink()
    assert losses(backend, CONTEXTS["same_length"], IDS % 16).min() > 0
