"""The GPU's path, on the stand-in. It computes nothing, but counts are not timings."""

import gzip
import json
import sys

import pytest
from running import run, with_gpus
from support import ROOT, shared

pytestmark = pytest.mark.slow

MOST = {
    "Launches and copies on the device, an update of one chunk": 1600,
    "Copies from the host, that update": 2,
    "Copies to the host, that update": 0,
    "Waits, that update": 0,
    "The allocator's peak at 32 streams, GB": 7.5,
    "Launches, evaluation at batch 1": 300,
    "Copies either way, evaluation at batch 1": 4,
    "Launches, a decoded token": 250,
    "Memory that load() holds for a tiny model, GB": 0.5,
}


def test_the_base_models_steps_stay_on_the_device(tmp_path):
    flags = [f"--stand_in={shared('tools/gpu_stand_in/run')}", f"--json={tmp_path}/counts.json"]
    run(sys.executable, ROOT / "benchmarks/gpu_counts.py", "--quick", *flags, env=with_gpus())
    counts = json.loads((tmp_path / "counts.json").read_text())
    assert {name: counts[name] for name, most in MOST.items() if counts[name] > most} == {}
    assert counts["Launches, a decoded token"] > 16 * 7  # It does count: that many are products.
    peak = counts["The allocator's peak at 32 streams, GB"]
    assert counts["The run's own estimate of it, GB"] == pytest.approx(peak, rel=0.15)


def test_programs_are_exported_for_a_replay_without_their_weights(tmp_path):
    sizes = ["--jobs=auto", "--precisions=tf32", "--n_layer=1", "--max_streams=1"]
    run(sys.executable, ROOT / "benchmarks/gpu_replay.py", "export", tmp_path, *sizes)
    exact, fast = (tmp_path / f"auto-{name}.json.gz" for name in ("float32", "tf32"))
    assert exact.stat().st_size < 2e6  # The weights would take 15 MB.
    assert b"HIGHEST" in gzip.decompress(exact.read_bytes())
    assert b"HIGHEST" not in gzip.decompress(fast.read_bytes())
