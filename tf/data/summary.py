"""A short account of how a user's text was read, which is stored with its ids and logged."""

import dataclasses
import itertools

import numpy as np

from ..system.console import counted
from .read_corpus import CorpusText, some_names
from .readers.field_text import listed
from .splits import TextSplits

_SAMPLE_CHARACTERS = 70


@dataclasses.dataclass(frozen=True)
class CorpusSummary:
    """`split_files` names the files of each split that has files of its own."""

    file_count: int
    text_bytes: int
    document_count: int
    columns: list[str]
    skipped_count: int
    lost_files: list[str]  # The skipped files that have text.
    split_files: dict[str, str]
    sample: str
    warnings: list[str]

    def line(self) -> str:
        """Returns one sentence on what was read."""
        files = counted_with_commas(self.file_count, "file")
        documents = counted_with_commas(self.document_count, "document")
        line = f"Corpus: {files}, {readable_size(self.text_bytes)} of text, {documents}"
        if self.columns:
            line += f" from the column {listed(self.columns)}"
        if self.skipped_count:
            line += f"; {counted_with_commas(self.skipped_count, 'file')} skipped"
        return f"{line}. `transformer-xl preview` shows more."


def summarize(text: TextSplits) -> CorpusSummary:
    """Returns what is stored of `text`, and logged by every run on it."""
    corpus = text.corpus
    [sample] = samples_of(text, 1, _SAMPLE_CHARACTERS)
    named = {s: files for s, files in corpus.files.parts.items() if s in ("valid", "test")}
    return CorpusSummary(
        file_count=sum(1 for _ in corpus.read_files()),
        text_bytes=corpus.decoded.size,
        document_count=sum(map(len, corpus.documents.values())),
        columns=list(corpus.columns),
        skipped_count=len(corpus.skipped),
        lost_files=[entry.file.name for entry in corpus.skipped if entry.lost_bytes],
        split_files={split: some_names(files, 1) for split, files in named.items()},
        sample=sample,
        warnings=warnings_about(corpus),
    )


def warnings_about(corpus: CorpusText) -> list[str]:
    """Returns what the user should know even without running `preview`."""
    warnings = []
    lost = [entry for entry in corpus.skipped if entry.lost_bytes]
    if lost:
        largest = max(lost, key=lambda entry: entry.lost_bytes)
        warnings.append(f"Not read: {some_names(entry.file for entry in lost)}. {largest.error}")
    if corpus.files.doubtful_names:
        name = corpus.files.doubtful_names[0]
        warnings.append(
            f"{name} is read like any other file. If it is meant to be held out, name it with"
            " --valid_files or --test_files."
        )
    return warnings


def samples_of(text: TextSplits, count: int, characters: int) -> list[str]:
    """Returns up to `count` short passages of train, spread evenly over its bytes.

    Each starts a document if it can, and otherwise a line.
    """
    blocks = text.blocks["train"]
    ends = np.cumsum(blocks["stop"] - blocks["start"])
    samples = {}
    for number in range(count):
        position = int(ends[-1] * (number + 0.5) / count)
        index = int(ends.searchsorted(position, "right"))
        block_start, stop, *_ = blocks[index].item()
        start = stop - int(ends[index] - position)
        if start - block_start < 2**13:
            start = block_start
        data = text.corpus.decoded.read(start, min(stop, start + 16 * characters))
        passage = data.decode(errors="ignore")
        if start > block_start:
            passage = passage.partition("\n")[2].strip() or passage
        samples[start] = _shortened(passage.strip(), characters)
    return list(samples.values())


def _shortened(text: str, characters: int) -> str:
    return text if len(text) <= characters else f"{text[:characters]}..."


def counted_with_commas(number: int, thing: str) -> str:
    return counted(1, thing) if number == 1 else f"{number:,} {thing}s"


def readable_size(size: int) -> str:
    """Returns "950 bytes", "12.3 KB" or "1.1 MB"."""
    if size < 1000:
        return counted_with_commas(size, "byte")
    units = zip(itertools.count(1), ("KB", "MB", "GB", "TB"), strict=False)
    scaled = ((size / 1000**power, unit) for power, unit in units)
    return next(f"{value:.1f} {unit}" for value, unit in scaled if value < 999.95 or unit == "TB")


def percent(fraction: float) -> str:
    """Returns a whole percentage, or one with a decimal if it is under 10%."""
    return f"{fraction:.1%}" if 0 < fraction < 0.1 else f"{fraction:.0%}"
