"""Plots a run's perplexity from its report. Needs matplotlib.

Usage: plot_curves.py REPORT PICTURE
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot, ticker


def main(report: str, picture: str) -> None:
    rows = [
        json.loads(line.removeprefix("DLLL ")) for line in Path(report).read_text().splitlines()
    ]
    figure, axes = pyplot.subplots(figsize=(6.4, 3.4), layout="constrained")
    for key, label, style in (
        ("train_perplexity", "train, with dropout", "-"),
        ("valid_perplexity", "valid", "o-"),
    ):
        points = [(row["step"], row["data"][key]) for row in rows if key in row.get("data", {})]
        axes.plot(*zip(*points, strict=True), style, label=label)
    axes.set(xlabel="update", ylabel="perplexity", yscale="log")
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(ticker.ScalarFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
