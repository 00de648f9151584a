"""The record files of a corpus: finds, reads and writes them, and clears away those of other ids.

Beside NVIDIA's files we keep an index of each set of records. It notes who wrote them, which ids
they hold, and where their blocks start. Records without an index, such as NVIDIA's own, are scanned
and compared with the ids, once.
"""

import contextlib
import dataclasses
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..compat.corpus_formats import RECORD_INDEX_FORMAT
from ..system.console import log, progress_bar
from ..system.errors import UserError
from ..system.files import atomic_file, file_state, read_json, write_json
from .batches import Batch, BatchShape, Records
from .corpus_paths import RecordFolders
from .id_files import ID_TYPE, Ids, ReadIds
from .prepared_ids import PreparedIds
from .store import Store
from .tfrecord import HOW_TO_REBUILD, FileIndex, RecordEncoder, RecordFile
from .workers import map_in_processes

_BYTES_AROUND_A_RECORD = 50  # Names, lengths and checksums.
_PAIR_BUCKETS = 1_048_573  # A prime.


class _Index(NamedTuple):
    """Our notes on one set of records."""

    is_ours: bool = False
    holds: str | None = None  # The identity of the ids in them.
    file_states: Sequence[Any] = ()  # Of each file, when the notes were made.
    file_indexes: Sequence[Any] = ()  # A FileIndex for each file.

    @classmethod
    def read(cls, path: Path) -> "_Index | None":
        if not path.exists():
            return None
        fields = RECORD_INDEX_FORMAT.read(path, {"identity": list, "files": list}, fix="Delete it.")
        holds, *file_states = fields["identity"] or [None]
        return cls(bool(fields.get("ours")), holds, file_states, fields["files"])

    def write(self, path: Path) -> None:
        fields = {"ours": self.is_ours, "identity": [self.holds, *self.file_states]}
        version = RECORD_INDEX_FORMAT.version
        write_json(path, {"version": version, **fields, "files": list(self.file_indexes)})


