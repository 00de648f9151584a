"""By text_rules.json, the script and the page tokenize, decode and sample as this package does.

Greedy text uses only a few of the rules, so these tests give the same random input to all three.
"""

import functools
import json
import random
import runpy
import types
from pathlib import Path

import numpy as np
import pytest
from browser import in_node
from every_tokenizer import CASES
from toy_backend import ToyBackend

from transformer_xl.config.model_options import ContextConfig
from transformer_xl.convert.standalone_files import SOURCES
from transformer_xl.convert.text_rules import text_rules
from transformer_xl.inference.text_model import TextModel
from transformer_xl.inference.unwritable_tokens import unfinished_character
from transformer_xl.tokenization import wikitext

SCRIPT = runpy.run_path(str(SOURCES / "generate_script.py"))
VOCABULARIES = [name for name in CASES if "match" not in name and "8_bits" not in name]
FRAGMENTS = [
    *("the", "The", "cat", "well", "known", "etc", "No", "lit", "Mr", "U.S.", "J", "II", "ß", "İ"),
    *("1", "000", "²", "٣", "café", "cafe\u0301", "東京", "😀", "<unk>", "<eos>", "<S>", "@-@"),
    *("'s", "n't", "’", "-", "-", ",", ".", ".", ". ", "...", "(", ")", '"', "$", "_", "<", ">"),
    *(" ", " ", " ", " ", " ", "  ", "\n", "\n", "\r\n", "\r", "\t", "\xa0", "\u3000", "\ufdd0"),
]


@functools.cache
def model_and_rules(name):
    """Returns a model that needs no TensorFlow, and its rules as they are read from JSON."""
    vocabulary = CASES[name].make_vocabulary()
    backend = ToyBackend(np.zeros((len(vocabulary), len(vocabulary))))
    model = TextModel(backend, vocabulary, ContextConfig(4, 4))
    return model, json.loads(json.dumps(text_rules(model)))


class Script:
    """The classes of generate.py, in a folder with the files that they read."""

    def __init__(self, folder):
        self._folder = folder

    def encode(self, vocabulary, rules, texts):
        vocabulary.save(self._folder)
        (self._folder / "wikitext.py").write_bytes(Path(wikitext.__file__).read_bytes())
        (self._folder / "generate.py").write_bytes((SOURCES / "generate_script.py").read_bytes())
        script = runpy.run_path(str(self._folder / "generate.py"))
        encoder = script["Encoder"](types.SimpleNamespace(**rules))
        return [encoder.encode(text) for text in texts]

    def decode(self, rules, sequences):
        rules = types.SimpleNamespace(**rules)
        return [list(map(SCRIPT["Decoder"](rules).push, ids)) for ids in sequences]

    def sample(self, log_probs, temperature, top_p, count):
        generator = np.random.default_rng(0)
        return [SCRIPT["sample"](log_probs, temperature, top_p, generator) for _ in range(count)]


class Page:
    """The modules of index.html."""

    def encode(self, vocabulary, rules, texts):
        definition = vocabulary.subwords and json.loads(vocabulary.subwords.definition)
        return in_node("encode", rules=rules, definition=definition, texts=texts)

    def decode(self, rules, sequences):
        return in_node("decode", rules=rules, sequences=sequences)

    def sample(self, log_probs, temperature, top_p, count):
        settings = {"temperature": temperature, "top_p": top_p, "count": count}
        return in_node("sample", log_probs=log_probs.tolist(), **settings)


@pytest.fixture(params=["script", pytest.param("page", marks=pytest.mark.slow)])
def program(request, tmp_path):
    return Script(tmp_path) if request.param == "script" else Page()


def writable_ids(model, generator, length):
    """Returns random ids that `generate` might write. Line ends and quotes are frequent."""
    vocabulary = model.vocabulary
    frequent = {vocabulary.eos_id, vocabulary.ids.get('"')} - {None}
    ids = []
    held_back = b""
    for _ in range(length):
        banned = {vocabulary.document_end_id, *model.unwritable(held_back).tolist()}
        allowed = set(range(len(vocabulary))) - banned
        if generator.random() < 0.3:
            allowed = (allowed & frequent) or allowed
        if not allowed:
            break
        ids.append(generator.choice(sorted(allowed)))
        if vocabulary.spellings:
            held_back = unfinished_character(held_back + vocabulary.spellings[ids[-1]])
    return ids


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_text_gets_the_same_ids(name, program):
    model, rules = model_and_rules(name)
    generator = random.Random(0)
    fragments = ["1 ", "29\n", "0\r\n", " "] if model.vocabulary.holds_ids else FRAGMENTS
    texts = CASES[name].prompts + ["".join(generator.choices(fragments, k=12)) for _ in range(200)]
    for text, ids in zip(texts, program.encode(model.vocabulary, rules, texts), strict=True):
        assert ids == model.vocabulary.resolve(model.encode(text).ids).tolist(), repr(text)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_give_the_same_text(name, program):
    model, rules = model_and_rules(name)
    generator = random.Random(0)
    sequences = [writable_ids(model, generator, length=30) for _ in range(20)]
    expected = [list(map(model.vocabulary.decoder().push, ids)) for ids in sequences]
    assert program.decode(rules, sequences) == expected


def test_every_unfinished_character_has_its_continuations():
    _, rules = model_and_rules("bytes")
    code_points = [*range(0x80, 0xD800, 0x40), *range(0xE000, 0x110000, 0x1000)]
    for character in (chr(code + 0x3F).encode() for code in code_points):
        for length in range(1, len(character)):
            assert character[length] in rules["continuation_ids"][f"{character[0]},{length}"]


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.1, 0.5, 0.4]), (0.5, 1, [1 / 42, 25 / 42, 16 / 42]), (1, 0.6, [0, 5 / 9, 4 / 9])],
)
def test_sampling_follows_the_temperature_and_top_p(temperature, top_p, expected, program):
    ids = program.sample(np.log([0.1, 0.5, 0.4]), temperature, top_p, count=3000)
    assert np.bincount(ids) / 3000 == pytest.approx(expected, abs=0.025)
