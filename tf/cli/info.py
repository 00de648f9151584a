"""The `info` command: what a model is, how it was trained and how good it is.

For one model it prints a description. For several it prints a table, and then says what makes their
scores unfit for comparison.
"""

import json
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..checkpoints.description import TEXT_CHANGED, VOCABULARY_GREW
from ..checkpoints.loss_plot import plot_losses
from ..checkpoints.model_facts import Facts, model_facts
from ..checkpoints.model_folder import folder_of
from ..config.command_settings import CommandSettings, ModelPaths, RunSettings
from ..config.fields import FlagValues, Settings, setting, without
from ..config.model_options import ModelConfig
from ..config.presets import BUDGET_FLAGS
from ..config.training_options import FINAL_VALIDATION_BYTES
from ..data.corpus_log import overlap_sentence
from ..system.console import log, text_width, wrap
from ..system.errors import UserError, printable
from .help_text import as_typed

_LABEL_WIDTH = 17
# Each line of the description is made of those of its phrases whose values are known.
_PHRASES = {
    "Checkpoint": ["{checkpoint}"],
    "Export": ["{export}"],
    "Parameters": ["{parameters:,}"],
    "Architecture": ["{architecture}"],
    "Vocabulary": ["{vocab_size:,} tokens", ", of kind {tokens}", "; cutoffs {cutoffs}"],
    "Context": ["{context}"],
    "Written by": ["transformer-xl {written_by}"],
    "Corpus": ["{data_dir}", ", {train_tokens:,} training tokens"],
    "Started from": ["{warm_start_path}"],
    "Steps": ["{updates:,}", " of {train_steps:,}", ", {passes:.2f} epochs"],
    "Time": ["{minutes_trained:.1f} minutes, at {train_throughput:,.0f} tokens per second"],
    "Preset": ["{preset}", ", for {minutes:g} minutes"],
    "Training flags": ["{training_flags}, and otherwise the defaults"],
    "Changed later": ["{changes}"],
    "Validation": [
        "loss {valid_loss:.4f}, perplexity {valid_perplexity:.2f}",
        ", {valid_bits_per_byte:.4f} bits per byte",
        ", at step {best_step:,}, on {valid_text}",
    ],
    "Overlap": ["{overlap}"],
}
# The table's first rows: each fact's label and format.
_TABLE_ROWS = {
    "valid_bits_per_byte": ("valid_bits_per_byte", ".4f"),
    "valid_loss": ("valid_loss", ".4f"),
    "valid_perplexity": ("valid_perplexity", ".2f"),
    "valid_overlap": ("valid_overlap", ".1%"),
    "valid_parent_overlap": ("valid_parent_overlap", ".1%"),
    "minutes_trained": ("minutes_trained", ".1f"),
    "train_throughput": ("train_throughput", ",.0f"),
    "updates": ("steps", ","),
    "passes": ("epochs", ".2f"),
    "parameters": ("parameters", ","),
    "vocab_size": ("vocab_size", ","),
}
_ALWAYS_SHOWN_FLAGS = ("optimizer", "learning_rate", "train_batch_size", "seed")
_CHANGES_IN_WORDS = {
    TEXT_CHANGED: "the training text",
    VOCABULARY_GREW: "the vocabulary",
    "minutes": "the learning-rate schedule (extended by --minutes)",
}


class InfoConfig(Settings):
    """Output of info."""

    json: bool = setting(False, "Print one line of JSON for each model.")
    plot: str | None = setting(None, "Draw the loss curves into this PNG file.", path=True)


class InfoSettings(CommandSettings):
    paths: ModelPaths
    output: InfoConfig


def info(settings: InfoSettings) -> None:
    """Describes the model of --model_dir, or the models that the arguments name."""
    models = _named_models(settings)
    if settings.output.plot is not None:
        histories = {str(model.source): folder_of(model.source).history() for model in models}
        plot_losses(histories, settings.output.plot)

    runs = [model_facts(model) for model in models]
    if settings.output.json:
        for run in runs:
            print(json.dumps(run))
        for caveat in _caveats(runs):
            log.warning("%s", caveat)
    elif len(runs) == 1:
        print("\n".join(_description(runs[0])))
    else:
        print("\n".join(_table(runs)))
        for caveat in _caveats(runs):
            print(f"\n{_wrapped(caveat)}")


def _named_models(settings: InfoSettings) -> list[ModelPaths]:
    paths = settings.paths
    if not settings.arguments:
        return [paths]
    names_a_checkpoint = paths.eval_ckpt_path and not paths.which
    if "model_dir" in settings.given or names_a_checkpoint:
        raise UserError("The models are named both as arguments and by a flag. Leave the flag out.")
    return [ModelPaths(name, paths.which) for name in settings.arguments]


def _wrapped(text: str, indent: int = 0) -> str:
    return wrap(printable(text), text_width(sys.stdout), indent=" " * indent)


# One model.


def _description(run: Facts) -> Iterator[str]:
    """Yields a labelled paragraph for each entry of `_PHRASES` that anything is known about."""
    values = _values_for_phrases(run)
    for label, phrases in _PHRASES.items():
        text = "".join(_filled_in(phrase, values) for phrase in phrases).lstrip(", ")
        if text:
            yield _wrapped(f"{label}:".ljust(_LABEL_WIDTH) + text, _LABEL_WIDTH)


