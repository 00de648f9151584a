"""--preset=auto: looks at the text and the machine, makes a plan, and fits the run to the clock."""

import collections
import math
import os
import time
import timeit
from collections.abc import Mapping
from typing import Any

from .. import runtime
from ..checkpoints.folder import ModelFolder
from ..config.data import CorpusConfig, DataPaths
from ..config.model import DeviceConfig
from ..config.presets import DEFAULT_MINUTES, Preset
from ..console import counted, log
from ..data_utils import Corpus, MissingText, TextSample, chosen_by_prepare, sample_text
from ..distributed.cluster import placement
from ..text.bpe import Subwords
from ..vocabulary import Vocabulary
from .rules import Machine, Tokens, plan, subword_count

_SAMPLE_CHARACTERS = 2**18
_USUAL_GPU_FLOPS, _USUAL_CORE_FLOPS = 1e14, 1e11
_CLOSING_SECONDS = 5  # The last validation and save, and the sample.
_TOKENS = {"bpe": "subwords", "word": "words", "char": "characters", "byte": "bytes"}


def make_plan(chosen: Mapping[str, Any], start: ModelFolder | None) -> Preset:
    """`chosen` are the flags that were given, or that come with `start`, the model to fine-tune."""
    minutes, ranks = chosen.get("minutes") or DEFAULT_MINUTES, _ranks(chosen)
    token_flags, tokens = choose_tokens(chosen, start.vocabulary() if start else None)
    # Several ranks must all make the same plan, before any of them starts.
    machine = _usual_machine(ranks) if ranks > 1 else _measured_machine(chosen)
    preset = plan(tokens, machine, minutes, chosen, fine_tuning=start is not None)
    flags = {"minutes": minutes, **token_flags, **preset.flags}
    kind = _TOKENS.get(flags.get("tokenizer", chosen.get("tokenizer", "")), "tokens")
    length = (chosen["train_steps"], "update") if "train_steps" in chosen else (minutes, "minute")
    log.info(
        f"The plan for {counted(*length)}: {counted(flags['n_layer'], 'layer')} of width"
        f" {flags['d_model']}, {'hashed tables, ' * bool(flags['ngram_rows'])}and a vocabulary of"
        f" about {tokens.vocab_size:,} {kind}."
    )
    log.info(
        f"The text has about {tokens.count:,} of them, and an update reads"
        f" {flags['train_batch_size'] * flags['tgt_len']:,}. `info` will list the flags."
    )
    return preset._replace(flags=flags)


def choose_tokens(
    chosen: Mapping[str, Any], vocabulary: Vocabulary | None = None
) -> tuple[dict[str, Any], Tokens]:
    """The tokenizer's flags, where they are ours to choose, and about what it will give."""
    paths, config = DataPaths.of(chosen), CorpusConfig.of(chosen)
    try:
        sample = sample_text(paths, config, _SAMPLE_CHARACTERS)
    except MissingText:
        return {}, _stored_tokens(paths, config)
    text = sample.text
    if vocabulary:
        return {}, _scaled(sample, len(vocabulary.lookup(text)), len(vocabulary))
    fixed = config.dataset not in (None, "custom") or config.vocabulary or _is_spelt_out(text)
    if fixed or (chosen_by_prepare(paths) and not config.tokenizer):
        return {}, _stored_tokens(paths, config)

    tokenizer = config.tokenizer or ("word" if config.min_count else "bpe")
    if tokenizer == "word":
        words = text.split()
        # A vocabulary grows with about the square root of its text.
        size = len(set(words)) * _scaled(sample, 10**6, 0).count ** 0.5 / 1000
        flags = {"tokenizer": "word", "min_count": 2}
        return flags, _scaled(sample, len(words), min(int(size) + 2, config.max_vocab or 2**24))
    if tokenizer != "bpe":
        symbols = text if tokenizer == "char" else text.encode()
        return {}, _scaled(sample, len(symbols), len(set(symbols)))
    rare = sum(not c.isascii() and count > 1 for c, count in collections.Counter(text).items())
    # By the usual speed and not the measured, so that the next command finds the same tokens.
    flops, minutes = _usual_machine(_ranks(chosen)).flops, chosen.get("minutes") or DEFAULT_MINUTES
    size = config.max_vocab or subword_count(sample.train_bytes, rare, flops, minutes)
    count = len(Subwords.train([text], size).encode(text))
    return {"tokenizer": "bpe", "max_vocab": size}, _scaled(sample, count, size)


