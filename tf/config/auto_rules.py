"""The rules of --preset=auto: from the text's size and the machine's speed to a run's flags.

Each rule builds on those before it, and on any flag that the user gave in its place.
Nothing here imports TensorFlow.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from .model_options import ContextConfig
from .presets import Preset

VALIDATIONS = 10
_TOKENS_A_WEIGHT = 14  # The least that a weight should see. With fewer, a smaller model is better.
_WEIGHTS_A_TOKEN = 12  # The most that a token of text can support, however long it is trained on.
_BYTES_A_SUBWORD = 45  # With less text, the embeddings learn it by heart in a few passes.
_SCARCE = 25  # Tokens of text for each of the vocabulary, as in a short text in Chinese.
_MAX_PASSES, _MAX_FINE_TUNING_PASSES = 40, 8
_MAX_IN_A_TABLE = 2**23  # Numbers. The two tables are then 64 MB.
_START_SECONDS = 20  # Importing, compiling, and the closing report.
# Layers and width, each about 1.5 times the one before in weights.
_SHAPES = [(2, 64), (2, 96), (2, 128), (3, 128), (3, 160), (3, 192), (4, 192), (4, 256), (6, 256)]
_SHAPES += [(6, 320), (6, 384), (8, 384), (8, 512), (12, 512), (12, 640), (12, 768), (16, 1024)]


@dataclasses.dataclass(frozen=True)
class Machine:
    """`flops` is the rate of large matrix products on all ranks; on a CPU, in float32."""

    flops: float
    amp: bool
    gpu: bool
    ranks: int = 1

    def tokens_a_second(self, flags: Mapping[str, Any], vocab_size: int) -> float:
        """A rough figure. The run measures the true one, and sets its length by that."""
        heads, keys = flags["n_head"] * flags["d_head"], flags["tgt_len"] + flags["mem_len"]
        attention = flags["n_layer"] * 3 * heads * keys
        softmax = min(vocab_size, 8192 + vocab_size // 16) * flags["d_embed"]
        # A narrow model spends much of its time between the products.
        between = (2000 if self.gpu else 160) / flags["d_model"]
        # On a CPU, 16 bits give training's products far less than they give a square one.
        rate = self.flops / (between + (0.7 if self.amp and not self.gpu else 1))
        return float(rate / (6 * (_layer_weights(flags) + attention + softmax)))


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The training text once it is tokenized."""

    count: int
    vocab_size: int
    allow_tables: bool = True


def subword_count(text_bytes: int, rare_characters: int, flops: float, minutes: float) -> int:
    """A subword is worth having if training meets it often. A large alphabet needs its own."""
    in_time = 3 * math.sqrt(flops * 60 * minutes / 3)  # Bytes that the fitting model would read.
    wanted = min(1.4 * math.sqrt(text_bytes), 0.45 * math.sqrt(in_time)) + 2 * rare_characters
    wanted = min(wanted, text_bytes / _BYTES_A_SUBWORD)
    return min(32_768, max(512, _round_to(wanted, 64)))


