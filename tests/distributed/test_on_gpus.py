"""Two ranks on two mock GPUs. The mock computes nothing, but logs its contexts and NCCL's calls."""

import re

import pytest
from running import HOROVODRUN_TWO_RANKS, TRAIN, need_horovod, on_mock_gpu, tiny_run_flags

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def horovod_without_nccl():
    need_horovod()
    from transformer_xl.distributed.horovod_backend import hvd

    if hvd.nccl_built():
        pytest.skip("needs a Horovod that was built without NCCL")


@pytest.fixture(scope="module")
def output(horovod_without_nccl, tmp_path_factory):
    """The output of `train --ranks=2 --amp`, for a model with n-gram embeddings. It is rank 0's."""
    flags = [*tiny_run_flags(tmp_path_factory.mktemp("gpus")), "--ngram_rows=101"]
    return on_mock_gpu(*TRAIN, *flags, "--ranks=2", "--amp", gpus=2, FAKE_LOG="1")


def test_gpus_get_tf_distribute_rather_than_a_horovod_without_nccl(output):
    assert "Horovod was built without NCCL" in output
    assert "Backend: tf.distribute, 2 x Mock A100, float16" in output


def test_the_first_rank_uses_only_the_first_gpu(output):
    assert re.findall(r"context on GPU (\d)", output) == ["0"]


def test_nccl_all_reduces_each_dense_gradient_once_a_step_and_no_ngram_rows(output):
    parameters = int(re.search(r"#params: (\d+)", output)[1])
    ngram_parameters = 2 * 101 * 16  # Pairs and triples, their rows, and the model's width.
    sent = [int(count) for count in re.findall(r"ncclAllReduce (\d+)", output)]
    assert sum(sent) == 2 * (parameters - ngram_parameters)  # The run has two steps.


@pytest.mark.soak
def test_under_horovodrun_a_horovod_without_nccl_gives_a_warning(horovod_without_nccl, tmp_path):
    output = on_mock_gpu(*HOROVODRUN_TWO_RANKS, *TRAIN, *tiny_run_flags(tmp_path), gpus=2)
    assert output.count("built without NCCL") == 1 and "Backend: Horovod, 2 x " in output
