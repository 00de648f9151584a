"""The flags that spread training over several processes."""

import dataclasses

from .fields import Settings, setting


@dataclasses.dataclass(frozen=True)
class ClusterConfig(Settings):
    """Many GPUs."""

    ranks: int = setting(
        1,
        "Processes to start on this machine, one per GPU. 0 means every visible GPU.",
        minimum=0,
        maximum=256,
        kept="machine",
    )
    horovod: bool = setting(True, "Use Horovod where it is installed, else tf.distribute.")
    fp16_allreduce: bool = setting(False, "Send gradients between ranks as float16.")
    open_ports: bool = setting(
        False,
        "Let tf.distribute train on one host even if other machines can reach its ports.",
        kept="machine",
    )
    num_core_per_host: int = setting(8, "Has no effect: --ranks or the launcher sets the ranks.")
