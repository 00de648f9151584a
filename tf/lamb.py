"""The optimizers: Adam, and LAMB (You et al. 2019, arXiv 1904.00962) as NVIDIA's release has it.

One step of LAMB, for each weight w with the gradient g (the paper's algorithm 2):

    g = g · clip / max(‖all gradients‖, clip)
    m = β₁ m + (1 - β₁) g
    v = β₂ v + (1 - β₂) g²
    update = m / (√v + ε) + weight_decay · w
    w = w - learning_rate · min(‖w‖, 10) / ‖update‖ · update

Adam corrects m and v for their start at zero, and has no trust ratio ‖w‖ / ‖update‖.

To add an optimizer, subclass `Algorithm`, and name it in `ALGORITHMS` below and among the choices
of --optimizer in config/training_options.py. Checkpoints, resuming and ranks need no change.
Two other places know about optimizers:

- --preset=auto chooses the learning rate, the weight decay, --decay_vectors and --table_lr_ratio
  only for Adam. Give those flags, or add a rule to `choose_optimizer` in config/auto_rules.py.
- The estimates of memory in training/resource_check.py count two moments.
"""

import abc
import functools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from .config.training_options import OptimizerConfig
from .nn.weights import Weights

BETA_1 = 0.9
BETA_2 = 0.999
MAX_WEIGHT_NORM = 10.0


