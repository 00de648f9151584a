"""Opens the checkpoints that `share`, `export` and `average` read.

These commands run on the CPU. So they take no GPU from a training run, and `export` compares the
ONNX graphs with true float32 numbers, where a recent GPU would multiply in TF32.
"""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checkpoints.model_folder import candidates
from ..config.command_settings import CommandSettings
from ..inference.fitting import values_to_share
from ..system import startup
from ..vocabulary import Vocabulary

if TYPE_CHECKING:
    from ..checkpoints.saved_checkpoint import SavedCheckpoint


def open_on_cpu(path: Path, which: str = "") -> "SavedCheckpoint":
    """Starts TensorFlow without a GPU, and opens an intact checkpoint. See `open_checkpoint`."""
    candidates(path)  # This refuses a wrong path before TensorFlow takes seconds to load.
    startup.start_tensorflow(cpu_only=True)
    from ..checkpoints.saved_checkpoint import open_checkpoint, verified

    return open_checkpoint(path, verified, which)


def fit_cache(
    settings: CommandSettings, saved: "SavedCheckpoint", vocabulary: Vocabulary | None
) -> dict[str, Any]:
    """Returns the continuous cache's values, which those who get the model cannot fit themselves.

    They are fitted on the model's corpus. If that is gone, the stored values are kept.
    """
    from ..convert.new_model import NewModel

    if vocabulary is None:
        return saved.description.fitted
    model = NewModel(saved.description, vocabulary, saved.checkpoint.source())
    values = values_to_share(settings, model.text_model(model.build()))
    gc.collect()  # This frees the model's weights before the caller loads them again.
    return values
