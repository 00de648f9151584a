"""Generates text one token at a time, with a KV cache.

A `Runner` owns the KV cache: every layer's keys and values for the last `mem_len` tokens (see
kv_cache.py). With it, no token goes through the model twice. Generation has two phases:

1. Prefill. The runner reads all of the prompt but its last token, which fills the cache. If all
   rows share a prompt that is long or that a `Reader` holds, a snapshot of it is copied instead.
2. Decode. The runner reads one token, starting with the prompt's last. It attends to the cache,
   adds its own keys and values in place of the oldest, and gives the next token's distribution. A
   token is drawn from that (sampling.py), and is the input of the next step.

The cache has a fixed size, so every step costs the same, however long the text becomes. Several
samples are generated as one batch, and each row of the batch has its own part of the cache.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..config.inference_options import GenerateConfig
from ..system.errors import UserError
from .banned_tokens import BannedTokens, ngram_continuations
from .generated_text import Sample
from .runner import LazyClusters, Runner, whole_distribution
from .sampling import choose_token, require_number
from .text_model import Prefix, TextModel

# If all rows have the same prompt, and it is longer than this, only one row reads it.
_LONG_PROMPT = 256


def generate(
    model: TextModel, prompts: Iterable[Prefix], config: GenerateConfig, batch_size: int = 1
) -> Iterator[tuple[Sample, str]]:
    """Generates a sample for each prompt, and yields (sample, its next piece of text).

    All pieces of one sample come before those of the next. A piece may be empty.
    """
    # This check is outside the generator below, so that it runs before the first piece is taken.
    if config.stop_at_line_end and model.vocabulary.eos_id is None:
        raise UserError("This model has no end-of-line token. Leave --stop_at_line_end out.")
    return _generate_in_batches(model, iter(prompts), config, batch_size)


def sample(model: TextModel, config: GenerateConfig) -> str:
    """Returns one generated text, from the start of a document."""
    return "".join(piece for _, piece in generate(model, [Prefix(model)], config))


def next_tokens(model: TextModel, prompt: Prefix, count: int | None) -> list[tuple[str, float]]:
    """Returns the `count` likeliest next tokens, or all, with their log-probabilities.

    The likeliest comes first, and each is spelt to follow the prompt.
    """
    with model.decoding_runner(1) as runner:
        _prefill(model, runner, [prompt])
        [log_probs] = whole_distribution(runner.decode(prompt.ids[-1:]), model.backend.config)
    require_number(log_probs.max())

    ids = np.arange(len(log_probs))
    if prompt.pending_space:  # The next token must start with the prompt's last space.
        ids = np.setdiff1d(ids, model.unspaced)
        log_probs -= np.logaddexp.reduce(log_probs[ids])
    likeliest = ids[np.argsort(-log_probs[ids], kind="stable")[:count]]
    spellings = map(model.vocabulary.spelling, likeliest.tolist())
    pieces = [spelling.removeprefix(prompt.pending_space) for spelling in spellings]
    return list(zip(pieces, log_probs[likeliest].tolist(), strict=True))


def _generate_in_batches(
    model: TextModel, prompts: Iterator[Prefix], config: GenerateConfig, batch_size: int
) -> Iterator[tuple[Sample, str]]:
    seeds = np.random.default_rng(config.seed)

    @functools.lru_cache(maxsize=1)  # Consecutive samples often have the same prompt.
    def ngrams_of(prompt: Prefix) -> dict[tuple[int, ...], set[int]]:
        return ngram_continuations(prompt.text_ids, config.no_repeat_ngram)

    while True:
        batch = list(itertools.islice(prompts, batch_size))
        if not batch:
            return
        # Each sample has its own random numbers, so it is the same for any batch size.
        rows = [
            _Row(model, prompt, config, BannedTokens(model, prompt, config, ngrams_of(prompt)), rng)
            for prompt, rng in zip(batch, seeds.spawn(len(batch)), strict=True)
        ]
        # Filling the last batch with copies of a prompt is cheaper than compiling for fewer rows.
        padded_batch = batch + batch[-1:] * (batch_size - len(batch))
        yield from _generate_batch(model, padded_batch, rows)


def _generate_batch(
    model: TextModel, prompts: Sequence[Prefix], rows: Sequence["_Row"]
) -> Iterator[tuple[Sample, str]]:
    unfinished = collections.deque(row.sample for row in rows)
    with model.decoding_runner(len(prompts)) as runner:
        position = _prefill(model, runner, prompts)
        tokens = np.array([prompt.ids[position] for prompt in prompts], np.int32)
        while unfinished:
            # Only the newest token of each row goes in. All earlier ones are in the KV cache.
            distributions = runner.decode(tokens)
            position += 1
            for index, row in enumerate(rows):
                token = row.token_at(position, distributions, index)
                if token is not None:
                    tokens[index] = token
            yield from _take_pieces_in_order(unfinished)


def _prefill(model: TextModel, runner: Runner, prompts: Sequence[Prefix]) -> int:
    """Fills the KV cache with a prompt in each row, and returns how many ids each row has read.

    All rows stay at the same position, so this stops before the last id of the shortest prompt.
    """
    length = min(len(prompt.ids) for prompt in prompts) - 1
    first = prompts[0]
    is_worth_a_snapshot = first.keeps_cache or (len(prompts) > 1 and length > _LONG_PROMPT)
    if is_worth_a_snapshot and all(prompt is first for prompt in prompts):
        runner.restore(first.snapshot(model.decoding_context))  # Every row gets a copy.
    else:
        runner.restore()  # Empties the cache.
        runner.prefill(np.stack([prompt.ids[:length] for prompt in prompts]))
    return length


class _Row:
    """One row of a batch: its prompt, and the sample that continues it."""

    def __init__(
        self,
        model: TextModel,
        prompt: Prefix,
        config: GenerateConfig,
        banned: BannedTokens,
        random: np.random.Generator,
    ) -> None:
        self.sample = Sample(model.vocabulary, prompt, config)
        self._prompt_ids = prompt.ids  # A `Reader` may extend its prefix in the meantime.
        self._cluster_edges = model.backend.config.cluster_edges
        self._config = config
        self._banned = banned
        self._random = random

    def token_at(self, position: int, distributions: LazyClusters, index: int) -> int | None:
        """Returns the row's next input, or None once its sample has ended.

        That is the prompt's token, if the prompt is longer than others in the batch. Otherwise it
        is drawn from the row `index` of the distributions, and added to the sample.
        """
        if position < len(self._prompt_ids):
            return int(self._prompt_ids[position])
        if self.sample.ended:
            return None
        token = choose_token(
            lambda cluster: distributions(cluster)[index],
            self._cluster_edges,
            self._banned.ids(),
            self._config,
            self._random,
        )
        if token is None:
            self.sample.end("no_token_left")
        else:
            self.sample.add(token)
            self._banned.update(token)
        return token


def _take_pieces_in_order(unfinished: collections.deque[Sample]) -> Iterator[tuple[Sample, str]]:
    """Yields the first sample's new text. If it has ended, it is removed, and the next follows."""
    while unfinished:
        first = unfinished[0]
        yield first, first.take_text()
        if not first.ended:
            return
        unfinished.popleft()
