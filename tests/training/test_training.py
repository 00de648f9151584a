"""What a run does and says, through the command line."""

import json
import math
import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tiny
from support import MAIN, read_checkpoint, read_weights, report_rows, run_here

import transformer_xl
from transformer_xl.checkpoints.model_folder import ModelFolder
from transformer_xl.training import resource_check
from transformer_xl.training.step import Trainer

STEP_LINE = (
    r"INFO:tensorflow:step \d+ \| lr \d\.\d{9} \| loss \d+\.\d\d \| pplx [ \d]{4,}\.\d\d,"
    r" bpc [ \d]{2,}\.\d{4}, tok/s [ \d]{6,}"
)
# Activations, which --batch_chunk divides, take most of its memory.
ROOMY = {"train_batch_size": 16, "mem_len": 30_000, "train_steps": 1}


def figures(folder, key):
    rows = report_rows(Path(f"{folder}.json"))
    return {row["step"]: row["data"][key] for row in rows if row["step"] and key in row["data"]}


def test_the_originals_log_lines_and_report(tiny_run):
    assert len(re.findall(f"^{STEP_LINE}$", tiny_run.log, re.M)) == 6
    count = sum(value.size for value in read_weights(tiny_run.folder).values())
    assert f"INFO:tensorflow:#params: {count}\n" in tiny_run.log
    assert "INFO:tensorflow:n_token 42\nINFO:tensorflow:num of batches " in tiny_run.log
    nvidias = r"step |#params|n_token|num of batches|Model saved|Training throughput"
    assert not re.search(f"^INFO:tensorflow:(?!{nvidias})", tiny_run.log, re.M)
    assert f"INFO:tensorflow:Model saved in path: {tiny_run.folder}/model.ckpt" in tiny_run.log
    assert re.search(r"^INFO:tensorflow:Training throughput: [ \d]{6,} tok/s$", tiny_run.log, re.M)

    lines = Path(f"{tiny_run.folder}.json").read_text().splitlines()
    assert all(line.startswith("DLLL {") for line in lines)
    rows = [json.loads(line[5:]) for line in lines]
    assert all(
        type(row[k]) is str for row in rows for k in ("timestamp", "datetime", "elapsedtime")
    )
    assert {row["metric"]: row["metadata"]["unit"] for row in rows[:4]} == {
        "eval_avg_latency": "ms",
        "eval_ppl": None,
        "eval_avg_throughput": "tokens/s",
        "train_throughput": "tokens/s",
    }
    assert {"lr", "train_loss", "train_perplexity", "train_throughput"} <= set(rows[4]["data"])
    assert (rows[-1]["step"], list(rows[-1]["data"])) == ([], ["train_throughput"])


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_whole_lines_and_no_noise(tiny_corpus, tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120)) if hasattr(termios, "tcsetwinsize") else None
    flags = tiny.train_flags(tiny_corpus, tmp_path / "m", log_interval=4, profile=True)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    with subprocess.Popen([sys.executable, MAIN, *flags], stderr=theirs, env=environment):
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError), os.fdopen(ours, "rb", 0) as terminal:  # As the child leaves.
            while True:
                screen += terminal.read(4096)
    pieces = [piece for piece in re.split(r"[\r\n]", screen.decode()) if piece.strip()]
    assert sum(bool(re.fullmatch(STEP_LINE, piece)) for piece in pieces) == 3
    assert any(re.match(r"Training.*\d+/12 \[.*<\d\d:\d\d", piece) for piece in pieces)
    assert not re.search(r"^[EWIF]\d{4} |^WARNING|\.cc:", "\n".join(pieces), re.M)
    assert list(tmp_path.glob("m/plugins/profile/*/*.xplane.pb"))


