"""Tokenizes a user's own text: builds or grows a vocabulary, and writes the ids of each split."""

import collections
import dataclasses
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from ..config.corpus_options import DATASETS, MAX_VOCABULARY
from ..system.console import log
from ..system.errors import UserError
from ..tokenization import bpe
from ..tokenization.conventions import TextConventions
from ..tokenization.pieces import cut_into_whole_words
from ..tokenization.special_tokens import DOCUMENT_END, DOCUMENT_END_CHAR, EOS, UNK, UNKNOWN
from ..tokenization.word_numbers import NewWordNumbers, WordNumbers, require_few_words
from ..tokenization.words import WordTokenizer
from ..vocabulary import Vocabulary
from .corpus_info import choose_cutoffs
from .draft_ids import DraftIds, by_falling_count, unchanged_ids, write_draft
from .id_settings import IdSettings
from .prepared_ids import PreparedIds, SplitInfo, Tokenized
from .splits import TextSplits
from .summary import summarize
from .tokenize_standard import is_wikitext

# Yields the draft numbers of a text in pieces. The string names the text in messages.
Numbering = Callable[[Iterable[str], str], Iterator[np.ndarray]]

_WORD_RULES = DATASETS["custom"]
_ID_RULES = dataclasses.replace(_WORD_RULES, line_end="")
_UNICODE_SIZE = 0x110000
# Subwords are learnt from a sample of so many characters for each subword, within these bounds.
_SAMPLE_PER_SUBWORD = 1000
_SMALLEST_SAMPLE = 4_000_000
_LARGEST_SAMPLE = 100_000_000


def tokenize_custom(
    text: TextSplits,
    settings: IdSettings,
    given: Vocabulary | None,
    folder: Path,
    earlier: PreparedIds | None = None,
) -> Tokenized:
    """Writes a vocabulary and ids into `folder`. A `given` vocabulary keeps its ids.

    The splits that `text` lacks are copied from the `earlier` ids of a run that resumes.
    """
    drafts = _Drafts(text, folder)
    if given:
        vocabulary = _grown(given, text, settings)
        id_of_number = _with_known_vocabulary(vocabulary, drafts, settings)
    elif text.corpus.holds_ids:
        vocabulary, id_of_number = _with_new_token_ids(drafts, settings)
    elif settings.tokenizer == "word":
        vocabulary, id_of_number = _with_new_words(drafts, settings)
    elif settings.tokenizer == "char":
        vocabulary, id_of_number = _with_new_characters(drafts)
    else:
        vocabulary = _subwords_or_bytes(text, settings)
        id_of_number = _with_known_vocabulary(vocabulary, drafts, settings)
    if not text.corpus.holds_ids and not vocabulary.holds_ids:
        vocabulary = _with_conventions(vocabulary, drafts.conventions["train"], given)
    vocabulary.save(folder)

    splits = {}
    for split, conventions in drafts.conventions.items():
        text_bytes = None if text.corpus.holds_ids else conventions.text_bytes
        splits[split] = drafts.finish(split, vocabulary, id_of_number, text_bytes)
    if earlier:
        splits |= _copy_other_splits(earlier, splits, folder)
    cutoffs = vocabulary.cutoffs
    return Tokenized(
        len(vocabulary),
        choose_cutoffs(drafts.id_counts["train"]) if cutoffs is None else cutoffs,
        splits,
        drafts.unknown_fraction(vocabulary, splits["train"]),
        text.overlap,
        list(text.corpus.files.parts),
        summarize(text),
    )


class _Drafts(DraftIds):
    """The drafts of `text`. Writing them also learns the `conventions` of each split."""

    def __init__(self, text: TextSplits, folder: Path) -> None:
        super().__init__(folder)
        self.text = text
        self.has_documents = text.document_count > 1
        self.conventions = {split: TextConventions() for split in text.blocks}

    def write(self, numbering: Numbering, *, ends_documents: bool) -> None:
        for split, conventions in self.conventions.items():
            pieces = self.text.text(split, DOCUMENT_END_CHAR if ends_documents else "")
            numbers = numbering(
                conventions.counting(pieces), self.text.corpus.files.describe(split)
            )
            write_draft(self.new_path(split), split, numbers)


def _copy_other_splits(
    earlier: PreparedIds, present: Iterable[str], folder: Path
) -> dict[str, SplitInfo]:
    copied = {split: info for split, info in earlier.splits.items() if split not in present}
    for split in copied:
        for path in earlier.paths(split):
            shutil.copyfile(path, folder / path.name)
    return copied


# New vocabularies. Each function writes the drafts, and returns the id of each draft number too.


