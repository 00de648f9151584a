"""Finds the text to evaluate, and lays it out in batches.

That text is a `Split` of the model's corpus, or a `WholeText` of which every token is scored.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..config.command_settings import EvalSettings
from ..config.corpus_options import CorpusConfig, DataPaths
from ..config.inference_options import EvalConfig
from ..config.model_options import ContextConfig
from ..data.corpus_log import overlap_sentence, recorded_overlap
from ..data.overlap import MAX_OVERLAP
from ..data_utils import Batch, Corpus, file_ids, unsplit_text
from ..nn.padding import PADDING
from ..system.console import log
from ..system.errors import UserError
from ..system.host import available_host_memory
from ..vocabulary import UNKNOWN, Vocabulary
from .fitting import training_corpus
from .runner import column_slices, with_long_segments
from .text_model import text_start_ids

# Each sequence of a batch starts on an empty memory. At this length, that barely changes the loss.
_SHORTEST_SEQUENCE = 100_000
_BYTES_PER_TOKEN = 24  # For its loss, and for the copies of its id that batching makes.
_IDS_IN_A_PIECE = 2**20


class EvaluationBatches(NamedTuple):
    """The batches to score, which can be read once, and what is known of their text."""

    batches: Iterator[Batch]
    batch_count: int
    batch_size: int
    token_bytes: np.ndarray | None  # [V]: the bytes that each token stands for, if that is exact.
    text_bytes: int | None  # The bytes of all of the batches' text, if known.
    overlap: str  # See `Split.overlap`.
    overlap_is_high: bool


class Split(NamedTuple):
    """A split of a corpus, which is batched as in NVIDIA's release."""

    corpus: Corpus
    split: str

    @property
    def name(self) -> str:
        return f"the {self.split} split"

    @property
    def overlap(self) -> str:
        """A sentence on how much of the split is also in the training text, or "" if unknown."""
        return overlap_sentence(self.corpus.settings(), self.split)

    @property
    def overlap_is_high(self) -> bool:
        """Whether the overlap makes the split's score better than that of new text."""
        record = self.corpus.settings()
        by_split = [recorded_overlap(record, key) for key in ("overlap", "parent_overlap")]
        return any(overlap.get(self.split, 0) >= MAX_OVERLAP for overlap in by_split)

    def batches(self, batch_size: int, tgt_len: int) -> tuple[Iterator[Batch], int]:
        """Returns the batches and their number."""
        records = self.corpus.records(self.split, batch_size, tgt_len)
        return records.batches(), records.num_batch


