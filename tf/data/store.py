"""The ids that were made of a corpus: a cache, whose folders are written once and never edited.

txl-prepared/tokens-KEY/    a vocabulary and ids. KEY is a hash of the recipe and the files
txl-prepared/default.json   which of them corpus-info.json and tfrecords/ describe
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..config.data import AT_THE_END, Recipe
from ..config.datasets import DATASETS
from ..console import log
from ..errors import UserError
from ..files import file_state, read_json, write_json
from ..migrate import VERSIONS
from ..vocabulary import Vocabulary
from .corpus_info import CorpusInfo, choose_cutoffs, fit_cutoffs
from .ids import IdFile, extend_checksum
from .paths import CorpusFolders, Place
from .sources import Sources
from .splitting import SplitText
from .tokenizing import Split, Tokenizer

Files = Mapping[str, Any]  # The state and the SHA-256 of each "part:name".

_MANIFEST, _DEFAULT = "manifest.json", "default.json"


@dataclasses.dataclass(frozen=True)
class Prepared:
    """One folder of ids. `ledger` has the bytes that were read, and those left out by reason."""

    folder: Path
    key: str
    recipe: Recipe
    sources: Files
    splits: dict[str, Split]
    vocab_size: int
    cutoffs: tuple[int, ...]
    ledger: tuple[int, dict[str, int]] | None

    @classmethod
    def load(cls, folder: Path) -> "Prepared":
        fix = f"Delete {folder}, and it is made again from the text."
        fields = {"key": str, "recipe": dict, "sources": dict, "splits": dict, "vocab_size": int}
        saved = read_json(folder / _MANIFEST, fields, fix=fix, format="manifest")
        try:
            splits = {name: Split(**split) for name, split in saved["splits"].items()}
            known = {(*file["state"], file["sha256"]) for file in saved["sources"].values()}
            if not (known and min(splits["train"].tokens, splits["valid"].tokens) > 0):
                raise ValueError
            read, left_out = saved["ledger"] or (0, {})
            return cls(
                folder,
                saved["key"],
                Recipe.of(saved["recipe"]),
                saved["sources"],
                splits,
                saved["vocab_size"],
                tuple(map(int, saved["cutoffs"])),
                (int(read), {why: int(size) for why, size in left_out.items()}) if read else None,
            )
        except (TypeError, KeyError, ValueError, AttributeError, OverflowError, UserError):
            raise UserError(f"{folder / _MANIFEST} is damaged. {fix}") from None

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.folder)

    @functools.cached_property
    def ids(self) -> dict[str, list[IdFile]]:
        splits = self.splits.items()
        return {name: [IdFile(self.folder / f) for f in split.files] for name, split in splits}

    def identity(self, name: str) -> str:
        """Changes when the split's ids do."""
        split = self.splits[name]
        return f"{split.tokens}-{self.key[:8] if split.checksum is None else split.checksum}"

    def has_tokens_of(self, vocabulary: Vocabulary) -> bool:
        with contextlib.suppress(OSError, UserError):
            same_size = self.vocab_size == len(vocabulary)
            return same_size and self.vocabulary.fingerprint == vocabulary.fingerprint
        return False

    @functools.cached_property
    def is_intact(self) -> bool:
        """Opens and reads every file. From then on they are safe from any other command."""
        with contextlib.suppress(OSError, UserError):
            if len(self.vocabulary) == self.vocab_size and all(map(self._holds, self.splits)):
                return True
        log.warning(f"The ids in {self.folder} are damaged, and must be made again from the text")
        return False

    def _holds(self, name: str) -> bool:
        split, checksum = self.splits[name], 0
        for block in (block for file in self.ids[name] for block in file.blocks()):
            checksum = extend_checksum(checksum, block)
            if split.checksum is None and not 0 <= block.min() <= block.max() < self.vocab_size:
                return False
        sizes = list(map(len, self.ids[name]))
        return sizes == list(split.files.values()) and split.checksum in (None, checksum)

    def report(self) -> None:
        kind = self.vocabulary.kind
        log.info(f"Vocabulary: {self.vocab_size} tokens ({self.recipe.dataset}, {kind})")
        fate = "left out" if self.vocabulary.unk_id is None else "read as <unk>"
        for name, split in self.splits.items():
            total = split.tokens + (split.unknown if self.vocabulary.unk_id is None else 0)
            unknown = f"{split.unknown} unknown ({split.unknown / total:.2%})"
            unknown += f", {fate}" * bool(split.unknown)
            log.info(f"{name}: {split.tokens} tokens, {unknown}")


