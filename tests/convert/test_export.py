import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from support import run_here
from tiny_models import CONTEXT, WIKITEXT, Uncached, write_model, write_trained

import transformer_xl
from transformer_xl.config.model_options import ContextConfig
from transformer_xl.vocabulary import DOCUMENT_END

TEXTS = np.random.default_rng(0).integers(len(WIKITEXT), size=(2, 31)).astype(np.int32)

# It loads the model as TensorFlow Serving does, with this package out of reach.
SERVER = """
import json, sys
sys.modules["transformer_xl"] = None
import numpy as np, tensorflow.compat.v1 as tf

with tf.Session(graph=tf.Graph()) as session:
    graph = tf.saved_model.loader.load(session, ["serve"], sys.argv[1])
    score, ids = graph.signature_def["score"], np.array([json.loads(sys.argv[2])])
    shape = [dim.size for dim in score.inputs["memory"].tensor_shape.dim[1:]]
    feed = {"ids": ids[:, :-1], "labels": ids[:, 1:], "memory": np.zeros([1, *shape]), "seen": [0]}
    feed = {score.inputs[name].name: value for name, value in feed.items()}
    print(session.run(score.outputs["log_probs"].name, feed)[0].tolist())
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), ngram_rows=11, ngram_order=4)
    run_here("export", f"--model_dir={folder}", f"--export_dir={folder}/served/1", "--nohide_empty")
    return folder


@pytest.fixture(scope="module")
def exported(folder):
    return tf.saved_model.load(str(folder / "served/1"))


@pytest.fixture(scope="module")
def uncached(folder):
    return Uncached(folder, CONTEXT.mem_len)


def empty_state(exported, rows):
    shape = exported.signatures["score"].structured_input_signature[1]["memory"].shape[1:]
    return {"memory": tf.zeros([rows, *shape]), "seen": tf.zeros(rows, tf.int32)}


def call(exported, name, state, **inputs):
    """Returns the log-probabilities, and the state for the next call."""
    tensors = {key: tf.constant(value, tf.int32) for key, value in inputs.items()}
    outputs = exported.signatures[name](**tensors, **state)
    return outputs.pop("log_probs").numpy(), outputs


def test_two_texts_fed_in_turns_each_keep_their_own_memory(exported, uncached):
    states, found = [empty_state(exported, 1)] * 2, [[], []]
    for start, end in [(0, 3), (3, 4), (4, 12), (12, 30)]:
        for i, text in enumerate(TEXTS[:, None]):
            piece = {"ids": text[:, start:end], "labels": text[:, start + 1 : end + 1]}
            log_probs, states[i] = call(exported, "score", states[i], **piece)
            found[i].extend(log_probs[0])
    np.testing.assert_allclose(found, [uncached.log_probs(text) for text in TEXTS], atol=1e-4)


def test_rows_of_a_batch_may_differ_in_length(exported, uncached):
    ids = TEXTS[:, :9].copy()
    ids[1, 2:] = -1
    first, second = (uncached(text)[1] for text in TEXTS)
    log_probs, state = call(exported, "next_token", empty_state(exported, 2), ids=ids)
    np.testing.assert_allclose(log_probs, [first[8], second[1]], atol=1e-4)
    log_probs, state = call(exported, "next_token", state, ids=[TEXTS[0, 9:10], TEXTS[1, 2:3]])
    np.testing.assert_allclose(log_probs, [first[9], second[2]], atol=1e-4)
    assert state["seen"].numpy().tolist() == [10, 3]

    ids[0] = -1
    log_probs, _ = call(exported, "score", empty_state(exported, 2), ids=ids, labels=TEXTS[:, 1:10])
    np.testing.assert_array_equal(log_probs < 0, ids >= 0)


@pytest.mark.parametrize(
    ("ids", "message"), [([1, 30], "below 30"), ([-1, 1], "at the end"), ([-1], "needs a token")]
)
def test_bad_ids_are_refused(exported, ids, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        call(exported, "next_token", empty_state(exported, 1), ids=[ids])


@pytest.mark.slow
def test_it_runs_in_a_session_with_tensorflow_alone(folder, uncached):
    command = [sys.executable, "-c", SERVER, folder / "served/1", str(TEXTS[0].tolist())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(json.loads(result.stdout), uncached.log_probs(TEXTS[0]), atol=1e-4)


def test_it_holds_its_vocabulary_and_needs_no_compiler(folder):
    assets = folder / "served/1/assets"
    assert (assets / "vocabulary.txt").read_text(encoding="utf-8").split() == WIKITEXT.tokens
    facts = json.loads((assets / "export.json").read_text())
    assert (facts["format_version"], facts["start_ids"], facts["unk_id"]) == (1, [0], 4)
    assert facts["memory_shape"] == [2, 2, 2, CONTEXT.mem_len + 1, 8]  # One slot has the ids.
    assert b"_XlaMustCompile" not in (folder / "served/1/saved_model.pb").read_bytes()
    assert [path.name for path in (folder / "served").iterdir()] == ["1"]


@pytest.mark.slow
def test_it_scores_a_record_as_the_api_does_with_shuffled_ids_and_a_mark(tmp_path):
    vocabulary, text = WIKITEXT.with_document_end(), "the cat sat on the mat in a shop"
    write_trained(tmp_path / "m", vocabulary, context=ContextConfig(4, 3), div_val=1, cutoffs=())
    run_here("export", f"--model_dir={tmp_path}/m", f"--export_dir={tmp_path}/1", "--hide_empty")
    tokens = (tmp_path / "1/assets/vocabulary.txt").read_text(encoding="utf-8").splitlines()
    facts = json.loads((tmp_path / "1/assets/export.json").read_text())
    assert tokens != vocabulary.tokens and tokens[facts["document_end_id"]] == DOCUMENT_END
    assert (facts["format_version"], facts["start_ids"]) == (2, [facts["document_end_id"]])
    assert facts["memory_shape"] == [2, 2, 2, 3, 8]

    exported = tf.saved_model.load(str(tmp_path / "1"))
    ids = [*facts["start_ids"], *map(tokens.index, text.split()), facts["eos_id"]]
    found, _ = call(exported, "score", empty_state(exported, 1), ids=[ids[:-1]], labels=[ids[1:]])
    expected = transformer_xl.load(tmp_path / "m", hide_empty=True).score(f"{text}\n").per_token
    np.testing.assert_allclose(found[0], [p for _, p in expected[: len(ids) - 1]], atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--int8", "Add --format=onnx"), ("--format=onnx --hide_empty", "when it is used")],
)
def test_a_flag_of_the_other_format_is_refused(folder, tmp_path, flags, message):
    paths = [f"--model_dir={folder}", f"--export_dir={tmp_path}/new"]
    assert message in run_here("export", *paths, *flags.split(), status=1).stderr
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_or_left_behind(folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt"):
        result = run_here("export", f"--model_dir={folder}", f"--export_dir={target}", status=1)
        assert "already exists" in result.stderr
    run_here("export", f"--model_dir={tmp_path}", f"--export_dir={tmp_path}/new", status=1)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]
    assert "--export_dir" in run_here("export", f"--model_dir={folder}", status=1).stderr
