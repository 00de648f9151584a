"""getdata.sh, against a server of our own on loopback. No test may reach a real host."""

import hashlib
import http.server
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import threading
import zipfile

import pyarrow.parquet
import pytest
from support import ROOT, run_here

from transformer_xl.config.corpus_options import DATASETS, LM1B_SHARDS, SPLITS
from transformer_xl.data import download

WT103 = "wikitext-103-v1.zip"
LM1B = LM1B_SHARDS.split("/")[0]
HELD_OUT = "heldout-monolingual.tokenized.shuffled/news.en.heldout-00000-of-00050"


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def tarred(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        link = tarfile.TarInfo(LM1B_SHARDS.replace("*", "00009-of-00100"))
        link.type = tarfile.SYMTYPE
        link.linkname = "../../../valid.txt"
        archive.addfile(link)
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def wikitext(folder):
    members = {f"{folder}/wiki.{split}.tokens": f" {split} text \n" * 50 for split in SPLITS}
    return zipped(members | {"../escaped": "x"})


def parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": rows}), buffer)
    return buffer.getvalue()


FILES = {
    "train-00000-of-00002.parquet": parquet(["", " = café = \n"]),
    "train-00001-of-00002.parquet": parquet([" more \n", ""]),
    "validation-00000-of-00001.parquet": parquet([" valid text \n"]),
    "test-00000-of-00001.parquet": parquet([" test text \n"] * 50),
    WT103: wikitext("wikitext-103"),
    "wikitext-2-v1.zip": wikitext("wikitext-2"),
    **{f"ptb.{split}.txt": f" {split} text \n".encode() for split in SPLITS},
    "enwik8.zip": zipped({"enwik8": b"x" * 54 + b"A\nB" + "é!".encode()}),
    "text8.zip": zipped({"text8": b"x" * 54 + b"a b" + b" cd"}),
    f"{LM1B}.tar.gz": tarred(
        {
            LM1B_SHARDS.replace("*", "00001-of-00100"): b"train text\n",
            f"{LM1B}/{HELD_OUT}": b"text\n",
            "../escaped": b"x",
        }
    ),
    "1b_word_vocab.txt": b"<S> 3\n<UNK> 2\ntext 1\n",
}
TRAIN_OF_ROWS = " \n = café = \n more \n \n".encode()


def checksum(name, published):
    """Returns the checksum of our file of this name, of the same kind as the published one."""
    data = FILES.get(name, TRAIN_OF_ROWS)
    kind = published.rpartition(":")[0]
    if kind == "git":
        digest = subprocess.check_output(["git", "hash-object", "--stdin"], input=data).decode()
    else:
        digest = hashlib.new(kind or "sha256", data).hexdigest()
    return f"{kind}:{digest.strip()}"


CHECKSUMS = {name: checksum(name, published) for name, published in download.CHECKSUMS.items()}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        data = server.files.get(self.path[1:])
        if data is None:
            return self.send_error(404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.starts.append(start)
        start = start if server.ranges else 0
        if server.forbidden:
            return self.send_error(403)
        if start >= len(data):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(data) - start))
        self.end_headers()
        self.wfile.write(data[start:][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    """Serves FILES, and makes their checksums the expected ones."""
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    first_sources = {name: data for name, data in FILES.items() if "parquet" not in name}
    server.files = first_sources
    server.starts = []  # The offset that each request asked for.
    server.cuts = []  # After how many bytes each of the next answers is cut off.
    server.ranges = True
    server.forbidden = False
    server.url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(download, "CHECKSUMS", CHECKSUMS)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def getdata(server, tmp_path):
    places = [f"--data_dir={tmp_path}", f"--mirror={server.url}"]
    return lambda *arguments: download.main([*places, *map(str, arguments)])


def has_wt103(folder):
    return (folder / "wikitext-103/test.txt").read_text() == " test text \n" * 50


def test_all_six_arrive_ready_to_prepare(getdata, server, tmp_path):
    assert getdata("full") == 0
    folders = {name: tmp_path / DATASETS[name].folder for name in download.DOWNLOADS}
    held_out = {
        name: [(folder / f"{split}.txt").read_text()[:13] for split in ("valid", "test")]
        for name, folder in folders.items()
    }
    assert held_out == {
        **{name: [" valid text \n", " test text \n "] for name in ("wt103", "wt2")},
        "ptb": [" valid text \n", " test text \n"],
        "enwik8": ["65 \n 66", "195 169 33"],
        "text8": ["a _ b", "_ c d"],
        "lm1b": ["text\n", "text\n"],
    }
    for name, folder in folders.items():
        run_here("prepare", f"--data_dir={folder}", "--eval_batch_size=1")
        assert json.loads((folder / "corpus-info.json").read_text())["dataset"] == name
    assert not [p for p in tmp_path.rglob("*") if p.name == "escaped" or p.is_symlink()]
    requests = len(server.starts)
    assert getdata("full") == 0
    assert len(server.starts) == requests


@pytest.mark.parametrize(("ranges", "starts"), [(True, [0, 500, 1200]), (False, [0, 500, 0])])
def test_a_cut_connection_is_resumed(getdata, server, tmp_path, ranges, starts):
    server.cuts = [500, 700]
    server.ranges = ranges
    assert getdata() == 0
    assert server.starts == starts
    assert has_wt103(tmp_path)


def test_a_later_run_resumes_too(getdata, server, tmp_path, capsys):
    server.cuts = [500, 0]
    assert getdata() == 1
    assert "Run this again to resume" in capsys.readouterr().err
    assert not (tmp_path / "wikitext-103").exists()
    assert getdata() == 0
    assert server.starts[-1] == 500


@pytest.mark.parametrize("leftover", [b"rubbish", FILES[WT103], FILES[WT103] + b"x"], ids=len)
def test_any_leftover_part_ends_well(getdata, tmp_path, leftover):
    (tmp_path / "downloads").mkdir()
    (tmp_path / "downloads" / f"{WT103}.partial").write_bytes(leftover)
    assert getdata() == 0
    assert has_wt103(tmp_path)


def test_wikitext_103_has_a_second_source(getdata, server, tmp_path, monkeypatch, capsys):
    server.files = {name: data for name, data in FILES.items() if name != WT103}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pyarrow", None)
        assert getdata() == 1
    assert "pip install pyarrow" in capsys.readouterr().err
    assert not server.starts
    assert getdata() == 0
    assert (tmp_path / "wikitext-103/train.txt").read_bytes() == TRAIN_OF_ROWS
    assert has_wt103(tmp_path)


def test_the_second_source_must_give_the_original_text(getdata, server, monkeypatch, capsys):
    server.files = {name: data for name, data in FILES.items() if name != WT103}
    monkeypatch.setitem(CHECKSUMS, "train.txt", "sha1:0")
    assert getdata() == 1
    assert "train.txt is not the original" in capsys.readouterr().err


def test_a_word_list_of_the_right_length_can_be_the_wrong_one(getdata, server, capsys):
    server.files["1b_word_vocab.txt"] = FILES["1b_word_vocab.txt"].replace(b"text", b"next")
    assert getdata("lm1b") == 1
    assert "git checksum is" in capsys.readouterr().err


def test_a_refusal_names_the_ways_around_it(getdata, server, capfd):
    server.forbidden = True
    assert getdata("wt2") == 1
    assert re.search("(?s)403.*--mirror.*--archive", capfd.readouterr().err)
    assert server.starts == [0]


@pytest.mark.parametrize(("name", "file"), [("wt103", WT103), ("lm1b", "1b_word_vocab.txt")])
def test_a_wrong_file_is_not_kept(getdata, server, tmp_path, capsys, name, file):
    server.files[file] = b"<html>Please log in</html>"
    assert getdata(name) == 1
    assert f"{file} gave the wrong file" in "".join(capsys.readouterr())
    assert not list(tmp_path.rglob(f"{file}*"))
    assert not (tmp_path / DATASETS[name].folder).exists()


def test_an_archive_at_hand_needs_no_network(getdata, server, tmp_path, capsys):
    archive = tmp_path / "wikitext (1).zip"
    archive.write_bytes(FILES[WT103][:-30])
    assert getdata("--archive", archive) == 1
    assert "sha256 checksum is" in capsys.readouterr().err
    assert getdata("--archive", archive, "--noverify") == 1
    assert "Cannot unpack" in capsys.readouterr().err
    assert archive.exists() and not list(tmp_path.glob("*wikitext-103*"))
    archive.write_bytes(FILES[WT103])
    assert getdata("--archive", archive) == 0
    assert has_wt103(tmp_path) and not server.starts


def test_the_lack_of_curl_is_named(getdata, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert getdata() == 1
    assert "Install curl" in capsys.readouterr().err


def test_a_half_finished_folder_is_set_aside(getdata, tmp_path):
    (tmp_path / "wikitext-103").mkdir()
    (tmp_path / "wikitext-103/train.txt").write_text("mine")
    assert getdata() == 0
    assert has_wt103(tmp_path)
    assert (tmp_path / "wikitext-103.incomplete-1/train.txt").read_text() == "mine"


def test_the_script_runs_on_a_bare_python(server, tmp_path):
    bare = tmp_path / "bare python"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')  # No site-packages.
    bare.chmod(0o755)
    command = ["bash", ROOT / "getdata.sh", "--mirror", server.url, "--data_dir", "my data"]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHON": str(bare)}, "capture_output": True}
    refused = subprocess.run(command, **options)
    assert refused.returncode == 1 and b"checksum" in refused.stderr
    accepted = subprocess.run([*command, "--noverify"], **options)
    assert accepted.returncode == 0
    assert has_wt103(tmp_path / "my data")
