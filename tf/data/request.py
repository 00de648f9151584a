"""Which ids a command means: its flags say, then its model's record, then what `prepare` left."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..config.data import AT_THE_END, TOKEN_FLAGS, CorpusConfig, Recipe, codec_name
from ..config.datasets import DATASETS, SPLITS
from ..console import log
from ..errors import UserError
from ..text.files import TextFile
from ..text.wikitext import is_prose
from ..vocabulary import Vocabulary
from .sources import MissingText, Sources, find_sources
from .store import Files, Prepared, Store, digests, text_digest

_OF_OWN_TEXT = ("text_field", "plain_text", "documents", "files")
_READING = ("dataset", "encoding", *_OF_OWN_TEXT)  # What the tokens do not decide.
_LIMITS = ("min_count", "max_vocab")
_OF_WORDS = ("wt103", "wt2", "ptb")  # The standard data sets whose files any tokenizer can read.


class Request:
    """`recipe` says how to make the ids, with the tokens of `given` if there is one.

    `is_own` is whether this is the text of `model`, however it was edited or moved since, and
    `trained` are the ids that the model was trained on, if they are still there.
    """

    def __init__(
        self,
        store: Store,
        config: CorpusConfig,
        model: Vocabulary | None = None,
        recorded: Mapping[str, Any] | None = None,
        *,
        fine_tuning: bool = False,
        preparing: bool = False,
    ) -> None:
        self.store, self.model, self.recorded = store, model, dict(recorded or {})
        self._fine_tuning, self.preparing = fine_tuning, preparing
        self._typed = {n: v for n, v in vars(config).items() if v is not None and n != "cutoffs"}
        if config.encoding:
            self._typed["encoding"] = codec_name(config.encoding)
        self.chooses_tokens = bool(self._typed.keys() & TOKEN_FLAGS)
        self.given = self._given(config)
        self.trained = self._trained_ids()
        self.is_own = bool(self.trained) or self._is_recorded_text()
        self.recipe = self._recipe(config)
        if self.recipe.vocabulary and not self.given and store.main:
            self.given = store.main.vocabulary

    def _given(self, config: CorpusConfig) -> Vocabulary | None:
        """The vocabulary to keep to. A flag that asks for other tokens is refused."""
        model, path = self.model, Path(config.vocabulary or "").expanduser()
        listed = Vocabulary.open(path) if config.vocabulary else None
        if not (given := model or listed):
            return None
        # A command that resumes may repeat the flags that made the vocabulary.
        is_known = "tokenizer" in self.recorded or self._fine_tuning or not model
        other = [n for n in _LIMITS if n in self._typed and is_known and not config.add_words]
        other = [n for n in other if self.recorded.get(n) != self._typed[n]]
        other += ["tokenizer"] * (config.tokenizer not in (None, given.kind))
        # The model may have more tokens at its end, or be from before line ends were added.
        if listed and given.tokens[: len(listed) - 1] != listed.tokens[:-1]:
            other.append("vocabulary")
        if other:
            raise UserError(
                f"{'The model' if model else '--vocabulary'} fixes the tokens, of kind"
                f" {given.kind}. Leave out --{other[0]}."
            )
        return given

    def _trained_ids(self) -> Prepared | None:
        identity, model = self.recorded.get("train_ids"), self.model
        found = [i for i in self.store.stored if identity in (None, i.identity("train"))]
        if not identity:  # A shared model records nothing. Its own text made its vocabulary.
            found = [ids for ids in found if not ids.recipe.vocabulary or not self._fine_tuning]
        found = [ids for ids in found if model and ids.has_tokens_of(model)]
        held_out, text = self.recorded.get("held_out"), self.recorded.get("text")
        found = sorted(
            found, key=lambda ids: len(found) > 1 and not self.store.has_the_files_of(ids)
        )
        found.sort(key=lambda i: (i.recipe.held_out != held_out, text_digest(i.sources) != text))
        return next((ids for ids in found if ids.is_intact), None)

    def _is_recorded_text(self) -> bool:
        """In the same place, however it was edited; or elsewhere, with the same content."""
        store, recorded = self.store, self.recorded
        if recorded.get("dataset") not in DATASETS:
            return False
        if recorded.get("path") == str(store.folders.text.resolve()):
            return True
        with contextlib.suppress(UserError):
            flags = Recipe.of({name: recorded.get(name) for name in _READING})
            files = store.files_of(find_sources(store.folders.text, flags))
            return text_digest(files) == recorded.get("text")
        return False

    def _recipe(self, config: CorpusConfig) -> Recipe:
        typed, given, default = self._typed, self.given, self.store.default
        own = vars(self.trained.recipe) if self.trained else self.recorded if self.is_own else {}
        dataset = self._dataset(config, own.get("dataset"))
        values = dict(vars(default)) if default and default.dataset == dataset else {}
        if given or typed.get("tokenizer") not in (None, values.get("tokenizer")):
            values |= dict.fromkeys(["vocabulary", "add_words", "grows", *_LIMITS])
        elif self.chooses_tokens:
            values |= dict.fromkeys(["vocabulary", "add_words", "grows"])
        resumed = _LIMITS if self.model and not self._fine_tuning else ()
        values |= {name: own.get(name) for name in (*_READING, *resumed) if own}
        if typed.keys() & {"text_field", "plain_text"}:
            values |= dict.fromkeys(["text_field", "plain_text"])
        values |= typed | {"dataset": dataset, "held_out": None}
        if given:
            identity = f"{given.fingerprint} {given.style} {given.lower_case} {given.cutoffs}"
            # A model's own vocabulary has cutoffs, and grows only with the model's weights.
            grows = self._fine_tuning if self.model else config.add_words or given.cutoffs is None
            values |= {"vocabulary": identity, "tokenizer": given.kind, "grows": grows}
            values["add_words"] = grows and config.add_words
            values["counted_here"] = own.get("counted_here") or not own.get("vocabulary", True)
        values["tokenizer"] = values.get("tokenizer") or DATASETS[dataset].kind
        recipe = Recipe.of(values)
        recipe.check()
        return recipe

    def _dataset(self, config: CorpusConfig, recorded: str | None) -> str:
        """Other tokens than a standard data set's own make its text a custom corpus."""
        store, flag, text = self.store, config.dataset, self.store.folders.text
        for info, path in ((store.own, store.own_path), (store.given, store.folders.given_info)):
            if info and flag not in (None, info.dataset):
                raise UserError(
                    f"--dataset={flag} contradicts {path}, which says {info.dataset}. Leave the"
                    f" flag out, or delete that file to prepare the text as {flag}."
                )
        if stated := flag or recorded:
            return stated
        is_own_way = any(map(self._typed.get, ("add_words", *_LIMITS, *_OF_OWN_TEXT)))
        named = {dataset.folder: name for name, dataset in DATASETS.items() if text.is_dir()}
        usual = store.dataset or named.get(text.name)
        if not usual and self.preparing and _is_cut_into_words(text):
            usual = "wt103"  # As in the original.
        if not usual or usual not in DATASETS:
            return "custom"
        kind = self.given.kind if self.given else config.tokenizer
        is_own_way |= kind not in (None, DATASETS[usual].kind)
        if store.dataset:
            return "custom" if is_own_way and usual in _OF_WORDS else usual
        return "custom" if is_own_way or self.chooses_tokens else usual

    def ids(self, *, read_only: bool, processes: int) -> tuple[Prepared | None, Sources | None]:
        """Makes them if they are not stored. None stands for records without their text."""
        store, recipe, trained = self.store, self.recipe, self.trained
        changed = [n for n in _READING if trained and vars(trained.recipe)[n] != vars(recipe)[n]]
        if changed or recipe.add_words:
            trained = None
        if trained and trained.recipe.held_out == AT_THE_END and store.has_the_files_of(trained):
            log.info("Keeping to the files and the splits that the model's release chose")
            return trained, None
        try:
            sources = find_sources(store.folders.text, recipe)
        except MissingText as missing:
            return self._without_text(missing), None
        files = store.files_of(sources)
        if trained and sorted(digests(trained.sources)) == sorted(digests(files)):
            return trained, sources

        def made(held_out: str | None) -> Prepared:
            full = dataclasses.replace(recipe, held_out=held_out)
            return store.find(full, files) or store.make(
                full, self.given, sources, files, read_only=read_only, processes=processes
            )

        held_out = self.trained.recipe.held_out if self.trained else self.recorded.get("held_out")
        held_out = held_out if held_out == AT_THE_END else None
        resumes = self.model is not None and not (read_only or self._fine_tuning)
        if resumes and not self.is_own and "text" in self.recorded:
            raise UserError(
                f"{sources.path} is not the corpus that this run was trained on. Leave --data_dir"
                " out, or train on it in a new --model_dir, with this one as --warm_start_path."
            )
        if recipe.dataset != "custom" or not (self.is_own or (resumes and held_out)):
            return made(None), sources
        if self._fine_tuning:
            return made(
                held_out if text_digest(files) == self.recorded.get("text") else None
            ), sources
        if resumes and not sources.cut_splits:
            return made(held_out), sources
        return self._with_unseen_held_out(made, held_out, sources, files, resumes)

    def _with_unseen_held_out(
        self,
        made: Callable[[str | None], Prepared],
        held_out: str | None,
        sources: Sources,
        files: Files,
        resumes: bool,
    ) -> tuple[Prepared, Sources | None]:
        """The model's text or its ids have changed. It must not be scored on what it has learnt."""
        trained, cut = self.trained, sources.cut_splits
        if not trained:
            ids = made(held_out)
            is_unseen = ids.identity("train") == self.recorded.get("train_ids")
        elif resumes:
            ids = made(held_out or trained.key)
            is_unseen = not held_out or all(ids.splits[s] == trained.splits.get(s) for s in cut)
        elif not cut and _training_text(files) == _training_text(trained.sources):
            ids, is_unseen = made(held_out), True
        else:
            log.info(f"{sources.path} has changed, so this is the text as the model knew it")
            return trained, None
        if not is_unseen:
            way = (
                "start a new run with --warm_start_path" if resumes else "name a file with --input"
            )
            raise UserError(
                "The text that the model held out can no longer be told from what it was trained"
                f" on in {sources.path}. Restore the text and its txl-prepared folder, or {way}."
            )
        return ids, sources

    def _without_text(self, missing: MissingText) -> Prepared | None:
        store = self.store
        released = dataclasses.replace(self.recipe, held_out=AT_THE_END)
        if ids := self.trained or store.find(self.recipe, None) or store.find(released, None):
            log.info(f"Using the ids that were prepared before. {missing}")
            return ids
        asks_for_text = self.preparing or (self.given and not self.model)
        if store.stored or asks_for_text or not (store.own or store.given):
            raise missing
        return None


def _training_text(files: Files) -> list[str]:
    return sorted(digest for part, digest in digests(files) if part not in ("valid", "test"))


def _is_cut_into_words(folder: Path) -> bool:
    """Whether it has the original's three files, and they hold neither raw prose nor JSON."""
    if not all((folder / f"{split}.txt").is_file() for split in SPLITS):
        return False
    start = next(TextFile(folder / "train.txt").blocks(), b"").decode(errors="replace")
    return not (start.lstrip().startswith('{"') or is_prose((word, 1) for word in start.split()))
