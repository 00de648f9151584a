"""From a corpus to batches: read, split, tokenize, write records, batch.

    files -> records -> documents -> splits -> token ids -> (tfrecords) -> batches

`python data_utils.py FLAGS` is the `prepare` command, as in NVIDIA's release. The other commands
call `Corpus.open`. The ids are stored beside the text, and are made again when the text changes.
Each step has its own module in data/.
"""

import sys

if __name__ == "__main__" and not __package__:
    from _bootstrap import run_as_package_module

    sys.argv.insert(1, "prepare")
    run_as_package_module("main")

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .compat import corpus_splits
from .config.corpus_options import CorpusConfig, DataPaths, RecordConfig
from .data import changed_text, corpus_log
from .data.batches import Batch, BatchShape, Records, batches_of_ids
from .data.changed_text import IdsToMake
from .data.corpus_files import UNSPLIT, CorpusFiles, MissingText
from .data.corpus_info import CorpusInfo
from .data.corpus_paths import absolute, is_records_folder
from .data.model_text import ModelText, corpus_record
from .data.prepared_ids import PreparedIds, Tokenized
from .data.read_corpus import read_corpus
from .data.record_files import RecordStore
from .data.request import CorpusRequest, Purpose
from .data.splits import split_as_released, split_corpus, split_for_resume
from .data.store import DefaultIds, Store
from .data.tokenize_custom import tokenize_custom
from .data.tokenize_standard import tokenize_standard
from .data.whole_text import file_ids
from .system.console import log
from .system.errors import UserError
from .vocabulary import Vocabulary

__all__ = ["Batch", "Corpus", "Records", "file_ids", "is_own_text", "prepare", "unsplit_text"]

_EPOCHS_IN_A_ROUND = 2  # Without records, a run gets the batches of NVIDIA's --num_passes=2.
_MAX_UNKNOWN_FRACTION = 0.5


# Read, split and tokenize.


def _write_ids(request: CorpusRequest, plan: IdsToMake, folder: Path, processes: int) -> Tokenized:
    """Turns the files of a corpus into a vocabulary and the ids of each split, in `folder`."""
    vocabulary = request.vocabulary_to_keep()
    if not plan.settings.is_custom:  # A standard data set comes split, and is read as it is.
        return tokenize_standard(plan.files, plan.settings, vocabulary, folder, processes)

    # Read: decode every file into documents.
    read_before = request.earlier_reading if request.resumes else None
    corpus = read_corpus(plan.files, plan.settings, scratch=folder.parent, earlier=read_before)

    # Split: hold out the valid and test text, and measure its overlap with the training text.
    if plan.earlier and request.model:
        earlier = changed_text.held_out_of(plan.earlier, request.model, corpus)
        splits = split_for_resume(corpus, earlier)
    elif corpus_splits.is_remade_here(plan.settings.held_out):
        splits = split_as_released(corpus)
    else:
        splits = split_corpus(corpus)

    # Tokenize: build or grow the vocabulary, and write the ids.
    return tokenize_custom(splits, plan.settings, vocabulary, folder, plan.earlier)


def _token_ids(request: CorpusRequest, processes: int = 1) -> PreparedIds | None:
    """Returns the ids that a command means, and makes them unless they are stored.

    None stands for a corpus that has records but no text.
    """
    store = request.store
    model = request.model
    if model and changed_text.reads_as_model_did(request) and model.has_files_as_released():
        return model.ids
    try:
        files = request.find_files()
    except MissingText as missing:
        return changed_text.ids_without_text(request, missing)

    digests = store.digests(files)
    plan = changed_text.choose_ids(request, files, digests)
    if isinstance(plan, PreparedIds):
        return plan

    def write(folder: Path) -> Tokenized:
        tokenized = _write_ids(request, plan, folder, processes)
        if files.stamp() != digests.stamp:
            raise UserError(f"{store.text_path} changed while it was read. Run the command again.")
        return tokenized

    add = store.add_temporarily if request.purpose is Purpose.READ else store.add
    ids = store.find(plan.settings, digests) or add(plan.settings, digests, write)
    if plan.must_match_record:
        changed_text.require_models_own(ids, request)
    return ids


def _require_mostly_known(ids: PreparedIds) -> None:
    if ids.unknown_fraction <= _MAX_UNKNOWN_FRACTION:
        return
    advice = "Lower --min_count, raise --max_vocab, or use --tokenizer=char or bpe."
    if ids.settings.vocabulary:
        advice = "Give --add_words for a model of words, or a vocabulary that fits the text."
    raise UserError(
        f"The vocabulary lacks {ids.unknown_fraction:.0%} of the training text. {advice}"
    )


