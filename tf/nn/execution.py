"""How a device runs the model: what XLA compiles, and in which precision."""

import dataclasses
import os

from ..config.model_options import DeviceConfig, ModelConfig
from ..system.console import log
from ..system.gpus import version_numbers
from ..system.host import usable_cores
from ..system.startup import check_device, fastest_type, has_gpu

# Up to these sizes, a model trains faster with CPU workers than layer by layer.
_SMALL_D_MODEL = 256
_SMALL_N_LAYER = 6
_SMALL_VOCABULARY = 2**14
_FEWEST_TOKENS_PER_WORKER = 128


@dataclasses.dataclass(frozen=True)
class Execution:
    """The way in which a model runs. The default suits a large model on a CPU.

    There, oneDNN computes the matrix products, and XLA only the work between them.
    """

    xla: bool = False  # The GPU's path: XLA compiles whole layers and blocks of the softmax.
    dtype: str = "float32"  # Of the matrix products and the activations.
    xla_inference: bool = False  # XLA compiles whole layers in inference, even without `xla`.
    inference_only: bool = False  # The weights never change, so they are kept in `dtype` alone.
    cpu_workers: int = 0  # See `CpuWorkersAccumulator`. With 0, training goes layer by layer.

    @property
    def banded_decoding(self) -> bool:
        """Whether XLA decodes on a CPU, where `BandedLayer` is faster."""
        return self.xla_inference and not self.xla

    def for_decoding(self) -> "Execution":
        """Returns the fastest way to read single tokens.

        A CPU multiplies one row by a matrix faster in float32 than in 16 bits, even if it has
        instructions for those. A model that is still being trained is not worth copying for that.
        """
        if self.dtype == "float32" or self.xla or has_gpu() or not self.inference_only:
            return self
        return dataclasses.replace(self, dtype="float32", xla_inference=_xla_is_fast_on_a_cpu())

    def describe_training(self) -> str:
        text = f"{self.dtype}, {'xla' if self.xla or self.cpu_workers else 'graph'} execution"
        return f"{text}, {self.cpu_workers} CPU workers" if self.cpu_workers > 1 else text

    def describe_inference(self) -> str:
        return f"{self.dtype}, {'xla' if self.xla_inference else 'graph'} execution"


def choose_execution(config: DeviceConfig, *, inference_only: bool = False) -> Execution:
    """Checks that the device works, and returns the fastest way for it that `config` allows."""
    check_device(tf32=config.tf32)
    dtype = _choose_dtype(config)
    if config.execution != "auto":
        xla = config.execution == "xla"
        return Execution(xla, dtype, xla_inference=xla, inference_only=inference_only)
    xla_inference = has_gpu() or (_xla_is_fast_on_a_cpu() and dtype != "float16")
    return Execution(has_gpu(), dtype, xla_inference, inference_only)


def choose_cpu_workers(
    config: DeviceConfig, model: ModelConfig, batch_size: int, tgt_len: int
) -> int:
    """Returns one worker for each core if the model is small, and otherwise 0."""
    is_small = (
        model.d_model <= _SMALL_D_MODEL
        and model.n_layer <= _SMALL_N_LAYER
        and model.vocab_size <= _SMALL_VOCABULARY
    )
    if not is_small or has_gpu() or config.execution != "auto" or not _xla_is_fast_on_a_cpu():
        return 0
    most = min(_tensorflow_threads(), batch_size * tgt_len // _FEWEST_TOKENS_PER_WORKER)
    return max((count for count in range(1, most + 1) if batch_size % count == 0), default=0)


def _choose_dtype(config: DeviceConfig) -> str:
    if not config.amp:
        return "float32"
    if config.amp_dtype:
        return config.amp_dtype
    dtype = fastest_type()
    if not has_gpu():
        log.debug(
            f"--amp uses {dtype}, the fastest type on this processor; --amp_dtype overrides it"
        )
    return dtype


def _tensorflow_threads() -> int:
    import tensorflow as tf

    configured = tf.config.threading.get_intra_op_parallelism_threads()
    return configured or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or usable_cores()


def _xla_is_fast_on_a_cpu() -> bool:
    """Since TensorFlow 2.22, XLA multiplies as fast as oneDNN, except in large gradients."""
    import tensorflow as tf

    return version_numbers(tf.__version__) >= (2, 22)
