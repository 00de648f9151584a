"""A model that was trained on token ids takes and returns ids."""

import math

import numpy as np
import pytest
from toy_backend import model_that_writes, toy
from toy_models import MODELS, tokens_of

from transformer_xl import UserError
from transformer_xl.vocabulary import DOCUMENT_END, Vocabulary

NUMBERS = [str(id) for id in range(120)]
IDS = Vocabulary(NUMBERS, style="ids", lines_are_documents=True).with_document_end()
END = IDS.document_end_id


@pytest.fixture
def model():
    return toy(IDS)[0]


def test_a_sequence_is_scored_as_a_document():
    model, backend = toy(IDS)
    ids = [END, 5, 36, 119, END]
    score = model.score([5, 36, 119])
    assert tokens_of(score) == [5, 36, 119, DOCUMENT_END]
    assert score.log_prob == pytest.approx(backend.table[ids[:-1], ids[1:]].sum())


@pytest.mark.parametrize("ids", [(5, 6, 7), range(5, 8), np.int16([5, 6, 7]), "5 6\n7"])
def test_any_sequence_of_ids_is_one_text(model, ids):
    assert model.score(ids) == model.score([5, 6, 7])


@pytest.mark.parametrize("texts", [[[5, 6], [7, 8]], np.array([[5, 6], [7, 8]])])
def test_several_sequences_give_several_scores(model, texts):
    assert model.score(texts) == [model.score([5, 6]), model.score([7, 8])]


def test_the_digits_of_a_context_and_a_text_do_not_join():
    model, backend = toy(IDS)
    score = model.score([1], context=[1], end_of_line=False)
    assert score.per_token == ((1, pytest.approx(backend.table[1, 1])),)


def test_an_empty_context_is_no_context(model):
    assert model.score([5], context=[]) == model.score([5])


def test_ids_have_no_bits_per_byte(model):
    assert math.isnan(model.score([5, 6]).bits_per_byte)
    assert model.evaluate([5, 6]).bits_per_byte is None


def test_evaluate_agrees_with_score(model):
    documents = [[5, 6, 7], list(range(100))]
    result = model.evaluate(documents)
    assert result.tokens == 105
    log_prob = sum(score.log_prob for score in model.score(documents))
    assert result.loss == pytest.approx(-log_prob / 105)


def test_hidden_states_have_a_row_for_each_scored_token(model):
    assert model.hidden_states([5, 36])[:, 0].tolist() == [5, 36, END]  # The toy's state is its id.


def test_next_tokens_are_ids():
    model, backend = toy(IDS)
    expected = dict(zip([*range(120), DOCUMENT_END], backend.table[36], strict=True))
    assert dict(model.next_tokens([5, 36], k=None)) == pytest.approx(expected)


@pytest.mark.parametrize("prompt", [[], [5], ""])
def test_generate_returns_ids(prompt):
    model, tokens = model_that_writes(IDS, "7 112 12")
    assert model.generate(prompt, max_tokens=tokens) == [7, 112, 12]


@pytest.mark.parametrize(
    ("stop", "ids"),
    [
        (12, [7, 112, 1, 2]),
        (7, []),
        (11, [7, 112, 1, 2, 12, 3]),
        ([3, 2], [7, 112, 1]),
        ([[2, 12]], [7, 112, 1]),
        ([[112, 2], [3, 4]], [7, 112, 1, 2, 12, 3]),
    ],
)
def test_a_stop_matches_whole_ids(stop, ids):
    model, tokens = model_that_writes(IDS, "7 112 1 2 12 3")
    assert list(model.stream(max_tokens=tokens, stop=stop)) == ids


def test_the_commands_stop_matches_whole_ids(command):
    model, _ = model_that_writes(IDS, "7 112 12")
    assert command(model, "generate", "--stop=12").stdout == "7 112\n"


def test_a_reader_adds_the_ids_that_it_reads_and_generates(model):
    reader = model.reader([1])
    reader.read([1])
    generated = reader.generate(max_tokens=5, seed=0)
    reader.read([2])
    assert len(generated) == 5
    assert reader._text_so_far().text_ids.tolist() == [1, 1, *generated, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ([5, 120], "'120', which is not one of the model's token ids"),
        ([5, -1], "-1 among its token ids"),
        ([5, 1.5], "1.5 among its token ids"),
        ("the cat", "'the', which is not one of the model's token ids"),
        (5, "text must be a list of token ids"),
    ],
)
def test_anything_but_the_models_ids_is_refused(model, text, message):
    with pytest.raises(UserError, match=message):
        model.score(text)


@pytest.mark.parametrize("text", [[5, 6, 120], "5 6 cat"])
def test_evaluate_refuses_an_id_that_the_model_lacks(model, text):
    with pytest.raises(UserError, match="token ids"):
        model.evaluate(text)


def test_a_model_of_text_refuses_to_score_ids():
    with pytest.raises(UserError, match=r"text\[0\] must be a string"):
        MODELS["bpe"].score([5, 6])
