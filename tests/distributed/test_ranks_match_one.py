"""Without dropout, the number of ranks changes nothing. This needs nothing from ../shared."""

import numpy as np
import pytest
import tiny
from running import HOROVOD, STRATEGY, TRAIN, on, run, slow, soak
from support import read_weights, run_here

RECIPE = {"train_batch_size": 8, "batch_chunk": 2, "cutoffs": "10,25", "dropout": 0}
RECIPE |= {"ngram_rows": 101}  # Their gradients travel as rows, beside the dense ones.


@pytest.fixture(scope="module")
def one_rank(tiny_corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_rank") / "model"
    run_here(*tiny.train_flags(tiny_corpus, folder, **RECIPE))
    return read_weights(folder)


@pytest.mark.parametrize(
    ("backend", "ranks", "execution"),
    [(STRATEGY, 2, "auto"), slow(HOROVOD, 2, "xla"), soak(STRATEGY, 4, "auto")],
)
def test_many_ranks_give_the_weights_of_one(
    backend, ranks, execution, one_rank, tiny_corpus, tmp_path
):
    _, *flags = tiny.train_flags(tiny_corpus, tmp_path / "model", **RECIPE, execution=execution)
    output = run(*TRAIN, *flags, *on(backend, ranks))
    assert f"Backend: {backend}, {ranks} x " in output
    assert execution != "xla" or "float32, xla execution" in output
    weights = read_weights(tmp_path / "model")
    assert weights.keys() == one_rank.keys()
    assert np.abs(weights["transformer/ngram_embed/lookup_table"]).max() > 1e-3  # From zero.
    for name, value in weights.items():
        np.testing.assert_allclose(value, one_rank[name], rtol=0, atol=2e-5, err_msg=name)
