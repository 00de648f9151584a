"""The vocabulary: from text to token ids and back, and saving and loading.

    vocabulary = Vocabulary.load("model")
    ids = vocabulary.resolve(vocabulary.lookup("a well-known shop\\n"))
    text = "".join(map(vocabulary.decoder().push, ids))

The rules of each kind of token are in tokenization/. Vocabularies are built from a corpus in
data/tokenize_standard.py and data/tokenize_custom.py.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from .compat.corpus_formats import VOCABULARY_FORMAT
from .config.corpus_options import MAX_VOCABULARY
from .system.errors import UserError
from .system.files import write_json, write_text
from .system.text_files import TextFile, read_lines, read_whole_text
from .tokenization.bpe import Subwords, SubwordTokenizer
from .tokenization.characters import ByteTokenizer, CharacterTokenizer
from .tokenization.detokenize import Decoder
from .tokenization.pieces import MAX_WORD_LENGTH
from .tokenization.special_tokens import DOCUMENT_END, DOCUMENT_END_CHAR, EOS, LM1B_EOS, UNKNOWN
from .tokenization.tokenizer import LINE_END, Tokenizer
from .tokenization.words import WordTokenizer

_SETTINGS_FILE = "vocabulary.json"
_TOKENS_FILE = "vocabulary.txt"
_SUBWORDS_FILE = "tokenizer.json"
_HOW_TO_RESTORE = "Restore it, or copy the vocabulary from its folder in the corpus's txl-prepared."

# The values that vocabulary.json may have for each setting, apart from `cutoffs` and `controls`.
_VALID_SETTINGS: dict[str, tuple[Any, ...]] = {
    "kind": ("word", "char", "byte", "bpe"),
    "style": ("plain", "wikitext", "lm1b", "text8", "enwik8", "ids"),
    "lower_case": (True, False),
    "keeps_cr": (True, False, None),
    "only_crlf": (True, False),
    "lines_are_documents": (True, False),
    "normal_form": ("NFC", "NFD", None),
    "spaces_between_words": (True, False, None),
    "public_order": (True, False),
    "renumbered": (True, False),
}
# Python passes the undecodable bytes of a command line on as lone surrogates.
_NOT_TEXT = re.compile(f"[\ud800-\udfff{DOCUMENT_END_CHAR}]")


@dataclasses.dataclass(frozen=True, repr=False)
class Vocabulary:
    """The tokens in the order of their ids, and how to split raw text into them."""

    tokens: Sequence[str]
    # word, char, byte (each token is a byte's decimal value) or bpe.
    kind: str = "word"
    # plain, or the data set whose conventions raw text is brought into: wikitext, lm1b, text8 or
    # enwik8. With the style ids, the words are the numbers of a user's own tokenizer.
    style: str = "plain"
    lower_case: bool = False
    # The adaptive softmax's cutoffs, if this is a model's vocabulary. New corpora inherit them.
    cutoffs: tuple[int, ...] | None = None
    subwords: Subwords | None = dataclasses.field(default=None, compare=False)

    # The conventions of the training text, which scored and generated text follow. None is unknown.
    keeps_cr: bool | None = None  # Its line ends had carriage returns.
    only_crlf: bool = False  # Nearly all of its lines ended in CRLF.
    controls: str | None = None  # The control characters that it had.
    lines_are_documents: bool = False  # Nearly every line was a document.
    normal_form: Literal["NFC", "NFD"] | None = None  # How Unicode spelt its accents.
    spaces_between_words: bool | None = None  # True of English, and false of Chinese.

    # Rare words that are numbered as they first occur spell out passages of the training text.
    public_order: bool = False  # The order of the tokens reveals no such passage.
    renumbered: bool = False  # `share` changed the order, so the corpus's records no longer fit.

    # Making a vocabulary.

    @classmethod
    def from_words(
        cls,
        words: Iterable[str],
        *,
        style: str | None = None,
        lower_case: bool = False,
        cutoffs: Sequence[int] | None = None,
    ) -> "Vocabulary":
        """Makes a vocabulary of `words`. If `@-@` is among them, the default style is wikitext."""
        words = list(words)
        _check_words(words)
        if style is None:
            style = "wikitext" if "@-@" in words else "plain"
        return cls(words, "word", style, lower_case, None if cutoffs is None else tuple(cutoffs))

    @classmethod
    def from_subwords(cls, subwords: Subwords) -> "Vocabulary":
        return cls(subwords.tokens, "bpe", subwords=subwords)

    def extended(self, new_tokens: Sequence[str]) -> "Vocabulary":
        """Returns a copy with `new_tokens` at the end of the last cluster. Old ids stay valid."""
        tokens = [*self.tokens, *new_tokens]
        cutoffs = (*self.cutoffs[:-1], len(tokens)) if self.cutoffs else self.cutoffs
        return dataclasses.replace(self, tokens=tokens, cutoffs=cutoffs)

    def with_document_end(self) -> "Vocabulary":
        return self if DOCUMENT_END in self.ids else self.extended([DOCUMENT_END])

    # Tokens and their ids.

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if self.subwords:
            return SubwordTokenizer(self.tokens, self.subwords)
        if self.kind == "char":
            return CharacterTokenizer(self.tokens, self.style)
        if self.kind == "byte":
            return ByteTokenizer(self.tokens, self.style)
        return WordTokenizer(self.tokens, self.style, self.lower_case)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def ids(self) -> dict[str, int]:
        return self.tokenizer.ids

    @property
    def eos_id(self) -> int | None:
        """The id of a line end. text8, enwik8 and token ids have none."""
        return self.tokenizer.eos_id

    @property
    def unk_id(self) -> int | None:
        return self.tokenizer.unk_id

    @property
    def document_end_id(self) -> int | None:
        """The id that follows each document, if the corpus had several."""
        return self.ids.get(DOCUMENT_END)

    @property
    def holds_ids(self) -> bool:
        """Whether the corpus was token ids. Its text is then numbers with spaces between them."""
        return self.style == "ids"

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for two vocabularies if each id means the same token in both."""
        return hashlib.sha256(json.dumps([self.kind, *self.tokens]).encode()).hexdigest()[:16]

    # From text to ids.

    def lookup(self, text: str) -> np.ndarray:
        """Returns the ids of raw text, with UNKNOWN for each token that the vocabulary lacks.

        A line end becomes the end-of-line token. None is added at the end of the text.
        """
        return self.tokenizer.encode(_NOT_TEXT.sub("\ufffd", text))

    def resolve(self, ids: np.ndarray) -> np.ndarray:
        """Replaces each UNKNOWN by the id of the unknown token, or drops it if there is none."""
        if self.unk_id is None:
            return ids[ids != UNKNOWN]
        return np.where(ids == UNKNOWN, self.unk_id, ids)

    def spans(self, text: str) -> np.ndarray:
        """Returns [tokens, 2]: where in `text` each id of `lookup` starts and ends."""
        spans = self.tokenizer.spans(_NOT_TEXT.sub("\ufffd", text))
        return np.fromiter(itertools.chain.from_iterable(spans), np.int64).reshape(-1, 2)

    def line_end(self, found: str = "\n") -> str:
        """Returns the line end to score in place of the one that was `found` in a text."""
        if self.only_crlf:
            return "\r\n"
        keeps_cr = "\r" in self.ids if self.keeps_cr is None else self.keeps_cr
        return found if found and keeps_cr and self.kind != "word" else "\n"

    def with_own_line_ends(self, text: str) -> str:
        return LINE_END.sub(lambda found: self.line_end(found[0]), text)

    def with_own_normal_form(self, text: str) -> str:
        """Spells accented letters as the corpus did: as one character, or as letter and accent."""
        return unicodedata.normalize(self.normal_form, text) if self.normal_form else text

    # From ids to text.

    def decoder(self) -> Decoder:
        """Returns an object whose `push(id)` gives the text that each next id adds."""
        return self.tokenizer.decoder(self.spellings)

    @functools.cached_property
    def spellings(self) -> Sequence[bytes] | None:
        """The bytes of text that each id stands for. None for words, whose spacing is lost."""
        return self.tokenizer.spellings()

    def spelling(self, id: int) -> str:
        """Returns a token for people to read: ` the` for `Ġthe`, and `\\xe8` for a lone byte."""
        if self.spellings is None or id in (self.unk_id, self.document_end_id):
            return self.tokens[id]
        return self.spellings[id].decode(errors="backslashreplace")

    def token_bytes(self) -> np.ndarray | None:
        """Returns how many bytes of text each id stands for, or None if tokenizing loses text."""
        if self.spellings is None or (self.subwords and not self.subwords.is_byte_level):
            return None
        return np.array([len(spelling) for spelling in self.spellings])

    # Saving and loading.

    @staticmethod
    def exists(folder: Path | str) -> bool:
        return Path(folder, _SETTINGS_FILE).is_file()

    def save(self, folder: Path | str) -> None:
        """Writes the tokens, one on each line, and the settings."""
        lines = self.tokens
        if self.kind != "word":  # These tokens may be white space, so they need quotes.
            lines = [json.dumps(token, ensure_ascii=False) for token in self.tokens]
        write_text(Path(folder, _TOKENS_FILE), "\n".join([*lines, ""]))
        if self.subwords:
            write_text(Path(folder, _SUBWORDS_FILE), self.subwords.definition)
        names = (*_VALID_SETTINGS, "cutoffs", "controls", "document_end_id", "fingerprint")
        settings = {name: getattr(self, name) for name in names}
        write_json(Path(folder, _SETTINGS_FILE), {"version": VOCABULARY_FORMAT.version, **settings})

    @classmethod
    def load(cls, folder: Path | str) -> "Vocabulary":
        """Reads what `save` wrote, and refuses it if it was changed."""
        if not cls.exists(folder):
            raise UserError(
                f"{folder} holds no vocabulary: there is no {_SETTINGS_FILE} in it. Give a"
                " model folder."
            )
        required = {"kind": str, "style": str, "lower_case": bool, "fingerprint": str}
        saved = VOCABULARY_FORMAT.read(Path(folder, _SETTINGS_FILE), required, fix=_HOW_TO_RESTORE)
        settings = _checked_settings(saved, Path(folder, _SETTINGS_FILE))

        path = Path(folder, _SUBWORDS_FILE if saved["kind"] == "bpe" else _TOKENS_FILE)
        changed = UserError(f"{path} was changed or cut short after saving. {_HOW_TO_RESTORE}")
        try:
            tokens, subwords = _read_tokens(path, saved)
        except (ValueError, RecursionError):
            raise changed from None
        vocabulary = cls(tokens, subwords=subwords, **settings)
        if vocabulary.fingerprint != saved["fingerprint"]:
            raise changed
        return vocabulary

    @classmethod
    def open(cls, path: Path) -> "Vocabulary":
        """Opens what --vocabulary names: a saved vocabulary, a tokenizer.json or a list of words.

        The last two get a token for the line end, after all their own, if they have none.
        """
        if not path.exists():
            raise UserError(f"{path} does not exist. Give a model folder or a vocabulary file.")
        if path.name in (_SETTINGS_FILE, _TOKENS_FILE, _SUBWORDS_FILE) and cls.exists(path.parent):
            return cls.load(path.parent)
        if path.is_dir():
            if cls.exists(path) or not (path / _SUBWORDS_FILE).exists():
                return cls.load(path)
            path = path / _SUBWORDS_FILE
        file = TextFile(path)
        if file.suffix == ".json":
            return cls.from_subwords(Subwords(read_whole_text(file), str(file)).with_line_end())
        return _from_word_list(path)


