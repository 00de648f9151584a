"""What was made of a corpus: a cache of ids, whose folders are written once and never edited.

corpus-info.json, tfrecords/   the original's files, which only `prepare` writes
txl-prepared/default.json      which ids those describe
txl-prepared/tokens-KEY/       a vocabulary and ids. KEY is a hash of the recipe and the text
txl-prepared/records-KEY/      their records, while corpus-info.json describes others
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import google_crc32c
import numpy as np

from ..compat.corpus_formats import DEFAULT_IDS_FORMAT, MANIFEST_FORMAT
from ..config.corpus_options import MAX_VOCABULARY, DataPaths, Recipe
from ..system.console import log
from ..system.errors import UserError
from ..system.files import digest, is_writable, read_json, user_cache, write_json
from ..vocabulary import Vocabulary, checked_cutoffs, fit_cutoffs
from .batches import Ids, OpenFile
from .sources import Digests, Sources, file_digest

_INFO, _OURS = "corpus-info.json", "txl-prepared"
_MANIFEST, _DEFAULT = "manifest.json", "default.json"


class CorpusInfo(NamedTuple):
    """corpus-info.json. `cutoffs` is empty, or runs from 0 to `vocab_size`."""

    vocab_size: int
    cutoffs: tuple[int, ...]
    dataset: str

    @classmethod
    def read(cls, path: Path) -> "CorpusInfo":
        fix = "Mend it, or delete it and run `prepare` to make it again."
        fields = read_json(path, {"vocab_size": int, "cutoffs": list, "dataset": str}, fix=fix)
        if not 0 < (size := fields["vocab_size"]) <= MAX_VOCABULARY:
            raise UserError(f'{path} needs a "vocab_size" from 1 to {MAX_VOCABULARY:,}. {fix}')
        cutoffs = checked_cutoffs(fields["cutoffs"], size, f"The cutoffs in {path}")
        return cls(size, cutoffs, fields["dataset"])

    def with_cutoffs(self, typed: tuple[int, ...] | None) -> "CorpusInfo":
        if typed is None:
            return self
        return self._replace(cutoffs=checked_cutoffs(typed, self.vocab_size, "--cutoffs"))


class Split(NamedTuple):
    """`files` maps the name of each file of ids to its length. Only lm1b's train has several."""

    files: dict[str, int]
    unknown: int
    text_bytes: int | None
    checksum: int | None

    @property
    def tokens(self) -> int:
        return sum(self.files.values())


class Prepared:
    """One folder of ids, as its manifest describes it."""

    def __init__(self, folder: Path) -> None:
        fix = f"Delete {folder}, and it is made again from the text."
        fields = {"key": str, "vocab_size": int, "unknown_share": float}
        saved = MANIFEST_FORMAT.read(folder / _MANIFEST, fields, fix=fix)
        self.folder, self.key, self.vocab_size = folder, saved["key"], saved["vocab_size"]
        self.unknown_share: float = saved["unknown_share"]
        try:
            self.recipe, self.text = Recipe.read(saved["recipe"]), Digests(**saved["text"])
            self.splits = {name: Split(**split) for name, split in saved["splits"].items()}
            self.cutoffs = tuple(map(int, saved["cutoffs"]))
            self.ledger = {why: int(size) for why, size in saved["ledger"].items()}
            self.listed: dict[str, str] = dict(saved.get("listed", {}))
            if min(self.splits["train"].tokens, self.splits["valid"].tokens) < 1:
                raise ValueError
        except (TypeError, KeyError, ValueError, AttributeError, OverflowError, UserError):
            raise UserError(f"{folder / _MANIFEST} is damaged. {fix}") from None

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.folder)

    @functools.cached_property
    def files(self) -> dict[str, list[OpenFile]]:
        splits = self.splits.items()
        return {name: [OpenFile(self.folder / f) for f in split.files] for name, split in splits}

    def ids(self, split: str) -> Ids:
        return Ids(self.files[split], self.vocabulary.document_end_id if split == "train" else None)

    def identity(self, name: str) -> str:
        """Changes when the split's ids do."""
        split = self.splits[name]
        return f"{split.tokens}-{self.key[:8] if split.checksum is None else split.checksum}"

    @functools.cached_property
    def is_intact(self) -> bool:
        """Opens and reads every file. From then on they are safe from any other command."""
        with contextlib.suppress(OSError, ValueError, UserError):
            if len(self.vocabulary) == self.vocab_size and all(map(self._holds, self.splits)):
                return True
        log.warning(f"The ids in {self.folder} are damaged, and must be made again from the text")
        return False

    def _holds(self, name: str) -> bool:
        split, ids = self.splits[name], self.ids(name)
        if len(ids) != split.tokens:
            return False
        if split.checksum is None:
            return all(0 <= block.min() <= block.max() < self.vocab_size for block in ids.blocks())
        return split.checksum == self._checksum(name, split.tokens)

    def trains_first_on(self, tokens: int, checksum: str) -> bool:
        """Their last may have been a line end that only closed a text of words."""
        end = np.array(self.vocabulary.eos_id or 0, "<i4").tobytes()
        closed = google_crc32c.extend(self._checksum("train", max(0, tokens - 1)), end)
        return checksum in (str(self._checksum("train", tokens)), str(closed))

    def _checksum(self, name: str, tokens: int) -> int:
        """Of the first so many."""
        found = 0
        for block in self.ids(name).blocks():
            found = google_crc32c.extend(found, block[:tokens].tobytes())
            tokens = max(0, tokens - len(block))
        return found

    def report(self) -> None:
        kind, drops = self.vocabulary.kind, self.vocabulary.unk_id is None
        log.info(f"Vocabulary: {self.vocab_size} tokens ({self.recipe.dataset}, {kind})")
        for name, split in self.splits.items():
            share = split.unknown / (split.tokens + split.unknown * drops)
            fate = (", left out" if drops else ", read as <unk>") * bool(share)
            log.info(f"{name}: {split.tokens} tokens, {split.unknown} unknown ({share:.2%}){fate}")


