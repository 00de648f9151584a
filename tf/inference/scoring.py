"""Log-probabilities, surprisals and hidden states of texts: side by side, or one after another."""

import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..config.inference_options import ScoreConfig
from ..exp_utils import perplexity
from ..nn import memory_estimate
from ..nn.padding import PADDING
from ..vocabulary import UNKNOWN
from .continuous_cache import ContinuousCache
from .runner import Runner, Scorer, column_slices
from .text_model import Cut, Prefix, TextModel

_LINE_SEGMENT, _SHORT_LINE, _SHORT_LINE_SEGMENT = 16, 48, 8
_TOKENS_AT_ONCE = 2**14
_WORTH_SHARING = 256  # Tokens that reading a prefix only once must save.
_ENTRY = re.compile(r"\S+|\r\n?|\n")  # What has a surprisal of its own: a word, or a line end.

# A runner, ids and labels [streams, length], to results for each place [streams, length, any].
Measure = Callable[[Scorer, np.ndarray, np.ndarray], np.ndarray]


class Word(NamedTuple):
    """`word` is `text[start:end]`: a word, a line end, or "" for the text's end. In bits."""

    word: str
    start: int
    end: int
    surprisal: float


@dataclasses.dataclass(frozen=True)
class Score:
    """How likely the model finds `text`. Logarithms are natural.

    `tokens` and `bytes` count what was scored, with the line's end, and `unknown` the tokens that
    are outside the vocabulary. `per_token` pairs each scored token with its log-probability, and
    `pieces` spells those tokens readably. `per_word` is None unless it was asked for.
    """

    text: str
    log_prob: float
    tokens: int
    unknown: int
    per_token: tuple[tuple[str, float], ...] = dataclasses.field(repr=False)
    pieces: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    per_word: tuple[Word, ...] | None = dataclasses.field(default=None, repr=False)
    bytes: int = 0

    @property
    def perplexity(self) -> float:
        return perplexity(-self.log_prob / self.tokens) if self.tokens else math.nan

    @property
    def bits_per_byte(self) -> float:
        return -self.log_prob / math.log(2) / self.bytes if self.tokens and self.bytes else math.nan


class Text(NamedTuple):
    """A text, what comes before it, and the line end that it had. A record has none."""

    text: str
    context: str | Prefix = ""
    line_end: str = "\n"


class Tokens(NamedTuple):
    """A text as it is read. Only the first `scored` of its `ids` count."""

    text: str
    prefix: Prefix
    cut: Cut
    ids: np.ndarray
    scored: int
    unknown: int
    bytes: int


def score_groups(
    model: TextModel,
    groups: Iterable[Sequence[Text]],
    config: ScoreConfig,
    scorer: Scorer | None = None,
) -> Iterator[list[Score]]:
    """The texts' scores, in order. `scorer` reads a `config.document` in the model's place."""
    endings = config.per_word and model.ends_a_word.any()
    measure = functools.partial(_log_probs, model if endings else None)
    if config.document:
        runner = scorer or model.runner(1, model.context)
        for read in _read_document(model, groups, config, runner, measure):
            yield [_score(model, own, found, config) for own, found in read]
        return
    common = functools.cache(lambda line: Prefix(model, config.context, line=line, lasting=True))
    for texts in groups:
        cut = tokenize(model, texts, config, common)
        read = zip(cut, read_apart(model, cut, config.batch_size, measure), strict=True)
        yield [_score(model, own, found, config) for own, found in read]


def hidden_states(model: TextModel, texts: Sequence[str], config: ScoreConfig) -> list[np.ndarray]:
    """For each text, the last layer's output [tokens, D] once it has read each token."""
    # The state after a token is the one that predicts the next, so one more must follow the last.
    cut = tokenize(model, list(map(Text, texts)), config)
    cut = [own._replace(ids=np.append(own.ids, model.opening[0])) for own in cut]
    if (size := 3 * 4 * model.backend.config.d_model * sum(own.scored for own in cut)) > 2**28:
        memory_estimate.require_memory(
            size, "Holding these hidden states", "Ask for fewer at a time."
        )
    read = read_apart(model, cut, config.batch_size, lambda r, x, _: r.read(x, hidden=True).hidden)
    return [states[1:] for states in read]


def tokenize(
    model: TextModel,
    texts: Sequence[Text],
    config: ScoreConfig,
    common: Callable[[bool], Prefix] | None = None,
) -> list[Tokens]:
    """For a model that knows documents, a record is one, and so is a text of several lines."""
    after = functools.cache(lambda context, line: Prefix(model, context, line=line))
    marks, cut = model.vocabulary.document_end_id is not None, []
    for text in texts:
        context = text.context or config.context
        several = "\n" in text.text or (isinstance(context, str) and "\n" in context)
        line = not (marks and (several or not text.line_end))
        if isinstance(context, str):
            context = common(line) if common and not text.context else after(context, line)
        cut.append(_tokens(model, text, context, config, not line))
    return cut


