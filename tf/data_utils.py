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

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .config.data import CorpusConfig, DataPaths, Recipe
from .console import log
from .data.batches import Batch, RecordLayout, Records, RecordsOfIds
from .data.corpus_info import CorpusInfo, checked_cutoffs, fit_cutoffs
from .data.documents import Documents, Ledger
from .data.paths import CorpusFolders
from .data.records import RecordStore, clear_records, has_foreign_records
from .data.request import Request
from .data.sources import MissingText, find_sources
from .data.split_names import UNSPLIT
from .data.splitting import SplitText
from .data.store import Prepared, Store, text_digest
from .data.tokenizing import Measure, ids_of_text
from .errors import UserError
from .text.pieces import MARK
from .vocabulary import Vocabulary

__all__ = ["Batch", "Corpus", "CorpusInfo", "MissingText", "Records"]

_RUN_PASSES = 2  # Of a run's batches where `prepare` wrote none.


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A corpus that is ready to give batches. `prepared` is None for records without text."""

    info: CorpusInfo
    prepared: Prepared | None
    stored: RecordStore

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
        store = Store.read(CorpusFolders.locate(paths))
        request = Request(store, config, vocabulary, recorded, fine_tuning=fine_tuning)
        return cls._of(request, config, seed, read_only)

    @classmethod
    def _of(
        cls, request: Request, config: CorpusConfig, seed: int, read_only: bool, processes: int = 1
    ) -> "Corpus":
        store, (ids, sources) = request.store, request.ids(read_only=read_only, processes=processes)
        if ids and sources and ids is not request.trained:
            if ids.ledger:
                sources.report(*ids.ledger)
            ids.report()
            if not read_only:
                _require_mostly_known(ids)
        info = _with_cutoffs(_info(request, ids), config.cutoffs)
        must_hold = _is_the_originals(store, ids)
        records = RecordStore(store.folders, ids, info.vocab_size, seed, read_only, must_hold)
        return cls(info, ids, records)

    def records(self, split: str, batch_size: int, tgt_len: int) -> Records:
        """The split's stored records, or batches straight from its ids.

        Training gets several passes over train. A command that only reads gets one.
        """
        if not self.has(split):
            log.info(f"{self.stored.folders.text} has no test split, so this is its valid split")
        layout, stored = RecordLayout(self._serving(split), batch_size, tgt_len), self.stored
        if self.prepared and split == "train" and stored.read_only:
            return RecordsOfIds.as_if_written(stored.text(split), layout, 1, 0)
        if stored.is_sharded(layout):  # Its sentences are shuffled, which takes a whole shard.
            with stored.folders.lock():
                place = stored.aside(stored.folders.output)
                if not (found := stored.find(layout)):
                    stored.needs_writing(place, layout, _RUN_PASSES)
                return found or stored.write(place, layout, _RUN_PASSES, 1, run_seed=stored.seed)
        if found := stored.find(layout):
            return found
        if not self.prepared:
            folder = stored.folders.home.records
            there = sorted(path.name for path in folder.glob(f"{split}*"))
            raise UserError(
                f"There are no records {layout.name()} in {folder}, and no text in"
                f" {stored.folders.text} to make them from. Add the text, or use the batch size"
                f" and length of records that are there: {', '.join(there[:8]) or 'none'}."
            )
        passes = _RUN_PASSES if split == "train" else 1
        return RecordsOfIds.as_if_written(stored.text(layout.split), layout, passes, stored.seed)

    def rotations(self, batch_size: int, tgt_len: int) -> Records:
        """Training batches straight from the ids, which each pass rotates afresh."""
        layout = RecordLayout("train", batch_size, tgt_len)
        if not self.prepared or self.stored.is_sharded(layout):
            return self.records("train", batch_size, tgt_len)
        return RecordsOfIds.rotating(self.stored.text("train"), layout)

    def has(self, split: str) -> bool:
        """A corpus without a test split has valid in its place."""
        return not self.prepared or split in self.prepared.splits

    def _serving(self, split: str) -> str:
        return split if self.has(split) else "valid"

    def vocabulary(self) -> Vocabulary | None:
        if self.prepared is None:
            return None
        return dataclasses.replace(self.prepared.vocabulary, cutoffs=self.info.cutoffs)

    def tokens(self, split: str) -> int | None:
        return self.prepared.splits[self._serving(split)].tokens if self.prepared else None

    def text_bytes(self, split: str) -> int | None:
        """The bytes of UTF-8 that the split's tokens stand for, if known."""
        return self.prepared.splits[self._serving(split)].text_bytes if self.prepared else None

    def settings(self) -> dict[str, Any]:
        """What a model records in order to find these ids again, as JSON."""
        if not (ids := self.prepared):
            return {}
        flags = {n: list(v) if isinstance(v, tuple) else v for n, v in vars(ids.recipe).items()}
        place = {"path": str(self.stored.folders.text.resolve()), "text": text_digest(ids.sources)}
        return flags | place | {f"{split}_ids": ids.identity(split) for split in ("train", "valid")}


