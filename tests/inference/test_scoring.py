"""Scores from TensorFlow's backend, against the same model without a cache."""

import io
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import MAIN, run_here, shared
from tiny_models import CONTEXT, WIKITEXT, UncachedModel, json_lines, subwords, write_model
from toy_models import log_probs_of

import transformer_xl
from transformer_xl.config.model_options import ContextConfig
from transformer_xl.vocabulary import Vocabulary

LINES = ["the cat sat on the mat .", "", "a dog ran", "zebra yak", "café 東京", "the dog sat " * 6]
CONTINUATIONS = ["-known", " ran", ".", ""]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    return transformer_xl.load(folder, hide_empty=True)


def as_line(text):
    return WIKITEXT.resolve(WIKITEXT.lookup(f"\n{text}\n"))


@pytest.fixture(scope="module")
def uncached(folder):
    """The same model without a KV cache, with the memory of zeros hidden."""
    return UncachedModel(folder, mem_len=0)


def test_a_line_is_scored_after_a_line_end_and_with_its_own(model, uncached):
    expected = uncached.log_probs(as_line(LINES[0]))
    np.testing.assert_allclose(log_probs_of(model.score(LINES[0])), expected, atol=1e-4)


def test_a_score_adds_up_its_tokens(model):
    score = model.score(LINES[0])
    assert (score.text, score.tokens, score.unknown) == (LINES[0], 8, 0)
    assert score.log_prob == pytest.approx(sum(log_probs_of(score)))
    assert score.perplexity == pytest.approx(np.exp(-score.log_prob / 8))


def test_a_hidden_state_is_the_one_after_its_token(model, uncached):
    hidden, _ = uncached(as_line(LINES[0]))
    np.testing.assert_allclose(model.hidden_states(LINES[0]), hidden[1:], atol=1e-4)


def test_the_entropy_covers_every_cluster(model, uncached):
    _, log_probs = uncached(as_line(LINES[0])[:-1])
    expected = -(np.exp(log_probs) * log_probs).sum(axis=1)
    np.testing.assert_allclose(model.score(LINES[0], entropy=True).entropy, expected, atol=1e-4)


@pytest.mark.slow
def test_the_entropy_of_a_match_model_includes_its_copying(tmp_path):
    write_model(tmp_path, n_layer=1, match_window=12)
    line = "the dog sat " * 3
    _, log_probs = UncachedModel(tmp_path, CONTEXT.mem_len)(as_line(line)[:-1])
    expected = -(np.exp(log_probs) * log_probs).sum(axis=1)
    found = transformer_xl.load(tmp_path).score(line, entropy=True).entropy
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_long_segments_give_the_scores_of_the_models_own_segments(tmp_path):
    write_model(tmp_path, n_layer=1, match_window=12)
    text = " ".join(np.random.default_rng(0).choice(["the", "dog", "sat", "a", "cat"], 1100))
    model = transformer_xl.load(tmp_path)
    [in_short_segments, _] = model.score([text] * 2, batch_size=2)  # As in any full batch.
    expected = log_probs_of(in_short_segments)
    np.testing.assert_allclose(log_probs_of(model.score(text)), expected, atol=1e-4)


def test_alone_reordered_and_in_one_batch_give_the_same_scores(model):
    alone = [model.score(line).log_prob for line in LINES]
    together = [score.log_prob for score in model.score(LINES, batch_size=4)]
    backwards = [score.log_prob for score in model.score(reversed(LINES), batch_size=4)]
    np.testing.assert_allclose(together, alone, atol=1e-4)
    np.testing.assert_allclose(backwards[::-1], alone, atol=1e-4)


def test_alone_and_in_one_batch_give_the_same_hidden_states(model):
    for line, states in zip(LINES, model.hidden_states(LINES, batch_size=4), strict=True):
        np.testing.assert_allclose(states, model.hidden_states(line), atol=1e-4)


def test_no_texts_give_no_scores(model):
    assert model.score([]) == []


@pytest.mark.slow
def test_short_segments_change_no_score(tmp_path):
    write_model(tmp_path, context=ContextConfig(tgt_len=48, mem_len=20), n_layer=1)
    model = transformer_xl.load(tmp_path, hide_empty=True)
    uncached = UncachedModel(tmp_path, mem_len=0)
    for line in ("the cat sat " * 6, "the cat sat " * 15):  # Within the memory, and beyond it.
        expected = uncached.log_probs(as_line(line))
        np.testing.assert_allclose(log_probs_of(model.score(line)), expected, atol=1e-4)


