"""Where the continuous cache gets its theta and lambda: never from the text that it scores."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from ..checkpoints.folder import ModelFolder
from ..config.data import CorpusConfig, DataPaths
from ..config.evaluation import CacheConfig
from ..config.model import ContextConfig
from ..config.run import CommandSettings
from ..console import log
from ..data_utils import Batch, Corpus
from ..errors import UserError
from ..vocabulary import Vocabulary
from .continuous_cache import fit
from .runner import Scorer

_USUAL = {"cache_theta": 11.0, "cache_lambda": 0.1}
_FITTING_TOKENS = 16_384
_PASSAGE = 32  # Tokens. Texts that share most runs of this length are the same text.


def own_corpus(settings: CommandSettings, named: str, vocabulary: Vocabulary) -> Corpus | None:
    """The corpus that is `named`, or else the model's own if that is still as it was."""
    record = settings.corpus_record
    place = named or (record or {}).get("path")
    if not place or not (named or any(Path(place + end).exists() for end in ("", ".prepared"))):
        return None
    paths = DataPaths(**DataPaths.among(settings.chosen) | {"data_dir": place})
    try:
        return Corpus.open(
            paths, CorpusConfig(), read_only=True, vocabulary=vocabulary, recorded=record
        )
    except UserError:
        if named:
            raise
        return None


def first_tokens(corpus: Corpus, split: str, tgt_len: int) -> list[Batch]:
    """One stream, which is long enough to fill its cache."""
    batches = corpus.records(split, 1, tgt_len).batches()
    return list(itertools.islice(batches, -(-_FITTING_TOKENS // tgt_len)))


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
    config = CacheConfig(**CacheConfig.among(settings.chosen))
    if not config.needs_fitting:
        return config
    own, record = folder.description() if folder else None, settings.corpus_record or {}
    kept = {name: own.fitted[name] for name in _USUAL if own and name in own.fitted}
    split, keeps = "", False
    if corpus:
        texts = (
            (s, first_tokens(corpus, s, context.tgt_len))
            for s in ("valid", "test")
            if corpus.has(s)
        )
        split, batches = next((text for text in texts if not is_scored(*text)), ("", []))
        keeps = split == "valid" and corpus.settings().get("text") == record.get("text")
        keeps &= own is not None and (own.context, CacheConfig(cache=True)) == (context, config)
        keeps &= not any(map(settings.given.get, ("eval_ckpt_path", "dynamic_eval", "hide_empty")))
    if kept and (keeps or not corpus):
        values, source = _USUAL | kept, "From the model folder"
    elif split:
        values = fit(one_stream(), batches, config)
        source = f"Fitted on {sum(b.labels.size for b in batches)} tokens of the {split} split"
        if keeps and folder:
            folder.remember(fitted=values)
    else:
        values, source = _USUAL, "The usual values, as no other held-out text is at hand"
    values = values | {name: given for name in _USUAL if (given := vars(config)[name]) is not None}
    log.info("%s: --cache_theta=%g --cache_lambda=%g", source, *values.values())
    return dataclasses.replace(config, **values)  # type: ignore[arg-type]


def is_among(batches: list[Batch], pieces: Iterable[np.ndarray]) -> bool:
    """Whether most of the shorter of two texts is in the other."""
    own, found, count = _passages(np.hstack([b.labels[0] for b in batches])), 0, 0
    for passages in map(_passages, pieces):
        found, count = found + int(np.isin(passages, own).sum()), count + len(passages)
    return 2 * found > min(len(own), count)


def _passages(ids: np.ndarray) -> np.ndarray:
    """A hash of each run."""
    hashes = np.zeros(max(0, len(ids) - _PASSAGE + 1), np.int64)
    for start in range(_PASSAGE):
        hashes = hashes * 1_000_003 + ids[start : start + len(hashes)]
    return hashes
