"""What two ranks hold after each step, seen through observed_train.py."""

import math
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from running import FLOAT16, HOROVOD, STRATEGY, rank_flags, run, slow, soak, tiny_run_flags
from support import read_weights


@pytest.fixture(scope="module", params=[slow(HOROVOD), soak(STRATEGY)])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("observed")
    script = Path(__file__).with_name("observed_train.py")
    flags = [
        *FLOAT16,
        "--batch_chunk=2",
        "--train_steps=3",
        "--dropout=0.5",
        "--ngram_rows=101",
        *rank_flags(request.param, 2),
    ]
    (folder / "output").write_text(
        run(sys.executable, script, "train", *tiny_run_flags(folder), *flags, cwd=folder)
    )
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    """What observed_train.py has recorded on each rank."""
    return [pickle.loads((folder / f"seen-{rank}.pkl").read_bytes()) for rank in (0, 1)]


def test_the_ranks_keep_identical_weights(ranks):
    for first, second in zip(ranks[0]["steps"], ranks[1]["steps"], strict=True):
        np.testing.assert_array_equal(first["weights"], second["weights"])


def test_the_ranks_keep_identical_ngram_embeddings(ranks):
    first, second = (rank["steps"][-1]["ngram_embeddings"] for rank in ranks)
    assert first.any()  # They start at 0.
    np.testing.assert_array_equal(first, second)


def test_an_infinite_gradient_on_one_rank_is_skipped_on_all(ranks, folder):
    for rank in ranks:
        before, skipped, after = (step["weights"] for step in rank["steps"])
        assert [step["skipped"] for step in rank["steps"]] == [0, 1, 1]
        np.testing.assert_array_equal(skipped, before)
        assert np.isfinite(after).all() and (after != before).mean() > 0.9
    assert "Skipped 1 " in (folder / "output").read_text()


def test_each_dense_gradient_is_sent_once_although_the_embedding_is_tied(ranks, folder):
    (sent,) = ranks[0]["sent"]
    assert all(dense for dense, _ in sent)
    weights = [
        value for name, value in read_weights(folder / "model").items() if "ngram" not in name
    ]
    assert sum(math.prod(shape) for _, shape in sent) == sum(weight.size for weight in weights)


def test_dropout_differs_between_ranks(ranks):
    first, second = (rank["steps"][0]["dropped"] for rank in ranks)
    assert 0.4 < first.mean() < 0.6 and 0.4 < second.mean() < 0.6
    assert 0.4 < (first == second).mean() < 0.6
