"""How a device runs the model: what is compiled, and in which precision."""

import dataclasses
import os

from ..config.model_options import DeviceConfig, ModelConfig
from ..system import gpus
from ..system.console import log
from ..system.host import cores_per_process
from ..system.startup import check_device, fastest_type, has_gpu

_LEAST_TOKENS_A_SHARE = 128


@dataclasses.dataclass(frozen=True)
class Execution:
    """Whether whole layers are compiled, in training and in inference, and their precision.

    A `frozen` model will never be trained, so it keeps its weights in `dtype` alone.
    """

    xla: bool = False
    dtype: str = "float32"
    xla_inference: bool = False
    frozen: bool = False
    shares: int = 0  # Of the streams, in training: each is one program. 0 is layer by layer.

    @property
    def banded_decoding(self) -> bool:
        """XLA on a CPU multiplies a vector by a matrix sooner as a batch of smaller products."""
        return self.xla_inference and not self.xla

    def describe(self, *, inference: bool = False) -> str:
        compiled = self.xla_inference if inference else self.xla
        shares = f", in {self.shares} shares" * (self.shares > 1 and not inference)
        return f"{self.dtype}, {'xla' if compiled or self.shares else 'graph'} execution{shares}"


def choose_execution(config: DeviceConfig, *, frozen: bool = False) -> Execution:
    """The one place that decides which path a device gets. `frozen` is for inference alone."""
    check_device(tf32=config.tf32)
    xla = has_gpu() if config.execution == "auto" else config.execution == "xla"
    dtype = (config.amp_dtype or fastest_type()) if config.amp else "float32"
    if config.amp and not config.amp_dtype and not has_gpu():
        log.info(
            f"--amp uses {dtype}, the fastest type on this processor; --amp_dtype overrides it"
        )
    pays = config.execution == "auto" and _xla_is_fast_on_a_cpu() and dtype != "float16"
    return Execution(xla, dtype, xla or pays, frozen)


def shares_that_pay(config: DeviceConfig, model: ModelConfig, streams: int, length: int) -> int:
    """One for each core, while a model is so narrow that a second core adds little to a product."""
    import tensorflow as tf

    small = model.d_model <= 256 and model.n_layer <= 6 and model.vocab_size <= 2**14
    if has_gpu() or config.execution != "auto" or not (small and _xla_is_fast_on_a_cpu()):
        return 0
    cores = tf.config.threading.get_intra_op_parallelism_threads()
    cores = cores or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or cores_per_process(1)
    most = min(cores, streams * length // _LEAST_TOKENS_A_SHARE)
    return max((count for count in range(1, most + 1) if streams % count == 0), default=0)


def _xla_is_fast_on_a_cpu() -> bool:
    """Its matrix products have only lately caught up with oneDNN's; large ones only forwards."""
    import tensorflow as tf

    return gpus.version_numbers(tf.__version__) >= (2, 22)
