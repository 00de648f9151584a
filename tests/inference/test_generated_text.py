"""What `generate` writes, on a bigram model whose right answers are in a table."""

import collections
import contextlib
import dataclasses
import itertools
import json
import re
import unicodedata

import numpy as np
import pytest
from tiny_models import WIKITEXT, json_lines
from toy_backend import bigram_logits, model_that_writes, toy
from toy_models import BYTES, LETTERS, MODELS, NAMES, POEMS, VOCABULARIES, corpus_ids

from transformer_xl import UserError

PROMPTS_WITH_A_LAST_SPACE = ["the ", "the  ", "the\n ", " "]


def probabilities(model, prompt):
    return {piece: np.exp(log_prob) for piece, log_prob in model.next_tokens(prompt, k=None)}


def control_characters(text):
    return {character for character in text if unicodedata.category(character) == "Cc"}


# A prompt's last space.


@pytest.mark.parametrize("prompt", ["the", "the\n", ""])
def test_after_a_last_space_the_next_subword_is_one_that_starts_with_a_space(prompt):
    model = MODELS["bpe"]
    spaced = {piece: p for piece, p in probabilities(model, prompt).items() if piece[0] == " "}
    expected = {piece[1:]: p / sum(spaced.values()) for piece, p in spaced.items()}
    assert probabilities(model, prompt + " ") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("prompt", PROMPTS_WITH_A_LAST_SPACE)
def test_after_a_last_space_samples_come_from_the_next_tokens(prompt):
    model = MODELS["bpe"]
    drawn = collections.Counter(model.generate(prompt, max_tokens=1, seed=n) for n in range(200))
    assert drawn.keys() <= probabilities(model, prompt).keys()
    assert len(drawn) > 5


@pytest.mark.parametrize("prompt", PROMPTS_WITH_A_LAST_SPACE)
def test_a_last_space_is_not_written_twice(command, prompt):
    model = MODELS["bpe"]
    [(likeliest, _)] = model.next_tokens(prompt, k=1)
    assert model.reader(prompt).generate(max_tokens=1, temperature=0) == likeliest
    flags = [f"--prompt={prompt}", "--max_tokens=1", "--temperature=0"]
    assert command(model, "generate", *flags).stdout == f"{prompt}{likeliest}\n"


def test_without_k_next_tokens_is_the_whole_distribution():
    model, backend = toy(LETTERS)
    expected = dict(zip(LETTERS.tokens, backend.table[LETTERS.ids["t"]], strict=True))
    assert dict(model.next_tokens("the cat", k=None)) == pytest.approx(expected)


# Banned tokens.


@pytest.fixture(scope="module", params=["byte", "bpe"])
def random_text(request):
    model = MODELS[request.param]
    return "".join(model.generate(max_tokens=size, seed=size) for size in range(1, 120))


def test_an_untrained_model_writes_only_whole_characters(random_text):
    assert "\ufffd" not in random_text
    assert {len(character.encode()) for character in random_text} == {1, 2, 3, 4}


def test_an_untrained_model_writes_no_strange_control_characters(random_text):
    assert control_characters(random_text) == {"\t", "\n"}


def test_the_control_characters_of_the_corpus_are_written():
    model, _ = toy(dataclasses.replace(BYTES, controls="\n\x1b"))
    assert control_characters(model.generate(max_tokens=5000, seed=0)) == {"\n", "\x1b"}


def test_the_unknown_token_is_written_only_if_allowed(command):
    def count_unknown(flag):
        flags = ["--max_tokens=500", "--seed=0", flag]
        return command(MODELS["wikitext"], "generate", *flags).stdout.count("<unk>")

    assert count_unknown("--noallow_unknown") == 0
    assert count_unknown("--allow_unknown") > 0


def test_a_sample_ends_when_every_token_is_banned():
    text = MODELS["crlf"].generate(seed=0, no_repeat_ngram=1, top_p=0.9)
    assert sorted(text) == sorted(VOCABULARIES["crlf"].tokens)


def test_no_document_is_empty():
    logits = np.zeros((len(POEMS), len(POEMS)))
    logits[:, POEMS.document_end_id] = 9
    model, _ = toy(POEMS, logits)
    assert {len(model.generate(seed=seed)) for seed in range(10)} == {1}


# From tokens to text.


@pytest.mark.parametrize(
    ("max_tokens", "text"), [(1, ""), (2, ""), (3, "東"), (4, "東"), (5, "東"), (6, "東京")]
)
def test_a_character_that_is_cut_short_is_left_out(max_tokens, text):
    model, _ = model_that_writes(BYTES, "東京")
    assert model.generate(max_tokens=max_tokens) == text


