"""Starts TensorFlow, tuned and quiet, and decides how a device runs the model."""

import contextlib
import functools
import gc
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from . import compile_cache, gpus
from .console import log
from .errors import UserError
from .host import (
    cores_per_process,
)


def start_tensorflow(*, processes: int = 1, as_library: bool = False) -> None:
    """Imports TensorFlow. `processes` is how many ranks share this machine's cores.

    Settings that the user made in the environment win. TF_CPP_MIN_LOG_LEVEL=0 shows all that
    TensorFlow has to say.
    """
    gpus.prefer_pips_assembler()
    if "tensorflow" in sys.modules:
        return
    level = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Off by default on AMD processors, where it is worth as much as on Intel's.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if processes > 1:
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(cores_per_process(processes)))
    with _native_stderr_held_back(), contextlib.nullcontext() if as_library else _hurried_import():
        import tensorflow as tf

        if not as_library:
            compile_cache.enable(tf.__version__)
        tf.config.list_physical_devices()
    if level != "0":
        tf.get_logger().setLevel("ERROR")


def pin_gpu(local_rank: int = 0, *, one_of_many: bool = False) -> None:
    """Hides the other GPUs from TensorFlow, unless it is already using them."""
    import tensorflow as tf

    if found := tf.config.list_physical_devices("GPU"):
        with contextlib.suppress(RuntimeError):
            # A scheduler may show each rank only its own.
            tf.config.set_visible_devices(found[local_rank % len(found)], "GPU")
    elif one_of_many and (fault := gpus.why_unused(tf)):
        raise UserError(f"{fault} CUDA_VISIBLE_DEVICES= runs the ranks on the CPU.")
    _set_up_gpus()


def check_device(*, tf32: bool) -> None:
    """Stops with the cause unless the device runs a compiled program. Also switches TF32."""
    import tensorflow as tf

    _set_up_gpus()
    with _native_stderr_held_back():  # Some versions announce their first compilation.
        try:
            tf.function(tf.negative, jit_compile=True, autograph=False)(tf.zeros(()))
        except (tf.errors.OpError, RuntimeError) as error:
            if visible := tf.config.get_visible_devices("GPU"):
                raise UserError(gpus.why_failed(tf, visible[0], error)) from None
            raise
    tf.config.experimental.enable_tensor_float_32_execution(tf32)


def fastest_type() -> str:
    """A CPU only emulates float16, and bfloat16 too unless it has these instructions."""
    if has_gpu():
        return "float16"
    info = Path("/proc/cpuinfo")
    features = set(info.read_text().split()) if info.exists() else set()
    return "bfloat16" if features & {"avx512_bf16", "amx_bf16"} else "float32"


@functools.cache
def _set_up_gpus() -> None:
    import tensorflow as tf

    if fault := gpus.why_unused(tf):
        log.warning(f"{fault} Until then this runs on the CPU.")
    for gpu in tf.config.get_visible_devices("GPU")[:1]:
        if fault := gpus.why_unserved(tf, gpu):
            raise UserError(fault)
    # Left alone, TensorFlow takes the whole card. A program that has set it up is left alone.
    with contextlib.suppress(RuntimeError, ValueError):
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)


def has_gpu() -> bool:
    import tensorflow as tf

    return bool(tf.config.get_visible_devices("GPU"))


def device_name() -> str:
    import tensorflow as tf

    if found := tf.config.get_visible_devices("GPU"):
        return str(tf.config.experimental.get_device_details(found[0]).get("device_name", "GPU"))
    return "CPU"


@contextlib.contextmanager
def _hurried_import() -> Iterator[None]:
    """Spares a quarter of the import's time, by means too blunt for someone else's program."""
    # TensorFlow tries these, and does without them.
    optional = {"keras.src.optimizers", "fsspec", "h5py", "jax", "scipy"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(optional))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        for name in optional:
            del sys.modules[name]
        gc.freeze()  # Modules never become garbage, so later collections need not walk them.
        gc.enable()


@contextlib.contextmanager
def _native_stderr_held_back() -> Iterator[None]:
    """TensorFlow writes to descriptor 2 before it reads its log level. Shown only on failure.

    `tail` prints nothing until its input ends, and it outlives even an abort of this process.
    """
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0" or not shutil.which("tail"):
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    with subprocess.Popen(["tail", "-n", "100"], stdin=subprocess.PIPE, stdout=2) as keeper:
        assert keeper.stdin
        os.dup2(keeper.stdin.fileno(), 2)
        failed = False
        try:
            yield
        except Exception as error:
            failed = not isinstance(error, UserError)
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            if not failed:
                keeper.kill()