@dataclasses.dataclass(frozen=True)
class RecordStore:
    """The records of `ids`, or with None those of a corpus without its text.

    Writing needs the store's lock. With `read_only`, not even an index is written.
    """

    store: Store
    ids: PreparedIds | None
    vocab_size: int
    seed: int
    read_only: bool

    def is_sharded(self, shape: BatchShape) -> bool:
        return bool(self.ids and self.ids.settings.dataset == "lm1b" and shape.split == "train")

    # Reading.

    def find(self, shape: BatchShape) -> Records | None:
        """Returns the stored records of this shape, if there are any that hold these ids."""
        places = self.store.folders
        if self.ids:
            places = [*(folders.aside(self.ids.folder) for folders in places), *places]
        return next(filter(None, (self._open(folders, shape) for folders in places)), None)

    def require(self, shape: BatchShape) -> Records:
        """Returns the records of a corpus without its text, from which no others can be made."""
        records = self.find(shape)
        if records:
            return records
        folder = self.store.folders[-1].records
        there = sorted(path.name for path in folder.glob(f"{shape.split}*"))
        raise UserError(
            f"There are no records {shape.name()} in {folder}, and no text in"
            f" {self.store.text_path} to make them from. Add the text, or use the batch size and"
            f" length of records that are there: {', '.join(there[:8]) or 'none'}."
        )

    def _open(self, folders: RecordFolders, shape: BatchShape) -> Records | None:
        listed = self._listed_files(folders, shape.name())
        if not listed:
            return None
        paths, batch_count = listed
        index = _Index.read(self._writable_index_path(folders, shape.name()))
        index = index or _Index.read(folders.index_path(shape.name())) or _Index()
        is_current = list(index.file_states) == list(map(file_state, paths))
        if not self.ids or index.holds in (self.ids.key, self._identity(shape)):
            if is_current:
                files = _open_files(paths, shape, index.file_indexes)
                return self._records(shape, files, batch_count)
            return self._open_and_check(folders, shape, paths, batch_count)
        if index.holds and (is_current or index.is_ours):
            return None  # They are known to hold other ids.

        # Nothing is known of them. If NVIDIA's release made them of this corpus, they must fit.
        if folders == self.store.output and self.store.has_nvidia_info_for(self.ids):
            return self._open_and_check(folders, shape, paths, batch_count)
        with contextlib.suppress(UserError):
            return self._open_and_check(folders, shape, paths, batch_count)
        return None

    def _open_and_check(
        self, folders: RecordFolders, shape: BatchShape, paths: list[Path], batch_count: int
    ) -> Records:
        """Scans records without a current index, compares them with the ids, and indexes them."""
        files = _open_files(paths, shape, ())
        records = self._records(shape, files, batch_count)
        self._require_made_from_ids(records, shape, paths[0])
        if not self.read_only:
            with self.store.lock():
                is_ours = not self.is_foreign(folders, shape.name())
                index = self._index_of(shape, {file.path: file.index for file in files}, is_ours)
                index.write(self._writable_index_path(folders, shape.name()))
        return records

    def _listed_files(self, folders: RecordFolders, name: str) -> tuple[list[Path], int] | None:
        """Returns the files and the number of batches that record_info lists, if all are there."""
        if not folders.record_info(name).exists():
            return None
        required = {"filenames": list, "num_batch": int}
        info = read_json(folders.record_info(name), required, fix=HOW_TO_REBUILD)
        if self.ids and info.get("run_seed", self.seed) != self.seed:
            return None  # Another run made them for itself, in the order of its own seed.
        paths = [folders.records / str(file_name) for file_name in info["filenames"]]
        return (paths, info["num_batch"]) if paths and all(map(Path.is_file, paths)) else None

    def _writable_index_path(self, folders: RecordFolders, name: str) -> Path:
        output = self.store.output
        if folders.root == output.root:
            return folders.index_path(name)
        return output.indexes / folders.records.name / f"{name}.json"  # The corpus is read-only.

    def _identity(self, shape: BatchShape) -> str | None:
        return self.ids.identity(shape.split) if self.ids else None

    def _index_of(self, shape: BatchShape, files: Mapping[Path, FileIndex], ours: bool) -> _Index:
        return _Index(ours, self._identity(shape), [*map(file_state, files)], [*files.values()])

    def _records(self, shape: BatchShape, files: list[RecordFile], batch_count: int) -> Records:
        """Returns the batches of `files`, which are read in a new order in each round."""
        found = sum(file.index.batch_count for file in files)
        if found != batch_count:
            raise UserError(
                f"{files[0].path} is cut short or was replaced: there are {found} batches, but its"
                f" record_info counts {batch_count}. {HOW_TO_REBUILD}"
            )

        def read_round(skipped: int, rows: slice, random: np.random.Generator) -> Iterator[Batch]:
            for number in random.permutation(len(files)):
                file = files[number]
                if skipped < file.index.batch_count:
                    yield from file.batches(skipped, rows, self.vocab_size)
                skipped = max(0, skipped - file.index.batch_count)

        epochs = self._epochs_in(shape, len(files), batch_count)
        records = Records(shape.batch_size, shape.tgt_len, epochs, batch_count, read_round)
        next(records.batches())  # Most faults show in the first block, before any long work.
        return records

    def _epochs_in(self, shape: BatchShape, file_count: int, batch_count: int) -> int | None:
        if not self.ids:
            return None
        split = self.ids.splits[shape.split]
        if file_count > 1:
            return file_count // len(split.files)
        # The last batch may be as short as one input and its label.
        fewest_tokens = shape.batch_size * (shape.tgt_len * (batch_count - 1) + 2)
        return math.ceil(fewest_tokens / split.tokens)

    def _require_made_from_ids(self, records: Records, shape: BatchShape, path: Path) -> None:
        if not self.ids or self.is_sharded(shape):  # lm1b has too many tokens to compare.
            return
        if not _hold_whole_epochs_of(records, self.ids.ids(shape.split)):
            raise UserError(
                f"{path} does not hold the ids of the text as it is now. {HOW_TO_REBUILD} To use it"
                " as it is, copy corpus-info.json and the tfrecords folder to a folder without the"
                " text."
            )

    # Writing.

    def needs_writing(self, folders: RecordFolders, shape: BatchShape, epochs: int) -> bool:
        """Returns False if another program's records are in the way, but are the same as ours.

        Refuses records that could not be written.
        """
        self._require_room(folders, shape, epochs)
        name = shape.name()
        if not self.is_foreign(folders, name):
            return True
        with contextlib.suppress(UserError):
            found = self._open(folders, shape)
            if found and (self.is_sharded(shape) or found.passes == epochs):
                log.info(f"The records {name} are up to date.")
                return False
        raise UserError(
            f"{folders.record_files(name)[0]} was written by another program, and differs from"
            " what was asked for. Delete it first, or choose another batch size or --tgt_len."
        )

    def _require_room(self, folders: RecordFolders, shape: BatchShape, epochs: int) -> None:
        assert self.ids
        file_tokens = self.ids.splits[shape.split].files.values()
        shape.sequence_length(min(file_tokens) * (1 if self.is_sharded(shape) else epochs))
        # An id takes at least one byte as an input, and one as a label.
        needed = sum(file_tokens) * epochs * (2 + _BYTES_AROUND_A_RECORD / shape.tgt_len)
        disk = next(path for path in (folders.records, *folders.records.parents) if path.exists())
        free = shutil.disk_usage(disk).free
        if needed > free:
            raise UserError(
                f"The {shape.split} records need over {needed / 1e9:.1f} GB, and {disk} has"
                f" {free / 1e9:.1f} GB free. Free some space, or lower --num_passes or"
                " --num_shuffle."
            )

    def write(
        self,
        folders: RecordFolders,
        shape: BatchShape,
        epochs: int,
        *,
        processes: int = 1,
        for_this_run: bool = False,
    ) -> None:
        """Writes one file of rotated epochs, or for lm1b a file for each shuffle of each shard.

        Records that are `for_this_run` are not used by a run with another seed.
        """
        assert self.ids
        name = shape.name()
        writer = _Writer(self.ids, shape, folders.records, self.seed)
        folders.record_info(name).unlink(missing_ok=True)  # It says that the records are complete.
        # Whatever a killed process leaves behind is then known to be ours.
        self._index_of(shape, {}, ours=True).write(folders.index_path(name))
        if self.is_sharded(shape):
            files = writer.write_shuffled_shards(epochs, processes)
        else:
            files = writer.write_rotated_epochs(epochs)
        self._index_of(shape, files, ours=True).write(folders.index_path(name))

        names = [path.name for path in files]
        batch_count = sum(index.batch_count for index in files.values())
        info = {"filenames": names, "bin_sizes": [], "num_batch": batch_count}
        if for_this_run:
            info["run_seed"] = self.seed
        write_json(folders.record_info(name), info)
        others = f" and {len(names) - 1} more files" if len(names) > 1 else ""
        reason = ", as the corpus is read-only" if self.store.is_read_only else ""
        log.info(f"Made {batch_count} batches in {folders.records / names[0]}{others}{reason}")

    def write_for_this_run(self, shape: BatchShape, epochs: int) -> None:
        """Writes records in the order of the run's own seed, unless there are some to use."""
        assert self.ids
        with self.store.lock():
            folders = self.store.output.aside(self.ids.folder)
            if not self.find(shape) and self.needs_writing(folders, shape, epochs):
                self.write(folders, shape, epochs, for_this_run=True)

    def may_become_default(self, store: Store) -> bool:
        """Returns whether corpus-info.json and tfrecords/ may be rewritten for these ids.

        They stay as they are if they describe a standard data set, or another program's records,
        and these ids are something else.
        """
        assert self.ids
        settings = self.ids.settings
        folders = store.output
        if settings.vocabulary and any(self.is_foreign(folders, n) for n in folders.record_names()):
            return False
        return not store.own_info or store.own_info.dataset in ("custom", settings.dataset)

    def is_foreign(self, folders: RecordFolders, name: str) -> bool:
        """Returns whether another program, such as NVIDIA's release, wrote the records `name`."""
        if self.store.own_info and self.store.own_info.dataset == "custom":
            return False  # NVIDIA's release knows no such data set.
        index = _Index.read(folders.index_path(name)) or _Index()
        return bool(folders.record_files(name)) and not index.is_ours

    def clear_for_new_default(self, store: Store) -> None:
        """Takes our records of the former default ids out of tfrecords/.

        A model may need them, so they are moved aside, unless the text has changed since.
        """
        former = store.default_ids
        if not (former and self.ids) or former.key == self.ids.key:
            return
        folders = store.output
        aside = None if former.settings == self.ids.settings else folders.aside(former.folder)
        for name in folders.record_names():
            if self.is_foreign(folders, name):
                continue
            index = folders.index_path(name)
            paths = [folders.record_info(name), *folders.record_files(name), index]
            for path in filter(Path.exists, paths):
                if aside:
                    aside.indexes.mkdir(parents=True, exist_ok=True)
                    target = aside.indexes if path == index else aside.records
                    shutil.move(path, target / path.name)
                else:
                    path.unlink()


