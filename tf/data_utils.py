"""From a corpus to batches. `python data_utils.py FLAGS` is `python main.py prepare FLAGS`.

    text --numbering--> vocabulary and ids --layout--> tfrecords --records--> batches

Each stage is kept on disk, made when it is missing, and made again when the one before changes.
"""

import sys

if __name__ == "__main__" and not __package__:
    from _bootstrap import run_as_package_module

    sys.argv.insert(1, "prepare")
    run_as_package_module("main")

import dataclasses
import shutil

from .console import log
from .data.config import CorpusConfig, DataPaths
from .data.datasets import DATASETS, SPLITS
from .data.folders import Folders
from .data.info import CorpusInfo, checked_cutoffs, fit_cutoffs
from .data.layout import Layout
from .data.prepared import Prepared, choose_recipe, stamp
from .data.records import Batch, Records
from .data.sources import MissingText, find_sources
from .data.store import RecordStore, drop_records
from .errors import UserError
from .vocabulary import Vocabulary

__all__ = ["Batch", "Corpus", "CorpusInfo", "Records"]


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A corpus that is ready to give batches. `prepared` is None for records without text."""

    info: CorpusInfo
    folders: Folders
    prepared: Prepared | None
    seed: int = 0

    @classmethod
    def open(
        cls,
        paths: DataPaths,
        config: CorpusConfig,
        *,
        seed: int = 0,
        preparing: bool = False,
        processes: int = 1,
    ) -> "Corpus":
        """Reads the text if it is new or has changed. Many processes may call this at once.

        `preparing` is for the `prepare` command, which may replace what the original wrote.
        """
        folders = Folders.locate(paths)
        with folders.lock():
            opener = _Opener(folders, config, preparing)
            prepared = opener.up_to_date(processes)
            return cls(opener.info(prepared), folders, prepared, seed)

    def vocabulary(self) -> Vocabulary | None:
        if self.prepared is None:
            return None
        return dataclasses.replace(self.prepared.vocabulary, cutoffs=self.info.cutoffs)

    def text_bytes(self, split: str) -> int | None:
        """The bytes of UTF-8 that the split's tokens stand for. None for words."""
        return self.prepared.splits[split].text_bytes if self.prepared else None

    def records(self, split: str, batch_size: int, tgt_len: int) -> Records:
        """The split's records, which are made if they are missing."""
        with self.folders.lock():
            if found := self._store.find(Layout(split, batch_size, tgt_len)):
                return found
            if self.prepared:
                log.info(
                    f"No {split} records for batch size {batch_size} and tgt_len {tgt_len} yet"
                )
            return self._make(Layout(split, batch_size, tgt_len))

    def write_records(self, layout: Layout, *, passes: int, shuffles: int, processes: int) -> None:
        """Makes records, in place of any that exist."""
        with self.folders.lock():
            self._make(layout, passes, shuffles, processes)

    @property
    def _store(self) -> RecordStore:
        return RecordStore(self.folders, self.prepared, self.info.vocab_size)

    def _make(
        self, layout: Layout, passes: int = 2, shuffles: int = 2, processes: int = 1
    ) -> Records:
        records = self._store.make(
            layout, passes=passes, shuffles=shuffles, processes=processes, seed=self.seed
        )
        first, *others = records.files
        where = f"{first.path}" + (f" and {len(others)} more files" if others else "")
        reason = "" if self.folders.output == self.folders.home else ", as the corpus is read-only"
        log.info(f"Made {records.num_batch} batches in {where}{reason}")
        return records


