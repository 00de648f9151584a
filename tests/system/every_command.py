"""Runs every command on a tiny model, each in a process of its own, and checks what it gives.

    python tests/system/every_command.py [CHECK ...]

This is the test of a whole system, such as Windows or macOS, so it uses nothing that only Linux
has, and not pytest. `.ci/windows` and `.ci/arm` run it. A CHECK is the name of a method of `Checks`
without its prefix, and `train` always runs first. It leaves out `harness`, whose library is large.
"""

import json
import math
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORDS = ["one", "two", "three", "four", "five", "café", "naïve", "三国"]
LINE = " ".join(WORDS)
TINY_RUN = """
    --n_layer=1 --d_model=32 --d_embed=32 --n_head=2 --d_head=16 --d_inner=32 --tgt_len=16
    --mem_len=16 --train_batch_size=4 --eval_batch_size=2 --optimizer=adam --learning_rate=0.01
    --warmup_steps=5 --log_interval=20 --save_steps=20 --keep_checkpoints=2 --ngram_rows=101
""".split()  # noqa: SIM905
WORD_CORPUS = ["--data_dir=corpus", "--dataset=custom", "--tokenizer=word"]

# Makes the checkout's tf/ the package, as main.py does, and the tests' helpers importable.
IMPORT_PACKAGE = f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("transformer_xl", {str(ROOT / "tf/__init__.py")!r})
transformer_xl = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(transformer_xl)
sys.path.append({str(ROOT / "tests/helpers")!r})
"""


def python(*arguments, status=0, stdin=""):
    """Runs this Python, checks its exit status, and returns its output and its messages."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        input=stdin.encode(),
        capture_output=True,
        env=os.environ | {"TXL_TRACEBACK": "1"},
    )
    messages = result.stderr.decode(errors="replace")
    assert result.returncode == status, f"Status {result.returncode}:\n{messages}"
    assert "Traceback" not in messages, messages
    return result.stdout.decode(), messages


def command(*arguments, **options):
    return python(ROOT / "tf" / "main.py", *arguments, **options)


