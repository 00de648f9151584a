"""Starts TensorFlow and its device. A command that runs a model makes three calls, in this order:

1. `start_tensorflow` imports TensorFlow, tuned and quiet.
2. `pin_gpu` chooses this process's GPU.
3. `check_device` runs a trivial program, so that a faulty set-up stops the command at its start.

TensorFlow takes seconds to import and reads its settings from the environment as it loads. So the
functions here import it when they are called.
"""

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import compile_cache, gpu_checks, pip_cuda
from .console import log
from .errors import UserError, cause_of
from .gpus import Gpu, count_gpus
from .host import cores_per_process, cpu_has_bfloat16
from .quiet_stderr import stderr_only_on_failure

if TYPE_CHECKING:
    from tensorflow.config import PhysicalDevice

# TensorFlow imports these if they are installed, and works without them.
_OPTIONAL_IMPORTS = {"keras.src.optimizers", "fsspec", "h5py", "jax", "scipy"}


def start_tensorflow(
    *, processes: int = 1, as_library: bool = False, cpu_only: bool = False
) -> None:
    """Imports and sets up TensorFlow, unless the program has already imported it.

    Settings that the user has made in the environment win. TF_CPP_MIN_LOG_LEVEL=0 shows all of
    TensorFlow's own messages.

    Args:
        processes: How many ranks share this machine's cores.
        as_library: This is a user's program, so nothing is done that could disturb it.
        cpu_only: Hides the GPUs, for a command that only converts files.
    """
    pip_cuda.prefer_pips_assembler()
    if "tensorflow" in sys.modules:
        return
    log_level = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN is off by default on AMD's processors, where it helps as much as on Intel's.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if cpu_only:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

    with stderr_only_on_failure():
        _import_tensorflow(faster=not as_library)
        import tensorflow as tf

        threads = _limit_threads(processes)
        if not as_library:
            compile_cache.enable(tf.__version__, threads)
        pip_cuda.preload_cusolver(tf.__version__)
        tf.config.list_physical_devices()  # This loads CUDA's libraries, which is noisy.
    if log_level != "0":
        tf.get_logger().setLevel("ERROR")
    _configure_gpus()


def pin_gpu(local_rank: int = 0, *, one_of_many: bool = False) -> None:
    """Hides all GPUs but this rank's from TensorFlow, unless it is already using them.

    If TensorFlow does not see the machine's GPUs, one process warns and runs on the CPU. A rank
    that is `one_of_many` stops instead, because the ranks were started to have a GPU each.
    """
    import tensorflow as tf

    _configure_gpus()
    gpus = _usable_gpus()
    if gpus:
        own_gpu = gpus[local_rank % len(gpus)]  # A scheduler may show each rank only its own GPU.
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices(own_gpu, "GPU")
    elif one_of_many and count_gpus():
        explanation = gpu_checks.explain_unseen_gpus()
        raise UserError(f"{explanation} CUDA_VISIBLE_DEVICES=-1 runs the ranks on the CPU.")
    _check_gpu_support()


def check_device(*, tf32: bool) -> None:
    """Raises a UserError unless the device can run programs, and turns TF32 on or off."""
    import tensorflow as tf

    _configure_gpus()
    _check_gpu_support()
    with stderr_only_on_failure():  # Some versions announce their first compilation.
        try:
            # XLA's kernels and TensorFlow's own are built differently, so either kind can fail.
            zero = tf.zeros(())
            tf.function(tf.negative, jit_compile=True, autograph=False)(zero)
            tf.abs(zero)
        except (tf.errors.OpError, RuntimeError) as error:
            gpu = _visible_gpu()
            if gpu is None:
                raise
            raise UserError(gpu_checks.explain_failed_test(gpu, error)) from None
    tf.config.experimental.enable_tensor_float_32_execution(tf32)


def has_gpu() -> bool:
    """Returns whether TensorFlow computes on a GPU."""
    import tensorflow as tf

    return bool(tf.config.get_visible_devices("GPU"))


def device_name() -> str:
    """Returns the name of the GPU that TensorFlow computes on, or "CPU"."""
    gpu = _visible_gpu()
    return gpu.name if gpu else "CPU"


def fastest_type() -> str:
    """Returns the type that --amp computes in. A CPU gains only from bfloat16 in hardware."""
    if has_gpu():
        return "float16"
    return "bfloat16" if cpu_has_bfloat16() else "float32"


def _import_tensorflow(*, faster: bool) -> None:
    try:
        with _faster_import() if faster else contextlib.nullcontext():
            import tensorflow  # noqa: F401
    except Exception as error:
        if "libmetal_plugin" not in str(error):
            raise
        raise UserError(
            f"TensorFlow does not load with tensorflow-metal ({cause_of(error)}). This program"
            " cannot use Apple's GPU anyway. Run `pip uninstall tensorflow-metal`."
        ) from None


@contextlib.contextmanager
def _faster_import() -> Iterator[None]:
    """Saves a quarter of the import's time by skipping optional modules and garbage collection."""
    skipped = _OPTIONAL_IMPORTS - sys.modules.keys()
    for name in skipped:
        sys.modules[name] = None  # type: ignore[assignment]  # Importing it now fails at once.
    gc.disable()
    try:
        yield
    finally:
        for name in skipped:
            del sys.modules[name]
        gc.freeze()  # Modules never become garbage, so later collections need not look at them.
        gc.enable()


def _limit_threads(processes: int) -> int:
    """Gives TensorFlow a thread for each usable core. Returns their number, or 0 for its default.

    By itself TensorFlow knows nothing of the other ranks, or of a container's CPU quota.
    """
    import tensorflow as tf

    cores = cores_per_process(processes)
    if "TF_NUM_INTRAOP_THREADS" in os.environ or cores == os.cpu_count():
        return 0
    tf.config.threading.set_intra_op_parallelism_threads(cores)
    return cores


def _usable_gpus() -> "list[PhysicalDevice]":
    """Returns TensorFlow's GPUs that XLA can compile for: NVIDIA's, or AMD's under ROCm.

    A plug-in such as tensorflow-metal also lists a GPU, which has no XLA.
    """
    import tensorflow as tf

    if count_gpus() or tf.test.is_built_with_rocm():
        return tf.config.list_physical_devices("GPU")
    return []


@functools.cache
def _configure_gpus() -> None:
    """Hides unusable GPUs, and lets TensorFlow take a GPU's memory only as it is needed."""
    import tensorflow as tf

    # These errors mean that the user's program has already set up or used the devices.
    with contextlib.suppress(RuntimeError, ValueError):
        if has_gpu() and not _usable_gpus():
            tf.config.set_visible_devices([], "GPU")
            if sys.platform == "darwin":
                log.info("Using the CPU, because tensorflow-metal cannot run XLA's programs.")
        for gpu in _usable_gpus():
            tf.config.experimental.set_memory_growth(gpu, True)


@functools.cache
def _check_gpu_support() -> None:
    """Stops for a faulty driver or an unsupported GPU, and warns if TensorFlow sees no GPU."""
    gpu = _visible_gpu()
    if gpu:
        gpu_checks.require_supported_gpu(gpu)
    elif not _usable_gpus():
        gpu_checks.require_usable_gpus(1)
        if count_gpus():
            log.warning(f"{gpu_checks.explain_unseen_gpus()} Until then this runs on the CPU.")


def _visible_gpu() -> Gpu | None:
    import tensorflow as tf

    devices = tf.config.get_visible_devices("GPU")
    if not devices:
        return None
    details = tf.config.experimental.get_device_details(devices[0])
    return Gpu(details.get("device_name", "GPU"), details.get("compute_capability") or (0, 0))
