"""A toy model for each kind of vocabulary."""

import dataclasses

import numpy as np
from tiny_models import WIKITEXT, subwords
from toy_backend import toy

from transformer_xl.vocabulary import Vocabulary

BYTES = Vocabulary([str(byte) for byte in range(256)], "byte")
LETTERS = Vocabulary([*"\n abcdefghijklmnopqrstuvwxyz"], "char")
POEMS = LETTERS.with_document_end()  # Documents of several lines.
NAMES = dataclasses.replace(POEMS, lines_are_documents=True)
VOCABULARIES = {
    "crlf": Vocabulary([*"\r\n abcdefghijklmnopqrstuvwxyz"], "char"),
    "byte": BYTES,
    "text8": Vocabulary([*"_abcdefghijklmnopqrstuvwxyz"], "char", "text8", lower_case=True),
    "enwik8": Vocabulary([str(byte) for byte in range(32, 127)], "byte", "enwik8"),
    "lm1b": Vocabulary.from_words(["<S>", "<UNK>", *WIKITEXT.tokens[1:]], style="lm1b"),
    "wikitext": WIKITEXT,
    "bpe": subwords(),
    "poems": POEMS,
    "names": NAMES,
}
MODELS = {kind: toy(vocabulary)[0] for kind, vocabulary in VOCABULARIES.items()}


def corpus_ids(vocabulary, documents):
    """Returns the ids of documents as training sees them, each between end-of-document tokens."""
    end = [vocabulary.document_end_id]
    return np.concatenate([end, *(np.append(vocabulary.lookup(text), end) for text in documents)])


def tokens_of(score):
    return [token for token, _ in score.per_token]


def log_probs_of(score):
    return [log_prob for _, log_prob in score.per_token]
