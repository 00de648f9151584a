"""Without dropout, the number of ranks changes nothing. This needs nothing from ../shared."""

import numpy as np
import pytest
import tiny
from running import HOROVOD, STRATEGY, TRAIN, rank_flags, run, slow, soak
from support import read_weights, run_here

SETTINGS = {"train_batch_size": 8, "batch_chunk": 2, "cutoffs": "10,25", "dropout": 0}
SETTINGS |= {"ngram_rows": 101}  # The touched rows travel by all-gather.


@pytest.fixture(scope="module")
def one_rank(tiny_corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_rank") / "model"
    run_here(*tiny.train_flags(tiny_corpus, folder, **SETTINGS))
    return read_weights(folder)


@pytest.mark.parametrize(
    ("backend", "ranks", "execution"),
    [(STRATEGY, 2, "auto"), slow(HOROVOD, 2, "xla"), soak(STRATEGY, 4, "auto")],
)
def test_many_ranks_give_the_weights_of_one(
    backend, ranks, execution, one_rank, tiny_corpus, tmp_path
):
    _, *flags = tiny.train_flags(tiny_corpus, tmp_path / "model", **SETTINGS, execution=execution)
    output = run(*TRAIN, *flags, *rank_flags(backend, ranks))
    assert f"Backend: {backend}, {ranks} x " in output
    assert execution != "xla" or "float32, xla execution" in output
    weights = read_weights(tmp_path / "model")
    assert weights.keys() == one_rank.keys()
    assert np.abs(weights["transformer/ngram_embed/lookup_table"]).max() > 1e-3  # It starts at 0.
    for name, value in weights.items():
        np.testing.assert_allclose(value, one_rank[name], rtol=0, atol=2e-5, err_msg=name)