class Algorithm(abc.ABC):
    """The maths of an optimizer, for one tensor of weights. `Optimizer` applies it to a model."""

    # One name for each moment that it keeps. A checkpoint stores a moment as WEIGHT/SLOT_NAME, so
    # no two algorithms may share a name.
    slot_names: tuple[str, ...]
    default_weight_decay = 0.0
    uses_trust_ratio = False

    @abc.abstractmethod
    def update_moments(self, gradient: tf.Tensor, moments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the moments after this gradient. They start as zeros."""

    @abc.abstractmethod
    def direction(self, moments: Sequence[tf.Tensor], step: tf.Tensor) -> tf.Tensor:
        """Returns the update without its weight decay. `step` counts from 1.

        The `moments` already include this step's gradient, which is no longer available. If the
        update needs anything else of the gradient, let `update_moments` keep that in a slot.
        The update must be finite for moments of zero, because a skipped step multiplies it by 0.
        """


class Adam(Algorithm):
    """Adam (Kingma and Ba 2015), with decoupled weight decay."""

    slot_names = ("Adam", "Adam_1")

    def update_moments(self, gradient: tf.Tensor, moments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        m, v = moments
        m = BETA_1 * m + (1 - BETA_1) * gradient
        v = BETA_2 * v + (1 - BETA_2) * tf.square(gradient)
        return [m, v]

    def direction(self, moments: Sequence[tf.Tensor], step: tf.Tensor) -> tf.Tensor:
        m, v = moments
        m_corrected = m * (1 / (1 - BETA_1**step))
        v_corrected = v * (1 / (1 - BETA_2**step))
        return m_corrected / (tf.sqrt(v_corrected) + 1e-8)


class Lamb(Adam):
    """LAMB has Adam's moments. Unlike the paper, NVIDIA's release does not correct their bias."""

    slot_names = ("LAMB", "LAMB_1")
    default_weight_decay = 0.01
    uses_trust_ratio = True

    def direction(self, moments: Sequence[tf.Tensor], step: tf.Tensor) -> tf.Tensor:
        m, v = moments
        return m / (tf.sqrt(v) + 1e-6)


ALGORITHMS: dict[str, Algorithm] = {"lamb": Lamb(), "adam": Adam()}  # The values of --optimizer.


def trust_ratio(weight_norm: tf.Tensor, update_norm: tf.Tensor) -> tf.Tensor:
    """Returns LAMB's factor, which makes a weight move in proportion to its own size."""
    ratio = tf.minimum(weight_norm, MAX_WEIGHT_NORM) / update_norm
    return tf.where((weight_norm > 0) & (update_norm > 0), ratio, 1.0)


class Optimizer:
    """Applies the algorithm that `config` names to a model's weights, fused by XLA.

    Training adds each micro-batch's gradients to `gradients`, and then calls `apply`. Under --amp,
    `compute_weights` is the 16-bit copy of the weights, which each step refreshes. The n-gram
    embeddings are left out: training/ngram_optimizer.py moves those.
    """

    def __init__(
        self, weights: Weights, config: OptimizerConfig, compute_weights: Weights | None = None
    ) -> None:
        self.config = config
        self.algorithm = ALGORITHMS[config.optimizer]
        self.weights = weights.without_ngrams()
        self._compute_weights = (compute_weights or weights).without_ngrams()
        self.gradients = self.weights.zeros_like()
        self.moments = {name: self.weights.zeros_like() for name in self.algorithm.slot_names}
        self.steps = tf.Variable(0.0)  # The number of gradients that the moments have seen.

        # A step is three programs, because XLA copies whatever one program both reads and
        # overwrites.
        fuse = functools.partial(tf.function, jit_compile=config.jit_optimizer, autograph=False)
        self._fused_prepare_step = fuse(self._prepare_step)
        self._fused_move_weights = fuse(self._move_weights)
        self._fused_clear_gradients = fuse(self._clear_gradients)

    def apply(self, learning_rate: tf.Tensor, gradient_scale: tf.Tensor) -> tf.Tensor:
        """Takes one step with `gradient_scale` times the gradients, and then clears them.

        Returns the scaled gradients' norm before clipping. If that is not finite, the step is
        skipped: neither the moments nor the weights change.
        """
        norm, step_sizes = self._fused_prepare_step(learning_rate, gradient_scale)
        self._fused_move_weights(step_sizes)
        self._fused_clear_gradients()
        return norm

    def _prepare_step(
        self, learning_rate: tf.Tensor, gradient_scale: tf.Tensor
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Updates the moments. Returns the gradients' norm, and each weight's step size."""
        norm = _norm(self.gradients.flat()) * gradient_scale
        is_finite = tf.math.is_finite(norm)
        clipping_scale = self.config.clip / tf.maximum(norm, self.config.clip)
        self._update_moments(gradient_scale * clipping_scale, is_finite)

        learning_rate = tf.where(is_finite, learning_rate, 0.0)
        return norm, {name: self._step_size(name, learning_rate) for name in self.weights.variables}

    def _update_moments(self, gradient_scale: tf.Tensor, is_finite: tf.Tensor) -> None:
        self.steps.assign_add(tf.cast(is_finite, tf.float32))
        all_moments = [moment.flat() for moment in self.moments.values()]
        for gradient, *moments in zip(self.gradients.flat(), *all_moments, strict=True):
            new_values = self.algorithm.update_moments(gradient * gradient_scale, moments)
            for moment, new_value in zip(moments, new_values, strict=True):
                moment.assign(tf.where(is_finite, new_value, moment))

    def _updates(self, name: str) -> Iterator[tf.Tensor]:
        """Yields the update of each shard of the weight `name`: its direction and its decay."""
        step = tf.maximum(self.steps, 1.0)
        weight_decay = self._weight_decay(name)
        all_moments = [moment.variables[name] for moment in self.moments.values()]
        for weight, *moments in zip(self.weights.variables[name], *all_moments, strict=True):
            yield self.algorithm.direction(moments, step) + weight_decay * weight

    def _weight_decay(self, name: str) -> float:
        if self.weights.variable_specs[name].role == "vector" and not self.config.decay_vectors:
            return 0.0
        if self.config.weight_decay is None:
            return self.algorithm.default_weight_decay
        return self.config.weight_decay

    def _step_size(self, name: str, learning_rate: tf.Tensor) -> tf.Tensor:
        """Returns how far the weight `name` moves along its update."""
        step_size = learning_rate
        if self.weights.variable_specs[name].role == "embedding":
            step_size *= self.config.table_lr_ratio
        if self.algorithm.uses_trust_ratio:
            step_size *= self._trust_ratio(name)
        return step_size

    def _trust_ratio(self, name: str) -> tf.Tensor:
        """Returns the trust ratio of the weight `name`. A stacked weight has one for each layer."""
        # The gradient is no longer needed, so its buffer now holds the update, for the norm here
        # and for `_move_weights`. That saves the memory of one more copy of the model.
        buffers = self.gradients.variables[name]
        for buffer, update in zip(buffers, self._updates(name), strict=True):
            buffer.assign(update)
        per_layer = self.weights.is_stacked(name)
        return trust_ratio(
            _norm(self.weights.variables[name], per_layer), _norm(buffers, per_layer)
        )

    def _move_weights(self, step_sizes: dict[str, tf.Tensor]) -> None:
        for name, shards in self.weights.variables.items():
            if self.algorithm.uses_trust_ratio:
                # `_trust_ratio` has left the updates in the gradients' buffers.
                updates = iter(self.gradients.variables[name])
            else:
                updates = self._updates(name)
            for weight, update in zip(shards, updates, strict=True):
                weight.assign_sub(step_sizes[name] * update)
        self._compute_weights.copy_from(self.weights)

    def _clear_gradients(self) -> None:
        for gradient in self.gradients.flat():
            # XLA computes this in place, whereas new zeros would get new memory.
            gradient.assign(tf.where(tf.math.is_finite(gradient), gradient * 0, 0.0))


def _norm(tensors: Sequence[tf.Variable], per_layer: bool = False) -> tf.Tensor:
    """Returns the L2 norm of all `tensors` together, or with `per_layer` of each stacked layer."""
    axes = list(range(1, tensors[0].shape.rank)) if per_layer else None
    squares = [tf.reduce_sum(tf.square(tensor), axes, keepdims=per_layer) for tensor in tensors]
    return tf.sqrt(sum(squares))