def test_many_short_lines_score_as_each_does_alone(tmp_path):
    write_model(tmp_path, context=ContextConfig(16, 100, same_length=True), n_layer=1)
    model = transformer_xl.load(tmp_path)
    lines = ["the cat " * 3 + "sat " * count for count in (0, 3, 9, 39, 40, 41, 42)]
    alone = [model.score(line, batch_size=1).log_prob for line in lines]
    together = [score.log_prob for score in model.score(lines, batch_size=2)]
    assert together == pytest.approx(alone, rel=1e-5)


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    """Without `same_length`, so that a token's position in its segment matters."""
    path = write_model(tmp_path_factory.mktemp("bpe"), subwords(), ContextConfig(8, 6), n_layer=1)
    return transformer_xl.load(path)


@pytest.mark.parametrize("kind", ["model", "bpe"])
@pytest.mark.parametrize("repeats", [1, 60])  # A long context is read once, and a short one not.
def test_a_text_after_a_context_scores_as_the_end_of_both_together(request, kind, repeats):
    model = request.getfixturevalue(kind)
    context = "the cat sat on the mat " * repeats + "well"
    start = model.score(context, end_of_line=False)
    scores = model.score(CONTINUATIONS, context=context, batch_size=4)
    for text, score in zip(CONTINUATIONS, scores, strict=True):
        whole = model.score(context + text)
        assert score.text == text
        assert start.pieces + score.pieces == whole.pieces
        in_two_parts = log_probs_of(start) + log_probs_of(score)
        np.testing.assert_allclose(in_two_parts, log_probs_of(whole), atol=1e-4)


@pytest.mark.parametrize("kind", ["model", "bpe"])
@pytest.mark.parametrize("repeats", [1, 60])
def test_a_readers_text_is_the_context_of_its_scores(request, kind, repeats):
    model = request.getfixturevalue(kind)
    context = "the cat sat on the mat " * repeats + "well"
    expected = [s.log_prob for s in model.score(CONTINUATIONS, context=context, batch_size=4)]
    found = [s.log_prob for s in model.reader(context).score(CONTINUATIONS, batch_size=4)]
    assert found == pytest.approx(expected, abs=1e-4)


def test_each_text_may_have_its_own_context(model):
    contexts = ["a dog", "", "the cat sat " * 5]
    expected = [model.score(" ran", context=context).log_prob for context in contexts]
    found = model.score([" ran"] * 3, context=contexts, batch_size=4)
    assert [score.log_prob for score in found] == pytest.approx(expected, abs=1e-4)
    assert len(set(expected)) == 3


def test_the_probability_that_a_word_ends_covers_every_cluster(bpe):
    """These subwords lie in the head and in both tails."""
    spaced = [piece.decode() for piece in subwords().spellings if piece[:1].isspace()]
    scores = bpe.score(spaced, context="the", end_of_line=False, batch_size=4)
    assert {score.tokens for score in scores} == {1}
    ending = sum(np.exp(score.log_prob) for score in scores)
    score = bpe.score("the", per_word=True, end_of_line=False)
    expected = -(score.log_prob + np.log(ending)) / np.log(2)
    assert [word.surprisal for word in score.per_word] == pytest.approx([expected], abs=1e-3)


def run_score(folder, *flags):
    lines = folder.parent / "lines.txt"
    lines.write_text("\n".join(LINES), encoding="utf-8")
    return run_here("score", f"--model_dir={folder}", f"--input={lines}", "--per_token", *flags)


@pytest.fixture(scope="module")
def scored_lines(folder):
    return run_score(folder, "--batch_size=1")


def test_the_command_prints_a_line_of_json_for_each_line(scored_lines):
    rows = json_lines(scored_lines.stdout)
    assert [row["text"] for row in rows] == LINES
    assert [(row["tokens"], row["unknown"]) for row in rows[:4]] == [(8, 0), (1, 0), (4, 0), (3, 2)]
    assert "東京" in scored_lines.stdout


def test_the_command_logs_the_totals(scored_lines):
    assert "38 tokens" in scored_lines.stderr
    assert "2 unknown (5.26%)" in scored_lines.stderr


def test_by_default_each_line_starts_on_a_memory_of_zeros(folder, scored_lines):
    uncached = UncachedModel(folder, CONTEXT.mem_len)
    for row in json_lines(scored_lines.stdout):
        expected = uncached.log_probs(as_line(row["text"])).sum()
        assert row["log_prob"] == pytest.approx(expected, abs=1e-4)


