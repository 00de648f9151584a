"""Which files of a folder or a zip archive are read, and why each of the others is skipped."""

import collections
import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..system import text_files
from ..system.errors import UserError
from ..system.text_files import TextFile
from .readers import registry

PREVIEW_HEADER = "split\tfile\tfirst_line\tlast_line\tbytes\treason"  # Of preview's splits.tsv.

_OUR_NAMES = re.compile(r"corpus-info\.json|tfrecords|txl-prepared|.*\.prepared|cache\.pkl")
# A folder that has one of these files, with this near its start, is ours.
_SIGNS_OF_OUR_FOLDERS = {
    "model.json": (b'"format_version"', "a model's folder"),
    "vocabulary.json": (b'"fingerprint"', "a model's folder"),
    "checkpoint": (b"model_checkpoint_path:", "a model's folder"),
    "splits.tsv": (PREVIEW_HEADER.encode(), "an output of `preview`"),
}
_STARTS_OF_OUR_FILES = {
    re.compile(rb"DLLL \{"): "a run's report",
    re.compile(PREVIEW_HEADER.encode()): "an output of `preview`",
    re.compile(rb'.*[,;|\t] ?"?log_prob\b.*[,;|\t] ?"?unknown\b'): "an output of `score`",
}
# As in .git and ~$draft.doc, and the folders that macOS and Python make.
_HIDDEN = re.compile(r"(^|/)(\.\.?[^./]|~\$|(__MACOSX|__pycache__)(/|$))")
_README_OR_LICENSE = re.compile(r"(?i:readme|licen[cs]e|copying)([-_][A-Z0-9][-A-Z0-9.]*)?(\..*)?")
_LOCK_FILE = re.compile(r".*\.lock|.*[-.]lock\.(json|yaml)|npm-shrinkwrap\.json|go\.sum")
_BINARY_SUFFIX = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|ico|icns|tiff?|heic|avif|psd"  # Pictures.
    r"|mp[34]|m4[av]|wav|flac|ogg|opus|aac|midi?|mov|avi|mkv|webm"  # Sound and video.
    r"|ttf|otf|woff2?|eot"  # Fonts.
    r"|so|dll|dylib|exe|[oa]|lib|pyc|pyd|class|jar|wasm|node|whl|deb|rpm|mo"  # Programs.
    r"|bin|pkl|pickle|pt|pth|npz|h5|hdf5|mat|onnx|pb|safetensors|tfrecords?|db|sqlite3?)"  # Data.
)
# Binary formats that a user may expect to be read, and about how much of such a file is text.
_OFFICE_SUFFIX = re.compile(r"\.(pdf|docx?|xlsx?|pptx?|od[tsp]|epub|rtf)")
_TEXT_FRACTION_OF_OFFICE_FILE = 0.1

_LONG_RUN = re.compile(rb"[A-Za-z0-9+/=_-]{32,}")
_HEX_RUN = re.compile(rb"[0-9a-f]{32,}|[0-9A-F]{32,}")
_DIGITS = b"0123456789"
_MOSTLY_CHECKSUMS = 1 / 3  # Lists of checksums also have a name or an address on each line.


class SkippedFile(NamedTuple):
    """A file that is not read. `lost_bytes` is about how much of the user's text goes with it."""

    file: TextFile
    reason: str  # Completes "It is skipped because it is ...".
    lost_bytes: int = 0
    error: str = ""  # Why it could not be read, and what to do.


def unreadable(file: TextFile, error: str) -> SkippedFile:
    return SkippedFile(file, "unreadable", max(1, file.size), error)


