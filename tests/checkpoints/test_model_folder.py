"""A model folder can be moved, copied and taken apart."""

import shutil
from pathlib import Path

import tensorflow as tf
import tiny
from support import copy_folder, run_here
from tiny_models import write_model

from transformer_xl.checkpoints import bundle
from transformer_xl.checkpoints.model_folder import ModelFolder


def test_a_folder_may_have_a_name_like_a_glob_pattern(tiny_run, tiny_corpus, tmp_path):
    folder = copy_folder(tiny_run.folder, tmp_path / "run [1] é*")
    assert "| loss" in run_here(*tiny.eval_flags(tiny_corpus, folder)).stderr


def test_a_copy_that_followed_the_links_has_no_extra_checkpoint(tiny_run, tmp_path):
    copy = ModelFolder(shutil.copytree(tiny_run.folder, tmp_path / "copy"))
    assert copy.checkpoints() == [copy.checkpoint(step) for step in (12, 8, 4)]


def test_a_copy_that_followed_the_links_gets_them_back(tiny_run, tmp_path):
    copy = ModelFolder(shutil.copytree(tiny_run.folder, tmp_path / "copy"))
    copy.point_at_newest()
    assert (copy.path / "model.ckpt.index").is_symlink()


def test_a_checkpoint_states_its_architecture_without_its_folder(tmp_path):
    folder = write_model(tmp_path / "m", pre_lnorm=True, activation="gelu")
    (tmp_path / "alone").mkdir()
    for file in folder.glob("model.ckpt-*"):
        shutil.copy(file, tmp_path / "alone")
    info = run_here("info", f"--model_dir={tmp_path}/alone").stdout
    assert "--pre_lnorm" in info and "--activation=gelu" in info


def test_another_programs_checkpoint_is_not_pruned(tiny_run, tmp_path):
    folder = ModelFolder(copy_folder(tiny_run.folder, tmp_path / "m"))
    prefix = str(folder.checkpoint(1))
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=["w"], shape_and_slices=[""], tensors=[2])
    folder.prune(1, 0, bundle.is_ours)
    assert folder.checkpoints() == [folder.checkpoint(12), folder.checkpoint(1)]


def test_a_checkpoint_that_cannot_be_deleted_yet_stays(tiny_run, tmp_path, monkeypatch):
    """Windows refuses to delete a file that another command is reading."""
    folder = ModelFolder(copy_folder(tiny_run.folder, tmp_path / "m"))
    unlink = Path.unlink

    def unlink_unless_open(path, **options):
        if path.name.startswith("model.ckpt-8."):
            raise PermissionError("The file is being used by another process")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_unless_open)
    folder.prune(1, 0, bundle.is_ours)
    assert folder.checkpoints() == [folder.checkpoint(12), folder.checkpoint(8)]


def test_setting_a_run_aside_moves_its_files_and_no_others(tiny_run, tmp_path):
    folder = copy_folder(tiny_run.folder, tmp_path / "m")
    own_names = {file.name for file in folder.iterdir()} - {".lock"}
    others = [
        "plugins/mine.py",
        "documents/1.jsonl",
        "model.ckpt.notes",
        "events.out.tfevents.1.pc",
    ]
    for name in others:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("Mine.")
    aside = ModelFolder(folder).set_run_aside()
    assert {file.name for file in aside.iterdir()} == own_names
    assert all((folder / name).exists() for name in others)
