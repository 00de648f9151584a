"""FASTA: each sequence of DNA or protein is a record, without its header and its line ends.

>name of the first sequence
GATTACAGATTACAGATTACA
GATTACA
"""

import itertools
from collections.abc import Iterable, Iterator

from ...system.errors import UserError
from ...system.text_files import TextFile, read_lines
from .record import ReadOptions, Record

_LINES_IN_A_PIECE = 1024


def read(file: TextFile, options: ReadOptions) -> Iterator[Record]:
    """Yields each sequence. Its header is the field `name`, which `score` shows."""
    lines = enumerate(read_lines(file, options.encoding, limit=options.limit), start=1)
    # Comments start with a semicolon. Files that were joined may have several byte-order marks.
    stripped = ((number, line.lstrip("\ufeff").strip()) for number, line in lines)
    content = ((number, line) for number, line in stripped if line and not line.startswith(";"))

    header = None
    for is_header, group in itertools.groupby(content, lambda pair: pair[1].startswith(">")):
        if is_header:
            *without_sequence, header = group
            for number, line in without_sequence:
                yield _record(number, line, None)
        elif header:
            number, line = header
            header = None
            yield _record(number, line, _joined(group))
        else:
            raise UserError(
                f"{file} is not FASTA, because it does not start with a header such as `>name`."
                " To read it as it stands, give --plain_text."
            )
    if header:
        number, line = header
        yield _record(number, line, None)


def _record(number: int, header_line: str, sequence: Iterator[str] | None) -> Record:
    return Record(number, sequence, {"name": header_line.removeprefix(">").strip()})


def _joined(lines: Iterable[tuple[int, str]]) -> Iterator[str]:
    """Yields a sequence in pieces, since a chromosome has hundreds of millions of letters."""
    remaining = (line for _, line in lines)
    for first in remaining:
        yield first + "".join(itertools.islice(remaining, _LINES_IN_A_PIECE))
