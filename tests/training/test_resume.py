"""A run goes on from its model folder, whatever has happened to it."""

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
from support import (
    MAIN,
    copy_folder,
    delete_checkpoint,
    editing_description,
    error_of,
    read_checkpoint,
    read_description,
    read_weights,
    report_rows,
    run_here,
    shared,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from transformer_xl.checkpoints.model_folder import ModelFolder
from transformer_xl.compat.model_formats import CHECKPOINT_FORMAT, MODEL_FORMAT

LOGGED_STEPS = [2, 4, 6, 8, 10, 12]


@pytest.fixture
def folder(tiny_run, tmp_path):
    """A copy of the finished run."""
    return copy_folder(tiny_run.folder, tmp_path / "model")


@pytest.fixture
def train(tiny_corpus, folder):
    """Runs the tiny run's command on `folder`, with further flags, and returns its log."""

    def run(status=0, **flags):
        command = tiny.train_flags(tiny_corpus, folder, **tiny.BUSY | flags)
        return run_here(*command, status=status).stderr

    return run


def file_contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def assert_same_checkpoint(folder, other):
    np.testing.assert_equal(read_checkpoint(folder), read_checkpoint(other))


# An exact resume.


@pytest.fixture(scope="module")
def resumed(tiny_run, tiny_corpus, tmp_path_factory):
    """The tiny run, killed before its last save and then resumed."""
    folder = copy_folder(tiny_run.folder, tmp_path_factory.mktemp("resumed") / "model")
    delete_checkpoint(folder, 12)
    log = run_here(*tiny.train_flags(tiny_corpus, folder, **tiny.BUSY)).stderr
    assert f"Resuming from {folder}/model.ckpt-8" in log
    return folder


def test_a_resume_is_exact(resumed, tiny_run):
    assert_same_checkpoint(resumed, tiny_run.folder)


def test_the_report_has_each_step_once_after_a_resume(resumed):
    assert [row["step"] for row in report_rows(Path(f"{resumed}.json"))] == [*LOGGED_STEPS, []]


def test_tensorboard_has_each_step_once_after_a_resume(resumed):
    curves = EventAccumulator(str(resumed)).Reload()
    tags = ("train_loss", "train_perplexity", "lr", "grad_norm", "loss_scale", "train_throughput")
    for tag in tags:
        assert [event.step for event in curves.Scalars(tag)] == LOGGED_STEPS


def test_a_plain_resume_records_no_change(resumed):
    assert read_description(resumed)["changed_at"] == {}


@pytest.mark.slow
def test_float16_resumes_with_its_loss_scale(tiny_corpus, tmp_path):
    options = {"amp": True, "amp_dtype": "float16", "init_std": 1, "save_steps": 8}
    flags = tiny.train_flags(tiny_corpus, tmp_path / "m", **options)
    assert "Skipped" in run_here(*flags).stderr
    undisturbed = read_checkpoint(tmp_path / "m")
    assert 0 < undisturbed["run/skipped"] < 8
    assert undisturbed["run/loss_scale"] == 2 ** (14 - undisturbed["run/skipped"])
    delete_checkpoint(tmp_path / "m", 12)
    run_here(*flags)
    np.testing.assert_equal(read_checkpoint(tmp_path / "m"), undisturbed)


@pytest.mark.slow
def test_a_run_trains_and_resumes_without_symbolic_links(
    tiny_run, tiny_corpus, tmp_path, monkeypatch
):
    """Windows lets few users make them. A copy of the folder has files in their place."""

    def refuse(*arguments):
        raise OSError("A required privilege is not held by the client")

    folder = Path(shutil.copytree(tiny_run.folder, tmp_path / "model"))
    monkeypatch.setattr(Path, "symlink_to", refuse)
    run_here(*tiny.train_flags(tiny_corpus, folder, **tiny.BUSY, train_steps=14))
    assert read_checkpoint(folder)["global_step"] == 14
    assert not list(folder.glob("model.ckpt.*"))  # They would be those of step 12.
    log = run_here(
        *tiny.eval_flags(tiny_corpus, folder, eval_ckpt_path=folder / "model.ckpt")
    ).stderr
    assert f"Evaluate {folder}/model.ckpt-14" in log


# A finished run.


def test_a_finished_run_says_so_and_changes_nothing(train, folder):
    before = file_contents(folder)
    log = train()
    assert "is finished, at step 12. Raise --train_steps to extend it. Or give --restart" in log
    assert file_contents(folder) == before


@pytest.fixture(scope="module")
def extended(tiny_run, tiny_corpus, tmp_path_factory):
    """The tiny run, with two more steps in another batch layout. Returns its folder and its log."""
    folder = copy_folder(tiny_run.folder, tmp_path_factory.mktemp("extended") / "model")
    flags = tiny.BUSY | {"train_steps": 14, "batch_chunk": 1, "keep_checkpoints": 2}
    return folder, run_here(*tiny.train_flags(tiny_corpus, folder, **flags)).stderr


@pytest.mark.slow
def test_another_batch_layout_goes_on_after_the_same_number_of_tokens(extended):
    _, log = extended
    assert "after the same number of tokens, at micro-batch 12, with an empty memory" in log


@pytest.mark.slow
def test_a_resume_says_and_records_what_it_changes(extended):
    folder, log = extended
    assert "--batch_chunk from 2 to 1" in log
    assert read_description(folder)["changed_at"] == {"batch_chunk": 12, "train_steps": 12}


@pytest.mark.slow
def test_only_the_newest_checkpoints_are_kept(extended):
    folder, _ = extended
    assert {file.stem for file in folder.glob("*-*.index")} == {"model.ckpt-12", "model.ckpt-14"}


@pytest.mark.slow
def test_tensorflow_finds_the_newest_checkpoint_under_nvidias_names(extended):
    folder, _ = extended
    assert tf.train.latest_checkpoint(str(folder)) == str(folder / "model.ckpt-14")
    assert read_checkpoint(folder / "model.ckpt")["global_step"] == 14


@pytest.mark.slow
def test_a_restart_sets_the_old_run_aside_and_starts_afresh(
    extended, tiny_corpus, tiny_run, tmp_path
):
    folder = copy_folder(extended[0], tmp_path / "model")
    run_here(*tiny.train_flags(tiny_corpus, folder, **tiny.BUSY, restart=True))
    assert read_checkpoint(folder / "previous-1")["global_step"] == 14
    assert_same_checkpoint(folder, tiny_run.folder)


@pytest.mark.slow
def test_weights_that_the_last_step_ruined_are_not_saved(train, folder, tiny_run):
    assert "diverged" in train(status=1, train_steps=13, learning_rate=1000, keep_checkpoints=1)
    assert_same_checkpoint(folder, tiny_run.folder)


# Damage.


def damage(folder, kind):
    """Damages the newest checkpoint, and returns the name of the damaged file."""
    [file] = folder.glob("model.ckpt-12.index" if kind == "cut index" else "model.ckpt-12.data*")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content if kind == "flipped bit" else content[:100])
    return file.name


