"""What two ranks hold after each update, seen through observed_train.py."""

import math
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from running import FLOAT16, HOROVOD, STRATEGY, on, run, slow, soak, tiny_run
from support import read_weights


@pytest.fixture(scope="module", params=[slow(HOROVOD), soak(STRATEGY)])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("observed")
    script = Path(__file__).with_name("observed_train.py")
    flags = [*FLOAT16, "--batch_chunk=2", "--train_steps=3", "--dropout=0.5", *on(request.param, 2)]
    (folder / "output").write_text(
        run(sys.executable, script, "train", *tiny_run(folder), *flags, cwd=folder)
    )
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [pickle.loads((folder / f"seen-{rank}.pkl").read_bytes()) for rank in (0, 1)]


def test_the_ranks_keep_identical_weights(ranks):
    for first, second in zip(ranks[0]["updates"], ranks[1]["updates"], strict=True):
        np.testing.assert_array_equal(first["weights"], second["weights"])


def test_an_infinite_gradient_on_one_rank_is_skipped_on_all(ranks, folder):
    for rank in ranks:
        before, poisoned, after = (update["weights"] for update in rank["updates"])
        assert [update["skipped"] for update in rank["updates"]] == [0, 1, 1]
        np.testing.assert_array_equal(poisoned, before)
        assert np.isfinite(after).all() and (after != before).mean() > 0.9
    assert "Skipped 1 update" in (folder / "output").read_text()


def test_each_weight_is_sent_once_and_dense_although_the_table_is_tied(ranks, folder):
    (sent,) = ranks[0]["sent"]
    assert all(dense for dense, _ in sent)
    weights = read_weights(folder / "model").values()
    assert sum(math.prod(shape) for _, shape in sent) == sum(weight.size for weight in weights)


def test_dropout_differs_between_ranks(ranks):
    first, second = (rank["updates"][0]["dropped"] for rank in ranks)
    assert 0.4 < first.mean() < 0.6 and 0.4 < second.mean() < 0.6
    assert 0.4 < (first == second).mean() < 0.6
