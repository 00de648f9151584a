"""What `generate` writes, on a backend whose right answers are in a table."""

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
from toy_backend import dictated, toy
from toy_models import BYTES, LETTERS, MODELS, VOCABULARIES


@pytest.mark.parametrize("prompt", ["the", "the ", "the\n", ""])
def test_a_prompts_last_space_belongs_to_the_next_word(command, prompt):
    model = MODELS["bpe"]
    every = [(w, np.exp(p)) for w, p in model.next_tokens(prompt, 999) if w.startswith(" ")]
    if not prompt.endswith(" "):
        expected = {word[1:]: p / sum(p for _, p in every) for word, p in every}
        found = {word: np.exp(p) for word, p in model.next_tokens(prompt + " ", 999)}
        assert found == pytest.approx(expected, rel=1e-4)
    found = dict(model.next_tokens(prompt := prompt + " ", 999))
    drawn = collections.Counter(model.generate(prompt, max_tokens=1, seed=n) for n in range(200))
    assert drawn.keys() <= found.keys() and len(drawn) > 5
    best = next(iter(found))
    assert model.reader(prompt).generate(max_tokens=1, temperature=0) == best
    flags = [f"--prompt={prompt}", "--max_tokens=1", "--temperature=0"]
    assert command(model, "generate", *flags).stdout == f"{prompt}{best}\n"


@pytest.mark.parametrize("kind", ["byte", "bpe"])
def test_a_weak_model_writes_whole_characters_and_no_strange_controls(kind):
    text = "".join(MODELS[kind].generate(max_tokens=size, seed=size) for size in range(1, 120))
    assert "\ufffd" not in text and {len(c.encode()) for c in text} == {1, 2, 3, 4}
    assert {c for c in text if unicodedata.category(c) == "Cc"} == {"\t", "\n"}


def test_the_control_characters_of_the_corpus_are_written():
    model, _ = toy(dataclasses.replace(BYTES, controls="\n\x1b"))
    text = model.generate(max_tokens=5000, seed=0)
    assert {c for c in text if unicodedata.category(c) == "Cc"} == {"\n", "\x1b"}


def test_a_character_that_is_cut_short_is_left_out():
    for count, expected in enumerate(["", "", "東", "東", "東", "東京"], 1):
        assert dictated(BYTES, "東京")[0].generate(max_tokens=count) == expected


@pytest.mark.parametrize(
    ("prompt", "rest"),
    [
        ("", "Hello, (world) costs 1,000.50 in a well-known shop"),
        ("Hello", ", (world) costs"),
        ("Hello, (", "world) costs"),
        ("in a", " well-known shop\nthe cat"),
        ("in a ", "shop"),
    ],
)
def test_generated_text_is_joined_back(prompt, rest):
    model, count = dictated(WIKITEXT, rest)
    assert model.generate(prompt, max_tokens=count) == rest


@pytest.mark.parametrize(
    ("stop", "pieces"),
    [
        ("sat", ["the", " cat", " "]),
        ("t sat o", ["the", " ca"]),  # Across two borders.
        (["mat", "on", "cat ran"], ["the", " ", "cat sat", " "]),
        ("the", []),
        ("\n", ["the", " cat", " sat", " on", " a", " mat"]),
        ("dog ran", ["the", " cat", " sat", " on", " a", " mat", "\n", "a", " dog"]),
    ],
)
def test_a_stop_string_ends_the_text_and_is_never_streamed(stop, pieces):
    model, count = dictated(WIKITEXT, "the cat sat on a mat\na dog")
    assert list(model.stream(max_tokens=count, stop=stop)) == pieces


def test_the_command_stops_at_any_of_its_stop_strings(command):
    model, _ = dictated(WIKITEXT, "Hello, world, the cat")
    assert command(model, "generate", "--stop=cat", "--stop=, t").stdout == "Hello, world\n"


def test_a_reader_adds_the_pieces_as_they_are_taken():
    model, _ = toy(LETTERS)
    reader = model.reader("ab")
    pieces = reader.stream(seed=0)
    taken = next(pieces) + next(pieces)
    assert reader.next_tokens(3) == model.next_tokens("ab" + taken, 3) != model.next_tokens("ab", 3)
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


