"""A trained model with its vocabulary and its context, ready to read text on either runtime."""

import codecs
import contextlib
import dataclasses
import functools
import re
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

_MAX_STREAMS = 256  # More side by side are no faster.
_SMALL_CACHE = 2**27  # Bytes.
_PROMPT_SEGMENT = 32  # The cache has this many slots beyond the memory, which every step reads.
_TAIL = 32  # Characters that can decide how the text after them is cut.
_CONTROL = re.compile("[\0-\t\v-\x1f\x7f-\x9f]")


class Cut(NamedTuple):
    """The `ids` of `text`, with UNKNOWN among them, as it is cut when it follows `before`."""

    ids: np.ndarray
    text: str
    before: str


class TextModel:
    """A text starts after `opening`: the mark between documents, or else a line end."""

    def __init__(
        self,
        runtime: InferenceBackend,
        vocabulary: Vocabulary,
        context: ContextConfig,
        hide_empty: bool = False,
    ) -> None:
        self.backend, self.vocabulary, self.context = runtime, vocabulary, context
        self.hide_empty, self._free_memory = hide_empty, available_host_memory()
        self.opening = start_ids(vocabulary)
        self.line_opening = start_ids(vocabulary, line=True)
        self.knows_line_ends = UNKNOWN not in vocabulary.lookup("\n")
        self.runner = functools.lru_cache(4)(self._runner)  # Each holds keys and values.
        self._spare_steppers: dict[int, Runner] = {}
        self._unwritable: dict[tuple[bytes, int], np.ndarray] = {}
        # Single tokens have no segment to look back into, so the prompt gets the same window, and
        # a model without memory gets a segment's worth.
        window = context.mem_len or (0 if context.same_length else context.tgt_len - 1)
        self.stepping = ContextConfig(_PROMPT_SEGMENT, window, True, context.clamp_len)
        self.streams_that_fit(1, context)

    def _runner(self, streams: int, context: ContextConfig, longest: int | None = None) -> Runner:
        return self.backend.runner(RunnerConfig(streams, context, self.hide_empty, longest))

    @contextlib.contextmanager
    def stepper(self, streams: int) -> Iterator[Runner]:
        """Lends a runner out, since other calls may come between the tokens of a streamed text."""
        runner = self._spare_steppers.pop(streams, None) or self._runner(streams, self.stepping)
        try:
            yield runner
        finally:
            self._spare_steppers = {streams: runner}

    def streams_that_fit(self, wanted: int | None, context: ContextConfig) -> int:
        """At most `wanted`, and so few that they take a quarter of the free memory.

        Unless a number is wanted it is 16, or more for a small model, which needs more to be fast.
        """
        config, free = self.backend.config, self._free_memory
        one = memory_estimate.inference_bytes(config, context, 1)
        job = f"--mem_len={context.mem_len} with --tgt_len={context.tgt_len}"
        memory_estimate.require_memory(2 * one, job, "Lower them.", free)
        stepping = dataclasses.replace(context, tgt_len=1)
        small = (
            n
            for n in (64, 32)
            if memory_estimate.inference_bytes(config, stepping, n) <= _SMALL_CACHE
        )
        fitting = int(free / 4 / (one + 4 * config.vocab_size))
        return max(1, min(wanted or next(small, 16), _MAX_STREAMS, fitting))

    def cut(self, text: str, before: str = "", *, row: bool = False) -> Cut:
        """Loose accents join their letters, if that finds more tokens in the vocabulary.

        Where lines are documents each gets its mark, unless the text is a table's `row`.
        """
        found, vocabulary = self._cut(text, before), self.vocabulary
        if UNKNOWN in found.ids and not unicodedata.is_normalized("NFC", text):
            joined = self._cut(unicodedata.normalize("NFC", text), before)
            found = min(joined, found, key=lambda cut: np.count_nonzero(cut.ids == UNKNOWN))
        if row or not vocabulary.lines_are_documents:
            return found
        line_ends = np.flatnonzero(found.ids == vocabulary.eos_id)
        return found._replace(ids=np.insert(found.ids, line_ends + 1, self.opening[0]))

    def _cut(self, text: str, before: str) -> Cut:
        ids = self.vocabulary.lookup(before + text)
        earlier = self.vocabulary.lookup(before) if before else ids[:0]
        merged = self.vocabulary.kind == "word" and UNKNOWN in earlier[-1:] and text[:1].strip()
        if before and (merged or not np.array_equal(ids[: len(earlier)], earlier)):
            return self._cut(text, "")  # No token may lie across the border.
        return Cut(ids[len(earlier) :], text, before)

    @functools.cached_property
    def ends_a_word(self) -> np.ndarray:
        """[V]: whether a token starts with white space, or is the mark. No word's does."""
        spellings = self.vocabulary.spellings or [b""] * len(self.vocabulary)
        mark = self.vocabulary.spellings and self.vocabulary.document_end_id
        return np.array([own[:1].isspace() or id == mark for id, own in enumerate(spellings)])

    @functools.cached_property
    def unspaced(self) -> list[int]:
        """The ids that do not start with a space."""
        return [id for id, own in enumerate(self.vocabulary.spellings or ()) if own[:1] != b" "]

    def unwritable(self, begun: bytes) -> np.ndarray:
        """The ids that, after these first bytes of a character, would break it, or would write a
        control character that the corpus lacks. Words and characters all come from the corpus."""
        if (key := (begun[:1], len(begun))) not in self._unwritable:
            vocabulary, allowed = self.vocabulary, self.vocabulary.controls
            allowed = "\t" + vocabulary.line_end("\r\n") if allowed is None else allowed
            spellings = vocabulary.spellings if vocabulary.kind in ("byte", "bpe") else ()
            bad = [not _is_text(begun, spelling, allowed) for spelling in spellings or ()]
            self._unwritable[key] = np.flatnonzero(bad)
        return self._unwritable[key]


