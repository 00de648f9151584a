"""The record files of a corpus: finds them, writes them, and moves away those of other ids.

An index beside them notes who wrote them, which ids they hold and where their blocks start.
Records without one, such as the original's, are scanned and compared with the ids, once.
"""

import contextlib
import dataclasses
import shutil
from pathlib import Path
from typing import Any

from ..console import log
from ..errors import UserError
from ..files import file_state, read_json, write_json
from ..migrate import VERSIONS
from .batches import REBUILD, RecordFile, RecordLayout, Records, StoredRecords, Text
from .corpus_info import CorpusInfo
from .ids import OpenFile
from .paths import CorpusFolders, Place
from .record_writer import RecordWriter, made_from
from .store import Prepared


@dataclasses.dataclass(frozen=True)
class RecordStore:
    """Whatever writes records needs the folders' lock.

    With `must_hold`, records of unknown origin are refused unless they hold these ids.
    """

    folders: CorpusFolders
    prepared: Prepared | None
    vocab_size: int
    seed: int
    read_only: bool
    must_hold: bool

    def aside(self, place: Place) -> Place:
        """Where the records go that corpus-info.json does not describe."""
        assert self.prepared
        return place.aside(self.prepared.folder.name)

    def find(self, layout: RecordLayout) -> Records | None:
        places = self.folders.places
        places = [*map(self.aside, places if self.prepared else ()), *places]
        return next(filter(None, (self._open(place, layout) for place in places)), None)

    def is_sharded(self, layout: RecordLayout) -> bool:
        dataset = self.prepared and self.prepared.recipe.dataset
        return dataset == "lm1b" and layout.split == "train"

    def text(self, split: str) -> Text:
        assert self.prepared
        mark = self.prepared.vocabulary.document_end_id if split == "train" else None
        return Text(self.prepared.ids[split], mark)

    def needs_writing(self, place: Place, layout: RecordLayout, copies: int) -> bool:
        """Refuses what could not be written. False if the original's are in the way but will do."""
        assert self.prepared
        sizes, name = list(map(len, self.prepared.ids[layout.split])), layout.name()
        layout.width(min(sizes) if self.is_sharded(layout) else sizes[0] * copies)
        self._writer(place, layout).require_room(sum(sizes) * copies)
        if not _is_foreign(place, name):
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

    def _writer(self, place: Place, layout: RecordLayout) -> RecordWriter:
        return RecordWriter(place.records, layout, self.vocab_size, self.seed)

    def write(
        self, place: Place, layout: RecordLayout, copies: int, processes: int, **notes: int
    ) -> Records:
        assert self.prepared
        writer, name = self._writer(place, layout), layout.name()
        _record_info(place, name).unlink(missing_ok=True)  # It marks them as complete.
        self._write_index(place, layout, [], ours=True)  # What a kill leaves is then known as ours.
        if self.is_sharded(layout):
            shards, boundary = self.prepared.ids["train"], self.prepared.vocabulary.ids["<S>"]
            paths = writer.write_shuffled(shards, boundary, copies, processes)
        else:
            paths = writer.write_passes(self.text(layout.split), copies)
        records = self._records(layout, [RecordFile.scan(path, layout) for path in paths])
        self._write_index(place, layout, list(records.files), ours=True)
        info = {"filenames": [p.name for p in paths], "bin_sizes": []}
        write_json(_record_info(place, name), info | {"num_batch": records.num_batch} | notes)
        others = f" and {len(paths) - 1} more files" if paths[1:] else ""
        reason = "" if self.folders.output == self.folders.home else ", as the corpus is read-only"
        log.info(f"Made {records.num_batch} batches in {paths[0]}{others}{reason}")
        return records

    def _open(self, place: Place, layout: RecordLayout) -> Records | None:
        name, ids, output = layout.name(), self.prepared, self.folders.output
        info = _listed(place, name)
        # Records that a run made for itself are in the order of its seed.
        if not info or (ids and info.get("run_seed", self.seed) != self.seed):
            return None
        paths = [place.records / str(file) for file in info["filenames"]]
        # What we learn about a read-only place is noted in the writable one.
        noted = output if place == self.folders.home and not _listed(output, name) else place
        index = _read_index(noted, name) or _read_index(place, name) or {"identity": [None]}
        holds, *states = index["identity"]
        unchanged = states == list(map(file_state, paths))
        is_of_these = not ids or holds in (ids.key, ids.identity(layout.split))
        if holds and not is_of_these and (unchanged or index.get("ours")):
            return None
        try:
            if unchanged and is_of_these:
                pairs = zip(paths, index["files"], strict=True)
                files = [RecordFile(OpenFile(path), *file) for path, file in pairs]
                return self._checked(layout, files, info)
            files = [RecordFile.scan(path, layout) for path in paths]
            records = self._checked(layout, files, info)
            # lm1b has billions of training tokens.
            if (
                ids
                and not self.is_sharded(layout)
                and not made_from(records, self.text(layout.split))
            ):
                raise UserError(
                    f"{paths[0]} does not hold the ids of the text as it is now. {REBUILD} To use"
                    " it as it is, copy corpus-info.json and the tfrecords folder to a folder"
                    " without the text."
                )
        except UserError:
            if is_of_these or (self.must_hold and place == output):
                raise
            return None
        if not self.read_only and noted.root == output.root:
            with self.folders.lock():
                self._write_index(noted, layout, files, ours=not _is_foreign(place, name))
        return records

    def _checked(self, layout: RecordLayout, files: list[RecordFile], info: Any) -> Records:
        records = self._records(layout, files)
        if records.num_batch != info["num_batch"]:
            raise UserError(
                f"{files[0].path} is cut short or was replaced: there are {records.num_batch}"
                f" batches, but its record_info counts {info['num_batch']}. {REBUILD}"
            )
        next(records.batches())  # Most faults show in the first block, before any long work.
        return records

    def _records(self, layout: RecordLayout, files: list[RecordFile]) -> StoredRecords:
        passes = None
        if self.prepared:
            # The last batch may be short, so this is the least that they can hold.
            tokens = layout.batch_size * (layout.tgt_len * (files[0].num_batch - 1) + 2)
            shards = self.prepared.ids[layout.split]
            passes = len(files) // len(shards) if files[1:] else -(-tokens // len(shards[0]))
        return StoredRecords(layout.batch_size, layout.tgt_len, passes, files, self.vocab_size)

    def _write_index(
        self, place: Place, layout: RecordLayout, files: list[RecordFile], *, ours: bool
    ) -> None:
        holds = self.prepared and self.prepared.identity(layout.split)
        index = {
            "version": VERSIONS["index"],
            "ours": ours,
            "identity": [holds, *(file_state(file.path) for file in files)],
            "files": [[file.num_batch, file.block_batches, file.offsets] for file in files],
        }
        write_json(place.indexes / f"{layout.name()}.json", index)


