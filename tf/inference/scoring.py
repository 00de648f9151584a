"""Log-probabilities, surprisals and hidden states of texts: side by side, or one after another."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import memory
from ..config.inference import ScoreConfig
from ..exp_utils import perplexity
from ..vocabulary import UNKNOWN
from .continuous_cache import ContinuousCache
from .runner import PADDING, Runner, Scorer, spans
from .text_model import ENTRY, Prefix, TextModel

_LINE_SEGMENT = 16
_SHORT_LINE, _SHORT_LINE_SEGMENT = 48, 8
_TOKENS_AT_ONCE = 2**14
_WORTH_SHARING = 256  # Tokens that reading a prefix only once must save.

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
    bytes: int
    per_token: tuple[tuple[str, float], ...] = dataclasses.field(repr=False)
    pieces: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    per_word: tuple[Word, ...] | None = dataclasses.field(default=None, repr=False)

    @property
    def perplexity(self) -> float:
        """NaN if there is no token."""
        return perplexity(-self.log_prob / self.tokens) if self.tokens else math.nan

    @property
    def bits_per_byte(self) -> float:
        """NaN if there is no token."""
        return -self.log_prob / math.log(2) / self.bytes if self.tokens else math.nan


class Text(NamedTuple):
    """A text, what comes before it, and the line end that it had. A record has none."""

    text: str
    context: str | Prefix = ""
    line_end: str = "\n"


class Tokens(NamedTuple):
    """A text as it is read. `after` is read too, but not scored."""

    text: str
    prefix: Prefix
    ids: np.ndarray
    after: np.ndarray
    entries: np.ndarray | None
    unknown: int
    bytes: int

    @property
    def length(self) -> int:
        return len(self.ids) + len(self.after)


def score_groups(
    model: TextModel,
    groups: Iterable[Sequence[Text]],
    config: ScoreConfig,
    scorer: Scorer | None = None,
) -> Iterator[list[Score]]:
    """The texts' scores, in order. `scorer` reads a `config.document` in the model's place."""
    common = {
        line: Prefix(model, config.context, line=line, lasting=True) for line in (False, True)
    }
    if config.document:
        yield from _score_document(model, groups, common[False], config, scorer)
        return
    for texts in groups:
        cut = tokenize(model, texts, config, common)
        read = read_apart(model, cut, config.batch_size, _measure(model, config))
        yield [_score(model, own, found, config) for own, found in zip(cut, read, strict=True)]


def hidden_states(model: TextModel, texts: Sequence[str], config: ScoreConfig) -> list[np.ndarray]:
    """For each text, the last layer's output [tokens, D] once it has read each token."""
    # The state after a token is the one that predicts the next, so one more must follow the last.
    cut = tokenize(model, list(map(Text, texts)), config)
    cut = [own._replace(after=model.opening[:1]) for own in cut]
    size = 3 * 4 * model.runtime.config.d_model * sum(len(own.ids) for own in cut)
    if size > 2**28:
        memory.require(size, "Holding these hidden states", "Ask for fewer at a time.")

    def measure(runner: Scorer, ids: np.ndarray, _: np.ndarray) -> np.ndarray:
        return runner.read(ids, hidden=True).hidden

    return [states[1:] for states in read_apart(model, cut, config.batch_size, measure)]


# From texts to tokens.


def tokenize(
    model: TextModel,
    texts: Sequence[Text],
    config: ScoreConfig,
    common: dict[bool, Prefix] | None = None,
) -> list[Tokens]:
    """For a model that knows documents, a record is one, and so is a text of several lines."""
    prefixes: dict[tuple[str, bool], Prefix] = {("", k): v for k, v in (common or {}).items()}
    marks, cut = model.vocabulary.document_end_id is not None, []
    for text in texts:
        given = text.context if isinstance(text.context, str) else ""
        several = "\n" in text.text or "\n" in (given or config.context)
        document = marks and (several or not text.line_end)
        if (key := (given, not document)) not in prefixes:
            prefixes[key] = Prefix(model, given, line=not document)
        prefix = prefixes[key] if isinstance(text.context, str) else text.context
        cut.append(_tokens(model, text, prefix, config, document))
    return cut


