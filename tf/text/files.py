"""From a file's bytes to its text: unpacked and decoded, a piece at a time."""

import codecs
import contextlib
import dataclasses
import functools
import io
import itertools
import json
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

from xopen import xopen

from ..errors import UserError
from ..files import file_state

MAX_RECORD_LENGTH = 2**27  # Characters in a row of a corpus.
MAX_SCORED_LENGTH = 2**22  # Characters in a text to score.
_ZIP_START, PARQUET_START = b"PK\x03\x04", b"PAR1\x15"

_BLOCK_BYTES = 2**16
_COMPRESSION = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_OTHER_FORMATS = {  # By their first bytes.
    rb"PK\x03\x04": "a zip archive",
    rb".{257}ustar(?:\0| {2}\0)": "a tar archive",
    rb"7z\xbc\xaf": "a 7z archive",
    rb"Rar!\x1a": "a RAR archive",
    rb"\x04\x22\x4d\x18": "an LZ4 archive",
    rb"%PDF-": "a PDF file",
    rb"\{\\rtf1": "an RTF document",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word document",
    rb"SQLite format 3\0": "an SQLite database",
    rb"ARROW1|\xff{4}": "an Arrow file",
    rb"PAR1\x15": "a Parquet file",
    rb"\x89PNG|\xff\xd8\xff": "an image",
}
_FIX = "Unpack it, or save it as plain text, CSV, JSON Lines or Parquet, with that suffix."


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A file, or a `member` of a zip archive. `label` names what came through a pipe."""

    path: Path
    member: str = ""
    label: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, [self.label or str(self.path), self.member]))

    @property
    def suffix(self) -> str:
        """`.txt` for `a.txt` and for `a.TXT.gz`."""
        name = PurePath(str(self).lower())
        return (name.with_suffix("") if name.suffix in _COMPRESSION else name).suffix

    @property
    def size(self) -> int:
        if self.member:
            return _archive(self).getinfo(self.member).file_size
        return self.path.stat().st_size

    def blocks(self) -> Iterator[bytes]:
        if self.member:
            with naming_damage(str(self), "a zip archive"):
                file: Any = _archive(self).open(self.member)
        else:  # Without its name, so that xopen goes by the content.
            file = os.fdopen(os.open(self.path, os.O_RDONLY), "rb")
        with file:
            yield from _unpack(file, str(self))

    def head(self) -> bytes:
        return next(self.blocks(), b"")

    def stored(self) -> "TextFile":
        """The same content, in a form that can be read more than once."""
        return self

    def seekable(self) -> Any:
        """Its unpacked bytes, for a format that is read from its end."""
        if not self.member and not self.label and _starts_with(self.path, self.head()[:8]):
            return str(self.path)
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        copy.writelines(self.blocks())
        return copy


@dataclasses.dataclass(frozen=True)
class Pipe(TextFile):
    """Can be read once. Its head is only what came first, as the sender may await an answer."""

    first: bytes = b""
    rest: Iterable[bytes] = ()

    def blocks(self) -> Iterator[bytes]:
        return itertools.chain([self.first], self.rest)

    def stored(self) -> TextFile:
        with self.path.open("wb") as copy:
            copy.writelines(self.blocks())
        return TextFile(self.path, label=self.label)


@contextlib.contextmanager
def opened(name: str) -> Iterator[TextFile]:
    """A file, the only one in an archive, a pipe, or for `-` standard input."""
    path = Path(name).expanduser()
    with contextlib.ExitStack() as stack:
        file = TextFile(path)
        if name == "-" or not path.is_file():
            pipe = sys.stdin.buffer if name == "-" else stack.enter_context(path.open("rb"))
            name = "Standard input" if name == "-" else name
            blocks = _unpack(pipe, name, wait=False)
            copy = Path(stack.enter_context(tempfile.NamedTemporaryFile()).name)
            file = Pipe(copy, "", name, next(blocks, b""), blocks)
        inside = members(file.stored() if file.head().startswith(_ZIP_START) else file)
        if len(inside) != 1:
            raise UserError(f"{file} holds {len(inside)} files. Unpack it, and name one of them.")
        yield inside[0]


def _starts_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start


def _unpack(file: Any, name: str, *, wait: bool = True) -> Iterator[bytes]:
    """Whole blocks, or without `wait` what a pipe has sent so far."""
    with naming_damage(name, _COMPRESSION.get(PurePath(name).suffix.lower(), "")):
        unpacked: Any = xopen(file, "rb", threads=0)
        read = unpacked.read if wait else unpacked.read1
        yield from iter(lambda: read(_BLOCK_BYTES), b"")


@contextlib.contextmanager
def naming_damage(name: str, form: str) -> Iterator[None]:
    """Names the file in whatever a library for its format raises: each has errors of its own."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().rstrip(".")
        raise UserError(
            f"Cannot read {name}{form and f' as {form}'}: {reason}. Copy or download it again."
        ) from None


def _archive(file: TextFile) -> zipfile.ZipFile:
    return _open_archive(file.path, os.getpid(), *file_state(file.path))


