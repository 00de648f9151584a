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

from .. import memory
from ..config.inference import MAX_STREAMS
from ..config.model import ContextConfig
from ..runtime import available_host_memory
from ..vocabulary import UNKNOWN, Vocabulary
from .runner import Layout, Runner, Runtime

_SMALL_CACHE = 2**27  # Bytes.
_PROMPT_SEGMENT = 32  # The cache has this many slots beyond the memory, which every step reads.
_TAIL = 32  # Characters that can decide how the text after them is cut.
_CONTROL = re.compile("[\0-\t\v-\x1f\x7f-\x9f]")
ENTRY = re.compile(r"\S+|\r\n?|\n")  # What has a surprisal of its own: a word, or a line end.


class Cut(NamedTuple):
    """A text's ids, with UNKNOWN among them, and if asked for the number of each one's `ENTRY`."""

    ids: np.ndarray
    entries: np.ndarray | None = None

    def marked(self, places: Any, mark: int | None) -> "Cut":
        """With the `mark` of a document's end before each of `places`, as part of the line end."""
        ids, entries = np.insert(self.ids, places, mark or 0), self.entries
        return Cut(
            ids,
            None if entries is None else np.insert(entries, places, np.append(0, entries)[places]),
        )


class TextModel:
    """A text starts after `opening`: the mark between documents, or else `line_opening`."""

    def __init__(
        self,
        runtime: Runtime,
        vocabulary: Vocabulary,
        context: ContextConfig,
        hide_empty: bool = False,
    ) -> None:
        self.runtime, self.vocabulary = runtime, vocabulary
        self.context, self.hide_empty = context, hide_empty
        self.opening, self.line_opening = (
            opening_ids(vocabulary),
            opening_ids(vocabulary, line=True),
        )
        self.knows_line_ends = UNKNOWN not in vocabulary.lookup("\n")
        # Each holds keys and values, so only the last few are kept.
        self.runner = functools.lru_cache(4)(self.new_runner)
        self._spare_steppers: dict[int, Runner] = {}
        self._unwritable: dict[tuple[bytes, int], np.ndarray] = {}
        self._free_memory = available_host_memory()
        # Single tokens have no segment to look back into, so the prompt gets the same window, and
        # a model without memory gets a segment's worth.
        window = context.mem_len or (0 if context.same_length else context.tgt_len - 1)
        self.stepping = ContextConfig(_PROMPT_SEGMENT, window, True, context.clamp_len)
        self.streams_that_fit(1, context)

    def new_runner(
        self, streams: int, context: ContextConfig, longest: int | None = None
    ) -> Runner:
        return self.runtime.runner(Layout(streams, context, self.hide_empty, longest))

    @contextlib.contextmanager
    def stepper(self, streams: int) -> Iterator[Runner]:
        """Lends a runner out, since other calls may come between the tokens of a streamed text."""
        runner = self._spare_steppers.pop(streams, None) or self.new_runner(streams, self.stepping)
        try:
            yield runner
        finally:
            self._spare_steppers = {streams: runner}

    def streams_that_fit(self, wanted: int | None, context: ContextConfig) -> int:
        """At most `wanted`, and so few that they take a quarter of the free memory.

        Unless a number is wanted it is 16, or more for a small model, which needs more to be fast.
        """
        config, free = self.runtime.config, self._free_memory
        one = memory.for_reading(config, context, 1)
        job = f"--mem_len={context.mem_len} with --tgt_len={context.tgt_len}"
        memory.require(2 * one, job, "Lower them.", free)
        stepping = dataclasses.replace(context, tgt_len=1)
        small = (n for n in (64, 32) if memory.for_reading(config, stepping, n) <= _SMALL_CACHE)
        fitting = int(free / 4 / (one + 4 * config.vocab_size))
        return max(1, min(wanted or next(small, 16), MAX_STREAMS, fitting))

    def cut(self, text: str, before: str = "", *, words: bool = False, row: bool = False) -> Cut:
        """The tokens of `text`, which follows `before`.

        Loose accents join their letters, if that finds more tokens in the vocabulary. Where lines
        are documents each gets its mark, unless the text is a table's `row`.
        """
        found, vocabulary = self._cut(text, before, words), self.vocabulary
        if UNKNOWN in found.ids and not unicodedata.is_normalized("NFC", text):
            joined = self._cut(unicodedata.normalize("NFC", text), before, words)
            found = min(joined, found, key=lambda cut: np.count_nonzero(cut.ids == UNKNOWN))
        if row or not vocabulary.lines_are_documents:
            return found
        line_ends = np.flatnonzero(found.ids == vocabulary.eos_id)
        return found.marked(line_ends + 1, vocabulary.document_end_id)

    def _cut(self, text: str, before: str, words: bool) -> Cut:
        vocabulary, skipped = self.vocabulary, 0
        ids = vocabulary.lookup(before + text)
        if before:
            earlier = vocabulary.lookup(before)
            skipped = len(earlier)
            merged = vocabulary.kind == "word" and UNKNOWN in earlier[-1:] and text[:1].strip()
            if merged or not np.array_equal(ids[:skipped], earlier):
                return self._cut(text, "", words)  # No token may lie across the border.
        if not words:
            return Cut(ids[skipped:])
        starts = vocabulary.spans(before + text)[skipped:, 0] - len(before)
        ends = [entry.end() for entry in ENTRY.finditer(text)]  # A space goes with what follows.
        return Cut(ids[skipped:], np.searchsorted(ends, starts, side="right"))

    @functools.cached_property
    def ends_a_word(self) -> np.ndarray:
        """[V]: whether a token starts with white space, or is the mark. No word's does."""
        found = np.zeros(len(self.vocabulary), bool)
        if spellings := self.vocabulary.spellings:
            found[:] = [spelling[:1].isspace() for spelling in spellings]
            if self.vocabulary.document_end_id is not None:
                found[self.vocabulary.document_end_id] = True
        return found

    @functools.cached_property
    def unspaced(self) -> np.ndarray:
        """The ids that do not start with a space."""
        spellings = self.vocabulary.spellings or ()
        return np.flatnonzero([not spelling.startswith(b" ") for spelling in spellings])

    def unwritable(self, begun: bytes) -> np.ndarray:
        """The ids that, after these first bytes of a character, would break it, or would write a
        control character that the corpus lacks. Words and characters all come from the corpus."""
        if (key := (begun[:1], len(begun))) not in self._unwritable:
            vocabulary = self.vocabulary
            spellings = vocabulary.spellings if vocabulary.kind in ("byte", "bpe") else ()
            allowed = vocabulary.controls
            if allowed is None:
                allowed = "\t" + vocabulary.line_end("\r\n")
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


