"""`share` and both exports publish the same metadata, and nothing that the user typed."""

import csv
import dataclasses
import json
import shutil
import types

import numpy as np
import pytest
import tiny
from support import run_here

from transformer_xl.checkpoints.model_folder import ModelFolder

SECRET = "smith"
# Each command, and where its folder has model.json.
COMMANDS = {
    "share": (["share", "--output"], "."),
    "onnx": (["export", "--format=onnx", "--export_dir"], "."),
    "saved_model": (["export", "--export_dir"], "assets"),
}


def publish(name, model, folder):
    """Runs one of the commands, and returns the content of its model.json."""
    command, metadata_folder = COMMANDS[name]
    run_here(*command, folder, f"--model_dir={model}")
    return json.loads((folder / metadata_folder / "model.json").read_bytes())


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Trains with the secret in every path, file pattern and column, and publishes the model."""
    root = tmp_path_factory.mktemp("published")
    home = root / f"{SECRET}_home"
    (home / "corpus" / "patients").mkdir(parents=True)
    words = np.random.default_rng(0).integers(30, size=(600, 8))
    rows = [[number // 2, " ".join(f"w{word}" for word in row)] for number, row in enumerate(words)]
    for name, part in {"older": rows[:500], "newer": rows[500:]}.items():
        path = home / "corpus" / "patients" / f"{SECRET}_{name}.csv"
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([[f"visit_of_{SECRET}", f"notes_on_{SECRET}"], *part])
    flags = {
        "files": f"patients/{SECRET}_*.csv",
        "valid_files": f"patients/{SECRET}_newer.csv",
        "text_field": f"notes_on_{SECRET}",
        "group_by": f"visit_of_{SECRET}",
    }
    flags |= {"tokenizer": "word", "train_steps": 2, "eval_interval": 2, "eval_batch_size": 2}
    run_here(*tiny.train_flags(home / "corpus", home / "model", **flags))

    metadata = {name: publish(name, home / "model", root / name) for name in COMMANDS}
    return types.SimpleNamespace(root=root, model=home / "model", metadata=metadata)


@pytest.mark.parametrize("name", COMMANDS)
def test_nothing_that_the_user_typed_is_published(name, published):
    assert SECRET in (published.model / "model.json").read_text("utf-8")
    files = [file for file in (published.root / name).rglob("*") if file.is_file()]
    for private in (SECRET, "patients", published.root.name):
        assert [file.name for file in files if private.encode() in file.read_bytes()] == []


def test_all_three_publish_the_same_metadata(published):
    assert published.metadata["share"] == published.metadata["onnx"]
    assert published.metadata["share"] == published.metadata["saved_model"]


def test_the_fitted_values_of_the_cache_are_published(published):
    assert published.metadata["onnx"]["fitted"].keys() == {
        "cache_theta",
        "cache_lambda",
        "passages",
    }


def test_the_hyperparameters_are_published(published):
    training = published.metadata["share"]["training"]
    assert (training["optimizer"], training["train_steps"], training["tgt_len"]) == ("lamb", 2, 8)


def test_the_readmes_have_the_same_score(published):
    scores = set()
    for name in ("share", "onnx"):
        paragraphs = (published.root / name / "README.md").read_text("utf-8").split("\n\n")
        [score] = [paragraph for paragraph in paragraphs if paragraph.startswith("After 2 steps")]
        scores.add(score)
    assert len(scores) == 1


@pytest.mark.parametrize("name", ["share", "onnx"])
def test_info_shows_the_published_score(name, published):
    def valid_loss(folder):
        return json.loads(run_here("info", folder, "--json").stdout)["valid_loss"]

    assert valid_loss(published.root / name) == valid_loss(published.model)


def test_without_the_corpus_the_fitted_values_are_kept(published, tmp_path):
    again = publish("share", published.root / "share", tmp_path / "again")
    assert again == published.metadata["share"]


def test_a_field_that_is_not_on_the_list_is_not_published(published, tmp_path):
    folder = ModelFolder(shutil.copytree(published.root / "share", tmp_path / "model"))
    description = folder.description()
    record = description.corpus["settings"] | {"added_later": SECRET}
    corpus = description.corpus | {"settings": record, "also_added_later": SECRET}
    folder.describe(dataclasses.replace(description, corpus=corpus))
    assert SECRET not in json.dumps(publish("share", folder.path, tmp_path / "shared"))
