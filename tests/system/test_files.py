"""Files and folders that appear whole or not at all."""

import hashlib
import json
import sys

import pytest
from running import Job

from transformer_xl.system import files
from transformer_xl.system.errors import UserError

WRITE_A_FOLDER_FOR_EVER = """
import pathlib, sys, time
from transformer_xl.system.files import new_folder
with new_folder(pathlib.Path(sys.argv[1]), "--output") as draft:
    (draft / "weights").write_text("half")
    print("writing", flush=True)
    time.sleep(600)
"""


def write_folder(path):
    with files.new_folder(path, "--output") as draft:
        (draft / "weights").write_text("whole")


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def another_writer(tmp_path):
    """A command that is in the middle of writing the folder `shared`."""
    with Job(sys.executable, "-c", WRITE_A_FOLDER_FOR_EVER, tmp_path / "shared") as job:
        job.wait_for("writing")
        yield job


@pytest.mark.parametrize("next_target", ["shared", "another"])
def test_the_next_command_removes_a_killed_commands_draft(next_target, another_writer, tmp_path):
    another_writer.process.kill()
    another_writer.finish()
    assert list(tmp_path.rglob("weights"))
    write_folder(tmp_path / next_target)
    assert names_in(tmp_path) == [next_target]


def test_the_draft_of_a_running_command_is_kept(another_writer, tmp_path):
    write_folder(tmp_path / "another")
    assert sorted(file.read_text() for file in tmp_path.rglob("weights")) == ["half", "whole"]


def test_a_new_folder_leaves_nothing_behind_if_writing_fails(tmp_path):
    with pytest.raises(ZeroDivisionError), files.new_folder(tmp_path / "new", "--output") as draft:
        (draft / "weights").write_text(str(1 / 0))
    assert names_in(tmp_path) == []


def test_a_new_folder_may_replace_an_empty_one(tmp_path):
    (tmp_path / "new").mkdir()
    write_folder(tmp_path / "new")
    assert names_in(tmp_path / "new") == ["weights"]


def test_a_new_folder_does_not_replace_one_with_files(tmp_path):
    write_folder(tmp_path / "new")
    with pytest.raises(UserError, match="Name a new folder with --output"):
        write_folder(tmp_path / "new")


def test_files_that_appear_while_a_new_folder_is_written_are_kept(tmp_path):
    with pytest.raises(OSError), files.new_folder(tmp_path / "new", "--output"):
        write_folder(tmp_path / "new")
    assert (tmp_path / "new" / "weights").read_text() == "whole"


def test_a_file_keeps_its_old_content_if_writing_fails(tmp_path):
    files.write_text(tmp_path / "file", "old")
    with pytest.raises(ZeroDivisionError), files.atomic_file(tmp_path / "file") as file:
        file.write(b"new")
        file.write(bytes(1 // 0))
    assert names_in(tmp_path) == ["file"] and (tmp_path / "file").read_text() == "old"


@pytest.mark.parametrize("items", [[], ["é"], [1, ["a", None], "b"]])
def test_a_digest_is_the_sha256_of_the_json_list(items):
    assert files.digest(iter(items)) == hashlib.sha256(json.dumps(items).encode()).hexdigest()
