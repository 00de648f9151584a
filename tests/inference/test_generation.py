"""Generation on TensorFlow's backend, against the same model without a KV cache."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support import MAIN, run_here
from tiny_models import CONTEXT, UncachedModel, json_lines, write_model

import transformer_xl
from transformer_xl.config.model_options import ContextConfig
from transformer_xl.vocabulary import Vocabulary

# Each token but the last is one character, so a text shows its ids.
LETTERS = Vocabulary([*"\n abcdefghijklmnopqrstuvwxyz", "<unk>"], "char")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), LETTERS)


@pytest.fixture(scope="module")
def model(folder):
    return transformer_xl.load(folder)


@pytest.fixture(scope="module")
def uncached(folder):
    return UncachedModel(folder, CONTEXT.mem_len)


def random_text(length):
    return "".join(np.random.default_rng(0).choice(LETTERS.tokens[:-1], length))


def tokens_that_repeat_an_ngram(ids, n):
    ngrams = [ids[start : start + n] for start in range(len(ids) - n + 1)]
    return [ngram[-1] for ngram in ngrams if ngram[:-1] == ids[len(ids) - n + 1 :]]


def greedy_by_recomputing(uncached, prompt, count, no_repeat_ngram=0):
    """Runs the model on the whole text for each token, without a KV cache."""
    ids = LETTERS.lookup(f"\n{prompt}").tolist()
    for _ in range(count):
        _, distributions = uncached(ids)
        log_probs = distributions[-1]
        log_probs[LETTERS.unk_id] = -np.inf
        if no_repeat_ngram:
            log_probs[tokens_that_repeat_an_ngram(ids[1:], no_repeat_ngram)] = -np.inf
        ids.append(int(log_probs.argmax()))
    return "".join(LETTERS.tokens[id] for id in ids[-count:])


@pytest.mark.parametrize("length", [0, 3, 32, 40])  # The memory holds 12.
def test_greedy_with_the_kv_cache_equals_recomputing_everything(model, uncached, length):
    found = model.generate(random_text(length), max_tokens=20, temperature=0)
    assert found == greedy_by_recomputing(uncached, random_text(length), 20)


@pytest.mark.parametrize("ngram", [1, 2, 3])
def test_no_repeat_ngram_bans_only_what_would_repeat_one(model, uncached, ngram):
    prompt = greedy_by_recomputing(uncached, "", 4)
    found = model.generate(prompt, max_tokens=20, temperature=0, no_repeat_ngram=ngram)
    assert found == greedy_by_recomputing(uncached, prompt, 20, ngram)
    assert found != greedy_by_recomputing(uncached, prompt, 20)


@pytest.mark.parametrize("length", [0, 35, 59])
def test_next_tokens_are_the_whole_distribution_in_order(model, uncached, length):
    prompt = random_text(length)
    expected = uncached(LETTERS.lookup(f"\n{prompt}"))[1][-1]
    tokens, log_probs = zip(*model.next_tokens(prompt, k=None), strict=True)
    assert tokens == tuple(LETTERS.tokens[id] for id in np.argsort(-expected))
    np.testing.assert_allclose(log_probs, np.sort(expected)[::-1], atol=1e-4)
    assert [token for token, _ in model.next_tokens(prompt, 3)] == list(tokens[:3])


LONG_PROMPT = random_text(300)  # One row reads it, and all others get a copy of its KV cache.


@pytest.fixture(scope="module")
def batched_samples(folder):
    flags = [f"--prompt={LONG_PROMPT}", "--samples=1500", "--max_tokens=4", "--temperature=1.5"]
    result = run_here("generate", f"--model_dir={folder}", *flags, "--seed=0", "--json")
    return [row["text"] for row in json_lines(result.stdout)]


def test_the_first_sample_of_a_batch_is_the_one_that_is_drawn_alone(model, batched_samples):
    assert batched_samples[0] == model.generate(LONG_PROMPT, max_tokens=4, temperature=1.5, seed=0)


def test_the_samples_of_a_batch_follow_the_models_distribution(uncached, batched_samples):
    _, distributions = uncached(LETTERS.lookup(LONG_PROMPT[-40:]))  # Two layers see back 24 tokens.
    weights = np.exp(distributions[-1] / 1.5)
    weights[LETTERS.unk_id] = 0
    expected = len(batched_samples) * weights / weights.sum()
    first_tokens = LETTERS.lookup("".join(text[0] for text in batched_samples))
    seen = np.bincount(first_tokens, minlength=len(LETTERS))
    np.testing.assert_array_less(abs(seen - expected), 4 * np.sqrt(expected) + 1)


@pytest.mark.slow
def test_a_model_without_memory_still_sees_its_prompt(tmp_path):
    folder = write_model(tmp_path, LETTERS, ContextConfig(tgt_len=8, mem_len=0), n_layer=1)
    [(token, log_prob)] = transformer_xl.load(folder, hide_empty=True).next_tokens("the cat", 1)
    expected = UncachedModel(folder, 0)(LETTERS.lookup("\nthe cat"))[1][-1]
    assert token == LETTERS.tokens[expected.argmax()]
    assert log_prob == pytest.approx(expected.max(), abs=1e-4)


@pytest.mark.slow
def test_two_streams_that_are_read_in_turns_keep_their_own_kv_caches(model):
    options = {"max_tokens": 15, "seed": 1}
    expected = [model.generate(prompt, **options) for prompt in ("a dog", "the cat sat")]
    turns = zip(*(model.stream(p, **options) for p in ("a dog", "the cat sat")), strict=True)
    assert list(map("".join, zip(*turns, strict=True))) == expected


def test_a_reader_goes_on_as_if_it_were_given_the_whole_text(model):
    options = {"max_tokens": 9, "seed": 2}
    text = "the cat sat on a mat " * 3
    reader = model.reader(text)
    for added in ("\na dog", " in a shop"):
        expected = model.generate(text, **options)
        assert reader.generate(**options) == expected
        reader.read(added)
        text += expected + added
    text += next(reader.stream(**options))  # Only what was taken is added.
    assert dict(reader.next_tokens(5)) == pytest.approx(dict(model.next_tokens(text, 5)), abs=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        "--temperature=-1",
        "--temperature=nan",
        "--top_p=0",
        "--top_k=-1",
        "--max_tokens=0",
        "--seed=-1",
        "--prompt=a --interactive",
        "--stop=",
        "--no_repeat_ngram=1000000",
        "--remember",
        "--encoding=latin-1",
        "--mem_len=16000000 --tgt_len=1000000",
    ],
)
def test_bad_flags_are_named(folder, flags):
    result = run_here("generate", f"--model_dir={folder}", *flags.split(), status=1)
    assert flags.split("=")[0] in result.stderr
    assert not result.stdout


@pytest.mark.slow
def test_an_endless_sample_streams_and_ends_with_its_pipe(folder):
    command = [sys.executable, MAIN, "generate", f"--model_dir={folder}", f"--max_tokens={10**9}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert len(process.stdout.read(40)) == 40
        process.stdout.close()
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 0 and re.fullmatch(b"Device: .*\n", errors)
