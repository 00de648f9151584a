"""Finds the text files of a corpus, and tells whether they have changed."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..errors import UserError
from .datasets import LM1B_SHARDS, LM1B_VOCABULARY, SPLITS
from .storage import file_state
from .text import content_suffix

UNSPLIT = "all"  # The part that a corpus has when it has no splits of its own.

_TEXT_SUFFIXES = {".txt", ".text", ".md", ".rst", ".tokens", ".raw", ".jsonl", ".ndjson"}
_SPLIT_NAMES = {"val": "valid", "validation": "valid", "dev": "valid"} | {s: s for s in SPLITS}
_SPLIT_FILE = re.compile(
    rf"(?:.*[._-])?({'|'.join(_SPLIT_NAMES)})(?:[_-][\d-]+(?:of-\d+)?)?(?:\..*)?"
)
# What this package writes, which must never be taken for text.
_OUR_NAMES = {"corpus-info.json", "tfrecords", "txl-prepared", "cache.pkl", "summary.json"}
_OUR_FOLDER_MARKS = ("vocabulary.json", "checkpoint", "corpus-info.json", "txl-prepared")


class MissingText(UserError):
    """The corpus lacks text, which is fine if its records are there."""


@dataclasses.dataclass(frozen=True)
class Sources:
    """The files of each part: the three splits or UNSPLIT, and for lm1b "vocabulary"."""

    folder: Path
    parts: Mapping[str, list[Path]]
    skipped: tuple[Path, ...] = ()

    def describe(self, known: Mapping[str, Any]) -> dict[str, Any]:
        """Each file's state and digest. A file whose state is in `known` is not read again."""
        described = {}
        for part, paths in self.parts.items():
            for path in paths:
                key, state = f"{part}:{path.relative_to(self.folder)}", file_state(path)
                unchanged = key in known and known[key]["state"] == state
                described[key] = (
                    known[key] if unchanged else {"state": state, "sha256": _sha256(path)}
                )
        return described


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def find_sources(text: Path, dataset: str) -> Sources:
    if text.is_file():
        if dataset != "custom":
            raise UserError(
                f"--dataset={dataset} needs a folder with train.txt, valid.txt and test.txt."
                f" For the one file {text}, use --dataset=custom."
            )
        return Sources(text.parent, {UNSPLIT: [text]})
    if dataset == "custom":
        return _custom_sources(text)
    if dataset == "lm1b":
        patterns = {"train": LM1B_SHARDS, "valid": "valid.txt", "test": "valid.txt"}
        patterns["vocabulary"] = LM1B_VOCABULARY
        parts = {part: sorted(text.glob(pattern)) for part, pattern in patterns.items()}
    else:
        patterns = {split: f"{split}.txt" for split in SPLITS}
        parts = {  # Or under the names that the archives give them.
            split: [
                *text.glob(name),
                *text.glob(f"wiki.{split}.tokens"),
                *text.glob(f"ptb.{name}"),
            ][:1]
            for split, name in patterns.items()
        }
    if missing := dict.fromkeys(patterns[part] for part in parts if not parts[part]):
        raise MissingText(
            f"{text} has no {' or '.join(missing)}. Download the data set with `bash getdata.sh"
            f" {dataset}`, or use --dataset=custom for text of your own."
        )
    return Sources(text, parts)


def _custom_sources(folder: Path) -> Sources:
    everything = sorted(_walk(folder))
    parts: dict[str, list[Path]] = {split: [] for split in SPLITS}
    # A folder of code or XML has none of the usual suffixes, and then every file counts.
    files = [path for path in everything if content_suffix(path) in _TEXT_SUFFIXES] or everything
    if not files:
        raise MissingText(f"{folder} has no text files. Check --data_dir.")
    for path in files:
        if split := _split_of(path.relative_to(folder)):
            parts[split].append(path)
    found = [split for split in SPLITS if parts[split]]
    # `night-train.txt` among other stories is a story.
    named = len(found) > 1 or any(path.name.split(".")[0] == "train" for path in parts["train"])
    if not (parts["train"] and named):
        parts = {UNSPLIT: files}
    elif missing := [split for split in SPLITS if split not in found]:
        raise MissingText(
            f"{folder} has {parts['train'][0].name} but no {' or '.join(missing)} split. Add"
            f" {' and '.join(f'{split}.txt' for split in missing)}, or give one file as --data_dir"
            " to have it split."
        )
    used = {path for paths in parts.values() for path in paths}
    return Sources(folder, parts, tuple(path for path in everything if path not in used))


def _split_of(relative: Path) -> str | None:
    """The split that a file's top folder or its name gives it."""
    top = relative.parts[0].lower()
    if len(relative.parts) > 1:
        return _SPLIT_NAMES.get(top)
    match = _SPLIT_FILE.fullmatch(top)
    return _SPLIT_NAMES[match[1]] if match else None


def _walk(folder: Path) -> Iterator[Path]:
    def wanted(path: Path) -> bool:
        ours = path.name in _OUR_NAMES or any(
            path.is_dir() and (path / mark).exists() for mark in _OUR_FOLDER_MARKS
        )
        return not (ours or path.name.startswith((".", "__MACOSX", "__pycache__")))

    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if wanted(Path(parent, name))]
        paths = (Path(parent, name) for name in names)
        yield from (path for path in paths if path.is_file() and wanted(path))
