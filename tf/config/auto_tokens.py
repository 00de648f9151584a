"""The tokenizer that --preset=auto chooses for a text."""

import collections
from collections.abc import Mapping
from typing import Any

from ..data_utils import Corpus, MissingText, TextSample, chosen_by_prepare, sample_text
from ..tokenization.bpe import Subwords
from ..vocabulary import Vocabulary
from .auto_machine import (
    planned_ranks,
    typical_machine,
)
from .auto_rules import Tokens, subword_count
from .corpus_options import CorpusConfig, DataPaths
from .presets import DEFAULT_MINUTES

_SAMPLE_CHARACTERS = 2**18


def choose_tokens(
    chosen: Mapping[str, Any], vocabulary: Vocabulary | None = None
) -> tuple[dict[str, Any], Tokens]:
    """The tokenizer's flags, where they are ours to choose, and about what it will give."""
    paths, config = DataPaths.of(chosen), CorpusConfig.of(chosen)
    try:
        sample = sample_text(paths, config, _SAMPLE_CHARACTERS)
    except MissingText:
        return {}, _stored_tokens(paths, config)
    text = sample.text
    if vocabulary:
        return {}, _scaled(sample, len(vocabulary.lookup(text)), len(vocabulary))
    fixed = config.dataset not in (None, "custom") or config.vocabulary or _is_spelt_out(text)
    if fixed or (chosen_by_prepare(paths) and not config.tokenizer):
        return {}, _stored_tokens(paths, config)

    tokenizer = config.tokenizer or ("word" if config.min_count else "bpe")
    if tokenizer == "word":
        words = text.split()
        # A vocabulary grows with about the square root of its text.
        size = len(set(words)) * _scaled(sample, 10**6, 0).count ** 0.5 / 1000
        flags = {"tokenizer": "word", "min_count": 2}
        return flags, _scaled(sample, len(words), min(int(size) + 2, config.max_vocab or 2**24))
    if tokenizer != "bpe":
        symbols = text if tokenizer == "char" else text.encode()
        return {}, _scaled(sample, len(symbols), len(set(symbols)))
    rare = sum(not c.isascii() and count > 1 for c, count in collections.Counter(text).items())
    # By the usual speed and not the measured, so that the next command finds the same tokens.
    flops, minutes = (
        typical_machine(planned_ranks(chosen)).flops,
        chosen.get("minutes") or DEFAULT_MINUTES,
    )
    size = config.max_vocab or subword_count(sample.train_bytes, rare, flops, minutes)
    count = len(Subwords.train([text], size).encode(text))
    return {"tokenizer": "bpe", "max_vocab": size}, _scaled(sample, count, size)


def _is_spelt_out(text: str) -> bool:
    """The files of enwik8 and text8 hold single letters or numbers between spaces."""
    words = text.split()
    return len(words) > 1000 and len(set(words)) <= 256 and max(map(len, words)) <= 3


def _scaled(sample: TextSample, count: int, vocab_size: int) -> Tokens:
    whole = count * sample.train_bytes / max(len(sample.text.encode()), 1)
    return Tokens(max(1, round(whole)), vocab_size)


def _stored_tokens(paths: DataPaths, config: CorpusConfig) -> Tokens:
    corpus = Corpus.open(paths, config, read_only=True)
    words = corpus.vocabulary()
    # To be shared, other words get new ids, which hashed tables could not follow.
    keeps_ids = bool(words and (words.public_order or words.kind in ("bpe", "byte")))
    # Records without their text are taken to be many.
    return Tokens(corpus.tokens("train") or 10**9, corpus.info.vocab_size, keeps_ids)
