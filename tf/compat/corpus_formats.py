"""The formats of prepared corpora and vocabularies, with the upgrades from earlier releases."""

import re
from pathlib import Path
from typing import Any

from ..system.files import digest
from .corpus_splits import BLOCKS_OF_1_2, END_OF_TEXT
from .stored_format import Fields, StoredFormat

_WORD_WITH_PUNCTUATION = re.compile(r"^(?:\S*[^\W\d_]{2}[,;!?]|[^\W\d_]{3,}\.)$", re.MULTILINE)


def _vocabulary_1(fields: Fields, folder: Path) -> Fields:
    """1.0, which wrote no `keeps_cr`, gave the style wikitext to raw prose too."""
    if "keeps_cr" in fields or fields["style"] != "wikitext":
        return fields
    text = (folder / "vocabulary.txt").read_text(encoding="utf-8")
    tokens = set(text.split("\n"))
    lone_marks = len(tokens & set(",.;!?"))
    is_prose = "@-@" not in tokens and len(_WORD_WITH_PUNCTUATION.findall(text)) > lone_marks
    return fields | {"style": "plain"} if is_prose else fields


def _manifest_1(fields: Fields, folder: Path) -> Fields:
    """Its ids had no checksum, and its flags always stood in for those that were left out."""
    splits = {name: split | {"checksum": None} for name, split in fields["splits"].items()}
    return {"remembered": True} | fields | {"splits": splits}


def _manifest_2(fields: Fields, folder: Path) -> Fields:
    """It listed its files as "PART:NAME", each with a digest. `listed` keeps that list."""
    sources = fields["sources"]
    part_digests = [(key.split(":")[0], file["sha256"]) for key, file in sources.items()]
    text = {
        "stamp": digest([digest([key, file["state"]]) for key, file in sources.items()]),
        "whole": digest(sorted(sha for _, sha in part_digests)),
        "parts": {
            part: digest([sha for its_part, sha in part_digests if its_part == part])
            for part in dict(part_digests)
        },
    }
    return fields | {
        "key": digest([fields["recipe"], part_digests]),
        "recipe": upgrade_corpus_settings_2(fields["recipe"]),
        "text": text,
        "listed": {key.partition(":")[2]: file["sha256"] for key, file in sources.items()},
        "unknown_share": 0.0,
    }


def _manifest_3(fields: Fields, folder: Path) -> Fields:
    """A user's text was read by other rules, so a new run must not take these ids for its own."""
    settings = fields["recipe"]
    if settings["dataset"] == "custom" and settings["held_out"] != END_OF_TEXT:
        settings = settings | {"held_out": BLOCKS_OF_1_2}
    return fields | {
        "recipe": settings | {"adds_document_end": settings.get("grows")},
        "parts": list(fields["text"]["parts"]),
        "overlap": {},
        "summary": None,
    }


def upgrade_corpus_settings_2(flags: Fields) -> Fields:
    """A user's text was held out at its end, and --text_field was one name."""
    field = flags.get("text_field")
    is_custom = flags.get("dataset", "custom") == "custom"
    return flags | {"text_field": field and [field], "held_out": END_OF_TEXT if is_custom else None}


def released_default_ids(prepared_folder: Path) -> dict[str, Any] | None:
    """Returns what default.json would say of a corpus from 1.0 or 1.1, which had no such file.

    Their default ids were those in the folder `tokens`.
    """
    path = prepared_folder / "tokens" / "manifest.json"
    if not path.exists():
        return None
    manifest = MANIFEST_FORMAT.read(path, {}, fix="Delete its folder.")
    return {"ids": "tokens", "remembered": manifest.get("remembered", True)}


VOCABULARY_FORMAT = StoredFormat(3, {1: _vocabulary_1})  # vocabulary.json
MANIFEST_FORMAT = StoredFormat(4, {1: _manifest_1, 2: _manifest_2, 3: _manifest_3})  # manifest.json
DEFAULT_IDS_FORMAT = StoredFormat(1)  # txl-prepared/default.json
RECORD_INDEX_FORMAT = StoredFormat(1)  # txl-prepared/indexes/*.json
