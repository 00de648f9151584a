"""Estimates or measures how fast this machine trains, for --preset=auto."""

import timeit
from collections.abc import Mapping
from typing import Any

from ..distributed.cluster import placement
from ..system import startup
from ..system.gpus import count_gpus
from ..system.host import usable_cores
from .auto_rules import Machine
from .model_options import DeviceConfig

_TYPICAL_GPU_FLOPS = 1e14
_TYPICAL_CORE_FLOPS = 1e11
_LEAST_GAIN_OF_16_BITS = 1.2  # With less, the conversions would cost more than the products gain.


def planned_ranks(chosen: Mapping[str, Any]) -> int:
    """Returns the number of ranks that will train. --ranks=0 means one for each GPU."""
    return max(placement().size, chosen.get("ranks", 1) or count_gpus())


def typical_machine(ranks: int) -> Machine:
    """Returns a machine with this one's devices at their usual speed. This needs no TensorFlow."""
    if count_gpus():
        return Machine(_TYPICAL_GPU_FLOPS * ranks, amp=True, gpu=True, ranks=ranks)
    return Machine(_TYPICAL_CORE_FLOPS * usable_cores(), amp=False, gpu=False, ranks=ranks)


def measured_machine(chosen: Mapping[str, Any]) -> Machine:
    """Times a matrix product on one device, and chooses 16 bits if they are clearly faster."""
    startup.start_tensorflow()
    startup.pin_gpu()
    has_gpu = startup.has_gpu()
    size = 4096 if has_gpu else 768

    float32_flops = _measure_flops(size, "float32")
    amp_flops = float32_flops
    amp_dtype = DeviceConfig.of(chosen).amp_dtype or startup.fastest_type()
    if amp_dtype != "float32" and chosen.get("amp", True):
        amp_flops = _measure_flops(size, amp_dtype)

    amp = chosen.get("amp", amp_flops > _LEAST_GAIN_OF_16_BITS * float32_flops)
    return Machine(amp_flops if amp and has_gpu else float32_flops, amp=amp, gpu=has_gpu)


def _measure_flops(size: int, dtype: str) -> float:
    import tensorflow as tf

    matrix = tf.ones((size, size), dtype)

    def multiply() -> None:
        (matrix @ matrix)[0, 0].numpy()  # Reading a number waits for the device.

    return 2 * size**3 / min(timeit.repeat(multiply, number=1, repeat=12))
