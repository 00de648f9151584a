"""The model of lm-evaluation-harness, run by the real harness on local tasks."""

import importlib
import json
import math
import sys
import types

import pytest
from support import run_here, run_process, shared
from tiny_models import json_lines, subwords, write_model

import transformer_xl

pytestmark = pytest.mark.slow

DOCUMENT = "the cat sat on the mat.\n\na dog ran to the shop, and the café sat.\n" * 3
PAIRS = 60


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), subwords(), n_layer=1)


@pytest.fixture(scope="module")
def harness():
    """Imported here, as only the slow tests have lm-eval."""
    return importlib.import_module("transformer_xl.harness")


@pytest.fixture(scope="module")
def harnessed(harness, folder):
    return harness.HarnessModel.create_from_arg_string(f"pretrained={folder}", {"batch_size": "4"})


@pytest.fixture(scope="module")
def model(folder):
    return transformer_xl.load(folder)


def requests(*arguments):
    return [types.SimpleNamespace(args=own) for own in arguments]


def test_a_continuation_gets_the_spaces_at_its_border(harnessed, model):
    pairs = [("the cat", " sat"), ("the cat ", "sat"), ("", "the dog"), ("a\n", "dog"), ("a", "")]
    pairs += [("the cat sat " * 100, text) for text in ("on", "on the mat.", "a")]
    found = [log_prob for log_prob, _ in harnessed.loglikelihood(requests(*pairs))]
    pairs[1] = ("the cat", " sat")
    pairs[3] = ("a", "\ndog")
    expected = [model.score(text, context=c, end_of_line=False).log_prob for c, text in pairs]
    assert found == pytest.approx(expected, abs=1e-4)


def test_the_greedy_flag_tells_whether_generation_writes_the_continuation(harness, tmp_path):
    harnessed = harness.HarnessModel(
        write_model(tmp_path, n_layer=1, biases={"<unk>": 9}), batch_size=4
    )
    model = transformer_xl.load(tmp_path)
    [_, (second, _)] = [pair for pair in model.next_tokens("a dog", 3) if pair[0] != "<unk>"]
    greedy = model.generate("a dog", max_tokens=6, temperature=0)
    texts = [greedy, f" {second}", f"{greedy} 東京", " zebra"]
    found = harnessed.loglikelihood(requests(*[("a dog", text) for text in texts]))
    assert [flag for _, flag in found] == [True, False, False, False]


def test_generation_in_batches_equals_one_prompt_at_a_time(harnessed, model):
    prompts = ["", "the cat", "a dog ran to the shop, " * 9, "the", "sat on the ", "a"]
    stop = model.generate("the cat", max_tokens=12, temperature=0)[4:6]
    options = [{"until": [stop, ""], "max_gen_toks": 12}] * 5
    options.append({"max_new_tokens": 3, "num_beams": 1})
    found = harnessed.generate_until(requests(*zip(prompts, options, strict=True)))
    expected = [model.generate(p, max_tokens=12, temperature=0, stop=stop) for p in prompts[:5]]
    assert found == [*expected, model.generate("a", max_tokens=3, temperature=0)]


def test_equal_requests_for_samples_get_different_ones(harnessed):
    sampled = ("a", {"do_sample": True, "temperature": 1, "max_gen_toks": 9})
    assert len(set(harnessed.generate_until(requests(*[sampled] * 4)))) == 4


def test_an_option_that_would_be_ignored_is_refused(harnessed):
    with pytest.raises(transformer_xl.UserError, match="num_beams=4"):
        harnessed.generate_until(requests(("a", {"num_beams": 4})))


def test_the_harness_agrees_with_score(folder, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    pairs = json_lines(shared("corpora/blimp/anaphor_number_agreement.jsonl").read_text())[:PAIRS]
    (tmp_path / "document.txt").write_text(DOCUMENT, encoding="utf-8")
    (tmp_path / "tasks").mkdir()
    tasks = {
        "pairs": {
            "output_type": "multiple_choice",
            "doc_to_target": 0,
            "doc_to_choice": "{{[sentence_good, sentence_bad]}}",
            "target_delimiter": "",
        },
        "whole": {"output_type": "loglikelihood_rolling", "doc_to_target": "text"},
        "written": {
            "output_type": "generate_until",
            "doc_to_text": "the cat",
            "doc_to_target": "text",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4},
        },
    }
    written = model.generate("the cat", max_tokens=4, temperature=0, stop="\n")
    records = {"pairs": pairs, "whole": [{"text": DOCUMENT}], "written": [{"text": written}]}
    for name, task in tasks.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records[name])))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": f"{name}.jsonl"}}
        common = {"task": name, "test_split": "train", "doc_to_text": ""}
        (tmp_path / f"tasks/{name}.yaml").write_text(json.dumps(common | source | task))
    run_process(
        *["harness", "--model_args", f"pretrained={folder}", "--include_path", "tasks"],
        *["--tasks", ",".join(tasks), "--output_path", "out"],
    )
    results = json.loads(next(tmp_path.glob("out/*/results*.json")).read_text())["results"]

    def log_probs(*flags):
        rows = json_lines(run_here("score", f"--model_dir={folder}", *flags).stdout)
        return [row["log_prob"] for row in rows]

    bits = -sum(log_probs("--input=document.txt", "--document")) / math.log(2)
    assert results["whole"]["bits_per_byte,none"] == pytest.approx(bits / len(DOCUMENT.encode()))
    good, bad = (
        log_probs("--input=pairs.jsonl", f"--text_field=sentence_{kind}", "--noend_of_line")
        for kind in ("good", "bad")
    )
    assert 0 < results["pairs"]["acc,none"] == sum(map(float.__gt__, good, bad)) / PAIRS < 1
    assert results["written"]["exact_match,none"] == 1


def test_wrong_model_arguments_are_named(harness, folder):
    for arguments in ("", f"pretrained={folder},dtype=half"):
        with pytest.raises(transformer_xl.UserError, match="pretrained=MODEL_DIR"):
            harness.HarnessModel.create_from_arg_string(arguments)


def test_a_missing_library_is_named(harness, monkeypatch):
    monkeypatch.delitem(sys.modules, "transformer_xl.harness")
    monkeypatch.setitem(sys.modules, "lm_eval.models", None)
    assert 'pip install "lm-eval' in run_here("harness", "--tasks", "x", status=1).stderr