class WholeText(NamedTuple):
    """All of a file or a folder. The first of its `ids` is the start token, which is not scored."""

    name: str
    ids: np.ndarray
    bytes: int

    def batch_size(self, wanted: int | None) -> int:
        """Returns `wanted`, or a size that suits the text. No sequence is left empty."""
        tokens = len(self.ids) - 1
        if wanted is None:
            wanted = min(EvalConfig.eval_batch_size, max(1, tokens // _SHORTEST_SEQUENCE))
        sequence_length = math.ceil(tokens / wanted)
        return math.ceil(tokens / sequence_length)

    def batches(self, batch_size: int, tgt_len: int) -> tuple[Iterator[Batch], int]:
        """Returns the batches and their number. The last sequence may end in padding."""
        padding = (0, -(len(self.ids) - 1) % batch_size)
        inputs = np.pad(self.ids[:-1], padding).reshape(batch_size, -1)
        labels = np.pad(self.ids[1:], padding, constant_values=PADDING).reshape(batch_size, -1)
        segments = column_slices(inputs.shape[1], tgt_len)
        return (Batch(inputs[segment], labels[segment]) for segment in segments), len(segments)

    def pieces(self) -> list[np.ndarray]:
        """Returns the ids in pieces, so that work on each takes little memory."""
        return np.array_split(self.ids, len(self.ids) // _IDS_IN_A_PIECE + 1)


@dataclasses.dataclass(frozen=True)
class EvaluationData:
    """The `text` to evaluate, with the model's corpus if that is needed and can be found.

    Beside a whole text, the corpus is only for fitting the cache and for dynamic evaluation.
    `vocabulary` is None for NVIDIA's records without their text.
    """

    text: Split | WholeText
    corpus: Corpus | None
    vocabulary: Vocabulary | None

    def batches(self, settings: EvalSettings, tgt_len: int) -> EvaluationBatches:
        """Returns the text's batches, up to --max_eval_batch."""
        batch_size = self._batch_size(settings)
        batches, count = self.text.batches(batch_size, tgt_len)
        text_bytes = self.text.bytes if isinstance(self.text, WholeText) else None
        limit = settings.evaluation.max_eval_batch
        if 0 < limit < count:
            count = limit
            text_bytes = None
        token_bytes = self.vocabulary.token_bytes() if self.vocabulary else None
        batches = itertools.islice(batches, count)
        overlap = ""
        overlap_is_high = False
        if isinstance(self.text, Split):
            overlap = self.text.overlap
            overlap_is_high = self.text.overlap_is_high
        return EvaluationBatches(
            batches, count, batch_size, token_bytes, text_bytes, overlap, overlap_is_high
        )

    def fastest_context(self, settings: EvalSettings, context: ContextConfig) -> ContextConfig:
        """Returns `context` with longer segments, where nothing but the speed depends on them.

        A split keeps its segments, because its records and NVIDIA's latencies are defined by them.
        """
        counts_segments = "tgt_len" in settings.given or settings.evaluation.max_eval_batch > 0
        adapts = settings.dynamic.dynamic_eval or settings.cache.cache
        if isinstance(self.text, Split) or counts_segments or adapts:
            return context
        batch_size = self._batch_size(settings)
        return with_long_segments(context, batch_size, len(self.text.ids) // batch_size)

    def _batch_size(self, settings: EvalSettings) -> int:
        wanted = settings.given.get("eval_batch_size")
        if wanted is None and settings.dynamic.dynamic_eval:
            wanted = 1  # The weights adapt best to a single sequence.
        if isinstance(self.text, WholeText):
            return self.text.batch_size(wanted)
        return int(wanted or settings.evaluation.eval_batch_size)


def find_evaluation_data(settings: EvalSettings, vocabulary: Vocabulary | None) -> EvaluationData:
    """Returns the text that the flags mean. `vocabulary` is the model's, if its folder has one."""
    data_dir = settings.given.get("data_dir", "")
    if settings.file.input:
        return whole_text_data(settings, Path(settings.file.input), vocabulary, data_dir)
    if vocabulary and settings.data == DataPaths():
        raise UserError(
            "The model records no corpus. Name a text with --input, or its corpus with --data_dir."
        )
    if vocabulary and data_dir:
        other_text = _other_text_without_splits(settings, vocabulary, data_dir)
        if other_text:
            return whole_text_data(settings, other_text, vocabulary, data_dir="")

    corpus = _open_corpus(settings, settings.corpus, vocabulary)
    split = Split(corpus, corpus.serving(settings.evaluation.eval_split))
    return EvaluationData(split, corpus, vocabulary or corpus.vocabulary())


def whole_text_data(
    settings: EvalSettings,
    path: Path,
    vocabulary: Vocabulary | None,
    data_dir: str,
    name: str = "",
) -> EvaluationData:
    """Reads all of `path`, which messages call `name`. `data_dir` may name the model's corpus."""
    corpus = None
    if vocabulary is None:  # The corpus's flags are meant for `path`, so they are left out here.
        corpus = _open_corpus(settings, CorpusConfig(), vocabulary=None)
        vocabulary = corpus.vocabulary()
    elif settings.dynamic.dynamic_eval or settings.cache.needs_fitting:
        corpus = training_corpus(settings, vocabulary, data_dir)
    if settings.dynamic.dynamic_eval and not corpus:
        raise UserError("--dynamic_eval needs the model's training text. Name it with --data_dir.")
    if vocabulary is None:
        raise UserError(
            "The model has no vocabulary. Give --data_dir its corpus, with the text files."
        )
    text = _read_whole_text(path, name or str(path), vocabulary, settings.corpus)
    return EvaluationData(text, corpus, vocabulary)


def _open_corpus(
    settings: EvalSettings, config: CorpusConfig, vocabulary: Vocabulary | None
) -> Corpus:
    record = settings.corpus_record
    return Corpus.open(
        settings.data, config, read_only=True, vocabulary=vocabulary, recorded=record
    )


def _other_text_without_splits(
    settings: EvalSettings, vocabulary: Vocabulary, data_dir: str
) -> Path | None:
    """Returns the path of --data_dir if it is not the model's corpus and has no named splits."""
    path = unsplit_text(settings.data, settings.corpus, vocabulary, settings.corpus_record)
    if path is None:
        return None
    # Splitting it anew could put the model's training text in the test split.
    if "eval_split" in settings.given:
        raise UserError(
            f"{data_dir} is not known as the model's corpus, so its splits are unknown."
            " Restore that corpus, or score all of a text with --input."
        )
    log.info(f"{data_dir} is not known as the model's corpus, so all of it is scored.")
    return path


def _read_whole_text(
    path: Path, name: str, vocabulary: Vocabulary, config: CorpusConfig
) -> WholeText:
    max_tokens = available_host_memory() // _BYTES_PER_TOKEN
    pieces = [text_start_ids(vocabulary)[-1:]]
    text_bytes = 0
    tokens = 0
    unknown = 0
    for ids, piece_bytes in file_ids(path, vocabulary, config):
        pieces.append(vocabulary.resolve(ids).astype(np.int32))
        text_bytes += piece_bytes
        tokens += len(ids)
        unknown += int(np.count_nonzero(ids == UNKNOWN))
        if tokens > max_tokens:
            raise UserError(f"{name} has more tokens than fit in memory. Evaluate it in parts.")

    ids = _without_end_of_only_document(np.concatenate(pieces), vocabulary)
    _check_unknown_tokens(unknown, tokens, name, vocabulary, is_empty=len(ids) == 1)
    return WholeText(name, ids, text_bytes)


def _check_unknown_tokens(
    unknown: int, tokens: int, name: str, vocabulary: Vocabulary, *, is_empty: bool
) -> None:
    """Warns of unknown tokens, or refuses a text whose score would mean nothing."""
    if unknown and vocabulary.holds_ids:
        raise UserError(
            f"The model's token ids lack {unknown} of the {tokens} tokens of {name}. Give ids that"
            " are no larger than those of its corpus."
        )
    if is_empty or unknown > tokens / 2:
        raise UserError(
            f"The model knows only {tokens - unknown} of the {tokens} tokens of {name}, so a score"
            " would mean nothing. Check the text and its --encoding, or use another model."
        )
    if unknown:
        treatment = "left out" if vocabulary.unk_id is None else "scored as <unk>"
        log.warning(
            f"{unknown} of {tokens} tokens ({unknown / tokens:.2%}) are unknown and {treatment},"
            " so the score is better than it should be."
        )


def _without_end_of_only_document(ids: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    """Drops the end-of-document token of a single file, which may be only part of a document."""
    end_id = vocabulary.document_end_id
    # The start token is an end-of-document token too.
    is_one_document = ids[-1] == end_id and np.count_nonzero(ids == end_id) == 2
    if is_one_document and not vocabulary.lines_are_documents:
        return ids[:-1]
    return ids
