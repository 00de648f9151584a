"""Which files are a corpus's text, for which split, and why each of the others is not."""

import collections
import dataclasses
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..config.data import CorpusConfig
from ..config.datasets import LM1B_SHARDS, LM1B_VOCABULARY, SPLITS
from ..console import log
from ..errors import UserError
from ..text.files import TextFile, members, why_not_text
from ..text.tables import TABLE_SUFFIXES
from .split_names import UNSPLIT, assign_splits, unpacked_name

_OURS = re.compile(r"corpus-info\.json|tfrecords|txl-prepared|.*\.prepared|cache\.pkl")
_HIDDEN = re.compile(r"\..*|__\w+|~\$.*")
_ABOUT = re.compile(r"(readme|licen[cs]e)\b", re.IGNORECASE)
_LONGEST_ABOUT = 2**16  # A longer one may well be the text that was meant.
_MODEL_FILES = {  # With what they hold near their start.
    "model.json": b'"format_version"',
    "vocabulary.json": b'"fingerprint"',
    "checkpoint": b"model_checkpoint_path:",
}
# Binary files that hold text, which a user may expect to be read.
_HOLDS_TEXT = re.compile(r"\.(pdf|docx?|xlsx?|od[ts]|epub|rtf|tar|tgz|7z|rar|arrow)")
_NAMES_SHOWN = 5


class MissingText(UserError):
    """The corpus lacks text, which is fine if its ids or its records are there."""


class LeftOut(NamedTuple):
    """`size` is None for a folder. `is_lost` is for text that the user did not choose to omit."""

    name: str
    size: int | None
    is_lost: bool = False


@dataclasses.dataclass(frozen=True)
class Sources:
    """The files, by name, of each part: splits or UNSPLIT, and for lm1b "vocabulary"."""

    path: Path
    parts: Mapping[str, Mapping[str, TextFile]]
    left_out: Mapping[str, Sequence[LeftOut]] = dataclasses.field(default_factory=dict)

    @property
    def cut_splits(self) -> tuple[str, ...]:
        """Those that have no files, and are taken out of the training text."""
        return () if "valid" in self.parts else ("valid", "test")[: 1 + (UNSPLIT in self.parts)]

    def name(self, split: str) -> str:
        files = list((self.parts.get(split) or next(iter(self.parts.values()))).values())
        return str(files[0] if len(files) == 1 else self.path)

    def report(self, read: int, within: Mapping[str, int]) -> None:
        """The ledger. Of the files that were opened, `read` bytes were text, and `within` not."""
        outside = {why: sum(f.size or 0 for f in files) for why, files in self.left_out.items()}
        left = sum(within.values()) + sum(outside.values())
        log.info(f"Found {read + left:,} bytes: read {read:,}, left out {left:,}")
        uses = {UNSPLIT: "train, valid and test"}
        uses |= {} if "valid" in self.parts else {"train": "train and valid"}
        uses |= {} if "test" in self.parts else {"valid": "valid, which also serves as test"}
        for part, files in self.parts.items():
            log.info(f"  For {uses.get(part, part)}: {_some(list(files))}")
        for why, size in within.items():
            log.info(f"  Left out, {size:,} bytes: {why}")
        for why, left_out in self.left_out.items():
            amount = "unopened" if left_out[0].size is None else f"{outside[why]:,} bytes"
            log.info(f"  Left out, {amount}: {why} ({_some([file.name for file in left_out])})")


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)


def find_sources(text: Path, flags: CorpusConfig) -> Sources:
    if flags.dataset in (None, "custom"):
        return _Finder(text, flags).sources()
    if text.is_file():
        raise UserError(
            f"--dataset={flags.dataset} needs a folder with train.txt, valid.txt and test.txt."
            f" For the one file {text}, use --dataset=custom."
        )
    if flags.dataset == "lm1b":
        patterns = {"train": LM1B_SHARDS, "valid": "valid.txt", "test": "valid.txt"}
        patterns["vocabulary"] = LM1B_VOCABULARY
        parts = {part: sorted(text.glob(pattern)) for part, pattern in patterns.items()}
    else:
        patterns = {split: f"{split}.txt" for split in SPLITS}
        names = ("{}.txt", "wiki.{}.tokens", "ptb.{}.txt")  # The last two are the archives'.
        parts = {s: [p for name in names for p in text.glob(name.format(s))][:1] for s in SPLITS}
    if missing := dict.fromkeys(patterns[part] for part in parts if not parts[part]):
        raise MissingText(
            f"{text} has no {' or '.join(missing)}. Download the data set with `bash getdata.sh"
            f" {flags.dataset}`, or use --dataset=custom for text of your own."
        )
    return Sources(
        text,
        {part: {str(p.relative_to(text)): TextFile(p) for p in parts[part]} for part in parts},
    )


