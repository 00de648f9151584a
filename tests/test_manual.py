"""The commands and the Python examples of the README and the manual run as they are written.

Each page gets a folder of its own. Whatever model or text it names is there: a small stand-in for
the demo's subword model, and some of the demo's text. Training is two updates of a tiny model.
"""

import csv
import json
import re
import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tiny
from support import ROOT, as_flags, run_here

import transformer_xl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "".join(dict.fromkeys(topics.values()))[:120_000]
LINES = [line.strip() for line in TEXT.splitlines() if len(line) > 40][:400]
BRIEFLY = {"train_steps": 2, "train_batch_size": 4, "batch_chunk": 1, "max_eval_batch": 2}
TINY = tiny.ARCHITECTURE | {"tgt_len": 8, "mem_len": 8}
# These need the network, other machines or another program, and have tests of their own.
ELSEWHERE = re.compile(r" (import|harness|COMMAND|--help|--ranks)\b")
PROGRAM = re.compile(r"(?:(echo .*?) \| )?(?:transformer-xl|python tf/main\.py) (.*)")


def examples(page):
    """In order: ("python", source) for a fenced block, and ("command", line) for each command."""
    pattern = r"^```python\n(.*?)^```|^```bash\n(.*?)^```|((?:^    [^\n]*\n)+)"
    for python, fenced, indented in re.findall(pattern, page.read_text("utf-8"), re.M | re.S):
        if python:
            yield "python", python
        for line in textwrap.dedent(fenced or indented).replace("\\\n", " ").splitlines():
            if PROGRAM.fullmatch(line) and not ELSEWHERE.search(line):
                yield "command", line


@pytest.fixture(scope="module")
def demo_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    (folder / "manual.txt").write_text(TEXT, "utf-8")
    flags = {"tokenizer": "bpe", "max_vocab": 400, "train_steps": 6, "save_steps": 2}
    run_here(
        *tiny.train_flags(
            folder / "manual.txt", folder / "model", **flags, eval_interval=6, max_eval_batch=2
        )
    )
    return folder / "model"


def provide_text(name, column, *, corpus):
    path, lines = Path(name), LINES if corpus else LINES[:5]
    if path.exists() or name == "-":
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.suffix:
        path.mkdir()
        for split in ("train", "valid", "test"):
            (path / f"{split}.txt").write_text(TEXT if split == "train" else TEXT[:9000], "utf-8")
    elif path.suffix == ".parquet":
        pyarrow = pytest.importorskip("pyarrow")
        pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table({column: lines}), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({column: line}) + "\n" for line in lines))
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writerows([("id", column), *enumerate(lines)])
    else:
        path.write_text(TEXT if corpus else "\n".join(lines), "utf-8")


def provide_model(name, demo_model):
    if not Path(name).exists():
        shutil.copytree(demo_model, name, symlinks=True)


def run_command(line, demo_model, monkeypatch):
    echo, rest = PROGRAM.fullmatch(line).groups()
    arguments = shlex.split(re.sub(r"\s+> ?\S+$", "", rest), comments=True)
    flags = dict(argument[2:].split("=", 1) for argument in arguments if "=" in argument)
    for name in {"data_dir", "input", "prompt_file"} & set(flags):
        provide_text(flags[name], flags.get("text_field", "text"), corpus=name == "data_dir")
    trains = arguments[0] == "train" or arguments[0].startswith("--")
    starts = trains and "data_dir" in flags
    is_new = starts or "like" in flags
    for name in {"warm_start_path", "vocabulary", "" if is_new else "model_dir"} & set(flags):
        provide_model(flags[name], demo_model)
    if "minutes" in flags and not starts:
        arguments += ["--minutes=0.01"]
    if starts:
        arguments += as_flags(**BRIEFLY, **{} if "warm_start_path" in flags else TINY)
    elif arguments[0] == "eval" and "input" not in flags:
        arguments += ["--max_eval_batch=2"]
    piped = " ".join(shlex.split(echo or "echo")[1:]) + "\n"
    with Path("piped").open("w+", encoding="utf-8") as file:
        file.write(piped)
        file.seek(0)
        monkeypatch.setattr(sys, "stdin", file)
        run_here(*arguments)


def run_python(source, names, demo_model, monkeypatch):
    def train(data, model_dir, **flags):
        if data:
            provide_text(data, "text", corpus=True)
            flags |= BRIEFLY | ({} if "warm_start_path" in flags else TINY)
        return real_train(data, model_dir, **flags)

    for name in re.findall(r'transformer_xl\.load\("([^"]+)"', source):
        provide_model(name, demo_model)
    real_train = transformer_xl.train
    with monkeypatch.context() as patch:
        patch.setattr(transformer_xl, "train", train)
        exec(compile(source, "example", "exec"), names)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda page: page.name)
def test_the_examples_of(page, demo_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    names = {"candidates": LINES[:2], "reviews": LINES[:2]}  # What the reader is to bring.
    for kind, example in examples(page):
        print(example)  # Shown if it fails.
        if kind == "python":
            run_python(example, names, demo_model, monkeypatch)
        else:
            run_command(example, demo_model, monkeypatch)


def test_the_examples_are_found():
    found = [example for page in PAGES for _, example in examples(page)]
    for part in ("--warm_start_path", "tf.saved_model.load", "| transformer-xl score", " share "):
        assert any(part in example for example in found), part
