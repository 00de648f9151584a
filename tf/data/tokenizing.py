"""Turns the text of a corpus's splits into a vocabulary and files of ids.

Ids depend on counts, which are known only at the end. So each token is first written down under a
draft number, and the drafts are then counted and renumbered at NumPy's speed.
"""

import concurrent.futures
import dataclasses
import functools
import itertools
import multiprocessing
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from ..config.corpus_options import DATASETS, EOS, MAX_VOCABULARY, SPLITS, UNK, Recipe
from ..system.console import log, progress_bar
from ..system.errors import UserError
from ..system.text_files import pieces
from ..tokenization import bpe, wikitext
from ..tokenization.pieces import MARK, whole_words
from ..tokenization.word_cache import WordCache
from ..vocabulary import (
    DOCUMENT_END,
    UNKNOWN,
    Vocabulary,
    choose_cutoffs,
    fit_cutoffs,
    read_word_list,
)
from .batches import Ids, OpenFile
from .sources import Sources
from .splitting import SplitText

# Subwords are learnt from so many characters for each, within these bounds.
_SAMPLE_PER_SUBWORD, _SMALLEST_SAMPLE, _LARGEST_SAMPLE = 1000, 16_000_000, 100_000_000
_NO_CONTROLS = bytes([*range(0x20, 0x7F), *range(0x80, 0x100)])

_task: Callable[[int], Any]


