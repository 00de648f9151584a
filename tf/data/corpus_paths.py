"""From --data_dir to the paths of a corpus's text, and of what is made from it."""

import glob
import hashlib
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil

from ..config.corpus_options import DataPaths
from ..system.errors import UserError
from ..system.files import is_writable, user_cache
from .corpus_info import CORPUS_INFO

PREPARED = "txl-prepared"

_RECORDS = "tfrecords"
_BESIDE_A_FILE = ".prepared"  # book.txt is prepared in book.txt.prepared/.


class RecordFolders(NamedTuple):
    """Where one set of records lies."""

    root: Path  # It has corpus-info.json and txl-prepared/.
    records: Path
    infos: Path  # NVIDIA's record_info-*.json.
    indexes: Path  # Our indexes of the records.

    @classmethod
    def under(cls, root: Path) -> "RecordFolders":
        return cls(root, root / _RECORDS, root / _RECORDS, root / PREPARED / "indexes")

    def record_info(self, name: str) -> Path:
        return self.infos / f"record_info-{name}.json"

    def index_path(self, name: str) -> Path:
        return self.indexes / f"{name}.json"

    def record_names(self) -> list[str]:
        return [path.stem.partition("-")[2] for path in self.infos.glob("record_info-*.json")]

    def record_files(self, name: str) -> list[Path]:
        split, _, shape = name.partition(".")
        return sorted(self.records.glob(f"{split}*.{shape}.tfrecords"))

    def aside(self, ids_folder: Path) -> "RecordFolders":
        """Returns the place for records of ids that corpus-info.json does not describe."""
        folder = self.root / PREPARED / ids_folder.name.replace("tokens", "records")
        return RecordFolders(self.root, folder, folder, folder / "indexes")


def locate(paths: DataPaths) -> tuple[Path, list[RecordFolders]]:
    """Returns the path of the text, and the folders to look in. New files go to the first.

    A read-only corpus has two: one in the user's cache, and then its own.
    """
    if not paths.data_dir:
        raise UserError("--data_dir is needed: a corpus folder, or a text file.")
    own = _own_folders(absolute(paths.data_dir))
    if paths.record_info_dir:
        own = own._replace(infos=absolute(paths.record_info_dir))

    text = own.root
    if text.suffix == _BESIDE_A_FILE and text.with_suffix("").is_file():
        text = text.with_suffix("")
    if not text.exists():
        raise UserError(
            f"{text} does not exist. Check --data_dir; `bash getdata.sh` downloads the standard"
            " data sets."
        )
    if all(map(is_writable, (own.root, own.records, own.infos, own.root / PREPARED))):
        return text, [own]
    return text, [RecordFolders.under(_cache_folder_for(own.records)), own]


def is_records_folder(path: Path) -> bool:
    """Returns whether --data_dir names a folder of records, as NVIDIA's commands do."""
    # Path.glob takes more memory for a folder of many files.
    records = glob.iglob("*.bsz-*.tlen-*.tfrecords", root_dir=path)  # noqa: PTH207
    return path.name == _RECORDS or any(records)


def absolute(path: str) -> Path:
    """Leaves links as they are: the folder above a linked `tfrecords` is the one the user sees."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _own_folders(data_dir: Path) -> RecordFolders:
    if data_dir.is_file():
        return RecordFolders.under(data_dir.with_name(data_dir.name + _BESIDE_A_FILE))
    if data_dir.exists() and not data_dir.is_dir():
        raise UserError(f"{data_dir} is a pipe or a device. Save the text in a file first.")
    if not is_records_folder(data_dir):
        return RecordFolders.under(data_dir)
    root = data_dir if (data_dir / CORPUS_INFO).exists() else data_dir.parent
    return RecordFolders.under(root)._replace(records=data_dir, infos=data_dir)


def _cache_folder_for(records: Path) -> Path:
    cache = user_cache()
    if not is_writable(cache):
        user = _short_hash(psutil.Process().username().encode())
        cache = Path(tempfile.gettempdir(), f"transformer-xl-{user}")
    return cache / f"{records.parent.name}-{_short_hash(bytes(records.resolve()))}"


def _short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
