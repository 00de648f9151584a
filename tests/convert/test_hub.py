"""`import` of a hub id, from a stand-in for the hub on this machine."""

import hashlib
import http.server
import json
import pickle
import threading
import types

import pytest
from huggingface_hub import constants
from support import read_weights, run_here, run_process
from their_models import CONFIG, their_tokenizer, their_weights, torch_save, with_tied_names
from tiny_models import WIKITEXT

import transformer_xl

NAME, COMMIT = "transfo-xl/transfo-xl-wt103", "40a186d" + "0" * 33


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the files that the published repository has, and notes which are downloaded."""
    (folder := tmp_path / "repository").mkdir()
    tokenizer = their_tokenizer([word.encode().decode("latin-1") for word in WIKITEXT.tokens])
    weights = with_tied_names(their_weights())
    weights["crit.out_layers.0.bias"][0] = -50
    weights["crit.cluster_bias"][1] = weights["crit.out_layers.2.bias"][-2] = 50  # café
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "vocab.json").write_text(json.dumps(tokenizer["sym2idx"]))
    (folder / "vocab.pkl").write_bytes(pickle.dumps(tokenizer))
    torch_save(tokenizer, folder / "vocab.bin", archive=False)
    torch_save(weights, folder / "pytorch_model.bin", archive=False)
    downloaded = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path[1:].partition("/resolve/")
            revision, _, name = rest.partition("/")
            error = (
                (repository != NAME and "RepoNotFound")
                or (revision not in ("main", COMMIT) and "RevisionNotFound")
                or (not (folder / name).is_file() and "EntryNotFound")
            )
            data = b"" if error else (folder / name).read_bytes()
            self.send_response(404 if error else 200)
            self.send_header("X-Error-Code", error or "")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if self.command == "GET" and not error:
                downloaded.append(name)
                self.wfile.write(data)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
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
        yield types.SimpleNamespace(folder=folder, downloaded=downloaded)
        server.shutdown()


def test_the_published_files_import_and_know_their_accents(hub, monkeypatch):
    run_process("import", NAME, "--model_dir=wt103")
    assert hub.downloaded == ["config.json", "vocab.pkl", "pytorch_model.bin"]
    model = transformer_xl.load("wt103")
    assert model.score("café 東京").unknown == 0
    assert model.generate(max_tokens=2, temperature=0) == "café café"

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    run_here("import", NAME, "--model_dir=from_the_cache")
    assert len(hub.downloaded) == 3
    assert read_weights("from_the_cache").keys() == read_weights("wt103").keys()


def test_shards_are_found_through_their_index(hub):
    (hub.folder / "pytorch_model.bin").unlink()
    weights, holders = list(their_weights().items()), {}
    for i, shard in enumerate(["pytorch_model-1-of-2.bin", "pytorch_model-2-of-2.bin"]):
        torch_save(dict(weights[i::2]), hub.folder / shard, archive=True)
        holders |= dict.fromkeys(dict(weights[i::2]), shard)
    (hub.folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": holders}))
    run_process("import", NAME, "--model_dir=wt103", f"--revision={COMMIT}")
    assert set(holders.values()) < set(hub.downloaded)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no/such-model"], "no/such-model is no folder"),
        ([NAME, "--revision=other"], "cannot be had from the hub"),
        (["./missing"], "missing does not exist"),
        (["repository", "--revision=main"], "--revision is for a model on the hub"),
    ],
)
def test_what_cannot_be_found_is_named(hub, arguments, message):
    assert message in run_here("import", *arguments, "--model_dir=wt103", status=1).stderr
    assert not hub.downloaded and not list(hub.folder.parent.glob("*wt103*"))


def test_another_kind_of_model_is_refused_before_its_weights_come(hub):
    (hub.folder / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    assert "model_type=gpt2" in run_process("import", NAME, "--model_dir=wt103", status=1).stderr
    assert hub.downloaded == ["config.json"]
