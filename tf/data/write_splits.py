"""Writes the splits as plain text for `preview --output`, with where held-out text came from."""

from collections.abc import Iterator
from pathlib import Path

from ..system.errors import printable
from .decoded_text import DecodedText, as_tuples
from .find_files import PREVIEW_HEADER
from .readers.score_columns import guard_formula
from .splits import TextSplits


def write_splits(splits: TextSplits, folder: Path) -> None:
    """Writes SPLIT.txt and splits.tsv. The corpus must have been read with `keeps_origins`.

    Documents have a blank line between them, unless each is one line.
    """
    document_end = "\n" if splits.document_count > 1 and _has_longer_documents(splits) else ""
    for split in splits.blocks:
        with (folder / f"{split}.txt").open("w", encoding="utf-8", newline="") as file:
            file.writelines(splits.text(split, document_end))
    with (folder / "splits.tsv").open("w", encoding="utf-8", newline="") as file:
        file.write(f"{PREVIEW_HEADER}\n")
        file.writelines("\t".join(row) + "\n" for row in _held_out_rows(splits))


def _has_longer_documents(splits: TextSplits) -> bool:
    documents = splits.corpus.documents["train"]
    line_count = sum(piece.count("\n") for piece in splits.corpus.decoded.text(documents, ""))
    return line_count > len(documents)


def _held_out_rows(splits: TextSplits) -> Iterator[list[str]]:
    """Yields a row for each passage that train lacks. Those of a split are in SPLIT.txt's order."""
    decoded = splits.corpus.decoded
    reasons = {held.passage.start: "hash" for held in splits.drawn}
    for held in splits.drawn:
        if held.copy_of:
            name, first_line, last_line = _place(decoded, held.copy_of.start, held.copy_of.stop)
            reasons[held.passage.start] = f"repeats {name}, lines {first_line} to {last_line}"
    for split, blocks in splits.blocks.items():
        if split != "train":
            for start, stop, *_ in as_tuples(blocks):
                yield _row(decoded, split, start, stop, reasons.get(start, "named split"))
    for passage in splits.left_out:
        yield _row(decoded, "none", passage.start, passage.stop, "would raise the overlap")


def _row(decoded: DecodedText, split: str, start: int, stop: int, reason: str) -> list[str]:
    name, first_line, last_line = _place(decoded, start, stop)
    return [split, guard_formula(name), str(first_line), str(last_line), str(stop - start), reason]


def _place(decoded: DecodedText, start: int, stop: int) -> tuple[str, int, int]:
    first = decoded.origin_of(start)
    return printable(first.file.name), first.line, decoded.origin_of(stop - 1).line