@pytest.mark.slow
def test_validation_disturbs_nothing(tiny_corpus, tiny_run, tmp_path):
    options = tiny.BUSY | {"eval_interval": 3, "eval_batch_size": 4, "target_perplexity": 1.5}
    log = run_here(*tiny.train_flags(tiny_corpus, tmp_path / "m", **options), status=3).stderr
    assert "Target missed: perplexity" in log
    np.testing.assert_equal(read_weights(tmp_path / "m"), read_weights(tiny_run.folder))
    assert list(figures(tmp_path / "m", "valid_loss")) == [3, 6, 9, 12]


def test_a_tiny_corpus_overfits_and_its_best_checkpoint_is_never_lost(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").mkdir()
    for seed, split in enumerate(("train", "valid", "test")):
        words = np.random.default_rng(seed).integers(20, size=120)
        Path(f"text/{split}.txt").write_text(" ".join(map(str, words)) + "\n")
    options = {"optimizer": "adam", "dropout": 0, "train_steps": 600, "eval_interval": 50}
    options |= {"eval_batch_size": 4, "keep_checkpoints": 1, "use_best": True}
    run_here(*tiny.train_flags("text", "m", **options))
    assert figures("m", "train_loss")[600] < 0.6
    valid = figures("m", "valid_loss")
    best = min(valid, key=valid.get)
    assert {f.stem for f in Path("m").glob("*-*.index")} == {f"model.ckpt-{s}" for s in (best, 600)}
    assert best < 600

    assert f"Evaluate m/model.ckpt-{best}\n" in run_here("eval", "--model_dir=m").stderr
    summary = report_rows(Path("summary.json"))[-1]["data"]
    assert summary["eval_loss"] == pytest.approx(valid[best], abs=1e-6)
    assert "ckpt-600\n" in run_here("info", "--model_dir=m", "--eval_ckpt_path=newest").stdout
    run_here("share", "--model_dir=m", "--output=shared")
    assert f"loss {valid[best]:.4f}" in run_here("info", "--model_dir=shared").stdout
    by_folder, by_name = (transformer_xl.load(path).score("1 2 3") for path in ("m", "shared"))
    assert by_folder.log_prob == pytest.approx(by_name.log_prob)

    # On a mended text the best is measured again, and stays the best.
    Path("text/valid.txt").write_text("3 3 " + Path("text/valid.txt").read_text())
    run_here("train", "--model_dir=m", "--train_steps=5000", "--patience=13")
    assert read_checkpoint("m")["run/best_step"] == best
    assert read_checkpoint("m")["global_step"] == 600 + 13 * 50  # Patience counts afresh.
    run_here("eval", "--model_dir=m")
    mended = report_rows(Path("summary.json"))[-1]["data"]["eval_loss"]
    assert mended == pytest.approx(read_checkpoint("m")["run/best_loss"], abs=1e-6) != valid[best]
    assert "Raise --patience" in run_here("train", "--model_dir=m", "--eval_split=test").stderr
    other = run_here("train", "--model_dir=m", "--max_eval_batch=3", "--patience=1").stderr
    assert "Validation after" in other  # Under other settings, patience counts afresh.


@pytest.mark.slow
def test_random_tokens_cannot_be_learnt(tmp_path):
    for seed, split in enumerate(("train", "valid", "test")):
        words = np.random.default_rng(seed).integers(32, size=30_000 if split == "train" else 2000)
        (tmp_path / f"{split}.txt").write_text(" ".join(map(str, words)) + "\n")
    options = {"optimizer": "adam", "train_steps": 300, "eval_interval": 300}
    run_here(*tiny.train_flags(tmp_path, tmp_path / "m", **options))
    assert figures(tmp_path / "m", "valid_loss")[300] == pytest.approx(math.log(32), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1e30])
