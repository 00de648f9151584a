"""Layouts that cannot work are refused, with the nearest ones that can."""

import json
import re
from unittest import mock

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer_xl.config.training_options import ClusterConfig
from transformer_xl.distributed import launch
from transformer_xl.system.errors import UserError


def refusal(ranks, batch=256, chunk=1):
    with pytest.raises(UserError) as caught:
        launch.launch_if_asked(
            ClusterConfig(ranks=ranks), [], train_batch_size=batch, batch_chunk=chunk
        )
    return str(caught.value)


@pytest.fixture
def gpus(monkeypatch):
    return lambda count: monkeypatch.setattr(launch, "count_gpus", lambda: count)


def test_more_ranks_than_gpus(gpus):
    gpus(6)
    assert "it shows 6. Start 4," in refusal(8)


def test_the_default_is_every_gpu_and_no_more_are_suggested(gpus):
    gpus(6)
    assert refusal(0).endswith(
        "6 ranks cannot share equally. Use --train_batch_size=252 or 258, or a rank count of 4."
    )


def test_more_ranks_than_the_limit_or_the_memory(gpus, monkeypatch):
    gpus(0)
    assert "--ranks must be at most 256" in refusal(10**9)
    two_gb = psutil.virtual_memory()._replace(available=2e9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: two_gb)
    assert "in 2.0 GB free. Lower --ranks" in refusal(64)


def test_too_many_chunks(gpus):
    gpus(8)
    assert "--batch_chunk=32" in refusal(8, chunk=64)


def test_without_a_gpu_the_default_is_to_train_here(gpus):
    gpus(0)
    config = ClusterConfig(ranks=0)
    assert launch.launch_if_asked(config, [], train_batch_size=7, batch_chunk=1) is None


def test_a_launchers_ranks_are_checked_too(gpus, monkeypatch):
    gpus(0)
    for name, value in {"RANK": 0, "SIZE": 3, "LOCAL_RANK": 0, "LOCAL_SIZE": 3}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", str(value))
    assert "3 ranks cannot share" in refusal(0)
    assert "Leave the number of ranks to mpirun" in refusal(2)
    gpus(2)
    assert "3 ranks on this machine need a GPU each" in refusal(0)


def test_a_host_in_tf_config_stands_for_its_ranks_on_consecutive_ports(monkeypatch):
    config = {"cluster": {"worker": ["a:2000", "b:3000"]}, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    monkeypatch.setattr(launch, "run_ranks", lambda _, environments: environments)
    started = launch.launch_if_asked(ClusterConfig(ranks=2), [], train_batch_size=4, batch_chunk=1)
    everyone = {"worker": ["a:2000", "a:2001", "b:3000", "b:3001"]}
    assert [json.loads(environment["TF_CONFIG"]) for environment in started.values()] == [
        {"cluster": everyone, "task": {"type": "worker", "index": rank}} for rank in (2, 3)
    ]


@given(ranks=st.integers(2, 20), streams=st.integers(1, 100), chunk=st.integers(1, 8))
def test_every_suggestion_works(ranks, streams, chunk):
    asked = {"--train_batch_size=": streams * chunk, "--batch_chunk=": chunk, "count of ": ranks}
    try:
        with (
            mock.patch.object(launch, "run_ranks"),
            mock.patch.object(launch, "_BYTES_PER_RANK", 0),
        ):
            config = ClusterConfig(ranks=ranks, horovod=False)
            launch.launch_if_asked(config, [], train_batch_size=streams * chunk, batch_chunk=chunk)
    except UserError as error:
        advice = str(error).partition("Use ")[2]
        suggestions = re.findall(rf"({'|'.join(asked)})(\d+)(?: or (\d+))?", advice)
        assert suggestions and streams % ranks
        for name, *values in suggestions:
            for value in filter(None, values):
                batch, chunks, count = (asked | {name: int(value)}).values()
                assert batch % (chunks * count) == 0
    else:
        assert streams % ranks == 0
