"""Any number of ranks, on either backend, trains to the weights that NVIDIA's release did."""

import functools
import itertools

import numpy as np
import pytest
from reference_cases import TRAIN_CASES, assert_trained_weights, expected, train_flags
from running import BACKENDS, FLOAT16, HOROVOD, STRATEGY, TRAIN, on, run, soak
from support import read_weights, report_rows, run_here, shared

CHUNKED = ("base_like", 1)


def step_figures(out, name):
    return [row["data"][name] for row in report_rows(out / "report.json") if name in row["data"]]


def assert_matches(case, out):
    assert_trained_weights(*case, out)
    wanted = expected(case[0], "train", case[1])
    losses = np.reshape(wanted["chunk_losses"], (8, -1)).mean(axis=1)
    np.testing.assert_allclose(step_figures(out, "train_loss"), losses, rtol=0, atol=2e-5)
    np.testing.assert_allclose(step_figures(out, "grad_norm"), wanted["grad_norm"], rtol=1e-4)


def assert_close_to_one_rank(out, one_rank):
    """Float16 rounds differently on other shapes, so the yardstick is how far training moved."""
    ours, theirs, start = map(read_weights, (out, one_rank, shared("reference/base_like")))
    apart = sum(np.sum((ours[name] - theirs[name]) ** 2) for name in start)
    moved = sum(np.sum((theirs[name] - start[name]) ** 2) for name in start)
    losses = [step_figures(folder, "train_loss") for folder in (out, one_rank)]
    assert np.sqrt(apart / moved) < 0.02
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
def test_training_case(backend, ranks, case, tmp_path):
    output = run(*TRAIN, *train_flags(*case, tmp_path), *on(backend, ranks))
    assert_matches(case, tmp_path)
    assert f"Backend: {backend if ranks > 1 else 'single process'}, {ranks} x " in output
    assert output.count("step 8 |") == output.count("Model saved") == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [soak((STRATEGY, 2), (STRATEGY, 1)), soak((HOROVOD, 2), (STRATEGY, 4))],
    ids=str,
)
def test_resuming_on_other_ranks_reshards_the_memory(before, after, tmp_path):
    command = [*TRAIN, *train_flags(*CHUNKED, tmp_path), "--save_steps=4"]
    run(*command, *on(*before))
    assert_matches(CHUNKED, tmp_path)
    for file in tmp_path.glob("model.ckpt-8.*"):
        file.unlink()
    assert "at step 4" in run(*command, *on(*after))
    assert_trained_weights(*CHUNKED, tmp_path)


@pytest.mark.soak
@pytest.mark.parametrize("backend", BACKENDS)
def test_two_ranks_with_xla(backend, tmp_path):
    output = run(*TRAIN, *train_flags(*CHUNKED, tmp_path), *on(backend, 2), "--execution=xla")
    assert f"Backend: {backend}, 2 x " in output and "float32, xla execution" in output
    assert_matches(CHUNKED, tmp_path)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    @functools.cache
    def train(case, *flags):
        out = tmp_path_factory.mktemp("one_rank")
        run_here("train", *train_flags(*case, out), *flags)
        return out

    return train


@pytest.mark.soak
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("case", [("base_like", 0), CHUNKED], ids=str)
def test_mixed_precision_against_one_rank(backend, ranks, case, one_rank, tmp_path):
    run(*TRAIN, *train_flags(*case, tmp_path), *on(backend, ranks), *FLOAT16)
    assert_close_to_one_rank(tmp_path, one_rank(case, *FLOAT16))


@pytest.mark.soak
@pytest.mark.parametrize("backend", BACKENDS)
def test_compressed_gradients_against_one_rank(backend, one_rank, tmp_path):
    run(*TRAIN, *train_flags(*CHUNKED, tmp_path), *on(backend, 2), "--fp16_allreduce")
    assert_close_to_one_rank(tmp_path, one_rank(CHUNKED))
    with pytest.raises(AssertionError):  # It does round.
        assert_trained_weights(*CHUNKED, tmp_path)
