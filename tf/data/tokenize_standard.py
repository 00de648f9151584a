"""Tokenizes the six standard data sets, with the ids that NVIDIA's release gives them.

Their files hold tokens between spaces, whether those stand for words, characters or bytes.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..config.corpus_options import SPLITS, Dataset
from ..system.console import log
from ..system.errors import UserError
from ..system.text_files import TextFile, read_text
from ..tokenization import wikitext
from ..tokenization.special_tokens import LM1B_EOS, LM1B_UNK, UNK, UNKNOWN
from ..tokenization.word_numbers import NewWordNumbers, WordNumbers
from ..vocabulary import Vocabulary, read_word_list
from .corpus_files import CorpusFiles
from .corpus_info import fit_cutoffs
from .draft_ids import DraftIds, by_falling_count, unchanged_ids, write_draft
from .id_settings import IdSettings
from .prepared_ids import Tokenized
from .workers import map_in_processes


def tokenize_standard(
    files: CorpusFiles, settings: IdSettings, given: Vocabulary | None, folder: Path, processes: int
) -> Tokenized:
    """Writes a vocabulary and ids into `folder`. A `given` vocabulary keeps its ids."""
    rules = settings.rules
    drafts = DraftIds(folder)
    vocabulary = given
    if not vocabulary and settings.dataset == "lm1b":
        vocabulary = _lm1b_vocabulary(files)

    if vocabulary:
        ids = vocabulary.ids
        known_words = WordNumbers(lambda word: ids.get(word, UNKNOWN), rules, cr_ends_lines=False)
        processes = processes if settings.dataset == "lm1b" else 1
        text_bytes = _write_drafts(files, settings.encoding, known_words, drafts, processes)
        id_of_number = unchanged_ids(vocabulary)
    else:
        new_words = NewWordNumbers(rules.line_end.split(), rules, cr_ends_lines=False)
        text_bytes = _write_drafts(files, settings.encoding, new_words, drafts, processes=1)
        words = new_words.words
        del new_words  # Its tables are larger than the vocabulary.
        vocabulary = _counted_vocabulary(words, drafts, rules)
        id_of_number = vocabulary.tokenizer.ids_of(words)
    vocabulary.save(folder)

    splits = {s: drafts.finish(s, vocabulary, id_of_number, text_bytes[s]) for s in SPLITS}
    token_bytes = vocabulary.token_bytes()
    if token_bytes is not None:  # enwik8's and text8's files are larger than their text.
        for split, counts in drafts.id_counts.items():
            splits[split] = splits[split]._replace(text_bytes=int(counts @ token_bytes))
    cutoffs = (
        _cutoffs(settings, len(vocabulary)) if vocabulary.cutoffs is None else vocabulary.cutoffs
    )
    unknown_fraction = drafts.unknown_fraction(vocabulary, splits["train"])
    return Tokenized(len(vocabulary), cutoffs, splits, unknown_fraction, parts=list(files.parts))


def _lm1b_vocabulary(files: CorpusFiles) -> Vocabulary:
    listed = read_word_list(files.parts["vocabulary"][0].path)
    words = list(dict.fromkeys([*listed, LM1B_EOS, LM1B_UNK]))
    return Vocabulary(words, style="lm1b", public_order=True)


def _write_drafts(
    files: CorpusFiles, encoding: str | None, numbers: WordNumbers, drafts: DraftIds, processes: int
) -> dict[str, int]:
    """Writes a draft of each file, and returns the bytes of each split's text."""
    shards = [
        (split, file, drafts.new_path(split)) for split in SPLITS for file in files.parts[split]
    ]

    def write_shard(number: int) -> int:
        split, file, path = shards[number]
        if not any(map(str.strip, read_text(file, encoding))):
            raise UserError(
                f"The {split} split is empty: there is no text in {file}. Copy or download"
                " the data set again."
            )
        sizes: list[int] = []
        write_draft(path, split, numbers(_measured(file, encoding, sizes), files.describe(split)))
        return sum(sizes)

    text_bytes = dict.fromkeys(SPLITS, 0)
    sizes = map_in_processes(write_shard, len(shards), processes)
    for (split, _, _), size in zip(shards, sizes, strict=True):
        text_bytes[split] += size
    return text_bytes


def _measured(file: TextFile, encoding: str | None, sizes: list[int]) -> Iterator[str]:
    for piece in read_text(file, encoding):
        sizes.append(len(piece.encode()))
        yield piece


def _counted_vocabulary(seen: list[str], drafts: DraftIds, rules: Dataset) -> Vocabulary:
    """The end-of-line token comes first, then words by falling count and first occurrence."""
    special_tokens = rules.line_end.split()
    counts = drafts.counts(rules.counted, len(seen))
    counts[: len(special_tokens)] = 0
    words = [*special_tokens, *(seen[number] for number in by_falling_count(counts))]
    if len(words) < len(seen) and not {UNK, LM1B_UNK} & set(words):
        words.append(UNK)  # Last, so that all other ids are NVIDIA's.

    vocabulary = Vocabulary(words, rules.kind, rules.style, rules.lower_case, public_order=True)
    if rules.style == "wikitext" and not is_wikitext(seen, counts):
        # A user's own three files were taken for WikiText. They keep their own spacing.
        return dataclasses.replace(vocabulary, style="plain", public_order=False)
    return vocabulary


def is_wikitext(words: list[str], counts: np.ndarray) -> bool:
    """Returns whether a text with these word counts was tokenized by WikiText's rules."""
    return "@-@" in words and not wikitext.is_raw_prose(zip(words, counts.tolist(), strict=True))


def _cutoffs(settings: IdSettings, vocab_size: int) -> tuple[int, ...]:
    usual = settings.rules.cutoffs
    cutoffs = fit_cutoffs(usual, vocab_size)
    if usual and usual[-1] >= vocab_size:
        log.info(
            f"The cutoffs of {settings.dataset}, {list(usual)}, do not fit a vocabulary of"
            f" {vocab_size}; so it gets {list(cutoffs)}"
        )
    return cutoffs
