"""Gives a model's tokens new ids, so that their order reveals nothing of the training text.

NVIDIA's vocabulary lists words of equal count in the order in which they first occur. A passage of
rare words can therefore be read off the vocabulary. Within one cluster of the adaptive softmax, any
order of the tokens gives the same probabilities if the weights' rows move with them.
"""

import dataclasses
import hashlib
import itertools

import numpy as np

from ..checkpoints.description import Description
from ..checkpoints.saved_checkpoint import SavedCheckpoint
from ..config.corpus_options import DATASETS
from ..config.model_options import ModelConfig
from ..nn.initialization import WeightSource
from ..nn.weight_specs import WeightSpec, cluster_names
from ..system.errors import UserError
from ..vocabulary import Vocabulary


def with_public_ids(
    saved: SavedCheckpoint, vocabulary: Vocabulary
) -> tuple[Vocabulary, WeightSource]:
    """Returns the vocabulary and the weights, renumbered if the old order may reveal any text."""
    weights = saved.checkpoint.source()
    if not _may_reveal_text(vocabulary, saved.description):
        return dataclasses.replace(vocabulary, public_order=True), weights

    config = saved.description.model
    if config.ngram_rows:  # The match model only compares ids, so it is no obstacle.
        raise UserError(
            f"The vocabulary of {saved.folder} lists rare tokens in the order of the training text,"
            " and so may reveal passages of it. The order cannot be changed, because the model's"
            " n-gram embeddings hash the ids. Train with --ngram_rows=0, or with a new vocabulary."
        )
    old_ids = _shuffled_ids(vocabulary, config)
    old_rows = _old_rows_of_weights(old_ids, config)

    def renumbered_weight(name: str, spec: WeightSpec) -> np.ndarray:
        weight = weights(name, spec)
        return weight[old_rows[name]] if name in old_rows else weight

    tokens = [vocabulary.tokens[id] for id in old_ids]
    renumbered = dataclasses.replace(vocabulary, tokens=tokens, renumbered=True, public_order=True)
    return renumbered, renumbered_weight


def _may_reveal_text(vocabulary: Vocabulary, description: Description) -> bool:
    if vocabulary.public_order or vocabulary.kind not in ("word", "char"):
        return False
    was_imported = description.vocabulary is not None and not description.training
    return not (was_imported or _is_of_a_public_data_set(vocabulary, description))


def _is_of_a_public_data_set(vocabulary: Vocabulary, description: Description) -> bool:
    name = description.corpus.get("settings", {}).get("dataset")
    if name == "custom" or name not in DATASETS:
        return False
    # wt103 is the default of `prepare`, so a user's own prose may have been read under that name.
    return vocabulary.style == DATASETS[name].style


def _shuffled_ids(vocabulary: Vocabulary, config: ModelConfig) -> np.ndarray:
    """Returns the old id for each new id. Each cluster is sorted by a hash of its tokens."""
    hashes = [hashlib.sha256(token.encode()).digest() for token in vocabulary.tokens]
    # WikiText's rules take "etc." for an abbreviation if its id is lower than that of "etc".
    # So such a pair keeps its order, by exchanging its hashes if need be.
    for id, token in enumerate(vocabulary.tokens):
        if token.endswith(".") and token[:-1] in vocabulary.ids:
            first, second = sorted([id, vocabulary.ids[token[:-1]]])
            hashes[first], hashes[second] = sorted([hashes[first], hashes[second]])

    clusters = itertools.pairwise(config.cluster_edges)
    return np.concatenate([sorted(range(*edges), key=hashes.__getitem__) for edges in clusters])


def _old_rows_of_weights(old_ids: np.ndarray, config: ModelConfig) -> dict[str, np.ndarray]:
    """Returns the old row for each new row, for every weight that has a row for each token."""
    old_rows = {}
    clusters = itertools.pairwise(config.cluster_edges)
    for names, (start, end) in zip(cluster_names(config), clusters, strict=True):
        within_cluster = old_ids[start:end] - start
        old_rows[names.softmax_bias] = within_cluster
        for matrix in (names.embedding_matrix, names.softmax_matrix):
            # With div_val 1, all clusters lie in one matrix.
            old_rows[matrix] = within_cluster if config.div_val > 1 else old_ids
    return old_rows
