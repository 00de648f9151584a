"""--help, --helpfull, and the manual's page of flags."""

import re
import runpy
import shlex
import subprocess
import sys

import pytest
from miniatures import sentences
from support import MAIN, ROOT, run_here
from terminal import screen_of

from transformer_xl import main
from transformer_xl.cli.help_pages import CHOSEN_BY_AUTO, PAGES
from transformer_xl.cli.original import OriginalSettings
from transformer_xl.config.command_settings import RunSettings
from transformer_xl.config.resolve import read_given, resolve

WITH_OWN_FLAGS = [name for name in main.COMMANDS if name != "harness"]


def listed_flags(help_text):
    return set(re.findall(r"^  --(?:\[no\])?(\w+)", help_text, re.M))


def entry_of(flag, command):
    """Returns what a command's --helpfull says about a flag, as one line."""
    text = run_here(command, "--helpfull").stdout
    return " ".join(re.search(rf"^  --{flag} .*(\n    .*)*", text, re.M)[0].split())


def test_the_programs_help_fits_on_a_screen_of_80_by_24():
    assert len(screen_of("--help").lines) < 24


def test_the_programs_help_has_every_command_and_three_examples():
    text = run_here("--help").stdout
    assert all(f"\n  {name} " in text for name in main.COMMANDS)
    assert text.count("\n  transformer-xl ") == 3


@pytest.mark.parametrize("command", WITH_OWN_FLAGS)
def test_a_commands_help_shows_an_example_before_any_flag(command):
    before_flags, _ = run_here(command, "--help").stdout.split("Common flags:")
    assert before_flags.startswith(f"Usage: transformer-xl {command} ")
    assert f"\n  transformer-xl {command} " in before_flags


@pytest.mark.parametrize("command", WITH_OWN_FLAGS)
def test_the_examples_have_valid_flags(command):
    settings_class = main.COMMANDS[command].settings_class()
    for example in PAGES[command].examples:
        name, *argv = shlex.split(example)
        given, _ = main.parse_flags(settings_class, argv)
        assert name == command
        assert read_given(settings_class, given).keys() == given.keys()


@pytest.mark.parametrize("columns", [80, 120])
def test_no_line_of_help_is_wider_than_the_terminal(columns):
    lines = screen_of("--helpfull", columns=columns).output.splitlines()
    assert [line for line in lines if len(line) > columns] == []


def test_helpfull_lists_the_flags_of_every_command():
    listed = listed_flags(run_here("--helpfull").stdout)
    for command in WITH_OWN_FLAGS:
        assert main.COMMANDS[command].settings_class().flags().keys() <= listed


@pytest.mark.parametrize("command", ["score", "generate", "export", "eval"])
def test_help_shows_no_default_for_what_the_model_decides(command):
    assert entry_of("mem_len", command).endswith("Default: the model's.")


def test_help_says_that_auto_replaces_a_default():
    assert entry_of("mem_len", "train").endswith("Chosen by auto; otherwise 192.")


def test_help_names_exactly_the_flags_that_auto_chooses(tmp_path):
    (tmp_path / "book.txt").write_text("\n".join(sentences(300)), encoding="utf-8")
    # For two ranks, auto plans without timing the machine.
    given = {"data_dir": tmp_path / "book.txt", "model_dir": tmp_path / "m", "ranks": 2}
    chosen = set()
    for tokens in ({}, {"tokenizer": "word"}):
        chosen |= resolve(RunSettings, given | tokens).chosen.keys()
    not_from_the_plan = {*given, "preset", "minutes", "same_length"}
    assert chosen - not_from_the_plan == set(CHOSEN_BY_AUTO)


@pytest.fixture(scope="module")
def scripts_help():
    argv = [sys.executable, "-X", "importtime", MAIN, "--help"]
    return subprocess.run(argv, capture_output=True, text=True, check=True)


def test_main_py_lists_nvidias_flags(scripts_help):
    assert listed_flags(scripts_help.stdout) == OriginalSettings.flags().keys()


def test_help_does_not_load_tensorflow(scripts_help):
    assert "absl.flags" in scripts_help.stderr and "tensorflow" not in scripts_help.stderr


def test_the_flag_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "flag_reference.py"))
    stored = script["PAGE"].read_text(encoding="utf-8")
    assert stored == script["page_text"](), "Run `python docs/flag_reference.py`."