class Place(NamedTuple):
    """Where one set of records lies, with its record_info files and our indexes."""

    root: Path
    records: Path
    infos: Path
    indexes: Path

    def record_info(self, name: str) -> Path:
        return self.infos / f"record_info-{name}.json"

    def record_names(self) -> list[str]:
        return [path.stem.partition("-")[2] for path in self.infos.glob("record_info-*.json")]

    def aside(self, ids: Prepared) -> "Place":
        folder = self.root / _OURS / ids.folder.name.replace("tokens", "records")
        return Place(self.root, folder, folder, folder / "indexes")


class Store:
    """A corpus as it was at one moment. New files go to `output`, the first of its `places`.

    `own` is its corpus-info.json, which describes the ids `main`, and `given` the flag's. If
    `prepare` made those ids, their recipe is the `default` for flags that are left out.
    """

    def __init__(self, paths: DataPaths) -> None:
        self.text, self.places = _locate(paths)
        self.output, roots = self.places[0], [place.root for place in self.places]
        manifests = [p for root in roots for p in sorted(root.glob(f"{_OURS}/tokens*/{_MANIFEST}"))]
        self.stored = [Prepared(path.parent) for path in manifests if not path.parent.suffix]
        note = next(filter(None, map(_default_note, roots)), dict[str, Any]())
        self.main = next((ids for ids in self.stored if ids.folder.name == note.get("ids")), None)
        self.default = self.main.recipe if self.main and note.get("remembered", True) else None
        self.chose_tokens = bool(self.default and note.get("chose_tokens", True))

        self.own_path = next((root / _INFO for root in roots if (root / _INFO).exists()), None)
        self.own = CorpusInfo.read(self.own_path) if self.own_path else None
        self.given_path, self.given = _absolute(paths.corpus_info_path), None
        if paths.corpus_info_path and self.given_path.resolve() != (roots[-1] / _INFO).resolve():
            if not self.given_path.is_file():
                raise UserError(f"--corpus_info_path names {self.given_path}, which is not a file.")
            self.given = CorpusInfo.read(self.given_path)
        stated = self.own or self.given or (self.main and self.main.recipe)
        self.dataset = stated.dataset if stated else None

    def is_the_originals(self, ids: Prepared | None) -> bool:
        """Whether corpus-info.json is not from our `prepare`, and so must be meant for `ids`."""
        if self.main or not (self.own and ids) or ids.recipe.vocabulary:
            return False
        return self.own.dataset == ids.recipe.dataset != "custom"

    def info_of(self, ids: Prepared) -> CorpusInfo:
        """Cutoffs in corpus-info.json that we did not choose are kept, as far as they fit."""
        own, main, cutoffs, size = self.own, self.main, ids.cutoffs, ids.vocab_size
        recipe = main and dataclasses.replace(main.recipe, held_out=ids.recipe.held_out)
        is_edited = own and main and recipe == ids.recipe and own.cutoffs != main.cutoffs
        if own and (is_edited or self.is_the_originals(ids)):
            cutoffs = own.cutoffs if own.vocab_size == size else fit_cutoffs(own.cutoffs[:-1], size)
        return CorpusInfo(size, cutoffs, ids.recipe.dataset or "custom")

    def set_default(self, ids: Prepared, info: CorpusInfo, chose_tokens: bool) -> None:
        if info != self.own:
            write_json(self.output.root / _INFO, info._asdict())
        note = {"version": DEFAULT_IDS_FORMAT.version, "ids": ids.folder.name}
        write_json(self.output.root / _OURS / _DEFAULT, note | {"chose_tokens": chose_tokens})

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Held while anything is made, so that many ranks make it once. It may be taken again."""
        lock = filelock.FileLock(self.output.root / _OURS / "lock", is_singleton=True)
        try:
            held = lock.acquire(timeout=5)
        except filelock.Timeout:
            log.info(f"Waiting for another process that is preparing {self.text}")
            held = lock.acquire()
        with held:
            yield

    def digests(self, sources: Sources) -> Digests:
        """Files that are as some manifest knows them are not read again."""
        stamp = sources.stamp()
        known = (ids.text for ids in self.stored if ids.text.stamp == stamp)
        return next(known, None) or sources.digests(stamp)

    def has_listed_files(self, ids: Prepared) -> bool:
        """Whether the files that a release chose are unchanged, whatever lies beside them."""
        paths = (self.text / name if self.text.is_dir() else self.text for name in ids.listed)
        digests = [path.is_file() and file_digest(path) for path in paths]
        return bool(digests) and digests == list(ids.listed.values())

    def find(self, recipe: Recipe, text: Digests | None) -> Prepared | None:
        """With None, of any text. The default's then comes first."""
        found = (ids for ids in (self.main, *self.stored) if ids and ids.recipe == recipe)
        return next(
            (i for i in found if (text or i.text).parts == i.text.parts and i.is_intact), None
        )

    def add(
        self, recipe: Recipe, text: Digests, fill: Callable[[Path], dict[str, Any]], read_only: bool
    ) -> Prepared:
        """`fill` writes ids into a folder. If `read_only`, they live on only as open files."""
        key = digest([vars(recipe), text.parts])
        target = self.output.root / _OURS / f"tokens-{key[:12]}"
        with contextlib.ExitStack() as stack:
            if read_only:
                draft = Path(tempfile.mkdtemp())
            else:
                stack.enter_context(self.lock())
                if (target / _MANIFEST).exists() and all(i.folder != target for i in self.stored):
                    return Prepared(target)  # Another process has made them meanwhile.
                shutil.rmtree(draft := target.with_name(".draft"), ignore_errors=True)
                draft.mkdir()
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
            changed = any(ids.recipe == recipe and ids.folder != target for ids in self.stored)
            elsewhere = len(self.places) > 1 and not read_only
            log.info(
                f"{'Reading' if read_only else 'Preparing'} {self.text} as {recipe.dataset}"
                + " again, as its text has changed" * changed
                + f" (read-only, so into {self.output.root})" * elsewhere
            )
            about = {"version": MANIFEST_FORMAT.version, "key": key, "recipe": vars(recipe)}
            write_json(draft / _MANIFEST, about | {"text": text._asdict()} | fill(draft))
            if not read_only:
                shutil.rmtree(target, ignore_errors=True)  # Damaged ids.
                draft = draft.rename(target)
            ids = Prepared(draft)
            _ = ids.files, ids.vocabulary  # Opened while they are there.
            return ids