def _tokens(
    model: TextModel, text: Text, prefix: Prefix, config: ScoreConfig, document: bool
) -> Tokens:
    vocabulary, row = model.vocabulary, not text.line_end
    end = vocabulary.line_end(text.line_end) if model.knows_line_ends else ""
    end = "" if document and text.text.endswith("\n") else end
    whole = prefix.space + text.text + end * config.end_of_line
    cut = model.cut(whole, prefix.tail, words=config.per_word, row=row)
    marked = document and (row or not vocabulary.lines_are_documents)
    after: np.ndarray = np.zeros(0, np.int32)
    if config.end_of_line and marked:
        cut = cut.marked([len(cut.ids)], vocabulary.document_end_id)
    elif not config.end_of_line and (config.document or config.per_word):
        after = vocabulary.resolve(model.cut(end, row=row).ids)
        after = np.append(after, model.opening) if marked else after
        if config.per_word and not config.document:  # The place at which the last word may end.
            after = np.flatnonzero(model.ends_a_word)[:1]
    ids, entries = cut
    if end and config.end_of_line and vocabulary.style == "lm1b" and not config.document:
        ids = ids[:-1]  # The second <S> opens the next sentence.
    if unknown := int(np.count_nonzero(ids == UNKNOWN)):
        if entries is not None and vocabulary.unk_id is None:
            entries = entries[: len(ids)][ids != UNKNOWN]
        ids = vocabulary.resolve(ids)
    size = len(whole.encode(errors="replace"))
    return Tokens(text.text, prefix, ids, after, entries, unknown, size)


# From tokens to log-probabilities.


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
        parts = {i: (texts[i].prefix.ids[skipped:], texts[i].ids, texts[i].after) for i in members}
        sizes = {i: sum(map(len, own)) for i, own in parts.items()}
        for batch, runner in _batches(model, sizes, skipped, batch_size):
            runner.restore(state)
            ids = np.zeros((runner.layout.streams, sizes[batch[-1]]), np.int32)
            labels = np.full_like(ids, PADDING)
            for stream, i in enumerate(batch):
                ids[stream, : sizes[i]] = np.concatenate(parts[i])
                scored = stream, slice(len(parts[i][0]), sizes[i])
                labels[scored] = ids[scored]
            segment = runner.layout.context.tgt_len
            found = _measured(runner, ids[:, :-1], labels[:, 1:], measure, segment)
            for stream, i in enumerate(batch):
                results[i] = found[stream, len(parts[i][0]) - 1 : sizes[i] - 1].copy()

    unshared = []
    for prefix, members in by_prefix.items():
        held = prefix.shareable(model.context)
        if held * (len(members) - 1 + prefix.lasting) >= _WORTH_SHARING:
            read(members, held, prefix.state(model.context))
            if not prefix.lasting:
                prefix.forget()
        else:
            unshared += members
    read(unshared, 0, None)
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


def _score_document(
    model: TextModel,
    groups: Iterable[Sequence[Text]],
    start: Prefix,
    config: ScoreConfig,
    scorer: Scorer | None,
) -> Iterator[list[Score]]:
    """Each text after all those before it. Scores come as soon as whole segments cover them."""
    runner, measure = scorer or model.runner(1, model.context), _measure(model, config)
    runner.restore()
    waiting: collections.deque[Tokens] = collections.deque()
    # `found` starts with `skipped` places of the context, and goes on with those of `waiting`.
    unread, found, skipped = start.ids, np.zeros((0, 2), np.float32), len(start.ids) - 1
    prefixes = itertools.chain([start], itertools.repeat(Prefix(model)))
    marks, segment = model.vocabulary.document_end_id is not None, model.context.tgt_len
    for texts in itertools.chain(groups, [None]):
        pairs = zip(texts or (), prefixes, strict=False)
        cut = [_tokens(model, t, prefix, config, marks and not t.line_end) for t, prefix in pairs]
        waiting += cut
        unread = np.concatenate([unread, *(ids for own in cut for ids in (own.ids, own.after))])
        count = len(unread) - 1 if texts is None else (len(unread) - 1) // segment * segment
        ids, labels = unread[None, :count], unread[None, 1 : count + 1]
        found = np.concatenate([found, _measured(runner, ids, labels, measure, segment)[0]])
        unread, scores = unread[count:], []
        while waiting and (end := skipped + waiting[0].length) <= len(found):
            scores.append(_score(model, waiting.popleft(), found[skipped:end], config))
            found, skipped = found[end:], 0
        yield scores


