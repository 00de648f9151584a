"""What scoring and generation start from: a model that reads text, and a text to continue.

`TextModel` joins a backend to its vocabulary and context, and keeps the runners that it has made.
`Prefix` is a prompt or a context. It can keep a snapshot of the KV cache, so that it is read once.
"""

import contextlib
import dataclasses
import functools
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..config.model_options import ContextConfig
from ..nn import memory_estimate
from ..system.console import log
from ..system.host import available_host_memory
from ..vocabulary import UNKNOWN, Vocabulary
from .runner import InferenceBackend, Runner, RunnerConfig
from .unwritable_tokens import UnwritableTokens

_MAX_BATCH_SIZE = 256  # Larger batches are no faster.
_SMALL_KV_CACHE_BYTES = 2**27
_CACHED_RUNNERS = 4
# Generation reads a prompt in segments of this length. The KV cache has so many slots beyond
# `mem_len`, and decoding attends over all slots, so longer segments would slow every token.
_PREFILL_SEGMENT = 32
_TAIL_CHARACTERS = 32  # So much of a text can affect how the text after it is tokenized.


class EncodedText(NamedTuple):
    """The result of tokenizing `text` as the continuation of `before`."""

    ids: np.ndarray  # Of `text` alone. A token that the vocabulary lacks is UNKNOWN.
    text: str  # As it was tokenized, which may be in another Unicode normal form.
    before: str

    @property
    def unknown_tokens(self) -> int:
        return int(np.count_nonzero(self.ids == UNKNOWN))


