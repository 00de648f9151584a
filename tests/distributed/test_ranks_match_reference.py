"""Any number of ranks, on either backend, trains to the weights that NVIDIA's release did."""

import functools
import itertools

import numpy as np
import pytest
from reference_cases import TRAIN_CASES, assert_trained_weights, expected, train_flags
from running import BACKENDS, FLOAT16, HOROVOD, STRATEGY, TRAIN, rank_flags, run, soak
from support import read_weights, report_rows, run_here, shared

ACCUMULATING = ("base_like", 1)  # A case with several micro-batches in a step.


def logged_values(folder, name):
    return [row["data"][name] for row in report_rows(folder / "report.json") if name in row["data"]]


def assert_matches_reference(case, folder):
    assert_trained_weights(*case, folder)
    wanted = expected(case[0], "train", case[1])
    losses = np.reshape(wanted["chunk_losses"], (8, -1)).mean(axis=1)
    np.testing.assert_allclose(logged_values(folder, "train_loss"), losses, rtol=0, atol=2e-5)
    np.testing.assert_allclose(logged_values(folder, "grad_norm"), wanted["grad_norm"], rtol=1e-4)


def assert_close_to_one_rank(folder, one_rank):
    """Float16 rounds differently on other shapes, so this allows 2% of what training changed."""
    ours, theirs, start = map(read_weights, (folder, one_rank, shared("reference/base_like")))
    squared_error = sum(np.sum((ours[name] - theirs[name]) ** 2) for name in start)
    squared_change = sum(np.sum((theirs[name] - start[name]) ** 2) for name in start)
    losses = [logged_values(trained, "train_loss") for trained in (folder, one_rank)]
    assert np.sqrt(squared_error / squared_change) < 0.02
    np.testing.assert_allclose(*losses, rtol=0, atol=2e-3)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("backend", "ranks", "case"),
    [
        cell
        for cell in itertools.product(BACKENDS, (1, 2, 4), TRAIN_CASES)
        if cell[:2] != (HOROVOD, 1)  # One rank uses no backend.
    ],
    ids=str,
)
def test_ranks_train_to_the_reference_weights(backend, ranks, case, tmp_path):
    output = run(*TRAIN, *train_flags(*case, tmp_path), *rank_flags(backend, ranks))
    assert_matches_reference(case, tmp_path)
    assert f"Backend: {backend if ranks > 1 else 'single process'}, {ranks} x " in output
    assert output.count("step 8 |") == output.count("Model saved") == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [soak((STRATEGY, 2), (STRATEGY, 1)), soak((HOROVOD, 2), (STRATEGY, 4))],
    ids=str,
)
def test_resuming_on_other_ranks_reshards_the_memory(before, after, tmp_path):
    command = [*TRAIN, *train_flags(*ACCUMULATING, tmp_path), "--save_steps=4"]
    run(*command, *rank_flags(*before))
    assert_matches_reference(ACCUMULATING, tmp_path)
    for file in tmp_path.glob("model.ckpt-8.*"):
        file.unlink()
    assert "at step 4" in run(*command, *rank_flags(*after))
    assert_trained_weights(*ACCUMULATING, tmp_path)


@pytest.mark.soak
@pytest.mark.parametrize("backend", BACKENDS)
def test_two_ranks_with_xla_train_to_the_reference_weights(backend, tmp_path):
    output = run(
        *TRAIN, *train_flags(*ACCUMULATING, tmp_path), *rank_flags(backend, 2), "--execution=xla"
    )
    assert f"Backend: {backend}, 2 x " in output and "float32, xla execution" in output
    assert_matches_reference(ACCUMULATING, tmp_path)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    @functools.cache
    def train(case, *flags):
        folder = tmp_path_factory.mktemp("one_rank")
        run_here("train", *train_flags(*case, folder), *flags)
        return folder

    return train


@pytest.mark.soak
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("case", [("base_like", 0), ACCUMULATING], ids=str)
def test_mixed_precision_is_close_to_one_rank(backend, ranks, case, one_rank, tmp_path):
    run(*TRAIN, *train_flags(*case, tmp_path), *rank_flags(backend, ranks), *FLOAT16)
    assert_close_to_one_rank(tmp_path, one_rank(case, *FLOAT16))


@pytest.mark.soak
@pytest.mark.parametrize("backend", BACKENDS)
def test_float16_all_reduce_rounds_but_is_close_to_one_rank(backend, one_rank, tmp_path):
    run(*TRAIN, *train_flags(*ACCUMULATING, tmp_path), *rank_flags(backend, 2), "--fp16_allreduce")
    assert_close_to_one_rank(tmp_path, one_rank(ACCUMULATING))
    with pytest.raises(AssertionError):
        assert_trained_weights(*ACCUMULATING, tmp_path)
