"""The presets have their published sizes, and flags override them."""

import re

import pytest
import tiny
from support import ROOT, as_flags, run_here, run_process

from transformer_xl.config.model_options import ModelConfig
from transformer_xl.config.presets import PRESETS
from transformer_xl.nn.weight_specs import count_parameters

WT103_CUTOFFS = (0, 19997, 39997, 199997, 267735)
# The vocabulary's size and the cutoffs of each preset's data set.
VOCABULARIES = {
    "wt103_base": (267_735, WT103_CUTOFFS),
    "wt103_large": (267_735, WT103_CUTOFFS),
    "wt103_paper": (267_735, WT103_CUTOFFS),
    "enwik8_base": (204, ()),
    "text8_base": (27, ()),
    "lm1b_base": (793_470, (0, 59997, 99997, 639997, 793_470)),
    "wt2_small": (33_278, (0, 2000, 10_000, 33_278)),
    "wt2_tuned": (33_278, (0, 2000, 10_000, 33_278)),
}


def parameters(preset):
    vocab_size, cutoffs = VOCABULARIES[preset]
    flags = ModelConfig.among(PRESETS[preset].flags)
    return count_parameters(ModelConfig(**flags, vocab_size=vocab_size, cutoffs=cutoffs))


@pytest.mark.parametrize(("preset", "published"), [("enwik8_base", 41e6), ("wt103_large", 285e6)])
def test_a_preset_has_its_published_size(preset, published):
    assert parameters(preset) == pytest.approx(published, rel=0.01)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_has_its_documented_size(preset):
    manual = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    assert re.search(rf"^\| `{preset}` .*\| {parameters(preset):,} \|", manual, re.M)


def test_flags_override_a_preset_in_prepare(tmp_path):
    corpus = tiny.write_corpus(tmp_path / "text", lines=100)
    flags = as_flags(train_batch_size=4, eval_batch_size=0, valid_batch_size=0, dataset="custom")
    run_here("prepare", f"--data_dir={corpus}", "--preset=text8_base", *flags)
    assert (corpus / "tfrecords" / "train.bsz-4.tlen-512.tfrecords").exists()


@pytest.mark.slow
def test_flags_override_a_preset_in_train_and_the_rest_of_it_applies(tiny_corpus, tmp_path):
    flags = tiny.train_flags(tiny_corpus, tmp_path / "m", preset="wt2_small", train_steps=2)
    assert "step 2 | lr 0.002000000" in run_here(*flags).stderr
    log = run_here(*tiny.eval_flags(tiny_corpus, tmp_path / "m")).stderr
    assert "mem_len 256, same_length True" in log


@pytest.mark.soak
@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_takes_a_step_at_its_real_size(preset, tmp_path):
    vocab_size, cutoffs = VOCABULARIES[preset]
    words = " ".join(f"w{i}" for i in range(vocab_size - 2))  # <eos> and <unk> are added.
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.txt").write_text(f"{words}\n" * (1 + 2000 // vocab_size))
    flags = as_flags(data_dir=tmp_path, preset=preset, train_batch_size=1, train_steps=1)
    flags += [f"--cutoffs={','.join(map(str, cutoffs[1:-1])) or 0}", "--nofinal_validation"]
    log = run_process("train", *flags, cwd=tmp_path).stderr
    assert f"#params: {parameters(preset)}\n" in log and "Model saved in path" in log
    for file in tmp_path.glob("LM-TFM/*.data*"):  # Some are several gigabytes.
        file.unlink()
