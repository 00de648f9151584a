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


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (3, {}, "must be a path"),
        ("no such text", {}, "does not exist"),
        ("a" * 5000, {}, "too long"),
        ("a\0b", {}, "a name that a file can have"),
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
