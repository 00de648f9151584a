"""`import` of a model's id, from a mock of the Hugging Face hub on this machine."""

import hashlib
import http.server
import json
import pickle
import threading

import pytest
from huggingface_hub import constants
from support import read_weights, run_here, run_process
from their_models import CONFIG, their_tokenizer, their_weights, torch_save, with_tied_names
from tiny_models import WIKITEXT

import transformer_xl

NAME = "transfo-xl/transfo-xl-wt103"
COMMIT = "40a186d" + "0" * 33


def write_repository(folder):
    """Writes a tiny model in the files that the published repository has. It always says café."""
    folder.mkdir()
    tokenizer = their_tokenizer([word.encode().decode("latin-1") for word in WIKITEXT.tokens])
    weights = with_tied_names(their_weights())
    weights["crit.out_layers.0.bias"][0] = -50
    weights["crit.cluster_bias"][1] = 50
    weights["crit.out_layers.2.bias"][-2] = 50
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "vocab.json").write_text(json.dumps(tokenizer["sym2idx"]))
    (folder / "vocab.pkl").write_bytes(pickle.dumps(tokenizer))
    torch_save(tokenizer, folder / "vocab.bin", archive=False)
    torch_save(weights, folder / "pytorch_model.bin", archive=False)
    return folder


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Answers as the hub does. Its server has a `folder`, and a list `downloaded`."""

    def do_HEAD(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        error = self._error_code(repository, revision, name)
        data = b"" if error else (self.server.folder / name).read_bytes()
        self.send_response(404 if error else 200)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET" and not error:
            self.server.downloaded.append(name)
            self.wfile.write(data)

    do_GET = do_HEAD

    def _error_code(self, repository, revision, name):
        if repository != NAME:
            return "RepoNotFound"
        if revision not in ("main", COMMIT):
            return "RevisionNotFound"
        return "" if (self.server.folder / name).is_file() else "EntryNotFound"

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The mock's server, to which huggingface_hub is pointed."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.folder = write_repository(tmp_path / "repository")
        server.downloaded = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        # The variables are for new processes. This one read them when it imported the library.
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


def test_only_the_files_that_are_needed_are_downloaded(hub):
    run_process("import", NAME, "--model_dir=wt103")
    assert hub.downloaded == ["config.json", "vocab.pkl", "pytorch_model.bin"]


def test_the_published_model_reads_and_writes_accented_words(hub):
    run_here("import", NAME, "--model_dir=wt103")
    model = transformer_xl.load("wt103")
    assert model.score("café 東京").unknown == 0
    assert model.generate(max_tokens=2, temperature=0) == "café café"


def test_offline_the_model_comes_from_the_cache(hub, monkeypatch):
    run_here("import", NAME, "--model_dir=online")
    hub.downloaded.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    run_here("import", NAME, "--model_dir=offline")
    assert not hub.downloaded
    assert read_weights("offline").keys() == read_weights("online").keys()


def test_shards_are_found_through_their_index(hub):
    (hub.folder / "pytorch_model.bin").unlink()
    weights = list(their_weights().items())
    shards = {"pytorch_model-1-of-2.bin": weights[::2], "pytorch_model-2-of-2.bin": weights[1::2]}
    for name, items in shards.items():
        torch_save(dict(items), hub.folder / name, archive=True)
    index = {"weight_map": {key: name for name, items in shards.items() for key, _ in items}}
    (hub.folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    run_here("import", NAME, "--model_dir=wt103", f"--revision={COMMIT}")
    assert set(shards) < set(hub.downloaded)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no/such-model"], "There is no folder no/such-model"),
        ([NAME, "--revision=other"], "could not be downloaded from the hub"),
        (["./missing"], "missing does not exist"),
        (["repository", "--revision=main"], "--revision is for a model on the hub"),
    ],
)
def test_what_cannot_be_found_is_named(hub, arguments, message):
    assert message in run_here("import", *arguments, "--model_dir=wt103", status=1).stderr
    assert not hub.downloaded and not list(hub.folder.parent.glob("*wt103*"))


def test_another_kind_of_model_is_refused_before_its_weights_are_downloaded(hub):
    (hub.folder / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    assert "model_type=gpt2" in run_here("import", NAME, "--model_dir=wt103", status=1).stderr
    assert hub.downloaded == ["config.json"]