def ends_quietly_when_its_reader_goes(*arguments):
    """Runs a command that generates text, and closes its output early, as `head` does."""
    generate = [sys.executable, *map(str, arguments), "--prompt=one", "--max_tokens=100000"]
    with subprocess.Popen(generate, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        messages = process.stderr.read().decode(errors="replace")
    assert process.returncode == 0 and "Error" not in messages, messages


def log_probability(model_dir):
    """Returns the model's score of LINE."""
    output, _ = command("score", f"--model_dir={model_dir}", stdin=f"{LINE}\n")
    return json.loads(output)["log_prob"]


def counting_text(lines, seed):
    """Returns lines that go through WORDS in order, from a random start."""
    generator = random.Random(seed)
    starts = (generator.randrange(len(WORDS)) for _ in range(lines))
    return "".join(" ".join(WORDS[start:] + WORDS[:start]) + "\n" for start in starts)


class Checks:
    """They run in this order, in a folder whose name has a space and an accent."""

    def check_train(self):
        Path("corpus").mkdir()
        for seed, split in enumerate(["train", "valid", "test"]):
            Path(f"corpus/{split}.txt").write_bytes(counting_text(200, seed).encode())
        _, log = command("train", *WORD_CORPUS, *TINY_RUN, "--model_dir=model", "--train_steps=60")
        assert "step 60 |" in log and "oneDNN" not in log, log

    def check_resume(self):
        _, log = command("train", "--model_dir=model", "--train_steps=80")
        assert "step 80 |" in log and "step 20 |" not in log, log

    def check_restart_with_amp(self):
        flags = [*WORD_CORPUS, *TINY_RUN, "--model_dir=again", "--train_steps=2", "--amp"]
        command("train", *flags)
        _, log = command("train", *flags, "--restart")
        assert "step 2 |" in log and Path("again/previous-1").is_dir(), log

    def check_auto(self):
        generator = random.Random(0)
        lines = (" ".join(generator.choices(WORDS, k=12)) for _ in range(1000))
        Path("book.txt").write_bytes("\r\n".join(lines).encode())
        _, log = command("train", "--data_dir=book.txt", "--model_dir=auto", "--minutes=0.1")
        assert "bits per byte" in log, log

    def check_preview(self):
        output, _ = command("preview", *WORD_CORPUS)
        assert "café naïve 三国" in output, ascii(output)

    def check_prepare_with_workers(self):
        python("-c", IMPORT_PACKAGE + "import miniatures as m; m.write_miniature('lm1b', 'lm1b')")
        flags = ["--train_batch_size=4", "--valid_batch_size=2", "--eval_batch_size=0"]
        command("prepare", "--data_dir=lm1b", "--dataset=lm1b", "--num_procs=2", *flags)
        assert list(Path("lm1b/tfrecords").glob("train*.tfrecords"))

    def check_prepare_after_an_edit(self):
        with Path("corpus/train.txt").open("ab") as file:
            file.write(f"{LINE}\n".encode())
        command("prepare", *WORD_CORPUS, "--train_batch_size=4", "--eval_batch_size=2")
        assert Path("corpus/corpus-info.json").exists()

    def check_eval(self):
        command("eval", "--model_dir=model", "--eval_split=test", "--target_perplexity=4")

    def check_score(self):
        assert -10 < log_probability("model") < 0

    def check_score_a_table(self):
        Path("rows.csv").write_bytes(f"id,text\r\n1,{LINE}\r\n".encode())
        command("score", "--model_dir=model", "--input=rows.csv", "--output=scores.csv")
        table = Path("scores.csv").read_bytes()
        assert LINE.encode() in table and b"\r\r" not in table, table

    def check_generate(self):
        flags = ["--prompt=four five café", "--temperature=0", "--max_tokens=2"]
        output, _ = command("generate", "--model_dir=model", *flags)
        assert "naïve 三国" in output, ascii(output)

    def check_info(self):
        command("info", "model", "--plot=curves.png")
        assert Path("curves.png").read_bytes().startswith(b"\x89PNG")

    def check_share(self):
        Path("shared").mkdir()  # An empty folder may be replaced.
        command("share", "--model_dir=model", "--output=shared")
        assert math.isclose(log_probability("shared"), log_probability("model"), abs_tol=1e-4)

    def check_average(self):
        command("average", "--model_dir=model", "--last=2", "--output=averaged")
        assert Path("averaged/model.json").exists()

    def check_export_saved_model(self):
        # On Windows, TensorFlow writes a SavedModel only to a path in ASCII.
        with tempfile.TemporaryDirectory() as folder:
            command("export", "--model_dir=model", f"--export_dir={folder}/saved")
            assert Path(folder, "saved", "saved_model.pb").exists()

    def check_export_onnx(self):
        command("export", "--model_dir=model", "--export_dir=onnx", "--format=onnx")
        assert math.isclose(log_probability("onnx"), log_probability("model"), abs_tol=1e-2)

    def check_exported_script(self):
        if not Path("onnx").exists():
            command("export", "--model_dir=model", "--export_dir=onnx", "--format=onnx")
        flags = ["--prompt=four five café", "--temperature=0", "--max_tokens=2"]
        output, _ = python("onnx/generate.py", *flags)
        assert "naïve 三国" in output, ascii(output)
        ends_quietly_when_its_reader_goes("onnx/generate.py")
        ends_quietly_when_its_reader_goes(ROOT / "tf" / "main.py", "generate", "--model_dir=onnx")

    def check_import(self):
        write_model = """
import json, pathlib, pickle, safetensors.numpy, their_models
pathlib.Path("theirs").mkdir()
pathlib.Path("theirs/config.json").write_text(json.dumps(their_models.CONFIG))
pathlib.Path("theirs/vocab.pkl").write_bytes(pickle.dumps(their_models.their_tokenizer()))
safetensors.numpy.save_file(their_models.their_weights(), "theirs/model.safetensors")
"""
        python("-c", IMPORT_PACKAGE + write_model)
        command("import", "theirs", "--model_dir=imported")
        assert Path("imported/model.json").exists()

    def check_python_api(self):
        script = f"print(transformer_xl.load('model').score({LINE!a}).perplexity)"
        output, _ = python("-c", IMPORT_PACKAGE + script)
        assert 1 < float(output) < 4, output

    def check_bad_input(self):
        _, messages = command("score", "--model_dir=missing", status=1)
        assert messages.startswith("Error: ") and messages.count("\n") == 1, messages

    def check_several_ranks(self):
        if platform.system() != "Linux":
            _, messages = command("train", "--model_dir=model", "--ranks=2", status=1)
            assert "needs Linux" in messages, messages
            return
        flags = [*WORD_CORPUS, *TINY_RUN, "--model_dir=ranks", "--train_steps=2"]
        _, log = command("train", *flags, "--ranks=2", "--nohorovod")
        assert "tf.distribute, 2 x CPU" in log, log


def passes(name):
    """Runs one check, prints its outcome, and returns whether it passed."""
    start = time.monotonic()
    try:
        getattr(Checks(), f"check_{name}")()
    except Exception:
        print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"ok     {name} ({time.monotonic() - start:.0f} s)", flush=True)
    return True


def main(chosen):
    names = [name.removeprefix("check_") for name in vars(Checks) if name.startswith("check_")]
    if not set(chosen) <= set(names):
        return f"Error: the checks are {', '.join(names)}."
    sys.stdout.reconfigure(encoding="utf-8")
    print(f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory(prefix="Zoë's model ") as folder:
        os.chdir(folder)
        try:
            if not passes("train"):
                return "The other checks need its model."
            failed = [name for name in names[1:] if name in (chosen or names) and not passes(name)]
        finally:
            os.chdir(ROOT)  # Windows cannot delete the current folder.
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