@functools.lru_cache(1)  # Its list of members is read once. Forks must not share its position.
def _open_archive(path: Path, *identity: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def members(file: TextFile) -> list[TextFile]:
    """The files in a zip archive that are not hidden; of any other file, itself."""
    if file.path.suffix.lower() != ".zip" and not _starts_with(file.path, _ZIP_START):
        return [file]
    with naming_damage(str(file), "a zip archive"):
        entries = _archive(file).infolist()
    names = sorted({entry.filename for entry in entries if not entry.is_dir()}, key=PurePath)
    if {"[Content_Types].xml", "mimetype"} & set(names):
        raise UserError(f"{file} is an Excel, Word, OpenDocument or EPUB file. {_FIX}")
    if any(entry.flag_bits & 1 for entry in entries):
        raise UserError(f"{file} is a zip archive with a password. Unpack it first.")
    hidden = re.compile(r"(^|/)(\.[^./]|__MACOSX/)")
    return [dataclasses.replace(file, member=name) for name in names if not hidden.search(name)]


def encoding_of(head: bytes, given: str | None) -> str:
    """A byte-order mark beats the flag."""
    found = json.detect_encoding(head)
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else given or found


def start_of_text(head: bytes, given: str | None) -> str:
    try:
        return head.decode(encoding_of(head, given), "replace")
    except UnicodeError as error:  # A few codecs cannot replace.
        raise UserError(f"Cannot read text with --encoding={given}: {error}.") from None


def why_not_text(file: TextFile, encoding: str | None = None) -> str | None:
    """What the file is, going by its first block, if it is neither text nor Parquet."""
    head = file.head()
    return None if head.startswith(PARQUET_START) else _other_format(head, encoding)


def _other_format(head: bytes, given: str | None) -> str | None:
    for start, form in _OTHER_FORMATS.items():
        if re.match(start, head, re.DOTALL):
            return form
    # Any bytes decode as Latin-1, so control characters have to tell.
    text = start_of_text(head, given)
    controls, few = len(re.findall("[\0-\x08]", text)), len(text) // 100
    garbled = text.count("\ufffd", 0, -1) > few and bool(re.search(b"[\0-\x08]", head))
    return "a binary file" if given != "utf-8" and (controls > few + 1 or garbled) else None


def pieces(file: TextFile, given: str | None = None) -> Iterator[str]:
    """The text in pieces that are not empty, with its own line ends. `given` is --encoding."""
    name, blocks = str(file), file.blocks()
    head = next(blocks, b"")
    encoding, line = encoding_of(head, given), 1
    try:
        if form := _other_format(head, given):
            if packing := _COMPRESSION.get(PurePath(name).suffix.lower()):
                form += f" or damaged {packing}" * (form == "a binary file")
            raise UserError(f"{name} is {form}, not text. {_FIX}")
        if not encoding.startswith("utf") and _is_utf8_beyond_ascii(head):
            raise UserError(
                f"{name} is UTF-8, which --encoding={given} would garble. Leave the flag out, and"
                " save any other files as UTF-8 too."
            )
        for text in codecs.iterdecode(itertools.chain([head], blocks), encoding):
            if "\0" in text and not given:
                line += text.count("\n", 0, text.index("\0"))
                raise UserError(
                    f"Line {line} of {name} has a zero byte, so the file may be damaged. Remove"
                    " it, or give --encoding=utf-8 to read it as it is."
                )
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace").split("\n")
        raise UserError(
            f"{name} is not {encoding.upper().removesuffix('-SIG')} text: line"
            f" {line + len(before) - 1} has the byte 0x{error.object[error.start]:02x}, after"
            f" {before[-1][-20:]!r}. Name its encoding with --encoding, such as --encoding=cp1252,"
            " latin-1 or gb18030."
        ) from None
    except UnicodeError as error:
        raise UserError(f"Cannot read {name} with --encoding={encoding}: {error}.") from None


def _is_utf8_beyond_ascii(head: bytes) -> bool:
    try:
        return not codecs.utf_8_decode(head)[0].isascii()
    except UnicodeDecodeError:
        return False


def unify_line_ends(pieces: Iterable[str]) -> Iterator[str]:
    """CRLF and CR become LF."""
    decoder = io.IncrementalNewlineDecoder(None, translate=True)
    yield from map(decoder.decode, pieces)
    yield decoder.decode("", final=True)


def lines(
    file: TextFile, encoding: str | None = None, limit: int = MAX_RECORD_LENGTH
) -> Iterator[str]:
    return itertools.chain.from_iterable(split_lines(pieces(file, encoding), str(file), limit))


def split_lines(pieces: Iterable[str], name: str, limit: int) -> Iterator[list[str]]:
    """Lines with their ends (LF, CRLF or CR), as many at a time as each piece completes."""
    whole_ends = io.IncrementalNewlineDecoder(None, translate=False)  # Never parts CR from LF.
    begun, count = io.StringIO(newline=""), 0
    for piece in itertools.chain(pieces, [None]):
        text = whole_ends.decode(piece or "", final=piece is None)
        found = io.StringIO(text, newline="").readlines()
        if found and begun.tell() + len(found[0].rstrip("\r\n")) > limit:
            raise too_long(f"Line {count + 1} of {name}", limit)
        rest = "" if text.endswith(("\n", "\r")) or not found else found.pop()
        if found:
            found[0], begun = begun.getvalue() + found[0], io.StringIO(newline="")
            count += len(found)
            yield found
        begun.write(rest)
    if begun.tell():
        yield [begun.getvalue()]


def too_long(place: str, limit: int) -> UserError:
    return UserError(f"{place} has more than {limit:,} characters. Cut it into shorter ones.")
