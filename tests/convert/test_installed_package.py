"""Installed outside the checkout, the package exports a folder whose script and page both run.

pip installs only this package, and takes the libraries and the build tools from the tests' own
environment. So nothing is downloaded.
"""

import os
import shutil
import subprocess
import sys

import pytest
from browser import ModelPage, static_host
from every_tokenizer import GREEDY_TOKENS, printed
from support import ROOT

pytestmark = pytest.mark.slow

PROMPT = "the cat sat "
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pip(command, *arguments):
    run(sys.executable, "-m", "pip", command, *OFFLINE, *arguments)


def copy_of_the_sources(folder):
    shutil.copytree(
        ROOT / "tf", folder / "tf", ignore=shutil.ignore_patterns("__pycache__", "LM-*")
    )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(sources):
    pip("wheel", f"--wheel-dir={sources / 'dist'}", sources)
    [wheel] = (sources / "dist").iterdir()
    return wheel


def as_git_url(sources):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Sources"]):
        run("git", *author, *arguments, cwd=sources)
    return f"git+{sources.as_uri()}"


def install(package, folder):
    """Installs the sources in the form that `package` gives them, and returns the site's folder."""
    sources = copy_of_the_sources(folder / "sources")
    pip("install", "--no-compile", f"--target={folder / 'site'}", package(sources))
    shutil.rmtree(sources)
    return folder / "site"


def installed_files(site):
    """Returns the content of the command and of each of the package's files, by path."""
    files = [site / "bin" / "transformer-xl", *(site / "transformer_xl").rglob("*")]
    return {
        file.relative_to(site): file.read_bytes()
        for file in files
        if file.is_file() and file.suffix != ".pyc"
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install(as_wheel, tmp_path_factory.mktemp("wheel"))


def test_a_git_url_installs_the_same_files_as_a_wheel(site, tmp_path):
    assert installed_files(install(as_git_url, tmp_path)) == installed_files(site)


def test_an_installed_wheel_exports_a_folder_that_runs(site, onnx_export, browser, tmp_path):
    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "import transformer_xl; print(transformer_xl.__file__)"
    assert run(sys.executable, "-c", where, **installed).startswith(str(site))

    flags = [f"--model_dir={onnx_export('subwords').model}", "--format=onnx", "--export_dir=onnx"]
    run(sys.executable, site / "bin" / "transformer-xl", "export", *flags, **installed)

    expected = onnx_export("subwords").greedy[PROMPT]
    flags = [f"--prompt={PROMPT}", "--temperature=0", f"--max_tokens={GREEDY_TOKENS}"]
    assert run(sys.executable, tmp_path / "onnx" / "generate.py", *flags) == expected
    with static_host(tmp_path / "onnx") as address, ModelPage(browser) as page:
        page.open(address).set(max_tokens=GREEDY_TOKENS)
        assert printed(page.continued(PROMPT)) == expected
