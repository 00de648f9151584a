"""`export --format=onnx`, its check of the graphs, and this package's commands on its folder."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tiny
from support import run_here
from tiny_models import json_lines, subwords, write_model

from transformer_xl import model as model_module
from transformer_xl.convert import onnx_export as exporting
from transformer_xl.convert import onnx_graphs

TEXT = "the cat sat on the mat, and a dog ran to the shop.\nthe dog sat.\n\ncafé 東京\n"
PRECISIONS = {"float32": [], "int8": ["--int8"]}


def export(model, folder, *flags, status=0):
    """Returns the command's log."""
    paths = [f"--model_dir={model}", f"--export_dir={folder}"]
    return run_here("export", *paths, "--format=onnx", *flags, status=status).stderr


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder with a text, a `model` of subwords, its two exports, and their logs."""
    work = tmp_path_factory.mktemp("onnx")
    variant = {"pre_lnorm": True, "activation": "gelu", "ngram_rows": 101, "tie_weight": False}
    write_model(work / "model", subwords().with_document_end(), **variant)
    (work / "text.txt").write_text(TEXT, "utf-8")
    for name, flags in PRECISIONS.items():
        (work / f"{name}.log").write_text(export(work / "model", work / name, *flags), "utf-8")
    return work


def log_probs(folder, text_file, *flags):
    command = ["score", f"--model_dir={folder}", f"--input={text_file}", "--per_token", *flags]
    rows = json_lines(run_here(*command).stdout)
    return np.array([log_prob for row in rows for _, log_prob in row["per_token"]])


# The commands on an export.


@pytest.mark.parametrize("flags", [[], ["--document", "--mem_len=5", "--hide_empty", "--cache"]])
def test_scores_are_tensorflows(flags, work):
    expected = log_probs(work / "model", work / "text.txt", *flags)
    in_float32 = log_probs(work / "float32", work / "text.txt", *flags)
    in_8_bits = log_probs(work / "int8", work / "text.txt", *flags)
    np.testing.assert_allclose(in_float32, expected, atol=1e-4)
    assert 1e-4 < np.abs(in_8_bits - expected).mean() < 0.06


def test_samples_are_tensorflows(work):
    flags = ["--prompt=the cat", "--samples=2", "--seed=3", "--top_p=0.9", "--max_tokens=20"]
    expected = run_here("generate", f"--model_dir={work / 'model'}", *flags).stdout
    assert run_here("generate", f"--model_dir={work / 'float32'}", *flags).stdout == expected


@pytest.mark.slow
def test_the_harness_gets_tensorflows_likelihoods(work):
    from transformer_xl.harness import HarnessModel

    requests = [SimpleNamespace(args=("the cat", text)) for text in (" sat", " ran to the shop")]
    expected = HarnessModel(work / "model").loglikelihood(requests)
    found = HarnessModel(work / "float32").loglikelihood(requests)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("name", PRECISIONS)
def test_info_names_the_precision(name, work):
    assert f"weights in {name}" in run_here("info", f"--model_dir={work / name}").stdout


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
    done = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=work)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def exported_run(tiny_run, tmp_path_factory):
    """The export of a trained word model, with a shorter memory than the model's own."""
    folder = tmp_path_factory.mktemp("run") / "onnx"
    export(tiny_run.folder, folder, "--mem_len=5")
    return folder


def test_an_export_keeps_the_context_that_it_was_given(exported_run, tiny_run, tiny_corpus):
    expected = log_probs(tiny_run.folder, tiny_corpus / "valid.txt", "--mem_len=5")
    found = log_probs(exported_run, tiny_corpus / "valid.txt")
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_an_export_evaluates_a_split_as_its_model_does(
    exported_run, tiny_run, tiny_corpus, tmp_path
):
    def token_losses(folder):
        flags = tiny.eval_flags(tiny_corpus, folder, mem_len=5, raport_file=tmp_path / "report")
        run_here(*flags, f"--token_losses={tmp_path / folder.name}.npy")
        return np.load(tmp_path / f"{folder.name}.npy")

    np.testing.assert_allclose(token_losses(exported_run), token_losses(tiny_run.folder), atol=1e-4)


def test_eval_of_an_export_asks_for_a_text(exported_run):
    assert "--input" in run_here("eval", f"--model_dir={exported_run}", status=1).stderr


