"""A backend in NumPy that needs no compiling, for testing everything above the runner.

It is a bigram model: it looks only at the last token. So a table [V, V] has every right answer.
"""

import numpy as np

import transformer_xl
from transformer_xl.config.model_options import ContextConfig, ModelConfig
from transformer_xl.inference.runner import InferenceBackend, Runner
from transformer_xl.inference.text_model import TextModel

CONTEXT = ContextConfig(tgt_len=4, mem_len=12, same_length=True)


class ToyBackend(InferenceBackend):
    """`table[a, b]` is the log-probability of b after a.

    `tokens_read` counts the ids that its runners have read, and `runner_configs` lists them.
    """

    description = "a table"

    def __init__(self, logits):
        self.table = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        self.config = ModelConfig(
            n_layer=1, d_model=2, d_embed=2, n_head=1, d_head=2, d_inner=2, vocab_size=len(logits)
        )
        self.tokens_read = 0
        self.runner_configs = []

    def runner(self, config):
        self.runner_configs.append(config)
        return ToyRunner(self, config)

    def cluster_log_probs(self, cluster, outputs):
        return self.table[outputs[:, 0].astype(int)].astype(np.float32)


class ToyRunner(Runner):
    """A token's hidden state is (its id, 1). There is nothing to remember."""

    def read_segment(self, ids):
        self.backend.tokens_read += ids.size
        return np.stack([ids, np.ones_like(ids)], axis=-1).astype(np.float32)

    def snapshot(self):
        return ()

    def restore(self, snapshot=None):
        pass


def toy(vocabulary, logits=None, context=CONTEXT):
    """Returns a `Model` and its backend. The `logits` [V, V] are random unless given."""
    if logits is None:
        logits = np.random.default_rng(0).normal(size=(len(vocabulary), len(vocabulary)))
    backend = ToyBackend(logits)
    return transformer_xl.Model(TextModel(backend, vocabulary, context)), backend


def bigram_logits(vocabulary, ids, smoothing=1e-9):
    """Returns the logits of a model that has counted which of `ids` follow one another."""
    counts = np.full((len(vocabulary), len(vocabulary)), smoothing)
    np.add.at(counts, (ids[:-1], ids[1:]), 1)
    return np.log(counts)


def model_that_writes(vocabulary, text):
    """Returns a `Model` that generates `text` once, whatever the prompt, and its token count."""
    model, backend = toy(vocabulary)
    ids = vocabulary.lookup(text)
    certain_of_each = np.where(np.eye(len(vocabulary))[ids], 0, -99)
    distributions = iter(certain_of_each[:, None])
    backend.cluster_log_probs = lambda cluster, outputs: next(distributions)
    return model, len(ids)
