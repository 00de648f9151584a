"""A trained model's knowledge of its own corpus: where it was, and which ids it was trained on."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..compat import corpus_splits
from ..config.corpus_options import DATASETS, READING_FLAGS, DataPaths
from ..system.errors import UserError
from ..system.text_files import TextFile
from ..vocabulary import Vocabulary
from .corpus_files import file_digest, find_corpus_files
from .find_files import walk
from .id_settings import IdSettings
from .prepared_ids import MANIFEST, PreparedIds
from .read_corpus import EarlierReading
from .store import Store

FLAGS_FOR_READING = ("dataset", "encoding", *READING_FLAGS)


def corpus_record(ids: PreparedIds, text_path: Path) -> dict[str, Any]:
    """Returns what a model stores in order to find its ids again, as JSON."""
    return ids.settings.to_json() | {
        "path": str(text_path.resolve()),
        "text": ids.text.whole,
        "parts": ids.parts,
        "train_ids": ids.identity("train"),
    }


@dataclasses.dataclass(frozen=True)
class ModelText:
    """Compares a model, which has a `vocabulary` and a `record`, with the corpus in `store`.

    The record is that of `corpus_record`. It is empty for NVIDIA's checkpoints and imported models.
    """

    store: Store
    vocabulary: Vocabulary
    record: Mapping[str, Any]
    is_parent: bool = False  # Whether a new run starts from this model's weights.

    @functools.cached_property
    def ids(self) -> PreparedIds | None:
        """The ids that the model was trained on, if this corpus has them."""
        return self._ids_in(self.store)

    @functools.cached_property
    def ids_anywhere(self) -> PreparedIds | None:
        """Those ids, from this corpus or from the one at the path that the model recorded."""
        if self.ids or not self.record.get("path"):
            return self.ids
        with contextlib.suppress(UserError, OSError):
            return self._ids_in(Store(DataPaths(self.record["path"])))
        return None

    def _ids_in(self, store: Store) -> PreparedIds | None:
        candidates = [ids for ids in store.all_ids if self._may_have_trained_on(ids)]
        # Several may fit. The same training ids can lie beside an older and a newer valid.txt.
        candidates.sort(key=lambda ids: ids.text.whole != self.record.get("text"))
        candidates.sort(key=lambda ids: ids.settings.held_out != self.record.get("held_out"))
        for ids in candidates:
            if ids.is_intact and ids.vocabulary.tokens == self.vocabulary.tokens:
                return ids
        return None

    def _may_have_trained_on(self, ids: PreparedIds) -> bool:
        if ids.vocab_size != len(self.vocabulary):
            return False
        if self.record.get("train_ids"):
            return bool(self.record["train_ids"] == ids.identity("train"))
        # Without a record, its vocabulary shows its corpus. But an earlier fine-tuning from this
        # model has left ids in that same vocabulary.
        return not (self.is_parent and ids.settings.vocabulary)

    @property
    def is_in_recorded_place(self) -> bool:
        return self.record.get("path") == str(self.store.text_path.resolve())

    @functools.cached_property
    def is_this_corpus(self) -> bool:
        """Whether this is the model's corpus: in its place, however edited, or moved unchanged."""
        if self.ids:
            return True
        if self.record.get("dataset") not in DATASETS:
            return False
        if self.is_in_recorded_place:
            return True
        with contextlib.suppress(UserError):
            flags = {name: self.record.get(name) for name in FLAGS_FOR_READING}
            files = find_corpus_files(self.store.text_path, IdSettings.from_values(flags))
            return bool(self.store.digests(files).whole == self.record.get("text"))
        return False

    @property
    def settings(self) -> Mapping[str, Any]:
        """The fields of `IdSettings` that the model's ids were made with."""
        return vars(self.ids.settings) if self.ids else self.record

    @property
    def earlier_reading(self) -> EarlierReading | None:
        """What the model's run read of its corpus, if its ids are still there."""
        ids = self.ids_anywhere
        if not ids:
            return None
        if not ids.summary:  # An earlier release made them.
            return EarlierReading(sum(map(ids.approximate_bytes, ids.splits)))
        summary = ids.summary
        return EarlierReading(summary.text_bytes, summary.columns, frozenset(summary.lost_files))

    def has_files_as_released(self) -> bool:
        """Returns whether an earlier release made the model's ids from files that are unchanged."""
        if not self.ids:
            return False
        manifest_path = self.ids.folder / MANIFEST
        return corpus_splits.has_files_as_released(
            manifest_path, self.ids.manifest, self.store.text_path, self._corpus_paths, file_digest
        )

    def _corpus_paths(self) -> Iterator[Path]:
        return (entry.path for entry in walk(self.store.text_path) if isinstance(entry, TextFile))

    def was_trained_on(self, ids: PreparedIds) -> bool:
        """Returns whether ids that were made again are those that the model's record describes."""
        recorded = str(self.record.get("train_ids"))
        if self.vocabulary.renumbered and ids.text.whole == self.record.get("text"):
            # `share` gave the tokens other ids, so only their number can be compared.
            return recorded.partition("-")[0] == str(ids.splits["train"].tokens)
        return recorded == ids.identity("train")
