"""A run goes on from its folder, whatever happened to it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference_cases
import tensorflow as tf
import tiny
from running import soak
from support import MAIN, read_checkpoint, read_weights, report_rows, run_here, shared
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_models import write_model

from transformer_xl.checkpoints.model_folder import ModelFolder


@pytest.fixture
def folder(tiny_run, tmp_path):
    """A copy of the finished run."""
    return Path(shutil.copytree(tiny_run.folder, tmp_path / "model", symlinks=True))


@pytest.fixture
def train(tiny_corpus, folder):
    def run(status=0, **flags):
        command = tiny.train_flags(tiny_corpus, folder, **tiny.BUSY | flags)
        return run_here(*command, status=status).stderr

    return run


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def forget_step(folder, step):
    for file in folder.glob(f"model.ckpt-{step}.*"):
        file.unlink()


def test_resume_is_exact_and_its_curves_continue(train, folder, tiny_run):
    forget_step(folder, 12)
    assert "Resuming from" in train()
    np.testing.assert_equal(read_checkpoint(folder), read_checkpoint(tiny_run.folder))
    steps = [2, 4, 6, 8, 10, 12]
    assert [row["step"] for row in report_rows(Path(f"{folder}.json"))] == [*steps, []]
    curves = EventAccumulator(str(folder)).Reload()
    for tag in (
        "train_loss",
        "train_perplexity",
        "lr",
        "grad_norm",
        "loss_scale",
        "train_throughput",
    ):
        assert [event.step for event in curves.Scalars(tag)] == steps


@pytest.mark.slow
def test_float16_resumes_with_its_loss_scale(tiny_corpus, tmp_path):
    options = {"amp": True, "amp_dtype": "float16", "init_std": 1, "save_steps": 8}
    flags = tiny.train_flags(tiny_corpus, tmp_path / "m", **options)
    assert "Skipped" in run_here(*flags).stderr
    undisturbed = read_checkpoint(tmp_path / "m")
    assert 0 < undisturbed["run/skipped"] < 8
    assert undisturbed["run/loss_scale"] == 2 ** (14 - undisturbed["run/skipped"])
    forget_step(tmp_path / "m", 12)
    run_here(*flags)
    np.testing.assert_equal(read_checkpoint(tmp_path / "m"), undisturbed)


@pytest.mark.parametrize("damage", ["cut data", soak("cut index"), soak("flipped bit")])
@pytest.mark.slow
def test_a_damaged_newest_checkpoint_gives_way(damage, train, folder, tiny_run, tiny_corpus):
    [file] = folder.glob("model.ckpt-12.index" if damage == "cut index" else "model.ckpt-12.data*")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content if damage == "flipped bit" else content[:100])
    if damage == "cut data":
        assert (
            f"Evaluate {folder}/model.ckpt-8"
            in run_here(*tiny.eval_flags(tiny_corpus, folder)).stderr
        )
    assert train().count("model.ckpt-12 is damaged") == 1
    np.testing.assert_equal(read_checkpoint(folder), read_checkpoint(tiny_run.folder))
    assert (folder / f"damaged-{file.name}").exists()


def test_only_damaged_checkpoints_are_refused_and_kept(train, folder):
    for file in folder.glob("model.ckpt-*.index"):
        file.write_bytes(b"")
    before = files(folder)
    assert "is damaged" in train(status=1).splitlines()[-1]
    assert files(folder) == before


@pytest.mark.slow
def test_a_finished_run_says_so_and_can_be_extended_or_restarted(train, folder, tiny_run):
    before = files(folder)
    log = train()
    assert "is finished" in log and "--train_steps" in log and "--restart" in log
    assert files(folder) == before

    log = train(train_steps=14, batch_chunk=1, keep_checkpoints=2)
    assert "matching place in the data, batch 12" in log
    assert "--batch_chunk from 2 to 1" in log
    assert sorted(f.name for f in folder.glob("*-*.index")) == [
        "model.ckpt-12.index",
        "model.ckpt-14.index",
    ]
    assert tf.train.latest_checkpoint(str(folder)) == str(folder / "model.ckpt-14")
    assert read_checkpoint(folder / "model.ckpt")["global_step"] == 14

    train(restart=True)
    assert read_checkpoint(folder / "previous-1")["global_step"] == 14
    np.testing.assert_equal(read_checkpoint(folder), read_checkpoint(tiny_run.folder))


@pytest.mark.slow
def test_a_checkpoint_of_the_original_resumes_with_its_step_and_moments(tmp_path):
    original = shared("reference/base_like")
    for file in (*original.glob("model.ckpt.*"), original / "checkpoint"):
        shutil.copyfile(file, tmp_path / file.name)
    before = read_checkpoint(original / "model.ckpt")
    step = int(before["global_step"])
    run_here(
        *reference_cases.model_flags("base_like")[1:],
        *f"--train_steps={step + 1} --train_batch_size=8 --tgt_len=16 --mem_len=16".split(),
        *(f"--model_dir={tmp_path}", f"--raport_file={tmp_path}/r.json", "--clip=1e-9"),
        "--keep_checkpoints=1",
    )
    after = read_checkpoint(tmp_path / "model.ckpt")
    assert after["global_step"] == step + 1
    for name in read_weights(tmp_path):  # So little gradient leaves only the moments' decay.
        np.testing.assert_allclose(after[f"{name}/LAMB"], 0.9 * before[f"{name}/LAMB"], 1e-5, 1e-9)
        np.testing.assert_allclose(
            after[f"{name}/LAMB_1"], 0.999 * before[f"{name}/LAMB_1"], 1e-5, 1e-20
        )
    assert not list(tmp_path.glob(f"model.ckpt-{step}.*"))
    np.testing.assert_equal(read_checkpoint(tmp_path / "initial.ckpt"), before)


def test_a_folder_can_be_moved_to_any_name(folder, tiny_corpus, tmp_path):
    moved = folder.rename(tmp_path / "run [1] é*")
    assert "| loss" in run_here(*tiny.eval_flags(tiny_corpus, moved)).stderr


def test_a_copy_that_followed_the_links_has_no_extra_checkpoint(folder, tmp_path):
    copy = ModelFolder(shutil.copytree(folder, tmp_path / "copy"))
    assert copy.checkpoints() == [copy.checkpoint(step) for step in (12, 8, 4)]
    copy.publish()
    assert (copy.path / "model.ckpt.index").is_symlink()


@pytest.mark.slow
def test_weights_that_the_last_update_ruined_are_not_saved(train, folder, tiny_run):
    assert "diverged" in train(status=1, train_steps=13, learning_rate=1000, keep_checkpoints=1)
    np.testing.assert_equal(read_checkpoint(folder), read_checkpoint(tiny_run.folder))


def test_a_checkpoint_is_understood_without_its_folder(tmp_path):
    folder = write_model(tmp_path / "m", pre_lnorm=True, activation="gelu")
    (tmp_path / "alone").mkdir()
    for file in folder.glob("model.ckpt-*"):
        shutil.copy(file, tmp_path / "alone")
    info = run_here("info", f"--model_dir={tmp_path}/alone").stdout
    assert "--pre_lnorm" in info and "--activation=gelu" in info


def test_contradictions_are_named(train, folder, tmp_path):
    before = files(folder)
    assert "--n_layer=1, not 3" in train(status=1, n_layer=3, train_steps=20)
    assert "--cutoffs=" in train(status=1, cutoffs="5,25", train_steps=20)
    assert files(folder) == before
    for file in folder.glob("vocabulary.*"):  # So each text gets its own words.
        file.unlink()
    larger = tiny.write_corpus(tmp_path / "larger", words=90)
    assert "has a vocabulary of 42" in run_here(*tiny.eval_flags(larger, folder), status=1).stderr
    renamed = tiny.eval_flags(tiny.write_corpus(tmp_path / "renamed", prefix="x"), folder)
    assert "another vocabulary, of 42" in run_here(*renamed, status=1).stderr


def test_newer_formats_are_refused(train, folder):
    tf.raw_ops.SaveV2(
        prefix=str(folder / "model.ckpt-16"),
        tensor_names=["run/format_version"],
        shape_and_slices=[""],
        tensors=[3],
    )
    assert "format version 3" in train(status=1, train_steps=20)
    description = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(description | {"format_version": 4}))
    before = files(folder)
    assert "format version 4" in train(status=1, train_steps=20)
    assert files(folder) == before


def test_two_runs_cannot_share_a_folder(train, folder):
    with ModelFolder(folder).locked():
        assert "Another run is writing" in train(status=1, train_steps=20)


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (
            'head -c 10M /dev/zero >"$1/filler" 2>/dev/null; truncate -s -24K "$1/filler"',
            "No space",
        ),
        ('mount -o remount,ro "$1"', "Read-only"),
    ],
    ids=["full", "read-only"],
)
@pytest.mark.slow
def test_a_bad_disk_loses_nothing(trouble, message, folder, tiny_corpus, tiny_run, tmp_path):
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    disk, after = tmp_path / "disk", tmp_path / "after"
    disk.mkdir()
    script = f"""mount -t tmpfs -o size=2M tmpfs "$1" && cp -a "$2/." "$1" || exit 99
        {trouble}
        "${{@:4}}"; status=$?; cp -a "$1" "$3"; exit $status"""
    train = [
        sys.executable,
        MAIN,
        *tiny.train_flags(tiny_corpus, disk, **tiny.BUSY, train_steps=16, memory_check=False),
    ]
    command = [*unshare, "bash", "-c", script, "-", disk, folder, after, *train]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert message in result.stderr.splitlines()[-1]
    np.testing.assert_equal(read_checkpoint(after), read_checkpoint(tiny_run.folder))
