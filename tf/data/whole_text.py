"""Reads all of a text, without splits: to evaluate it, or to choose a tokenizer for it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..config.corpus_options import CorpusConfig
from ..system.console import log
from ..system.errors import UserError
from ..tokenization.conventions import TextConventions
from ..tokenization.pieces import cut_between_words
from ..tokenization.special_tokens import DOCUMENT_END_CHAR
from ..vocabulary import Vocabulary
from .corpus_files import UNSPLIT, CorpusFiles
from .decoded_text import byte_count
from .find_files import find_files
from .hold_out import usual_held_out_fraction
from .read_corpus import read_corpus
from .splits import sample_of
from .summary import warnings_about
from .tokenize_custom import numbering_for


class TextSample(NamedTuple):
    text: str
    train_bytes: int  # About how large the train split will be.
    holds_ids: bool


def sample_corpus(files: CorpusFiles, config: CorpusConfig, characters: int) -> TextSample:
    """Returns about so many characters, spread evenly over the training files."""
    corpus = read_corpus(files.only_train(), config)
    documents = corpus.documents["train"]
    size = byte_count(documents)
    sample = sample_of(corpus.decoded.text(documents, ""), size, characters)
    held_out = len(files.splits_to_draw) * usual_held_out_fraction(int(documents["size"].sum()))
    return TextSample("".join(sample), round(size * (1 - held_out)), corpus.holds_ids)


def file_ids(
    path: Path, vocabulary: Vocabulary, config: CorpusConfig
) -> Iterator[tuple[np.ndarray, int]]:
    """Yields all of a file or a folder in pieces: ids with UNKNOWN among them, and their bytes.

    The text is first spelt as the vocabulary's own corpus was.
    """
    if not (path.is_file() or path.is_dir()):
        problem = "is not a file" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. Name a file or a folder of text.")
    if config.valid_files or config.test_files:
        raise UserError(f"All of {path} is scored. Leave --valid_files and --test_files out.")
    files, skipped = find_files(path, config.files, plain_text=bool(config.plain_text))
    if not files:
        raise UserError(f"{path} has no text files. Check --input and --files.")
    corpus = read_corpus(
        CorpusFiles(path, {UNSPLIT: files}, skipped),
        dataclasses.replace(config, dataset=None),
        is_list=vocabulary.lines_are_documents,
    )
    for warning in warnings_about(corpus):
        log.warning(warning)

    documents = corpus.documents["train"]
    document_end = "" if len(documents) > 1 else None
    if vocabulary.document_end_id is not None:
        document_end = DOCUMENT_END_CHAR
    read = TextConventions()
    text = read.counting(corpus.decoded.text(documents, document_end))
    text = map(vocabulary.with_own_normal_form, cut_between_words(text))
    if vocabulary.only_crlf:
        text = map(vocabulary.with_own_line_ends, text)

    bytes_so_far = 0
    for ids in numbering_for(vocabulary, corpus.holds_ids, is_tokenized=False)(text, str(path)):
        has_text = not (corpus.holds_ids or vocabulary.holds_ids)
        yield ids, read.text_bytes - bytes_so_far if has_text else 0
        bytes_so_far = read.text_bytes
