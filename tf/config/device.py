"""How the device runs the model."""

import dataclasses

from .fields import Settings, setting


@dataclasses.dataclass(frozen=True)
class DeviceConfig(Settings):
    """Precision and compilation."""

    amp: bool = setting(False, "Mixed precision: multiply in 16 bits, keep weights in float32.")
    amp_dtype: str | None = setting(
        None,
        "The 16-bit type. Unset, it is float16 on a GPU, and on a CPU whatever is fast there.",
        choices=("float16", "bfloat16"),
        needs="amp",
    )
    tf32: bool = setting(True, "Let GPUs since Ampere multiply float32 on tensor cores.")
    execution: str = setting(
        "auto",
        "xla compiles whole layers, graph only the work between matrix products. auto picks the"
        " faster one for the device.",
        choices=("auto", "xla", "graph"),
    )
