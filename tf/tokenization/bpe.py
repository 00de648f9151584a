"""Subword tokenizers, which the `tokenizers` library trains and runs."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers
import tokenizers.trainers

from ..config.corpus_options import MAX_VOCABULARY
from ..system.errors import UserError
from .detokenize import ContextDecoder, Decoder
from .pieces import cut_between_words
from .special_tokens import DOCUMENT_END_CHAR, UNKNOWN
from .tokenizer import Span, Tokenizer
from .word_cache import WordCache

DEFAULT_SIZE = 8192

_LONGEST_TOKEN = 24  # In bytes. In a script without spaces, a longer token would reveal a passage.
_PIECES_AT_ONCE = 8
_MAX_CACHED_IDS = 2**22
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# For each byte, whether a white-space character may start with it.
_MAY_START_SPACE = np.isin(np.arange(256), [*range(33), 0xC2, 0xE1, 0xE2, 0xE3])


class Subwords:
    """The tokenizer that the text of a tokenizer.json defines. `source` names it in messages.

    It tokenizes each line alone, so that a line has the same tokens in a corpus and in `score`.
    """

    def __init__(self, definition: str, source: str = "The tokenizer") -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(
                f"{source} is not a valid tokenizer.json ({error}). Save the tokenizer again."
            ) from None
        self.definition = definition
        settings = json.loads(definition)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if settings["model"].get("dropout"):  # It would tokenize a text differently each time.
            self._tokenizer.model.dropout = None

        ids = self._tokenizer.get_vocab()
        self.tokens = _in_id_order(ids, source)
        model = settings["model"]
        self.unk_id: int | None = ids.get(model.get("unk_token"), model.get("unk_id"))
        line_end = self.encode("\n")
        self.eos_id = line_end[-1] if line_end and "\n" in self.decode(line_end) else None
        self.is_byte_level = (settings.get("decoder") or {}).get("type") == "ByteLevel"
        ours = json.loads(_untrained_tokenizer().to_str())
        self._splits_as_ours = all(settings.get(key) == ours[key] for key in ours if key != "model")

    @classmethod
    def train(cls, sample: list[str], size: int) -> "Subwords":
        """Trains byte-level BPE, which can spell any text. A line end is a token of its own."""
        # The library allocates for all tokens at once, and a text has no more merges than bytes.
        most_tokens = 256 + 4 * sum(map(len, sample))
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=min(size, most_tokens),
            min_frequency=2,
            max_token_length=_LONGEST_TOKEN,
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer = _untrained_tokenizer()
        tokenizer.train_from_iterator(sample, trainer)
        return cls(tokenizer.to_str())

    def with_line_end(self) -> "Subwords":
        """Adds a token for the line end, which BERT's and T5's tokenizers read as a space."""
        if self.eos_id is not None:
            return self
        tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        tokenizer.add_tokens([tokenizers.AddedToken("\n", normalized=False)])
        return Subwords(tokenizer.to_str())

    def encode(self, text: str) -> list[int]:
        return [id for line in _LINE.findall(text) for id in self._encode_line(line).ids]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def spans(self, text: str) -> Iterator[Span]:
        for line in _LINE.finditer(text):
            for start, stop in self._encode_line(line[0]).offsets:
                yield line.start() + start, line.start() + stop

    def _encode_line(self, line: str) -> Any:
        try:
            return self._tokenizer.encode(line, add_special_tokens=False)
        except Exception as error:  # For example, its own vocabulary lacks its unknown token.
            raise UserError(
                f"The tokenizer cannot read {line[:40]!r} ({error}). Give a tokenizer that has a"
                " token for unknown text."
            ) from None

    def encode_pieces(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """Yields the ids of a long text. The end of a document gets the id after all others."""
        remaining = iter(pieces)
        cache = _SubwordCache(self._encode_batch)
        for batch in iter(lambda: list(itertools.islice(remaining, _PIECES_AT_ONCE)), []):
            if self._splits_as_ours:
                if cache.is_full:
                    cache = _SubwordCache(self._encode_batch)
                yield cache.encode("".join(batch))
            else:
                lines = [line for piece in batch for line in _LINE.findall(piece)]
                yield np.fromiter(itertools.chain(*self._encode_batch(lines)), np.int32)

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of each text, using all cores. A text may start by ending a document."""
        bare_texts = [text.removeprefix(DOCUMENT_END_CHAR) for text in texts]
        try:
            encodings = self._tokenizer.encode_batch_fast(bare_texts, add_special_tokens=False)
        except Exception:  # One at a time, the text that is at fault gets named.
            encodings = [self._encode_line(text) for text in bare_texts]
        document_end_id = len(self.tokens)
        return [
            [document_end_id, *encoding.ids] if text.startswith(DOCUMENT_END_CHAR) else encoding.ids
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def spellings(self) -> list[bytes]:
        """Returns the bytes that each token adds to a text, when it is not the first of a line."""
        if not self.is_byte_level:
            return [self._decoded_spelling(id) for id in range(len(self.tokens))]
        byte_of = _byte_of_each_letter()
        return [
            bytes(map(byte_of.__getitem__, token))
            if set(token) <= byte_of.keys()
            else token.encode()
            for token in self.tokens
        ]

    def _decoded_spelling(self, id: int) -> bytes:
        if id == self.eos_id:
            return b"\n"
        byte_token = _BYTE_TOKEN.fullmatch(self.tokens[id])
        if byte_token:
            return bytes.fromhex(byte_token[1])
        # A decoder drops the space at the start of a text, so look at the second of two tokens.
        second = self.decode([id, id])[len(self.decode([id])) :]
        return (second or self.tokens[id]).encode()


class SubwordTokenizer(Tokenizer):
    """The tokenizer of a vocabulary whose `tokens` are subwords, and perhaps DOCUMENT_END."""

    def __init__(self, tokens: Sequence[str], subwords: Subwords) -> None:
        super().__init__(tokens)
        self._subwords = subwords
        self.eos_id = subwords.eos_id
        self.unk_id = subwords.unk_id

    def encode(self, text: str) -> np.ndarray:
        return self._with_unknown(np.array(self._subwords.encode(text), np.int32))

    def encode_pieces(self, pieces: Iterable[str], source: str) -> Iterator[np.ndarray]:
        return map(self._with_unknown, self._subwords.encode_pieces(cut_between_words(pieces)))

    def _with_unknown(self, ids: np.ndarray) -> np.ndarray:
        return ids if self.unk_id is None else np.where(ids == self.unk_id, UNKNOWN, ids)

    def spans(self, text: str) -> Iterator[Span]:
        return self._subwords.spans(text)

    def spellings(self) -> list[bytes]:
        spellings = self._subwords.spellings()
        has_document_end = len(self.tokens) > len(spellings)
        return [*spellings, b""] if has_document_end else spellings

    def decoder(self, spellings: Sequence[bytes] | None) -> Decoder:
        if self._subwords.is_byte_level:
            return super().decoder(spellings)
        return ContextDecoder(self._subwords.decode, self.eos_id)


class _SubwordCache:
    """Tokenizes each different word only once, which is many times faster than the library.

    The result is the same for the tokenizers that `Subwords.train` makes: none of their tokens
    reaches across a line end, or across the start of a word with its one leading space.
    """

    def __init__(self, encode_batch: Callable[[list[str]], list[list[int]]]) -> None:
        self._encode_batch = encode_batch
        # Words are numbered as they first occur. A lambda that used `self` would keep it alive.
        numbers: dict[str, int] = {}
        self._numbers = numbers
        self._word_cache = WordCache(lambda word: numbers.setdefault(word, len(numbers)))
        # The ids of word n are `_ids[_starts[n]:_starts[n + 1]]`.
        self._ids = np.zeros(0, np.int32)
        self._starts = np.zeros(1, np.int64)

    @property
    def is_full(self) -> bool:
        return len(self._ids) > _MAX_CACHED_IDS

    def encode(self, text: str) -> np.ndarray:
        """Returns the ids of `text`."""
        data = text.encode()
        edges = _word_edges(data)
        numbers = self._word_cache.numbers_at(data, starts=edges[:-1], stops=edges[1:])
        self._encode_new_words()
        return gather_slices(self._ids, self._starts, numbers)

    def _encode_new_words(self) -> None:
        count = len(self._numbers) - (len(self._starts) - 1)
        newest_first = list(itertools.islice(reversed(self._numbers), count))
        ids_of_each = self._encode_batch(newest_first[::-1])
        ends = self._starts[-1] + np.cumsum(list(map(len, ids_of_each)), dtype=np.int64)
        self._starts = np.append(self._starts, ends)
        self._ids = np.append(self._ids, np.fromiter(itertools.chain(*ids_of_each), np.int32))


def gather_slices(values: np.ndarray, starts: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Returns `values[starts[n]:starts[n + 1]]` for each n in `chosen`, concatenated."""
    lengths = starts[chosen + 1] - starts[chosen]
    starts_in_result = np.cumsum(lengths) - lengths
    shifts = np.repeat(starts[chosen] - starts_in_result, lengths)
    return values[np.arange(len(shifts)) + shifts]


def _word_edges(data: bytes) -> np.ndarray:
    """Returns the offsets on both sides of each line end, and of the space before each word."""
    byte = np.frombuffer(data, np.uint8)
    is_edge = np.ones(len(data) + 1, bool)
    is_edge[1:-1] = (byte[:-1] == ord("\n")) | (byte[1:] == ord("\n"))
    is_edge[:-2] |= (byte[:-1] == ord(" ")) & ~_MAY_START_SPACE.take(byte[1:])
    return np.flatnonzero(is_edge)


def _in_id_order(ids: dict[str, int], source: str) -> list[str]:
    size = max(ids.values(), default=-1) + 1
    if not 0 < size <= MAX_VOCABULARY:
        raise UserError(
            f"{source} must have 1 to {MAX_VOCABULARY:,} ids, not {size:,}. Give another tokenizer."
        )
    tokens = [f"<unused{id}>" for id in range(size)]
    for token, id in ids.items():
        tokens[id] = token
    return tokens


def _byte_of_each_letter() -> dict[str, int]:
    """Byte-level tokenizers spell a printable byte as itself, and the others from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable}
    return byte_of | {chr(256 + number): byte for number, byte in enumerate(others)}


def _untrained_tokenizer() -> Any:
    pre_tokenizers = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer
