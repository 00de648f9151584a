"""Divides the documents of a corpus into train, valid and test, and measures their overlap.

A split that has files of its own is those files. hold_out.py draws any other from the training
text. A run that resumes on a changed corpus keeps the held-out text that it has.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..compat import corpus_splits
from ..config.corpus_options import SPLITS
from ..system.errors import UserError
from ..tokenization.pieces import cut_between_words
from ..tokenization.special_tokens import DOCUMENT_END_CHAR
from . import copies
from .blocks import cut_into_blocks
from .copies import BlockText, Passage, Respell
from .decoded_text import DecodedText, byte_count
from .hold_out import HeldOutPassage, draw_held_out, scrambled
from .overlap import MAX_OVERLAP, measure_overlap, measure_overlap_of_units
from .read_corpus import CorpusText
from .shingles import ShingleIndex, choose_stride

_MIN_TEXT_SIZE = 20
# If a low overlap leaves less of a drawn split than this, the repetition belongs to the text.
_LEAST_KEPT_FRACTION = 0.125


@dataclasses.dataclass(frozen=True)
class TextSplits:
    """The text of each split, which can be read many times."""

    corpus: CorpusText
    blocks: dict[str, np.ndarray]  # Each split's array of BLOCK, in the order of reading.
    overlap: dict[str, float]  # Of each held-out split with train.
    drawn: Sequence[HeldOutPassage] = ()
    left_out: Sequence[Passage] = ()  # They are in no split, because they would raise the overlap.

    @property
    def document_count(self) -> int:
        """The number of documents in the training files, before any were held out."""
        return len(self.corpus.documents["train"])

    @property
    def left_out_bytes(self) -> int:
        return sum(passage.stop - passage.start for passage in self.left_out)

    def byte_count(self, split: str) -> int:
        return byte_count(self.blocks[split])

    def text(self, split: str, document_end: str = "") -> Iterator[str]:
        """Yields a split's text. Each document ends with a line end and then with `document_end`.

        A split of one document, in a corpus of one, stays exactly as it is.
        """
        blocks = self.blocks[split]
        has_several = self.document_count > 1 or blocks["ends_document"].sum() > 1
        return self.corpus.decoded.text(blocks, document_end or ("" if has_several else None))

    def sample(self, characters: int) -> list[str]:
        return sample_of(self.text("train"), self.byte_count("train"), characters)


class EarlierHeldOut(NamedTuple):
    """What a run has held out so far, as text that is decoded from its ids."""

    text: Callable[[str], Iterator[str]]  # Of a split, train included.
    splits: Sequence[str]  # Those that it keeps.
    byte_count: int  # Of those splits, roughly.
    respell: Respell | None  # Turns the corpus's text into what the decoded ids would be.
    min_remaining: float  # If less of the held-out text is in the corpus, this is another corpus.

    def overlap_with(self, text: Iterable[str]) -> dict[str, float]:
        held_out = {split: self.text(split) for split in self.splits}
        return measure_overlap(held_out, self.byte_count, text)


def another_corpus(path: Path, evidence: str = "") -> UserError:
    """Returns the error for a resume on a text that the run does not know."""
    return UserError(
        f"{path} is not the corpus that this run was trained on{evidence}. Restore that corpus or"
        " leave --data_dir out. To train on this text, use a new --model_dir, and give this one as"
        " --warm_start_path."
    )


def split_corpus(corpus: CorpusText) -> TextSplits:
    """Returns the splits for a new run."""
    files = corpus.files
    named = {split: blocks for split, blocks in corpus.documents.items() if split != "train"}
    train = corpus.documents["train"]
    if files.splits_to_draw or files.has_files_without_split_name:
        train = cut_into_blocks(corpus.decoded, train)
    copies_of_named: list[Passage] = []
    if files.has_files_without_split_name:
        train, copies_of_named = _without_copies_of_named(corpus, train, named)
    if files.splits_to_draw:
        splits = _with_drawn_splits(corpus, train, named)
    else:
        splits = _assemble(corpus, {"train": train} | named)
    return dataclasses.replace(splits, left_out=[*copies_of_named, *splits.left_out])


def _with_drawn_splits(
    corpus: CorpusText, train: np.ndarray, named: dict[str, np.ndarray]
) -> TextSplits:
    files = corpus.files
    size = train["size"].sum()
    too_short = UserError(
        f"{files.describe('train')} has only {size} bytes of text, too few to split. Give a"
        " longer text, or name the splits train.txt and valid.txt."
    )
    if size < _MIN_TEXT_SIZE or len(train) <= len(files.splits_to_draw):
        raise too_short
    drawn = draw_held_out(BlockText(corpus.decoded, train), files.splits_to_draw)
    rest = copies.without(train, [held.passage for held in drawn])
    if not len(rest):
        raise too_short
    splits = _assemble(corpus, {"train": rest} | _by_split(train, drawn) | named, drawn)

    # A large split is measured by a sample, so one round can miss some passages.
    drawn_bytes = {split: byte_count(blocks) for split, blocks in splits.blocks.items()}
    left_out: set[Passage] = set()
    while True:
        leaking = _leaking_passages(splits, train, rest, drawn_bytes)
        if not leaking:
            return dataclasses.replace(splits, left_out=sorted(left_out))
        left_out |= leaking
        kept = [held for held in drawn if held.passage not in left_out]
        splits = _assemble(corpus, {"train": rest} | _by_split(train, kept) | named, kept)


def _leaking_passages(
    splits: TextSplits, blocks: np.ndarray, train: np.ndarray, drawn_bytes: Mapping[str, int]
) -> set[Passage]:
    """Returns the drawn passages with a high overlap, in the splits whose overlap is too high.

    They can be in no split. In a chain of replies, for example, a reply shares one half with
    held-out text and the other half with train.
    """
    decoded = splits.corpus.decoded
    leaking: set[Passage] = set()
    for split, split_overlap in splits.overlap.items():
        passages = sorted(held.passage for held in splits.drawn if held.split == split)
        if split_overlap < MAX_OVERLAP or not passages:
            continue
        text = BlockText(decoded, copies.as_blocks(blocks, passages))
        train_text = decoded.text(train, DOCUMENT_END_CHAR)
        size = byte_count(text.blocks)
        leaks = (
            measure_overlap_of_units(text.units(), len(passages), size, train_text) > MAX_OVERLAP
        )
        if byte_count(text.blocks[~leaks]) >= _LEAST_KEPT_FRACTION * drawn_bytes[split]:
            leaking.update(itertools.compress(passages, leaks))
    return leaking


def split_for_resume(corpus: CorpusText, earlier: EarlierHeldOut) -> TextSplits:
    """Returns the splits of a changed corpus, apart from those that the run keeps.

    The training text loses every passage that only the kept splits had.
    """
    if earlier.min_remaining:
        _require_same_corpus(corpus, earlier)
    decoded = corpus.decoded
    train = cut_into_blocks(decoded, corpus.documents["train"])
    stride = choose_stride(earlier.byte_count, decoded.size)
    for split in earlier.splits:
        index = ShingleIndex(earlier.text(split), stride)
        is_unlearnt = index.count_in(earlier.text("train")) == 0
        text = BlockText(decoded, train, earlier.respell)
        passages = copies.passages_that_repeat(text, index, is_unlearnt, min_fraction=0)
        train = copies.without(train, passages)
    if not len(train):
        raise another_corpus(corpus.files.path, ": it has only the text that the run holds out")

    named = {s: b for s, b in corpus.documents.items() if s not in ("train", *earlier.splits)}
    splits = _assemble(corpus, {"train": train} | named)
    to_learn = copies.respelt(decoded.text(train, DOCUMENT_END_CHAR), earlier.respell)
    old_and_new = itertools.chain(earlier.text("train"), DOCUMENT_END_CHAR, to_learn)
    return dataclasses.replace(splits, overlap=splits.overlap | earlier.overlap_with(old_and_new))


def split_as_released(corpus: CorpusText) -> TextSplits:
    """Returns the splits that compat/ makes again for a model of an earlier release."""
    decoded = DecodedText()

    def joined_text(split: str) -> Iterator[str]:
        documents = corpus.documents[split].copy()
        documents["ends_document"][-1] = bool(corpus.columns)  # Only a row got a last line end.
        return corpus.decoded.text(documents, "")

    named = [split for split in corpus.documents if split != "train"]
    texts = corpus_splits.remake_splits(joined_text, named, corpus.files.splits_to_draw)
    blocks = {split: decoded.add_text(texts[split]) for split in SPLITS if split in texts}
    return TextSplits(dataclasses.replace(corpus, decoded=decoded, documents=blocks), blocks, {})


def _require_same_corpus(corpus: CorpusText, earlier: EarlierHeldOut) -> None:
    documents = np.concatenate(list(corpus.documents.values()))
    everything = corpus.decoded.text(documents, DOCUMENT_END_CHAR)
    by_split = earlier.overlap_with(copies.respelt(everything, earlier.respell))
    remaining = np.mean(list(by_split.values()))
    if remaining < earlier.min_remaining:
        evidence = f": it has only {remaining:.0%} of the text that the run holds out"
        raise another_corpus(corpus.files.path, evidence)


def _without_copies_of_named(
    corpus: CorpusText, train: np.ndarray, named: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, list[Passage]]:
    """Returns `train` without the passages that repeat the `named` splits, and those passages.

    For example, a held-out chapter is taken out of the whole book that lies beside it.
    """
    removed = []
    decoded = corpus.decoded
    all_bytes = byte_count(train)
    for split, documents in named.items():
        text = BlockText(decoded, train)
        stride = choose_stride(byte_count(documents), all_bytes)
        index = ShingleIndex(decoded.text(documents, DOCUMENT_END_CHAR), stride)
        is_distinctive = copies.is_not_boilerplate(index.count_in(text.units()))
        passages = copies.passages_that_repeat(text, index, is_distinctive, MAX_OVERLAP)
        train = copies.without(train, passages)
        removed += passages
        if byte_count(train) < all_bytes / 2:
            raise UserError(
                f"Most of the text that would be trained on is also in the {split} split,"
                f" {corpus.files.describe(split)}. Choose the files with --files, or name the"
                " training file train.txt to train on it all the same."
            )
    return train, removed


def _by_split(blocks: np.ndarray, drawn: Sequence[HeldOutPassage]) -> dict[str, np.ndarray]:
    passages: dict[str, list[Passage]] = {}
    for held in drawn:
        passages.setdefault(held.split, []).append(held.passage)
    return {split: copies.as_blocks(blocks, found) for split, found in passages.items()}


def _assemble(
    corpus: CorpusText, blocks: Mapping[str, np.ndarray], drawn: Sequence[HeldOutPassage] = ()
) -> TextSplits:
    """Measures the overlap, and shuffles the documents that come from the training files."""
    overlap = _overlap_with_train(corpus.decoded, blocks)
    shuffled = {"train", *(held.split for held in drawn)}
    ordered = {
        split: _shuffled(blocks[split], corpus) if split in shuffled else blocks[split]
        for split in SPLITS
        if split in blocks
    }
    return TextSplits(corpus, ordered, overlap, drawn)


def _overlap_with_train(decoded: DecodedText, blocks: Mapping[str, np.ndarray]) -> dict[str, float]:
    texts = {split: decoded.text(found, DOCUMENT_END_CHAR) for split, found in blocks.items()}
    train = texts.pop("train")
    if not texts:
        return {}
    held_out_bytes = sum(byte_count(blocks[split]) for split in texts)
    return measure_overlap(texts, held_out_bytes, train)


def _shuffled(blocks: np.ndarray, corpus: CorpusText) -> np.ndarray:
    """Puts the documents in a fixed random order. The blocks of each keep their own order."""
    document_numbers = corpus.documents["train"]["start"].searchsorted(blocks["start"], "right") - 1
    return blocks[np.argsort(scrambled(document_numbers), kind="stable")]


def sample_of(text: Iterator[str], text_bytes: int, characters: int) -> list[str]:
    """Returns about so many `characters`, in pieces that are spread evenly over a text."""
    fraction = characters / text_bytes
    sample = []
    owed = 0.0
    for piece in cut_between_words(text, min(2**14, characters // 16)):
        if owed >= 0:
            sample.append(piece)
            owed -= len(piece)
        owed += fraction * len(piece.encode())
    return sample
