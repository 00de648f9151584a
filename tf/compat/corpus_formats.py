"""The formats of prepared corpora and vocabularies, with the upgrades from earlier releases."""

from pathlib import Path

from ..system.files import digest
from .stored_format import Fields, StoredFormat


def _vocabulary_1(fields: Fields, folder: Path) -> Fields:
    """The first release, which noted no line ends, took any three files for WikiText."""
    return fields | {"may_be_prose": "keeps_cr" not in fields}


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
    new = {
        "key": digest([fields["recipe"], digests]),
        "recipe": upgrade_corpus_settings_2(fields["recipe"]),
    }
    return fields | new | {"text": text, "listed": listed, "ledger": {}, "unknown_share": 0.0}


def upgrade_corpus_settings_2(flags: Fields) -> Fields:
    """A user's text was held out at its end, and --text_field was one name."""
    field, is_custom = flags.get("text_field"), flags.get("dataset", "custom") == "custom"
    return flags | {"text_field": field and [field], "held_out": "end" if is_custom else None}


VOCABULARY_FORMAT = StoredFormat(2, {1: _vocabulary_1})  # vocabulary.json
MANIFEST_FORMAT = StoredFormat(3, {1: _manifest_1, 2: _manifest_2})  # manifest.json
DEFAULT_IDS_FORMAT = StoredFormat(1)  # txl-prepared/default.json
RECORD_INDEX_FORMAT = StoredFormat(1)  # txl-prepared/indexes/*.json