class TextModel:
    """A trained model with its vocabulary and its context, on either backend.

    `context` is for scoring, and `decoding_context` for generation. A text starts after
    `document_start_ids`.
    """

    def __init__(
        self,
        backend: InferenceBackend,
        vocabulary: Vocabulary,
        context: ContextConfig,
        hide_empty: bool = False,
    ) -> None:
        self.backend = backend
        self.vocabulary = vocabulary
        self.context = context
        self.decoding_context = _context_for_decoding(context)
        self.hide_empty = hide_empty

        self.document_start_ids = text_start_ids(vocabulary)
        self.line_start_ids = text_start_ids(vocabulary, of_a_line=True)
        self.has_line_ends = UNKNOWN not in vocabulary.lookup("\n")
        self.unwritable = UnwritableTokens(vocabulary)

        # A runner is compiled for its shape, so it is worth keeping. But each holds a KV cache.
        self.cached_runner = functools.lru_cache(_CACHED_RUNNERS)(backend.runner)
        self._idle_decoding_runners: dict[int, Runner] = {}
        self._free_memory = available_host_memory()
        self._require_memory(context)

    # Runners.

    def runner(self, batch_size: int, context: ContextConfig) -> Runner:
        """Returns a runner that other calls use too. Call its `restore` before reading."""
        return self.cached_runner(RunnerConfig(batch_size, context, self.hide_empty))

    @contextlib.contextmanager
    def decoding_runner(self, batch_size: int) -> Iterator[Runner]:
        """Lends out a runner for generation, which nothing else uses until the block ends.

        A caller who streams a text may use the model between two of its tokens.
        """
        runner = self._idle_decoding_runners.pop(batch_size, None)
        if runner is None:
            config = RunnerConfig(batch_size, self.decoding_context, self.hide_empty)
            runner = self.backend.for_decoding.runner(config)
        try:
            yield runner
        finally:
            self._idle_decoding_runners = {batch_size: runner}

    def batch_size_that_fits(self, wanted: int | None, context: ContextConfig) -> int:
        """Returns the batch size `wanted`, or as much as fits in a quarter of the free memory."""
        self._require_memory(context)
        config = self.backend.config
        one_distribution = 4 * config.vocab_size
        one_sequence = memory_estimate.inference_bytes(config, context, 1) + one_distribution
        fitting = int(self._free_memory / 4 / one_sequence)
        wanted = wanted or self._default_batch_size(context)
        return max(1, min(wanted, fitting, _MAX_BATCH_SIZE))

    def _default_batch_size(self, context: ContextConfig) -> int:
        """Returns 16, or more for a small model, which needs a larger batch to be fast."""
        one_token = dataclasses.replace(context, tgt_len=1)
        for batch_size in (64, 32):
            needed = memory_estimate.inference_bytes(self.backend.config, one_token, batch_size)
            if needed <= _SMALL_KV_CACHE_BYTES:
                return batch_size
        return 16

    def _require_memory(self, context: ContextConfig) -> None:
        needed = 2 * memory_estimate.inference_bytes(self.backend.config, context, 1)
        job = f"--mem_len={context.mem_len} with --tgt_len={context.tgt_len}"
        memory_estimate.require_memory(needed, job, "Lower them.", self._free_memory)

    # Tokens.

    def encode(self, text: str, before: str = "", *, is_record: bool = False) -> EncodedText:
        """Tokenizes `text`, spelt as the model's corpus was, as the continuation of `before`.

        If each line of the corpus was a document, each line end gets an end-of-document token. But
        a record, such as a row of a table, is one document however many lines it has.
        """
        vocabulary = self.vocabulary
        encoded = self._encode_in_normal_form(text, before)
        if is_record or not vocabulary.lines_are_documents:
            return encoded
        after_line_ends = np.flatnonzero(encoded.ids == vocabulary.eos_id) + 1
        return encoded._replace(
            ids=np.insert(encoded.ids, after_line_ends, self.document_start_ids[0])
        )

    def _encode_in_normal_form(self, text: str, before: str) -> EncodedText:
        """If the corpus's Unicode normal form is not known, NFC is used where it helps."""
        encoded = self._encode_after(self.vocabulary.with_own_normal_form(text), before)
        if self.vocabulary.normal_form:
            return encoded
        if UNKNOWN in encoded.ids and not unicodedata.is_normalized("NFC", text):
            composed = self._encode_after(unicodedata.normalize("NFC", text), before)
            if composed.unknown_tokens <= encoded.unknown_tokens:
                return composed
        return encoded

    def _encode_after(self, text: str, before: str) -> EncodedText:
        """Tokenizes `text` together with `before`, unless a token would then span the two."""
        vocabulary = self.vocabulary
        if before:
            ids = vocabulary.lookup(before + text)
            ids_before = vocabulary.lookup(before)
            keeps_ids_before = np.array_equal(ids[: len(ids_before)], ids_before)
            # An unknown word that gains letters is still unknown, so its id would not show that.
            ends_in_unknown_word = vocabulary.kind == "word" and UNKNOWN in ids_before[-1:]
            if keeps_ids_before and not (ends_in_unknown_word and text[:1].strip()):
                return EncodedText(ids[len(ids_before) :], text, before)
        return EncodedText(vocabulary.lookup(text), text, before="")

    @functools.cached_property
    def ends_a_word(self) -> np.ndarray:
        """[V]: whether a token ends the word before it, with white space or by ending a document.

        In a vocabulary of words all are False, because each word's token includes its end.
        """
        spellings = self.vocabulary.spellings
        if spellings is None:
            return np.zeros(len(self.vocabulary), bool)
        ends_a_word = np.array([spelling[:1].isspace() for spelling in spellings])
        if self.vocabulary.document_end_id is not None:
            ends_a_word[self.vocabulary.document_end_id] = True
        return ends_a_word

    @functools.cached_property
    def unspaced(self) -> list[int]:
        """The ids whose text does not start with a space."""
        spellings = self.vocabulary.spellings or ()
        return [id for id, spelling in enumerate(spellings) if not spelling.startswith(b" ")]


def text_start_ids(vocabulary: Vocabulary, *, of_a_line: bool = False) -> np.ndarray:
    """Returns the ids from which a text's first token is predicted.

    They are what came before a text in the corpus: the end-of-document token if there is one, or
    else a line end, or else a space. A line within a document starts after a line end.
    """
    starts_a_document = not of_a_line or vocabulary.lines_are_documents
    if starts_a_document and vocabulary.document_end_id is not None:
        return np.array([vocabulary.document_end_id], np.int32)
    for separator in ("\n", " "):
        ids = vocabulary.lookup(separator)
        if len(ids) and UNKNOWN not in ids:
            return ids
    return np.zeros(1, np.int32)