class _Writer:
    """Writes the record files of one split. Each method returns their indexes, by path."""

    def __init__(self, ids: PreparedIds, shape: BatchShape, folder: Path, seed: int) -> None:
        self._ids = ids
        self._shape = shape
        self._folder = folder
        self._seed = seed
        self._encoder = RecordEncoder(ids.vocab_size)

    def write_rotated_epochs(self, epochs: int) -> dict[Path, FileIndex]:
        ids = self._ids.ids(self._shape.split)
        read = ids.epochs(ids.draw_shifts(epochs, self._seed))
        return dict([self._write_file("", read, len(ids) * epochs)])

    def write_shuffled_shards(self, shuffles: int, processes: int) -> dict[Path, FileIndex]:
        """Writes each of lm1b's shards `shuffles` times, each with another order of sentences."""
        shard_paths = self._ids.paths(self._shape.split)

        def write_one(number: int) -> tuple[Path, FileIndex]:
            shard, shuffle = divmod(number, shuffles)
            ids = np.fromfile(shard_paths[shard], ID_TYPE)
            # A sentence has <S> at both ends, so every second one starts a sentence.
            sentences = np.split(ids, np.flatnonzero(ids == self._ids.vocabulary.eos_id)[2::2])
            order = np.random.default_rng([self._seed, shard, shuffle]).permutation(len(sentences))
            shuffled = np.concatenate([sentences[index] for index in order])
            name = f"-{shard:03}-{shuffle:02}"
            return self._write_file(name, lambda start, stop: shuffled[start:stop], len(shuffled))

        return dict(map_in_processes(write_one, len(shard_paths) * shuffles, processes))

    def _write_file(self, shard: str, read: ReadIds, tokens: int) -> tuple[Path, FileIndex]:
        shape = self._shape
        path = self._folder / f"{shape.name(shard)}.tfrecords"
        length = shape.sequence_length(tokens)
        starts = range(0, shape.batch_size * length, length)
        offsets = [0]
        bar = progress_bar(f"Writing {path.name}", tokens, unit=" tokens", unit_scale=True)
        with bar, atomic_file(path) as file:
            for block in shape.windows(
                read, starts, length, shape.batches_in_a_block * shape.tgt_len
            ):
                offsets.append(offsets[-1] + file.write(self._encoder.encode(block, shape.tgt_len)))
                bar.update(block.size - shape.batch_size)
        return path, FileIndex(shape.batch_count(length), shape.batches_in_a_block, offsets)


