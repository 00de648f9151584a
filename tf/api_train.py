"""Training, from Python."""

import os
import signal
from typing import Any

from . import runtime
from .api import Model, load
from .config.run import RunSettings
from .console import start_logging
from .errors import UserError, explain
from .exp_utils import MISSED_TARGET
from .resolve import resolve
from .training import launch


def train(
    data: str | os.PathLike[str] | None, model_dir: str | os.PathLike[str], **flags: Any
) -> Model:
    """Does what `transformer-xl train --data_dir=DATA --model_dir=MODEL_DIR` does, and loads it.

    `flags` are the command's, as in `preset="wt2_small", cutoffs=[2000, 10000]`; None leaves one
    out. So `train(None, model_dir)` resumes. Bad input and a failed run raise `UserError`.
    """
    for name, path in {"data": "" if data is None else data, "model_dir": model_dir}.items():
        if not isinstance(path, str | os.PathLike):
            raise UserError(f"`{name}` must be a path, not a {type(path).__name__}.")
    if "data_dir" in flags:
        raise UserError("Give the corpus as the first argument, not as `data_dir`.")
    flags |= {"data_dir": data, "model_dir": model_dir}
    start_logging()
    runtime.start_tensorflow(as_library=True)
    try:
        settings = resolve(RunSettings, {n: v for n, v in flags.items() if v is not None})
        status = launch.run(settings)
    except (OSError, MemoryError) as error:
        raise UserError(explain(error)) from None
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt  # The run is saved, and the caller's program is to stop too.
    if status:
        cause = "missed its target" if status == MISSED_TARGET else f"ended with status {status}"
        raise UserError(f"The run {cause}; see its log. What it saved is in {model_dir}.")
    return load(settings.model_dir, data_dir=settings.given.get("data_dir"))
