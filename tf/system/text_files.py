"""From a file's bytes to its text: unpacked and decoded, a piece at a time."""

import codecs
import contextlib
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
from pathlib import Path
from typing import IO, Any, NamedTuple

from xopen import xopen

from .errors import UserError
from .files import file_state

MAX_RECORD_LENGTH = 2**27  # Characters in a row of a corpus.
MAX_SCORED_LENGTH = 2**22  # Characters in a text to score.

PARQUET = "a Parquet file"
ZIP = "a zip archive"
HOW_TO_CONVERT = "Convert it to plain text, CSV, JSON Lines or Parquet, with that format's suffix."

_TAR = "a tar archive"
_OTHER_ARCHIVE = "a 7z, RAR or LZ4 archive"
_SQLITE = "an SQLite database"
_IMAGE = "an image"
_PROGRAM = "a program"
# No one expects a file in one of these formats to be read as a part of a corpus.
FORMATS_WITHOUT_TEXT = (_SQLITE, _IMAGE, _PROGRAM)

_BLOCK_BYTES = 2**16
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|bz2|xz|zstd?|zip)$", re.IGNORECASE)
_COMPRESSED_START = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd")
_BINARY_FORMATS = {
    PARQUET: re.compile(rb"PAR1\x15"),
    ZIP: re.compile(rb"PK\x03\x04"),
    _TAR: re.compile(rb".{257}ustar(?:\0| {2}\0)", re.DOTALL),
    _OTHER_ARCHIVE: re.compile(rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18"),
    "a PDF file": re.compile(rb"%PDF-"),
    "an Excel, Word or RTF document": re.compile(rb"\xd0\xcf\x11\xe0|\{\\rtf1"),
    _SQLITE: re.compile(rb"SQLite format 3\0"),
    "an Arrow file": re.compile(rb"ARROW1|\xff{4}"),
    _IMAGE: re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a"),
    _PROGRAM: re.compile(rb"\x7fELF|\xcf\xfa\xed\xfe|\xca\xfe\xba\xbe|\0asm|!<arch>\n"),
}
# Control characters that only binary data has. IRC logs and manual pages use some of the others.
_BINARY_CONTROLS = "\0\x05\x06\x10\x12\x14\x15\x17\x18\x19"


class Pipe(NamedTuple):
    """Bytes that can be read only once. `head` has been read already, and `rest` follows it."""

    name: str
    head: bytes
    rest: Iterator[bytes]


class TextFile(NamedTuple):
    """A file to read. It may be compressed, a member of a zip archive, or a pipe."""

    root: Path  # The file or the folder that the user named. For a pipe, a place for a copy.
    inside: str = ""  # The path within that folder. A string takes less memory than a Path.
    member: str = ""  # The path within the zip archive.
    size: int = 0  # In bytes, if it was found in a folder or an archive.
    pipe: Pipe | None = None

    def __str__(self) -> str:
        outer = self.pipe.name if self.pipe else str(self.path)
        return f"{outer}/{self.member}" if self.member else outer

    @property
    def path(self) -> Path:
        return self.root / self.inside if self.inside else self.root

    @property
    def name(self) -> str:
        """The path within the folder or the archive that the user named, with forward slashes."""
        if self.inside and self.member:
            return f"{self.inside}/{self.member}"
        return self.inside or self.member or (self.pipe.name if self.pipe else self.root.name)

    @property
    def suffix(self) -> str:
        return stem_and_suffix(self.name)[1]

    @property
    def is_unread_pipe(self) -> bool:
        return self.pipe is not None and not self.root.exists()

    def archive(self) -> zipfile.ZipFile:
        return _open_zip(self.path, *file_state(self.path))

    def blocks(self) -> Iterator[bytes]:
        """Yields the content, decompressed."""
        if self.pipe and self.is_unread_pipe:
            yield self.pipe.head
            yield from self.pipe.rest
            return
        with self._open() as stream:
            yield from _decompressed(stream, self)

    def _open(self) -> IO[bytes]:
        if not self.member:
            # Opened by its descriptor it has no name, so that xopen goes by the content.
            return os.fdopen(os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb")
        with reporting_damage(self, ZIP):
            return self.archive().open(self.member)

    def head(self) -> bytes:
        """Returns the first block of the content, from which its format can be told."""
        return next(self.blocks(), b"")

    def make_rereadable(self) -> None:
        """Copies all that a pipe sends to `root`, from where it is read from then on."""
        if self.pipe and self.is_unread_pipe:
            with self.root.open("wb") as copy:
                copy.write(self.pipe.head)
                copy.writelines(self.pipe.rest)


def without_compression_suffix(name: str) -> str:
    return _COMPRESSED_SUFFIX.sub("", name)


def stem_and_suffix(name: str) -> tuple[str, str]:
    """Returns `("a", ".txt")` for `a.txt`, and also for `a.TXT.gz`."""
    stem, suffix = os.path.splitext(without_compression_suffix(name))  # noqa: PTH122
    return stem, suffix.lower()


@contextlib.contextmanager
def open_input(name: str) -> Iterator[TextFile]:
    """Opens a file, a named pipe, or for `-` standard input."""
    if name != "-" and Path(name).is_file():
        yield TextFile(Path(name))
        return
    with contextlib.ExitStack() as stack:
        stream = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
        label = "Standard input" if name == "-" else name
        blocks = _blocks_as_they_arrive(stream, label)
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        yield TextFile(Path(folder, "copy"), pipe=Pipe(label, next(blocks, b""), blocks))


def _decompressed(stream: Any, file: TextFile) -> Iterator[bytes]:
    with reporting_damage(file, _compression_of(file.name)):
        if stream.peek(8).startswith(_COMPRESSED_START):  # xopen is slow to open a small file.
            stream = xopen(stream, "rb", threads=0)
        yield from iter(lambda: stream.read(_BLOCK_BYTES), b"")


def _blocks_as_they_arrive(stream: Any, name: str) -> Iterator[bytes]:
    """Never waits for a block to fill, since the sender may be waiting for an answer."""
    with reporting_damage(name, _compression_of(name)):
        decompressed: Any = xopen(stream, "rb", threads=0)
        yield from iter(lambda: decompressed.read1(_BLOCK_BYTES), b"")


def _compression_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return _COMPRESSIONS.get(dot + suffix.lower(), "")


@functools.lru_cache(1)
def _open_zip(path: Path, *state: int) -> zipfile.ZipFile:
    """Keeps the last archive open, so that its list of members is read only once."""
    return zipfile.ZipFile(path)


@contextlib.contextmanager
def reporting_damage(file: object, format_name: str) -> Iterator[None]:
    """Turns whatever the library for a format raises into a message that names the file."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        what = f"{file} as {format_name}" if format_name else str(file)
        reason = str(error).strip().rstrip(".")
        raise UserError(f"Cannot read {what}: {reason}. Copy or download it again.") from None


def binary_format(head: bytes) -> str | None:
    """Returns the known binary format of a file that starts with `head`, such as "a PDF file"."""
    for format_name, start in _BINARY_FORMATS.items():
        if start.match(head):
            return format_name
    return None


def encoding_of(head: bytes, flag: str | None) -> str:
    """Returns the encoding: that of a byte-order mark, else that of --encoding, else Unicode."""
    detected = json.detect_encoding(head)
    has_byte_order_mark = detected in ("utf-8-sig", "utf-16", "utf-32")
    return codecs.lookup(flag).name if flag and not has_byte_order_mark else detected


def decode_head(head: bytes, encoding_flag: str | None) -> str:
    """Returns the start of a file as text, for telling its format. It never fails."""
    try:
        return head.decode(encoding_of(head, encoding_flag), "replace")
    except UnicodeError:
        return ""


def read_text(file: TextFile, encoding_flag: str | None = None) -> Iterator[str]:
    """Yields a file's text in pieces that are not empty. Line ends stay as they are."""
    blocks = file.blocks()
    head = next(blocks, b"")
    _require_text(file, head, encoding_flag)
    encoding = encoding_of(head, encoding_flag)
    line = 1
    try:
        for text in codecs.iterdecode(itertools.chain([head], blocks), encoding):
            if "\0" in text and not encoding_flag:
                line += text.count("\n", 0, text.index("\0"))
                raise UserError(
                    f"Line {line} of {file} has a zero byte, so the file may be damaged. Remove"
                    " it, or give --encoding=utf-8 to read it as it is."
                )
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        raise _undecodable(file, encoding, line, error) from None
    except UnicodeError as error:  # For example, UTF-16 that does not say which byte comes first.
        raise UserError(
            f"Cannot read {file} with --encoding={encoding}: {error}. Name another encoding, such"
            " as utf-16-le."
        ) from None


def read_whole_text(file: TextFile, encoding_flag: str | None = None) -> str:
    """Returns all of a file's text, for a format that cannot be parsed a piece at a time."""
    text = io.StringIO(newline="")
    for piece in read_text(file, encoding_flag):
        text.write(piece)
        if text.tell() > MAX_RECORD_LENGTH:
            raise too_long(str(file), MAX_RECORD_LENGTH)
    return text.getvalue()


def _require_text(file: TextFile, head: bytes, encoding_flag: str | None) -> None:
    """Refuses a binary file, and a file that `encoding_flag` would garble."""
    format_name = binary_format(head)
    if format_name in (ZIP, _TAR, _OTHER_ARCHIVE):
        raise UserError(
            f"{file} is {format_name}, not text. Replace it by the files that it holds."
        )
    if format_name:
        raise UserError(f"{file} is {format_name}, not text. {HOW_TO_CONVERT}")
    if encoding_flag and _would_garble_utf8(head, encoding_of(head, encoding_flag)):
        raise UserError(
            f"{file} is UTF-8, which --encoding={encoding_flag} would garble. Leave the flag out,"
            " and save any other file as UTF-8 too."
        )
    if encoding_flag == "utf-8" or not _is_binary_data(decode_head(head, encoding_flag)):
        return
    encoding = _unmarked_utf16(head)
    if encoding:
        raise UserError(
            f"{file} seems to be UTF-16 without a byte-order mark. Give --encoding={encoding}."
        )
    compression = _compression_of(file.name)
    if compression:
        raise UserError(
            f"{file} is damaged {compression}, or what it holds is not text. Copy or download it"
            " again, or leave it out."
        )
    raise UserError(f"{file} is a binary file, not text. {HOW_TO_CONVERT}")


def is_binary(head: bytes, encoding_flag: str | None) -> bool:
    """Returns whether a file that starts with `head` is no text in any encoding."""
    if binary_format(head):
        return True
    return _is_binary_data(decode_head(head, encoding_flag)) and not _unmarked_utf16(head)


def _unmarked_utf16(head: bytes) -> str | None:
    for encoding in ("utf-16-le", "utf-16-be"):
        text = head.decode(encoding, "replace")
        if "\n" in text and not _is_binary_data(text):
            return encoding
    return None


def _is_binary_data(text: str) -> bool:
    """Returns whether over 1% of decoded `text` is binary control characters or undecodable."""
    controls = sum(map(text.count, _BINARY_CONTROLS))
    return controls > 0 and controls + text.count("\ufffd") > 1 + len(text) / 100


def _would_garble_utf8(head: bytes, encoding: str) -> bool:
    if encoding.startswith("utf-8"):
        return False
    text = head.decode(errors="replace").rstrip("\ufffd")  # The head may end inside a character.
    if "\ufffd" in text:
        return False
    if encoding.startswith(("utf-16", "utf-32")):
        return "\n" in text and "\0" not in text
    return not text.isascii()


def _undecodable(file: TextFile, encoding: str, line: int, error: UnicodeDecodeError) -> UserError:
    """Returns the error for a bad byte in a block that starts on `line`."""
    *lines_before, start_of_line = (
        error.object[: error.start].decode(encoding, "replace").split("\n")
    )
    return UserError(
        f"{file} is not {encoding.upper().removesuffix('-SIG')} text: line"
        f" {line + len(lines_before)} has the byte 0x{error.object[error.start]:02x}, after"
        f" {start_of_line[-20:]!r}. Name its encoding with --encoding, such as --encoding=cp1252,"
        " latin-1 or gb18030."
    )


def newline_of(start: str) -> str:
    """Returns the character that ends the lines of a text that starts so.

    That is LF, also for CRLF. A CR ends lines only in a text that has no LF, as old Macs wrote it.
    """
    return "\r" if "\n" not in start and "\r" in start[:-1] else "\n"


def batches_of_lines(pieces: Iterable[str], source: str, limit: int) -> Iterator[list[str]]:
    """Yields the lines that each piece completes, with their line ends.

    It never waits for a further piece, so a line from a pipe is passed on at once. A line may have
    `limit` characters. `source` names the text in messages.
    """
    newline = ""
    unfinished = io.StringIO(newline="")
    line_count = 0
    for piece in pieces:
        if not newline and ("\n" in piece or "\r" in piece[:-1]):
            newline = newline_of(piece)
        first, *others = piece.split(newline or "\n")
        if unfinished.tell() + len(first.rstrip("\r")) > limit:
            raise too_long(f"Line {line_count + 1} of {source}", limit)
        unfinished.write(first)
        if others:
            lines = [unfinished.getvalue(), *others[:-1]]
            unfinished = io.StringIO(newline="")
            unfinished.write(others[-1])
            line_count += len(lines)
            yield [line + newline for line in lines]
    if unfinished.tell():
        yield [unfinished.getvalue()]


def read_lines(file: TextFile, encoding_flag: str | None = None, *, limit: int) -> Iterator[str]:
    """Yields a file's lines with their line ends. A line may have `limit` characters."""
    batches = batches_of_lines(read_text(file, encoding_flag), str(file), limit)
    return itertools.chain.from_iterable(batches)


def too_long(place: str, limit: int) -> UserError:
    return UserError(f"{place} has more than {limit:,} characters. Split it into shorter parts.")
