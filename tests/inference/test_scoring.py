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
from tiny_models import CONTEXT, WIKITEXT, Uncached, json_lines, subwords, write_model

import transformer_xl
from transformer_xl.config.model_options import ContextConfig
from transformer_xl.vocabulary import Vocabulary

LINES = ["the cat sat on the mat .", "", "a dog ran", "zebra yak", "café 東京", "the dog sat " * 6]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    return transformer_xl.load(folder, hide_empty=True)


def as_line(text):
    return WIKITEXT.resolve(WIKITEXT.lookup(f"\n{text}\n"))


def log_probs(score):
    return [log_prob for _, log_prob in score.per_token]


def test_a_line_starts_on_nothing_after_a_line_end(folder, model):
    hidden, _ = (uncached := Uncached(folder, mem_len=0))(as_line(LINES[0]))
    score = model.score(LINES[0])
    np.testing.assert_allclose(log_probs(score), uncached.log_probs(as_line(LINES[0])), atol=1e-4)
    assert (score.text, score.tokens, score.unknown) == (LINES[0], 8, 0)
    assert score.log_prob == pytest.approx(sum(log_probs(score)))
    assert score.perplexity == pytest.approx(np.exp(-score.log_prob / 8))
    np.testing.assert_allclose(model.hidden_states(LINES[0]), hidden[1:], atol=1e-4)


def test_alone_reordered_and_in_one_batch_give_the_same_scores(model):
    alone = [model.score(line).log_prob for line in LINES]
    together = [score.log_prob for score in model.score(LINES, batch_size=4)]
    backwards = [score.log_prob for score in model.score(reversed(LINES), batch_size=4)]
    np.testing.assert_allclose(together, alone, atol=1e-4)
    np.testing.assert_allclose(backwards[::-1], alone, atol=1e-4)
    for line, states in zip(LINES, model.hidden_states(LINES, batch_size=4), strict=True):
        np.testing.assert_allclose(states, model.hidden_states(line), atol=1e-4)
    assert model.score([]) == []


@pytest.mark.slow
def test_short_segments_change_no_score(tmp_path):
    write_model(tmp_path, context=ContextConfig(tgt_len=48, mem_len=20), n_layer=1)
    model, uncached = transformer_xl.load(tmp_path, hide_empty=True), Uncached(tmp_path, 0)
    for line in ("the cat sat " * 6, "the cat sat " * 15):  # Within the memory, and beyond it.
        expected = uncached.log_probs(as_line(line))
        np.testing.assert_allclose(log_probs(model.score(line)), expected, atol=1e-4)


def test_many_short_lines_score_as_each_does_alone(tmp_path):
    write_model(tmp_path, context=ContextConfig(16, 100, same_length=True), n_layer=1)
    model = transformer_xl.load(tmp_path)
    lines = ["the cat " * 3 + "sat " * count for count in (0, 3, 9, 39, 40, 41, 42)]
    alone = [model.score(line, batch_size=1).log_prob for line in lines]
    assert [s.log_prob for s in model.score(lines, batch_size=2)] == pytest.approx(alone, rel=1e-5)


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    """Without `same_length`, so that a token's place in its segment matters."""
    path = write_model(tmp_path_factory.mktemp("bpe"), subwords(), ContextConfig(8, 6), n_layer=1)
    return transformer_xl.load(path)


@pytest.mark.parametrize("kind", ["model", "bpe"])
@pytest.mark.parametrize("repeats", [1, 60])  # A long context is read once, and a short one not.
def test_a_text_after_a_context_is_the_end_of_their_whole(request, kind, repeats):
    model = request.getfixturevalue(kind)
    context, texts = "the cat sat on the mat " * repeats + "well", ["-known", " ran", ".", ""]
    start = model.score(context, end_of_line=False)
    scores = model.score(texts, context=context, batch_size=4)
    kept = model.reader(context).score(texts, batch_size=4)
    for text, score, again in zip(texts, scores, kept, strict=True):
        whole = model.score(context + text)
        assert score.text == text and start.pieces + score.pieces == whole.pieces
        np.testing.assert_allclose(log_probs(start) + log_probs(score), log_probs(whole), atol=1e-4)
        assert again.log_prob == pytest.approx(score.log_prob, abs=1e-4)


