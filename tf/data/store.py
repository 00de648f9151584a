"""What has been made of a corpus. It is a cache, whose folders of ids are never edited.

corpus-info.json, tfrecords/   NVIDIA's files, which only `prepare` writes
txl-prepared/default.json      which ids those files describe
txl-prepared/tokens-KEY/       a vocabulary and ids. KEY is a hash of the settings, the text and
                               the formats that it is read in
txl-prepared/records-KEY/      the records of those ids, while corpus-info.json describes others
"""

import contextlib
import dataclasses
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from ..compat.corpus_formats import DEFAULT_IDS_FORMAT, released_default_ids
from ..config.corpus_options import DataPaths
from ..system.console import log
from ..system.errors import UserError
from ..system.files import digest, write_json
from .corpus_files import CorpusFiles, TextDigests
from .corpus_info import CORPUS_INFO, CorpusInfo, fit_cutoffs
from .corpus_paths import PREPARED, absolute, locate
from .id_settings import IdSettings
from .prepared_ids import MANIFEST, PreparedIds, Tokenized, write_manifest

_DEFAULT_IDS = "default.json"


@dataclasses.dataclass(frozen=True)
class DefaultIds:
    """The ids that corpus-info.json describes, and how `prepare` came to make them."""

    ids: PreparedIds
    lends_flags: bool = True  # Their settings stand in for the flags that a command leaves out.
    chose_tokens: bool = True  # The user named the tokens, so auto keeps them.
    assumed_dataset: bool = False  # Nothing named the data set: `prepare` took NVIDIA's default.


