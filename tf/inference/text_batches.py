"""Has the model read many texts, and returns what a `Measure` finds for each text's tokens.

`read_independently` puts each text in a sequence of its own, in batches of similar length.
`read_in_sequence` puts all texts one after another in a single sequence.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..config.model_options import ModelConfig
from ..nn.padding import PADDING
from .runner import Runner, RunnerConfig, Scorer, column_slices, with_long_segments
from .scored_texts import TokenizedText
from .text_model import Prefix, TextModel
from .token_measures import Measure

# The last segment of a text is padded, so short segments waste less work on short texts.
_SHORT_SEGMENT = 16
# A batch of lines up to this length gets still shorter segments, and a KV cache of just this size.
_SHORT_LINE = 48
_SHORT_LINE_SEGMENT = 8
_FEWEST_TOKENS_SAVED_BY_A_SNAPSHOT = 256
_LEAST_FILLED_FRACTION = 0.25  # Texts that fill less of a batch are read one at a time.

# One call of a measure gets at most so many tokens, or so many bytes of the runner's outputs.
_MAX_TOKENS_AT_ONCE = 2**14
_MAX_OUTPUT_BYTES = 2**26

MeasuredText = tuple[TokenizedText, np.ndarray]


# Each text on its own.


def read_independently(
    model: TextModel,
    texts: Sequence[TokenizedText],
    measure: Measure,
    batch_size: int | None,
    get_runner: Callable[[RunnerConfig], Runner] | None = None,
) -> list[np.ndarray]:
    """Reads each text after its own prefix, and returns the measure of each of its ids.

    `get_runner` supplies other runners than the model's usual ones.
    """
    get_runner = get_runner or model.cached_runner
    results: dict[int, np.ndarray] = {}
    for indices, snapshot, skipped in _group_by_snapshot(model, texts):
        # These are the lengths that are left to read: the rest of the prefix, and the text.
        lengths = {i: len(texts[i].prefix.ids) - skipped + len(texts[i].ids) for i in indices}
        for batch, runner_config in _plan_batches(model, lengths, skipped, batch_size):
            runner = get_runner(runner_config)
            runner.restore(snapshot)
            measured = _read_batch(runner, [texts[i] for i in batch], skipped, measure)
            results.update(zip(batch, measured, strict=True))
    return [results[index] for index in range(len(texts))]


def _group_by_snapshot(
    model: TextModel, texts: Sequence[TokenizedText]
) -> Iterator[tuple[list[int], Any, int]]:
    """Yields the indices of some texts, the KV cache that they start from, and its length in ids.

    A long prefix that several texts have in common is read once, and they start from its snapshot.
    All other texts come last. They start from an empty cache, and each reads its prefix itself.
    """
    indices_by_prefix: dict[Prefix, list[int]] = collections.defaultdict(list)
    for index, text in enumerate(texts):
        indices_by_prefix[text.prefix].append(index)

    others = []
    for prefix, indices in indices_by_prefix.items():
        length = prefix.snapshot_length(model.context)
        readings_saved = len(indices) if prefix.keeps_cache else len(indices) - 1
        if length * readings_saved < _FEWEST_TOKENS_SAVED_BY_A_SNAPSHOT:
            others += indices
            continue
        yield indices, prefix.snapshot(model.context), length
        if not prefix.keeps_cache:
            prefix.drop_snapshots()
    yield sorted(others), None, 0


def _plan_batches(
    model: TextModel, lengths: dict[int, int], skipped: int, wanted_batch_size: int | None
) -> Iterator[tuple[list[int], RunnerConfig]]:
    """Yields the indices of each batch's texts with the shape of its runner, the longest first.

    Each shape is compiled anew, so a runner has either the full batch size or a batch size of 1.
    """
    context = model.context
    short_segments = dataclasses.replace(context, tgt_len=min(context.tgt_len, _SHORT_SEGMENT))
    remaining = sorted(lengths, key=lengths.__getitem__)
    has_full_batches = False
    while remaining:
        longest = lengths[remaining[-1]]
        may_shorten = _segment_length_is_irrelevant(model, skipped + longest)
        batch_context = short_segments if may_shorten else context
        batch_size = model.batch_size_that_fits(wanted_batch_size, batch_context)

        # A few long texts among short ones are read alone, as their batch would be mostly padding.
        if not has_full_batches:
            tokens = sum(lengths[index] for index in remaining[-batch_size:])
            has_full_batches = tokens >= _LEAST_FILLED_FRACTION * batch_size * longest
        if not has_full_batches:
            batch_size = 1
            batch_context = with_long_segments(batch_context, batch_size, longest)

        config = RunnerConfig(batch_size, batch_context, model.hide_empty)
        are_short_lines = not skipped and longest <= _SHORT_LINE <= context.mem_len / 2
        if are_short_lines and may_shorten and batch_size > 1:
            # Most of the KV cache would stay zeros, which need not be stored or multiplied.
            shortest_segments = dataclasses.replace(context, tgt_len=_SHORT_LINE_SEGMENT)
            config = config._replace(context=shortest_segments, max_length=_SHORT_LINE)
        yield remaining[-batch_size:], config
        del remaining[-batch_size:]


def _segment_length_is_irrelevant(model: TextModel, length: int) -> bool:
    """Returns whether each token of a text so long sees the same tokens, whatever `tgt_len` is."""
    if model.context.same_length:
        return True
    return model.hide_empty and length <= model.context.mem_len


def _read_batch(
    runner: Runner, texts: Sequence[TokenizedText], skipped: int, measure: Measure
) -> list[np.ndarray]:
    """Reads one text in each row, after all but the first `skipped` ids of its prefix."""
    prefixes = [text.prefix.ids[skipped:] for text in texts]
    spans = [
        slice(len(prefix), len(prefix) + len(text.ids))
        for prefix, text in zip(prefixes, texts, strict=True)
    ]
    ids = np.zeros((runner.config.batch_size, max(span.stop for span in spans)), np.int32)
    labels = np.full_like(ids, PADDING)
    for row, (prefix, text, span) in enumerate(zip(prefixes, texts, spans, strict=True)):
        ids[row, : span.start] = prefix
        ids[row, span] = text.ids
        labels[row, span] = text.ids

    # Each token is predicted at the position before it.
    tgt_len = runner.config.context.tgt_len
    model = runner.backend.config
    measured = _measure_in_parts(runner, ids[:, :-1], labels[:, 1:], measure, model, tgt_len)
    return [measured[row, span.start - 1 : span.stop - 1].copy() for row, span in enumerate(spans)]


# All texts as one document.


def read_in_sequence(
    model: TextModel,
    prefix: Prefix,
    groups: Iterable[Sequence[TokenizedText]],
    measure: Measure,
    scorer: Scorer | None = None,
) -> Iterator[list[MeasuredText]]:
    """Reads `prefix`, and then each text after all those before it, in constant memory.

    After each group, it yields the texts that are finished. Only whole segments are read until the
    end, so a text may have to wait for those after it. A `scorer` reads in the model's place.
    """
    groups = iter(groups)
    first_group = next(groups, ())
    context = model.context
    if scorer is None:
        # A file comes in large groups. Lines that come one by one must not wait for long segments.
        length = sum(len(text.ids) for text in first_group)
        context = with_long_segments(context, batch_size=1, length=length)
        scorer = model.runner(1, context)
    reader = _SequenceReader(model, scorer, context.tgt_len, prefix, measure)
    for texts in itertools.chain([first_group], groups):
        reader.append(texts)
        yield reader.read(whole_segments_only=True)
    yield reader.read(whole_segments_only=False)


class _SequenceReader:
    def __init__(
        self, model: TextModel, scorer: Scorer, tgt_len: int, prefix: Prefix, measure: Measure
    ) -> None:
        self._model = model
        self._scorer = scorer
        self._tgt_len = tgt_len
        self._measure = measure
        self._unread_ids = prefix.ids  # The first of them is no label any more, only an input.
        self._waiting_texts: collections.deque[TokenizedText] = collections.deque()
        # The measures that no text has taken yet. At first, some belong to the prefix.
        self._measured = np.zeros(0, measure.dtype)
        self._prefix_labels = len(prefix.ids) - 1
        scorer.restore()

    def append(self, texts: Sequence[TokenizedText]) -> None:
        self._waiting_texts.extend(texts)
        new_ids = [text.ids for text in texts]
        self._unread_ids = np.concatenate([self._unread_ids, *new_ids], dtype=np.int32)

    def read(self, *, whole_segments_only: bool) -> list[MeasuredText]:
        """Reads the ids that have been appended, and returns the texts that are then finished."""
        tgt_len = self._tgt_len
        count = len(self._unread_ids) - 1
        if whole_segments_only:
            count -= count % tgt_len
        ids = self._unread_ids[None, :count]
        labels = self._unread_ids[None, 1 : count + 1]
        self._unread_ids = self._unread_ids[count:]

        model = self._model.backend.config
        [measured] = _measure_in_parts(self._scorer, ids, labels, self._measure, model, tgt_len)
        self._measured = np.concatenate([self._measured, measured])
        return self._take_finished_texts()

    def _take_finished_texts(self) -> list[MeasuredText]:
        finished = []
        while self._waiting_texts:
            start = self._prefix_labels
            end = start + len(self._waiting_texts[0].ids)
            if end > len(self._measured):
                break
            finished.append((self._waiting_texts.popleft(), self._measured[start:end]))
            self._measured = self._measured[end:]
            self._prefix_labels = 0
        return finished


def _measure_in_parts(
    scorer: Scorer,
    ids: np.ndarray,
    labels: np.ndarray,
    measure: Measure,
    model: ModelConfig,
    tgt_len: int,
) -> np.ndarray:
    """Measures labels [B, any length], in parts of whole segments that take bounded memory."""
    batch_size, length = ids.shape
    tokens_at_once = _MAX_TOKENS_AT_ONCE
    if measure.needs_outputs:
        tokens_at_once = min(tokens_at_once, _MAX_OUTPUT_BYTES // (4 * model.d_output))
    segments_at_once = max(1, tokens_at_once // (batch_size * tgt_len))

    measured = np.empty((batch_size, length), measure.dtype)
    for part in column_slices(length, segments_at_once * tgt_len):
        measured[part] = measure(scorer, ids[part], labels[part])
    return measured
