"""Flags, help, refusals, scripts and the installed package."""

import re
import shutil
import subprocess
import sys

import pytest
import tiny
from support import MAIN, ROOT, as_flags, report_rows, run_here

from transformer_xl import main
from transformer_xl.cli.flags import parse
from transformer_xl.cli.original import OriginalSettings
from transformer_xl.system import startup

ORIGINAL_DEFAULTS = """
    do_train=True do_eval=False horovod=True amp=False jit_optimizer=True num_core_per_host=8
    data_dir= record_info_dir= corpus_info_path= model_dir=LM-TFM eval_ckpt_path=None
    raport_file=summary.json learning_rate=0.01 clip=0.25 min_lr_ratio=0.1 warmup_steps=1000
    train_batch_size=256 batch_chunk=1 train_steps=40000 log_interval=100 save_steps=5000
    eval_batch_size=16 eval_split=valid max_eval_batch=-1 percentiles=(90,95,99) tgt_len=192
    mem_len=192 same_length=False clamp_len=-1 n_layer=16 d_model=512 d_embed=512 n_head=8 d_head=64
    d_inner=2048 dropout=0.1 dropatt=0.0 untie_r=False tie_weight=True div_val=1
    proj_share_all_but_first=False proj_same_dim=True init=normal init_std=0.02 proj_init_std=0.01
    init_range=0.1 tf32=True
"""


def test_the_originals_flags_keep_their_defaults():
    fields = OriginalSettings.flags().values()
    ours = {f"{field.name}={field.default}".replace(" ", "") for field in fields}
    assert set(ORIGINAL_DEFAULTS.split()) - ours == set()


def test_absl_syntax_and_the_last_mention_wins(tmp_path):
    (tmp_path / "flags").write_text("--n_layer=3\n--untie_r\n--d_head=5\n")
    argv = f"--n_layer 9 --flagfile={tmp_path}/flags --d_head 7 --nohorovod --amp --amp=False"
    wanted = {"n_layer": "3", "untie_r": True, "d_head": "7", "horovod": False, "amp": False}
    assert parse(OriginalSettings, argv.split()) == (wanted, [])


def test_help_does_not_load_tensorflow():
    for command in main.COMMANDS.keys() - {"harness"}:
        assert run_here(command, "--help").stdout.startswith(f"Usage: transformer-xl {command} ")
    argv = [sys.executable, "-X", "importtime", MAIN, "--help"]
    result = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("Usage: ") and "  --" in result.stdout
    assert "absl.flags" in result.stderr and "tensorflow" not in result.stderr
    assert "logtostderr" not in result.stdout


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--n_layers=2", "Did you mean --n_layer?"),
        ("--lr=1", "Did you mean --learning_rate?"),
        ("train --fp16", "Did you mean --amp?"),
        ("train --batch-size=2", "Did you mean --train_batch_size?"),
        ("generate --max_new_tokens=2", "Did you mean --max_tokens?"),
        ("evl", "Did you mean eval?"),
        ("--n_layer=two", "--n_layer must be a whole number"),
        ("--dropout=1.5", "--dropout must be below 1"),
        ("--learning_rate=nan", "finite"),
        ("--d_model=33", "must be even"),
        ("--batch_chunk=3", "Use --batch_chunk=2 or 4"),
        ("--preset=huge", "one of wt103_base"),
        ("--amp false", "Unexpected argument 'false'"),
        ("--flagfile=/no/flags", "/no/flags"),
        ("--data_dir=/no/corpus", "/no/corpus"),
        (
            "--data_dir=CORPUS --n_layer=1 --do_eval --eval_batch_size=999",
            "valid split is too short",
        ),
        ("--nodo_train", "nothing to do"),
        ("eval --data_dir=CORPUS --model_dir=/no/model", "no checkpoint at /no/model"),
        ("--data_dir=CORPUS --warm_start_path=/no/ckpt --train_batch_size=4", "at /no/ckpt"),
    ],
)
def test_bad_input_is_named(argv, message, tiny_corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = run_here(*argv.replace("CORPUS", str(tiny_corpus)).split(), status=1).stderr
    assert log.splitlines()[-1].startswith("Error: ") and message in log.splitlines()[-1]


@pytest.mark.slow
def test_train_then_evaluate_in_one_command(tiny_corpus, tmp_path):
    run_here(
        *tiny.train_flags(tiny_corpus, tmp_path / "m", init="uniform")[1:],
        "--do_eval",
        "--target_throughput=1e12",
        status=3,
    )
    summaries = [row["data"] for row in report_rows(tmp_path / "m.json") if row["step"] == []]
    assert "train_throughput" in summaries[0] and "eval_loss" in summaries[1]


@pytest.fixture
def checkout(tmp_path):
    """The product's files, under a path that needs quoting."""
    copy = tmp_path / "my checkout"
    ignore = shutil.ignore_patterns("__pycache__", "LM-TFM", "*.egg-info")
    shutil.copytree(ROOT / "tf", copy / "tf", symlinks=True, ignore=ignore)
    for name in ("run_wt103_base.sh", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.mark.slow
def test_the_scripts_from_the_top_and_from_tf(checkout, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("BATCH_SIZES", "2")
    data = tiny.write_corpus(checkout / "data" / "wikitext-103", lines=200)

    def bash(where, *arguments):
        result = subprocess.run(["bash", *arguments], cwd=where, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stderr

    batch = ["--train_batch_size=4", "--valid_batch_size=4"]
    bash(checkout, "run_wt103_base.sh", "train_data", *batch)
    bash(checkout / "tf", "run_wt103_base.sh", "test_data")
    assert {file.name for file in data.glob("tfrecords/*.tfrecords")} == {
        "train.bsz-4.tlen-192.tfrecords",
        "valid.bsz-4.tlen-192.tfrecords",
        "test.bsz-16.tlen-64.tfrecords",
    }
    small = as_flags(**tiny.ARCHITECTURE, train_batch_size=4, train_steps=2)
    bash(checkout, "run_wt103_base.sh", "train", *small)
    assert (checkout / "tf/LM-TFM/model.ckpt.index").exists()
    log = bash(checkout / "tf", "scripts/inference_benchmark.sh")
    under_amp = "fp32" if startup.fastest_type() == "float32" else "amp"
    assert re.findall(r"bs 2, math (\w+)", log) == ["fp32", under_amp]
    assert log.count("--amp uses") == 1 and "of the test split" in log
    assert "tgt_len 64, mem_len 640, same_length True, clamp_len 400" in log
    log = bash(checkout, "run_wt103_base.sh", "eval", f"--input={data}/valid.txt")
    assert f"tokens of {data}/valid.txt" in log


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(checkout, tiny_corpus, tiny_run, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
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
