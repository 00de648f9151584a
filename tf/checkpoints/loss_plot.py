"""Draws the loss curves of one or more runs into a PNG file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..exp_utils import Row
from ..system.errors import UserError
from ..system.files import atomic_file
from .history import CurvePoint, curve
from .ownership import PLOT_SOFTWARE, require_outputs

_LINE_STYLES = ("-", "--", ":")  # For each round through matplotlib's ten colours.
_SKIPPED_FRACTION = 0.05  # The loss falls so steeply at first that it would flatten the rest.


def plot_losses(histories: Mapping[str, Sequence[Row]], file: str) -> None:
    """Draws each run's training and validation loss over its minutes of training.

    The unit is bits per byte if all runs have that, because it does not depend on the tokenizer.
    """
    if not file.lower().endswith(".png"):
        raise UserError(f"--plot={file} must name a PNG file, as in --plot=loss.png.")
    require_outputs({"plot": file}, [], ["plot"])
    for name, history in histories.items():
        if not curve(history, "train_loss"):
            raise UserError(f"{name} has no history of its training to plot. Leave it out.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("--plot needs matplotlib. Run: pip install matplotlib") from None

    in_bits = all(curve(history, "train_bits_per_byte") for history in histories.values())
    figure = Figure(figsize=(7, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    _draw_curves(axes, histories, "bits_per_byte" if in_bits else "loss")
    _style(axes, "Bits per byte" if in_bits else "Nats per token")
    with atomic_file(Path(file)) as stream:
        figure.savefig(stream, format="png", metadata={"Software": PLOT_SOFTWARE})


def _draw_curves(axes: Any, histories: Mapping[str, Sequence[Row]], measure: str) -> None:
    labels = {}
    highest = 0.0
    for index, (name, history) in enumerate(histories.items()):
        train = curve(history, f"train_{measure}")
        valid = curve(history, f"valid_{measure}")
        style = {"color": f"C{index}", "linestyle": _LINE_STYLES[index // 10 % len(_LINE_STYLES)]}
        label = name.replace("$", r"\$")  # matplotlib would read it as the start of a formula.
        line = _draw(axes, train, linewidth=1, alpha=0.35 if valid else 1, **style)
        if valid:
            line = _draw(axes, valid, linewidth=2, marker="o", markersize=3.5, **style)
            label += f": {min(point.value for point in valid):.3f}"
        labels[line] = label

        shown = valid or train
        skipped = int(len(shown) * _SKIPPED_FRACTION)
        highest = max(highest, *(point.value for point in shown[skipped:]))

    lowest = axes.dataLim.ymin
    margin = 0.06 * (highest - lowest) or 0.1
    axes.set(xlim=(0, None), ylim=(lowest - margin, highest + margin))
    axes.legend(labels.keys(), labels.values(), frameon=False, loc="best")


def _draw(axes: Any, points: Sequence[CurvePoint], **style: Any) -> Any:
    minutes = [point.minutes for point in points]
    [line] = axes.plot(minutes, [point.value for point in points], **style)
    return line


def _style(axes: Any, title: str) -> None:
    axes.set_xlabel("Minutes")
    axes.set_title(title, loc="left", weight="bold")
    axes.set_title("dots: held-out text, thin lines: training", loc="right", color="gray", size=9)
    axes.tick_params(length=0)
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "left", "right"]].set_visible(False)