def test_samples_of_unequal_length_come_whole_and_in_order(command):
    model, _ = toy(LETTERS)
    flags = ["--samples=300", "--seed=0", "--stop_at_line_end", "--max_tokens=9999"]
    rows = json_lines(command(model, "generate", *flags, "--json").stdout)
    assert [row["sample"] for row in rows] == list(range(300))
    assert all(row["text"].index("\n") + 1 == row["tokens"] for row in rows)
    assert command(model, "generate", *flags).stdout == "---\n".join(row["text"] for row in rows)


def test_the_unknown_token_is_written_only_if_allowed(command):
    def unknowns(flag):
        flags = ["--max_tokens=500", "--seed=0", flag]
        return command(MODELS["wikitext"], "generate", *flags).stdout.count("<unk>")

    assert unknowns("--noallow_unknown") == 0 < unknowns("--allow_unknown")


def test_a_sample_ends_when_every_token_is_banned():
    text = MODELS["crlf"].generate(seed=0, no_repeat_ngram=1, top_p=0.9)
    assert sorted(text) == sorted(VOCABULARIES["crlf"].tokens)


def test_a_seed_repeats_a_sample_and_none_does_not():
    model = MODELS["wikitext"]
    first, again, other = (model.generate(max_tokens=30, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert model.generate(max_tokens=30) != model.generate(max_tokens=30)


def test_many_samples_come_in_groups(command):
    result = command(MODELS["wikitext"], "generate", "--samples=600", "--max_tokens=1")
    assert result.stdout.count("---\n") == 599
    assert re.search(r"Generated 600 tokens, \d+\.\d tok/s\n$", result.stderr)


@pytest.fixture
def typed(monkeypatch, tmp_path):
    def type_in(text):
        (path := tmp_path / "typed").write_text(text, "utf-8")
        monkeypatch.setattr("sys.stdin", stack.enter_context(path.open()))

    with contextlib.ExitStack() as stack:
        yield type_in


def test_json_has_one_object_for_each_sample(command, typed):
    model, prompts = MODELS["byte"], ["a dog", "", 'the\u2028"cat" ---']
    typed("\n".join(prompts))
    flags = ["--interactive", "--json", "--samples=2", "--seed=0", "--max_tokens=300"]
    rows = list(map(json.loads, command(model, "generate", *flags).stdout.splitlines()))
    assert [(row["prompt"], row["sample"]) for row in rows] == [*itertools.product(prompts, [0, 1])]
    assert {(row["tokens"], row["end"]) for row in rows} == {(300, "max_tokens")}
    assert [row["text"] for row in rows[::2]] == [
        model.generate(prompt, seed=0, max_tokens=300) for prompt in prompts
    ]


def test_the_command_prints_samples_after_their_prompt(command):
    model, flags = MODELS["wikitext"], ["--seed=3", "--top_p=0.9", "--max_tokens=25", "--samples=3"]
    result = command(model, "generate", "--prompt=zebra yak", *flags)
    samples = result.stdout.split("---\n")
    assert len(set(samples)) == 3 and all(text.startswith("zebra yak") for text in samples)
    alone = model.generate("zebra yak", max_tokens=25, seed=3, top_p=0.9)
    assert samples[0].strip() == f"zebra yak{alone}".strip()
    assert "2 of the prompt's 2 tokens are not in the vocabulary" in result.stderr


def test_prompts_from_a_file_and_from_a_loop(command, typed, tmp_path):
    model = MODELS["wikitext"]

    def printed(*flags):
        usual = ["--seed=0", "--max_tokens=500", "--stop_at_line_end", "--noecho"]
        return command(model, "generate", *usual, "--no_repeat_ngram=2", *flags).stdout

    def line_after(prompt):
        options = {"max_tokens": 500, "stop_at_line_end": True, "no_repeat_ngram": 2}
        text = model.generate(prompt, seed=0, **options)
        assert text.index("\n") == len(text) - 1
        return text

    (tmp_path / "prompt.txt").write_bytes(b"a dog\r\nthe cat\r\n")
    assert printed(f"--prompt_file={tmp_path}/prompt.txt") == line_after("a dog\nthe cat")
    typed("a dog\n\nthe cat")
    assert printed("--interactive") == "".join(map(line_after, ["a dog", "", "the cat"]))
    typed("a dog\na dog")
    first = line_after("a dog")
    assert printed("--interactive", "--remember") == first + line_after(f"a dog{first}a dog")
    assert line_after(f"a dog{first}a dog") != first
