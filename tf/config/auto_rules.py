"""The rules of --preset=auto: from the text's size and the machine's speed to a run's flags.

Each rule builds on those before it, and on any flag that the user gave in its place. The constants
were tuned on valid splits of 50 KB to 11 MB, on CPUs. Those for a GPU are estimates.
Nothing here imports TensorFlow.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from .model_options import ContextConfig
from .presets import Preset

Flags = dict[str, Any]

# The length of a run.
VALIDATIONS = 10  # So many are spread over a run.
_START_SECONDS = 20  # Importing, compiling and the closing report leave no time for training.
_MAX_EPOCHS = 40  # A text has no more to teach after these, whatever the regularization.
_MAX_FINE_TUNING_EPOCHS = 8  # After these, a model has forgotten much of what it knew.

# The size of the model. A pair is layers and width, with about 1.5 times the weights of the last.
_SHAPES = (
    *((1, 64), (2, 64), (2, 96), (2, 128), (3, 128), (3, 160), (3, 192), (4, 192), (4, 256)),
    *((6, 256), (6, 320), (6, 384), (8, 384), (8, 512), (12, 512), (12, 640), (12, 768)),
    (16, 1024),
)
_MIN_TRAINING_TOKENS_PER_WEIGHT = 14  # If time allows fewer, a smaller model ends up better.
_MAX_WEIGHTS_PER_TEXT_TOKEN = 12  # More would only learn the text by heart.

# The vocabulary.
_MIN_BYTES_PER_SUBWORD = 45  # With less text, the embeddings learn it by heart in a few epochs.
_SCARCE_TOKENS_PER_ID = 25  # A text with fewer is scarce, as a short text in Chinese is.
_MAX_UNTIED_VOCABULARY = 2**14  # A second matrix for a larger vocabulary costs too much time.

# What auto adds to the paper's model.
_MAX_WEIGHTS_PER_NGRAM_ORDER = 2**23  # The bigrams and trigrams then take 64 MB.
_MATCH_WINDOW = 2048  # A token's cost grows in proportion to this.
_MATCH_MODEL_FLOPS = 250 * _MATCH_WINDOW  # It takes a CPU as long as this many, for each token.


@dataclasses.dataclass(frozen=True)
class Machine:
    """What the plan needs to know of the devices that will train."""

    flops: float  # Of large matrix products, on all ranks together. On a CPU, in float32.
    amp: bool
    gpu: bool
    ranks: int = 1

    def tokens_per_second(self, shape: Mapping[str, Any], vocab_size: int) -> float:
        """Estimates the speed of training. The run measures the true one to set its length."""
        keys = shape["tgt_len"] + shape["mem_len"]
        attention = shape["n_layer"] * 3 * shape["n_head"] * shape["d_head"] * keys
        # An adaptive softmax computes only part of a large vocabulary.
        softmax = min(vocab_size, 8192 + vocab_size // 16) * shape["d_embed"]
        flops_per_token = 6 * (_layer_weights(shape) + attention + softmax)

        # These two times are relative to that of the products at full speed. On a CPU, 16 bits gain
        # far less in training than in a square product. A narrow model has much other work.
        in_products = 0.7 if self.amp and not self.gpu else 1
        between_products = (2000 if self.gpu else 160) / shape["d_model"]
        cost = flops_per_token * (in_products + between_products) + _MATCH_MODEL_FLOPS
        return float(self.flops / cost)


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The training text once it is tokenized."""

    count: int
    vocab_size: int
    allows_ngrams: bool = True


def subword_count(text_bytes: int, non_ascii_characters: int, flops: float, minutes: float) -> int:
    """Returns the size of the vocabulary. A subword pays if training meets it often enough."""
    bytes_read_in_time = 3 * math.sqrt(flops * 60 * minutes / 3)  # By a model of a fitting size.
    count = min(1.4 * math.sqrt(text_bytes), 0.45 * math.sqrt(bytes_read_in_time))
    count += 2 * non_ascii_characters  # It takes up to two merges to spell each of these.
    count = min(count, text_bytes / _MIN_BYTES_PER_SUBWORD)
    return int(_clamp(_round_to(count, 64), 512, 32_768))


