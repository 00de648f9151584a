"""The Python API's names, refusals and examples. Its results are tested in inference/."""

import re

import numpy as np
import pytest
from support import ROOT, run_here
from tiny_models import WIKITEXT, subwords, write_model
from toy_backend import toy

import transformer_xl
from transformer_xl import UserError
from transformer_xl.system.text_files import MAX_SCORED_LENGTH


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), n_layer=1)


@pytest.fixture(scope="module")
def model():
    return toy(WIKITEXT)[0]


def test_the_package_exports_its_public_names():
    names = ["Evaluation", "Model", "Reader", "Score", "UserError", "Word", "load", "train"]
    assert transformer_xl.__all__ == names


def test_a_model_has_only_the_documented_methods():
    public = {name for name in dir(transformer_xl.Model) if not name.startswith("_")}
    manual = (ROOT / "docs" / "reference" / "api.md").read_text(encoding="utf-8")
    assert public == set(re.findall(r"^\| `Model\.(\w+)", manual, re.M))


def test_a_score_has_the_released_fields_in_their_order(model):
    names = ["text", "log_prob", "tokens", "unknown", "per_token", "pieces", "per_word"]
    score = model.score("the cat", per_word=True)
    again = transformer_xl.Score(*(getattr(score, name) for name in names))
    assert vars(again) | {"bytes": score.bytes} == vars(score)


ARGUMENTS = {
    "score": ["text", "context", "end_of_line", "per_word", "entropy", "batch_size"],
    "hidden_states": ["text", "layer", "batch_size"],
    "attention": ["text", "context"],
    "next_tokens": ["prompt", "k"],
    "generate": ["prompt", "max_tokens", "temperature", "top_k", "top_p", "seed", "stop"],
    "stream": ["prompt", "no_repeat_ngram", "stop_at_line_end"],
    "reader": ["text"],
}
CONTEXT_OPTIONS = ["mem_len", "tgt_len", "same_length", "clamp_len"]
WRONG = [-3, float("nan"), b"the cat", [3], ["a", None], {"a": 1}, object(), np.zeros((2, 2))]


@pytest.mark.parametrize(
    ("method", "name"), [(method, name) for method, names in ARGUMENTS.items() for name in names]
)
def test_a_wrong_argument_raises_user_error_and_is_named(model, method, name):
    for value in WRONG:
        with pytest.raises(UserError, match=rf"^(--)?{name}(\[\d\])? must be"):
            getattr(model, method)(**{ARGUMENTS[method][0]: "a"} | {name: value})


@pytest.mark.parametrize("name", ["path", *CONTEXT_OPTIONS, "hide_empty", "data_dir", "amp"])
def test_load_raises_only_user_error(folder, name):
    for value in [*WRONG, "a\0b", "x" * 5000, "~nobody-at-all/model"]:
        if name != "data_dir" or not isinstance(value, str | bytes):  # It is not needed here.
            with pytest.raises(UserError):
                transformer_xl.load(**{"path": folder} | {name: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.score(3), "text must be a string, not 3"),
        (lambda model: model.score(None), "text must be a string"),
        (lambda model: model.score(["a", "b"], context=["c"]), "2 texts and 1 contexts"),
        (lambda model: model.score("a" * (MAX_SCORED_LENGTH + 1)), "the limit is"),
        (lambda model: model.generate(max_tokens=None), "max_tokens"),
        (lambda model: model.stream(samples=2), "no option samples"),
        (lambda model: model.reader().score("a", context="b"), "no option context"),
        (lambda model: model.reader().read(None), "text must be a string"),
    ],
)
def test_a_message_says_what_is_wrong(model, call, message):
    with pytest.raises(UserError, match=message):
        call(model)


def test_numpy_values_are_taken_as_python_ones(model):
    [score] = model.score(np.array(["a dog"]), batch_size=np.int64(4))
    assert score.log_prob == model.score("a dog").log_prob
    options = {"max_tokens": 5, "seed": 1, "top_k": 3, "temperature": 0.5}
    as_numpy = {name: np.array(value)[()] for name, value in options.items()}
    assert model.generate(**as_numpy) == model.generate(**options)


@pytest.mark.slow
def test_bfloat16_is_close_to_float32(folder):
    model = transformer_xl.load(folder)
    narrow = transformer_xl.load(folder, amp="bfloat16")
    text = "the cat sat on a mat"
    assert narrow.score(text).log_prob != model.score(text).log_prob
    assert narrow.score(text).log_prob == pytest.approx(model.score(text).log_prob, rel=0.02)
    assert dict(narrow.next_tokens(text, 30)) == pytest.approx(
        dict(model.next_tokens(text, 30)), abs=0.2
    )


def test_a_cpu_decodes_a_bfloat16_model_in_float32(folder):
    backend = transformer_xl.load(folder, amp="bfloat16")._model.backend
    assert backend.is_amp
    assert not backend.for_decoding.is_amp


@pytest.mark.slow
def test_a_bfloat16_reader_continues_from_its_own_cache_in_float32(folder):
    text = "the cat sat on a mat " * 8
    expected = dict(transformer_xl.load(folder).next_tokens(text, 30))
    reader = transformer_xl.load(folder, amp="bfloat16").reader(text)
    assert dict(reader.next_tokens(30)) == pytest.approx(expected, abs=0.2)


@pytest.mark.slow
def test_the_manuals_savedmodel_example_writes_the_greedy_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "MODEL", subwords(), n_layer=1)
    run_here("export", "--model_dir=MODEL", "--export_dir=served/1")
    model = transformer_xl.load("MODEL")
    names = {}
    text = (ROOT / "docs" / "reference" / "import-export.md").read_text(encoding="utf-8")
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    greedy = model.generate("the cat", max_tokens=20, temperature=0)
    assert capsys.readouterr().out == f"{greedy}\n"

    ids = names["facts"]["start_ids"] + subwords().lookup("the cat\n").tolist()
    state = {"memory": 0 * names["state"]["memory"], "seen": np.int32([0])}
    scored = names["model"].signatures["serving_default"](
        ids=np.int32([ids[:-1]]), labels=np.int32([ids[1:]]), **state
    )
    expected = model.score("the cat").log_prob
    assert np.sum(scored["log_probs"]) == pytest.approx(expected, abs=1e-4)
