"""The files in a folder or a zip archive."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path

from ..system.errors import UserError
from ..system.text_files import UNPACK_IT, TextFile, naming_damage

_OURS = re.compile(r"corpus-info\.json|tfrecords|txl-prepared|.*\.prepared|cache\.pkl")
_HIDDEN = re.compile(r"(^|/)(\.\.?[^./]|~\$|__\w+(/|$))")
_MODEL_FILES = {  # With what they hold near their start.
    "model.json": b'"format_version"',
    "vocabulary.json": b'"fingerprint"',
    "checkpoint": b"model_checkpoint_path:",
}


def walk(top: Path) -> Iterator[tuple[TextFile, str]]:
    """Each entry that we did not make, with the reason if it is to be left out unopened.

    Follows links to folders, but enters no folder twice, and none that holds the top.
    """
    seen, waiting = {*top.resolve().parents}, collections.deque([""])
    while waiting:
        folder = top / (prefix := waiting.popleft())
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        if prefix and any(sign in _start(folder / name) for name, sign in _MODEL_FILES.items()):
            yield TextFile(top, prefix), "a model's folder"
            continue
        for name in sorted(p.name for p in folder.iterdir() if not _OURS.fullmatch(p.name)):
            is_file = (path := folder / name).is_file()
            file = TextFile(top, prefix + name, size=path.stat().st_size if is_file else 0)
            if _HIDDEN.match(name):
                yield file, f"a hidden {'folder' if path.is_dir() else 'file'}"
            elif is_file:
                is_zip = name.lower().endswith(".zip")
                yield from ((found, "") for found in (members(file) if is_zip else [file]))
            elif path.is_dir():  # Links come last, so that a folder is known by its own name.
                (waiting.append if path.is_symlink() else waiting.appendleft)(f"{file.name}/")
            else:
                yield file, "a broken link, a pipe or a device"


def members(file: TextFile) -> list[TextFile]:
    """The files in a zip archive that are not hidden; of any other file, itself."""
    if file.path.suffix.lower() != ".zip" and not file.head().startswith(b"PK\x03\x04"):
        return [file]
    with naming_damage(file, "a zip archive"):
        entries = (file := file.stored()).archive().infolist()
    sizes = {entry.filename: entry.file_size for entry in entries if not entry.is_dir()}
    if sizes.keys() & {"[Content_Types].xml", "mimetype"}:
        raise UserError(f"{file} is an Excel, Word, OpenDocument or EPUB file. {UNPACK_IT}")
    if any(entry.flag_bits & 1 for entry in entries):
        raise UserError(f"{file} is a zip archive with a password. Unpack it first.")
    names = sorted((name for name in sizes if not _HIDDEN.search(name)), key=Path)
    return [file._replace(member=name, size=sizes[name]) for name in names]


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(1024)
