"""A backend in NumPy that needs no compiling, for the tests of all that stands above the runner.

Its model looks only at the last token, so a table [V, V] gives every right answer.
"""

import numpy as np

import transformer_xl
from transformer_xl.config.model_options import ContextConfig, ModelConfig
from transformer_xl.inference.runner import InferenceBackend, Runner
from transformer_xl.inference.text_model import TextModel


class ToyBackend(InferenceBackend):
    """`read` counts the ids that its runners were given, and `layouts` lists those runners."""

    description = "a table"

    def __init__(self, logits):
        self.table = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
        self.config = ModelConfig(1, 2, 2, 1, 2, 2, vocab_size=len(logits))
        self.read, self.layouts = 0, []

    def runner(self, layout):
        self.layouts.append(layout)
        return _Forgetful(self, layout)

    def cluster_log_probs(self, cluster, outputs):
        return self.table[outputs[:, 0].astype(int)].astype(np.float32)


class _Forgetful(Runner):
    def read_segment(self, ids):
        self.backend.read += ids.size
        return np.stack([ids, np.ones_like(ids)], -1).astype(np.float32)

    def snapshot(self):
        return ()

    def restore(self, state=None):
        pass


def toy(vocabulary, logits=None, context=ContextConfig(4, 12, True)):  # noqa: B008
    """A `Model` and its backend. The `logits` [V, V] are random unless given."""
    if logits is None:
        logits = np.random.default_rng(0).normal(size=(len(vocabulary),) * 2)
    backend = ToyBackend(logits)
    return transformer_xl.Model(TextModel(backend, vocabulary, context)), backend


def counted(vocabulary, ids, noise=1e-9):
    """The logits of a model that has learnt which of `ids` follow one another."""
    counts = np.full((len(vocabulary),) * 2, noise)
    np.add.at(counts, (ids[:-1], ids[1:]), 1)
    return np.log(counts)


def dictated(vocabulary, text):
    """A `Model` that writes `text` whatever the prompt, and the number of its tokens."""
    (model, backend), ids = toy(vocabulary), vocabulary.lookup(text)
    rows = iter(np.where(np.eye(len(vocabulary))[ids], 0, -99)[:, None])
    backend.cluster_log_probs = lambda cluster, outputs: next(rows)
    return model, len(ids)