def _tokens(
    model: TextModel, text: Text, prefix: Prefix, config: ScoreConfig, document: bool
) -> Tokens:
    vocabulary, row = model.vocabulary, not text.line_end
    has_end = model.knows_line_ends and not (document and text.text.endswith("\n"))
    end = vocabulary.line_end(text.line_end) if has_end else ""
    marked = document and (row or not vocabulary.lines_are_documents)
    mark = [vocabulary.document_end_id] if marked else []
    whole = prefix.space + text.text + (end if config.end_of_line else "")
    cut = model.cut(whole, prefix.tail, row=row)
    unknown = int(np.count_nonzero(cut.ids == UNKNOWN))
    ids = vocabulary.resolve(cut.ids) if unknown else cut.ids
    if end and config.end_of_line and vocabulary.style == "lm1b" and not config.document:
        ids = ids[:-1]  # The second <S> opens the next sentence.
    scored = len(ids)
    rest: list[Any] = []
    if config.end_of_line:
        scored, rest = scored + len(mark), mark
    elif config.document:  # The next text still follows this one's end.
        rest = [*vocabulary.resolve(model.cut(end, row=row).ids), *mark]
    elif config.per_word:  # The place at which the last word may end.
        rest = [*np.flatnonzero(model.ends_a_word)[:1]]
    ids = np.append(ids, rest) if rest else ids
    return Tokens(text.text, prefix, cut, ids, scored, unknown, len(whole.encode(errors="replace")))


def read_apart(
    model: TextModel, texts: Sequence[Tokens], batch_size: int | None, measure: Measure
) -> list[np.ndarray]:
    """For each id of each text, what `measure` finds at the place that predicts it.

    Each text is read after its own prefix, beside others of about its length.
    """
    by_prefix, results = collections.defaultdict(list), {}
    for i, text in enumerate(texts):
        by_prefix[text.prefix].append(i)

    def read(members: list[int], skipped: int, state: Any) -> None:
        starts = {i: len(texts[i].prefix.ids) - skipped for i in members}
        ends = {i: starts[i] + len(texts[i].ids) for i in members}
        for batch, runner in _batches(model, ends, skipped, batch_size):
            runner.restore(state)
            ids = np.zeros((runner.config.batch_size, ends[batch[-1]]), np.int32)
            labels = np.full_like(ids, PADDING)
            for stream, i in enumerate(batch):
                own = stream, slice(starts[i], ends[i])
                ids[stream, : starts[i]] = texts[i].prefix.ids[skipped:]
                ids[own] = labels[own] = texts[i].ids
            found = _measured(runner, ids, labels, measure, runner.config.context.tgt_len)
            for stream, i in enumerate(batch):
                results[i] = found[stream, starts[i] - 1 : ends[i] - 1].copy()

    for prefix, members in by_prefix.items():
        held = prefix.shareable(model.context)
        if held * (len(members) - 1 + prefix.lasting) >= _WORTH_SHARING:
            read(members, held, prefix.state(model.context))
            if not prefix.lasting:
                prefix.states.clear()  # Each is as large as a runner.
    read([i for i in range(len(texts)) if i not in results], 0, None)
    return [results[i] for i in range(len(texts))]


def _batches(
    model: TextModel, sizes: dict[int, int], skipped: int, batch_size: int | None
) -> Iterator[tuple[list[int], Runner]]:
    """Longest first. A batch has one stream or all, since each shape is compiled anew."""
    queue, context, wide = sorted(sizes, key=sizes.__getitem__), model.context, False
    short = dataclasses.replace(context, tgt_len=min(context.tgt_len, _LINE_SEGMENT))
    while queue:
        longest = sizes[queue[-1]]
        # Short segments save padding, wherever they cannot change what a token sees.
        free = context.same_length or (model.hide_empty and skipped + longest <= context.mem_len)
        chosen = short if free else context
        most = model.streams_that_fit(batch_size, chosen)
        wide = wide or 4 * sum(sizes[i] for i in queue[-most:]) >= most * longest
        streams = most if wide else 1  # Alone, if the batch would be mostly padding.
        batch, queue[-streams:] = queue[-streams:], []
        # Short lines leave most of a cache empty, and zeros need not be stored or multiplied.
        if streams > 1 and free and not skipped and longest <= _SHORT_LINE <= context.mem_len / 2:
            shortest = dataclasses.replace(context, tgt_len=_SHORT_LINE_SEGMENT)
            yield batch, model.runner(streams, shortest, _SHORT_LINE)
        else:
            yield batch, model.runner(streams, chosen)


