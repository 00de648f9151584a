"""Draws the README's picture from the results of quality.py."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from measure import ROOT

TITLES = {"shakespeare": "Shakespeare", "wikitext": "Wikipedia", "code": "Python code"}


def draw_text(axes: Axes, result: dict[str, Any], revision_name: str) -> None:
    sides = {"ours": ("This release", "#1565c0", "o-"), "revision": (revision_name, "#e07b00", "s")}
    for side, (label, colour, style) in sides.items():
        runs = [figures for figures in result["runs"] if figures["side"] == side]
        minutes = [figures["minutes"] for figures in runs]
        axes.plot(minutes, [figures["bits"] for figures in runs], style, color=colour, label=label)
    axes.axhline(result["ppmd_bits"], color="#666666", linestyle="--", label="PPMd (7-Zip)")
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 3, 10], ["0.5", "1", "3", "10"])
    axes.minorticks_off()
    axes.set_xlabel("Minutes on 2 CPU cores")
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=ROOT / "results" / "quality.json")
    parser.add_argument("--revision_name", default="Release 1.2")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "quality.png")
    flags = parser.parse_args()

    results = json.loads(flags.json.read_text("utf-8"))
    figure, all_axes = plt.subplots(1, len(TITLES), figsize=(9, 3.2), layout="constrained")
    for axes, (name, title) in zip(all_axes, TITLES.items(), strict=True):
        draw_text(axes, results[name], flags.revision_name)
        axes.set_title(title)
    all_axes[0].set_ylabel("Bits per byte of held-out text\n(lower is better)")
    handles, labels = all_axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(flags.output, dpi=120)


if __name__ == "__main__":
    main()
