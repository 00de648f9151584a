"""Starts TensorFlow, tuned and quiet, and decides how a device runs the model."""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import mmap
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from . import compile_cache
from .config.device import DeviceConfig
from .console import log


@dataclasses.dataclass(frozen=True)
class Execution:
    """Whether whole layers are compiled, in training and in inference, and their precision.

    A `frozen` model will never be trained, so it keeps its weights in `dtype` alone.
    """

    xla: bool = False
    dtype: str = "float32"
    xla_inference: bool = False
    frozen: bool = False

    @property
    def banded_decoding(self) -> bool:
        """XLA on a CPU multiplies a vector by a matrix sooner as a batch of smaller products."""
        return self.xla_inference and not self.xla

    def describe(self, *, inference: bool = False) -> str:
        compiled = self.xla_inference if inference else self.xla
        return f"{self.dtype}, {'xla' if compiled else 'graph'} execution"


def start_tensorflow(*, processes: int = 1, as_library: bool = False) -> None:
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
    with _native_stderr_held_back(), contextlib.nullcontext() if as_library else _hurried_import():
        import tensorflow as tf

        if not as_library:
            compile_cache.enable(tf.__version__)
        tf.config.list_physical_devices()
    if level != "0":
        tf.get_logger().setLevel("ERROR")


def pin_gpu(local_rank: int = 0) -> None:
    """Hides the other GPUs from TensorFlow, unless it is already using them."""
    import tensorflow as tf

    if gpus := tf.config.list_physical_devices("GPU"):
        with contextlib.suppress(RuntimeError):
            # A scheduler may show each rank only its own.
            tf.config.set_visible_devices(gpus[local_rank % len(gpus)], "GPU")
    _take_gpu_memory_as_needed()


def choose_execution(config: DeviceConfig, *, frozen: bool = False) -> Execution:
    """The one place that decides which path a device gets. `frozen` is for inference alone."""
    import tensorflow as tf

    _take_gpu_memory_as_needed()
    _warn_of_unused_gpus()
    with _native_stderr_held_back():  # Some versions announce their first compilation.
        tf.function(tf.negative, jit_compile=True, autograph=False)(tf.zeros(()))
    tf.config.experimental.enable_tensor_float_32_execution(config.tf32)
    xla = has_gpu() if config.execution == "auto" else config.execution == "xla"
    dtype = (config.amp_dtype or fastest_type()) if config.amp else "float32"
    if config.amp and not config.amp_dtype and not has_gpu():
        log.info(
            f"--amp uses {dtype}, the fastest type on this processor; --amp_dtype overrides it"
        )
    # On a CPU, XLA's matrix products have caught up with oneDNN's only lately, and only forwards.
    recent = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22)
    xla_inference = xla or (config.execution == "auto" and recent and dtype != "float16")
    return Execution(xla, dtype, xla_inference, frozen)


def fastest_type() -> str:
    """A CPU only emulates float16, and bfloat16 too unless it has these instructions."""
    if has_gpu():
        return "float16"
    info = Path("/proc/cpuinfo")
    features = set(info.read_text().split()) if info.exists() else set()
    return "bfloat16" if features & {"avx512_bf16", "amx_bf16"} else "float32"


def _take_gpu_memory_as_needed() -> None:
    """Left alone, TensorFlow takes the whole card. A program that has set it up is left alone."""
    import tensorflow as tf

    with contextlib.suppress(RuntimeError, ValueError):
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)


@functools.cache
def _warn_of_unused_gpus() -> None:
    import tensorflow as tf

    if tf.config.list_physical_devices("GPU") or not (count := count_gpus()):
        return
    cause = (
        "cannot load CUDA's libraries" if tf.test.is_built_with_cuda() else "was built without it"
    )
    log.warning(
        f"This machine has {count} CUDA GPU{'s' * (count > 1)}, but TensorFlow {cause}, so this"
        f" runs on the CPU. To mend that: pip install 'tensorflow[and-cuda]=={tf.__version__}'."
        " TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's own account."
    )


def count_gpus() -> int:
    """The visible GPUs. The driver answers at once, where TensorFlow takes seconds to load."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def reserve_host_memory(size: float) -> None:
    """Makes TensorFlow's pool take `size` bytes of addresses in one piece, on huge pages.

    Grown step by step, the pool strands the end of each piece and faults in every 4 kB page.
    Nothing is written here, so no memory is used until a tensor needs it.
    """
    import numpy as np
    import tensorflow as tf

    with contextlib.suppress(tf.errors.ResourceExhaustedError), tf.device("CPU"):
        block = tf.raw_ops.Empty(shape=[int(size) // 2**20 + 1, 2**18], dtype=tf.float32)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            view = np.asarray(memoryview(block))
            page = ctypes.c_void_p(view.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(page, ctypes.c_size_t(view.nbytes), mmap.MADV_HUGEPAGE)


def return_free_heap() -> None:
    """Tracing and compiling free much of what they took, but glibc keeps it."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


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
    """TensorFlow writes to descriptor 2 before it reads its log level. Shown only on failure."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0":
        yield
        return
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


def available_host_memory() -> float:
    """Bytes that this process can still take: the machine's, or fewer in a container or a job."""
    limits = [psutil.virtual_memory().available + psutil.swap_memory().free]
    used = psutil.Process().memory_info().rss
    for file in _cgroup_limit_files():
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            limits.append(int(file.read_text()) - used)
    return min(limits)


def _cgroup_limit_files() -> list[Path]:
    root, files = Path("/sys/fs/cgroup"), []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for level in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                if not controllers:
                    files.append(root / level / "memory.max")
                elif "memory" in controllers:
                    files.append(root / "memory" / level / "memory.limit_in_bytes")
    return files
