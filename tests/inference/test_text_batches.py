"""How much the model reads to score texts, and in which shapes."""

import dataclasses
import itertools
import tracemalloc

import numpy as np
import pytest
from tiny_models import WIKITEXT, json_lines
from toy_backend import ToyRunner, toy
from toy_models import LETTERS, MODELS

from transformer_xl.config.inference_options import ScoreConfig
from transformer_xl.config.model_options import ContextConfig, ModelConfig
from transformer_xl.inference.scored_texts import Text
from transformer_xl.inference.scoring import score_groups

LONG_MEMORY = ContextConfig(tgt_len=16, mem_len=100, same_length=True)


def test_a_document_is_read_no_further_than_the_next_segment():
    endless = ([Text(f"the cat {number}")] for number in itertools.count())
    groups = score_groups(MODELS["wikitext"]._model, endless, ScoreConfig(document=True))
    first_five = list(itertools.islice(itertools.chain.from_iterable(groups), 5))
    assert first_five[-1].text == "the cat 4"
    assert next(endless)[0].text == "the cat 5"


def test_a_document_that_comes_in_large_groups_is_read_in_long_segments():
    model, backend = toy(WIKITEXT, context=LONG_MEMORY)
    list(score_groups(model._model, [[Text("the cat")] * 1000], ScoreConfig(document=True)))
    assert [config.context.tgt_len for config in backend.runner_configs] == [256]


@pytest.mark.parametrize(("same_length", "tgt_len"), [(True, 256), (False, 16)])
def test_a_long_text_gets_long_segments_only_where_they_change_nothing(same_length, tgt_len):
    context = dataclasses.replace(LONG_MEMORY, same_length=same_length)
    model, backend = toy(WIKITEXT, context=context)
    model.score("the cat " * 1000)
    model.evaluate("the cat " * 1000)
    assert {config.context.tgt_len for config in backend.runner_configs} == {tgt_len}


def test_a_long_context_is_read_once_for_all_texts():
    model, backend = toy(WIKITEXT)
    model.score(["ran"] * 20, context="the cat " * 200, batch_size=4)
    assert 400 < backend.tokens_read < 600


def test_a_reader_reads_each_part_of_its_text_once():
    model, backend = toy(WIKITEXT)
    reader = model.reader()
    for _ in range(4):
        reader.read("the cat " * 200)
        reader.score("ran")
        reader.generate(max_tokens=1)
    assert 1600 < backend.tokens_read < 1800


def test_short_lines_get_a_short_kv_cache_and_at_most_the_largest_batch():
    model, backend = toy(WIKITEXT, context=LONG_MEMORY)
    model.score(["the cat"] * 3000, batch_size=100_000)
    [config] = backend.runner_configs
    assert (config.batch_size, config.max_length) == (256, 48)


def test_short_texts_are_not_padded_to_the_length_of_one_long_text():
    model, backend = toy(WIKITEXT, context=LONG_MEMORY)
    model.score(["the cat " * 500, "the", "cat"])
    assert backend.tokens_read < 1100


def test_a_huge_batch_size_costs_no_more_than_the_lines_need(command):
    model, backend = toy(WIKITEXT, context=LONG_MEMORY)
    result = command(model, "score", "--batch_size=100000", text="the cat\n" * 3000)
    assert len(json_lines(result.stdout)) == 3000
    assert 3 * 3000 <= backend.tokens_read < 1.2 * 3 * 3000


def test_wide_outputs_are_read_in_parts_of_bounded_size(monkeypatch):
    width = 8000
    narrow_outputs = ToyRunner.read_segment

    def wide_outputs(runner, ids):
        return np.pad(narrow_outputs(runner, ids), [(0, 0), (0, 0), (0, width - 2)])

    monkeypatch.setattr(ModelConfig, "d_output", width)
    monkeypatch.setattr(ToyRunner, "read_segment", wide_outputs)
    model, _ = toy(LETTERS, context=LONG_MEMORY)
    tracemalloc.start()
    score = model.score("the cat " * 2000, entropy=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.5 * 4 * width * score.tokens  # All outputs together would be 512 MB.
