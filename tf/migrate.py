"""Files of earlier releases are mended here, in memory, and nothing else looks at a version."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .errors import UserError

Fields = dict[str, Any]
VERSIONS = {"model": 3, "history": 2, "checkpoint": 2, "export": 2, "onnx": 1}
VERSIONS |= {"manifest": 3, "vocabulary": 2, "default": 1, "index": 1}


def digest(items: Iterable[Any]) -> str:
    """Of the items as a JSON list. Stored files have it, so it must never change."""
    sha = hashlib.sha256(b"[")
    for number, item in enumerate(items):
        sha.update(b", " * bool(number) + json.dumps(item).encode())
    sha.update(b"]")
    return sha.hexdigest()


def require_known(format: str, version: int, path: Path) -> None:
    if version > VERSIONS[format]:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to"
            f" {VERSIONS[format]}. Upgrade transformer-xl."
        )


def current(format: str, fields: Fields, path: Path, fix: str) -> Fields:
    """The `fields` of the file at `path`, as this release would have written them."""
    version = fields.get("format_version", fields.get("version"))
    if type(version) is not int or version < 1:
        raise UserError(f"{path} states no format version. {fix}")
    require_known(format, version, path)
    try:
        for old in range(version, VERSIONS[format]):
            if step := _STEPS.get((format, old)):
                fields = step(fields, path.parent)
    except (KeyError, TypeError, AttributeError, ValueError):
        raise UserError(f"{path} is damaged. {fix}") from None
    return fields


def history(text: str, path: Path) -> list[Any]:
    """Its rows. Each has its line, in version 1's report and in a file that was cut short."""
    with contextlib.suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
        return list(current("history", json.loads(text), path, "Delete it.")["rows"])
    rows = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            rows.append(json.loads(line[line.index("{") :].rstrip(",")))
    return rows


def _vocabulary_1(fields: Fields, folder: Path) -> Fields:
    """The first release, which noted no line ends, took any three files for WikiText."""
    return fields | {"may_be_prose": "keeps_cr" not in fields}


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
        fields["corpus"]["settings"] = _recipe_2(settings)
    return fields


def _manifest_1(fields: Fields, folder: Path) -> Fields:
    """Its ids had no checksum, and their recipe always stood in for flags that were left out."""
    splits = {name: split | {"checksum": None} for name, split in fields["splits"].items()}
    return {"remembered": True} | fields | {"splits": splits}


def _manifest_2(fields: Fields, folder: Path) -> Fields:
    """It listed its files, which tells the release's choice of them from today's."""
    files = fields["sources"]
    digests = [(key.split(":")[0], file["sha256"]) for key, file in files.items()]
    text = {
        "stamp": digest([digest([key, file["state"]]) for key, file in files.items()]),
        "whole": digest(sorted(sha for _, sha in digests)),
        "parts": {part: digest([sha for p, sha in digests if p == part]) for part in dict(digests)},
    }
    listed = {key.partition(":")[2]: file["sha256"] for key, file in files.items()}
    new = {"key": digest([fields["recipe"], digests]), "recipe": _recipe_2(fields["recipe"])}
    return fields | new | {"text": text, "listed": listed, "ledger": {}, "unknown_share": 0.0}


def _recipe_2(flags: Fields) -> Fields:
    """A user's text was held out at its end, and --text_field was one name."""
    field, is_custom = flags.get("text_field"), flags.get("dataset", "custom") == "custom"
    return flags | {"text_field": field and [field], "held_out": "end" if is_custom else None}


# What turns each version into the next. A version that only adds to the one before needs nothing.
_STEPS: dict[tuple[str, int], Callable[[Fields, Path], Fields]] = {
    ("vocabulary", 1): _vocabulary_1,
    ("model", 1): _model_1,
    ("model", 2): _model_2,
    ("manifest", 1): _manifest_1,
    ("manifest", 2): _manifest_2,
}