def _filled_in(phrase: str, values: Mapping[str, Any]) -> str:
    try:
        return phrase.format_map(values)
    except KeyError:
        return ""


def _values_for_phrases(run: Facts) -> dict[str, Any]:
    flags = run["settings"]
    known = RunSettings.flags()
    # The flags are meant to be pasted, so this leaves out those that `train` would refuse.
    usable = {
        name: value
        for name, value in flags.items()
        if known[name].needs is None or flags.get(known[name].needs)
    }
    values = run | flags
    values["architecture"] = _as_flags(ModelConfig.among(usable))
    values["cutoffs"] = as_typed(flags["cutoffs"])
    values["context"] = _as_flags(run.get("context", {}))
    values["changes"] = _changes_in_words(run)
    values["valid_text"] = _scored_text_in_words(run)
    values["overlap"] = _overlap_in_words(run)
    if "train_steps" in flags:
        values["training_flags"] = _as_flags(_notable_training_flags(usable))
    if "updates" not in run:  # An export has a planned length, but no step.
        values["train_steps"] = None
    return {name: value for name, value in values.items() if value not in ("", None)}


def _notable_training_flags(flags: FlagValues) -> FlagValues:
    """Returns the flags that repeat this run. With its preset or budget, auto would plan anew."""
    known = RunSettings.flags()
    flags = without(flags, [*ModelConfig.flags(), *BUDGET_FLAGS, "preset", "cutoffs"])
    return {
        name: value
        for name, value in flags.items()
        if known[name].is_portable and (name in _ALWAYS_SHOWN_FLAGS or value != known[name].default)
    }


def _as_flags(values: Mapping[str, Any]) -> str:
    """Returns settings as the text of a command line."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no{name}")
        else:
            items = value if RunSettings.flags()[name].repeated else [value]
            words += [f"--{name}={shlex.quote(as_typed(item))}" for item in items]
    return " ".join(words)


def _changes_in_words(run: Facts) -> str:
    changes = sorted(run.get("changed_at", {}).items(), key=lambda change: change[1])
    return ", ".join(
        f"{_CHANGES_IN_WORDS.get(name, f'--{name}')} at step {step:,}" for name, step in changes
    )


def _overlap_in_words(run: Facts) -> str:
    keys = ("overlap", "parent_overlap")
    return overlap_sentence({key: {"valid": run.get(f"valid_{key}")} for key in keys}, "valid")


def _scored_text_in_words(run: Facts) -> str:
    if "valid_text_digest" not in run:
        return "the text of its periodic validations"
    if run["valid_is_whole_split"]:
        return "the whole valid split"
    return f"the first {FINAL_VALIDATION_BYTES:,} bytes of the valid split"


# Several models.


def _table(runs: Sequence[Facts]) -> list[str]:
    """Returns the lines of a table with a column for each run, or a row if they are many."""
    rows = [["", *(run["name"] for run in runs)], *_rows_of_facts(runs), *_rows_of_flags(runs)]
    if len(runs) >= len(rows):
        rows = [list(column) for column in zip(*rows, strict=True)]
    rows = [[printable(cell) for cell in row] for row in rows]
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths)])
        for label, *cells in rows
    ]


def _rows_of_facts(runs: Sequence[Facts]) -> Iterator[list[str]]:
    for name, (label, form) in _TABLE_ROWS.items():
        if any(name in run for run in runs):
            yield [label, *(format(run[name], form) if name in run else "-" for run in runs)]


def _rows_of_flags(runs: Sequence[Facts]) -> Iterator[list[str]]:
    """Yields a row for each flag in which the runs differ."""
    for name, flag in RunSettings.flags().items():
        values = []
        for run in runs:
            # A run that recorded its flags, but not this one, had the default.
            is_recorded_run = "train_steps" in run["settings"]
            values.append(run["settings"].get(name, flag.default if is_recorded_run else None))
        if len(set(values)) > 1:
            yield [f"--{name}", *(as_typed(value) or "-" for value in values)]


def _caveats(runs: Sequence[Facts]) -> Iterator[str]:
    """Yields a sentence for each difference between the runs that their flags do not show."""
    if len(runs) < 2:
        return
    scored_texts = _grouped_by(runs, "valid_text_digest")
    if scored_texts:
        yield f"These were scored on different text, and cannot be compared: {scored_texts}."
    for run in runs:
        if "valid_loss" in run and "valid_text_digest" not in run:
            yield (
                f"{run['name']} has had no final validation, so its score may cover other text."
                " To give a finished run one, use `train --model_dir=FOLDER --final_validation`."
            )
    corpora = _grouped_by(runs, "corpus_digest")
    if corpora:
        yield f"These were trained on different text: {corpora}."
    for run in runs:
        if "changed_at" in run:
            yield (
                f"{run['name']} did not train with the same settings from start to end."
                f" Resumes changed {_changes_in_words(run)}."
            )


def _grouped_by(runs: Sequence[Facts], fact: str) -> str:
    """Returns "a and b against c" if a and b have one value of `fact`, and c another.

    Returns "" if all runs that have the fact agree.
    """
    names_by_value: dict[str, list[str]] = {}
    for run in runs:
        if fact in run:
            names_by_value.setdefault(str(run[fact]), []).append(run["name"])
    if len(names_by_value) < 2:
        return ""
    return " against ".join(" and ".join(names) for names in names_by_value.values())
