"""The collective operations of both backends, on real ranks that collective_rank.py runs."""

import sys
from pathlib import Path

import numpy as np
import pytest
from running import HOROVOD, STRATEGY, rank_flags, run, slow, soak

LARGE_ID = 2**40 + 1


@pytest.fixture(
    scope="module",
    # It takes 11 ranks to see that TensorFlow sorts "task:10" before "task:2".
    params=[slow((STRATEGY, 2)), slow((HOROVOD, 2)), soak((STRATEGY, 11)), soak((HOROVOD, 3))],
    ids=str,
)
def results(request, tmp_path_factory):
    """What each rank got."""
    backend, size = request.param
    folder = tmp_path_factory.mktemp("collectives")
    script = Path(__file__).with_name("collective_rank.py")
    run(sys.executable, script, *rank_flags(backend, size), cwd=folder)
    return [dict(np.load(folder / f"rank-{rank}.npz")) for rank in range(size)]


def assert_every_rank_got(results, name, expected):
    for result in results:
        assert result[name].tolist() == expected


def test_gradients_are_summed(results):
    total = sum(range(1, len(results) + 1))
    assert_every_rank_got(results, "summed_gradients", [[total] * 3] * 2)


def test_all_gather_keeps_integers_exact(results):
    expected = [[LARGE_ID + rank, rank] for rank in range(len(results))]
    assert sorted(results[0]["gathered_ids"].tolist()) == expected


def test_all_gather_uses_one_order_on_every_rank_and_for_every_tensor(results):
    ids = results[0]["gathered_ids"].tolist()
    assert_every_rank_got(results, "gathered_ids", ids)
    expected = [[[rank + 1] * 3] * 2 for _, rank in ids]
    assert_every_rank_got(results, "gathered_rows", expected)


def test_host_arrays_are_summed(results):
    assert_every_rank_got(results, "summed_on_host", [sum(range(1, len(results) + 1))])


def test_host_arrays_are_gathered_in_the_order_of_the_ranks(results):
    expected = [[rank, LARGE_ID] for rank in range(len(results))]
    assert_every_rank_got(results, "gathered_on_host", expected)


def test_an_empty_array_can_be_gathered(results):
    assert_every_rank_got(results, "gathered_nothing", [[[], []]] * len(results))


def test_broadcast_gives_every_rank_the_first_ranks_variables(results):
    assert_every_rank_got(results, "broadcast", [0.5, 7])


def test_every_rank_gets_the_result_of_work_on_the_first_rank(results):
    assert_every_rank_got(results, "from_first_rank", "é from 0")
