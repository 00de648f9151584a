"""Where the continuous cache gets its theta and lambda: never from the text that it scores."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..config.command_settings import CommandSettings
from ..config.corpus_options import CorpusConfig, DataPaths
from ..config.inference_options import CacheConfig
from ..config.model_options import ContextConfig
from ..data_utils import Batch, Corpus, file_ids
from ..system.console import log
from ..system.errors import UserError
from ..vocabulary import Vocabulary
from .continuous_cache import ContinuousCache, fit
from .runner import Scorer
from .text_model import TextModel

_USUAL = {"cache_theta": 11.0, "cache_lambda": 0.1}
_FITTING_TOKENS, _KEPT_PASSAGES = 16_384, 64
_PASSAGE = np.full(32, 1_000_003).cumprod()  # Hashes a run of so many tokens.


def cache_values(
    settings: CommandSettings,
    one_stream: Callable[[], Scorer],
    context: ContextConfig,
    corpus: Corpus | None,
    vocabulary: Vocabulary | None,
    scored: str | Callable[[], Iterable[np.ndarray]],
) -> CacheConfig:
    """What is not given is fitted on valid or test, or else taken from a shared model's folder.

    `scored` is the name of a split of `corpus`, or gives the ids of a text in pieces.
    """

    def is_scored(passages: np.ndarray) -> bool:
        """Whether most of the shorter text is in the other. A sample has the lowest hashes."""
        assert vocabulary and callable(scored)
        found = count = 0
        for own in _passages(scored(), vocabulary):
            found += int(np.isin(own, passages).sum())
            count += int((own <= passages.max(initial=0)).sum())
        return 2 * found > min(len(passages), count)

    config, kept = CacheConfig.of(settings.chosen), settings.fitted
    if not config.needs_fitting:
        return config
    values, source = _USUAL, "The usual values, as no other held-out text is at hand"
    if corpus:
        for split in (
            split for split in ("valid", "test") if corpus.has(split) and split != scored
        ):
            batches = _start_of(corpus, split, context)
            if isinstance(scored, str) or not is_scored(_passages_of(batches, vocabulary)):
                values, tokens = fit(one_stream(), batches, config), sum(y.size for _, y in batches)
                source = f"Fitted on {tokens} tokens of the {split} split"
                break
    elif kept and not is_scored(np.array(kept.get("passages", []))):
        values, source = {**_USUAL, **kept}, "From the model folder"
    used = CacheConfig.of({**values, **settings.chosen})
    log.info("%s: --cache_theta=%g --cache_lambda=%g", source, used.cache_theta, used.cache_lambda)
    return used


def caching_scorer(settings: CommandSettings, model: TextModel) -> ContinuousCache:
    """For `score --document --cache`."""
    vocabulary, path = model.vocabulary, Path(settings.given.get("input", "-"))

    def scored() -> Iterator[np.ndarray]:
        # A pipe can be read only once, and `score` itself says what is wrong with a file.
        with contextlib.suppress(UserError):
            for ids, _ in file_ids(path, vocabulary, CorpusConfig.of(settings.given)):
                yield vocabulary.resolve(ids)

    runner, fits = model.runner(1, model.context), CacheConfig.of(settings.chosen).needs_fitting
    corpus = own_corpus(settings, vocabulary) if fits else None
    values = cache_values(settings, lambda: runner, model.context, corpus, vocabulary, scored)
    return ContinuousCache(runner, values, model.ends_a_word)


def values_to_share(settings: CommandSettings, model: TextModel) -> dict[str, Any]:
    """With a few hashes, by which the text that they were fitted on will be known."""
    if corpus := own_corpus(settings, model.vocabulary):
        with contextlib.suppress(UserError):  # Too short a split is no reason not to share.
            valid = _start_of(corpus, "valid", model.context)
            passages = _passages_of(valid, model.vocabulary)[:_KEPT_PASSAGES].tolist()
            return fit(model.runner(1, model.context), valid, CacheConfig()) | {
                "passages": passages
            }
    return dict(settings.fitted)


def own_corpus(
    settings: CommandSettings, vocabulary: Vocabulary, named: str | None = None
) -> Corpus | None:
    """The corpus that --data_dir has `named`, or else the model's own if that is as it was."""
    named = settings.given.get("data_dir", "") if named is None else named
    record = settings.corpus_record
    if place := named or (record or {}).get("path"):
        paths = DataPaths.of({**settings.chosen, "data_dir": place})
        with contextlib.nullcontext() if named else contextlib.suppress(UserError, OSError):
            return Corpus.open(
                paths, CorpusConfig(), read_only=True, vocabulary=vocabulary, recorded=record
            )
    return None


def _start_of(corpus: Corpus, split: str, context: ContextConfig) -> list[Batch]:
    """One stream, which is long enough to fill its cache."""
    batches = corpus.records(split, 1, context.tgt_len).batches()
    return list(itertools.islice(batches, -(-_FITTING_TOKENS // context.tgt_len)))


def _passages_of(batches: list[Batch], vocabulary: Vocabulary | None) -> np.ndarray:
    assert vocabulary
    ids = np.hstack([batch.labels[0] for batch in batches])
    return np.unique(np.concatenate([_PASSAGE[:0], *_passages([ids], vocabulary)]))


def _passages(pieces: Iterable[np.ndarray], vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """They go by the tokens' spelling, as `share` may give those other ids."""
    codes = np.array([zlib.crc32(token.encode()) for token in vocabulary.tokens])
    for ids in (ids for ids in pieces if len(ids) >= len(_PASSAGE)):
        yield np.convolve(codes[ids], _PASSAGE, "valid") >> 32 & 0xFFFFFFFF