def read_word_list(path: Path) -> list[str]:
    """Returns the first word of each line of a file. The rest of a line is often a count."""
    lines = read_lines(TextFile(path), limit=16 * MAX_WORD_LENGTH)
    words = (line.split(maxsplit=1)[0] for line in lines if line.strip())
    return list(itertools.islice(words, MAX_VOCABULARY + 1))


def _from_word_list(path: Path) -> Vocabulary:
    words = read_word_list(path)
    subword_count = sum(word.startswith(("▁", "##", "Ġ")) for word in words)
    if subword_count > len(words) / 10:
        raise UserError(
            f"{path} lists subwords, but not how to split text into them. Give --vocabulary that"
            " tokenizer's tokenizer.json."
        )
    if EOS in words or not words:
        return Vocabulary.from_words(words)
    if LM1B_EOS in words:
        return Vocabulary.from_words(words, style="lm1b")
    return Vocabulary.from_words([*words, EOS])


def _check_words(words: Sequence[str]) -> None:
    if not 0 < len(words) <= MAX_VOCABULARY:
        raise UserError(
            f"A vocabulary has 1 to {MAX_VOCABULARY:,} words, not {len(words):,}. Check"
            " the list of words."
        )
    seen: set[str] = set()
    for word in words:
        if word in seen or "\n" in word:
            raise UserError(
                f"The vocabulary's word {word!r} occurs twice or holds a line end. Remove it."
            )
        seen.add(word)


def _checked_settings(saved: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns the fields of a `Vocabulary` that the content of vocabulary.json gives."""
    settings = {name: saved[name] for name in _VALID_SETTINGS if name in saved}
    cutoffs = saved.get("cutoffs")
    controls = saved.get("controls")
    is_valid = (
        all(value in _VALID_SETTINGS[name] for name, value in settings.items())
        and isinstance(controls, str | None)
        and isinstance(cutoffs, list | None)
        and all(isinstance(cutoff, int) for cutoff in cutoffs or ())
    )
    if not is_valid:
        raise UserError(f"{path} is damaged. {_HOW_TO_RESTORE}")
    return settings | {"controls": controls, "cutoffs": None if cutoffs is None else tuple(cutoffs)}


def _read_tokens(path: Path, saved: dict[str, Any]) -> tuple[list[str], Subwords | None]:
    text = path.read_text(encoding="utf-8")
    if saved["kind"] == "bpe":
        subwords = Subwords(text, str(path))
        if saved.get("document_end_id") is None:
            return subwords.tokens, subwords
        return [*subwords.tokens, DOCUMENT_END], subwords
    lines = text.split("\n")[:-1]
    return (lines if saved["kind"] == "word" else [json.loads(line) for line in lines]), None