def _context_for_decoding(context: ContextConfig) -> ContextConfig:
    """Returns the context of generation, in which every token sees the `mem_len` tokens before it.

    A token that is decoded alone has no segment to look back into. `same_length` gives the prompt's
    tokens the same view. A model without memory gets as many tokens as its segments gave it.
    """
    mem_len = context.mem_len
    if mem_len == 0 and not context.same_length:
        mem_len = context.tgt_len - 1
    return ContextConfig(_PREFILL_SEGMENT, mem_len, same_length=True, clamp_len=context.clamp_len)


class _SavedCache(NamedTuple):
    tokens_read: int
    snapshot: Any  # From `Runner.snapshot`. None stands for an empty cache.


class Prefix:
    """A text that others continue: the prompt of a sample, or the context of a scored text.

    It starts a document, or with `starts_a_line` a line. Set `keeps_cache` if later calls will
    continue it again, so that it is read only once.
    """

    def __init__(
        self,
        model: TextModel,
        text: str = "",
        *,
        starts_a_line: bool = False,
        keeps_cache: bool = False,
    ) -> None:
        self._model = model
        self.keeps_cache = keeps_cache
        self.ids = (
            model.line_start_ids if starts_a_line else model.document_start_ids
        )  # Then the text's.
        self.tail = ""  # The end of the text that `ids` stand for.
        # A subword includes the space before it. So a space at the end of the text gets no id here,
        # and is left for the continuation's first token.
        self.pending_space = ""
        self._start_tokens = len(self.ids)
        self._saved_caches: dict[tuple[int, bool], _SavedCache] = {}
        if text:
            self.extend(text)

    @property
    def text_ids(self) -> np.ndarray:
        """The ids without those that every text starts after."""
        return self.ids[self._start_tokens :]

    def extend(self, text: str) -> EncodedText:
        """Appends `text`, and returns its tokens."""
        model = self._model
        text = self.pending_space + text
        self.pending_space = " " if text.endswith(" ") and self._tokens_include_spaces() else ""
        encoded = model.encode(text.removesuffix(self.pending_space), self.tail)
        self.ids = np.concatenate([self.ids, model.vocabulary.resolve(encoded.ids)])
        self.tail = (self.tail + encoded.text)[-_TAIL_CHARACTERS:]
        return encoded

    def add_prompt(self, text: str) -> None:
        """Appends `text`, with a warning if the vocabulary lacks some of its tokens."""
        encoded = self.extend(text)
        if encoded.unknown_tokens:
            has_unknown_token = self._model.vocabulary.unk_id is not None
            outcome = "read as the unknown token" if has_unknown_token else "left out"
            log.warning(
                f"{encoded.unknown_tokens} of the prompt's {len(encoded.ids)} tokens are not in the"
                f" vocabulary, so they are {outcome}."
            )

    def _tokens_include_spaces(self) -> bool:
        vocabulary = self._model.vocabulary
        return vocabulary.kind == "bpe" and len(self._model.unspaced) < len(vocabulary)

    # The KV cache after this text.

    def snapshot_length(self, context: ContextConfig) -> int:
        """Returns how many of the ids `snapshot` covers.

        The last id is always left, because reading it is what predicts the next token. Without
        `same_length`, what a token sees depends on its position in its segment. Then only whole
        segments are covered, so that a snapshot changes no score.
        """
        length = len(self.ids) - 1
        return length if context.same_length else length - length % context.tgt_len

    def snapshot(self, context: ContextConfig) -> Any:
        """Returns the KV cache after the first `snapshot_length` ids, for `Runner.restore`.

        The result is kept. If the text grows, only its new part is read.
        """
        key = (context.mem_len, context.same_length)
        saved = self._saved_caches.get(key, _SavedCache(tokens_read=0, snapshot=None))
        length = self.snapshot_length(context)
        if saved.snapshot is None or saved.tokens_read < length:
            runner = self._model.runner(1, context)
            runner.restore(saved.snapshot)
            runner.read(self.ids[None, saved.tokens_read : length])
            self._saved_caches[key] = _SavedCache(length, runner.snapshot())
        return self._saved_caches[key].snapshot

    def drop_snapshots(self) -> None:
        """Frees the snapshots, each of which is as large as a KV cache."""
        self._saved_caches.clear()
