import itertools
import re
import shutil

import numpy as np
import pytest
from corpora import snapshot
from support import report_rows, run_here
from tiny_models import json_lines

from transformer_xl.config.inference_options import CacheConfig
from transformer_xl.inference.continuous_cache import ContinuousCache
from transformer_xl.inference.runner import ReadResult

STATES = np.random.default_rng(0).normal(size=(300, 5)).astype(np.float32)
WORDS = 7


class Uniform:
    """A model that knows nothing. An input is the number of its hidden state."""

    segments_at_once = 1

    def read(self, ids, labels, hidden, outputs):
        return ReadResult(np.full(labels.shape, np.log(WORDS), np.float32), STATES[ids])


def scored(labels, pieces):
    scorer = ContinuousCache(Uniform(), CacheConfig(True, 40, 3.0, 0.3))
    arrays = (np.split(array[None], pieces, axis=1) for array in (np.arange(300), labels))
    return np.hstack([scorer.read(*piece).losses for piece in zip(*arrays, strict=True)])[0]


def matched(one, other):
    pairs = zip(one[::-1][:8], other[::-1], strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


@pytest.mark.parametrize("pieces", [[], [1, 2, 50, 299]])
def test_it_equals_a_plain_loop_however_the_text_is_cut(pieces):
    labels = np.random.default_rng(1).integers(WORDS, size=300)
    labels[120:135] = labels[80:95]  # A long match with the oldest states.
    labels[10:14] = labels[:4]
    unit, wanted = STATES / np.linalg.norm(STATES, axis=1, keepdims=True), [np.log(WORDS)]
    for now in range(1, 300):
        window = slice(max(0, now - 40), now)
        matches = np.array([matched(labels[:then], labels[:now]) for then in range(now)[window]])
        weights = np.exp(3 * (unit[window] @ unit[now] - 1)) * (1 + matches) ** 2
        guess = weights[labels[window] == labels[now]].sum() / weights.sum()
        odds = 0.3 / 0.7 * weights.sum() ** (1 / 3)
        wanted.append(-np.log((1 / WORDS + odds * guess) / (1 + odds)))
    np.testing.assert_allclose(scored(labels, pieces), wanted, atol=1e-5)


def test_its_probabilities_sum_to_one():
    before = np.random.default_rng(1).integers(WORDS, size=299)
    last = [scored(np.append(before, word), [])[-1] for word in range(WORDS)]
    assert np.exp(np.negative(last)).sum() == pytest.approx(1, abs=1e-5)


@pytest.fixture
def run(tiny_run, tmp_path):
    """Runs a command on a copy of the model. `eval` gives its loss, and its line on the cache."""
    folder = shutil.copytree(tiny_run.folder, tmp_path / "model", symlinks=True)
    (tmp_path / "text.txt").write_text("w3 w9 w1 w20 w5 w31\n" * 12)

    def run(command, *flags, model=folder):
        if command != "eval":
            return run_here(command, f"--model_dir={model}", *flags)
        flags = (f"--raport_file={tmp_path}/report", "--eval_batch_size=1", *flags)
        log = run_here("eval", f"--model_dir={model}", "--execution=graph", *flags).stderr
        line = re.search("^(.*): (--cache_theta.*)", log, re.M)
        return report_rows(tmp_path / "report")[-1]["data"]["eval_loss"], *(
            line.groups() if line else ()
        )

    return run


def test_it_is_fitted_on_valid_and_eval_and_score_agree(run, tmp_path):
    text, before = f"--input={tmp_path}/text.txt", snapshot(tmp_path / "model")
    cached, source, values = run("eval", text, "--cache")
    assert source.endswith("of the valid split") and cached < run("eval", text)[0] - 0.1
    scored = run("score", text, "--document", "--cache", "--execution=graph")
    assert f"{source}: {values}" in scored.stderr
    total = sum(row["log_prob"] for row in json_lines(scored.stdout))
    assert -total / 84 == pytest.approx(cached, abs=1e-4)
    assert run("eval", "--cache")[1].endswith("of the test split")  # Valid is what it scores.
    assert snapshot(tmp_path / "model") == before


@pytest.mark.slow
def test_it_is_not_fitted_on_a_file_that_holds_the_valid_split(run, tiny_corpus, tmp_path):
    valid, test = ((tiny_corpus / f"{split}.txt").read_text() for split in ("valid", "test"))
    (path := tmp_path / "text.txt").write_text("".join(valid.splitlines(keepends=True)[5:15]))
    assert "of the test split" in run("score", f"--input={path}", "--document", "--cache").stderr
    path.write_text(test + valid)
    assert run("eval", f"--input={path}", "--cache")[1].startswith("Default values")


@pytest.mark.slow
def test_a_shared_model_keeps_the_values_and_given_ones_win(run, tmp_path):
    text = f"--input={tmp_path}/text.txt"
    run("share", f"--output={tmp_path}/shared")
    loss, source, values = run("eval", text, "--cache", model=tmp_path / "shared")
    assert source == "From the model folder"
    assert run("eval", text, "--cache")[::2] == (pytest.approx(loss, abs=1e-4), values)
    # With a step of 0, dynamic evaluation must give the cache the same states.
    dynamic = ["--dynamic_eval", "--dynamic_lr=0", "--dynamic_batches=1"]
    assert run("eval", text, "--cache", *values.split(), *dynamic) == (
        pytest.approx(loss, abs=1e-4),
    )


@pytest.mark.slow
def test_a_shared_models_values_never_score_the_text_that_gave_them(run, tiny_corpus, tmp_path):
    run("share", f"--output={tmp_path}/shared")
    valid = f"--input={tiny_corpus}/valid.txt"
    assert run("eval", valid, "--cache", model=tmp_path / "shared")[1].startswith("Default values")


@pytest.mark.slow
def test_dynamic_evaluation_forgets_the_text_that_the_cache_was_fitted_on(run):
    flags = ["--eval_split=test", "--dynamic_eval", "--dynamic_batches=1", "--dynamic_lr=1e-3"]
    flags += ["--eval_batch_size=2", "--cache", "--cache_lambda=0"]
    fitted, source, _ = run("eval", *flags)
    assert "valid" in source and fitted == pytest.approx(run("eval", *flags, "--cache_theta=1")[0])


def test_without_its_corpus_a_model_is_shared_unless_that_corpus_was_named(run, tmp_path):
    described = tmp_path / "model" / "model.json"
    described.write_text(described.read_text().replace("tiny_corpus", "gone"))
    share = ["share", f"--model_dir={described.parent}", f"--output={tmp_path}/shared"]
    assert "nowhere" in run_here(*share, f"--data_dir={tmp_path}/nowhere", status=1).stderr
    run_here(*share)
    _, source, _ = run("eval", f"--input={tmp_path}/text.txt", "--cache", model=tmp_path / "shared")
    assert source.startswith("Default values")
