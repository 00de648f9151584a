"""`info`: what a model is, how it was trained and how good it is, alone or beside other runs."""

import contextlib
import json
import math
import shlex
import statistics
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints import onnx_folder
from ..checkpoints.description import INPUT_FLAGS
from ..checkpoints.model_folder import ModelFolder, folder_of
from ..checkpoints.ownership import PLOT_MARK, require_outputs
from ..config.command_settings import CommandSettings, ModelPaths, RunSettings
from ..config.fields import Settings, setting
from ..config.model_options import ModelConfig
from ..config.presets import BUDGET_FLAGS
from ..exp_utils import Row, perplexity
from ..nn.weight_specs import count_parameters
from ..system import startup
from ..system.errors import UserError, printable
from ..system.files import atomic_file
from .flags import typed

Run = dict[str, Any]  # What --json prints of a model.
_SCORES = {"valid_bits_per_byte": ".4f", "valid_loss": ".4f", "valid_perplexity": ".2f"}
_SCORES |= {"minutes_trained": ".1f", "train_throughput": ",.0f", "updates": ",", "passes": ".2f"}
_SCORES |= {"parameters": ",", "vocab_size": ","}
_PLANS = ("preset", "cutoffs", *BUDGET_FLAGS)
# A line has those of its phrases, between bars, whose values are known.
_IN_WORDS = {
    "Checkpoint": "{checkpoint}",
    "Export": "{export}",
    "Parameters": "{parameters:,}",
    "Architecture": "{architecture}",
    "Vocabulary": "{vocab_size:,} tokens|, of kind {tokens}|; cutoffs {cutoffs}",
    "Context": "{context}",
    "Written by": "transformer-xl {written_by}",
    "Corpus": "{data_dir}|, {train_tokens:,} training tokens",
    "Started from": "{warm_start_path}",
    "Updates": "{updates:,}| of {train_steps:,}|, {passes:.2f} passes",
    "Time": "{minutes_trained:.1f} minutes, at {train_throughput:,.0f} tokens a second",
    "Preset": "{preset}|, for {minutes:g} minutes",
    "Recipe": "{recipe}, and otherwise the defaults",
    "Best validation": "loss {valid_loss:.4f}, perplexity {valid_perplexity:.2f}"
    "|, {valid_bits_per_byte:.4f} bits per byte|, after {best_step:,} updates",
}


class InfoConfig(Settings):
    """Output. Several folders give a table of their scores and of the settings that differ."""

    json: bool = setting(False, "Print a JSON object for each model, one a line.")
    plot: str | None = setting(None, "Draw the loss over time into this PNG file.", path=True)


class InfoSettings(CommandSettings):
    paths: ModelPaths
    output: InfoConfig


def run(settings: InfoSettings) -> None:
    paths, named = settings.paths, settings.arguments
    if named and ("model_dir" in settings.given or (paths.eval_ckpt_path and not paths.which)):
        raise UserError("Name the models either by themselves or with a flag, not in both ways.")
    every = [ModelPaths(name, paths.which) for name in named] or [paths]
    if settings.output.plot is not None:
        plot({str(each.source): folder_of(each.source) for each in every}, settings.output.plot)
    runs = list(map(_facts, every))
    if settings.output.json:
        print(*map(json.dumps, runs), sep="\n")
    else:
        print(*_table(runs) if len(runs) > 1 else _in_words(*runs), sep="\n")


def _facts(paths: ModelPaths) -> Run:
    """What is not known is left out."""
    folder, facts = ModelFolder(paths.source), Run(name=str(paths.source))
    if onnx_folder.is_onnx(folder.path) and (described := folder.description()):
        facts["export"] = onnx_folder.verify(folder.path, described.model)
    else:
        folder = folder_of(paths.source)
        startup.start_tensorflow()
        from ..checkpoints.saved_checkpoint import open_checkpoint

        saved = open_checkpoint(paths.source, lambda saved: saved, paths.which)
        facts["checkpoint"], described = str(saved.checkpoint.prefix), saved.description
        if folder.checkpoints():
            saved = open_checkpoint(folder.path, lambda saved: saved, "newest")
        facts |= _progress(saved.checkpoint.number, folder, described.corpus.get("train_tokens"))
    model, vocabulary, known = described.model, folder.vocabulary(), RunSettings.flags()
    facts |= {"parameters": count_parameters(model), "vocab_size": model.vocab_size}
    facts |= {"tokens": vocabulary.kind} if vocabulary else {}
    flags = ModelConfig.among(vars(model))
    if folder.description():
        facts |= {"context": vars(described.context), "written_by": described.written_by}
        flags = described.flags(folder.path)
    flags = {n: v for n, v in flags.items() if n in INPUT_FLAGS or not known[n].path}
    return facts | {"settings": flags | {"cutoffs": model.cutoffs[1:-1]}}


