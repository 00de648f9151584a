"""The formats of model folders and exports, with the upgrades from earlier releases."""

import contextlib
import json
from pathlib import Path
from typing import Any

from .corpus_formats import upgrade_corpus_settings_2
from .stored_format import Fields, StoredFormat


def history(text: str, path: Path) -> list[Any]:
    """Its rows. Each has its line, in version 1's report and in a file that was cut short."""
    with contextlib.suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
        return list(HISTORY_FORMAT.upgrade(json.loads(text), path, fix="Delete it.")["rows"])
    rows = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            rows.append(json.loads(line[line.index("{") :].rstrip(",")))
    return rows


def _model_1(fields: Fields, folder: Path) -> Fields:
    """It recorded neither its corpus nor --keep_checkpoints, and no checkpoint may be lost."""
    kept = max(3, len(list(folder.glob("model.ckpt-*.index"))))
    training = fields["training"] and {"keep_checkpoints": kept} | fields["training"]
    corpus = {"settings": {"text_field": None}} if training else {}
    return fields | {"training": training, "places": {}, "corpus": corpus, "written_by": "1.0.0"}


def _model_2(fields: Fields, folder: Path) -> Fields:
    """The evaluation context had no flags, and every run went layer by layer."""
    flags, context = fields["training"], fields["context"]
    flags |= {"shares": 0} if flags else {}
    if any(flags.get(name, value) != value for name, value in context.items()):
        flags |= {f"eval_{name}": value for name, value in context.items()}
    flags |= {"text_field": [flags["text_field"]]} if flags.get("text_field") else {}
    if settings := fields.get("corpus", {}).get("settings"):
        fields["corpus"]["settings"] = upgrade_corpus_settings_2(settings)
    return fields


MODEL_FORMAT = StoredFormat(3, {1: _model_1, 2: _model_2})  # model.json
HISTORY_FORMAT = StoredFormat(2)  # history.json
CHECKPOINT_FORMAT = StoredFormat(2)  # The keys under run/ in a checkpoint.
SAVED_MODEL_FORMAT = StoredFormat(2)  # A SavedModel's assets/export.json
ONNX_FORMAT = StoredFormat(1)  # onnx.json
