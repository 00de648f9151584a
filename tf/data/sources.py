"""Which files are a corpus's text, for which split, and why each of the others is not."""

import collections
import fnmatch
import functools
import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..config.corpus_options import LM1B_SHARDS, LM1B_VOCABULARY, SPLITS, CorpusConfig
from ..system.console import log
from ..system.errors import UserError
from ..system.files import digest, file_state
from ..system.text_files import TextFile, stem_and_suffix, unpacked_name, why_not_text
from .find_files import members, walk
from .readers.tables import TABLE_SUFFIXES
from .split_names import UNSPLIT, split_of_each

READ = "read"  # A ledger has these bytes of the opened files, and the others by reason.

_PLAIN = "plain text"
_ABOUT = re.compile(r"(readme|licen[cs]e)(?![\w ])", re.IGNORECASE)
_LONGEST_README, _LONGEST_LICENCE = 2**13, 2**16  # A longer one may be the text that was meant.
# Binary files that hold text, which a user may expect to be read.
_HOLDS_TEXT = re.compile(r"\.(pdf|docx?|xlsx?|od[ts]|epub|rtf|tar|tgz|7z|rar|arrow)")


class MissingText(UserError):
    """The corpus lacks text, which is fine if its ids or its records are there."""


class Digests(NamedTuple):
    """Of the files' names and times; of their content in any order; of each part's, in order."""

    stamp: str
    whole: str
    parts: dict[str, str]