def _measured(
    runner: Scorer, ids: np.ndarray, labels: np.ndarray, measure: Measure, tgt_len: int
) -> np.ndarray:
    size = max(1, _TOKENS_AT_ONCE // (len(ids) * tgt_len)) * tgt_len
    parts = [measure(runner, ids[part], labels[part]) for part in spans(ids.shape[1], size)]
    return np.concatenate(parts, 1) if parts else np.zeros((len(ids), 0, 2), np.float32)


def _measure(model: TextModel, config: ScoreConfig) -> Measure:
    wanted = config.per_word and model.ends_a_word.any()
    return functools.partial(_with_endings, model) if wanted else _log_probs


def _log_probs(runner: Scorer, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    losses = runner.read(ids, labels).losses
    return np.stack([0 - losses, np.zeros_like(losses)], -1)


def _with_endings(
    model: TextModel, runner: Scorer, ids: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Each label's log-probability, and if it ends a word, that of all the tokens which would."""
    losses, hidden = runner.read(ids, labels, hidden=True)
    ending = model.ends_a_word
    places, endings = ending[labels] & (labels != PADDING), np.zeros_like(losses)
    blocks = model.runtime.distributions(hidden[places])
    shares = (np.exp(block[:, ending], dtype=np.float64).sum(1) for block in blocks)
    endings[places] = np.log(np.concatenate([[], *shares]))
    if isinstance(runner, ContinuousCache):
        endings = np.where(places, -runner.mixed(-endings, of_endings=True), 0)
    return np.stack([0 - losses, endings], -1)


# From log-probabilities to scores.


def _score(model: TextModel, tokens: Tokens, found: np.ndarray, config: ScoreConfig) -> Score:
    values, vocabulary = found[: len(tokens.ids), 0].tolist(), model.vocabulary
    ids = tokens.ids.tolist() if config.per_token else ()
    return Score(
        tokens.text,
        math.fsum(values),
        len(values),
        tokens.unknown,
        tokens.bytes,
        tuple(zip(map(vocabulary.tokens.__getitem__, ids), values, strict=False)),
        tuple(map(vocabulary.spelling, ids)),
        _words(tokens, found, config.end_of_line) if config.per_word else None,
    )


def _words(tokens: Tokens, found: np.ndarray, with_end: bool) -> tuple[Word, ...]:
    """The chance that a word ends moves to it, from the token that shows its end.

    That is the correction of Pimentel and Meister (arXiv 2406.14561). A space counts towards what
    follows it. The last entry has all that is no word's, so that the entries add up to the text.
    """
    assert tokens.entries is not None
    text, prefix, count = tokens.text, tokens.prefix, len(tokens.ids)
    entries = [match.span() for match in ENTRY.finditer(text)]
    owners = np.append(tokens.entries[:count], len(entries)).clip(max=len(entries))[: len(found)]
    # Entry -1, the text's end, also stands for a last word of the context.
    is_word = np.array([not text[start].isspace() for start, _ in entries] + [False])
    before = np.append(-1, owners[:-1])[: len(owners)]
    ends = (before != owners) & is_word[before]
    ends[:1] = bool(prefix.tail[-1:].strip())
    moved, sums = found[: len(owners), 1] * ends, np.zeros(len(entries) + 1)
    np.add.at(sums, owners[:count], found[:count, 0])
    np.add.at(sums, before, moved)
    np.subtract.at(sums, owners, moved)
    entries += [(len(text), len(text))] * with_end
    return tuple(
        Word(text[start:end], start, end, 0 - bits)
        for (start, end), bits in zip(entries, (sums / math.log(2)).tolist(), strict=False)
    )
