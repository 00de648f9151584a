"""A versioned file format: refuses newer files, and upgrades older ones as they are read."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..system.errors import UserError
from ..system.files import read_json_object, require_fields

Fields = dict[str, Any]
# Turns the fields of one version into those of the next. It also gets the file's folder.
Upgrade = Callable[[Fields, Path], Fields]


@dataclasses.dataclass(frozen=True)
class StoredFormat:
    """One of the formats that this package writes.

    `version` is the version that this release writes. `upgrades` is keyed by the version that each
    function upgrades from. A version that only adds to the one before it needs no entry.
    """

    version: int
    upgrades: Mapping[int, Upgrade] = dataclasses.field(default_factory=dict)

    def read(self, path: Path, fields: Mapping[str, type], *, fix: str) -> Fields:
        """Returns a JSON file's content in today's version. The file itself is not changed.

        `fields` names the keys that it must have, with their types. `fix` tells the user what to
        do if the file is damaged.
        """
        content = self.upgrade(read_json_object(path, fix=fix), path, fix=fix)
        require_fields(content, fields, path, fix=fix)
        return content

    def upgrade(self, content: Fields, path: Path, *, fix: str) -> Fields:
        """Returns the `content` of the file at `path` as this release would have written it."""
        version = content.get("format_version", content.get("version"))
        if type(version) is not int or version < 1:
            raise UserError(f"{path} states no format version. {fix}")
        self.refuse_if_newer(version, path)
        try:
            for old_version in range(version, self.version):
                if old_version in self.upgrades:
                    content = self.upgrades[old_version](content, path.parent)
        except (KeyError, TypeError, AttributeError, ValueError):
            raise UserError(f"{path} is damaged. {fix}") from None
        return content

    def refuse_if_newer(self, version: int, path: Path) -> None:
        if version > self.version:
            raise UserError(
                f"{path} has format version {version}, and this release reads up to"
                f" {self.version}. Upgrade transformer-xl."
            )
