"""This project is not on PyPI, so advice to install it by name could fetch a stranger's package."""

import re
import subprocess
from pathlib import Path

import pytest
from support import ROOT

_NAME = r"transformer[-_.]xl"
ADVICE = re.compile(
    rf"""
      (?<![\w/.-]) {_NAME} \[                         # The name with an extra.
    | \b (?: pip[3x]? \s+ install | (?:uv|poetry) \s+ add )
      (?: [ \t]+ [^\s`]+ )*?                          # Options, or other packages.
      [ \t"']+ {_NAME} (?! [\w/-] | \s*@ )            # The name, unless it is a path or has a URL.
    """,
    re.VERBOSE | re.IGNORECASE,
)


def test_no_file_advises_installing_this_project_by_name():
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, encoding="utf-8")
    files = {ROOT / name for name in listed.split("\0")} - {Path(__file__).resolve()}
    texts = {file: file.read_text("utf-8", "replace") for file in files if file.is_file()}
    assert ROOT / "README.md" in texts
    assert {file: ADVICE.findall(text) for file, text in texts.items() if ADVICE.search(text)} == {}


@pytest.mark.parametrize(
    ("text", "is_advice"),
    [
        ('pip install "transformer-xl[onnx]"', True),
        ("python -m pip install --upgrade numpy transformer_xl", True),
        ("uv add 'Transformer-XL>=1.2'", True),
        ('pip install ".[onnx]"', False),
        ("pip install git+https://example.invalid/transformer-xl", False),
        ("pip install onnx onnxruntime\ntransformer-xl export", False),
    ],
)
def test_such_advice_is_recognized(text, is_advice):
    assert bool(ADVICE.search(text)) == is_advice
