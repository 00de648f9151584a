"""The `preview` command: shows how a new run would read and split a corpus, without training."""

import collections
import io
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..config.command_settings import CommandSettings
from ..config.corpus_options import SPLITS, CorpusConfig, DataPaths
from ..config.fields import Settings, setting
from ..data.corpus_files import CorpusFiles
from ..data.find_files import SkippedFile
from ..data.overlap import MAX_OVERLAP
from ..data.read_corpus import CorpusText, read_corpus, some_names
from ..data.readers.field_text import listed
from ..data.request import CorpusRequest
from ..data.splits import TextSplits, split_corpus
from ..data.store import Store
from ..data.summary import counted_with_commas, percent, readable_size, samples_of, warnings_about
from ..data.write_splits import write_splits
from ..system.errors import UserError, printable
from ..system.files import new_folder

_LARGEST_FILES = 10
_SAMPLES = 4
_SAMPLE_CHARACTERS = 200


class PreviewConfig(Settings):
    """Preview."""

    output: str | None = setting(
        None,
        "A new folder for the three splits as plain text, and for splits.tsv, which says where each"
        " held-out passage came from.",
        path=True,
    )


class PreviewSettings(CommandSettings):
    data: DataPaths
    preview: PreviewConfig
    corpus: CorpusConfig


def preview(settings: PreviewSettings) -> None:
    """Prints the files, documents and splits of a corpus. It writes nothing but --output."""
    request = CorpusRequest(Store(settings.data), settings.corpus)
    files = request.find_files()
    output = settings.preview.output
    if not request.settings.is_custom:
        if output:
            raise UserError(
                f"The standard data set {request.settings.dataset} already has a file for each"
                " split. Leave --output out."
            )
        _print_lines(_standard_dataset(files, str(request.settings.dataset)))
    elif output:
        with new_folder(Path(output), "--output") as draft:
            splits = split_corpus(read_corpus(files, request.settings, keeps_origins=True))
            write_splits(splits, draft)
        _print_lines(_report(splits))
        print(f"\nWrote the splits and splits.tsv to {printable(output)}.")
    else:
        _print_lines(_report(split_corpus(read_corpus(files, request.settings))))


def _print_lines(lines: Iterator[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may have no way to write the text.
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    for line in lines:
        print(printable(line))


def _standard_dataset(files: CorpusFiles, dataset: str) -> Iterator[str]:
    yield f"This is the standard data set {dataset}. Its files are read as they are:"
    for split in SPLITS:
        size = sum(file.path.stat().st_size for file in files.parts[split])
        yield f"  {split:5} {readable_size(size):>10}  {some_names(files.parts[split], 1)}"
    yield "To see it as a text of your own, which is how auto reads it, give --tokenizer=bpe."


def _report(splits: TextSplits) -> Iterator[str]:
    corpus = splits.corpus
    yield from _files_read(corpus)
    yield from _files_skipped(corpus.skipped)
    yield ""
    yield from _documents(corpus)
    yield ""
    yield "Samples of the training text:"
    for sample in samples_of(splits, _SAMPLES, _SAMPLE_CHARACTERS):
        yield f"  {sample!r}"
    yield ""
    yield from _splits(splits)
    for warning in warnings_about(corpus):
        yield ""
        yield f"Warning: {warning}"


def _files_read(corpus: CorpusText) -> Iterator[str]:
    files = sorted(corpus.read_files(), key=lambda pair: -pair[1])
    heading = f"Read {counted_with_commas(len(files), 'file')}"
    heading += f", {readable_size(corpus.decoded.size)} of text"
    yield f"{heading}. The largest:" if len(files) > _LARGEST_FILES else f"{heading}:"
    for file, size in files[:_LARGEST_FILES]:
        yield f"  {readable_size(size):>10}  {file.name}"


def _files_skipped(skipped: Sequence[SkippedFile]) -> Iterator[str]:
    by_reason = collections.defaultdict(list)
    for entry in sorted(skipped, key=lambda entry: -entry.file.size):
        by_reason[entry.reason].append(entry.file)
    if by_reason:
        yield ""
        yield f"Skipped {counted_with_commas(len(skipped), 'file')}:"
    for reason, files in by_reason.items():
        size = sum(file.size for file in files)  # A folder is not opened, so it has no size.
        yield f"  {readable_size(size) if size else '':>10}  {reason}: {some_names(files)}"


def _documents(corpus: CorpusText) -> Iterator[str]:
    count = sum(map(len, corpus.documents.values()))
    line = counted_with_commas(count, "document")
    if count > 1:
        line += f", of {readable_size(corpus.decoded.size // count)} on average"
    yield f"{line}."
    if corpus.columns:
        yield f"The text is read from the column {listed(corpus.columns)}."
    if corpus.holds_ids:
        yield "The documents are token ids, which keep their numbers."
    if corpus.sorted_lists:
        yield f"These files are sorted lists: {some_names(corpus.sorted_lists, 3)}."
        yield "So each of their lines is a document. To keep them whole, give --documents=files."


def _splits(splits: TextSplits) -> Iterator[str]:
    files = splits.corpus.files
    total = sum(map(splits.byte_count, splits.blocks))
    yield "Splits of a new run:"
    for split in splits.blocks:
        size = splits.byte_count(split)
        line = f"  {split:5} {readable_size(size):>10} {percent(size / total):>5}"
        if split != "train":
            source = some_names(files.parts.get(split, ()), 3) or "held out at random, by hash"
            line += f"  overlap {percent(splits.overlap[split]):>4}  {source}"
        yield line
    if "test" not in splits.blocks:
        yield "There is no test split, so valid is used in its place."
    if splits.left_out_bytes:
        left_out = readable_size(splits.left_out_bytes)
        yield f"Left out of all splits: {left_out} of passages that would raise the overlap."
    yield "Overlap is the fraction of a split that also occurs in the training text."
    if max(splits.overlap.values()) >= MAX_OVERLAP:
        yield "With this much overlap, a model scores better on these splits than on new text."
