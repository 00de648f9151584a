"""What a person sees on a terminal during `train` and `eval`."""

import json
import math
import re
import signal
from types import SimpleNamespace

import pytest
import tiny
from corpora import write_files
from miniatures import sentences
from support import as_flags, read_description, run_here
from terminal import Terminal, screen_of

from transformer_xl.system.console import ending_line_on_ctrl_c, log, progress_bar
from transformer_xl.training.reporter import RunStatus
from transformer_xl.training.step import Progress
from transformer_xl.training.terminal_reporter import TerminalReporter

FULL_BAR = (
    r"\d+%\|.+\| epoch [\d.]+, loss [\d.]+, best valid ([\d.]+), [\d.]+k? tok/s, \d\d:\d\d left"
)


def auto_flags(folder, **flags):
    """Writes a text into `folder`, and returns the command line of a tiny run of auto on it."""
    (folder / "book.txt").write_text("\n".join(sentences(600)), encoding="utf-8")
    flags |= {"preset": "auto", "amp": False, "eval_interval": 4, "warmup_steps": 2}
    flags |= {"jit_optimizer": False, "ngram_rows": 0, "match_window": 0}
    paths = {"data_dir": folder / "book.txt", "model_dir": folder / "m"}
    return ["train", *as_flags(**tiny.ARCHITECTURE, **flags, **paths, raport_file=folder / "r")]


@pytest.fixture(scope="module")
def auto_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("terminal")
    terminal = screen_of(*auto_flags(folder, train_steps=8))
    return SimpleNamespace(model=folder / "m", output=terminal.output, lines=terminal.lines)


# A run of auto.


def test_auto_shows_none_of_the_log_lines(auto_run):
    assert not re.search("INFO:tensorflow|passes|Validation at", auto_run.output)


def test_autos_bar_has_all_of_its_figures_at_80_columns(auto_run):
    assert re.search(FULL_BAR, auto_run.output)


def test_autos_bar_shows_the_validation_in_bits_per_byte(auto_run):
    history = (auto_run.model / "history.json").read_text(encoding="utf-8")
    first = float(re.search(r'"valid_bits_per_byte": ([\d.]+)', history)[1])
    assert re.search(FULL_BAR, auto_run.output)[1] == f"{first:.3f}"


def test_auto_shows_one_unit_of_quality(auto_run):
    assert "bits per byte" in auto_run.output
    assert not re.search("perplexity|pplx|bpc|per token|a token", auto_run.output)


def test_auto_ends_with_the_verdict_and_a_sample_and_no_bar(auto_run):
    screen = "\n".join(auto_run.lines)
    bits_per_byte = read_description(auto_run.model)["score"]["bits_per_byte"]
    verdict = screen.index(f"{bits_per_byte:.3f} bits per byte")
    assert screen.index("Trained for 8 steps") < verdict < screen.index("of the model's text:")
    assert "%|" not in screen


def test_tokens_without_exact_bytes_are_shown_in_bits_per_token():
    one_bit = math.log(2)
    progress = Progress(train_steps=10, step=5, best_loss=3 * one_bit)
    status = RunStatus(epochs=1.5, loss=2 * one_bit, throughput=4000, seconds_left=75)
    reporter = TerminalReporter(bits_per_byte_of_a_nat={})
    with Terminal() as terminal, terminal.attached(), reporter.training(progress, None):
        reporter.step_done(progress, lambda: status)
    assert "Losses are in bits per token" in terminal.output
    assert "epoch 1.50, loss 2.000, best valid 3.000, 4.00k tok/s, 01:15 left" in terminal.output


@pytest.mark.slow
def test_ctrl_c_leaves_a_clean_terminal_with_two_ranks(tmp_path):
    with Terminal(columns=120) as terminal:
        process = terminal.start(*auto_flags(tmp_path, train_steps=10**6, ranks=2))
        terminal.wait_for("best valid")
        terminal.press_ctrl_c()
        assert process.wait() == 128 + signal.SIGINT
    header, stopping, stopped, command = terminal.lines[-4:]
    assert header.startswith("Training. ") and stopping.startswith("Stopping after this step")
    assert stopped.startswith("Stopped at step")
    assert command.startswith("  transformer-xl train --model_dir=")