def warmup_steps(steps: int) -> int:
    """Returns 4% of the steps, within 20 to 1,000, but never more than a quarter of them."""
    return min(max(steps // 25, 20), steps // 4, 1000)


def plan(
    tokens: Tokens,
    machine: Machine,
    minutes: float,
    chosen: Mapping[str, Any],
    *,
    fine_tuning: bool,
) -> Preset:
    """Returns the flags of a run.

    `chosen` are the flags that were given, or that come with the model to fine-tune.
    """
    seconds = max(60 * minutes - _START_SECONDS, 20 * minutes)
    planner = _Planner(tokens, machine, seconds, chosen, fine_tuning)
    planner.choose_size()
    planner.choose_length()
    planner.choose_optimizer()
    planner.choose_dropout()
    planner.choose_ngram_embeddings()
    planner.choose("match_window", _MATCH_WINDOW)
    evaluation = planner.choose_validation()
    return Preset(planner.flags, evaluation)


@dataclasses.dataclass
class _Planner:
    """Collects a run's `flags`. Each method may read those that the methods above it have set."""

    tokens: Tokens
    machine: Machine
    seconds: float  # For training alone.
    chosen: Mapping[str, Any]
    fine_tuning: bool
    flags: Flags = dataclasses.field(default_factory=dict)

    def choose(self, name: str, value: Any) -> Any:
        """Sets a flag to `value`, unless the user has chosen another. Returns its value."""
        self.flags[name] = self.chosen.get(name, value)
        return self.flags[name]

    def choose_size(self) -> None:
        """Takes the largest model that both the time and the text can support."""
        shapes = [self._shape(n_layer, d_model) for n_layer, d_model in _SHAPES]
        supported = [shape for shape in shapes if self._supports(shape)]
        self.flags.update(supported[-1] if supported else shapes[0])
        self.choose("init_std", round(0.7 / math.sqrt(self.flags["d_model"]), 4))
        self.choose("amp", self.machine.amp or "amp_dtype" in self.chosen)

    def choose_length(self) -> None:
        """Sets the batch, and a first estimate of the steps, which training/pacing.py corrects."""
        self.choose("max_passes", _MAX_FINE_TUNING_EPOCHS if self.fine_tuning else _MAX_EPOCHS)
        self.choose("train_batch_size", self._batch_size())
        steps = round(self._tokens_to_read / self._tokens_per_step)
        self.choose("train_steps", max(steps, 2 * VALIDATIONS))
        self.choose("rotate", True)
        if "train_steps" in self.chosen:
            self.flags["max_passes"] = None  # The user's length is not the clock's to change.

    def choose_optimizer(self) -> None:
        self.choose("warmup_steps", warmup_steps(self.flags["train_steps"]))
        self.choose("cooldown", 0.6)
        self.choose("min_lr_ratio", 0.0)
        if self.choose("optimizer", "adam") != "adam":
            return  # The values below would not suit another optimizer.
        learning_rate = self.choose("learning_rate", self._learning_rate())
        self.choose("weight_decay", _decay(learning_rate, self._weight_lifetime()))
        self.choose("decay_vectors", False)
        self.choose("table_lr_ratio", 3.0)  # A row of the embeddings gets few gradients.

    def choose_dropout(self) -> None:
        """A text is learnt by heart sooner if it is read more often, or by more weights."""
        weights_per_token = _layer_weights(self.flags) / self.tokens.count
        exposure = self._epochs * math.sqrt(weights_per_token)
        self.choose("dropout", round(_clamp(0.05 * math.log2(exposure / 4), 0.0, 0.3), 2))

    def choose_ngram_embeddings(self) -> None:
        tokens_seen = min(self.tokens.count, self._tokens_to_read)
        rows = min(tokens_seen / 8, _MAX_WEIGHTS_PER_NGRAM_ORDER / self.flags["d_model"])
        rows = max(1024, _round_to(rows, 1024)) if self.tokens.allows_ngrams else 0
        if not self.choose("ngram_rows", rows):
            return
        is_large = self.tokens.vocab_size > _MAX_UNTIED_VOCABULARY
        self.choose("tie_weight", self._is_scarce or is_large)

        # From the second epoch on, the rows know the training text better than any new text. The
        # network would learn to trust them too much, and the match model too little.
        lr_ratio = _two_digits(_clamp(40 / math.sqrt(self._epochs), 20, 40))
        self.choose("ngram_lr_ratio", 10.0 if self.fine_tuning else lr_ratio)
        self.choose("ngram_dropout", round(_clamp(0.27 * math.log2(self._epochs), 0.0, 0.7), 2))

        # A row must forget a place in the text before the next epoch comes back to that place.
        lifetime = 0.6 * self._steps_per_epoch
        decay = _decay(self.flags.get("learning_rate", 0.01), lifetime)
        self.choose("ngram_decay", 0.0 if self.fine_tuning else decay)

    def choose_validation(self) -> ContextConfig:
        """Sets the intervals of logging and validation, and returns the context of evaluation."""
        steps = self.flags["train_steps"]
        self.choose("log_interval", math.ceil(steps / (2 * VALIDATIONS)))

        # In evaluation, every token sees as far back as the last token of a segment in training.
        reach = self.flags["tgt_len"] + self.flags["mem_len"]
        tgt_len = self.chosen.get("eval_tgt_len") or min(reach, 64)
        context = ContextConfig(tgt_len, mem_len=reach, same_length=True, clamp_len=reach)

        interval = self.choose("eval_interval", math.ceil(steps / VALIDATIONS))
        if interval:
            batch_size = self.choose("eval_batch_size", _clamp(self.tokens.count // 100_000, 1, 16))
            # A validation reads a tenth of the tokens that training has read since the last one.
            tokens = max(interval * self._tokens_per_step // 10, 20_000)
            self.choose("max_eval_batch", math.ceil(tokens / (batch_size * tgt_len)))
            self.choose("use_best", True)
        return context

    # The size of the model.

    def _shape(self, n_layer: int, d_model: int) -> Flags:
        """Returns the flags of a model of about this size, with the user's choices in them."""
        chosen = self.chosen
        d_model = chosen.get("d_model", d_model)
        usual_d_head = chosen.get("d_head", 32 if d_model < 256 else 64)
        n_head = chosen.get("n_head", max(1, d_model // usual_d_head))
        longest_segment = max(self.tokens.count // 8, 1)
        tgt_len = chosen.get("tgt_len", min(_segment_length(d_model), longest_segment))
        shape = {
            "n_layer": n_layer,
            "d_model": d_model,
            "d_embed": d_model,
            "n_head": n_head,
            "d_head": max(1, d_model // n_head),
            "d_inner": 4 * d_model,
            "untie_r": True,
            "tgt_len": tgt_len,
            "mem_len": tgt_len,
        }
        return {name: chosen.get(name, value) for name, value in shape.items()}

    def _supports(self, shape: Flags) -> bool:
        by_time = self._tokens_in_time(shape) / _MIN_TRAINING_TOKENS_PER_WEIGHT
        by_text = self.tokens.count * _MAX_WEIGHTS_PER_TEXT_TOKEN
        return _layer_weights(shape) <= min(by_time, by_text)

    def _tokens_in_time(self, shape: Flags) -> float:
        return self.machine.tokens_per_second(shape, self.tokens.vocab_size) * self.seconds

    # The length of the run.

    def _batch_size(self) -> int:
        """Small batches learn the most from each token, until the device idles between them."""
        ranks = self.machine.ranks
        if self.machine.gpu:
            fewest_tokens: float = 4096 * ranks
        else:  # Larger batches are faster on a CPU too, but a run needs about 1,300 steps.
            fewest_tokens = _clamp(self._tokens_to_read / 1300, 512, 2048)
        tokens = max(0.4 * math.sqrt(self._tokens_to_read), fewest_tokens)
        tokens = min(tokens, self.tokens.count / 16, 16_384 * ranks)

        # Each micro-batch of each rank gets the same number of sequences, a power of two.
        micro_batches = ranks * self.chosen.get("batch_chunk", 1)
        exponent = round(math.log2(tokens / self.flags["tgt_len"] / micro_batches))
        return int(micro_batches * 2 ** max(0, exponent))

    @property
    def _tokens_to_read(self) -> float:
        """The tokens that the time and the limit on epochs allow."""
        max_epochs = self.flags["max_passes"] or math.inf
        return float(min(self._tokens_in_time(self.flags), max_epochs * self.tokens.count))

    @property
    def _tokens_per_step(self) -> int:
        return int(self.flags["train_batch_size"] * self.flags["tgt_len"])

    @property
    def _steps_per_epoch(self) -> float:
        return self.tokens.count / self._tokens_per_step

    @property
    def _epochs(self) -> float:
        return float(self.flags["train_steps"] / self._steps_per_epoch)

    # The optimizer.

    def _learning_rate(self) -> float:
        """Returns 0.003 at width 128 and 1,024 tokens per step, scaled to this run."""
        for_width = (128 / self.flags["d_model"]) ** 0.75
        for_batch = min(self._tokens_per_step / 1024, 4) ** 0.25
        learning_rate = 3e-3 * for_width * for_batch
        return _two_digits(learning_rate / 3 if self.fine_tuning else learning_rate)

    def _weight_lifetime(self) -> float:
        """Returns the steps over which a weight should forget: two epochs, but never very few."""
        steps = min(2 * self._steps_per_epoch, self.flags["train_steps"] / 2)
        steps = max(steps, 350 if self._is_scarce else 1000)
        return float(4 * steps if self.fine_tuning else steps)

    @property
    def _is_scarce(self) -> bool:
        """Whether each token is met so rarely that a new model soon learns the text by heart."""
        tokens_per_id = self.tokens.count / self.tokens.vocab_size
        return tokens_per_id < _SCARCE_TOKENS_PER_ID and not self.fine_tuning


def _segment_length(d_model: int) -> int:
    """A narrow model makes no use of a long context, and learns more from many short sequences."""
    if d_model < 96:
        return 16
    if d_model < 128:
        return 32
    return 64 if d_model < 384 else 128


def _layer_weights(shape: Mapping[str, Any]) -> int:
    """Counts the weights of the layers' matrices: five of attention and two of feed-forward."""
    columns = 5 * shape["n_head"] * shape["d_head"] + 2 * shape["d_inner"]
    return int(shape["n_layer"] * shape["d_model"] * columns)


def _decay(learning_rate: float, lifetime: float) -> float:
    """Returns the weight decay that shrinks a weight by a factor of e in `lifetime` steps."""
    return _two_digits(1 / (max(learning_rate, 1e-4) * lifetime))


def _clamp(number: float, lowest: float, highest: float) -> float:
    return min(max(number, lowest), highest)


def _round_to(number: float, unit: int) -> int:
    return round(number / unit) * unit


def _two_digits(number: float) -> float:
    return float(f"{number:.2g}")
