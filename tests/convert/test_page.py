"""The index.html of an ONNX export, in headless Chromium."""

import json
import math
import re
import shutil

import numpy as np
import pytest
from browser import CDN, NODE_MODULES, ModelPage, need_node, npm_copy, static_host
from every_tokenizer import GREEDY_TOKENS, PROMPTS, printed, python_log_probs

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp;'


@pytest.fixture(scope="module")
def address_of(common_folder):
    """Returns a function that gives the address of a temporary folder, below a host's root."""
    with static_host(common_folder) as host:
        yield lambda folder: f"{host}{folder.relative_to(common_folder).as_posix()}/"


@pytest.fixture
def tab(browser):
    """A new tab, with nothing in it."""
    with ModelPage(browser) as page:
        yield page


@pytest.fixture(scope="module")
def page(browser, address_of, onnx_export):
    """A tab with a model of bytes, which never ends a text by itself."""
    with ModelPage(browser) as page:
        yield page.open(address_of(onnx_export("bytes").folder))


@pytest.fixture(scope="module")
def subwords_page(browser, address_of, onnx_export):
    with ModelPage(browser) as page:
        yield page.open(address_of(onnx_export("subwords").folder))


def python_bits(folder, text):
    return [-log_prob / math.log(2) for log_prob in python_log_probs(folder, text)]


def test_greedy_text_is_pythons(subwords_page, onnx_export):
    subwords_page.set(max_tokens=GREEDY_TOKENS)
    for prompt in PROMPTS:
        assert printed(subwords_page.continued(prompt)) == onnx_export("subwords").greedy[prompt]


def test_the_surprisals_are_tensorflows(subwords_page, onnx_export):
    bits = [bits for _, bits in subwords_page.surprisals(PROMPTS[-1])]
    expected = python_bits(onnx_export("subwords").model, PROMPTS[-1])
    np.testing.assert_allclose(bits, expected, atol=1e-4)


def test_a_model_that_loads_shows_no_notice(subwords_page):
    assert subwords_page.tab.locator(".notice:visible").count() == 0


def test_an_unknown_word_is_shown_as_it_was_typed(tab, address_of, onnx_export):
    tokens = tab.open(address_of(onnx_export("wikitext").folder)).surprisals("the zorblax, sat")
    assert [text for text, _ in tokens] == ["the", " zorblax", ",", " sat"]
    assert tab.tab.locator(".unknown").all_text_contents() == [" zorblax"]
    assert "1 token of your text not in the vocabulary" in tab.text_of("status")


def test_the_bytes_of_a_character_share_one_colour(page, onnx_export):
    first, *others = python_bits(onnx_export("bytes").folder, "a東")
    assert page.surprisals("a東") == [
        ("a", pytest.approx(first, abs=1e-4)),
        ("東", pytest.approx(sum(others), abs=1e-4)),
    ]


def test_a_more_surprising_token_has_a_stronger_colour(page):
    bits = [bits for _, bits in page.surprisals("the cat sat")]
    read = "tokens => tokens.map(token => getComputedStyle(token).backgroundColor)"
    colours = page.tab.eval_on_selector_all(".token", read)
    opacities = [float(re.findall(r"[\d.]+", colour)[-1]) for colour in colours]
    assert opacities[np.argmax(bits)] == max(opacities) > opacities[np.argmin(bits)]


def test_markup_is_shown_as_text(page):
    page.set()
    assert page.continued(MARKUP).startswith(MARKUP)
    assert page.tab.locator("#output img, #output b").count() == 0
    assert "".join(text for text, _ in page.surprisals(MARKUP)) == MARKUP


def test_a_seed_repeats_a_text(page):
    texts = []
    for seed in (1, 1, 2):
        page.set(temperature=1, top_p=0.9, seed=seed)
        texts.append(page.continued("the"))
    assert texts[0] == texts[1] != texts[2]


def test_text_streams_until_stop_is_pressed(page):
    page.set(temperature=1, max_tokens=20_000)
    page.tab.fill("#prompt", "")
    page.press("Continue")
    page.tab.locator(
        "[data-state=running] #output", has_text=re.compile(r"\S.*\S", re.S)
    ).wait_for()
    page.press("Stop")
    page.wait_until_idle()
    assert page.text_of("status").startswith("Stopped")
    assert len(page.text_of("output")) < 5_000  # A character has at most four bytes.