@pytest.mark.parametrize("kind", ["cut data", soak("cut index"), soak("flipped bit")])
@pytest.mark.slow
def test_a_resume_renames_a_damaged_checkpoint_and_uses_the_one_before(
    kind, train, folder, tiny_run
):
    name = damage(folder, kind)
    assert train().count("model.ckpt-12 is damaged") == 1
    assert_same_checkpoint(folder, tiny_run.folder)
    assert (folder / f"damaged-{name}").exists()


@pytest.mark.slow
def test_eval_passes_over_a_damaged_checkpoint(folder, tiny_corpus):
    damage(folder, "cut data")
    log = run_here(*tiny.eval_flags(tiny_corpus, folder)).stderr
    assert f"Evaluate {folder}/model.ckpt-8" in log


def test_a_folder_of_only_damaged_checkpoints_is_refused_and_kept(train, folder):
    for file in folder.glob("model.ckpt-*.index"):
        file.write_bytes(b"")
    before = file_contents(folder)
    assert "is damaged" in train(status=1).splitlines()[-1]
    assert file_contents(folder) == before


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
    disk = tmp_path / "disk"
    disk.mkdir()
    after = tmp_path / "after"
    # Puts the run on a small disk ($1), spoils that, trains, and copies the result to $3.
    script = f"""mount -t tmpfs -o size=2M tmpfs "$1" && cp -a "$2/." "$1" || exit 99
        {trouble}
        "${{@:4}}"; status=$?; cp -a "$1" "$3"; exit $status"""
    flags = tiny.train_flags(tiny_corpus, disk, **tiny.BUSY, train_steps=16, memory_check=False)
    command = [*unshare, "bash", "-c", script, "-", disk, folder, after]
    result = subprocess.run(
        [*command, sys.executable, MAIN, *flags], capture_output=True, text=True
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert message in result.stderr.splitlines()[-1]
    assert_same_checkpoint(after, tiny_run.folder)


# NVIDIA's checkpoints.


@pytest.fixture(scope="module")
def resumed_from_nvidia(tmp_path_factory):
    """One step from NVIDIA's checkpoint, with almost no gradient. Returns (folder, before)."""
    folder = tmp_path_factory.mktemp("nvidia")
    original = shared("reference/base_like")
    for file in (*original.glob("model.ckpt.*"), original / "checkpoint"):
        shutil.copyfile(file, folder / file.name)
    before = read_checkpoint(original / "model.ckpt")
    run_here(
        *reference_cases.model_flags("base_like")[1:],
        f"--train_steps={before['global_step'] + 1}",
        *("--train_batch_size=8", "--tgt_len=16", "--mem_len=16", "--clip=1e-9"),
        *(f"--model_dir={folder}", f"--raport_file={folder}/r.json", "--keep_checkpoints=1"),
    )
    return folder, before


@pytest.mark.slow
def test_nvidias_checkpoint_resumes_with_its_step_and_moments(resumed_from_nvidia):
    folder, before = resumed_from_nvidia
    after = read_checkpoint(folder / "model.ckpt")
    assert after["global_step"] == before["global_step"] + 1
    for name in read_weights(folder):  # Without a gradient, the moments only decay.
        m, v = (f"{name}/{slot}" for slot in ("LAMB", "LAMB_1"))
        np.testing.assert_allclose(after[m], 0.9 * before[m], rtol=1e-5, atol=1e-9)
        np.testing.assert_allclose(after[v], 0.999 * before[v], rtol=1e-5, atol=1e-20)


@pytest.mark.slow
def test_nvidias_checkpoint_outlives_the_pruning_under_another_name(resumed_from_nvidia):
    folder, before = resumed_from_nvidia
    assert not list(folder.glob(f"model.ckpt-{before['global_step']}.*"))
    np.testing.assert_equal(read_checkpoint(folder / "initial.ckpt"), before)


# Refusals.


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"n_layer": 3}, "--n_layer=1, not 3"), ({"cutoffs": "5,25"}, "--cutoffs=")],
)
def test_a_flag_that_contradicts_the_architecture_is_named(flags, message, train, folder):
    before = file_contents(folder)
    assert message in train(status=1, train_steps=20, **flags)
    assert file_contents(folder) == before


