"""Whatever is typed and wherever the output goes, the answer is a line that can be shown."""

import json
import shutil
import subprocess
import sys

import pytest
import tiny
from support import MAIN, run_here

from transformer_xl import main
from transformer_xl.cli.original import OriginalSettings

PATHS = "data_dir record_info_dir corpus_info_path model_dir eval_ckpt_path raport_file"
PATHS += " token_losses warm_start_path vocabulary input"


def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.chdir(tmp_path)
    flags = OriginalSettings.flags()
    assert {flags[name].read("~/x") for name in PATHS.split()} == {"/home/me/x"}
    assert flags["input"].read("~$x") == f"{tmp_path}/~$x"
    assert flags["text_field"].read("~") == ("~",)


def test_control_characters_are_escaped_in_errors_and_log_lines(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run.folder, tmp_path / "a\x1b[2J\nb", symlinks=True)
    log = run_here("share", f"--model_dir={folder}", f"--output={tmp_path}/shared").stderr
    fields = json.loads((folder / "model.json").read_text())
    fields["model"]["\x1b]0;title\x07"] = 1
    (folder / "model.json").write_text(json.dumps(fields))
    error = run_here("info", f"--model_dir={folder}", status=1).stderr
    assert r"a\x1b[2J\nb" in log and r"\x1b]0;title\x07" in error and error.count("\n") == 1
    assert "\x1b" not in log + error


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
def test_closed_and_full_streams(command, status, message, tiny_run, tmp_path):
    tiny.write_corpus(tmp_path / "text")
    arguments = ["bash", "-c", f'"$0" "$1" {command}', sys.executable, MAIN, tiny_run.folder]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr and len(result.stderr.splitlines()) == bool(message)
    assert (tmp_path / "text/corpus-info.json").exists() == (status == 0)


def test_only_a_failure_of_ours_is_called_our_bug(monkeypatch, capsys):
    monkeypatch.setattr(main, "run", lambda argv: main._dispatch([1]))
    assert main.main() == 70
    assert capsys.readouterr().err.startswith("Error: transformer-xl has a bug: AttributeError")
    monkeypatch.setattr(main, "run", lambda argv: json.loads(""))
    assert main.main() == 70
    assert capsys.readouterr().err.startswith("Error: json failed: ")


@pytest.mark.slow
def test_no_number_is_large_enough_for_a_traceback(tiny_run, tiny_corpus, tmp_path):
    """Each is refused, or sizes nothing."""
    folder = shutil.copytree(tiny_run.folder, tmp_path / "m", symlinks=True)
    fields = OriginalSettings.flags()
    unbounded = {
        name
        for name, field in fields.items()
        if type(field.default) is int and field.maximum is None
    }
    assert not unbounded & {"n_layer", "d_model", "tgt_len", "mem_len", "train_batch_size"}
    for name in {name for name in fields if type(fields[name].default) is int} - unbounded:
        log = run_here(f"--{name}={10**400}", "--do_eval", status=1).stderr
        assert f"--{name} must be at most" in log
    huge = [
        f"--{name}={10**400}" for name in unbounded - {"seed", "batch_chunk", "dynamic_batches"}
    ]
    flags = tiny.train_flags(tiny_corpus, folder, train_steps=13)[1:]
    log = run_here(*flags, *huge, "--do_eval", "--eval_batch_size=4", "--eval_interval=13").stderr
    assert "step 13 " in log and "| loss" in log


def test_help_shows_no_default_for_what_the_model_decides():
    for command in ("score", "generate", "export", "eval"):
        assert "(default: 192)" not in run_here(command, "--help").stdout
    assert "(default: 192)" in run_here("train", "--help").stdout
