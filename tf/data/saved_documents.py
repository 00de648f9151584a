"""Saves documents that come from Python as a corpus file, so that a run can resume without them."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from ..system.errors import UserError
from ..system.files import sync
from ..system.text_files import MAX_RECORD_LENGTH, too_long
from ..tokenization.token_ids import checked_ids, is_id_sequence
from .readers.field_text import require_whole_characters

DOCUMENTS_FOLDER = "documents"

_DRAFT = ".partial"  # The name is fixed, so the next call replaces what a killed one has left.
_LOCK = ".lock"
_WHAT_IS_ACCEPTED = "Give a path, an iterable of strings, or an iterable of sequences of token ids."


def save_documents(documents: Iterable[Any], model_dir: Path) -> Path:
    """Writes strings, or sequences of token ids, as JSON Lines. Returns the path for --data_dir.

    `documents` is read once, and only one is in memory at a time. None and NaN count as empty. The
    file is `model_dir/documents/HASH.jsonl`, so the same documents give the same file, and others
    replace nothing. If anything fails, nothing is left behind.
    """
    _require_documents(documents)
    folder = model_dir / DOCUMENTS_FOLDER
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / _LOCK):  # Each rank of a run saves the documents.
            return _write_documents(documents, folder)
    except BaseException:
        with contextlib.suppress(OSError):  # Only an empty folder can be removed.
            if not any(folder.glob("*.jsonl")):
                (folder / _LOCK).unlink(missing_ok=True)
            for new_folder in new_folders:
                new_folder.rmdir()
        raise


def _write_documents(documents: Iterable[Any], folder: Path) -> Path:
    draft = folder / _DRAFT
    try:
        sha = hashlib.sha256()
        with draft.open("wb") as file:
            for line in _json_lines(documents):
                sha.update(line)
                file.write(line)
            if not file.tell():
                raise UserError("There are no documents, or all of them are empty. Give some text.")
        path = folder / f"{sha.hexdigest()[:16]}.jsonl"
        if not path.exists():
            sync(draft)
            draft.replace(path)
        return path
    finally:
        draft.unlink(missing_ok=True)


def _require_documents(documents: Any) -> None:
    """Refuses what Python can iterate over, but not as the user means."""
    if hasattr(documents, "columns") or hasattr(documents, "column_names"):
        raise UserError("The corpus is a whole table. Give its column of text, as in data['text'].")
    if not isinstance(documents, Iterable) or isinstance(documents, bytes | bytearray | Mapping):
        raise UserError(f"The corpus is of type {type(documents).__name__}. {_WHAT_IS_ACCEPTED}")


def _json_lines(documents: Iterable[Any]) -> Iterator[bytes]:
    first_field = None
    for index, document in enumerate(_with_clear_errors(documents)):
        place = f"The document at index {index}"
        value = _text_or_ids(document, place)
        if not value:
            continue
        field = "text" if isinstance(value, str) else "input_ids"
        first_field = first_field or field
        if field != first_field:
            raise UserError(
                f"{place} is of another kind than the documents before it. Give only text, or only"
                " token ids."
            )
        line = json.dumps({field: value}, ensure_ascii=False, separators=(",", ":"))
        if len(line) > MAX_RECORD_LENGTH:
            raise too_long(place, MAX_RECORD_LENGTH)
        yield f"{line}\n".encode()


def _text_or_ids(document: Any, place: str) -> str | list[int]:
    if isinstance(document, str):
        require_whole_characters(document, place)
        return document
    if document is None or (isinstance(document, float) and math.isnan(document)):
        return ""
    if hasattr(document, "numpy"):  # A tensor.
        document = document.numpy()
    if isinstance(document, range) or hasattr(document, "tolist"):
        document = list(document) if isinstance(document, range) else document.tolist()
    if isinstance(document, list | tuple) and (not document or is_id_sequence(document)):
        return checked_ids(document, place)
    advice = _WHAT_IS_ACCEPTED
    if isinstance(document, int):
        advice = "To train on one sequence of token ids, put it in a list: [ids]."
    raise UserError(f"{place} is of type {type(document).__name__}: {document!r:.40}. {advice}")


def _with_clear_errors(documents: Iterable[Any]) -> Iterator[Any]:
    count = 0
    try:
        for document in documents:
            yield document
            count += 1
    except Exception as error:
        raise UserError(
            f"Reading the documents failed after {count:,} of them, with {type(error).__name__}:"
            f" {error}. Nothing was saved."
        ) from error
