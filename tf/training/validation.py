"""The held-out text that a run is validated on.

A periodic validation, every --eval_interval steps, reads at most --max_eval_batch batches. Which
text those cover depends on the tokenizer and the batch size. So every run ends with a final
validation, whose text depends on neither, and whose score can be compared between runs.
"""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ..checkpoints.description import ValidationScore
from ..config.training_options import FINAL_VALIDATION_BYTES
from ..data_utils import Batch, Corpus
from ..vocabulary import Vocabulary


def periodic_batches(corpus: Corpus, batch_size: int, tgt_len: int, limit: int) -> list[Batch]:
    """Returns the batches of a periodic validation: all of them, unless `limit` is above 0."""
    records = corpus.records("valid", batch_size, tgt_len)
    count = limit if 0 < limit < records.num_batch else None
    return list(itertools.islice(records.batches(), count))


def token_count(batches: Sequence[Batch]) -> int:
    return sum(batch.labels.size for batch in batches)


def bits_per_byte_of_a_nat(corpus: Corpus, valid: Sequence[Batch]) -> dict[str, float]:
    """Returns the factors that turn a loss into bits per byte, for "train" and for "valid".

    A factor is missing if its split's tokens do not stand for exact bytes, as words do not.
    """
    vocabulary = corpus.vocabulary()
    token_bytes = vocabulary.token_bytes() if vocabulary else None
    if token_bytes is None:
        return {}
    valid_bytes = sum(int(token_bytes[batch.labels].sum()) for batch in valid)
    sizes = {
        "train": (corpus.tokens("train"), corpus.text_bytes("train")),
        "valid": (token_count(valid), valid_bytes),
    }
    return {
        split: tokens / size / math.log(2)
        for split, (tokens, size) in sizes.items()
        if tokens and size
    }


@dataclasses.dataclass(frozen=True)
class SplitStart:
    """The start of a split, as token `ids` and as the `text` that they spell."""

    ids: np.ndarray
    text: bytes
    is_whole_split: bool


def start_of_split(corpus: Corpus, split: str, max_bytes: int) -> SplitStart | None:
    """Returns up to `max_bytes` of a split, or None for records that came without their text."""
    if not corpus.prepared:
        return None
    spellings = _spellings(corpus.prepared.vocabulary)
    lengths = np.array([len(spelling) for spelling in spellings])
    blocks = []
    size = 0
    for block in corpus.prepared.ids(split).blocks():
        blocks.append(block)
        size += int(lengths[block].sum())
        if size > max_bytes:
            break

    ids = np.concatenate(blocks)
    if size > max_bytes:  # The last token is the one that reaches the limit.
        ids = ids[: np.searchsorted(lengths[ids].cumsum(), max_bytes) + 1]
    text = b"".join([spellings[token] for token in ids.tolist()])
    return SplitStart(ids, text[:max_bytes], is_whole_split=size <= max_bytes)


def _spellings(vocabulary: Vocabulary) -> Sequence[bytes]:
    """Returns the text of each id. Where the exact spacing is lost, a space follows each token."""
    if vocabulary.spellings is not None:
        return vocabulary.spellings
    spellings = [f"{token} ".encode() for token in vocabulary.tokens]
    for token, spelling in ((vocabulary.eos_id, b"\n"), (vocabulary.document_end_id, b"")):
        if token is not None:
            spellings[token] = spelling
    return spellings


@dataclasses.dataclass(frozen=True)
class FinalValidation:
    """The `batches` of a run's final validation, and the text that they cover."""

    batches: list[Batch]
    covered: SplitStart
    bits_per_byte_of_a_nat: float | None

    @classmethod
    def of(cls, corpus: Corpus, batch_size: int, tgt_len: int) -> "FinalValidation | None":
        """Returns None if the corpus has no text, or too little valid text for a score."""
        covered = start_of_split(corpus, "valid", FINAL_VALIDATION_BYTES)
        if covered is None or len(covered.ids) < 2:
            return None
        batches = _in_batches(covered.ids, batch_size, tgt_len)
        return cls(batches, covered, bits_per_byte_of_a_nat(corpus, batches).get("valid"))

    def reads_the_same_as(self, batches: Sequence[Batch]) -> bool:
        if len(batches) != len(self.batches):
            return False
        pairs = zip(batches, self.batches, strict=True)
        return all(np.array_equal(theirs.labels, own.labels) for theirs, own in pairs)

    def score(self, step: int, loss: float) -> ValidationScore:
        """Returns the score of the checkpoint of `step`, whose mean loss here is `loss`."""
        factor = self.bits_per_byte_of_a_nat
        # Tokenizers differ in how much of the white space they keep.
        digest = hashlib.sha256(b"".join(self.covered.text.split())).hexdigest()[:16]
        return ValidationScore(
            step,
            loss,
            bits_per_byte=loss * factor if factor else None,
            tokens=token_count(self.batches),
            is_whole_split=self.covered.is_whole_split,
            text_digest=digest,
        )


def _in_batches(ids: np.ndarray, batch_size: int, tgt_len: int) -> list[Batch]:
    """Lays `ids` out as `eval` lays out a split, so that both give the same score."""
    batch_size = min(batch_size, len(ids) // 2)  # A sequence needs an input and its label.
    length = len(ids) // batch_size
    sequences = ids[: batch_size * length].reshape(batch_size, length)
    inputs = sequences[:, :-1]
    labels = sequences[:, 1:]
    segments = [np.s_[:, start : start + tgt_len] for start in range(0, length - 1, tgt_len)]
    return [Batch(inputs[segment], labels[segment]) for segment in segments]
