import json
import types

import filelock
import pytest
from browser import chromium
from every_tokenizer import CASES, GREEDY_TOKENS
from support import run_here
from tiny_models import write_model


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def onnx_export(common_folder):
    """Returns a function that gives one of `CASES`, exported once for all workers.

    Its result has the paths `model` and `folder`, and `greedy`: what `generate` prints, by prompt.
    """

    def make(name, root):
        case = CASES[name]
        write_model(root / "model", case.make_vocabulary(), **case.model_options())
        paths = [f"--model_dir={root / 'model'}", f"--export_dir={root / 'onnx'}"]
        run_here("export", *paths, "--format=onnx", *case.flags)
        # In 8 bits the export is its own reference. test_onnx.py compares the two backends.
        flags = [f"--model_dir={root / 'onnx'}", "--temperature=0", f"--max_tokens={GREEDY_TOKENS}"]
        prompts = {*case.prompts, *(prompt.replace("\n", "\r\n") for prompt in case.prompts)}
        return {p: run_here("generate", *flags, f"--prompt={p}").stdout for p in prompts}

    def get(name):
        root = common_folder / f"export_{name}"
        with filelock.FileLock(root.with_suffix(".lock")):
            if not (root / "greedy.json").exists():
                greedy = make(name, root)
                (root / "greedy.json").write_text(json.dumps(greedy), "utf-8")
        greedy = json.loads((root / "greedy.json").read_bytes())
        return types.SimpleNamespace(model=root / "model", folder=root / "onnx", greedy=greedy)

    return get