def digests(files: Files) -> list[tuple[str, str]]:
    """Each file's part and content, in order."""
    return [(key.split(":")[0], file["sha256"]) for key, file in files.items()]


def text_digest(files: Files) -> str:
    """Equal for the same files, whatever their names and parts."""
    return _digest(sorted(digest for _, digest in digests(files)))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@functools.lru_cache(256)  # The members of an archive share its digest.
def _sha256(path: Path, *state: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class Store:
    """As it was at one moment. `own` is the corpus's corpus-info.json, and `given` the flag's.

    `own` describes the ids `main`. `default` is their recipe if `prepare` made them, which then
    stands in for flags that are left out. `chose_tokens` is whether its user named the tokens.
    """

    folders: CorpusFolders
    stored: Sequence[Prepared]
    main: Prepared | None
    default: Recipe | None
    chose_tokens: bool
    own: CorpusInfo | None
    own_path: Path | None
    given: CorpusInfo | None

    @classmethod
    def read(cls, folders: CorpusFolders) -> "Store":
        found = (sorted(place.prepared.glob(f"tokens*/{_MANIFEST}")) for place in folders.places)
        stored = [Prepared.load(p.parent) for paths in found for p in paths if not p.parent.suffix]
        note: dict[str, Any] = next(filter(None, map(_default_note, folders.places)), {})
        main = next((ids for ids in stored if ids.folder.name == note.get("ids")), None)
        default = main.recipe if main and note.get("remembered", True) else None
        chose = bool(default and note.get("chose_tokens", True))
        path = next((place.info for place in folders.places if place.info.exists()), None)
        own, given = (CorpusInfo.read(p) if p else None for p in (path, folders.given_info))
        return cls(folders, stored, main, default, chose, own, path, given)

    def set_default(self, ids: Prepared, chose_tokens: bool) -> None:
        note = {"version": VERSIONS["default"], "ids": ids.folder.name}
        write_json(self.folders.output.prepared / _DEFAULT, note | {"chose_tokens": chose_tokens})

    @property
    def dataset(self) -> str | None:
        stated = self.own or self.given or (self.main and self.main.recipe)
        return stated.dataset if stated else None

    def describe(self, paths: Iterable[tuple[str, Path]]) -> Files:
        """A file that is as some manifest knows it is not read again."""
        known = {(k, *file["state"]): file for i in self.stored for k, file in i.sources.items()}
        files = {}
        for key, path in paths:
            file = known.get((key, *(state := file_state(path))))
            files[key] = file or {"state": state, "sha256": _sha256(path, *state)}
        return files

    def files_of(self, sources: Sources) -> Files:
        parts = sources.parts.items()
        return self.describe((f"{p}:{n}", file.path) for p, fs in parts for n, file in fs.items())

    def has_the_files_of(self, ids: Prepared) -> bool:
        """Whether they are there and unchanged, whatever lies beside them."""
        text = self.folders.text
        paths = {k: text / k.partition(":")[2] if text.is_dir() else text for k in ids.sources}
        there = all(map(Path.is_file, paths.values()))
        return there and digests(self.describe(paths.items())) == digests(ids.sources)

    def find(self, recipe: Recipe, files: Files | None) -> Prepared | None:
        """With None for `files`, of any text. The default's then comes first."""
        for ids in filter(None, [self.main, *self.stored]):
            fits = ids.recipe == recipe and (not files or digests(ids.sources) == digests(files))
            if fits and ids.is_intact:
                return ids
        return None

    def make(
        self,
        recipe: Recipe,
        given: Vocabulary | None,
        sources: Sources,
        files: Files,
        *,
        read_only: bool,
        processes: int,
    ) -> Prepared:
        """Many processes may call this at once. If `read_only`, the ids live on as open files."""
        key, folders = _digest([vars(recipe), digests(files)]), self.folders
        target = folders.output.prepared / f"tokens-{key[:12]}"
        with contextlib.ExitStack() as stack:
            if read_only:
                draft = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            else:
                stack.enter_context(folders.lock())
                if target.exists() and target not in (ids.folder for ids in self.stored):
                    with contextlib.suppress(FileNotFoundError):
                        return Prepared.load(target)  # Another process has made them meanwhile.
                draft = target.with_name(".draft")
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                stack.callback(shutil.rmtree, draft, ignore_errors=True)
            changed = any(ids.recipe == recipe and ids.folder != target for ids in self.stored)
            elsewhere = folders.output != folders.home and not read_only
            log.info(
                f"{'Reading' if read_only else 'Preparing'} {folders.text} as {recipe.dataset}"
                + " again, as its text has changed" * changed
                + f" (read-only, so into {folders.output.root})" * elsewhere
            )
            fields = self._fill(draft, recipe, given, sources, processes)
            if self.files_of(sources) != files:
                raise UserError(f"{folders.text} changed while it was read. Run the command again.")
            manifest = {"version": VERSIONS["manifest"], "key": key, "recipe": vars(recipe)}
            write_json(draft / _MANIFEST, manifest | {"sources": files} | fields)
            if not read_only:
                shutil.rmtree(target, ignore_errors=True)  # Damaged ids.
                draft = draft.rename(target)
            ids = Prepared.load(draft)
            _ = ids.ids, ids.vocabulary  # Opened while they are there.
            return ids

    def _fill(
        self,
        folder: Path,
        recipe: Recipe,
        given: Vocabulary | None,
        sources: Sources,
        processes: int,
    ) -> dict[str, Any]:
        """Writes the vocabulary and the ids, and returns what the manifest says of them."""
        text, ledger = None, None
        if recipe.dataset == "custom":
            text = self._split(folder, recipe, sources)
            ledger = text.ledger.read, text.ledger.left_out
        vocabulary, splits, counts = Tokenizer(sources, text, recipe, folder, processes).run(given)
        vocabulary.save(folder)
        cutoffs, usual = vocabulary.cutoffs, DATASETS[recipe.dataset or "custom"].cutoffs
        if cutoffs is None:
            cutoffs = choose_cutoffs(counts) if text else fit_cutoffs(usual, len(vocabulary))
            if usual and usual[-1] >= len(vocabulary):
                log.info(
                    f"The cutoffs of {recipe.dataset}, {list(usual)}, do not fit a vocabulary of"
                    f" {len(vocabulary)}; those that fit are {list(cutoffs)}"
                )
        fields = {"splits": {name: vars(split) for name, split in splits.items()}}
        return fields | {"vocab_size": len(vocabulary), "cutoffs": cutoffs, "ledger": ledger}

    def _split(self, folder: Path, recipe: Recipe, sources: Sources) -> SplitText:
        earlier = None
        if before := next((ids for ids in self.stored if ids.key == recipe.held_out), None):
            earlier = {p.stem: np.fromfile(p, "<u4") for p in before.folder.glob("*.hashes")}
        text = SplitText(sources, recipe, folder, earlier, recipe.held_out == AT_THE_END)
        if text.repeats_itself and before:
            raise UserError(
                f"None of the text that this run held out is still in {sources.path}, so no"
                " validation would be fair. Restore it, or start a new run with --warm_start_path."
            )
        if text.repeats_itself:
            log.warning("The text only repeats itself, so its held-out scores will mean little")
        if text.documents > 1:
            lists = ", as sorted lines are a list (--documents=files if not)" * bool(text.lists)
            log.info(f"The text has {text.documents:,} documents{lists}")
        for split, hashes in text.hashes.items():
            hashes.astype("<u4").tofile(folder / f"{split}.hashes")
        return text


def _default_note(place: Place) -> dict[str, Any] | None:
    if (path := place.prepared / _DEFAULT).exists():
        return read_json(path, {"ids": str}, fix="Delete it, and run `prepare`.", format="default")
    if (
        path := place.prepared / "tokens" / _MANIFEST
    ).exists():  # Where releases had their default.
        return read_json(path, {}, fix="Delete its folder.", format="manifest") | {"ids": "tokens"}
    return None