@pytest.mark.parametrize(
    ("corpus", "message"),
    [({"words": 90}, "has a vocabulary of 42"), ({"prefix": "x"}, "another vocabulary, of 42")],
    ids=["more words", "other words"],
)
def test_a_corpus_with_other_ids_is_refused(corpus, message, folder, tmp_path):
    for file in folder.glob("vocabulary.*"):  # Without the model's own, each text gets its own ids.
        file.unlink()
    other = tiny.write_corpus(tmp_path / "other", **corpus)
    assert message in error_of(*tiny.eval_flags(other, folder))


def test_a_checkpoint_of_a_newer_format_is_refused(train, folder):
    newer = CHECKPOINT_FORMAT.version + 1
    tf.raw_ops.SaveV2(
        prefix=str(folder / "model.ckpt-16"),
        tensor_names=["run/format_version"],
        shape_and_slices=[""],
        tensors=[newer],
    )
    assert f"format version {newer}" in train(status=1, train_steps=20)


def test_a_description_of_a_newer_format_is_refused_and_kept(train, folder):
    newer = MODEL_FORMAT.version + 1
    with editing_description(folder) as description:
        description["format_version"] = newer
    before = file_contents(folder)
    assert f"format version {newer}" in train(status=1, train_steps=20)
    assert file_contents(folder) == before


def test_two_runs_cannot_use_one_folder(train, folder):
    with ModelFolder(folder).locked():
        assert "Another run is writing" in train(status=1, train_steps=20)
