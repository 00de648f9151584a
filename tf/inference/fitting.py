"""Chooses the continuous cache's theta and lambda, and never on the text that it will score.

They come from the first of these that applies:

1. The flags.
2. A grid search on the start of the valid split, or of the test split if valid is being scored.
3. The folder of a shared model, which keeps the result of that search.
4. Defaults.
"""

import contextlib
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..config.command_settings import CommandSettings
from ..config.corpus_options import CorpusConfig, DataPaths
from ..config.inference_options import CacheConfig
from ..data_utils import Batch, Corpus, file_ids
from ..system.console import log
from ..system.errors import UserError
from ..vocabulary import Vocabulary
from .batch_scoring import grouped_batches
from .continuous_cache import CachePrediction, ContinuousCache, RecentStates, mix_losses
from .runner import Scorer
from .text_model import TextModel

_DEFAULT_VALUES = {"cache_theta": 11.0, "cache_lambda": 0.1}
_THETAS = (2, 4, 6, 8, 11, 15, 20, 27)
_LAMBDAS = np.arange(0, 0.61, 0.01).tolist()
_FITTING_TOKENS = 16_384

# A text is recognized by the hashes of its passages: all runs of 32 tokens.
_PASSAGE_LENGTH = 32
_HASH_MULTIPLIERS = np.full(_PASSAGE_LENGTH, 1_000_003, np.int64).cumprod()
_SHARED_HASHES = 64

ReadIds = Callable[[], Iterable[np.ndarray]]  # Yields the ids of a text, in pieces.


def choose_cache_config(
    settings: CommandSettings,
    scored: str | ReadIds,
    corpus: Corpus | None,
    vocabulary: Vocabulary | None,
    make_scorer: Callable[[], Scorer],
    tgt_len: int,
) -> CacheConfig:
    """Returns the cache's settings, with values for theta and lambda.

    `scored` is the text that will be scored: the name of a split of `corpus`, or any other text.
    `make_scorer` returns the model with a batch size of 1, and is called only for a search.
    """
    config = CacheConfig.of(settings.chosen)
    if not config.needs_fitting:
        return config

    values: Mapping[str, Any] = _DEFAULT_VALUES
    source = "Default values, because no other held-out text is available"
    if corpus:
        split, batches = _held_out_text(corpus, scored, vocabulary, tgt_len)
        if batches:
            values = grid_search(make_scorer(), batches, config)
            tokens = sum(batch.labels.size for batch in batches)
            source = f"Fitted on {tokens} tokens of the {split} split"
    elif settings.fitted:
        assert vocabulary and callable(scored)
        fitted_on = np.array(settings.fitted.get("passages", []))
        if not _is_mostly_the_same_text(fitted_on, scored, vocabulary):
            values = {**_DEFAULT_VALUES, **settings.fitted}
            source = "From the model folder"

    config = CacheConfig.of({**values, **settings.chosen})
    log.debug(
        f"{source}: --cache_theta={config.cache_theta:g} --cache_lambda={config.cache_lambda:g}"
    )
    return config


def caching_scorer(settings: CommandSettings, model: TextModel) -> ContinuousCache:
    """Returns the model with a continuous cache, for `score --document --cache`."""
    if settings.given.get("entropy"):
        raise UserError("--entropy does not go with --cache. Leave one of them out.")
    vocabulary = model.vocabulary
    path = Path(settings.given.get("input", "-"))

    def read_input() -> Iterator[np.ndarray]:
        # A pipe can be read only once, so it yields nothing here and counts as new text. If a file
        # cannot be read, `score` says so later.
        with contextlib.suppress(UserError):
            for ids, _ in file_ids(path, vocabulary, CorpusConfig.of(settings.given)):
                yield vocabulary.resolve(ids)

    corpus = None
    if CacheConfig.of(settings.chosen).needs_fitting:
        corpus = training_corpus(settings, vocabulary, settings.given.get("data_dir", ""))
    runner = model.runner(1, model.context)
    tgt_len = model.context.tgt_len
    config = choose_cache_config(settings, read_input, corpus, vocabulary, lambda: runner, tgt_len)
    return ContinuousCache(runner, config, model.ends_a_word)


def values_to_share(settings: CommandSettings, model: TextModel) -> dict[str, Any]:
    """Returns theta and lambda for a folder that is handed on without the model's corpus.

    With them go a few hashes of the text that they were fitted on, so that it can be recognized.
    """
    corpus = training_corpus(settings, model.vocabulary, settings.given.get("data_dir", ""))
    if corpus:
        with contextlib.suppress(UserError):  # Too short a split is no reason not to share.
            batches = _start_of_split(corpus, "valid", model.context.tgt_len)
            values = grid_search(model.runner(1, model.context), batches, CacheConfig())
            hashes = _sorted_hashes(batches, model.vocabulary)[:_SHARED_HASHES]
            return {**values, "passages": hashes.tolist()}
    return dict(settings.fitted)


