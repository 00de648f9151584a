"""Ranks and installation on a machine with GPUs, which a stand-in plays."""

import sys

import pytest
from running import HOROVODRUN, TRAIN, need_horovod, on_stand_in, tiny_run
from support import ROOT

from transformer_xl.config.training_options import ClusterConfig
from transformer_xl.distributed import launch
from transformer_xl.system.console import start_logging


@pytest.fixture
def horovod_without_nccl():
    need_horovod()
    from transformer_xl.distributed.horovod_backend import hvd

    if hvd.nccl_built():
        pytest.skip("needs a Horovod that was built without NCCL")


@pytest.mark.slow
def test_gpus_get_tf_distribute_rather_than_a_horovod_without_nccl(
    horovod_without_nccl, monkeypatch, capsys
):
    started = {}
    monkeypatch.setattr(launch, "count_gpus", lambda: 2)
    monkeypatch.setattr(launch, "run_ranks", lambda _, environments: started.update(environments))
    start_logging()
    launch.launch_if_asked(ClusterConfig(ranks=2), [], train_batch_size=8, batch_chunk=1)
    assert ["TF_CONFIG" in environment for environment in started.values()] == [True, True]
    assert "built without NCCL" in capsys.readouterr().err


def test_a_horovod_without_gloo_is_not_run_through_mpirun(tmp_path, monkeypatch, capsys):
    (tmp_path / "horovod").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(launch, "_ASK_HOROVOD", ["echo", "NCCL"])
    monkeypatch.setattr(launch, "run_ranks", lambda command, ranks: (command[0], list(ranks[1])))
    start_logging()
    started = launch.launch_if_asked(ClusterConfig(ranks=2), [], train_batch_size=8, batch_chunk=1)
    assert started == (sys.executable, ["TF_CONFIG"])
    assert "built without Gloo, so this run uses tf.distribute" in capsys.readouterr().err


@pytest.mark.soak
def test_under_horovodrun_it_is_used_with_a_warning(horovod_without_nccl, tmp_path):
    start = [*HOROVODRUN, "--gloo", "--network-interface", "lo", "-np", "2"]
    output = on_stand_in(*start, *TRAIN, *tiny_run(tmp_path), "--train_steps=2", gpus=2)
    assert output.count("built without NCCL") == 1 and "Backend: Horovod, 2 x " in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "capability", "words"),
    [
        (0, "8", ""),
        (2, "8", "'tensorflow[and-cuda]'"),
        (1, "7", "'tensorflow[and-cuda]' 'nvidia-cudnn-cu12<9.11'"),
    ],
)
def test_setup_installs_what_the_gpu_needs(gpus, capability, words):
    script = ROOT / "tf" / "system" / "gpus.py"
    output = on_stand_in(sys.executable, "-S", script, gpus=gpus, FAKE_CC=capability)
    assert output.splitlines()[-1] == words
