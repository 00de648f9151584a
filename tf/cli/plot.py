"""`info --plot`: the loss of runs over the time that they trained."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints.folder import ModelFolder
from ..checkpoints.ownership import PLOT_MARK, require_outputs
from ..errors import UserError
from ..exp_utils import Row
from ..files import atomic_file


def curve(history: Sequence[Row], figure: str) -> list[tuple[float, float]]:
    """Its values, each after its minute of training. The pause before a resume does not count."""
    points, seconds, before = [], 0.0, 0.0
    for row in history:
        now = float(row["timestamp"])
        seconds, before = seconds + max(0, min(now - before, float(row["elapsedtime"]))), now
        if isinstance(value := row["data"].get(figure), float):
            points.append((seconds / 60, value))
    return points


def plot(folders: Mapping[str, ModelFolder], file: str) -> None:
    """In bits per byte if all runs have that, since it does not depend on the vocabulary."""
    if not file.lower().endswith(".png"):
        raise UserError(f"--plot={file} must name a PNG file, as in --plot=loss.png.")
    require_outputs({"plot": file}, [], ["plot"])
    histories = {name: folder.history() for name, folder in folders.items()}
    for name in (name for name, rows in histories.items() if not curve(rows, "train_loss")):
        raise UserError(f"{name} has no history of its training to plot. Leave it out.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError('--plot needs an extra. Run: pip install "transformer-xl[plot]"') from None

    has_bits = all(curve(rows, "train_bits_per_byte") for rows in histories.values())
    measure, title = ("bits_per_byte", "Bits per byte") if has_bits else ("loss", "Nats per token")
    figure = Figure(figsize=(7, 3.6), dpi=130, layout="constrained")
    axes: Any = figure.subplots()
    legend, top = {}, 0.0
    for number, (name, rows) in enumerate(histories.items()):
        train, valid = (np.array(curve(rows, f"{part}_{measure}")).T for part in ("train", "valid"))
        style = {"color": f"C{number}", "linestyle": ("-", "--", ":")[number // 10 % 3]}
        [line] = axes.plot(*train, lw=1, alpha=0.35 if valid.size else 1, **style)
        if valid.size:
            [line] = axes.plot(*valid, lw=2, marker="o", ms=3.5, **style)
        legend[line] = name.replace("$", r"\$") + (f": {min(valid[1]):.3f}" if valid.size else "")
        values = (valid if valid.size else train)[1]
        top = max(top, *values[len(values) // 20 :])  # The first fall would flatten the rest.
    margin = 0.06 * (top - axes.dataLim.ymin) or 0.1
    axes.set(xlim=(0, None), ylim=(axes.dataLim.ymin - margin, top + margin), xlabel="Minutes")
    axes.set_title(title, loc="left", weight="bold")
    axes.set_title("dots: held-out text, thin lines: training", loc="right", color="gray", size=9)
    axes.tick_params(length=0)
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "left", "right"]].set_visible(False)
    axes.legend(legend.keys(), legend.values(), frameon=False, loc="best")
    with atomic_file(Path(file)) as stream:
        figure.savefig(stream, format="png", metadata={"Software": PLOT_MARK})