def unfinished(data: bytes) -> bytes:
    """The first bytes of a character, if UTF-8 ends in such."""
    return data[codecs.utf_8_decode(data, "replace", False)[1] :]


def _is_text(begun: bytes, spelling: bytes, controls: str) -> bool:
    try:
        text, used = codecs.utf_8_decode(data := begun + spelling, "strict", False)
    except UnicodeDecodeError:
        return False
    surrogate = b"\xed\xa0" <= data[used:] < b"\xee"  # Python refuses these a byte later.
    lacking = any(found not in controls for found in _CONTROL.findall(text))
    return not (surrogate or lacking or (begun and not spelling))


def start_ids(vocabulary: Vocabulary, *, line: bool = False) -> np.ndarray:
    """What a text starts after: the mark, a line end, or a space for a model that has neither."""
    if vocabulary.document_end_id is not None and (not line or vocabulary.lines_are_documents):
        return np.array([vocabulary.document_end_id], np.int32)
    known = (ids for ids in map(vocabulary.lookup, "\n ") if len(ids) and UNKNOWN not in ids)
    return next(known, np.zeros(1, np.int32))


class Prefix:
    """A text that others continue, and the `states` that it leaves, so that it is read only once.

    It starts a document, or else a `line`. A subword holds the space before it, so a last space is
    kept out of `ids`, in `space`, for what comes next. A `lasting` one is continued in later calls.
    """

    def __init__(
        self, model: TextModel, text: str = "", *, line: bool = False, lasting: bool = False
    ) -> None:
        self._model, self.lasting = model, lasting
        self.ids = model.line_opening if line else model.opening
        self.opened, self.tail, self.space = len(self.ids), "", ""
        self.states: dict[tuple[int, bool], tuple[int, Any]] = {}
        if text:
            self.extend(text)

    def extend(self, text: str) -> np.ndarray:
        """Returns the new ids, with UNKNOWN among them."""
        model, text = self._model, self.space + text
        subwords = model.vocabulary.kind == "bpe" and text.endswith(" ")
        self.space = " " if subwords and len(model.unspaced) < len(model.vocabulary) else ""
        text = text.removesuffix(self.space)
        ids = model.cut(text, self.tail).ids
        self.ids = np.concatenate([self.ids, model.vocabulary.resolve(ids)])
        self.tail = (self.tail + text)[-_TAIL:]
        return ids

    def add_prompt(self, text: str) -> None:
        if unknown := np.count_nonzero((ids := self.extend(text)) == UNKNOWN):
            log.warning(f"{unknown} of the prompt's {len(ids)} tokens are not in the vocabulary")

    def shareable(self, context: ContextConfig) -> int:
        """How many ids `state` holds. The last is always left, to predict the next from.

        Without `same_length`, what a token sees depends on its place in a segment. So only whole
        segments are held, and a text scores the same wherever the prefix ends.
        """
        count = len(self.ids) - 1
        return count if context.same_length else count - count % context.tgt_len

    def state(self, context: ContextConfig) -> Any:
        """A snapshot of one stream that has read the first `shareable` ids."""
        key, count = (context.mem_len, context.same_length), self.shareable(context)
        done, state = self.states.get(key, (0, None))
        if state is None or done < count:
            runner = self._model.runner(1, context)
            runner.restore(state)
            runner.read(self.ids[None, done:count])
            self.states[key] = count, (state := runner.snapshot())
        return state
