"""`export --format=onnx`, the commands on its folder, and the manual's two programs."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from support import ROOT, run_here
from tiny_models import json_lines, subwords, write_model

import transformer_xl
from transformer_xl.convert import onnx_graphs
from transformer_xl.inference.runner import RunnerConfig

TEXT = "the cat sat on the mat, and a dog ran to the shop.\nthe dog sat.\n\ncafé 東京\n"


def export(model, folder, *flags, status=0):
    flags = (f"--model_dir={model}", "--format=onnx", f"--export_dir={folder}", *flags)
    return run_here("export", *flags, status=status).stderr


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A subword model that ends documents and has hashed tables, and its exports."""
    work = tmp_path_factory.mktemp("onnx")
    variant = {"pre_lnorm": True, "activation": "gelu", "ngram_rows": 101, "tie_weight": False}
    write_model(work / "model", subwords().with_document_end(), **variant)
    (work / "text.txt").write_text(TEXT, "utf-8")
    for name, flags in {"float32": [], "int8": ["--int8"]}.items():
        (work / f"{name}.log").write_text(export(work / "model", work / name, *flags))
    return work


def scores(folder, text, *flags):
    output = run_here("score", f"--model_dir={folder}", f"--input={text}", "--per_token", *flags)
    return np.array([pair[1] for row in json_lines(output.stdout) for pair in row["per_token"]])


@pytest.mark.parametrize("flags", [[], ["--document", "--mem_len=5", "--hide_empty", "--cache"]])
def test_scores_are_tensorflows(flags, work):
    expected, exact, rounded = (
        scores(work / name, work / "text.txt", *flags) for name in ("model", "float32", "int8")
    )
    np.testing.assert_allclose(exact, expected, atol=1e-4)
    assert 1e-4 < np.abs(rounded - expected).mean() < 0.06


def test_samples_are_tensorflows(work):
    flags = ["--prompt=the cat", "--samples=2", "--seed=3", "--top_p=0.9", "--max_tokens=20"]
    expected, found = (
        run_here("generate", f"--model_dir={work / name}", *flags).stdout
        for name in ("model", "float32")
    )
    assert found == expected


@pytest.mark.parametrize("name", ["float32", "int8"])
def test_the_export_reports_its_difference_and_info_describes_it(name, work):
    found = re.search(
        r"([\d.]+) with TensorFlow and ([\d.]+) with", (work / f"{name}.log").read_text()
    )
    assert float(found[2]) == pytest.approx(float(found[1]), rel=0.01 if name == "int8" else 1e-4)
    assert f"weights in {name}" in run_here("info", f"--model_dir={work / name}").stdout
    assert not any(str(work).encode() in file.read_bytes() for file in (work / name).iterdir())


def test_no_command_and_no_call_imports_tensorflow(work):
    program = """
import sys
import transformer_xl
from transformer_xl import main

folder, text = sys.argv[1:]
for command in (["score", f"--input={text}"], ["eval", f"--input={text}"], ["generate"], ["info"]):
    assert main.run([*command, f"--model_dir={folder}"]) == 0
model = transformer_xl.load(folder)
model.score("the cat"), model.generate("the"), model.reader().read("a dog")
assert "onnxruntime" in sys.modules and not {"tensorflow", "onnx"} & sys.modules.keys()
"""
    command = [sys.executable, "-c", program, work / "int8", work / "text.txt"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=work)
    assert done.returncode == 0, done.stderr


def test_a_trained_word_model_scores_the_same_after_its_words_are_reordered(
    tiny_run, tiny_corpus, tmp_path
):
    export(tiny_run.folder, tmp_path / "out", "--mem_len=5")
    assert "Updates:" not in run_here("info", str(tmp_path / "out")).stdout  # It has no count.
    assert "--input" in run_here("eval", f"--model_dir={tmp_path / 'out'}", status=1).stderr
    expected = scores(tiny_run.folder, tiny_corpus / "valid.txt", "--mem_len=5")
    found = scores(tmp_path / "out", tiny_corpus / "valid.txt")
    np.testing.assert_allclose(found, expected, atol=1e-4)
    for name, folder in {"ours": tiny_run.folder, "theirs": tmp_path / "out"}.items():
        flags = tiny.eval_flags(tiny_corpus, folder, mem_len=5, raport_file=tmp_path / "report")
        run_here(*flags, f"--token_losses={tmp_path / name}.npy")
    found, expected = (np.load(tmp_path / f"{name}.npy") for name in ("theirs", "ours"))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_the_harness_takes_an_export(work):
    from transformer_xl.harness import HarnessModel

    asked = [SimpleNamespace(args=("the cat", text)) for text in (" sat", " ran to the shop")]
    expected, found = (HarnessModel(work / n).loglikelihood(asked) for n in ("model", "float32"))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_what_needs_tensorflow_is_refused_in_a_line(work, tiny_corpus, tmp_path):
    folder, text = shutil.copytree(work / "int8", tmp_path / "copy"), work / "text.txt"
    given, before = f"--model_dir={folder}", sorted(folder.iterdir())
    for command in (
        tiny.train_flags(tiny_corpus, folder),
        tiny.train_flags(tiny_corpus, tmp_path / "new", warm_start_path=folder),
        ["share", given, f"--output={tmp_path / 'shared'}"],
        ["export", given, f"--export_dir={tmp_path / 'again'}"],
        ["eval", given, f"--input={text}", "--dynamic_eval"],
        ["score", given, f"--input={text}", "--amp"],
    ):
        assert "ONNX" in run_here(*command, status=1).stderr.splitlines()[-1]
    assert sorted(folder.iterdir()) == before