def test_what_needs_tensorflow_is_refused_and_changes_nothing(work, tiny_corpus, tmp_path):
    folder = shutil.copytree(work / "int8", tmp_path / "copy")
    files_before = sorted(folder.iterdir())
    model_flag = f"--model_dir={folder}"
    input_flag = f"--input={work / 'text.txt'}"
    for command in (
        tiny.train_flags(tiny_corpus, folder),
        tiny.train_flags(tiny_corpus, tmp_path / "new", warm_start_path=folder),
        ["share", model_flag, f"--output={tmp_path / 'shared'}"],
        ["export", model_flag, f"--export_dir={tmp_path / 'again'}"],
        ["eval", model_flag, input_flag, "--dynamic_eval"],
        ["score", model_flag, input_flag, "--amp"],
    ):
        assert "ONNX" in run_here(*command, status=1).stderr.splitlines()[-1]
    assert sorted(folder.iterdir()) == files_before


def flip_a_bit(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights.bin", flip_a_bit, "weights.bin is missing, or was changed"),
        ("cluster_2.onnx", lambda file: file.unlink(), "cluster_2.onnx is missing"),
        ("onnx.json", lambda file: change_json(file, format_version=99), "Upgrade"),
        ("onnx.json", lambda file: change_json(file, n_layer=3), "two different models"),
        ("onnx.json", lambda file: file.write_text("{"), "not valid JSON"),
        ("model.json", lambda file: file.unlink(), "model.json"),
        ("vocabulary.json", lambda file: file.unlink(), "vocabulary"),
    ],
)
def test_a_damaged_folder_is_refused(name, damage, message, work, tmp_path):
    folder = shutil.copytree(work / "int8", tmp_path / "copy")
    damage(folder / name)
    refusal = run_here("generate", f"--model_dir={folder}", status=1).stderr
    assert message in refusal.replace(str(tmp_path), "")


def test_a_missing_library_is_named(work, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in export(work / "model", tmp_path / "out", status=1)
    refusal = run_here("generate", f"--model_dir={work / 'int8'}", status=1).stderr
    assert "pip install onnxruntime" in refusal


# The check.


@pytest.mark.parametrize("name", PRECISIONS)
def test_the_float32_graphs_are_always_compared_with_tensorflow(name, work):
    log = (work / f"{name}.log").read_text("utf-8")
    [error] = re.findall(r"in float32 differ from TensorFlow's by up to (\S+)\.", log)
    assert float(error) < 1e-4


def test_the_8_bit_graphs_are_compared_with_the_float32_graphs(work):
    log = (work / "int8.log").read_text("utf-8")
    [perplexities] = re.findall(r"is ([\d.]+) in float32 and ([\d.]+) in 8 bits", log)
    in_float32, in_8_bits = map(float, perplexities)
    assert in_8_bits != in_float32 and in_8_bits == pytest.approx(in_float32, rel=0.01)


def test_an_8_bit_export_does_not_keep_the_float32_graphs(work):
    names = {
        precision: {file.name for file in (work / precision).rglob("*")} for precision in PRECISIONS
    }
    assert names["int8"] == names["float32"]


@pytest.mark.parametrize("name", PRECISIONS)
def test_graphs_with_another_attention_scale_are_refused(name, work, tmp_path, monkeypatch):
    attention = model_module.relative_attention

    def with_larger_scale(queries, attended, u, v, *others):
        return attention(1.2 * queries, attended, 1.2 * u, 1.2 * v, *others)

    monkeypatch.setattr(model_module, "relative_attention", with_larger_scale)
    refusal = export(work / "model", tmp_path / "out", *PRECISIONS[name], status=1)
    assert "make the same change in convert/onnx_graphs.py" in refusal
    assert "onnxruntime" not in refusal
    assert not list(tmp_path.iterdir())


def test_8_bit_graphs_that_round_too_much_are_refused(work, tmp_path, monkeypatch):
    def write_noisy_graphs(config, read, folder, *, int8):
        noise = np.random.default_rng(0)

        def read_with_noise(name):
            return np.float32(noise.normal(read(name), 0.2))

        onnx_graphs.write_graphs(config, read_with_noise if int8 else read, folder, int8=int8)

    monkeypatch.setattr(exporting, "write_graphs", write_noisy_graphs)
    assert "Leave --int8 out" in export(work / "model", tmp_path / "out", "--int8", status=1)
    assert not list(tmp_path.iterdir())


def test_a_diverged_model_is_not_exported(tmp_path):
    model = write_model(tmp_path / "model", biases={"the": np.nan})
    assert "not finite" in export(model, tmp_path / "out", status=1)
    assert list(tmp_path.iterdir()) == [model]


def test_the_check_lets_go_of_the_weights_so_that_windows_can_move_them(work, tmp_path):
    export(work / "model", tmp_path / "out", "--int8")
    process = psutil.Process()
    held = [file.path for file in [*process.open_files(), *process.memory_maps()]]
    assert not [path for path in held if str(tmp_path) in path]