class Sources:
    """The files of each part: splits or UNSPLIT, and for lm1b "vocabulary".

    `cut` are the splits that have no files, and are taken out of the training text. With
    `trains_on_unnamed`, files became train only because others are named as held out.
    """

    def __init__(self, path: Path, flags: CorpusConfig) -> None:
        self.path, self._flags, self.trains_on_unnamed = path, flags, False
        self.left_out: dict[str, list[TextFile]] = collections.defaultdict(list)
        self._lost: dict[str, list[TextFile]] = collections.defaultdict(list)  # Of it, the text.
        self.columns: dict[str, TextFile] | None = None if flags.files else {}
        self.parts = self._own() if flags.dataset in (None, "custom") else self._standard()
        self.cut = () if "valid" in self.parts else SPLITS[1 : 2 + (UNSPLIT in self.parts)]

    def name(self, split: str) -> str:
        first, *others = self.parts.get(split) or next(iter(self.parts.values()))
        return str(self.path if others else first)

    def stamp(self) -> str:
        files = ((part, file) for part, files in self.parts.items() for file in files)
        return digest(digest([f"{part}:{f.name}", file_state(f.path)]) for part, f in files)

    def digests(self, stamp: str) -> Digests:
        each = {part: [file_digest(f.path) for f in files] for part, files in self.parts.items()}
        whole = digest(sorted(itertools.chain(*each.values())))
        return Digests(stamp, whole, {part: digest(digests) for part, digests in each.items()})

    def require_most(self, ledger: Mapping[str, int]) -> None:
        """Refuses if more text is left out than was read, unless the user chose the files."""
        if self._flags.files or not self._lost:
            return
        read, lost = (
            ledger[READ],
            {why: sum(map(_unpacked_size, f)) for why, f in self._lost.items()},
        )
        # A table beside text often only describes it, so it has to win by two to one.
        if sum(size * (1 + why.startswith(_PLAIN)) for why, size in lost.items()) > read:
            why = max(lost, key=lost.__getitem__)
            raise UserError(
                f"Only {read:,} of the {read + sum(lost.values()):,} bytes of text in {self.path}"
                f" would be read. The most is left out as {why}: {_some(self._lost[why])}."
                " Choose with --files, as in --files='*.txt', or --files='*' for all that is"
                " plain text or a table."
            )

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

    def _standard(self) -> dict[str, list[TextFile]]:
        if not self.path.is_dir():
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
            parts[part] = [TextFile(self.path, str(path.relative_to(self.path))) for path in paths]
        return parts

    def _own(self) -> dict[str, list[TextFile]]:
        """Starts from every file, and notes the reason for each one that it drops."""
        found = [] if self.path.is_dir() else members(TextFile(self.path))
        if len(found) == 1 and not self._flags.files:
            return {UNSPLIT: found}
        for file, why in walk(self.path) if self.path.is_dir() else ():
            (self.left_out[why] if why else found).append(file)
        if not (files := self._texts(sorted(found, key=lambda file: file.name))):
            reasons = "".join(f"; left out: {why}" for why in self.left_out)
            raise MissingText(
                f"{self.path} has no text files{reasons}. Check --data_dir and --files."
            )
        if not (splits := split_of_each(files, chosen="*" in (self._flags.files or ()))):
            return {UNSPLIT: self._one_kind(files)}
        parts: dict[str, list[TextFile]] = {split: [] for split in SPLITS}
        takes_unnamed = self._flags.files or "train" not in splits.values()
        for file in files:
            if file.name in splits or takes_unnamed:
                parts[splits.get(file.name, "train")].append(file)
                self.trains_on_unnamed |= file.name not in splits
            else:
                self._leave("not named for a split, as the others are", file, lost=True)
        if not parts["train"]:
            raise MissingText(
                f"{self.path} has no train split. Add train.txt, or give one file as --data_dir"
                " to have it split."
            )
        return {split: self._one_kind(files) for split, files in parts.items() if files}

    def _leave(self, why: str, file: TextFile, *, lost: bool = False) -> None:
        self.left_out[why].append(file)
        if lost:
            self._lost[why].append(file)

    def _texts(self, found: Sequence[TextFile]) -> list[TextFile]:
        patterns, texts, binaries = self._flags.files, [], []
        packed = {unpacked_name(f.name) for f in found if unpacked_name(f.name) != f.name}
        unpacked = packed.intersection(file.name for file in found)
        zipped = {(file.name.rpartition("/")[2], file.size) for file in found if file.member}
        copies = zipped.intersection((f.name.split("/")[-1], f.size) for f in found if not f.member)
        for file in found:
            name, base = file.name, file.name.rpartition("/")[2]
            at_the_top = file.member.count("/") < 2 if file.member else name == base
            is_copy = name != unpacked_name(name) in unpacked
            if patterns and not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
                self._leave("not among --files", file)
            elif (base, file.size) in copies if file.member else is_copy:
                self._leave("a packed copy", file)
            elif not patterns and at_the_top and _ABOUT.match(base):
                longest = _LONGEST_README if base[0] in "Rr" else _LONGEST_LICENCE
                self._leave("a README or licence", file, lost=file.size > longest)
            elif (head := file.head()).startswith(b"DLLL {"):
                self._leave("a run's report", file)
            elif file.suffix != ".parquet" and (form := why_not_text(head, self._flags.encoding)):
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

    def _one_kind(self, files: list[TextFile]) -> list[TextFile]:
        """Tables beside text describe it, and text beside tables too. The larger kind is meant."""
        if self._flags.files or self._flags.plain_text:
            return files
        names = dict.fromkeys(TABLE_SUFFIXES, "tables") | {".json": "JSON"}
        kinds = collections.defaultdict(list)
        for file in files:
            kinds[names.get(file.suffix, _PLAIN)].append(file)
        sizes = {kind: sum(file.size for file in found) for kind, found in kinds.items()}
        if self._flags.text_field and len(sizes) > 1:
            sizes.pop(_PLAIN, None)
        chosen = kinds.pop(meant := max(sizes, key=sizes.__getitem__))
        for kind, others in kinds.items():
            for file in others:
                self._leave(f"{kind} beside {meant}", file, lost=kind in sizes)
        return chosen


def _some(files: Sequence[TextFile]) -> str:
    more = f" and {len(files) - 5:,} more" * (len(files) > 5)
    return ", ".join(file.name for file in files[:5]) + more


def _unpacked_size(file: TextFile) -> int:
    return file.size if file.name == unpacked_name(file.name) else sum(map(len, file.blocks()))


def file_digest(path: Path) -> str:
    return _sha256(path, *file_state(path))


@functools.lru_cache(256)  # The members of an archive share its digest.
def _sha256(path: Path, *state: int) -> str:
    sha = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**18):
            sha.update(block)
    return sha.hexdigest()