def _locate(paths: DataPaths) -> tuple[Path, list[Place]]:
    """The text, and its own place. For a read-only corpus, one in the user's cache comes first."""
    if not paths.data_dir:
        raise UserError("--data_dir is needed: a corpus folder, or a text file.")
    root = given = _absolute(paths.data_dir)
    if given.is_file():
        root = given.with_name(f"{given.name}.prepared")
    elif given.exists() and not given.is_dir():
        raise UserError(f"{given} is a pipe or a device. Save the text in a file first.")
    records = root / "tfrecords"
    if root.name == "tfrecords" or any(root.glob("*.bsz-*.tlen-*.tfrecords")):
        root, records = root if (root / _INFO).exists() else root.parent, root
    is_beside = root.suffix == ".prepared" and root.with_suffix("").is_file()
    if not (text := root.with_suffix("") if is_beside else root).exists():
        raise UserError(
            f"{text} does not exist. Check --data_dir; `bash getdata.sh` downloads the standard"
            " data sets."
        )
    infos = _absolute(paths.record_info_dir) if paths.record_info_dir else records
    home = Place(root, records, infos, root / _OURS / "indexes")
    if all(map(is_writable, (root, records, infos, root / _OURS))):
        return text, [home]
    spare = Path(tempfile.gettempdir(), f"transformer-xl-{os.getuid()}")
    name = f"{records.parent.name}-{hashlib.sha256(bytes(records.resolve())).hexdigest()[:16]}"
    root = (user_cache() if is_writable(user_cache()) else spare) / name
    return text, [
        Place(root, root / "tfrecords", root / "tfrecords", root / _OURS / "indexes"),
        home,
    ]


def _absolute(path: str) -> Path:
    # Links stay as they are: the folder above a linked `tfrecords` is the one the user sees.
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _default_note(root: Path) -> dict[str, Any] | None:
    if (path := root / _OURS / _DEFAULT).exists():
        return DEFAULT_IDS_FORMAT.read(path, {"ids": str}, fix="Delete it, and run `prepare`.")
    if (path := root / _OURS / "tokens" / _MANIFEST).exists():  # Where releases had their default.
        return MANIFEST_FORMAT.read(path, {}, fix="Delete its folder.") | {"ids": "tokens"}
    return None