def find_files(
    path: Path, patterns: Sequence[str] | None, *, plain_text: bool = False
) -> tuple[list[TextFile], list[SkippedFile]]:
    """Returns the files to read, sorted by name, and those to skip. `patterns` is --files.

    A file that the user has named is always read.
    """
    if path.is_dir():
        entries = list(walk(path))
    else:
        entries = [*archive_members(TextFile(path, size=path.stat().st_size))]
        if len(entries) == 1 and isinstance(entries[0], TextFile) and not patterns:
            return [entries[0]], []

    files = []
    skipped = [entry for entry in entries if isinstance(entry, SkippedFile)]
    if patterns:  # A damaged archive that the user has not asked for is no loss.
        skipped = [e if matches(e.file, patterns) else e._replace(lost_bytes=0) for e in skipped]
    found = [entry for entry in entries if isinstance(entry, TextFile)]
    for file in sorted(found, key=lambda file: file.name):
        reason = _reason_by_name(file, patterns) or _reason_by_content(file, patterns, plain_text)
        if reason:
            skipped.append(SkippedFile(file, reason))
        else:
            files.append(file)
    return files, _with_lost_text(skipped, files, has_patterns=bool(patterns))


def walk(top: Path) -> Iterator[TextFile | SkippedFile]:
    """Yields the files under `top` and in its zip archives, apart from what `prepare` wrote.

    Links to folders are followed, but no folder is entered twice.
    """
    visited = set(top.resolve().parents)
    prefixes = collections.deque([""])
    while prefixes:
        prefix = prefixes.popleft()
        folder = top / prefix
        if folder.resolve() in visited:
            continue
        visited.add(folder.resolve())
        our_folder = _kind_of_our_folder(folder) if prefix else None
        if our_folder:
            yield SkippedFile(TextFile(top, prefix), our_folder)
            continue
        for name in sorted(path.name for path in folder.iterdir()):
            path = folder / name
            if _OUR_NAMES.fullmatch(name):
                continue
            if not path.is_dir() or _HIDDEN.match(name):
                yield from _entries_for(top, prefix + name, path)
            elif path.is_symlink():  # Links come last, so that a folder gets its own name.
                prefixes.append(f"{prefix}{name}/")
            else:
                prefixes.appendleft(f"{prefix}{name}/")


def _entries_for(top: Path, name: str, path: Path) -> Sequence[TextFile | SkippedFile]:
    is_file = path.is_file()
    file = TextFile(top, name, size=path.stat().st_size if is_file else 0)
    if _HIDDEN.match(path.name):
        return [SkippedFile(file, "hidden")]
    if not is_file:
        return [SkippedFile(file, "a broken link, a pipe or a device")]
    if not name.lower().endswith(".zip"):
        return [file]
    try:
        return archive_members(file)
    except UserError as error:
        return [unreadable(file, str(error))]


def archive_members(file: TextFile) -> list[TextFile]:
    """Returns the files in a zip archive that are not hidden. Any other file is its own member."""
    is_zip = text_files.binary_format(file.head()) == text_files.ZIP
    if not (is_zip or file.path.suffix.lower() == ".zip"):
        return [file]
    file.make_rereadable()
    with text_files.reporting_damage(file, text_files.ZIP):
        entries = file.archive().infolist()
    sizes = {entry.filename: entry.file_size for entry in entries if not entry.is_dir()}
    if sizes.keys() & {"[Content_Types].xml", "mimetype"}:
        raise UserError(
            f"{file} is an Excel, Word, OpenDocument or EPUB file. {text_files.HOW_TO_CONVERT}"
        )
    if any(entry.flag_bits & 1 for entry in entries):
        raise UserError(f"{file} is a zip archive with a password. Unpack it first.")
    names = sorted((name for name in sizes if not _HIDDEN.search(name)), key=Path)
    return [file._replace(member=name, size=sizes[name]) for name in names]


