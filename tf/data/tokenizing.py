"""Turns the text of a corpus's splits into a vocabulary and files of ids.

Ids depend on counts, which are known only at the end. So each token is first written down under a
draft number, and the drafts are then counted and renumbered at NumPy's speed.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path

import numpy as np

from ..config.data import MAX_VOCABULARY, Recipe
from ..config.datasets import DATASETS, EOS, SPLITS, UNK
from ..console import log, progress_bar
from ..errors import UserError
from ..text import bpe, wikitext
from ..text.files import pieces
from ..text.pieces import MARK, between_words, whole_words
from ..text.word_cache import WordCache
from ..vocabulary import DOCUMENT_END, UNKNOWN, Vocabulary, read_word_list
from .ids import ID_TYPE, IdFile, extend_checksum
from .parallel import map_in_processes
from .sources import Sources
from .splitting import SplitText

# Subwords are learnt from so many characters for each, within these bounds.
_SAMPLE_PER_SUBWORD, _SMALLEST_SAMPLE, _LARGEST_SAMPLE = 1000, 16_000_000, 100_000_000
_NO_CONTROLS = bytes([*range(0x20, 0x7F), *range(0x80, 0x100)])
_UNSPACED_WORD_LENGTH = 4


@dataclasses.dataclass(frozen=True)
class Split:
    """`files` maps the name of each file of ids to its length. Only lm1b's train has several."""

    files: dict[str, int]
    unknown: int
    text_bytes: int | None
    checksum: int | None

    @property
    def tokens(self) -> int:
        return sum(self.files.values())


@dataclasses.dataclass
class Measure:
    """What a text holds, noted while it is read."""

    bytes: int = 0
    marks: int = 0
    line_feeds: int = 0
    carriage_returns: int = 0
    controls: set[str] = dataclasses.field(default_factory=set)

    def of(self, text: Iterable[str]) -> Iterator[str]:
        for piece in text:
            data, marks = piece.encode(), piece.count(MARK)
            controls = data.translate(None, _NO_CONTROLS)
            self.bytes += len(data) - marks * len(MARK.encode())
            self.marks += marks
            self.line_feeds += controls.count(b"\n")
            self.carriage_returns += controls.count(b"\r")
            self.controls.update(controls.decode())
            self.controls.update(re.findall("[\x80-\x9f]", piece) if b"\xc2" in data else ())
            yield piece


_Drafts = Mapping[str, Sequence[tuple[Path, Measure]]]  # By split.
_Numbers = Callable[[Iterable[str], str], Iterator[np.ndarray]]  # Of a text, given its name.


def ids_of_text(vocabulary: Vocabulary, text: Iterable[str], name: str) -> Iterator[np.ndarray]:
    """Raw text in a known vocabulary, cut by the same code as a line that is scored."""
    cut = whole_words(text, name) if vocabulary.kind == "word" else between_words(text)
    return vocabulary.lookup_each(cut)


