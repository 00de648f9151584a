"""Checks that all ranks are about to train the same run."""

import json

import numpy as np

from ..config.command_settings import RunSettings
from ..config.corpus_options import CorpusConfig
from ..data_utils import Corpus
from ..distributed.backend import DistributedBackend, on_first_rank
from ..system.errors import UserError


def require_same_settings(
    settings: RunSettings, corpus: Corpus, backend: DistributedBackend
) -> None:
    """Refuses ranks that would train differently.

    Under a launcher, each rank resolves its own settings, perhaps without seeing the model folder.
    """
    known = RunSettings.flags()
    # Rank 0 decides the CPU workers for all, and the vocabulary shows what the corpus flags did.
    ignored = {"shares", *CorpusConfig.flags()}
    flags = settings.flags_to_record()
    own = {name: flags[name] for name in flags if known[name].is_portable and name not in ignored}
    vocabulary = corpus.vocabulary()
    own["vocabulary"] = vocabulary.fingerprint if vocabulary else None
    own["final_validation"] = settings.train.final_validation

    of_first_rank = on_first_rank(backend, lambda: own)
    own = json.loads(json.dumps(own))  # As the values of rank 0 have travelled.
    ranks_that_differ = backend.sum(np.array([own[name] != of_first_rank[name] for name in own]))
    names = [name for name, count in zip(own, ranks_that_differ, strict=True) if count]
    if names:
        raise UserError(
            f"The ranks differ in {', '.join(names)}. Give every machine the same command and"
            " text, and let all of them see the model folders that it names."
        )
