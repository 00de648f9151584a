"""Plain text: the whole file is one record."""

from collections.abc import Iterator

from ...system.text_files import TextFile, read_text
from .record import ReadOptions, Record


def read(file: TextFile, options: ReadOptions) -> Iterator[Record]:
    yield Record(line=1, text=read_text(file, options.encoding), is_verbatim=True)
