import json
import re
from pathlib import Path

import numpy as np
import pytest
import reference_cases
import tiny
from support import as_flags, read_checkpoint, report_rows, run_here, shared


@pytest.fixture
def evaluate(tiny_corpus, tiny_run, tmp_path):
    def run(status=0, corpus=tiny_corpus, **flags):
        (tmp_path / "losses.npy").unlink(missing_ok=True)
        flags |= {"raport_file": tmp_path / "report.json", "token_losses": tmp_path / "losses.npy"}
        log = run_here(*tiny.eval_flags(corpus, tiny_run.folder, **flags), status=status).stderr
        return log, report_rows(tmp_path / "report.json"), np.load(tmp_path / "losses.npy")

    return run


def test_the_mean_is_over_tokens_and_the_lines_are_the_originals(evaluate, tiny_corpus, tmp_path):
    corpus = tiny.write_corpus(tmp_path / "corpus")
    (corpus / "valid.txt").write_text(" ".join(f"w{i % 40}" for i in range(102)) + "\n")
    log, rows, losses = evaluate(corpus=corpus, tgt_len=10, percentiles="50,99.9")
    assert losses.shape == (4, 24)  # 103 tokens: 25 to a row, of which the first is not predicted.
    summary = rows[-1]["data"]
    assert summary["eval_loss"] == pytest.approx(losses.mean(), abs=1e-6)
    assert {"eval_ppl", "eval_avg_throughput", "eval_avg_latency", "eval_50%_latency"} < set(
        summary
    )
    assert set(rows[0]["data"]) == {"eval_latency", "eval_throughput"}
    for line in (
        r"n_token 42",
        r"num of batches 3",
        r"  >> processing batch 3/3",
        r"Evaluate .*model\.ckpt-12",
        r"Evaluating with: bs 4, math fp32",
        r"\| loss \d\.\d\d \| pplx [ \d]{4}\.\d\d, bpc  \d\.\d{4},"
        r" tok/s +\d+\.\d, ms/batch \d+\.\d\d",
        r"Latency 99\.9%: \d+\.\d\d ms",
    ):
        assert re.search(f"^INFO:tensorflow:{line}$", log, re.M), line
    assert "\nContext: tgt_len 10, mem_len 8, same_length False, clamp_len -1;" in log
    assert "\nMean over 96 tokens of the valid split\n" in log


def test_targets_set_the_exit_status(evaluate):
    log, _, losses = evaluate(3, target_perplexity=1000, target_throughput=1e12, max_eval_batch=2)
    assert losses.shape == (4, 16)
    assert re.search("^Target missed: \\d+ tok/s is below", log, re.M)


def test_out_of_memory_is_a_message(tiny_corpus, tiny_run):
    flags = tiny.eval_flags(tiny_corpus, tiny_run.folder, mem_len=2**24, tgt_len=2**20)
    last = run_here(*flags, status=1).stderr.splitlines()[-1]
    assert re.search(r"This evaluation needs about [\d,.]+ GB, .* are free.* --mem_len", last)


@pytest.mark.parametrize("dtype", [pytest.param("bfloat16", marks=pytest.mark.slow), "float32"])
def test_random_weights_and_the_math_that_amp_really_uses(evaluate, dtype, monkeypatch):
    monkeypatch.setattr("transformer_xl.nn.execution.fastest_type", lambda: dtype)
    log, _, losses = evaluate(
        eval_ckpt_path="random", **tiny.ARCHITECTURE, tgt_len=8, amp=True, cutoffs=0
    )
    assert f"--amp uses {dtype}" in log
    assert f"math {'fp32' if dtype == 'float32' else 'amp'}" in log
    assert losses.mean() == pytest.approx(np.log(42), abs=0.2)


@pytest.mark.slow
def test_the_originals_checkpoint_needs_no_architecture_flags_or_cutoffs(tmp_path):
    case = reference_cases.expected("div_val_2", "eval", 1)
    paths = {"model_dir": shared("reference/div_val_2"), "data_dir": shared("reference/corpus")}
    flags = as_flags(**case["flags"], **paths, eval_split="test", raport_file=tmp_path / "r")
    run_here("eval", *flags)
    loss = report_rows(tmp_path / "r")[-1]["data"]["eval_loss"]
    assert loss == pytest.approx(case["loss"], abs=2e-5)


def test_dynamic_evaluation_scores_before_it_learns(evaluate, tiny_run):
    before = read_checkpoint(tiny_run.folder)
    _, _, static = evaluate(eval_batch_size=1)
    _, _, dynamic = evaluate(eval_batch_size=1, dynamic_eval=True, dynamic_lr=3e-3)
    np.testing.assert_allclose(dynamic[:, :8], static[:, :8], atol=1e-5)
    assert dynamic.mean() < static.mean() - 0.05
    np.testing.assert_equal(read_checkpoint(tiny_run.folder), before)


def test_input_scores_every_token_of_a_file_and_leaves_nothing(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "".join(f"w{i % 40} w{i * 7 % 43}\n" for i in range(35))
    Path("held.txt").write_text(text)
    command = ["eval", f"--model_dir={tiny_run.folder}", "--input=held.txt", "--same_length"]
    log = run_here(*command).stderr
    assert "are unknown and scored as <unk>" in log and "bpc above is bits per token" in log
    assert {file.name for file in tmp_path.iterdir()} == {"held.txt", "summary.json"}
    summary = report_rows(Path("summary.json"))[-1]["data"]
    lines = run_here("score", *command[1:], "--document").stdout.splitlines()
    total = -sum(json.loads(line)["log_prob"] for line in lines)
    assert summary["eval_tokens"] == 105
    assert summary["eval_loss"] == pytest.approx(total / 105, abs=1e-5)
    assert summary["eval_bits_per_byte"] == pytest.approx(total / len(text) / np.log(2), abs=1e-5)

    for unusable in ("", "none of these words\n"):
        Path("held.txt").write_text(unusable)
        assert "held.txt" in run_here(*command, status=1).stderr


@pytest.mark.parametrize("named", ["text/a.txt", pytest.param("text", marks=pytest.mark.slow)])
def test_another_text_without_splits_is_scored_whole(evaluate, tmp_path, named):
    (folder := tmp_path / "text").mkdir()
    for name in "ab":
        (folder / f"{name}.txt").write_text(
            "".join(f"w{i % 40} w{ord(name) % 40}\n" for i in range(35))
        )
    log, rows, _ = evaluate(corpus=tmp_path / named)
    tokens = 210 if named == "text" else 105  # Neither fills the four rows.
    assert f"Mean over {tokens} tokens of {tmp_path / named}" in log
    assert rows[-1]["data"]["eval_tokens"] == tokens and len(list(folder.iterdir())) == 2


def test_the_train_split_is_read_once(evaluate, tmp_path):
    corpus = tiny.write_corpus(tmp_path / "corpus")
    run_here("prepare", f"--data_dir={corpus}", "--tgt_len=8", "--train_batch_size=4")
    assert evaluate(corpus=corpus, eval_split="train")[2].shape == (4, 39)  # Of 160 tokens.
