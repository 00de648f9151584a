"""Prints, as JSON, how fast this device multiplies float32 matrices and reads its memory."""

import json
import re
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

from transformer_xl.system import startup


def fastest(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=15))


def main() -> None:
    startup.start_tensorflow()
    import tensorflow as tf

    size = 8192 if startup.has_gpu() else 2048
    square, tall, vector = tf.ones((size, size)), tf.ones((2**18, 512)), tf.ones((512, 1))
    array = np.ones((2048, 2048), np.float32)
    rates = (
        2 * size**3 / fastest(lambda: float((square @ square)[0, 0])),
        2 * 2048**3 / fastest(lambda: array @ array),
    )
    about = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    figures = {
        "processor": "".join(re.findall(r"model name\s*: (.*)", about)[:1]),
        "gpu": startup.has_gpu(),
        "device": startup.device_name(),
        "tensorflow": tf.__version__,
        "flops": max(rates),
        "bytes_per_second": 2**29 / fastest(lambda: float((tall @ vector)[0, 0])),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
