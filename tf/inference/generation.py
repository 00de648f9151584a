"""Continues prompts, one token at a time."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..config.inference import GenerateConfig, SamplingConfig
from ..console import log
from ..errors import UserError
from .runner import Clusters, Runner, whole_distribution
from .sampling import choose
from .text_model import Prefix, TextModel, unfinished

_LONG_PROMPT = 256  # From here on, one stream reads it for all.


class Sample:
    """One continuation: which tokens may come next, its text, and why it has `ended`, if it has.

    A character that the last token leaves unfinished is no part of the text.
    """

    def __init__(self, model: TextModel, opening: "_Opening", config: GenerateConfig) -> None:
        vocabulary = model.vocabulary
        self.tokens, self.ended = 0, ""
        self._model, self._config, self._opening = model, config, opening
        self._decoder, self._begun, self._held = vocabulary.decoder(), b"", ""
        for id in opening.last_line:  # Spacing depends on what came before.
            self._decoder.push(id)
        self._spaced = opening.spaced
        self._endings = {vocabulary.document_end_id: "document_end"}
        if config.stop_at_line_end:
            self._endings[vocabulary.eos_id] = "line_end"
        self._ngrams = _NGrams(config.no_repeat_ngram, opening.ngrams)

    def banned(self) -> np.ndarray:
        """Ids, in rising order."""
        model, banned = self._model, self._model.unwritable(self._begun)
        if not self._config.allow_unknown and model.vocabulary.unk_id is not None:
            banned = _with(banned, [model.vocabulary.unk_id])
        if self._opening.needs_space and not self.tokens:
            banned = _with(banned, model.unspaced)
        return _with(banned, self._ngrams.repeats()) if self._ngrams.size else banned

    def push(self, id: int) -> str:
        """The text that is now sure to be part of the sample."""
        text, self.tokens = self._decoder.push(id), self.tokens + 1
        if self._spaced and text:  # The prompt has written this space.
            text, self._spaced = text.removeprefix(" "), False
        if spellings := self._model.vocabulary.spellings:
            self._begun = unfinished(self._begun + spellings[id])
        if self._ngrams.size:
            self._ngrams.push(id)
        limit = "max_tokens" if self.tokens == self._config.max_tokens else ""
        return self.release(text, self._endings.get(id, limit))

    def release(self, text: str, ended: str) -> str:
        """Cuts the text before a stop string, and holds back an end that may grow into one."""
        self.ended, stops = ended, self._config.stop
        if not stops:
            return text
        text = self._held + text
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            self.ended = "stop"
            return text[: min(found)]
        starts = range(0 if ended else len(text))
        begun = (at for at in starts if any(stop.startswith(text[at:]) for stop in stops))
        cut = next(begun, len(text))
        self._held = text[cut:]
        return text[:cut]


Steps = Iterator[dict[Sample, str]]  # For each token, the text that each sample of a group gains.
Group = tuple[list[Sample], Steps]


def add_prompt(prefix: Prefix, prompt: str) -> Prefix:
    known, unknown = len(prefix.ids), prefix.unknown
    prefix.extend(prompt)
    if (unknown := prefix.unknown - unknown) > 0:
        total = max(len(prefix.ids) - known, unknown)
        log.warning("%d of the prompt's %d tokens are not in the vocabulary", unknown, total)
    return prefix


def generate_groups(
    model: TextModel,
    prompts: Iterable[Prefix],
    config: GenerateConfig,
    sampling: SamplingConfig,
    streams: int = 1,
) -> Iterator[Group]:
    """A sample for each prompt, in groups of up to `streams` that are generated side by side."""
    if config.stop_at_line_end and model.vocabulary.eos_id is None:
        raise UserError("This model has no end-of-line token. Leave --stop_at_line_end out.")
    streams, waiting = model.streams_that_fit(max(1, streams), model.stepping), iter(prompts)
    # Random numbers for each sample, so that it is the same however many are drawn beside it.
    seeds = np.random.default_rng(config.seed)
    while group := list(itertools.islice(waiting, streams)):
        openings = {prompt: _Opening(model, prompt, config) for prompt in dict.fromkeys(group)}
        samples = [Sample(model, openings[prompt], config) for prompt in group]
        yield samples, _steps(model, group, samples, seeds.spawn(len(group)), sampling, streams)


def texts_of(groups: Iterable[Group]) -> Iterator[tuple[Sample, str]]:
    """Each sample with its whole text, in order."""
    for samples, steps in groups:
        pieces: dict[Sample, list[str]] = {own: [] for own in samples}
        for own, piece in (pair for step in steps for pair in step.items()):
            pieces[own].append(piece)
        yield from ((own, "".join(pieces[own])) for own in samples)


def sample(model: TextModel, config: GenerateConfig, sampling: SamplingConfig) -> str:
    """One text, from the start of a document."""
    return next(texts_of(generate_groups(model, [Prefix(model)], config, sampling)))[1]


def next_tokens(model: TextModel, prompt: Prefix, count: int) -> list[tuple[str, float]]:
    """The likeliest tokens, spelt to follow the prompt, with their log-probabilities."""
    with model.stepper(1) as runner:
        _start(model, runner, [prompt])
        [log_probs] = whole_distribution(runner.step(prompt.ids[-1:]), model.runtime.config)
    ids = np.arange(len(_numbers(log_probs)))
    if prompt.space:
        ids = np.setdiff1d(ids, model.unspaced)
        log_probs -= np.logaddexp.reduce(log_probs[ids])
    best = ids[np.argsort(-log_probs[ids], kind="stable")[:count]].tolist()
    spelling = model.vocabulary.spelling
    return [(spelling(id).removeprefix(prompt.space), float(log_probs[id])) for id in best]


def _steps(
    model: TextModel,
    prompts: Sequence[Prefix],
    samples: Sequence[Sample],
    randoms: Sequence[np.random.Generator],
    sampling: SamplingConfig,
    streams: int,
) -> Steps:
    edges, going = model.runtime.config.edges, dict(enumerate(samples))
    # Spare streams repeat the last prompt, which is cheaper than compiling for fewer.
    prompts = [*prompts, *[prompts[-1]] * streams][:streams]
    texts = [prompt.ids for prompt in prompts]
    with model.stepper(streams) as runner:
        place = _start(model, runner, prompts)
        last = np.array([ids[place] for ids in texts], np.int32)
        while going:
            clusters, place, pieces = runner.step(last), place + 1, {}
            for stream, own in list(going.items()):
                if place < len(texts[stream]):  # A longer prompt is still being read.
                    last[stream] = texts[stream][place]
                    continue
                if len(banned := own.banned()) < edges[-1]:
                    cluster = functools.partial(_stream_of, clusters, stream)
                    last[stream] = id = choose(cluster, edges, sampling, banned, randoms[stream])
                    pieces[own] = own.push(id)
                else:
                    pieces[own] = own.release("", "no_token_left")
                if own.ended:
                    del going[stream]
            yield pieces


def _start(model: TextModel, runner: Runner, prompts: Sequence[Prefix]) -> int:
    """Has each stream read its prompt, up to the last id of the shortest. Returns that place."""
    first, place = prompts[0], min(len(prompt.ids) for prompt in prompts) - 1
    shared = first.lasting or (len(prompts) > 1 and place > _LONG_PROMPT)
    if shared and all(prompt is first for prompt in prompts):
        runner.restore(first.state(model.stepping))
    else:
        runner.restore()
        runner.prefill(np.stack([prompt.ids[:place] for prompt in prompts]))
    return place


def _stream_of(clusters: Clusters, stream: int, number: int) -> np.ndarray:
    return _numbers(clusters(number)[stream])


def _numbers(log_probs: np.ndarray) -> np.ndarray:
    if not log_probs.max() > -np.inf:
        raise UserError(
            "The model's probabilities are not numbers. Use an earlier checkpoint if training"
            " diverged, or leave --amp out."
        )
    return log_probs


def _with(banned: np.ndarray, more: Sequence[int] | np.ndarray) -> np.ndarray:
    added = np.asarray(more, np.int64)
    return np.union1d(banned, added) if len(banned) else added


class _Opening:
    """What the samples of one prompt share."""

    def __init__(self, model: TextModel, prompt: Prefix, config: GenerateConfig) -> None:
        vocabulary, own = model.vocabulary, prompt.ids[prompt.opened :]
        line_ends = np.flatnonzero(own == vocabulary.eos_id)
        self.last_line = own[max(0, line_ends.max(initial=0) - 1) :].tolist()
        self.needs_space = bool(prompt.space)
        self.spaced = self.needs_space or (vocabulary.kind == "word" and prompt.tail[-1:].isspace())
        self.ngrams = _NGrams(config.no_repeat_ngram)
        for id in own.tolist() if config.no_repeat_ngram else ():
            self.ngrams.push(id)


class _NGrams:
    """The runs of `size` tokens in a text, which goes on from that of `earlier`."""

    def __init__(self, size: int, earlier: "_NGrams | None" = None) -> None:
        self.size, self._earlier = size, earlier._followers if earlier else {}
        self._recent: tuple[int, ...] = earlier._recent if earlier else ()
        self._followers: dict[tuple[int, ...], set[int]] = {}

    def push(self, id: int) -> None:
        full = len(self._recent) == self.size - 1
        if full:
            self._followers.setdefault(self._recent, set()).add(id)
        self._recent = (*self._recent, id)[full:]

    def repeats(self) -> list[int]:
        """The tokens that would repeat a run if they came next, in rising order."""
        return sorted(
            {*self._earlier.get(self._recent, ()), *self._followers.get(self._recent, ())}
        )
