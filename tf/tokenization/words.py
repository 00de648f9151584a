"""The tokenizer whose tokens are words: whatever lies between white space."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from . import wikitext
from .detokenize import Decoder, WordDecoder
from .pieces import cut_into_whole_words
from .special_tokens import DOCUMENT_END, EOS, LM1B_EOS, LM1B_UNK, UNK
from .tokenizer import LINE_END, Span, Tokenizer

_WORD_OR_LINE_END = re.compile(r"\r\n?|\n|\S+")


class WordTokenizer(Tokenizer):
    """Splits text at white space. The styles wikitext and lm1b also split off punctuation."""

    def __init__(self, tokens: Sequence[str], style: str, lower_case: bool) -> None:
        super().__init__(tokens)
        self._style = style
        self._lower_case = lower_case
        self._splits_punctuation = style in ("wikitext", "lm1b")

        if style == "lm1b":
            self.eos_id = self.ids.get(LM1B_EOS)
            self.unk_id = self.ids.get(LM1B_UNK, self.ids.get(UNK))
            line_end = [LM1B_EOS, LM1B_EOS]  # One closes a sentence, and one opens the next.
        else:
            self.eos_id = self.ids.get(EOS)
            self.unk_id = self.ids.get(UNK, self.ids.get(LM1B_UNK))
            line_end = [EOS]
        self._line_end_tokens = [] if self.eos_id is None else line_end

    def tokenize(self, text: str) -> list[str]:
        """Returns the tokens of `text`, whether or not they are in the vocabulary."""
        if self._lower_case:
            text = text.lower()
        line_end = " ".join(self._line_end_tokens)
        words = LINE_END.sub(f" {line_end} ", text).split()
        if not self._splits_punctuation:
            return words
        return list(itertools.chain.from_iterable(self._tokens_of_each(words)))

    def _tokens_of_each(self, words: Sequence[str]) -> Iterator[list[str]]:
        if not self._splits_punctuation:
            return ([word] for word in words)
        return wikitext.split_words(words, self.ids, mark_joins=self._style == "wikitext")

    def encode(self, text: str) -> np.ndarray:
        return self.ids_of(self.tokenize(text))

    def encode_pieces(self, pieces: Iterable[str], source: str) -> Iterator[np.ndarray]:
        return map(self.encode, cut_into_whole_words(pieces, source))

    def spans(self, text: str) -> Iterator[Span]:
        """Yields the place of each token. A line end that is two tokens has its place twice."""
        words = []
        word_spans = []
        for match in _WORD_OR_LINE_END.finditer(text):
            for word in self._line_end_tokens if match[0].isspace() else [match[0]]:
                words.append(word.lower() if self._lower_case else word)
                word_spans.append(match.span())
        for word, tokens, span in zip(words, self._tokens_of_each(words), word_spans, strict=True):
            yield from _spans_within_word(word, tokens, span)

    def spellings(self) -> None:
        return None

    def decoder(self, spellings: Sequence[bytes] | None) -> Decoder:
        return WordDecoder(self.tokens, self.eos_id, self.ids.get(DOCUMENT_END), self._style)


def _spans_within_word(word: str, tokens: Sequence[str], word_span: Span) -> Iterator[Span]:
    """Divides the place of a word, such as `well-known`, among its tokens."""
    start, end = word_span
    offset = 0
    for token in tokens[:-1]:
        as_written = token if word.startswith(token, offset) else wikitext.raw_spelling(token)
        # Lower-casing can make a word longer than it is in the text.
        yield min(start + offset, end), min(start + offset + len(as_written), end)
        offset += len(as_written)
    yield min(start + offset, end), end