class Store:
    """A corpus's stored files, as they were at one moment."""

    def __init__(self, paths: DataPaths) -> None:
        self.text_path, self.folders = locate(paths)
        self.output = self.folders[0]  # New files go here.
        roots = [folders.root for folders in self.folders]
        self.all_ids = [
            PreparedIds(manifest.parent)
            for root in roots
            for manifest in sorted(root.glob(f"{PREPARED}/tokens*/{MANIFEST}"))
            if not manifest.parent.suffix  # One with a suffix was left unfinished.
        ]
        self.default = self._read_default(roots)
        if self.default:  # Where several fit, these are found first.
            self.all_ids.sort(key=lambda ids: ids is not self.default_ids)

        # The corpus's own corpus-info.json, and another that --corpus_info_path names.
        own_paths = (root / CORPUS_INFO for root in roots)
        self.own_info_path = next(filter(Path.exists, own_paths), None)
        self.own_info = CorpusInfo.read(self.own_info_path) if self.own_info_path else None
        self.given_info_path = _other_info_path(paths.corpus_info_path, roots[-1] / CORPUS_INFO)
        self.given_info = CorpusInfo.read(self.given_info_path) if self.given_info_path else None

    def _read_default(self, roots: list[Path]) -> DefaultIds | None:
        note = next(filter(None, (_default_note(root / PREPARED) for root in roots)), None)
        for ids in self.all_ids:
            if note and ids.folder.name == note["ids"]:
                lends_flags = bool(note.get("remembered", True))
                chose_tokens = lends_flags and bool(note.get("chose_tokens", True))
                return DefaultIds(ids, lends_flags, chose_tokens, bool(note.get("assumed_dataset")))
        return None

    @property
    def default_ids(self) -> PreparedIds | None:
        return self.default.ids if self.default else None

    @property
    def dataset(self) -> str | None:
        """The data set that the corpus has been prepared as."""
        info = self.own_info or self.given_info
        if info:
            return info.dataset
        return self.default.ids.settings.dataset if self.default else None

    @property
    def is_read_only(self) -> bool:
        return len(self.folders) > 1

    def set_default(self, default: DefaultIds, info: CorpusInfo) -> None:
        if info != self.own_info:
            write_json(self.output.root / CORPUS_INFO, info._asdict())
        note = {
            "version": DEFAULT_IDS_FORMAT.version,
            "ids": default.ids.folder.name,
            "chose_tokens": default.chose_tokens,
            "assumed_dataset": default.assumed_dataset,
        }
        write_json(self.output.root / PREPARED / _DEFAULT_IDS, note)

    def has_nvidia_info_for(self, ids: PreparedIds | None) -> bool:
        """Returns whether NVIDIA's release wrote corpus-info.json, and meant these ids by it."""
        if self.default or not (self.own_info and ids) or ids.settings.vocabulary:
            return False
        return self.own_info.dataset == ids.settings.dataset != "custom"

    def info_of(self, ids: PreparedIds) -> CorpusInfo:
        """Describes `ids`. Cutoffs that someone else put in corpus-info.json stay, if they fit."""
        cutoffs = ids.cutoffs
        if self.own_info and (self._has_edited_cutoffs_for(ids) or self.has_nvidia_info_for(ids)):
            cutoffs = self.own_info.cutoffs
            if self.own_info.vocab_size != ids.vocab_size:
                cutoffs = fit_cutoffs(cutoffs[:-1], ids.vocab_size)
        return CorpusInfo(ids.vocab_size, cutoffs, ids.settings.dataset or "custom")

    def _has_edited_cutoffs_for(self, ids: PreparedIds) -> bool:
        default = self.default_ids
        if not (default and self.own_info) or self.own_info.cutoffs == default.cutoffs:
            return False
        return dataclasses.replace(default.settings, held_out=ids.settings.held_out) == ids.settings

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Is held while anything is made, so that many ranks make it once. It is reentrant."""
        lock = filelock.FileLock(self.output.root / PREPARED / "lock", is_singleton=True)
        try:
            held = lock.acquire(timeout=5)
        except filelock.Timeout:
            log.info(f"Waiting for another process that is preparing {self.text_path}")
            held = lock.acquire()
        with held:
            yield

    def digests(self, files: CorpusFiles) -> TextDigests:
        """Returns the digests of `files`, which are read only if no manifest has their stamp."""
        stamp = files.stamp()
        known = (ids.text for ids in self.all_ids if ids.text.stamp == stamp)
        digests = next(known, None) or files.digests(stamp)
        return digests._replace(formats=files.formats())

    def find(self, settings: IdSettings, text: TextDigests | None) -> PreparedIds | None:
        """Returns the intact ids that have these settings, and this `text` unless that is None."""
        for ids in self.all_ids:
            is_of_the_text = text is None or _content(ids.text) == _content(text)
            if ids.settings == settings and is_of_the_text and ids.is_intact:
                return ids
        return None

    def add(
        self, settings: IdSettings, text: TextDigests, write: Callable[[Path], Tokenized]
    ) -> PreparedIds:
        """Stores the ids that `write` puts into a folder: completely, or not at all."""
        key = _key(settings, text)
        target = self.output.root / PREPARED / f"tokens-{key[:12]}"
        draft = target.with_name(".draft")
        with self.lock():
            is_known = any(ids.folder == target for ids in self.all_ids)
            if (target / MANIFEST).exists() and not is_known:
                return PreparedIds(target)  # Another process has made them meanwhile.
            self._announce(settings, target)
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                write_manifest(draft, key, settings, text, write(draft))
                shutil.rmtree(target, ignore_errors=True)  # It may hold damaged ids.
                draft.rename(target)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            ids = PreparedIds(target)
            ids.open_all()
            return ids

    def add_temporarily(
        self, settings: IdSettings, text: TextDigests, write: Callable[[Path], Tokenized]
    ) -> PreparedIds:
        """Makes ids for a command that only reads. They live on only as open files."""
        log.info(f"Reading {self._description(settings)}")
        folder = Path(tempfile.mkdtemp())
        # Windows cannot delete an open file. There this does it at exit, after the files' own
        # finalizers have closed them, since those are younger.
        weakref.finalize(Store, shutil.rmtree, folder, ignore_errors=True)
        try:
            write_manifest(folder, _key(settings, text), settings, text, write(folder))
            ids = PreparedIds(folder)
            ids.open_all()
            return ids
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _description(self, settings: IdSettings) -> str:
        if settings.is_custom:
            return str(self.text_path)
        return f"{self.text_path} as the data set {settings.dataset}"

    def _announce(self, settings: IdSettings, target: Path) -> None:
        message = f"Preparing {self._description(settings)}"
        if any(ids.settings == settings and ids.folder != target for ids in self.all_ids):
            message += " again, because its text has changed"
        if self.is_read_only:
            message += f" (it is read-only, so into {self.output.root})"
        log.info(message)


def _content(text: TextDigests) -> tuple[dict[str, str], str]:
    """Returns what must be equal for two sets of files to give the same documents."""
    return text.parts, text.formats


def _key(settings: IdSettings, text: TextDigests) -> str:
    return digest([vars(settings), *_content(text)])


def _default_note(prepared_folder: Path) -> dict[str, Any] | None:
    path = prepared_folder / _DEFAULT_IDS
    if path.exists():
        return DEFAULT_IDS_FORMAT.read(path, {"ids": str}, fix="Delete it, and run `prepare`.")
    return released_default_ids(prepared_folder)


def _other_info_path(flag: str, own_path: Path) -> Path | None:
    """Returns the file that --corpus_info_path names, unless that is the corpus's own."""
    if not flag or absolute(flag).resolve() == own_path.resolve():
        return None
    if not absolute(flag).is_file():
        raise UserError(
            f"--corpus_info_path names {absolute(flag)}, which is not a file. Check the path."
        )
    return absolute(flag)
