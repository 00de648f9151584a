import itertools
import re

import numpy as np
import pytest
import tiny
from support import report_rows, run_here
from tiny_models import json_lines

from transformer_xl.config.evaluation import CacheConfig
from transformer_xl.data_utils import Batch
from transformer_xl.inference.continuous_cache import CachingScorer

STATES = np.random.default_rng(0).normal(size=(300, 5)).astype(np.float32)
WORDS = 7


class Uniform:
    """A model that knows nothing. An input is the number of its hidden state."""

    segments_at_once = 1

    def losses_and_hidden(self, batch):
        return np.full(batch.labels.shape, np.log(WORDS), np.float32), STATES[batch.inputs]


def scored(labels, pieces):
    scorer = CachingScorer(Uniform(), CacheConfig(True, 40, 3.0, 0.3))
    arrays = (np.split(array[None], pieces, axis=1) for array in (np.arange(300), labels))
    return np.hstack([scorer(Batch(*piece)) for piece in zip(*arrays, strict=True)])[0]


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


def test_it_is_fitted_on_valid_and_eval_and_score_agree(tiny_run, tmp_path):
    (text := tmp_path / "text.txt").write_text("w3 w9 w1 w20 w5 w31\n" * 12)
    model, report = f"--model_dir={tiny_run.folder}", tmp_path / "report.json"

    def evaluate(*flags):
        log = run_here("eval", model, f"--input={text}", f"--raport_file={report}", *flags).stderr
        return report_rows(report)[-1]["data"]["eval_loss"], log

    (plain, _), (cached, log) = evaluate(), evaluate("--cache")
    assert cached < plain - 0.1
    fitted = re.search(r"of the valid split: (--cache_theta=\S+) (\S+)", log).groups()
    again, log = evaluate("--cache", *fitted)
    assert again == cached and "Fitted" not in log
    rows = json_lines(run_here("score", model, f"--input={text}", "--document", "--cache").stdout)
    assert -sum(row["log_prob"] for row in rows) / 84 == pytest.approx(cached, abs=1e-4)
    assert "--document" in run_here("score", model, f"--input={text}", "--cache", status=1).stderr

    # With a step of 0, dynamic evaluation must give the cache the same states.
    dynamic, _ = evaluate("--cache", "--dynamic_eval", "--dynamic_lr=0", "--dynamic_batches=1")
    assert dynamic == pytest.approx(cached, abs=1e-4)


def test_a_shared_model_has_no_valid_split_and_says_so(tiny_run, tmp_path):
    run_here("share", f"--model_dir={tiny_run.folder}", f"--output={tmp_path}/shared")
    text = tiny.write_corpus(tmp_path / "corpus") / "test.txt"
    flags = [f"--model_dir={tmp_path}/shared", f"--input={text}", "--document", "--cache"]
    result = run_here("score", *flags)
    assert "is not fitted" in result.stderr and len(json_lines(result.stdout)) == 20