class _Finder:
    """Starts from every file, and notes the reason for each one that it drops."""

    def __init__(self, text: Path, flags: CorpusConfig) -> None:
        self._text, self._flags = text, flags
        self._left_out: dict[str, list[LeftOut]] = collections.defaultdict(list)

    def sources(self) -> Sources:
        text, chosen = self._text, bool(self._flags.files)
        if text.is_file():
            found = {f"{text.name}/{f.member}".rstrip("/"): f for f in members(TextFile(text))}
            if len(found) == 1 and not chosen:
                return Sources(text, {UNSPLIT: found})
        else:
            found = dict(self._opened(sorted(self._walk(), key=lambda name: name.split("/"))))
        files = self._texts(found)
        names = assign_splits({name: self._within(name) for name in files}, use_all=chosen)
        for name in sorted(files.keys() - {name for part in names.values() for name in part}):
            self._leave("not named for a split, as the others are", name, files[name], lost=True)
        parts = {part: self._one_kind({n: files[n] for n in names[part]}) for part in names}
        self._require_most(sum(file.size for part in parts.values() for file in part.values()))
        if not files:
            reasons = "".join(f"; left out: {why}" for why in self._left_out)
            raise MissingText(f"{text} has no text files{reasons}. Check --data_dir and --files.")
        if not parts.keys() & {"train", UNSPLIT}:
            raise MissingText(
                f"{text} has no train split. Add train.txt, or give one file as --data_dir to"
                " have it split."
            )
        return Sources(text, parts, self._left_out)

    def _within(self, name: str) -> str:
        """The path within the folder or the archive that was named."""
        return name.partition("/")[2] or name if self._text.is_file() else name

    def _leave(self, why: str, name: str, file: TextFile | None, *, lost: bool = False) -> None:
        self._left_out[why].append(LeftOut(name, file.size if file else None, lost))

    def _walk(self) -> Iterator[str]:
        """Follows links to folders, but enters no folder twice, and none that holds the top."""
        seen, waiting = {*self._text.resolve().parents}, collections.deque([""])
        while waiting:
            folder = self._text / (prefix := waiting.popleft())
            if (real := folder.resolve()) in seen:
                continue
            seen.add(real)
            if prefix and any(sign in _start(folder / n) for n, sign in _MODEL_FILES.items()):
                self._leave("a model's folder", prefix, None)
                continue
            for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                name = prefix + entry.name
                if _OURS.fullmatch(entry.name):
                    continue
                if not (entry.is_file() or entry.is_dir()):
                    self._leave("a broken link, a pipe or a device", name, None)
                elif _HIDDEN.fullmatch(entry.name):
                    file = TextFile(Path(entry.path)) if entry.is_file() else None
                    self._leave("a hidden file" if file else "a hidden folder", name, file)
                elif entry.is_file():
                    yield name
                elif entry.is_symlink():  # Last, so that a folder is known by its own name.
                    waiting.append(f"{name}/")
                else:
                    waiting.appendleft(f"{name}/")

    def _opened(self, names: Iterable[str]) -> Iterator[tuple[str, TextFile]]:
        for name in names:
            file = TextFile(self._text / name)
            if name.lower().endswith(".zip"):
                yield from ((f"{name}/{member.member}", member) for member in members(file))
            else:
                yield name, file

    def _texts(self, found: Mapping[str, TextFile]) -> dict[str, TextFile]:
        patterns, texts, binaries = self._flags.files, {}, []
        loose = {(name.rpartition("/")[2], f.size) for name, f in found.items() if not f.member}
        for name, file in found.items():
            base, unpacked = name.rpartition("/")[2], unpacked_name(name)
            at_the_top = file.member.count("/") < 2 if file.member else name == base
            if patterns and not any(fnmatch.fnmatch(self._within(name), p) for p in patterns):
                self._leave("not among --files", name, file)
            elif (base, file.size) in loose if file.member else name != unpacked in found:
                self._leave("a packed copy", name, file)
            elif not patterns and at_the_top and _ABOUT.match(base):
                self._leave("a README or licence", name, file, lost=file.size > _LONGEST_ABOUT)
            elif not file.member and _start(file.path).startswith(b"DLLL {"):
                self._leave("a run's report", name, file)
            elif file.suffix != ".parquet" and (form := why_not_text(file, self._flags.encoding)):
                binaries.append((form, name, file))
            else:
                texts[name] = file
        stems = {re.split("[./]", name)[0] for name in texts} | {_stem(name) for name in texts}
        for form, name, file in binaries:  # book.pdf beside book.txt has been converted.
            is_lost = _HOLDS_TEXT.fullmatch(file.suffix) and _stem(name) not in stems
            self._leave(form, name, file, lost=bool(is_lost))
        return texts

    def _one_kind(self, files: dict[str, TextFile]) -> dict[str, TextFile]:
        """Tables beside text describe it, and text beside tables too. The larger kind is meant."""
        if self._flags.files or self._flags.plain_text:
            return files
        names = {".json": "JSON"} | dict.fromkeys(TABLE_SUFFIXES.keys() - {".json"}, "tables")
        kinds = {name: names.get(file.suffix, "plain text") for name, file in files.items()}
        sizes: collections.Counter[str] = collections.Counter()
        for name, file in files.items():
            sizes[kinds[name]] += file.size
        if self._flags.text_field and len(sizes) > 1:
            del sizes["plain text"]
        [(meant, _)] = sizes.most_common(1)
        for name, kind in kinds.items():
            if kind != meant:
                self._leave(f"{kind} beside {meant}", name, files[name], lost=kind in sizes)
        return {name: file for name, file in files.items() if kinds[name] == meant}

    def _require_most(self, read: int) -> None:
        lost = {why: [f for f in files if f.is_lost] for why, files in self._left_out.items()}
        sizes = {why: sum(file.size or 0 for file in files) for why, files in lost.items()}
        if (total := sum(sizes.values())) > read and not self._flags.files:
            why = max(sizes, key=sizes.__getitem__)
            raise UserError(
                f"Only {read:,} of the {read + total:,} bytes of text in {self._text} would be"
                f" read. The most is left out as {why}: {_some([f.name for f in lost[why]])}."
                " Choose with --files, as in --files='*.txt', or --files='*' for all that is"
                " plain text or a table."
            )


def _stem(name: str) -> str:
    return os.path.splitext(unpacked_name(name))[0]  # noqa: PTH122


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb", buffering=0) as file:
        return file.read(1024)
