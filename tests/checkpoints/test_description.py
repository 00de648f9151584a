"""model.json and history.json are read or refused, whatever has been done to them."""

import contextlib
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import read_description

from transformer_xl.checkpoints.description import ValidationScore
from transformer_xl.checkpoints.model_folder import ModelFolder
from transformer_xl.config.command_settings import RunSettings
from transformer_xl.config.resolve import resolve
from transformer_xl.exp_utils import Report
from transformer_xl.nn.weight_specs import count_parameters
from transformer_xl.system.errors import UserError
from transformer_xl.training.curves import Curves

EXTREMES = st.sampled_from(
    [-1, 0, 10**8, 10**400, 1e308, "", "\0", "\ud800", "~nobody", "a" * 5000]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | EXTREMES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def folder(tiny_run, tmp_path_factory):
    return shutil.copytree(tiny_run.folder, tmp_path_factory.mktemp("fuzz") / "m", symlinks=True)


@settings(max_examples=150)
@given(data=st.data())
def test_any_value_in_model_json_is_taken_or_refused(data, tiny_run, folder):
    fields = read_description(tiny_run.folder)
    fields["score"] = vars(ValidationScore(12, 3.0, 1.5, 100, True, "abc")).copy()
    fields["changed_at"] = {"train_steps": 8}
    parts = [fields, *(part for part in fields.values() if isinstance(part, dict))]
    parts.append(fields["corpus"]["settings"])
    part, key = data.draw(
        st.sampled_from([(part, key) for part in parts for key in (*part, "new")])
    )
    part[key] = data.draw(VALUES)
    if data.draw(st.integers(0, 9)) == 0:
        del part[key]
    (folder / "model.json").write_text(json.dumps(fields))
    with contextlib.suppress(UserError, OSError):  # `main` makes a message of each.
        assert count_parameters(ModelFolder(folder).description().model) > 0
        ModelFolder(folder).vocabulary()
        resolve(RunSettings, {"model_dir": folder})


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("model", "n_layer", 10**8),
        ("model", "n_layer", 1.0),
        ("model", "layer_norm_epsilon", "small"),
        ("context", "mem_len", 2**40),
        ("context", "same_length", "false"),
        ("training", "train_batch_size", "4"),
        ("training", "train_steps", None),
        ("score", "loss", "low"),
    ],
)
def test_a_wrong_field_is_named(part, key, value, tiny_run, folder):
    fields = read_description(tiny_run.folder) | {"score": {}}
    fields[part][key] = value
    (folder / "model.json").write_text(json.dumps(fields))
    with pytest.raises(UserError, match=f"model.json is damaged.*{key}"):
        ModelFolder(folder).description()


@pytest.mark.parametrize(
    "text",
    [
        'DLLL {"type": "METADATA"}\nDLLL {"step": 1}\nDLLL {"step": 2}\nDLLL {"step": 3}\n',
        '{"format_version": 2, "rows": [{"step": 1}, {"step": 2}, {"step": 3}]}',
        '{"format_version": 2, "rows": [\n{"step": 1},\n{"step": 2},\n{"ste',
    ],
    ids=["first release", "whole", "cut short"],
)
def test_a_resume_continues_the_history_as_valid_json(text, tmp_path):
    rest = '"timestamp": "1", "elapsedtime": "1", "data": {}, "step"'
    (tmp_path / "history.json").write_text(text.replace('"step"', rest))
    curves = Curves(ModelFolder(tmp_path), Report(tmp_path / "report"), {})
    curves.begin(2)
    curves.add(4, {"lr": 1})
    rows = json.loads((tmp_path / "history.json").read_text())["rows"]
    assert [row["step"] for row in rows] == [1, 2, 4]