def test_a_run_that_diverges_stops_and_saves_no_bad_weights(rate, tiny_corpus, tmp_path):
    options = {"optimizer": "adam", "learning_rate": rate, "train_steps": 500, "log_interval": 10}
    flags = tiny.train_flags(tiny_corpus, tmp_path / "m", **options, save_steps=5)
    message = run_here(*flags, status=1).stderr.splitlines()[-1]
    assert "diverged" in message and "--learning_rate" in message
    assert not list(tmp_path.glob("m/model.ckpt*"))


def advised(log):
    [flags] = re.findall(r"Use (--batch_chunk=\d+(?: --recompute)?)\.", log.splitlines()[-1])
    return flags.split()


def test_a_run_that_cannot_fit_is_told_which_batch_chunk_does(tiny_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(resource_check, "available_host_memory", lambda: 0)
    flags = tiny.train_flags(tiny_corpus, tmp_path / "m", **ROOMY)
    log = run_here(*flags, status=1).stderr
    assert "No --batch_chunk makes it fit" in log and not (tmp_path / "m").exists()
    need = float(re.search(r"needs about (\d+\.\d) GB", log)[1])
    monkeypatch.setattr(resource_check, "available_host_memory", lambda: (need - 0.06) * 1e9)
    log = run_here(*flags, status=1).stderr
    monkeypatch.setattr(Trainer, "__init__", lambda *_, **__: sys.exit("It fits"))
    with pytest.raises(SystemExit, match="It fits"):
        run_here(*flags, *advised(log))


@pytest.mark.slow
def test_a_device_out_of_memory_gets_the_same_advice(tiny_corpus, tmp_path, monkeypatch):
    update = Trainer.update

    def on_a_small_device(trainer, chunks, upcoming):
        if len(chunks[0].inputs) > 8:
            tf.fill([2**45], 1.0)
        update(trainer, chunks, upcoming)

    monkeypatch.setattr(Trainer, "train_step", on_a_small_device)
    flags = tiny.train_flags(tiny_corpus, tmp_path / "m", **ROOMY)
    log = run_here(*flags, status=1).stderr
    assert "out of memory" in log
    assert "Model saved" in run_here(*flags, *advised(log)).stderr


@pytest.mark.slow
def test_fine_tuning_adds_words_that_start_as_rare_ones(tiny_run, tmp_path):
    other = tiny.write_corpus(tmp_path / "other", words=50, lines=100, seed=1)
    options = {"warm_start_path": tiny_run.folder, "train_steps": 1}  # Whose rate is 0.
    run_here(*tiny.train_flags(other, tmp_path / "m", **options, add_words=True))
    old, new = read_weights(tiny_run.folder), read_weights(tmp_path / "m")
    for name, value in old.items():
        np.testing.assert_equal(new[name][: len(value)], value)
    before, after = (transformer_xl.load(folder) for folder in (tiny_run.folder, tmp_path / "m"))
    known, added = before.score("w1 w2 w3"), after.score("w41 w42 w43")
    assert (before.score(added.text).unknown, added.unknown) == (3, 0)
    assert after.score(known.text).log_prob == pytest.approx(known.log_prob, abs=4 * math.log(2))
    rarest = ModelFolder(tiny_run.folder).vocabulary().tokens[-2:]  # A tenth of the last cluster.
    first = [score.per_token[0][1] for score in after.score(rarest)]
    assert added.per_token[0][1] == pytest.approx(np.mean(first), abs=1e-5)
    assert "is finished" in run_here("train", f"--model_dir={tmp_path}/m").stderr
    flags = tiny.train_flags(other, tmp_path / "fresh", add_words=True)
    assert "named by --warm_start_path" in run_here(*flags, status=1).stderr


def test_info(tiny_run, tiny_corpus):
    count = sum(value.size for value in read_weights(tiny_run.folder).values())
    info = run_here("info", f"--model_dir={tiny_run.folder}").stdout
    for fact in (
        f"{count:,}",
        "--n_layer=1",
        str(tiny_corpus),
        "12 of 12, 2.40 passes",
        "--dropatt=0.1",
    ):
        assert fact in info
