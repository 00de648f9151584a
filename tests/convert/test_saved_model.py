"""`export` to a SavedModel, used as a server would use it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from support import run_here
from tiny_models import CONTEXT, WIKITEXT, UncachedModel, write_model, write_trained

import transformer_xl
from transformer_xl.config.model_options import ContextConfig
from transformer_xl.vocabulary import Vocabulary

TEXTS = np.random.default_rng(0).integers(len(WIKITEXT), size=(2, 31)).astype(np.int32)
PADDING = -1

# This loads the model as TensorFlow Serving does, and cannot import this package.
SERVER = """
import json, sys
sys.modules["transformer_xl"] = None
import numpy as np, tensorflow.compat.v1 as tf

with tf.Session(graph=tf.Graph()) as session:
    graph = tf.saved_model.loader.load(session, ["serve"], sys.argv[1])
    score = graph.signature_def["score"]
    ids = np.array([json.loads(sys.argv[2])])
    shape = [dim.size for dim in score.inputs["memory"].tensor_shape.dim[1:]]
    feed = {"ids": ids[:, :-1], "labels": ids[:, 1:], "memory": np.zeros([1, *shape]), "seen": [0]}
    feed = {score.inputs[name].name: value for name, value in feed.items()}
    print(session.run(score.outputs["log_probs"].name, feed)[0].tolist())
"""


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), ngram_rows=11, ngram_order=4)


@pytest.fixture(scope="module")
def export_folder(model_folder):
    folder = model_folder / "served" / "1"
    run_here("export", f"--model_dir={model_folder}", f"--export_dir={folder}", "--nohide_empty")
    return folder


@pytest.fixture(scope="module")
def exported(export_folder):
    return tf.saved_model.load(str(export_folder))


@pytest.fixture(scope="module")
def uncached(model_folder):
    return UncachedModel(model_folder, CONTEXT.mem_len)


def empty_state(exported, batch_size):
    _, inputs = exported.signatures["score"].structured_input_signature
    memory = tf.zeros([batch_size, *inputs["memory"].shape[1:]])
    return {"memory": memory, "seen": tf.zeros(batch_size, tf.int32)}


def call(exported, signature, state, **inputs):
    """Returns the log-probabilities, and the state for the next call."""
    tensors = {name: tf.constant(value, tf.int32) for name, value in inputs.items()}
    outputs = exported.signatures[signature](**tensors, **state)
    return outputs.pop("log_probs").numpy(), outputs


def read_facts(export_folder):
    return json.loads((export_folder / "assets" / "export.json").read_bytes())


def test_two_texts_fed_in_turns_each_keep_their_own_memory(exported, uncached):
    states = [empty_state(exported, 1) for _ in TEXTS]
    found = [[] for _ in TEXTS]
    for start, end in [(0, 3), (3, 4), (4, 12), (12, 30)]:
        for index, text in enumerate(TEXTS):
            piece = {"ids": [text[start:end]], "labels": [text[start + 1 : end + 1]]}
            log_probs, states[index] = call(exported, "score", states[index], **piece)
            found[index].extend(log_probs[0])
    np.testing.assert_allclose(found, [uncached.log_probs(text) for text in TEXTS], atol=1e-4)


def test_the_texts_of_a_batch_may_differ_in_length(exported, uncached):
    _, first_expected = uncached(TEXTS[0])
    _, second_expected = uncached(TEXTS[1])
    ids = TEXTS[:, :9].copy()
    ids[1, 2:] = PADDING
    log_probs, state = call(exported, "next_token", empty_state(exported, 2), ids=ids)
    np.testing.assert_allclose(log_probs, [first_expected[8], second_expected[1]], atol=1e-4)

    log_probs, state = call(exported, "next_token", state, ids=[TEXTS[0, 9:10], TEXTS[1, 2:3]])
    np.testing.assert_allclose(log_probs, [first_expected[9], second_expected[2]], atol=1e-4)
    assert state["seen"].numpy().tolist() == [10, 3]


def test_padding_is_not_scored(exported):
    ids = TEXTS[:, :9].copy()
    ids[0] = PADDING
    ids[1, 2:] = PADDING
    log_probs, _ = call(exported, "score", empty_state(exported, 2), ids=ids, labels=TEXTS[:, 1:10])
    np.testing.assert_array_equal(log_probs < 0, ids != PADDING)


@pytest.mark.parametrize(
    ("ids", "message"),
    [([1, 30], "below 30"), ([PADDING, 1], "at the end"), ([PADDING], "needs a token")],
)
def test_bad_ids_are_refused(exported, ids, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        call(exported, "next_token", empty_state(exported, 1), ids=[ids])


@pytest.mark.slow
def test_it_runs_in_a_session_with_tensorflow_alone(export_folder, uncached):
    command = [sys.executable, "-c", SERVER, export_folder, str(TEXTS[0].tolist())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(json.loads(result.stdout), uncached.log_probs(TEXTS[0]), atol=1e-4)


def test_it_needs_no_compiler(export_folder):
    assert b"_XlaMustCompile" not in (export_folder / "saved_model.pb").read_bytes()


def test_its_assets_have_the_vocabulary_and_the_special_ids(export_folder):
    tokens = (export_folder / "assets" / "vocabulary.txt").read_text("utf-8").split()
    assert tokens == WIKITEXT.tokens
    facts = read_facts(export_folder)
    assert (facts["format_version"], facts["start_ids"], facts["unk_id"]) == (1, [0], 4)


def test_its_memory_has_one_more_slot_for_the_recent_ids(export_folder):
    assert read_facts(export_folder)["memory_shape"] == [2, 2, 2, CONTEXT.mem_len + 1, 8]


@pytest.mark.slow
def test_a_renumbered_match_model_of_documents_scores_as_the_api_does(tmp_path):
    vocabulary = WIKITEXT.with_document_end()
    options = {"context": ContextConfig(4, 3), "div_val": 1, "cutoffs": (), "match_window": 12}
    model = write_trained(tmp_path / "model", vocabulary, **options)
    run_here("export", f"--model_dir={model}", f"--export_dir={tmp_path / '1'}", "--hide_empty")
    renumbered = Vocabulary.load(tmp_path / "1" / "assets")
    facts = read_facts(tmp_path / "1")
    assert renumbered.tokens != vocabulary.tokens
    assert (facts["format_version"], facts["start_ids"]) == (2, [renumbered.document_end_id])

    text = "the cat sat on the mat in a shop\n"
    ids = [*facts["start_ids"], *renumbered.lookup(text)]
    exported = tf.saved_model.load(str(tmp_path / "1"))
    found, _ = call(exported, "score", empty_state(exported, 1), ids=[ids[:-1]], labels=[ids[1:]])
    per_token = transformer_xl.load(model, hide_empty=True).score(text).per_token
    expected = [log_prob for _, log_prob in per_token[: len(ids) - 1]]
    np.testing.assert_allclose(found[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--int8"], "Add --format=onnx"), (["--format=onnx", "--hide_empty"], "when it is used")],
)
def test_a_flag_of_the_other_format_is_refused(model_folder, tmp_path, flags, message):
    paths = [f"--model_dir={model_folder}", f"--export_dir={tmp_path / 'new'}"]
    assert message in run_here("export", *paths, *flags, status=1).stderr
    assert not list(tmp_path.iterdir())


def test_on_windows_a_path_that_tensorflow_cannot_write_is_refused(
    model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "platform", "win32")
    paths = [f"--model_dir={model_folder}", f"--export_dir={tmp_path / 'Zoë'}"]
    assert "outside ASCII" in run_here("export", *paths, status=1).stderr
