"""Which files are a corpus's text, for which split, and why each of the others is not."""

import collections
import fnmatch
import functools
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..config.data import LM1B_SHARDS, LM1B_VOCABULARY, SPLITS, CorpusConfig
from ..console import log
from ..errors import UserError
from ..files import file_state
from ..migrate import digest
from ..text.files import TextFile, members, why_not_text
from ..text.tables import TABLE_SUFFIXES
from .split_names import UNSPLIT, split_of_each, stem_and_suffix, unpacked_name

READ = "read"  # A ledger has these bytes of the opened files, and the others by reason.

_OURS = re.compile(r"corpus-info\.json|tfrecords|txl-prepared|.*\.prepared|cache\.pkl")
_HIDDEN = re.compile(r"\..*|__\w+|~\$.*")
_ABOUT = re.compile(r"(readme|licen[cs]e)(?![\w ])", re.IGNORECASE)
_LONGEST_README, _LONGEST_LICENCE = 2**13, 2**16  # A longer one may be the text that was meant.
_MODEL_FILES = {  # With what they hold near their start.
    "model.json": b'"format_version"',
    "vocabulary.json": b'"fingerprint"',
    "checkpoint": b"model_checkpoint_path:",
}
# Binary files that hold text, which a user may expect to be read.
_HOLDS_TEXT = re.compile(r"\.(pdf|docx?|xlsx?|od[ts]|epub|rtf|tar|tgz|7z|rar|arrow)")


class MissingText(UserError):
    """The corpus lacks text, which is fine if its ids or its records are there."""


class File(NamedTuple):
    """`name` is its path within the corpus, and ends in `member` if it lies in an archive."""

    name: str
    size: int = 0
    member: str = ""

    @property
    def suffix(self) -> str:
        return stem_and_suffix(self.name)[1]


class Digests(NamedTuple):
    """Of the files' names and times; of their content in any order; of each part's, in order."""

    stamp: str
    whole: str
    parts: dict[str, str]