# eval.


def test_eval_shows_a_bar_and_then_one_line(auto_run, tmp_path):
    flags = ["eval", f"--model_dir={auto_run.model}", f"--raport_file={tmp_path}/r"]
    terminal = screen_of(*flags, "--eval_split=test", "--json")
    line, *json_lines = terminal.lines
    result = json.loads("".join(json_lines))
    assert "Evaluating   0%|" in terminal.output
    assert line == (
        f"Score on the test split ({result['tokens']:,} tokens):"
        f" {result['bits_per_byte']:.3f} bits per byte."
    )


def test_eval_warns_of_a_split_that_overlaps_the_training_text(tmp_path):
    flags = auto_flags(tmp_path, train_steps=8)
    book = (tmp_path / "book.txt").read_text()
    corpus = write_files(tmp_path / "corpus", {"train.txt": book, "valid.txt": book[:3000]})
    run_here(*flags, f"--data_dir={corpus}")
    model = tmp_path / "m"
    assert read_description(model)["corpus"]["settings"]["overlap"]["valid"] >= 0.1
    lines = screen_of("eval", f"--model_dir={model}", f"--raport_file={tmp_path}/r").lines
    assert lines[0].startswith("Warning: Of the valid split, ")


def test_eval_of_a_model_of_words_gives_bits_per_token(tiny_corpus, tiny_run):
    flags = tiny.eval_flags(tiny_corpus, tiny_run.folder)
    result = json.loads(run_here(*flags, "--json").stdout)
    [line] = screen_of(*flags, columns=120).lines
    bits = result["loss"] / math.log(2)
    assert line.endswith(f"{bits:.3f} bits per token (perplexity {result['perplexity']:.2f}).")


@pytest.mark.parametrize("command", [["eval", "--verbose"], ["--nodo_train", "--do_eval"]])
def test_nvidias_lines_reach_a_terminal_with(command, tiny_corpus, tiny_run):
    _, *flags = tiny.eval_flags(tiny_corpus, tiny_run.folder)
    lines = screen_of(*command, *flags, columns=120).lines
    assert any(line.startswith("INFO:tensorflow:| loss ") for line in lines)


# The log and the bars.


@pytest.mark.parametrize("columns", [0, 80, 120])
def test_ctrl_c_and_a_warning_leave_nothing_of_a_bar(columns):
    with Terminal(columns) as terminal, terminal.attached(), progress_bar("Working", 10):
        terminal.wait_for("Working")
        terminal.press_ctrl_c()
        log.warning("Take care.")
    assert terminal.lines == ["Warning: Take care."]


def test_the_prompt_starts_a_new_line_after_ctrl_c():
    with Terminal() as terminal, terminal.attached():
        with pytest.raises(KeyboardInterrupt), ending_line_on_ctrl_c():
            terminal.press_ctrl_c()
            raise KeyboardInterrupt
        print("$")
    assert terminal.lines == ["^C", "$"]


def test_a_long_sentence_is_broken_between_words():
    with Terminal(columns=20) as terminal, terminal.attached():
        log.info("This sentence is rather long.")
    assert terminal.lines == ["This sentence is", "  rather long."]


def test_a_command_stays_on_one_line_to_be_pasted():
    command = "  transformer-xl train --model_dir=m"
    with Terminal(columns=20) as terminal, terminal.attached():
        log.info(command)
    assert command in terminal.output


def test_only_the_full_log_has_details(capsys):
    with Terminal() as terminal, terminal.attached():
        log.debug("On a terminal.")
    log.debug("In a file.")
    assert terminal.lines == []
    assert capsys.readouterr().err == "In a file.\n"
