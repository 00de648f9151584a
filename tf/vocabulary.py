"""Tokens and ids, in order: making a vocabulary, text to ids, ids to text, and its files."""

import dataclasses
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from .compat.corpus_formats import VOCABULARY_FORMAT
from .config.corpus_options import EOS, MAX_VOCABULARY, UNK
from .system.errors import UserError
from .system.files import write_json, write_text
from .system.text_files import TextFile, lines, pieces
from .tokenization import wikitext
from .tokenization.bpe import Subwords
from .tokenization.detokenize import ByteDecoder, ContextDecoder, Decoder, WordDecoder
from .tokenization.pieces import MARK, MAX_WORD_LENGTH, between_words, whole_words

UNKNOWN = -1  # What `lookup` gives a token that is outside the vocabulary.
DOCUMENT_END = "<end of document>"  # With its spaces, no text is ever cut into this token.

_SETTINGS, _TOKENS, _TOKENIZER = "vocabulary.json", "vocabulary.txt", "tokenizer.json"
_KINDS, _STYLES = ("word", "char", "byte", "bpe"), ("plain", "wikitext", "lm1b", "text8", "enwik8")
_HABITS = {"keeps_cr": bool, "controls": str, "lines_are_documents": bool, "public_order": bool}
_HABITS |= {"only_crlf": bool, "renumbered": bool}
_LINE_END = re.compile(r"\r\n?|\n")
_WORD_OR_LINE_END = re.compile(r"\r\n?|\n|\S+")
_CLUSTER_SHARES = (0.85, 0.95, 0.99)  # Of the training tokens, below each cutoff.
_SMALLEST_HEAD, _SMALLEST_CLUSTERED = 1000, 5000
_DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@dataclasses.dataclass(frozen=True, repr=False)
class Vocabulary:
    """The tokens in id order, and the rules that cut raw text into them.

    `kind` is word, char, byte (each token a decimal value) or bpe. `style` is plain, or names the
    data set whose conventions raw text must follow: wikitext, lm1b, text8 or enwik8. `cutoffs` are
    those of the model that uses these ids, if known; a corpus prepared with them inherits them.

    Of the training text, if known: `keeps_cr` is whether its lines ended in CRLF or CR, `controls`
    are its control characters, and with `lines_are_documents` nearly every line was a document.
    With `public_order`, no passage of it can be read off the order of the tokens.
    """

    tokens: Sequence[str]
    kind: str = "word"
    style: str = "plain"
    lower_case: bool = False
    cutoffs: tuple[int, ...] | None = None
    subwords: Subwords | None = dataclasses.field(default=None, compare=False)
    keeps_cr: bool | None = None
    controls: str | None = None
    lines_are_documents: bool = False
    public_order: bool = False
    only_crlf: bool = False  # Nearly every line ended so, and a bare LF would seem a fault.
    renumbered: bool = False  # For other people. Its corpus's records have the old ids.

    @classmethod
    def from_words(
        cls,
        words: Iterable[str],
        *,
        style: str | None = None,
        lower_case: bool = False,
        cutoffs: Sequence[int] | None = None,
    ) -> "Vocabulary":
        """Words in id order. Unless `style` says, they are WikiText's if `@-@` is among them."""
        words = list(words)
        if not 0 < len(words) <= MAX_VOCABULARY:
            raise UserError(f"A vocabulary has 1 to {MAX_VOCABULARY:,} words, not {len(words):,}.")
        seen: set[str] = set()
        for word in words:
            if word in seen or "\n" in word:
                raise UserError(f"The vocabulary's word {word!r} occurs twice or holds a line end.")
            seen.add(word)
        style = style or ("wikitext" if "@-@" in seen else "plain")
        return cls(words, "word", style, lower_case, None if cutoffs is None else tuple(cutoffs))

    @classmethod
    def from_subwords(cls, subwords: Subwords) -> "Vocabulary":
        return cls(subwords.tokens, "bpe", subwords=subwords)

    def __len__(self) -> int:
        return len(self.tokens)

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        ids = {token: id for id, token in enumerate(self.tokens)}
        return ids | {MARK: ids[DOCUMENT_END]} if DOCUMENT_END in ids else ids

    @functools.cached_property
    def eos_id(self) -> int | None:
        """The end-of-line token. text8 and enwik8 have none."""
        if self.subwords:
            return self.subwords.eos_id
        word = "<S>" if self.style == "lm1b" else EOS
        return self.ids.get({"word": word, "char": "\n", "byte": "10"}[self.kind])

    @functools.cached_property
    def unk_id(self) -> int | None:
        if self.subwords:
            return self.subwords.unk_id
        first, second = ("<UNK>", UNK) if self.style == "lm1b" else (UNK, "<UNK>")
        return self.ids.get(first, self.ids.get(second))

    @functools.cached_property
    def document_end_id(self) -> int | None:
        """The mark after each document's last line end, if the corpus had several documents."""
        return self.ids.get(DOCUMENT_END)

    def extended(self, tokens: Sequence[str]) -> "Vocabulary":
        """With new tokens after the old ones, in the last cluster."""
        tokens = [*self.tokens, *tokens]
        cutoffs = (*self.cutoffs[:-1], len(tokens)) if self.cutoffs else self.cutoffs
        return dataclasses.replace(self, tokens=tokens, cutoffs=cutoffs)

    def with_document_end(self) -> "Vocabulary":
        return self if DOCUMENT_END in self.ids else self.extended([DOCUMENT_END])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two vocabularies if each id means the same token in both."""
        return hashlib.sha256(json.dumps([self.kind, *self.tokens]).encode()).hexdigest()[:16]

    def lookup(self, text: str) -> np.ndarray:
        """The ids of raw text, cut into tokens as this vocabulary's corpus was.

        A line end becomes the end-of-line token, and none is added at the end. A token outside
        the vocabulary gives UNKNOWN.
        """
        text = _as_text(text)
        if self.subwords:
            return self._mark_unknown(np.array(self.subwords.encode(text), np.int32))
        return self._lookup(text)

    def _lookup(self, text: str) -> np.ndarray:
        if self.kind == "word":
            return self.lookup_tokens(self.words(text))
        if self.kind == "byte":  # No UTF-8 has the byte 255.
            data = self._characters(text).encode().replace(MARK.encode(), b"\xff")
            return self._id_of_byte[np.frombuffer(data, np.uint8)]
        return self.lookup_tokens(self._characters(text))

    def lookup_each(self, text: Iterable[str], name: str) -> Iterator[np.ndarray]:
        """`lookup` of a long text, in pieces, and with the id of each MARK. It is quicker too."""
        cut = whole_words(text, name) if self.kind == "word" else between_words(text)
        if self.subwords:
            return map(self._mark_unknown, self.subwords.encode_each(cut))
        return map(self._lookup, cut)

    def _mark_unknown(self, ids: np.ndarray) -> np.ndarray:
        return ids if self.unk_id is None else np.where(ids == self.unk_id, UNKNOWN, ids)

    def lookup_tokens(self, tokens: Sequence[str]) -> np.ndarray:
        ids = map(self.ids.get, tokens, itertools.repeat(UNKNOWN))
        return np.fromiter(ids, np.int32, len(tokens))

    def resolve(self, ids: np.ndarray) -> np.ndarray:
        """Replaces each UNKNOWN by the unknown token, or drops it if there is none."""
        unknown = ids == UNKNOWN
        return ids[~unknown] if self.unk_id is None else np.where(unknown, self.unk_id, ids)

    def words(self, text: str) -> list[str]:
        """The tokens of a word vocabulary, known or not."""
        text = text.lower() if self.lower_case else text
        words = _LINE_END.sub(f" {' '.join(self._line_end_words)} ", text).split()
        return words if self.style == "plain" else [*itertools.chain(*self._split(words))]

    @property
    def _line_end_words(self) -> list[str]:
        """In lm1b one closes a sentence and one opens the next."""
        count = 2 if self.style == "lm1b" else 1
        return [] if self.eos_id is None else [self.tokens[self.eos_id]] * count

    def _split(self, words: Sequence[str]) -> Iterator[list[str]]:
        if self.style == "plain":
            return ([word] for word in words)
        return wikitext.split_words(words, self.ids, mark_joins=self.style == "wikitext")

    def _characters(self, text: str) -> str:
        """The text as a vocabulary of characters or bytes reads it."""
        if self.style == "text8":  # It has a to z, digits spelt out, and one `_` for all else.
            text = re.sub("[0-9]", lambda digit: f" {_DIGIT_NAMES[int(digit[0])]} ", text.lower())
            return re.sub("[^a-z]+", "_", text)
        if self.style == "enwik8":
            return text.replace("\n", "")
        return _LINE_END.sub("\n", text) if self.kind == "char" and "\r" not in self.ids else text

    def line_end(self, found: str = "\n") -> str:
        """What to score for a line that ended in `found`: a CR counts if training had them."""
        if self.only_crlf:
            return "\r\n"
        keeps_cr = "\r" in self.ids if self.keeps_cr is None else self.keeps_cr
        return found if found and keeps_cr and self.kind != "word" else "\n"

    def with_own_line_ends(self, text: str) -> str:
        return _LINE_END.sub(lambda end: self.line_end(end[0]), text)

    def spans(self, text: str) -> np.ndarray:
        """[tokens, 2]: the characters of `text` at which each id of `lookup` starts and ends."""
        text = _as_text(text)
        if self.subwords:
            spans: Iterable[tuple[int, int]] = self.subwords.spans(text)
        else:
            spans = self._word_spans(text) if self.kind == "word" else self._character_spans(text)
        return np.fromiter(itertools.chain.from_iterable(spans), np.int64).reshape(-1, 2)

    def _word_spans(self, text: str) -> Iterator[tuple[int, int]]:
        found = [
            (word.lower() if self.lower_case else word, match.span())
            for match in _WORD_OR_LINE_END.finditer(text)
            for word in (self._line_end_words if match[0].isspace() else [match[0]])
        ]
        words = [word for word, _ in found]
        for tokens, (word, (start, end)) in zip(self._split(words), found, strict=True):
            at = 0
            for token in tokens[:-1]:
                length = len(token if word.startswith(token, at) else wikitext.spelt(token))
                yield min(start + at, end), min(start + at + length, end)
                at += length
            yield min(start + at, end), end

    def _character_spans(self, text: str) -> Iterator[tuple[int, int]]:
        read = functools.cache(self._characters)
        last = ""
        for match in re.finditer(r"(?s)\r\n|.", text):
            start, end = match.span()
            unit = read(match[0])
            if self.style == "text8":  # A run of other characters is one token.
                unit = unit.removeprefix("_") if last == "_" else unit
                last = unit[-1:] or last
            if unit == "\r\n":
                yield from [(start, start + 1), (start + 1, end)]
            else:
                yield from [(start, end)] * len(unit.encode() if self.kind == "byte" else unit)

    @functools.cached_property
    def _id_of_byte(self) -> np.ndarray:
        return self.lookup_tokens([*map(str, range(255)), DOCUMENT_END])

    @functools.cached_property
    def spellings(self) -> Sequence[bytes] | None:
        """The bytes of text that each id stands for. None for words, whose spacing is lost."""
        if self.subwords:
            return self.subwords.spellings() + [b""] * (self.document_end_id is not None)
        if self.kind == "word":
            return None
        bytes_by_name = {str(byte): bytes([byte]) for byte in range(256)}
        special = bytes_by_name if self.kind == "byte" else {UNK: "\ufffd".encode()}
        special |= {DOCUMENT_END: b""} | ({"_": b" "} if self.style == "text8" else {})
        return [special.get(token, token.encode()) for token in self.tokens]

    def spelling(self, id: int) -> str:
        """A token as a reader would see it: ` the` for `Ġthe`, and `\\xe8` for part of a letter."""
        if self.spellings is None or id in (self.unk_id, self.document_end_id):
            return self.tokens[id]
        return self.spellings[id].decode(errors="backslashreplace")

    def token_bytes(self) -> np.ndarray | None:
        """How many bytes of text each id stands for, where that is exact."""
        if self.spellings is None or (self.subwords and not self.subwords.is_byte_level):
            return None
        return np.array(list(map(len, self.spellings)))

    def decoder(self) -> Decoder:
        if self.subwords and not self.subwords.is_byte_level:
            return ContextDecoder(self.subwords.decode, self.eos_id)
        if self.spellings is not None:
            return ByteDecoder(self.spellings)
        return WordDecoder(self.tokens, self.eos_id, self.document_end_id, self.style)

    @staticmethod
    def exists(folder: Path | str) -> bool:
        return Path(folder, _SETTINGS).is_file()

    def save(self, folder: Path | str) -> None:
        """Writes one token a line: words as they are, other tokens as JSON strings."""
        quote = str if self.kind == "word" else functools.partial(json.dumps, ensure_ascii=False)
        write_text(Path(folder, _TOKENS), "".join(f"{quote(token)}\n" for token in self.tokens))
        if self.subwords:
            write_text(Path(folder, _TOKENIZER), self.subwords.definition)
        names = ("kind", "style", "lower_case", "cutoffs", *_HABITS, "document_end_id")
        settings = {name: getattr(self, name) for name in (*names, "fingerprint")}
        write_json(Path(folder, _SETTINGS), {"version": VOCABULARY_FORMAT.version, **settings})

    @classmethod
    def load(cls, folder: Path | str) -> "Vocabulary":
        if not cls.exists(folder):
            raise UserError(f"{folder} holds no vocabulary: there is no {_SETTINGS} in it.")
        fix = "Restore it, or copy the vocabulary from its folder in the corpus's txl-prepared."
        fields = {"kind": str, "style": str, "lower_case": bool, "fingerprint": str}
        saved = VOCABULARY_FORMAT.read(Path(folder, _SETTINGS), fields, fix=fix)
        kind, style, cutoffs = saved["kind"], saved["style"], saved.get("cutoffs")
        whole = isinstance(cutoffs, list) and all(isinstance(cutoff, int) for cutoff in cutoffs)
        if kind not in _KINDS or style not in _STYLES or not (whole or cutoffs is None):
            raise UserError(f"{Path(folder, _SETTINGS)} is damaged. {fix}")
        path = Path(folder, _TOKENIZER if kind == "bpe" else _TOKENS)
        try:
            text = path.read_text(encoding="utf-8")
            subwords = Subwords(text, str(path)) if kind == "bpe" else None
            parse = str if kind == "word" else json.loads
            tokens = subwords.tokens if subwords else list(map(parse, text.split("\n")[:-1]))
            if subwords and saved.get("document_end_id") is not None:
                tokens = [*tokens, DOCUMENT_END]
        except (ValueError, RecursionError):
            subwords, tokens = None, []
        if saved.get("may_be_prose") and style == "wikitext" and "@-@" not in tokens:
            style = "plain" if wikitext.is_prose((word, 1) for word in tokens) else style
        cutoffs = None if cutoffs is None else tuple(cutoffs)
        habits = {name: saved[name] for name in _HABITS if type(saved.get(name)) is _HABITS[name]}
        loaded = cls(tokens, kind, style, saved["lower_case"], cutoffs, subwords, **habits)
        if loaded.fingerprint != saved["fingerprint"]:
            raise UserError(f"{path} was changed or cut short after it was saved. {fix}")
        return loaded

    @classmethod
    def open(cls, path: Path) -> "Vocabulary":
        """From a saved folder, a tokenizer.json, or a list with a word first on each line.

        One that has no token for a line end gets one, after all its own.
        """
        if not path.exists():
            raise UserError(f"{path} does not exist. Give a model folder or a vocabulary file.")
        if path.name in (_SETTINGS, _TOKENS, _TOKENIZER) and cls.exists(path.parent):
            path = path.parent
        if path.is_dir() and (cls.exists(path) or not (path / _TOKENIZER).exists()):
            return cls.load(path)
        file = TextFile(path / _TOKENIZER if path.is_dir() else path)
        if file.suffix == ".json":
            definition = "".join(pieces(file))
            return cls.from_subwords(Subwords(definition, str(file)).with_line_end())
        words = read_word_list(path)
        if 10 * sum(word.startswith(("▁", "##", "Ġ")) for word in words) > len(words):
            raise UserError(
                f"{path} lists subwords, but not how to cut text into them. Give --vocabulary that"
                " tokenizer's tokenizer.json."
            )
        if "<S>" in words and EOS not in words:
            return cls.from_words(words, style="lm1b")
        return cls.from_words([*words, EOS] if words and EOS not in words else words)


def read_word_list(path: Path) -> list[str]:
    """The first word of each line."""
    listed = lines(TextFile(path), limit=16 * MAX_WORD_LENGTH)
    words = (line.split(None, 1)[0] for line in listed if line.strip())
    return list(itertools.islice(words, MAX_VOCABULARY + 1))


def choose_cutoffs(counts: np.ndarray) -> tuple[int, ...]:
    """Clusters that grow as they get rarer, so that most tokens need only a small softmax."""
    size, cutoffs = len(counts), [0]
    for rank in np.searchsorted(np.cumsum(counts) / counts.sum(), _CLUSTER_SHARES).tolist():
        cutoff = max(rank, _SMALLEST_HEAD) // 8 * 8  # Tensor cores like multiples of 8.
        if size >= _SMALLEST_CLUSTERED and 2 * cutoffs[-1] <= cutoff <= 0.7 * size:
            cutoffs.append(cutoff)
    return fit_cutoffs(cutoffs, size)


def fit_cutoffs(cutoffs: Sequence[int], size: int) -> tuple[int, ...]:
    """Those of `cutoffs` that lie inside the vocabulary, between its two ends."""
    inner = [cutoff for cutoff in cutoffs if 0 < cutoff < size]
    return (0, *inner, size) if inner else ()


def checked_cutoffs(cutoffs: Sequence[int], size: int, source: str) -> tuple[int, ...]:
    """Cutoffs that a user wrote, with or without the 0 and the vocabulary's size at the ends."""
    whole = all(isinstance(cutoff, int) and 0 <= cutoff <= size for cutoff in cutoffs)
    if not whole or any(a >= b for a, b in itertools.pairwise(cutoffs)):
        raise UserError(
            f"{source} must be whole numbers that rise and stay within the vocabulary of {size},"
            f" not {list(cutoffs)}."
        )
    # One cluster is named as a cluster in checkpoints, unlike none.
    return (0, size) if tuple(cutoffs) == (0, size) else fit_cutoffs(cutoffs, size)


def _as_text(text: str) -> str:
    """Python passes undecodable bytes of a command line on as lone surrogates."""
    return re.sub(f"[\ud800-\udfff{MARK}]", "\ufffd", text)
