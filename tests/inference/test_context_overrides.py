"""An inherited `same_length` never hides part of a token's own segment."""

import pytest
from support import run_here
from tiny_models import json_lines, write_model

import transformer_xl
from transformer_xl.config.inference_options import override_context
from transformer_xl.config.model_options import ContextConfig

INHERITED = ContextConfig(tgt_len=8, mem_len=16, same_length=True)
TEXT = "the cat sat on the mat , a dog ran in a shop"


@pytest.mark.parametrize(
    ("given", "same_length"),
    [
        ({"mem_len": 0}, False),
        ({"mem_len": 6}, False),
        ({"tgt_len": 64}, False),
        ({"mem_len": 7}, True),  # The segment's last token still sees all of it.
        ({"mem_len": 0, "same_length": True}, True),
        ({"clamp_len": 4}, True),
    ],
)
def test_same_length_is_turned_off_only_where_it_would_hide_the_segment(given, same_length):
    expected = ContextConfig(**vars(INHERITED) | given | {"same_length": same_length})
    assert override_context(INHERITED, given) == expected


@pytest.mark.parametrize("given", [{}, {"mem_len": 2}])
def test_a_model_keeps_the_short_window_that_it_was_trained_with(given):
    trained_with = ContextConfig(tgt_len=8, mem_len=2, same_length=True)
    assert override_context(trained_with, given) == trained_with


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), context=INHERITED, n_layer=1)
    (folder.parent / "line.txt").write_text(f"{TEXT}\n")
    return folder


@pytest.fixture(scope="module")
def loss_within_segments(folder):
    score = transformer_xl.load(folder, mem_len=0, same_length=False).score(TEXT)
    return pytest.approx(-score.log_prob / score.tokens, abs=1e-5)


def test_load_without_memory_sees_the_segment(folder, loss_within_segments):
    assert transformer_xl.load(folder, mem_len=0).evaluate(TEXT).loss == loss_within_segments


def test_a_given_same_length_still_hides_the_segment(folder, loss_within_segments):
    model = transformer_xl.load(folder, mem_len=0, same_length=True)
    assert model.evaluate(TEXT).loss != loss_within_segments


def test_eval_without_memory_sees_the_segment(folder, loss_within_segments, tmp_path):
    flags = [f"--model_dir={folder}", f"--input={folder.parent}/line.txt", "--mem_len=0", "--json"]
    [printed] = json_lines(run_here("eval", *flags, f"--raport_file={tmp_path}/report").stdout)
    assert printed["loss"] == loss_within_segments


def test_score_without_memory_sees_the_segment(folder, loss_within_segments):
    flags = [f"--model_dir={folder}", f"--input={folder.parent}/line.txt", "--mem_len=0"]
    [row] = json_lines(run_here("score", *flags).stdout)
    assert -row["log_prob"] / row["tokens"] == loss_within_segments


def test_a_longer_memory_for_one_call_brings_same_length_back(folder):
    model = transformer_xl.load(folder, mem_len=0)
    assert model.evaluate(TEXT, mem_len=16) == transformer_xl.load(folder).evaluate(TEXT)