class Sources:
    """The files of each part: splits or UNSPLIT, and for lm1b "vocabulary"."""

    def __init__(self, path: Path, flags: CorpusConfig) -> None:
        self.path, self._flags, self._is_folder = path, flags, path.is_dir()
        self.left_out: dict[str, list[File]] = collections.defaultdict(list)
        self._lost = collections.Counter[str]()  # Text that the user did not choose to omit.
        self.parts = self._own() if flags.dataset in (None, "custom") else self._standard()
        # The splits that have no files, and are taken out of the training text.
        self.cut = () if "valid" in self.parts else SPLITS[1 : 2 + (UNSPLIT in self.parts)]

    def open(self, file: File) -> TextFile:
        inside = file.name.removesuffix(f"/{file.member}")
        return TextFile(self.path / inside if self._is_folder else self.path, file.member)

    def name(self, split: str) -> str:
        first, *others = self.parts.get(split) or next(iter(self.parts.values()))
        return str(self.path if others else self.open(first))

    def stamp(self) -> str:
        files = (
            (f"{part}:{f.name}", self.open(f).path) for part, fs in self.parts.items() for f in fs
        )
        return digest([digest([name, file_state(path)]) for name, path in files])

    def digests(self, stamp: str) -> Digests:
        parts = self.parts.items()
        each = {part: [file_digest(self.open(f).path) for f in files] for part, files in parts}
        whole = digest(sorted(itertools.chain(*each.values())))
        return Digests(stamp, whole, {part: digest(digests) for part, digests in each.items()})

    def report(self, ledger: Mapping[str, int]) -> None:
        sizes = {why: size for why, size in ledger.items() if why != READ and size}
        for why, files in self.left_out.items():
            sizes[f"{why} ({_some(files)})"] = sum(file.size for file in files)
        read, left = ledger.get(READ, 0), sum(sizes.values())
        log.info(f"Found {read + left:,} bytes: read {read:,}, left out {left:,}")
        uses = {UNSPLIT: "train, valid and test", "train": "train" + " and valid" * len(self.cut)}
        uses |= {} if "test" in self.parts else {"valid": "valid, which also serves as test"}
        for part, files in self.parts.items():
            log.info(f"  For {uses.get(part, part)}: {_some(files)}")
        for why, size in sizes.items():
            log.info(f"  Left out, {f'{size:,} bytes' if size else 'unopened'}: {why}")

    def _standard(self) -> dict[str, list[File]]:
        if not self._is_folder:
            raise UserError(
                f"--dataset={self._flags.dataset} needs a folder with train.txt, valid.txt and"
                f" test.txt. For the one file {self.path}, use --dataset=custom."
            )
        # The last two are the names in the archives.
        patterns = {s: [f"{s}.txt", f"wiki.{s}.tokens", f"ptb.{s}.txt"] for s in SPLITS}
        if self._flags.dataset == "lm1b":
            patterns = {"train": [LM1B_SHARDS], "valid": ["valid.txt"], "test": ["valid.txt"]}
            patterns["vocabulary"] = [LM1B_VOCABULARY]
        parts = {}
        for part, names in patterns.items():
            if not (paths := next(filter(None, (sorted(self.path.glob(n)) for n in names)), None)):
                raise MissingText(
                    f"{self.path} has no {names[0]}. Download the data set with `bash getdata.sh"
                    f" {self._flags.dataset}`, or use --dataset=custom for text of your own."
                )
            parts[part] = [File(str(path.relative_to(self.path))) for path in paths]
        return parts

    def _own(self) -> dict[str, list[File]]:
        """Starts from every file, and notes the reason for each one that it drops."""
        found = sorted(self._walk()) if self._is_folder else self._unzipped(File(self.path.name))
        if not (self._is_folder or self._flags.files) and len(found) == 1:
            return {UNSPLIT: found}
        if not (files := self._texts(found)):
            reasons = "".join(f"; left out: {why}" for why in self.left_out)
            raise MissingText(
                f"{self.path} has no text files{reasons}. Check --data_dir and --files."
            )
        parts: dict[str, list[File]] = {part: [] for part in (UNSPLIT, *SPLITS)}
        splits = split_of_each(
            {file.name: file.size for file in files}, use_all=bool(self._flags.files)
        )
        for file, split in zip(files, splits, strict=True):
            if split:
                parts[split].append(file)
            else:
                self._leave("not named for a split, as the others are", file, lost=True)
        parts = {part: self._one_kind(files) for part, files in parts.items() if files}
        read = sum(file.size for files in parts.values() for file in files)
        if self._lost.total() > read and not self._flags.files:
            [(why, _)] = self._lost.most_common(1)
            raise UserError(
                f"Only {read:,} of the {read + self._lost.total():,} bytes of text in {self.path}"
                f" would be read. The most is left out as {why}: {_some(self.left_out[why])}."
                " Choose with --files, as in --files='*.txt', or --files='*' for all that is"
                " plain text or a table."
            )
        if not parts.keys() & {"train", UNSPLIT}:
            raise MissingText(
                f"{self.path} has no train split. Add train.txt, or give one file as --data_dir"
                " to have it split."
            )
        return parts

    def _leave(self, why: str, file: File, *, lost: bool = False) -> None:
        self.left_out[why].append(file)
        self._lost[why] += file.size * lost

    def _walk(self) -> Iterator[File]:
        """Follows links to folders, but enters no folder twice, and none that holds the top."""
        seen, waiting = {*self.path.resolve().parents}, collections.deque([""])
        while waiting:
            folder = self.path / (prefix := waiting.popleft())
            if (real := folder.resolve()) in seen:
                continue
            seen.add(real)
            if prefix and any(sign in _start(folder / n) for n, sign in _MODEL_FILES.items()):
                self._leave("a model's folder", File(prefix))
                continue
            for name in sorted(p.name for p in folder.iterdir() if not _OURS.fullmatch(p.name)):
                path = folder / name
                file = File(prefix + name, path.stat().st_size if path.is_file() else 0)
                if _HIDDEN.fullmatch(name):
                    self._leave(f"a hidden {'folder' if path.is_dir() else 'file'}", file)
                elif path.is_file():
                    yield from self._unzipped(file) if name.lower().endswith(".zip") else [file]
                elif path.is_dir():  # Links come last, so that a folder is known by its own name.
                    (waiting.append if path.is_symlink() else waiting.appendleft)(f"{file.name}/")
                else:
                    self._leave("a broken link, a pipe or a device", file)

    def _unzipped(self, file: File) -> list[File]:
        prefix, inside = f"{file.name}/" * self._is_folder, members(self.open(file))
        return [
            File(prefix + f.member if f.member else file.name, f.size, f.member) for f in inside
        ]

    def _texts(self, found: Sequence[File]) -> list[File]:
        patterns, texts, binaries = self._flags.files, [], []
        names = {file.name for file in found}
        zipped = {(file.name.rpartition("/")[2], file.size) for file in found if file.member}
        copies = zipped.intersection((f.name.split("/")[-1], f.size) for f in found if not f.member)
        for file in found:
            (name, size, member), opened = file, self.open(file)
            base = name.rpartition("/")[2]
            at_the_top = member.count("/") < 2 if member else name == base
            if patterns and not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
                self._leave("not among --files", file)
            elif (base, size) in copies if member else name != unpacked_name(name) in names:
                self._leave("a packed copy", file)
            elif not patterns and at_the_top and _ABOUT.match(base):
                longest = _LONGEST_README if base[0] in "Rr" else _LONGEST_LICENCE
                self._leave("a README or licence", file, lost=size > longest)
            elif not member and _start(opened.path).startswith(b"DLLL {"):
                self._leave("a run's report", file)
            elif file.suffix != ".parquet" and (form := why_not_text(opened, self._flags.encoding)):
                binaries.append((form, file))
            else:
                texts.append(file)
        if binaries:  # book.pdf beside book.txt or book/ has been converted.
            stems = {stem_and_suffix(file.name)[0] for file in texts}
            stems.update(re.split("[./]", file.name)[0] for file in texts)
        for form, file in binaries:
            stem, suffix = stem_and_suffix(file.name)
            self._leave(form, file, lost=bool(_HOLDS_TEXT.fullmatch(suffix)) and stem not in stems)
        return texts

    def _one_kind(self, files: list[File]) -> list[File]:
        """Tables beside text describe it, and text beside tables too. The larger kind is meant."""
        if self._flags.files or self._flags.plain_text:
            return files
        names = dict.fromkeys(TABLE_SUFFIXES, "tables") | {".json": "JSON"}
        kinds = collections.defaultdict(list)
        for file in files:
            kinds[names.get(file.suffix, "plain text")].append(file)
        sizes = {kind: sum(file.size for file in found) for kind, found in kinds.items()}
        if self._flags.text_field and len(sizes) > 1:
            sizes.pop("plain text", None)
        chosen = kinds.pop(meant := max(sizes, key=sizes.__getitem__))
        for kind, others in kinds.items():
            for file in others:
                self._leave(f"{kind} beside {meant}", file, lost=kind in sizes)
        return chosen


def _some(files: Sequence[File]) -> str:
    more = f" and {len(files) - 5:,} more" * (len(files) > 5)
    return ", ".join(file.name for file in files[:5]) + more


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb", buffering=0) as file:
        return file.read(1024)


def file_digest(path: Path) -> str:
    return _sha256(path, *file_state(path))


@functools.lru_cache(256)  # The members of an archive share its digest.
def _sha256(path: Path, *state: int) -> str:
    sha = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**18):
            sha.update(block)
    return sha.hexdigest()
