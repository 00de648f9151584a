"""Subword tokenizers, trained and run by the `tokenizers` library."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tokenizers
import tokenizers.trainers

from ..config.corpus_options import MAX_VOCABULARY
from ..system.errors import UserError
from .pieces import MARK
from .word_cache import WordCache

DEFAULT_SIZE = 8192
_LONGEST_TOKEN = 24  # In bytes. In a script without spaces, a longer one would show a passage.
_PIECES_AT_ONCE = 16
_REMEMBERED_IDS = 2**22
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# The first bytes of characters that may be white space.
_MAYBE_BLANK = np.isin(np.arange(256), [*range(33), 0xC2, 0xE1, 0xE2, 0xE3])


def _byte_of_letter() -> dict[str, int]:
    """Byte-level tokenizers spell a printable byte as itself, and the others from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + n): b for n, b in enumerate(others)}


class Subwords:
    """A tokenizer, made from the text of a tokenizer.json.

    It reads each line on its own, so that a line has the same tokens in a corpus and in `score`.
    """

    def __init__(self, definition: str, source: str = "The tokenizer") -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"{source} is not a valid tokenizer.json: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.definition = definition
        ids = self._tokenizer.get_vocab()
        size = max(ids.values(), default=-1) + 1
        if not 0 < size <= MAX_VOCABULARY:
            raise UserError(f"{source} must have 1 to {MAX_VOCABULARY:,} ids, not {size:,}.")
        self.tokens = [f"<unused{id}>" for id in range(size)]
        for token, id in ids.items():
            self.tokens[id] = token

        parts = json.loads(definition)
        self.unk_id: int | None = ids.get(
            parts["model"].get("unk_token"), parts["model"].get("unk_id")
        )
        if parts["model"].get("dropout"):  # It would cut a text differently each time.
            self._tokenizer.model.dropout = None
        ours = json.loads(_untrained().to_str())
        self._is_ours = all(parts.get(key) == ours[key] for key in ours.keys() - {"model"})
        line_end = self.encode("\n")
        self.eos_id = line_end[-1] if line_end and "\n" in self.decode(line_end) else None
        self.is_byte_level = (parts.get("decoder") or {}).get("type") == "ByteLevel"

    def spellings(self) -> list[bytes]:
        """The bytes that each token adds to a text. Unless `is_byte_level`, within a line."""
        byte_of = _byte_of_letter()

        def spelt(id: int, token: str) -> bytes:
            if self.is_byte_level:
                is_bytes = set(token) <= byte_of.keys()
                return bytes(map(byte_of.__getitem__, token)) if is_bytes else token.encode()
            if byte := re.fullmatch("<0x([0-9A-F]{2})>", token):
                return bytes.fromhex(byte[1])
            # What it adds after itself, as a tokenizer drops the space at the start of a text.
            once, twice = self.decode([id]), self.decode([id, id])
            return b"\n" if id == self.eos_id else (twice[len(once) :] or token).encode()

        return list(itertools.starmap(spelt, enumerate(self.tokens)))

    @classmethod
    def train(cls, sample: list[str], size: int) -> "Subwords":
        """Byte-level BPE, which can spell any text. A line end is always a token of its own."""
        tokenizer = _untrained()
        trainer = tokenizers.trainers.BpeTrainer(
            # The library makes room for all at once, and a text has no more merges than bytes.
            vocab_size=min(size, 256 + 4 * sum(map(len, sample))),
            min_frequency=2,
            max_token_length=_LONGEST_TOKEN,
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(sample, trainer)
        return cls(tokenizer.to_str())

    def with_line_end(self) -> "Subwords":
        """BERT's and T5's tokenizers read a line end as a space. This gives it the next id."""
        if self.eos_id is not None:
            return self
        tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        tokenizer.add_tokens([tokenizers.AddedToken("\n", normalized=False)])
        return Subwords(tokenizer.to_str())

    def encode(self, text: str) -> list[int]:
        return [id for line in _LINE.findall(text) for id in self._encoding(line).ids]

    def spans(self, text: str) -> list[tuple[int, int]]:
        return [
            (line.start() + start, line.start() + stop)
            for line in _LINE.finditer(text)
            for start, stop in self._encoding(line[0]).offsets
        ]

    def _encoding(self, line: str) -> Any:
        try:
            return self._tokenizer.encode(line, add_special_tokens=False)
        except Exception as error:  # Such as an unknown token that its own vocabulary lacks.
            raise UserError(f"The tokenizer cannot read {line[:40]!r}: {error}") from None

    def encode_each(self, texts: Iterable[str]) -> Iterator[np.ndarray]:
        """The ids of all the texts, in pieces. Ours cut each different word only once."""
        remaining, words = iter(texts), None
        while batch := list(itertools.islice(remaining, _PIECES_AT_ONCE)):
            if self._is_ours:
                words = words if words and not words.is_full else _Words(self._encode_all)
                yield words.encode("".join(batch))
            else:
                lines = [line for text in batch for line in _LINE.findall(text)]
                yield np.fromiter(itertools.chain(*self._encode_all(lines)), np.int32)

    def _encode_all(self, parts: list[str]) -> list[list[int]]:
        """On all cores, and without offsets if the library can. MARK gets the id after ours."""
        marks = [[len(self.tokens)] * part.startswith(MARK) for part in parts]
        parts = [part.removeprefix(MARK) for part in parts]
        encode = getattr(self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch)
        try:
            encodings = encode(parts, add_special_tokens=False)
        except Exception:  # One at a time, the part that is at fault is named.
            encodings = map(self._encoding, parts)
        return [mark + encoding.ids for mark, encoding in zip(marks, encodings, strict=True)]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


class _Words:
    """The ids of the words met so far. Looking them up is many times quicker than the library.

    It is exact, as no token of ours reaches across a line end, or into the space before a word.
    """

    def __init__(self, encode_all: Callable[[list[str]], list[list[int]]]) -> None:
        numbers: dict[str, int] = {}
        self._cache = WordCache(lambda word: numbers.setdefault(word, len(numbers)))
        self._numbers, self._encode_all = numbers, encode_all
        self._ids = np.zeros(0, np.int32)
        self._starts = np.zeros(1, np.int64)  # Of each word's ids, and then their end.

    @property
    def is_full(self) -> bool:
        return len(self._ids) > _REMEMBERED_IDS

    def encode(self, text: str) -> np.ndarray:
        data = text.encode()
        byte = np.frombuffer(data, np.uint8)
        is_cut = np.ones(len(data) + 1, bool)
        is_cut[1:-1] = (byte[:-1] == ord("\n")) | (byte[1:] == ord("\n"))
        is_cut[:-2] |= (byte[:-1] == ord(" ")) & ~_MAYBE_BLANK.take(byte[1:])
        cuts = np.flatnonzero(is_cut)
        numbers = self._cache.numbers_at(data, cuts[:-1], cuts[1:])

        count = len(self._numbers) - (len(self._starts) - 1)
        new = self._encode_all([*itertools.islice(reversed(self._numbers), count)][::-1])
        ends = self._starts[-1] + np.cumsum(list(map(len, new)), dtype=np.int64)
        self._starts = np.append(self._starts, ends)
        self._ids = np.append(self._ids, np.fromiter(itertools.chain(*new), np.int32))

        starts = self._starts[numbers]
        lengths = self._starts[numbers + 1] - starts
        shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return self._ids[np.arange(len(shifts)) + shifts]


def _untrained() -> Any:
    splitters, tokenizer = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = splitters.Sequence(
        [splitters.Split("\n", "isolated"), splitters.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer
