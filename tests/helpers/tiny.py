"""A corpus and a model that train in a moment."""

import numpy as np
from support import as_flags

ARCHITECTURE = {"n_layer": 1, "d_model": 16, "d_embed": 16, "n_head": 2, "d_head": 8, "d_inner": 16}
RUN = {"tgt_len": 8, "mem_len": 8, "train_batch_size": 4, "warmup_steps": 2, "train_steps": 12}
# Compiling either of these would double the time of such a run.
RUN |= {"jit_optimizer": False, "final_validation": False}
# Everything that a resume must carry: dropout, micro-batches, clusters, and data that wraps around.
BUSY = {"batch_chunk": 2, "dropatt": 0.1, "cutoffs": "10,25", "save_steps": 4, "log_interval": 2}


def write_corpus(folder, *, words=40, lines=16, seed=0, prefix="w"):
    """Writes lines that count upwards from a random word, so that there is something to learn."""
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in {"train": lines, "valid": 20, "test": 20}.items():
        rows = (random.integers(words, size=(count, 1)) + np.arange(9)) % words
        text = "".join(" ".join(f"{prefix}{word}" for word in row) + "\n" for row in rows)
        (folder / f"{split}.txt").write_text(text)
    return folder


def train_flags(corpus, model_dir, **flags):
    """Returns the command line of a tiny run. Its report is MODEL_DIR.json."""
    paths = {"data_dir": corpus, "model_dir": model_dir, "raport_file": f"{model_dir}.json"}
    return ["train", *as_flags(**ARCHITECTURE | RUN | paths | flags)]


def eval_flags(corpus, model_dir, **flags):
    """Returns the command line that evaluates a tiny run. Its report is MODEL_DIR-eval.json."""
    paths = {"data_dir": corpus, "model_dir": model_dir, "raport_file": f"{model_dir}-eval.json"}
    return ["eval", *as_flags(**paths | {"eval_batch_size": 4} | flags)]
