"""Turns the texts to score into ids: where each starts, and which tokens end it.

A text is tokenized as the model's corpus was, so that it looks like the training text:

    the corpus had          a line                       a record, or a text of several lines
    one running text        \\n | text \\n                 \\n | text \\n
    documents               \\n | text \\n                 END | text \\n END
    one-line documents      END | text \\n END            END | text \\n END

END is the end-of-document token, and what follows the | is scored.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..config.inference_options import ScoreConfig
from .text_model import EncodedText, Prefix, TextModel


class Text(NamedTuple):
    """A text to score, what comes before it, and the line end that it had in its file.

    A record, such as a row of a table, has no line end.
    """

    text: str
    context: str | Prefix = ""
    line_end: str = "\n"

    @property
    def is_record(self) -> bool:
        return not self.line_end


class TokenizedText(NamedTuple):
    """A text as the model reads it, after its `prefix`."""

    text: str
    prefix: Prefix
    encoded: EncodedText
    ids: np.ndarray  # The tokens to score, and then any that are read but not scored.
    scored_tokens: int
    scored_bytes: int  # Token ids stand for no known bytes, so they have 0.


class ScoringTokenizer:
    """Tokenizes texts for one call of scoring."""

    def __init__(self, model: TextModel, config: ScoreConfig) -> None:
        self._model = model
        self._vocabulary = model.vocabulary
        self._config = config
        self._has_documents = model.vocabulary.document_end_id is not None
        self._common_prefix = functools.cache(self._new_common_prefix)

    def tokenize_independent(self, texts: Sequence[Text]) -> list[TokenizedText]:
        """Tokenizes texts that each follow their own context. Equal contexts get one `Prefix`."""

        @functools.cache
        def own_prefix(context: str, is_document: bool) -> Prefix:
            return Prefix(self._model, context, starts_a_line=not is_document)

        tokenized = []
        for text in texts:
            is_document = self._is_document(text)
            if isinstance(text.context, Prefix):
                prefix = text.context
            elif text.context:
                prefix = own_prefix(text.context, is_document)
            else:
                prefix = self._common_prefix(is_document)
            tokenized.append(self._tokenize(text, prefix, is_document))
        return tokenized

    def tokenize_in_sequence(self, text: Text, prefix: Prefix) -> TokenizedText:
        """Tokenizes a text for --document, where the lines of a file are parts of one document."""
        return self._tokenize(text, prefix, is_document=self._has_documents and text.is_record)

    def _new_common_prefix(self, is_document: bool) -> Prefix:
        context = self._config.context
        return Prefix(self._model, context, starts_a_line=not is_document, keeps_cache=True)

    def _is_document(self, text: Text) -> bool:
        context = text.context or self._config.context
        has_several_lines = "\n" in text.text or (isinstance(context, str) and "\n" in context)
        return self._has_documents and (text.is_record or has_several_lines)

    def _tokenize(self, text: Text, prefix: Prefix, is_document: bool) -> TokenizedText:
        config = self._config
        line_end = self._line_end(text, is_document)
        document_end = self._document_end(text, is_document)

        scored_text = prefix.pending_space + text.text
        if config.end_of_line:
            scored_text += line_end
        encoded = self._model.encode(scored_text, prefix.tail, is_record=text.is_record)
        ids = self._vocabulary.resolve(encoded.ids) if encoded.unknown_tokens else encoded.ids

        unscored: list[int] = []
        if config.end_of_line:
            if line_end and self._vocabulary.style == "lm1b" and not config.document:
                ids = ids[:-1]  # A line end is <S> <S>, and the second starts the next sentence.
            ids = _appended(ids, document_end)
        elif config.document:  # The next text must still follow this one's end.
            line_end_ids = self._model.encode(line_end, is_record=text.is_record).ids
            unscored = [*self._vocabulary.resolve(line_end_ids).tolist(), *document_end]
        elif config.per_word:
            # The probability that a word ends is computed where the next token ends it. Any such
            # token makes that happen for the last word.
            unscored = np.flatnonzero(self._model.ends_a_word)[:1].tolist()

        size = 0 if self._vocabulary.holds_ids else len(scored_text.encode(errors="replace"))
        return TokenizedText(text.text, prefix, encoded, _appended(ids, unscored), len(ids), size)

    def _line_end(self, text: Text, is_document: bool) -> str:
        """Returns the line end to add. A document that ends in one gets no second."""
        if not self._model.has_line_ends or (is_document and text.text.endswith("\n")):
            return ""
        return self._vocabulary.line_end(text.line_end)

    def _document_end(self, text: Text, is_document: bool) -> list[int]:
        """Returns the end-of-document token to add, if any."""
        end_id = self._vocabulary.document_end_id
        comes_with_line_end = self._vocabulary.lines_are_documents and not text.is_record
        if end_id is None or not is_document or comes_with_line_end:
            return []
        return [end_id]


def _appended(ids: np.ndarray, more: list[int]) -> np.ndarray:
    return np.append(ids, more) if more else ids
