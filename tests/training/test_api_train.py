"""`transformer_xl.train`, as a notebook uses it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from support import read_checkpoint

import transformer_xl


@pytest.mark.slow
def test_it_trains_as_the_command_does_twice_and_off_the_main_thread(
    tiny_corpus, tiny_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    flags = tiny.ARCHITECTURE | tiny.RUN | tiny.BUSY | {"cutoffs": [10, 25], "amp": False}
    with ThreadPoolExecutor(1) as pool:
        model = pool.submit(transformer_xl.train, tiny_corpus, tmp_path / "m", **flags).result()
    np.testing.assert_equal(read_checkpoint(tmp_path / "m"), read_checkpoint(tiny_run.folder))
    longer = transformer_xl.train(None, "m", train_steps=16)
    assert read_checkpoint(tmp_path / "m")["global_step"] == 16
    assert longer.score("w1 w2").log_prob != model.score("w1 w2").log_prob


@pytest.mark.slow
def test_a_run_on_documents_resumes_and_evaluates_without_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    documents = (" ".join(f"w{n}" for n in random.integers(40, size=30)) for _ in range(200))
    transformer_xl.train(documents, "m", **tiny.ARCHITECTURE | tiny.RUN)
    resumed = transformer_xl.train(None, "m", train_steps=16)
    assert read_checkpoint(tmp_path / "m")["global_step"] == 16
    assert resumed.evaluate(split="test").tokens > 100


@pytest.mark.slow
def test_a_model_of_token_ids_learns_generates_and_evaluates_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    starts = np.random.default_rng(0).integers(20, size=(300, 1))
    counting_upwards = 100 + (starts + np.arange(40)) % 20
    flags = tiny.ARCHITECTURE | tiny.RUN | {"train_steps": 200, "optimizer": "adam", "dropout": 0}
    model = transformer_xl.train(counting_upwards, "m", **flags)
    assert model.generate([104, 105], max_tokens=3, temperature=0) == [106, 107, 108]
    assert model.evaluate().perplexity < 3


def test_a_mistyped_flag_is_refused_before_the_documents_are_read(tmp_path):
    documents = iter(["a text"])
    with pytest.raises(transformer_xl.UserError, match="Did you mean --n_layer"):
        transformer_xl.train(documents, tmp_path / "m", n_layers=2)
    assert next(documents) == "a text"


def test_documents_that_fail_half_way_leave_nothing(tmp_path):
    def documents():
        yield "a text"
        raise ConnectionError("The database has gone")

    with pytest.raises(transformer_xl.UserError, match=r"after 1 of them.*The database has gone"):
        transformer_xl.train(documents(), tmp_path / "m")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (3, {}, "Give a path, an iterable of strings"),
        ([], {}, "no documents"),
        (["a text", [1, 2]], {}, "of another kind"),
        ([[1, -2]], {}, "-2 among its token ids"),
        ("no such text", {}, "does not exist"),
        ("a" * 5000, {}, "too long"),
        ("a\0b", {}, "a valid path"),
        ("text", {"n_layers": 2}, "Did you mean --n_layer"),
        ("text", {"n_layer": 2.5}, "whole number"),
        ("text", {"amp": "perhaps"}, "amp"),
        ("text", {"dropout": 2}, "below 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_a_user_error(data, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(transformer_xl.UserError, match=message):
        transformer_xl.train(data, "m", **flags)
    assert not list(tmp_path.iterdir())
