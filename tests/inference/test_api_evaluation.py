"""`Model.evaluate` and `Model.history`."""

import dataclasses
import json
import math
import shutil

import numpy as np
import pytest
from support import as_flags, report_rows, run_here
from tiny_models import json_lines
from toy_backend import toy
from toy_models import BYTES, LETTERS, POEMS, corpus_ids

import transformer_xl
from transformer_xl import UserError
from transformer_xl.inference.kv_cache import KVCache
from transformer_xl.inference.training_history import training_curves

TEXT = "w3 w9 w1 w20 w5 w31\n" * 12


@pytest.fixture(scope="module")
def model(tiny_run):
    return transformer_xl.load(tiny_run.folder)


@pytest.fixture
def printed_by_eval(tiny_run, tmp_path):
    def printed_by_eval(**flags):
        flags |= {"model_dir": tiny_run.folder, "raport_file": tmp_path / "report"}
        [printed] = json_lines(run_here("eval", "--json", *as_flags(**flags)).stdout)
        return printed

    return printed_by_eval


@pytest.fixture
def copied_run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run.folder, tmp_path / "copy", symlinks=True)


def test_by_default_evaluate_gives_what_eval_prints(model, printed_by_eval):
    assert dataclasses.asdict(model.evaluate()) == printed_by_eval()


def test_with_options_evaluate_gives_what_eval_prints(model, printed_by_eval):
    options = {"mem_len": 20, "tgt_len": 5, "same_length": True, "clamp_len": 9, "cache": True}
    result = model.evaluate(split="test", batch_size=1, **options)
    expected = printed_by_eval(eval_split="test", eval_batch_size=1, **options)
    assert dataclasses.asdict(result) == expected


def test_a_string_and_a_path_give_what_eval_prints_for_the_file(model, printed_by_eval, tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.encode())
    expected = printed_by_eval(input=path)
    assert dataclasses.asdict(model.evaluate(TEXT)) == expected
    assert dataclasses.asdict(model.evaluate(path)) == expected


def test_the_context_of_one_call_does_not_last(model):
    before = model.evaluate(TEXT)
    assert model.evaluate(TEXT, mem_len=0) != before
    assert model.evaluate(TEXT) == before


def test_a_text_is_scored_token_by_token():
    model, backend = toy(LETTERS)
    ids = LETTERS.lookup("\nthe cat\nsat\n")
    loss = -backend.table[ids[:-1], ids[1:]].mean()
    expected = (loss, math.exp(loss), loss / math.log(2), 12)
    assert dataclasses.astuple(model.evaluate("the cat\nsat\n")) == pytest.approx(expected)


def test_documents_are_evaluated_as_training_reads_them():
    model, backend = toy(POEMS)
    ids = corpus_ids(POEMS, ["ab\ncd\n", "ef\n"])
    result = model.evaluate(iter(["ab\ncd", "ef"]))
    assert result.tokens == len(ids) - 1
    assert result.loss == pytest.approx(-backend.table[ids[:-1], ids[1:]].mean())


def test_the_documents_may_come_from_the_model_itself():
    model, _ = toy(LETTERS)
    samples = (model.generate("a", max_tokens=30, seed=seed) for seed in range(3))
    assert model.evaluate(samples).tokens >= 90


def test_a_string_that_looks_like_a_table_is_evaluated_as_text():
    model, _ = toy(BYTES)
    text = '{"text": "a"}\n{"text": "b"}\n'
    assert model.evaluate(text).tokens == len(text)


def test_a_second_call_with_the_same_shapes_makes_no_new_runner():
    model, backend = toy(LETTERS)
    for text in ("the cat\n", "a dog sat on the mat\n"):
        model.evaluate(text, mem_len=30)
    assert len(backend.runner_configs) == 1


