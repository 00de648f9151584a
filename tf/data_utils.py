"""From a corpus to batches. `python data_utils.py FLAGS` is `python main.py prepare FLAGS`.

    files -> documents -> blocks -> splits -> ids -> batches

The ids are kept on disk, and made again when the text changes. `prepare` also writes them as the
original's records, which then serve in their place. A command that only reads writes nothing.
"""

import sys

if __name__ == "__main__" and not __package__:
    from _bootstrap import run_as_package_module

    sys.argv.insert(1, "prepare")
    run_as_package_module("main")

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .config.corpus_options import TOKEN_FLAGS, CorpusConfig, DataPaths, RecordConfig
from .data.batches import Batch, Layout, Records
from .data.documents import Documents
from .data.records import RecordStore
from .data.request import Purpose, Request
from .data.sources import MissingText, Sources
from .data.split_names import UNSPLIT
from .data.splitting import SplitText
from .data.store import CorpusInfo, Prepared, Store
from .data.tokenizing import measured
from .system.console import log
from .system.errors import UserError
from .tokenization.pieces import MARK, between_words
from .vocabulary import Vocabulary

__all__ = ["Batch", "Corpus", "MissingText", "Records"]

_RUN_PASSES = 2  # Of a run's batches where `prepare` wrote none.


class Corpus:
    """A corpus that is ready to give batches. `prepared` is None for records without text."""

    def __init__(self, request: Request, seed: int) -> None:
        self._store, self.prepared = request.store, request.ids()
        self.info = _info(request, self.prepared).with_cutoffs(request.config.cutoffs)
        read_only = request.purpose == "read"
        self.stored = RecordStore(self._store, self.prepared, self.info.vocab_size, seed, read_only)

    @classmethod
    def open(
        cls,
        paths: DataPaths,
        config: CorpusConfig,
        *,
        seed: int = 0,
        read_only: bool = False,
        vocabulary: Vocabulary | None = None,
        recorded: Mapping[str, Any] | None = None,
        fine_tuning: bool = False,
    ) -> "Corpus":
        """Tokenizes the text unless its ids are stored. Many processes may call this at once.

        `config` holds the flags that were typed. For those left out, a model's `vocabulary` and
        the `settings()` that it `recorded` stand in. Only `fine_tuning` may add to that vocabulary,
        or train it on another text.
        """
        purpose: Purpose = "read" if read_only else "fine-tune" if fine_tuning else "train"
        return cls(Request(Store(paths), config, purpose, vocabulary, recorded or {}), seed)

    def records(self, split: str, batch_size: int, tgt_len: int) -> Records:
        """The split's stored records, or batches straight from its ids.

        Training gets several passes over train. A command that only reads gets one.
        """
        store, stored, prepared = self._store, self.stored, self.prepared
        layout = Layout(self.serving(split), batch_size, tgt_len)
        if prepared and split == "train" and stored.read_only:
            return Records.of_ids(prepared.ids(split), layout, [0])
        if prepared and stored.is_sharded(layout):  # Shuffling its sentences takes a whole shard.
            with store.lock():
                place = store.output.aside(prepared)
                if not stored.find(layout) and stored.needs_writing(place, layout, _RUN_PASSES):
                    stored.write(place, layout, _RUN_PASSES, 1, run_seed=stored.seed)
        if found := stored.find(layout):
            return found
        if not prepared:
            folder = store.places[-1].records
            there = sorted(path.name for path in folder.glob(f"{split}*"))
            raise UserError(
                f"There are no records {layout.name()} in {folder}, and no text in {store.text} to"
                " make them from. Add the text, or use the batch size and length of records that"
                f" are there: {', '.join(there[:8]) or 'none'}."
            )
        ids, passes = prepared.ids(layout.split), _RUN_PASSES if split == "train" else 1
        return Records.of_ids(ids, layout, ids.shifts(passes, stored.seed))

    def rotations(self, batch_size: int, tgt_len: int) -> Records:
        """Training batches straight from the ids, which each pass rotates afresh."""
        layout = Layout("train", batch_size, tgt_len)
        if not self.prepared or self.stored.is_sharded(layout):
            return self.records(*layout)
        return Records.of_ids(self.prepared.ids("train"), layout)

    def has(self, split: str) -> bool:
        return not self.prepared or split in self.prepared.splits

    def serving(self, split: str) -> str:
        """A corpus without a test split has valid in its place."""
        if not self.has(split):
            log.info(f"{self._store.text} has no test split, so its valid split serves")
        return split if self.has(split) else "valid"

    def vocabulary(self) -> Vocabulary | None:
        ids = self.prepared
        return dataclasses.replace(ids.vocabulary, cutoffs=self.info.cutoffs) if ids else None

    def tokens(self, split: str) -> int | None:
        return self.prepared.splits[self.serving(split)].tokens if self.prepared else None

    def text_bytes(self, split: str) -> int | None:
        """The bytes of UTF-8 that the split's tokens stand for, if known."""
        return self.prepared.splits[self.serving(split)].text_bytes if self.prepared else None

    def settings(self) -> dict[str, Any]:
        """What a model records in order to find these ids again, as JSON."""
        if not (ids := self.prepared):
            return {}
        flags = {n: list(v) if isinstance(v, tuple) else v for n, v in vars(ids.recipe).items()}
        place = {"path": str(self._store.text.resolve()), "text": ids.text.whole}
        return flags | place | {"parts": list(ids.text.parts), "train_ids": ids.identity("train")}