class _Opener:
    """Reconciles the flags, the text and what is on disk. Used under the folders' lock."""

    def __init__(self, folders: Folders, config: CorpusConfig, preparing: bool) -> None:
        self._folders, self._config, self._preparing = folders, config, preparing
        found = (Prepared.load(place.prepared / "tokens") for place in folders.places)
        self._before = next(filter(None, found), None)
        self._given = CorpusInfo.read(folders.given_info) if folders.given_info else None
        self._own_path = next((p.info for p in folders.places if p.info.exists()), None)
        self._own = CorpusInfo.read(self._own_path) if self._own_path else None
        self._dataset = self._choose_dataset()

    def _choose_dataset(self) -> str:
        flag, text = self._config.dataset, self._folders.text
        for info, path in ((self._own, self._own_path), (self._given, self._folders.given_info)):
            if info and flag not in (None, info.dataset):
                raise UserError(
                    f"--dataset={flag} contradicts {path}, which says {info.dataset}. Leave the"
                    f" flag out, or delete that file to prepare the text as {flag}."
                )
        stated = self._own or self._given or (self._before and self._before.recipe)
        if known := flag or (stated and stated.dataset):
            return known
        config = self._config
        if (
            text.is_file()
            or config.tokenizer
            or config.min_count
            or config.max_vocab
            or config.vocabulary
        ):
            return "custom"
        for name, dataset in DATASETS.items():
            if text.name == dataset.folder:
                return name
        as_the_original = self._preparing and all((text / f"{s}.txt").exists() for s in SPLITS)
        return "wt103" if as_the_original else "custom"

    def up_to_date(self, processes: int) -> Prepared | None:
        """The ids of the text as it is now, or what is left of a corpus whose text is gone."""
        before, output = self._before, self._folders.output
        dataset = self._dataset if self._dataset in DATASETS else "custom"
        recipe, given = choose_recipe(self._config, dataset, before)
        try:
            sources = find_sources(self._folders.text, dataset)
        except MissingText as missing:
            if before and before.recipe == recipe and before.is_intact():
                log.warning(f"Using the ids that were prepared before. {missing}")
                return before
            if (self._own or self._given) and not (before or given or self._preparing):
                return None
            raise
        described = sources.describe(before.sources if before else {})
        unchanged = before is not None and before.stamp == stamp(recipe, described)
        if before and unchanged and before.is_intact():
            if described != before.sources and before.folder.parent == output.prepared:
                dataclasses.replace(before, sources=described).save()  # Touched, but the same.
            if self._preparing:
                before.report()
            return before

        again = " again, as its text or settings have changed" if before and not unchanged else ""
        where = "" if output == self._folders.home else f" (read-only, so into {output.root})"
        log.info(f"Preparing {self._folders.text} as {dataset}{again}{where}")
        scratch = output.prepared / "tokens.partial"
        try:
            prepared = Prepared.make(scratch, sources, described, recipe, given, processes)
            prepared.report()
            info = self._updated_info(prepared)
            if before and not unchanged:
                drop_records(output)
            self._write_info(info)
            return prepared.move_to(output.prepared / "tokens")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _updated_info(self, prepared: Prepared) -> CorpusInfo:
        """corpus-info.json for new ids. Cutoffs that we did not choose are kept."""
        own, before, size = self._own, self._before, prepared.vocab_size
        cutoffs = prepared.cutoffs
        if own and own.vocab_size != size and not (before or self._preparing):
            raise self._other_size(own, self._own_path, size)
        inherited = prepared.recipe.vocabulary and not (before and before.recipe == prepared.recipe)
        if own and not inherited and not (before and own.cutoffs == before.cutoffs):
            same = own.vocab_size == size
            cutoffs = own.cutoffs if same else fit_cutoffs(own.cutoffs[:-1], size)
        if self._config.cutoffs is not None and (self._preparing or not own):
            cutoffs = checked_cutoffs(self._config.cutoffs, size, "--cutoffs")
        return CorpusInfo(size, cutoffs, self._dataset)

    def _write_info(self, info: CorpusInfo) -> None:
        if info != self._own:
            self._own, self._own_path = info, self._folders.output.info
            info.write(self._own_path)

    def info(self, prepared: Prepared | None) -> CorpusInfo:
        """--cutoffs beats a given corpus-info.json, which beats the corpus's own."""
        if prepared and (self._preparing or not self._own):
            self._before = prepared
            self._write_info(self._updated_info(prepared))
        info = self._given or self._own
        assert info is not None
        if prepared and info.vocab_size != prepared.vocab_size:
            path = self._folders.given_info or self._own_path
            raise self._other_size(info, path, prepared.vocab_size)
        if self._config.cutoffs is None:
            return info
        cutoffs = checked_cutoffs(self._config.cutoffs, info.vocab_size, "--cutoffs")
        return dataclasses.replace(info, cutoffs=cutoffs)

    def _other_size(self, info: CorpusInfo, path: object, size: int) -> UserError:
        return UserError(
            f"{path} has a vocabulary of {info.vocab_size}, but the text in {self._folders.text}"
            f" gives {size}. If the text was edited, run `prepare` on it; otherwise check"
            " --data_dir and --corpus_info_path."
        )
