"""Each variant of the model, through every command that runs it, against the NumPy model."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from numpy_model import VARIANTS, NumpyModel
from support import as_flags, read_checkpoint, read_weights, report_rows, run_here
from tiny_models import CONTEXT, WIKITEXT, json_lines, write_model

import transformer_xl
from transformer_xl.checkpoints.model_folder import ModelFolder

WORDS = np.random.default_rng(0).choice(WIKITEXT.tokens[16:], 40).tolist()
IDS = [WIKITEXT.ids[word] for word in WORDS]
TGT_LEN = CONTEXT.tgt_len
ALL_AT_ONCE = {flag: value for changes in VARIANTS.values() for flag, value in changes.items()}
ONE_BY_ONE = [pytest.param(own, id=name, marks=pytest.mark.slow) for name, own in VARIANTS.items()]


@dataclasses.dataclass
class Run:
    """A run of four steps on `WORDS`, which was stopped and resumed after two."""

    folder: Path

    @property
    def model_dir(self):
        return self.folder / "model"

    def weights(self, step):
        path = self.model_dir / f"model.ckpt-{step}" if step else self.folder / "start"
        return {key.removeprefix("transformer/"): w for key, w in read_weights(path).items()}

    def numpy_model(self, step):
        config = ModelFolder(self.folder / "start").description().model
        return NumpyModel(config, CONTEXT, self.weights(step))

    def log_probs_of_line(self, words):
        """Of the first `words` words as one line, under the last weights."""
        ids = [WIKITEXT.eos_id, *IDS[:words], WIKITEXT.eos_id]
        return -numpy_losses(self.numpy_model(4), ids)


def numpy_losses(model, ids):
    starts = range(0, len(ids) - 1, TGT_LEN)
    return np.concatenate(
        [model.losses(ids[:-1][i : i + TGT_LEN], ids[1:][i : i + TGT_LEN]) for i in starts]
    )


@contextlib.contextmanager
def working_in(folder):
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


@pytest.fixture(scope="module", params=[pytest.param(ALL_AT_ONCE, id="all at once"), *ONE_BY_ONE])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("variant")
    write_model(folder / "start", dataclasses.replace(WIKITEXT, public_order=True), **request.param)
    (folder / "text").mkdir()
    for split in ("train", "valid", "test"):
        (folder / f"text/{split}.txt").write_text(" ".join(WORDS) + "\n", encoding="utf-8")

    # With --num_passes above 1, each copy of the text would be rotated.
    records = as_flags(train_batch_size=1, valid_batch_size=1, eval_batch_size=0, num_passes=1)
    settings = as_flags(
        **request.param,  # Only the first command names the variant.
        **vars(CONTEXT),
        data_dir="text",
        warm_start_path="start",
        n_layer=2,
        train_batch_size=1,
        dropout=0,
        match_dropout=0,
        clip=1e6,
        warmup_steps=0,
        save_steps=1,
        keep_checkpoints=4,
        log_interval=1,
        jit_optimizer=False,
        raport_file="report.json",
    )
    with working_in(folder):
        run_here(
            "prepare", "--data_dir=text", "--vocabulary=start", f"--tgt_len={TGT_LEN}", *records
        )
        run_here("train", "--model_dir=model", "--train_steps=2", *settings)
        run_here("train", "--model_dir=model", "--train_steps=4")
    return Run(folder)


def test_the_training_losses_match_numpy_across_a_resume(run):
    rows = [row["data"] for row in report_rows(run.folder / "report.json") if row["step"]]
    assert len(rows) == 4
    model = run.numpy_model(0)
    for step, row in enumerate(rows):
        model.weights = run.weights(step)  # Its memory stays.
        expected = numpy_losses(model, IDS[step * TGT_LEN :][: TGT_LEN + 1]).mean()
        assert row["train_loss"] == pytest.approx(expected, abs=1e-4), step


def gradient_of_first_step(run, name):
    checkpoint = read_checkpoint(run.model_dir / "model.ckpt-1")
    if name != "ngram_embed/lookup_table":
        return 10 * checkpoint[f"transformer/{name}/LAMB"]  # The first moment has taken a tenth.
    # A row has moved along its gradient, and its accumulator holds that gradient's mean square.
    moved = run.weights(0)[name] - checkpoint[f"transformer/{name}"]
    mean_square = np.square(moved).mean(1, keepdims=True) + 1e-20
    return moved * np.sqrt(checkpoint["run/ngram_squares"][:, None] / mean_square)


def test_the_first_steps_gradients_match_numpys_finite_differences(run):
    config = run.numpy_model(0).config
    weights = {name: value.astype(np.float64) for name, value in run.weights(0).items()}

    def loss_after_moving(name, change):
        model = NumpyModel(config, CONTEXT, weights | {name: weights[name] + change})
        return numpy_losses(model, IDS[: TGT_LEN + 1]).mean()

    for name, weight in weights.items():
        direction = np.random.default_rng(1).normal(size=weight.shape)
        change = loss_after_moving(name, 1e-6 * direction) - loss_after_moving(
            name, -1e-6 * direction
        )
        found = (gradient_of_first_step(run, name) * direction).sum()
        assert found == pytest.approx(change / 2e-6, rel=2e-3, abs=2e-4), name


@pytest.mark.parametrize("words", [2, 30], ids=["a short line", "a line longer than the KV cache"])
def test_score_matches_numpy(run, words, tmp_path):
    (tmp_path / "line.txt").write_text(" ".join(WORDS[:words]), encoding="utf-8")
    flags = as_flags(model_dir=run.model_dir, input=tmp_path / "line.txt", per_token=True)
    [row] = json_lines(run_here("score", *flags).stdout)
    found = [log_prob for _, log_prob in row["per_token"]]
    np.testing.assert_allclose(found, run.log_probs_of_line(words), atol=1e-4)


def test_next_tokens_matches_numpy(run):
    prompt = " ".join(WORDS[:20]) + " "
    log_probs = dict(transformer_xl.load(run.model_dir).next_tokens(prompt, len(WIKITEXT)))
    assert log_probs[WORDS[20]] == pytest.approx(run.log_probs_of_line(21)[20], abs=1e-4)


def test_the_saved_model_matches_numpy(run, tmp_path):
    export = tmp_path / "export"
    run_here("export", f"--model_dir={run.model_dir}", f"--export_dir={export}")
    tokens = (export / "assets/vocabulary.txt").read_text(encoding="utf-8").split("\n")
    ids = np.int32([[tokens.index(word) for word in ["<eos>", *WORDS[:30], "<eos>"]]])
    memory_shape = json.loads((export / "assets/export.json").read_bytes())["memory_shape"]
    served = tf.saved_model.load(str(export))

    state = {"memory": tf.zeros([1, *memory_shape]), "seen": np.int32([0])}
    log_probs = []
    for part in (np.s_[:, :13], np.s_[:, 13:]):  # The second call goes on from the first's memory.
        state = served.signatures["score"](ids=ids[:, :-1][part], labels=ids[:, 1:][part], **state)
        log_probs += state.pop("log_probs")[0].numpy().tolist()
    np.testing.assert_allclose(log_probs, run.log_probs_of_line(30), atol=1e-4)