def test_each_text_may_have_its_own_context(model):
    contexts = ["a dog", "", "the cat sat " * 5]
    expected = [model.score(" ran", context=context).log_prob for context in contexts]
    found = model.score([" ran"] * 3, context=contexts, batch_size=4)
    assert [score.log_prob for score in found] == pytest.approx(expected, abs=1e-4)
    assert len(set(expected)) == 3


def test_a_words_ending_is_read_from_every_cluster(bpe):
    """These subwords lie in the head and in both tails."""
    spaced = [piece.decode() for piece in subwords().spellings if piece[:1].isspace()]
    scores = bpe.score(spaced, context="the", end_of_line=False, batch_size=4)
    assert {score.tokens for score in scores} == {1}
    ending = sum(np.exp(score.log_prob) for score in scores)
    score = bpe.score("the", per_word=True, end_of_line=False)
    expected = -(score.log_prob + np.log(ending)) / np.log(2)
    assert [word.surprisal for word in score.per_word] == pytest.approx([expected], abs=1e-3)


def test_the_command_prints_a_line_of_json_for_each_line(folder, tmp_path):
    (file := tmp_path / "lines.txt").write_text("\n".join(LINES), encoding="utf-8")
    flags = [f"--model_dir={folder}", f"--input={file}", "--per_token", "--nohide_empty"]
    uncached = Uncached(folder, CONTEXT.mem_len)

    result = run_here("score", *flags, "--batch_size=1")
    rows = json_lines(result.stdout)
    assert [row["text"] for row in rows] == LINES
    assert [(row["tokens"], row["unknown"]) for row in rows[:4]] == [(8, 0), (1, 0), (4, 0), (3, 2)]
    for row in rows:
        expected = uncached.log_probs(as_line(row["text"])).sum()
        assert row["log_prob"] == pytest.approx(expected, abs=1e-4)
    assert "東京" in result.stdout
    assert "38 tokens" in result.stderr and "2 unknown (5.26%)" in result.stderr

    rows = json_lines(run_here("score", *flags, "--document").stdout)
    assert [row["text"] for row in rows] == LINES
    found = [log_prob for row in rows for _, log_prob in row["per_token"]]
    np.testing.assert_allclose(found, uncached.log_probs(as_line("\n".join(LINES))), atol=1e-4)


@pytest.mark.slow
def test_without_same_length_a_document_is_cut_as_eval_cuts_it(tmp_path):
    """A checkpoint of the original has no vocabulary, so this one is rebuilt from its corpus."""
    original = shared("reference/div_val_2")
    corpus = shutil.copytree(shared("reference/corpus"), tmp_path / "corpus")
    flags = ["score", f"--model_dir={original}", "--document", "--per_token"]
    assert "--data_dir" in run_here(*flags, f"--input={corpus}/test.txt", status=1).stderr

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


@pytest.mark.slow
def test_a_diverged_model_without_memory_still_gives_json(tmp_path):
    broken = write_model(tmp_path, context=ContextConfig(4, 0), biases={"the": np.nan}, n_layer=1)
    (tmp_path / "line.txt").write_text("the cat\n")
    result = run_here("score", f"--model_dir={broken}", f"--input={tmp_path}/line.txt")
    assert json_lines(result.stdout)[0]["log_prob"] is None
    assert "not numbers" in run_here("generate", f"--model_dir={broken}", status=1).stderr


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
def test_bad_input(folder, flag, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café\n".encode("latin-1"))))
    result = run_here("score", f"--model_dir={folder}", flag, status=1)
    assert message in result.stderr and not result.stdout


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
