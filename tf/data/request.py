"""Which ids a command means: its flags say, then its model's record, then what `prepare` left."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from ..config.corpus_options import (
    AT_THE_END,
    DATASETS,
    SPLITS,
    TOKEN_FLAGS,
    CorpusConfig,
    Recipe,
    codec_name,
)
from ..system.console import log
from ..system.errors import UserError
from ..system.text_files import TextFile
from ..tokenization.wikitext import is_prose
from ..vocabulary import Vocabulary
from .sources import Digests, MissingText, Sources
from .splitting import SplitText
from .store import Prepared, Store
from .tokenizing import Tokenizer

Purpose = Literal["prepare", "train", "fine-tune", "read"]  # To train a model is to resume it.

_OF_OWN_TEXT = ("text_field", "plain_text", "documents", "files")
_READING = ("dataset", "encoding", *_OF_OWN_TEXT)  # What the tokens do not decide.
_PASSAGE, _PROBES = 64, 32  # Tokens; passages.
_LIMITS = ("min_count", "max_vocab")


@dataclasses.dataclass
class Request:
    """`config` holds the flags that were typed, and `recorded` what a `model` noted of its text."""

    store: Store
    config: CorpusConfig
    purpose: Purpose = "read"
    model: Vocabulary | None = None
    recorded: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    processes: int = 1

    @functools.cached_property
    def typed(self) -> dict[str, Any]:
        flags = vars(self.config) | {"cutoffs": None, "encoding": codec_name(self.config.encoding)}
        return {name: value for name, value in flags.items() if value is not None}

    @functools.cached_property
    def given(self) -> Vocabulary | None:
        """The vocabulary to keep to. A flag that asks for other tokens is refused."""
        config, typed, model = self.config, self.typed, self.model
        listed = (
            Vocabulary.open(Path(config.vocabulary).expanduser()) if config.vocabulary else None
        )
        if not (given := model or listed):
            return None
        other = ["tokenizer"] * (config.tokenizer not in (None, given.kind))
        # A command that resumes may repeat the flags that made the vocabulary.
        is_known = "tokenizer" in self.recorded or self.purpose == "fine-tune" or not model
        if is_known and not config.add_words:
            other += [n for n in _LIMITS if n in typed and typed[n] != self.recorded.get(n)]
        # The model may have more tokens at its end, or be from before line ends were added.
        if listed and given.tokens[: len(listed) - 1] != listed.tokens[:-1]:
            other.append("vocabulary")
        if other:
            raise UserError(
                f"{'The model' if model else '--vocabulary'} fixes the tokens, of kind"
                f" {given.kind}. Leave out --{other[0]}."
            )
        return given

    @functools.cached_property
    def trained(self) -> Prepared | None:
        """The ids that the model was trained on. One that recorded none has their vocabulary."""
        model, noted = self.model, self.recorded.get
        found = [
            ids
            for ids in (self.store.main, *self.store.stored)
            if ids and model and ids.vocab_size == len(model)
            if noted("train_ids") in (None, ids.identity("train"))
            if noted("train_ids") or not (ids.recipe.vocabulary and self.purpose == "fine-tune")
        ]
        found.sort(
            key=lambda i: (i.recipe.held_out != noted("held_out"), i.text.whole != noted("text"))
        )
        same = (i for i in found if i.is_intact and model and i.vocabulary.tokens == model.tokens)
        return next(same, None)

    @functools.cached_property
    def is_own(self) -> bool:
        """Whether this is the model's text: in its place, however edited, or moved unchanged."""
        store, noted = self.store, self.recorded.get
        if self.trained or noted("dataset") not in DATASETS:
            return bool(self.trained)
        if noted("path") == str(store.text.resolve()):
            return True
        with contextlib.suppress(UserError):
            sources = Sources(store.text, Recipe.read({name: noted(name) for name in _READING}))
            return store.digests(sources).whole == noted("text")
        return False

    @functools.cached_property
    def recipe(self) -> Recipe:
        typed, given, default = self.typed, self.given, self.store.default
        own = vars(self.trained.recipe) if self.trained else self.recorded if self.is_own else {}
        dataset = self._dataset(own.get("dataset"))
        values = dict(vars(default)) if default and default.dataset == dataset else {}
        # A flag displaces those that went with its old value.
        if given or typed.keys() & TOKEN_FLAGS:
            values |= dict.fromkeys(["vocabulary", "add_words", "grows"])
        if given or typed.get("tokenizer") not in (None, values.get("tokenizer")):
            values |= dict.fromkeys(_LIMITS)
        kept = _READING if self.purpose == "fine-tune" else _READING + _LIMITS
        values |= {name: own.get(name) for name in kept if own}
        if typed.keys() & {"text_field", "plain_text"}:
            values |= dict.fromkeys(["text_field", "plain_text"])
        values |= typed | {"dataset": dataset, "held_out": None}
        if given:  # A model's own vocabulary has cutoffs, and grows only with the model's weights.
            may_grow = self.config.add_words or given.cutoffs is None
            grows = self.purpose == "fine-tune" if self.model else may_grow
            identity = f"{given.fingerprint} {given.style} {given.lower_case} {given.cutoffs}"
            values |= {
                "vocabulary": identity,
                "tokenizer": given.kind,
                "grows": grows,
                "add_words": grows and self.config.add_words,
                "counted_here": own.get("counted_here") or not own.get("vocabulary", True),
            }
        values["tokenizer"] = values.get("tokenizer") or DATASETS[dataset].kind
        return Recipe.read(values).checked()

    def _dataset(self, recorded: str | None) -> str:
        """Other tokens than a standard data set's own make its text a custom corpus."""
        store, flag, text = self.store, self.config.dataset, self.store.text
        for info, path in ((store.own, store.own_path), (store.given, store.given_path)):
            if info and flag not in (None, info.dataset):
                raise UserError(
                    f"--dataset={flag} contradicts {path}, which says {info.dataset}. Leave the"
                    f" flag out, or delete that file to prepare the text as {flag}."
                )
        if stated := flag or recorded:
            return stated
        named = {dataset.folder: name for name, dataset in DATASETS.items() if text.is_dir()}
        usual = store.dataset or named.get(text.name)
        if not usual and self.purpose == "prepare" and _is_cut_into_words(text):
            usual = "wt103"  # As in the original.
        if not usual or usual not in DATASETS:
            return "custom"
        kind = self.given.kind if self.given else self.config.tokenizer
        differs = kind not in (None, DATASETS[usual].kind)
        differs |= any(map(self.typed.get, ("add_words", *_LIMITS, *_OF_OWN_TEXT)))
        if store.dataset:  # The files of the others hold no text that a tokenizer could read.
            return "custom" if differs and usual in ("wt103", "wt2", "ptb") else usual
        return "custom" if differs or self.typed.keys() & TOKEN_FLAGS else usual

    def ids(self) -> Prepared | None:
        """Makes them if they are not stored. None stands for records without their text."""
        store, recipe, trained = self.store, self.recipe, self.trained
        fits = trained and all(vars(trained.recipe)[n] == vars(recipe)[n] for n in _READING)
        if not (trained and fits and not recipe.add_words):
            trained = None
        elif trained.recipe.held_out == AT_THE_END and store.has_listed_files(trained):
            log.info("Keeping to the files and the splits that the model's release chose")
            return trained
        try:
            sources = Sources(store.text, recipe)
        except MissingText as missing:
            return self._without_text(missing)
        text = store.digests(sources)
        if trained and trained.text.parts == text.parts:
            return trained
        resumes = bool(self.model) and self.purpose == "train"
        noted = vars(self.trained.recipe) if self.trained else self.recorded
        at_the_end = AT_THE_END if noted.get("held_out") == AT_THE_END else None
        if resumes and not self.is_own and self.recorded.keys() >= {"text", "path"}:
            if self.config.vocabulary:  # The user wants this text. It may be an edited copy.
                return self._made(sources, text, at_the_end if recipe.dataset == "custom" else None)
            raise UserError(
                f"{store.text} is not the corpus that this run was trained on. Leave --data_dir"
                " out, or train on it in a new --model_dir, with this one as --warm_start_path."
            )
        may_be_own = self.is_own or (resumes and at_the_end and "text" not in self.recorded)
        if recipe.dataset != "custom" or not may_be_own:
            return self._made(sources, text, None)
        if self.purpose == "fine-tune":
            is_same = text.whole == self.recorded.get("text")
            return self._made(sources, text, at_the_end if is_same else None)
        before = self.trained.text.parts if self.trained else self.recorded.get("parts", SPLITS)
        new = {"valid", "test"}.intersection(text.parts).difference(before)
        if resumes and new and not self._trains_as_before(sources, text):
            raise UserError(
                f"{sources.name(min(new))} would be a new {min(new)} split, whose text this run may"
                " have learnt. Move it out of the corpus, and score it with `eval --input`."
            )
        if resumes and not sources.cut:
            return self._made(sources, text, at_the_end)
        return self._still_unseen(sources, text, at_the_end)

    def _trains_as_before(self, sources: Sources, text: Digests) -> bool:
        """Whether the training files are the same, and nothing is or was cut from them."""
        before = self.trained.text.parts if self.trained else {}
        return not sources.cut and "valid" in before and text.parts["train"] == before["train"]

    def _still_unseen(self, sources: Sources, text: Digests, at_the_end: str | None) -> Prepared:
        """The model's text or its ids have changed. It must not be scored on what it has learnt."""
        trained, resumes = self.trained, self.purpose == "train"
        if not trained:
            ids = self._made(sources, text, at_the_end)
            tokens, _, checksum = str(self.recorded.get("train_ids")).partition("-")
            is_same = text.whole == self.recorded.get("text") and ids.vocabulary.renumbered
            if is_same and tokens == str(ids.splits["train"].tokens):
                return ids
            if tokens.isdecimal() and ids.trains_first_on(int(tokens), checksum):
                return ids  # Its text may have grown.
        elif resumes:
            ids = self._made(sources, text, at_the_end or trained.key)
            if not at_the_end or not any(_was_trained_on(ids, s, trained) for s in sources.cut):
                return ids
        elif self._trains_as_before(sources, text):
            return self._made(sources, text, at_the_end)
        else:
            log.info(f"{sources.path} has changed, so this is the text as the model knew it")
            return trained
        way = "start a new run with --warm_start_path" if resumes else "name a file with --input"
        raise UserError(
            "The text that the model held out can no longer be told from what it was trained on in"
            f" {sources.path}. Restore the text and its txl-prepared folder, or {way}."
        )

    def _made(self, sources: Sources, text: Digests, held_out: str | None) -> Prepared:
        store, recipe = self.store, dataclasses.replace(self.recipe, held_out=held_out)
        # The vocabulary that `prepare` was given lies beside its ids.
        given = self.given or (store.main.vocabulary if store.main and recipe.vocabulary else None)

        def fill(folder: Path) -> dict[str, Any]:
            earlier = self.trained.folder if self.trained and held_out == self.trained.key else None
            split = None
            if recipe.dataset == "custom":
                split = SplitText(sources, recipe, folder, earlier)
            fields = Tokenizer(sources, split, recipe, folder, self.processes).run(given)
            if sources.stamp() != text.stamp:
                raise UserError(f"{store.text} changed while it was read. Run the command again.")
            return fields

        ids = store.find(recipe, text) or store.add(recipe, text, fill, self.purpose == "read")
        if ids.ledger:
            sources.report(ids.ledger)
        ids.report()
        if ids.unknown_share > 0.5 and self.purpose != "read":
            fix = "Lower --min_count, raise --max_vocab, or use --tokenizer=char or bpe."
            if given:
                fix = "Give --add_words for a model of words, or a vocabulary that fits the text."
            raise UserError(
                f"The vocabulary lacks {ids.unknown_share:.0%} of the training text. {fix}"
            )
        return ids

    def _without_text(self, missing: MissingText) -> Prepared | None:
        store, released = self.store, dataclasses.replace(self.recipe, held_out=AT_THE_END)
        if ids := self.trained or store.find(self.recipe, None) or store.find(released, None):
            log.info(f"Using the ids that were prepared before. {missing}")
            return ids
        asks_for_text = self.purpose == "prepare" or (self.given and not self.model)
        if store.stored or asks_for_text or not (store.own or store.given):
            raise missing
        if self.model and self.model.renumbered:
            raise UserError(
                f"The model's words got new ids when it was shared, and the records in {store.text}"
                " have the old ones. Put the text beside them, or use the original model."
            )
        return None


def _was_trained_on(new: Prepared, split: str, old: Prepared) -> bool:
    """Whether `old` had in train, and nowhere else, one of a few passages of this split."""
    read, length = new.ids(split).copies([0]), new.splits[split].tokens
    starts = range(0, max(1, length - _PASSAGE), length // _PROBES + 1)
    passages = {read(at, min(at + _PASSAGE, length)).tobytes() for at in starts}

    def found_in(*splits: str) -> set[bytes]:
        blocks = (block.tobytes() for name in splits for block in old.ids(name).blocks())
        return {passage for block in blocks for passage in passages if passage in block}

    return bool(found_in("train") - found_in(*old.splits.keys() - {"train"}))


def _is_cut_into_words(folder: Path) -> bool:
    """Whether it has the original's three files, and they hold neither raw prose nor JSON."""
    if not all((folder / f"{split}.txt").is_file() for split in SPLITS):
        return False
    start = next(TextFile(folder / "train.txt").blocks(), b"").decode(errors="replace")
    return not (start.lstrip().startswith('{"') or is_prose((word, 1) for word in start.split()))
