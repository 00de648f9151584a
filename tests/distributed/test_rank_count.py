"""How many ranks are started, and how a number that cannot work is refused."""

import json
import platform
import re
import sys

import psutil
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from transformer_xl.config.training_options import ClusterConfig
from transformer_xl.distributed import launch
from transformer_xl.distributed.rank_count import require_even_split
from transformer_xl.system.console import start_logging
from transformer_xl.system.errors import UserError


def launch_ranks(ranks, batch_size=256, batch_chunk=1):
    config = ClusterConfig(ranks=ranks)
    return launch.launch_if_asked(config, [], train_batch_size=batch_size, batch_chunk=batch_chunk)


def refusal(ranks, **batch):
    with pytest.raises(UserError) as caught:
        launch_ranks(ranks, **batch)
    return str(caught.value)


@pytest.fixture
def set_gpus(monkeypatch):
    return lambda count: monkeypatch.setattr(launch, "count_gpus", lambda: count)


@pytest.fixture
def started(monkeypatch):
    """Collects the variables of each rank, which are then not started."""
    environments = {}
    monkeypatch.setattr(launch, "run_ranks", lambda command, ranks: environments.update(ranks))
    return environments


@pytest.fixture
def under_mpirun_with_3_ranks(monkeypatch):
    for name, value in {"RANK": 0, "SIZE": 3, "LOCAL_RANK": 0, "LOCAL_SIZE": 3}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", str(value))


def test_more_ranks_than_gpus_are_refused(set_gpus):
    set_gpus(6)
    assert "it shows only 6. Start 4 ranks," in refusal(8)


def test_the_default_is_every_gpu_and_no_more_ranks_are_suggested(set_gpus):
    set_gpus(6)
    assert refusal(0).endswith(
        "among 6 ranks. Use --train_batch_size=252 or 258, or a rank count of 4."
    )


def test_without_a_gpu_the_default_is_to_train_in_this_process(set_gpus):
    set_gpus(0)
    assert launch_ranks(0, batch_size=7) is None


def test_more_ranks_than_the_limit_are_refused():
    assert "--ranks must be at most 256" in refusal(10**9)


def test_more_ranks_than_fit_into_memory_are_refused(monkeypatch):
    two_gb = psutil.virtual_memory()._replace(available=2e9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: two_gb)
    assert "in 2.0 GB of free memory. Lower --ranks" in refusal(64)


def test_fewer_accumulation_steps_are_suggested_for_too_small_a_micro_batch():
    assert "--batch_chunk=32" in refusal(8, batch_chunk=64)


@pytest.mark.parametrize("system", ["Darwin", "Windows"])
def test_several_ranks_are_refused_outside_linux(system, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: system)
    assert "2 ranks needs Linux" in refusal(2)
    assert launch_ranks(1) is None


@pytest.mark.parametrize(
    ("gpus", "ranks", "message"),
    [
        (0, 0, "cannot be divided equally among 3 ranks"),
        (0, 2, "Leave the number of ranks to mpirun"),
        (2, 0, "3 ranks on this machine need a GPU each"),
    ],
)
def test_a_launchers_ranks_are_checked(gpus, ranks, message, set_gpus, under_mpirun_with_3_ranks):
    set_gpus(gpus)
    assert message in refusal(ranks)


def test_each_host_in_tf_config_starts_its_ranks_on_consecutive_ports(started, monkeypatch):
    hosts = {"cluster": {"worker": ["a:2000", "b:3000"]}, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(hosts))
    launch_ranks(2)
    all_ranks = {"worker": ["a:2000", "a:2001", "b:3000", "b:3001"]}
    assert [json.loads(variables["TF_CONFIG"]) for variables in started.values()] == [
        {"cluster": all_ranks, "task": {"type": "worker", "index": rank}} for rank in (2, 3)
    ]


@pytest.mark.parametrize(
    ("gpus", "built_with", "missing"), [(0, "NCCL", "Gloo"), (2, "Gloo", "NCCL")]
)
def test_a_horovod_that_lacks_a_library_is_replaced_by_tf_distribute(
    gpus, built_with, missing, set_gpus, started, tmp_path, monkeypatch, capsys
):
    (tmp_path / "horovod").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(launch, "_ASK_HOROVOD", [sys.executable, "-c", f"print('{built_with}')"])
    set_gpus(gpus)
    start_logging()
    launch_ranks(2)
    assert [list(variables) for variables in started.values()] == [["TF_CONFIG"], ["TF_CONFIG"]]
    assert f"built without {missing}, so this run uses tf.distribute" in capsys.readouterr().err


@given(ranks=st.integers(2, 20), micro_batch=st.integers(1, 100), batch_chunk=st.integers(1, 8))
def test_every_suggestion_divides_the_batch_evenly(ranks, micro_batch, batch_chunk):
    assume(micro_batch % ranks != 0)
    asked = {
        "count of ": ranks,
        "--train_batch_size=": micro_batch * batch_chunk,
        "--batch_chunk=": batch_chunk,
    }
    with pytest.raises(UserError) as caught:
        require_even_split(*asked.values())
    advice = str(caught.value).partition("Use ")[2]
    suggestions = re.findall(rf"({'|'.join(asked)})(\d+)(?: or (\d+))?", advice)
    assert suggestions
    for name, *values in suggestions:
        for value in filter(None, values):
            new_ranks, new_batch_size, new_batch_chunk = (asked | {name: int(value)}).values()
            assert new_batch_size % (new_batch_chunk * new_ranks) == 0


@given(ranks=st.integers(1, 20), per_rank=st.integers(1, 20), batch_chunk=st.integers(1, 8))
def test_an_even_split_is_accepted(ranks, per_rank, batch_chunk):
    assert require_even_split(ranks, ranks * per_rank * batch_chunk, batch_chunk) is None
