"""Parquet: each row is a record. This needs pyarrow."""

import contextlib
import itertools
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from ...system.errors import UserError
from ...system.text_files import TextFile, reporting_damage
from .record import ReadOptions, Record

_ROWS_AT_ONCE = 256
_TYPE_OF_TIME = re.compile("timestamp|date|time|duration")
# Pictures, sound and vectors are large, and are never the text.
_TYPE_WITHOUT_TEXT = re.compile(r".*binary|(?!.*string).*list<.*(float|double)")


def import_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError("Parquet needs the pyarrow package: pip install pyarrow") from None
    return pyarrow


@contextlib.contextmanager
def open_parquet(file: TextFile) -> Iterator[Any]:
    """Opens a `pyarrow.parquet.ParquetFile`."""
    pyarrow = import_pyarrow()
    file.make_rereadable()
    with contextlib.ExitStack() as stack:
        if file.member or file.suffix != file.path.suffix.lower():
            # Parquet is read from its end, which a compressed stream does not allow.
            stream: Any = stack.enter_context(tempfile.TemporaryFile())
            stream.writelines(file.blocks())
        else:
            stream = stack.enter_context(file.path.open("rb"))
        with reporting_damage(file, "Parquet"):
            parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20)
        yield parquet


def read(file: TextFile, options: ReadOptions) -> Iterator[Record]:
    """Yields each row, with the columns that may be of use."""
    with open_parquet(file) as parquet, reporting_damage(file, "Parquet"):
        columns = _columns_to_read(parquet.schema_arrow, options)
        row_numbers = itertools.count(1)
        for batch in parquet.iter_batches(_ROWS_AT_ONCE, columns=columns):
            values = [_python_values(column) for column in batch.columns]
            for row in zip(*values, strict=True):
                fields = dict(zip(batch.schema.names, row, strict=True))
                yield Record(next(row_numbers), fields=fields)


def _columns_to_read(schema: Any, options: ReadOptions) -> Sequence[str]:
    """Returns only the columns that the flags name, if they name the text's and all exist."""
    name_of = {name.strip().casefold(): name for name in schema.names}
    paths = [*options.text_fields, *options.other_fields]
    named = {name_of.get(path.partition(".")[0].casefold()) for path in paths}
    if options.text_fields and None not in named:
        return [name for name in schema.names if name in named]
    return [column.name for column in schema if not _TYPE_WITHOUT_TEXT.match(str(column.type))]


def _python_values(column: Any) -> list[Any]:
    if _TYPE_OF_TIME.match(str(column.type)):  # Python's own types have no nanoseconds.
        column = column.cast("string")
    return list(column.to_pylist())
