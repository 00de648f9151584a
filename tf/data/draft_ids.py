"""Writes the files of ids, in two steps.

A token's id depends on how often it occurs, which is known only at the end. So each token is first
written down under a draft number. The drafts are then counted and renumbered, at NumPy's speed.
"""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path

import google_crc32c
import numpy as np

from ..system.console import progress_bar
from ..system.errors import UserError
from ..tokenization.special_tokens import UNKNOWN
from ..vocabulary import Vocabulary
from .id_files import ID_TYPE, Ids, OpenFile
from .prepared_ids import SplitInfo


def write_draft(path: Path, split: str, numbers: Iterable[np.ndarray]) -> None:
    bar = progress_bar(f"Tokenizing {split}", None, unit=" tokens", unit_scale=True)
    with bar, path.open("wb") as file:
        for block in numbers:
            file.write(block.astype(ID_TYPE, copy=False).tobytes())
            bar.update(len(block))


def by_falling_count(counts: np.ndarray, minimum: int = 1) -> list[int]:
    """Returns the draft numbers that occur at least `minimum` times. Ties keep their order."""
    order = np.argsort(-counts, kind="stable")
    return list(order[: np.count_nonzero(counts >= minimum)].tolist())


def unchanged_ids(vocabulary: Vocabulary) -> np.ndarray:
    """Returns the `id_of_number` for draft numbers that are ids already, or UNKNOWN."""
    return np.append(np.arange(len(vocabulary)), UNKNOWN)  # UNKNOWN is -1, the last index.


class DraftIds:
    """The drafts in `folder`. A split has one, or for lm1b one for each shard."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, list[Path]] = collections.defaultdict(list)
        self.id_counts: dict[str, np.ndarray] = {}  # By split, once it is finished.

    def new_path(self, split: str) -> Path:
        """Returns the path for a split's next draft, which `write_draft` then fills."""
        self._paths[split].append(self._folder / f"{split}-{len(self._paths[split]):03}.draft")
        return self._paths[split][-1]

    def counts(self, splits: Iterable[str], size: int) -> np.ndarray:
        """Returns how often each draft number below `size` occurs in `splits`."""
        counts = np.zeros(size, np.int64)
        for split in splits:
            for path in self._paths[split]:
                for block in _blocks_of(path):
                    counts += np.bincount(block, minlength=size)
        return counts

    def finish(
        self, split: str, vocabulary: Vocabulary, id_of_number: np.ndarray, text_bytes: int | None
    ) -> SplitInfo:
        """Replaces a split's drafts by files of ids."""
        id_of_number = id_of_number.astype(ID_TYPE)
        counts = np.zeros(len(vocabulary), np.int64)
        files = {}
        unknown = 0
        checksum = 0
        for draft in self._paths[split]:
            path = draft.with_suffix(".ids")
            with path.open("wb") as file:
                for block in map(id_of_number.take, _blocks_of(draft)):
                    unknown += int(np.count_nonzero(block == UNKNOWN))
                    ids = vocabulary.resolve(block).astype(ID_TYPE, copy=False)
                    counts += np.bincount(ids, minlength=len(vocabulary))
                    data = ids.tobytes()
                    checksum = google_crc32c.extend(checksum, data)
                    file.write(data)
                files[path.name] = file.tell() // ID_TYPE.itemsize
            draft.unlink()
        if not counts.any():
            raise UserError(
                f"No token of the {split} split is in the vocabulary. Check that the text suits"
                " the model or --vocabulary."
            )
        self.id_counts[split] = counts
        return SplitInfo(files, unknown, text_bytes, checksum)

    def unknown_fraction(self, vocabulary: Vocabulary, train: SplitInfo) -> float:
        """Returns the fraction of train's tokens that are unknown, line ends aside."""
        ends = [id for id in (vocabulary.eos_id, vocabulary.document_end_id) if id is not None]
        total = int(np.delete(self.id_counts["train"], ends).sum())
        if vocabulary.unk_id is None:  # Then the unknown tokens were left out.
            total += train.unknown
        return train.unknown / max(1, total)


def _blocks_of(path: Path) -> Iterator[np.ndarray]:
    file = OpenFile(path)
    yield from Ids([file]).blocks()
    file.close()
