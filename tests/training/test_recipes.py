"""Every data set, every kind of text and every preset goes all the way."""

import re

import pytest
import tiny
from miniatures import STANDARD_DATASETS, write_miniature
from running import soak
from support import ROOT, as_flags, report_rows, run_here, run_process, shared

from transformer_xl.config.model_options import ModelConfig
from transformer_xl.config.presets import PRESETS
from transformer_xl.nn.weight_specs import count_parameters

LIKE_ANOTHER = ("ptb", "text8", "wt2", "wt103")  # Once they are prepared.
WT103 = (0, 19997, 39997, 199997, 267735)
CORPORA = {
    "wt103_base": (267_735, WT103),
    "wt103_large": (267_735, WT103),
    "wt103_paper": (267_735, WT103),
    "enwik8_base": (204, ()),
    "text8_base": (27, ()),
    "lm1b_base": (793_470, (0, 59997, 99997, 639997, 793_470)),
    "wt2_small": (33_278, (0, 2000, 10_000, 33_278)),
    "wt2_tuned": (33_278, (0, 2000, 10_000, 33_278)),
}


def assert_learns(text, tmp_path, **flags):
    model = tmp_path / "model"
    options = {"train_steps": 90, "log_interval": 10, "optimizer": "adam", "train_batch_size": 8}
    run_here(*tiny.train_flags(text, model, **options, **flags))
    first = report_rows(tmp_path / "model.json")[0]["data"]["train_loss"]
    run_here(*tiny.eval_flags(text, model, max_eval_batch=50))
    summary = report_rows(tmp_path / "model-eval.json")[-1]["data"]
    assert summary["eval_loss"] < first - 0.2
    return summary


@pytest.mark.parametrize(
    "dataset", [soak(d) if d in LIKE_ANOTHER else d for d in STANDARD_DATASETS]
)
@pytest.mark.slow
def test_each_data_set_in_miniature(dataset, tmp_path):
    assert_learns(write_miniature(dataset, tmp_path / "text"), tmp_path, dataset=dataset)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        soak("shakespeare.txt", {"tokenizer": "bpe", "max_vocab": 500}),
        soak("sanguo-yanyi.utf8.txt", {"tokenizer": "char"}),
        soak("don-quijote.latin1.txt", {"tokenizer": "char", "encoding": "latin-1"}),
        ("enwik-piece.xml", {"tokenizer": "byte"}),
        soak("text8-head.txt", {"tokenizer": "word"}),
    ],
)
@pytest.mark.slow
def test_real_text_trains_with_one_command(name, flags, tmp_path):
    (tmp_path / name).write_bytes(shared(f"corpora/other/{name}").read_bytes())
    summary = assert_learns(tmp_path / name, tmp_path, **flags)
    assert ("eval_bits_per_byte" in summary) == (flags["tokenizer"] != "word")
    if flags["tokenizer"] == "byte":
        assert summary["eval_bits_per_byte"] == pytest.approx(summary["eval_loss"] / 0.693147)


def parameters(preset):
    flags, (vocab_size, cutoffs) = PRESETS[preset].flags, CORPORA[preset]
    config = ModelConfig(**ModelConfig.among(flags), vocab_size=vocab_size, cutoffs=cutoffs)
    return count_parameters(config)


def test_the_presets_have_the_published_and_documented_sizes():
    assert parameters("enwik8_base") == pytest.approx(41e6, rel=0.01)
    assert parameters("wt103_large") == pytest.approx(285e6, rel=0.01)
    manual = (ROOT / "docs" / "recipes.md").read_text()
    for preset in PRESETS:
        assert re.search(rf"^\| `{preset}` .*\| {parameters(preset):,} \|", manual, re.M), preset


@pytest.mark.slow
def test_flags_override_a_preset_in_prepare_and_train(tiny_corpus, tmp_path):
    corpus = tiny.write_corpus(tmp_path / "text", lines=100)
    run_here(
        "prepare",
        f"--data_dir={corpus}",
        "--preset=text8_base",
        "--train_batch_size=4",
        "--eval_batch_size=0",
        "--valid_batch_size=0",
        "--dataset=custom",
    )
    assert (corpus / "tfrecords" / "train.bsz-4.tlen-512.tfrecords").exists()
    log = run_here(
        *tiny.train_flags(corpus, tmp_path / "m", preset="wt2_small", train_steps=2)
    ).stderr
    assert "step 2 | lr 0.002000000" in log
    assert (
        "mem_len 256, same_length True" in run_here(*tiny.eval_flags(corpus, tmp_path / "m")).stderr
    )


@pytest.mark.soak
@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_takes_a_step_at_its_real_size(preset, tmp_path):
    vocab_size, cutoffs = CORPORA[preset]
    words = " ".join(f"w{i}" for i in range(vocab_size - 2))  # <eos> and <unk> are added.
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.txt").write_text(f"{words}\n" * (1 + 2000 // vocab_size))
    flags = as_flags(data_dir=tmp_path, preset=preset, train_batch_size=1, train_steps=1)
    flags += [f"--cutoffs={','.join(map(str, cutoffs[1:-1])) or 0}"]
    log = run_process("train", *flags, cwd=tmp_path).stderr
    assert f"#params: {parameters(preset)}\n" in log and "Model saved in path" in log
    for file in tmp_path.glob("LM-TFM/*.data*"):
        file.unlink()
