"""Prints, as JSON, how fast this device multiplies matrices and reads its memory.

These speeds set the limit that speed.py compares each job with.
"""

import json
import re
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

from transformer_xl.system import startup


def best_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=15))


def tensorflow_flops(dtype: str) -> float:
    import tensorflow as tf

    size = 8192 if startup.has_gpu() else 2048
    square = tf.ones((size, size), dtype)
    # Reading one element of the result waits until the device has finished.
    return 2 * size**3 / best_seconds(lambda: float((square @ square)[0, 0]))


def numpy_flops() -> float:
    size = 2048
    square = np.ones((size, size), np.float32)
    return 2 * size**3 / best_seconds(lambda: square @ square)


def bytes_per_second() -> float:
    """Times a matrix-vector product, which does little else than read a matrix of 512 MiB."""
    import tensorflow as tf

    matrix = tf.ones((2**18, 512))
    vector = tf.ones((512, 1))
    matrix_bytes = 4 * matrix.shape.num_elements()
    return matrix_bytes / best_seconds(lambda: float((matrix @ vector)[0, 0]))


def processor_name() -> str:
    if sys.platform != "linux":
        return ""
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8"))
    return match[1] if match else ""


def main() -> None:
    """Starts TensorFlow with the product's settings, and measures the device that it uses."""
    startup.start_tensorflow()
    import tensorflow as tf

    # A CPU without instructions for bfloat16 is hundreds of times slower in it.
    has_bfloat16 = startup.fastest_type() != "float32"
    figures = {
        "processor": processor_name(),
        "gpu": startup.has_gpu(),
        "device": startup.device_name(),
        "tensorflow": tf.__version__,
        "flops": max(tensorflow_flops("float32"), numpy_flops()),
        "bfloat16_flops": tensorflow_flops("bfloat16") if has_bfloat16 else 0,
        "bytes_per_second": bytes_per_second(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