@pytest.mark.parametrize(
    ("prompt", "continuation"),
    [
        ("", "Hello, (world) costs 1,000.50 in a well-known shop"),
        ("Hello", ", (world) costs"),
        ("Hello, (", "world) costs"),
        ("in a", " well-known shop\nthe cat"),
        ("in a ", "shop"),
    ],
)
def test_wikitext_tokens_are_joined_into_ordinary_text(prompt, continuation):
    model, tokens = model_that_writes(WIKITEXT, continuation)
    assert model.generate(prompt, max_tokens=tokens) == continuation


def test_text8_is_written_with_spaces():
    assert re.fullmatch("[a-z ]{40}", MODELS["text8"].generate(max_tokens=40, seed=0))


# Where a sample ends.


@pytest.mark.parametrize(
    ("stop", "pieces"),
    [
        ("sat", ["the", " cat", " "]),
        ("t sat o", ["the", " ca"]),  # It spans three tokens.
        (["mat", "on", "cat ran"], ["the", " ", "cat sat", " "]),
        ("the", []),
        ("\n", ["the", " cat", " sat", " on", " a", " mat"]),
        ("dog ran", ["the", " cat", " sat", " on", " a", " mat", "\n", "a", " dog"]),
    ],
)
def test_a_stop_string_ends_the_text_and_is_never_streamed(stop, pieces):
    model, tokens = model_that_writes(WIKITEXT, "the cat sat on a mat\na dog")
    assert list(model.stream(max_tokens=tokens, stop=stop)) == pieces


def test_the_command_stops_at_any_of_its_stop_strings(command):
    model, _ = model_that_writes(WIKITEXT, "Hello, world, the cat")
    assert command(model, "generate", "--stop=cat", "--stop=, t").stdout == "Hello, world\n"


def test_a_model_without_line_ends_cannot_stop_at_one():
    with pytest.raises(UserError, match="no end-of-line token"):
        MODELS["text8"].stream(stop_at_line_end=True)


@pytest.fixture
def poet():
    model, _ = toy(POEMS, bigram_logits(POEMS, corpus_ids(POEMS, ["ab\ncd\n"] * 3)))
    return model


def test_a_sample_is_one_whole_document(poet):
    poems = {poet.generate(seed=seed) for seed in range(20)}
    assert len(poems) > 1
    assert all(re.fullmatch("ab\n(cd\n)*", poem) for poem in poems)


def test_json_says_that_a_document_ended(command, poet):
    rows = json_lines(command(poet, "generate", "--json", "--samples=5", "--seed=0").stdout)
    assert {row["end"] for row in rows} == {"document_end"}


def test_after_a_one_line_document_the_next_one_starts():
    model, _ = toy(NAMES, bigram_logits(NAMES, corpus_ids(NAMES, ["bo\n", "eva\n"])))
    assert {model.generate("bo\n", seed=seed) for seed in range(20)} == {"bo\n", "eva\n"}


# A reader.


def test_a_reader_adds_the_pieces_as_they_are_taken():
    model, _ = toy(LETTERS)
    reader = model.reader("ab")
    pieces = reader.stream(seed=0)
    taken = next(pieces) + next(pieces)
    assert reader.next_tokens(3) == model.next_tokens("ab" + taken, 3) != model.next_tokens("ab", 3)


def test_dropping_an_unfinished_stream_adds_nothing_to_its_reader():
    model, _ = toy(LETTERS)
    reader = model.reader("ab")
    pieces = reader.stream(seed=0)
    next(pieces)
    reader.read("z")
    del pieces
    assert reader.next_tokens(3) == model.next_tokens("z", 3)


def test_a_stream_is_not_changed_by_what_its_reader_reads_meanwhile():
    model, _ = toy(LETTERS)
    reader = model.reader("ab")
    pieces = reader.stream(seed=0, max_tokens=9)
    first = next(pieces)
    reader.read(" the cat sat on the mat")
    assert first + "".join(pieces) == model.generate("ab", seed=0, max_tokens=9)


# Several samples.


def test_a_seed_repeats_a_sample():
    first, again, other = (MODELS["wikitext"].generate(max_tokens=30, seed=n) for n in (1, 1, 2))
    assert first == again != other


def test_without_a_seed_samples_differ():
    assert MODELS["wikitext"].generate(max_tokens=30) != MODELS["wikitext"].generate(max_tokens=30)


