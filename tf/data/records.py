"""The record files of a corpus: finds, reads and writes them, and clears away those of other ids.

An index notes who wrote them, which ids they hold and where their blocks start. Records without
one, such as the original's, are scanned and compared with the ids, once.
"""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..compat.corpus_formats import RECORD_INDEX_FORMAT
from ..system.console import log, progress_bar
from ..system.errors import UserError
from ..system.files import atomic_file, file_state, read_json, write_json
from .batches import Batch, Ids, Layout, Read, Records
from .store import Place, Prepared, Store
from .tfrecord import REBUILD, Encoder, RecordFile
from .tokenizing import map_in_processes

_RECORD_OVERHEAD = 50  # Bytes of names, lengths and checksums.
_PAIR_BUCKETS = 1_048_573  # A prime.


@dataclasses.dataclass(frozen=True)
class RecordStore:
    """The records of `prepared`, or of no known text. Writing needs the store's lock."""

    store: Store
    prepared: Prepared | None
    vocab_size: int
    seed: int
    read_only: bool

    def is_sharded(self, layout: Layout) -> bool:
        dataset = self.prepared and self.prepared.recipe.dataset
        return dataset == "lm1b" and layout.split == "train"

    def find(self, layout: Layout) -> Records | None:
        places, ids = self.store.places, self.prepared
        places = [place.aside(ids) for place in places if ids] + places
        return next(filter(None, (self._open(place, layout) for place in places)), None)

    def _open(self, place: Place, layout: Layout) -> Records | None:
        name, ids, output = layout.name(), self.prepared, self.store.output
        if not place.record_info(name).exists():
            return None
        fields = {"filenames": list, "num_batch": int}
        info = read_json(place.record_info(name), fields, fix=REBUILD)
        paths = [place.records / str(file) for file in info["filenames"]]
        # Records that a run made for itself are in the order of its seed.
        is_anothers = ids and info.get("run_seed", self.seed) != self.seed
        if is_anothers or not (paths and all(map(Path.is_file, paths))):
            return None
        noted = place
        if place.root != output.root:  # What we learn of a read-only place is noted in ours.
            noted = place._replace(indexes=output.indexes / place.records.name)
        index = _index(noted, name) or _index(place, name)
        holds, *states = index.get("identity") or [None]
        unchanged = states == list(map(file_state, paths))
        is_of_these = not ids or holds in (ids.key, ids.identity(layout.split))
        if holds and not is_of_these and (unchanged or index.get("ours")):
            return None
        known = index["files"] if unchanged and is_of_these else []
        try:
            files = [RecordFile(p, layout, known[n : n + 1]) for n, p in enumerate(paths)]
            records = self._records(layout, files, info["num_batch"])
            # lm1b has billions of training tokens.
            is_doubtful = not (known or self.is_sharded(layout))
            if ids and is_doubtful and not _made_from(records, ids.ids(layout.split)):
                raise UserError(
                    f"{paths[0]} does not hold the ids of the text as it is now. {REBUILD} To use"
                    " it as it is, copy corpus-info.json and the tfrecords folder to a folder"
                    " without the text."
                )
        except UserError:
            if is_of_these or (place == output and self.store.is_the_originals(ids)):
                raise
            return None
        if not (known or self.read_only):
            with self.store.lock():
                blocks = {file.path: file.blocks for file in files}
                self._write_index(noted, layout, blocks, not self.is_foreign(place, name))
        return records

    def _records(self, layout: Layout, files: list[RecordFile], num_batch: int) -> Records:
        """Several files are read in a new order in each round."""
        if (found := sum(file.num_batch for file in files)) != num_batch:
            raise UserError(
                f"{files[0].path} is cut short or was replaced: there are {found} batches, but its"
                f" record_info counts {num_batch}. {REBUILD}"
            )

        def read_round(skip: int, rows: slice, random: np.random.Generator) -> Iterator[Batch]:
            for file in map(files.__getitem__, random.permutation(len(files))):
                if skip < file.num_batch:
                    yield from file.batches(skip, rows, self.vocab_size)
                skip = max(0, skip - file.num_batch)

        (_, rows, length), passes = layout, None
        if ids := self.prepared and self.prepared.ids(layout.split):
            least = rows * (length * (num_batch - 1) + 2)  # The last batch may be short.
            passes = len(files) // len(ids.files) if files[1:] else -(-least // len(ids))
        records = Records(rows, length, passes, num_batch, read_round)
        next(records.batches())  # Most faults show in the first block, before any long work.
        return records

    def needs_writing(self, place: Place, layout: Layout, copies: int) -> bool:
        """Refuses what could not be written. False if the original's are in the way but will do."""
        assert self.prepared
        sizes, name = self.prepared.splits[layout.split].files.values(), layout.name()
        layout.width(min(sizes) * (1 if self.is_sharded(layout) else copies))
        needed = sum(sizes) * copies * (2 + _RECORD_OVERHEAD / layout.tgt_len)  # At the least.
        disk = next(path for path in (place.records, *place.records.parents) if path.exists())
        if needed > (free := shutil.disk_usage(disk).free):
            raise UserError(
                f"The {layout.split} records need over {needed / 1e9:.1f} GB, and {disk} has"
                f" {free / 1e9:.1f} GB free. Make room, or lower --num_passes or --num_shuffle."
            )
        if not self.is_foreign(place, name):
            return True
        with contextlib.suppress(UserError):
            found = self._open(place, layout)
            if found and (self.is_sharded(layout) or found.passes == copies):
                log.info(f"Keeping the records {name}, which hold these ids already")
                return False
        raise UserError(
            f"{_files_named(place, name)[0]} was written by another program, and differs from"
            " what was asked for. Delete it first, or choose another batch size or --tgt_len."
        )

    def write(
        self, place: Place, layout: Layout, copies: int, processes: int, **notes: int
    ) -> None:
        """One file of rotated copies. For lm1b, a file for each shuffled copy of each shard."""
        assert self.prepared
        ids, vocabulary = self.prepared.ids(layout.split), self.prepared.vocabulary
        encoder, name = Encoder(self.vocab_size), layout.name()

        def write_file(shard: str, read: Read, size: int) -> tuple[Path, Any]:
            path, offsets = place.records / f"{layout.name(shard)}.tfrecords", [0]
            (_, rows, length), width = layout, layout.width(size)
            starts = range(0, rows * width, width)
            bar = progress_bar(f"Writing {path.name}", size, unit=" tokens", unit_scale=True)
            with bar, atomic_file(path) as file:
                for block in layout.windows(read, starts, width, layout.block_batches * length):
                    offsets.append(offsets[-1] + file.write(encoder.encode(block, length)))
                    bar.update(block.size - rows)
            return path, (-(-(width - 1) // length), layout.block_batches, offsets)

        def write_shuffled(number: int) -> tuple[Path, Any]:
            shard, shuffle = divmod(number, copies)
            old = np.concatenate([*Ids([ids.files[shard]]).blocks()])
            # A sentence has this token at both ends.
            sentences = np.split(old, np.flatnonzero(old == vocabulary.eos_id)[2::2])
            order = np.random.default_rng([self.seed, shard, shuffle]).permutation(len(sentences))
            new = np.concatenate([sentences[index] for index in order])
            return write_file(f"-{shard:03}-{shuffle:02}", lambda a, b: new[a:b], len(new))

        place.record_info(name).unlink(missing_ok=True)  # It marks them as complete.
        self._write_index(place, layout, {}, True)  # What a kill leaves is then known as ours.
        if self.is_sharded(layout):
            files = dict(map_in_processes(write_shuffled, len(ids.files) * copies, processes))
        else:
            read = ids.copies(ids.shifts(copies, self.seed))
            files = dict([write_file("", read, len(ids) * copies)])
        self._write_index(place, layout, files, True)
        names, count = [path.name for path in files], sum(blocks[0] for blocks in files.values())
        info = {"filenames": names, "bin_sizes": [], "num_batch": count}
        write_json(place.record_info(name), info | notes)
        others = f" and {len(names) - 1} more files" * (len(names) > 1)
        reason = ", as the corpus is read-only" * (len(self.store.places) > 1)
        log.info(f"Made {count} batches in {place.records / names[0]}{others}{reason}")

    def _write_index(
        self, place: Place, layout: Layout, files: dict[Path, Any], ours: bool
    ) -> None:
        identity = [self.prepared and self.prepared.identity(layout.split), *map(file_state, files)]
        index = {"version": RECORD_INDEX_FORMAT.version, "ours": ours, "identity": identity}
        write_json(place.indexes / f"{layout.name()}.json", index | {"files": [*files.values()]})

    def is_foreign(self, place: Place, name: str) -> bool:
        if self.store.own and self.store.own.dataset == "custom":
            return False  # The original knows no such data set.
        return bool(_files_named(place, name)) and not _index(place, name).get("ours")

    def clear(self, place: Place, aside: Place | None) -> None:
        """Moves our own records to `aside`, or without one deletes them."""
        for name in [name for name in place.record_names() if not self.is_foreign(place, name)]:
            index = place.indexes / f"{name}.json"
            paths = [place.record_info(name), *_files_named(place, name), index]
            for path in filter(Path.exists, paths):
                if aside:
                    aside.indexes.mkdir(parents=True, exist_ok=True)
                    folder = aside.indexes if path == index else aside.records
                    shutil.move(path, folder / path.name)
                else:
                    path.unlink()


def _index(place: Place, name: str) -> dict[str, Any]:
    path, fields = place.indexes / f"{name}.json", {"identity": list, "files": list}
    return RECORD_INDEX_FORMAT.read(path, fields, fix="Delete it.") if path.exists() else {}


def _files_named(place: Place, name: str) -> list[Path]:
    split, _, shape = name.partition(".")
    return sorted(place.records.glob(f"{split}*.{shape}.tfrecords"))


def _made_from(records: Records, ids: Ids) -> bool:
    """Whether records of unknown origin hold whole passes over `ids`.

    Each pass is rotated by an offset that nobody noted, so this compares how often each pair of
    neighbours occurs, which rotating and shuffling keep, and nearly any edit changes.
    """
    found, rows = _count_pairs(records.batches()), records.batch_size
    width = int(found.sum()) // rows + 1
    passes = -(-width * rows // len(ids))
    around = Layout("", 1, 2**16).windows(ids.copies([0]), range(1), len(ids) + 1, 2**16)
    expected = passes * _count_pairs((window[:, :-1], window[:, 1:]) for window in around)
    strange = np.maximum(found - expected, 0).sum()  # One may be, where two passes meet.
    return bool(passes * len(ids) // rows == width and strange < passes)


def _count_pairs(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    counts = np.zeros(_PAIR_BUCKETS, np.int64)
    for first, second in pairs:
        np.add.at(counts, (first.astype(np.int64) * 2_654_435_761 + second) % _PAIR_BUCKETS, 1)
    return counts