def test_the_keyboard_starts_and_stops_the_model(page):
    page.set(temperature=1, max_tokens=20_000)
    page.tab.press("#prompt", "Control+Enter")
    page.tab.wait_for_selector("[data-state=running]")
    page.tab.keyboard.press("Escape")
    page.wait_until_idle()
    assert page.text_of("status").startswith("Stopped")


def test_the_keyboard_reaches_every_control_and_token(page):
    page.surprisals("ab")
    page.tab.focus("#prompt")
    reached = []
    for _ in range(8):
        page.tab.keyboard.press("Tab")
        reached.append(page.tab.evaluate("document.activeElement.id"))
    buttons = ["continue", "surprisal", "stop"]
    assert reached == [*buttons, "temperature", "top-p", "max-tokens", "seed", "output"]
    for key in ("Home", "ArrowRight"):
        page.tab.keyboard.press(key)
    assert re.match(r"b [\d.]+ bits", page.text_of("detail"))


def test_the_page_fits_a_phone(page):
    page.tab.set_viewport_size({"width": 320, "height": 640})
    page.surprisals("x" * 200)
    assert page.tab.evaluate("document.documentElement.scrollWidth") == 320


def test_nothing_is_requested_once_the_model_has_loaded(page):
    requests_while_loading = list(page.requests)
    page.set()
    page.continued("secret")
    page.surprisals("secret")
    assert page.requests == requests_while_loading


def test_the_browser_blocks_connections_once_the_model_has_loaded(subwords_page):
    attempt = "fetch('onnx.json').then(() => 'sent', () => 'blocked')"
    assert subwords_page.tab.evaluate(attempt) == "blocked"


def test_the_libraries_are_pinned_to_the_versions_under_test(onnx_export):
    need_node()
    source = (onnx_export("bytes").folder / "index.html").read_text("utf-8")
    urls = re.findall(r'"(https://[^"]+)"', source)
    assert len(urls) == 3
    for parts in map(CDN.fullmatch, urls):
        installed = json.loads((NODE_MODULES / parts["package"] / "package.json").read_bytes())
        assert parts["version"] == installed["version"]


def test_a_changed_library_is_not_run(tab, address_of, onnx_export):
    def with_changed_comment(route):
        source = npm_copy(route.request.url).read_bytes()
        route.fulfill(body=source.replace(b"Copyright", b"Copyleft.", 1))

    tab.tab.route("**/ort.wasm.bundle.min.mjs", with_changed_comment)
    tab.open(address_of(onnx_export("bytes").folder))
    assert "ort.wasm.bundle.min.mjs is not the file that this page expects" in tab.text_of("error")


def test_loading_shows_its_progress(tab, address_of, onnx_export):
    held_back = []
    tab.tab.route("**/*.wasm", lambda route: held_back.append(route))
    tab.tab.goto(address_of(onnx_export("bytes").folder))
    tab.tab.get_by_text(re.compile(r"Loading 0\.[1-9] of 1\d\.\d MB")).wait_for()
    assert 0 < tab.tab.evaluate("document.getElementById('progress').value") < 0.1
    held_back[0].fallback()
    tab.wait_until_idle()
    assert tab.tab.is_hidden("#progress")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "weights.bin is missing"), (b"version https://git-lfs", "weights.bin is not the file")],
)
def test_a_bad_file_is_named(content, message, tab, address_of, onnx_export, tmp_path):
    folder = shutil.copytree(onnx_export("bytes").folder, tmp_path / "copy")
    (folder / "weights.bin").unlink()
    if content:
        (folder / "weights.bin").write_bytes(content)
    assert message in tab.open(address_of(folder)).text_of("error")
    assert tab.tab.is_visible("#error")


def test_a_tokenizer_that_the_library_misreads_is_reported(tab, address_of, onnx_export, tmp_path):
    folder = shutil.copytree(onnx_export("t5").folder, tmp_path / "copy")
    definition = json.loads((folder / "tokenizer.json").read_bytes())
    (folder / "tokenizer.json").write_text(json.dumps(definition | {"pre_tokenizer": None}))
    assert tab.open(address_of(folder)).tab.is_visible("#misread")


def test_opened_as_a_file_the_page_says_what_to_do(tab, onnx_export):
    tab.open((onnx_export("bytes").folder / "index.html").as_uri())
    assert tab.tab.get_by_text("python -m http.server").is_visible()
