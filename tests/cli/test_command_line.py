"""Flags, --help, refusals, and NVIDIA's command line."""

import sys

import pytest
import tensorflow as tf
import tiny
from support import error_of, report_rows, run_here

from transformer_xl import main
from transformer_xl.cli.original import OriginalSettings
from transformer_xl.training.step import Trainer

NVIDIAS_DEFAULTS = """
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


def test_nvidias_flags_keep_their_defaults():
    fields = OriginalSettings.flags().values()
    ours = {f"{field.name}={field.default}".replace(" ", "") for field in fields}
    assert set(NVIDIAS_DEFAULTS.split()) - ours == set()


def test_absl_syntax_and_the_last_mention_wins(tmp_path):
    (tmp_path / "flags").write_text("--n_layer=3\n--untie_r\n--d_head=5\n")
    argv = f"--n_layer 9 --flagfile={tmp_path}/flags --d_head 7 --nohorovod --amp --amp=False"
    wanted = {"n_layer": "3", "untie_r": True, "d_head": "7", "horovod": False, "amp": False}
    assert main.parse_flags(OriginalSettings, argv.split()) == (wanted, [])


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
            "--data_dir=CORPUS --n_layer=1 --train_steps=1 --do_eval --eval_batch_size=999",
            "valid split is too short",
        ),
        ("--nodo_train", "nothing to do"),
        ("eval --data_dir=CORPUS --model_dir=/no/model", "no checkpoint at /no/model"),
        ("--data_dir=CORPUS --warm_start_path=/no/ckpt --train_batch_size=4", "at /no/ckpt"),
    ],
)
def test_bad_input_is_named(argv, message, tiny_corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in error_of(*argv.replace("CORPUS", str(tiny_corpus)).split())


@pytest.fixture(scope="module")
def nvidias_run(tiny_corpus, tmp_path_factory):
    """Trains and evaluates by NVIDIA's command line. Returns the summaries and the log."""
    folder = tmp_path_factory.mktemp("nvidia") / "m"
    _command, *flags = tiny.train_flags(tiny_corpus, folder, init="uniform")
    flags = [flag for flag in flags if not flag.startswith("--final_validation")]
    log = run_here(*flags, "--do_eval", "--target_throughput=1e12", status=3).stderr
    rows = report_rows(folder.with_suffix(".json"))
    return [row["data"] for row in rows if row["step"] == []], log


@pytest.mark.slow
def test_do_eval_evaluates_after_training_even_if_that_missed_its_target(nvidias_run):
    (training, evaluation), _ = nvidias_run
    assert "train_throughput" in training and "eval_loss" in evaluation


@pytest.mark.slow
def test_nvidias_command_line_has_no_final_validation(nvidias_run):
    (training, _), log = nvidias_run
    assert list(training) == ["train_throughput"]
    assert "Final validation" not in log and "Score at step" not in log


@pytest.mark.slow
def test_an_error_inside_a_graph_is_shown_by_its_cause(tiny_corpus, tmp_path, monkeypatch, capsys):
    @tf.function(autograph=False)
    def failing_step(*arguments):
        return tf.debugging.check_numerics(tf.math.log(tf.constant(-1.0)), "The real cause")

    monkeypatch.setattr(Trainer, "train_step", lambda *_: failing_step())
    monkeypatch.setattr(sys, "argv", ["main.py", *tiny.train_flags(tiny_corpus, tmp_path / "m")])
    assert main.main() == 70
    message = capsys.readouterr().err.splitlines()[-1]
    assert "The real cause" in message and "File " not in message
