"""The programs that an earlier manual gave for ONNX exports still work."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from browser import NODE_MODULES, need_node

from transformer_xl.inference.loading import load_text_model
from transformer_xl.inference.runner import RunnerConfig

LISTINGS = Path(__file__).with_name("released_programs.md").read_text("utf-8")
PROMPT = "the cat sat on the mat, and a dog ran to the shop.\nthe dog sat.\n\ncafé 東京"


def run_listing(language, export, folder):
    [source] = re.findall(rf"(?ms)^```{language}\n(.*?)^```", LISTINGS)
    if language == "js":
        need_node()
        (folder / "node_modules").symlink_to(NODE_MODULES)
    interpreter, name = {"py": (sys.executable, "sample.py"), "js": ("node", "sample.mjs")}[
        language
    ]
    (folder / name).write_text(source, "utf-8")
    return json.loads(subprocess.check_output([interpreter, folder / name, export, PROMPT]))


@pytest.mark.slow
@pytest.mark.parametrize("language", ["py", "js"])
# In 8 bits, a number that is rounded the other way changes all that follows a little.
@pytest.mark.parametrize(
    ("name", "tolerance"), [("match_model", 1e-3), ("subwords_in_8_bits", 0.2)]
)
def test_a_released_program_samples_from_the_model(
    language, name, tolerance, onnx_export, tmp_path
):
    folder = onnx_export(name).folder
    sample = run_listing(language, folder, tmp_path)

    model = load_text_model({"model_dir": str(folder)})
    prompt_ids = [*model.document_start_ids, *model.encode(PROMPT).ids]
    assert sample["ids"][: len(prompt_ids)] == prompt_ids

    ids = np.int32([sample["ids"]])
    runner = model.backend.runner(RunnerConfig(1, model.decoding_context))
    new_losses = runner.read(ids[:, :-1], ids[:, 1:]).losses[0, len(prompt_ids) - 1 :]
    assert sample["log_prob"] == pytest.approx(-new_losses.sum(), abs=tolerance)

    new_text = "".join(map(model.vocabulary.decoder().push, sample["ids"][len(prompt_ids) :]))
    assert sample["text"].replace("\ufffd", "") == new_text.replace("\ufffd", "")
