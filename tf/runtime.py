"""Starts TensorFlow, tuned and quiet, and decides how a device runs the model."""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import mmap
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from . import compile_cache, gpus
from .config.model import DeviceConfig, ModelConfig
from .console import log
from .errors import UserError
from .gpus import count_gpus as count_gpus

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
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(_cores_for_one_of(processes)))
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


def choose_execution(config: DeviceConfig, *, frozen: bool = False) -> Execution:
    """The one place that decides which path a device gets. `frozen` is for inference alone."""
    import tensorflow as tf

    _set_up_gpus()
    with _native_stderr_held_back():  # Some versions announce their first compilation.
        try:
            tf.function(tf.negative, jit_compile=True, autograph=False)(tf.zeros(()))
        except (tf.errors.OpError, RuntimeError) as error:
            if visible := tf.config.get_visible_devices("GPU"):
                raise UserError(gpus.why_failed(tf, visible[0], error)) from None
            raise
    tf.config.experimental.enable_tensor_float_32_execution(config.tf32)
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
    cores = cores or int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or _cores_for_one_of(1)
    most = min(cores, streams * length // _LEAST_TOKENS_A_SHARE)
    return max((count for count in range(1, most + 1) if streams % count == 0), default=0)


def _xla_is_fast_on_a_cpu() -> bool:
    """Its matrix products have only lately caught up with oneDNN's; large ones only forwards."""
    import tensorflow as tf

    return gpus.version_numbers(tf.__version__) >= (2, 22)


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

    if found := tf.config.get_visible_devices("GPU"):
        return str(tf.config.experimental.get_device_details(found[0]).get("device_name", "GPU"))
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
