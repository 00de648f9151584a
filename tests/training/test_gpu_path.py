"""The code that a GPU runs: its counts on the mock GPU, and its export for a replay with JAX."""

import gzip
import json
import sys

import pytest
from running import run, with_gpus
from support import ROOT, shared

pytestmark = pytest.mark.slow

# The most that the base model may use. The keys are the rows of benchmarks/gpu_counts.py.
LIMITS = {
    "Training step: launches": 1600,
    "Training step: copies from the host": 2,
    "Training step: copies to the host": 0,
    "Training step: waits": 0,
    "Training: the allocator's peak, GB": 7.5,
    "Evaluation at batch 1: launches": 300,
    "Evaluation at batch 1: copies either way": 4,
    "Decoding a token: launches": 250,
    "load() of a tiny model: reserved memory, GB": 0.5,
}


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    path = tmp_path_factory.mktemp("counts") / "counts.json"
    flags = ["--quick", f"--mock_gpu={shared('tools/gpu_stand_in/run')}", f"--json={path}"]
    run(sys.executable, ROOT / "benchmarks/gpu_counts.py", *flags, env=with_gpus())
    return json.loads(path.read_text("utf-8"))


@pytest.mark.parametrize("name", LIMITS)
def test_the_base_model_stays_within_its_limit(name, counts):
    assert counts[name] <= LIMITS[name]


def test_the_launches_include_every_layers_matrix_products(counts):
    """Counters that stayed at zero would pass every limit."""
    layers = 16
    products_per_layer = 7
    assert counts["Decoding a token: launches"] > layers * products_per_layer


def test_the_memory_estimate_is_close_to_the_allocators_peak(counts):
    peak = counts["Training: the allocator's peak, GB"]
    assert counts["Training: the run's estimate of that peak, GB"] == pytest.approx(peak, rel=0.15)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A folder with a training step of auto, in float32 and in TF32."""
    folder = tmp_path_factory.mktemp("programs")
    flags = ["--jobs=auto", "--precisions=tf32", "--n_layer=1", "--max_streams=1"]
    run(sys.executable, ROOT / "benchmarks/gpu_replay.py", "export", folder, *flags)
    return folder


def program_text(folder, precision):
    return gzip.decompress((folder / f"auto-{precision}.json.gz").read_bytes()).decode()


def test_an_exported_program_holds_no_weights(exported):
    assert (exported / "auto-float32.json.gz").stat().st_size < 2e6  # They would take 15 MB.


def test_only_the_float32_program_asks_for_exact_matrix_products(exported):
    assert "HIGHEST" in program_text(exported, "float32")
    assert "HIGHEST" not in program_text(exported, "tf32")


def test_the_exported_step_of_auto_includes_the_match_model(exported):
    variables = json.loads(program_text(exported, "float32"))["variables"]
    names = {name for name, *_ in variables}
    assert {"match_model/input_kernel/0", "match_model/gate_kernel/0"} <= names
