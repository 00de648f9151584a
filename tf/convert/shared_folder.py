"""Writes the model folder that `share` makes: a checkpoint, its metadata and a README."""

from pathlib import Path

import numpy as np

from ..checkpoints.bundle import BEST_LOSS_KEY, BEST_STEP_KEY
from ..config import VERSION
from ..system.files import write_text
from .model_card import describe_model, example_prompt
from .new_model import NewModel

_README = """\
# A Transformer-XL language model

{about}

It needs version {version} or later of the program `transformer-xl`, which is not on PyPI. Install
that from its repository, and run these commands in this folder:

    transformer-xl generate --model_dir=. --prompt="{prompt}"
    transformer-xl score --model_dir=. --input=FILE
    transformer-xl eval --model_dir=. --input=FILE
    transformer-xl train --warm_start_path=. --data_dir=TEXT --model_dir=NEW

In Python, `transformer_xl.load(".")` returns a model with the methods `generate` and `score`.
"""
_WITHOUT_VOCABULARY = """
This folder has no vocabulary. Add `--data_dir=CORPUS`, which rebuilds it from the model's corpus.
"""


def write_shared_folder(model: NewModel, folder: Path) -> None:
    """Writes a model from `published_model` into the empty `folder`."""
    score = model.description.score
    best = {}
    if score:  # With these, --eval_ckpt_path=best finds the folder's one checkpoint.
        best = {BEST_STEP_KEY: np.int64(model.step), BEST_LOSS_KEY: np.float64(score.loss)}
    model.save(folder, best)

    prompt = example_prompt(model.vocabulary)
    readme = _README.format(about=describe_model(model), prompt=prompt, version=VERSION)
    if model.vocabulary is None:
        readme += _WITHOUT_VOCABULARY
    write_text(folder / "README.md", readme)