def opening_ids(vocabulary: Vocabulary, *, line: bool = False) -> np.ndarray:
    """What a text starts after: the mark, a line end, or a space for a model that has neither."""
    if vocabulary.document_end_id is not None and (not line or vocabulary.lines_are_documents):
        return np.array([vocabulary.document_end_id], np.int32)
    found = (vocabulary.lookup(text) for text in "\n ")
    known = (ids for ids in found if len(ids) and UNKNOWN not in ids)
    return next(known, np.zeros(1, np.int32))


class Prefix:
    """A text that others continue, and the state that it leaves, so that it is read only once.

    It starts a document, or else a `line`. A subword holds the space before it, so a last space is
    kept out of `ids`, in `space`, for what comes next. A `lasting` one is continued in later calls.
    """

    def __init__(
        self, model: TextModel, text: str = "", *, line: bool = False, lasting: bool = False
    ) -> None:
        self._model, self.lasting = model, lasting
        self.ids = model.line_opening if line else model.opening
        self.opened, self.unknown = len(self.ids), 0
        self.tail = self.space = ""
        self._states: dict[tuple[int, bool], tuple[int, Any]] = {}
        if text:
            self.extend(text)

    def extend(self, text: str) -> None:
        model, text = self._model, self.space + text
        subwords = model.vocabulary.kind == "bpe" and text.endswith(" ")
        self.space = " " * (subwords and len(model.unspaced) < len(model.vocabulary))
        text = text.removesuffix(self.space)
        ids = model.cut(text, self.tail).ids
        self.ids = np.concatenate([self.ids, model.vocabulary.resolve(ids)])
        self.unknown += int(np.count_nonzero(ids == UNKNOWN))
        self.tail = (self.tail + text)[-_TAIL:]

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
        done, state = self._states.get(key, (0, None))
        if state is None or done < count:
            runner = self._model.runner(1, context)
            runner.restore(state)
            runner.read(self.ids[None, done:count])
            self._states[key] = count, (state := runner.snapshot())
        return state

    def forget(self) -> None:
        """Frees the states, each of which is as large as a runner."""
        self._states.clear()
