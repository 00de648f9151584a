"""The formats of model folders and exports, with the upgrades from earlier releases."""

import contextlib
import json
from pathlib import Path
from typing import Any

from .corpus_formats import upgrade_corpus_settings_2
from .stored_format import Fields, StoredFormat


def history_rows(text: str, path: Path) -> list[Any]:
    """Returns the rows in the `text` of the history.json at `path`, without checking them."""
    with contextlib.suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
        content = HISTORY_FORMAT.upgrade(json.loads(text), path, fix="Delete it.")
        return list(content["rows"])

    # Version 1 was a copy of the report, and not JSON as a whole. Nor is a file that was cut short.
    # In both, each row has a line of its own.
    rows = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            rows.append(json.loads(line[line.index("{") :].rstrip(",")))
    return rows


def _upgrade_model_1(fields: Fields, folder: Path) -> Fields:
    """Version 1, of release 1.0.0, recorded neither its corpus nor --keep_checkpoints."""
    upgraded = fields | {"places": {}, "corpus": {}, "written_by": "1.0.0"}
    if fields["training"]:
        # A resume must not delete checkpoints that the user asked to keep.
        checkpoints = len(list(folder.glob("model.ckpt-*.index")))
        upgraded["training"] = {"keep_checkpoints": max(3, checkpoints)} | fields["training"]
        upgraded["corpus"] = {"settings": {"text_field": None}}
    return upgraded


def _upgrade_model_2(fields: Fields, folder: Path) -> Fields:
    """Version 2 had no CPU workers, no flags for the evaluation context, and one --text_field."""
    flags = dict(fields["training"])
    if flags:
        flags["shares"] = 0
    context = fields["context"]
    if any(flags.get(name, value) != value for name, value in context.items()):
        flags |= {f"eval_{name}": value for name, value in context.items()}
    if flags.get("text_field"):
        flags["text_field"] = [flags["text_field"]]

    corpus = dict(fields.get("corpus", {}))
    if corpus.get("settings"):
        corpus["settings"] = upgrade_corpus_settings_2(corpus["settings"])
    return fields | {"training": flags, "corpus": corpus}


def _upgrade_model_3(fields: Fields, folder: Path) -> Fields:
    """Version 3 had no list of what resumes changed. Only a schedule extension left a trace."""
    extension = fields.get("stretch")
    return fields | {"changed_at": {"minutes": extension["start"]} if extension else {}}


# model.json. Version 4 also added the final validation's score, and the match model.
MODEL_FORMAT = StoredFormat(4, {1: _upgrade_model_1, 2: _upgrade_model_2, 3: _upgrade_model_3})
HISTORY_FORMAT = StoredFormat(2)  # history.json
# The keys under run/ in a checkpoint. Version 3 added the match model to the architecture.
CHECKPOINT_FORMAT = StoredFormat(3)
SAVED_MODEL_FORMAT = StoredFormat(2)  # A SavedModel's assets/export.json
ONNX_FORMAT = StoredFormat(1)  # onnx.json
