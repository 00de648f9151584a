"""The page's modules run every kind of model as Python does.

They run in one process of Node.js here, because a browser takes seconds to load each model.
"""

import numpy as np
import pytest
from browser import in_node
from every_tokenizer import CASES, GREEDY_TOKENS, printed, python_log_probs

pytestmark = pytest.mark.slow

# In 8 bits, a float that differs from Python's in its last bit may be rounded the other way.
IN_8_BITS = {name for name, case in CASES.items() if "--int8" in case.flags}


@pytest.fixture(scope="module")
def results(onnx_export):
    models = {name: [str(onnx_export(name).folder), case.prompts] for name, case in CASES.items()}
    return in_node("run_models", models=models, max_tokens=GREEDY_TOKENS)


def test_greedy_text_is_pythons(results, onnx_export):
    for name in CASES.keys() - IN_8_BITS:
        for typed, continuation in results[name]["continuations"].items():
            # A text box has only line feeds, which stand for the model's own line ends.
            prompt = typed.replace("\n", "\r\n") if name == "crlf" else typed
            assert printed(prompt + continuation) == onnx_export(name).greedy[prompt], name


def test_log_probabilities_are_pythons(results, onnx_export):
    for name, case in CASES.items():
        expected = python_log_probs(onnx_export(name).folder, case.prompts[-1])
        tolerance = 0.1 if name in IN_8_BITS else 1e-4
        np.testing.assert_allclose(
            results[name]["log_probs"], expected, atol=tolerance, err_msg=name
        )


def test_no_tokenizer_is_reported_as_misread(results):
    assert {result["misread_example"] for result in results.values()} == {None}