# Write records.


def prepare(
    paths: DataPaths, config: CorpusConfig, wanted: RecordConfig, *, chose_tokens: bool
) -> None:
    """Makes the ids, and writes NVIDIA's corpus-info.json and tfrecords of them.

    Later commands inherit the flags. If the user `chose_tokens`, auto keeps those too.
    """
    batch_sizes = wanted.batch_sizes()
    request = CorpusRequest(Store(paths), config, Purpose.PREPARE)
    corpus = Corpus(request, wanted.seed, wanted.num_procs)
    ids = corpus.prepared
    records = corpus.record_store
    assert ids
    log.info(f"Cutoffs: {list(corpus.info.cutoffs) or 'none'}")

    with request.store.lock():
        store = Store(paths)  # Another `prepare` may have finished in the meantime.
        becomes_default = records.may_become_default(store)
        folders = store.output if becomes_default else store.output.aside(ids.folder)

        # Check every split before anything is changed.
        epochs_of: dict[BatchShape, int] = {}
        for split, batch_size in batch_sizes.items():
            shape = BatchShape(corpus.serving(split), batch_size, wanted.tgt_len)
            epochs = wanted.num_passes if split == "train" else 1
            epochs = wanted.num_shuffle if records.is_sharded(shape) else epochs
            if records.needs_writing(folders, shape, epochs):
                epochs_of[shape] = epochs

        if becomes_default:
            records.clear_for_new_default(store)
            chose_before = store.default and store.default.chose_tokens and not request.names_tokens
            is_assumed = request.assumes_dataset and not ids.settings.is_custom
            default = DefaultIds(ids, True, chose_tokens or bool(chose_before), is_assumed)
            store.set_default(default, store.info_of(ids).with_cutoffs(config.cutoffs))
        else:
            log.info(
                "The corpus keeps the tokenization that it was first prepared with. To use this"
                " one, give later commands the same flags."
            )
        for shape, epochs in epochs_of.items():
            records.write(folders, shape, epochs, processes=wanted.num_procs)


# Batch.


class Corpus:
    """A corpus that is ready to give batches.

    `info` has the size of its vocabulary and its cutoffs. `prepared` has its ids, and is None for
    records without their text.
    """

    def __init__(self, request: CorpusRequest, seed: int, processes: int = 1) -> None:
        self._store = request.store
        self._read_only = request.purpose is Purpose.READ
        self.prepared = _token_ids(request, processes)
        if self.prepared and not self._read_only:
            corpus_log.log_ids(self.prepared, in_detail=request.purpose is Purpose.PREPARE)
            _require_mostly_known(self.prepared)
        elif self.prepared and any(split.unknown for split in self.prepared.splits.values()):
            corpus_log.log_token_counts(self.prepared)
        self.info: CorpusInfo = request.info_of(self.prepared)
        self.record_store = RecordStore(
            self._store, self.prepared, self.info.vocab_size, seed, self._read_only
        )
        self._parent_overlap = _overlap_with_parent(request, self.prepared)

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
        """Opens a corpus, and tokenizes it unless its ids are stored. Many ranks may call this.

        `config` has the flags that were given. A command that uses a model passes its `vocabulary`,
        and the `settings()` that it `recorded`. The vocabulary may then come back with new tokens
        at its end, except with `read_only`, which also writes nothing.
        """
        purpose = Purpose.FINE_TUNE if fine_tuning else Purpose.TRAIN
        if read_only:
            purpose = Purpose.READ
        return cls(_request(paths, config, purpose, vocabulary, recorded), seed)

    def records(self, split: str, batch_size: int, tgt_len: int) -> Records:
        """Returns a split's batches: from its records if there are any, or else from its ids.

        Training gets several epochs of train in a round, and a command that only reads gets one.
        """
        shape = BatchShape(self.serving(split), batch_size, tgt_len)
        if not self.prepared:
            return self.record_store.require(shape)
        ids = self.prepared.ids(shape.split)
        if split == "train" and self._read_only:
            return batches_of_ids(ids, shape, shifts=[0])
        if self.record_store.is_sharded(shape):  # Shuffling lm1b's sentences takes a whole shard.
            self.record_store.write_for_this_run(shape, _EPOCHS_IN_A_ROUND)
        stored = self.record_store.find(shape)
        if stored:
            return stored
        epochs = _EPOCHS_IN_A_ROUND if split == "train" else 1
        return batches_of_ids(ids, shape, ids.draw_shifts(epochs, self.record_store.seed))

    def rotations(self, batch_size: int, tgt_len: int) -> Records:
        """Returns training batches straight from the ids, with a new rotation for each epoch."""
        shape = BatchShape("train", batch_size, tgt_len)
        if not self.prepared or self.record_store.is_sharded(shape):
            return self.records(*shape)
        return batches_of_ids(self.prepared.ids("train"), shape)

    def has(self, split: str) -> bool:
        return not self.prepared or split in self.prepared.splits

    def serving(self, split: str) -> str:
        """Returns the split that is used as `split`: valid stands in for a missing test."""
        if self.has(split):
            return split
        log.info(f"{self._store.text_path} has no test split, so its valid split is used")
        return "valid"

    def vocabulary(self) -> Vocabulary | None:
        if not self.prepared:
            return None
        return dataclasses.replace(self.prepared.vocabulary, cutoffs=self.info.cutoffs)

    def tokens(self, split: str) -> int | None:
        return self.prepared.splits[self.serving(split)].tokens if self.prepared else None

    def text_bytes(self, split: str) -> int | None:
        """Returns the bytes of UTF-8 that a split's tokens stand for, if that is known."""
        return self.prepared.splits[self.serving(split)].text_bytes if self.prepared else None

    def settings(self) -> dict[str, Any]:
        """Returns what a model records of its corpus, as JSON.

        That includes `overlap` and `parent_overlap`, each a fraction by held-out split.
        """
        if not self.prepared:
            return {}
        overlaps = {"overlap": self.prepared.overlap, "parent_overlap": self._parent_overlap}
        return corpus_record(self.prepared, self._store.text_path) | overlaps