def _open_files(
    paths: Sequence[Path], shape: BatchShape, indexes: Sequence[Any]
) -> list[RecordFile]:
    stored = [*indexes, *[None] * len(paths)]
    keep_open = len(paths) == 1
    return [
        RecordFile(path, shape, index, keep_open=keep_open)
        for path, index in zip(paths, stored, strict=False)
    ]


def _hold_whole_epochs_of(records: Records, ids: Ids) -> bool:
    """Returns whether records of unknown origin were made from `ids`.

    Each epoch was rotated by an offset that nobody noted. So this compares how often each pair of
    neighbouring ids occurs, which rotating and shuffling keep, and nearly any edit changes.
    """
    found = _count_pairs(records.batches())
    sequence_length = int(found.sum()) // records.batch_size + 1
    epochs = math.ceil(sequence_length * records.batch_size / len(ids))
    if epochs * len(ids) // records.batch_size != sequence_length:
        return False
    # One epoch and its first id again, since a rotation joins the end to the start.
    windows = BatchShape("", 1, 2**16).windows(ids.epochs([0]), range(1), len(ids) + 1, 2**16)
    expected = epochs * _count_pairs((window[:, :-1], window[:, 1:]) for window in windows)
    unexpected = np.maximum(found - expected, 0).sum()
    return bool(unexpected < epochs)  # There is one such pair wherever two epochs meet.


def _count_pairs(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    counts = np.zeros(_PAIR_BUCKETS, np.int64)
    for inputs, labels in batches:
        np.add.at(counts, (inputs.astype(np.int64) * 2_654_435_761 + labels) % _PAIR_BUCKETS, 1)
    return counts
