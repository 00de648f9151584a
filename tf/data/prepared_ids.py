"""One folder of token ids: a vocabulary, the ids of each split, and a manifest."""

import codecs
import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from ..compat.corpus_formats import MANIFEST_FORMAT
from ..system.console import log
from ..system.errors import UserError
from ..system.files import write_json
from ..tokenization.bpe import gather_slices
from ..tokenization.special_tokens import DOCUMENT_END_CHAR
from ..vocabulary import Vocabulary
from .corpus_files import TextDigests
from .id_files import Ids, OpenFile
from .id_settings import IdSettings
from .overlap import measure_overlap
from .summary import CorpusSummary

MANIFEST = "manifest.json"

_IDS_DECODED_AT_ONCE = 2**16
_USUAL_BYTES_OF_A_TOKEN = 5


class SplitInfo(NamedTuple):
    """What a manifest says of one split."""

    files: dict[str, int]  # The number of ids in each file. Only lm1b's train has several files.
    unknown: int  # How many tokens the vocabulary lacked.
    text_bytes: int | None  # The bytes of UTF-8 that the ids stand for, if that is known.
    checksum: int | None  # The CRC-32C of the files.

    @property
    def tokens(self) -> int:
        return sum(self.files.values())


@dataclasses.dataclass(frozen=True)
class Tokenized:
    """What tokenizing has written into a folder, and what was learnt on the way."""

    vocab_size: int
    cutoffs: tuple[int, ...]
    splits: dict[str, SplitInfo]
    unknown_fraction: float  # Of the training text.
    overlap: dict[str, float] = dataclasses.field(default_factory=dict)  # By held-out split.
    parts: list[str] = dataclasses.field(default_factory=list)  # Of the files that were read.
    summary: CorpusSummary | None = None  # Only a user's own text has these three.


def write_manifest(
    folder: Path, key: str, settings: IdSettings, text: TextDigests, tokenized: Tokenized
) -> None:
    """Writes the manifest, which completes a folder of ids."""
    manifest = {
        "version": MANIFEST_FORMAT.version,
        "key": key,
        "recipe": settings.to_json(),
        "text": text._asdict(),
        "parts": tokenized.parts,
        "splits": {name: split._asdict() for name, split in tokenized.splits.items()},
        "vocab_size": tokenized.vocab_size,
        "cutoffs": tokenized.cutoffs,
        "unknown_share": tokenized.unknown_fraction,
        "overlap": tokenized.overlap,
        "summary": tokenized.summary and dataclasses.asdict(tokenized.summary),
    }
    write_json(folder / MANIFEST, manifest)


class PreparedIds:
    """The ids in `folder`, which is written once and never edited."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        fix = f"Delete {folder}, and it is made again from the text."
        required = {"key": str, "vocab_size": int, "unknown_share": float}
        manifest: dict[str, Any] = MANIFEST_FORMAT.read(folder / MANIFEST, required, fix=fix)
        self.manifest = manifest
        self.key: str = manifest["key"]
        self.vocab_size: int = manifest["vocab_size"]
        self.unknown_fraction: float = manifest["unknown_share"]
        try:
            self.settings = IdSettings.from_values(manifest["recipe"])
            self.text = TextDigests(**manifest["text"])
            self.parts = list(map(str, manifest["parts"]))
            self.splits = {name: SplitInfo(**split) for name, split in manifest["splits"].items()}
            self.cutoffs = tuple(map(int, manifest["cutoffs"]))
            self.overlap = {split: float(value) for split, value in manifest["overlap"].items()}
            self.summary = manifest["summary"] and CorpusSummary(**manifest["summary"])
            if min(self.splits["train"].tokens, self.splits["valid"].tokens) < 1:
                raise ValueError
        except (TypeError, KeyError, ValueError, AttributeError, OverflowError, UserError):
            raise UserError(f"{folder / MANIFEST} is damaged. {fix}") from None
        self._open_files: dict[str, list[OpenFile]] = {}

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.folder)

    @property
    def drawn_splits(self) -> list[str]:
        """The held-out splits that were not read from files of their own."""
        return [split for split in self.splits if split != "train" and split not in self.parts]

    def paths(self, split: str) -> list[Path]:
        return [self.folder / name for name in self.splits[split].files]

    def open_all(self) -> None:
        """Opens every file. From then on, no other command can take the ids away."""
        if not self._open_files:
            self._open_files = {s: [OpenFile(path) for path in self.paths(s)] for s in self.splits}
            _ = self.vocabulary

    def ids(self, split: str) -> Ids:
        self.open_all()
        # Only training shuffles its documents.
        document_end_id = self.vocabulary.document_end_id if split == "train" else None
        return Ids(self._open_files[split], document_end_id)

    def approximate_bytes(self, split: str) -> int:
        info = self.splits[split]
        return info.text_bytes or _USUAL_BYTES_OF_A_TOKEN * info.tokens

    def identity(self, split: str) -> str:
        """Returns a string that changes whenever a split's ids do."""
        info = self.splits[split]
        return f"{info.tokens}-{self.key[:8] if info.checksum is None else info.checksum}"

    @functools.cached_property
    def is_intact(self) -> bool:
        """Whether every file is as the manifest says. This reads them all."""
        with contextlib.suppress(OSError, ValueError, UserError):
            if len(self.vocabulary) == self.vocab_size and all(map(self._is_intact, self.splits)):
                return True
        self._open_files = {}  # This closes them, so that they can be deleted.
        log.warning(f"The ids in {self.folder} are damaged, and must be made again from the text")
        return False

    def _is_intact(self, split: str) -> bool:
        info = self.splits[split]
        ids = self.ids(split)
        if len(ids) != info.tokens:
            return False
        if info.checksum is None:
            return all(0 <= block.min() <= block.max() < self.vocab_size for block in ids.blocks())
        checksum = 0
        for block in ids.blocks():
            checksum = google_crc32c.extend(checksum, block.tobytes())
        return checksum == info.checksum

    def overlap_with_train_of(self, other: "PreparedIds") -> dict[str, float]:
        """Returns the overlap of each held-out split with the training text of other ids."""
        held_out = {split: self.decoded_text(split) for split in self.splits if split != "train"}
        held_out_bytes = sum(map(self.approximate_bytes, held_out))
        return measure_overlap(held_out, held_out_bytes, other.decoded_text("train"))

    def decoded_text(self, split: str) -> Iterator[str]:
        """Yields the text that a split's ids stand for, to compare it with other text.

        Each word has a space after it, and DOCUMENT_END_CHAR ends each document.
        """
        speller = Speller(self.vocabulary)
        data = (
            speller.spell(block[start : start + _IDS_DECODED_AT_ONCE])
            for block in self.ids(split).blocks()
            for start in range(0, len(block), _IDS_DECODED_AT_ONCE)
        )
        return codecs.iterdecode(data, "utf-8", "replace")


class Speller:
    """Turns many ids into UTF-8 at once. Unlike a decoder, it takes no care over spacing."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        spellings = list(
            vocabulary.spellings or (f"{word} ".encode() for word in vocabulary.tokens)
        )
        if vocabulary.eos_id is not None:
            spellings[vocabulary.eos_id] = b"\n"
        if vocabulary.document_end_id is not None:
            spellings[vocabulary.document_end_id] = DOCUMENT_END_CHAR.encode()
        self._data = np.frombuffer(b"".join(spellings), np.uint8)
        self._starts = np.cumsum([0, *map(len, spellings)])

    def spell(self, ids: np.ndarray) -> bytes:
        return gather_slices(self._data, self._starts, ids).tobytes()