class Tokenizer:
    """Writes a vocabulary and ids into `folder`. `text` is None for a standard data set."""

    def __init__(
        self, sources: Sources, text: SplitText | None, recipe: Recipe, folder: Path, processes: int
    ) -> None:
        self._sources, self._text, self._recipe, self._folder = sources, text, recipe, folder
        self._rules, self._processes = DATASETS[recipe.dataset or "custom"], processes
        self._marked = bool(text and text.documents > 1)
        self._drafts: dict[str, list[Path]] = defaultdict(list)
        self._held: dict[str, Counter[str]] = defaultdict(Counter)

    def run(self, given: Vocabulary | None) -> dict[str, Any]:
        """Returns what a manifest says of them. A `given` vocabulary keeps its ids."""
        text, usual = self._text, self._rules.cutoffs
        if vocabulary := self._grown(given) if given else self._without_counting():
            self._marked = vocabulary.document_end_id is not None
            self._draft(functools.partial(self._known_numbers, vocabulary))
            table = np.append(np.arange(len(vocabulary)), UNKNOWN)  # table[UNKNOWN] is the last.
        elif text and self._recipe.tokenizer == "char":
            vocabulary, table = self._number_characters()
        else:  # The files of a standard data set hold spaced symbols, whatever those stand for.
            vocabulary, table = self._number_words()
        vocabulary = self._with_habits(vocabulary, given)
        vocabulary.save(self._folder)
        splits, counts = {}, {}
        for split in self._drafts:
            splits[split], counts[split] = self._renumber(vocabulary, split, table.astype("<i4"))
        cutoffs, size = vocabulary.cutoffs, len(vocabulary)
        if cutoffs is None:
            cutoffs = choose_cutoffs(counts["train"]) if text else fit_cutoffs(usual, size)
            if usual and usual[-1] >= size:
                log.info(
                    f"The cutoffs of {self._recipe.dataset}, {list(usual)}, do not fit a vocabulary"
                    f" of {size}; those that fit are {list(cutoffs)}"
                )
        ends = [id for id in (vocabulary.eos_id, vocabulary.document_end_id) if id is not None]
        unknown, total = splits["train"]["unknown"], int(np.delete(counts["train"], ends).sum())
        share = unknown / max(1, total + unknown * (vocabulary.unk_id is None))
        fields = {"splits": splits, "vocab_size": size, "cutoffs": cutoffs}
        return fields | {"ledger": text.ledger if text else {}, "unknown_share": share}

    def _without_counting(self) -> Vocabulary | None:
        recipe = self._recipe
        if recipe.dataset == "lm1b":
            listed = read_word_list(Path(self._sources.name("vocabulary")))
            return Vocabulary([*dict.fromkeys([*listed, "<S>", "<UNK>"])], style="lm1b")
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
            counts = Counter[str]()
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

    def _with_habits(self, new: Vocabulary, old: Vocabulary | None) -> Vocabulary:
        """What scoring, generation and sharing must know of the training text."""
        if not self._text:  # A user's three files may pass for WikiText, and get its order.
            return old or dataclasses.replace(new, public_order=new.style == self._rules.style)
        held, known = self._held["train"], old.controls if old else ""
        keeps_cr = 10 * held["\r"] > held["\n"] or bool(old and old.line_end("\r") == "\r")
        controls = held.keys() - {"bytes", MARK}
        return dataclasses.replace(
            new,
            keeps_cr=None if new.kind == "word" else keeps_cr,
            only_crlf=new.kind != "word" and abs(held["\r"] - held["\n"]) < 0.05 * held["\n"],
            controls=None if known is None else "".join(sorted({*known, *controls})),
            lines_are_documents=held[MARK] > max(1, 0.9 * held["\n"]),
            public_order=not old or old.public_order,
        )

    def _known_numbers(self, known: Vocabulary, text: Iterable[str], name: str) -> Iterator[Any]:
        is_spaced = known.kind == "word" and (self._recipe.counted_here or known.style == "plain")
        if self._text and not (is_spaced and not known.lower_case and EOS in known.ids):
            return known.lookup_each(text, name)
        return self._word_numbers(WordCache(lambda word: known.ids.get(word, UNKNOWN)), text, name)

    def _word_numbers(self, cache: WordCache, text: Iterable[str], name: str) -> Iterator[Any]:
        """The numbers of the text's words, and of the data set's own around each line."""
        start, end = self._rules.line_start, self._rules.line_end
        opening = start  # Held back after a line end, as no further line may follow.
        for piece in whole_words(text, name, any_line_ends=bool(self._text)):
            piece = piece.lower() if self._rules.lower_case else piece
            inside = piece.removesuffix("\n").replace("\n", f" {end} {start} ")
            closed = piece.endswith("\n")
            yield cache.numbers(f"{opening} {inside} {end if closed else ''}")
            opening = start if closed else ""

    def _number_characters(self) -> tuple[Vocabulary, np.ndarray]:
        """Every character of every split gets an id, so that none is lost."""
        self._draft(lambda text, _: (np.frombuffer(p.encode("utf-32-le"), "<i4") for p in text))
        counts = self._count(SPLITS, 0x110000)
        counts[ord("\n")] += 1  # Scoring starts from a line end, whether or not the text has one.
        order, table = _by_falling_count(counts, 1), np.full(len(counts), UNKNOWN)
        table[order] = np.arange(len(order))
        tokens = [chr(code).replace(MARK, DOCUMENT_END) for code in order]
        return Vocabulary([*tokens, UNK], "char"), table

    def _number_words(self) -> tuple[Vocabulary, np.ndarray]:
        rules, recipe = self._rules, self._recipe
        specials = [EOS, UNK, *[MARK] * self._marked] if self._text else rules.line_end.split()
        numbers = defaultdict[str, int](itertools.count().__next__)  # A new word gets the next.
        cache = WordCache(numbers.__getitem__)
        cache.numbers(" ".join(specials))

        def word_numbers(text: Iterable[str], name: str) -> Iterator[np.ndarray]:
            for block in self._word_numbers(cache, text, name):
                _require_few(numbers)
                yield block

        self._draft(word_numbers)
        seen, counts = list(numbers), self._count(rules.counted, len(numbers))
        counts[: len(specials)] = 0
        ranked = [seen[number] for number in _by_falling_count(counts, recipe.min_count or 1)]
        if self._text:  # In order of first appearance, the rare words would spell out passages.
            ranked.sort(key=lambda word: (-counts[numbers[word]], word))
            if np.count_nonzero(counts == 1) > 0.6 * counts.sum() + 10:
                log.warning(
                    "Most of what lies between spaces in this text occurs only once, so words would"
                    " teach little. --tokenizer=char or --tokenizer=bpe suits it better."
                )
        words = [*(w.replace(MARK, DOCUMENT_END) for w in specials), *ranked][: recipe.max_vocab]
        if len(words) < len(seen) and not {UNK, "<UNK>"} & set(words):
            words.append(UNK)  # Last, so that the other ids are the original's.
        if self._text or (style := rules.style) == "wikitext":  # Other text keeps its own spacing.
            counted = zip(seen, counts.tolist(), strict=True)
            style = "wikitext" if "@-@" in numbers and not wikitext.is_prose(counted) else "plain"
        vocabulary = Vocabulary(words, rules.kind, style, rules.lower_case)
        return vocabulary, vocabulary.lookup_tokens(seen)

    def _draft(self, numbers: Callable[[Iterable[str], str], Iterator[np.ndarray]]) -> None:
        """Writes the `numbers` of each split, or of each of its files, which it gets by name."""
        own, sources, encoding = self._text, self._sources, self._recipe.encoding
        splits = own.splits if own else SPLITS
        shards = [(s, file) for s in splits for file in ([None] if own else sources.parts[s])]

        def write(number: int) -> tuple[Path, Counter[str]]:
            (split, file), held = shards[number], Counter[str]()
            if file and not any(map(str.strip, pieces(file, encoding))):
                raise UserError(f"The {split} split is empty: there is no text in {file}.")
            text = pieces(file, encoding) if file else own.text(split, self._marked) if own else ()
            bar = progress_bar(f"Tokenizing {split}", None, unit=" tokens", unit_scale=True)
            with bar, (path := self._folder / f"{number}.draft").open("wb") as draft:
                for block in numbers(measured(text, held, bool(own)), sources.name(split)):
                    bar.update(draft.write(block.astype("<i4", copy=False).tobytes()) // 4)
            return path, held

        processes = self._processes if self._recipe.dataset == "lm1b" else 1  # It counts nothing.
        written = map_in_processes(write, len(shards), processes)
        for (split, _), (path, held) in zip(shards, written, strict=True):
            self._drafts[split].append(path)
            self._held[split] += held

    def _count(self, splits: Iterable[str], size: int) -> np.ndarray:
        counts = np.zeros(size, np.int64)
        for block in Ids([OpenFile(p) for s in splits for p in self._drafts.get(s, ())]).blocks():
            counts += np.bincount(block, minlength=size)
        return counts

    def _renumber(self, vocabulary: Vocabulary, split: str, table: np.ndarray) -> tuple[Any, Any]:
        """Returns the split's entry in a manifest, and how often it has each id."""
        files, unknown, checksum, counts = {}, 0, 0, np.zeros(len(vocabulary), np.int64)
        for number, draft in enumerate(self._drafts[split]):
            with (path := self._folder / f"{split}-{number:03}.ids").open("wb") as file:
                for block in map(table.take, Ids([OpenFile(draft)]).blocks()):
                    unknown += int(np.count_nonzero(block == UNKNOWN))
                    ids = vocabulary.resolve(block).astype("<i4", copy=False)
                    counts += np.bincount(ids, minlength=len(vocabulary))
                    checksum = google_crc32c.extend(checksum, data := ids.tobytes())
                    file.write(data)
                files[path.name] = file.tell() // 4
            draft.unlink()
        if not counts.any():
            raise UserError(f"No token of the {split} split is in the vocabulary.")
        each = None if self._text else vocabulary.token_bytes()
        size = self._held[split]["bytes"] if each is None else int(counts @ each)
        return {
            "files": files,
            "unknown": unknown,
            "text_bytes": size,
            "checksum": checksum,
        }, counts


def measured(text: Iterable[str], held: Counter[str], controls: bool = False) -> Iterator[str]:
    """Passes the text on, and counts its "bytes", its MARKs and perhaps each control character."""
    for piece in text:
        data, marks = piece.encode(), piece.count(MARK)
        held.update({"bytes": len(data) - marks * len(MARK.encode()), MARK: marks})
        if controls:
            held.update(data.translate(None, _NO_CONTROLS).decode())
            held.update(re.findall("[\x80-\x9f]", piece) if b"\xc2" in data else ())
        yield piece


def _require_few(words: Sized) -> None:
    if len(words) > MAX_VOCABULARY:
        raise UserError(
            f"The text has over {MAX_VOCABULARY:,} different words. Use --tokenizer=bpe."
        )


def _by_falling_count(counts: np.ndarray, minimum: int) -> list[int]:
    """Ties keep their draft order, which for words is the order of first appearance."""
    return list(np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= minimum)].tolist())


def map_in_processes(task: Callable[[int], Any], count: int, processes: int) -> list[Any]:
    """`task(number)` for each number below `count`, in order."""
    if processes == 1:
        return list(map(task, range(count)))
    global _task
    _task = task  # Forked workers inherit it with its vocabulary, which would be slow to send.
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(min(processes, count), context) as pool:
        return list(progress_bar("Shards", count, iterable=pool.map(_run_task, range(count))))


def _run_task(number: int) -> Any:
    return _task(number)