def matches(file: TextFile, patterns: Iterable[str]) -> bool:
    """Returns whether one of `patterns` matches a file, or is its name, as `a[1].txt` may be."""
    name = file.name
    return any(name == pattern or fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _kind_of_our_folder(folder: Path) -> str | None:
    for name, (sign, kind) in _SIGNS_OF_OUR_FOLDERS.items():
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                if sign in file.read(1024):
                    return kind
    return None


def _is_picked(file: TextFile, patterns: Sequence[str] | None) -> bool:
    """Returns whether a pattern of --files asks for this file in particular, as `*` does not."""
    return matches(file, (pattern for pattern in patterns or () if pattern != "*"))


def _reason_by_name(file: TextFile, patterns: Sequence[str] | None) -> str | None:
    if patterns and not matches(file, patterns):
        return "not among --files"
    base_name = file.name.rpartition("/")[2]
    # An archive often holds one folder, so the top of an archive may be one level down.
    is_at_top = file.member.count("/") < 2 if file.member else "/" not in file.name
    if is_at_top and not patterns and _README_OR_LICENSE.fullmatch(base_name):
        return "a README or LICENSE"
    if _OFFICE_SUFFIX.fullmatch(file.suffix):
        return f"in the format {file.suffix}, which must be converted to text"
    if _is_picked(file, patterns):
        return None
    if _BINARY_SUFFIX.fullmatch(file.suffix):
        return "in a binary format"
    return "mostly checksums or base64" if _LOCK_FILE.fullmatch(base_name) else None


def _reason_by_content(
    file: TextFile, patterns: Sequence[str] | None, plain_text: bool
) -> str | None:
    try:
        head = file.head()
        if not head:
            return None
        if text_files.binary_format(head) in text_files.FORMATS_WITHOUT_TEXT:
            return "in a binary format"
        if _is_picked(file, patterns):
            return None
        for start, kind in _STARTS_OF_OUR_FILES.items():
            if start.match(head[:4096]):
                return kind
        is_plain = registry.format_by_suffix(file, plain_text=plain_text) is registry.PLAIN_TEXT
        if is_plain and _is_mostly_checksums([head]) and _is_mostly_checksums(file.blocks()):
            return "mostly checksums or base64"
    except UserError:
        pass  # Reading the file will fail too, and count it as lost.
    return None


def _is_mostly_checksums(blocks: Iterable[bytes]) -> bool:
    total = 0
    in_checksums = 0
    for block in blocks:
        total += len(block)
        in_checksums += sum(map(_bytes_of_checksum, _LONG_RUN.findall(block)))
    return in_checksums > _MOSTLY_CHECKSUMS * total


def _bytes_of_checksum(run: bytes) -> int:
    """Returns how much of a run of letters and digits is base64 or hexadecimal.

    Both mix letters with digits, which DNA and long numbers do not.
    """
    digits = len(run) - len(run.translate(None, _DIGITS))
    has_both_cases = run != run.lower() and run != run.upper()
    if has_both_cases and digits > len(run) / 20:
        return len(run)
    return sum(len(hex) for hex in _HEX_RUN.findall(run) if not (hex.isdigit() or hex.isalpha()))


def _with_lost_text(
    skipped: list[SkippedFile], files: Sequence[TextFile], *, has_patterns: bool
) -> list[SkippedFile]:
    """Counts a PDF or the like as lost text, unless it has been converted or the user has chosen.

    book.pdf has been converted if there is a book.txt, or a folder called book.
    """
    if has_patterns or not any(_OFFICE_SUFFIX.fullmatch(entry.file.suffix) for entry in skipped):
        return skipped
    converted = {text_files.stem_and_suffix(file.name)[0] for file in files}
    converted.update(re.split("[./]", file.name)[0] for file in files)

    def with_loss(entry: SkippedFile) -> SkippedFile:
        stem, suffix = text_files.stem_and_suffix(entry.file.name)
        if entry.reason == "hidden" or stem in converted or not _OFFICE_SUFFIX.fullmatch(suffix):
            return entry
        error = f"{entry.file} is not text. {text_files.HOW_TO_CONVERT}"
        lost_bytes = int(_TEXT_FRACTION_OF_OFFICE_FILE * entry.file.size)
        return entry._replace(lost_bytes=lost_bytes, error=error)

    return [with_loss(entry) for entry in skipped]