def _request(
    paths: DataPaths,
    config: CorpusConfig,
    purpose: Purpose,
    vocabulary: Vocabulary | None = None,
    recorded: Mapping[str, Any] | None = None,
) -> CorpusRequest:
    store = Store(paths)
    model = None
    if vocabulary:
        model = ModelText(store, vocabulary, recorded or {}, purpose is Purpose.FINE_TUNE)
    return CorpusRequest(store, config, purpose, model)


def _overlap_with_parent(request: CorpusRequest, ids: PreparedIds | None) -> dict[str, float]:
    """Returns how much of each held-out split a fine-tuned model had learnt before, if known."""
    model = request.model
    if not (model and ids):
        return {}
    if not model.is_parent:  # The run has recorded the answer.
        is_its_corpus = request.resumes or model.is_this_corpus
        return corpus_log.recorded_overlap(model.record, "parent_overlap") if is_its_corpus else {}

    parent_ids = model.ids_anywhere
    if not parent_ids and model.record.get("path"):  # Its text may be there without its ids.
        with contextlib.suppress(UserError, OSError):
            paths = DataPaths(model.record["path"])
            as_parent = _request(
                paths, CorpusConfig(), Purpose.READ, model.vocabulary, model.record
            )
            parent_ids = _token_ids(as_parent)
    if not parent_ids:
        return {}
    overlap = ids.overlap_with_train_of(parent_ids)
    corpus_log.log_parent_overlap(overlap)
    return overlap


# Questions that other commands ask before they open a corpus.


def custom_files(request: CorpusRequest) -> CorpusFiles | None:
    """Returns the files of a user's own text, or None for a standard data set or bare records."""
    if request.settings.is_custom:
        with contextlib.suppress(MissingText):
            return request.find_files()
    return None


def is_own_text(paths: DataPaths, config: CorpusConfig) -> bool:
    """Returns whether a corpus is a user's own text, for which `train` plans with auto.

    The answer is the same before and after `prepare`. It is no if --data_dir names the folder of
    records, as NVIDIA's commands do.
    """
    request = _request(paths, dataclasses.replace(config, add_words=None), Purpose.READ)
    if is_records_folder(absolute(paths.data_dir)):
        return False
    return request.assumes_dataset or custom_files(request) is not None


def unsplit_text(
    paths: DataPaths,
    config: CorpusConfig,
    vocabulary: Vocabulary | None,
    recorded: Mapping[str, Any] | None,
) -> Path | None:
    """Returns the path of a text that is not the model's corpus and has no named splits.

    `eval` scores all of such a text.
    """
    request = _request(paths, config, Purpose.READ, vocabulary, recorded)
    if not request.model or request.model.is_this_corpus:
        return None
    files = custom_files(request)
    return files.path if files and UNSPLIT in files.parts else None