class Tokenizer:
    """Writes the ids of each split into `folder`. `text` is None for a standard data set."""

    def __init__(
        self, sources: Sources, text: SplitText | None, recipe: Recipe, folder: Path, processes: int
    ) -> None:
        self._sources, self._text, self._recipe, self._folder = sources, text, recipe, folder
        self._rules, self._processes = DATASETS[recipe.dataset or "custom"], processes
        self._marked = bool(text and text.documents > 1)

    def run(self, given: Vocabulary | None) -> tuple[Vocabulary, dict[str, Split], np.ndarray]:
        """Also returns how often each id is in train. A `given` vocabulary keeps its ids."""
        if vocabulary := self._grown(given) if given else self._without_counting():
            self._marked = vocabulary.document_end_id is not None
            drafts = self._drafts(functools.partial(self._known_numbers, vocabulary))
            table = np.append(np.arange(len(vocabulary)), UNKNOWN)  # table[UNKNOWN] is the last.
        elif self._text and self._recipe.tokenizer == "char":
            vocabulary, drafts, table = self._number_characters()
        else:  # The files of a standard data set hold spaced symbols, whatever those stand for.
            vocabulary, drafts, table = self._number_words()
        if not given:
            # A user's three files may pass for WikiText, whose words come in order of appearance.
            public = bool(self._text) or vocabulary.style == self._rules.style
            controls = "" if self._text else None
            vocabulary = dataclasses.replace(vocabulary, public_order=public, controls=controls)
        if self._text:
            vocabulary = self._with_habits(vocabulary, drafts["train"][0][1], given)
        return vocabulary, *self._renumber(vocabulary, drafts, table.astype(ID_TYPE))

    def _without_counting(self) -> Vocabulary | None:
        recipe = self._recipe
        if recipe.dataset == "lm1b":
            [file] = self._sources.parts["vocabulary"].values()
            words = dict.fromkeys([*read_word_list(file.path), "<S>", "<UNK>"])
            return Vocabulary(list(words), style="lm1b")
        if self._text and recipe.tokenizer == "bpe":
            size = recipe.max_vocab or bpe.DEFAULT_SIZE
            length = min(max(size * _SAMPLE_PER_SUBWORD, _SMALLEST_SAMPLE), _LARGEST_SAMPLE)
            subwords = bpe.Subwords.train(self._text.sample(length), size - self._marked)
            vocabulary = Vocabulary.from_subwords(subwords)
        elif self._text and recipe.tokenizer == "byte":
            vocabulary = Vocabulary([str(byte) for byte in range(256)], "byte")
        else:
            return None
        return vocabulary.with_document_end() if self._marked else vocabulary

    def _grown(self, old: Vocabulary) -> Vocabulary:
        """With what the new text needs at its end: the mark, characters, and words if asked."""
        text, recipe, new = self._text, self._recipe, []
        if not (text and recipe.grows):
            return old
        if self._marked and old.style in ("plain", "wikitext"):
            old = old.with_document_end()
        if (old.kind, old.style) == ("char", "plain"):
            found = {c for split in text.splits for piece in text.text(split) for c in set(piece)}
            new = sorted(found - {"\r", *old.ids})  # Without it, the model reads CRLF as LF.
        elif recipe.add_words:
            counts: collections.Counter[str] = collections.Counter()
            for piece in whole_words(text.text("train"), self._sources.name("train")):
                counts.update(word for word in old.words(piece) if word not in old.ids)
                _require_few(counts)
            new = [word for word in sorted(counts) if counts[word] >= (recipe.min_count or 1)]
            new.sort(key=counts.__getitem__, reverse=True)
            new = new[: max(0, (recipe.max_vocab or MAX_VOCABULARY) - len(old))]
        if new:
            what = "words" if old.kind == "word" else "characters"
            log.info(f"Adding {len(new)} {what} to the vocabulary's {len(old)}")
        return old.extended(new)

    def _with_habits(self, new: Vocabulary, train: Measure, old: Vocabulary | None) -> Vocabulary:
        """What scoring and generation must know of the training text."""
        keeps_cr = 10 * train.carriage_returns > train.line_feeds
        keeps_cr |= bool(old and old.line_end("\r") == "\r")
        known = new.controls
        return dataclasses.replace(
            new,
            keeps_cr=None if new.kind == "word" else keeps_cr,
            controls=None if known is None else "".join(sorted({*known, *train.controls})),
            lines_are_documents=train.marks > max(1, 0.9 * train.line_feeds),
        )

    def _known_numbers(
        self, vocabulary: Vocabulary, text: Iterable[str], name: str
    ) -> Iterator[np.ndarray]:
        is_plain = vocabulary.kind == "word" and (
            self._recipe.counted_here or vocabulary.style == "plain"
        )
        if self._text and not (is_plain and not vocabulary.lower_case and EOS in vocabulary.ids):
            return ids_of_text(vocabulary, text, name)
        cache = WordCache(lambda word: vocabulary.ids.get(word, UNKNOWN))
        return self._word_numbers(cache, text, name)

    def _word_numbers(
        self, cache: WordCache, text: Iterable[str], name: str
    ) -> Iterator[np.ndarray]:
        """The numbers of the text's words, and of the data set's own around each line."""
        start, end = self._rules.line_start, self._rules.line_end
        opening = start  # Held back after a line end, as no further line may follow.
        for piece in whole_words(text, name, any_line_ends=bool(self._text)):
            piece = piece.lower() if self._rules.lower_case else piece
            inside = piece.removesuffix("\n").replace("\n", f" {end} {start} ")
            closed = piece.endswith("\n")
            yield cache.numbers(f"{opening} {inside} {end if closed else ''}")
            opening = start if closed else ""

    def _number_characters(self) -> tuple[Vocabulary, _Drafts, np.ndarray]:
        """Every character of every split gets an id, so that none is lost."""

        def code_points(text: Iterable[str], _: str) -> Iterator[np.ndarray]:
            return (np.frombuffer(piece.encode("utf-32-le"), ID_TYPE) for piece in text)

        drafts = self._drafts(code_points)
        counts = _count(drafts, list(drafts), 0x110000)
        counts[ord("\n")] += 1  # Scoring starts from a line end, whether or not the text has one.
        order = _by_falling_count(counts, 1)
        table = np.full(len(counts), UNKNOWN)
        table[order] = np.arange(len(order))
        tokens = [chr(code).replace(MARK, DOCUMENT_END) for code in order.tolist()]
        return Vocabulary([*tokens, UNK], "char"), drafts, table

    def _number_words(self) -> tuple[Vocabulary, _Drafts, np.ndarray]:
        rules, recipe = self._rules, self._recipe
        specials = [EOS, UNK, *[MARK] * self._marked] if self._text else rules.line_end.split()
        numbers = {word: number for number, word in enumerate(specials)}

        def number_of(word: str) -> int:
            _require_few(numbers)
            return numbers.setdefault(word, len(numbers))

        drafts = self._drafts(functools.partial(self._word_numbers, WordCache(number_of)))
        seen = list(numbers)
        counts = _count(drafts, rules.counted, len(seen))
        has_unk = UNK in specials and bool(counts[numbers[UNK]])
        counts[: len(specials)] = 0
        ranked = [seen[n] for n in _by_falling_count(counts, recipe.min_count or 1).tolist()]
        if self._text:  # In order of first appearance, the rare words would spell out passages.
            ranked.sort()
            ranked.sort(key=dict(zip(seen, counts.tolist(), strict=True)).__getitem__, reverse=True)
            valid, first = _count(drafts, ["valid"], len(seen)), len(specials)
            _advise(seen[first:], counts[first:], valid[first:], recipe, has_unk)
        words = [*(word.replace(MARK, DOCUMENT_END) for word in specials), *ranked]
        words = words[: recipe.max_vocab]
        if len(words) < len(seen) and not {UNK, "<UNK>"} & set(words):
            words.append(UNK)  # Last, so that the other ids are the original's.
        style = rules.style
        if self._text or style == "wikitext":  # Any other text is spaced in use as it is here.
            counted = zip(seen, counts.tolist(), strict=True)
            style = "wikitext" if "@-@" in numbers and not wikitext.is_prose(counted) else "plain"
        vocabulary = Vocabulary(words, rules.kind, style, rules.lower_case)
        return vocabulary, drafts, vocabulary.lookup_tokens(seen)

    def _drafts(self, numbers: _Numbers) -> _Drafts:
        text, parts = self._text, self._sources.parts
        if text:
            return {
                s: [self._draft(numbers, s, 0, text.text(s, self._marked))] for s in text.splits
            }
        shards = [(split, file) for split in SPLITS for file in parts[split].values()]

        def draft(number: int) -> tuple[Path, Measure]:
            split, file = shards[number]
            if not any(map(str.strip, pieces(file, self._recipe.encoding))):
                raise UserError(f"The {split} split is empty: there is no text in {file}.")
            return self._draft(numbers, split, number, pieces(file, self._recipe.encoding))

        processes = self._processes if self._recipe.dataset == "lm1b" else 1  # It counts nothing.
        written = iter(map_in_processes(draft, len(shards), processes, "Reading files"))
        return {split: [next(written) for _ in parts[split]] for split in SPLITS}

    def _draft(
        self, numbers: _Numbers, split: str, shard: int, text: Iterable[str]
    ) -> tuple[Path, Measure]:
        path, measure = self._folder / f"{split}-{shard}.draft", Measure()
        bar = progress_bar(f"Tokenizing {split}", None, unit=" tokens", unit_scale=True)
        with bar, path.open("wb") as file:
            for block in numbers(measure.of(text), self._sources.name(split)):
                file.write(block.astype(ID_TYPE, copy=False).tobytes())
                bar.update(len(block))
        return path, measure

    def _renumber(
        self, vocabulary: Vocabulary, drafts: _Drafts, table: np.ndarray
    ) -> tuple[dict[str, Split], np.ndarray]:
        splits, counts = {}, {}
        for split in drafts:
            files, unknown, checksum = {}, 0, 0
            counts[split] = np.zeros(len(vocabulary), np.int64)
            for number, (draft, _) in enumerate(drafts[split]):
                path = self._folder / f"{split}-{number:03}.ids"
                with path.open("wb") as file:
                    for block in map(table.take, IdFile(draft).blocks()):
                        unknown += int(np.count_nonzero(block == UNKNOWN))
                        ids = vocabulary.resolve(block).astype(ID_TYPE, copy=False)
                        counts[split] += np.bincount(ids, minlength=len(vocabulary))
                        checksum = extend_checksum(checksum, ids)
                        file.write(ids.tobytes())
                    files[path.name] = file.tell() // ID_TYPE.itemsize
                draft.unlink()
            text_bytes = sum(measure.bytes for _, measure in drafts[split])
            if not self._text and (token_bytes := vocabulary.token_bytes()) is not None:
                text_bytes = int(counts[split] @ token_bytes)
            splits[split] = Split(files, unknown, text_bytes, checksum)
            if not splits[split].tokens:
                raise UserError(f"No token of the {split} split is in the vocabulary.")
        return splits, counts["train"]