def prepare(
    paths: DataPaths, config: CorpusConfig, wanted: RecordConfig, chose_tokens: bool
) -> None:
    """Writes records in place of any of our own, and makes their ids the corpus's default.

    Where the original's files describe other ids, they stay, and these lie aside.
    """
    sizes = wanted.batch_sizes()
    request = Request(Store(paths), config, "prepare", processes=wanted.num_procs)
    corpus = Corpus(request, wanted.seed)
    ids, stored = corpus.prepared, corpus.stored
    assert ids
    log.info(f"Cutoffs: {list(corpus.info.cutoffs) or 'none'}")
    with request.store.lock():
        store = Store(paths)  # Another `prepare` may have ended meanwhile.
        main, own, place = store.main, store.own, store.output
        is_default = not own or own.dataset in ("custom", ids.recipe.dataset)
        if ids.recipe.vocabulary and any(stored.is_foreign(place, n) for n in place.record_names()):
            is_default = False
        target, copies = place if is_default else place.aside(ids), {}
        for split, size in sizes.items():  # All are checked before any is written.
            layout = Layout(corpus.serving(split), size, wanted.tgt_len)
            passes = wanted.num_passes if split == "train" else 1
            count = wanted.num_shuffle if stored.is_sharded(layout) else passes
            if stored.needs_writing(target, layout, count):
                copies[layout] = count
        if is_default:
            if main and main.key != ids.key:  # A model may still need them, unless they are stale.
                stored.clear(place, None if main.recipe == ids.recipe else place.aside(main))
            is_kept = store.chose_tokens and not request.typed.keys() & TOKEN_FLAGS
            info = store.info_of(ids).with_cutoffs(config.cutoffs)
            store.set_default(ids, info, chose_tokens or is_kept)
        else:
            log.info("These ids lie beside the corpus's own: give later commands the same flags")
        for layout, count in copies.items():
            stored.write(target, layout, count, wanted.num_procs)


def _info(request: Request, ids: Prepared | None) -> CorpusInfo:
    """A given corpus-info.json beats the model's cutoffs, which beat the corpus's own."""
    store, model = request.store, request.model
    stated = store.given or store.own
    if not ids:
        assert stated
        return stated
    must_fit = store.given or (store.is_the_originals(ids) and request.purpose != "prepare")
    if stated and must_fit and stated.vocab_size != ids.vocab_size:
        raise UserError(
            f"{store.given_path if store.given else store.own_path} has a vocabulary of"
            f" {stated.vocab_size}, but the text in {store.text} gives {ids.vocab_size}. If the"
            " text was edited, run `prepare` on it; otherwise check --data_dir and"
            " --corpus_info_path."
        )
    info = store.info_of(ids)
    if model and model.cutoffs is not None and len(model) == ids.vocab_size:
        info = info._replace(cutoffs=model.cutoffs)
    return store.given or info


def _sources(request: Request) -> Sources | None:
    """None for a standard data set, and for records without their text."""
    try:
        recipe = request.recipe
        return Sources(request.store.text, recipe) if recipe.dataset == "custom" else None
    except MissingText:
        return None


def is_own_text(paths: DataPaths, config: CorpusConfig) -> bool:
    return bool(_sources(Request(Store(paths), dataclasses.replace(config, add_words=None))))


def chosen_by_prepare(paths: DataPaths) -> bool:
    """Whether `prepare` was told which tokens to use."""
    return Store(paths).chose_tokens


def unsplit_text(
    paths: DataPaths,
    config: CorpusConfig,
    vocabulary: Vocabulary | None,
    recorded: Mapping[str, Any] | None,
) -> Path | None:
    """A text that is not the model's own and has no named splits. All of it is held out."""
    request = Request(Store(paths), config, "read", vocabulary, recorded or {})
    sources = _sources(request) if vocabulary and not request.is_own else None
    return sources.path if sources and UNSPLIT in sources.parts else None


class TextSample(NamedTuple):
    text: str
    train_bytes: int


def sample_text(paths: DataPaths, config: CorpusConfig, characters: int = 2**20) -> TextSample:
    """Evenly spread pieces of the train split, and its size, before any tokenizer is chosen."""
    request = Request(Store(paths), dataclasses.replace(config, add_words=None))
    text = SplitText(Sources(request.store.text, request.recipe), request.recipe, None)
    return TextSample("".join(text.sample(characters)), text.size("train"))


def file_ids(
    path: Path, vocabulary: Vocabulary, config: CorpusConfig
) -> Iterator[tuple[np.ndarray, int]]:
    """All of a file or folder in pieces: ids with UNKNOWN marks, and the bytes that they took."""
    if not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    marked = vocabulary.document_end_id is not None
    unit = config.documents or ("lines" if vocabulary.lines_are_documents else "files")
    flags = dataclasses.replace(config, dataset=None, documents=unit if marked else "files")
    sources = Sources(path, flags)
    ledger, held = collections.Counter[str](), collections.Counter[str]()
    text = Documents(sources, [f for part in sources.parts.values() for f in part], flags, ledger)
    sources.require_most(ledger)
    if sources.left_out:
        sources.report(ledger)
    ending = MARK if marked else "" if len(text.whole) > 1 else None
    pieces: Iterator[str] = measured(text.text(text.whole, ending), held)
    if vocabulary.only_crlf:
        pieces = map(vocabulary.with_own_line_ends, between_words(pieces))
    for ids in vocabulary.lookup_each(pieces, str(path)):
        yield ids, held.pop("bytes", 0)
