"""The tokenizer that --preset=auto chooses for a text, and about how many tokens it will give.

A text gets subwords, unless the user has chosen its tokens or it is made of symbols.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..data.corpus_files import MissingText
from ..data.request import CorpusRequest
from ..data.store import Store
from ..data.whole_text import TextSample, sample_corpus
from ..data_utils import Corpus
from ..tokenization.bpe import Subwords
from ..vocabulary import Vocabulary
from .auto_machine import planned_ranks, typical_machine
from .auto_rules import Tokens, subword_count
from .corpus_options import DATASETS_OF_WORDS, MAX_VOCABULARY, CorpusConfig, DataPaths
from .presets import DEFAULT_MINUTES

Flags = dict[str, Any]

_SAMPLE_CHARACTERS = 2**18
_TOKENS_IN_BARE_RECORDS = 10**9  # Their number is unknown, so they are taken to be many.
_MIN_WORD_COUNT = 2  # Rarer words become <unk>, which teaches the model that token.

# A text is made of symbols if a sample has few different ones, and few that occur only once.
_MAX_SYMBOLS = 4096
_MAX_RARE_SYMBOLS = 0.05
_MAX_RARE_NUMBERS = 0.5  # Ids may come from a large vocabulary.
_ORDINARY_WORD = re.compile(r"\W*[^\W\d_]{2,}\W*")


def choose_tokens(
    chosen: Mapping[str, Any], vocabulary: Vocabulary | None = None
) -> tuple[Flags, Tokens]:
    """Returns the tokenizer's flags that are auto's to choose, and what tokenizing will give.

    `chosen` has the flags so far. `vocabulary` is that of a model to fine-tune.
    """
    paths = DataPaths.of(chosen)
    config = CorpusConfig.of(chosen)
    request = CorpusRequest(Store(paths), dataclasses.replace(config, add_words=None))
    if not vocabulary and _has_fixed_tokens(request):
        return {}, _stored_tokens(paths, config)
    try:
        files = request.find_files()
    except MissingText:
        return {}, _stored_tokens(paths, config)
    sample = sample_corpus(files, request.settings, _SAMPLE_CHARACTERS)

    if sample.holds_ids:
        ids = list(map(int, sample.text.split()))
        size = len(vocabulary) if vocabulary else config.max_vocab or max(ids) + 1
        return {}, _scaled_up(sample, len(ids), size)
    if vocabulary:
        return {}, _scaled_up(sample, len(vocabulary.lookup(sample.text)), len(vocabulary))
    return _tokens_for_text(sample, config, chosen)


def _has_fixed_tokens(request: CorpusRequest) -> bool:
    config = request.config
    if config.vocabulary or config.dataset not in (None, "custom"):
        return True
    if request.settings.dataset not in ("custom", *DATASETS_OF_WORDS):
        return True
    default = request.store.default
    return bool(default and default.chose_tokens and not config.tokenizer)


def _tokens_for_text(
    sample: TextSample, config: CorpusConfig, chosen: Mapping[str, Any]
) -> tuple[Flags, Tokens]:
    if config.tokenizer in ("char", "byte"):
        symbols = sample.text if config.tokenizer == "char" else sample.text.encode()
        return {}, _scaled_up(sample, len(symbols), len(set(symbols)))
    if config.tokenizer == "word" or config.min_count:
        return _words(sample, config)
    words = sample.text.split()
    if not (config.tokenizer or config.max_vocab) and is_made_of_symbols(words):
        return {"tokenizer": "word"}, _scaled_up(sample, len(words), len(set(words)) + 2)
    return _subwords(sample, config, chosen)


def is_made_of_symbols(words: Sequence[str]) -> bool:
    """Returns whether a text is ids, music events or the like, with spaces between them.

    Subwords would let a model write symbols that do not exist.
    """
    counts = collections.Counter(words)
    rare_fraction = sum(count == 1 for count in counts.values()) / max(1, len(words))
    if all(word.isdecimal() for word in counts):
        return rare_fraction <= _MAX_RARE_NUMBERS
    ordinary = [word for word in counts if _ORDINARY_WORD.fullmatch(word) and not word.isupper()]
    is_language = sum(counts[word] for word in ordinary) >= len(words) / 2
    return len(counts) <= _MAX_SYMBOLS and rare_fraction <= _MAX_RARE_SYMBOLS and not is_language


def _words(sample: TextSample, config: CorpusConfig) -> tuple[Flags, Tokens]:
    words = sample.text.split()
    # A vocabulary grows with about the square root of its text.
    size = int(len(set(words)) * math.sqrt(_scale(sample))) + 2
    tokens = _scaled_up(sample, len(words), min(size, config.max_vocab or MAX_VOCABULARY))
    return {"tokenizer": "word", "min_count": _MIN_WORD_COUNT}, tokens


def _subwords(
    sample: TextSample, config: CorpusConfig, chosen: Mapping[str, Any]
) -> tuple[Flags, Tokens]:
    size = config.max_vocab
    if not size:
        counts = collections.Counter(sample.text).items()
        non_ascii = sum(not character.isascii() and count > 1 for character, count in counts)
        # The usual speed and not the measured one, so that the next command finds the same tokens.
        flops = typical_machine(planned_ranks(chosen)).flops
        minutes = chosen.get("minutes") or DEFAULT_MINUTES
        size = subword_count(sample.train_bytes, non_ascii, flops, minutes)
    count = len(Subwords.train([sample.text], size).encode(sample.text))
    return {"tokenizer": "bpe", "max_vocab": size}, _scaled_up(sample, count, size)


def _scale(sample: TextSample) -> float:
    return sample.train_bytes / max(len(sample.text.encode()), 1)


def _scaled_up(sample: TextSample, count: int, vocab_size: int) -> Tokens:
    """Returns the tokens of the whole training text, from their `count` in the sample."""
    return Tokens(max(1, round(count * _scale(sample))), vocab_size)


def _stored_tokens(paths: DataPaths, config: CorpusConfig) -> Tokens:
    corpus = Corpus.open(paths, config, read_only=True)
    vocabulary = corpus.vocabulary()
    # Sharing renumbers words whose order reveals text, and n-gram embeddings could not follow that.
    keeps_ids = bool(vocabulary and (vocabulary.public_order or vocabulary.kind in ("bpe", "byte")))
    count = corpus.tokens("train") or _TOKENS_IN_BARE_RECORDS
    return Tokens(count, corpus.info.vocab_size, keeps_ids)