def test_samples_of_unequal_length_come_whole_and_in_order(command):
    model, _ = toy(LETTERS)
    flags = ["--samples=300", "--seed=0", "--stop_at_line_end", "--max_tokens=9999"]
    rows = json_lines(command(model, "generate", *flags, "--json").stdout)
    assert [row["sample"] for row in rows] == list(range(300))
    assert all(row["text"].index("\n") + 1 == row["tokens"] for row in rows)
    assert command(model, "generate", *flags).stdout == "---\n".join(row["text"] for row in rows)


def test_there_may_be_more_samples_than_fit_in_a_batch(command):
    result = command(MODELS["wikitext"], "generate", "--samples=600", "--max_tokens=1")
    assert result.stdout.count("---\n") == 599
    assert re.search(r"Generated 600 tokens, \d+\.\d tok/s\n$", result.stderr)


def test_one_sample_has_a_batch_size_of_one(command):
    model, backend = toy(WIKITEXT)
    command(model, "generate", "--max_tokens=20000000", "--stop_at_line_end")
    assert [config.batch_size for config in backend.runner_configs] == [1]


def test_the_command_prints_each_sample_after_its_prompt(command):
    model = MODELS["wikitext"]
    flags = ["--prompt=a dog", "--seed=3", "--top_p=0.9", "--max_tokens=25", "--samples=3"]
    samples = command(model, "generate", *flags).stdout.split("---\n")
    assert len(set(samples)) == 3
    assert all(text.startswith("a dog") for text in samples)
    alone = model.generate("a dog", max_tokens=25, seed=3, top_p=0.9)
    assert samples[0].strip() == f"a dog{alone}".strip()


# Prompts.


@pytest.fixture
def type_in(monkeypatch, tmp_path):
    """Makes a text the standard input."""
    with contextlib.ExitStack() as stack:

        def type_in(text):
            path = tmp_path / "typed"
            path.write_text(text, "utf-8")
            monkeypatch.setattr("sys.stdin", stack.enter_context(path.open(encoding="utf-8")))

        yield type_in


def printed_line(command, *flags):
    """With these options, a continuation depends on all of its prompt."""
    options = ["--seed=0", "--max_tokens=500", "--stop_at_line_end", "--no_repeat_ngram=2"]
    return command(MODELS["wikitext"], "generate", "--noecho", *options, *flags).stdout


def line_after(prompt):
    options = {"seed": 0, "max_tokens": 500, "stop_at_line_end": True, "no_repeat_ngram": 2}
    text = MODELS["wikitext"].generate(prompt, **options)
    assert text.index("\n") == len(text) - 1
    return text


def test_unknown_tokens_in_a_prompt_get_a_warning(command):
    result = command(MODELS["wikitext"], "generate", "--prompt=zebra yak", "--max_tokens=1")
    assert "2 of the prompt's 2 tokens are not in the vocabulary" in result.stderr


def test_a_prompt_file_loses_its_last_line_end(command, tmp_path):
    (tmp_path / "prompt.txt").write_bytes(b"a dog\r\nthe cat\r\n")
    printed = printed_line(command, f"--prompt_file={tmp_path}/prompt.txt")
    assert printed == line_after("a dog\nthe cat")


def test_interactive_continues_each_line_by_itself(command, type_in):
    type_in("a dog\n\nthe cat")
    expected = line_after("a dog") + line_after("") + line_after("the cat")
    assert printed_line(command, "--interactive") == expected


def test_remember_continues_each_line_after_all_earlier_turns(command, type_in):
    type_in("a dog\na dog")
    first = line_after("a dog")
    second = line_after(f"a dog{first}a dog")
    assert second != first
    assert printed_line(command, "--interactive", "--remember") == first + second


def test_json_has_one_object_for_each_sample(command, type_in):
    model = MODELS["byte"]
    prompts = ["a dog", "", 'the\u2028"cat" ---']
    type_in("\n".join(prompts))
    flags = ["--interactive", "--json", "--samples=2", "--seed=0", "--max_tokens=300"]
    rows = list(map(json.loads, command(model, "generate", *flags).stdout.splitlines()))
    assert [(row["prompt"], row["sample"]) for row in rows] == [*itertools.product(prompts, [0, 1])]
    assert {(row["tokens"], row["end"]) for row in rows} == {(300, "max_tokens")}
    first_samples = [model.generate(prompt, seed=0, max_tokens=300) for prompt in prompts]
    assert [row["text"] for row in rows[::2]] == first_samples
