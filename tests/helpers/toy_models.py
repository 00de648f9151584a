"""A toy model for each kind of vocabulary."""

import dataclasses

from tiny_models import WIKITEXT, subwords
from toy_backend import toy

from transformer_xl.vocabulary import Vocabulary

BYTES = Vocabulary([str(byte) for byte in range(256)], "byte")
LETTERS = Vocabulary([*"\n abcdefghijklmnopqrstuvwxyz"], "char")
POEMS = LETTERS.with_document_end()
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