class Pacer:
    """Fits a run's length to its `minutes`, by the speed that it really has.

    The length moves only while the rate does not depend on it, up to the cooldown. So the run is,
    to the bit, the one that its last length would have given, and so is a resumed one. Steps count
    from `first`; `longest` is the most that the text is worth.
    """

    def __init__(
        self,
        started: float,
        minutes: float,
        first: int,
        warm_up: int,
        cooldown: float,
        longest: float,
    ) -> None:
        self._seconds, self._first, self._longest = 60 * minutes, first, longest
        self._warm_up, self._cooldown = warm_up, cooldown
        self._deadline = started + self._seconds - _CLOSING_SECONDS
        self._marks: list[tuple[int, float]] = []
        self.due: int | None = first + 2  # The next step to look at the clock. None once settled.

    def length(self, step: int, planned: int) -> int:
        done, now = step - self._first, time.time()
        self._marks.append((done, now))
        if done < 4:
            return planned
        # Over the last two thirds or so, which leaves out what was compiled at first.
        since, then = ([m for m in self._marks if 3 * m[0] <= done] or self._marks[:1])[-1]
        # However long the start took, a third of the time is left for training.
        deadline = max(self._deadline, self._marks[0][1] + self._seconds / 3)
        fitting = done + (deadline - now) * (done - since) / max(now - then, 1e-6)
        shortest = max(done, self._warm_up) / (1 - self._cooldown) + 1e-6
        return self._first + math.ceil(max(min(fitting, self._longest), shortest))

    def move_on(self, step: int, length: int) -> None:
        done, steps = step - self._first, length - self._first
        flat = math.floor(steps * (1 - self._cooldown)) if self._cooldown else self._warm_up
        due = min(math.ceil(done * 1.3), flat)
        self.due = self._first + due if due > done else None


def _ranks(chosen: Mapping[str, Any]) -> int:
    return max(placement().size, chosen.get("ranks", 1) or runtime.count_gpus())


def _usual_machine(ranks: int) -> Machine:
    if runtime.count_gpus():
        return Machine(_USUAL_GPU_FLOPS * ranks, True, True, ranks)
    return Machine(_USUAL_CORE_FLOPS * (os.cpu_count() or 1), False, False, ranks)


def _measured_machine(chosen: Mapping[str, Any]) -> Machine:
    """Times a matrix product, in 16 bits where that pays."""
    runtime.start_tensorflow()
    runtime.pin_gpu()
    import tensorflow as tf

    device, gpu = DeviceConfig.of(chosen), runtime.has_gpu()
    size = 4096 if gpu else 768

    def flops(dtype: str) -> float:
        x = tf.ones((size, size), dtype)
        return 2 * size**3 / min(timeit.repeat(lambda: (x @ x)[0, 0].numpy(), number=1, repeat=12))

    half = device.amp_dtype or runtime.fastest_type()
    plain = flops("float32")
    mixed = plain if half == "float32" or not chosen.get("amp", True) else flops(half)
    amp = chosen.get("amp", mixed > 1.2 * plain)
    return Machine(mixed if amp and gpu else plain, amp, gpu)


def _is_spelt_out(text: str) -> bool:
    """The files of enwik8 and text8 hold single letters or numbers between spaces."""
    words = text.split()
    return len(words) > 1000 and len(set(words)) <= 256 and max(map(len, words)) <= 3


def _scaled(sample: TextSample, count: int, vocab_size: int) -> Tokens:
    whole = count * sample.train_bytes / max(len(sample.text.encode()), 1)
    return Tokens(max(1, round(whole)), vocab_size)


def _stored_tokens(paths: DataPaths, config: CorpusConfig) -> Tokens:
    corpus = Corpus.open(paths, config, read_only=True)
    words = corpus.vocabulary()
    # To be shared, other words get new ids, which hashed tables could not follow.
    keeps_ids = bool(words and (words.public_order or words.kind in ("bpe", "byte")))
    # Records without their text are taken to be many.
    return Tokens(corpus.tokens("train") or 10**9, corpus.info.vocab_size, keeps_ids)
