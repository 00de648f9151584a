"""`make setup`, the container's scripts, and the checkout itself."""

import re
import subprocess
import sys

import pytest
from running import write_program
from support import ROOT

DOCKER_SCRIPTS = ROOT / "tf" / "scripts" / "docker"


@pytest.mark.parametrize("version", [(3, 9), (3, 15)])
def test_make_refuses_a_python_that_tensorflow_does_not_support(version, tmp_path):
    mock_python = f"""#!{sys.executable}
import sys
sys.version_info = {(*version, 0)}
if sys.argv[1] == "-c":
    exec(sys.argv[2])
"""
    python = write_program(tmp_path / "python", mock_python)
    for name in ("Makefile", "requirements.txt", "pyproject.toml"):
        (tmp_path / name).symlink_to(ROOT / name)
    command = ["make", "setup", f"PYTHON={python}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode != 0 and "-m venv" not in result.stdout
    assert "Python {}.{}, and TensorFlow needs 3.10 to 3.14".format(*version) in result.stderr


@pytest.fixture
def docker_arguments(tmp_path, monkeypatch):
    """Runs a script beside a mock nvidia-smi, and returns the arguments that it gave docker."""
    write_program(tmp_path / "docker", '#!/bin/sh\necho "$@"')
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def run_script(name, nvidia_smi):
        write_program(tmp_path / "nvidia-smi", f"#!/bin/sh\n{nvidia_smi}")
        return subprocess.check_output(["bash", DOCKER_SCRIPTS / name], text=True)

    return run_script


@pytest.mark.parametrize(("capability", "older"), [("7.0", True), ("7.5", False), ("10.0", False)])
def test_only_a_v100_gets_the_older_image(capability, older, docker_arguments):
    assert ("24.12-tf2" in docker_arguments("build.sh", f"echo {capability}")) == older


def test_the_container_gets_the_gpus(docker_arguments):
    assert "--gpus all" in docker_arguments("interactive.sh", "true")


def test_the_container_asks_for_no_gpus_on_a_host_without_any(docker_arguments):
    assert "--gpus" not in docker_arguments("interactive.sh", "exit 127")


def test_the_image_gets_every_package():
    included = re.findall(r"(?m)^!(.*)/\*\.py$", (ROOT / ".dockerignore").read_text())
    packages = [str(file.parent.relative_to(ROOT)) for file in ROOT.glob("tf/**/__init__.py")]
    assert sorted(included) == sorted(packages)


def test_git_for_windows_checks_scripts_out_with_unix_line_ends(tmp_path):
    def git(*arguments):
        subprocess.run(["git", "-c", "core.autocrlf=true", *arguments], cwd=tmp_path, check=True)

    names = [".gitattributes", "run_wt103_base.sh", "Makefile"]
    for name in names:
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    git("init", "--quiet")
    git("add", *names)
    git("checkout-index", "--all", "--prefix=checkout/")
    for name in names:
        assert b"\r" not in (tmp_path / "checkout" / name).read_bytes()
