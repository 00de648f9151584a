"""A command touches only what is its own, and a refused one touches nothing."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tiny
from support import as_flags, error_of

USERS_FILES = {
    "model.json": '{"model": {"layers": 3}}',
    "history.json": '{"loss": [1, 2]}',
    "vocabulary.txt": "my\nwords\n",
    "vocabulary.json": '{"my": 0}',
    "tokenizer.json": "{}",
    "checkpoint": "level 3",
}


@pytest.fixture
def home(tiny_run, tmp_path, monkeypatch):
    """The working folder: a book, a model, and other files of the user's."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_run.folder, "m", symlinks=True)
    shutil.copy(tiny.write_corpus(tmp_path / "text", lines=400) / "train.txt", "book.txt")
    Path("alias.txt").symlink_to("book.txt")
    Path("notes.txt").write_text("Mine.")
    np.save("weights.npy", np.float32([[-1, 2]]))
    return tmp_path


def contents(folder):
    """Returns all files and folders but the prepared ids, which a refused run may leave."""
    paths = (path for path in folder.rglob("*") if "prepared" not in str(path.relative_to(folder)))
    return {path: path.is_file() and path.read_bytes() for path in paths}


def refusal(home, *arguments):
    """Runs a command that must be refused without changing a file, and returns its message."""
    before = contents(home)
    message = error_of(*arguments)
    assert contents(home) == before
    return message


@pytest.mark.parametrize("name", USERS_FILES)
def test_a_model_replaces_no_file_of_the_users(name, home):
    Path(name).write_text(USERS_FILES[name])
    flags = tiny.train_flags("book.txt", ".", raport_file="report", tokenizer="bpe", max_vocab=300)
    assert name in refusal(home, *flags)
    assert name in refusal(home, *flags, "--restart")


def test_a_new_model_is_not_written_into_a_folder_of_the_users(home):
    assert "already exists" in refusal(home, "average", "--model_dir=m", "--output=.")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model_dir": "text", "data_dir": "text/"}, "the corpus's own folder"),
        ({"model_dir": "notes.txt"}, "notes.txt"),
        ({"raport_file": "book.txt"}, "is an input"),
        ({"raport_file": "alias.txt"}, "is an input"),
        ({"raport_file": "text/train.txt", "data_dir": "text"}, "no earlier report"),
        ({"raport_file": "notes.txt"}, "no earlier report"),
        ({"raport_file": "notes.txt/report"}, "cannot be written"),
        ({"raport_file": "new"}, "is a folder"),
        ({"raport_file": "new/model.json"}, "is a file of the model"),
        ({"model_dir": "m", "restart": True, "warm_start_path": "m"}, "would set aside"),
        (
            {"model_dir": "m", "restart": True, "warm_start_path": "m/model.ckpt-4"},
            "would set aside",
        ),
        ({"model_dir": "m", "restart": True, "vocabulary": "m"}, "would set aside"),
        ({"model_dir": "m", "restart": True, "train_batch_size": 4096}, "too short"),
        ({"model_dir": "m", "n_layer": 2}, "--n_layer=1, not 2"),
        ({"model_dir": "m", "tokenizer": "char"}, "fixes the tokens"),
        ({"train_steps": 10**12, "save_steps": 1, "keep_checkpoints": 10**12}, "No space"),
        ({"train_batch_size": 2**17, "batch_chunk": 1, "mem_len": 2**20}, "needs about"),
    ],
)
def test_a_refused_run_changes_nothing(flags, message, home):
    assert message in refusal(home, *tiny.train_flags("book.txt", "new"), *as_flags(**flags))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--token_losses=m/model.ckpt.index", "is a file of the model"),
        ("--token_losses=weights.npy", "exists already"),
        ("--token_losses=notes.txt", "exists already"),
        ("--token_losses=m-eval.json", "is also --raport_file"),
        ("--raport_file=m/history.json", "is a file of the model"),
        ("--raport_file=book.txt", "is an input"),
        ("--mem_len=16000000 --tgt_len=100000", "needs about"),
    ],
)
def test_a_refused_evaluation_changes_nothing(flag, message, home):
    assert message in refusal(home, *tiny.eval_flags("book.txt", "m"), *flag.split())


def test_another_programs_checkpoint_is_not_set_aside(home):
    prefix = "other/model.ckpt-1"
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=["w"], shape_and_slices=[""], tensors=[2])
    flags = tiny.train_flags("book.txt", "other", restart=True)
    assert "does not hold a Transformer-XL" in refusal(home, *flags)
