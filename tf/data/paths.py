"""Where a corpus's files are, and where new ones may be written."""

import contextlib
import dataclasses
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from ..config.data import DataPaths
from ..console import log
from ..errors import UserError
from ..files import is_writable, user_cache
from .corpus_info import INFO_NAME

_OURS = "txl-prepared"


@dataclasses.dataclass(frozen=True)
class Place:
    """The folders that hold what is made from the text."""

    root: Path
    records: Path
    record_infos: Path
    indexes: Path

    @classmethod
    def at(cls, root: Path, records: Path, record_infos: Path) -> "Place":
        return cls(root, records, record_infos, root / _OURS / "indexes")

    @property
    def info(self) -> Path:
        return self.root / INFO_NAME

    @property
    def prepared(self) -> Path:
        """Our own files, which the original neither writes nor reads."""
        return self.root / _OURS

    def aside(self, tokens: str) -> "Place":
        """For the records of that folder of ids, while corpus-info.json describes others."""
        folder = self.prepared / tokens.replace("tokens", "records")
        return Place(self.root, folder, folder, folder / "indexes")


@dataclasses.dataclass(frozen=True)
class CorpusFolders:
    """`output` is `home`, unless that is read-only. `given_info` is never written."""

    text: Path
    home: Place
    output: Place
    given_info: Path | None

    @classmethod
    def locate(cls, paths: DataPaths) -> "CorpusFolders":
        if not paths.data_dir:
            raise UserError("--data_dir is needed: a corpus folder, or a text file.")
        given = _absolute(paths.data_dir)
        if given.is_file():
            text, root = given, given.with_name(f"{given.name}.prepared")
            records = root / "tfrecords"
        elif given.name == "tfrecords" or any(given.glob("*.bsz-*.tlen-*.tfrecords")):
            root, records = given if (given / INFO_NAME).exists() else given.parent, given
            text = _text_of(root)
        else:
            text, root, records = _text_of(given), given, given / "tfrecords"
        if given.exists() and not (given.is_file() or given.is_dir()):
            raise UserError(f"{given} is a pipe or a device. Save the text in a file first.")
        if not text.exists():
            raise UserError(
                f"{text} does not exist. Check --data_dir; `bash getdata.sh` downloads the"
                " standard data sets."
            )
        infos = _absolute(paths.record_info_dir) if paths.record_info_dir else records
        home = output = Place.at(root, records, infos)
        if not all(map(is_writable, (root, records, infos, home.prepared))):
            cache = _cache_folder(records)
            output = Place.at(cache, cache / "tfrecords", cache / "tfrecords")

        info = _absolute(paths.corpus_info_path) if paths.corpus_info_path else home.info
        if info.resolve() == home.info.resolve():
            return cls(text, home, output, None)
        if not info.is_file():
            raise UserError(f"--corpus_info_path names {info}, which is not a file.")
        return cls(text, home, output, info)

    @property
    def places(self) -> list[Place]:
        """Where to look for a file that was made before, the latest first."""
        return [self.home] if self.output == self.home else [self.output, self.home]

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Held while anything is made, so that many ranks make it once."""
        root, folder = self.output.root, self.output.prepared
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / "lock", is_singleton=True)  # It may be taken again.
        try:
            lock.acquire(timeout=5)
        except filelock.Timeout:
            log.info(f"Waiting for another process that is preparing {self.text}")
            lock.acquire()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # If nothing was made, nothing stays.
                if [path.name for path in folder.iterdir()] == ["lock"]:
                    (folder / "lock").unlink()
                    folder.rmdir()
                    if root != self.text:
                        root.rmdir()
            lock.release()


def _absolute(path: str) -> Path:
    # Links stay as they are: the folder above a linked `tfrecords` is the one the user sees.
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _text_of(root: Path) -> Path:
    """`book.txt` for `book.txt.prepared`, and otherwise the folder itself."""
    single = root.with_suffix("") if root.suffix == ".prepared" else root
    return single if single.is_file() else root


def _cache_folder(records: Path) -> Path:
    base = user_cache()
    if not is_writable(base):
        base = Path(tempfile.gettempdir()) / f"transformer-xl-{os.getuid()}"
    key = hashlib.sha256(os.fsencode(records.resolve())).hexdigest()[:16]
    return base / f"{records.parent.name}-{key}"
