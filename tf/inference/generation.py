"""Continues prompts, one token at a time."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..config.inference_options import GenerateConfig
from ..system.errors import UserError
from .runner import Runner, whole_distribution
from .sampling import NextToken, require_number
from .text_model import Prefix, TextModel, unfinished

_LONG_PROMPT = 256  # From here on, one stream reads it for all.
_LONGEST_LINE = 1024  # Tokens of a prompt that can decide the spacing after it.
Followers = dict[tuple[int, ...], set[int]]  # The tokens that have come after each run.


class Sample:
    """One continuation: the tokens that it may not write next, its text, and why it has `ended`.

    A character that the last token leaves unfinished is no part of the text.
    """

    def __init__(
        self, model: TextModel, prompt: Prefix, config: GenerateConfig, followers: Followers
    ) -> None:
        self.prompt, self.tokens, self.ended = prompt, 0, ""
        self.pieces: list[str] = []  # Text that is sure, and has not been taken.
        self._model, self._config, vocabulary = model, config, model.vocabulary
        self._decoder, self._begun, self._held = vocabulary.decoder(), b"", ""
        last = prompt.ids[prompt.opened :][-_LONGEST_LINE:]
        line_start = np.flatnonzero(last == vocabulary.eos_id).max(initial=1) - 1
        for id in last[max(0, line_start) :].tolist():
            self._decoder.push(id)
        self._spaced = prompt.space or (vocabulary.kind == "word" and prompt.tail[-1:].isspace())
        self._followers = collections.ChainMap({}, followers)
        self._run = collections.deque(last.tolist(), max(0, config.no_repeat_ngram - 1))
        self._not_first = model.unspaced if prompt.space else []
        if prompt.ids[-1] == vocabulary.document_end_id:  # No document is empty.
            self._not_first = [*self._not_first, int(prompt.ids[-1])]
        self._endings = {vocabulary.document_end_id: "document_end"}
        if config.stop_at_line_end:
            self._endings[vocabulary.eos_id] = "line_end"

    def banned(self) -> np.ndarray:
        model, unknown = self._model, self._model.vocabulary.unk_id
        more = [] if unknown is None or self._config.allow_unknown else [unknown]
        if self._config.no_repeat_ngram:
            more += self._followers.get(tuple(self._run), ())
        if not self.tokens:
            more += self._not_first
        banned = model.unwritable(self._begun)
        return np.append(banned, more) if more else banned

    def push(self, id: int) -> None:
        text, self.tokens = self._decoder.push(id), self.tokens + 1
        if self._spaced and text:  # The prompt has written this space.
            text, self._spaced = text.removeprefix(" "), False
        if spellings := self._model.vocabulary.spellings:
            self._begun = unfinished(self._begun + spellings[id])
        if self._config.no_repeat_ngram:
            run = tuple(self._run)
            self._followers[run] = {id, *self._followers.get(run, ())}
            self._run.append(id)
        limit = "max_tokens" if self.tokens == self._config.max_tokens else ""
        self.release(text, self._endings.get(id, limit))

    def release(self, text: str, ended: str) -> None:
        """Cuts the text before a stop string, and holds back an end that may grow into one."""
        self.ended, stops, text = ended, self._config.stop, self._held + text
        cut = len(text)
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            self.ended, cut = "stop", min(found)
        elif stops and not ended:
            begun = (at for at in range(cut) if any(stop.startswith(text[at:]) for stop in stops))
            cut = next(begun, cut)
        self.pieces.append(text[:cut])
        self._held = text[cut:]


def generate(
    model: TextModel, prompts: Iterable[Prefix], config: GenerateConfig, streams: int = 1
) -> Iterator[tuple[Sample, str]]:
    """A sample for each prompt, piece by piece and in order. A piece may be empty.

    So many `streams` are written side by side, and the later ones wait for their turn.
    """
    if config.stop_at_line_end and model.vocabulary.eos_id is None:
        raise UserError("This model has no end-of-line token. Leave --stop_at_line_end out.")
    followers = functools.lru_cache(1)(lambda prompt: _followers(prompt, config.no_repeat_ngram))
    samples = (Sample(model, prompt, config, followers(prompt)) for prompt in prompts)
    groups = iter(lambda: list(itertools.islice(samples, streams)), [])
    seeds = np.random.default_rng(config.seed)
    return (piece for group in groups for piece in _write(model, group, config, seeds, streams))


def sample(model: TextModel, config: GenerateConfig) -> str:
    """One text, from the start of a document."""
    return "".join(piece for _, piece in generate(model, [Prefix(model)], config))


def next_tokens(model: TextModel, prompt: Prefix, count: int) -> list[tuple[str, float]]:
    """The likeliest tokens, spelt to follow the prompt, with their log-probabilities."""
    with model.stepper(1) as runner:
        _start(model, runner, [prompt])
        [log_probs] = whole_distribution(runner.decode(prompt.ids[-1:]), model.backend.config)
    require_number(log_probs.max())
    ids = np.arange(len(log_probs))
    if prompt.space:
        ids = np.setdiff1d(ids, model.unspaced)
        log_probs -= np.logaddexp.reduce(log_probs[ids])
    best = ids[np.argsort(-log_probs[ids], kind="stable")[:count]].tolist()
    spelling = model.vocabulary.spelling
    return [(spelling(id).removeprefix(prompt.space), float(log_probs[id])) for id in best]


def _write(
    model: TextModel,
    samples: list[Sample],
    config: GenerateConfig,
    seeds: np.random.Generator,
    streams: int,
) -> Iterator[tuple[Sample, str]]:
    # Random numbers for each sample, so that it is the same however many are drawn beside it.
    randoms, waiting = seeds.spawn(len(samples)), collections.deque(samples)
    # Spare streams repeat the last prompt, which is cheaper than compiling for fewer.
    prompts = [own.prompt for own in samples + samples[-1:] * (streams - len(samples))]
    edges, texts = model.backend.config.cluster_edges, [prompt.ids for prompt in prompts]
    with model.stepper(streams) as runner:
        place = _start(model, runner, prompts)
        last = np.array([ids[place] for ids in texts], np.int32)
        while waiting:
            clusters, place = runner.decode(last), place + 1
            for stream, own in enumerate(samples):
                if place < len(texts[stream]):  # A longer prompt is still being read.
                    last[stream] = texts[stream][place]
                elif not own.ended:
                    token = NextToken(clusters, stream, edges, own.banned())
                    if (id := token.choose(config, randoms[stream])) is None:
                        own.release("", "no_token_left")
                    else:
                        last[stream] = id
                        own.push(id)
            while waiting:
                piece, waiting[0].pieces = "".join(waiting[0].pieces), []
                yield waiting[0], piece
                if not waiting[0].ended:
                    break
                waiting.popleft()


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


def _followers(prompt: Prefix, size: int) -> Followers:
    found, ids = collections.defaultdict(set), prompt.ids[prompt.opened :].tolist()
    for *run, id in zip(*(itertools.islice(ids, i, None) for i in range(size)), strict=False):
        found[tuple(run)].add(id)
    return dict(found)
