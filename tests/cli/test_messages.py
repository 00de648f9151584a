"""Whatever is typed and wherever the output goes, the answer is a line that can be shown."""

import subprocess
import sys

import pytest
import tiny
from support import MAIN, copy_folder, editing_description, error_of, run_here

from transformer_xl.cli.original import OriginalSettings

PATHS = "data_dir record_info_dir corpus_info_path model_dir eval_ckpt_path raport_file"
PATHS += " token_losses warm_start_path vocabulary input"


def test_a_tilde_is_the_home_folder_in_every_path(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    flags = OriginalSettings.flags()
    assert {flags[name].read("~/x") for name in PATHS.split()} == {"/home/me/x"}


def test_any_other_tilde_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = OriginalSettings.flags()
    assert flags["input"].read("~$x") == f"{tmp_path}/~$x"
    assert flags["text_field"].read("~") == ("~",)


def test_control_characters_are_escaped_in_log_lines(tiny_run, tmp_path):
    folder = copy_folder(tiny_run.folder, tmp_path / "a\x1b[2J\nb")
    log = run_here("share", f"--model_dir={folder}", f"--output={tmp_path}/shared").stderr
    assert r"a\x1b[2J\nb" in log and "\x1b" not in log


def test_control_characters_are_escaped_in_errors(tiny_run, tmp_path):
    folder = copy_folder(tiny_run.folder, tmp_path / "m")
    with editing_description(folder) as description:
        description["model"]["\x1b]0;title\x07"] = 1
    error = run_here("info", f"--model_dir={folder}", status=1).stderr
    assert r"\x1b]0;title\x07" in error and "\x1b" not in error
    assert error.count("\n") == 1


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("prepare --data_dir=text --dataset=custom --eval_batch_size=2 2>&-", 0, ""),
        ("prepare --data_dir=missing 2>&-", 1, ""),
        ("prepare --data_dir=missing 2>/dev/full", 1, ""),
        ("--help >&-", 1, "Standard output is closed"),
        ("--help >/dev/full", 1, "No space"),
        ('score --model_dir="$2" <&-', 1, "Standard input is closed"),
    ],
)
def test_a_closed_or_full_stream_gives_at_most_one_line(
    command, status, message, tiny_run, tmp_path
):
    tiny.write_corpus(tmp_path / "text")
    arguments = ["bash", "-c", f'"$0" "$1" {command}', sys.executable, MAIN, tiny_run.folder]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr and len(result.stderr.splitlines()) == bool(message)
    assert (tmp_path / "text/corpus-info.json").exists() == (status == 0)


INTEGER_FLAGS = {
    name: flag for name, flag in OriginalSettings.flags().items() if type(flag.default) is int
}
UNBOUNDED = {name for name, flag in INTEGER_FLAGS.items() if flag.maximum is None}
HUGE = 10**400


def test_every_flag_that_sizes_a_tensor_has_a_maximum():
    assert not UNBOUNDED & {"n_layer", "d_model", "tgt_len", "mem_len", "train_batch_size"}


def test_a_number_above_its_maximum_is_refused():
    for name in INTEGER_FLAGS.keys() - UNBOUNDED:
        assert f"--{name} must be at most" in error_of(f"--{name}={HUGE}", "--do_eval")


@pytest.mark.slow
def test_a_flag_without_a_maximum_takes_any_number(tiny_run, tiny_corpus, tmp_path):
    folder = copy_folder(tiny_run.folder, tmp_path / "m")
    limited_otherwise = {"seed", "batch_chunk", "dynamic_batches"}
    huge = [f"--{name}={HUGE}" for name in UNBOUNDED - limited_otherwise]
    _command, *flags = tiny.train_flags(tiny_corpus, folder, train_steps=13)
    log = run_here(*flags, *huge, "--do_eval", "--eval_batch_size=4", "--eval_interval=13").stderr
    assert "step 13 " in log and "| loss" in log
