"""NVIDIA's shell scripts in a checkout, and the package once it is installed from a wheel."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import tiny
from running import write_program
from support import ROOT, as_flags

from transformer_xl.system import startup


def copy_of_checkout(parent):
    """Copies the product's files to a path that needs quoting."""
    copy = parent / "my checkout"
    ignore = shutil.ignore_patterns("__pycache__", "LM-TFM", "*.egg-info")
    shutil.copytree(ROOT / "tf", copy / "tf", symlinks=True, ignore=ignore)
    for name in ("run_wt103_base.sh", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def bash(folder, *arguments, **variables):
    """Runs a script in `folder`, and returns its output."""
    environment = os.environ | {"PYTHON": sys.executable} | variables
    result = subprocess.run(
        ["bash", *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A checkout in which the script has prepared a tiny WikiText-103, and trained on it."""
    checkout = copy_of_checkout(tmp_path_factory.mktemp("scripts"))
    tiny.write_corpus(checkout / "data" / "wikitext-103", lines=200)
    batch_sizes = ["--train_batch_size=4", "--valid_batch_size=4"]
    bash(checkout, "run_wt103_base.sh", "train_data", *batch_sizes)
    bash(checkout / "tf", "run_wt103_base.sh", "test_data")
    small = as_flags(**tiny.ARCHITECTURE, train_batch_size=4, train_steps=2)
    bash(checkout, "run_wt103_base.sh", "train", *small)
    return checkout


@pytest.mark.slow
def test_the_script_writes_nvidias_records_from_the_top_and_from_tf(trained):
    assert {file.name for file in trained.glob("data/wikitext-103/tfrecords/*.tfrecords")} == {
        "train.bsz-4.tlen-192.tfrecords",
        "valid.bsz-4.tlen-192.tfrecords",
        "test.bsz-16.tlen-64.tfrecords",
    }


@pytest.mark.slow
def test_the_inference_benchmark_evaluates_the_test_split_in_both_precisions(trained):
    log = bash(trained / "tf", "scripts/inference_benchmark.sh", BATCH_SIZES="2")
    under_amp = "fp32" if startup.fastest_type() == "float32" else "amp"
    assert re.findall(r"bs 2, math (\w+)", log) == ["fp32", under_amp]
    assert log.count("--amp uses") == 1 and "of the test split" in log
    assert "tgt_len 64, mem_len 640, same_length True, clamp_len 400" in log


@pytest.mark.slow
def test_eval_from_the_top_finds_the_model_by_nvidias_name_and_takes_an_input(trained):
    flags = ["--model_dir", "LM-TFM", "--input=data/wikitext-103/valid.txt"]
    log = bash(trained, "run_wt103_base.sh", "eval", *flags)
    assert f"Evaluate {trained}/tf/LM-TFM/model.ckpt-2" in log
    assert "tokens of data/wikitext-103/valid.txt" in log


@pytest.mark.parametrize(
    ("flag", "passed_on"),
    [
        ("--model_dir=only-in-tf", "--model_dir={tf}/only-in-tf"),
        ("--eval_ckpt_path=only-in-tf/model.ckpt", "--eval_ckpt_path={tf}/only-in-tf/model.ckpt"),
        ("--model_dir=in-both", "--model_dir=in-both"),
        ("--model_dir=nowhere", "--model_dir=nowhere"),
    ],
)
def test_eval_looks_in_tf_only_for_a_model_that_is_not_here(flag, passed_on, tmp_path):
    shutil.copy(ROOT / "run_wt103_base.sh", tmp_path)
    for folder in ("tf/only-in-tf", "tf/in-both", "in-both"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "checkpoint").touch()
        (tmp_path / folder / "model.ckpt.index").touch()
    python = write_program(tmp_path / "python", '#!/bin/sh\nprintf "%s\\n" "$@"\n')
    arguments = bash(tmp_path, "run_wt103_base.sh", "eval", flag, PYTHON=str(python)).splitlines()
    assert arguments[-1] == passed_on.format(tf=tmp_path / "tf")


def test_the_scripts_eval_asks_for_nvidias_lines_even_on_a_terminal(tmp_path):
    python = write_program(tmp_path / "python", '#!/bin/sh\nprintf "%s\\n" "$@"\n')
    assert "--verbose" in bash(ROOT, "run_wt103_base.sh", "eval", PYTHON=str(python)).splitlines()


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tiny_corpus, tiny_run, tmp_path):
    checkout = copy_of_checkout(tmp_path)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    site = tmp_path / "site"
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, checkout], check=True)
    [wheel] = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    sources = {file.relative_to(checkout / "tf") for file in (checkout / "tf").rglob("*.py")}
    sources = {file for file in sources if file.parts[0] != "scripts"}  # These serve a checkout.
    package = site / "transformer_xl"
    assert {file.relative_to(package) for file in package.rglob("*.py")} == sources

    flags = tiny.eval_flags(tiny_corpus, tiny_run.folder, raport_file="report.json")
    environment = {"PYTHONPATH": str(site), "PYTHONVERBOSE": "1", "HOME": str(tmp_path)}
    command = [site / "bin" / "transformer-xl", *flags]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "| loss" in result.stderr and str(package / "model.py") in result.stderr