def prepare(
    paths: DataPaths,
    config: CorpusConfig,
    copies: Mapping[RecordLayout, int],
    *,
    shuffles: int,
    seed: int,
    processes: int,
    chose_tokens: bool,
) -> None:
    """Writes so many `copies` of each layout as records, in place of any of our own.

    Its ids become the corpus's default, unless the original's files describe others.
    """
    store = Store.read(folders := CorpusFolders.locate(paths))
    request = Request(store, config, preparing=True)
    corpus = Corpus._of(request, config, seed, False, processes)
    ids, stored, place = corpus.prepared, corpus.stored, folders.output
    assert ids
    log.info(f"Cutoffs: {list(corpus.info.cutoffs) or 'none'}")
    with folders.lock():
        main = (store := Store.read(folders)).main
        is_default = not store.own or store.own.dataset in ("custom", ids.recipe.dataset)
        if has_foreign_records(place):
            is_default = _is_the_originals(store, ids) or bool(main and main.recipe == ids.recipe)
        target = place if is_default else stored.aside(place)
        wanted: dict[RecordLayout, int] = {}
        for layout, count in copies.items():  # All are checked before any is written.
            layout = dataclasses.replace(layout, split=corpus._serving(layout.split))
            count = shuffles if stored.is_sharded(layout) else count
            wanted |= {layout: count} if stored.needs_writing(target, layout, count) else {}
        if not is_default:
            log.info("These ids lie beside the corpus's own: give later commands the same flags")
        else:
            if main and main.key != ids.key:  # A model may still need them, unless they are stale.
                is_stale = main.recipe == ids.recipe
                clear_records(place, None if is_stale else place.aside(main.folder.name))
            if (info := _with_cutoffs(_own_info(request, ids), config.cutoffs)) != store.own:
                info.write(place.info)
            is_kept = store.chose_tokens and not request.chooses_tokens
            store.set_default(ids, chose_tokens or is_kept)
        for layout, count in wanted.items():
            stored.write(target, layout, count, processes)


def _require_mostly_known(ids: Prepared) -> None:
    train, vocabulary = ids.splits["train"], ids.vocabulary
    ends = [id for id in (vocabulary.eos_id, vocabulary.document_end_id) if id is not None]
    known = train.tokens - train.unknown * (vocabulary.unk_id is not None)
    if 100 * train.unknown > known:  # Only then is it worth leaving the line ends out.
        blocks = (block for file in ids.ids["train"] for block in file.blocks())
        known -= sum(int(np.isin(block, ends).sum()) for block in blocks)
    if train.unknown > known:
        fix = "Lower --min_count, raise --max_vocab, or use --tokenizer=char or bpe."
        if ids.recipe.vocabulary:
            fix = "Give --add_words for a model of words, or a vocabulary that fits the text."
        share = train.unknown / (train.unknown + known)
        raise UserError(f"The vocabulary lacks {share:.0%} of the training text. {fix}")


def _is_the_originals(store: Store, ids: Prepared | None) -> bool:
    """Whether corpus-info.json is not from our `prepare`, and so must be meant for `ids`."""
    if store.main or not (store.own and ids) or ids.recipe.vocabulary:
        return False
    return store.own.dataset == ids.recipe.dataset != "custom"


def _own_info(request: Request, ids: Prepared) -> CorpusInfo:
    """Cutoffs in corpus-info.json that we did not choose are kept, as far as they fit."""
    own, main, cutoffs = request.store.own, request.store.main, ids.cutoffs
    is_edited = own and main and main.recipe == ids.recipe and own.cutoffs != main.cutoffs
    if own and (is_edited or _is_the_originals(request.store, ids)):
        same = own.vocab_size == ids.vocab_size
        cutoffs = own.cutoffs if same else fit_cutoffs(own.cutoffs[:-1], ids.vocab_size)
    return CorpusInfo(ids.vocab_size, cutoffs, ids.recipe.dataset or "custom")