def test_with_document_each_line_follows_those_before_it(folder):
    rows = json_lines(run_score(folder, "--document").stdout)
    assert [row["text"] for row in rows] == LINES
    found = [log_prob for row in rows for _, log_prob in row["per_token"]]
    expected = UncachedModel(folder, CONTEXT.mem_len).log_probs(as_line("\n".join(LINES)))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_nvidias_checkpoint_asks_for_the_corpus_to_rebuild_its_vocabulary():
    with pytest.raises(transformer_xl.UserError, match=r"holds no vocabulary.* --data_dir"):
        transformer_xl.load(shared("reference/div_val_2"))


@pytest.mark.slow
def test_without_same_length_a_document_has_the_segments_of_eval(tmp_path):
    original = shared("reference/div_val_2")
    corpus = shutil.copytree(shared("reference/corpus"), tmp_path / "corpus")
    flags = ["score", f"--model_dir={original}", "--document", "--per_token"]

    # Evaluation does not score its first token, which here is the line end of an empty line.
    first, *rest = (corpus / "test.txt").read_text("utf-8").splitlines(keepends=True)[:5]
    assert not first.strip()
    (tmp_path / "rest.txt").write_text("".join(rest), "utf-8")
    context = [f"--data_dir={corpus}", "--tgt_len=32", "--mem_len=16"]
    rows = json_lines(run_here(*flags, *context, f"--input={tmp_path}/rest.txt").stdout)
    found = [-p for row in rows for _, p in row["per_token"]][:160]
    run_here(
        *["eval", f"--model_dir={original}", *context, "--eval_split=test", "--eval_batch_size=1"],
        *["--max_eval_batch=5", f"--token_losses={tmp_path}/nll.npy"],
        f"--raport_file={tmp_path}/report.json",
    )
    np.testing.assert_allclose(found, np.load(tmp_path / "nll.npy")[0], atol=1e-4)


@pytest.fixture(scope="module")
def diverged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diverged")
    (folder.parent / "line.txt").write_text("the cat\n")
    return write_model(folder, context=ContextConfig(4, 0), biases={"the": np.nan}, n_layer=1)


@pytest.mark.slow
def test_a_diverged_model_scores_null_in_valid_json(diverged):
    result = run_here("score", f"--model_dir={diverged}", f"--input={diverged.parent}/line.txt")
    assert json_lines(result.stdout)[0]["log_prob"] is None


@pytest.mark.slow
def test_a_diverged_model_evaluates_to_null_in_valid_json(diverged, tmp_path):
    flags = [f"--input={diverged.parent}/line.txt", f"--raport_file={tmp_path}/report", "--json"]
    [printed] = json_lines(run_here("eval", f"--model_dir={diverged}", *flags).stdout)
    assert printed == {"loss": None, "perplexity": None, "bits_per_byte": None, "tokens": 3}


@pytest.mark.slow
def test_a_diverged_model_refuses_to_generate(diverged):
    assert "are NaN" in run_here("generate", f"--model_dir={diverged}", status=1).stderr


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--input=missing.txt", "missing.txt: No such file"),
        ("--input=-", "--encoding"),
        ("--encoding=base64", "not a text encoding"),
        ("--batch_size=0", "at least 1"),
        ("--model_dir=missing", "no checkpoint"),
        ("--cache", "--document"),
    ],
)
def test_bad_input_gets_a_message_and_no_output(folder, flag, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café\n".encode("latin-1"))))
    result = run_here("score", f"--model_dir={folder}", flag, status=1)
    assert message in result.stderr
    assert not result.stdout


def test_another_models_vocabulary_is_refused(tmp_path):
    write_model(tmp_path)
    Vocabulary.from_words(reversed(WIKITEXT.tokens)).save(tmp_path)
    with pytest.raises(transformer_xl.UserError, match="not the one"):
        transformer_xl.load(tmp_path)


@pytest.mark.slow
def test_a_pipe_gets_each_answer_at_once_and_may_close(folder):
    command = [sys.executable, MAIN, "score", f"--model_dir={folder}"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes, env={"PYTHONIOENCODING": "ascii"}) as process:
        process.stdin.write("café\n".encode())
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["text"] == "café"
        process.stdout.close()
        _, errors = process.communicate(b"the cat\n", timeout=120)
    assert process.returncode == 0 and re.fullmatch(b"Device: .*\n", errors)


def test_the_package_and_its_help_load_without_tensorflow():
    program = (
        "import sys, transformer_xl; from transformer_xl.main import run\n"
        "for name in 'score', 'generate', 'eval', 'export': assert run([name, '--help']) == 0\n"
        "assert 'tensorflow' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
