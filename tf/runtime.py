"""Starts TensorFlow, tuned and quiet, and decides how a device runs the model."""

import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Iterator

from .config import DeviceConfig


@dataclasses.dataclass(frozen=True)
class Execution:
    """`xla` compiles whole layers; `dtype` is what matrices are multiplied in."""

    xla: bool = False
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.dtype}, {'xla' if self.xla else 'graph'} execution"


def start_tensorflow(*, processes: int = 1) -> None:
    """Imports TensorFlow. `processes` is how many ranks share this machine's cores.

    Settings that the user made in the environment win. TF_CPP_MIN_LOG_LEVEL=0 shows all that
    TensorFlow has to say.
    """
    if "tensorflow" in sys.modules:
        return
    level = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Off by default on AMD processors, where it is worth as much as on Intel's.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if processes > 1:
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(_cores_for_one_of(processes)))
    with contextlib.nullcontext() if level == "0" else _native_stderr_held_back():
        import tensorflow as tf

        tf.config.list_physical_devices()
    if level != "0":
        tf.get_logger().setLevel("ERROR")


def choose_execution(config: DeviceConfig) -> Execution:
    """The one place that decides which path a device gets."""
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(config.tf32)
    xla = has_gpu() if config.execution == "auto" else config.execution == "xla"
    return Execution(xla, config.amp_dtype if config.amp else "float32")


def has_gpu() -> bool:
    import tensorflow as tf

    return bool(tf.config.get_visible_devices("GPU"))


def device_name() -> str:
    import tensorflow as tf

    if gpus := tf.config.get_visible_devices("GPU"):
        return str(tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU"))
    return "CPU"


def _cores_for_one_of(processes: int) -> int:
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    return max(1, min(allowed, machine // processes))


@contextlib.contextmanager
def _native_stderr_held_back() -> Iterator[None]:
    """TensorFlow writes to descriptor 2 before it reads its log level. Shown only on failure."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