def _names(place: Place) -> list[str]:
    infos = sorted(place.record_infos.glob("record_info-*.json"))
    return [path.stem.removeprefix("record_info-") for path in infos]


def has_foreign_records(place: Place) -> bool:
    return any(_is_foreign(place, name) for name in _names(place))


def clear_records(place: Place, aside: Place | None) -> None:
    """Moves our own records to `aside`, or without one deletes them."""
    for name in [name for name in _names(place) if not _is_foreign(place, name)]:
        index = place.indexes / f"{name}.json"
        for path in filter(
            Path.exists, [_record_info(place, name), *_files_named(place, name), index]
        ):
            if aside:
                aside.indexes.mkdir(parents=True, exist_ok=True)
                shutil.move(path, (aside.indexes if path == index else aside.records) / path.name)
            else:
                path.unlink()


def _is_foreign(place: Place, name: str) -> bool:
    if place.info.exists() and CorpusInfo.read(place.info).dataset == "custom":
        return False  # The original knows no such data set.
    return bool(_files_named(place, name)) and not (_read_index(place, name) or {}).get("ours")


def _read_index(place: Place, name: str) -> dict[str, Any] | None:
    if not (path := place.indexes / f"{name}.json").exists():
        return None
    index = read_json(path, {"identity": list, "files": list}, fix="Delete it.", format="index")
    with contextlib.suppress(TypeError, ValueError, LookupError):
        if index["identity"] and all(
            len(offsets) == -(-count // max(1, block)) + 1
            and all(isinstance(n, int) and n >= 0 for n in (count - 1, block - 1, *offsets))
            and offsets == sorted(offsets)
            and offsets[-1] == state[0]
            for (count, block, offsets), state in zip(
                index["files"], index["identity"][1:], strict=True
            )
        ):
            return index
    raise UserError(f"{path} is damaged. Delete it.")


def _record_info(place: Place, name: str) -> Path:
    return place.record_infos / f"record_info-{name}.json"


def _files_named(place: Place, name: str) -> list[Path]:
    split, _, shape = name.partition(".")
    shards = ("", "-[0-9][0-9][0-9]-[0-9][0-9]")
    return sorted(p for s in shards for p in place.records.glob(f"{split}{s}.{shape}.tfrecords"))


def _listed(place: Place, name: str) -> dict[str, Any] | None:
    """What the record_info file says, if it and all its records are there."""
    if not (path := _record_info(place, name)).exists():
        return None
    info = read_json(path, {"filenames": list, "num_batch": int}, fix=REBUILD)
    if not info["filenames"]:
        raise UserError(f"{path} lists no files. {REBUILD}")
    return info if all((place.records / str(f)).is_file() for f in info["filenames"]) else None
