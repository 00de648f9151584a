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
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from xopen import xopen

from .errors import UserError
from .files import file_state

MAX_RECORD_LENGTH = 2**27  # Characters in a row of a corpus.
MAX_SCORED_LENGTH = 2**22  # Characters in a text to score.
PARQUET = "a Parquet file"
UNPACK_IT = "Unpack it, or save it as plain text, CSV, JSON Lines or Parquet, with that suffix."

_BLOCK_BYTES = 2**16
_COMPRESSION = {".gz": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_PACKED = re.compile(r"(?i)\.(gz|bz2|xz|zstd?|zip)$")
_FORMATS = {  # By their first bytes.
    rb"PAR1\x15": PARQUET,
    rb"PK\x03\x04": "a zip archive",
    rb".{257}ustar(?:\0| {2}\0)": "a tar archive",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "a 7z, RAR or LZ4 archive",
    rb"%PDF-": "a PDF file",
    rb"\xd0\xcf\x11\xe0|\{\\rtf1": "an Excel, Word or RTF document",
    rb"SQLite format 3\0": "an SQLite database",
    rb"ARROW1|\xff{4}": "an Arrow file",
    rb"\x89PNG|\xff\xd8\xff": "an image",
}


class TextFile(NamedTuple):
    """`root` or a file `inside` it, a `member` of that zip archive, or a `pipe` with a `label`."""

    root: Path
    inside: str = ""  # Not one Path, which would take much memory in a large folder.
    member: str = ""
    size: int = 0
    label: str = ""
    pipe: tuple[bytes, Iterator[bytes]] | None = None  # What came first, and the rest.

    def __str__(self) -> str:
        return "/".join(filter(None, [self.label or str(self.path), self.member]))

    @property
    def path(self) -> Path:
        return self.root / self.inside if self.inside else self.root

    @property
    def name(self) -> str:
        """Within the folder or the archive that the user named."""
        within = f"{self.inside}/{self.member}" if self.inside and self.member else self.inside
        return within or self.member or self.label or self.root.name

    @property
    def suffix(self) -> str:
        return stem_and_suffix(self.name)[1]

    def archive(self) -> zipfile.ZipFile:
        return _open_zip(self.path, os.getpid(), *file_state(self.path))

    def blocks(self) -> Iterator[bytes]:
        if self.pipe:
            yield from itertools.chain([self.pipe[0]], self.pipe[1])
            return
        with naming_damage(self, "a zip archive"):
            member = self.member and self.archive().open(self.member)
        # Opened without its name, so that xopen goes by the content.
        with member or os.fdopen(os.open(self.path, os.O_RDONLY), "rb") as file:
            yield from _unpacked(file, str(self), "read")

    def head(self) -> bytes:
        return next(self.blocks(), b"")

    def stored(self) -> "TextFile":
        """The same content, in a form that can be read more than once."""
        if self.pipe:
            with self.path.open("wb") as copy:
                copy.writelines(self.blocks())
        return self._replace(pipe=None)


def unpacked_name(name: str) -> str:
    return _PACKED.sub("", name)


def stem_and_suffix(name: str) -> tuple[str, str]:
    """The suffix is `.txt` for `a.txt` and for `a.TXT.gz`."""
    stem, suffix = os.path.splitext(unpacked_name(name))  # noqa: PTH122
    return stem, suffix.lower()


def _unpacked(file: Any, name: str, read: str) -> Iterator[bytes]:
    with naming_damage(name, _COMPRESSION.get(PurePath(name).suffix.lower(), "")):
        read_block = getattr(xopen(file, "rb", threads=0), read)
        yield from iter(lambda: read_block(_BLOCK_BYTES), b"")


@contextlib.contextmanager
def opened(name: str) -> Iterator[TextFile]:
    """A file, a pipe, or for `-` standard input."""
    if name != "-" and Path(name).is_file():
        yield TextFile(Path(name))
        return
    source = contextlib.nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb")  # noqa: SIM115
    with source as pipe, tempfile.NamedTemporaryFile() as spare:
        label = "Standard input" if name == "-" else name
        blocks = _unpacked(pipe, label, "read1")  # What has come: the sender may await an answer.
        yield TextFile(Path(spare.name), label=label, pipe=(next(blocks, b""), blocks))


@contextlib.contextmanager
def naming_damage(file: object, form: str) -> Iterator[None]:
    """Names the file in whatever a library for its format raises: each has errors of its own."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        what, reason = f"{file}{form and f' as {form}'}", str(error).strip().rstrip(".")
        raise UserError(f"Cannot read {what}: {reason}. Copy or download it again.") from None


@functools.lru_cache(1)  # Its list of members is read once. Forks must not share its position.
def _open_zip(path: Path, *identity: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def encoding_of(head: bytes, given: str | None) -> str:
    """A byte-order mark beats the flag."""
    found = json.detect_encoding(head)
    is_marked = found in ("utf-8-sig", "utf-16", "utf-32")
    return codecs.lookup(given).name if given and not is_marked else found


def binary_format(head: bytes, given: str | None) -> str | None:
    """What a file that starts so is, if it is not text. `given` is --encoding."""
    for start, form in _FORMATS.items():
        if re.match(start, head, re.DOTALL):
            return form
    if given == "utf-8" or not re.search(b"[\0-\x08]", head):
        return None
    text = head.decode(encoding_of(head, given), "replace")
    odd = len(re.findall("[\0-\x08\ufffd]", text))
    return "a binary file" if odd > 1 + len(text) / 100 else None


def why_not_text(head: bytes, given: str | None) -> str | None:
    """What a file that starts so is, if it is neither text nor Parquet."""
    return None if (form := binary_format(head, given)) == PARQUET else form


def pieces(file: TextFile, given: str | None = None) -> Iterator[str]:
    """The text in pieces that are not empty, with its own line ends. `given` is --encoding."""
    head, line = next(blocks := file.blocks(), b""), 1
    if form := binary_format(head, given):
        packing = form == "a binary file" and _COMPRESSION.get(PurePath(str(file)).suffix.lower())
        form = f"damaged {packing}" if packing else form
        raise UserError(f"{file} is {form}, not text. {UNPACK_IT}")
    encoding = encoding_of(head, given)
    as_utf8 = "" if encoding.startswith("utf") else head.decode(errors="replace").rstrip("\ufffd")
    if not as_utf8.isascii() and "\ufffd" not in as_utf8:
        raise UserError(
            f"{file} is UTF-8, which --encoding={given} would garble. Leave the flag out, and save"
            " any other file as UTF-8 too."
        )
    try:
        for text in codecs.iterdecode(itertools.chain([head], blocks), encoding):
            if "\0" in text and not given:
                line += text.count("\n", 0, text.index("\0"))
                raise UserError(
                    f"Line {line} of {file} has a zero byte, so the file may be damaged. Remove"
                    " it, or give --encoding=utf-8 to read it as it is."
                )
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        *lines, last = error.object[: error.start].decode(encoding, "replace").split("\n")
        raise UserError(
            f"{file} is not {encoding.upper().removesuffix('-SIG')} text: line {line + len(lines)}"
            f" has the byte 0x{error.object[error.start]:02x}, after {last[-20:]!r}. Name its"
            " encoding with --encoding, such as --encoding=cp1252, latin-1 or gb18030."
        ) from None
    except UnicodeError as error:  # Such as UTF-16 that does not say which byte comes first.
        raise UserError(f"Cannot read {file} with --encoding={encoding}: {error}.") from None


def line_groups(file: TextFile, encoding: str | None, limit: int) -> Iterator[list[str]]:
    """Lines with their ends (LF, CRLF or CR), as many at a time as can be had without waiting."""
    whole_ends = io.IncrementalNewlineDecoder(None, translate=False)  # Never parts CR from LF.
    begun, count = io.StringIO(newline=""), 0
    for piece in itertools.chain(pieces(file, encoding), [""]):
        text = whole_ends.decode(piece, final=not piece)
        first, *others = io.StringIO(text, newline="").readlines() or [""]
        if begun.tell() + len(first.rstrip("\r\n")) > limit:
            raise too_long(f"Line {count + 1} of {file}", limit)
        begun.write(first)
        if others or first.endswith(("\n", "\r")) or (not piece and begun.tell()):
            found, begun = [begun.getvalue(), *others], io.StringIO(newline="")
            if piece and not text.endswith(("\n", "\r")):
                begun.write(found.pop())
            count += len(found)
            yield found


def lines(file: TextFile, encoding: str | None = None, *, limit: int) -> Iterator[str]:
    return itertools.chain.from_iterable(line_groups(file, encoding, limit))


def too_long(place: str, limit: int) -> UserError:
    return UserError(f"{place} has more than {limit:,} characters. Cut it into shorter ones.")