def _with_new_words(drafts: _Drafts, settings: IdSettings) -> tuple[Vocabulary, np.ndarray]:
    """The special tokens come first, and then train's words by falling count."""
    special_tokens = [EOS, UNK, DOCUMENT_END] if drafts.has_documents else [EOS, UNK]
    in_text = [token.replace(DOCUMENT_END, DOCUMENT_END_CHAR) for token in special_tokens]
    numbers = NewWordNumbers(in_text, _WORD_RULES, cr_ends_lines=True)
    drafts.write(numbers, ends_documents=drafts.has_documents)

    seen = numbers.words
    counts = drafts.counts(["train"], len(seen))
    counts[: len(special_tokens)] = 0
    if np.count_nonzero(counts == 1) > 0.6 * counts.sum() + 10:
        log.warning(
            "Most words of this text occur only once, so a model of words would learn little."
            " --tokenizer=char or --tokenizer=bpe suits it better."
        )
    # Ties are in alphabetical order. As they first occur, rare words would spell out passages.
    frequent = by_falling_count(counts, settings.min_count or 1)
    frequent.sort(key=lambda number: (-counts[number], seen[number]))
    words = [*special_tokens, *(seen[number] for number in frequent)][: settings.max_vocab]
    vocabulary = Vocabulary(words, style="wikitext" if is_wikitext(seen, counts) else "plain")
    return vocabulary, vocabulary.tokenizer.ids_of(seen)


def _with_new_characters(drafts: _Drafts) -> tuple[Vocabulary, np.ndarray]:
    """Every character of every split gets an id, so that none is lost."""

    def code_points(text: Iterable[str], source: str) -> Iterator[np.ndarray]:
        return (np.frombuffer(piece.encode("utf-32-le"), "<i4") for piece in text)

    drafts.write(code_points, ends_documents=drafts.has_documents)
    counts = drafts.counts(drafts.conventions, _UNICODE_SIZE)
    counts[ord("\n")] += 1  # Scoring starts from a line end, whether or not the text has one.
    codes = by_falling_count(counts)
    id_of_code = np.full(_UNICODE_SIZE, UNKNOWN)
    id_of_code[codes] = np.arange(len(codes))
    tokens = [chr(code).replace(DOCUMENT_END_CHAR, DOCUMENT_END) for code in codes]
    return Vocabulary([*tokens, UNK], "char"), id_of_code


def _with_new_token_ids(drafts: _Drafts, settings: IdSettings) -> tuple[Vocabulary, np.ndarray]:
    """Each id keeps its number. The end-of-document token comes after the largest."""
    if settings.tokenizer != "word" or settings.min_count:
        flag = "--min_count" if settings.min_count else f"--tokenizer={settings.tokenizer}"
        raise UserError(f"The corpus is token ids, which are tokenized already. Leave {flag} out.")
    numbers = NewWordNumbers([DOCUMENT_END_CHAR], _ID_RULES, cr_ends_lines=True)
    drafts.write(numbers, ends_documents=drafts.has_documents)

    seen = numbers.words
    largest = max(map(int, seen[1:]))
    size = settings.max_vocab or largest + 1
    if largest >= size:
        raise UserError(
            f"The corpus has the id {largest}, which --max_vocab={size} has no room for. Raise it"
            f" to at least {largest + 1}, or leave it out."
        )
    tokens = [str(id) for id in range(size)]
    vocabulary = Vocabulary(
        tokens, style="ids", lines_are_documents=drafts.has_documents, public_order=True
    )
    if drafts.has_documents:
        vocabulary = vocabulary.with_document_end()
    return vocabulary, vocabulary.tokenizer.ids_of(seen)


def _subwords_or_bytes(text: TextSplits, settings: IdSettings) -> Vocabulary:
    has_documents = text.document_count > 1
    if settings.tokenizer == "byte":
        vocabulary = Vocabulary([str(byte) for byte in range(256)], "byte")
    else:
        size = settings.max_vocab or bpe.DEFAULT_SIZE
        characters = min(max(size * _SAMPLE_PER_SUBWORD, _SMALLEST_SAMPLE), _LARGEST_SAMPLE)
        subword_count = size - 1 if has_documents else size
        subwords = bpe.Subwords.train(text.sample(characters), subword_count)
        vocabulary = Vocabulary.from_subwords(subwords)
    return vocabulary.with_document_end() if has_documents else vocabulary


# Known vocabularies.


def _with_known_vocabulary(
    vocabulary: Vocabulary, drafts: _Drafts, settings: IdSettings
) -> np.ndarray:
    numbering = numbering_for(vocabulary, drafts.text.corpus.holds_ids, bool(settings.counted_here))
    drafts.write(numbering, ends_documents=vocabulary.document_end_id is not None)
    return unchanged_ids(vocabulary)