def training_corpus(
    settings: CommandSettings, vocabulary: Vocabulary, data_dir: str
) -> Corpus | None:
    """Opens the corpus at `data_dir`, or else where the model was trained on it.

    Returns None if `data_dir` is empty and that corpus is gone or has changed.
    """
    record = settings.corpus_record

    def open_at(path: str) -> Corpus:
        paths = DataPaths.of({**settings.chosen, "data_dir": path})
        return Corpus.open(
            paths, CorpusConfig(), read_only=True, vocabulary=vocabulary, recorded=record
        )

    if data_dir:
        return open_at(data_dir)
    if record and record.get("path"):
        with contextlib.suppress(UserError, OSError):
            return open_at(record["path"])
    return None


# The search.


def grid_search(scorer: Scorer, batches: Sequence[Batch], config: CacheConfig) -> dict[str, float]:
    """Returns the theta and lambda with the lowest loss on `batches`, which have one sequence.

    A value that `config` sets is kept. The model reads the text only once for all of the others.
    """
    thetas = _THETAS if config.cache_theta is None else [config.cache_theta]
    lambdas = _LAMBDAS if config.cache_lambda is None else [config.cache_lambda]
    model_losses, predictions = _read_once(scorer, batches, config.cache_size, thetas)

    candidates = []
    for theta, prediction in zip(thetas, predictions, strict=True):
        for lambda_ in lambdas:
            losses = mix_losses(
                model_losses, prediction.label_prob, prediction.log_total_weight, lambda_
            )
            candidates.append((losses.mean(), round(float(lambda_), 6), float(theta)))
    _, best_lambda, best_theta = min(candidates)
    return {"cache_theta": best_theta, "cache_lambda": best_lambda}


def _read_once(
    scorer: Scorer, batches: Sequence[Batch], cache_size: int, thetas: Sequence[float]
) -> tuple[np.ndarray, list[CachePrediction]]:
    """Returns the model's losses, and the cache's prediction for each theta."""
    cache = None
    losses = []
    predictions = []
    scorer.restore()
    for _, ids, labels in grouped_batches(batches, scorer.segments_at_once):
        result = scorer.read(ids, labels, hidden=True)
        cache = cache or RecentStates(cache_size, d_model=result.hidden.shape[-1])
        losses.append(result.losses[0])
        predictions.append(cache.predict(result.hidden[0], labels[0], thetas))
    scorer.restore()  # Dynamic evaluation must forget what it has learnt from this text.
    by_theta = np.concatenate(predictions, axis=-1)
    return np.concatenate(losses), [CachePrediction(*parts) for parts in by_theta]


# Finding text that is not the scored text.


def _held_out_text(
    corpus: Corpus, scored: str | ReadIds, vocabulary: Vocabulary | None, tgt_len: int
) -> tuple[str, list[Batch]]:
    """Returns the name and the first batches of a held-out split that is not scored, if any."""
    for split in ("valid", "test"):
        if split == scored or not corpus.has(split):
            continue
        batches = _start_of_split(corpus, split, tgt_len)
        if isinstance(scored, str):
            return split, batches
        assert vocabulary
        if not _is_mostly_the_same_text(_sorted_hashes(batches, vocabulary), scored, vocabulary):
            return split, batches
    return "", []


def _start_of_split(corpus: Corpus, split: str, tgt_len: int) -> list[Batch]:
    """Returns batches of a single sequence, because a sequence must be long to fill its cache."""
    batches = corpus.records(split, 1, tgt_len).batches()
    return list(itertools.islice(batches, math.ceil(_FITTING_TOKENS / tgt_len)))


def _is_mostly_the_same_text(hashes: np.ndarray, read_ids: ReadIds, vocabulary: Vocabulary) -> bool:
    """Returns whether most of the shorter of two texts is in the other.

    The first text is given by its `hashes`, or by the lowest of them, which are a random sample of
    its passages. The second text's passages are counted in the same range of hashes.
    """
    in_both = 0
    in_second = 0
    for other_hashes in _passage_hashes(read_ids(), vocabulary):
        in_both += int(np.isin(other_hashes, hashes).sum())
        in_second += int((other_hashes <= hashes.max(initial=0)).sum())
    return in_both > min(len(hashes), in_second) / 2


def _sorted_hashes(batches: list[Batch], vocabulary: Vocabulary) -> np.ndarray:
    ids = np.hstack([batch.labels[0] for batch in batches])
    no_hashes = np.zeros(0, np.int64)
    return np.unique(next(_passage_hashes([ids], vocabulary), no_hashes))


def _passage_hashes(pieces: Iterable[np.ndarray], vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """Yields a 32-bit polynomial hash of each passage in each piece of a text."""
    # The hashes are of the tokens' spelling, because `share` may give the tokens other ids.
    codes = np.array([zlib.crc32(token.encode()) for token in vocabulary.tokens], np.int64)
    for ids in pieces:
        if len(ids) >= _PASSAGE_LENGTH:
            yield np.convolve(codes[ids], _HASH_MULTIPLIERS, "valid") >> 32 & 0xFFFFFFFF