def plan(
    tokens: Tokens,
    machine: Machine,
    minutes: float,
    chosen: Mapping[str, Any],
    *,
    fine_tuning: bool,
) -> Preset:
    """`chosen` are the flags that were given, or that come with the model to fine-tune."""
    seconds = max(60 * minutes - _START_SECONDS, 20 * minutes)
    flags = _largest_model_that_pays(tokens, machine, seconds, chosen)

    def decide(name: str, value: Any) -> Any:
        return flags.setdefault(name, chosen.get(name, value))

    most = decide("max_passes", _MAX_FINE_TUNING_PASSES if fine_tuning else _MAX_PASSES)
    read = min(machine.tokens_a_second(flags, tokens.vocab_size) * seconds, most * tokens.count)
    batch = decide("train_batch_size", _batch_size(read, tokens, machine, flags, chosen))
    update_tokens = batch * flags["tgt_len"]
    steps = decide("train_steps", max(2 * VALIDATIONS, round(read / update_tokens)))
    passes = steps * update_tokens / tokens.count
    if "train_steps" in chosen:
        flags["max_passes"] = None  # The length is not the clock's to set.

    is_scarce = tokens.count < _SCARCE * tokens.vocab_size and not fine_tuning
    decide("amp", machine.amp or "amp_dtype" in chosen)
    decide("init_std", round(0.7 / math.sqrt(flags["d_model"]), 4))
    decide("rotate", True)
    if decide("optimizer", "adam") == "adam":
        rate = 3e-3 * (128 / flags["d_model"]) ** 0.75 * min(update_tokens / 1024, 4) ** 0.25
        rate = decide("learning_rate", _two_digits(rate / (3 if fine_tuning else 1)))
        # The updates over which a weight forgets: two passes, but never very few.
        forgetting = max(min(2 * steps / passes, steps / 2), 350 if is_scarce else 1000)
        forgetting *= 4 if fine_tuning else 1
        decide("weight_decay", _two_digits(1 / (max(rate, 1e-4) * forgetting)))
        decide("decay_vectors", False)
        decide("table_lr_ratio", 3.0)
    decide("warmup_steps", warmup_steps(steps))
    decide("cooldown", 0.6)
    decide("min_lr_ratio", 0.0)

    # A text is learnt by heart the sooner, the more often it is read and the more weights read it.
    exposure = passes * math.sqrt(_layer_weights(flags) / tokens.count)
    decide("dropout", round(min(max(0.0, 0.05 * math.log2(exposure / 4)), 0.3), 2))

    # Tables of pairs. A row must have forgotten a place of the text before it is met there again.
    rows = min(min(tokens.count, read) / 8, _MAX_IN_A_TABLE / flags["d_model"])
    if decide("ngram_rows", max(1024, _round_to(rows, 1024)) if tokens.allow_tables else 0):
        decide("tie_weight", is_scarce or tokens.vocab_size > 2**14)
        decide("ngram_lr_ratio", 10.0 if fine_tuning else 40.0)
        decide("ngram_dropout", round(min(max(0.0, 0.17 * math.log2(passes)), 0.7), 2))
        forgetting = max(flags.get("learning_rate", 0.01), 1e-4) * 0.6 * steps / passes
        decide("ngram_decay", 0.0 if fine_tuning else _two_digits(1 / forgetting))

    decide("match_window", 2048)
    reach = flags["tgt_len"] + flags["mem_len"]
    evaluation = ContextConfig(
        chosen.get("eval_tgt_len") or min(flags["tgt_len"], 64), reach, True, reach
    )
    if interval := decide("eval_interval", math.ceil(steps / VALIDATIONS)):
        streams = decide("eval_batch_size", min(max(tokens.count // 100_000, 1), 16))
        # A validation reads a tenth of the tokens that training has read since the last one.
        wanted = max(interval * update_tokens // 10, 20_000)
        decide("max_eval_batch", math.ceil(wanted / (streams * evaluation.tgt_len)))
        decide("use_best", True)
    decide("log_interval", math.ceil(steps / (2 * VALIDATIONS)))
    return Preset(flags, evaluation)


def warmup_steps(steps: int) -> int:
    return min(max(steps // 25, 20), steps // 4, 1000)


def _largest_model_that_pays(
    tokens: Tokens, machine: Machine, seconds: float, chosen: Mapping[str, Any]
) -> dict[str, Any]:
    def pays(flags: Mapping[str, Any]) -> bool:
        weights, read = _layer_weights(flags), machine.tokens_a_second(flags, tokens.vocab_size)
        return weights <= min(read * seconds / _TOKENS_A_WEIGHT, tokens.count * _WEIGHTS_A_TOKEN)

    smallest, *others = (_model(layers, width, tokens, chosen) for layers, width in _SHAPES)
    return [smallest, *filter(pays, others)][-1]


def _model(layers: int, width: int, tokens: Tokens, chosen: Mapping[str, Any]) -> dict[str, Any]:
    width = chosen.get("d_model", width)
    heads = chosen.get("n_head", max(1, width // chosen.get("d_head", 32 if width < 256 else 64)))
    # A narrow model makes no use of a long context, and learns more from many short streams.
    length = 32 if width < 128 else 64 if width < 384 else 128
    length = chosen.get("tgt_len", min(length, max(tokens.count // 8, 1)))
    flags = {
        "n_layer": layers,
        "d_model": width,
        "d_embed": width,
        "n_head": heads,
        "d_head": max(1, width // heads),
        "d_inner": 4 * width,
        "untie_r": True,
        "tgt_len": length,
        "mem_len": length,
    }
    return {name: chosen.get(name, value) for name, value in flags.items()}


def _layer_weights(flags: Mapping[str, Any]) -> int:
    across = 5 * flags["n_head"] * flags["d_head"] + 2 * flags["d_inner"]
    return int(flags["n_layer"] * flags["d_model"] * across)


def _batch_size(
    read: float,
    tokens: Tokens,
    machine: Machine,
    flags: Mapping[str, Any],
    chosen: Mapping[str, Any],
) -> int:
    """Small batches learn most from a token, until the device idles between them."""
    least = 4096 * machine.ranks if machine.gpu else min(max(read / 1500, 512), 2048)
    wanted = max(0.4 * math.sqrt(read), least)
    wanted = min(wanted, tokens.count / 16, 16_384 * machine.ranks)
    unit = machine.ranks * chosen.get("batch_chunk", 1)
    return int(unit * 2 ** max(0, round(math.log2(wanted / flags["tgt_len"] / unit))))


def _round_to(number: float, unit: int) -> int:
    return round(number / unit) * unit


def _two_digits(number: float) -> float:
    return float(f"{number:.2g}")
