"""The commands that write a new folder: they harm nothing, clean up, and leave the GPU alone."""

import json
import pickle
import sys

import pytest
from running import Job, on_mock_gpu, wait_until
from safetensors.numpy import save_file
from support import MAIN, run_here
from their_models import CONFIG, their_tokenizer, their_weights
from tiny_models import write_model

WRITERS = [("share", "--output"), ("export", "--export_dir")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), n_layer=1)


@pytest.mark.parametrize(("command", "flag"), WRITERS)
def test_the_new_folder_must_be_named(command, flag, model):
    assert flag in run_here(command, f"--model_dir={model}", status=1).stderr


@pytest.mark.parametrize(("command", "flag"), WRITERS)
@pytest.mark.parametrize("target", ["", "notes.txt"])
def test_nothing_is_overwritten(command, flag, target, model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    refusal = run_here(command, f"--model_dir={model}", f"{flag}={tmp_path / target}", status=1)
    assert "already exists" in refusal.stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]


@pytest.mark.parametrize(("command", "flag"), WRITERS)
def test_a_failure_leaves_nothing_behind(command, flag, tmp_path):
    run_here(command, f"--model_dir={tmp_path}", f"{flag}={tmp_path / 'new'}", status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("command", "flag"), WRITERS)
def test_the_draft_of_a_killed_command_is_removed_by_the_next(command, flag, model, tmp_path):
    arguments = [command, f"--model_dir={model}", f"{flag}={tmp_path / 'new'}"]
    with Job(sys.executable, MAIN, *arguments):  # Leaving this block kills the process.
        assert wait_until(lambda: list(tmp_path.glob(".*/draft")), seconds=120)
    [draft] = tmp_path.iterdir()
    assert draft.name.startswith(".")

    run_here(*arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


def uses_the_gpu(report, *arguments):
    """Runs a command beside a mock GPU, which writes the `report` only if it has been used."""
    on_mock_gpu(sys.executable, MAIN, *arguments, FAKE_REPORT=str(report))
    return report.exists()


@pytest.mark.slow
def test_import_does_not_use_the_gpu(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "vocab.pkl").write_bytes(pickle.dumps(their_tokenizer()))
    save_file(their_weights(), tmp_path / "model.safetensors")
    arguments = ["import", tmp_path, f"--model_dir={tmp_path / 'new'}"]
    assert not uses_the_gpu(tmp_path / "counts.json", *arguments)


@pytest.mark.slow
def test_the_onnx_check_does_not_use_the_gpu_and_its_tf32(model, tmp_path):
    arguments = ["export", f"--model_dir={model}", f"--export_dir={tmp_path}/new", "--format=onnx"]
    assert not uses_the_gpu(tmp_path / "counts.json", *arguments)