def test_a_second_call_with_the_same_shapes_traces_nothing(model, monkeypatch):
    model.evaluate(TEXT, mem_len=7)
    traced = []
    run_layers = KVCache.__call__
    monkeypatch.setattr(KVCache, "__call__", lambda *args: traced.append(1) or run_layers(*args))
    model.evaluate(TEXT * 3, mem_len=7)
    assert not traced
    model.evaluate(TEXT, mem_len=6)
    assert traced


def test_a_text_is_evaluated_even_if_the_model_folder_is_gone(copied_run):
    model = transformer_xl.load(copied_run)
    shutil.rmtree(copied_run)
    assert model.evaluate(TEXT).tokens == 84


def test_a_split_is_found_after_the_working_folder_has_changed(model, tiny_run, monkeypatch):
    monkeypatch.chdir(tiny_run.folder.parent)
    by_relative_path = transformer_xl.load(tiny_run.folder.name)
    monkeypatch.chdir(tiny_run.folder)
    assert by_relative_path.evaluate() == model.evaluate()


def test_a_split_is_refused_once_the_folder_holds_a_run_on_another_corpus(copied_run, tiny_corpus):
    model = transformer_xl.load(copied_run)
    other = shutil.copytree(tiny_corpus, copied_run.parent / "other_corpus")
    description = json.loads((copied_run / "model.json").read_bytes())
    description["places"]["data_dir"] = [str(other)]
    (copied_run / "model.json").write_text(json.dumps(description))
    with pytest.raises(UserError, match="Load the model again"):
        model.evaluate()


def test_a_string_that_names_a_file_is_refused(model, tiny_corpus):
    with pytest.raises(UserError, match=r"give pathlib\.Path"):
        model.evaluate(str(tiny_corpus / "test.txt"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": TEXT, "split": "test"}, "Give one of them"),
        ({"text": 3}, "text must be"),
        ({"text": "none of these words"}, "knows only . of the . tokens of the text"),
        ({"split": "dev"}, "split must be one of train, valid, test"),
        ({"mem_len": -1}, "mem_len must be at least 0"),
        ({"mem_len": 2**24, "tgt_len": 2**20}, "This evaluation needs about"),
        ({"cache": "yes"}, "cache must be true or false"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
    ],
)
def test_a_wrong_argument_is_named(model, arguments, message):
    with pytest.raises(UserError, match=message):
        model.evaluate(**arguments)


def test_a_path_that_does_not_exist_is_named(model, tmp_path):
    with pytest.raises(UserError, match=r"missing\.txt does not exist"):
        model.evaluate(tmp_path / "missing.txt")


# The history.


def test_the_training_curve_is_that_of_the_report(model, tiny_run):
    rows = [row for row in report_rows(tiny_run.folder.with_suffix(".json")) if row["step"]]
    curve = model.history["train"]
    assert curve["step"] == [row["step"] for row in rows] != []
    assert curve["loss"] == [row["data"]["train_loss"] for row in rows]
    assert curve["lr"] == [row["data"]["lr"] for row in rows]


def test_a_run_without_validation_has_an_empty_valid_curve(model):
    assert model.history["valid"] == {"step": [], "loss": [], "perplexity": []}


def test_the_history_stays_as_it_was_when_the_model_was_loaded(model, copied_run):
    loaded = transformer_xl.load(copied_run)
    (copied_run / "history.json").unlink()
    assert loaded.history == model.history


def test_a_curve_has_nan_for_a_missing_figure():
    rows = [
        {"step": 2, "data": {"valid_loss": None, "valid_perplexity": None}},
        {"step": 3, "data": {"train_loss": 5.0}},
        {"step": 4, "data": {"valid_loss": 1.0, "valid_perplexity": 2.7, "valid_bits_per_byte": 2}},
    ]
    expected = {"loss": [np.nan, 1], "perplexity": [np.nan, 2.7], "bits_per_byte": [np.nan, 2]}
    np.testing.assert_equal(training_curves(rows)["valid"], {"step": [2, 4], **expected})
