"""The reference cases: what NVIDIA's TensorFlow 1 release computed for three small models.

Each model's folder in ../shared/reference has its flags, a checkpoint, and expected.json. That file
has a list of "eval" cases and a list of "train" cases, each with its own flags and results. A case
is named by its model and its index in the list.
"""

import json
from typing import NamedTuple

import numpy as np
from support import as_flags, read_weights, shared

EVAL_CASES = [
    ("base_like", 0),
    ("base_like", 1),
    ("base_like", 2),
    ("div_val_2", 0),
    ("div_val_2", 1),
    ("full_softmax", 0),
    ("full_softmax", 1),
]
TRAIN_CASES = [
    ("base_like", 0),
    ("base_like", 1),
    ("base_like", 2),
    ("div_val_2", 0),
    ("full_softmax", 0),
]


class Tolerances(NamedTuple):
    """The largest differences from NVIDIA's numbers that a CPU may show."""

    token_loss: float = 1e-4
    mean_loss: float = 2e-5
    weight: float = 2e-5
    norm: float = 1e-4  # Of the gradient. Only this tolerance is relative.


def expected(model, kind, case):
    """Returns the flags and the results of a case. `kind` is "eval" or "train"."""
    return json.loads(shared(f"reference/{model}/expected.json").read_bytes())[kind][case]


def model_flags(model):
    """Returns the flag file of a model's architecture, and then the flags for NVIDIA's records."""
    folder = shared(f"reference/{model}")
    records = shared("reference/corpus/tfrecords")
    paths = as_flags(
        data_dir=records, record_info_dir=records, corpus_info_path=folder / "corpus-info.json"
    )
    return [f"--flagfile={folder / 'model.flags'}", *paths]


def train_flags(model, case, model_dir):
    """Returns the flags of a training case. It logs every step, to report.json in `model_dir`."""
    return model_flags(model) + as_flags(
        **expected(model, "train", case)["flags"],
        warm_start_path=shared(f"reference/{model}") / "model.ckpt",
        model_dir=model_dir,
        raport_file=model_dir / "report.json",
        log_interval=1,
    )


def assert_trained_weights(model, case, model_dir, tolerance=2e-5):
    """Checks that the newest checkpoint in `model_dir` has the weights that the case ends with."""
    nvidias = np.load(shared(f"reference/{model}") / expected(model, "train", case)["weights"])
    ours = read_weights(model_dir)
    assert set(ours) == set(nvidias)
    for name, weight in ours.items():
        np.testing.assert_allclose(weight, nvidias[name], rtol=0, atol=tolerance, err_msg=name)
