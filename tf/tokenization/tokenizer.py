"""What every tokenizer provides. `Vocabulary` picks one of the subclasses by its `kind`."""

import abc
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .detokenize import ByteDecoder, Decoder
from .pieces import cut_between_words
from .special_tokens import DOCUMENT_END, DOCUMENT_END_CHAR, UNKNOWN

LINE_END = re.compile(r"\r\n?|\n")

Span = tuple[int, int]  # The offsets, in characters, at which a token starts and ends.


class Tokenizer(abc.ABC):
    """Turns text into the ids of `tokens`, and ids back into text.

    `eos_id` is the id of a line end and `unk_id` that of the unknown token, if there are such.
    """

    eos_id: int | None = None
    unk_id: int | None = None

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = tokens

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        ids = {token: id for id, token in enumerate(self.tokens)}
        if DOCUMENT_END in ids:
            ids[DOCUMENT_END_CHAR] = ids[DOCUMENT_END]
        return ids

    def ids_of(self, tokens: Sequence[str]) -> np.ndarray:
        """Returns the id of each token, or UNKNOWN."""
        ids = map(self.ids.get, tokens, itertools.repeat(UNKNOWN))
        return np.fromiter(ids, np.int32, len(tokens))

    @abc.abstractmethod
    def encode(self, text: str) -> np.ndarray:
        """Returns the ids of `text`, with UNKNOWN for each token that is not in the vocabulary."""

    def encode_pieces(self, pieces: Iterable[str], source: str) -> Iterator[np.ndarray]:
        """Yields the ids of a long text that comes in pieces. `source` names it in messages."""
        return map(self.encode, cut_between_words(pieces))

    @abc.abstractmethod
    def spans(self, text: str) -> Iterable[Span]:
        """Returns the place in `text` of each id that `encode` gives."""

    @abc.abstractmethod
    def spellings(self) -> Sequence[bytes] | None:
        """Returns the bytes of text that each id stands for, or None if the spacing is lost."""

    def decoder(self, spellings: Sequence[bytes] | None) -> Decoder:
        """Returns a new decoder. The caller passes `spellings()`, which is slow to compute."""
        assert spellings is not None
        return ByteDecoder(spellings)
