"""The `eval` command."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import reference_cases
import tiny
from support import as_flags, read_checkpoint, report_rows, run_here, shared
from tiny_models import json_lines, write_model
from toy_backend import toy
from toy_models import POEMS

from transformer_xl.inference import tensorflow_backend

HELD_OUT = "".join(f"w{i % 40} w{i * 7 % 43}\n" for i in range(35))  # Some words are unknown.
HELD_OUT_TOKENS = 105


class Evaluated(NamedTuple):
    log: str
    stdout: str
    rows: list[dict]  # Of the report.
    losses: np.ndarray

    @property
    def summary(self):
        return self.rows[-1]["data"]


def run_eval(corpus, model, scratch, status=0, **flags):
    report = scratch / "report.json"
    losses = scratch / "losses.npy"
    losses.unlink(missing_ok=True)
    arguments = tiny.eval_flags(corpus, model, raport_file=report, token_losses=losses, **flags)
    result = run_here(*arguments, status=status)
    return Evaluated(result.stderr, result.stdout, report_rows(report), np.load(losses))


@pytest.fixture
def evaluate(tiny_corpus, tiny_run, tmp_path):
    def evaluate(corpus=tiny_corpus, **flags):
        return run_eval(corpus, tiny_run.folder, tmp_path, **flags)

    return evaluate


# A split.


@pytest.fixture(scope="module")
def short_split(tiny_run, tmp_path_factory):
    """An evaluation of 103 tokens in batches of 4 × 10, of which the last is short."""
    scratch = tmp_path_factory.mktemp("short_split")
    corpus = tiny.write_corpus(scratch / "corpus")
    (corpus / "valid.txt").write_text(" ".join(f"w{i % 40}" for i in range(102)) + "\n")
    return run_eval(corpus, tiny_run.folder, scratch, tgt_len=10, percentiles="50,99.9", json=True)


def test_the_loss_is_the_mean_over_tokens(short_split):
    assert short_split.losses.shape == (4, 24)  # Each sequence's first token is not predicted.
    assert short_split.summary["eval_loss"] == pytest.approx(short_split.losses.mean(), abs=1e-6)


def test_the_report_has_nvidias_fields(short_split):
    assert set(short_split.rows[0]["data"]) == {"eval_latency", "eval_throughput"}
    expected = {"eval_ppl", "eval_avg_throughput", "eval_avg_latency", "eval_50%_latency"}
    assert expected < set(short_split.summary)


@pytest.mark.parametrize(
    "line",
    [
        r"n_token 42",
        r"num of batches 3",
        r"  >> processing batch 3/3",
        r"Evaluate .*model\.ckpt-12",
        r"Evaluating with: bs 4, math fp32",
        r"\| loss \d\.\d\d \| pplx [ \d]{4}\.\d\d, bpc  \d\.\d{4},"
        r" tok/s +\d+\.\d, ms/batch \d+\.\d\d",
        r"Latency 99\.9%: \d+\.\d\d ms",
    ],
)
def test_the_log_has_nvidias_lines(short_split, line):
    assert re.search(f"^INFO:tensorflow:{line}$", short_split.log, re.M)


def test_the_log_gives_the_context_and_the_number_of_tokens(short_split):
    assert "\nContext: tgt_len 10, mem_len 8, same_length False, clamp_len -1;" in short_split.log
    assert "\nMean over 96 tokens of the valid split\n" in short_split.log


def test_the_log_gives_the_splits_overlap_with_the_training_text(short_split):
    assert re.search(r"^Of the valid split, .*% also occurs in the training", short_split.log, re.M)


def test_json_prints_the_result_as_one_object(short_split):
    summary = short_split.summary
    expected = {"loss": summary["eval_loss"], "perplexity": summary["eval_ppl"], "tokens": 96}
    assert json_lines(short_split.stdout) == [{**expected, "bits_per_byte": None}]


def test_max_eval_batch_limits_the_batches(evaluate):
    assert evaluate(max_eval_batch=2).losses.shape == (4, 16)


def test_a_missed_target_sets_the_exit_status(evaluate):
    log = evaluate(status=3, target_perplexity=1000, target_throughput=1e12).log
    assert re.search(r"^Target missed: \d+ tok/s is below", log, re.M)


def test_too_large_a_context_is_refused(tiny_corpus, tiny_run):
    flags = tiny.eval_flags(tiny_corpus, tiny_run.folder, mem_len=2**24, tgt_len=2**20)
    message = run_here(*flags, status=1).stderr.splitlines()[-1]
    assert re.search(r"This evaluation needs about [\d,.]+ GB, .* are free.* --mem_len", message)


def test_the_train_split_is_read_once(evaluate, tmp_path):
    corpus = tiny.write_corpus(tmp_path / "corpus")
    run_here("prepare", f"--data_dir={corpus}", "--tgt_len=8", "--train_batch_size=4")
    assert evaluate(corpus=corpus, eval_split="train").losses.shape == (4, 39)  # Of 160 tokens.


@pytest.mark.parametrize(
    ("dtype", "math"),
    [pytest.param("bfloat16", "amp", marks=pytest.mark.slow), ("float32", "fp32")],
)
def test_the_log_names_the_type_that_amp_really_uses(evaluate, dtype, math, monkeypatch):
    monkeypatch.setattr("transformer_xl.nn.execution.fastest_type", lambda: dtype)
    log = evaluate(amp=True, max_eval_batch=1).log
    assert f"--amp uses {dtype}" in log
    assert f"math {math}" in log


def test_random_weights_give_the_loss_of_a_uniform_guess(evaluate):
    losses = evaluate(eval_ckpt_path="random", **tiny.ARCHITECTURE, tgt_len=8, cutoffs=0).losses
    assert losses.mean() == pytest.approx(np.log(42), abs=0.2)


@pytest.mark.slow
def test_nvidias_checkpoint_needs_no_architecture_flags_or_cutoffs(tmp_path):
    case = reference_cases.expected("div_val_2", "eval", 1)
    paths = {"model_dir": shared("reference/div_val_2"), "data_dir": shared("reference/corpus")}
    flags = as_flags(**case["flags"], **paths, eval_split="test", raport_file=tmp_path / "report")
    [printed] = json_lines(run_here("eval", *flags, "--json").stdout)
    assert printed["loss"] == pytest.approx(case["loss"], abs=2e-5)


# Dynamic evaluation.


@pytest.fixture(scope="module")
def static_and_dynamic(tiny_corpus, tiny_run, tmp_path_factory):
    """The losses without and with dynamic evaluation, and the checkpoint from before them."""
    checkpoint = read_checkpoint(tiny_run.folder)
    arguments = (tiny_corpus, tiny_run.folder, tmp_path_factory.mktemp("dynamic"))
    static = run_eval(*arguments, eval_batch_size=1)
    dynamic = run_eval(*arguments, eval_batch_size=1, dynamic_eval=True, dynamic_lr=3e-3)
    return static.losses, dynamic.losses, checkpoint


def test_dynamic_evaluation_scores_a_segment_before_it_learns_from_it(static_and_dynamic):
    static, dynamic, _ = static_and_dynamic
    np.testing.assert_allclose(dynamic[:, :8], static[:, :8], atol=1e-5)


def test_dynamic_evaluation_lowers_the_loss(static_and_dynamic):
    static, dynamic, _ = static_and_dynamic
    assert dynamic.mean() < static.mean() - 0.05


def test_dynamic_evaluation_leaves_the_checkpoint_alone(static_and_dynamic, tiny_run):
    *_, checkpoint = static_and_dynamic
    np.testing.assert_equal(read_checkpoint(tiny_run.folder), checkpoint)


# A whole text.


class EvaluatedFile(NamedTuple):
    folder: Path  # The working folder, which holds the file.
    flags: list[str]
    log: str


@pytest.fixture(scope="module")
def held_out_file(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("held_out")
    (folder / "held.txt").write_bytes(HELD_OUT.encode())
    flags = [f"--model_dir={tiny_run.folder}", f"--input={folder}/held.txt", "--same_length"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return EvaluatedFile(folder, flags, run_here("eval", *flags).stderr)


@pytest.fixture
def poem_model(tmp_path, monkeypatch):
    """The folder of a model of documents. A bigram model runs in its place, to save compiling."""
    _, backend = toy(POEMS)
    monkeypatch.setattr(tensorflow_backend, "TensorFlowBackend", lambda _: backend)
    return write_model(tmp_path / "model", POEMS, n_layer=1)


def test_input_scores_every_token_as_score_does(held_out_file):
    rows = json_lines(run_here("score", *held_out_file.flags, "--document").stdout)
    total_loss = -sum(row["log_prob"] for row in rows)
    summary = report_rows(held_out_file.folder / "summary.json")[-1]["data"]
    assert summary["eval_tokens"] == HELD_OUT_TOKENS
    assert summary["eval_loss"] == pytest.approx(total_loss / HELD_OUT_TOKENS, abs=1e-5)
    bits_per_byte = total_loss / np.log(2) / len(HELD_OUT)
    assert summary["eval_bits_per_byte"] == pytest.approx(bits_per_byte, abs=1e-5)


def test_the_log_gives_the_bits_per_byte_of_an_input(held_out_file):
    line = rf"^Bits per byte: \d\.\d{{4}}, over {len(HELD_OUT)} bytes; bpc above is bits per token$"
    assert re.search(line, held_out_file.log, re.M)


def test_unknown_tokens_in_an_input_get_a_warning(held_out_file):
    assert "are unknown and scored as <unk>" in held_out_file.log


def test_evaluating_an_input_writes_only_the_report(held_out_file):
    assert {file.name for file in held_out_file.folder.iterdir()} == {"held.txt", "summary.json"}


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("poems.txt", "ab\ncd\n<|endoftext|>\nef\n", []),
        ("poems.txt", "ab\ncd\n===\nef\n", ["--document_separator===="]),
        ("poems.txt", "ab\ncd\n\nef\n", ["--documents=paragraphs"]),
        ("poems.jsonl", '{"text": "ab\\ncd"}\n{"text": "ef"}\n', []),
        ("poems.csv", "poem,text\n1,ab\n1,cd\n2,ef\n", ["--group_by=poem"]),
    ],
)
def test_eval_and_score_find_the_same_documents(poem_model, tmp_path, name, content, flags):
    (tmp_path / name).write_bytes(content.encode())
    flags = [f"--model_dir={poem_model}", f"--input={tmp_path / name}", *flags]
    rows = json_lines(run_here("score", *flags, "--document").stdout)
    [result] = json_lines(run_here("eval", *flags, "--json", f"--raport_file={tmp_path}/r").stdout)
    assert [row["text"] for row in rows] == ["ab\ncd", "ef"]
    assert result["tokens"] == sum(row["tokens"] for row in rows)
    log_prob = sum(row["log_prob"] for row in rows)
    assert result["loss"] == pytest.approx(-log_prob / result["tokens"], abs=1e-5)


@pytest.mark.parametrize("text", ["", "none of these words\n"])
def test_an_empty_or_mostly_unknown_input_is_refused(tiny_run, tmp_path, text):
    (tmp_path / "held.txt").write_text(text)
    flags = [f"--model_dir={tiny_run.folder}", f"--input={tmp_path}/held.txt"]
    assert "held.txt" in run_here("eval", *flags, status=1).stderr


@pytest.mark.parametrize(
    ("name", "tokens"),  # Neither number is a multiple of the batch size.
    [("text/a.txt", 105), pytest.param("text", 210, marks=pytest.mark.slow)],
)
def test_another_text_without_splits_is_scored_whole(evaluate, tmp_path, name, tokens):
    folder = tmp_path / "text"
    folder.mkdir()
    for file, word in {"a.txt": "w17", "b.txt": "w18"}.items():
        (folder / file).write_text("".join(f"w{i} {word}\n" for i in range(35)))
    result = evaluate(corpus=tmp_path / name)
    assert f"Mean over {tokens} tokens of {tmp_path / name}" in result.log
    assert result.summary["eval_tokens"] == tokens
    assert len(list(folder.iterdir())) == 2