def _info(request: Request, ids: Prepared | None) -> CorpusInfo:
    """A given corpus-info.json beats the model's cutoffs, which beat the corpus's own."""
    store, model = request.store, request.model
    stated, path = store.given or store.own, store.folders.given_info or store.own_path
    if not ids:
        assert stated
        return stated
    must_fit = store.given or (_is_the_originals(store, ids) and not request.preparing)
    if stated and must_fit and stated.vocab_size != ids.vocab_size:
        raise UserError(
            f"{path} has a vocabulary of {stated.vocab_size}, but the text in {store.folders.text}"
            f" gives {ids.vocab_size}. If the text was edited, run `prepare` on it; otherwise"
            " check --data_dir and --corpus_info_path."
        )
    info = _own_info(request, ids)
    if model and model.cutoffs is not None and len(model) == ids.vocab_size:
        info = dataclasses.replace(info, cutoffs=model.cutoffs)
    return store.given or info


def _with_cutoffs(info: CorpusInfo, cutoffs: Sequence[int] | None) -> CorpusInfo:
    if cutoffs is None:
        return info
    return dataclasses.replace(info, cutoffs=checked_cutoffs(cutoffs, info.vocab_size, "--cutoffs"))


def _recipe(paths: DataPaths, config: CorpusConfig) -> tuple[Path, Recipe]:
    store = Store.read(CorpusFolders.locate(paths))
    return store.folders.text, Request(store, dataclasses.replace(config, add_words=None)).recipe


def is_own_text(paths: DataPaths, config: CorpusConfig) -> bool:
    """False for a standard data set, and for records without their text."""
    text, recipe = _recipe(paths, config)
    try:
        return recipe.dataset == "custom" and bool(find_sources(text, recipe))
    except MissingText:
        return False


def chosen_by_prepare(paths: DataPaths) -> bool:
    """Whether `prepare` was told which tokens to use."""
    return Store.read(CorpusFolders.locate(paths)).chose_tokens


def has_splits(
    paths: DataPaths,
    config: CorpusConfig,
    vocabulary: Vocabulary | None,
    recorded: Mapping[str, Any] | None,
) -> bool:
    """False for text that is not the model's own and has no named splits. All of it is held out."""
    request = Request(Store.read(CorpusFolders.locate(paths)), config, vocabulary, recorded)
    if request.is_own or not vocabulary or request.recipe.dataset != "custom":
        return True
    try:
        return UNSPLIT not in find_sources(request.store.folders.text, request.recipe).parts
    except MissingText:
        return True


class TextSample(NamedTuple):
    text: str
    train_bytes: int


def sample_text(paths: DataPaths, config: CorpusConfig, characters: int = 2**20) -> TextSample:
    """Evenly spread pieces of the train split, and its size, before any tokenizer is chosen."""
    path, recipe = _recipe(paths, config)
    text = SplitText(find_sources(path, recipe), recipe)
    return TextSample("".join(text.sample(characters)), text.size("train"))


def file_ids(
    path: Path, vocabulary: Vocabulary, config: CorpusConfig
) -> Iterator[tuple[np.ndarray, int]]:
    """All of a file or folder in pieces: ids with UNKNOWN marks, and the bytes that they took."""
    if not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    marked, ledger = vocabulary.document_end_id is not None, Ledger()
    unit = config.documents or ("lines" if vocabulary.lines_are_documents else "files")
    flags = dataclasses.replace(config, dataset=None, documents=unit if marked else "files")
    sources = find_sources(path, flags)
    files = [file for part in sources.parts.values() for file in part.values()]
    documents, measure, counted = Documents(files, flags, ledger), Measure(), 0
    if sources.left_out:
        sources.report(ledger.read, ledger.left_out)
    ending = MARK if marked else "" if len(documents) > 1 else None
    text = measure.of(documents.text(documents.whole(), ending))
    for ids in ids_of_text(vocabulary, text, str(path)):
        yield ids, measure.bytes - counted
        counted = measure.bytes
