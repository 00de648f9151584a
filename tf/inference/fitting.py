"""Where the continuous cache gets its theta and lambda: never from the text that it scores."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from ..checkpoints.folder import ModelFolder
from ..config.data import CorpusConfig, DataPaths
from ..config.inference import CacheConfig
from ..config.model import ContextConfig
from ..config.run import CommandSettings, ModelPaths
from ..console import log
from ..data_utils import Batch, Corpus, file_ids
from ..errors import UserError
from ..vocabulary import Vocabulary
from .continuous_cache import ContinuousCache, fit
from .loading import model_folder
from .runner import Scorer
from .text_model import TextModel

_USUAL = {"cache_theta": 11.0, "cache_lambda": 0.1}
_FITTING_TOKENS = 16_384
_PASSAGE = np.full(32, 1_000_003).cumprod()  # Hashes a run of so many tokens.


def cache_values(
    settings: CommandSettings,
    folder: ModelFolder | None,
    one_stream: Callable[[], Scorer],
    context: ContextConfig,
    corpus: Corpus | None,
    is_scored: Callable[[str, list[Batch]], bool],
) -> CacheConfig:
    """What is not given is fitted on the valid split, or on the test split if valid `is_scored`.

    The folder keeps what suits its model as it stands, and stands in for a corpus that is gone.
    """
    config = CacheConfig.of(settings.chosen)
    if not config.needs_fitting:
        return config
    own, record = folder.description() if folder else None, settings.corpus_record or {}
    split, keeps = "", False
    if corpus:
        texts = ((s, _start_of(corpus, s, context)) for s in ("valid", "test") if corpus.has(s))
        split, batches = next((text for text in texts if not is_scored(*text)), ("", []))
        keeps = split == "valid" and corpus.settings().get("text") == record.get("text")
        keeps &= own is not None and (own.context, CacheConfig(cache=True)) == (context, config)
        keeps &= not any(map(settings.given.get, ("eval_ckpt_path", "dynamic_eval", "hide_empty")))
    if own and own.fitted and (keeps or not corpus):
        values, source = _USUAL | own.fitted, "From the model folder"
    elif split:
        values = fit(one_stream(), batches, config)
        source = f"Fitted on {sum(b.labels.size for b in batches)} tokens of the {split} split"
        if keeps and folder:
            folder.remember(fitted=values)
    else:
        values, source = _USUAL, "The usual values, as no other held-out text is at hand"
    used = CacheConfig(**CacheConfig.among({**values, **settings.chosen}))
    log.info("%s: --cache_theta=%g --cache_lambda=%g", source, used.cache_theta, used.cache_lambda)
    return used


def caching_scorer(settings: CommandSettings, model: TextModel) -> ContinuousCache:
    """For `score --document --cache`."""
    vocabulary, path = model.vocabulary, Path(settings.given.get("input", "-"))

    def is_scored(_: str, batches: list[Batch]) -> bool:
        # A pipe can be read only once, and `score` itself says what is wrong with a file.
        with contextlib.suppress(UserError):
            pieces = file_ids(path, vocabulary, CorpusConfig.of(settings.given))
            return is_among(batches, (vocabulary.resolve(ids) for ids, _ in pieces))
        return False

    runner, paths = model.runner(1, model.context), ModelPaths.of(settings.chosen)
    fits = CacheConfig.of(settings.chosen).needs_fitting
    corpus = own_corpus(settings, vocabulary) if fits else None
    folder = model_folder(paths.source)
    values = cache_values(settings, folder, lambda: runner, model.context, corpus, is_scored)
    return ContinuousCache(runner, values, model.ends_a_word)


def fitted_cache(
    settings: CommandSettings, model: TextModel, kept: dict[str, float]
) -> dict[str, float]:
    """For `share`: the values that the folder `kept`, or else new ones if its corpus is at hand."""
    is_asked = not kept or settings.given.keys() & {"eval_ckpt_path", "data_dir"}
    if is_asked and (corpus := own_corpus(settings, model.vocabulary)):
        with contextlib.suppress(UserError):  # Too short a split is no reason not to share.
            valid = _start_of(corpus, "valid", model.context)
            return fit(model.runner(1, model.context), valid, CacheConfig())
    return kept


def own_corpus(
    settings: CommandSettings, vocabulary: Vocabulary, named: str | None = None
) -> Corpus | None:
    """The corpus that --data_dir has `named`, or else the model's own if that is as it was."""
    named = settings.given.get("data_dir", "") if named is None else named
    record = settings.corpus_record
    if place := named or (record or {}).get("path"):
        paths = DataPaths(**DataPaths.among(settings.chosen) | {"data_dir": place})
        with contextlib.nullcontext() if named else contextlib.suppress(UserError, OSError):
            return Corpus.open(
                paths, CorpusConfig(), read_only=True, vocabulary=vocabulary, recorded=record
            )
    return None


def is_among(batches: list[Batch], pieces: Iterable[np.ndarray]) -> bool:
    """Whether most passages of the shorter of two texts are in the other."""
    own, found, count = _passages(np.hstack([batch.labels[0] for batch in batches])), 0, 0
    for passages in map(_passages, pieces):
        found, count = found + int(np.isin(passages, own).sum()), count + len(passages)
    return 2 * found > min(len(own), count)


def _passages(ids: np.ndarray) -> np.ndarray:
    return np.convolve(ids, _PASSAGE, "valid") if len(ids) >= len(_PASSAGE) else _PASSAGE[:0]


def _start_of(corpus: Corpus, split: str, context: ContextConfig) -> list[Batch]:
    """One stream, which is long enough to fill its cache."""
    batches = corpus.records(split, 1, context.tgt_len).batches()
    return list(itertools.islice(batches, -(-_FITTING_TOKENS // context.tgt_len)))
