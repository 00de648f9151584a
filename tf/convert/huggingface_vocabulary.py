"""Reads the vocabulary of a Hugging Face Transformer-XL, in any of its saved forms."""

import collections
import contextlib
from pathlib import Path
from typing import Any

from ..system.console import log
from ..system.errors import UserError
from ..system.files import read_json_object
from ..vocabulary import Vocabulary
from .huggingface_config import HOW_TO_RESTORE
from .tensor_files import read_object

VOCABULARY_FILES = ("vocab.pkl", "vocab.bin", "vocab.txt", "vocab.json")  # The preferred first.


def read_vocabulary(folder: Path) -> Vocabulary:
    """Returns the vocabulary in a model's folder."""
    files = [folder / name for name in VOCABULARY_FILES if (folder / name).is_file()]
    if not files:
        raise UserError(
            f"{folder} has no {' or '.join(VOCABULARY_FILES)}. Put the model's vocabulary there."
        )
    try:
        attributes = _tokenizer_attributes(files[0])
        words = _words_by_id(attributes)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(
            f"{files[0]} holds no Transformer-XL vocabulary. {HOW_TO_RESTORE}"
        ) from None
    is_lm1b = "<S>" in words and "<eos>" not in words
    return Vocabulary.from_words(
        _with_repaired_encoding(words),
        style="lm1b" if is_lm1b else None,
        lower_case=attributes.get("lower_case") is True,
    )


def _tokenizer_attributes(file: Path) -> Any:
    """Returns the attributes of their tokenizer, as far as `file` has them."""
    if file.suffix == ".txt":
        return {"idx2sym": Vocabulary.open(file).tokens}
    if file.suffix == ".json":
        return {"sym2idx": read_json_object(file, fix=HOW_TO_RESTORE)}
    return read_object(file)


def _words_by_id(attributes: Any) -> list[str]:
    """Returns the words in the order of their ids. Malformed `attributes` raise an error."""
    if attributes.get("sym2idx"):  # A tokenizer that was loaded and saved again has only this.
        word_of = {id: word for word, id in attributes["sym2idx"].items() if isinstance(id, int)}
        words = [word_of[id] for id in range(len(attributes["sym2idx"]))]
    else:
        words = list(attributes["idx2sym"])
    if not "".join(words).encode():  # This also fails for a word that is not valid Unicode.
        raise ValueError("no words")
    return words


def _with_repaired_encoding(words: list[str]) -> list[str]:
    """Repairs words whose UTF-8 was read as Latin-1. The published vocabulary has cafÃ© for café.

    A correct word with accents is seldom valid UTF-8 when it is written as Latin-1. So if most
    such words are valid, the whole vocabulary was misread.
    """
    non_ascii_words = [word for word in words if not word.isascii()]
    repairs = {}
    for word in non_ascii_words:
        with contextlib.suppress(UnicodeError):
            repairs[word] = word.encode("latin-1").decode("utf-8")
    if len(repairs) <= len(non_ascii_words) / 2:
        return words

    log.info("Repaired %d words of the vocabulary, which were UTF-8 read as Latin-1.", len(repairs))
    repaired = [repairs.get(word, word) for word in words]
    # A word keeps its old spelling if the new one would be that of another word.
    counts = collections.Counter(repaired)
    return [new if counts[new] == 1 else old for old, new in zip(words, repaired, strict=True)]
