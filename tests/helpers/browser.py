"""Runs the page of an ONNX export: in headless Chromium, or its modules alone in Node.js."""

import contextlib
import functools
import http.server
import json
import re
import shutil
import subprocess
import threading
import urllib.parse

import pytest
from support import ROOT

NODE_MODULES = ROOT / "node_modules"
CDN = re.compile(r"https://cdn\.jsdelivr\.net/npm/(?P<package>.+)@(?P<version>[\d.]+)/(?P<file>.+)")
_CDN_HOST = "https://cdn.jsdelivr.net"
_CDN_PATH = "/npm/"
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # No other host can be reached.
]
_PATIENCE_MS = 120_000


def need_node():
    if not (shutil.which("node") and NODE_MODULES.is_dir()):
        pytest.skip("needs Node.js and `npm ci`")


def in_node(name, **arguments):
    """Runs a function of run_page_modules.js, which uses the page's modules without a browser."""
    need_node()
    command = ["node", ROOT / "tests" / "convert" / "run_page_modules.js"]
    job = json.dumps({"name": name, **arguments}).encode()
    return json.loads(subprocess.check_output(command, input=job))


@contextlib.contextmanager
def chromium():
    """Yields Playwright's handle on the Chromium that is on the PATH."""
    need_node()
    playwright = pytest.importorskip("playwright.sync_api")
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("needs chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable, args=_FLAGS)


class _Handler(http.server.SimpleHTTPRequestHandler):
    """Serves a folder. It also stands in for the CDN, with the files that npm has installed."""

    def translate_path(self, path):
        is_library = path.startswith(_CDN_PATH)
        return str(npm_copy(_CDN_HOST + path)) if is_library else super().translate_path(path)

    def end_headers(self):
        if self.path.startswith(_CDN_PATH):
            self.send_header("Access-Control-Allow-Origin", "*")
        super().end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def static_host(folder):
    """Serves `folder` as `python -m http.server` does, and yields its address."""
    handler = functools.partial(_Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def npm_copy(url):
    """Returns the installed file that an address on the CDN stands for."""
    parts = CDN.fullmatch(url)
    return NODE_MODULES / parts["package"] / parts["file"]


def _redirect_to_own_host(route):
    """Sends a request for the CDN to the page's host. Answering it here would take seconds."""
    path = route.request.url.removeprefix(_CDN_HOST)
    location = urllib.parse.urljoin(route.request.frame.url, path)
    route.fulfill(status=307, headers={"Location": location, "Access-Control-Allow-Origin": "*"})


class ModelPage(contextlib.AbstractContextManager):
    """A browser tab, used as a person would. Requests to the CDN get the files from npm."""

    def __init__(self, browser, **options):
        self.tab = browser.new_page(**options)
        self.tab.set_default_timeout(_PATIENCE_MS)
        self.tab.route(f"{_CDN_HOST}/**", _redirect_to_own_host)
        self.requests = []
        self.exceptions = []
        self.tab.on("request", lambda request: self.requests.append(request.url))
        self.tab.on("pageerror", lambda error: self.exceptions.append(error))

    def __exit__(self, *error):
        self.tab.close()
        assert not self.exceptions

    def open(self, url):
        self.tab.goto(url)
        self.wait_until_idle()
        return self

    def wait_until_idle(self):
        self.tab.wait_for_selector("[data-state=ready], [data-state=failed]")

    def press(self, button):
        self.tab.get_by_role("button", name=button).click()

    def set(self, *, temperature=0, top_p=1, max_tokens=40, seed=""):
        values = {"temperature": temperature, "top-p": top_p, "max-tokens": max_tokens}
        for name, value in {**values, "seed": seed}.items():
            self.tab.fill(f"#{name}", str(value))

    def text_of(self, id):
        return self.tab.text_content(f"#{id}")

    def _run(self, button, text):
        assert self.tab.is_hidden("#error"), self.text_of("error")
        self.tab.fill("#prompt", text)
        self.press(button)
        self.wait_until_idle()
        assert self.tab.is_hidden("#error"), self.text_of("error")

    def continued(self, prompt):
        """Returns the prompt with its continuation."""
        self._run("Continue", prompt)
        return self.text_of("output")

    def surprisals(self, text):
        """Returns the text and the bits of each coloured token. An unscored one has None."""
        self._run("Show surprisal", text)
        read = "tokens => tokens.map(token => [token.textContent, token.dataset.bits])"
        tokens = self.tab.eval_on_selector_all(".token", read)
        return [(shown, float(bits) if bits else None) for shown, bits in tokens]