def numbering_for(vocabulary: Vocabulary, text_is_ids: bool, is_tokenized: bool) -> Numbering:
    """Returns the fastest way to turn a long text into the ids of `vocabulary`.

    A text that `is_tokenized` has the vocabulary's own words between its spaces.
    """
    ids = vocabulary.ids

    def id_of_word(word: str) -> int:
        return ids.get(word, UNKNOWN)

    def id_of_number(word: str) -> int:
        """The ids come from the tokenizer that the vocabulary is, so they index its tokens."""
        if word != DOCUMENT_END_CHAR and int(word) >= len(vocabulary):
            raise UserError(
                f"The corpus has the id {word}, but the vocabulary has only {len(vocabulary):,}"
                " tokens. Give --vocabulary the tokenizer that made these ids."
            )
        return ids[word] if word == DOCUMENT_END_CHAR else int(word)

    if vocabulary.holds_ids:
        return WordNumbers(id_of_word, _ID_RULES, cr_ends_lines=True)
    if text_is_ids:
        return WordNumbers(id_of_number, _ID_RULES, cr_ends_lines=True)
    splits_at_spaces = vocabulary.kind == "word" and (is_tokenized or vocabulary.style == "plain")
    if splits_at_spaces and not vocabulary.lower_case and EOS in ids:
        return WordNumbers(id_of_word, _WORD_RULES, cr_ends_lines=True)
    return vocabulary.tokenizer.encode_pieces


def _grown(old: Vocabulary, text: TextSplits, settings: IdSettings) -> Vocabulary:
    """Returns the vocabulary with the tokens that the text needs added at its end."""
    has_documents = text.document_count > 1
    if settings.adds_document_end and has_documents and old.style in ("plain", "wikitext", "ids"):
        old = old.with_document_end()
    if not settings.grows:
        return old
    new = []
    if text.corpus.holds_ids:
        new = _new_token_ids(old, text) if old.holds_ids else []
    elif old.kind == "char" and old.style == "plain":
        new = _new_characters(old, text)
    elif settings.add_words:
        new = _new_words(old, text, settings)
    if new:
        what = "characters" if old.kind == "char" else "words"
        if old.holds_ids:
            what = "ids"
        log.info(f"Adding {len(new)} {what} to the vocabulary, which had {len(old)}.")
    return old.extended(new)


def _new_characters(old: Vocabulary, text: TextSplits) -> list[str]:
    found: set[str] = set()
    for split in text.blocks:
        for piece in text.text(split):
            found.update(piece)
    return sorted(found - {"\r", *old.ids})  # A model without CR reads CRLF as LF.


def _new_token_ids(old: Vocabulary, text: TextSplits) -> list[str]:
    found: set[str] = set()
    for split in text.blocks:
        for piece in cut_into_whole_words(text.text(split), split):
            found.update(piece.split())
    return sorted(found - old.ids.keys(), key=int)


def _new_words(old: Vocabulary, text: TextSplits, settings: IdSettings) -> list[str]:
    assert isinstance(old.tokenizer, WordTokenizer)
    known = old.ids
    counts: collections.Counter[str] = collections.Counter()
    for piece in cut_into_whole_words(text.text("train"), text.corpus.files.describe("train")):
        counts.update(word for word in old.tokenizer.tokenize(piece) if word not in known)
        require_few_words(len(counts))
    words = [word for word, count in counts.items() if count >= (settings.min_count or 1)]
    words.sort(key=lambda word: (-counts[word], word))
    return words[: max(0, (settings.max_vocab or MAX_VOCABULARY) - len(old))]


def _with_conventions(
    vocabulary: Vocabulary, train: TextConventions, given: Vocabulary | None
) -> Vocabulary:
    """Notes how the training text is written. What a `given` vocabulary's text had still counts."""
    has_words = vocabulary.kind == "word"
    keeps_cr = train.has_carriage_returns or bool(given and given.line_end("\r") == "\r")
    controls_before = given.controls if given else ""
    controls = None
    if controls_before is not None:
        controls = "".join(sorted(train.controls.union(controls_before)))
    return dataclasses.replace(
        vocabulary,
        keeps_cr=None if has_words else keeps_cr,
        only_crlf=train.has_only_crlf and not has_words,
        controls=controls,
        lines_are_documents=train.lines_are_documents,
        normal_form=train.normal_form,
        spaces_between_words=has_words or train.has_spaces_between_words,
        public_order=not given or given.public_order,
    )
