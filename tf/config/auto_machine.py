"""How fast this machine trains, for --preset=auto."""

import os
import timeit
from collections.abc import Mapping
from typing import Any

from ..distributed.cluster import placement
from ..system import startup
from ..system.gpus import count_gpus
from .auto_rules import Machine
from .model_options import DeviceConfig

_USUAL_GPU_FLOPS, _USUAL_CORE_FLOPS = 1e14, 1e11


def planned_ranks(chosen: Mapping[str, Any]) -> int:
    return max(placement().size, chosen.get("ranks", 1) or count_gpus())


def typical_machine(ranks: int) -> Machine:
    if count_gpus():
        return Machine(_USUAL_GPU_FLOPS * ranks, True, True, ranks)
    return Machine(_USUAL_CORE_FLOPS * (os.cpu_count() or 1), False, False, ranks)


def measured_machine(chosen: Mapping[str, Any]) -> Machine:
    """Times a matrix product, in 16 bits where that pays."""
    startup.start_tensorflow()
    startup.pin_gpu()
    import tensorflow as tf

    device, gpu = DeviceConfig.of(chosen), startup.has_gpu()
    size = 4096 if gpu else 768

    def flops(dtype: str) -> float:
        x = tf.ones((size, size), dtype)
        return 2 * size**3 / min(timeit.repeat(lambda: (x @ x)[0, 0].numpy(), number=1, repeat=12))

    half = device.amp_dtype or startup.fastest_type()
    plain = flops("float32")
    mixed = plain if half == "float32" or not chosen.get("amp", True) else flops(half)
    amp = chosen.get("amp", mixed > 1.2 * plain)
    return Machine(mixed if amp and gpu else plain, amp, gpu)