def _advise(
    words: Sequence[str], train: np.ndarray, valid: np.ndarray, recipe: Recipe, has_unk: bool
) -> None:
    """Tells when words are the wrong tokens for a text. `train` and `valid` count `words`."""
    is_limited = recipe.max_vocab or (recipe.min_count or 1) > 1
    unseen = valid[train == 0].sum() / max(1, valid.sum())
    if 2 * np.count_nonzero(train == 1) > train.sum():
        sample = [words[number] for number in np.flatnonzero(train)[:1000]]
        # In Chinese, Japanese or Thai, which lie above U+0E00, spaces part phrases and not words.
        phrases = sum(sum(c >= "\u0e00" for c in word) > _UNSPACED_WORD_LENGTH for word in sample)
        if unseen > 0.5 or 2 * phrases > len(sample):
            log.warning(
                "Most of what lies between spaces in this text occurs only once, so a model of"
                " words would learn little. --tokenizer=char or --tokenizer=bpe suits it better."
            )
    elif unseen > 0.02 and (train == 1).any() and not (has_unk or is_limited):
        log.info("Training never sees <unk>, which valid often has; --min_count=2 would teach it")


def _require_few(words: Sized) -> None:
    if len(words) > MAX_VOCABULARY:
        raise UserError(
            f"The text has over {MAX_VOCABULARY:,} different words. Use --tokenizer=bpe."
        )


def _count(drafts: _Drafts, splits: Sequence[str], size: int) -> np.ndarray:
    counts = np.zeros(size, np.int64)
    for block in (
        b for split in splits for path, _ in drafts[split] for b in IdFile(path).blocks()
    ):
        counts += np.bincount(block, minlength=size)
    return counts


def _by_falling_count(counts: np.ndarray, minimum: int) -> np.ndarray:
    """Ties keep their draft order, which for words is the order of first appearance."""
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= minimum)]
