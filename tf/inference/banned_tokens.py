"""Keeps track of the tokens that a sample may not write next."""

import collections

import numpy as np

from ..config.inference_options import GenerateConfig
from .text_model import Prefix, TextModel
from .unwritable_tokens import unfinished_character

# For each run of n - 1 tokens, the tokens that have come after it.
NgramContinuations = dict[tuple[int, ...], set[int]]


def ngram_continuations(ids: np.ndarray, n: int) -> NgramContinuations:
    """Returns the n-grams of `ids`. With an `n` of 0 there are none."""
    if n == 0:
        return {}
    tokens = ids.tolist()
    continuations = collections.defaultdict(set)
    for last in range(n - 1, len(tokens)):
        continuations[tuple(tokens[last - n + 1 : last])].add(tokens[last])
    return dict(continuations)


class BannedTokens:
    """The tokens that one sample may not write next. Call `update` with each that it writes.

    A token is banned if it
    - would break a character, or write a control character that the corpus lacks;
    - is <unk>, unless that is allowed;
    - would repeat an n-gram, under `no_repeat_ngram`;
    - comes first, and would end an empty document or lose the prompt's last space.
    """

    def __init__(
        self,
        model: TextModel,
        prompt: Prefix,
        config: GenerateConfig,
        prompt_ngrams: NgramContinuations,
    ) -> None:
        vocabulary = model.vocabulary
        self._unwritable = model.unwritable
        self._spellings = vocabulary.spellings
        self._unfinished_character = b""

        self._always: list[int] = []
        if vocabulary.unk_id is not None and not config.allow_unknown:
            self._always.append(vocabulary.unk_id)

        self._only_at_first: list[int] = []
        if prompt.pending_space:
            self._only_at_first = model.unspaced
        if prompt.ids[-1] == vocabulary.document_end_id:
            self._only_at_first = [*self._only_at_first, int(prompt.ids[-1])]

        self._bans_ngrams = config.no_repeat_ngram > 0
        # New n-grams go into the first mapping, so that all samples can use the same prompt's.
        self._ngrams = collections.ChainMap({}, prompt_ngrams)
        self._last_tokens = collections.deque(
            prompt.text_ids[-config.no_repeat_ngram :].tolist() if self._bans_ngrams else [],
            maxlen=max(0, config.no_repeat_ngram - 1),
        )

    def ids(self) -> np.ndarray:
        """Returns the ids that are banned now."""
        others = self._always + self._only_at_first
        if self._bans_ngrams:
            others.extend(self._ngrams.get(tuple(self._last_tokens), ()))
        unwritable = self._unwritable(self._unfinished_character)
        return np.append(unwritable, others) if others else unwritable

    def update(self, token: int) -> None:
        """Takes account of a token that the sample has written."""
        self._only_at_first = []
        if self._spellings:
            data = self._unfinished_character + self._spellings[token]
            self._unfinished_character = unfinished_character(data)
        if self._bans_ngrams:
            before = tuple(self._last_tokens)
            self._ngrams[before] = {token, *self._ngrams.get(before, ())}
            self._last_tokens.append(token)