def _read_document(
    model: TextModel,
    groups: Iterable[Sequence[Text]],
    config: ScoreConfig,
    runner: Scorer,
    measure: Measure,
) -> Iterator[Iterable[tuple[Tokens, np.ndarray]]]:
    """Each text after all those before it. Results come as soon as whole segments cover them."""
    runner.restore()
    start, waiting = Prefix(model, config.context), collections.deque[Tokens]()
    # `found` starts with `skipped` places of the context, and goes on with those of `waiting`.
    unread, found, skipped = start.ids, np.zeros((0, 2), np.float32), len(start.ids) - 1
    prefixes = itertools.chain([start], itertools.repeat(Prefix(model)))
    marks, segment = model.vocabulary.document_end_id is not None, model.context.tgt_len
    for texts in itertools.chain(groups, [None]):
        pairs = zip(texts or (), prefixes, strict=False)
        cut = [_tokens(model, t, prefix, config, marks and not t.line_end) for t, prefix in pairs]
        waiting += cut
        unread = np.concatenate([unread, *(own.ids for own in cut)], dtype=np.int32)
        count = len(unread) - 1 if texts is None else (len(unread) - 1) // segment * segment
        ids, unread, ready = unread[None, : count + 1], unread[count:], []
        found = np.concatenate([found, _measured(runner, ids, ids, measure, segment)[0]])
        while waiting and (end := skipped + len(waiting[0].ids)) <= len(found):
            ready.append((waiting.popleft(), found[skipped:end]))
            found, skipped = found[end:], 0
        yield ready


def _measured(
    runner: Scorer, ids: np.ndarray, labels: np.ndarray, measure: Measure, tgt_len: int
) -> np.ndarray:
    """For each label but the first, in parts whose hidden states are few enough to hold."""
    size = max(1, _TOKENS_AT_ONCE // (len(ids) * tgt_len)) * tgt_len
    parts = [
        measure(runner, ids[at], labels[:, 1:][at]) for at in column_slices(ids.shape[1] - 1, size)
    ]
    return np.concatenate(parts, 1) if parts else np.zeros((len(ids), 0, 2), np.float32)


def _log_probs(
    model: TextModel | None, runner: Scorer, ids: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Each label's. With a `model`, where a label ends a word, also that of all which would."""
    losses, hidden, _ = runner.read(ids, labels, hidden=model is not None)
    endings = np.zeros_like(losses)
    if model:
        places = model.ends_a_word[labels] & (labels != PADDING)
        blocks = model.backend.distributions(hidden[places])
        shares = (np.exp(block[:, model.ends_a_word], dtype=np.float64).sum(1) for block in blocks)
        endings[places] = np.log(np.concatenate([[], *shares]))
        if isinstance(runner, ContinuousCache):
            endings = np.where(places, -runner.mix_word_end_losses(-endings), 0)
    return np.stack([0 - losses, endings], -1)


def _score(model: TextModel, tokens: Tokens, found: np.ndarray, config: ScoreConfig) -> Score:
    values, vocabulary = found[: tokens.scored, 0].tolist(), model.vocabulary
    ids = tokens.ids[: tokens.scored].tolist() if config.per_token else ()
    per_token = tuple(zip(map(vocabulary.tokens.__getitem__, ids), values, strict=False))
    words = _words(model, tokens, found, config.end_of_line) if config.per_word else None
    counts, pieces = (tokens.scored, tokens.unknown), tuple(map(vocabulary.spelling, ids))
    return Score(tokens.text, math.fsum(values), *counts, per_token, pieces, words, tokens.bytes)


def _words(model: TextModel, tokens: Tokens, found: np.ndarray, with_end: bool) -> tuple[Word, ...]:
    """The chance that a word ends moves to it, from the token that shows its end.

    That is the correction of Pimentel and Meister (arXiv 2406.14561). The last entry has all that
    is no word's, so that the entries add up to the text.
    """
    text, count = tokens.text, tokens.scored
    entries = [match.span() for match in _ENTRY.finditer(text)]
    owners = np.append(_entry_numbers(model, tokens.cut), np.full(len(found), len(entries)))
    owners = owners[: len(found)].clip(max=len(entries))
    # Entry -1, the text's end, also stands for a last word of the context.
    is_word = np.array([not text[start].isspace() for start, _ in entries] + [False])
    before = np.append(-1, owners)[:-1]
    ends = (before != owners) & is_word[before]
    ends[:1] = bool(tokens.prefix.tail[-1:].strip())
    moved, sums = found[:, 1] * ends, np.zeros(len(entries) + 1)
    np.add.at(sums, owners[:count], found[:count, 0])
    np.add.at(sums, before, moved)
    np.subtract.at(sums, owners, moved)
    entries += [(len(text), len(text))] if with_end else []
    pairs = zip(entries, (sums / math.log(2)).tolist(), strict=False)
    return tuple(Word(text[start:end], start, end, 0 - bits) for (start, end), bits in pairs)


def _entry_numbers(model: TextModel, cut: Cut) -> np.ndarray:
    """For each id that is read. A space goes with what follows it, and a mark with its line end."""
    vocabulary, ends = model.vocabulary, [entry.end() for entry in _ENTRY.finditer(cut.text)]
    spelt = cut.ids != vocabulary.document_end_id
    starts = vocabulary.spans(cut.before + cut.text)[:, 0] - len(cut.before)
    numbers = np.searchsorted(ends, starts[len(starts) - spelt.sum() :], side="right")
    return numbers[spelt.cumsum() - 1][(cut.ids != UNKNOWN) | (vocabulary.unk_id is not None)]