def flip_a_bit(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def edit(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


DAMAGE = {
    "weights.bin is missing, or was changed": lambda d: flip_a_bit(d / "weights.bin"),
    "cluster_2.onnx is missing": lambda d: (d / "cluster_2.onnx").unlink(),
    "Upgrade": lambda d: edit(d / "onnx.json", lambda old: old | {"format_version": 99}),
    "two models": lambda d: edit(d / "onnx.json", lambda old: old | {"n_layer": 3}),
    "not valid JSON": lambda d: (d / "onnx.json").write_text("{"),
    "model.json": lambda d: (d / "model.json").unlink(),
    "vocabulary": lambda d: (d / "vocabulary.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_is_refused(message, work, tmp_path):
    DAMAGE[message](folder := shutil.copytree(work / "int8", tmp_path / "copy"))
    refusal = run_here("generate", f"--model_dir={folder}", status=1).stderr
    assert message in refusal.replace(str(tmp_path), "")


@pytest.mark.parametrize("flags", [[], ["--int8"]])
def test_a_wrong_export_is_not_left_behind(flags, work, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graphs._Graph, "Gelu", lambda g, x: g.Neg(x), raising=False)
    assert "nothing was written" in export(work / "model", tmp_path / "out", *flags, status=1)
    assert not list(tmp_path.iterdir())


def test_a_diverged_model_is_not_exported(tmp_path):
    model = write_model(tmp_path / "model", biases={"the": np.nan})
    assert "not all numbers" in export(model, tmp_path / "out", status=1)
    assert list(tmp_path.iterdir()) == [model]


def test_a_missing_extra_is_named(work, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in export(work / "model", tmp_path / "out", status=1)
    refusal = run_here("generate", f"--model_dir={work / 'int8'}", status=1).stderr
    assert "pip install onnxruntime" in refusal


@pytest.mark.parametrize("name", ["float32", "int8"])
@pytest.mark.parametrize("language", ["py", pytest.param("js", marks=pytest.mark.slow)])
def test_the_manuals_programs_sample_from_the_model(language, name, work, tmp_path):
    page, prompt = (ROOT / "docs" / "onnx.md").read_text("utf-8"), TEXT.rstrip()
    [source] = re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S)
    runner, program = sys.executable, tmp_path / "sample.py"
    if language == "js":
        runner, program = shutil.which("node"), tmp_path / "sample.mjs"
        if not runner or not (packages := ROOT / "build" / "node" / "node_modules").exists():
            pytest.skip("needs Node and its packages, which `make test-all` installs")
        (tmp_path / "node_modules").symlink_to(packages)
    program.write_text(source)
    done = subprocess.run([runner, program, work / name, prompt], capture_output=True, text=True)
    assert done.returncode == 0 and "transformer_xl" not in source, done.stderr
    sample = json.loads(done.stdout)

    model = transformer_xl.load(work / name)._model
    ids, start = np.int32([sample["ids"]]), [*model.opening, *model.cut(prompt).ids]
    assert sample["ids"][: len(start)] == start and len(start) > model.stepping.mem_len
    losses = (
        model.backend.runner(RunnerConfig(1, model.stepping)).read(ids[:, :-1], ids[:, 1:]).losses
    )
    # In 8 bits, a number that is rounded the other way moves all that follows a little.
    tolerance = 0.2 if name == "int8" else 1e-3
    assert sample["log_prob"] == pytest.approx(-losses[0, len(start) - 1 :].sum(), abs=tolerance)
    decoder = model.vocabulary.decoder()
    written = "".join(map(decoder.push, sample["ids"][len(start) :]))
    assert sample["text"].replace("\ufffd", "") == written.replace("\ufffd", "")
