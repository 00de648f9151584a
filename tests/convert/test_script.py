"""The generate.py, requirements.txt and README.md of an ONNX export."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
from every_tokenizer import CASES, GREEDY_TOKENS
from packaging.requirements import Requirement
from support import run_here

from transformer_xl.inference.loading import load_text_model
from transformer_xl.inference.runner import whole_distribution

GREEDY = ["--temperature=0", f"--max_tokens={GREEDY_TOKENS}"]
QUICK_CASES = ["subwords", "wikitext"]
ALL_CASES = [
    name if name in QUICK_CASES else pytest.param(name, marks=pytest.mark.slow) for name in CASES
]
# Runs a script in a process in which importing one of the named modules fails.
WITHOUT_MODULES = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture
def run_script(monkeypatch, capsys):
    """Returns a function that runs a folder's script in this process, and gives what it prints."""

    def run(folder, *flags):
        monkeypatch.setattr(sys, "argv", ["generate.py", *flags])
        runpy.run_path(str(folder / "generate.py"), run_name="__main__")
        return capsys.readouterr()

    return run


def run_without(modules, folder, *flags, **options):
    command = [sys.executable, "-c", WITHOUT_MODULES, modules, folder / "generate.py", *flags]
    return subprocess.run(command, capture_output=True, encoding="utf-8", **options)


def requirements(folder):
    lines = (folder / "requirements.txt").read_text("utf-8").splitlines()
    parsed = (Requirement(line.partition("#")[0]) for line in lines)
    return {requirement.name: requirement.specifier for requirement in parsed}


@pytest.mark.parametrize("name", ALL_CASES)
def test_at_temperature_0_the_script_prints_what_generate_prints(name, onnx_export, run_script):
    export = onnx_export(name)
    for prompt, expected in export.greedy.items():
        assert run_script(export.folder, f"--prompt={prompt}", *GREEDY).out == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["subwords_in_8_bits", "match_model", "long_match_model"])
def test_the_scripts_distributions_are_those_of_generate(name, onnx_export):
    folder = onnx_export(name).folder
    model = load_text_model({"model_dir": str(folder)})
    ids = np.random.default_rng(0).integers(20, size=(1, 100), dtype=np.int32)
    runner = model.runner(1, model.decoding_context)
    runner.prefill(ids[:, :40])

    script = runpy.run_path(str(folder / "generate.py"))
    shapes, _ = script["read_folder"]()
    network = script["Network"](shapes)
    network.prefill(ids[0, :40].tolist())
    for id in ids[0, 40:]:
        [expected] = whole_distribution(runner.decode(np.array([id])), model.backend.config)
        np.testing.assert_allclose(network.next_log_probs(id), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "missing"),
    [("subwords", ""), ("wikitext", "tokenizers")],
)
def test_the_script_needs_only_its_requirements(name, missing, onnx_export):
    export = onnx_export(name)
    modules = f"tensorflow transformer_xl onnx {missing}"
    prompt = "cafe\u0301 東京 zorblax 42\n\nthe Cat's"
    narrow_locale = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = run_without(modules, export.folder, f"--prompt={prompt}", *GREEDY, env=narrow_locale)
    assert done.stdout == export.greedy[prompt], done.stderr
    assert set(requirements(export.folder)) == {"numpy", "onnxruntime", "tokenizers"} - {missing}


@pytest.mark.parametrize("module", ["onnxruntime", "tokenizers"])
def test_a_missing_library_is_named(module, onnx_export):
    done = run_without(module, onnx_export("subwords").folder)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert module in done.stderr and "pip install -r requirements.txt" in done.stderr


def test_the_requirements_exclude_the_versions_that_fail(onnx_export):
    versions = requirements(onnx_export("subwords").folder)
    assert "1.24.1" not in versions["onnxruntime"] and "1.24.2" in versions["onnxruntime"]
    assert "1.0.0" not in versions["tokenizers"] and "0.23.3" in versions["tokenizers"]


def test_tokenizers_1_0_is_refused_with_the_fix(onnx_export, run_script, monkeypatch):
    folder = onnx_export("subwords").folder
    monkeypatch.setitem(sys.modules, "tokenizers", types.SimpleNamespace(Tokenizer=object))
    with pytest.raises(SystemExit, match=r"tokenizers below 1\.0"):
        run_script(folder)


def test_a_folder_of_links_runs_as_in_hugging_faces_cache(onnx_export, tmp_path):
    export = onnx_export("wikitext")
    snapshot = tmp_path / "snapshots" / "commit"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(export.folder.iterdir()):
        shutil.copyfile(file, tmp_path / "blobs" / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    flags = ["--prompt=the cat sat ", *GREEDY]
    command = [sys.executable, snapshot / "generate.py", *flags]
    assert subprocess.check_output(command, encoding="utf-8") == export.greedy["the cat sat "]
    printed = run_here("generate", f"--model_dir={snapshot}", *flags).stdout
    assert printed == export.greedy["the cat sat "]


def test_a_seed_repeats_a_text(onnx_export, run_script):
    folder = onnx_export("wikitext").folder
    first, again, other = (run_script(folder, f"--seed={seed}").out for seed in (1, 1, 2))
    assert first == again != other


def test_unknown_tokens_of_the_prompt_are_reported(onnx_export, run_script):
    printed = run_script(onnx_export("wikitext").folder, "--prompt=the zorblax")
    assert "lacks 1 of the prompt's tokens" in printed.err


@pytest.mark.slow
def test_a_model_of_token_ids_refuses_any_other_prompt(onnx_export, run_script):
    with pytest.raises(SystemExit, match="must be this model's token ids"):
        run_script(onnx_export("token_ids").folder, "--prompt=3 30")


@pytest.mark.parametrize(
    "flag", ["--max_tokens=0", "--temperature=-1", "--temperature=nan", "--top_p=0", "--seed=-1"]
)
def test_a_bad_flag_is_named(flag, onnx_export, run_script, capsys):
    with pytest.raises(SystemExit):
        run_script(onnx_export("wikitext").folder, flag)
    assert f"{flag.partition('=')[0]} must be" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["weights.bin", "read.onnx", "text_rules.json"])
def test_a_damaged_file_is_refused(name, onnx_export, run_script, tmp_path):
    folder = shutil.copytree(onnx_export("wikitext").folder, tmp_path / "copy")
    (folder / name).write_bytes((folder / name).read_bytes()[:-1])
    with pytest.raises(SystemExit, match="Copy the whole folder again"):
        run_script(folder)


def test_the_readmes_commands_run(onnx_export, run_script, tmp_path, monkeypatch):
    folder = shutil.copytree(onnx_export("subwords").folder, tmp_path / "copy")
    monkeypatch.chdir(folder)
    readme = (folder / "README.md").read_text("utf-8")
    [flags] = re.findall(r"(?m)^    python generate\.py (.*)", readme)
    assert run_script(folder, *shlex.split(flags)).out.startswith("Once")
    score, evaluate = re.findall(
        r"(?m)^    transformer-xl (.*)", readme.replace("FILE", "README.md")
    )
    assert "log_prob" in run_here(*shlex.split(score)).stdout
    assert "pplx" in run_here(*shlex.split(evaluate)).stderr
