"""Jupyter notebooks: the source of all cells is one record. Outputs and pictures are left out."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ...system.errors import UserError
from ...system.text_files import TextFile, read_whole_text
from .field_text import require_whole_characters
from .record import ReadOptions, Record

# A picture that was pasted into a Markdown cell.
_EMBEDDED_PICTURE = re.compile(r"(?<=;base64,)[A-Za-z0-9+/=]{200,}")


def read(file: TextFile, options: ReadOptions) -> Iterator[Record]:
    """Yields the cells in order, with a blank line between them."""
    content = read_whole_text(file, options.encoding)
    try:
        sources = [_source_of(cell).strip("\n") for cell in _cells_of(json.loads(content))]
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        raise UserError(
            f"{file} is damaged or is not a Jupyter notebook. Open it in Jupyter and save it"
            " again, or give --plain_text to read it as it stands."
        ) from None
    text = _EMBEDDED_PICTURE.sub("", "\n\n".join(filter(None, sources)))
    require_whole_characters(text, str(file))
    yield Record(line=1, text=text)


def _cells_of(notebook: Any) -> list[Any]:
    if "worksheets" in notebook:  # Version 3 of the format.
        return [cell for worksheet in notebook["worksheets"] for cell in worksheet["cells"]]
    return list(notebook["cells"])


def _source_of(cell: Any) -> str:
    """A source is a string or a list of lines. Version 3 calls that of a code cell `input`."""
    return "".join(cell.get("source", cell.get("input", "")))