def _progress(number: Callable[[str, Any], Any], folder: ModelFolder, tokens: int | None) -> Run:
    """How far the run came, by the `number`s of its newest checkpoint, and its best validation."""
    facts = Run(updates=number("global_step", 0))
    read = math.prod(number(f"run/{name}", 0) for name in ("position", "streams", "tgt_len"))
    if tokens:
        facts |= {"train_tokens": tokens} | ({"passes": read / tokens} if read else {})
    history = folder.history(facts["updates"])
    if timed := curve(history, "train_throughput"):
        speed = statistics.median(speed for _, speed in timed)
        facts |= {"minutes_trained": timed[-1][0], "train_throughput": speed}
    if math.isfinite(loss := number("run/best_loss", math.inf)):
        facts |= {"valid_loss": loss, "valid_perplexity": perplexity(loss)}
        facts["best_step"] = number("run/best_step", 0)
        bits, nats = curve(history, "valid_bits_per_byte"), curve(history, "valid_loss")
        if bits and nats and nats[-1][1]:
            facts["valid_bits_per_byte"] = loss * bits[-1][1] / nats[-1][1]
    return facts


def _table(runs: Sequence[Run]) -> list[str]:
    """With a column for each run, or a row if they are many."""
    rows = [["", *(printable(run["name"]) for run in runs)]]
    for name, form in _SCORES.items():
        if any(name in run for run in runs):
            rows.append([name, *(format(run[name], form) if name in run else "-" for run in runs)])
    for name, flag in RunSettings.flags().items():
        # A run that has a recipe, but not this flag, had its default.
        every = (run["settings"] for run in runs)
        values = [own.get(name, flag.default if "train_steps" in own else None) for own in every]
        if len(set(values)) > 1:
            rows.append([f"--{name}", *(printable(typed(value)) or "-" for value in values)])
    rows = rows if len(runs) < len(rows) else list(map(list, zip(*rows, strict=True)))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]


def _in_words(run: Run) -> Iterator[str]:
    flags, known = run["settings"], RunSettings.flags()
    # So that they can be pasted, and give this run and not a new plan.
    usable = {n: v for n, v in flags.items() if not known[n].needs or flags.get(known[n].needs)}
    model, always = ModelConfig.among(usable), ("optimizer", "learning_rate", "train_batch_size")
    notable = (n for n in usable if n in (*always, "seed") or flags[n] != known[n].default)
    recipe = {n: flags[n] for n in notable if known[n].is_recipe and n not in (*model, *_PLANS)}
    values = run | flags | {"recipe": _as_flags(recipe) if "train_steps" in flags else ""}
    values |= {"architecture": _as_flags(model), "cutoffs": typed(flags["cutoffs"])}
    values |= {"context": _as_flags(run.get("context", {}))}
    values["train_steps"] = flags.get("train_steps") if "updates" in run else None
    values = {name: value for name, value in values.items() if value not in ("", None)}
    wrapper = textwrap.TextWrapper(
        100, "", " " * 17, break_long_words=False, break_on_hyphens=False
    )
    for name, phrases in _IN_WORDS.items():
        text = ""
        for phrase in phrases.split("|"):
            with contextlib.suppress(KeyError):
                text += phrase.format_map(values)
        if text:
            yield wrapper.fill(f"{name}:".ljust(17) + printable(text.lstrip(", ")))


def _as_flags(values: Mapping[str, Any]) -> str:
    flags = []
    for name, value in values.items():
        for item in value if RunSettings.flags()[name].repeated else [value]:
            switch = f"--{name}" if item else f"--no{name}"
            flags.append(switch if type(item) is bool else f"--{name}={shlex.quote(typed(item))}")
    return " ".join(flags)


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
