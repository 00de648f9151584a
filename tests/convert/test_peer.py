"""Weights go to and from Hugging Face's Transformer-XL, and give the same log-probabilities."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support import ROOT, run_here
from tiny_models import WIKITEXT, json_lines, write_model

from transformer_xl.config.model_options import ContextConfig

pytestmark = pytest.mark.peer

LENGTH = 7
TEXT = " ".join(np.random.default_rng(0).choice(WIKITEXT.tokens[1:], 45))
# The settings that are left out are those of transfo-xl-wt103.
SMALL = {"vocab_size": 30, "cutoffs": [6, 12, 20], "n_layer": 3, "d_model": 64, "d_embed": 64}
SMALL |= {"n_head": 4, "d_head": 16, "d_inner": 48, "mem_len": 16, "clamp_len": 10}
# Each case's changes to SMALL, and its files: safetensors with a plain "pickle", or torch.save's
# "zip" or "legacy" format.
IMPORTS = {
    "published": ({}, "legacy"),
    "safetensors": ({}, "pickle"),
    "div_val_1": ({"div_val": 1}, "zip"),
    "projected": ({"div_val": 1, "d_embed": 24, "untie_r": False, "same_length": False}, "legacy"),
    "untied": ({"tie_word_embeddings": False, "proj_share_all_but_first": False}, "zip"),
    "partly_tied": ({"tie_projs": [True, False, True, True], "clamp_len": -1}, "pickle"),
    "pre_lnorm": ({"pre_lnorm": True}, "pickle"),
    "pre_lnorm_whole_memory": ({"pre_lnorm": True, "same_length": False}, "zip"),
    "no_cutoffs": ({"cutoffs": [], "div_val": 1, "d_embed": 24}, "pickle"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder with Hugging Face's models, and its log-probabilities for these and for ours."""
    python = Path(os.environ.get("PEER_PYTHON", ROOT / ".venv-peer/bin/python"))
    if not python.exists():
        pytest.skip(f"needs torch and transformers 4.35.2 in {python}, or in $PEER_PYTHON")
    root = tmp_path_factory.mktemp("peer")
    sizes = {name: SMALL[name] for name in SMALL.keys() - {"cutoffs", "mem_len", "clamp_len"}}
    sizes |= {"cutoffs": (0, 6, 12, 20, 30), "div_val": 4, "proj_share_all_but_first": True}
    write_model(root / "ours", context=ContextConfig(LENGTH, 15, True, 10), **sizes)
    cases = {
        name: {"config": SMALL | changes, "form": form} for name, (changes, form) in IMPORTS.items()
    }
    cases["ours"] = {
        "config": SMALL | {"layer_norm_epsilon": 1e-12},
        "checkpoint": str(root / "ours/model.ckpt"),
    }
    job = {"cases": cases, "ids": WIKITEXT.lookup(f"\n{TEXT}\n").tolist(), "length": LENGTH}
    (root / "job.json").write_text(json.dumps(job))
    (root / "words.txt").write_text("\n".join(WIKITEXT.tokens), encoding="utf-8")
    (root / "text.txt").write_text(TEXT, encoding="utf-8")
    command = [
        python,
        Path(__file__).with_name("peer_side.py"),
        root,
        Path(tf.__file__).parents[1],
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return root


def assert_agreement(root, name, folder):
    flags = [f"--model_dir={folder}", f"--input={root}/text.txt", f"--tgt_len={LENGTH}"]
    [row] = json_lines(
        run_here("score", *flags, "--document", "--nohide_empty", "--per_token").stdout
    )
    found = [log_prob for _, log_prob in row["per_token"]]
    expected = np.load(root / f"{name}.npy")
    print(f"{name}: the greatest difference is {abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", IMPORTS)
def test_an_imported_model_gives_hugging_faces_log_probabilities(root, name, tmp_path):
    run_here("import", root / name, f"--model_dir={tmp_path}")
    assert_agreement(root, name, tmp_path)


def test_hugging_face_loads_our_checkpoint_and_agrees(root):
    assert_agreement(root, "ours", root / "ours")
